"""Select a cell's patches by the rules in patches/rules.yaml, and locate their files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from easybuild.tools.filetools import compute_checksum

from ..errors import InputError
from ..matrix import schema
from ..matrix.cells import Cell
from ..matrix.conditions import Rule, RuleSet
from ..planning.upstream.robot import RobotPath
from ..planning.versions import tables


@dataclass(frozen=True)
class Patch:
    name: str
    sha256: str
    path: Path
    rule: Rule
    is_local: bool  # stored in the directory of a rules file, which eb does not search

    @cached_property
    def checksum(self) -> dict[str, str]:
        """The item for `checksums`. Cells share this object to save memory, since a plan holds all their parameters."""
        return {self.name: self.sha256}


def compute_sha256(path: Path) -> str:
    return compute_checksum(str(path), "sha256")


class PatchRules:
    def __init__(self, files: Sequence[Path], robot: RobotPath) -> None:
        self._robot = robot
        self._directories = [file.parent for file in reversed(files)]
        self._written_for: dict[tuple[int, ...], str] = {}
        rules: dict[str, Rule] = {}
        for file in files:
            document = schema.load_file(file, schema.PATCH_RULES)
            for version in document.get("written_for", []):
                self._written_for[tables.parse_release(version)] = version
            for entry in document.get("patches", []):
                # A later file replaces a patch's rule and keeps its position.
                earlier = rules.get(entry["name"])
                if earlier and earlier.location.file == file:
                    message = f"{entry['name']} has an entry already, on line {earlier.location.line}; join the two"
                    raise InputError(message, entry.location)
                rules[entry["name"]] = Rule.from_section(entry)
        # A condition without `kind` or `addon` applies only to source builds.
        kind_rules = RuleSet([rule.restrict_to_axes("kind", "addon") for rule in rules.values()])
        self._rule_sets = {"source": RuleSet(list(rules.values())), "container": kind_rules, "addon": kind_rules}
        self.get_patch = cache(self._load_patch)

    def get_matching_rules(self, cell: Cell) -> list[Rule]:
        # Wheels are installed unpatched.
        return [] if cell.kind == "wheel" else cell.get_inherited_rules(self._rule_sets[cell.kind])

    def get_unused_rules(self) -> list[Rule]:
        """Return the rules that have matched no cell."""
        used_names = {rule.section["name"] for rules in self._rule_sets.values() for rule in rules.used_rules}
        return [rule for rule in self._rule_sets["source"].rules if rule.section["name"] not in used_names]

    def find_patches_without_rule(self, directory: Path) -> list[Path]:
        names = {rule.section["name"] for rule in self._rule_sets["source"].rules}
        return [path for path in sorted(directory.glob("*.patch")) if path.name not in names]

    def is_written_for(self, version: str) -> bool:
        """Return whether a rules file lists the PyTorch `version` under `written_for`."""
        return tables.parse_release(version) in self._written_for

    def require_written_for(self, cell: Cell) -> None:
        """Raise InputError unless `written_for` has a version in `cell.like`, or the cell's if it has no `like`."""
        if any(map(self.is_written_for, cell.like or [cell.pytorch])):
            return
        version = cell.like[0] if cell.like else cell.pytorch
        releases = sorted(self._written_for)
        candidates = [release for release in releases if release < tables.parse_release(version)] or releases[:1]
        example = f"'like: {self._written_for[candidates[-1]]}'" if candidates else "'like: VERSION'"
        raise InputError(
            f"no patch rule was written for PyTorch {version}. Let 'ebtorch port' write its entry, start from another "
            f"version's list with {example}, or add the version to 'written_for' in patches/rules.yaml."
        )

    def _load_patch(self, rule: Rule) -> Patch:
        """Locate the rule's patch file, and verify its checksum."""
        name, sha256 = rule.section["name"], rule.section["sha256"]
        local_path = next((directory / name for directory in self._directories if (directory / name).is_file()), None)
        path = local_path or self._robot.find_file("PyTorch", name)
        if not path:
            raise InputError(
                f"{name} is neither in {rule.location.file.parent} nor on the robot path; add it, or remove its rule",
                rule.location,
            )
        actual = compute_sha256(path)
        if actual != sha256:
            raise InputError(f"{path} has changed; review it, then set its sha256 to {actual}", rule.location)
        return Patch(name, sha256, path, rule, is_local=bool(local_path))
