"""The steps that need a SquashFS image mounted. Each gets a new container, as a running one cannot mount anything."""

import os
import sys

from ..model import loaded
from ..model.errors import CommandError
from ..model.layout import USER_SQUASHFS

RAW = True
# The exit status of the step `compare` if the user's directory has files that the image lacks.
DIFFERENCES_FOUND = 3


def build_command(revision: str, user_directory: str, squashfs_path: str, *arguments: str) -> "list[str]":
    """Return the arguments for the host's `env` that run a step on `user_directory`, with `squashfs_path` mounted."""
    assignments = [
        f"_EBTORCH_USE_PACK={squashfs_path}",
        f"EBTORCH_USER_DIR={user_directory.rsplit('/', 2)[0]}",
        "EBTORCH_MOUNT=private",
        "VIRTUAL_ENV=",
        "EBTORCH_ADDONS=",
        f"{loaded.VARIABLE}=",
    ]
    python = [f"{revision}/bin/python", "-I"]
    return [*assignments, *python, f"{revision}/libexec/python/tools.py", "pack-step", *arguments]


def run(arguments: "list[str]") -> None:
    """Run in the container. `arguments` are the step's name and a directory.

    For `list`, that is the user directory to list. For the other steps, it is the transaction's scratch directory.
    """
    from pathlib import Path

    from .. import command_context
    from . import directory_sync, requirement_lines

    step, directory = arguments[0], Path(arguments[1])
    lib, packed_lib = Path(command_context.USER_DIRECTORY.lib), Path(USER_SQUASHFS, "lib")
    if not packed_lib.is_dir():
        raise CommandError(f"the runtime has not mounted the SquashFS image at {USER_SQUASHFS}.")
    if step == "list":
        print(*requirement_lines.list_requirements([Path(USER_SQUASHFS), directory]), sep="", end="")
    elif step == "extract":
        directory_sync.copy_missing_files(lib, packed_lib, directory)
    elif step == "compare":
        sys.exit(DIFFERENCES_FOUND if any(directory_sync.find_differences(lib, packed_lib)) else 0)
    elif step == "prune":
        directory_sync.remove_packed_files(lib, packed_lib)
    else:
        # `verify`. A file that was created since packing began stays in the directory, where Python finds it too.
        for name in directory_sync.find_differences(lib, packed_lib):
            if os.path.lexists(packed_lib / name) and not (lib / name).is_dir():
                if (lib / name).lstat().st_ctime_ns >= (directory / "started").stat().st_mtime_ns:
                    raise CommandError(f"{lib / name} changed while it was packed.")
                raise CommandError(f"{lib / name} differs in the SquashFS image.")
