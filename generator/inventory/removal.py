"""Remove a module: hide it, delete its module files, then delete its installation as garbage_collection.py does.

A wait follows each stage. At every moment the module either loads or is unknown.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.model.deletion import DeletionPolicy
from easybuild.easyblocks.generic._ebtorch.model.files import is_same_file
from easybuild.easyblocks.generic._ebtorch.model.manifest import AddonManifest, ContainerManifest
from easybuild.easyblocks.generic.pytorchcontainer import REMOVAL_MARKER, garbage_collection
from easybuild.tools.build_log import EasyBuildError

from ..errors import InputError
from . import hidden_modules, installed
from .installations import Site
from .installed import Installation
from .module_files import ModuleFile, ModuleFiles

_TRASH_PREFIX = ".removing-"
# The top-level entries of installations that have no revisions.
_NATIVE_TOP_LEVEL = ("bin", "etc", "include", "lib", "lib64", "man", "share")
_FIRST_RELEASE_TOP_LEVEL = (
    *("bin", "etc", "examples", "lib", "libexec", "runscripts", "share"),
    *("environment.yml", "layer.sqsh", "pyvenv.cfg", "requirements.txt"),
)


@dataclass
class Removal:
    """The removal of one module. `files` are in deletion order. `warnings` name what remains and needs attention."""

    files: list[Path]
    warnings: list[str]
    target: Installation
    index: ModuleFiles

    @classmethod
    def plan(cls, site: Site, target: Installation) -> Removal:
        """Plan the removal of `target`. Raise InputError if another module depends on it, or it is unsafe to delete."""
        _refuse_alias(target)
        # --module-only may have written a second module file into a tree that is not the configured one.
        module_path_directories = [
            Path(path, target.directory.parent.name) for path in os.environ.get("MODULEPATH", "").split(":") if path
        ]
        index = ModuleFiles([site.module_tree, *module_path_directories])
        own_files = index.find_by_installation(target.directory)
        warnings: list[str] = []
        dependents = {
            *_find_dependent_installations(site, target, warnings),
            *_find_dependent_modules(index, own_files),
        }
        if dependents:
            names = ", ".join(sorted(dependents))
            raise InputError(f"these modules depend on {target.module}; remove them first: {names}")
        _refuse_while_building(site, target)
        _refuse_foreign_files(target)
        defaults = [
            file.path for file in index.all if file.path.name == ".version" and _refers_to_modules(file, own_files)
        ]
        files = sorted(defaults, key=_count_symlink_hops)[::-1]
        files += sorted((file.path for file in own_files), key=_count_symlink_hops)[::-1]
        for directory in {path.parent for path in (*files, target.directory, target.directory.resolve())}:
            if not os.access(directory, os.W_OK):
                raise InputError("you may not write here; run this as the user who installed the module", directory)
        if not own_files:
            warnings.append(f"no module file in {site.module_tree} leads to {target.directory}")
        for file in index.all:
            if file.path.name.startswith(".modulerc") and _refers_to_modules(file, own_files):
                warnings.append(f"{file.path} names this module, and is left as it is. Take that line out")
        return cls(files, warnings, target, index)

    def run_stages(self, policy: DeletionPolicy) -> str:
        """Run each stage whose wait is over. Return what stays and why, or '' if everything is deleted."""
        root = self.target.directory.resolve()
        garbage_collection.make_directory_writable(root)
        marker = garbage_collection.read_module_removal_marker(root)
        if self.files and not policy.ignore_jobs:
            # In any other state, its module file was restored after an earlier removal.
            if not marker or marker.state != garbage_collection.HIDDEN:
                marker = garbage_collection.write_marker(root / REMOVAL_MARKER, garbage_collection.HIDDEN, policy)
                (root / garbage_collection.REMOVAL_MARKERS[1]).unlink(missing_ok=True)
            if blocker := policy.find_blocker(marker.timestamp, marker.job_ids):
                hidden_modules.hide_module(self.index, root)
                _delete_module_files([path for path in self.files if path.name in ("default", ".version")])
                return f"is marked for removal, but can still be loaded. It {blocker}"
        hidden_modules.unhide_module(self.index, root)
        _delete_module_files(self.files)
        if self.files or not marker or marker.state == garbage_collection.HIDDEN:
            marker = garbage_collection.write_marker(root / REMOVAL_MARKER, garbage_collection.EXPIRED, policy)
        blocker = self._delete_installation(root, marker, policy)
        return f"was removed, and its installation {blocker}" if blocker else ""

    def _delete_installation(self, root: Path, marker: garbage_collection.Marker, policy: DeletionPolicy) -> str:
        is_native = self.target.is_native
        blocker = garbage_collection.find_blocker(root, marker, policy, is_native=is_native)
        if is_native and not (blocker or policy.ignore_jobs) and marker.state != garbage_collection.DISABLED:
            store = self.target.store
            revisions = [store.get_directory(number) for number in store.kept()] if store else []
            directories = {
                path.resolve() for top in (root, *revisions) for path in top.glob(garbage_collection.SITE_PACKAGES)
            }
            message = f"{self.target.module}: your site has removed this module. Unload it, and load another."
            garbage_collection.disable_python(directories, message, root / REMOVAL_MARKER)
            marker = garbage_collection.write_marker(root / REMOVAL_MARKER, garbage_collection.DISABLED, policy)
            blocker = policy.find_blocker(marker.timestamp, marker.job_ids)
        if blocker:
            return blocker
        # The rename ends the installation atomically. A later run deletes whatever this one leaves.
        get_trash_directory(root).mkdir(exist_ok=True)
        root.rename(get_trash_directory(root) / str(time.time_ns()))
        return empty_trash(self.target.directory, policy, wait=not is_native)


def get_trash_directory(directory: Path) -> Path:
    real_path = Path(os.path.realpath(directory))
    return real_path.with_name(_TRASH_PREFIX + real_path.name)


def empty_trash(directory: Path, policy: DeletionPolicy, *, wait: bool = True) -> str:
    """Delete the remains of the installation that was in `directory`. Return "stays, because ..." or ''."""
    trash = get_trash_directory(directory)
    marker = (
        garbage_collection.Marker(garbage_collection.DISABLED, trash.stat().st_mtime, frozenset()) if wait else None
    )
    if blocker := garbage_collection.find_blocker(trash, marker, policy):
        return blocker
    try:
        garbage_collection.delete_tree(trash)
    except OSError as error:
        raise InputError(
            f"the module is gone, but some of its files are left ({error.strerror}). "
            "Run this again as their owner, when no job has them open",
            trash,
        ) from None
    if not directory.exists():
        directory.unlink(missing_ok=True)
        _remove_if_empty(directory.parent)
    return ""


def resume_removals(site: Site, policy: DeletionPolicy) -> Iterator[tuple[str, str]]:
    """Continue the removals that had to wait. Yield each module, with what stays of it and why, or with ''."""
    for trash in sorted(site.software.glob(f"*/{_TRASH_PREFIX}*")):
        removed = Installation(trash.with_name(trash.name.removeprefix(_TRASH_PREFIX)))
        blocker = empty_trash(removed.directory, policy)
        yield removed.module, f"was removed, and its installation {blocker}" if blocker else ""
    for installation in installed.list_installations(site).values():
        if marker := garbage_collection.read_module_removal_marker(installation.directory):
            # A module whose module file was restored is in use again.
            is_hidden = marker.state == garbage_collection.HIDDEN
            if not is_hidden and site.module_files.find_by_installation(installation.directory):
                continue
            try:
                plan = Removal.plan(site, installation)
            except InputError as error:
                yield installation.module, f"is marked for removal, but stays: {error}"
                continue
            if is_hidden or not plan.files:
                yield installation.module, plan.run_stages(policy)


def _delete_module_files(paths: list[Path]) -> None:
    for path in paths:
        path.unlink()
    for path in paths:
        _remove_if_empty(path.parent)


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()


def _count_symlink_hops(path: Path) -> int:
    """Return the length of the symlink chain, so that a symlink can be deleted before its target."""
    count = 0
    while path.is_symlink() and count < 40:
        path, count = path.parent / os.readlink(path), count + 1
    return count


def _refers_to_modules(file: ModuleFile, own_files: list[ModuleFile]) -> bool:
    """Return whether a .version or .modulerc file names one of `own_files`. A bare version counts only beside it."""
    if not file.path.is_file():
        return False
    text = hidden_modules.strip_rules(file.path.read_text(errors="replace"))
    directory = file.path.resolve().parent
    names = {own_file.name for own_file in own_files}
    for own_file in own_files:
        if own_file.path.parent.resolve() == directory:
            version = own_file.name.partition("/")[2]
            names |= {version, f"/{version}"}
    return not names.isdisjoint(re.findall(r"[\w.+/-]+", text))


def _find_dependent_installations(site: Site, target: Installation, warnings: list[str]) -> list[str]:
    """Return the add-ons of `target`, even without a module file, and the modules that use an image in it."""
    names, directory = [], target.directory.resolve()
    for other in installed.list_installations(site).values():
        if other.directory.resolve() == directory or garbage_collection.read_module_removal_marker(other.directory):
            continue
        try:
            manifest = other.manifest
        except EasyBuildError as error:
            warnings.append(f"{other.module} may depend on this module: {error.msg}")
            continue
        if isinstance(manifest, AddonManifest) and any(
            is_same_file(path, str(directory)) for path in (manifest.base, *manifest.needs)
        ):
            names.append(other.module)
        elif isinstance(manifest, ContainerManifest):
            image = next(filter(os.path.isfile, manifest.image_paths), None)
            if image and directory in Path(image).resolve().parents:
                names.append(other.module)
    return names


def _find_dependent_modules(index: ModuleFiles, own_files: list[ModuleFile]) -> list[str]:
    """Return the names of the modules that load one of `own_files`."""
    return [
        file.name
        for file in index.all
        for name in file.loads
        if any(own_file.has_name(name) for own_file in own_files)
        and file not in own_files
        and file.is_module
        and not file.is_being_removed
        and any(loaded_file in own_files for loaded_file in index.resolve_load(file, name))
    ]


def _refuse_alias(target: Installation) -> None:
    """Raise InputError if `target` is a symlink to another installation. One that was merely moved is accepted."""
    root, directory = Path(target.manifest.root if target.manifest else ""), target.directory
    if directory.is_symlink() and (root.parent.resolve(), root.name) != (directory.parent.resolve(), directory.name):
        advice = "delete the link yourself, or remove that module with its own name and prefix"
        raise InputError(f"this is only a link to {directory.resolve()}; {advice}", directory)


def _refuse_while_building(site: Site, target: Installation) -> None:
    """Raise InputError if eb holds its lock, which is named after any spelling of the installation's path."""
    for lock in site.locks.glob("*.lock"):
        if lock.name.endswith(f"_{target.module.replace('/', '_')}.lock"):
            raise InputError(f"eb is building {target.module}; wait for it. If no eb runs, delete this directory", lock)


def _refuse_foreign_files(target: Installation) -> None:
    """Raise InputError if the top level has files that ebtorch did not install."""
    if not target.store:
        expected_names = set[str]()
    elif target.store.current is None and isinstance(target.manifest, ContainerManifest):
        expected_names = {*_FIRST_RELEASE_TOP_LEVEL, *map(os.path.basename, target.manifest.image_paths)}
    else:
        expected_names = {
            name for number in target.store.kept() for name in os.listdir(target.store.get_directory(number))
        }
    if target.is_native:
        expected_names |= {*_NATIVE_TOP_LEVEL, "libexec"}
    expected_names |= {"revisions", "easybuild", *garbage_collection.REMOVAL_MARKERS}
    others = [
        path
        for path in target.directory.iterdir()
        if not (path.name in expected_names or path.name.startswith(".new-") or path.is_symlink())
    ]
    if foreign := sorted(path.name for path in others if path.is_file() or any(path.iterdir())):
        raise InputError(f"ebtorch did not install {', '.join(foreign)}; move that away first", target.directory)
