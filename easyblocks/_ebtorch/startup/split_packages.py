"""Import a package that is split over several site directories as if it were in one.

Wheels such as nvidia-cublas and nvidia-cudnn share one __init__.py, and Python would stop at the first directory that
has it. Every start imports this file, and frozen images hold a copy, so it imports only what `site` has loaded.
"""

import os
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


def install_finder() -> None:
    names = [getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path]
    # A frozen image has its own copy of this class, so compare by name.
    if "PathFinder" in names and PartFinder.__name__ not in names:
        index = names.index("PathFinder")
        sys.meta_path.insert(index, PartFinder(sys.meta_path[index]))


class PartFinder:
    """Extends the __path__ of a package that `path_finder` finds with its parts in the other site directories."""

    def __init__(self, path_finder: "Any") -> None:
        self.path_finder = path_finder
        self.invalidate_caches()

    def invalidate_caches(self) -> None:
        self.listings: dict[str, set[str]] = {}
        self.records: dict[str, bytes] = {}
        # For each top-level name that was imported, the site directories that have it.
        self.sites_by_package: dict[str, list[str]] = {}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        top_name = name.partition(".")[0]
        needs_scan = path is None or top_name not in self.sites_by_package
        # sys.path is complete only when `site` has finished.
        if needs_scan and not getattr(site.__spec__, "_initializing", False):
            entries = dict.fromkeys(item for item in sys.path if isinstance(item, str) and item.endswith("-packages"))
            self.sites_by_package[top_name] = [entry for entry in entries if top_name in self._list_directory(entry)]
        sites = self.sites_by_package.get(top_name, [])
        if len(sites) < 2:
            return None
        spec: ModuleSpec | None = self.path_finder.find_spec(name, path, target)
        # A namespace package has no origin, and has all of its parts already.
        if spec and spec.origin and spec.submodule_search_locations:
            package, locations = name.replace(".", "/"), spec.submodule_search_locations
            main_site = locations[0][: -len(package) - 1]
            if main_site in sites:
                for other_site in sites:
                    if self._extends_package(package, other_site, main_site, sites):
                        locations.append(f"{other_site}/{package}")
        return spec

    def _extends_package(self, package: str, other_site: str, main_site: str, sites: "list[str]") -> bool:
        """Return whether `other_site` has further parts of the `package` in `main_site`.

        Another release of the same distribution, or an unrelated one with the same import name, must stay shadowed.
        """
        if main_site == other_site:
            return False
        if self._list_directory(f"{other_site}/{package}") <= self._list_directory(f"{main_site}/{package}"):
            return False
        parent = package
        while parent:
            init_files = {_read_bytes(f"{entry}/{parent}/__init__.py") for entry in (main_site, other_site)}
            if len(init_files - {None}) > 1:
                return False
            parent = parent.rpartition("/")[0]
        shadowed = {name for entry in sites[: sites.index(other_site)] for name in self._list_distributions(entry)}
        dist_infos = (info for name, info in self._list_distributions(other_site).items() if name not in shadowed)
        return any(os.fsencode(f"\n{package}/") in self._read_record(f"{other_site}/{info}") for info in dist_infos)

    def _list_directory(self, directory: str) -> "set[str]":
        if directory not in self.listings:
            try:
                self.listings[directory] = set(os.listdir(directory)) - {"__pycache__"}
            except OSError:
                self.listings[directory] = set()
        return self.listings[directory]

    def _list_distributions(self, directory: str) -> "dict[str, str]":
        """Map each distribution's name to the name of its metadata directory."""
        dist_infos = (name for name in self._list_directory(directory) if name.endswith((".dist-info", ".egg-info")))
        return {info.partition("-")[0].lower().replace(".", "_"): info for info in dist_infos}

    def _read_record(self, dist_info: str) -> bytes:
        if dist_info not in self.records:
            self.records[dist_info] = b"\n" + (_read_bytes(f"{dist_info}/RECORD") or b"")
        return self.records[dist_info]


def _read_bytes(path: str) -> "bytes | None":
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None
