"""A stub is a symlink on the container's PATH, named after a host program. It has host/exec_server.py run that."""

import os
import time

from ...model import files
from ...model.errors import CommandError, suppress
from ...model.invocation import HostAccess, Invocation
from ...model.layout import SCRATCH
from ...model.settings import Settings
from .. import processes
from ..ipc import messages, process_proxy

SYSTEM_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_MAX_ATTEMPTS = 8


def generate_socket_name(invocation: Invocation, stub_names: "dict[str, list[str]]", container_id: int) -> str:
    """Return a name for an exec server's socket: ebtorch-UID-relay-GROUP-PID-RANDOM.

    Invocations with the same GROUP have the same host programs, and share one directory of stubs.
    """
    search_paths = invocation.getenv("PATH"), invocation.getenv("LD_LIBRARY_PATH")
    group = processes.compute_digest([container_id, stub_names, *search_paths])
    return f"ebtorch-{os.geteuid()}-relay-{group}-{invocation.pid}-{os.urandom(8).hex()}"


def _get_stub_directory(socket_name: str) -> str:
    return f"{SCRATCH}/{socket_name.split('-')[3]}"


def install_stubs(settings: Settings, access: HostAccess, env: "dict[str, str]") -> None:
    """Create the stubs in SCRATCH, unless they exist, and add their directories to PATH in `env`."""
    if not access.exec_socket:
        return
    directory = _get_stub_directory(access.exec_socket)
    if not os.path.isdir(directory):
        temporary_path = f"{SCRATCH}/.{access.exec_socket}"
        os.mkdir(temporary_path, 0o700)
        os.chmod(temporary_path, 0o700)
        os.symlink(f"{settings.root}/libexec/entry", f"{temporary_path}/entry")
        for subdirectory, names in access.programs.items():
            os.mkdir(f"{temporary_path}/{subdirectory}")
            os.chmod(f"{temporary_path}/{subdirectory}", 0o700)
            for name in names:
                os.symlink("../entry", f"{temporary_path}/{subdirectory}/{name}")
        try:
            os.rename(temporary_path, directory)
        except OSError:
            # A concurrent invocation may have created it.
            if not os.path.isdir(directory):
                raise
    entries = env["PATH"].split(":")
    # The image's Python environment counts as part of the module, and so precedes the user's programs.
    index = min((entries.index(entry) for entry in SYSTEM_DIRECTORIES if entry in entries), default=len(entries))
    entries.insert(index, f"{directory}/user")
    # What has no stub runs in the container: the user's build tools, and programs that are installed after the start.
    env["PATH"] = ":".join([f"{directory}/first", *entries, f"{directory}/last", *access.user_directories])
    env.update(_EBTORCH_RELAY=access.exec_socket, _EBTORCH_STUBS=directory)


def compute_fingerprint(value: "str | None") -> str:
    """Return a short hash of the bytes of `value`, which two Pythons may decode differently."""
    return processes.compute_digest(value and os.fsencode(value))[-12:]


def describe_changes(host_env: "dict[str, str]", env: "dict[str, str]") -> str:
    """Return NAME=FINGERPRINT for each environment variable that differs between `host_env` and `env`.

    With these, the exec server distinguishes the launcher's changes from those that the program makes later.
    """
    return " ".join(
        f"{name}={compute_fingerprint(env.get(name))}"
        for name in {**host_env, **env}
        if host_env.get(name) != env.get(name) and not name.startswith("_EBTORCH_")
    )


def find_exec_socket(stub_directory: str = "") -> str:
    """Find an exec server's socket for a process that has lost _EBTORCH_RELAY. Return its name, or ''.

    The server of the nearest ancestor is preferred. With `stub_directory`, only servers for those stubs qualify.
    """
    if not os.path.isdir(SCRATCH):
        return ""
    prefix = f" @ebtorch-{os.geteuid()}-relay-"
    lines = files.read_text_or_empty("/proc/net/unix").splitlines()
    names = {line.rpartition(" @")[2] for line in lines if prefix in line and line.count("-") == 5}
    candidates = sorted(
        name
        for name in names
        if stub_directory in ("", _get_stub_directory(name)) and os.path.isdir(_get_stub_directory(name))
    )
    for pid in [os.getpid(), *processes.list_ancestors()]:
        for name in candidates:
            if name.split("-")[4] == str(pid):
                return name
    return candidates[0] if candidates else ""


def run_stub(invocation: Invocation) -> None:
    """Have the exec server start the host program with this process's descriptors and state, and act as its proxy."""
    name = os.path.basename(invocation.name)
    stub_directory = os.path.dirname(os.path.dirname(invocation.name))
    invocation.check_working_directory()
    descriptors = process_proxy.list_inheritable_descriptors()
    request = {
        "invocation": vars(invocation.replace(name=name)),
        "umask": os.umask(0),
        "descriptors": descriptors,
        "is_tool": invocation.name.endswith("/tools/env"),
    }
    process_proxy.block_forwarded_signals()
    # Start the monitor before the program, or it could miss a signal.
    monitor = process_proxy.GroupSignalMonitor() if os.getsid(0) == invocation.pid else None
    socket_name = invocation.getenv("_EBTORCH_RELAY") or find_exec_socket(stub_directory)
    connection = _send_exec_request(socket_name, name, request, descriptors)
    status = process_proxy.run_proxy(connection, descriptors, f"{name} on the host", monitor)
    process_proxy.exit_with_status(status)


def _send_exec_request(
    socket_name: str, program_name: str, request: "dict[str, object]", descriptors: "list[int]"
) -> messages.Socket:
    """Return the connection once the program's process has acknowledged. Until then, a retry cannot run it twice."""
    for attempt in range(_MAX_ATTEMPTS):
        time.sleep(0.02 * attempt)
        with suppress(ConnectionError, PermissionError, TimeoutError):
            connection = messages.connect_socket(socket_name or "none")
            messages.send_message(connection, request, descriptors)
            messages.receive_message(connection)
            return connection
    raise CommandError(
        f"cannot run host command '{program_name}': no connection to socket @{socket_name or 'none'} after "
        f"{_MAX_ATTEMPTS} attempts. The exec server may have been killed. Start your command again.",
        127,
    )
