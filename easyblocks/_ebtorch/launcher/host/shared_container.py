"""Request a running container from its namespace server, and start that server if none is listening."""

import os
import time

from ...distributed import schedulers
from ...model.errors import CommandError, suppress
from ...model.invocation import Invocation
from .. import processes
from ..ipc import messages
from ..processes import Process
from . import daemons

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .runtime import RuntimeCommand


def find_container(invocation: Invocation, command: "RuntimeCommand", key: str) -> "tuple[dict[str, Any], list[int]]":
    """Return the namespace server's reply and the container's descriptors. Raise CommandError if it cannot be joined.

    An empty `key` requests a private container. No lock is held, so a stopped process cannot block another.
    """
    socket_name = f"ebtorch-{os.geteuid()}-keeper-{key}" if key else ""
    for attempt in range(8):
        try:
            # The server may have exited or been killed, or ours may have lost the race for the name.
            with suppress(ConnectionError):
                reply, descriptors = _request_container(_connect_or_start(invocation, command, socket_name), invocation)
                if "error" in reply:
                    raise CommandError(reply["error"])
                return {**reply, "is_shared": bool(socket_name)}, descriptors
        except (PermissionError, TimeoutError):
            socket_name = ""
        # The last attempts use a private container.
        if attempt >= 5:
            socket_name = ""
        time.sleep(0.01 * attempt)
    raise CommandError("the process that starts the container keeps ending")


def _connect_or_start(invocation: Invocation, command: "RuntimeCommand", socket_name: str) -> messages.Socket:
    """Return a connection to the namespace server on `socket_name`, or else to a new one."""
    if socket_name:
        with suppress(ConnectionRefusedError):
            return messages.connect_socket(socket_name)

    def run_server() -> None:
        from . import namespace_server

        namespace_server.run_namespace_server(invocation, command, socket_name, server_socket)

    connection, server_socket = messages.create_socket_pair()
    child_pid = daemons.start_daemon(run_server, [server_socket.fileno()])
    server_socket.close()
    processes.reap_child(child_pid)
    return connection


def _request_container(connection: messages.Socket, invocation: Invocation) -> "tuple[dict[str, Any], list[int]]":
    try:
        # The server must exit with the tasks: `srun --wait-for-children` waits for it, and PBS may not track it.
        messages.send_message(connection, (invocation.pid, schedulers.get_task_pid(invocation.env)))
        # A large image may take minutes to start, so only a stopped server counts as a timeout.
        while not processes.poll_readable([connection.fileno()], 1):
            if Process(messages.get_peer_pid(connection) or 0).state in ("T", "t"):
                raise TimeoutError
        return messages.receive_message(connection)
    finally:
        connection.close()
