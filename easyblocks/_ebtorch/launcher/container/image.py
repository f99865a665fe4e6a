"""Inspect a new container. Its init process does this once, for all invocations that join the container."""

import os

from ...model import files
from ...model.errors import CommandError, suppress
from ...model.layout import DRIVER, SCRATCH
from ...model.settings import Settings
from .. import processes

# The shell, the runtime or the job sets these.
NON_IMAGE_VARIABLES = "_ PWD OLDPWD SHLVL HOME TMPDIR PS1 PROMPT_COMMAND SHELLOPTS BASHOPTS".split()
# The libraries of libglvnd, which work only as a matching set.
GLVND_PREFIXES = ("libGL.", "libGLX.", "libEGL.", "libOpenGL.", "libGLdispatch.", "libGLESv1_CM.", "libGLESv2.")


def verify_image(settings: Settings) -> None:
    if files.read_text_or_empty("/.singularity.d/labels.json") != settings.image_labels:
        raise CommandError(
            f"this is not the image that {settings.module} was installed with. Reinstall it with 'eb --rebuild'."
        )


def read_image_variables(settings: Settings, initial_env: "dict[str, str]") -> "dict[str, str]":
    """Return the image's environment variables. This runs its entrypoint, whose result may depend on the node."""
    env = initial_env
    if settings.entrypoint:
        argv = ["/usr/bin/env", *settings.entrypoint, "/bin/cat", "/proc/self/cmdline", "/proc/self/environ"]
        # The command line separates the environment from any banner that the entrypoint prints.
        _, separator, listing = processes.capture_output(argv, env).partition("\0/proc/self/environ\0")
        if not separator:
            raise CommandError(
                "the image's entrypoint fails on this node, and torch may need what it sets. Report this to your site."
            )
        env = processes.parse_environment(listing)
    return {
        name: value
        for name, value in {**env, **settings.activation}.items()
        if name.isidentifier() and name not in NON_IMAGE_VARIABLES and not name.startswith("SLURM_")
    }


def probe_image_environment(settings: Settings) -> "dict[str, str]":
    """Verify the image, and return its environment variables.

    Where a library from --nv cannot be loaded in the image, LD_LIBRARY_PATH prefers the image's copy.
    """
    verify_image(settings)
    env = read_image_variables(settings, processes.read_environment("self"))
    library_path = env.get("LD_LIBRARY_PATH", "").split(":")
    image_copies = find_image_copies(files.list_directory(DRIVER), library_path)
    if image_copies and DRIVER in library_path:
        # The dynamic loader reports the libraries that need a newer C library than the image has.
        loader_env = {
            "LD_PRELOAD": " ".join(f"{DRIVER}/{name}" for name in image_copies),
            "LD_TRACE_LOADED_OBJECTS": "1",
            "LD_LIBRARY_PATH": ":".join(library_path),
        }
        loader_errors = processes.capture_output(["/bin/true"], loader_env, stream=2)
        names = select_incompatible_libraries(list(image_copies), loader_errors)
        if names:
            directory = _link_libraries({name: image_copies[name] for name in names})
            library_path.insert(library_path.index(DRIVER), directory)
            env["LD_LIBRARY_PATH"] = ":".join(library_path)
    return env


def find_image_copies(names: "list[str]", library_path: "list[str]") -> "dict[str, str]":
    """Return the image's path for each of the libraries `names`, except the driver's, which must be the host's."""
    architecture = os.uname().machine.replace("ppc", "powerpc")
    directories = [directory for directory in library_path if directory and directory != DRIVER]
    directories += [f"/usr/lib/{architecture}-linux-gnu", "/usr/lib64", "/usr/lib"]
    paths: dict[str, str] = {}
    for name in names:
        if not name.startswith(("libnv", "libcuda")) and "nvidia" not in name:
            for path in filter(os.path.exists, (f"{directory}/{name}" for directory in directories)):
                paths.setdefault(name, path)
    return paths


def select_incompatible_libraries(names: "list[str]", loader_errors: str) -> "list[str]":
    """Return those of `names` that `loader_errors` mentions, and all of libglvnd if it mentions one of that."""
    failed = [name for name in names if f"(required by {DRIVER}/{name})" in loader_errors]
    related_prefixes = GLVND_PREFIXES if any(name.startswith(GLVND_PREFIXES) for name in failed) else ()
    return [name for name in names if name in failed or name.startswith(related_prefixes)]


def _link_libraries(libraries: "dict[str, str]") -> str:
    """Return a directory that has a symlink for each name and path in `libraries`."""
    directory = f"{SCRATCH}/libs-{processes.compute_digest(libraries)}"
    os.makedirs(directory, exist_ok=True)
    for name, path in libraries.items():
        with suppress(FileExistsError):
            os.symlink(path, f"{directory}/{name}")
    return directory


def read_confinement() -> "dict[str, object]":
    """Return what confines this process, apart from its user and mount namespaces. The keys appear in messages."""
    confinement: dict[str, object] = {
        f"{kind} namespace": processes.get_namespace_id(kind) for kind in ("pid", "net", "ipc", "uts", "cgroup")
    }
    confinement["cgroup"] = files.read_text_or_empty("/proc/self/cgroup")
    status_lines = files.read_text("/proc/self/status").splitlines()
    confinement["system call filter"] = [line for line in status_lines if line.startswith("Seccomp")]
    confinement["security label"] = normalize_security_label(files.read_text_or_empty("/proc/self/attr/current"))
    return confinement


def normalize_security_label(label: str) -> str:
    """Treat an AppArmor profile that only names a program, as Debian's and Ubuntu's runtimes have, as unconfined."""
    label = label.strip("\0\n")
    return "unconfined" if label.endswith(" (unconfined)") else label
