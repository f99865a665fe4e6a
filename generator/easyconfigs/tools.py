"""The easyconfig of PyTorch-tools, a dependency of wheel cells and of source builds that have a profile."""

from __future__ import annotations

from collections.abc import Sequence

from ..matrix.cells import TOOLS, Cell
from ..matrix.schema import TOOLS_SETTINGS
from ..matrix.settings import Layer, Settings
from .common import HOMEPAGE, assemble_parameters
from .rendering.literals import Code, escape_templates
from .rendering.render import ParameterGroups

# Constant across releases, so that a new ebtorch rebuilds only this module and none of its dependents.
VERSION = "1.0"


def _is_shared_layer(layer: Layer) -> bool:
    """Return whether `layer` is a profile itself, and not one of its overrides, whose origin contains a comma."""
    return layer.is_profile and "," not in str(layer.origin)


def _get_profile_settings(layers: Sequence[Layer]) -> Settings:
    """Return the profiles' `modextravars` and `keep_revisions_days`.

    The cell sets the same variables. PyTorch-tools repeats them for users who load it with another PyTorch module.
    """
    settings: Settings = {"modextravars": {}}
    for _, profile in filter(_is_shared_layer, layers):
        settings["modextravars"].update(profile.get("modextravars", {}))
        if "keep_revisions_days" in profile:
            settings["keep_revisions_days"] = profile["keep_revisions_days"]
    return settings


def _ignores_network_plugin(cell: Cell, settings: Settings) -> bool:
    return "network_plugin" in settings and cell.accelerator.name not in ("cuda", "rocm")


def get_versionsuffix(build_name: str, cell: Cell, settings: Settings, layers: Sequence[Layer]) -> str:
    """Return a suffix that the cells of a profile share, plus `build_name` if another layer changes the settings."""
    variables = _get_profile_settings(layers)["modextravars"]
    suffix = "".join(f"-{profile}" for profile in settings["profiles"])
    for section in (layer.section for layer in layers if not _is_shared_layer(layer)):
        without = section.get("without", {})
        if {*section, *without} & {*TOOLS_SETTINGS} or variables.keys() & {*without.get("modextravars", ())}:
            return f"{suffix}-{build_name}"
    return f"{suffix}-noplugin" if _ignores_network_plugin(cell, settings) else suffix


def get_tools_settings(cell: Cell, settings: Settings, layers: Sequence[Layer]) -> Settings:
    """Return the settings of the PyTorch-tools for a cell that has `settings` and `layers`."""
    result = {**_get_profile_settings(layers), **{key: settings[key] for key in TOOLS_SETTINGS if key in settings}}
    cell_variables = settings.get("modextravars", {})
    result["modextravars"] = {name: value for name, value in result["modextravars"].items() if name in cell_variables}
    if _ignores_network_plugin(cell, settings):
        del result["network_plugin"]
    return result


def build_parameters(suffix: str, settings: Settings) -> ParameterGroups:
    description = "Runscripts, a doctor and the site's settings, for a PyTorch module that has no container."
    return assemble_parameters(
        settings,
        {"easyblock": "PyTorchTools"},
        {"name": TOOLS, "version": VERSION, "versionsuffix": suffix},
        {"homepage": HOMEPAGE, "description": description},
        {"toolchain": Code("SYSTEM")},
        {key: escape_templates(settings[key]) for key in (*TOOLS_SETTINGS, "keep_revisions_days") if key in settings},
    )


def get_dependency_specs(settings: Settings) -> list[tuple[object, ...]]:
    """Return the tuple for PyTorch-tools in the cell's `dependencies`, or [] if the cell does not load it."""
    return [(TOOLS, VERSION, settings["tools"], Code("SYSTEM"))] if "tools" in settings else []
