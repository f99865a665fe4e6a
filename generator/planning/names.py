"""Name each build, reject conflicting names, and choose the default version of each module."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..easyconfigs import container, source_build, wheel_build
from ..errors import InfeasibleCellError, InputError
from ..matrix.cells import Cell
from ..matrix.settings import Settings
from .build import GENERATED_STATUSES, Build
from .upstream.robot import RobotPath
from .upstream.toolchains import canonicalize_toolchain


def create_named_build(cell: Cell, settings: Settings, base: Build | None, robot: RobotPath) -> Build:
    """Return a build that has only its names so far. Canonicalize `cell.toolchain` as a side effect."""
    if base:
        cell.toolchain = base.cell.toolchain
        parts = filter(None, (*cell.addon, *cell.toolchain, "PyTorch", base.version))
        build = Build(cell, settings, "-".join(parts) + base.versionsuffix + settings.get("suffix", ""), base=base)
    elif cell.toolchain.name:
        try:
            cell.toolchain = canonicalize_toolchain(cell.toolchain, robot)
        except InputError as error:
            raise InputError(str(error), cell.location) from None
        suffix = (wheel_build if cell.kind == "wheel" else source_build).get_versionsuffix(cell, settings)
        build = Build(cell, settings, "-".join(("PyTorch", cell.pytorch, *cell.toolchain)) + suffix)
    else:
        stem = f"PyTorch-{settings.get('version', cell.pytorch)}"
        short_name = f"{stem}-{cell.accelerator.name}" if settings.get("short_name") else ""
        build = Build(cell, settings, stem + container.get_versionsuffix(cell, settings), short_name)
    if not re.fullmatch(r"[\w.+-]{1,200}", build.name, re.ASCII):
        raise InputError(f"'{build.name}' cannot name a module; use at most 200 of A-Z a-z 0-9 . _ + -", cell.location)
    return build


def check_upstream_shadowing(build: Build, robot: RobotPath) -> None:
    """Raise if an easyconfig on the robot path has one of the build's names, unless `hide_upstream` is set."""
    for name in build.names:
        upstream = robot.find_easyconfig(build.software, name.removeprefix(f"{build.software}-"))
        if upstream and not build.settings.get("hide_upstream"):
            # Any broad matrix has a few wheel cells that upstream also has. These must not block the other cells.
            error_class = InfeasibleCellError if build.cell.kind == "wheel" else InputError
            raise error_class(f"it would shadow {upstream}; give it a 'suffix', or set 'hide_upstream: true'")


def check_unique_names(builds: Sequence[Build]) -> None:
    builds_by_name: dict[str, Build] = {}
    for build in builds:
        if build.status not in GENERATED_STATUSES:
            continue
        for name in build.names:
            other = builds_by_name.setdefault(name.lower(), build)
            if other is not build:
                raise InputError(
                    f"two cells are called {name} (the other is from {other.cell.location}); "
                    "remove one, or distinguish them with 'suffix' or 'short_name: false'",
                    build.cell.location,
                )


def choose_defaults(all_builds: Sequence[Build]) -> None:
    """Set `is_default` on at most one build of each software name."""
    builds_by_software: dict[str, list[Build]] = {}
    for build in all_builds:
        if build.status in GENERATED_STATUSES:
            builds_by_software.setdefault(build.software, []).append(build)
    for name, builds in builds_by_software.items():
        explicit = [build for build in builds if build.settings.get("default")]
        # An add-on follows its base. Otherwise `module load PyTorch NAME` would request two different bases.
        implicit = [
            build for build in builds if build.base and build.base.is_default and "default" not in build.settings
        ]
        defaults = explicit or implicit
        if len(defaults) > 1:
            raise InputError(
                f"{name} can have one default version, but both {defaults[0].module} and {defaults[1].module} would "
                "be; mark only one cell with 'default: true', or give the others 'default: false'",
                defaults[1].cell.location,
            )
        for build in defaults:
            build.is_default = True


def normalize_cell_name(name: str) -> str:
    """Convert PyTorch/2.2.0-rocm, PyTorch-2.2.0-rocm.eb and 2.2.0-ROCm to pytorch-2.2.0-rocm."""
    name = re.sub(r"^pytorch[-/]", "", name.lower().removesuffix(".eb"))
    return f"pytorch-{name}"


def get_name_candidates(name: str) -> tuple[str, str]:
    """Return a name from the command line, normalized as that of a PyTorch module and as that of an add-on."""
    return normalize_cell_name(name), name.lower().removesuffix(".eb").replace("/", "-")
