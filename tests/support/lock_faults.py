"""Run a command with simulated file lock behaviour. Usage: lock_faults.py working|local|absent COMMAND...

A seccomp filter intercepts every lock request. It returns success, as if each process ran on a separate node, or
ENOSYS, as Lustre does without its flock option. All child processes inherit the filter.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys

FCNTL, FLOCK = {"x86_64": (72, 73), "aarch64": (25, 32)}[platform.machine()]
LOAD, IF_EQUAL, RETURN, ALLOW, ERROR = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000


def intercept_lock_calls(error_number):
    requests = [fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW]
    instructions = [(LOAD, 0, 0, 0), (IF_EQUAL, 7, 0, FLOCK), (IF_EQUAL, 0, 5, FCNTL), (LOAD, 0, 0, 24)]
    instructions += [(IF_EQUAL, 4 - index, 0, request) for index, request in enumerate(requests)]
    instructions += [(RETURN, 0, 0, ALLOW), (RETURN, 0, 0, ERROR | error_number)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(instructions), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    if sys.argv[1] != "working":
        intercept_lock_calls({"local": 0, "absent": errno.ENOSYS}[sys.argv[1]])
    os.execvp(sys.argv[2], sys.argv[2:])
