"""Let pip change the user's directory of a container module: one pip at a time, and never while it is packed."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Callable

from ..distributed import schedulers
from ..model import files, locks  # noqa: F401 (pip forbids later imports)
from ..model.manifest import load_container
from ..model.user_directory import UserDirectory
from . import running_python


def allow_removal(uninstall_path_set: Any) -> None:
    """Patch pip's UninstallPathSet. In a venv, such as the installation, pip removes nothing outside sys.prefix."""
    prefix = os.path.realpath(running_python.PACKAGES) + "/"
    uninstall_path_set._permitted = lambda _, path: path.startswith(prefix)
    for name, module in list(sys.modules.items()):
        if name.startswith("pip._internal.") and "is_local" in vars(module):
            vars(module)["is_local"] = lambda path: path.startswith(prefix)


def _release_lock(directory: UserDirectory) -> None:
    """Closing any descriptor of a file releases the process's POSIX locks on it."""
    os.environ.pop("_EBTORCH_WRITER", None)
    with contextlib.suppress(OSError):
        os.close(os.open(f"{directory.path}/.lock", os.O_RDONLY))


def begin_change(raise_error: Callable[[str], object], cleanup: contextlib.ExitStack) -> None:
    """Lock the user's directory until `cleanup` closes."""
    directory, manifest = UserDirectory(running_python.PACKAGES), load_container(running_python.ROOT)
    try:
        # Child processes, such as a pip under setup.py, share their parent's lock.
        if os.environ.get("_EBTORCH_WRITER") != directory.path:
            directory.acquire_lock(
                manifest.architecture, lambda text: print(f"{manifest.module}: {text}", file=sys.stderr)
            )
            os.environ["_EBTORCH_WRITER"] = directory.path
            cleanup.callback(_release_lock, directory)
        # Rewrite it, because copy-packages finds the version that was last installed to by its mtime.
        stamp_text = files.read_text_or_empty(directory.stamp) or f"{manifest.build}\n"
        files.write_text_atomically(directory.stamp, stamp_text)
    except OSError as error:
        raise_error(f"Cannot write your packages: {error}. Set EBTORCH_USER_DIR to a directory that you may write.")
    if directory.get_squashfs_path():
        raise_error("Your packages are packed. Run 'unmake-squashfs', then pip, then 'make-squashfs'.")
    # The directory may not have existed when this container started.
    if not schedulers.is_on_job_node(dict(os.environ)):
        directory.record_usage(os.uname().nodename, "")
    if running_python.uses_squashfs():
        raise_error("This shell still sees your packed packages. Leave it, and run pip again.")
