"""Wrap `singularity` and `apptainer` while the module is loaded.

The module's environment variables are fixed at load time, and apply to every image. This wrapper updates them for the
module's own image, and removes them where the runtime would fail with them.
"""

from ...distributed import schedulers
from ...model import files
from ...model.invocation import HostAccess, Invocation
from ...model.layout import SCRATCH
from ...model.settings import Settings
from .. import processes
from ..container.stubs import generate_socket_name
from . import binds, file_systems, per_command_container, runtime, start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def classify_arguments(arguments: "list[str]") -> str:
    """Return "writing" if the runtime builds or modifies an image, or else the path of the SIF that it runs, or ''."""
    runs_image = False
    for previous, argument in zip(["", *arguments], arguments):
        if argument in (("--writable", "-w") if runs_image else ("build",)):
            return "writing"
        is_option = argument.startswith("-") or previous in ("--overlay", "-o")
        if runs_image and argument.endswith((".sif", ".SIF")) and not is_option:
            return argument
        runs_image = runs_image or argument in ("exec", "run", "shell", "instance")
    return ""


def _build_env_for_module_image(settings: Settings, invocation: Invocation) -> "dict[str, str]":
    """Return the runtime's environment, with the current binds and what prepare.prepare_without_host() reads."""
    layers, addon_binds = start.resolve_layers(settings, invocation)
    installation_binds = binds.get_installation_binds(settings, layers, addon_binds)
    env = invocation.env

    def select_binds(host_files: file_systems.HostFiles) -> "list[str]":
        paths = [binds.get_user_base_directory(settings, layers), schedulers.get_node_file(env)]
        shared_paths = binds.select_shared_paths(settings, paths, host_files)
        configured_binds, _ = binds.get_configured_binds(settings, invocation, host_files)
        return binds.deduplicate_binds([*shared_paths, *configured_binds])

    selected_binds, _ = file_systems.inspect_with_timeout(
        settings, invocation, lambda: binds.list_required_paths(settings, invocation, layers), select_binds
    )
    scratch_variables = runtime.list_user_settings(invocation, "SCRATCH", "SCRATCHDIR")
    scratch_directories = dict.fromkeys([SCRATCH, *map(invocation.getenv, scratch_variables[:1])])
    return {
        **runtime.replace_binds(env, selected_binds + installation_binds),
        **{f"{prefix}_SCRATCH": ",".join(scratch_directories) for prefix in runtime.PREFIXES},
        # The runtime gives precedence to the image's value, so the user's is passed under another name.
        **{f"_EBTORCH_USER_{name}": env[name] for name in settings.image_env if name in env},
        "EBTORCH_MODULE_USER_BIN": f"{layers.packages}/bin",
        "_EBTORCH_PACK": layers.squashfs_path,
        "_EBTORCH_FORCED": " ".join(runtime.list_forced_variables(env)),
        "_EBTORCH_ADDONS": " ".join(layers.addons),
        "_EBTORCH_ADDON_PATH": ":".join(layers.addon_commands),
    }


def _merge_runtime_variables(invocation: Invocation) -> "dict[str, str]":
    """Return the environment with the same binds and prepended PATH under both runtimes' prefixes.

    A script may set one runtime's variable after `module load`, and the module's value in the other would override it.
    """
    module_path = filter(None, invocation.getenv("EBTORCH_MODULE_PATH").split(":"))
    user_path = runtime.get_prepend_path(runtime.remove_module_settings(invocation.env))
    env = runtime.replace_prepend_path(invocation.env, [*module_path, *user_path])
    all_binds = [bind for prefix in runtime.PREFIXES for bind in binds.parse_binds(invocation.getenv(f"{prefix}_BIND"))]
    return runtime.replace_binds(env, binds.deduplicate_binds(all_binds))


def run_runtime(settings: Settings, invocation: Invocation) -> "NoReturn":
    # A loaded module may provide another runtime than the one that this module was installed with.
    program = runtime.find_on_path(invocation, invocation.name) or runtime.find_runtime(settings, invocation)
    invocation = invocation.replace(env=_merge_runtime_variables(invocation))
    env, arguments = invocation.env, invocation.arguments
    image = classify_arguments(arguments)
    if image == "writing":
        # The runtime cannot create mount points in an image that it builds or writes to.
        invocation.check_working_directory()
        env = runtime.replace_binds(runtime.remove_module_settings(env), binds.get_user_binds(invocation))
    elif any(files.is_same_file(image, path) for path in settings.image_paths):
        env = _build_env_for_module_image(settings, invocation)
        command_index = arguments.index(image) + 1
        runtime_arguments, command = arguments[:command_index], arguments[command_index:]
        if "exec" in runtime_arguments and command:
            # With our container init, the image stays mounted after signals to the job, and for the command's daemons.
            argv = [program, *runtime_arguments, *runtime.get_launcher_command(settings)]
            access = HostAccess(exec_socket=generate_socket_name(invocation, {}, invocation.pid))
            per_command_container.run_in_new_container(settings, invocation, access, argv, env, program=command)
    processes.set_signal_state(invocation.ignored_signals, invocation.blocked_signals)
    processes.exec_program(program, [program, *arguments], env)
