"""The lock entry of one module. The planner reads it, and the package `lock` loads, updates and saves it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# For each architecture, the URLs of wheels and sdists, each with its SHA-256.
UrlsByArch = dict[str, list[str]]


@dataclass(frozen=True)
class LockEntry:
    """An empty entry in a matrix's own lock cancels the inherited one."""

    images: dict[str, str] = field(default_factory=dict)  # the digest of each image URI
    wheels: UrlsByArch = field(default_factory=dict)
    build_wheels: UrlsByArch = field(default_factory=dict)  # the build requirements of the sdists in `wheels`
    inputs: dict[str, Any] = field(default_factory=dict)  # everything that `wheels` was resolved from
    needed_by: dict[str, list[str]] | None = None  # for a wheel cell: the dependents of each package
    missing_requirement: str = ""  # for a wheel cell: the official wheel that its index lacks
    unknown_keys: dict[str, Any] = field(default_factory=dict)  # written back unchanged

    @property
    def is_empty(self) -> bool:
        return self == LockEntry()
