"""Select the host programs that the container can run through the exec server."""

import os

from ...distributed import schedulers
from ...model import files
from ...model.errors import suppress
from ...model.files import find_executable
from ...model.invocation import Invocation
from ...model.layout import RUNTIMES
from ...model.settings import Settings
from ..container import venvs
from ..container.environment import get_module_roots, is_in_module
from ..container.stubs import SYSTEM_DIRECTORIES

# A command that one of these starts must stay in the container, so the image's copy always has precedence.
SHELLS = ("sh", "bash", "dash", "env")
# These build or load binaries for the host, so they get a stub only if `run_on_host` or EBTORCH_RUN_ON_HOST names them.
_TOOLCHAIN_NAMES = """
    pip conda mamba micromamba uv singularity apptainer cc CC ftn c++ cpp g++ gfortran f77 f95 ccache icc icpc icx icpx
    ifort ifx dpcpp nvcc nvc nvc++ nvfortran ptxas hipcc hipconfig rustc cargo mpicc mpiCC mpicxx mpic++ ar as ld ranlib
    strip objcopy make gmake cmake ninja meson pkgconf c89 c99 pgcc pgc++ pgfortran nm objdump readelf gdb
"""
TOOLCHAIN = frozenset(_TOOLCHAIN_NAMES.split())
TOOLCHAIN_PREFIXES = ("python", "ipython", "pypy", "pip2", "pip3", "gcc", "flang", "mpif", "mpii", "mpig", "ld.")


def is_toolchain(name: str) -> bool:
    stem, _, version = name.rpartition("-")
    if stem and version[:1].isdigit():
        name = stem
    matches_pattern = "clang" in name or "-linux-gnu-" in name or name.endswith("-config")
    return matches_pattern or name in TOOLCHAIN or name.startswith(TOOLCHAIN_PREFIXES)


def list_scheduler_commands(search_path: str) -> "set[str]":
    """Return the commands of Slurm and of each other scheduler whose first command is on `search_path`.

    These must be the host's, so their stubs precede the image's programs.
    """
    return {
        name
        for scheduler in schedulers.SCHEDULERS
        if scheduler is schedulers.SLURM or find_executable(scheduler.commands[0], search_path)
        for name in scheduler.commands
    }


def select_programs(settings: Settings, invocation: Invocation) -> "tuple[dict[str, list[str]], list[str]]":
    """Return the stubs' names by their directory (see stubs.install_stubs), and the user's own directories on PATH.

    A program in a directory that the user can write to has the precedence that it has on the host. Any other program
    is used only if the image lacks it.
    """
    search_path = invocation.env.get("PATH", "/usr/bin:/bin")
    directories = list(dict.fromkeys(search_path.split(":")))
    module_roots = get_module_roots(invocation.env)
    user_requests = invocation.getenv("EBTORCH_RUN_ON_HOST").replace(",", " ").replace(":", " ").split()
    requested_names = [*settings.run_on_host, *user_requests]
    first = {name for name in list_scheduler_commands(search_path) if find_executable(name, search_path)}
    first.update(RUNTIMES)
    last = {name for name in requested_names if "/" not in name and find_executable(name, search_path)}
    user: set[str] = set()
    seen_names: set[str] = set()
    user_directories = []
    for index, directory in enumerate(directories):
        if not directory.startswith("/"):
            # Its meaning changes with the working directory, so its programs are run directly.
            user_directories.append(directory or ".")
            continue
        names = _list_programs(directory) - seen_names
        seen_names |= names
        is_module = is_in_module(directory, module_roots)
        # The scripts of a Python module are for that Python's packages.
        is_python_module = is_module and os.path.exists(f"{directory}/python3")
        if is_python_module or _is_provided_in_container(settings, invocation, directory):
            continue
        names = {name for name in names if not is_toolchain(name)}
        is_system = directory in SYSTEM_DIRECTORIES or files.is_within(directory, "/usr")
        if is_module or is_system or not os.access(directory, os.W_OK):
            last |= names
        else:
            user_directories.append(directory)
            precedes_module = f"{settings.root}/bin" in directories[index:]
            (first if precedes_module else user).update(names.difference(SHELLS))
    stub_names = {"first": sorted(first), "user": sorted(user - first), "last": sorted(last - first), "tools": ["env"]}
    return stub_names, user_directories


def _list_programs(directory: str) -> "set[str]":
    """Every start runs this, so the thousands of files in SYSTEM_DIRECTORIES are assumed to be executable."""
    with suppress(OSError):
        if directory in SYSTEM_DIRECTORIES:
            return set(os.listdir(directory))
        return {entry.name for entry in os.scandir(directory) if os.access(entry.path, os.X_OK) and entry.is_file()}
    return set()


def _is_provided_in_container(settings: Settings, invocation: Invocation, directory: str) -> bool:
    """Return whether `directory` has the commands of a container module, an add-on, or the user's packages or venv."""
    parent = os.path.dirname(directory.rstrip("/"))
    return (
        directory == invocation.getenv("EBTORCH_MODULE_USER_BIN")
        or any(os.path.exists(f"{parent}/libexec/{name}") for name in ("entry", "addon.sh"))
        or (parent == invocation.getenv("VIRTUAL_ENV") and venvs.is_module_venv(settings, parent))
    )
