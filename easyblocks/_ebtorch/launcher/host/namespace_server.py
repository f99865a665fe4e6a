"""The namespace server, ebtorch-keeper, starts a container and sends its namespaces to the commands that join it.

No program needs the server after it has joined. The server detaches the container from the runtime, whose exit would
stop the image's FUSE servers. Those exit by themselves once the last program and the namespace server have exited.
"""

import os
import resource
import time

from ...model.errors import CommandError, suppress
from ...model.invocation import Invocation
from .. import processes, syscalls
from ..container.image import read_confinement
from ..ipc import messages
from ..processes import Process
from . import daemons
from .runtime_process import RuntimeProcess, block_fuse_signals

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, Callable

    from .runtime import RuntimeCommand
else:
    import _signal as signal

# After a failure to start or join a container, later commands get the same error for this long, without a retry.
FAILURE_CACHE_SECONDS = 60
DEFAULT_IDLE_SECONDS = 300


def filter_outermost_paths(paths: "list[str]") -> "list[str]":
    return sorted({path for path in paths if not any(path.startswith(other + "/") for other in paths)})


def _run_in_child(function: "Callable[[], None]") -> None:
    """Call `function`, which enters namespaces, in a child, because a process cannot leave them again."""
    reader, writer = os.pipe()

    def run_child() -> None:
        try:
            function()
        except OSError as error:
            os.write(writer, os.fsencode(str(error)))
            raise

    child_pid = processes.fork_child(run_child)
    os.close(writer)
    message = os.fsdecode(os.read(reader, 1000))
    os.close(reader)
    if os.waitpid(child_pid, 0)[1]:
        raise CommandError(f"its namespaces cannot be entered ({message})")


class Container:
    """A running container. `descriptors` are its user namespace, mount namespace, root directory and SCRATCH."""

    def __init__(self, command: "RuntimeCommand") -> None:
        """Start the container with container/container_init.py as its only process.

        Raise CommandError if it cannot be joined, and ConnectionError if one of its processes was killed.
        """
        os.chdir(command.working_directory)
        syscalls.set_child_subreaper()
        runtime = RuntimeProcess(command.get_argv(), "hold", command.env)
        os.chdir("/")
        self.init_socket, self.runtime = runtime.init_socket, runtime.process
        try:
            report = runtime.receive_report()
            if not (report or runtime.stderr):
                raise ConnectionError("the runtime was killed")
            if not report:
                raise CommandError("the runtime failed: " + " ".join(os.fsdecode(runtime.stderr).split())[-300:])
            self.report, self.descriptors = report
            self._check_joinable()
            self.fuse_servers = [child for child in self.runtime.list_children() if child.pid != self.report["pid"]]
            self.is_protected = block_fuse_signals(self.fuse_servers)
            self.needs_runtime = not self._detach_from_runtime()
        except BaseException:
            self._clean_up()
            raise

    def _clean_up(self) -> None:
        """Stop a container that no command has joined. If the runtime was killed, its children are now ours."""
        self.init_socket.close()
        processes.reap_child(self.runtime.pid)
        while Process(os.getpid()).list_children():
            for orphan in Process(os.getpid()).list_children():
                with suppress(PermissionError):
                    os.kill(orphan.pid, signal.SIGKILL)
                processes.reap_child(orphan.pid)

    def _check_joinable(self) -> None:
        """Raise CommandError unless a joining process would be as confined as the one that the runtime has started."""
        for name, value in read_confinement().items():
            if self.report["confinement"][name] != value:
                raise CommandError(
                    f"the runtime gives the container another {name}, which a joining process would lack"
                )
        if os.geteuid() and os.readlink(f"/proc/self/fd/{self.descriptors[0]}") == processes.get_namespace_id("user"):
            raise CommandError("this node's runtime is setuid; EBTORCH_JOIN=namespace asks it for a user namespace")
        _run_in_child(lambda: syscalls.enter_container(*self.descriptors[:3]))

    def _detach_from_runtime(self) -> bool:
        """Unmount the image in the runtime's mount namespace, and kill the runtime. Return whether that was possible.

        The FUSE servers run in that namespace, where their own mounts would keep them alive. A runtime without FUSE
        mounts may have unpacked the image, and must keep running to remove it.
        """
        own_mounts = {(mount.device, mount.target) for mount in processes.list_mounts("self")}
        added_mounts = [
            mount for mount in processes.list_mounts(self.runtime.pid) if (mount.device, mount.target) not in own_mounts
        ]
        if not any(mount.fs_type.startswith("fuse") for mount in added_mounts):
            return False
        mount_points = filter_outermost_paths([mount.target for mount in added_mounts])
        namespace_fd = os.open(f"/proc/{self.runtime.pid}/ns/mnt", os.O_RDONLY)
        _run_in_child(lambda: syscalls.unmount_in_namespace(self.descriptors[0], namespace_fd, mount_points))
        os.close(namespace_fd)
        # If the container init has exited, the runtime is about to stop the FUSE servers.
        is_init_running = bool(Process(self.report["pid"]).state)
        syscalls.set_child_subreaper(False)
        os.kill(self.runtime.pid, signal.SIGKILL)
        os.waitpid(self.runtime.pid, 0)
        self.init_socket.close()
        if not is_init_running:
            raise ConnectionError("the container init was killed")
        return True

    def is_healthy(self) -> bool:
        """Return whether the container would serve a command as well as a new one."""
        # A FUSE server's CPU time limit applies to all commands together.
        limit = resource.getrlimit(resource.RLIMIT_CPU)[1]
        if limit != resource.RLIM_INFINITY and any(server.cpu_seconds > limit / 100 for server in self.fuse_servers):
            return False
        required = [*self.fuse_servers, self.runtime] if self.needs_runtime else self.fuse_servers
        return all(process.state not in ("", "T") for process in required)

    def wait_for_programs(self, callers: "list[Process]") -> None:
        """If the container still needs the runtime, wait until `callers` and all its other programs have exited."""
        while self.needs_runtime and self.runtime.state:
            callers = [caller for caller in callers if caller.state]
            if not callers:
                members = daemons.list_namespace_processes(self.report["mount_namespace"])
                callers = [process for process in members if process.pid != self.report["pid"]]
            if not callers:
                return
            time.sleep(0.5)


class NamespaceServer:
    """Replies to commands until none has run for `idle_seconds`, or until all job tasks that ran them have exited."""

    def __init__(self, listener: "messages.Socket | None", idle_seconds: int) -> None:
        self.listener, self.idle_seconds = listener, idle_seconds
        self.callers: list[Process] = []
        self.tasks: list[Process] = []
        self.is_in_job = False

    def send_reply(self, connection: messages.Socket, reply: "dict[str, Any]", descriptors: "list[int]") -> None:
        with suppress(OSError):
            connection.settimeout(1)
            caller_pid, task_pid = messages.receive_message(connection)[0]
            self.callers.append(Process(caller_pid))
            if task_pid:
                self.is_in_job = True
                self.tasks.append(Process(task_pid))
            messages.send_message(connection, reply, descriptors)
        connection.close()

    def serve_requests(self, reply: "dict[str, Any]", descriptors: "list[int]", is_valid: "Callable[[], bool]") -> None:
        """Send `reply` and `descriptors` to each client. Stop early when `is_valid` returns False."""
        last_active = time.monotonic()
        while self.listener:
            self.callers = [caller for caller in self.callers if caller.state]
            self.tasks = [task for task in self.tasks if task.state]
            if self.callers:
                last_active = time.monotonic()
            elif time.monotonic() > last_active + self.idle_seconds or (self.is_in_job and not self.tasks):
                break
            has_request = processes.poll_readable([self.listener.fileno()], 0.5)
            if not is_valid():
                break
            connection = has_request and messages.accept_connection(self.listener, processes.get_namespace_id("mnt"))
            if connection:
                self.send_reply(connection, reply, descriptors)
                last_active = time.monotonic()
        # The clients in the backlog then start another server.
        if self.listener:
            self.listener.close()


def run_namespace_server(
    invocation: Invocation, command: "RuntimeCommand", socket_name: str, first_client: messages.Socket
) -> None:
    """Start a container, and serve `first_client` and all clients of `socket_name`, unless that is ''.

    Raise OSError if another server has that name.
    """
    idle_setting = invocation.getenv("EBTORCH_IDLE_SECONDS")
    idle_seconds = int(idle_setting) if idle_setting.isdecimal() else DEFAULT_IDLE_SECONDS
    server = NamespaceServer(messages.create_listener(socket_name) if socket_name else None, idle_seconds)
    processes.set_process_name("ebtorch-keeper")
    # The container serves all tasks, so it must not inherit the CPU affinity of the first.
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    try:
        container = Container(command)
    except ConnectionError:
        raise
    except (CommandError, OSError) as error:
        error_reply = {"error": str(error)}
        deadline = time.monotonic() + FAILURE_CACHE_SECONDS
        server.send_reply(first_client, error_reply, [])
        server.serve_requests(error_reply, [], lambda: time.monotonic() < deadline)
        return
    if not container.needs_runtime:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    reply = {
        "server_pid": os.getpid(),
        "mount_namespace": container.report["mount_namespace"],
        "image_env": container.report["image_env"],
        "is_protected": container.is_protected,
    }
    server.send_reply(first_client, reply, container.descriptors)
    server.serve_requests(reply, container.descriptors, container.is_healthy)
    container.wait_for_programs(server.callers)
