"""Find and read easyconfigs on EasyBuild's robot path."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from easybuild.framework.easyconfig.easyconfig import letter_dir_for
from easybuild.framework.easyconfig.parser import EasyConfigParser
from easybuild.tools.build_log import EasyBuildError

from ...easyconfigs.rendering import fingerprints
from ...errors import InputError
from . import configuration


def get_configured_paths(robot_paths: str | None) -> list[Path]:
    """Return the robot path that eb would use with this value of --robot-paths."""
    options = configuration.read_options([] if robot_paths is None else [f"--robot-paths={robot_paths}"])
    return [Path(path).absolute() for path in (*(options.robot or []), *options.robot_paths) if path]


def parse_easyconfig(path: Path, arch: str = "") -> dict[str, Any]:
    """Return an easyconfig's parameters, with templates unresolved. `arch` overrides the constant ARCH."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = EasyConfigParser(rawcontent=f"ARCH = {arch!r}\n{text}" if arch else text).get_config_dict()
    except EasyBuildError as error:
        raise InputError(f"EasyBuild cannot read this easyconfig: {error.msg}", path) from None
    except UnicodeDecodeError as error:
        raise InputError(f"not readable as text: {error.reason}. Save the file as UTF-8.", path) from None
    return {key: value for key, value in values.items() if not key.startswith(("local_", "_")) and len(key) > 1}


class RobotPath:
    """Ignores generated easyconfigs unless they have been edited, so that results never depend on an earlier run."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = roots
        self._get_index = cache(self._index_easyconfigs)

    def list_versions(self, name: str) -> list[str]:
        """Return the full version of each easyconfig of a package, such as 2.7.1-foss-2022b-CUDA-11.7.0."""
        return [version for version in self._get_index(name) if self.find_easyconfig(name, version)]

    def find_easyconfig(self, name: str, version: str) -> Path | None:
        paths = self._get_index(name).get(version, [])
        return next((path for path in paths if not fingerprints.is_unmodified(path.read_bytes())), None)

    def find_file(self, name: str, filename: str) -> Path | None:
        """Locate a patch or another file of the package `name`."""
        paths = (directory / filename for directory in self._get_search_directories(name))
        return next((path for path in paths if path.is_file()), None)

    def list_names_with_same_initial(self, name: str) -> list[str]:
        return sorted(path.name for root in self.roots for path in (root / letter_dir_for(name)).glob("*"))

    def _get_search_directories(self, name: str) -> list[Path]:
        return [path for root in self.roots for path in (root / name, root / letter_dir_for(name) / name, root)]

    def _index_easyconfigs(self, name: str) -> dict[str, list[Path]]:
        """Map each full version of a package to its easyconfigs, in search order."""
        paths_by_version: dict[str, list[Path]] = {}
        for directory in self._get_search_directories(name):
            for path in sorted([*directory.glob(f"{name}-[0-9]*.eb"), *directory.glob(f"{name}-default*.eb")]):
                if path.is_file():
                    paths_by_version.setdefault(path.name[len(name) + 1 : -len(".eb")], []).append(path)
        return paths_by_version
