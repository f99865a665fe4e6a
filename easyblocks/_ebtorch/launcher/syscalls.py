"""System calls that Python's standard library does not wrap. This uses _ctypes, because ctypes is slow to import."""

import _ctypes
import os
import sys

from . import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MS_REC, MS_PRIVATE, MNT_DETACH = 1 << 14, 1 << 18, 2
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_SETSIGMASK, WALL = 17, 0x4206, 0x4207, 0x420B, 0x40000000
# ioprio_get has no wrapper in the C library.
IOPRIO_GET = {"x86_64": 252, "aarch64": 31, "ppc64le": 274}


class _Long(_ctypes._SimpleCData):
    _type_ = "l"


class _Int(_ctypes._SimpleCData):
    _type_ = "i"


class _Function(_ctypes.CFuncPtr):
    _flags_, _restype_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO, _Int


def _call_libc(name: str, *arguments: "int | bytes | None") -> int:
    """Call the C library's function `name`. Raise OSError if its result is negative."""
    function: Any = _Function(_ctypes.dlsym(_ctypes.dlopen("libc.so.6"), name))
    result: int = function(*(_Long(argument) if isinstance(argument, int) else argument for argument in arguments))
    if result < 0:
        raise OSError(_ctypes.get_errno(), f"{name}: {os.strerror(_ctypes.get_errno())}")
    return result


def get_io_priority() -> int:
    syscall_number = IOPRIO_GET.get(os.uname().machine)
    return _call_libc("syscall", syscall_number, 1, 0) if syscall_number else 0


def block_signals(thread_id: int, signal_mask: int) -> None:
    """Set the signal mask of a thread of another process. ptrace stops that thread briefly."""
    _call_libc("ptrace", PTRACE_SEIZE, thread_id, 0, 0)
    _call_libc("ptrace", PTRACE_INTERRUPT, thread_id, 0, 0)
    os.waitpid(thread_id, WALL)
    try:
        _call_libc("ptrace", PTRACE_SETSIGMASK, thread_id, 8, signal_mask.to_bytes(8, sys.byteorder))
    finally:
        _call_libc("ptrace", PTRACE_DETACH, thread_id, 0, 0)


def set_child_subreaper(enabled: bool = True) -> None:
    """Set whether this process becomes the parent of its orphaned descendants."""
    _call_libc("prctl", PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)


def _enter_namespaces(user_namespace_fd: int, mount_namespace_fd: int) -> None:
    # A container that root has started has no user namespace of its own.
    if os.readlink(f"/proc/self/fd/{user_namespace_fd}") != processes.get_namespace_id("user"):
        _call_libc("setns", user_namespace_fd, 0)
    _call_libc("setns", mount_namespace_fd, 0)


def enter_container(user_namespace_fd: int, mount_namespace_fd: int, root_fd: int) -> None:
    """Move this process into a container, and set no_new_privs as the runtime does for its own processes."""
    _call_libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _enter_namespaces(user_namespace_fd, mount_namespace_fd)
    os.fchdir(root_fd)
    os.chroot(".")


def unmount_in_namespace(user_namespace_fd: int, mount_namespace_fd: int, mount_points: "list[str]") -> None:
    """Enter a mount namespace, and detach `mount_points` there without propagation to other namespaces."""
    _enter_namespaces(user_namespace_fd, mount_namespace_fd)
    _call_libc("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)
    for mount_point in mount_points:
        _call_libc("umount2", os.fsencode(mount_point), MNT_DETACH)
