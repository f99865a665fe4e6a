"""Expand a matrix's entries into cells."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError, SourceLocation
from .conditions import AxisValues, NameVersion, Rule, RuleSet
from .loader import Matrix, is_shipped, parse_exclusions
from .schema import ARCHES, AXES, SETTINGS, SETTINGS_BY_KIND
from .value_types import Section

MAX_CELLS = 20_000
TOOLS = "PyTorch-tools"
_KIND_DESCRIPTIONS = {
    "container": "containers, which have no 'toolchain'",
    "source": "source builds, which need 'toolchain'",
    "wheel": "wheel cells, which have 'toolchain' and 'wheels'",
}


@dataclass
class Cell:
    pytorch: str
    toolchain: NameVersion
    accelerator: NameVersion
    python: str
    arches: tuple[str, ...] = ()  # empty means any architecture
    group: str = ""
    like: tuple[str, ...] = ()
    sections: tuple[Section, ...] = ()  # the entry, then the item of `include` if there is one
    is_explicit: bool = False  # every axis of the entry has exactly one value
    excluded_by: Rule | None = None
    addon: NameVersion = field(default_factory=NameVersion)  # set for an add-on, whose axes are those of its base
    base_settings: Section | None = None  # the settings that an add-on inherits from its base

    @property
    def kind(self) -> str:
        if self.addon.name:
            return "tools" if self.addon.name == TOOLS else "addon"
        return _determine_kind(bool(self.toolchain.name), self.sections)

    @property
    def location(self) -> SourceLocation:
        return self.sections[-1].location

    def get_axis_values(self, arch: str = "") -> AxisValues:
        """Return the values that conditions are evaluated against."""
        return {
            "kind": NameVersion(self.kind),
            "addon": self.addon,
            "group": NameVersion(self.group),
            "pytorch": NameVersion(version=self.pytorch),
            "toolchain": self.toolchain,
            "accelerator": self.accelerator,
            "python": NameVersion(version=self.python),
            "arch": NameVersion(arch),
        }

    def get_inherited_rules(self, rules: RuleSet, arch: str = "") -> list[Rule]:
        """Return the rules that match the cell with its PyTorch version or with any version in `like`."""
        axis_values = self.get_axis_values(arch)
        like_values = [{**axis_values, "pytorch": NameVersion(version=version)} for version in self.like]
        matches = rules.get_matching_rules(axis_values, *like_values)
        if like_values and any("ported" in section for section in self.sections):
            # Shipped rules for the new release, present or future, are complete and would conflict with the port.
            like_rules = rules.get_matching_rules(*like_values)
            return [rule for rule in matches if rule in like_rules or not is_shipped(rule.location.file)]
        return matches


def _determine_kind(has_toolchain: bool, sections: tuple[Section, ...]) -> str:
    """Return the kind from the entry alone, because an override with `wheels` may be intended for containers."""
    if not has_toolchain:
        return "container"
    return "wheel" if any(section.get("wheels") for section in sections) else "source"


def expand_matrix(matrix: Matrix) -> tuple[list[Cell], list[Rule]]:
    """Return all cells, including those with `excluded_by` set, and the exclusions that match no cell."""
    cell_count = 0
    for entry in matrix.builds:
        for sections in _iter_section_chains(entry):
            cell_count += math.prod(map(len, _get_axis_lists(sections)))
        check_cell_count(cell_count, entry.location)

    global_exclusions = RuleSet(matrix.excludes)
    cells, rule_sets = [], [global_exclusions]
    for entry in matrix.builds:
        entry_exclusions = RuleSet(parse_exclusions(entry))
        rule_sets.append(entry_exclusions)
        for sections in _iter_section_chains(entry):
            for cell in _expand_sections(sections):
                apply_exclusions(cell, global_exclusions)
                # An entry's `exclude` does not apply to its `include`.
                if len(sections) == 1:
                    apply_exclusions(cell, entry_exclusions)
                cells.append(cell)
    return cells, [rule for rules in rule_sets for rule in rules.rules if rule not in rules.used_rules]


def check_cell_count(cell_count: int, location: SourceLocation) -> None:
    if cell_count > MAX_CELLS:
        raise InputError(f"the matrix passes the limit of {MAX_CELLS:,} cells here; split it", location)


def _iter_section_chains(entry: Section) -> Iterator[tuple[Section, ...]]:
    """Yield (entry,), then (entry, include) for each item of `include`."""
    # An entry with `include` and without `pytorch` only provides defaults.
    if "pytorch" in entry or not entry.get("include"):
        yield (entry,)
    for include in entry.get("include", []):
        yield entry, include


def _get_entry_value(sections: tuple[Section, ...], key: str, default: Any) -> Any:
    """Look up `key` in the item of `include`, then in the entry."""
    return sections[-1].get(key, sections[0].get(key, default))


def _get_axis_lists(sections: tuple[Section, ...]) -> list[list[Any]]:
    """Return the list of values of each axis, in the order of AXES."""
    defaults = {"pytorch": None, "toolchain": [NameVersion()], "accelerator": None, "python": [""]}
    axes = [_get_entry_value(sections, axis, defaults[axis]) for axis in AXES]
    for axis, values in zip(AXES, axes):
        if values is None:
            raise InputError(f"'{axis}' is missing. It takes {AXES[axis][1]}", sections[-1].location)
    return axes


def _expand_sections(sections: tuple[Section, ...]) -> Iterator[Cell]:
    """Yield one cell for each element of the Cartesian product of the axes."""
    axes = _get_axis_lists(sections)
    kind = _determine_kind(bool(_get_entry_value(sections, "toolchain", None)), sections)
    for section in sections:
        for key in section:
            if key in SETTINGS and key not in SETTINGS_BY_KIND[kind]:
                kinds = [text for name, text in _KIND_DESCRIPTIONS.items() if key in SETTINGS_BY_KIND[name]]
                raise InputError(f"'{key}' is only for {', and for '.join(kinds)}", section.key_locations[key])
    shared_fields = {
        "arches": tuple(_get_entry_value(sections, "arch", ())),
        "group": _get_entry_value(sections, "group", ""),
        "like": tuple(_get_entry_value(sections, "like", ())),
        "sections": sections,
        "is_explicit": all(len(values) == 1 for values in axes),
    }
    for pytorch, toolchain, accelerator, python in itertools.product(*axes):
        yield Cell(pytorch, toolchain, accelerator, python, **shared_fields)


def apply_exclusions(cell: Cell, rules: RuleSet) -> None:
    """Remove the excluded architectures from `cell.arches`, or set `cell.excluded_by` if none would remain."""
    if not rules.rules:
        return
    matches_by_arch = {arch: rules.get_matching_rules(cell.get_axis_values(arch)) for arch in cell.arches or ARCHES}
    remaining_arches = tuple(arch for arch, matches in matches_by_arch.items() if not matches)
    if not remaining_arches:
        cell.excluded_by = next(iter(matches_by_arch.values()))[0]
    elif len(remaining_arches) < len(matches_by_arch):
        cell.arches = remaining_arches
