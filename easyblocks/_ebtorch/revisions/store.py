"""An installation's revisions. Nothing that a running job may use is changed in place.

    revisions/N/           the result of one build; in a container it is mounted over the whole installation
    revisions/N.replaced   its mtime is when N last stopped being the current one
    revisions/N.expired    the marker for the deletion of N, see garbage_collection.py; N.retired in ebtorch 0.4.0
    current                the link that a switch replaces; the module file and all other paths lead through it

The first release installed straight into the top directory. That becomes revision 0, and its jobs keep those files.
So does a wheel cell that a plain PythonBundle has installed.
"""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from easybuild.tools.build_log import EasyBuildError

from ..install.modulefile.native_root import use_loaded_root_on_unload
from ..model import locks, migrations
from ..model.deletion import DeletionPolicy
from ..model.errors import CommandError
from ..model.files import atomic_replace, is_same_file, replace_symlink, write_text_atomically
from ..model.manifest import (
    INVENTORY_PATH,
    MANIFEST_PATH,
    AddonManifest,
    ContainerManifest,
    NativeManifest,
    load_manifest,
    serialize_manifest,
)
from ..model.names import canonicalize_name
from ..model.urls import redact_credentials
from . import garbage_collection
from .garbage_collection import delete_tree, make_directory_writable, temporarily_writable

EASYCONFIG = "libexec/easyconfig.txt"
ENTRY = "libexec/entry"
REMOVAL_MARKER = garbage_collection.REMOVAL_MARKERS[0]
PRUNE_HINT = "Run `ebtorch revisions --prune` later, or with --ignore-jobs if you know that nothing uses it"
_RESERVED_NAMES = ("current", "revisions", "easybuild", *garbage_collection.REMOVAL_MARKERS)
# In revisions/. The path of each deleted native revision is a symlink to it.
_TOMBSTONE = ".deleted"
# Real directories at the top, so that a command which only one revision has does not vanish with a switch.
_MERGED_DIRECTORIES = ("bin", "runscripts", "libexec", "interpreter")
_USED_BY_FIRST_RELEASE = re.compile(r"libexec/(?!entry$|record\.json$).*|lib(/.*)?|pyvenv\.cfg|layer\.sqsh|.*\.sif")
_Kind = TypeVar("_Kind")


def read_manifest(loader: Callable[[Path], _Kind], directory: Path) -> _Kind:
    """Return `loader(directory)`, raising EasyBuildError, which eb reports without a traceback."""
    try:
        return loader(directory)
    except CommandError as error:
        raise EasyBuildError("%s", error) from error


def list_python_packages(directory: Path) -> list[dict[str, str]]:
    """Return the Python packages of a native installation, from the names of their metadata directories."""
    packages = []
    for site_packages in {path.resolve() for path in directory.glob("lib*/python*/site-packages")}:
        for parent in site_packages, *site_packages.glob("*/_vendor"):
            for name in sorted(os.listdir(parent)):
                if match := re.fullmatch(r"([^-]+)-([^-]+?)(-.*)?\.(dist-info|egg-info|egg)", name):
                    fields = {"name": canonicalize_name(match[1]), "version": match[2], "path": str(parent)}
                    packages.append({"type": "pypi", **fields})
    return packages


def get_module_file_name(path: str | Path) -> str:
    """Return the name of a revision's copy of the module file `path`."""
    return "modulefile.lua" if str(path).endswith(".lua") else "modulefile"


def replace_with_copy(path: Path, source: Path) -> None:
    with temporarily_writable(path.parent), atomic_replace(path) as temporary_path:
        shutil.copy(source, temporary_path)
        _copy_group(source, Path(temporary_path))


class Revisions:
    """The revisions of the installation in `root`."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self._store = self.root / "revisions"

    def get_directory(self, number: int) -> Path:
        return self._store / str(number)

    @property
    def current(self) -> int | None:
        link = self.root / "current"
        return int(Path(os.readlink(link)).name) if link.is_symlink() else None

    def kept(self) -> dict[int, float | None]:
        """Map each usable revision to the time when it was replaced, or to None for the current one."""
        markers = {
            number: self._get_marker_path(number)
            for number in self._list_numbers()
            if not self.get_directory(number).is_symlink()
        }
        return {
            number: None if number == self.current else marker.stat().st_mtime
            for number, marker in markers.items()
            if number == self.current or marker.exists()
        }

    def load_manifest(self, number: int | None = None) -> ContainerManifest | AddonManifest | NativeManifest:
        """Return the manifest of revision `number`, by default the current one."""
        return read_manifest(load_manifest, self.root if number is None else self.get_directory(number))

    def read_inventory(self, number: int | None = None) -> dict[str, Any]:
        """Return a revision's package inventory: `packages`, scan warnings (`gaps`), `system` and `image`."""
        path = (self.root / "current" if number is None else self.get_directory(number)) / INVENTORY_PATH
        try:
            stored: dict[str, Any] = json.loads(path.read_bytes())
        except FileNotFoundError:
            manifest = self.load_manifest(number)
            if isinstance(manifest, NativeManifest):
                return {"packages": list_python_packages(Path(manifest.revision)), "gaps": []}
            if isinstance(manifest, AddonManifest):
                return migrations.reconstruct_inventory(manifest.packages)
            image = migrations.reconstruct_image_identity(manifest.image_paths[0], manifest.options.image_uri)
            return migrations.reconstruct_inventory(manifest.facts.packages) | {"image": image}
        except (OSError, ValueError) as error:
            raise EasyBuildError(
                "%s cannot be read (%s). Install the module with `eb --rebuild`", path, error
            ) from error
        return stored

    def find_original_root(self) -> str | None:
        """Return the directory that this one was copied or moved from, which its module file and commands still use."""
        root = self.load_manifest().root
        return None if is_same_file(root, str(self.root)) else root

    def read_easyconfig(self) -> str | None:
        """Return the easyconfig that the current revision was built from, with credentials redacted."""
        # The first release has only EasyBuild's own copy.
        paths = [self.root / "current" / EASYCONFIG, *sorted(self.root.glob("easybuild/*.eb"))]
        return next((redact_credentials(path.read_text(encoding="utf-8")) for path in paths if path.is_file()), None)

    def compute_sizes(self) -> dict[int, int]:
        """Return each revision's size in bytes. A shared file counts for the current revision, or else the newest."""
        seen: set[int] = set()
        sizes = {}
        directories = {number: self.get_directory(number) for number in self.kept()} | self.list_pending_deletions()
        for number in sorted(directories, key=lambda number: (number != self.current, -number)):
            roots = [
                directories[number],
                *(filter(Path.is_dir, self._list_plain_bundle_paths()) if number == 0 else ()),
            ]
            sizes_by_inode = {file.st_ino: file.st_size for root in roots for file in _iter_stat_results(root)}
            sizes[number] = sum(size for inode, size in sizes_by_inode.items() if inode not in seen)
            seen.update(sizes_by_inode)
        return sizes

    def begin_revision(self, module_file: Path, native: NativeManifest | None = None) -> Path:
        """Create and return the directory of a new revision, after deleting the remains of failed builds.

        For a native module, `native` is the manifest under which an installation in the top directory becomes revision
        0.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        with temporarily_writable(self.root):
            self._store.mkdir(exist_ok=True)
        with self._lock_for_update():
            for number in self._list_numbers():
                if number not in self.kept() and not self.get_directory(number).is_symlink():
                    self._move_to_trash(self.get_directory(number))
            self._empty_trash()
            if self.current is None and (self.root / MANIFEST_PATH).is_file():
                self._adopt_first_release(module_file)
            elif self.current is None and native and (self.root / "lib").is_dir():
                self._adopt_plain_bundle(module_file, native)
            number = max([*self._list_numbers(), *self.list_pending_deletions()], default=0) + 1
            self.get_directory(number).mkdir()
            # In the container this directory is mounted over the installation. The symlink keeps its own path valid.
            if not native:
                (self.get_directory(number) / "revisions").mkdir()
                (self.get_directory(number) / "revisions" / str(number)).symlink_to("..")
        return self.get_directory(number)

    def abandon_revision(self, directory: Path) -> None:
        """Delete the revision in `directory`, unless it has been published."""
        if int(directory.name) not in self.kept():
            with self._lock_for_update():
                self._move_to_trash(directory)
                self._empty_trash()
            if not self._list_numbers():
                shutil.rmtree(self._store)

    def copy_deduplicated(self, source: Path, target: Path) -> None:
        """Copy a large file into a new revision, or hard-link an identical file of an older one."""
        candidates = (path for number in self.kept() for path in self.get_directory(number).glob(f"*{target.suffix}"))
        identical_file = next((path for path in candidates if filecmp.cmp(source, path, shallow=False)), None)
        # Never a link to the source, whose mode --read-only-installdir would change in the source cache too.
        if identical_file:
            link_or_copy(identical_file, target)
        else:
            shutil.copyfile(source, target)

    def switch(self, number: int) -> None:
        """Roll back, or forward again, to a revision that has been the current one."""
        # Check under the lock. Otherwise a prune could run between the check and the switch.
        with self._lock_for_update() if self._store.exists() else contextlib.nullcontext():
            if number not in self.kept():
                kept = ", ".join(map(str, self.kept())) or "none"
                raise EasyBuildError("%s has no revision %s. It has: %s", self.root, number, kept)
            self._make_current(number)

    def cancel_removal(self) -> None:
        for name in garbage_collection.REMOVAL_MARKERS:
            if (self.root / name).exists():
                with temporarily_writable(self.root):
                    (self.root / name).unlink()

    def publish_revision(self, number: int) -> None:
        """Make a finished revision the current one, atomically."""
        with self._lock_for_update():
            self._make_current(number)

    def _make_current(self, number: int) -> None:
        directory = self.get_directory(number)
        if number and (directory / ENTRY).exists():
            self._install_entry(directory / ENTRY)
        self._link_paths(directory, self.root)
        for path in self._get_expiry_paths(number):
            path.unlink(missing_ok=True)
        # ebtorch 0.4.0 linked deleted native revisions to `current`, so this switch would reach running programs.
        for link in map(self.get_directory, self._list_numbers()):
            if (
                link.is_symlink()
                and os.readlink(link) == "../current"
                and isinstance(self.load_manifest(number), NativeManifest)
            ):
                replace_symlink(link, self._create_tombstone(self.root / "current"))
        if self.get_directory(0).is_symlink():
            self._disable_top_level(number)
        if self.current not in (None, number):
            self._get_marker_path(self.current or 0).unlink(missing_ok=True)
            self._get_marker_path(self.current or 0).touch()
        replace_symlink(self.root / "current", directory.relative_to(self.root))

    def prune(
        self,
        days: float | None = None,
        *,
        ignore_jobs: bool = False,
        log: Callable[[str], object] = str,
        policy: DeletionPolicy | None = None,
    ) -> list[int]:
        """Advance the deletion of expired revisions. Return those deleted, and `log` why each other one remains.

        `policy` replaces `ignore_jobs`, so that several installations can share one Slurm query.
        """
        if days is None:
            days = self.load_manifest().options.keep_revisions_days
        policy, removed = policy or DeletionPolicy(os.environ, ignore_jobs=ignore_jobs), []
        with self._lock_for_update():
            is_native = self.current is not None and isinstance(self.load_manifest(self.current), NativeManifest)
            for number in self._list_expired(days):
                if blocker := self._advance_expired(number, policy, is_native):
                    log(f"revision {number} {blocker}")
            for number, directory in self.list_pending_deletions().items():
                marker_path = self._get_marker_path(number, "withdrawn")
                # No native program can open a renamed directory, so its second wait came before the rename.
                marker = None if is_native else garbage_collection.read_marker(marker_path)
                if blocker := garbage_collection.find_blocker(directory, marker, policy):
                    log(f"revision {number} {blocker}")
                else:
                    self._move_to_trash(directory)
                    marker_path.unlink()
                    removed.append(number)
            self._empty_trash()
        return removed

    def _advance_expired(self, number: int, policy: DeletionPolicy, is_native: bool) -> str:
        """Take an expired revision as far as its rename. Return the blocker, if it stops before that."""
        paths = self._get_expiry_paths(number)
        marker = garbage_collection.read_marker(*paths) or garbage_collection.write_marker(
            paths[0], garbage_collection.EXPIRED, policy
        )
        # The files of revision 0 are at the top of the installation.
        directory = self.get_directory(number) if number else self.root
        blocker = garbage_collection.find_blocker(directory, marker, policy, is_native=is_native, top_only=not number)
        if is_native and not blocker and marker.state != garbage_collection.DISABLED:
            garbage_collection.disable_python(
                directory.glob(garbage_collection.SITE_PACKAGES), self._format_expiry_error(), paths[0]
            )
            marker = garbage_collection.write_marker(paths[0], garbage_collection.DISABLED, policy)
            blocker = policy.find_blocker(marker.timestamp, marker.job_ids)
        if not blocker:
            self._rename_for_deletion(number, is_native)
        return blocker

    def list_pending_deletions(self) -> dict[int, Path]:
        """Return the directories of the revisions that no longer start, but that running programs may still use."""
        return dict(sorted((int(path.name.partition("-")[2]), path) for path in self._store.glob(".withdrawn-*")))

    def _list_expired(self, days: float) -> list[int]:
        cutoff_time = time.time() - days * 86400
        return [
            number
            for number, replaced_time in self.kept().items()
            if replaced_time is not None
            and (replaced_time <= cutoff_time or any(map(Path.exists, self._get_expiry_paths(number))))
        ]

    def _rename_for_deletion(self, number: int, is_native: bool) -> None:
        # For shells that still name it. A launcher resolves the link once, but a native program at every import.
        target = (
            self._create_tombstone(self.get_directory(number) if number else self.root) if is_native else "../current"
        )
        if number == 0:
            self._disable_top_level(self.current)
            self._clear_first_release()
        # Write the marker before the rename, in case this run is killed, and touch it afterwards for its mtime.
        write_text_atomically(self._get_marker_path(number, "withdrawn"), "")
        self.get_directory(number).rename(self._store / f".withdrawn-{number}")
        self.get_directory(number).symlink_to(target)
        self._get_marker_path(number, "withdrawn").touch()
        for path in self._get_marker_path(number), *self._get_expiry_paths(number):
            path.unlink(missing_ok=True)

    def _create_tombstone(self, revision: Path) -> str:
        """Return the name of a directory that stops Python, which would otherwise run without the module's packages."""
        tombstone = self._store / _TOMBSTONE
        site_directories = [path.relative_to(revision) for path in revision.glob(garbage_collection.SITE_PACKAGES)]
        for site_directory in [Path(), *site_directories]:
            for path in (*reversed(site_directory.parents), site_directory):
                _mirror_directory(self._store, tombstone / path)
        garbage_collection.disable_python((tombstone / path for path in site_directories), self._format_expiry_error())
        return _TOMBSTONE

    def _disable_top_level(self, number: int | None) -> None:
        if number and isinstance(manifest := self.load_manifest(number), NativeManifest):
            garbage_collection.disable_top_level(self.get_directory(number), manifest, self._format_expiry_error())

    def _format_expiry_error(self) -> str:
        module = "/".join(self.root.parts[-2:])
        return f"{module}: the revision that this shell loaded has expired. Unload the module, and load it again."

    def _get_expiry_paths(self, number: int) -> tuple[Path, Path]:
        return self._get_marker_path(number, "expired"), self._get_marker_path(number, "retired")

    def _list_numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self._store.glob("*") if path.name.isdigit())

    def _get_marker_path(self, number: int, state: str = "replaced") -> Path:
        return self._store / f"{number}.{state}"

    @contextlib.contextmanager
    def _lock_for_update(self) -> Iterator[None]:
        """Hold the store's file lock, and make the directories that change writable."""
        lock = self._store / ".lock"
        with temporarily_writable(self.root), temporarily_writable(self._store):
            if not lock.exists():
                lock.touch()
            with temporarily_writable(lock), lock.open("a") as file:
                locks.acquire_lock(file.fileno())
                yield

    def _install_entry(self, source: Path) -> None:
        entry = self.root / ENTRY
        if not (entry.exists() and filecmp.cmp(source, entry, shallow=False)):
            _mirror_directory(source.parent, entry.parent)
            replace_with_copy(entry, source)

    def _link_paths(self, directory: Path, top: Path, *, keep_first_release: bool = True) -> None:
        """Give each file of a revision a symlink in `top` that resolves through `current`."""
        plain_bundle_paths = self._list_plain_bundle_paths()
        for path in directory.iterdir():
            link = top / path.name
            name = link.relative_to(self.root).as_posix()
            if name in (*_RESERVED_NAMES, ENTRY) or name.startswith("modulefile"):
                continue
            in_use = keep_first_release and 0 in self.kept() and link.exists() and not link.is_symlink()
            if in_use and (
                link in plain_bundle_paths or (not plain_bundle_paths and _USED_BY_FIRST_RELEASE.fullmatch(name))
            ):
                continue
            if name in _MERGED_DIRECTORIES or (link.is_dir() and not link.is_symlink()):
                _mirror_directory(path, link)
                with temporarily_writable(link):
                    self._link_paths(path, link, keep_first_release=keep_first_release)
            elif path.is_symlink() and os.path.realpath(path).endswith(ENTRY):
                replace_symlink(link, self.root / ENTRY)
            else:
                replace_symlink(link, os.path.relpath(self.root / "current" / name, top))

    def _adopt_first_release(self, module_file: Path) -> None:
        def get_ignored_names(directory: str, _: list[str]) -> tuple[str, ...]:
            return _RESERVED_NAMES if directory == str(self.root) else ()

        shutil.copytree(
            self.root, self.get_directory(0), symlinks=True, ignore=get_ignored_names, copy_function=link_or_copy
        )
        if module_file.is_file():
            with temporarily_writable(self.get_directory(0)):
                shutil.copy(module_file, self.get_directory(0) / get_module_file_name(module_file))
        replace_symlink(self.root / "current", "revisions/0")

    def _adopt_plain_bundle(self, module_file: Path, manifest: NativeManifest) -> None:
        """Make a plain PythonBundle revision 0. Its files stay; the revision gets only what a rollback needs."""
        (self.get_directory(0) / MANIFEST_PATH).parent.mkdir(parents=True)
        write_text_atomically(self.get_directory(0) / MANIFEST_PATH, serialize_manifest(manifest))
        write_text_atomically(self.get_directory(0) / EASYCONFIG, self.read_easyconfig() or "")
        has_module = module_file.is_file()
        if has_module:
            text = use_loaded_root_on_unload(module_file.read_text(encoding="utf-8"), manifest.module.partition("/")[0])
            write_text_atomically(self.get_directory(0) / get_module_file_name(module_file), text)
        self._make_current(0)
        if has_module:
            replace_symlink(module_file, self.root / "current" / get_module_file_name(module_file))

    def _list_plain_bundle_paths(self) -> list[Path]:
        """Return the top-level files and directories that are revision 0 of a native module."""
        if 0 not in self.kept() or not isinstance(self.load_manifest(0), NativeManifest):
            return []
        return [
            path
            for path in self.root.iterdir()
            if path.name not in (*_RESERVED_NAMES, "libexec") and not path.is_symlink()
        ]

    def _clear_first_release(self) -> None:
        if isinstance(self.load_manifest(0), NativeManifest):
            for path in self._list_plain_bundle_paths():
                make_directory_writable(path)
                with temporarily_writable(self.get_directory(0)):
                    path.rename(self.get_directory(0) / path.name)
            self._link_paths(self.root / "current", self.root, keep_first_release=False)
            return
        self._link_paths(self.root / "current", self.root, keep_first_release=False)
        for path in _walk_bottom_up(self.get_directory(0)):
            name = path.relative_to(self.get_directory(0)).as_posix()
            top_level_path = self.root / name
            if _USED_BY_FIRST_RELEASE.fullmatch(name) and not os.path.lexists(self.root / "current" / name):
                with contextlib.suppress(OSError), temporarily_writable(top_level_path.parent):
                    if top_level_path.is_dir() and not top_level_path.is_symlink():
                        top_level_path.rmdir()
                    else:
                        top_level_path.unlink()

    def _move_to_trash(self, directory: Path) -> None:
        directory.rename(self._store / f".trash-{time.time_ns()}")

    def _empty_trash(self) -> None:
        """Delete the trash. NFS keeps a file that is open on this node, which a later run removes."""
        for trash in self._store.glob(".trash-*"):
            with contextlib.suppress(OSError):
                delete_tree(trash)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-link or else copy: some parallel file systems have no hard links between directories."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def _walk_bottom_up(directory: Path) -> Iterator[Path]:
    """Yield all paths below `directory`, each before its parent."""
    for parent, subdirectories, files in os.walk(directory, topdown=False):
        yield from (Path(parent, name) for name in files + subdirectories)


def _iter_stat_results(directory: str | Path) -> Iterator[os.stat_result]:
    # EasyBuild may make a directory unreadable for other users.
    with contextlib.suppress(PermissionError):
        for entry in os.scandir(directory):
            yield entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                yield from _iter_stat_results(entry.path)


def _copy_group(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        os.chown(target, -1, source.stat().st_gid)


def _mirror_directory(source: Path, target: Path) -> None:
    """Create `target` with the group and mode of `source`, because the permissions step has already run."""
    if not target.exists():
        target.mkdir()
        _copy_group(source, target)
        target.chmod(source.stat().st_mode)
