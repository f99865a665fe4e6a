"""Inspect and start processes, on the host and in the container."""

import errno
import os
import resource
import select

from ..model.errors import CommandError, suppress
from ..model.files import list_directory, read_text_or_empty

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Callable, NoReturn
else:
    import _signal as signal

# glibc reserves the signals 32 and 33.
CATCHABLE_SIGNALS = [
    number for number in range(1, signal.NSIG) if number not in (signal.SIGKILL, signal.SIGSTOP, 32, 33)
]
RESOURCES = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
# Limits pass between two Pythons. RLIM_INFINITY is -1 before 3.15 and 2**64 - 1 since, which the older ones reject.
UNLIMITED = -1


def compute_digest(value: object) -> str:
    """Return a non-cryptographic hash of repr(value), as 32 hexadecimal digits.

    Raising to a power modulo a prime spreads each difference over all digits.
    """
    return format(pow(int.from_bytes(os.fsencode(f"{value!r:32}"), "big"), 5, 2**128 - 159), "032x")


def parse_environment(text: str) -> "dict[str, str]":
    """Parse NUL-separated NAME=VALUE entries. The first entry for a name has precedence."""
    env: dict[str, str] = {}
    for entry in text.split("\0"):
        name, equals_sign, value = entry.partition("=")
        if name and equals_sign:
            env.setdefault(name, value)
    return env


def read_environment(pid: "int | str") -> "dict[str, str]":
    """Return the initial environment of a process. It is empty if the process has exited or is inaccessible."""
    return parse_environment(read_text_or_empty(f"/proc/{pid}/environ"))


def list_pids() -> "list[int]":
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def get_uid(pid: int) -> int:
    """Return the real user ID of a process, or -1 if it has exited."""
    fields = read_text_or_empty(f"/proc/{pid}/status").partition("\nUid:")[2].split()
    return int(fields[0]) if fields else -1


class Mount:
    """A line of /proc/PID/mountinfo. `source` is a path within the mounted file system."""

    def __init__(self, line: str) -> None:
        fields = line.split(" ")
        self.device = fields[2]
        self.fs_type = fields[fields.index("-") + 1]
        self.source, self.target = (
            os.fsdecode(os.fsencode(field).decode("unicode_escape").encode("latin-1")) for field in fields[3:5]
        )


def list_mounts(pid: "int | str") -> "list[Mount]":
    """Return the mounts of a process, which may belong to any user."""
    return [Mount(line) for line in read_text_or_empty(f"/proc/{pid}/mountinfo").split("\n")[:-1]]


def list_open_descriptors() -> "list[int]":
    # The listing includes the descriptor that listdir() has used and closed.
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]


def poll_readable(descriptors: "list[int]", timeout_seconds: "float | None" = None) -> "list[int]":
    """Wait until any of `descriptors` is readable or at end of file, and return those that are."""
    # select() fails on high descriptor numbers.
    poller = select.poll()
    for fd in descriptors:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if timeout_seconds is None else timeout_seconds * 1000)]


def get_namespace_id(kind: str, pid: "int | str" = "self") -> str:
    """Return an ID such as mnt:[4026531841], or '' if the process is inaccessible."""
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/{kind}")
    return ""


class Process:
    """One process. Its start time distinguishes it from a later process with the same PID."""

    def __init__(self, pid: int, start_time: "int | None" = None) -> None:
        self.pid = pid
        self.start_time = self._read_stat_field(22) if start_time is None else start_time

    def _read_stat_fields(self) -> "list[str]":
        """Return the fields of /proc/PID/stat, at the indexes that proc(5) gives them."""
        return ["", "", "", *read_text_or_empty(f"/proc/{self.pid}/stat").rpartition(") ")[2].split()]

    def _read_stat_field(self, index: int) -> int:
        fields = self._read_stat_fields()
        return int(fields[index]) if index < len(fields) else 0

    @property
    def state(self) -> str:
        """The state code, such as S or T, or '' once the process has exited."""
        fields = self._read_stat_fields()
        if fields[22:23] != [str(self.start_time)]:
            return ""
        # A process is alive while any of its threads is.
        return "" if fields[3] in "ZX" and int(fields[20]) <= 1 else fields[3]

    @property
    def parent_pid(self) -> int:
        return self._read_stat_field(4)

    @property
    def cpu_seconds(self) -> float:
        return (self._read_stat_field(14) + self._read_stat_field(15)) / os.sysconf("SC_CLK_TCK")

    def list_children(self) -> "list[Process]":
        directory = f"/proc/{self.pid}/task"
        pids = " ".join(read_text_or_empty(f"{directory}/{thread}/children") for thread in list_directory(directory))
        return [Process(int(pid)) for pid in pids.split()]


def list_ancestors() -> "list[int]":
    """Return the PIDs of this process's ancestors that /proc shows, starting with the parent."""
    pids = [os.getppid()]
    while pids[-1] > 1:
        pids.append(Process(pids[-1], start_time=0).parent_pid)
    return pids


def set_signal_state(ignored: "list[int]", blocked: "list[int]") -> None:
    """Ignore the signals `ignored`, reset all others to their default action, and block exactly `blocked`.

    Python ignores some signals, which exec would preserve, and a container runtime resets those the caller ignored.
    """
    for signal_number in CATCHABLE_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN if signal_number in ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def get_limits() -> "dict[int, tuple[int, int]]":
    """Return the soft and hard limit of each resource, with UNLIMITED for RLIM_INFINITY."""
    limits = {}
    for kind in RESOURCES:
        soft, hard = (UNLIMITED if value == resource.RLIM_INFINITY else value for value in resource.getrlimit(kind))
        limits[kind] = soft, hard
    return limits


def set_limits(limits: "dict[int, tuple[int, int]]") -> None:
    for kind, values in limits.items():
        soft, hard = (resource.RLIM_INFINITY if value == UNLIMITED else value for value in values)
        # Only root may raise a hard limit.
        with suppress(ValueError):
            resource.setrlimit(kind, (soft, hard))


def exec_program(program: str, argv: "list[str]", env: "dict[str, str]") -> "NoReturn":
    """Replace this process with `program`. On failure, raise CommandError with a shell's exit status."""
    try:
        os.execve(program, argv, env)
    except OSError as error:
        # Like a shell, run a script without a shebang line with /bin/sh.
        if error.errno == errno.ENOEXEC and program != "/bin/sh":
            exec_program("/bin/sh", ["/bin/sh", program, *argv[1:]], env)
        status = 127 if isinstance(error, FileNotFoundError) else 126
        raise CommandError(f"cannot run {program}: {error.strerror}.", status) from error


def fork_child(function: "Callable[[], object]") -> int:
    """Call `function` in a child process, and return its PID. The child exits with 0, or with 1 on an exception."""
    pid = os.fork()
    if not pid:
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return pid


def close_descriptors_except(descriptors: "list[int]") -> None:
    """Redirect 0 to 2 to /dev/null, and close the rest, so that this process holds no pipe or lock of the caller."""
    null_fd = os.open("/dev/null", os.O_RDWR)
    for fd in 0, 1, 2:
        os.dup2(null_fd, fd)
    for fd in set(list_open_descriptors()) - {0, 1, 2, *descriptors}:
        os.close(fd)


def set_process_name(name: str) -> None:
    """Set the name that `ps` and `top` show."""
    with suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as file:
        file.write(name.encode())


def spawn_program(argv: "list[str]", env: "dict[str, str]", descriptors: "dict[int, int]") -> int:
    """Start a program, and return its PID. `descriptors` maps its descriptor numbers to ours."""
    pid = os.fork()
    if not pid:
        try:
            for target, source in descriptors.items():
                os.dup2(source, target)
                os.set_inheritable(target, True)
            exec_program(argv[0], argv, env)
        except CommandError as error:
            os.write(2, os.fsencode(f"{error}\n"))
        finally:
            os._exit(127)
    return pid


def reap_child(pid: int) -> None:
    """Wait for a child to exit, so that the program that this process executes does not inherit it."""
    # If the caller ignores SIGCHLD, the kernel has reaped it.
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


def capture_output(argv: "list[str]", env: "dict[str, str]", *, stream: int = 1) -> str:
    """Run a program, and return what it writes to the descriptor `stream`. Do not wait for a daemon that it starts."""
    null_fd = os.open("/dev/null", os.O_RDWR)
    reader, writer = os.pipe()
    child = Process(spawn_program(argv, env, {0: null_fd, 1: null_fd, 2: null_fd, stream: writer}))
    for fd in null_fd, writer:
        os.close(fd)
    chunks = []
    while True:
        is_running = bool(child.state)
        if poll_readable([reader], 0.1 if is_running else 0):
            chunks.append(os.read(reader, 65536))
            if not chunks[-1]:
                break
        elif not is_running:
            break
    os.close(reader)
    reap_child(child.pid)
    return os.fsdecode(b"".join(chunks))
