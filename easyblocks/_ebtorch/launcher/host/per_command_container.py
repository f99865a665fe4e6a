"""Run a command in a container of its own. This process stays on the host, as the proxy for the program."""

import os

from ...model import command_table
from ...model.errors import suppress
from ...model.invocation import HostAccess, Invocation
from ...model.settings import Settings
from .. import processes
from ..ipc import messages, process_proxy
from . import exec_server
from .runtime_process import UNPROTECTED_WARNING, RuntimeProcess, block_fuse_signals

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import NoReturn
else:
    import _signal as signal


def run_in_new_container(
    settings: Settings,
    invocation: Invocation,
    access: HostAccess,
    runtime_argv: "list[str]",
    runtime_env: "dict[str, str]",
    **request: object,
) -> "NoReturn":
    """Start the runtime, have the container init run the command, and exit with the command's status.

    `request` has either the `layers` for a module command, or the argv of any `program`. The invocation is sent through
    a socket, because the runtime would change parts of it.
    """
    descriptors = process_proxy.list_inheritable_descriptors()
    processes.set_signal_state([*set(invocation.ignored_signals) - {signal.SIGCHLD}, signal.SIGPIPE], [])
    runtime = RuntimeProcess(runtime_argv, "serve", runtime_env)
    report = runtime.receive_report()
    with suppress(OSError):
        os.write(2, runtime.stderr)
    if not report:
        result = os.waitid(os.P_PID, runtime.process.pid, os.WEXITED)
        process_proxy.exit_with_status(result.si_status if result and result.si_code == os.CLD_EXITED else 255)
    container, (connection_fd, exit_fd, scratch_fd) = report
    connection, exit_socket = messages.wrap_descriptor(connection_fd), messages.wrap_descriptor(exit_fd)
    fuse_servers = runtime.process.list_children()
    is_protected = block_fuse_signals(fuse_servers)
    if not is_protected and command_table.has_flag(invocation.name, command_table.PRINT_START_REPORT):
        os.write(1, UNPROTECTED_WARNING)
    child_pid = exec_server.start_exec_server(
        settings, invocation, access, container["mount_namespace"], scratch_fd, runtime.process, fuse_servers
    )
    process_proxy.block_forwarded_signals()
    request.update(invocation=vars(invocation), access=vars(access), descriptors=descriptors)
    messages.send_message(connection, request, descriptors)
    processes.reap_child(child_pid)
    processes.set_process_name("ebtorch-call")
    status = process_proxy.run_proxy(connection, descriptors, invocation.name)
    # Unless programs are still running in the container, wait for the runtime, which may have to unmount an overlay.
    if not exit_socket.recv(1):
        processes.reap_child(runtime.process.pid)
    process_proxy.exit_with_status(status)
