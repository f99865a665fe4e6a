"""Start the server processes that stay on the host while a command runs."""

import os
import resource

from .. import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Callable
else:
    import _signal as signal

# The signals that Slurm, a terminal or a user may send to all processes of a job.
JOB_SIGNALS = [getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "ALRM", "TERM", "USR1", "USR2", "TSTP")]
# A daemon raises these soft limits to the hard limits.
_RAISED_RESOURCES = [getattr(resource, f"RLIMIT_{name}") for name in ("AS", "CPU", "DATA", "FSIZE", "NOFILE", "NPROC")]


def start_daemon(function: "Callable[[], object]", descriptors: "list[int]", *, own_session: bool = True) -> int:
    """Call `function` in a grandchild that keeps only `descriptors` and ignores JOB_SIGNALS.

    It gets a new session, or else a new process group. Return the PID of the child, which the caller must reap.
    """

    def detach_and_fork() -> None:
        processes.set_signal_state([*JOB_SIGNALS, signal.SIGPIPE], [])
        if own_session:
            os.setsid()
        else:
            os.setpgid(0, 0)
        processes.fork_child(run_daemon)

    def run_daemon() -> None:
        processes.close_descriptors_except(descriptors)
        os.chdir("/")
        hard_limits = {kind: resource.getrlimit(kind)[1] for kind in _RAISED_RESOURCES}
        processes.set_limits({kind: (limit, limit) for kind, limit in hard_limits.items()})
        function()

    return processes.fork_child(detach_and_fork)


def list_namespace_processes(mount_namespace: str) -> "list[processes.Process]":
    """Return this user's processes in `mount_namespace`."""
    return [
        processes.Process(pid)
        for pid in processes.list_pids()
        if processes.get_namespace_id("mnt", pid) == mount_namespace
    ]
