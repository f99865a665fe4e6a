"""Plan a build for each of the four kinds of cell: container, add-on, source build and wheel cell."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from ..easyconfigs import addon, container, cuda_libraries, source_build
from ..easyconfigs.common import get_source_checksums
from ..easyconfigs.rendering import render
from ..easyconfigs.wheel_bundle import Bundle, group_wheels_by_arch
from ..errors import InfeasibleCellError, InputError
from ..matrix import addons
from ..matrix.conditions import NameVersion, Rule
from ..patches.rules import PatchRules
from . import new_release
from .build import GENERATED_STATUSES, Build
from .lock_entry import LockEntry
from .upstream.dependencies import DependencyResolver, get_dependency_spec, has_external_python
from .upstream.robot import RobotPath
from .upstream.toolchains import Package, ToolchainGeneration
from .versions import compatibility


class CellPlanner:
    def __init__(self, robot: RobotPath, patch_rules: PatchRules, locked: Mapping[str, LockEntry] | None) -> None:
        self._patch_rules, self._locked = patch_rules, locked
        self._get_generation = cache(lambda toolchain: ToolchainGeneration(toolchain, robot))
        self._get_cached_resolver = cache(self._create_resolver)

    def plan_build(self, build: Build, patch_rules: list[Rule], sibling_addons: Sequence[Build]) -> None:
        """Set the build's status, patches, dependencies and parameters, or raise InfeasibleCellError.

        For an add-on, `sibling_addons` are the add-ons that have been planned for the same base.
        """
        if build.base:
            build.parameters = self._plan_addon(build, patch_rules, build.base, sibling_addons)
        elif build.cell.kind == "wheel":
            self._plan_wheel_cell(build)
        elif build.cell.kind == "source":
            build.parameters = self._plan_source_build(build, patch_rules)
        else:
            build.parameters = self._plan_container(build, patch_rules)

    def _plan_container(self, build: Build, patch_rules: list[Rule]) -> render.ParameterGroups:
        cell, settings = build.cell, build.settings
        build.patches = list(map(self._patch_rules.get_patch, patch_rules))
        _apply_compatibility_checks(build, python=cell.python)
        if not settings.get("image_dirs") and not all(get_source_checksums(cell, settings).values()):
            if build.status == "ok":
                build.status = "unverified"
            build.notes.append("a source has no checksum")
        return container.build_parameters(cell, settings, build.patches)

    def _plan_addon(
        self, build: Build, patch_rules: list[Rule], base: Build, sibling_addons: Sequence[Build]
    ) -> render.ParameterGroups:
        needs = [_find_required_addon(need, base, sibling_addons) for need in build.cell.sections[0].get("needs", [])]
        build.needs = list({dependency.name: dependency for dependency in needs}.values())
        specs: list[Any] = []
        if base.bundle:
            # EasyBuild honours --prefer-python-search-path only if Python is a direct dependency.
            specs += [get_dependency_spec(package) for package, _ in base.bundle.required if package.name == "Python"]
        for dependency in (base, *build.needs):
            if dependency.status not in GENERATED_STATUSES:
                raise InfeasibleCellError(f"it depends on {dependency.module}, whose status is '{dependency.status}'")
            specs.append(tuple(filter(None, (dependency.software, dependency.version, dependency.versionsuffix))))
        build.patches = list(map(self._patch_rules.get_patch, patch_rules))
        return addon.build_parameters(build.cell, build.settings, build.patches, build.versionsuffix, specs)

    def _plan_source_build(self, build: Build, patch_rules: list[Rule]) -> render.ParameterGroups:
        cell, settings = build.cell, build.settings
        accelerator = cell.accelerator.name
        if accelerator not in ("cpu", "cuda"):
            raise InfeasibleCellError(
                f"EasyBuild cannot build PyTorch for {accelerator} from source. Use a container: an entry with "
                "'image_uri' and no 'toolchain', or one from 'ebtorch list --matrix shipped'. "
                "For a native module from the official wheels, add 'wheels: [torch]'."
            )
        resolver = self._get_resolver(build)
        python = _get_python_version(build, resolver)
        gcc_too_new = "gcc" in _apply_compatibility_checks(build, python=python, gcc=resolver.generation.gcc)
        self._patch_rules.require_written_for(cell)
        build.patches = list(map(self._patch_rules.get_patch, patch_rules))
        if set(cell.like) - {cell.pytorch}:
            new_release.adapt_to_release(build, resolver, python)
            settings, resolver = build.settings, self._get_resolver(build)
        names = [name for group in source_build.get_dependency_names(cell, settings).values() for name in group]
        resolver.check_pins(names)
        build.dependencies = [resolver.resolve_dependency(name) for name in names]

        checksums = settings.get("checksums", {})
        missing: list[Package] = [package for package, _ in build.dependencies if not package.path]
        for package in missing:
            library = cuda_libraries.derive_easyconfig(package, resolver, checksums, gcc_too_new=gcc_too_new)
            build.derived_libraries.append(library)
            missing += [other for other in library.dependencies if not other.path and other not in missing]
        return source_build.build_parameters(cell, settings, build.patches, resolver, gcc_too_new=gcc_too_new)

    def _plan_wheel_cell(self, build: Build) -> None:
        if build.cell.accelerator.name == "xpu":
            raise InfeasibleCellError(
                "Intel's wheels bring their own mpirun, libmpi and compiler libraries, which would replace "
                "the toolchain's. Use a container for Intel's GPUs."
            )
        resolver = self._get_resolver(build)
        entry = (self._locked or {}).get(build.module, LockEntry())
        # The index takes precedence over the tables.
        uses_index = self._locked is None or bool(entry.wheels)
        failed_checks = _apply_compatibility_checks(
            build,
            python=_get_python_version(build, resolver),
            gcc=resolver.generation.gcc,
            waived=["wheel_index"] if uses_index else [],
        )
        allowed_checks = build.settings.get("allow", {})
        build.needs_index_check = "wheel_index" in failed_checks and "wheel_index" not in allowed_checks
        build.bundle = Bundle(build.cell, build.settings, resolver)
        if entry.missing_requirement and entry.missing_requirement in build.bundle.request["pip_requirements"]:
            raise InfeasibleCellError(
                f"'ebtorch lock' has found that its index has no wheel of {entry.missing_requirement}"
            )
        build.dependencies = build.bundle.dependencies
        if wheels := build.settings.get("pip_wheels"):
            build.set_wheels(group_wheels_by_arch(build.cell, wheels), {})

    def _get_resolver(self, build: Build) -> DependencyResolver:
        cell, pins = build.cell, build.settings.get("pins", {})
        accelerator, version = cell.accelerator
        if accelerator == "cuda" and not version:
            raise InputError(f"a {cell.kind} build needs the version of CUDA's easyconfig, such as cuda/12.1.1")
        cuda = version if accelerator == "cuda" else ""
        return self._get_cached_resolver(cell.toolchain, cuda, cell.python, tuple(pins.items()))

    def _create_resolver(
        self, toolchain: NameVersion, cuda: str, python: str, pins: tuple[tuple[str, str], ...]
    ) -> DependencyResolver:
        return DependencyResolver(self._get_generation(toolchain), cuda, python, dict(pins))


def _get_python_version(build: Build, resolver: DependencyResolver) -> str:
    if has_external_python(build.settings):
        return build.cell.python
    return resolver.resolve_dependency("Python").package.version


def _apply_compatibility_checks(build: Build, *, python: str, gcc: str = "", waived: Collection[str] = ()) -> set[str]:
    """Set the build's status and notes, and return the failed checks.

    Raise InfeasibleCellError for a failed check that is neither in `waived` nor in the setting `allow`.
    """
    reasons = build.settings.get("allow", {})
    failed_checks = set()
    findings = compatibility.check_compatibility(build.cell, build.settings, python=python, gcc=gcc)
    for check, message, is_failure in findings:
        if is_failure:
            failed_checks.add(check)
        if check in waived:
            continue
        if is_failure and check not in reasons:
            raise InfeasibleCellError(f"{message}. If you know better, add 'allow: {{{check}: YOUR REASON}}'.")
        build.notes.append(f"{message}; allowed: {reasons[check]}" if is_failure else message)
    if failed_checks - set(waived):
        build.status = "allowed"
    else:
        build.status = "unverified" if build.notes else "ok"
    return failed_checks


def _find_required_addon(need: NameVersion, base: Build, sibling_addons: Sequence[Build]) -> Build:
    """Return the only add-on that matches `need`, an item of `needs`, or raise InputError."""
    matches = [
        build
        for build in sibling_addons
        if addons.satisfies_dependency(build.cell.addon, need) and build.status != "excluded"
    ]
    if not matches:
        raise InputError(
            f"it needs {need}, which is not selected for {base.module}; "
            "give both add-ons the same 'when', 'unless' and exclusions"
        )
    if len(matches) > 1:
        choices = " and ".join(build.module for build in matches[:2])
        raise InputError(f"it needs {need}, which both {choices} are; write NAME/VERSION, or narrow their 'when'")
    return matches[0]
