"""The base class of all easyblocks. It installs into a new revision, and publishes it when all steps have passed."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from easybuild.framework.easyblock import EXTENSIONS_STEP, INSTALL_STEP, POSTPROC_STEP, SANITYCHECK_STEP, EasyBlock
from easybuild.tools.build_log import EasyBuildError, print_msg
from easybuild.tools.config import build_option, log_path
from easybuild.tools.filetools import copy_file, mkdir, remove_lock, write_file
from easybuild.tools.module_naming_scheme.utilities import det_full_ec_version

from ...model.files import is_same_file, replace_symlink
from ...model.parameters import CREDENTIAL_PARAMETER_NAMES
from ...revisions.store import EASYCONFIG, PRUNE_HINT, Revisions, get_module_file_name, replace_with_copy
from .. import credentials, easybuild_internals
from ..modulefile import module_text
from . import maintainer_group

# In these steps, %(installdir)s is the new revision.
_REVISION_STEPS = (INSTALL_STEP, EXTENSIONS_STEP, POSTPROC_STEP, SANITYCHECK_STEP)


class RevisionSteps(EasyBlock):
    """`root` is the installation directory, and `revision` the directory that this run writes, if any."""

    installdir: str
    mod_filepath: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.root = Path(self.installdir)
        self.revisions = Revisions(self.root)
        self.revision: Path | None = None
        self._candidate_module_file: Path | None = None
        # The path by which the module file names its revision.
        self.module_revision_path = self.root / "current"

    def gen_installdir(self) -> None:
        """Keep the manifest's spelling of the path, by which loaded shells and add-ons identify the installation."""
        super().gen_installdir()
        with contextlib.suppress(EasyBuildError):
            recorded_root = Revisions(self.installdir).load_manifest().root
            if is_same_file(recorded_root, self.installdir):
                self.installdir = recorded_root

    @property
    def module_name(self) -> str:
        """NAME/VERSION, whatever the module naming scheme."""
        return f"{self.name}/{det_full_ec_version(self.cfg)}"

    def run_all_steps(self, *args: Any, **kwargs: Any) -> Any:
        if self.cfg["buildininstalldir"]:
            raise EasyBuildError("buildininstalldir would delete revisions that jobs use. Remove that parameter")
        if self.cfg["skip"]:
            print_msg("--skip would change a revision that jobs use, so this builds a new one", silent=self.silent)
            self.cfg["skip"] = False
        with self._record_lock_owner():
            try:
                return super().run_all_steps(*args, **kwargs)
            except BaseException:
                if self.revision:
                    with contextlib.suppress(OSError):
                        self.revisions.abandon_revision(self.revision)
                raise

    @contextlib.contextmanager
    def _record_lock_owner(self) -> Iterator[None]:
        """Record which process takes EasyBuild's lock, and remove a stale lock from a killed run on this node."""
        lock = easybuild_internals.get_lock_path(self)
        owner = lock.with_suffix(".owner")
        with contextlib.suppress(OSError, ValueError):
            host, pid = owner.read_text().split()
            if lock.exists() and host == socket.gethostname() and not _is_process_running(int(pid)):
                remove_lock(lock.stem)
        if self.dry_run or lock.exists() or build_option("ignore_locks"):
            yield
            return
        owner.unlink(missing_ok=True)
        write_file(str(owner), f"{socket.gethostname()} {os.getpid()}\n")
        try:
            yield
        finally:
            owner.unlink(missing_ok=True)

    def run_step(self, step: str, step_methods: Any) -> None:
        if step == INSTALL_STEP and not self.dry_run and not self.revision:
            mkdir(self.installdir, parents=True)
            self.revision = self.module_revision_path = self.begin_revision()
        if step in (EXTENSIONS_STEP, POSTPROC_STEP) and not self.dry_run and not self.revision:
            raise EasyBuildError(
                "Without the install step, the %s step would change a revision that jobs use. "
                "Remove 'install' from skipsteps",
                step,
            )
        with self.use_revision_as_installdir() if step in _REVISION_STEPS else contextlib.nullcontext():
            super().run_step(step, step_methods)

    def begin_revision(self) -> Path:
        """Create the new revision's directory, and return it."""
        return self.revisions.begin_revision(Path(self.mod_filepath))

    def use_revision_as_installdir(self) -> contextlib.AbstractContextManager[None]:
        return easybuild_internals.override_installdir(self, self.revision or self.installdir)

    def remove_module_file(self) -> None:
        """Keep the previous module file until the new revision is published."""

    def make_installdir(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: run_step has created the revision's directory, and earlier revisions must stay."""

    def permissions_step(self) -> None:
        """Apply EasyBuild's permissions, but keep the group write permission that --umask grants."""
        is_group_writable = build_option("group_writable_installdir") or maintainer_group.is_group_writable()
        directory = Path(self.installdir)
        if self.revision and self._would_revoke_access():
            directory = self.revision
            # An unchanged image or layer is a hard link to that of an earlier revision, and shares its mode.
            for path in list(directory.iterdir()):
                if path.is_file() and not path.is_symlink() and path.stat().st_nlink > 1:
                    replace_with_copy(path, path)
        group_writable = easybuild_internals.override_build_option("group_writable_installdir", is_group_writable)
        with group_writable, easybuild_internals.override_installdir(self, directory):
            super().permissions_step()

    def _would_revoke_access(self) -> bool:
        """Return whether --group would make earlier revisions unreadable for running jobs."""
        earlier = [number for number in self.revisions.kept() if self.revisions.get_directory(number) != self.revision]
        status = self.root.stat()
        return bool(self.group and earlier and (status.st_gid != self.group[1] or status.st_mode & stat.S_IXOTH))

    def check_installation(
        self,
        paths: dict[str, list[str]],
        command: str,
        custom_paths: dict[str, list[Any]] | None = None,
        custom_commands: list[Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Run EasyBuild's sanity check, with `paths` and `command` added to those that a subclass passes."""
        subclass_paths = custom_paths or {}
        merged = {kind: [*paths.get(kind, []), *subclass_paths.get(kind, [])] for kind in {**paths, **subclass_paths}}
        super().sanity_check_step(merged, [command, *(custom_commands or [])], *args, **kwargs)

    def render_module_usage(self) -> str:
        """Return the start of the Usage section of `module help`."""
        return ""

    def render_module_footer(self, syntax: str) -> str:
        """Return the last statements of the module file. `syntax` is "lua" or "tcl"."""
        raise NotImplementedError

    def make_module_description(self) -> str:
        if self.dry_run:
            return super().make_module_description()
        return module_text.render_description(self, self.render_module_usage(), super().make_module_description)

    def make_module_extra(self, *args: Any, **kwargs: Any) -> str:
        text = module_text.render_extra_statements(self, functools.partial(super().make_module_extra, *args, **kwargs))
        return text if self.dry_run else text + self.render_module_footer(self.module_generator.SYNTAX.lower())

    def make_module_step(self, fake: bool = False) -> str:
        """Write the module file, and publish the new revision, if any. Return the module tree."""
        if fake or self.dry_run:
            module_tree = super().make_module_step(fake=fake)
            if self._candidate_module_file:
                shutil.copyfile(self._candidate_module_file, self.module_generator.get_module_filepath(fake=True))
            return module_tree
        if maintainer_group.is_group_writable() and self.root.is_dir():
            maintainer_group.prepare_log_directory(self.root / log_path(ec=self.cfg))
        module_file = Path(self.mod_filepath)
        revision_file = self.root / "current" / get_module_file_name(module_file)
        module_tree, is_linked = self._store_module_file(module_file, revision_file)
        if self.revision:
            self.permissions_step()
            self.revisions.publish_revision(int(self.revision.name))
        self.revisions.cancel_removal()
        if is_linked:
            replace_symlink(module_file, revision_file)
        self.invalidate_module_caches(module_tree)
        self.modules_tool.update()
        if self.revision:
            print_msg(f"the module now uses revision {self.revision.name}", silent=self.silent)
            self._prune_revisions()
        return module_tree

    def _store_module_file(self, module_file: Path, revision_file: Path) -> tuple[str, bool]:
        """Generate the module's text, and store it in the revision or as `module_file`.

        Return the module tree, and whether `module_file` must become a symlink to `revision_file`.
        """
        # --module-only may write a second module file, which no rebuild would update. That one follows `current`.
        is_linked = bool(self.revision) or (
            revision_file.exists() and (not module_file.exists() or module_file.samefile(revision_file))
        )
        mkdir(str(module_file.parent), parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            candidate = Path(scratch, module_file.name)
            try:
                module_tree = self.write_module_file(candidate, is_linked=is_linked)
                # Another module tree may link to the revision's file, and need different text.
                is_new_link = is_linked and not self.revision and not module_file.exists()
                if is_new_link and not filecmp.cmp(candidate, revision_file, shallow=False):
                    is_linked = False
                    module_tree = self.write_module_file(candidate, is_linked=False)
                # --module-only --force must write a module file even if a dependency is missing.
                if self.revision:
                    self._test_module_file(candidate)
            except EasyBuildError as error:
                raise EasyBuildError(
                    "The new module file does not load, so nothing was changed: %s", error.msg
                ) from error
            if self.revision:
                copy_file(str(candidate), str(self.revision / revision_file.name))
                self._store_easyconfig(self.revision / EASYCONFIG)
            else:
                replace_with_copy(revision_file.resolve() if is_linked else module_file, candidate)
        return module_tree, is_linked

    def write_module_file(self, path: Path, *, is_linked: bool) -> str:
        """Write the module file to `path`, and return the module tree.

        `is_linked`: it will be stored in the revision.
        """
        current = self.revisions.current
        self.module_revision_path = self.revision or (
            self.revisions.get_directory(current) if is_linked and current else self.root / "current"
        )
        # A native module's devel module is a file of its revision.
        has_devel_module = bool(self.revision) and build_option("generate_devel_module")
        devel_module = easybuild_internals.override_build_option("generate_devel_module", has_devel_module)
        with devel_module, easybuild_internals.redirect_module_file(self, path):
            return str(super().make_module_step())

    def _prune_revisions(self) -> None:
        def report_blocker(text: str) -> None:
            print_msg(f"{text}. {PRUNE_HINT}", silent=self.silent)

        for number in self.revisions.prune(log=report_blocker):
            print_msg(f"removed revision {number}, which had expired", silent=self.silent)

    def _store_easyconfig(self, path: Path) -> None:
        """Store a redacted copy of the easyconfig, because EasyBuild's copy does not follow a rollback."""
        write_file(str(path), self.cfg.rawtxt)
        credentials.redact_files(
            [path], repr([self.cfg.get_ref(name) for name in CREDENTIAL_PARAMETER_NAMES if name in self.cfg])
        )

    def _test_module_file(self, path: Path) -> None:
        """Load `path` as the fake module, which raises EasyBuildError if it is invalid."""
        self._candidate_module_file = path
        try:
            self.clean_up_fake_module(self.load_fake_module(purge=True))
        finally:
            self._candidate_module_file = None


def _is_process_running(pid: int) -> bool:
    """Use signal 0, because /proc may be mounted with hidepid."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
