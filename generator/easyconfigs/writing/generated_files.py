"""Compute the paths and contents of the files that a set of builds generates."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.model.urls import find_secrets

from ...errors import InputError
from ...patches.rules import compute_sha256
from ...planning.build import Build, check_total_output_size
from ..rendering import fingerprints, render
from . import transaction

# Cached, because easyconfigs have most of their lines in common.
_find_secrets_in_line = functools.lru_cache(maxsize=10_000)(find_secrets)
# A copied patch cannot contain a fingerprint, so this file lists the copies.
_COPIED_PATCHES_FILE = "copied-patches.sha256"


def get_patch_list_directory(output_directory: Path) -> Path:
    root = output_directory.parent if output_directory.name == "easyconfigs" else output_directory
    return root / "patches" / "lists"


def get_relative_path(directory: Path) -> Path:
    """Return `directory` relative to the working directory, which is also eb's.

    An easystack file must be identical in every clone, so it cannot contain absolute paths.
    """
    return Path(os.path.relpath(directory.resolve()))


def compute_changes(
    builds: Sequence[Build], directory: Path, *, easystack: Path | None, prune: bool
) -> list[transaction.Change]:
    """Return the changes that write `builds` to `directory`. `prune` also removes all other generated files."""
    list_directory = get_patch_list_directory(directory)
    files: dict[Path, bytes] = {}
    old_copies = _read_copied_patches(directory)
    copies = {} if prune else dict(old_copies)
    byte_count = 0
    for build in builds:
        byte_count += len(build.content) * len(build.names)
        check_total_output_size(byte_count, build.cell)
        files.update({directory / f"{name}.eb": build.content for name in build.names})
        if build.patches or build.cell.kind == "source":
            checksums = ((patch.name, patch.sha256) for patch in build.patches)
            files[list_directory / f"{build.name}.txt"] = _format_patch_list(checksums)
        for patch in build.patches:
            if patch.is_local:
                path = directory / patch.name
                if path not in files and patch.path.parent.resolve() != directory.resolve():
                    files[path] = patch.path.read_bytes()
                    copies[patch.name] = patch.sha256
        for library in build.derived_libraries:
            path = directory / f"{library.package.stem}.eb"
            content = fingerprints.add_fingerprint(render.render_easyconfig(library.parameters))
            if files.setdefault(path, content) != content:
                message = f"another cell needs a different {path.name}; give both the same 'pins' and 'checksums'"
                raise InputError(message, build.cell.location)
    if copies:
        files[directory / _COPIED_PATCHES_FILE] = _format_patch_list(sorted(copies.items()))
    if easystack:
        if not builds:
            raise InputError("there is no cell to put in the easystack file")
        text = render.render_template("easystack.yaml", builds=builds, directory=get_relative_path(directory))
        files[easystack] = fingerprints.add_fingerprint(text)

    copy_paths = [directory / name for name in old_copies]
    existing = [*directory.glob("*.eb"), *directory.glob(_COPIED_PATCHES_FILE), *list_directory.glob("*.txt")]
    stale_candidates = sorted([*existing, *copy_paths]) if prune else []
    return list(transaction.compare_files(files, stale_candidates, copy_paths))


def restrict_file_modes(
    matrix_files: Sequence[Path], changes: Sequence[transaction.Change]
) -> list[transaction.Change]:
    """Make each file with credentials or `pip_env` no more readable than the matrix files that contain either."""
    mode = 0o666
    for path in matrix_files:
        if _may_have_secrets(path.read_bytes()):
            mode &= path.stat().st_mode | 0o600
    return [change._replace(mode=mode) if _may_have_secrets(change.new or b"") else change for change in changes]


def _may_have_secrets(content: bytes) -> bool:
    text = content.decode(errors="replace").replace("\0", "")
    return "pip_env" in text.lower().replace("-", "_") or any(map(_find_secrets_in_line, text.split("\n")))


def _format_patch_list(checksums: Iterable[tuple[str, str]]) -> bytes:
    """Format pairs of file name and SHA-256 as sha256sum does."""
    return fingerprints.add_fingerprint("".join(f"{sha256}  {name}\n" for name, sha256 in checksums))


def _read_copied_patches(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each patch that an earlier run copied to `directory` and that is unmodified."""
    list_file = directory / _COPIED_PATCHES_FILE
    if not list_file.is_file() or not fingerprints.is_unmodified(list_file.read_bytes()):
        return {}
    entries = [line.split("  ", 1) for line in list_file.read_text(encoding="utf-8").splitlines()[1:]]
    paths = {path.name: path for path in directory.glob("*.patch") if path.is_file()}
    return {name: sha256 for sha256, name in entries if name in paths and compute_sha256(paths[name]) == sha256}
