"""Serialize runs that write to the same output directory. The kernel releases the lock of a process that dies."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.model import locks

# A file, because on NFS a lock on a directory is not visible to other nodes.
LOCK_NAME = ".ebtorch.lock"


@contextlib.contextmanager
def lock_directory(directory: Path, log: Callable[[str], None]) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. On exit, remove the lock file and any empty directory created for it."""
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    lock_path = directory / LOCK_NAME
    descriptor = _acquire_lock_file(lock_path, log)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock_path.unlink()
        os.close(descriptor)
        with contextlib.suppress(OSError):
            for path in created_directories:
                path.rmdir()


def _acquire_lock_file(lock_path: Path, log: Callable[[str], None]) -> int:
    """Return a locked descriptor of `lock_path`. Retry if the lock's previous owner has unlinked the file."""
    while True:
        descriptor = _open_lock_file(lock_path)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, descriptor)
            # Every user who may write to the directory must be able to wait for the lock.
            with contextlib.suppress(PermissionError):
                os.fchmod(descriptor, 0o666)
            _wait_for_lock(descriptor, lock_path.parent, log)
            if os.path.samestat(os.fstat(descriptor), lock_path.stat()):
                on_failure.pop_all()
                return descriptor


def _open_lock_file(lock_path: Path, retry_count: int = 20) -> int:
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except (FileNotFoundError, FileExistsError):
        # A run that wrote nothing may have removed the directory between mkdir() and open().
        if not retry_count:
            raise
        return _open_lock_file(lock_path, retry_count - 1)


def _wait_for_lock(descriptor: int, directory: Path, log: Callable[[str], None]) -> None:
    message = f"another ebtorch is writing to {directory}; waiting until it has finished"
    if not locks.acquire_lock(descriptor, before_waiting=lambda: log(message)):
        log(f"the file system of {directory} has no locks; run only one ebtorch on it at a time")
