"""Query package indexes for wheels and sdists."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import itertools
import re
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator
from functools import cache, cached_property

from easybuild.easyblocks.generic._ebtorch.model.index_selection import TORCH_PROJECTS, IndexFile, is_distinct_project
from easybuild.easyblocks.generic._ebtorch.model.urls import REDACTED, strip_credentials
from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidSdistFilename, InvalidWheelFilename, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version
from pypi_simple import ACCEPT_ANY, DistributionPackage, ProjectPage, UnsupportedContentTypeError

from . import archives
from .network import Session, UnavailableError, translate_http_errors

# What PyTorch's wheels require. Ubuntu 20.04, Debian 10 and RHEL 8 have it.
DEFAULT_GLIBC_MINOR = 28
# The manylinux versions that uv can resolve for.
_GLIBC_MINORS = (17, 28, *range(31, 41))
_MAINTENANCE_HINT = "The server may be down for maintenance, or behind a login page"
_CREDENTIALS_HINT = "Check the credentials in the index URL, or in ~/.netrc"


def get_glibc_minor(version: str) -> int:
    """Return the minor version of the newest manylinux tag for glibc `version`, which is '' if unknown."""
    minor = int(version.split(".")[1]) if version else DEFAULT_GLIBC_MINOR
    return max((known for known in _GLIBC_MINORS if known <= minor), default=_GLIBC_MINORS[0])


class IndexClient:
    """A client for package indexes, which caches each project page."""

    def __init__(self) -> None:
        self._session = Session(netrc=True)
        self.list_files = cache(self._fetch_files)
        self._sdist_cache: dict[str, archives.SdistMetadata] = {}

    @cached_property
    def default_url(self) -> str:
        """The index-url of pip's configuration, or PyPI's."""
        return self._get_pip_setting("index-url") or "https://pypi.org/simple"

    def check_extra_indexes(self, projects: list[str], torch_index: str | None) -> None:
        """Raise Unavailable if a server in pip's extra-index-url has another project under one of these names."""
        extra_urls = [url for url in self._get_pip_setting("extra-index-url").split() if url.startswith("http")]
        for url, project in itertools.product(extra_urls, sorted(set(projects) - TORCH_PROJECTS)):
            is_from_torch_index = torch_index and self.belongs_to_torch_index(project, self.default_url, torch_index)
            if not is_from_torch_index and self.belongs_to_torch_index(project, self.default_url, url):
                raise UnavailableError(
                    f"pip's extra-index-url {strip_credentials(url)} has another {project} than its index-url, and "
                    "a lock reads only one index. Name the intended one in 'pip_index_url'"
                )

    def _get_pip_setting(self, name: str) -> str:
        values = (self._pip_settings.get(f"{section}.{name}") for section in (":env:", "install", "global"))
        return str(ast.literal_eval(next(filter(None, values), "''")))

    @cached_property
    def _pip_settings(self) -> dict[str, str]:
        listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
        # A fallback to PyPI could select an unrelated package with the name of a private one.
        if listing.returncode:
            reason = "".join(listing.stderr.splitlines()[-1:])
            raise UnavailableError(
                f"cannot read pip's index-url: 'pip config list' failed ({reason}). Fix that, or set 'pip_index_url'"
            )
        return dict(line.partition("=")[::2] for line in listing.stdout.splitlines())

    def belongs_to_torch_index(self, project: str, default_url: str, torch_index_url: str) -> bool:
        if project in TORCH_PROJECTS:
            return True
        return is_distinct_project(
            self._iter_index_files(torch_index_url, project), self._iter_index_files(default_url, project)
        )

    def _iter_index_files(self, index_url: str, project: str) -> Iterator[IndexFile]:
        for file in self.list_files(index_url, project):
            yield IndexFile(file.filename, "sha256", file.digests.get("sha256"))

    def find_sdists(self, index_url: str, project: str, python: str) -> dict[Version, DistributionPackage]:
        """Return the sdist of each version that supports `python` and is not yanked."""
        sdists = {}
        for file in self.list_files(index_url, project):
            with contextlib.suppress(InvalidSdistFilename, InvalidSpecifier):
                is_compatible = SpecifierSet(file.requires_python or "").contains(python, prereleases=True)
                if is_compatible and file.filename.endswith(".tar.gz") and not file.is_yanked:
                    sdists[parse_sdist_filename(file.filename)[1]] = file
        return sdists

    def read_sdist(self, file: DistributionPackage) -> archives.SdistMetadata:
        if file.url not in self._sdist_cache:
            with tempfile.TemporaryFile() as local_copy:
                for chunk in self._download_chunks(file):
                    local_copy.write(chunk)
                local_copy.seek(0)
                self._sdist_cache[file.url] = archives.read_sdist_metadata(local_copy, file.filename)
        return self._sdist_cache[file.url]

    def _download_chunks(self, file: DistributionPackage) -> Iterator[bytes]:
        with translate_http_errors(file.url, _CREDENTIALS_HINT), self._session.get(file.url, stream=True) as response:
            response.raise_for_status()
            chunks = response.iter_content(1 << 20)
            first = next(chunks, b"")
            if not first.startswith((b"PK", b"\x1f\x8b")):
                raise UnavailableError(f"{file.url} does not return an archive. {_MAINTENANCE_HINT}")
            yield first
            yield from chunks

    def find_wheels(
        self, index_url: str, project: str, python: str, arch: str, glibc: int = DEFAULT_GLIBC_MINOR, abi: str = ""
    ) -> dict[Version, DistributionPackage]:
        """Return, for each version, the wheel that pip would prefer on that Python, ABI and architecture."""
        ranks, candidates = _rank_tags(python, arch, glibc, abi), []
        for file in self.list_files(index_url, project):
            try:
                _, version, build, supported = parse_wheel_filename(file.filename)
            except InvalidWheelFilename:
                continue
            if compatible := [ranks[tag] for tag in supported if tag in ranks]:
                candidates.append(((not file.is_yanked, -min(compatible), build), version, file))
        return {version: file for _, version, file in sorted(candidates, key=lambda item: item[0])}

    def get_locked_url(self, file: DistributionPackage) -> str:
        """Return URL#sha256=HASH without credentials. The file is downloaded if the index publishes no hash."""
        sha256 = file.digests.get("sha256")
        if not sha256:
            digest = hashlib.sha256()
            for chunk in self._download_chunks(file):
                digest.update(chunk)
            sha256 = digest.hexdigest()
        url = strip_credentials(urllib.parse.urldefrag(file.url).url)
        if REDACTED in url.partition("?")[2]:
            raise UnavailableError(
                f"{url} has a secret in its query, which a lock cannot keep. Set 'lock_packages: false'"
            )
        return f"{url}#sha256={sha256.lower()}"

    def _fetch_files(self, index_url: str, project: str) -> list[DistributionPackage]:
        with translate_http_errors(index_url, _CREDENTIALS_HINT):
            response = self._session.get(f"{index_url.rstrip('/')}/{project}/", headers={"Accept": ACCEPT_ANY})
            # PyTorch's index responds with 403 for a project that it lacks.
            if response.status_code in (403, 404):
                return []
            response.raise_for_status()
            try:
                files = ProjectPage.from_response(response, project).packages
            except UnsupportedContentTypeError:
                raise UnavailableError(
                    f"{index_url} is not a package index; an index URL often ends in /simple"
                ) from None
        for file in files:
            # Use the URL, as pip does, because a directory listing may truncate the link text.
            file.filename = urllib.parse.unquote(urllib.parse.urlsplit(file.url).path).rpartition("/")[2]
        # A project without files still has its name on its page.
        name = "[-_.]+".join(map(re.escape, re.split(r"[-_.]+", project)))
        if not any(file.filename.endswith((".whl", ".tar.gz", ".zip")) for file in files) and not re.search(
            rf"(?i)(?<![\w./-]){name}(?![\w.-])", response.text
        ):
            raise UnavailableError(f"{index_url} does not return the file list of {project}. {_MAINTENANCE_HINT}")
        return files


@cache
def _rank_tags(python: str, arch: str, glibc: int, abi: str) -> dict[tags.Tag, int]:
    """Return the rank of each compatible wheel tag, with 0 for the most preferred."""
    version = Version(python).release[:2]
    legacy_names = {17: "2014", 12: "2010", 5: "1"}
    names = [name for minor in range(glibc, 4, -1) for name in (f"_2_{minor}", legacy_names.get(minor)) if name]
    platforms = [*(f"manylinux{name}_{arch}" for name in names), f"linux_{arch}"]
    interpreter = f"cp{version[0]}{version[1]}"
    # A debug build also loads the extensions of the regular one.
    abis = dict.fromkeys([abi or interpreter, abi.removesuffix("d") or interpreter])
    compatible = [
        *tags.cpython_tags(version, list(abis), platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]
    # A free-threaded build cannot load abi3 extensions, which old releases of packaging do not know.
    return {tag: rank for rank, tag in enumerate(compatible) if not ("t" in abi and tag.abi == "abi3")}
