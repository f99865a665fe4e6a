"""Read a process's stacks with py-spy."""

import json
import os
import subprocess
from argparse import Namespace
from typing import Any

from ..launcher import processes
from ..model.errors import suppress
from ..model.files import find_executable
from ..model.invocation import Invocation
from ..model.layout import PY_SPY, USER_SQUASHFS
from ..model.settings import Settings


class StackReadError(Exception):
    """A process's stack cannot be read. The message gives the cause."""


def find_py_spy(settings: Settings, invocation: Invocation, pid: int, env: "dict[str, str]") -> str:
    """Return the path of a py-spy binary for process `pid`, whose environment is `env`.

    A user-installed one takes precedence over the module's, because it may support a newer Python.
    """
    process_directories = [
        *env.get("PATH", "").split(":"),
        *(f"{addon}/env/bin" for addon in env.get("_EBTORCH_ADDONS", "").split()),
        f"{USER_SQUASHFS}/bin",
    ]
    directories = [
        *(f"/proc/{pid}/root{directory}" for directory in process_directories),
        *invocation.getenv("PATH").split(":"),
        f"{invocation.get_user_directory(settings).path}/bin",
        os.path.dirname(f"{settings.revision}/{PY_SPY}"),
    ]
    for path in (f"{directory}/py-spy" for directory in directories if directory.startswith("/")):
        with suppress(OSError), open(path, "rb") as file:
            if file.read(4) == b"\x7fELF" and os.access(path, os.X_OK):
                return path
    raise StackReadError(
        "this module was installed without py-spy. Run 'pip install py-spy'; the job can go on meanwhile."
    )


def get_enter_command(settings: Settings, invocation: Invocation, pid: int, *, native: bool) -> "list[str]":
    """Return the command prefix that runs py-spy in the container of `pid`, or an empty list if none is needed.

    py-spy reads the Python binary, and FUSE denies access from outside the user namespace that mounted the image. For
    `native` frames it must also find the libraries under the paths that the process has for them.
    """
    has_other_user_namespace = processes.get_namespace_id("user", pid) not in ("", processes.get_namespace_id("user"))
    has_other_mount_namespace = processes.get_namespace_id("mnt", pid) not in ("", processes.get_namespace_id("mnt"))
    if not has_other_mount_namespace or not (native or has_other_user_namespace):
        return []
    if os.geteuid() and not has_other_user_namespace:
        # Only root may enter a setuid runtime's container, but a new one has the same files.
        return [f"{settings.revision}/bin/start-shell", "-c", 'exec "$0" "$@"']
    nsenter = find_executable("nsenter", f"{invocation.getenv('PATH')}:/usr/bin") or "nsenter"
    command = [nsenter, f"--target={pid}", "--mount", "--root", "--wd=."]
    return [*command, "--user", "--preserve-credentials"] if has_other_user_namespace else command


def read_thread_stacks(
    settings: Settings, invocation: Invocation, py_spy: str, pid: int, options: Namespace
) -> "list[list[str]]":
    """Return the frames of each thread, innermost first, with the main thread first. Only --native pauses `pid`."""
    # Raises the kernel's own PermissionError if ptrace access is denied.
    open(f"/proc/{pid}/mem", "rb").close()
    with open(py_spy, "rb") as file:
        command = get_enter_command(settings, invocation, pid, native=options.native)
        command += [f"/proc/self/fd/{file.fileno()}", "dump", "--json", f"--pid={pid}"]
        command.append("--native" if options.native else "--nonblocking")
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # Retry, because a running process changes its frames while they are read.
        for _ in range(5):
            try:
                result = subprocess.run(
                    command, env=invocation.env, pass_fds=[file.fileno()], timeout=options.wait / 2.5, **pipes
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise StackReadError(f"py-spy failed: {getattr(error, 'strerror', 'it took too long')}.") from None
            with suppress(ValueError):
                threads = json.loads(result.stdout.decode())
                break
        else:
            first_line = result.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise StackReadError(f"py-spy failed: {first_line}")
    # py-spy lists the newest thread first.
    return [[_format_frame(frame) for frame in thread["frames"]] for thread in reversed(threads)]


def _format_frame(frame: "dict[str, object]") -> str:
    # A memory address without a symbol differs from process to process.
    name = "?" if str(frame["name"]).startswith("0x") else frame["name"]
    return f"{name} ({frame['filename']}:{frame['line']})" if frame["line"] else f"{name} ({frame['filename']})"
