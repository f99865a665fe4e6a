"""The easyconfig of a container cell."""

from __future__ import annotations

from typing import Any

from easybuild.easyblocks.generic.pytorchcontainer import ACCELERATORS

from ..errors import InputError
from ..matrix.cells import Cell
from ..matrix.schema import ARCHES, IMAGE_SETTINGS, PACKAGE_SETTINGS, RUN_SETTINGS
from ..matrix.settings import Settings
from ..patches.rules import Patch
from .common import HOMEPAGE, assemble_parameters, build_file_parameters, get_gpu_targets
from .official_wheels import get_requirement_settings, get_torch_index_settings
from .rendering.literals import Code, escape_templates
from .rendering.render import ParameterGroups


def get_versionsuffix(cell: Cell, settings: Settings) -> str:
    automatic = "".join(f"-{part}" for part in cell.accelerator if part)
    if cell.python:
        automatic += f"-python-{cell.python}"
    return settings.get("versionsuffix", automatic) + settings.get("suffix", "")


def build_parameters(cell: Cell, settings: Settings, patches: list[Patch]) -> ParameterGroups:
    if not settings.get("sources") and not settings.get("image_uri"):
        raise InputError("this entry needs 'sources' or 'image_uri' for a container, or 'toolchain' for a source build")
    if settings.get("image_uri") and "checksums" in cell.sections[-1]:
        raise InputError("'checksums' cannot check a pulled image; end its 'image_uri' in @sha256:DIGEST instead")
    version = settings.get("version", cell.pytorch)
    target = " ".join(filter(None, (ACCELERATORS[cell.accelerator.name].label, cell.accelerator.version)))
    description = f"PyTorch {cell.pytorch} for {target} in a container, with host commands that run inside it."
    values = {**settings, **get_requirement_settings(cell, settings), **get_torch_index_settings(cell, settings)}

    def select_parameters(*keys: str) -> dict[str, Any]:
        return {key: escape_templates(values[key]) for key in keys if key in values}

    files = build_file_parameters(cell, settings, escape_templates(settings.get("sources", [])), patches)
    return assemble_parameters(
        settings,
        {"easyblock": "PyTorchContainer"},
        {"name": "PyTorch", "version": version, "versionsuffix": get_versionsuffix(cell, settings)},
        {"homepage": HOMEPAGE, "description": escape_templates(settings.get("description", description))},
        {"toolchain": Code("SYSTEM")},
        {**select_parameters("image_uri"), **files, **select_parameters(*IMAGE_SETTINGS)},
        {
            "accelerator": cell.accelerator.name,
            **_get_expected_versions(cell, settings, version),
            **get_gpu_targets(cell, settings),
        },
        select_parameters(*PACKAGE_SETTINGS),
        select_parameters(*RUN_SETTINGS),
    )


def _get_expected_versions(cell: Cell, settings: Settings, module_version: str) -> dict[str, Any]:
    """Return `accelerator_version` and `torch_version`, unless they equal the easyblock's defaults."""
    expected = {}
    defaults = {"accelerator_version": cell.accelerator.version or "any", "torch_version": cell.pytorch}
    for key, default in defaults.items():
        value = settings.get(key, default)
        if isinstance(value, dict):
            arches = settings["image_uri"] if isinstance(settings.get("image_uri"), dict) else ARCHES
            value = {arch: value.get(arch, default) for arch in arches}
            value = {arch: None if version == "any" else version for arch, version in value.items()}
        if value != "any" and (key, value) != ("torch_version", module_version):
            expected[key] = value
    return expected
