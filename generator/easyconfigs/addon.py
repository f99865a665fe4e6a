"""The easyconfig of an add-on cell."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import InputError
from ..matrix.cells import Cell
from ..matrix.schema import ADDON_PARAMETERS
from ..matrix.settings import Settings
from ..matrix.value_types import Section
from ..patches.rules import Patch
from . import official_wheels
from .common import HOMEPAGE, assemble_parameters, build_file_parameters, get_gpu_targets
from .rendering.literals import Code, escape_templates
from .rendering.render import ParameterGroups

# These settings control how a site downloads and stores packages, not which packages.
_INHERITED_KEYS = ("torch_index_url", "pip_index_url", "pip_wheel_dir", "pip_env", "keep_revisions_days", "compression")


def get_inherited_settings(base: Cell, settings: Settings) -> Section:
    """Return the subset of a base's `settings` that its add-ons inherit."""
    values = {**settings, **official_wheels.get_torch_index_settings(base, settings), **settings.get("parameters", {})}
    section = Section(base.location)
    section.update({key: values[key] for key in _INHERITED_KEYS if values.get(key) is not None})
    section.update(get_gpu_targets(base, values))
    return section


def build_parameters(
    cell: Cell, settings: Settings, patches: list[Patch], versionsuffix: str, dependency_specs: Sequence[object]
) -> ParameterGroups:
    """Return the easyconfig parameters. An add-on for a wheel cell has that cell's toolchain."""
    if not settings.get("pip_requirements") and not settings.get("pip_requirements_file"):
        raise InputError("an add-on needs 'pip_requirements' or 'pip_requirements_file'")
    if "dependencies" in settings.get("parameters", {}):
        raise InputError("an add-on's 'dependencies' cannot be set under 'parameters'; use 'when' and 'needs'")
    name, version = cell.addon
    is_native = bool(cell.toolchain.name)
    base = f"PyTorch {cell.pytorch}" if is_native else f"a container with PyTorch {cell.pytorch}"
    description = settings.get("description", f"{name} {version}, on top of {base}.")
    homepage = cell.sections[0].get("homepage", HOMEPAGE)
    return assemble_parameters(
        settings,
        {"easyblock": "PyTorchPackages" if is_native else "PyTorchLayer"},
        {"name": name, "version": version, "versionsuffix": versionsuffix},
        {"homepage": escape_templates(homepage), "description": escape_templates(description)},
        {"toolchain": cell.toolchain._asdict() if is_native else Code("SYSTEM")},
        build_file_parameters(cell, settings, [], patches),
        {"dependencies": list(dependency_specs)},
        {key: escape_templates(settings[key]) for key in ADDON_PARAMETERS if key in settings},
    )
