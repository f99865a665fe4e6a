"""Write a wheel that has metadata and little or no code."""

import os
import zipfile
from typing import Iterable, Mapping, Optional

from . import files


def write_stub_wheel(
    directory: str,
    name: str,
    version: str,
    *,
    metadata_lines: Iterable[str] = (),
    entry_points: str = "",
    extra_files: Optional[Mapping[str, str]] = None,
) -> str:
    """Write a pure-Python wheel into `directory`, atomically, and return its path.

    `metadata_lines` are added to METADATA. `extra_files` maps paths in site-packages to their text.
    The same arguments give the same bytes, because a user's uv.lock holds the wheel's hash.
    """
    stem = f"{name.replace('-', '_')}-{version}"
    dist_info = f"{stem}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata_lines]
    members = {
        f"{dist_info}/METADATA": "\n".join(metadata) + "\n",
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{dist_info}/entry_points.txt": entry_points,
        **(extra_files or {}),
    }
    members[f"{dist_info}/RECORD"] = "".join(f"{member},,\n" for member in [*members, f"{dist_info}/RECORD"])
    path = os.path.join(directory, f"{stem}-py3-none-any.whl")
    with files.atomic_replace(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for member, text in members.items():
            # A bare ZipInfo has a constant timestamp.
            archive.writestr(zipfile.ZipInfo(member), text)
    return path
