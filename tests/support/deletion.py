"""Simulate the end of the waiting period before a deletion, by backdating the marker files."""

import os

from easybuild.easyblocks.generic._ebtorch.model.deletion import WAIT_DAYS

MARKER_PATTERNS = (
    *("*.expired", "*.retired", "*.withdrawn", ".removal", ".removed", ".removing-*"),
    *("packages.sqsh", ".hidden-pack-*"),
)


def backdate_markers(directory, days=WAIT_DAYS + 1):
    """`directory` holds installations or users' packages."""
    for path in [path for pattern in MARKER_PATTERNS for path in directory.rglob(pattern)]:
        timestamp = path.lstat().st_mtime - days * 86400
        os.utime(path, (timestamp, timestamp), follow_symlinks=False)
