"""The entry point of every command, on the host and in the container. It connects the launcher with the commands."""

import os
import sys
import time

from .launcher import processes
from .model import command_table, files
from .model.errors import CommandError, suppress
from .model.layout import RUNTIMES
from .model.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any
else:
    import _signal as signal


def main(values: "dict[str, object]", argv: "list[str]") -> int:
    """Run the launcher with the settings in `values`. Return the exit status, unless a program has been executed.

    `argv[0]` is the mode: host, native or inside from launch.sh, or hold or serve for a container's init process.
    """
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _reserve_standard_descriptors()
    settings = Settings(values)
    try:
        if argv[0] == "host":
            _run_on_host(settings, argv)
        elif argv[0] == "native":
            from .launcher.native import main as native

            native.main(settings, argv, load_command)
        else:
            from .launcher.container import main as container

            container.main(settings, argv, load_command)
    except CommandError as error:
        settings.warn(str(error))
        _delay_exit_under_srun()
        return error.status
    except OSError as error:
        settings.warn(f"this command could not start: {error}. Run 'pytorch-doctor' for details.")
        _delay_exit_under_srun()
        return 1
    return 0


def load_command(name: str) -> "Any":
    """Import and return the module of the command `name`. Importing importlib would slow every start."""
    module_name = f"{__package__}.{command_table.get_module_name(name)}"
    __import__(module_name)
    return sys.modules[module_name]


def _reserve_standard_descriptors() -> None:
    """Open /dev/null on each of the descriptors 0 to 2 that is closed, so that no file of ours gets its number.

    exec closes them again.
    """
    fd = 0
    while fd <= 2:
        fd = os.open("/dev/null", os.O_RDWR)
    os.close(fd)


def _run_on_host(settings: Settings, argv: "list[str]") -> None:
    from .launcher import invocation_reader
    from .launcher.host import runtime, start
    from .model import loaded

    invocation = invocation_reader.read_invocation(settings, argv[1:])
    env = loaded.add_inherited_modules(invocation.env, settings.root)
    invocation = invocation.replace(env=loaded.add_venv_modules(env, settings.root, invocation.venv))
    context = command_table.get_execution_context(invocation.name)
    if context in (command_table.IN_LAUNCHER, command_table.ON_HOST):
        return load_command(invocation.name).run(settings, invocation)
    if invocation.name in RUNTIMES:
        from .launcher.host import wrapper

        wrapper.run_runtime(settings, invocation)
    if context == command_table.AS_PYTHON:
        # Import it now, because a process cannot import modules after it has entered a container.
        load_command(invocation.name)
    forced_variables = runtime.list_forced_variables(runtime.remove_module_settings(invocation.env))
    start.run_in_container(settings, invocation.replace(forced_variables=forced_variables), load_command)


def _delay_exit_under_srun() -> None:
    """Delay the exit after an error message: `srun --kill-on-bad-exit` discards output that it has not yet read."""
    with suppress(OSError):
        ancestor_names = (files.read_text_or_empty(f"/proc/{pid}/comm") for pid in processes.list_ancestors())
        if os.readlink("/proc/self/fd/2").startswith("pipe:") and "slurmstepd\n" in ancestor_names:
            time.sleep(2)
