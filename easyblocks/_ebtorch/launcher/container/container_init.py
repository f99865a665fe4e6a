"""The container init, which is a container's first process. The runtime unmounts the image when it exits."""

import os

from ...model import files
from ...model.errors import CommandError, suppress
from ...model.invocation import Invocation
from ...model.layout import SCRATCH
from ...model.settings import Settings
from .. import processes, syscalls
from ..ipc import messages, process_proxy
from . import image

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, NoReturn
else:
    import _signal as signal


def serve_shared_container(settings: Settings, server_socket: messages.Socket) -> None:
    """Send this container's description and namespaces to the namespace server, and wait until it disconnects."""
    for fd in processes.list_open_descriptors():
        os.set_inheritable(fd, fd <= 2)
    report = {
        "pid": os.getpid(),
        "mount_namespace": processes.get_namespace_id("mnt"),
        "confinement": image.read_confinement(),
        "image_env": image.probe_image_environment(settings),
    }
    descriptors = [os.open(path, os.O_RDONLY) for path in ("/proc/self/ns/user", "/proc/self/ns/mnt", "/")]
    messages.send_message(server_socket, report, [*descriptors, _open_scratch()])
    server_socket.recv(1)


def _open_scratch() -> int:
    """Open SCRATCH for the exec server, which has no path to it. The user's runtime options may have omitted it."""
    return os.open(SCRATCH if os.path.isdir(SCRATCH) else "/dev/null", os.O_RDONLY)


def serve_single_command(host_socket: messages.Socket) -> "dict[str, Any]":
    """Be the init of a per-command container. Only the grandchild returns, with the request that it must execute.

    The init exits after its last descendant. The runtime forwards its signals to the init, so a separate child must
    supervise the program.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.CATCHABLE_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    syscalls.set_child_subreaper()
    # The runtime and its FUSE servers have inherited `host_socket`, so it would not signal end of file.
    connection, remote_connection = messages.create_socket_pair()
    exit_socket, remote_exit_socket = messages.create_socket_pair()
    descriptors = [remote_connection.fileno(), remote_exit_socket.fileno(), _open_scratch()]
    messages.send_message(host_socket, {"mount_namespace": processes.get_namespace_id("mnt")}, descriptors)
    for unused_socket in host_socket, remote_connection, remote_exit_socket:
        unused_socket.close()
    supervisor_pid = os.fork()
    if not supervisor_pid:
        exit_socket.close()
        return _start_program(connection)
    connection.close()
    processes.set_process_name("ebtorch-holder")
    while os.wait()[0] != supervisor_pid:
        pass
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        # Descendants are still running, so notify the proxy that it must not wait for the container to exit.
        with suppress(ConnectionError):
            exit_socket.send(b".", messages.NO_SIGNAL)
        while True:
            os.wait()
    os._exit(0)


def _start_program(connection: messages.Socket) -> "dict[str, Any]":
    """Receive the request, and fork. The child returns the request, and the parent supervises the child."""
    request: dict[str, Any]
    request, descriptors = messages.receive_message(connection)
    program_pid = os.fork()
    if not program_pid:
        connection.close()
        process_proxy.renumber_descriptors(dict(zip(request["descriptors"], descriptors)))
        invocation = Invocation(**request["invocation"])
        processes.set_signal_state(invocation.ignored_signals, invocation.blocked_signals)
        return request
    for fd in descriptors:
        os.close(fd)
    process_proxy.supervise_program(program_pid, connection)
    os._exit(0)


def exec_raw_command(argv: "list[str]") -> "NoReturn":
    """Execute the command that was passed to `singularity exec`, in the environment that the runtime has created."""
    env = processes.read_environment("self")
    path = argv[0] if "/" in argv[0] else files.find_executable(argv[0], env.get("PATH", ""))
    if not path:
        raise CommandError(f"the container has no {argv[0]} on its PATH.", 127)
    processes.exec_program(path, argv, env)
