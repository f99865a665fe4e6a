"""The projects that may be installed from an sdist.

uv would run an sdist's code to get its requirements, so it gets stub wheels instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pypi_simple import DistributionPackage

from .archives import SdistMetadata
from .indexes import IndexClient


@dataclass
class SdistCandidates:
    """`index_urls` are in order of priority. `forced_projects` are compiled even if they have a wheel."""

    indexes: IndexClient
    index_urls: list[str]
    python: str
    arch: str
    glibc: int
    forced_projects: set[str]
    abi: str
    # By project, the releases that would be installed from an sdist.
    releases: dict[str, dict[Version, DistributionPackage]] = field(default_factory=dict)
    _metadata: dict[tuple[str, Version], SdistMetadata] = field(default_factory=dict)

    def _list_wheel_versions(self, name: str) -> set[Version]:
        target = self.python, self.arch, self.glibc, self.abi
        return {
            version for index_url in self.index_urls for version in self.indexes.find_wheels(index_url, name, *target)
        }

    def allow_project(self, name: str, index_urls: list[str] | None = None) -> bool:
        """Allow the sdists of project `name`. Return whether that gives uv new candidates."""
        if name in self.releases:
            return False
        sdists_by_index = (
            self.indexes.find_sdists(index_url, name, self.python) for index_url in index_urls or self.index_urls
        )
        wheel_versions = set() if name in self.forced_projects else self._list_wheel_versions(name)
        self.releases[name] = {
            version: file
            for version, file in next(filter(None, sdists_by_index), {}).items()
            if version not in wheel_versions
        }
        return bool(self.releases[name])

    def lacks_wheel(self, requirement: Requirement) -> bool:
        wheels = requirement.specifier.filter(self._list_wheel_versions(canonicalize_name(requirement.name)))
        return not any(requirement.specifier.prereleases or not version.is_prerelease for version in wheels)

    def iter_constraints(self) -> Iterator[str]:
        """Yield constraints that exclude a forced project's wheels, and pre-release wheels if a final sdist exists."""
        for name, releases in self.releases.items():
            has_final = any(not version.is_prerelease for version in releases)
            for version in self._list_wheel_versions(name) - releases.keys():
                if name in self.forced_projects or (version.is_prerelease and has_final):
                    yield f"{name}!={version}"

    def list_requirements(self) -> list[str]:
        """Return the requirements of the sdists that have been read."""
        return [line for sdist in self._metadata.values() for line in sdist.requires]

    def iter_release_requirements(self) -> Iterator[tuple[str, Version, list[str]]]:
        """Yield each release with its requirements, which are empty until uv selects it and it is read."""
        for name, releases in self.releases.items():
            for version in releases:
                yield name, version, self._metadata[name, version].requires if (name, version) in self._metadata else []

    def select_sdists(self, versions: dict[str, str]) -> dict[str, DistributionPackage]:
        """Return the sdist of each of `versions` that is a candidate."""
        files = {name: self.releases.get(name, {}).get(Version(version)) for name, version in versions.items()}
        return {name: file for name, file in files.items() if file}

    def read_metadata(self, versions: dict[str, str]) -> bool:
        """Download and read the sdists among `versions`. Return whether any had not been read before."""
        previous_count = len(self._metadata)
        for name, file in self.select_sdists(versions).items():
            self._metadata[name, Version(versions[name])] = self.indexes.read_sdist(file)
        return len(self._metadata) > previous_count
