"""Stub wheels for the module's packages. They satisfy an installer, so that it downloads no second torch."""

from __future__ import annotations

import sys
from importlib import metadata
from pathlib import Path

from ..model.stub_wheel import write_stub_wheel
from . import torch_compatibility

# A build's own requirements take precedence over the module's packages, except for torch.
_FINDER = """
import sys
from importlib.machinery import PathFinder

class Finder:
    def __init__(self, only):
        self.only = only

    def find_spec(self, name, path=None, target=None):
        if path is None and self.only in (name, None):
            return PathFinder.find_spec(name, {directories!a})

sys.meta_path.insert(0, Finder("torch"))
sys.meta_path.append(Finder(None))
"""


def get_package_directories() -> list[str]:
    """Return sys.path without the script's directory. `python -m pip` has already removed that first entry."""
    return [path for index, path in enumerate(sys.path) if path and (index or path.endswith("-packages"))]


def write_stub_wheels(
    directory: Path,
    packages: dict[str, metadata.Distribution],
    *,
    for_builds: bool = False,
    for_uv: bool = False,
    search_path: list[str] | None = None,
) -> list[str]:
    """Write a stub wheel for each of `packages` into `directory`, and return their requirements.

    With `for_builds`, the stub of torch lets an isolated build import from `search_path`, or sys.path.
    """
    directory.mkdir(parents=True, exist_ok=True)
    requirements = []
    for name, package in packages.items():
        # pip may have an image's constraints, which name the exact version.
        version = torch_compatibility.strip_prerelease(package.version) if for_uv else package.version
        extra_files = {}
        if for_builds and name == "torch":
            extra_files["_module_packages.py"] = _FINDER.format(directories=search_path or get_package_directories())
            extra_files["module-packages.pth"] = "import _module_packages\n"
        path = write_stub_wheel(
            str(directory),
            name,
            version,
            metadata_lines=[torch_compatibility.STUB_MARKER],
            # The stub shadows the entry points of the real distribution.
            entry_points=package.read_text("entry_points.txt") or "",
            extra_files=extra_files,
        )
        requirements.append(f"{name} @ {Path(path).absolute().as_uri()}")
    return requirements
