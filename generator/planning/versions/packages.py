"""Compare the package versions of two sets of wheels."""

from __future__ import annotations

from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile


def get_wheel_versions(urls: list[str]) -> dict[str, str]:
    return {file.project: file.version for file in map(LockedFile.from_url, urls)}


def describe_version_changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Return 'NAME OLD -> NEW' for each project that was added, removed or changed."""
    return [
        f"{name} {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in sorted({*before, *after})
        if before.get(name) != after.get(name)
    ]
