"""Delete a revision or a whole installation in stages. model/deletion.py decides when each stage's wait is over.

A shell that loaded the module can start programs long after it was hidden, so those starts get a stage of their own:

1. A marker records the time and the existing jobs. Nothing changes for programs.
2. New starts are disabled. A container's directory is renamed, which running containers do not notice. A native
   program opens files by path, so its directory stays, and gets a .pth file that stops a new Python.
3. The files are deleted.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from easybuild.tools.modules import get_software_root_env_var_name

from ..install.render import render_template
from ..launcher import processes
from ..model import files
from ..model.deletion import DeletionPolicy
from ..model.manifest import NativeManifest

# The marker at the top of an installation that `ebtorch remove` has started on, and its name in ebtorch 0.4.0.
REMOVAL_MARKERS = (".removal", ".removed")
# The states of a marker. HIDDEN is only for a module that still has its module files.
HIDDEN, EXPIRED, DISABLED = "hidden", "expired", "disabled"
SITE_PACKAGES = "lib/python*/site-packages"


class Marker(NamedTuple):
    """Stored as one line, STATE JOB_ID..., with the file's mtime. ebtorch 0.4.0 wrote no state, which means EXPIRED."""

    state: str
    timestamp: float
    job_ids: frozenset[str]


def read_marker(*paths: Path) -> Marker | None:
    """Read the first of `paths` that exists."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            state, *job_ids = path.read_text().split() or [""]
            return Marker(state if state in (HIDDEN, DISABLED) else EXPIRED, path.stat().st_mtime, frozenset(job_ids))
    return None


def write_marker(path: Path, state: str, policy: DeletionPolicy) -> Marker:
    job_ids = frozenset(job.job_id for job in policy.list_jobs())
    write_public_file(path, " ".join([state, *sorted(job_ids)]) + "\n")
    return Marker(state, path.stat().st_mtime, job_ids)


def read_module_removal_marker(root: Path) -> Marker | None:
    return read_marker(*(root / name for name in REMOVAL_MARKERS))


def find_blocker(
    directory: Path, marker: Marker | None, policy: DeletionPolicy, *, is_native: bool = False, top_only: bool = False
) -> str:
    """Return "stays, because ..." or ''. Without a `marker` there is no wait. This node's processes always block."""
    if marker and (blocker := policy.find_blocker(marker.timestamp, marker.job_ids)):
        return blocker
    real_path = os.path.realpath(directory)
    pids = _find_processes_using(real_path, top_only)
    if is_native:
        pids += [pid for pid in processes.list_pids() if _has_module_root(pid, real_path, top_only)]
    return f"stays, because processes of this node use it, such as {pids[0]}" if pids else ""


def disable_python(site_directories: Iterable[Path], message: str, marker_path: Path | None = None) -> None:
    """Make a Python that adds one of `site_directories` exit with `message`, while `marker_path` is DISABLED."""
    marker = str(marker_path.absolute()) if marker_path else ""
    text = render_template("disabled.pth", message=f"{message}\n", marker=marker, state=DISABLED, root="")
    for directory in site_directories:
        write_public_file(directory / f"ebtorch-{marker_path.name if marker_path else 'deleted'}.pth", text)


def disable_top_level(revision: Path, manifest: NativeManifest, message: str) -> None:
    """Stop a Python whose shell loaded the deleted revision 0. Its paths lead through `current`, which may switch."""
    variable = get_software_root_env_var_name(manifest.module.partition("/")[0])
    text = render_template(
        "disabled.pth", message=f"{message}\n", marker="", root=manifest.root, root_variable=variable
    )
    for directory in revision.glob(SITE_PACKAGES):
        write_public_file(directory / "ebtorch-top-level.pth", text)


def render_hide_rule(syntax: str, name: str, root: Path, version_prefixes: list[str], has_other_versions: bool) -> str:
    """Return modulerc code that hides module `name` while the installation in `root` has a removal marker."""
    values = {"version_prefixes": version_prefixes, "has_other_versions": has_other_versions}
    return render_template(f"hide.{syntax}", name=name, marker=str(root.absolute() / REMOVAL_MARKERS[0]), **values)


def write_public_file(path: Path, text: str) -> None:
    with temporarily_writable(path.parent), files.atomic_replace(path) as temporary_path:
        Path(temporary_path).write_text(text)
        os.chmod(temporary_path, 0o644)


def _has_module_root(pid: int, directory: str, top_only: bool) -> bool:
    """Whether the process started with the native module loaded. Pure Python packages leave no trace in its maps."""
    if pid == os.getpid():
        return False
    env = processes.read_environment(pid)
    roots = (os.path.realpath(value) for name, value in env.items() if name.startswith("EBROOT") and value)
    return any(root == directory if top_only else files.is_within(root, directory) for root in roots)


def _find_processes_using(directory: str, top_only: bool) -> list[int]:
    """Return the pids of this node's processes that use `directory`.

    They have it mounted or have mapped a library from it. Unless `top_only`, mounts below it and starting launchers
    count too.
    """
    own_mounts = processes.list_mounts("self")
    containing_mount = max(
        (mount for mount in reversed(own_mounts) if files.is_within(directory, mount.target)),
        key=lambda mount: len(mount.target),
    )
    source_path = os.path.normpath(
        os.path.join(containing_mount.source, os.path.relpath(directory, containing_mount.target))
    )
    known_mounts, pids = {(mount.source, mount.target) for mount in own_mounts}, []
    for pid in processes.list_pids():
        extra_mounts = (
            mount for mount in processes.list_mounts(pid) if (mount.source, mount.target) not in known_mounts
        )
        sources = [mount.source for mount in extra_mounts if mount.device == containing_mount.device]
        argv = files.read_text_or_empty(f"/proc/{pid}/cmdline").split("\0")
        launchers = [os.path.realpath(argument) for argument in argv if argument.endswith("/libexec/launch.py")]
        has_mount_below = any(files.is_within(path, source_path) for path in sources)
        is_starting = any(files.is_within(path, directory) for path in launchers)
        if (
            source_path in sources
            or (not top_only and (has_mount_below or is_starting))
            or _has_mapped_library(pid, directory, top_only)
        ):
            pids.append(pid)
    return pids


def _has_mapped_library(pid: int, directory: str, top_only: bool) -> bool:
    """Return whether the process has mapped a library of the native module in `directory`, such as torch's."""
    pattern = "/lib/python" if top_only else "/(revisions/[^/]+/)?lib/python"
    return bool(re.search(f" {re.escape(directory)}{pattern}", files.read_text_or_empty(f"/proc/{pid}/maps")))


@contextlib.contextmanager
def temporarily_writable(path: Path) -> Iterator[None]:
    """Give the owner write permission on `path` within the context, despite --read-only-installdir."""
    mode = path.stat().st_mode
    if mode & stat.S_IWUSR:
        yield
        return
    path.chmod(mode | stat.S_IWUSR)
    try:
        yield
    finally:
        path.chmod(mode)


def make_directory_writable(directory: Path) -> None:
    """Undo --read-only-installdir. Files keep their modes, since they may be hard links to other revisions'."""
    status = directory.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
        directory.chmod(status.st_mode | stat.S_IRWXU)


def delete_tree(directory: Path) -> None:
    make_directory_writable(directory)
    for parent, subdirectories, _ in os.walk(directory):
        for name in subdirectories:
            make_directory_writable(Path(parent, name))
    shutil.rmtree(directory)
