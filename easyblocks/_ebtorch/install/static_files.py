"""The static files that run in the container or go into an installation."""

from __future__ import annotations

import shutil
from pathlib import Path

FILES_DIRECTORY = Path(__file__).resolve().parent / "files"
PACKAGE_DIRECTORY = FILES_DIRECTORY.parents[1]


def copy_package(target: Path) -> None:
    """Copy the code that runs on a node to the package `_ebtorch` in `target`."""
    for subpackage in "model", "distributed", "launcher", "startup", "diagnostics", "user_packages", "commands":
        copy_file_contents(PACKAGE_DIRECTORY / subpackage, target / "_ebtorch" / subpackage, "*.py")
    for path in PACKAGE_DIRECTORY.glob("*.py"):
        shutil.copyfile(path, target / "_ebtorch" / path.name)


def copy_probe(target: Path) -> None:
    """Copy the scripts that inspect an image, with the package that they import."""
    copy_static_directory("probe", target)
    copy_package(target)


def copy_static_directory(name: str, target: Path) -> None:
    """Copy the directory files/`name` to `target`."""
    copy_file_contents(FILES_DIRECTORY / name, target)


def copy_file_contents(source: Path, target: Path, pattern: str = "*") -> None:
    """Copy the files that match `pattern` without their modes, because the plugin may be installed read-only."""
    for path in source.rglob(pattern):
        if path.is_file() and path.suffix != ".pyc":
            destination = target / path.relative_to(source)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)
