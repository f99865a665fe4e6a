"""Choose which of the image's commands become host commands."""

from __future__ import annotations

import fnmatch
import os
import re
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError, print_warning

from ...model import command_table
from ...model.interconnect import MPI_LAUNCHERS
from ...model.layout import LAYER, RUNTIMES
from ...model.manifest import ImageMetadata

RUNSCRIPTS = command_table.list_commands_in("runscripts")
WELL_KNOWN_COMMANDS = """
    torchrun accelerate deepspeed ds_report horovodrun tensorboard ipython jupyter jupyter-lab hf huggingface-cli vllm
"""
# Each command is a symlink, and a revision must have fewer than 1,000 files.
MAX_COMMAND_COUNT = 600


def get_builtin_commands(metadata: ImageMetadata) -> list[str]:
    """Return the commands that every container module has."""
    versioned = dict.fromkeys([f"python{metadata.python_minor}", f"python{metadata.python_abi}"])
    return ["python", "python3", *versioned, "pip", "pip3", *command_table.list_commands_in("bin")]


def select_container_commands(metadata: ImageMetadata, patterns: list[str] | None) -> list[str]:
    """Return the commands that match `patterns`; by default the well-known ones and the layer's."""
    paths = metadata.scripts | metadata.programs
    defaults = [name for name in WELL_KNOWN_COMMANDS.split() if name in paths]
    defaults += sorted(name for name, path in paths.items() if path.startswith(LAYER + "/"))
    return _select_commands(metadata, sorted(paths), defaults, patterns)


def select_addon_commands(metadata: ImageMetadata, directory: Path, patterns: list[str] | None) -> list[str]:
    """Return the executables in `directory` that match `patterns`; by default all of them."""
    names = sorted(path.name for path in directory.iterdir() if not path.is_symlink() and os.access(path, os.X_OK))
    return _select_commands(metadata, names, names, patterns)


def exclude_mpi_launchers(names: list[str], host_mpi: str | None) -> list[str]:
    """Drop the MPI launchers if `host_mpi` is set, because a package's mpirun must not shadow the site's."""
    return [name for name in names if not (host_mpi and MPI_LAUNCHERS.fullmatch(name))]


def _select_commands(
    metadata: ImageMetadata, available: list[str], defaults: list[str], patterns: list[str] | None
) -> list[str]:
    reserved_pattern = re.compile(
        r"(pip|python)[\d.]*t?|entry|activation|" + "|".join([*command_table.COMMANDS, *RUNTIMES])
    )
    candidates = [name for name in available if not reserved_pattern.fullmatch(name)]
    if patterns is None:
        names = [name for name in defaults if name in candidates]
    else:
        names = []
        for pattern in patterns:
            matches = fnmatch.filter(candidates, pattern)
            if not matches and not reserved_pattern.fullmatch(pattern):
                raise EasyBuildError(
                    "host_commands names %r, but the image has only: %s", pattern, " ".join(candidates)
                )
            names += matches
    names = list(dict.fromkeys(names))
    if names[MAX_COMMAND_COUNT:]:
        print_warning(
            f"At most {MAX_COMMAND_COUNT} of the image's commands become host commands; "
            "choose them with host_commands. "
            f"These work through start-shell only: {' '.join(names[MAX_COMMAND_COUNT:])}"
        )
    return names[:MAX_COMMAND_COUNT]
