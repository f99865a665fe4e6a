"""The builds of a whole matrix, in dependency order."""

from __future__ import annotations

import copy
import fnmatch
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from easybuild.easyblocks.generic._ebtorch.model import interconnect

from ..easyconfigs import addon, tools
from ..easyconfigs.common import check_parameter_names
from ..errors import InfeasibleCellError, InputError, format_suggestion
from ..matrix import addons, cells
from ..matrix.cells import Cell
from ..matrix.conditions import NameVersion, Rule, RuleSet
from ..matrix.loader import PATCH_RULES, Matrix
from ..matrix.schema import TOOLS_SETTINGS
from ..matrix.settings import SettingsResolver
from ..patches.rules import PatchRules
from . import checksums, names
from .build import GENERATED_STATUSES, Build, check_total_output_size
from .kinds import CellPlanner
from .lock_entry import LockEntry
from .upstream.robot import RobotPath


class Plan:
    """The builds of a matrix. Neither a plan nor its builds change after construction.

    `locked` maps module names to lock entries. It is None if `ebtorch lock` is about to query the indexes.
    """

    def __init__(self, matrix: Matrix, robot: RobotPath, locked: Mapping[str, LockEntry] | None) -> None:
        check_parameter_names(matrix.get_site_mappings("parameters"))
        self.matrix = matrix
        self.robot = robot
        self.resolver = SettingsResolver(matrix)
        self.patch_rules = PatchRules(matrix.patch_rule_files, robot)
        self._planner = CellPlanner(robot, self.patch_rules, locked)
        self._addon_selector = addons.AddonSelector(matrix.addons)
        self._addon_exclusions = RuleSet(matrix.excludes)
        entry_cells, self._unused_exclusions = cells.expand_matrix(matrix)
        builds = []
        byte_count = 0
        for build in self._plan_builds(entry_cells):
            builds.append(build)
            # An approximate lower bound for the easyconfig's size, so most oversized matrices fail before rendering.
            # It omits the patches, because measuring them would take as long as rendering them.
            byte_count += len(ascii([group for group in build.parameters if "patches" not in group]))
            check_total_output_size(byte_count, build.cell)
        names.check_unique_names(builds)
        names.choose_defaults(builds)
        self.builds: Sequence[Build] = tuple(builds)

    def replace_builds(self, replacements: Iterable[tuple[Build, Build]]) -> Plan:
        """Return a copy of the plan with the new build of each (old, new) pair, also where other builds refer to it."""
        new_by_id = {id(old): new for old, new in replacements}
        copies = {id(build): replace(new_by_id.get(id(build), build)) for build in self.builds}
        for build in copies.values():
            # A cell that is not generated may have a PyTorch-tools build that is not in the plan.
            build.tools = copies.get(id(build.tools), build.tools)
            build.base = copies.get(id(build.base), build.base)
            build.needs = [copies[id(dependency)] for dependency in build.needs]
        plan = copy.copy(self)
        plan.builds = tuple(copies.values())
        return plan

    def select_builds(self, patterns: Sequence[str]) -> list[Build]:
        """Return the builds whose module or file name matches a glob pattern, or all if `patterns` is empty."""
        selected: dict[int, Build] = {}
        for pattern in patterns:
            pytorch_pattern, addon_pattern = candidates = names.get_name_candidates(pattern)
            matches = [
                build
                for build in self.builds
                if any(fnmatch.filter(map(str.lower, build.names), candidate) for candidate in candidates)
            ]
            if not matches:
                valid_names = (name for build in self.builds for name in build.names)
                hint = format_suggestion(addon_pattern if pattern[:1].isalpha() else pytorch_pattern, valid_names)
                raise InputError(f"no cell is called '{pattern}'. {hint}", self.matrix.path)
            selected.update({id(build): build for build in matches})
        return list(selected.values() if patterns else self.builds)

    def include_dependencies(self, builds: Sequence[Build]) -> list[Build]:
        """Return `builds` and their transitive dependencies in this plan, in installation order."""
        required_ids = set(map(id, builds))
        for build in reversed(self.builds):
            if id(build) in required_ids:
                required_ids.update(map(id, filter(None, (build.base, build.tools, *build.needs))))
        return [build for build in self.builds if id(build) in required_ids]

    def get_warnings(self) -> list[str]:
        """Return warnings about lines in the site's files that have no effect, or an effect that is easy to miss."""
        exclusions = [rule for rule in self._unused_exclusions if rule not in self._addon_exclusions.used_rules]
        warnings = [(rule.location, "this exclusion matches no cell") for rule in exclusions]
        for rule in self._addon_selector.get_unused_rules():
            warnings.append((rule.location, "this add-on matches no cell"))
        for rule in self.resolver.get_unused_overrides():
            warnings.append((rule.location, "this override matches no cell"))
        for rule in self.patch_rules.get_unused_rules():
            warnings.append((rule.location, f"the rule for {rule.section['name']} matches no cell"))
        for location, item in self.resolver.get_unused_removals():
            warnings.append((location, f"no cell has '{item}' to take out"))
        warnings += checksums.find_unused_checksums(self.matrix, self.builds)
        warnings += checksums.find_dropped_checksums(self.builds)
        site_files = self.matrix.get_site_files()
        messages = [f"{location}: {text}" for location, text in warnings if location.file in site_files]
        for path in self.patch_rules.find_patches_without_rule(self.matrix.path.parent / PATCH_RULES.parent):
            messages.append(f"{path}: this patch is not applied, because {PATCH_RULES} has no entry for it")
        return messages

    def _plan_builds(self, entry_cells: list[Cell]) -> Iterator[Build]:
        """Yield the build of each cell, with each PyTorch-tools before its first dependent, then the add-ons."""
        bases = []
        tools_by_name: dict[str, Build] = {}
        for cell in entry_cells:
            build = self._plan_cell(cell)
            if build.tools and build.status in GENERATED_STATUSES:
                if build.tools.name not in tools_by_name:
                    tools_by_name[build.tools.name] = build.tools
                    yield build.tools
                build.tools = tools_by_name[build.tools.name]
            bases.append(build)
            yield build
        addons_by_base_index: dict[int, list[Build]] = {}
        for index, cell in self._addon_selector.expand_cells(entry_cells, self._addon_exclusions):
            base = bases[index]
            sibling_addons = addons_by_base_index.setdefault(index, [])
            cell.base_settings = addon.get_inherited_settings(base.cell, base.settings)
            build = self._plan_cell(cell, base, sibling_addons)
            sibling_addons.append(build)
            yield build

    def _plan_cell(self, cell: Cell, base: Build | None = None, sibling_addons: Sequence[Build] = ()) -> Build:
        build = names.create_named_build(cell, self.resolver.resolve_settings(cell), base, self.robot)
        if cell.excluded_by:
            build.status, build.notes = "excluded", [f"excluded at {cell.excluded_by.location}"]
            return build
        # Match the rules first, so that an unrelated error does not cause a rule to be reported as unused.
        patch_rules = self._get_patch_rules(build)
        try:
            names.check_upstream_shadowing(build, self.robot)
            if cell.kind in ("source", "wheel"):
                self._add_tools(build)
            self._planner.plan_build(build, patch_rules, sibling_addons)
            if reason := build.settings.get("unverified"):
                if build.status == "ok":
                    build.status = "unverified"
                build.notes.append(reason)
        except InfeasibleCellError as error:
            build.status = "error" if cell.is_explicit else "dropped"
            build.notes = [str(error)]
        except InputError as error:
            build.status, build.notes = "error", [str(error)]
        return build

    def _add_tools(self, build: Build) -> None:
        """Set `build.tools`, except for a plain bundle and for a source build without a profile."""
        cell, settings = build.cell, build.settings
        if settings.get("plain_bundle"):
            return
        if cell.kind == "wheel" and settings.get("parameters", {}).get("easyblock") == "PythonBundle":
            raise InputError("for a plain PythonBundle, set 'plain_bundle: true' instead of 'easyblock'")
        if cell.kind == "source" and not settings["profiles"]:
            if keys := [key for section in cell.sections for key in TOOLS_SETTINGS if key in section]:
                raise InputError(f"a source build gets '{keys[0]}' through PyTorch-tools; add 'profile: generic'")
            return
        environment = {**settings.get("multinode_env", {}), **settings.get("container_env", {})}
        plugin_setting = interconnect.find_setting_requiring_plugin(environment)
        if plugin_setting and cell.accelerator.name in ("cuda", "rocm") and "network_plugin" not in settings:
            raise InfeasibleCellError(
                f"its settings have {plugin_setting}, so no job on several nodes could start. "
                "Set 'network_plugin' to the module or the directory of your aws-ofi-nccl or aws-ofi-rccl"
            )
        layers = [layer for arch in self.resolver.get_arches(cell) for layer in self.resolver.get_layers(cell, arch)]
        suffix = settings["tools"] = tools.get_versionsuffix(build.name, cell, settings, layers)
        tools_cell = replace(cell, addon=NameVersion(cells.TOOLS, tools.VERSION), arches=())
        tools_settings = tools.get_tools_settings(cell, settings, layers)
        build.tools = Build(tools_cell, tools_settings, f"{cells.TOOLS}-{tools.VERSION}{suffix}")
        build.tools.parameters = tools.build_parameters(suffix, tools_settings)

    def _get_patch_rules(self, build: Build) -> list[Rule]:
        """Return the patch rules that match the cell, except those that `without` removes."""
        matches = self.patch_rules.get_matching_rules(build.cell)
        if not build.settings["without_patches"]:
            return matches
        rules = {rule.section["name"]: rule for rule in matches}
        for name, location in build.settings["without_patches"].items():
            self.resolver.record_removal(location, name, found=name in rules)
            rules.pop(name, None)
        return list(rules.values())
