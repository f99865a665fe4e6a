"""The common steps of make-squashfs and unmake-squashfs: write a new copy, switch to it, delete the previous one."""

import argparse
import os
import shutil
import subprocess

from ..launcher import processes
from ..launcher.host import packages
from ..model import files
from ..model.errors import CommandError, suppress
from ..model.invocation import Invocation
from ..model.settings import Settings
from ..model.user_directory import SQUASHFS_PREFIX
from . import pack_step, previous_copy

_SCRATCH_PREFIX = ".scratch-"


class SquashfsTransaction:
    """A context manager for exclusive write access to the user's directory, with a private `scratch` directory."""

    def __init__(self, settings: Settings, invocation: Invocation, description: "str | None") -> None:
        parser = argparse.ArgumentParser(prog=invocation.name, description=description)
        parser.add_argument("--ignore-jobs", action="store_true", help="delete the old copy now, without waiting")
        self.ignore_jobs = parser.parse_args(invocation.arguments).ignore_jobs
        self.settings, self.invocation = settings, invocation
        self.user_directory = packages.resolve_user_directory(settings, invocation)
        self.scratch = f"{self.user_directory.path}/{_SCRATCH_PREFIX}{invocation.label}"

    def __enter__(self) -> None:
        has_lock = self.user_directory.acquire_lock(self.settings.architecture, self.settings.warn)
        shutil.rmtree(self.scratch, ignore_errors=True)
        os.makedirs(self.scratch)
        os.chmod(self.scratch, os.stat(self.scratch).st_mode & ~0o077)
        # The lock may be local to this node. Of two concurrent writers, at least one sees the other's directory.
        for name in files.list_directory(self.user_directory.path):
            path = f"{self.user_directory.path}/{name}"
            if not name.startswith(_SCRATCH_PREFIX) or path == self.scratch:
                continue
            node, _, pid = name[len(_SCRATCH_PREFIX) :].rpartition("-")
            if node and (node != self.invocation.node or (not has_lock and processes.Process(int(pid)).state)):
                self.__exit__()
                raise CommandError(f"process {pid} on {node} is packing or unpacking. If it has ended, remove {path}.")
            shutil.rmtree(path, ignore_errors=True)

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def run_mksquashfs(self, *arguments: str) -> None:
        env = {**self.invocation.env, "PATH": f"{self.settings.tool_path}:/usr/bin:/bin:/usr/sbin:/sbin"}
        command = ["mksquashfs", *arguments, "-no-xattrs", "-exit-on-error", "-comp", self.settings.compression]
        if subprocess.call(command, env=env, stdout=subprocess.DEVNULL):
            raise CommandError(
                f"mksquashfs failed, and your packages are as they were. Check the quota of {self.user_directory.path}."
            )

    def run_step(self, name: str, squashfs_path: str) -> bool:
        """Run a step of pack_step.py with `squashfs_path` mounted. Returns False if it has found differences."""
        revision, directory = self.settings.revision, self.user_directory.path
        command = pack_step.build_command(revision, directory, squashfs_path, name, self.scratch)
        status = subprocess.call(["/usr/bin/env", *command], env=self.invocation.env)
        if status not in (0, pack_step.DIFFERENCES_FOUND):
            raise CommandError(f"the step '{name}' failed, and no package is lost.")
        return status == 0

    def switch_to(self, squashfs_name: str) -> None:
        """Point the symlink at another image, and record when the previous one was replaced."""
        previous_image = self.user_directory.get_squashfs_path()
        files.replace_symlink(self.user_directory.link, squashfs_name)
        if previous_image and os.path.exists(previous_image):
            files.write_text_atomically(previous_copy.get_marker_path(previous_image), "")

    def report_and_clean_up(self, message: str) -> None:
        """Print `message`, and delete the previous copies that no program can be using."""
        _print_line(message)
        directory = self.user_directory
        current_image = directory.get_squashfs_path()
        names = [name for name in files.list_directory(directory.path) if name.startswith(SQUASHFS_PREFIX)]
        images = [f"{directory.path}/{name}" for name in names]
        old_paths = [path for path in images if path != current_image]
        if current_image and os.path.isdir(directory.lib):
            old_paths.append(directory.lib)
        if not old_paths:
            return
        blockers = previous_copy.find_blockers(
            self.settings, self.invocation, directory, old_paths, ignore_jobs=self.ignore_jobs
        )
        for path in old_paths:
            if blockers[path]:
                continue
            if path == directory.lib:
                self.run_step("prune", current_image)
                continue
            for file in path, previous_copy.get_marker_path(path):
                with suppress(FileNotFoundError):
                    os.unlink(file)
        blocker = next(filter(None, blockers.values()), "")
        if blocker:
            _print_line(f"The old copy {blocker}.")
            _print_line(
                f"To free it, run '{self.invocation.name}' again later, or with --ignore-jobs if nothing uses it."
            )


def _print_line(text: str) -> None:
    os.write(1, os.fsencode(f"{text}\n"))
