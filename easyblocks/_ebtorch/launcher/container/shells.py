"""Give shells in the container a `module` function, which runs on the host and applies the changes in the shell."""

import os

from ...model import files
from ...model.errors import CommandError, suppress
from ...model.invocation import HostAccess, Invocation
from ...model.settings import Settings
from .. import processes

# Bash imports a function from an environment variable with such a name.
FUNCTION_VARIABLE = "BASH_FUNC_{}%%"
# Bash reformats a function when it exports it, so the exec server cannot recognize these by their values.
EXPORTED_FUNCTIONS = [FUNCTION_VARIABLE.format(name) for name in ("command_not_found_handle", "module", "ml")]
NOT_FOUND_HANDLER = (
    """() { printf '%s: command not found in the container. If the host has it, export EBTORCH_RUN_ON_HOST=%s """
    """before you start.\\n' "$1" "$1" >&2; return 127; }"""
)
MODULE_FUNCTION = """() {{ local _ET_CODE; {{ _ET_CODE=$({} {} "$@" 3>&1 >&4 4>&-); }} 4>&1 && eval "$_ET_CODE"; }}"""
# Writes the environment before and after the command, and its exit status, to descriptor 3.
HOST_MODULE_SCRIPT = r"""
    type "$1" &>/dev/null || source "$MODULESHOME/init/bash"
    print_environment() { /usr/bin/env -0 && printf '\0'; } >&3
    print_environment; "$@" 3>&-; status=$?; print_environment; printf %s $status >&3
"""
# A variable with this prefix holds "=" and the new value for host programs, or is empty if the variable was unset.
HOST_VARIABLE_PREFIX = "_EBTORCH_HOST_"


def quote_shell(text: str) -> str:
    return "'{}'".format(text.replace("'", "'\\''"))


def export_shell_functions(
    settings: Settings, invocation: Invocation, access: HostAccess, env: "dict[str, str]"
) -> None:
    """Add EXPORTED_FUNCTIONS to `env`, and replace a SHELL that the image lacks, which Jupyter's terminal would run."""
    if env.get("SHELL") and not files.is_executable(env["SHELL"]):
        env["SHELL"] = "/bin/bash"
    if not access.exec_socket:
        return
    env[FUNCTION_VARIABLE.format("command_not_found_handle")] = NOT_FOUND_HANDLER
    if invocation.getenv("MODULESHOME"):
        module_command = quote_shell(f"{settings.root}/libexec/module")
        for name in "module", "ml":
            env[FUNCTION_VARIABLE.format(name)] = MODULE_FUNCTION.format(module_command, name)


def run_module(settings: Settings, invocation: Invocation) -> None:
    """Run `module` on the host, and write shell code that applies its changes to descriptor 3."""
    stub_directory = invocation.getenv("_EBTORCH_STUBS")
    if not stub_directory:
        raise CommandError("'module' is a host command, which can be run only under the module's own commands.")
    reader, writer = os.pipe()
    argv = [f"{stub_directory}/tools/env", "bash", "-c", HOST_MODULE_SCRIPT, "bash", *invocation.arguments]
    child_pid = processes.spawn_program(argv, invocation.env, {3: writer})
    os.close(writer)
    with open(reader, "rb") as pipe:
        *listings, status = os.fsdecode(pipe.read()).split("\0\0")
    processes.reap_child(child_pid)
    if len(listings) != 2 or not status.isdigit():
        raise CommandError("'module' did not finish on the host, so nothing has changed.")
    old_env, new_env = map(processes.parse_environment, listings)
    changes = translate_module_changes(settings, old_env, new_env)
    changes.update(_create_module_stubs(invocation, old_env, new_env))
    lines = [
        f"unset {name}" if value is None else f"export {name}={quote_shell(value)}" for name, value in changes.items()
    ]
    with open(3, "wb") as output:
        output.write(os.fsencode("\n".join([*lines, f"return {status}"])))


def translate_module_changes(
    settings: Settings, old_env: "dict[str, str]", new_env: "dict[str, str]"
) -> "dict[str, str | None]":
    """Return the variables to set in the container, with None for those to unset.

    A variable of the host's software applies only to host programs, as if the module had been loaded before the start.
    """
    changes: dict[str, str | None] = {}
    for name in {**old_env, **new_env}:
        value = new_env.get(name)
        if value != old_env.get(name) and name.isidentifier() and name != "_":
            if name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", *settings.isolated):
                changes[HOST_VARIABLE_PREFIX + name] = "" if value is None else f"={value}"
            else:
                changes[name] = value
    return changes


def _create_module_stubs(
    invocation: Invocation, old_env: "dict[str, str]", new_env: "dict[str, str]"
) -> "dict[str, str]":
    """Create stubs for the programs of modules that were loaded in the container, and return the changed variables.

    The stubs come first on PATH, as the programs would on the host.
    """
    old_path = old_env.get("PATH", "").split(":")
    added_earlier = invocation.getenv("_EBTORCH_MODULE_FOLDERS").split(":")
    directories = [
        entry for entry in new_env.get("PATH", "").split(":") if entry in added_earlier or entry not in old_path
    ]
    paths = (f"{entry}/{name}" for entry in directories if entry for name in files.list_directory(entry))
    names = sorted({os.path.basename(path) for path in paths if files.is_executable(path)})
    prefix = f"{invocation.getenv('_EBTORCH_STUBS')}/loaded-"
    stub_directory = prefix + processes.compute_digest(names)
    search_path = [entry for entry in invocation.getenv("PATH").split(":") if not entry.startswith(prefix)]
    if names:
        os.makedirs(stub_directory, exist_ok=True)
        search_path.insert(0, stub_directory)
    for name in names:
        with suppress(FileExistsError):
            os.symlink("../entry", f"{stub_directory}/{name}")
    return {"PATH": ":".join(search_path), "_EBTORCH_MODULE_FOLDERS": ":".join(directories)}


def get_host_overrides(env: "dict[str, str]") -> "dict[str, str | None]":
    """Return the variables that `module` has changed for host programs since the start, with None for unset ones."""
    return {
        name[len(HOST_VARIABLE_PREFIX) :]: value[1:] if value else None
        for name, value in env.items()
        if name.startswith(HOST_VARIABLE_PREFIX)
    }
