"""In the container: the parts of commands/self_check.py that the module's Python runs.

Usage: check_inside.py FUNCTION [ARGUMENT...]. A failure prints its cause and exits with status 1.
"""

from __future__ import annotations

import ctypes
import os
import site
import subprocess
import sys
import threading
from importlib.machinery import PathFinder

# glibc has a wrapper for statx only from 2.28.
STATX_NUMBERS = {"x86_64": 332, "aarch64": 291, "ppc64le": 383}
AT_FDCWD, STATX_BTIME = -100, 0x800
STATX_TIMEOUT_SECONDS = 10


def check_statx() -> None:
    """Any result passes, an error too. A request for the birth time always reaches the FUSE server."""
    path, result = b"/usr/bin/env", ctypes.create_string_buffer(256)
    arguments = STATX_NUMBERS.get(os.uname().machine, -1), AT_FDCWD, path, 0, STATX_BTIME, result
    # A blocked FUSE request ignores even SIGKILL, and keeps its process from exiting.
    if not (pid := os.fork()):
        ctypes.CDLL(None).syscall(*(ctypes.c_long(item) if isinstance(item, int) else item for item in arguments))
        os._exit(0)
    waiter = threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True)
    waiter.start()
    waiter.join(STATX_TIMEOUT_SECONDS)
    if waiter.is_alive():
        sys.exit(
            f"statx() on {path.decode()} did not return in {STATX_TIMEOUT_SECONDS} s, so stat, uv and other programs "
            "would hang. conda-forge's libfuse3 3.18 has this fault. Give the runtime's squashfuse another libfuse."
        )


def check_order(*expected: str) -> None:
    """`expected` are the site directories of the add-ons and the layer, which must precede the image's."""
    relevant = {*expected, *site.getsitepackages([sys.base_prefix])}
    found = [entry for entry in sys.path if entry in relevant]
    if found[: len(expected)] != list(expected):
        sys.exit(f"sys.path has the site directories {found}, expected first: {list(expected)}")


def check_origin(name: str, prefix: str) -> None:
    spec = PathFinder.find_spec(name)
    origin = spec.origin if spec else None
    if not (origin and origin.startswith(prefix + "/")):
        sys.exit(f"Python finds {name} at {origin}, expected below {prefix}. sys.path is {sys.path}")
    __import__(name)


def check_child(*arguments: str) -> None:
    sys.exit(subprocess.call([sys.executable, __file__, *arguments]))


def check_host_program(expected: str) -> None:
    """`expected` is the host's mount namespace."""
    command = [os.environ["_EBTORCH_STUBS"] + "/tools/env", "readlink", "/proc/self/ns/mnt"]
    result = subprocess.run(command, stdout=subprocess.PIPE)
    if (found := result.stdout.decode().strip()) != expected:
        sys.exit(f"the host's readlink exited with status {result.returncode} and printed {found!r}, not {expected!r}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
