"""Merge several patch lists into one order."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from easybuild.tools.filetools import det_patched_files


def find_common_order(
    patch_lists: Iterable[Sequence[str]], paths: Mapping[str, Path]
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the merged order, and the pairs (earlier, later) in it that some list has in reverse order.

    Only patches that modify the same file constrain each other. Where lists conflict, the majority decides.
    """
    patched_files = {name: _get_patched_files(path) for name, path in paths.items()}
    pair_counts = Counter(
        (first, second)
        for names in patch_lists
        for first, second in itertools.combinations(names, 2)
        if patched_files[first] & patched_files[second]
    )
    predecessors: dict[str, set[str]] = defaultdict(set)
    conflicts = []
    for first, second in sorted(pair_counts, key=lambda pair: (-pair_counts[pair], pair)):
        if second in _sort_topologically([first], predecessors):
            conflicts.append((second, first))
        else:
            predecessors[second].add(first)
    return _sort_topologically(paths, predecessors), conflicts


def _get_patched_files(path: Path) -> set[str]:
    # The strip level is unknown without the source tree, so include the paths for both -p0 and -p1.
    return {name for file in det_patched_files(path=str(path)) for name in (file, file.partition("/")[2]) if name}


def _sort_topologically(names: Iterable[str], predecessors: Mapping[str, set[str]]) -> list[str]:
    """Return `names` and their transitive predecessors, predecessors first and otherwise in alphabetical order."""
    order: dict[str, None] = {}

    def visit_name(name: str) -> None:
        if name not in order:
            for predecessor in sorted(predecessors.get(name, ())):
                visit_name(predecessor)
            order[name] = None

    for name in sorted(names):
        visit_name(name)
    return list(order)
