"""Resolve a command name to a program and its arguments, and execute it."""

import os

from ...distributed import gpu_visibility, ranks
from ...model import command_table, loaded
from ...model.errors import CommandError
from ...model.interpreter import get_launch_arguments
from ...model.invocation import Invocation, Layers
from ...model.settings import Settings
from .. import processes
from . import shells, stubs, venvs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from .. import CommandLoader


def plan_exec(
    settings: Settings, invocation: Invocation, layers: Layers, load_command: "CommandLoader"
) -> "tuple[str, Invocation]":
    """Return the path of the program to execute, and its invocation, whose `name` is argv[0]."""
    _reject_python_easyblocks(invocation)
    env = dict(invocation.env)
    gpu_visibility.remove_duplicate_variables(settings, env)
    program, resolved = _resolve_command(settings, invocation.replace(env=env), layers, load_command)
    env = {**resolved.env, **gpu_visibility.get_device_count_variables(settings, resolved.env)}
    if program:
        return program, resolved.replace(name=program, env=env)
    venv = venvs.select_venv(settings, invocation)
    if venv:
        venvs.configure_venv(settings, invocation, venv)
    # Python finds its venv from sys.executable, and this path is valid on the host too.
    executable = f"{venv or settings.root}/bin/python"
    name, extra_env = get_launch_arguments(settings.python, settings.python_version, executable)
    return settings.python, resolved.replace(name=name, env={**env, **extra_env})


def _resolve_command(
    settings: Settings, invocation: Invocation, layers: Layers, load_command: "CommandLoader"
) -> "tuple[str, Invocation]":
    """Return the path of the program, or '' for the module's Python, and its invocation."""
    name = invocation.name
    if name.rstrip("t") in ("python", "python3", f"python{settings.python_version.rstrip('t')}"):
        return "", invocation
    if name in ("pip", "pip3"):
        return "", invocation.as_python("-m", "pip")
    context = command_table.get_execution_context(name)
    if context == command_table.AS_PYTHON:
        return "", load_command(name).plan(settings, invocation)
    if context == command_table.IN_PYTHON:
        return "", invocation.as_python(f"{settings.root}/libexec/python/tools.py", name)
    for path in filter(os.path.isfile, (f"{addon}/env/bin/{name}" for addon in layers.addons)):
        with open(path, "rb") as file:
            first_line = file.readline(200)
        is_python_script = first_line.startswith(b"#!") and b"python" in first_line
        return ("", invocation.as_python(path)) if is_python_script else (path, invocation)
    if name in settings.scripts:
        return "", invocation.as_python(settings.scripts[name])
    if name in settings.programs:
        return settings.programs[name], invocation
    raise CommandError(
        f"neither this revision of the module nor a usable add-on has {name}. Load the modules again.", 127
    )


def _reject_python_easyblocks(invocation: Invocation) -> None:
    """Fail if `eb` runs `install --prefix`. Its modules rely on PYTHONPATH, whose entries the launcher ignores."""
    if (
        invocation.getenv("EB_SCRIPT_PATH")
        and "install" in invocation.arguments
        and ranks.get_option_values(invocation.arguments, "--prefix")
    ):
        raise CommandError(
            "this Python runs in a container, where a PythonBundle or PythonPackage cannot be used. Build the "
            "packages with easyblock = 'PyTorchLayer'; 'ebtorch import FILE.eb' converts an easyconfig."
        )


def build_activation_script(settings: Settings, env: "dict[str, str]") -> str:
    """Return the shell code that $WITH_CONDA evaluates to export `env`."""
    lines = [f"unset {' '.join(settings.isolated)} PYTHONPATH"]
    for name, value in env.items():
        # The shell maintains these variables itself, and some are read-only.
        if name.isidentifier() and name not in ("_", "SHLVL", "SHELLOPTS", "BASHOPTS", "UID", "EUID", "PPID"):
            lines.append(f"export {name}={shells.quote_shell(value)}")
    return "\n".join(lines) + "\n"


def _plan_restart_on_host(settings: Settings, invocation: Invocation) -> "tuple[str, Invocation] | None":
    """Like plan_exec(), but rerun the command through the host. Return None if it can run in this container.

    A venv, a Jupyter kernel or `module load` may request other add-ons or user packages than this container has.
    """
    requested_env = loaded.add_venv_modules(invocation.env, settings.root, invocation.venv)
    if loaded.get_selection_key(requested_env) == invocation.getenv("_EBTORCH_ASKED"):
        return None
    addon_roots = loaded.get_addon_roots(requested_env)
    if not invocation.getenv("_EBTORCH_STUBS"):
        # The root of a mounted add-on shows a single revision, and has no `current` symlink.
        for root in addon_roots:
            if os.path.exists(f"{root}/current") or not os.path.exists(root):
                raise CommandError(
                    f"this container lacks the add-on in {root}. Load that before you start the container."
                )
        return None
    if invocation.venv:
        directories = [f"{invocation.venv}/bin"]
    else:
        directories = [f"{settings.root}/bin", f"{settings.root}/runscripts"]
    directories += [f"{root}/bin" for root in addon_roots]
    path = next(filter(os.path.lexists, (f"{directory}/{invocation.name}" for directory in directories)), "")
    if not path:
        return None
    env_stub = f"{invocation.getenv('_EBTORCH_STUBS')}/tools/env"
    return env_stub, invocation.replace(name=env_stub, arguments=[path, *invocation.arguments])


def exec_invocation(
    settings: Settings,
    invocation: Invocation,
    layers: Layers,
    load_command: "CommandLoader",
    host_env: "dict[str, str] | None" = None,
) -> "NoReturn":
    """Restore the caller's limits and signals, and execute the command.

    `host_env` is the caller's environment on the host, which the exec server restores for host programs. It is None
    for a command that was run in the container.
    """
    if invocation.name == "module" and host_env is None:
        shells.run_module(settings, invocation)
        os._exit(0)
    restart = _plan_restart_on_host(settings, invocation) if host_env is None else None
    program, invocation = restart or plan_exec(settings, invocation, layers, load_command)
    env = invocation.env
    if host_env is not None:
        env = {**env, "_EBTORCH_CHANGED": stubs.describe_changes(host_env, env)}
    processes.set_limits(invocation.limits)
    processes.set_signal_state(invocation.ignored_signals, invocation.blocked_signals)
    processes.exec_program(program, [invocation.name, *invocation.arguments], env)
