"""Find the checksums in a matrix that verify no file."""

from __future__ import annotations

from collections.abc import Sequence

from ..easyconfigs.common import get_source_checksums
from ..errors import SourceLocation
from ..matrix.loader import Matrix
from .build import Build


def find_unused_checksums(matrix: Matrix, builds: Sequence[Build]) -> list[tuple[SourceLocation, str]]:
    """Return (location, warning) for each of the site's checksums whose file is not a source of any build."""
    declared = [item for mapping in matrix.get_site_mappings("checksums") for item in mapping.key_locations.items()]
    if not declared:
        return []
    used_names = {name for build in builds for name in get_source_checksums(build.cell, build.settings)}
    return [
        (location, f"no cell has a source called {name}")
        for name, location in declared
        # cuDNN's checksums are needed only once its easyconfig is missing from the robot path.
        if name not in used_names and not name.startswith("cudnn-")
    ]


def find_dropped_checksums(builds: Sequence[Build]) -> list[tuple[SourceLocation, str]]:
    """Return (location, warning) for each image without a checksum that replaces an image that had one."""
    warnings = {
        (build.settings["checksum_lost_at"], f"{name} replaces a source that had a checksum; give it its own")
        for build in builds
        if "checksum_lost_at" in build.settings
        for name, sha256 in list(get_source_checksums(build.cell, build.settings).items())[:1]
        if not sha256
    }
    return sorted(warnings)
