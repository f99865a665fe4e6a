"""Convert the easyconfigs of source builds into matrix entries, overrides and patch rules."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..easyconfigs import source_build
from ..errors import InfeasibleCellError, InputError
from ..matrix.conditions import NameVersion
from ..matrix.schema import FORMAT
from ..matrix.settings import REPLACED_LISTS
from ..patches.rules import compute_sha256
from ..planning.upstream.dependencies import DependencyResolver
from ..planning.upstream.robot import RobotPath, parse_easyconfig
from ..planning.upstream.templates import TemplateResolver
from ..planning.upstream.toolchains import Package, ToolchainGeneration
from ..planning.versions import compatibility, tables
from .condition_inference import ConditionFinder, get_exact_condition
from .easyconfig import Recipe
from .ordering import find_common_order

Document = dict[str, Any]
# A later item can override an earlier one, so these lists are not split.
_ORDERED_LISTS = ("custom_opts", "external_modules")


class Importer:
    """Creates the YAML documents for `recipes`. A set of recipes is an integer with one bit for each."""

    def __init__(self, recipes: Sequence[Recipe], robot: RobotPath) -> None:
        self.recipes = sorted(
            recipes,
            key=lambda recipe: (
                tables.parse_release(recipe.cell.pytorch),
                recipe.cell.toolchain,
                recipe.cell.accelerator,
            ),
        )
        self.robot = robot
        self.warnings = [f"{recipe.path.name}: {note}" for recipe in self.recipes for note in recipe.notes]
        self._get_generation = cache(self._find_generation)
        self._condition_finder = ConditionFinder([recipe.cell for recipe in self.recipes])
        self._patch_files = {name: path for recipe in self.recipes for name, path in recipe.patches.items()}
        patch_lists = [list(recipe.patches) for recipe in self.recipes]
        self._patch_order, conflicts = find_common_order(patch_lists, self._patch_files)
        self.warnings += [f"the easyconfigs disagree; {first} now comes before {second}" for first, second in conflicts]

    def create_builds_document(self) -> Document:
        entries = []
        for recipe in self.recipes:
            cell = recipe.cell
            entry: Document = {**get_exact_condition(cell), "pytorch": cell.pytorch}
            if recipe.suffix:
                entry["suffix"] = recipe.suffix + source_build.SUFFIX
            generation = self._get_generation(cell.toolchain)
            python = recipe.dependencies.get("Python", ("",))[0]
            gcc = generation.gcc if generation else ""
            findings = compatibility.check_compatibility(cell, recipe.settings, python=python, gcc=gcc)
            if allow := {finding.check: f"{recipe.path.name} does it" for finding in findings if finding.is_failure}:
                entry["allow"] = allow
            entries.append(entry)
        return {"format": FORMAT, "extends": "rules.yaml", "builds": entries}

    def create_rules_document(self) -> Document:
        checksums = {"when": [{"kind": "source"}], "checksums": dict(sorted(self._iter_source_checksums()))}
        overrides = [checksums, *self._iter_settings_overrides(), *self._iter_pin_overrides()]
        return {"format": FORMAT, "extends": [], "overrides": overrides}

    def create_patch_rules_document(self) -> Document:
        entries = []
        for name in self._patch_order:
            bits = sum(1 << index for index, recipe in enumerate(self.recipes) if name in recipe.patches)
            sha256 = compute_sha256(self._patch_files[name])
            entries.append({"name": name, "sha256": sha256, **self._condition_finder.find_conditions(bits)})
        versions = list(dict.fromkeys(recipe.cell.pytorch for recipe in self.recipes))
        return {"format": FORMAT, "written_for": versions, "patches": entries}

    def find_local_patches(self) -> list[Path]:
        """Return the patches that are not on the robot path, or that differ from the copy there."""
        copies = {path: self.robot.find_file("PyTorch", name) for name, path in self._patch_files.items()}
        return [path for path, copy in copies.items() if not copy or copy.read_bytes() != path.read_bytes()]

    def _find_generation(self, toolchain: NameVersion) -> ToolchainGeneration | None:
        """Return None if the toolchain is not on the robot path. Every dependency is then pinned."""
        try:
            return ToolchainGeneration(toolchain, self.robot)
        except (InfeasibleCellError, InputError):
            self.warnings.append(f"to generate its cells, put the easyconfigs of {toolchain} on the robot path")
            return None

    def _iter_source_checksums(self) -> Iterator[tuple[str, str]]:
        for recipe in self.recipes:
            yield from ((name, sha256) for name, sha256 in recipe.checksums.items() if name not in recipe.patches)
            # With its checksums, a pinned cuDNN can be generated after upstream has removed its easyconfig.
            version, suffix = recipe.dependencies.get("cuDNN", ("", ""))
            if path := self.robot.find_easyconfig("cuDNN", version + suffix):
                values = parse_easyconfig(path)
                for checksums in TemplateResolver(values).resolve_templates(values.get("checksums", [])):
                    if isinstance(checksums, dict):
                        yield from checksums.items()

    def _iter_settings_overrides(self) -> Iterator[Document]:
        """Yield one override for each set of recipes that share a setting."""
        bits_by_item: dict[str, int] = defaultdict(int)
        for index, recipe in enumerate(self.recipes):
            for item in _split_settings(recipe):
                bits_by_item[json.dumps(item)] |= 1 << index
        groups: dict[tuple[int, str], Document] = defaultdict(dict)
        for item_json, bits in sorted(bits_by_item.items()):
            arch, key, value = json.loads(item_json)
            group = groups[bits, arch]
            if key == "parameters":
                value = {**group.get(key, {}), **value}
            elif isinstance(value, list):
                value = group.get(key, []) + value
            group[key] = value
        # Sort by first recipe (the lowest set bit), then with the wider rule first.
        for bits, arch in sorted(groups, key=lambda group: (group[0] & -group[0], -group[0], group[1])):
            conditions = self._condition_finder.find_conditions(bits)
            when = [{**clause, "arch": arch} if arch else clause for clause in conditions["when"]]
            yield {**conditions, "when": [{"kind": "source", **when[0]}, *when[1:]], **groups[bits, arch]}

    def _iter_pin_overrides(self) -> Iterator[Document]:
        """Return overrides with `pins`. If all recipes of a version and toolchain agree, omit `accelerator`."""
        pins_by_condition: dict[str, dict[str, str]] = defaultdict(dict)
        for recipe in self.recipes:
            cell = recipe.cell
            siblings = [
                other
                for other in self.recipes
                if (other.cell.pytorch, other.cell.toolchain) == (cell.pytorch, cell.toolchain)
            ]
            for name, (version, suffix) in sorted(recipe.dependencies.items()):
                if name in recipe.system_dependencies:
                    package = self._resolve_package(recipe, name, {name: version + suffix})
                    if package and package.toolchain.name:
                        self.warnings.append(f"{recipe.path.name}: {package.stem} replaces the system toolchain's")
                # Always pin CUDA libraries, because PyTorch is sensitive to their versions.
                is_cuda_library = suffix.startswith("-CUDA-")
                if not is_cuda_library and self._resolves_to_recipe_version(recipe, name, {}):
                    continue
                when = get_exact_condition(cell)
                if not is_cuda_library and all(
                    other.dependencies.get(name, (version, suffix)) == (version, suffix) for other in siblings
                ):
                    del when["accelerator"]
                pin = version if self._resolves_to_recipe_version(recipe, name, {name: version}) else version + suffix
                pins_by_condition[json.dumps(when)][name] = pin
        return ({"when": [json.loads(when)], "pins": pins} for when, pins in pins_by_condition.items())

    def _resolves_to_recipe_version(self, recipe: Recipe, name: str, pins: dict[str, str]) -> bool:
        package = self._resolve_package(recipe, name, pins)
        return bool(package and package.label == "".join(recipe.dependencies[name]))

    def _resolve_package(self, recipe: Recipe, name: str, pins: dict[str, str]) -> Package | None:
        if generation := self._get_generation(recipe.cell.toolchain):
            resolver = DependencyResolver(generation, recipe.cell.accelerator.version, "", pins)
            with contextlib.suppress(InfeasibleCellError, InputError):
                return resolver.resolve_dependency(name).package
        return None


def _split_settings(recipe: Recipe) -> Iterator[tuple[str, str, Any]]:
    """Yield (architecture, key, value) for each part of the settings that an override can set independently."""
    arches = {"": "", **{name: arch for arch, name in source_build.EASYBUILD_ARCHES.items()}}
    for key, value in recipe.settings.items():
        if key == "excluded_tests":
            for name, tests in value.items():
                yield from ((arches[name], key, [test]) for test in tests)
        elif key == "parameters":
            yield from (("", key, {name: item}) for name, item in value.items())
        elif isinstance(value, list) and key not in (*REPLACED_LISTS, *_ORDERED_LISTS):
            yield from (("", key, [item]) for item in value)
        elif value != []:
            yield "", key, value
