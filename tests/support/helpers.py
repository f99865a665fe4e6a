"""Find the processes that a test's user has started. A test signals no other process."""

import contextlib
import itertools
import os
import re
import resource
from pathlib import Path

# TEST_HOST_PYTHON=.work/python-3.6/bin/python runs the launcher's tests with another Python on the host.
HOST_PYTHON = os.path.abspath(os.environ.get("TEST_HOST_PYTHON", "/usr/bin/python3"))
# The kernel reuses namespace inode numbers, so this identifies a container by a marker in its tmpfs.
MARK_CONTAINER = "start-shell -c 'mkdir /ebtorch-scratch/mark 2>&- && echo new || echo joined'"
# The Python of a real second user.
OTHER_USER_PYTHON = ["setpriv", "--reuid=2", "--regid=2", "--clear-groups", "/usr/bin/python3"]
_marks = itertools.count(os.getpid() % 800 * 1000)


def track_processes(user, python=HOST_PYTHON):
    """Make the processes that `user` starts from now on findable with find_processes(). Return `user`.

    The helpers and FUSE processes have an empty environment, so they inherit a unique RLIMIT_MSGQUEUE from this
    process. The helpers, which Slurm may start, also get a command line that contains the user's home directory.
    """
    user.mark = next(_marks)
    resource.setrlimit(resource.RLIMIT_MSGQUEUE, (user.mark, resource.getrlimit(resource.RLIMIT_MSGQUEUE)[1]))
    link = user.home / ".host-python"
    link.unlink(missing_ok=True)
    link.symlink_to(python)
    user.env["EBTORCH_HOST_PYTHON"] = str(link)
    return user


def find_processes(user, name_prefix=""):
    """Return the names of the user's running processes that start with `name_prefix`, by PID."""
    names_by_pid = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            environ_and_cmdline = (path / "environ").read_bytes() + (path / "cmdline").read_bytes()
            names_home = re.search(re.escape(bytes(user.home)) + rb"[/\0]", environ_and_cmdline)
            # A zombie has no command line.
            if names_home or (environ_and_cmdline and _has_mark(int(path.name), user)):
                names_by_pid[int(path.name)] = (path / "comm").read_text().strip()
    return {pid: comm for pid, comm in names_by_pid.items() if comm.startswith(name_prefix)}


def _has_mark(pid, user):
    return pid != os.getpid() and resource.prlimit(pid, resource.RLIMIT_MSGQUEUE)[0] == user.mark


def find_namespace_servers(user):
    return list(find_processes(user, "ebtorch-keeper"))


def find_fuse_servers(user):
    """Return the PIDs of the FUSE processes that serve the user's images."""
    return list(find_processes(user, "squashfuse"))


def get_socket_name(pid):
    """Return the name of the abstract socket that process `pid` listens on."""
    inodes = {os.readlink(path)[8:-1] for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    return next(row[7][1:] for row in rows if row[6] in inodes and row[7:])


def get_start_time(pid):
    """Return the start time in clock ticks since boot, or 0 if the process has exited."""
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[19])
    except FileNotFoundError, ProcessLookupError:
        return 0


def get_resident_megabytes(user):
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in find_processes(user))
    return pages * os.sysconf("SC_PAGESIZE") / 1e6


def kill_processes(pids, signal_number=9):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal_number)
