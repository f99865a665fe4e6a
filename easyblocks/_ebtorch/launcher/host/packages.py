"""Locate the user's packages: their directory, and their SquashFS image if they are packed."""

import os

from ...distributed import schedulers
from ...model import command_table, files
from ...model.errors import CommandError, suppress
from ...model.files import list_directory
from ...model.invocation import Invocation
from ...model.settings import Settings
from ...model.user_directory import UserDirectory


def resolve_user_directory(settings: Settings, invocation: Invocation) -> UserDirectory:
    """Return the user's directory for this module and CPU architecture. Record the architecture if none is recorded."""
    directory = invocation.get_user_directory(settings)
    if not directory.path.startswith("/") or "," in directory.path or ":" in directory.path:
        raise CommandError(
            f"your packages cannot go to {directory.path}. "
            "Set EBTORCH_USER_DIR to an absolute path with no comma or colon."
        )
    if not os.path.isdir(directory.path):
        _print_copy_hint(settings, invocation, directory.path)
    elif "@" not in os.path.basename(directory.path) and not os.path.isdir(directory.architectures_directory):
        with suppress(OSError):
            architecture = _detect_wheel_architecture(directory.path) or settings.architecture
            _record_architecture(directory, architecture, invocation.label)
        return invocation.get_user_directory(settings)
    return directory


def _detect_wheel_architecture(prefix: str) -> str:
    """Return the CPU architecture of the wheels that are installed in `prefix`, or ''."""
    for python in list_directory(f"{prefix}/lib"):
        site_directory = f"{prefix}/lib/{python}/site-packages"
        for name in list_directory(site_directory):
            lines = files.read_text_or_empty(f"{site_directory}/{name}/WHEEL").splitlines()
            for architecture in "x86_64", "aarch64", "ppc64le":
                if any(line.startswith("Tag:") and "linux" in line and line.endswith(architecture) for line in lines):
                    return architecture
    return ""


def _record_architecture(directory: UserDirectory, architecture: str, unique_suffix: str) -> None:
    """Assign `directory` to `architecture`, unless a concurrent process has assigned it first."""
    temporary_path = f"{directory.path}/.claim-{unique_suffix}"
    os.makedirs(f"{temporary_path}/{architecture}")
    try:
        os.rename(temporary_path, directory.architectures_directory)
    except OSError:
        os.rmdir(f"{temporary_path}/{architecture}")
        os.rmdir(temporary_path)


def _print_copy_hint(settings: Settings, invocation: Invocation, directory: str) -> None:
    """Suggest copy-packages if the user has packages for other versions of the module. Do so once for each version."""
    parent, version = os.path.split(directory)
    other_modules = [
        f"{settings.module.rpartition('/')[0]}/{name}"
        for name in list_directory(parent)
        if name.partition("@")[0] != version.partition("@")[0]
        and os.path.exists(UserDirectory(f"{parent}/{name}").stamp)
    ]
    if other_modules and not command_table.has_flag(invocation.name, command_table.OMIT_COPY_HINT):
        with suppress(OSError):
            os.close(os.open(f"{parent}/.mentioned-{version}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            settings.warn(
                f"you have packages for {' '.join(other_modules)}, and none for this version. "
                "'copy-packages' installs them here."
            )


def resolve_package_paths_and_record_usage(settings: Settings, invocation: Invocation) -> "tuple[str, str]":
    """Return the path of the user's directory, and that of its SquashFS image or ''. Outside a job, record the use."""
    directory = resolve_user_directory(settings, invocation)
    if invocation.getenv("_EBTORCH_USE_PACK"):
        return directory.path, invocation.getenv("_EBTORCH_USE_PACK")
    squashfs_path, recorded_path = directory.get_squashfs_path(), None
    # Another node may switch the image meanwhile, and check for usage records before ours exists.
    while squashfs_path != recorded_path and not schedulers.is_on_job_node(invocation.env):
        directory.record_usage(invocation.node, squashfs_path)
        recorded_path = squashfs_path
        squashfs_path = directory.get_squashfs_path()
    return directory.path, squashfs_path if squashfs_path and os.path.exists(squashfs_path) else ""
