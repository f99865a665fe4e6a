"""Parameters that all kinds of easyconfig share."""

from __future__ import annotations

import keyword
from collections.abc import Sequence
from typing import Any

from easybuild.framework.easyconfig.default import DEFAULT_CONFIG
from easybuild.framework.easyconfig.easyconfig import get_easyblock_class

from ..errors import InputError, format_suggestion
from ..matrix.cells import Cell
from ..matrix.settings import Settings, get_item_name
from ..matrix.value_types import Section
from ..patches.rules import Patch
from . import notice
from .rendering.literals import escape_templates
from .rendering.render import ParameterGroups

HOMEPAGE = "https://pytorch.org/"

# Setting these under `parameters` would make the easyconfig inconsistent with its file name or its checksums.
_RESERVED_PARAMETERS = ("name", "version", "versionsuffix", "toolchain", "sources", "patches", "checksums")


def get_tarball_name(version: str) -> str:
    return f"pytorch-v{version}.tar.gz"


def get_source_checksums(cell: Cell, settings: Settings) -> dict[str, str | None]:
    """Map each source's file name to its SHA-256, or None. A checksum without a file name is the first source's."""
    names = settings.get("sources", [])
    if cell.kind == "source":
        names = [get_tarball_name(cell.pytorch), *map(get_item_name, settings.get("extra_sources", []))]
    if not names:
        return {}
    # If the first source has checksums both with and without its file name, the later one takes precedence.
    checksums = {name or names[0]: sha256 for name, sha256 in settings.get("checksums", {}).items()}
    return {name: checksums.get(name) for name in names}


def build_file_parameters(cell: Cell, settings: Settings, sources: list[Any], patches: list[Patch]) -> dict[str, Any]:
    """Return the parameters `sources`, `patches` and `checksums`, omitting empty ones."""
    source_checksums = get_source_checksums(cell, settings)
    checksums = [{escape_templates(name): sha256} if sha256 else None for name, sha256 in source_checksums.items()]
    checksums += [patch.checksum for patch in patches]
    values = {
        "sources": sources,
        "patches": [patch.name for patch in patches],
        "checksums": checksums if any(checksums) else [],
    }
    return {key: value for key, value in values.items() if value}


def get_gpu_targets(cell: Cell, settings: Settings) -> Settings:
    """Return {key: targets} for the setting that lists GPUs of the cell's accelerator, or {} if it is unset."""
    key = {"cuda": "cuda_compute_capabilities", "rocm": "gfx_targets"}.get(cell.accelerator.name)
    return {key: settings[key]} if key and settings.get(key) else {}


def check_parameter_names(sections: Sequence[Section]) -> None:
    """Reject names under `parameters` that eb would reject. With a site-defined easyblock, any name is valid."""
    locations = {name: location for section in sections for name, location in section.key_locations.items()}
    if "easyblock" in locations or locations.keys() <= DEFAULT_CONFIG.keys():
        return
    valid_names = list(DEFAULT_CONFIG)
    for easyblock in ("EB_PyTorch", "PyTorchContainer", "PythonBundle"):
        valid_names += get_easyblock_class(easyblock).extra_options()
    for name, location in locations.items():
        if name not in valid_names:
            raise InputError(f"EasyBuild has no parameter '{name}'. {format_suggestion(name, valid_names)}", location)


def assemble_parameters(settings: Settings, *groups: dict[str, Any]) -> ParameterGroups:
    """Return `groups`, then `modextravars`, the setting `parameters` and `moduleclass`.

    A name that is in both `parameters` and a group has the former's value and the latter's position.
    """
    overrides = dict(settings.get("parameters", {}))
    for key in overrides:
        if key in _RESERVED_PARAMETERS or keyword.iskeyword(key):
            raise InputError(f"'{key}' cannot be set under 'parameters'; use the matrix's own keys and patch rules")
    if isinstance(overrides.get("group"), list):
        # A group name and an error message, which EasyBuild accepts only as a tuple.
        overrides["group"] = tuple(overrides["group"])
    variables = {"modextravars": escape_templates(settings["modextravars"])} if settings.get("modextravars") else {}
    overrides |= notice.build_parameters(settings, {key: value for group in groups for key, value in group.items()})
    *leading_groups, moduleclass_group = [
        {key: overrides.pop(key, value) for key, value in group.items()}
        for group in (*groups, variables, {"moduleclass": "ai"})
    ]
    return [*leading_groups, dict(sorted(overrides.items())), moduleclass_group]
