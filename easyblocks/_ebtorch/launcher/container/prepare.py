"""Prepare a command's environment. This needs the container's file system."""

import os

from ...distributed import ranks, schedulers
from ...model import command_table, files, loaded
from ...model.errors import CommandError
from ...model.invocation import HostAccess, Invocation, Layers
from ...model.layout import ACTIVATORS, ADDONS, DEFAULT_USER_BASE, DRIVER, USER_SQUASHFS
from ...model.settings import Settings
from ...model.user_directory import UserDirectory
from . import caches, environment, image, package_data, shells, stubs, venvs
from .environment import prepend_path, set_defaults


def prepare_environment(
    settings: Settings, invocation: Invocation, layers: Layers, access: HostAccess, image_env: "dict[str, str]"
) -> "dict[str, str]":
    """Return the command's environment, and create the cache directories, stubs and symlinks that it refers to."""
    environment.check_interpreter_variables(settings, invocation)
    _check_user_packages(invocation, layers)
    several_nodes = bool(settings.multinode_env) and ranks.spans_nodes(invocation)
    site_env = environment.apply_site_variables(settings, image_env, several_nodes=several_nodes)
    jupyter_prefixes = [f"{addon}/env" for addon in layers.addons]
    # A runtime that is run by its path creates no SCRATCH, so sys.prefix/share is missing.
    if not package_data.link_package_data(settings, layers):
        jupyter_prefixes.append(package_data.get_jupyter_prefix(settings))
    _set_jupyter_paths(jupyter_prefixes, site_env)
    env = environment.merge_environments(settings, invocation, layers, image_env, site_env)
    for name, path in access.relocated_variables.items():
        # A file always refers to the host's. A directory refers to the image's, if the image has it.
        if env.get(name) == invocation.env[name] and not os.path.isdir(env[name]):
            env[name] = path
    if venvs.is_module_venv(settings, invocation.getenv("VIRTUAL_ENV")):
        prepend_path(env, "PATH", f"{invocation.getenv('VIRTUAL_ENV')}/bin")
    environment.replace_missing_locales(env, settings.locales)
    for name in filter(env.get, ACTIVATORS):
        env[name] = f"source {settings.root}/libexec/activate.sh"
    _set_startup_variables(settings, invocation, layers, env)
    set_defaults(env, settings.tools_env)
    if any(name.startswith("libcuda.so") for name in files.list_directory(DRIVER)):
        set_defaults(env, dict.fromkeys(settings.driver_variables, DRIVER))
    caches.set_cache_variables(settings, invocation, env)
    is_mpi_rank = invocation.getenv("PMI_RANK") or invocation.getenv("PMIX_RANK")
    if is_mpi_rank and not access.shared and _has_own_user_namespace():
        set_defaults(env, environment.MPI_CROSS_NAMESPACE_DEFAULTS)
    stubs.install_stubs(settings, access, env)
    shells.export_shell_functions(settings, invocation, access, env)
    venvs.warn_if_outdated(settings, invocation, env["PYTHONUSERBASE"])
    if command_table.has_flag(invocation.name, command_table.PRINT_START_REPORT):
        _, ignored_entries = environment.split_pythonpath(settings, invocation, image_env.get("PYTHONPATH", ""))
        for entry in ignored_entries:
            os.write(1, os.fsencode(f"{'Ignored':13} {entry} on PYTHONPATH; EBTORCH_KEEP=PYTHONPATH lets it in\n"))
    return env


def _check_user_packages(invocation: Invocation, layers: Layers) -> None:
    """Fail if the user's SquashFS image is not mounted: Python would import the image's versions of its packages."""
    if command_table.has_flag(invocation.name, command_table.ALLOW_MISSING_SQUASHFS):
        return
    directory = UserDirectory(layers.packages)
    if not directory.get_squashfs_path() or os.path.isdir(f"{USER_SQUASHFS}/lib"):
        return
    problem = directory.describe_missing_squashfs()
    if problem:
        raise CommandError(problem)
    if not os.path.isdir(directory.lib):
        raise CommandError("your packages were packed after this container's binds were set. Load the module again.")


def _set_jupyter_paths(prefixes: "list[str]", env: "dict[str, str]") -> None:
    """Add `prefixes` to Jupyter's search paths. By default it finds its assets and extensions only in sys.prefix."""
    for prefix in filter(None, reversed(prefixes)):
        if os.path.isdir(f"{prefix}/share/jupyter"):
            prepend_path(env, "JUPYTER_PATH", f"{prefix}/share/jupyter")
            prepend_path(env, "JUPYTER_CONFIG_PATH", f"{prefix}/etc/jupyter")
            if os.path.isdir(f"{prefix}/share/jupyter/lab/static"):
                env["JUPYTERLAB_DIR"] = f"{prefix}/share/jupyter/lab"


def _set_startup_variables(settings: Settings, invocation: Invocation, layers: Layers, env: "dict[str, str]") -> None:
    """Add to `env` the variables that the start-up hook reads."""
    env["PYTHONUSERBASE"] = environment.get_user_base(invocation, layers)
    env[DEFAULT_USER_BASE] = layers.packages
    env["_EBTORCH_INSIDE"] = settings.root
    env["_EBTORCH_PACK"] = layers.squashfs_path
    env["_EBTORCH_ADDONS"] = " ".join(layers.addons)
    env["_EBTORCH_ASKED"] = loaded.get_selection_key(invocation.env)
    # A program that has cleared most of its environment may have kept this variable, which has more than `layers`.
    if layers.addon_commands or not (layers.addons and invocation.getenv(loaded.VARIABLE)):
        addon_roots = list(map(os.path.dirname, layers.addon_commands))
        modules = loaded.read_from_container(settings.revision, invocation.getenv("EBTORCH_USER_DIR"), addon_roots)
        env[loaded.VARIABLE] = modules.serialize()


def _has_own_user_namespace() -> bool:
    # The initial user namespace maps all 2**32 - 1 user IDs.
    return files.read_text_or_empty("/proc/self/uid_map").split()[2:3] not in ([], ["4294967295"])


def read_layers_from_environment(settings: Settings, invocation: Invocation) -> Layers:
    """Return the Layers for a command that is run in the container.

    _set_startup_variables() or host/wrapper.py may have recorded them in the environment.
    """
    if "_EBTORCH_ADDONS" in invocation.env:
        addons = invocation.env["_EBTORCH_ADDONS"].split()
    else:
        addons = [f"{ADDONS}/{name}" for name in files.list_directory(ADDONS)]
        if invocation.getenv("EBTORCH_ADDONS") and not addons:
            raise CommandError("this container has none of the loaded add-ons. Run 'singularity' by name, not by path.")
    # Prefer the user directory that the binds were computed for.
    user_directory = os.path.dirname(invocation.getenv("EBTORCH_MODULE_USER_BIN"))
    if f"/{settings.module}" not in user_directory:
        user_directory = invocation.get_user_directory(settings).path
    return Layers(
        packages=user_directory,
        squashfs_path=invocation.getenv("_EBTORCH_PACK"),
        addons=addons,
        addon_commands=list(filter(None, invocation.getenv("_EBTORCH_ADDON_PATH").split(":"))),
    )


def prepare_without_host(settings: Settings, invocation: Invocation, layers: Layers) -> "dict[str, str]":
    """Like prepare_environment(), under `singularity exec` or a program that has cleared its environment."""
    forced_variables = tuple(invocation.getenv("_EBTORCH_FORCED").split())
    env = {
        name: value for name, value in invocation.env.items() if name not in ("_EBTORCH_FORCED", "_EBTORCH_ADDON_PATH")
    }
    invocation = invocation.replace(env=env, forced_variables=forced_variables)
    environment.check_interpreter_variables(settings, invocation)
    merged_env = {**settings.image_env, **environment.remove_isolated_variables(settings, invocation)}
    # The user's variables count as the image's only in the form that the entrypoint gives them.
    image_env = {**image.read_image_variables(settings, merged_env), "PYTHONPATH": settings.image_pythonpath}
    invocation = invocation.replace(
        env=environment.extract_user_variables(settings, merged_env),
        forced_variables=(*forced_variables, "LD_LIBRARY_PATH"),
    )
    if not schedulers.is_on_job_node(invocation.env):
        UserDirectory(layers.packages).record_usage(invocation.node, layers.squashfs_path)
    access = HostAccess(exec_socket=stubs.find_exec_socket())
    return prepare_environment(settings, invocation, layers, access, image_env)
