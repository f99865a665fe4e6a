"""save-caches: keep a node's kernel caches between jobs, in one archive on the shared file system."""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from ...model import locks


def save_archive(directory: Path, archive: Path) -> None:
    """Merge the caches in `directory` into the zip file `archive`."""
    files = [path for path in sorted(directory.rglob("*")) if path.is_file()]
    if not files:
        sys.exit(f"save-caches: {directory} is empty. Run it on a node that has compiled kernels, in the same job.")
    # Never overwrite an unrelated file of the user's.
    if archive.exists() and not zipfile.is_zipfile(archive):
        sys.exit(f"save-caches: {archive} is no cache archive. Remove it, or change EBTORCH_CACHE_ARCHIVE.")
    with tempfile.TemporaryDirectory(prefix=f".{archive.name}.", dir=archive.parent) as scratch:
        with zipfile.ZipFile(f"{scratch}/new", "w", strict_timestamps=False) as new:
            for path in files:
                new.write(path, path.relative_to(directory))
            # Another job or node may have saved kernels that this one lacks.
            if archive.exists():
                with zipfile.ZipFile(archive) as old:
                    for name in sorted(set(old.namelist()) - set(new.namelist())):
                        new.writestr(name, old.read(name))
        os.replace(f"{scratch}/new", archive)


def restore_archive(directory: Path, archive: Path) -> None:
    """Extract `archive` to `directory` atomically. One of a node's ranks does so while the others wait."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    locks.acquire_lock(os.open(directory.with_name(".lock"), os.O_RDWR | os.O_CREAT, 0o600))
    if directory.exists():
        return
    staging = Path(tempfile.mkdtemp(dir=directory.parent))
    try:
        with zipfile.ZipFile(archive) as file:
            file.extractall(staging)
        for index in staging.rglob("__grp__*.json"):
            _relocate_triton_index(index, directory / index.parent.relative_to(staging))
    except Exception as error:
        # A job without a warm cache is only slower, and the first job has no archive.
        if archive.exists():
            print(f"Cannot unpack {archive} (EBTORCH_CACHE_ARCHIVE), so caches start empty: {error}", file=sys.stderr)
        shutil.rmtree(staging)
        directory.mkdir()
    else:
        staging.rename(directory)


def _relocate_triton_index(index: Path, directory: Path) -> None:
    """Triton lists a kernel's files by absolute path, and recompiles the kernel if they are missing."""
    group = json.loads(index.read_text())
    if isinstance(group.get("child_paths"), dict):
        group["child_paths"] = {name: str(directory / Path(path).name) for name, path in group["child_paths"].items()}
        index.write_text(json.dumps(group))


def run() -> None:
    """Save this node's compiled kernels for later jobs, in the file that EBTORCH_CACHE_ARCHIVE names."""
    main("save")


def main(action: str) -> None:
    directory, archive = os.environ.get("EBTORCH_CACHE_DIR"), os.environ.get("EBTORCH_CACHE_ARCHIVE")
    if not directory or not archive:
        sys.exit("save-caches takes no arguments. Set EBTORCH_CACHE_ARCHIVE to a file, at the start of the job.")
    function = {"save": save_archive, "restore": restore_archive}[action]
    try:
        function(Path(directory), Path(archive))
    except OSError as error:
        sys.exit(f"Cannot {action} the caches in {archive} (EBTORCH_CACHE_ARCHIVE): {error}")
