"""Create the matrix entry for a source tree from the cell of an older release."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from ..easyconfigs.common import get_source_checksums, get_tarball_name
from ..errors import InputError
from ..importers.yaml_output import dump_yaml
from ..matrix import schema, yamlfile
from ..planning.build import Build
from ..planning.plan import Plan
from .ported_patches import DROPPED, FAILED, KEPT, classify_patches
from .rules import compute_sha256
from .tree import SourceTree

Entry = dict[str, Any]
# These settings are valid only for the old release.
_RELEASE_SPECIFIC_KEYS = {"default", "deprecated", "installed", "ported", "checksums"}


class Port:
    """The port of the build `old` to `tree`.

    `entry` is the new matrix entry, and `build` its planned build, whose status is 'error' if the port cannot work.
    """

    def __init__(self, plan: Plan, old: Build, tree: SourceTree, toolchain: str | None) -> None:
        self._plan, self._tree, self.old = plan, tree, old
        self.warnings: list[str] = []
        self.entry = self._build_axes(toolchain)
        metadata = {"build_system": tree.build_system, "build_requires": tree.build_requires, "requires": tree.requires}
        self.entry["ported"] = {"from": old.module, **{key: value for key, value in metadata.items() if value}}
        self._copy_settings()
        initial_build = self._plan_entry()
        self._record_checksum(initial_build)
        self.outcomes = classify_patches(initial_build.patches, tree)
        self._record_patch_outcomes()
        self.missing_tests = [name for name in _get_excluded_tests(initial_build) if not tree.has_test(name)]
        self._drop_missing_tests()
        self.entry["ported"] = self.entry.pop("ported")  # moves the key to the end
        self.build = self._plan_entry()
        for key, value in self.build.settings.get("parameters", {}).items():
            if old.cell.pytorch in str(value):
                self.warnings.append(f"the parameter {key} still names {old.cell.pytorch}; set it under 'parameters'")

    def _build_axes(self, toolchain: str | None) -> Entry:
        cell = self.old.cell
        entry: Entry = {"pytorch": self._tree.version, "toolchain": toolchain or str(cell.toolchain)}
        entry |= {"accelerator": str(cell.accelerator), "like": [*cell.like, cell.pytorch]}
        optional = {"python": "" if toolchain else cell.python, "arch": list(cell.arches), "group": cell.group}
        entry |= {key: value for key, value in optional.items() if value}
        for section in cell.sections:
            if "profile" in section:
                entry["profile"] = section["profile"]
        return entry

    def _record_checksum(self, build: Build) -> None:
        """If the release tarball is next to the tree, verify its checksum, or add it to the entry if none is known."""
        tarball = self._tree.path.resolve().with_name(get_tarball_name(self._tree.version))
        if not tarball.is_file():
            return
        expected = get_source_checksums(build.cell, build.settings)[tarball.name]
        actual = compute_sha256(tarball)
        if expected and expected != actual:
            raise InputError(f"its SHA-256 is {actual}, but the rules have {expected}; download it again", tarball)
        if not expected:
            self.entry["checksums"] = actual
            self.warnings.append(f"the entry's checksum is that of {tarball}, which nothing has verified")

    def _record_patch_outcomes(self) -> None:
        self._remove_items("patches", [patch.name for patch in self.outcomes if patch.status in (DROPPED, FAILED)])
        failed = [patch.name for patch in self.outcomes if patch.status == FAILED and patch.touches_product]
        self.entry["ported"]["applied"] = [patch.name for patch in self.outcomes if patch.status == KEPT]
        # Patches that failed in an earlier port still need porting.
        self.entry["ported"]["failed"] = [*self.old.settings.get("ported", {}).get("failed", []), *failed]

    def _drop_missing_tests(self) -> None:
        original_entry = copy.deepcopy(self.entry)
        self._remove_items("excluded_tests", self.missing_tests)
        # The overrides in the matrix file take precedence over the entry, which therefore cannot undo them.
        remaining = [name for name in _get_excluded_tests(self._plan_entry()) if name in self.missing_tests]
        if remaining:
            self.warnings.append(f"an override excludes tests that no longer exist: {', '.join(remaining)}")
            self.entry = original_entry
            self.missing_tests = [name for name in self.missing_tests if name not in remaining]
            self._remove_items("excluded_tests", self.missing_tests)

    def _plan_entry(self) -> Build:
        """Plan the entry as if it were appended to the matrix file."""
        matrix = self._plan.matrix
        content = dump_yaml({"format": schema.FORMAT, "builds": [self.entry]}).encode()
        builds = schema.MATRIX.parse_node(yamlfile.parse_document(content, matrix.path), matrix.path.name)["builds"]
        return Plan(dataclasses.replace(matrix, builds=builds, addons=[]), self._plan.robot, {}).builds[-1]

    def _copy_settings(self) -> None:
        """Copy the settings of the old entry and its overrides, since `like` inherits only from extended files."""
        resolver = self._plan.resolver
        inherited_ids = {id(layer.section) for layer in resolver.get_layers(self._plan_entry().cell, "")}
        old_layers = resolver.get_layers(self.old.cell, "")
        sections = [layer.section for layer in old_layers if id(layer.section) not in inherited_ids]
        settings = resolver.merge_sections(sections, schema.SETTINGS_BY_KIND["source"] - _RELEASE_SPECIFIC_KEYS)
        del settings["without_patches"]
        self.entry |= settings
        for section in sections:
            for key, items in section.get("without", {}).items():
                self._remove_items(key, [item for item in items if item not in settings.get(key, [])])

    def _remove_items(self, key: str, items: list[str]) -> None:
        """Delete `items` from the entry's list `key`. Add the others to `without`, which removes inherited items."""
        entry_items = self.entry.get(key, [])
        if any(item in entry_items for item in items):
            self.entry[key] = [item for item in entry_items if item not in items]
        if inherited_items := [item for item in items if item not in entry_items]:
            without = self.entry.setdefault("without", {})
            without[key] = list(dict.fromkeys([*without.get(key, []), *inherited_items]))


def _get_excluded_tests(build: Build) -> list[str]:
    """Return the excluded tests of all architectures, without duplicates."""
    tests = build.settings.get("excluded_tests", [])
    names = [name for group in tests.values() for name in group] if isinstance(tests, dict) else tests
    return list(dict.fromkeys(names))
