"""The contents of a wheel cell: upstream's modules where they are compatible, otherwise files from an index."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..errors import InfeasibleCellError, InputError
from ..matrix.cells import Cell
from ..matrix.schema import ARCHES
from ..matrix.settings import Settings
from ..planning.upstream import python_packages
from ..planning.upstream.dependencies import DependencyResolver, ResolvedDependency, has_external_python
from ..planning.upstream.python_packages import InstalledPackage
from ..planning.versions import tables
from . import official_wheels, requirements

# torch builds C++ extensions with Ninja.
_REQUIRED_MODULES = ("Python", "SciPy-bundle", "Ninja")
# Each is used only if its version satisfies the requirements.
_OPTIONAL_MODULES = ("networkx", "sympy", "Pillow")


class Bundle:
    def __init__(self, cell: Cell, settings: Settings, resolver: DependencyResolver) -> None:
        self.cell, self.resolver = cell, resolver
        settings = {**settings, "wheels": list(dict.fromkeys(["torch", *settings.get("wheels", [])]))}
        # The input of `ebtorch lock`, under the parameter names of a container's easyconfig.
        self.request: Settings = {
            **{key: settings[key] for key in ("pip_index_url", "pip_wheels", "glibc") if settings.get(key)},
            **official_wheels.get_requirement_settings(cell, settings),
            **official_wheels.get_torch_index_settings(cell, settings),
        }
        self._requirements = _parse_requirements(self.request)
        self._has_external_python = has_external_python(settings)
        required_names, optional_names = list(_REQUIRED_MODULES), list(_OPTIONAL_MODULES)
        if self._has_external_python:
            if not cell.python:
                raise InputError("its Python is an external module; give that one's version, as in 'python: 3.11'")
            # The toolchain's Python packages work only with the toolchain's Python.
            required_names, optional_names = [], []
            if "pip_wheels" not in settings:
                self.request["pip_requirements"].append("numpy")
        required_names += settings.get("dependencies", [])
        if resolver.cuda:
            required_names.insert(0, "CUDA")
        resolver.check_pins([*required_names, *_OPTIONAL_MODULES, "patchelf"])
        self.required = [resolver.resolve_dependency(name) for name in dict.fromkeys(required_names)]
        for package, _ in self.required:
            if not package.path:
                raise InfeasibleCellError(
                    f"the robot path has no {package.stem}; a wheel cell takes CUDA's libraries from wheels"
                )
        self.patchelf = resolver.resolve_dependency("patchelf") if resolver.cuda else None
        pinned_names = set(map(str.lower, settings.get("pins", {})))
        self.optional: list[ResolvedDependency] = []
        for name in optional_names:
            try:
                if name not in required_names:
                    self.optional.append(resolver.resolve_dependency(name))
            except (InfeasibleCellError, InputError):
                # If the toolchain has no version or several, fall back to a wheel.
                if name.lower() in pinned_names:
                    raise
        self.files: dict[str, list[LockedFile]] = {}  # by architecture
        self.needed_by: dict[str, list[str]] = {}  # the dependents of each resolved package, from a file or a module

    @property
    def python(self) -> str:
        if self._has_external_python:
            return self.cell.python
        return self.resolver.resolve_dependency("Python").package.version

    @cached_property
    def _required_module_packages(self) -> dict[str, InstalledPackage]:
        modules = [package for package, _ in self.required]
        return python_packages.get_importable_packages(modules, self.resolver.generation)

    @cached_property
    def available_packages(self) -> dict[str, InstalledPackage]:
        """The packages of the required and optional modules. They need no file if their versions are compatible."""
        packages: dict[str, InstalledPackage] = {}
        for module, _ in self.optional:
            packages.update(python_packages.get_installed_packages(module))
        return {**packages, **self._required_module_packages}

    def set_files(self, urls_by_arch: dict[str, list[str]], needed_by: dict[str, list[str]]) -> None:
        """Set `files` and `needed_by`. Raise InputError if the files do not match the cell."""
        try:
            self.files = {arch: list(map(LockedFile.from_url, urls_by_arch[arch])) for arch in sorted(urls_by_arch)}
        except ValueError:
            raise InputError("each item of 'pip_wheels' must be https://HOST/PATH.whl#sha256=HASH") from None
        self.needed_by = needed_by
        for arch, files in self.files.items():
            if any("@" in file.base_url.split("/")[2] for file in files):
                raise InputError(
                    "remove the credentials from 'pip_wheels'; eb has --http-header-fields-urlpat for them"
                )
            versions = {file.project: file.version for file in files}
            self._check_torch_version(arch, versions.get("torch", "missing"))
            if "numpy" in versions and not self._has_external_python:
                raise InputError("NumPy comes from SciPy-bundle; take it out of 'pip_wheels'")
            # A lock's files are resolved from the requirements. Only a site's explicit list needs this check.
            if "pip_wheels" in self.request:
                self._check_requirements(arch, versions)

    def _check_torch_version(self, arch: str, version: str) -> None:
        pytorch = self.cell.pytorch
        index = tables.get_wheel_index_name(pytorch, self.cell.accelerator)
        release, _, local_label = version.partition("+")
        # A wheel from PyPI has no local version label. The sanity check verifies its accelerator.
        is_other_build = local_label and not re.match(rf"{re.escape(index)}(?!\d)", local_label)
        if is_other_build or not release[0].isdigit() or tables.parse_release(release) != tables.parse_release(pytorch):
            raise InputError(f"its torch for {arch} is {version}, and not {pytorch} for {index}")

    def _check_requirements(self, arch: str, file_versions: dict[str, str]) -> None:
        """Check that a file or a required module satisfies each requirement that has no marker."""
        for requirement in self._requirements:
            name = canonicalize_name(requirement.name)
            version = file_versions.get(name)
            if not version and name in self._required_module_packages:
                version = self._required_module_packages[name].version
            if not requirement.marker and not (version and requirement.specifier.contains(version, prereleases=True)):
                raise InputError(
                    f"'pip_wheels' has no {requirement} for {arch}; remove that key, and run 'ebtorch lock'"
                )

    @property
    def bundled_files(self) -> dict[str, LockedFile]:
        """One file for each project that any architecture installs."""
        return {file.project: file for files in self.files.values() for file in files}

    @property
    def requested_projects(self) -> set[str]:
        return {canonicalize_name(requirement.name) for requirement in self._requirements}

    @property
    def dependency_packages(self) -> dict[str, InstalledPackage]:
        """The packages that are importable from the modules in `dependencies`."""
        modules = [package for package, _ in self.dependencies]
        return python_packages.get_importable_packages(modules, self.resolver.generation)

    @property
    def dependencies(self) -> list[ResolvedDependency]:
        """The required modules, plus the optional ones that provide a resolved package."""
        if not self.needed_by:
            return self.required
        project_sets = [{file.project for file in files} for files in self.files.values()]
        unbundled = {name for name in self.needed_by if not all(name in projects for projects in project_sets)}
        used_modules = {self.available_packages[name].module for name in unbundled & self.available_packages.keys()}
        return self.required + [dependency for dependency in self.optional if dependency.package in used_modules]

    def iter_package_origins(self) -> Iterator[tuple[bool, str, str]]:
        """Yield for each package: whether it is bundled, its description, and the reason or the providing module."""
        files = self.bundled_files
        for name in sorted({*files, *self.needed_by}):
            available, dependents = self.available_packages.get(name), self.needed_by.get(name)
            suffix = f", for {', '.join(dependents)}" if dependents else ""
            if name in files and available:
                reason = f"{available.module.stem} has {available.version}, which is incompatible"
                yield True, f"{name} {files[name].version}{suffix}", reason
            elif name in files:
                yield True, f"{name} {files[name].version}{suffix}", "none of its modules has these"
            elif available:
                yield False, f"{name} {available.version}{suffix}", available.module.stem


def _parse_requirements(request: Settings) -> list[Requirement]:
    """Parse `pip_requirements`. Reject any index or requirement that cannot be locked."""
    for key in "pip_index_url", "torch_index_url":
        if not request.get(key, "http://").startswith(("http://", "https://")):
            raise InputError(f"a wheel cell needs an http or https URL in '{key}', since eb downloads each file")
    try:
        return requirements.parse_named_requirements(request["pip_requirements"])
    except InputError as error:
        raise InputError(
            f"{error}, and a wheel cell takes only names and versions in 'pip_requirements'; "
            "install such a package with an easyconfig of its own"
        ) from None


def group_wheels_by_arch(cell: Cell, wheels: list[str] | dict[str, list[str]]) -> dict[str, list[str]]:
    """Return `pip_wheels` as a mapping. A list applies to the architecture in its file names, or else to the cell's."""
    if isinstance(wheels, dict):
        return wheels
    paths = [url.partition("#")[0].partition("?")[0] for url in wheels]
    arches = [arch for arch in ARCHES if any(path.endswith(f"{arch}.whl") for path in paths)]
    if len(arches) > 1:
        raise InputError(f"'pip_wheels' has files for {' and '.join(arches)}; give a list under each one's name")
    return dict.fromkeys(arches or cell.arches or ARCHES, wheels)
