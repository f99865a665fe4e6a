"""The host exec server, ebtorch-relay, runs host programs for one command. container/stubs.py is its client.

It is a fork of the command that stays on the host, in the command's session and cgroup, so that a program can use the
caller's terminal. It runs until the command and its daemons have exited. A standby process replaces it if it is killed.
"""

import os
import time

from ...model.errors import suppress
from ...model.invocation import HostAccess, Invocation
from ...model.settings import Settings
from .. import processes
from ..container import caches
from ..ipc import messages
from ..processes import Process
from . import daemons

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Callable
else:
    import _signal as signal


def start_exec_server(
    settings: Settings,
    invocation: Invocation,
    access: HostAccess,
    mount_namespace: str,
    scratch_fd: int,
    runtime: "Process | None" = None,
    fuse_servers: "list[Process] | None" = None,
) -> int:
    """Start the server for the container with `mount_namespace`. Return the PID of a child that the caller must reap.

    `scratch_fd` is the container's SCRATCH directory. A per-command container also has a `runtime` and `fuse_servers`.
    """
    listener = messages.create_listener(access.exec_socket)
    server = ExecServer(settings, invocation, access, listener, mount_namespace)

    def run_server() -> None:
        server.run(caches.get_cache_symlink_path(invocation, f"/proc/self/fd/{scratch_fd}"))
        if runtime:
            _kill_fuse_servers(runtime, fuse_servers or [])
        server.stop_standby()

    child_pid = daemons.start_daemon(run_server, [listener.fileno(), scratch_fd], own_session=False)
    listener.close()
    return child_pid


def _kill_fuse_servers(runtime: Process, fuse_servers: "list[Process]") -> None:
    """Wait for `runtime` to exit, and kill its remaining FUSE servers. If it was killed, they would never exit."""
    while runtime.state:
        time.sleep(0.05)
    for server in fuse_servers:
        with suppress(ProcessLookupError):
            if server.state:
                os.kill(server.pid, signal.SIGKILL)


class ExecServer:
    def __init__(
        self,
        settings: Settings,
        invocation: Invocation,
        access: HostAccess,
        listener: messages.Socket,
        mount_namespace: str,
    ) -> None:
        self.settings, self.invocation, self.access = settings, invocation, access
        self.listener, self.mount_namespace = listener, mount_namespace
        self.caller = Process(invocation.pid)
        self.descendants: list[Process] = []
        # The write end of the pipe to the standby process. The list is empty if there is none.
        self.standby_fds: list[int] = []

    def run(self, cache_symlink: str) -> None:
        """Accept requests until the command and its daemons have exited."""
        # An earlier import would delay the command, and a later one could find the revision deleted.
        from . import exec_handler

        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        self.standby_fds = self._fork_standby()
        start_time = time.monotonic()
        while self._is_needed():
            # A /tmp cleaner may remove the cache directory, and another user may then create one with its name.
            if os.path.islink(cache_symlink):
                caches.update_cache_symlink(self.invocation, cache_symlink)
            # Most commands are short, and a long job should be disturbed rarely.
            timeout_seconds = min(1, 0.05 + (time.monotonic() - start_time) / 10)
            ready_fds = processes.poll_readable([self.listener.fileno(), *self.standby_fds], timeout_seconds)
            if not self.standby_fds or self.standby_fds[0] in ready_fds:
                for fd in self.standby_fds:
                    os.close(fd)
                self.standby_fds = self._fork_standby()
            elif ready_fds:
                self._accept_request(exec_handler.handle_request)

    def stop_standby(self) -> None:
        for fd in self.standby_fds:
            os.write(fd, b".")

    def _fork_standby(self) -> "list[int]":
        """Fork a standby process, and return `standby_fds`. This also returns in the standby, when it takes over."""
        while True:
            reader, writer = os.pipe()
            try:
                is_standby = not os.fork()
            except OSError:
                os.close(reader)
                os.close(writer)
                return []
            os.close(writer if is_standby else reader)
            processes.set_process_name("ebtorch-relay")
            if not is_standby:
                return [writer]
            # A byte is the request to stop, and end of file means that the server was killed.
            if os.read(reader, 1):
                os._exit(0)
            os.close(reader)

    def _accept_request(self, handler: "Callable[[Settings, Invocation, HostAccess, messages.Socket], None]") -> None:
        # A stub that gets no reply retries, and then reports the failure.
        with suppress(OSError):
            connection = messages.accept_connection(self.listener, self.mount_namespace)
            if connection:
                processes.fork_child(lambda: handler(self.settings, self.invocation, self.access, connection))
                connection.close()

    def _is_needed(self) -> bool:
        if self.caller.state:
            return True
        self.descendants = list(filter(self._may_be_descendant, self.descendants))
        # One scan can miss a process that forks and exits meanwhile.
        for _ in range(2):
            if not self.descendants:
                candidates = daemons.list_namespace_processes(self.mount_namespace)
                self.descendants = list(filter(self._may_be_descendant, candidates))
        return bool(self.descendants)

    def _may_be_descendant(self, process: Process) -> bool:
        """Return whether the command may have started `process`. That is assumed if it has cleared its environment."""
        if not process.state or process.start_time < self.caller.start_time:
            return False
        env = processes.read_environment(process.pid)
        return env.get("_EBTORCH_RELAY", self.access.exec_socket) == self.access.exec_socket
