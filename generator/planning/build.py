"""The result of planning one cell."""

from __future__ import annotations

import contextlib
import copy
from dataclasses import dataclass, field
from functools import cached_property

from easybuild.easyblocks.generic._ebtorch.model.compiling import ROCM_SDK
from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile

from ..easyconfigs import wheel_build
from ..easyconfigs.cuda_libraries import DerivedLibrary
from ..easyconfigs.rendering import fingerprints, render
from ..easyconfigs.wheel_bundle import Bundle
from ..errors import InputError
from ..matrix.cells import Cell
from ..matrix.settings import Settings
from ..patches.rules import Patch
from .upstream.dependencies import ResolvedDependency

GENERATED_STATUSES = ("ok", "unverified", "allowed")
MAX_OUTPUT_BYTES = 512 * 1024 * 1024


@dataclass
class Build:
    cell: Cell
    settings: Settings
    name: str  # of the easyconfig, without .eb
    short_name: str = ""
    status: str = "ok"  # one of GENERATED_STATUSES, or excluded, dropped or error
    notes: list[str] = field(default_factory=list)
    # For a cell with `like`: pairs of a description and new_release.CHECKED or UNCHECKED.
    verifications: list[tuple[str, str]] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    dependencies: list[ResolvedDependency] = field(default_factory=list)
    derived_libraries: list[DerivedLibrary] = field(default_factory=list)
    parameters: render.ParameterGroups = field(default_factory=list)
    base: Build | None = None  # for an add-on: its container or wheel cell
    needs: list[Build] = field(default_factory=list)  # for an add-on: the add-ons that it directly depends on
    tools: Build | None = None  # the PyTorch-tools that a native cell loads
    needs_index_check: bool = False  # the tables list no wheels for the cell, so the index must confirm them
    is_default: bool = False
    bundle: Bundle | None = None  # for a wheel cell: its modules and files

    @property
    def needs_lock(self) -> bool:
        return self.status in GENERATED_STATUSES and self.bundle is not None and not self.bundle.files

    @property
    def compiled_packages(self) -> list[str]:
        """The projects that are built from an sdist. Without a lock, only those in `pip_compile` are known."""
        parameters = {key: value for group in self.parameters for key, value in group.items()}
        wheels = parameters.get("pip_wheels") or []
        urls = [url for arch_urls in wheels.values() for url in arch_urls] if isinstance(wheels, dict) else wheels
        names = set(parameters.get("pip_compile", []))
        for url in urls:
            with contextlib.suppress(ValueError):
                if (file := LockedFile.from_url(url)).is_sdist:
                    names.add(file.project)
        return sorted(names - {ROCM_SDK})

    def set_wheels(self, urls_by_arch: dict[str, list[str]], needed_by: dict[str, list[str]]) -> None:
        """Set a wheel cell's files, and compute its easyconfig parameters, which depend on them."""
        assert self.bundle
        self.bundle = copy_with_wheels(self.bundle, urls_by_arch, needed_by)
        self.dependencies = self.bundle.dependencies
        self.parameters = wheel_build.build_parameters(self.bundle, self.settings)

    @cached_property
    def content(self) -> bytes:
        """The easyconfig file, with its fingerprint. Empty if the cell is not generated."""
        if self.status not in GENERATED_STATUSES:
            return b""
        return fingerprints.add_fingerprint(render.render_easyconfig(self.parameters))

    @property
    def software(self) -> str:
        return self.cell.addon.name or "PyTorch"

    @property
    def version(self) -> str:
        return self.cell.addon.version or self.settings.get("version", self.cell.pytorch)

    @property
    def suffix(self) -> str:
        """The part of `name` after the version, including the toolchain."""
        return self.name.removeprefix(f"{self.software}-{self.version}")

    @property
    def versionsuffix(self) -> str:
        has_toolchain = self.cell.toolchain.name and self.cell.kind != "tools"
        return self.suffix.removeprefix("-{}-{}".format(*self.cell.toolchain)) if has_toolchain else self.suffix

    @property
    def module(self) -> str:
        return f"{self.software}/{self.version}{self.suffix}"

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.name, self.short_name))))


def copy_with_wheels(bundle: Bundle, urls_by_arch: dict[str, list[str]], needed_by: dict[str, list[str]]) -> Bundle:
    """Return a copy of `bundle` that has these files. Raise InputError if they do not match its cell."""
    result = copy.copy(bundle)
    result.set_files(urls_by_arch, needed_by)
    return result


def check_total_output_size(byte_count: int, cell: Cell) -> None:
    if byte_count > MAX_OUTPUT_BYTES:
        message = f"the output passes the limit of {MAX_OUTPUT_BYTES >> 20} MiB here; shorten or split the matrix"
        raise InputError(message, cell.location)
