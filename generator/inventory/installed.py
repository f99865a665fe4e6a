"""The modules that ebtorch has installed, and their packages."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model import native_metadata
from easybuild.easyblocks.generic._ebtorch.model.manifest import (
    MANIFEST_PATH,
    AddonManifest,
    ContainerManifest,
    NativeManifest,
)
from easybuild.easyblocks.generic.pytorchcontainer import Revisions, list_python_packages

from ..easyconfigs.rendering import fingerprints
from ..errors import InputError, format_suggestion
from . import module_files
from .installations import Site
from .module_files import ModuleFile

# Before 0.5.0, this file ordered sys.path.
_LEGACY_ORDER_FILE = "lib/python*/site-packages/module-order.pth"


@dataclass
class Installation:
    """An installed module. A source build or a plain PythonBundle has neither a manifest nor revisions."""

    directory: Path

    @property
    def module(self) -> str:
        return f"{self.directory.parent.name}/{self.directory.name}"

    @cached_property
    def store(self) -> Revisions | None:
        return Revisions(self.directory) if os.path.lexists(self.directory / MANIFEST_PATH) else None

    @cached_property
    def manifest(self) -> ContainerManifest | AddonManifest | NativeManifest | None:
        return self.store.load_manifest() if self.store else None

    @property
    def is_native(self) -> bool:
        return not self.store or isinstance(self.manifest, NativeManifest)

    def find_module_file(self, site: Site, number: int | None) -> ModuleFile | None:
        """Return the module file of revision `number`, or of the installation if that is None.

        A revision's copy gets the path of the file in the module tree, because loads are resolved relative to that.
        """
        tree_file = next(
            (file for file in site.module_files.find_by_installation(self.directory) if file.is_module), None
        )
        revision_files = (
            sorted(self.store.get_directory(number).glob("modulefile*")) if self.store and number is not None else []
        )
        return (
            replace(
                module_files.read_module_file(revision_files[0]),
                path=tree_file.path if tree_file else revision_files[0],
            )
            if revision_files
            else tree_file
        )

    def list_revisions(self) -> dict[int | None, bool]:
        """Map each revision number to whether it is current. Without revisions, the only key is None."""
        replaced_times = self.store.kept() if self.store else {}
        return {number: replaced is None for number, replaced in replaced_times.items()} or {None: True}

    def read_inventory(self, number: int | None = None) -> dict[str, Any]:
        if self.store:
            return self.store.read_inventory(number)
        return {"packages": list_python_packages(self.directory), "gaps": []}


def is_generated(directory: Path) -> bool:
    return any(fingerprints.has_fingerprint(path.read_bytes()) for path in directory.glob("easybuild/*.eb"))


def list_installations(site: Site) -> dict[str, Installation]:
    """Return the site's installations of ebtorch, and its generated source builds, by module name."""
    installations: dict[str, Installation] = {}
    for installation in map(Installation, site.list_installation_directories()):
        if installation.store or (
            installation.directory.parent.name == "PyTorch" and is_generated(installation.directory)
        ):
            # A hierarchical naming scheme can have one name several times.
            installations[
                str(installation.directory.relative_to(site.software))
                if installation.module in installations
                else installation.module
            ] = installation
    return installations


def find_installation(site: Site, name: str) -> Installation:
    """Return the site's installation with this module name or directory. Raise InputError if there is none."""
    installations = list_installations(site)
    for module, installation in installations.items():
        if module == name.strip().rstrip("/") or (os.path.isdir(name) and installation.directory.samefile(name)):
            return installation
    # In a hierarchical naming scheme, the module name differs from the directory name.
    files = {
        module: site.module_files.find_by_installation(installation.directory)
        for module, installation in installations.items()
    }
    matches = [module for module in installations if any(file.has_name(name.strip()) for file in files[module])]
    if matches[1:]:
        raise InputError(f"'{name}' is the name of several modules; give one of {', '.join(matches)}")
    if matches:
        return installations[matches[0]]
    hint = (
        format_suggestion(name, installations) if installations else "That directory has none; check EASYBUILD_PREFIX."
    )
    raise InputError(f"'{name}' is not a module that ebtorch has installed in {site.software}. {hint}")


def list_dependency_packages(
    site: Site, installation: Installation, number: int | None
) -> tuple[list[dict[str, str]], list[str]]:
    """Return the packages that a native module gets from the modules that it loads, and scan warnings.

    Each package has the name of its module under the key `from`.
    """
    top_file = installation.find_module_file(site, number)
    if not top_file:
        return [], ["it has no module file, so its dependencies are unknown"]
    dependencies, warnings = _find_dependency_modules(site, top_file)
    own_names = _get_package_names(installation.read_inventory(number)["packages"])
    shadowed = {name: set(own_names) for name in dependencies}
    for candidates in dependencies.values():
        # A wheel cell's or an add-on's own packages come before those of all that it loads.
        if len(candidates) == 1 and (root := candidates[0].root) and _precedes_dependencies(root):
            for name in _find_dependency_modules(site, candidates[0])[0].keys() & shadowed.keys():
                shadowed[name] |= _get_package_names(site.list_python_packages(root))
    packages = [
        package | {"from": name}
        for name, candidates in dependencies.items()
        for root in filter(None, (candidate.root for candidate in candidates))
        for package in site.list_python_packages(root)
        if package["name"] not in shadowed[name] or "_vendor" in package["path"]
    ]
    return packages, warnings


def _precedes_dependencies(root: Path) -> bool:
    return (root / native_metadata.PATH).exists() or any(root.glob(_LEGACY_ORDER_FILE))


def _get_package_names(packages: list[dict[str, str]]) -> set[str]:
    return {package["name"] for package in packages if "_vendor" not in package["path"]}


def _find_dependency_modules(site: Site, top_file: ModuleFile) -> tuple[dict[str, list[ModuleFile]], list[str]]:
    """Return the candidate files of each transitively loaded module, and a warning for each that has none."""
    dependencies: dict[str, list[ModuleFile]] = {}
    queue = [top_file]
    for file in queue:
        for name in (name for name in file.loads if name not in dependencies):
            dependencies[name] = site.loadable_module_files.resolve_load(file, name)
            queue += dependencies[name]
    return dependencies, [
        f"no module file is called {name}, which it loads" for name, files in dependencies.items() if not files
    ]
