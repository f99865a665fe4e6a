"""Run the commands of PyTorch-tools, and apply the site's settings, for the native PyTorch module that is loaded."""

import glob
import os

from ...distributed import gpu_visibility, ranks, schedulers
from ...model import accelerators, command_table, files
from ...model.errors import CommandError
from ...model.invocation import Invocation
from ...model.settings import Settings
from .. import invocation_reader, processes
from ..container import caches
from ..container.environment import set_defaults

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .. import CommandLoader

# Records the node, job step and PyTorch module for which the environment has been prepared.
_PREPARED_VARIABLE = "_EBTORCH_PREPARED"


def main(settings: Settings, argv: "list[str]", load_command: "CommandLoader") -> None:
    invocation = invocation_reader.read_invocation(settings, argv[1:])
    context = command_table.get_execution_context(invocation.name)
    if context in (command_table.IN_LAUNCHER, command_table.ON_HOST):
        return load_command(invocation.name).run(settings, invocation)
    settings = _get_settings_for_torch(settings, invocation)
    if not settings.python:
        raise CommandError("there is no python on PATH. Load a PyTorch module too.", 127)
    invocation = invocation.replace(env=_prepare_environment(settings, invocation))
    if context == command_table.AS_PYTHON:
        invocation = load_command(invocation.name).plan(settings, invocation)
    else:
        invocation = invocation.as_python(f"{settings.root}/libexec/python/tools.py", invocation.name)
    processes.set_signal_state(invocation.ignored_signals, invocation.blocked_signals)
    env = {**invocation.env, **gpu_visibility.get_device_count_variables(settings, invocation.env)}
    processes.exec_program(settings.python, [settings.python, *invocation.arguments], env)


def prepare_python(values: "dict[str, object]") -> None:
    """Update os.environ of a starting Python for the settings in `values`, unless a runscript has already done so."""
    arguments = files.read_text("/proc/self/cmdline").split("\0")[1:-1]
    invocation = Invocation(
        name="python", arguments=arguments, env=dict(os.environ), node=os.uname().nodename, pid=os.getpid()
    )
    if invocation.getenv(_PREPARED_VARIABLE) != _get_preparation_key(invocation):
        settings = _get_settings_for_torch(Settings(values), invocation)
        env = _prepare_environment(settings, invocation)
        for name in set(os.environ) - set(env):
            del os.environ[name]
        os.environ.update(env, **gpu_visibility.get_device_count_variables(settings, env))


def _get_preparation_key(invocation: Invocation) -> str:
    job_id = schedulers.get_job_id(invocation.env)
    return ":".join([invocation.node, job_id, invocation.getenv("SLURM_STEP_ID"), invocation.getenv("EBROOTPYTORCH")])


def _get_settings_for_torch(settings: Settings, invocation: Invocation) -> Settings:
    """Return `settings` with the Python on PATH, and the accelerator of the active venv's or the module's torch."""
    roots = filter(None, map(invocation.getenv, ("VIRTUAL_ENV", "EBROOTPYTORCH")))
    paths = [path for root in roots for path in glob.glob(f"{glob.escape(root)}/lib/python*/*/torch/version.py")]
    version_source = files.read_text_or_empty(paths[0]) if paths else ""
    accelerator = accelerators.ACCELERATORS[accelerators.detect_accelerator(version_source)]
    torch_version = version_source.partition("__version__ = ")[2].lstrip("'\"")
    return Settings(
        {
            **vars(settings),
            "python": files.find_executable("python", invocation.getenv("PATH")),
            # There is no image, so this value separates the kernel caches of different builds.
            "image_labels": version_source + invocation.getenv("EBROOTPYTORCH"),
            **accelerators.get_launcher_settings(accelerator, torch_version),
        }
    )


def _prepare_environment(settings: Settings, invocation: Invocation) -> "dict[str, str]":
    # Drop the cache paths that a Python on another node may have exported.
    inherited_cache = invocation.getenv("EBTORCH_CACHE_DIR")
    env = {
        name: value
        for name, value in invocation.env.items()
        if not (inherited_cache and files.is_within(value, inherited_cache))
    }
    set_defaults(env, settings.container_env)
    if settings.multinode_env and ranks.spans_nodes(invocation):
        set_defaults(env, settings.multinode_env)
    caches.set_cache_variables(settings, invocation, env)
    gpu_visibility.remove_duplicate_variables(settings, env)
    return {**env, _PREPARED_VARIABLE: _get_preparation_key(invocation)}
