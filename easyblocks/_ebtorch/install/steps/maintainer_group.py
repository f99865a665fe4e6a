"""Let a group of maintainers rebuild each other's installations.

EasyBuild's rebuild deletes the installation first. A rebuild with revisions keeps the files that other users own.
"""

from __future__ import annotations

import atexit
import os
import stat
import time
from pathlib import Path

from easybuild.tools.config import build_option


def is_group_writable() -> bool:
    """Return whether new files are group-writable. Such a umask already lets the group replace the installation."""
    is_writable_by_umask = not int(build_option("umask") or "022", 8) & stat.S_IWGRP
    return not build_option("read_only_installdir") and bool(
        build_option("group_writable_installdir") or is_writable_by_umask
    )


def prepare_log_directory(directory: Path) -> None:
    """Make this user the owner of the log `directory`, which EasyBuild writes after the permissions step."""
    if directory.exists() and directory.stat().st_uid != os.geteuid():
        previous_logs = directory.rename(directory.with_name(f".{directory.name}-{time.time_ns()}"))
        directory.mkdir()
        previous_logs.rename(directory / time.strftime("earlier-%Y%m%d.%H%M%S"))
    directory.mkdir(parents=True, exist_ok=True)
    atexit.register(_grant_group_write, directory)


def _grant_group_write(directory: Path) -> None:
    for path in directory.rglob("*"):
        if not path.is_symlink() and path.stat().st_uid == os.geteuid():
            path.chmod(path.stat().st_mode | stat.S_IWGRP)
