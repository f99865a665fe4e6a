"""Find an installation's module files, and the modules that they load, under any naming scheme."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from easybuild.easyblocks.generic.pytorchcontainer import REMOVAL_MARKER

_ROOT = re.compile(r'(?m)^(?:(?:local root =|set root) +"?|setenv\("EBROOT\w+", ")(?=/)([^"\n]*)')
_LOAD = re.compile(r"(?m)^\s*(?:(?:depends_on|load|always_load) *\(|(?:module load|depends-on|always-load) )(.*)")


@dataclass
class ModuleFile:
    """A module file, or a symlink to one. `root` is its installation directory, and `loads` its dependencies."""

    path: Path
    root: Path | None
    loads: list[str]

    @property
    def name(self) -> str:
        return f"{self.path.parent.name}/{self.path.name.removesuffix('.lua')}"

    @property
    def is_module(self) -> bool:
        return self.path.name != "default" and ".bak_" not in self.path.name and self.path.exists()

    @property
    def is_being_removed(self) -> bool:
        """Whether `ebtorch remove` has hidden it."""
        return self.root is not None and os.path.exists(_get_installation(self.root) / REMOVAL_MARKER)

    def has_name(self, name: str) -> bool:
        return str(self.path).removesuffix(".lua").endswith(f"/{name}")


class ModuleFiles:
    """An index of all module files in some module trees."""

    def __init__(self, trees: Sequence[Path]) -> None:
        paths = {Path(os.path.realpath(path.parent), path.name): path for tree in trees for path in _walk_files(tree)}
        self.all = [read_module_file(path) for path in paths.values()]
        self._by_directory: dict[tuple[int, int], list[ModuleFile]] = {}
        self._by_name: dict[str, list[ModuleFile]] = {}
        for file in self.all:
            self._by_name.setdefault(file.name, []).append(file)
            # A link into an installation that has lost its current revision cannot be read.
            target = Path(os.path.realpath(file.path))
            roots = [file.root] if file.root else [] if target.exists() else [target.parents[1], target.parents[2]]
            for installation in map(_get_installation, roots):
                with contextlib.suppress(OSError):
                    self._by_directory.setdefault(_get_file_identity(installation), []).append(file)

    def find_by_installation(self, directory: Path) -> list[ModuleFile]:
        return self._by_directory.get(_get_file_identity(directory), [])

    def resolve_load(self, file: ModuleFile, name: str) -> list[ModuleFile]:
        """Return the module files that loading `name` in `file` may mean. Those in its own subtree have priority."""
        named = self._by_name.get("/".join(name.split("/")[-2:]), [])
        files_by_root = {other.root: other for other in named if other.has_name(name) and other.is_module}
        nearest = [other for other in files_by_root.values() if other.path.parents[1] == file.path.parents[1]]
        return nearest or list(files_by_root.values())


def _get_installation(root: Path) -> Path:
    """Return the installation directory. A native module's root is one revision of it."""
    return root.parents[1] if root.parent.name == "revisions" else root


def _get_file_identity(directory: Path) -> tuple[int, int]:
    status = directory.stat()
    return status.st_dev, status.st_ino


def _walk_files(tree: Path) -> Iterator[Path]:
    seen = set()
    for parent, subdirectories, files in os.walk(tree, followlinks=True):
        if _get_file_identity(Path(parent)) in seen:
            subdirectories.clear()
            continue
        seen.add(_get_file_identity(Path(parent)))
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files))


def read_module_file(path: Path) -> ModuleFile:
    text = path.read_text(errors="replace") if path.is_file() and os.access(path, os.R_OK) else ""
    root = _ROOT.search(text)
    loads = [name for arguments in _LOAD.findall(text) for name in re.findall(r"[\w.+-]+(?:/[\w.+-]+)+", arguments)]
    return ModuleFile(path, Path(root[1].strip()) if root else None, list(dict.fromkeys(loads)))
