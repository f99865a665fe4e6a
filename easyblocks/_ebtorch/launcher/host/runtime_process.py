"""Start the runtime with our container init, and protect the image's FUSE servers from signals to the whole job."""

import os

from ...model import files
from ...model.errors import suppress
from .. import processes, syscalls
from ..ipc import messages
from ..processes import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any
else:
    import _signal as signal

UNPROTECTED_WARNING = (
    b"WARNING       This node forbids ptrace, so a signal to every process of a job also ends the image's server.\n"
)
_BLOCKED_SIGNAL_BITS = sum(1 << number - 1 for number in processes.CATCHABLE_SIGNALS if number != signal.SIGCHLD)


class RuntimeProcess:
    """A running container runtime. It inherits none of the caller's descriptors, because it may outlive the caller."""

    def __init__(self, argv: "list[str]", mode: str, env: "dict[str, str]") -> None:
        """`argv` ends with the launcher's command line, which gets `mode` and the other end of `init_socket`."""
        self.init_socket, child_socket = messages.create_socket_pair()
        self._stderr_reader, stderr_writer = os.pipe()
        null_fd, child_fd = os.open("/dev/null", os.O_RDWR), child_socket.fileno()
        for fd in processes.list_open_descriptors():
            os.set_inheritable(fd, False)
        descriptors = {0: null_fd, 1: null_fd, 2: stderr_writer, child_fd: child_fd}
        self.process = Process(processes.spawn_program([*argv, mode, str(child_fd)], env, descriptors))
        for fd in null_fd, stderr_writer:
            os.close(fd)
        child_socket.close()
        # What has been read from the runtime's standard error so far.
        self.stderr = b""

    def receive_report(self) -> "tuple[dict[str, Any], list[int]] | None":
        """Wait for the container init's first message, and return it. Return None if the runtime has failed."""
        report = None
        watched_fds = [self.init_socket.fileno(), self._stderr_reader]
        # The FUSE servers inherit both descriptors, so neither signals end of file if the runtime is killed.
        while self.process.state:
            ready_fds = processes.poll_readable(watched_fds, 0.2)
            if self.init_socket.fileno() in ready_fds:
                with suppress(ConnectionError):
                    report = messages.receive_message(self.init_socket)
                break
            if ready_fds and not self._read_stderr():
                watched_fds.pop()
        self._read_stderr()
        return report

    def _read_stderr(self) -> bool:
        """Append any available output to `stderr`, and return whether there was some."""
        is_readable = processes.poll_readable([self._stderr_reader], 0)
        chunk = os.read(self._stderr_reader, 65536) if is_readable else b""
        self.stderr += chunk
        return bool(chunk)


def block_fuse_signals(fuse_servers: "list[Process]") -> bool:
    """Block signals in `fuse_servers`, so that they survive a signal to the whole job. Return False if ptrace fails.

    This cannot be done before they start: the runtime resets their signals, and may run them from its own directory.
    """
    # A thread may start another meanwhile.
    for _ in range(10):
        thread_ids = [thread_id for server in fuse_servers for thread_id in _list_unprotected_threads(server)]
        if not thread_ids:
            return True
        for thread_id in thread_ids:
            with suppress(OSError):
                syscalls.block_signals(thread_id, _BLOCKED_SIGNAL_BITS)
    return False


def _list_unprotected_threads(server: Process) -> "list[int]":
    thread_ids = []
    for name in files.list_directory(f"/proc/{server.pid}/task"):
        fields = files.read_text_or_empty(f"/proc/{server.pid}/task/{name}/status").partition("SigBlk:")[2].split()
        if fields and int(fields[0], 16) & _BLOCKED_SIGNAL_BITS != _BLOCKED_SIGNAL_BITS:
            thread_ids.append(int(name))
    return thread_ids if server.state else []
