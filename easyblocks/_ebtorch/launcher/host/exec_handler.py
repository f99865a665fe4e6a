"""Run a host program for a stub in the container. The program gets the stub's descriptors, so no data is copied."""

import os

from ...distributed import schedulers
from ...distributed.ranks import RANK_VARIABLES
from ...model import files
from ...model.errors import CommandError, suppress
from ...model.invocation import HostAccess, Invocation
from ...model.settings import Settings
from .. import processes, syscalls
from ..container.shells import EXPORTED_FUNCTIONS, get_host_overrides
from ..container.stubs import compute_fingerprint
from ..ipc import messages, process_proxy
from . import binds, path_translation

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

# These environment variables describe the container, even if a program there has changed them.
ALWAYS_RESTORED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PS1", "PROMPT_COMMAND", "LC_CTYPE", *EXPORTED_FUNCTIONS)


def restore_host_environment(
    stub_env: "dict[str, str]", host_env: "dict[str, str]", program_name: str = ""
) -> "dict[str, str]":
    """Return `stub_env` with the launcher's changes for the container reverted to their values in `host_env`."""
    changes = (entry.rpartition("=") for entry in stub_env.get("_EBTORCH_CHANGED", "").split())
    restored_names = [*ALWAYS_RESTORED_VARIABLES]
    restored_names += [name for name, _, digest in changes if compute_fingerprint(stub_env.get(name)) == digest]
    # A job or step that a torchrun worker starts would take the worker's rank for the user's setting. Other programs
    # keep it, because they may wrap the worker's script, as numactl does.
    is_scheduler_command = any(program_name in scheduler.commands for scheduler in schedulers.SCHEDULERS)
    if "TORCHELASTIC_RUN_ID" in stub_env and is_scheduler_command:
        restored_names += RANK_VARIABLES
        restored_names += [name for name in stub_env if name.startswith(("MASTER_", "TORCHELASTIC_"))]
    env = {
        name: value
        for name, value in stub_env.items()
        if name not in restored_names and not name.startswith("_EBTORCH_")
    }
    env.update({name: host_env[name] for name in restored_names if name in host_env})
    overrides = {
        name: value
        for name, value in get_host_overrides(stub_env).items()
        if name in restored_names or name not in stub_env
    }
    return {name: value for name, value in {**env, **overrides}.items() if value is not None}


def handle_request(settings: Settings, invocation: Invocation, access: HostAccess, connection: messages.Socket) -> None:
    """Run the program that the stub on `connection` requests. `invocation` is the command that the server belongs to.

    Only a parent can read an exit status. So this forks a supervisor as the parent, and replaces it if it is killed.
    """
    processes.close_descriptors_except([connection.fileno()])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.CATCHABLE_SIGNALS)
    request, descriptors = messages.receive_message(connection)
    requested = Invocation(**request["invocation"])
    stub_pid = messages.get_peer_pid(connection) or 0
    # In the stub's process group, the program has the stub's terminal, and receives signals to the whole job.
    is_same_session = os.getsid(stub_pid) == os.getsid(0)
    if is_same_session:
        os.setpgid(0, os.getpgid(stub_pid))
    syscalls.set_child_subreaper()
    pid_reader, pid_writer = os.pipe()

    def run_program() -> None:
        if not is_same_session:
            os.setsid()
        os.write(pid_writer, b"%d" % os.getpid())
        messages.send_message(connection, "started")
        received_fds = dict(zip(request["descriptors"], descriptors))
        try:
            # First, so that the caller sees the cause of any failure below.
            if 2 in received_fds:
                os.dup2(received_fds[2], 2)
            process_proxy.renumber_descriptors(received_fds)
            _copy_stub_state(stub_pid, requested, access, request["umask"])
            on_host = requested.replace(env=restore_host_environment(requested.env, invocation.env, requested.name))
            # What the module's own code starts on the host enters a container again, so its paths stay.
            if not request["is_tool"]:
                on_host = path_translation.translate_invocation(on_host, access.remapped_binds)
            _exec_host_program(settings, on_host)
        except Exception as error:
            cause = str(error) if isinstance(error, (CommandError, OSError)) else f"{type(error).__name__}: {error}"
            settings.warn(f"{requested.name} could not start on the host: {cause}")
            os._exit(error.status if isinstance(error, CommandError) else 126)

    def run_supervisor() -> None:
        child_pid = processes.fork_child(run_program)
        _close_descriptors([pid_writer, *descriptors])
        process_proxy.supervise_program(child_pid, connection, own_session=not is_same_session)

    supervisor_pid = processes.fork_child(run_supervisor)
    _close_descriptors([pid_writer, *descriptors])
    processes.set_process_name("ebtorch-wait")
    program_pid = int(os.read(pid_reader, 20) or 0)
    # Reap adopted orphans until the supervisor or the program exits.
    while True:
        result = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        if not result or result.si_pid in (supervisor_pid, program_pid):
            break
        os.waitpid(result.si_pid, 0)
    _, supervisor_status = os.waitpid(supervisor_pid, 0)
    if supervisor_status and program_pid:
        # Discard the pending signals, which the supervisor has already handled.
        while signal.sigtimedwait(processes.CATCHABLE_SIGNALS, 0):
            pass
        process_proxy.supervise_program(program_pid, connection, own_session=not is_same_session)


def _close_descriptors(descriptors: "list[int]") -> None:
    for fd in descriptors:
        os.close(fd)


def _copy_stub_state(stub_pid: int, requested: Invocation, access: HostAccess, umask: int) -> None:
    """Adopt the stub's working directory, umask, CPU affinity, priority, limits and signal state."""
    directory_binds = [bind for bind in access.remapped_binds if not binds.is_image_bind(bind)]
    os.chdir(binds.translate_to_host_path(requested.working_directory, directory_binds))
    os.umask(umask)
    os.sched_setaffinity(0, os.sched_getaffinity(stub_pid))
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, stub_pid))
    processes.set_limits(requested.limits)
    processes.set_signal_state(requested.ignored_signals, requested.blocked_signals)


def _exec_host_program(settings: Settings, invocation: Invocation) -> None:
    path = files.find_executable(invocation.name, f"{invocation.getenv('PATH')}:{settings.tool_path}:/usr/bin:/bin")
    if not path:
        raise CommandError("it is no longer on the host's PATH.", 127)
    processes.exec_program(path, [invocation.name, *invocation.arguments], invocation.env)
