"""Run torchrun so that each worker receives a signal once, and may take until the scheduler's SIGKILL to handle it.

torchrun's own handler sends the signal to workers that may already have received it, sends SIGKILL 30 seconds later,
and exits with status 1, for which `srun --kill-on-bad-exit` kills the workers of the other nodes. It does not forward
SIGUSR1 or SIGUSR2. This module replaces that handler through `PContext.start`, `pids` and `wait`.
"""

from __future__ import annotations

import math
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from ...launcher import processes
from ...launcher.ipc import process_proxy

RAW = True
# conda-torchrun starts this process with these ignored, and the workers inherit that.
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


class SignalProbe:
    """An idle child process, which receives a signal if and only if its sender also signals the workers.

    Depending on its process tracker, Slurm signals the task alone, its process group or all of its descendants.
    """

    # Any other request is a signal number.
    _RESET, _RESET_IN_NEW_SESSION = 254, 255

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, processes.CATCHABLE_SIGNALS)
        self._pid = processes.fork_child(lambda: self._serve_requests(child_socket))
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        child_socket.close()

    def _serve_requests(self, connection: socket.socket) -> None:
        processes.close_descriptors_except([connection.fileno()])
        processes.set_process_name("ebtorch-probe")
        while request := connection.recv(1):
            was_pending = False
            if request[0] in (self._RESET, self._RESET_IN_NEW_SESSION):
                if request[0] == self._RESET_IN_NEW_SESSION and os.getsid(0) != os.getpid():
                    os.setsid()
                while signal.sigtimedwait(processes.CATCHABLE_SIGNALS, 0):
                    pass
            else:
                was_pending = signal.sigtimedwait([request[0]], process_proxy.MAX_SIGNAL_LAG_SECONDS) is not None
            connection.send(bytes([was_pending]))

    def _send_request(self, request: int) -> bool:
        """Return the reply, or False if the child has been killed."""
        with suppress(ConnectionError):
            self._socket.send(bytes([request]))
            return self._socket.recv(1) == b"\1"
        return False

    def reset(self, *, new_session: bool) -> None:
        """Discard pending signals. `new_session` says whether the workers have left this process's session."""
        self._send_request(self._RESET_IN_NEW_SESSION if new_session else self._RESET)

    def consume_signal(self, signal_number: int) -> bool:
        """Return whether the child has received this signal since the previous call."""
        return self._send_request(signal_number)

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        processes.reap_child(self._pid)


class SignalForwarder:
    """The signal handler of torchrun's agent, for one generation of workers."""

    def __init__(self, context: Any, probe: SignalProbe, timeout_seconds: float, *, to_groups: bool) -> None:
        self._context = context
        self._workers = [processes.Process(pid) for pid in context.pids().values()]
        self._probe, self._timeout_seconds, self._to_groups = probe, timeout_seconds, to_groups
        self._torch_handlers: dict[int, Any] = {}
        self._pending_signals: list[int] = []
        self._is_handling = False

    def install_handlers(self, torch_module_name: str) -> None:
        """Replace the handlers that `torch_module_name` has installed, and add those for USER_SIGNALS."""
        self._probe.reset(new_session=any(_has_own_session(worker.pid) for worker in self._workers))
        # No scheduler sends SIGKILL after Ctrl-C, so torchrun's timeout must still end a worker that hangs.
        excluded_signals = TERMINAL_SIGNALS if _has_controlling_terminal() else ()
        for signal_number in processes.CATCHABLE_SIGNALS:
            handler = signal.getsignal(signal_number)
            if getattr(handler, "__module__", "") == torch_module_name and signal_number not in excluded_signals:
                self._torch_handlers[signal_number] = handler
        for signal_number in (*self._torch_handlers, *USER_SIGNALS):
            signal.signal(signal_number, self._handle_signal)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        """After a signal that terminates torchrun, block its monitor loop until all workers have exited."""
        self._pending_signals.append(signal_number)
        # Python may call a handler from within itself.
        if self._is_handling:
            return
        self._is_handling = True
        try:
            termination_signal = self._forward_pending_signals()
            if termination_signal:
                self._wait_for_workers()
                # It raises SignalException, for which torchrun cleans up and restarts no worker.
                self._torch_handlers[termination_signal](termination_signal, frame)
        finally:
            self._is_handling = False

    def _forward_pending_signals(self) -> int:
        """Return the last of the forwarded signals that terminates torchrun, or 0."""
        termination_signal = 0
        while self._pending_signals:
            signal_number = self._pending_signals.pop(0)
            if not self._probe.consume_signal(signal_number):
                self._signal_workers(signal_number)
            if signal_number in self._torch_handlers:
                termination_signal = signal_number
        return termination_signal

    def _wait_for_workers(self) -> None:
        # With --run-path, a worker whose script has returned waits for this event, which the monitor loop would set.
        if hasattr(self._context, "_worker_finished_event"):
            self._context._worker_finished_event.set()
        deadline = time.monotonic() + self._timeout_seconds
        while any(worker.state for worker in self._workers):
            if time.monotonic() > deadline:
                print(f"Sending SIGKILL to the workers: shutdown timeout is {self._timeout_seconds} s", file=sys.stderr)
                self._signal_workers(signal.SIGKILL)
                return
            time.sleep(0.1)
            self._forward_pending_signals()

    def _signal_workers(self, signal_number: int) -> None:
        for worker in self._workers:
            with suppress(ProcessLookupError):
                if worker.state and self._to_groups and _has_own_session(worker.pid):
                    os.killpg(worker.pid, signal_number)
                elif worker.state:
                    os.kill(worker.pid, signal_number)


def _has_own_session(pid: int) -> bool:
    with suppress(ProcessLookupError):
        return os.getsid(pid) == pid
    return False


def _has_controlling_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False


def _get_shutdown_timeout(options: Any) -> float:
    """Return the timeout that the user has given torchrun, in seconds. Older releases of torch have no such option."""
    for value in getattr(options, "shutdown_timeout", None), os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        if str(value).isdecimal():
            return int(str(value))
    return math.inf


def _get_exit_status(context: Any) -> int:
    """Return the status of the first local rank that has failed, as a shell reports it, or 0."""
    result = context.wait(0)
    if not (result and result.failures):
        return 0
    exit_code = int(result.failures[min(result.failures)].exitcode)
    return 128 - exit_code if exit_code < 0 else exit_code


def _run_torchrun(arguments: list[str], probe: SignalProbe) -> None:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import api

    options = torchrun.parse_args(arguments)
    if options.run_path:
        # As `python -m torch.distributed.run` does. These workers inherit sys.path.
        sys.path.insert(0, os.getcwd())
    start_workers, contexts = api.PContext.start, []

    def start_workers_and_forward_signals(context: Any) -> None:
        # After a restart these have a handler, which exec would reset to the default action.
        for signal_number in USER_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        start_workers(context)
        contexts.append(context)
        # A Python worker fails if a signal kills its data loaders. A shell script does not signal its own children.
        forwarder = SignalForwarder(context, probe, _get_shutdown_timeout(options), to_groups=options.no_python)
        forwarder.install_handlers(api.__name__)

    api.PContext.start = start_workers_and_forward_signals
    try:
        torchrun.main(arguments)
    except api.SignalException as error:
        sys.exit(_get_exit_status(contexts[-1]) if contexts else 128 + error.sigval)


def run(arguments: list[str]) -> None:
    sys.argv = ["conda-torchrun", *arguments]
    # Fork before torch is imported, while this process is small and has one thread.
    probe = SignalProbe()
    try:
        _run_torchrun(arguments, probe)
    finally:
        probe.close()
