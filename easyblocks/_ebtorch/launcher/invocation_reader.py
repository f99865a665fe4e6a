"""Read the Invocation from /proc, as it was before Bash and Python changed the environment and the signals."""

import os

from ..model import files
from ..model.errors import CommandError, suppress
from ..model.files import is_same_file
from ..model.invocation import Invocation
from ..model.layout import INTERPRETER, SCRATCH
from ..model.settings import Settings
from . import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal


def read_invocation(settings: Settings, argv: "list[str]") -> Invocation:
    """Read the invocation from the subshell that launch.sh has left waiting, and let that subshell exit.

    `argv` has its PID, the pipe that it waits on, the argument count, the command's path and EBTORCH_ADDONS.
    """
    pid, pipe_fd, argument_count, path, addons = argv
    env = processes.read_environment(pid)
    command_line = files.read_text(f"/proc/{pid}/cmdline").split("\0")[:-1]
    ignored_bits = int(files.read_text(f"/proc/{pid}/status").partition("SigIgn:")[2].split()[0], 16)
    if not command_line:
        raise CommandError("this command was interrupted while it started.")
    os.close(int(pipe_fd))
    if addons:
        env["EBTORCH_ADDONS"] = addons
    working_directory = ""
    with suppress(OSError):
        working_directory = os.getcwd()
    arguments = command_line[len(command_line) - int(argument_count) :]
    # The command was run through the script that startup/child.py describes, of which a venv may have a copy.
    if (
        path.endswith(("/libexec/entry", INTERPRETER))
        and arguments[:1] == ["-X"]
        and os.path.isfile("".join(arguments[1:2]))
    ):
        path, arguments = arguments[1], arguments[2:]
    if not path.startswith("/"):
        # Prefer $PWD, with its symlinks unresolved, because it becomes part of a venv's path.
        pwd = env.get("PWD", "")
        is_pwd_valid = pwd.startswith("/") and is_same_file(pwd, ".")
        path = f"{pwd if is_pwd_valid else working_directory}/{path}"
    name, venv = identify_command(settings, path)
    processes.reap_child(int(pid))
    return Invocation(
        name=name,
        venv=venv,
        arguments=arguments,
        env=env,
        node=os.uname().nodename,
        pid=os.getpid(),
        working_directory=working_directory,
        ignored_signals=[number for number in processes.CATCHABLE_SIGNALS if _was_ignored(number, ignored_bits)],
        blocked_signals=[int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, [])],
        limits=processes.get_limits(),
        ancestor_commands=_read_ancestor_commands(env),
    )


def _was_ignored(signal_number: int, subshell_ignored_bits: int) -> bool:
    """Return whether the caller ignores a signal. Python itself ignores two, and the subshell may ignore others."""
    if signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        return bool(subshell_ignored_bits >> (signal_number - 1) & 1)
    return signal.getsignal(signal_number) == signal.SIG_IGN


def identify_command(settings: Settings, path: str) -> "tuple[str, str]":
    """Follow the symlink `path` to a module command, a stub or a venv's Python. Return its name and its venv, or ''.

    The name of a stub is its whole path.
    """
    command_directories = [
        f"{prefix}/{subdirectory}"
        for prefix in (settings.root, settings.revision)
        for subdirectory in ("bin", "runscripts", "libexec", "interpreter")
    ]
    while True:
        directory, name = os.path.split(path)
        if files.is_within(directory, SCRATCH):
            return path, ""
        is_module_command = directory in command_directories or any(
            is_same_file(directory, other) for other in command_directories
        )
        if is_module_command or os.path.exists(f"{directory}/../libexec/addon.sh"):
            # The symlinks from sys.executable end at `entry`.
            return "python" if name == "entry" else name, ""
        if name.startswith("python") and os.path.isfile(f"{directory}/../pyvenv.cfg"):
            venv = os.path.normpath(f"{directory}/..")
            return "python", venv if is_same_file(venv, f"{directory}/..") else os.path.realpath(f"{directory}/..")
        if not os.path.islink(path):
            raise CommandError(f"{path} is a copy of a module command. Use a symbolic link instead.")
        path = os.path.join(directory, os.readlink(path))


def _read_ancestor_commands(env: "dict[str, str]") -> str:
    """Return the command lines of the nearest slurmstepd and hydra_pmi_proxy, which have details that `env` lacks."""
    marker_variables = {"slurmstepd": "SLURM_STEP_ID", "hydra_pmi_proxy": "MPI_LOCALRANKID"}
    expected_names = {name for name, variable in marker_variables.items() if env.get(variable)}
    if not expected_names:
        return ""
    command_lines = []
    for pid in processes.list_ancestors():
        name = files.read_text_or_empty(f"/proc/{pid}/comm").rstrip("\n")
        if name in expected_names:
            expected_names.remove(name)
            command_lines.append(files.read_text_or_empty(f"/proc/{pid}/cmdline").replace("\0", " "))
    return " ".join(command_lines)
