"""Synchronize the user's directory with a mounted SquashFS image. Each operation is safe to kill at any point."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path


def walk_bottom_up(directory: Path) -> Iterator[Path]:
    """Yield the relative path of everything in `directory`, and '.'. Each path precedes its parent."""

    def raise_error(error: OSError) -> None:
        raise error

    if directory.is_dir():
        for parent, subdirectories, files in os.walk(directory, topdown=False, onerror=raise_error):
            yield from (Path(parent, name).relative_to(directory) for name in files + subdirectories)
        yield Path()


def is_identical(path: Path, packed_path: Path) -> bool:
    """Compare type, mode and content. For directories, the entries and the owner's permissions are ignored."""
    try:
        mode, packed_mode = path.lstat().st_mode, packed_path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    if stat.S_ISDIR(mode):
        return mode | 0o700 == packed_mode | 0o700
    if mode != packed_mode:
        return False
    if stat.S_ISLNK(mode):
        return os.readlink(path) == os.readlink(packed_path)
    return not stat.S_ISREG(mode) or filecmp.cmp(path, packed_path, shallow=False)


def is_bytecode_cache(path: Path) -> bool:
    """Python writes these on import, and can regenerate them."""
    return path.name == "__pycache__" or (path.parent.name == "__pycache__" and path.suffix == ".pyc")


def find_differences(directory: Path, mount: Path) -> Iterator[Path]:
    """Yield the relative paths in `directory` that are missing or different in the image at `mount`."""
    for name in walk_bottom_up(directory):
        if not is_bytecode_cache(name) and not is_identical(directory / name, mount / name):
            yield name


def copy_missing_files(directory: Path, mount: Path, scratch: Path) -> None:
    """Copy to `directory` what only the image at `mount` has. Existing files are newer, and are kept."""
    names = list(walk_bottom_up(mount))
    temporary_path = scratch / "partial"
    for name in reversed(names):
        source, target = mount / name, directory / name
        if os.path.lexists(target):
            if target.name == "easy-install.pth":
                _merge_lines(source, target, temporary_path)
            elif source.is_dir() and is_identical(target, source):
                _set_mode(target, source.lstat().st_mode | 0o700)
        elif target.parent.is_dir():
            _copy_entry(source, temporary_path)
            if not is_identical(temporary_path, source):
                raise OSError(f"the copy of {target} differs from the packed one")
            temporary_path.rename(target)
    for name in names:
        if (mount / name).is_dir() and is_identical(directory / name, mount / name):
            _set_mode(directory / name, (mount / name).lstat().st_mode)


def remove_packed_files(directory: Path, mount: Path) -> None:
    """Remove from `directory` each file that is identical in the image at `mount`, and all bytecode caches."""
    for name in walk_bottom_up(directory):
        path = directory / name
        with contextlib.suppress(OSError):
            initial_stat = path.lstat()
            if not (is_bytecode_cache(name) or is_identical(path, mount / name)):
                continue
            if name != Path() and is_identical(path.parent, (mount / name).parent):
                _set_mode(path.parent, path.parent.lstat().st_mode | 0o700)
            if stat.S_ISDIR(initial_stat.st_mode):
                path.rmdir()
            # Another process may have modified it during the comparison.
            elif path.lstat().st_ctime_ns == initial_stat.st_ctime_ns:
                path.unlink()


def _copy_entry(source: Path, target: Path) -> None:
    mode = source.lstat().st_mode
    if stat.S_ISDIR(mode):
        target.mkdir()
        mode |= 0o700
    elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        shutil.copyfile(source, target, follow_symlinks=False)
    else:
        os.mknod(target, mode)
    # Bytecode is valid only while its source keeps the same mtime.
    os.utime(target, ns=(source.lstat().st_atime_ns, source.lstat().st_mtime_ns), follow_symlinks=False)
    _set_mode(target, mode)


def _set_mode(path: Path, mode: int) -> None:
    # Only the owner may call chmod, so a group member must skip a mode that is already correct.
    if not stat.S_ISLNK(mode) and path.lstat().st_mode != mode:
        path.chmod(stat.S_IMODE(mode))


def _merge_lines(source: Path, target: Path, temporary_path: Path) -> None:
    """setup.py lists all of a user's eggs in one file, and starts a new file while the old one is packed."""
    lines = target.read_bytes().splitlines()
    missing = [line for line in source.read_bytes().splitlines() if line not in lines]
    if missing:
        temporary_path.write_bytes(b"".join(line + b"\n" for line in missing + lines))
        shutil.copymode(target, temporary_path)
        temporary_path.rename(target)
