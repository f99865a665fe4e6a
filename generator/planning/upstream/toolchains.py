"""List the packages on the robot path that belong to one toolchain generation."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from easybuild.tools.toolchain.utilities import search_toolchain

from ...errors import InfeasibleCellError, InputError, format_suggestion
from ...matrix.conditions import NameVersion
from .robot import RobotPath, parse_easyconfig


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    toolchain: NameVersion  # empty for the system toolchain
    suffix: str
    path: Path | None = field(default=None, hash=False)  # None if ebtorch generates the easyconfig

    @property
    def label(self) -> str:
        return self.version + self.suffix

    @property
    def cuda(self) -> str:
        """The CUDA version that the package is built for, or ''."""
        return self.suffix.removeprefix("-CUDA-") if re.fullmatch(r"-CUDA-[\d.]+", self.suffix) else ""

    @property
    def stem(self) -> str:
        """The easyconfig's file name, without .eb."""
        return "-".join(filter(None, (self.name, self.version, *self.toolchain))) + self.suffix


@cache
def _get_toolchain_classes() -> dict[str, Any]:
    return {toolchain.NAME: toolchain for toolchain in search_toolchain("")[1] if toolchain.NAME}


@cache
def canonicalize_toolchain(toolchain: NameVersion, robot: RobotPath) -> NameVersion:
    """Return `toolchain` in EasyBuild's letter case. A site-defined toolchain is recognized by its easyconfigs."""
    names = {name.lower(): name for name in _get_toolchain_classes()}
    if toolchain.name.lower() in names:
        return NameVersion(names[toolchain.name.lower()], toolchain.version)
    if not robot.list_versions(toolchain.name):
        hint = format_suggestion(toolchain.name, names.values())
        raise InputError(f"EasyBuild has no toolchain '{toolchain.name}', and nor has the robot path. {hint}")
    return toolchain


@cache
def list_packages(robot: RobotPath, name: str) -> list[Package]:
    """Return a Package for every easyconfig of `name`, parsed from the file name."""
    toolchain_names = "|".join(map(re.escape, _get_toolchain_classes()))
    pattern = rf"(.+?)(?:-({toolchain_names})-(\d[^-]*)(-.*)?|(-CUDA-[\d.]+))?"
    packages = []
    for full_version in robot.list_versions(name):
        if match := re.fullmatch(pattern, full_version):
            toolchain = NameVersion(match[2] or "", match[3] or "")
            suffix = match[4] or match[5] or ""
            packages.append(Package(name, match[1], toolchain, suffix, robot.find_easyconfig(name, full_version)))
    return packages


class ToolchainGeneration:
    """A toolchain and its subtoolchains. EasyBuild's lookup of these would need a modules tool."""

    def __init__(self, toolchain: NameVersion, robot: RobotPath) -> None:
        self.toolchain = toolchain
        self.robot = robot
        if not robot.find_easyconfig(*toolchain):
            message = f"the robot path has no easyconfig for {toolchain}"
            if other_versions := robot.list_versions(toolchain.name):
                raise InfeasibleCellError(f"{message}. {format_suggestion(toolchain.version, other_versions)}")
            # An error, because dropping the cells would let a wrong robot path delete their easyconfigs.
            raise InputError(f"{message}. Toolchains need easybuild-easyconfigs; install it, or give --robot-paths.")
        self.get_packages = cache(self._find_packages)
        self.members = [toolchain]
        for member in self.members:
            self.members += [child for child in self._find_subtoolchains(member) if child not in self.members]
        self.gcc = next((member.version for member in self.members if member.name == "GCCcore"), "")

    def _find_subtoolchains(self, toolchain: NameVersion) -> list[NameVersion]:
        path = self.robot.find_easyconfig(*toolchain)
        specs = parse_easyconfig(path).get("dependencies", []) if path else []
        versions = {name: version for name, version, *_ in specs}
        classes = _get_toolchain_classes()
        # The class of a site-defined toolchain is not loaded here.
        names = (classes[toolchain.name].SUBTOOLCHAIN or []) if toolchain.name in classes else list(versions)
        # A subtoolchain that is not a dependency, such as gompi under foss, has its parent's version.
        children = [NameVersion(name, versions.get(name, toolchain.version)) for name in _flatten_names(names)]
        return [child for child in children if child.name in classes and self.robot.find_easyconfig(*child)]

    def _find_packages(self, name: str) -> list[Package]:
        """Return the packages of this generation, highest toolchain first, then those of the system toolchain."""
        packages = []
        for member in self.members:
            for full_version in self.robot.list_versions(name):
                version, separator, suffix = f"{full_version}-".partition(f"-{member.name}-{member.version}-")
                if separator:
                    path = self.robot.find_easyconfig(name, full_version)
                    packages.append(Package(name, version, member, f"-{suffix}"[:-1], path))
        paths = {package.path for package in packages}
        system_packages = [package for package in list_packages(self.robot, name) if not package.toolchain.name]
        return packages + [package for package in system_packages if package.path not in paths]

    @cached_property
    def loaded_packages(self) -> dict[str, Package]:
        """The toolchain's transitive dependencies, by name. Another version of one would conflict with it."""
        packages: dict[str, Package] = {}
        paths = [self.robot.find_easyconfig(*self.toolchain)]
        for path in filter(None, paths):
            for spec in parse_easyconfig(path).get("dependencies", []):
                package = self.find_dependency(spec)
                if package and package.name not in packages:
                    packages[package.name] = package
                    paths.append(package.path)
        return packages

    def find_dependency(self, spec: tuple[Any, ...]) -> Package | None:
        """Return the package for a tuple in an easyconfig's `dependencies`."""
        label = "".join(map(str, spec[1:3]))
        return next((package for package in self.get_packages(spec[0]) if package.label == label), None)


def _flatten_names(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else [name for item in names for name in _flatten_names(item)]
