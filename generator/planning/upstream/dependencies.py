"""Resolve the version of each dependency of a source build or a wheel cell."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from ...easyconfigs.rendering.literals import Code
from ...errors import InfeasibleCellError, InputError, format_suggestion
from ...matrix.conditions import NameVersion, satisfies_constraint
from ...matrix.settings import Settings
from ..versions import tables
from .toolchains import Package, ToolchainGeneration, list_packages

# The libraries whose easyconfigs ebtorch derives for a CUDA version that lacks them.
DERIVABLE_LIBRARIES = ("cuDNN", "NCCL", "magma", "UCX-CUDA")


class ResolvedDependency(NamedTuple):
    package: Package
    reason: str


class DependencyResolver:
    """Resolves dependency names for one toolchain, CUDA version, Python version and set of pins."""

    def __init__(self, generation: ToolchainGeneration, cuda: str, python: str, pins: Mapping[str, str]) -> None:
        self.generation = generation
        self.cuda = cuda
        self._python = python
        self._pins = {name.lower(): version for name, version in pins.items()}
        self._pin_names = list(pins)
        self._cache: dict[str, ResolvedDependency] = {}

    def check_pins(self, dependency_names: list[str]) -> None:
        """Reject a pin for CUDA or for a nonexistent package. A pin for another cell's dependency is valid."""
        if "cuda" in self._pins:
            raise InputError("'pins' cannot choose CUDA; write 'accelerator: cuda/VERSION'")
        valid_names = [*dependency_names, *DERIVABLE_LIBRARIES]
        for name in self._pin_names:
            if name.lower() not in map(str.lower, valid_names) and not list_packages(self.generation.robot, name):
                raise InputError(
                    f"'pins' names {name}, which is not on the robot path. {format_suggestion(name, valid_names)}"
                )

    def resolve_dependency(self, name: str) -> ResolvedDependency:
        """Raise InfeasibleCellError if no version is available, and InputError if `name` is unknown or needs a pin."""
        if name not in self._cache:
            self._cache[name] = self._resolve_cuda() if name == "CUDA" else self._resolve_package(name)
        return self._cache[name]

    def resolve_template_dependency(self, spec: tuple[Any, ...]) -> Package:
        """Resolve a dependency tuple of the easyconfig that another one is derived from.

        Prefer the version that the toolchain loads, then the one in `spec`. CUDA is always the cell's.
        """
        name = spec[0]
        package = name != "CUDA" and (
            self.generation.loaded_packages.get(name) or self.generation.find_dependency(spec)
        )
        return package or self.resolve_dependency(name).package

    def _resolve_cuda(self) -> ResolvedDependency:
        available = {package.label: package for package in list_packages(self.generation.robot, "CUDA")}
        if self.cuda not in available:
            raise InfeasibleCellError(
                f"the robot path has no easyconfig for CUDA {self.cuda}. {format_suggestion(self.cuda, available)}"
            )
        return ResolvedDependency(available[self.cuda], "the cell's accelerator")

    def _resolve_package(self, name: str) -> ResolvedDependency:
        toolchain, pin = self.generation.toolchain, self._pins.get(name.lower())
        candidates = [package for package in self.generation.get_packages(name) if package.cuda in ("", self.cuda)]
        if name == "Python":
            constraint = NameVersion(version=self._python or "3")
            candidates = [
                package
                for package in candidates
                if satisfies_constraint(constraint, NameVersion(version=package.version))
            ]
        if pin:
            matches = [package for package in candidates if package.label == pin]
            matches = matches or [package for package in candidates if package.version == pin and package.cuda]
        else:
            matches = [package for package in candidates if self._is_default_variant(package)]
        if matches:
            label = self._require_single_version(name, [package.label for package in matches])
            package = next(package for package in matches if package.label == label)
            return ResolvedDependency(package, "pinned" if pin else f"the only version for {toolchain}")
        if name in DERIVABLE_LIBRARIES and self.cuda:
            return self._resolve_derived_library(name, pin)
        robot = self.generation.robot
        if not list_packages(robot, name):
            # An error, because dropping the cell would let a typo delete its easyconfig.
            hint = format_suggestion(name, robot.list_names_with_same_initial(name))
            raise InputError(f"the robot path has no package called {name}. {hint}")
        version = pin or (self._python if name == "Python" else "")
        requested = f"{name} {version}" if version else name
        message = f"the robot path has no {requested} for {toolchain}"
        if self.cuda:
            message += f" and CUDA {self.cuda}"
        if available := ", ".join(dict.fromkeys(package.label for package in self.generation.get_packages(name))):
            message += f" (it has {available})"
        raise InfeasibleCellError(
            f"{message}; add an easyconfig, change 'pins', or leave the dependency out with 'without'"
        )

    def _is_default_variant(self, package: Package) -> bool:
        """Return False for variants such as -bare and for non-CUDA system toolchain packages, which need a pin."""
        if package.cuda:
            return True
        return bool(package.toolchain.name) and (not package.suffix or package.suffix.startswith("-Python-3"))

    def _require_single_version(self, name: str, labels: list[str]) -> str:
        """Return the only distinct item of `labels`, or raise InputError if there are several."""
        versions = list(dict.fromkeys(label.removesuffix(f"-CUDA-{self.cuda}") for label in labels))
        distinct_labels = list(dict.fromkeys(labels))
        if len(distinct_labels) > 1:
            choices = versions if len(versions) == len(distinct_labels) else distinct_labels
            raise InputError(
                f"{name} has several versions for {self.generation.toolchain}: {', '.join(choices)}. "
                f"Choose one with 'pins: {{{name}: VERSION}}'."
            )
        return distinct_labels[0]

    def _resolve_derived_library(self, name: str, pin: str | None) -> ResolvedDependency:
        """Select the version and the toolchain of a CUDA library whose easyconfig ebtorch will generate."""
        if name == "UCX-CUDA":
            # It is a plugin for the UCX that the toolchain's MPI uses.
            pin = pin or self.resolve_template_dependency(("UCX",)).version
        templates = [package for package in list_packages(self.generation.robot, name) if package.cuda]
        if not templates:
            raise InfeasibleCellError(
                f"the robot path has no easyconfig of {name} to derive one for CUDA {self.cuda} from"
            )
        if name == "cuDNN":
            cuda_major = tables.parse_release(self.cuda)[0]
            closest = [package for package in templates if tables.parse_release(package.cuda)[0] == cuda_major]
        else:
            closest = [package for package in templates if package.toolchain in self.generation.members]
        version = pin or self._require_single_version(name, [package.version for package in closest or templates])
        # The newest easyconfig determines which subtoolchain the package is built with.
        subtoolchain = next((package.toolchain.name for package in reversed(templates) if package.toolchain.name), "")
        toolchain = next((member for member in self.generation.members if member.name == subtoolchain), None)
        if subtoolchain and not toolchain:
            raise InfeasibleCellError(
                f"{name} is built with {subtoolchain}, which is no part of {self.generation.toolchain}"
            )
        suffix = f"-CUDA-{self.cuda}"
        package = Package(name, version.removesuffix(suffix), toolchain or NameVersion(), suffix)
        reason = "pinned" if pin else "the only version near it"
        return ResolvedDependency(package, f"{reason}; generated, since none exists")


@cache
def get_dependency_spec(package: Package) -> tuple[Any, ...]:
    """Return the tuple for `package` in an easyconfig's `dependencies`."""
    suffix = "-CUDA-%(cudaver)s" if package.cuda else package.suffix
    if not package.toolchain.name:
        return package.name, package.version, suffix, Code("SYSTEM")
    return (package.name, package.version, suffix) if suffix else (package.name, package.version)


def get_external_module_specs(settings: Settings) -> list[tuple[Any, ...]]:
    return [(name, Code("EXTERNAL_MODULE")) for name in settings.get("external_modules", [])]


def has_external_python(settings: Settings) -> bool:
    return any("python" in name.lower() for name in settings.get("external_modules", []))
