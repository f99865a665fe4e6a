"""Read the requirements of an sdist, without running any of its code."""

from __future__ import annotations

import re
import sys
import tarfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import IO, Any

from .network import UnavailableError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# For a project without a build backend. setuptools 70.1 is the first release with its own bdist_wheel.
_LEGACY_BUILD_REQUIRES = ["setuptools>=70.1", "wheel"]
_METADATA_FILES = re.compile(r"PKG-INFO|pyproject\.toml|(src/)?[^/]+\.egg-info/requires\.txt")
_MAX_METADATA_BYTES = 1 << 22


@dataclass
class SdistMetadata:
    requires: list[str]
    build_requires: list[str]
    has_code_to_compile: bool
    has_cuda: bool


class _InMemoryDistribution(metadata.Distribution):
    """Lets importlib.metadata parse both formats of requirements: Requires-Dist and requires.txt."""

    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(path)


def read_sdist_metadata(content: IO[bytes], filename: str) -> SdistMetadata:
    """Read the .tar.gz in `content`. `filename` is for error messages."""
    texts, suffixes = {}, set()
    try:
        with tarfile.open(fileobj=content, mode="r:gz") as archive:
            for member in archive:
                path = PurePosixPath(*PurePosixPath(member.name).parts[1:])
                suffixes.add(path.suffix)
                if member.isfile() and _METADATA_FILES.fullmatch(str(path)) and member.size < _MAX_METADATA_BYTES:
                    file = archive.extractfile(member)
                    texts[path.name] = file.read().decode("utf-8-sig", "replace") if file else ""
        project = tomllib.loads(texts.get("pyproject.toml", ""))
    except (tarfile.TarError, EOFError, OSError, ValueError) as error:
        raise UnavailableError(f"{filename} cannot be read as an sdist: {error}") from None
    if "PKG-INFO" not in texts:
        raise UnavailableError(
            f"{filename} has no PKG-INFO, so its requirements are unknown without running its code. "
            "Set 'lock_packages: false'"
        )
    build_requires = list(project.get("build-system", {}).get("requires", []))
    if not project.get("build-system", {}).get("build-backend"):
        build_requires += _LEGACY_BUILD_REQUIRES
    return SdistMetadata(
        requires=_InMemoryDistribution(texts).requires or [],
        build_requires=build_requires,
        has_code_to_compile=bool(suffixes & {".c", ".cc", ".cpp", ".cxx", ".cu", ".hip"}),
        has_cuda=".cu" in suffixes,
    )
