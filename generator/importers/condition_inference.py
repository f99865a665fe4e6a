"""Infer the simplest condition that selects a given subset of cells."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from easybuild.tools import LooseVersion

from ..matrix.cells import Cell
from ..matrix.conditions import NameVersion, satisfies_constraint

Condition = dict[str, str]


def get_exact_condition(cell: Cell) -> Condition:
    return {"pytorch": f"=={cell.pytorch}", "toolchain": str(cell.toolchain), "accelerator": str(cell.accelerator)}


class ConditionFinder:
    """Searches all combinations of a PyTorch range, an accelerator and a toolchain range.

    A set of cells is represented as an integer, with one bit for each item of `cells`.
    """

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells
        constraints_by_axis = {
            "pytorch": _get_closed_ranges([cell.pytorch for cell in cells]),
            "accelerator": [NameVersion(), NameVersion("cpu"), NameVersion("cuda")],
            "toolchain": _get_toolchain_ranges([cell.toolchain for cell in cells]),
        }
        candidates = [
            [(axis, constraint, self._get_matching_bits(axis, constraint)) for constraint in constraints]
            for axis, constraints in constraints_by_axis.items()
        ]
        combinations = sorted(
            itertools.product(*candidates), key=lambda parts: _compute_complexity(parts[1][1], parts[2][1])
        )
        self._simplest_conditions: dict[int, Condition] = {}
        for parts in combinations:
            matched = parts[0][2] & parts[1][2] & parts[2][2]
            condition = {axis: str(constraint) for axis, constraint, _ in parts if any(constraint)}
            self._simplest_conditions.setdefault(matched, condition)
        self.find_conditions = cache(self._search_conditions)

    def _get_matching_bits(self, axis: str, constraint: NameVersion) -> int:
        return sum(
            1 << index
            for index, cell in enumerate(self.cells)
            if satisfies_constraint(constraint, cell.get_axis_values()[axis])
        )

    def _search_conditions(self, target: int) -> dict[str, Any]:
        """Return `when` and `unless` for the set of cells `target`, with as few single-cell conditions as possible."""
        matched = min(filter(None, self._simplest_conditions), key=lambda bits: bin(bits ^ target).count("1"))
        when = [self._simplest_conditions[matched], *self._iter_exact_conditions(target & ~matched)]
        unless = list(self._iter_exact_conditions(matched & ~target))
        return {"when": when, "unless": unless} if unless else {"when": when}

    def _iter_exact_conditions(self, bits: int) -> Iterator[Condition]:
        return (get_exact_condition(cell) for index, cell in enumerate(self.cells) if bits >> index & 1)


def _compute_complexity(accelerator: NameVersion, toolchain: NameVersion) -> int:
    bound_count = 2 if toolchain.version.startswith("==") else toolchain.version.count("=")
    if toolchain.name:
        bound_count += 1
    return 3 * bound_count + (2 if accelerator.name else 0)


def _get_closed_ranges(versions: list[str]) -> list[NameVersion]:
    """Return all ranges over `versions`, narrowest first, so that a rule covers no more versions than necessary."""
    ordered = sorted(set(versions), key=LooseVersion)
    pairs = [pair for width in range(len(ordered)) for pair in zip(ordered, ordered[width:])]
    return [NameVersion(version=f"=={low}" if low == high else f">={low},<={high}") for low, high in pairs]


def _get_toolchain_ranges(toolchains: list[NameVersion]) -> list[NameVersion]:
    versions = sorted({toolchain.version for toolchain in toolchains}, key=LooseVersion)
    ranges = ["", *(f">={version}" for version in reversed(versions)), *(f"<={version}" for version in versions)]
    ranges += [constraint.version for constraint in _get_closed_ranges(versions)]
    names = sorted({toolchain.name for toolchain in toolchains})
    name_constraints = ["", *names] if len(names) > 1 else [""]
    return [NameVersion(name, specifier) for name in name_constraints for specifier in ranges]
