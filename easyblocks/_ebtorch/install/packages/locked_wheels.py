"""Fetch the wheels that pip_wheels names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.filetools import compute_checksum

from ...model.files import atomic_replace
from ...model.urls import LockedFile, redact_credentials
from . import http_download

# Subdirectories of the build directory, with a symlink to each cached file under its original name.
WHEEL_DIRECTORY, BUILD_WHEEL_DIRECTORY = "locked-wheels", "build-wheels"
DIRECTORY_BY_PARAMETER = {"pip_wheels": WHEEL_DIRECTORY, "pip_build_wheels": BUILD_WHEEL_DIRECTORY}


def parse_locked_url(url: str) -> LockedFile:
    with contextlib.suppress(ValueError):
        if not (file := LockedFile.from_url(url)).has_credentials:
            return file
    raise EasyBuildError("Each item of pip_wheels must be https://HOST/PATH.whl#sha256=HASH, with no credentials")


def get_cache_binds(links: Iterable[Path]) -> list[str]:
    """Return the source cache directories to which `links` point."""
    return [str(link.resolve().parent) for link in links]


def get_cache_file_name(file: LockedFile) -> str:
    """Prefix the name with the checksum, because two indexes may have different files of one name."""
    return f"{file.sha256[:12]}-{file.name}"


def verify_checksum(
    file: LockedFile, path: Path, *, source: str = "", hint: str = "Delete the file, and run eb again"
) -> None:
    if (actual := compute_checksum(str(path), checksum_type="sha256")) != file.sha256:
        message = "%s has the SHA-256 %s, but pip_wheels asks for %s. %s"
        raise EasyBuildError(message, source or path, actual, file.sha256, hint)


def download_locked_file(file: LockedFile, target: Path, index_urls: Sequence[str]) -> None:
    """Download and verify `file`, and write `target` atomically. `index_urls` may contain credentials."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_replace(target) as temporary_path:
        http_download.download_file(file.url, Path(temporary_path), index_urls)
        verify_checksum(
            file,
            Path(temporary_path),
            source=redact_credentials(file.url),
            hint="Ask the index's maintainers why the file has changed",
        )
