"""Decide whether invocations may share a container. They may only if a new container would be the same for each."""

import os
import resource

from ...distributed import schedulers
from ...model import files
from ...model.errors import CommandError
from ...model.invocation import Invocation, Layers
from ...model.settings import Settings
from .. import processes, syscalls
from . import binds, runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .file_systems import HostFiles

# The runtime binds or copies these files of /etc into every container. ld.so.cache changes with the GPU driver.
RUNTIME_FILES = ("hosts", "localtime", "resolv.conf", "passwd", "group", "ld.so.cache")
# With these runtime settings, a container has state of its own, or reads files that the key does not cover.
UNSHAREABLE_SETTINGS = """
    BINDPATH CONTAIN CONTAINALL CONTAINLIBS ENV_FILE FUSESPEC HOME MOUNT OVERLAY OVERLAYIMAGE SCRATCH SCRATCHDIR
    WORKDIR WRITABLE WRITABLE_TMPFS
""".split()
# These runtime settings apply to the process that the runtime starts, and would not apply to one that joins.
UNJOINABLE_SETTINGS = ("ADD_CAPS", "COMPAT", "DROP_CAPS", "FAKEROOT", "NO_PRIVS", "SECURITY", "UNSQUASH")
# The launch modes. The first two are also values of EBTORCH_MOUNT, and join a container through its namespaces.
SHARED, PRIVATE, PER_COMMAND = "shared", "private", "per-command"


def choose_launch_mode(settings: Settings, invocation: Invocation) -> "tuple[str, str]":
    """Return the launch mode, and for PER_COMMAND the reason why no container can be joined."""
    mount = invocation.getenv("EBTORCH_MOUNT").lower() or SHARED
    join = invocation.getenv("EBTORCH_JOIN").lower()
    if mount not in (SHARED, PRIVATE, "runtime"):
        raise CommandError(
            f"EBTORCH_MOUNT is '{invocation.getenv('EBTORCH_MOUNT')}'. Set it to shared, private or runtime."
        )
    if join not in ("", "namespace"):
        raise CommandError(f"EBTORCH_JOIN is '{invocation.getenv('EBTORCH_JOIN')}'. Set it to namespace, or unset it.")
    if not settings.shared_container:
        return PER_COMMAND, "the site has set shared_container = False"
    if mount == "runtime":
        return PER_COMMAND, "EBTORCH_MOUNT is runtime"
    if settings.setuid and join != "namespace":
        return PER_COMMAND, "the runtime is setuid; EBTORCH_JOIN=namespace joins where the node allows user namespaces"
    if len(files.list_directory("/proc/self/task")) > 1:
        return PER_COMMAND, "a preloaded library starts a thread, and a process with threads cannot enter a namespace"
    blocking_settings = runtime.list_user_settings(invocation, *UNJOINABLE_SETTINGS)
    if blocking_settings:
        return PER_COMMAND, f"{blocking_settings[0]} is set"
    if runtime.list_user_settings(invocation, *UNSHAREABLE_SETTINGS):
        return PRIVATE, ""
    return mount, ""


def parse_configured_binds(configuration: str) -> "list[str]":
    """Return the sources of the binds in the text of the runtime's configuration file."""
    entries = (line.partition("=") for line in configuration.splitlines() if line.startswith("bind path"))
    return [binds.get_source(value.strip()) for _, _, value in entries]


def get_file_state(
    settings: Settings, invocation: Invocation, bind_plan: binds.BindPlan, host_files: "HostFiles"
) -> "list[object]":
    """Return the identity of each path that a new container would bind, and also the version of each that it reads.

    A bind shows changes within a directory, but not the replacement of its source.
    """
    read_paths = [*settings.image_paths, settings.runtime, settings.runtime_configuration]
    read_paths += [f"/etc/{name}" for name in RUNTIME_FILES]
    read_paths += [binds.get_source(bind) for bind in bind_plan.binds if binds.is_image_bind(bind)]
    bound_paths = [*map(binds.get_source, bind_plan.binds), *bind_plan.mount_option_paths, bind_plan.start_directory]
    bound_paths += [invocation.getenv("HOME"), "/tmp", "/var/tmp"]
    if host_files.get_status(settings.runtime_configuration):
        bound_paths += parse_configured_binds(files.read_text_or_empty(settings.runtime_configuration))
    state: list[object] = []
    for path in filter(None, [*read_paths, *bound_paths]):
        status = host_files.get_status(path)
        state.append(status and (status.identity, status.version if path in read_paths else ()))
    return state


def strip_task_cgroups(cgroups: str) -> "list[str]":
    """Return the lines of /proc/PID/cgroup without the cgroup of a Slurm task.

    Slurm and logind kill a whole cgroup. Slurm gives each task its own, but kills those of a step together.
    """
    return [line.partition("/task_")[0] if "/step_" in line else line for line in cgroups.splitlines()]


def filter_private_mounts(mountinfo: str) -> "list[str]":
    """Return the lines of `mountinfo` for the mounts that do not propagate into a running container."""
    return [line for line in mountinfo.splitlines() if " shared:" not in line and " master:" not in line]


def get_process_state() -> "list[object]":
    """Return the attributes that the image's FUSE servers inherit from the first caller, and cannot change."""
    status_fields = ("Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp")
    return [
        [processes.get_namespace_id(kind) for kind in ("mnt", "user", "pid", "net", "ipc", "uts", "cgroup")],
        [line for line in files.read_text("/proc/self/status").splitlines() if line.startswith(status_fields)],
        [files.read_text_or_empty(f"/proc/self/{name}") for name in ("attr/current", "oom_score_adj")],
        strip_task_cgroups(files.read_text_or_empty("/proc/self/cgroup")),
        filter_private_mounts(files.read_text("/proc/self/mountinfo")),
        [resource.getrlimit(kind)[1] for kind in processes.RESOURCES],
        [os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0), syscalls.get_io_priority(), os.uname().nodename],
    ]


def hash_sensitive_settings(runtime_settings: "dict[str, str]") -> object:
    """Return a SHA-256 hash of `runtime_settings` if they could contain a secret, or else the settings themselves.

    Every user can read the key in a socket's name, and its digest is not cryptographic. hashlib is slow to import.
    """
    if set(runtime_settings) <= {"APPTAINER_BIND", "SINGULARITY_BIND", "HOME", *runtime.JOB_VARIABLES}:
        return runtime_settings
    import hashlib

    return hashlib.sha256(os.fsencode(repr(runtime_settings))).hexdigest()


def compute_key(
    invocation: Invocation, layers: Layers, command: runtime.RuntimeCommand, file_state: "list[object]"
) -> str:
    """Return a key that is equal for the invocations that may share a container."""
    return processes.compute_digest(
        [
            command.get_argv(),
            hash_sensitive_settings(command.runtime_settings),
            command.working_directory,
            # Even without cgroups, the end of a job may kill the FUSE servers of its container.
            (layers.packages, schedulers.get_job_id(invocation.env)),
            file_state,
            get_process_state(),
        ]
    )
