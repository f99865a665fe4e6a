"""Query the compatibility tables in data/*.tsv. A missing row means unknown."""

from __future__ import annotations

import csv
from functools import cache

from packaging.version import Version

from ...matrix.conditions import NameVersion
from ...matrix.loader import DATA_DIRECTORY

Row = dict[str, str]


@cache
def parse_release(version: str) -> tuple[int, ...]:
    """Return (major, minor, patch), padded with zeros."""
    return (*Version(version).release, 0, 0)[:3]


@cache
def _load_table(name: str) -> list[tuple[tuple[int, ...], Row]]:
    """Return (release, row) for each row of data/NAME.tsv."""
    with (DATA_DIRECTORY / f"{name}.tsv").open(encoding="utf-8", newline="") as stream:
        return [(parse_release(row["version"]), row) for row in csv.DictReader(stream, delimiter="\t")]


@cache
def find_version_row(table: str, version: str) -> Row | None:
    """Return the last row that has the same minor release as `version` and is not newer."""
    requested = parse_release(version)
    rows = [row for release, row in _load_table(table) if release[:2] == requested[:2] and release <= requested]
    return rows[-1] if rows else None


@cache
def find_build_row(pytorch: str) -> Row | None:
    """Return the build requirements of the newest release up to `pytorch`. Later releases need at least as much."""
    requested = parse_release(pytorch)
    return next((row for release, row in reversed(_load_table("pytorch-builds")) if release <= requested), None)


@cache
def find_wheel_row(pytorch: str) -> Row | None:
    """Return the wheel indexes and the torchvision and torchaudio versions of exactly this release."""
    return next((row for release, row in _load_table("pytorch-wheels") if release == parse_release(pytorch)), None)


def find_index_family(accelerator: str) -> Row | None:
    """Return the name pattern of an accelerator's wheel indexes, and the first release known to have one."""
    return next((row for _, row in _load_table("wheel-indexes") if row["accelerator"] == accelerator), None)


def get_wheel_index_name(pytorch: str, accelerator: NameVersion) -> str:
    """Return the name of the official wheel index. ROCm 5.6.1 uses rocm5.6, and ROCm 6.2 may use rocm6.2.4."""
    family = find_index_family(accelerator.name)
    if not family or not accelerator.version:
        return accelerator.name
    major, minor, _ = parse_release(accelerator.version)
    name = family["index"].format(major=major, minor=minor)
    indexes = (find_wheel_row(pytorch) or {}).get("indexes", "").split(",")
    return next((index for index in indexes if index.startswith(f"{name}.")), name)
