"""List the packages in a directory tree. Usage, in an image: package_scan.py OUTPUT DIRECTORY...

It may therefore use only the standard library of Python 3.8.
"""

from __future__ import annotations

import email.parser
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_RPM_FIELDS = "%{NAME} %|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE} %{ARCH} %{SOURCERPM}\n"
_RPM_DATABASES = ("var/lib/rpm", "usr/lib/sysimage/rpm")


class PackageScan:
    """The attributes are the keys of contents.json.

    Each of `packages` has a `type`, `name` and `version`. `gaps` has a warning for each source that is unreadable.
    """

    def __init__(self) -> None:
        self.system: dict[str, str] = {}
        self.packages: list[dict[str, str]] = []
        self.gaps: list[str] = []

    def add_system_packages(self, root: Path) -> None:
        release = next(filter(Path.is_file, (root / "etc/os-release", root / "usr/lib/os-release")), None)
        values = dict(re.findall(r"(?m)^(ID|VERSION_ID)=['\"]?([^'\"\s]*)", _read_text(release) if release else ""))
        self.system = {"name": values.get("ID", "linux"), "version": values.get("VERSION_ID", "")}
        # An image without dpkg may keep one file for each package.
        status_files = [*root.glob("var/lib/dpkg/status"), *root.glob("var/lib/dpkg/status.d/*")]
        for path in status_files:
            self.packages += _read_dpkg_status(path)
        databases = [root / name for name in _RPM_DATABASES if any((root / name).glob("*"))]
        if databases:
            self._add_rpms(databases[0])
        elif not status_files:
            self.gaps.append("its image has no database of dpkg or rpm")

    def _add_rpms(self, database: Path) -> None:
        if not shutil.which("rpm"):
            self.gaps.append("its image has a database of rpm, but no rpm to read it")
            return
        command = ["rpm", "--dbpath", str(database), "--query", "--all", "--queryformat", _RPM_FIELDS]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode or "error:" in result.stderr:
            self.gaps.append(f"rpm cannot read its image's database ({' '.join(result.stderr.split()[-30:])})")
        for name, version, arch, source in re.findall(r"(?m)^(\S+) (\S+) (\S+) (\S+\.rpm|\(none\))$", result.stdout):
            if name != "gpg-pubkey":
                origin = {"source": source.rsplit("-", 2)[0], "source_file": source} if source != "(none)" else {}
                self.packages.append({"type": "rpm", "name": name, "version": version, "arch": arch, **origin})

    def add_environments(self, root: Path, container_path: str, excluded_paths: Sequence[str] = ()) -> None:
        """Add the Python and conda packages under `root`, and skip other file systems, which belong to the host."""
        # Without overlayfs, the container's root is not the image itself.
        device = (root / "usr" if (root / "usr").is_dir() else root).stat().st_dev
        for parent, subdirectories, files in os.walk(root):
            directory = Path(parent)
            location = os.path.normpath(os.path.join(container_path, os.path.relpath(parent, root)))
            for name in sorted(subdirectories + files):
                try:
                    if name.endswith((".dist-info", ".egg-info")) or name == "EGG-INFO":
                        self.packages += _read_python_package(directory / name, location)
                    elif directory.name == "conda-meta" and name.endswith(".json"):
                        self.packages.append(_read_conda_package(directory / name, os.path.dirname(location)))
                except (OSError, LookupError, TypeError, ValueError):
                    self.gaps.append(f"{location}/{name} cannot be read")
            paths = {name: os.path.join(parent, name) for name in sorted(subdirectories)}
            subdirectories[:] = [
                name for name, path in paths.items() if path not in excluded_paths and _should_descend(path, device)
            ]


def _should_descend(path: str, device: int) -> bool:
    if path.endswith(("/__pycache__", ".dist-info", ".egg-info")):
        return False
    try:
        return os.lstat(path).st_dev == device
    except OSError:  # Only a file system of the host raises this.
        return False


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _read_dpkg_status(path: Path) -> Iterator[dict[str, str]]:
    for stanza in _read_text(path).split("\n\n"):
        fields = dict(re.findall(r"(?m)^(Package|Version|Architecture|Source|Status): *(.*\S)", stanza))
        if "Version" in fields and not fields.get("Status", "").endswith(("config-files", "not-installed")):
            source = dict(zip(("source", "source_version"), re.findall(r"[^\s()]+", fields.get("Source", ""))))
            name, version, arch = fields["Package"], fields["Version"], fields.get("Architecture", "")
            yield {"type": "deb", "name": name, "version": version, "arch": arch, **source}


def _read_python_package(path: Path, location: str) -> Iterator[dict[str, str]]:
    # An interrupted uninstall can leave a directory without either file.
    for file in [file for file in (path / "METADATA", path / "PKG-INFO", path) if file.is_file()][:1]:
        fields = email.parser.HeaderParser().parsestr(_read_text(file).partition("\n\n")[0])
        if not (fields["Name"] and fields["Version"]):
            raise ValueError(file)
        name = re.sub(r"[-_.]+", "-", fields["Name"].strip()).lower()
        yield {"type": "pypi", "name": name, "version": fields["Version"].strip(), "path": location}


def _read_conda_package(path: Path, prefix: str) -> dict[str, str]:
    fields: Any = json.loads(path.read_bytes())
    subdir = fields.get("subdir") or ""
    # Keep only the channel's name, because its URL may contain credentials.
    parts = [part for part in (fields.get("channel") or "").split("/") if part not in ("", subdir)]
    channel = parts[-1].rpartition("@")[2] if parts else ""
    details = {"build": fields.get("build") or "", "channel": channel, "subdir": subdir, "path": prefix}
    return {"type": "conda", "name": fields["name"], "version": fields["version"], **details}


if __name__ == "__main__":
    scan = PackageScan()
    scan.add_system_packages(Path("/"))
    for argument in sys.argv[2:]:
        scan.add_environments(Path(argument), argument, excluded_paths=sys.argv[2:])
    Path(sys.argv[1]).write_text(json.dumps(vars(scan)))
