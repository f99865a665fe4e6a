"""Determine which Python packages the modules on the robot path install."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from easybuild.framework.easyconfig.easyconfig import get_easyblock_class
from packaging.utils import canonicalize_name

from .robot import parse_easyconfig
from .templates import TemplateResolver
from .toolchains import Package, ToolchainGeneration


class InstalledPackage(NamedTuple):
    version: str
    module: Package


@cache
def _read_parameters(module: Package) -> dict[str, Any]:
    return parse_easyconfig(module.path) if module.path else {}


@cache
def get_installed_packages(module: Package) -> dict[str, InstalledPackage]:
    """Return the packages that `module` itself installs, by canonical project name."""
    values = _read_parameters(module)
    easyblock = get_easyblock_class(
        values.get("easyblock"), name=module.name, error_on_failed_import=False, error_on_missing_easyblock=False
    )
    class_names = {base_class.__name__ for base_class in easyblock.__mro__} if easyblock else set()
    versions = {module.name: module.version} if "PythonPackage" in class_names else {}
    if class_names & {"PythonBundle", "EB_Python"} or values.get("exts_defaultclass") == "PythonPackage":
        for options in TemplateResolver(values).iter_extensions(values):
            versions[options["name"]] = options["version"]
    return {canonicalize_name(name): InstalledPackage(version, module) for name, version in versions.items()}


def sort_in_load_order(modules: Iterable[Package], generation: ToolchainGeneration) -> list[Package]:
    """Return `modules` and their transitive dependencies, dependencies first."""
    order: list[Package] = []
    seen: set[Package] = set()

    def visit_module(module: Package) -> None:
        seen.add(module)
        # The dependencies of Python itself cannot contain Python packages.
        if module.name != "Python":
            for dependency in map(generation.find_dependency, _read_parameters(module).get("dependencies", [])):
                if dependency and dependency not in seen:
                    visit_module(dependency)
        order.append(module)

    for module in modules:
        if module not in seen:
            visit_module(module)
    return order


def get_importable_packages(modules: Iterable[Package], generation: ToolchainGeneration) -> dict[str, InstalledPackage]:
    """Return the packages that are importable with `modules` loaded. A module shadows its dependencies' packages."""
    packages: dict[str, InstalledPackage] = {}
    for module in sort_in_load_order(modules, generation):
        packages.update(get_installed_packages(module))
    return packages
