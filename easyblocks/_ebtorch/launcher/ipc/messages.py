"""Send messages and file descriptors between our processes, over Unix sockets.

The sockets are in the abstract namespace, so neither a /tmp cleaner nor a full disk affects them. Any user of the node
may bind or connect to such a name, so each end checks its peer with SO_PEERCRED.
"""

import _socket
import marshal
import os
import sys

from ...model.files import to_filesystem_encoding
from .. import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Socket = _socket.socket
# The kernel's limit, SCM_MAX_FD, is 253.
MAX_DESCRIPTORS_PER_MESSAGE = 250
CONNECT_TIMEOUT_SECONDS = 10
NO_SIGNAL = _socket.MSG_NOSIGNAL


def _encode_message(value: "Any", descriptor_count: int) -> bytes:
    # Every Python reads version 2 of marshal's format.
    body = marshal.dumps((sys.getfilesystemencoding(), descriptor_count, value), 2)
    return len(body).to_bytes(4, "big") + body


def send_message(connection: Socket, value: "Any", descriptors: "list[int] | None" = None) -> None:
    packed_fds = [fd.to_bytes(4, sys.byteorder) for fd in descriptors or []]
    connection.sendall(_encode_message(value, len(packed_fds)), NO_SIGNAL)
    for start in range(0, len(packed_fds), MAX_DESCRIPTORS_PER_MESSAGE):
        batch = b"".join(packed_fds[start : start + MAX_DESCRIPTORS_PER_MESSAGE])
        connection.sendmsg([b"+"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, batch)], NO_SIGNAL)


def receive_message(connection: Socket) -> "tuple[Any, list[int]]":
    """Return the value and the descriptors of the next message. Raise ConnectionError if the peer has disconnected."""
    size = int.from_bytes(_receive_exactly(connection, 4), "big")
    encoding, descriptor_count, value = marshal.loads(_receive_exactly(connection, size))
    descriptors: list[int] = []
    while len(descriptors) < descriptor_count:
        buffer_size = _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS_PER_MESSAGE)
        _, ancillary_data, flags, _ = connection.recvmsg(1, buffer_size, _socket.MSG_CMSG_CLOEXEC)
        if not ancillary_data or flags & _socket.MSG_CTRUNC:
            raise ConnectionError(f"received {len(descriptors)} of {descriptor_count} file descriptors")
        descriptors += _unpack_integers(ancillary_data[0][2])
    if encoding != sys.getfilesystemencoding():
        value = to_filesystem_encoding(value)
    return value, descriptors


def _receive_exactly(connection: Socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        chunk = connection.recv(size - len(data))
        if not chunk:
            raise ConnectionError("the peer has closed the connection")
        data += chunk
    return data


def _unpack_integers(data: bytes) -> "list[int]":
    return [int.from_bytes(data[offset : offset + 4], sys.byteorder) for offset in range(0, len(data), 4)]


def create_socket_pair() -> "tuple[Socket, Socket]":
    return _socket.socketpair()


def wrap_descriptor(fd: int) -> Socket:
    """Return a socket object that owns `fd`, and make `fd` non-inheritable."""
    os.set_inheritable(fd, False)
    return Socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)


def create_listener(name: str) -> Socket:
    listener = Socket(_socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen(4096)
    return listener


def accept_connection(listener: Socket, mount_namespace: str) -> "Socket | None":
    """Accept a connection. Return it only if the peer is this user's process in `mount_namespace`.

    A process in another mount namespace may be sandboxed.
    """
    connection = wrap_descriptor(listener._accept()[0])  # type: ignore[attr-defined]
    peer_namespace = processes.get_namespace_id("mnt", get_peer_pid(connection) or 0)
    return connection if mount_namespace and peer_namespace == mount_namespace else None


def connect_socket(name: str) -> Socket:
    """Raise ConnectionError if nothing listens, PermissionError if another user does, or TimeoutError."""
    connection = Socket(_socket.AF_UNIX)
    # connect() blocks while the listener's backlog is full, and the peer is unknown until it returns.
    timeval = CONNECT_TIMEOUT_SECONDS.to_bytes(8, sys.byteorder) + bytes(8)
    connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, timeval)
    try:
        connection.connect("\0" + name)
    except BlockingIOError:
        raise TimeoutError from None
    connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, bytes(16))
    if get_peer_pid(connection) is None:
        raise PermissionError(f"another user holds the socket {name}")
    return connection


def get_peer_pid(connection: Socket) -> "int | None":
    """Return the PID of the peer, or None if it belongs to another user."""
    pid, uid, _ = _unpack_integers(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
    return pid if uid == os.geteuid() else None
