"""Let a proxy process represent a program that runs on the other side of the container's boundary.

The *proxy* has the PID that the caller knows. It forwards its signals to the program's parent, the *supervisor*, and
exits with the program's status. A signal to a whole process group or job reaches the program directly, and must not be
delivered twice. It reaches the supervisor too, which distinguishes it from a signal to the proxy alone.
"""

import os
import resource
import time

from ...model.errors import CommandError, suppress
from .. import processes
from . import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import NoReturn
else:
    import _signal as signal

# The proxy itself must stop with its job, and has its own faults and children.
_UNFORWARDED_SIGNALS = [
    getattr(signal, f"SIG{name}") for name in ("TSTP", "TTIN", "TTOU", "CHLD", "SEGV", "BUS", "FPE", "ILL")
]
FORWARDED_SIGNALS = [number for number in processes.CATCHABLE_SIGNALS if number not in _UNFORWARDED_SIGNALS]
# A sender signals processes one by one, so the supervisor may receive a signal later or earlier than the proxy.
MAX_SIGNAL_LAG_SECONDS, MAX_SIGNAL_LEAD_SECONDS = 0.3, 5
# Added to the number of a signal that the proxy's whole process group has received.
_GROUP_SIGNAL_OFFSET = 128


def list_inheritable_descriptors() -> "list[int]":
    """Return the descriptors that this process has inherited from its caller."""
    return [fd for fd in processes.list_open_descriptors() if os.get_inheritable(fd)]


def renumber_descriptors(received_fds: "dict[int, int]") -> None:
    """Duplicate each value of `received_fds` onto its key, which is the descriptor's number in the proxy."""
    source_fds = {}
    for target_fd, fd in received_fds.items():
        # No source may have a number that is also a target.
        while fd in received_fds:
            fd = os.dup(fd)
        source_fds[target_fd] = fd
    for fd in 0, 1, 2:
        os.set_inheritable(fd, False)
    for target_fd, fd in source_fds.items():
        os.dup2(fd, target_fd)


def block_forwarded_signals() -> None:
    """Call this before the program starts. run_proxy() and supervise_program() unblock the signals."""
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)


def _create_signal_pipe(signal_numbers: "list[int]") -> int:
    """Catch `signal_numbers`, and return the read end of a pipe that gets one byte for each signal."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer)
    for signal_number in signal_numbers:
        signal.signal(signal_number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signal_numbers)
    return reader


class GroupSignalMonitor:
    """A child process that reports the signals to the proxy's process group, for a program that cannot join it."""

    def __init__(self) -> None:
        self.connection, child_socket = messages.create_socket_pair()

        def report_signals() -> None:
            processes.close_descriptors_except([child_socket.fileno()])
            signal_pipe = _create_signal_pipe(FORWARDED_SIGNALS)
            while child_socket.fileno() not in processes.poll_readable([child_socket.fileno(), signal_pipe]):
                codes = bytes(number + _GROUP_SIGNAL_OFFSET for number in os.read(signal_pipe, 100))
                child_socket.send(codes, messages.NO_SIGNAL)

        self._pid = processes.fork_child(report_signals)
        child_socket.close()

    def close(self) -> None:
        self.connection.close()
        processes.reap_child(self._pid)


def run_proxy(
    connection: messages.Socket, descriptors: "list[int]", description: str, monitor: "GroupSignalMonitor | None" = None
) -> int:
    """Forward signals until the program exits, and return its exit status, which is negative for a signal.

    `descriptors` have been sent to the program. `description` names the program in an error message.
    """
    # The other end of a pipe must see end of file when the program closes it.
    for fd in set(descriptors) - {2}:
        os.close(fd)
    signal_sources = [_create_signal_pipe(FORWARDED_SIGNALS)]
    if monitor:
        signal_sources.append(monitor.connection.fileno())
    while True:
        ready_fds = processes.poll_readable([connection.fileno(), *signal_sources])
        if connection.fileno() in ready_fds:
            break
        codes = os.read(ready_fds[0], 100)
        if not codes:
            signal_sources.remove(ready_fds[0])
        with suppress(ConnectionError):
            connection.send(codes, messages.NO_SIGNAL)
    if monitor:
        monitor.close()
    try:
        return int(messages.receive_message(connection)[0])
    except OSError:
        message = f"the processes that waited for {description} were killed, so its result is lost."
        raise CommandError(message, 125) from None


def exit_with_status(status: int) -> "NoReturn":
    """Exit with `status`. If it is negative, terminate by that signal, without a core dump."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        processes.set_signal_state([], [])
        os.kill(os.getpid(), -status)
    os._exit(status % 256)


def supervise_program(pid: int, connection: messages.Socket, *, own_session: bool = False) -> None:
    """Deliver the proxy's signals to our child `pid` until it exits, and then send its exit status to the proxy."""
    processes.set_process_name("ebtorch-wait")
    signal_pipe = _create_signal_pipe([*FORWARDED_SIGNALS, signal.SIGCHLD])
    # Signal codes with their arrival times: those that the proxy has forwarded, and those that we or the monitor saw.
    pending: list[tuple[int, float]] = []
    observed: list[tuple[int, float]] = []
    while True:
        # The child is not reaped, so its PID cannot be reused.
        result = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if result:
            status = result.si_status if result.si_code == os.CLD_EXITED else -result.si_status
            with suppress(ConnectionError):
                messages.send_message(connection, status)
            return
        ready_fds = processes.poll_readable([connection.fileno(), signal_pipe], 0.02 if pending else None)
        now = time.monotonic()
        if signal_pipe in ready_fds:
            observed += [(code, now) for code in os.read(signal_pipe, 100)]
        if connection.fileno() in ready_fds:
            codes = b""
            with suppress(ConnectionError):
                codes = connection.recv(100)
            if not codes:
                # The proxy was killed, so kill the program that it represents.
                os.kill(-pid if own_session else pid, signal.SIGKILL)
                return
            pending += [(code, now) for code in codes if code < _GROUP_SIGNAL_OFFSET]
            observed += [(code, now) for code in codes if code > _GROUP_SIGNAL_OFFSET]
        observed = [(code, arrival) for code, arrival in observed if now < arrival + MAX_SIGNAL_LEAD_SECONDS]
        pending = [
            (code, arrival)
            for code, arrival in pending
            if not _deliver_signal(pid, code, observed, own_session, is_due=now > arrival + MAX_SIGNAL_LAG_SECONDS)
        ]


def _deliver_signal(
    pid: int, signal_number: int, observed: "list[tuple[int, float]]", own_session: bool, *, is_due: bool
) -> bool:
    """Send a forwarded signal to `pid` unless it has already received it, and remove its matches from `observed`.

    Return False, and do nothing, if there is no match yet and the signal is not due.
    """
    matches = {code: (code, arrival) for code, arrival in observed if code % _GROUP_SIGNAL_OFFSET == signal_number}
    # A program that has left our process group, as a shell with job control does, may have missed our signal.
    was_received = signal_number in matches and (own_session or os.getpgid(pid) == os.getpgid(0))
    if not (matches or is_due):
        return False
    for match in matches.values():
        observed.remove(match)
    if not was_received:
        os.kill(-pid if own_session and matches else pid, signal_number)
    return True
