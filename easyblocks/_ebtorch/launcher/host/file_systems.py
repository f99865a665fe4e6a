"""Inspect the host's files in a child process, so that an unresponsive file system cannot block a command."""

import os
import stat

from ...model import files
from ...model.errors import CommandError, suppress
from ...model.invocation import Invocation
from ...model.settings import Settings
from .. import processes
from ..ipc import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# A path is unresponsive if an access takes longer than this.
TIMEOUT_SECONDS = 3
_POLL_SECONDS = 0.05


class FileStatus:
    """A summary of os.stat(). `kind` is directory, file, executable, or inaccessible if this user lacks permission.

    `identity` is the device and inode. `version` is the size, mtime and ctime.
    """

    def __init__(self, kind: str, identity: "tuple[int, ...]" = (), version: "tuple[int, ...]" = ()) -> None:
        self.kind, self.identity, self.version = kind, identity, version


class HostFiles:
    """Access to the host's files. It calls `report_access` before each access, and skips `unresponsive_paths`."""

    def __init__(self, report_access: "Callable[[str], object]", unresponsive_paths: "list[str]") -> None:
        self._report_access, self._unresponsive_paths = report_access, unresponsive_paths
        self._statuses: dict[str, FileStatus | None] = {}
        self._link_targets: dict[str, str] = {}

    def _begin_access(self, path: str) -> bool:
        """Return whether `path` may be accessed, and report it if so."""
        if any(files.is_within(path, other) for other in self._unresponsive_paths):
            return False
        self._report_access(path)
        return True

    def get_status(self, path: str) -> "FileStatus | None":
        if path not in self._statuses:
            self._statuses[path] = None
            with suppress(OSError):
                self._statuses[path] = _read_status(path) if self._begin_access(path) else None
        return self._statuses[path]

    def list_directory(self, directory: str) -> "list[str]":
        return files.list_directory(directory) if self._begin_access(directory) else []

    def read_link(self, path: str) -> str:
        """Return the target of the symbolic link `path`, or '' if it is not one."""
        if path not in self._link_targets:
            self._link_targets[path] = ""
            with suppress(OSError):
                self._link_targets[path] = os.readlink(path) if self._begin_access(path) else ""
        return self._link_targets[path]

    def resolve_path(self, path: str) -> str:
        return os.path.realpath(path) if self._begin_access(path) else path


def _read_status(path: str) -> FileStatus:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        kind = "directory" if os.access(path, os.X_OK) else "inaccessible"
    elif not os.access(path, os.R_OK):
        kind = "inaccessible"
    else:
        kind = "executable" if status.st_mode & 0o111 else "file"
    return FileStatus(kind, (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def inspect_with_timeout(
    settings: Settings,
    invocation: Invocation,
    list_required_paths: "Callable[[], list[str]]",
    inspect: "Callable[[HostFiles], Any]",
    *,
    wait_for_all: bool = True,
) -> "tuple[Any, list[str]]":
    """Call `inspect` in a child process. Return its result, and the unresponsive paths that it had to skip.

    After a timeout, `inspect` starts again without that path. Instead, this warns and keeps waiting if `wait_for_all`
    is set or the path is required, as the command would wait without a container.
    """
    unresponsive_paths: list[str] = []
    awaited_paths: list[str] = []
    essential_trees = invocation.working_directory, invocation.getenv("HOME")

    def should_skip(path: str) -> bool:
        is_required = any(
            files.is_within(required, path) or (required in essential_trees and _is_below(path, required))
            for required in list_required_paths()
        )
        if not (wait_for_all or is_required):
            return True
        mount_point = _find_mount_point(path)
        if mount_point not in awaited_paths:
            awaited_paths.append(mount_point)
            settings.warn(f"{mount_point} does not answer, so this command waits for it.")
        return False

    for _ in range(100):
        outcome, value = _inspect_in_child(inspect, unresponsive_paths, should_skip)
        if outcome == "result":
            return value, unresponsive_paths
        if outcome == "error":
            raise CommandError(value)
        if outcome == "timeout":
            unresponsive_paths.append(value)
    raise CommandError("the process that inspects this node's file systems failed 100 times. Report this to your site.")


def _find_mount_point(path: str) -> str:
    """Return the mount point of the file system that holds `path`, without accessing it."""
    targets = (mount.target for mount in processes.list_mounts("self") if files.is_within(path, mount.target))
    return max(targets, key=len, default=path)


def _is_below(path: str, directory: str) -> bool:
    return directory != "/" and files.is_within(path, directory)


def _inspect_in_child(
    inspect: "Callable[[HostFiles], Any]", unresponsive_paths: "list[str]", should_skip: "Callable[[str], bool]"
) -> "tuple[str, Any]":
    """Return ("result", VALUE), ("error", MESSAGE), ("timeout", PATH) or ("killed", None)."""
    connection, child_socket = messages.create_socket_pair()
    progress_reader, progress_writer = os.pipe()

    def run_child() -> None:
        # If it blocks forever, it must not keep the caller's pipes open.
        processes.close_descriptors_except([child_socket.fileno(), progress_writer, progress_reader])
        host_files = HostFiles(lambda path: os.write(progress_writer, b"\0" + os.fsencode(path)), unresponsive_paths)
        try:
            messages.send_message(child_socket, ("result", inspect(host_files)))
        except CommandError as error:
            messages.send_message(child_socket, ("error", str(error)))

    child_pid = processes.fork_child(run_child)
    child_socket.close()
    try:
        current_path = b""
        idle_seconds = 0.0
        # The progress pipe is read only if the result is late, which it also is when that pipe is full.
        while not processes.poll_readable([connection.fileno()], _POLL_SECONDS):
            if processes.poll_readable([progress_reader], 0):
                current_path = (current_path + os.read(progress_reader, 65536)).rpartition(b"\0")[2]
                idle_seconds = 0
            idle_seconds += _POLL_SECONDS
            is_overdue = current_path and idle_seconds >= TIMEOUT_SECONDS
            is_blocked = is_overdue and processes.Process(child_pid).state in ("D", "S")
            if is_blocked and should_skip(os.fsdecode(current_path)):
                # SIGKILL. On some file systems, even that does not end a blocked process.
                os.kill(child_pid, 9)
                if processes.poll_readable([connection.fileno()], 1):
                    processes.reap_child(child_pid)
                return "timeout", os.fsdecode(current_path)
        with suppress(ConnectionError):
            reply: tuple[str, Any] = messages.receive_message(connection)[0]
            processes.reap_child(child_pid)
            return reply
        processes.reap_child(child_pid)
        return "killed", None
    finally:
        connection.close()
        for fd in progress_reader, progress_writer:
            os.close(fd)
