"""Combine a matrix's add-ons with its container and wheel cells."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..errors import InputError, format_suggestion
from .cells import Cell, apply_exclusions, check_cell_count
from .conditions import NameVersion, Rule, RuleSet
from .value_types import Section


def get_name_and_version(entry: Section) -> NameVersion:
    return NameVersion(entry["name"], entry["version"])


def satisfies_dependency(addon: NameVersion, dependency: NameVersion) -> bool:
    """Return whether `addon` matches an item of `needs`. An item without a version matches any version."""
    return addon.name.lower() == dependency.name.lower() and dependency.version in ("", addon.version)


class AddonSelector:
    """Selects the add-on entries that apply to each base cell."""

    def __init__(self, entries: Sequence[Section]) -> None:
        for entry in entries:
            if entry["name"].lower() in ("pytorch", "pytorch-tools"):
                message = "an add-on needs a name of its own; PyTorch goes under 'builds'"
                raise InputError(message, entry.key_locations["name"])
        rules = map(Rule.from_section, _sort_by_dependencies(entries))
        default_clause = {"kind": [NameVersion("container")]}
        self._rules = RuleSet(
            [replace(rule, when=[{**default_clause, **clause} for clause in rule.when]) for rule in rules]
        )

    def expand_cells(self, bases: Sequence[Cell], exclusions: RuleSet) -> Iterator[tuple[int, Cell]]:
        """Yield (index into `bases`, add-on cell), in dependency order."""
        cell_count = len(bases)
        for index, base in enumerate(bases):
            if base.excluded_by:
                continue
            for rule in self._rules.get_matching_rules(base.get_axis_values()):
                cell_count += 1
                check_cell_count(cell_count, rule.location)
                addon = get_name_and_version(rule.section)
                cell = replace(base, addon=addon, like=(), sections=(rule.section,), is_explicit=False)
                apply_exclusions(cell, exclusions)
                yield index, cell

    def get_unused_rules(self) -> list[Rule]:
        return [rule for rule in self._rules.rules if rule not in self._rules.used_rules]


def _sort_by_dependencies(entries: Sequence[Section]) -> list[Section]:
    """Sort add-on entries topologically by `needs`. Raise InputError for an unknown add-on or a cycle."""
    addons = [get_name_and_version(entry) for entry in entries]
    indexes_by_name: dict[str, list[int]] = {}
    for index, addon in enumerate(addons):
        indexes_by_name.setdefault(addon.name.lower(), []).append(index)
    graph = graphlib.TopologicalSorter(dict.fromkeys(range(len(entries)), ()))
    for index, entry in enumerate(entries):
        for dependency in entry.get("needs", []):
            candidates = indexes_by_name.get(dependency.name.lower(), [])
            matches = [candidate for candidate in candidates if satisfies_dependency(addons[candidate], dependency)]
            if not matches:
                valid_names = (str(addon) if dependency.version else addon.name for addon in addons)
                hint = format_suggestion(str(dependency), valid_names)
                raise InputError(f"there is no add-on '{dependency}'. {hint}", entry.key_locations["needs"])
            graph.add(index, *matches)
    try:
        return [entries[index] for index in graph.static_order()]
    except graphlib.CycleError as error:
        cycle = [entries[index] for index in reversed(error.args[1])]
        message = f"add-ons cannot need each other: {' -> '.join(entry['name'] for entry in cycle)}; remove one need"
        raise InputError(message, cycle[0].key_locations["needs"]) from None
