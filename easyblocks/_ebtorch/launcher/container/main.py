"""The launcher's entry points in the container: for a command from the host, and for one that is run inside."""

import os

from ...model import command_table, files
from ...model.errors import CommandError, suppress
from ...model.invocation import HostAccess, Invocation, Layers, extract_path_candidates
from ...model.layout import HOST, SCRATCH
from ...model.settings import Settings
from .. import invocation_reader, processes
from ..ipc import messages
from . import dispatch, image, prepare, stubs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from .. import CommandLoader


def main(settings: Settings, argv: "list[str]", load_command: "CommandLoader") -> None:
    """`argv` comes from launch.sh, or else is `hold` or `serve` and the descriptor of a socket to the host."""
    if argv[0] == "inside":
        return run_from_container(settings, invocation_reader.read_invocation(settings, argv[1:]), load_command)
    from . import container_init

    host_socket = messages.wrap_descriptor(int(argv[1]))
    if argv[0] == "hold":
        return container_init.serve_shared_container(settings, host_socket)
    request = container_init.serve_single_command(host_socket)
    if "program" in request:
        container_init.exec_raw_command(request["program"])
    invocation = Invocation(**request["invocation"])
    layers, access = Layers(**request["layers"]), HostAccess(**request["access"])
    run_prepared_command(settings, invocation, layers, access, image.probe_image_environment(settings), load_command)


def run_prepared_command(
    settings: Settings,
    invocation: Invocation,
    layers: Layers,
    access: HostAccess,
    image_env: "dict[str, str]",
    load_command: "CommandLoader",
    child_pid: int = 0,
) -> "NoReturn":
    """Execute a command that the launcher has planned on the host. `child_pid` is an exiting child to reap first."""
    directory = invocation.working_directory
    try:
        os.chdir(directory)
    except OSError as error:
        raise CommandError(
            f"the container cannot see the working directory {directory}. Add it to APPTAINER_BIND."
        ) from error
    # The runtime does not bind every working directory over the image's.
    host_directory = HOST + directory
    is_shadowed = access.working_directory_is_shadowed
    if is_shadowed and os.path.isdir(host_directory) and not files.is_same_file(".", host_directory):
        os.chdir(host_directory)
    env = prepare.prepare_environment(settings, invocation, layers, access, image_env)
    if child_pid:
        processes.reap_child(child_pid)
    arguments = invocation.arguments
    if access.named_paths:
        arguments = [_relocate_argument(argument, access) for argument in arguments]
    prepared = invocation.replace(env=env, arguments=arguments)
    dispatch.exec_invocation(settings, prepared, layers, load_command, host_env=invocation.env)


def _relocate_argument(argument: str, access: HostAccess) -> str:
    """Return `argument` with each host path that the image shadows replaced by its path below HOST."""
    for path in extract_path_candidates(argument):
        if path not in access.named_paths:
            continue
        existing_path, identity, accepts_image_copy, relocated_path = access.named_paths[path]
        with suppress(OSError):
            status = os.stat(existing_path)
            if accepts_image_copy or (status.st_dev, status.st_ino) == identity:
                continue
        if not relocated_path:
            raise CommandError(
                f"your site binds only some directories into the container, and not {existing_path}. "
                "Add it to APPTAINER_BIND."
            )
        # In a comma-separated list, one path may be a prefix of another.
        items = [argument] if "," in path else argument.split(",")
        argument = ",".join(_replace_path(item, path, relocated_path) for item in items)
    return argument


def _replace_path(text: str, old_path: str, new_path: str) -> str:
    """Replace the last occurrence of `old_path` in `text`, unless it is only a part of a longer path."""
    head, match, tail = text.rpartition(old_path)
    is_whole_path = match and head[-1:] in ("", "=", "[", " ") and "/" not in head and not tail.strip("] ")
    return head + new_path + tail if is_whole_path else text


def run_from_container(settings: Settings, invocation: Invocation, load_command: "CommandLoader") -> None:
    """Run a module command or a stub that a process in the container has invoked."""
    if files.is_within(invocation.name, SCRATCH):
        return stubs.run_stub(invocation)
    context = command_table.get_execution_context(invocation.name)
    if context == command_table.IN_LAUNCHER:
        return load_command(invocation.name).run(settings, invocation)
    if context == command_table.ON_HOST:
        env_stub = f"{invocation.getenv('_EBTORCH_STUBS')}/tools/env"
        if not os.path.exists(env_stub):
            raise CommandError(f"{invocation.name} runs on the host. Call it outside the container.")
        argv = [env_stub, f"{settings.root}/bin/{invocation.name}", *invocation.arguments]
        processes.exec_program(env_stub, argv, invocation.env)
    layers = prepare.read_layers_from_environment(settings, invocation)
    # Prepare the environment only once, to keep the changes that a parent process has made for this child.
    if invocation.getenv("_EBTORCH_INSIDE") != settings.root:
        invocation = invocation.replace(env=prepare.prepare_without_host(settings, invocation, layers))
    if invocation.name != "activation":
        dispatch.exec_invocation(settings, invocation, layers, load_command)
    with open(1, "wb", closefd=False) as output:
        output.write(os.fsencode(dispatch.build_activation_script(settings, invocation.env)))
