"""Find the module that provides a Python requirement, among a build's dependencies or on the robot path."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from easybuild.tools import LooseVersion
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ...matrix.conditions import NameVersion, satisfies_constraint
from . import python_packages
from .toolchains import Package, ToolchainGeneration


class Provider(NamedTuple):
    module: Package | None  # the best match, or None if no module has the package
    version: str  # of the package in `module`
    is_new: bool = False  # `module` is not yet a dependency of the build
    is_compatible: bool = True
    is_too_new: bool = False  # such a version often works once a patch has relaxed the requirement


def find_provider(requirement: Requirement, modules: list[Package], generation: ToolchainGeneration) -> Provider:
    """Return the best provider of `requirement`, preferring `modules` and their dependencies."""
    name = canonicalize_name(requirement.name)
    current = Provider(None, "", is_compatible=False)
    if installed := python_packages.get_importable_packages(modules, generation).get(name):
        current = _evaluate_provider(requirement, installed.module, installed.version)
    for module in python_packages.sort_in_load_order(modules, generation):
        if canonicalize_name(module.name) == name:
            current = _evaluate_provider(requirement, module, module.version)
    if current.is_compatible:
        return current
    # A second version of a transitive dependency would conflict with the first.
    other_modules = [module for module in modules if canonicalize_name(module.name) != name]
    for module in python_packages.sort_in_load_order(other_modules, generation):
        if canonicalize_name(module.name) == name:
            return current
    candidates = [
        _evaluate_provider(requirement, module, module.version)._replace(is_new=True)
        for module in _find_modules_by_name(name, generation)
    ]
    # The oldest compatible version is closest to the one that the toolchain was tested with.
    ranked = [provider for provider in candidates if provider.is_compatible]
    ranked += [provider for provider in (current, *candidates) if provider.is_too_new]
    return ranked[0] if ranked else current


def _evaluate_provider(requirement: Requirement, module: Package, version: str) -> Provider:
    value = NameVersion(version=version)
    is_compatible = satisfies_constraint(NameVersion(version=str(requirement.specifier)), value)
    is_new_enough = satisfies_constraint(NameVersion(version=_get_lower_bounds(requirement.specifier)), value)
    return Provider(module, version, is_compatible=is_compatible, is_too_new=is_new_enough and not is_compatible)


def _get_lower_bounds(specifiers: SpecifierSet) -> str:
    return ",".join(
        f"{'>' if specifier.operator == '>' else '>='}{specifier.version.removesuffix('.*')}"
        for specifier in specifiers
        if specifier.operator in (">", ">=", "==", "~=")
    )


def _find_modules_by_name(project: str, generation: ToolchainGeneration) -> Iterable[Package]:
    """Return the generation's modules without a suffix whose canonical name is `project`, oldest first."""
    similar_names = generation.robot.list_names_with_same_initial(project)
    names = {project, *(name for name in similar_names if canonicalize_name(name) == project)}
    modules = [module for name in sorted(names) for module in generation.get_packages(name)]
    modules = [module for module in modules if module.toolchain.name and not module.suffix]
    return sorted(modules, key=lambda module: LooseVersion(module.version))
