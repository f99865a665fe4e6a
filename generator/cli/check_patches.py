"""ebtorch check-patches: test whether a patch list applies to a source tree."""

from __future__ import annotations

import argparse
import collections
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..patches import checker
from ..patches.tree import SourceTree
from ..planning.build import Build
from ..planning.plan import Plan
from ..planning.versions import tables
from .common import add_command, add_plan_options, load_plan


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "check-patches", run, "test whether a patch list applies to a source tree")
    add_plan_options(parser)
    parser.add_argument(
        "--source", metavar="TREE", type=Path, required=True, help="an unpacked PyTorch source tree; it is not modified"
    )
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="the cell whose patches to test (default: the nearest to the tree's version)",
    )


def run(arguments: argparse.Namespace) -> int:
    tree = SourceTree(arguments.source).path
    plan = load_plan(arguments)
    build, *others = plan.select_builds([arguments.name]) if arguments.name else [_find_nearest_build(plan, tree)]
    if others:
        raise InputError(f"'{arguments.name}' names {len(others) + 1} cells; name one, such as {build.module}")
    if not build.patches:
        raise InputError(f"{build.module} has no patch list. {' '.join(build.notes)}".strip())

    print(f"Patches of {build.module}, on {tree}:")
    counts: collections.Counter[str] = collections.Counter()
    for name, verdict, detail, *_ in checker.check_patches((patch.path for patch in build.patches), tree):
        counts[verdict] += 1
        print(f"{verdict:<22}{name}" + (f" ({detail})" if detail else ""), flush=True)
    print("; ".join(f"{verdict}: {count}" for verdict, count in counts.items()))
    return int(set(counts) != {checker.APPLIES})


def _find_nearest_build(plan: Plan, tree: Path) -> Build:
    """Return the last source build of the tree's minor release or an earlier one. CUDA's has the most patches."""
    newest = tables.parse_release(SourceTree(tree).version)[:2]
    sources = [build for build in plan.builds if build.cell.kind == "source"]
    builds = [build for build in sources if build.patches and tables.parse_release(build.cell.pytorch)[:2] <= newest]
    if not builds:
        raise InputError(
            "no cell with patches matches this tree's version.txt; name one, or add --matrix shipped", tree
        )
    return max(
        builds,
        key=lambda build: (tables.parse_release(build.cell.pytorch), build.cell.toolchain, build.cell.accelerator),
    )
