"""Find the container runtime and the image, and compute the runtime's options and environment."""

import os

from ...model import files
from ...model.errors import CommandError
from ...model.invocation import Invocation
from ...model.layout import ACTIVATORS, RUNTIMES, SCRATCH
from ...model.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .binds import BindPlan

PREFIXES = ("APPTAINER", "SINGULARITY")
# An image's entrypoint may read these. They are the same for all tasks of a step on one node.
JOB_VARIABLES = tuple(
    f"SLURM_{name}"
    for name in "JOB_ID JOB_NODELIST JOB_NUM_NODES STEP_ID NNODES NODEID NTASKS CPUS_ON_NODE GPUS_ON_NODE".split()
)
# The runtime does not get these, because the image is a local file.
CREDENTIAL_VARIABLES = tuple(f"{prefix}_DOCKER_{name}" for prefix in PREFIXES for name in ("USERNAME", "PASSWORD"))


def find_image(settings: Settings) -> str:
    for path in settings.image_paths:
        if os.access(path, os.R_OK):
            return path
    paths = " ".join(settings.image_paths)
    raise CommandError(f"the image is gone; searched {paths}. Put it back, or reinstall with 'eb --rebuild'.")


def find_on_path(invocation: Invocation, *names: str) -> str:
    """Return the first program on PATH that has one of `names` and is not a module's wrapper, or ''."""
    for name in names:
        for directory in invocation.getenv("PATH").split(":"):
            if files.is_executable(f"{directory}/{name}") and not os.path.exists(f"{directory}/../libexec/entry"):
                return os.path.abspath(f"{directory}/{name}")
    return ""


def find_runtime(settings: Settings, invocation: Invocation) -> str:
    path = settings.runtime if files.is_executable(settings.runtime) else find_on_path(invocation, *RUNTIMES)
    if not path:
        raise CommandError(
            "neither apptainer nor singularity is on this node's PATH. Load the module that provides one."
        )
    return path


def is_restricted_root() -> bool:
    """Return whether this is root with a reduced capability set. The runtime then fails without a user namespace."""
    if os.geteuid():
        return False
    bounding_set = int(files.read_text("/proc/self/status").partition("CapBnd:")[2].split()[0], 16)
    return bounding_set & 0x3FFFFFFFFF != 0x3FFFFFFFFF


def list_user_settings(invocation: Invocation, *names: str) -> "list[str]":
    """Return those of the environment variables APPTAINER_NAME and SINGULARITY_NAME that are set, for each name."""
    return [f"{prefix}_{name}" for name in names for prefix in PREFIXES if invocation.getenv(f"{prefix}_{name}")]


def get_gpu_flags(settings: Settings, invocation: Invocation) -> "list[str]":
    """Return the runtime's option for the build's accelerator, if it needs one and the node has such a device."""
    omits_devices = settings.hides_devices or list_user_settings(invocation, "CONTAIN", "CONTAINALL")
    flag = settings.flag or (settings.flag_if_hidden if omits_devices else "")
    return [flag] if flag and settings.gpu_flag and any(map(_has_matching_file, settings.devices)) else []


def _has_matching_file(pattern: str) -> bool:
    """`pattern` is a path that may end in * or [0-9]*. Importing glob would slow every start."""
    directory, name = os.path.split(pattern)
    if not name.endswith("*"):
        return os.path.exists(pattern)
    stem, requires_digit, _ = name[:-1].partition("[0-9]")
    suffixes = (entry[len(stem) :] for entry in files.list_directory(directory) if entry.startswith(stem))
    return any(suffix[:1].isdigit() or not requires_digit for suffix in suffixes)


def remove_module_settings(env: "dict[str, str]") -> "dict[str, str]":
    """Return `env` without what a loaded module, which may be another one, has set for `singularity exec`."""
    env = {
        name: value
        for name, value in env.items()
        if not (name.partition("ENV_")[2] in ACTIVATORS and value.endswith("/libexec/activate.sh"))
    }
    module_path = env.get("EBTORCH_MODULE_PATH", "").split(":")
    return replace_prepend_path(env, [directory for directory in get_prepend_path(env) if directory not in module_path])


def get_prepend_path(env: "dict[str, str]") -> "list[str]":
    """Return the directories in APPTAINERENV_PREPEND_PATH and SINGULARITYENV_PREPEND_PATH."""
    directories = (
        directory for prefix in PREFIXES for directory in env.get(f"{prefix}ENV_PREPEND_PATH", "").split(":")
    )
    return list(dict.fromkeys(filter(None, directories)))


def replace_prepend_path(env: "dict[str, str]", directories: "list[str]") -> "dict[str, str]":
    return _replace_for_both_runtimes(env, "ENV_PREPEND_PATH", ":".join(directories))


def list_forced_variables(env: "dict[str, str]") -> "tuple[str, ...]":
    """Return the names of the variables that `env` sets in the container with APPTAINERENV_ or SINGULARITYENV_."""
    names = {name.partition("ENV_")[2] for name in env if name.startswith(("APPTAINERENV_", "SINGULARITYENV_"))}
    return tuple(sorted(names - {"PATH", "PREPEND_PATH", "APPEND_PATH"}))


def replace_binds(env: "dict[str, str]", binds: "list[str]") -> "dict[str, str]":
    return _replace_for_both_runtimes(env, "_BIND", ",".join(binds))


def _replace_for_both_runtimes(env: "dict[str, str]", suffix: str, value: str) -> "dict[str, str]":
    """Return `env` with both runtimes' variables set to `value`. Apptainer ignores a different SINGULARITY value."""
    names = [prefix + suffix for prefix in PREFIXES]
    env = {name: old_value for name, old_value in env.items() if name not in names}
    return {**env, **dict.fromkeys(names, value)} if value else env


def get_launcher_command(settings: Settings) -> "list[str]":
    """Return the argv of the container init, which is the launcher on the image's Python."""
    return [settings.python, "-BIS", "-X", "utf8", f"{settings.revision}/libexec/launch.py"]


class RuntimeCommand:
    """The command line, environment and working directory with which the runtime starts a container."""

    def __init__(
        self, settings: Settings, invocation: Invocation, bind_plan: "BindPlan", *, user_namespace: bool
    ) -> None:
        self.program = find_runtime(settings, invocation)
        self.image = find_image(settings)
        self.working_directory = bind_plan.start_directory
        self.options = ["--userns"] if user_namespace or is_restricted_root() else []
        self.options += [*get_gpu_flags(settings, invocation), "--scratch", SCRATCH]
        for path in bind_plan.mount_option_paths:
            # The value of --mount is a CSV record.
            fields = (f"{key}={path}".replace('"', '""') for key in ("source", "destination"))
            self.options += ["--mount", 'type=bind,"{}","{}"'.format(*fields)]
        # The runtime gets only its own settings, so the container starts with the image's environment.
        runtime_settings = {
            name: value
            for name, value in sorted(remove_module_settings(invocation.env).items())
            if (name.startswith((*PREFIXES, "NVIDIA_")) and name not in CREDENTIAL_VARIABLES)
            or name in ("HOME", *JOB_VARIABLES)
        }
        self.runtime_settings = replace_binds(runtime_settings, bind_plan.binds)
        self.env = {name: value for name, value in invocation.env.items() if name in ("TMPDIR", "LD_LIBRARY_PATH")}
        self.env.update(self.runtime_settings, PATH=f"/usr/bin:/bin:{invocation.getenv('PATH')}:{settings.tool_path}")
        self._launcher_argv = get_launcher_command(settings)

    def get_argv(self) -> "list[str]":
        return [self.program, "--silent", "exec", *self.options, self.image, *self._launcher_argv]
