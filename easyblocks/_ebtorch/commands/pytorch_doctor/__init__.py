"""The checks of pytorch-doctor that run in the module's Python. The launcher has already printed its own report."""

from __future__ import annotations

import errno
import glob
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ... import command_context
from ...diagnostics import interconnect
from ...distributed import schedulers
from ...model import loaded
from ...model.accelerators import ACCELERATORS, detect_accelerator
from ...model.files import is_within
from ...model.interconnect import HOST_MPI_VARIABLE, MPI_LIBRARY_VARIABLE, MPI_PROJECTS, NETWORK_PLUGIN_VARIABLE
from ...model.layout import SELF_CHECK
from ...model.manifest import ContainerManifest, load_addon
from ...model.user_directory import STAMP
from ...startup import running_python, torch_compatibility
from . import gpu_kernels, incompatible_packages, native_modules, networks


def run() -> None:
    """Check the module, your packages, the GPUs and the network. Print a report for a support ticket, with fixes."""
    _print_row("Python", f"{platform.python_version()} ({sys.executable})")
    accelerator, problems, warnings = _inspect_native_modules() if running_python.is_native() else _inspect_container()
    problems += [
        *incompatible_packages.check_user_packages(),
        *_check_torch(accelerator),
        *_check_mpi(),
        *_check_plugin(accelerator),
    ]
    warnings += [*_check_networks(accelerator), *_check_user_mpi()]
    for warning in warnings:
        _print_row("WARNING", warning)
    for problem in problems:
        _print_row("PROBLEM", problem)
    if problems:
        sys.exit(1)
    _print_row("Result", "works, with the limits above" if warnings else "no problem found")


def _print_row(label: str, text: str) -> None:
    print(f"{label:13} {text}", flush=True)


def _can_run_host_programs() -> bool:
    return "_EBTORCH_STUBS" in os.environ


def _run_host_script(script: str, *arguments: str) -> str:
    """Run a Bash script on the host, and return its standard output."""
    command = [command_context.get_host_env_stub(), "bash", "-pc", script, *arguments]
    return os.fsdecode(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def _inspect_container() -> tuple[str, list[str], list[str]]:
    """Return the accelerator, the problems and the warnings."""
    manifest = command_context.get_manifest()
    _print_addons()
    problems = [*_check_command(), *_check_packages(manifest), *_check_free_space(), *_run_self_check(manifest)]
    return manifest.options.accelerator, problems, manifest.facts.missing_compilers


def _run_self_check(manifest: ContainerManifest) -> list[str]:
    """Run the checks that `eb` ran on this revision."""
    if not _can_run_host_programs():
        _print_row("Checks", "not run, because this container cannot start programs on the host")
        return []
    command = [command_context.get_host_env_stub(), f"{manifest.revision}/{SELF_CHECK}"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        return [result.stderr.strip().replace(f"{manifest.module}: the", "The")]
    _print_row("Checks", result.stdout.strip())
    return []


def _check_free_space() -> list[str]:
    """Write a file where pip would, because statvfs does not show a quota."""
    directory = Path(command_context.USER_DIRECTORY.path)
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(os.urandom(65536))
            os.fsync(file.fileno())
    except OSError as error:
        # A team's directory may be read-only on purpose.
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return [
                f"pip cannot write to {command_context.USER_DIRECTORY.path}: {error.strerror}. "
                "Free some space there, or set EBTORCH_USER_DIR to a directory on another file system."
            ]
    return []


def _inspect_native_modules() -> tuple[str, list[str], list[str]]:
    """Return the accelerator, the problems and the warnings."""
    _print_row("Node", platform.node())
    _print_row("Modules", os.environ.get("LOADEDMODULES", "none").replace(":", " "))
    torch = torch_compatibility.find_importable_torch()
    shadowed = native_modules.find_shadowed_packages()
    problems = [message for is_older, message in shadowed if is_older]
    warnings = [message for is_older, message in shadowed if not is_older]
    warnings += native_modules.check_startup_hook()
    return detect_accelerator(torch_compatibility.read_version_file(torch) if torch else ""), problems, warnings


def _print_addons() -> None:
    """Print each loaded add-on, and those of its packages that an earlier add-on shadows."""
    first_providers: dict[str, tuple[str, str]] = {}
    for revision in loaded.read_from_environment().addons:
        # The container has the add-on's revision mounted over its installation.
        addon = load_addon(loaded.get_installation_root(revision))
        _print_row("Add-on", f"{addon.module} in {addon.revision}")
        for name, version in addon.packages.items():
            first_version, module = first_providers.setdefault(name, (version, addon.module))
            if first_version != version:
                _print_row("", f"its {name} {version} is shadowed by {first_version} of {module}")


def _check_command() -> list[str]:
    """Check that `python` in the user's shell is this module's. _check_packages reports an active venv."""
    if not _can_run_host_programs() or not os.environ.get("EBTORCH_MODULE_PATH"):
        return []
    script = """
        found=$(type -P python) && [[ ! $found -ef $0/libexec/entry && ! ${found%/*} -ef $VIRTUAL_ENV/bin ]] || exit
        [[ ${EBTORCH_MODULE_PATH%/bin:*} -ef $0 ]] || exit
        [[ -d ${found%/*}/../conda-meta ]] && echo conda || echo other
        echo "$found"
    """
    kind, _, path = _run_host_script(script, running_python.ROOT).rstrip("\n").partition("\n")
    if not path:
        return []
    if kind == "conda":
        cause = "a conda environment was activated after the module was loaded. Run 'conda deactivate'"
    else:
        cause = "a module or a start-up file has put its directory first on PATH. Undo that, or load this module last"
    return [f"'python' in your shell is {path}, and not this module's: {cause}."]


def _check_packages(manifest: ContainerManifest) -> list[str]:
    problems = []
    directory = command_context.USER_DIRECTORY
    _print_row("Your packages", f"{directory.path}{' (packed)' if directory.get_squashfs_path() else ''}")
    if error := directory.describe_missing_squashfs():
        problems.append(error[0].upper() + error[1:])
    shadowing = _describe_shadowing_packages(manifest.facts.packages, manifest.facts.sys_path)
    _print_row("Shadowing", ", ".join(shadowing) or "none of the image's packages")
    for stamp in Path(directory.stamp), Path(sys.prefix, STAMP):
        if stamp.exists() and stamp.read_text().strip() != manifest.build:
            problems.append(
                f"The packages in {stamp.parent} are for an older build. Reinstall them and remove {stamp}."
            )
    venv = os.environ.get("VIRTUAL_ENV")
    if venv and venv != sys.prefix and venv not in manifest.prefixes:
        problems.append(f"The active venv {venv} belongs to another Python. Run 'deactivate', or make it anew.")
    return problems


def _describe_shadowing_packages(image_versions: dict[str, str], image_sys_path: list[str]) -> list[str]:
    """Describe each package that Python imports instead of the image's package of the same name."""
    return [
        f"{name} {package.version} (image: {image_versions[name]})"
        for name, package in sorted(torch_compatibility.find_importable_packages().items())
        if name in image_versions and str(package.locate_file("")) not in image_sys_path
    ]


def _check_networks(accelerator: str) -> list[str]:
    errors = networks.check_fast_networks(uses_nccl=ACCELERATORS[accelerator].has_nccl)
    _print_row("Fast network", ", ".join(errors) or "none on this node")
    return [
        f"The node has {name}, but for this Python {error}, so jobs on several nodes use TCP. "
        "Your site can add libraries with host_libraries."
        for name, error in errors.items()
        if error
    ]


def _check_mpi() -> list[str]:
    module, library = os.environ.get(HOST_MPI_VARIABLE), os.environ.get(MPI_LIBRARY_VARIABLE, "")
    if not module:
        return []
    if errors := interconnect.check_mpi(library):
        return [f"The site's MPI, {module}, cannot be used: {error}. Report this to your site." for error in errors]
    _print_row("MPI", f"{interconnect.get_mpi_version(library)} of {module} ({library})")
    if not _can_run_host_programs():
        return []
    mpirun = _run_host_script("realpath $(type -P mpirun) 2>/dev/null").strip()
    mpi_prefix = os.path.dirname(os.path.dirname(os.path.realpath(library)))
    if mpirun and not is_within(mpirun, mpi_prefix):
        return [f"'mpirun' in your shell is {mpirun}, and not that of {module}. Uninstall or unload it."]
    return []


def _check_user_mpi() -> list[str]:
    return [
        f"Your package {name} shadows the site's mpirun. To undo that, run 'pip uninstall {name}'."
        for name, package in torch_compatibility.find_importable_packages().items()
        if name in MPI_PROJECTS and torch_compatibility.is_user_installed(package)
    ]


def _check_plugin(accelerator: str) -> list[str]:
    plugin = os.environ.get(NETWORK_PLUGIN_VARIABLE)
    if not plugin or not ACCELERATORS[accelerator].has_nccl:
        return []
    if error := interconnect.check_plugin():
        return [f"Jobs on several nodes would not use the site's {plugin}, and may fall back on TCP: {error}."]
    providers = interconnect.list_fabric_providers()
    fabric = "" if providers is None else f"; libfabric offers {' '.join(providers) or 'nothing'}"
    _print_row("NCCL plugin", f"{plugin} ({interconnect.find_plugin()}){fabric}")
    # A login node need not be on the fast network.
    if providers is not None and interconnect.has_only_tcp(providers) and schedulers.is_on_job_node(dict(os.environ)):
        return [
            "On this node the site's plugin finds no fast network, and would fall back on TCP. "
            "Report this to your site."
        ]
    return []


def _check_torch(accelerator_name: str) -> list[str]:
    """Check that torch imports, finds the node's GPUs and multiplies two matrices correctly."""
    accelerator = ACCELERATORS[accelerator_name]
    try:
        import torch
    except Exception as error:
        hint = "Remove what is listed under Shadowing or on PYTHONPATH; a venv needs --system-site-packages."
        return [f"'import torch' fails: {error!r}. {hint}"]
    _print_row("torch", f"{torch.__version__} ({os.path.dirname(torch.__file__)})")
    problems = gpu_kernels.check_gpu_support(torch, accelerator_name)
    device_module: Any = getattr(torch, accelerator.torch_device, None)
    gpu_count = device_module.device_count() if device_module and device_module.is_available() else 0
    visibility = [f"{name}={os.environ[name]}" for name in accelerator.visibility_variables if name in os.environ]
    try:
        gpu_names = {device_module.get_device_name(index) for index in range(gpu_count)}
    except RuntimeError as error:
        return problems or [f"torch counts GPUs, but cannot open them: {error!r}. Report this node to your site."]
    on_node = [name for name, other in ACCELERATORS.items() if any(map(glob.glob, other.devices))]
    node_devices = " and ".join(on_node) or "no GPU"
    summary = f"{gpu_count} seen by this {accelerator_name} build; the node has {node_devices} devices"
    _print_row("GPUs", "; ".join([summary, *sorted(gpu_names), *visibility]))
    # If `problems` already reports an old driver, that is the cause.
    if accelerator.devices and on_node and not gpu_count and not problems:
        if accelerator_name in on_node:
            problems.append(
                "torch sees no GPU. Ask Slurm for one (--gpus), "
                f"check {', '.join(accelerator.visibility_variables)} and that the driver is new enough."
            )
        else:
            problems.append(
                f"This is a {accelerator_name} build on a {on_node[0]} node. Load a {on_node[0]} build of PyTorch."
            )
    device = accelerator.torch_device if gpu_count else "cpu"
    try:
        ones = torch.ones(8, 8, device=device)
        total = (ones @ ones).sum().item()
    except Exception as error:
        return [*problems, f"A matrix product on {device} fails: {error!r}. Load a build made for this hardware."]
    _print_row("Tensor test", f"8x8 matrix product on {device} sums to {total:g}")
    if total != 512:
        problems.append("That sum should be 512. Report this node to your site.")
    return problems
