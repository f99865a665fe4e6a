"""Translate the setting `wheels` into requirements and an index URL, for containers and native modules."""

from __future__ import annotations

from ..errors import InfeasibleCellError, InputError
from ..matrix.cells import Cell
from ..matrix.settings import Settings
from ..planning.versions import tables

_OFFICIAL_INDEX = "https://download.pytorch.org/whl/{wheel_index}"


def get_requirement_settings(cell: Cell, settings: Settings) -> Settings:
    """Return the setting `pip_requirements` with the official wheels prepended, or {} if `wheels` is unset."""
    if not settings.get("wheels"):
        return {}
    family = tables.find_index_family(cell.accelerator.name)
    if not family:
        raise InfeasibleCellError(
            f"PyTorch has no official wheels for {cell.accelerator.name}; use an image that holds torch"
        )
    if "{" in family["index"] and not cell.accelerator.version:
        raise InputError(f"'wheels' needs a version to choose the index; write {cell.accelerator.name}/VERSION")
    versions = {**(tables.find_wheel_row(cell.pytorch) or {}), "torch": cell.pytorch}
    # If the tables have no version for a package, its requirement on torch determines one.
    requirements = [f"{name}=={versions[name]}" if versions.get(name) else name for name in settings["wheels"]]
    return {"pip_requirements": requirements + settings.get("pip_requirements", [])}


def get_torch_index_settings(cell: Cell, settings: Settings) -> Settings:
    """Return the setting `torch_index_url` with {wheel_index} substituted, or {} if torch has no separate index."""
    # With `wheels`, a pip_index_url without a torch_index_url replaces PyTorch's index.
    has_pip_index = "pip_index_url" in {*settings, *settings.get("parameters", {})}
    url = settings.get("torch_index_url", _OFFICIAL_INDEX if settings.get("wheels") and not has_pip_index else "")
    index = tables.get_wheel_index_name(cell.pytorch, cell.accelerator)
    return {"torch_index_url": url.replace("{wheel_index}", index)} if url else {}
