"""Keep torch's just-in-time C++ extensions separate for each build of torch, and recover from a killed build."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from typing import Any

from . import torch_compatibility

HEARTBEAT_SECONDS, STALE_LOCK_SECONDS = 1, 20


def set_extensions_directory() -> None:
    """Append the build tag of torch to TORCH_EXTENSIONS_DIR.

    torch separates builds only by Python and accelerator, and not at all in a directory that the user names.
    """
    torch = torch_compatibility.find_importable_torch()
    if torch:
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        directory = os.environ.get("TORCH_EXTENSIONS_DIR") or f"{cache_home}/torch_extensions"
        # Remove the tag that a parent process has appended.
        directory = re.sub(r"/torch-[^/]+-[0-9a-f]{8}$", "", directory)
        os.environ["TORCH_EXTENSIONS_DIR"] = f"{directory}/{torch_compatibility.compute_build_tag(torch)}"


def patch_file_baton(module: Any) -> None:
    """Patch torch.utils.file_baton, which waits forever for a `lock` file whose owner was killed (pytorch#189245).

    The owner updates the file's mtime as a heartbeat, and a waiter takes over when that stops. It needs no file locks.
    """

    class HeartbeatBaton(module.FileBaton):
        def try_acquire(self) -> bool:
            """Returns False only after another process has finished."""
            if not (super().try_acquire() or _wait_or_take_over(self.lock_file_path)):
                return False
            os.chmod(self.lock_file_path, 0o644)
            self.released = threading.Event()
            threading.Thread(target=_send_heartbeats, args=(self.lock_file_path, self.released), daemon=True).start()
            return True

        def release(self) -> None:
            self.released.set()
            super().release()

    module.FileBaton = HeartbeatBaton


def _send_heartbeats(path: str, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(path)


def _wait_or_take_over(path: str) -> bool:
    """Return False when the lock file is removed, or True after taking over a stale one. Tolerates clock skew."""
    last_state, unchanged_since, attempt = (0, 0), time.monotonic(), 0
    while True:
        try:
            # Opening the file makes NFS revalidate its cached attributes.
            with contextlib.suppress(PermissionError):
                os.close(os.open(path, os.O_RDONLY))
            status = os.stat(path)
        except FileNotFoundError:
            return False
        state = status.st_ino, status.st_mtime_ns
        if state != last_state:
            last_state, unchanged_since, attempt = state, time.monotonic(), 0
        elif time.monotonic() - unchanged_since > STALE_LOCK_SECONDS:
            # mkdir succeeds for one waiter only. If that one is killed too, the next attempt has another name.
            unchanged_since, attempt = time.monotonic(), attempt + 1
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{path}.{status.st_ino}-{status.st_mtime_ns}-{attempt}")
                os.close(os.open(f"{path}.new", os.O_CREAT | os.O_WRONLY))
                os.replace(f"{path}.new", path)
                return True
        time.sleep(0.1)
