"""Evaluate `when` and `unless` conditions against cells."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import SourceLocation
from .value_types import Section


class NameVersion(NamedTuple):
    """A value on an axis, such as foss/2023a. Either part may be empty."""

    name: str = ""
    version: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, self))


AxisValues = Mapping[str, NameVersion]
# A clause matches if each of its axes satisfies at least one constraint. A constraint's `version` is a specifier.
Clause = Mapping[str, Sequence[NameVersion]]


def _normalize_version(text: str) -> str:
    """Convert the toolchain versions in `text` to PEP 440 release numbers."""
    # A toolchain may join the versions of its components, as in 12.3.0-3.3.1.
    text = re.sub(r"(?<=\d)-(?=\d)", ".", text)
    # PEP 440 would treat 2023a as a pre-release of 2023.
    return re.sub(r"(\d{4})([ab])\b", lambda match: match[1] + {"a": ".1", "b": ".7"}[match[2]], text)


@cache
def parse_specifier(text: str) -> SpecifierSet:
    """Parse a version specifier, where a bare 2.1 means ==2.1.*. Raise ValueError if it is invalid."""
    text = _normalize_version(text)
    return SpecifierSet(f"=={text.removesuffix('.*')}.*" if text[:1].isdigit() else text, prereleases=True)


@cache
def _parse_version(text: str) -> Version:
    return Version(_normalize_version(text))


@cache
def satisfies_constraint(constraint: NameVersion, value: NameVersion) -> bool:
    """Return whether `value` has the constraint's name and a version within its specifier. Empty parts match all."""
    if constraint.name and constraint.name.lower() != value.name.lower():
        return False
    if constraint.version.removeprefix("==").lower() == value.version.lower():
        return True
    try:
        return not constraint.version or _parse_version(value.version) in parse_specifier(constraint.version)
    except ValueError:
        return False


def union_covers_all_versions(constraints: Sequence[NameVersion]) -> bool:
    """Return whether open-ended constraints overlap, so that every version satisfies one of them."""
    bounds: dict[str, list[Version]] = defaultdict(list)
    for constraint in constraints:
        if bound := re.fullmatch(r"([<>!])=?([\w.]+?)(\.\*)?", constraint.version):
            bounds[bound[1]].append(_parse_version(bound[2]))
    overlap = bounds[">"] and bounds["<"] and min(bounds[">"]) < max(bounds["<"])
    names = {constraint.name.lower() for constraint in constraints} - {""}
    return len(names) < 2 and bool(overlap or len(set(bounds["!"])) > 1)


@dataclass(eq=False)
class Rule:
    """A section that applies to the cells that match any `when` clause and no `unless` clause."""

    when: Sequence[Clause]
    unless: Sequence[Clause]
    location: SourceLocation
    section: Section

    @classmethod
    def from_section(cls, section: Section) -> Rule:
        return cls(section.get("when", [{}]), section.get("unless", []), section.location, section)

    def uses_axis(self, axis: str) -> bool:
        return any(axis in clause for clause in (*self.when, *self.unless))

    def restrict_to_axes(self, *axes: str) -> Rule:
        """Return a copy with only the `when` clauses that constrain at least one of `axes`."""
        return replace(self, when=[clause for clause in self.when if any(axis in clause for axis in axes)])

    def __str__(self) -> str:
        text = f"when {_format_clauses(self.when)}" if any(self.when) else "always"
        if self.unless:
            text += f", unless {_format_clauses(self.unless)}"
        if "reason" in self.section:
            text += f": {self.section['reason']}"
        return text


def _format_clauses(clauses: Sequence[Clause]) -> str:
    return " or ".join(
        "{" + ", ".join(f"{axis} {'|'.join(map(str, constraints))}" for axis, constraints in clause.items()) + "}"
        for clause in clauses
    )


class RuleSet:
    """An ordered list of rules. Each axis value is evaluated once, however many cells share it.

    A set of clauses is represented as an integer, with one bit for each item of `_clause_owners`.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.used_rules: set[Rule] = set()
        # For each clause: the index of its rule, and whether it is under `when`.
        self._clause_owners: list[tuple[int, bool]] = []
        # For each axis and tuple of constraints: the clauses that contain them.
        self._clause_bits: dict[str, dict[tuple[NameVersion, ...], int]] = defaultdict(lambda: defaultdict(int))
        for index, rule in enumerate(rules):
            for is_when, clauses in ((True, rule.when), (False, rule.unless)):
                for clause in clauses:
                    for axis, constraints in clause.items():
                        self._clause_bits[axis][tuple(constraints)] |= 1 << len(self._clause_owners)
                    self._clause_owners.append((index, is_when))
        self._get_failed_clauses = cache(self._find_failed_clauses)
        self._get_rules = cache(self._find_rules)

    def get_matching_rules(self, *candidates: AxisValues) -> list[Rule]:
        """Return the rules that match any of `candidates`, and add them to `used_rules`."""
        failed_clause_sets = []
        for axis_values in candidates:
            failed_clauses = 0
            for axis in self._clause_bits:
                failed_clauses |= self._get_failed_clauses(axis, axis_values.get(axis, NameVersion()))
            failed_clause_sets.append(failed_clauses)
        return self._get_rules(*failed_clause_sets)

    def _find_failed_clauses(self, axis: str, value: NameVersion) -> int:
        return sum(
            bits
            for constraints, bits in self._clause_bits[axis].items()
            if not any(satisfies_constraint(constraint, value) for constraint in constraints)
        )

    def _find_rules(self, *failed_clause_sets: int) -> list[Rule]:
        indexes = set()
        for failed_clauses in failed_clause_sets:
            matched = {owner for bit, owner in enumerate(self._clause_owners) if not failed_clauses >> bit & 1}
            indexes |= {index for index, is_when in matched if is_when and (index, False) not in matched}
        rules = [self.rules[index] for index in sorted(indexes)]
        self.used_rules.update(rules)
        return rules
