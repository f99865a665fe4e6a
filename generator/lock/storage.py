"""The lock file's format: one loader for the files of every release, and one serializer."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile, strip_credentials

from ..errors import InputError, SourceLocation
from ..matrix.loader import DEFAULT_MATRIX, Matrix
from ..planning.lock_entry import LockEntry

FORMAT = 1
DIGEST_PATTERN = r"sha256:[0-9a-f]{64}"
_SUFFIX = ".lock.json"
# The field of LockEntry for each stored key.
_FIELD_NAMES = {
    "images": "images",
    "wheels": "wheels",
    "build_wheels": "build_wheels",
    "asked": "inputs",
    "needed_by": "needed_by",
    "absent": "missing_requirement",
}


@dataclass(frozen=True)
class StoredLocks:
    """The lock files of a matrix and of the files that it extends, as they were read."""

    path: Path  # of the matrix's own lock
    content: bytes | None  # of that file, if it exists
    update_command: str
    inherited_entries: Mapping[str, LockEntry]
    entries: Mapping[str, LockEntry]  # by module name; the later file wins, as for settings
    entry_paths: Mapping[str, Path]  # the file that each of `entries` comes from


class _DuplicateKeyError(Exception):
    pass


def load_locks(matrix: Matrix) -> StoredLocks:
    """Read each lock file of `matrix` once. Raise InputError for an invalid one."""
    own_path = matrix.path.with_suffix(_SUFFIX)
    inherited_entries: dict[str, LockEntry] = {}
    entry_paths: dict[str, Path] = {}
    for path in _find_inherited_paths(matrix, own_path):
        entries = parse_lock(path.read_bytes(), path)
        inherited_entries |= entries
        entry_paths |= dict.fromkeys(entries, path)
    content = own_path.read_bytes() if own_path.exists() else None
    own_entries = {} if content is None else parse_lock(content, own_path)
    entry_paths |= dict.fromkeys(own_entries, own_path)
    command = "ebtorch lock"
    if matrix.path != DEFAULT_MATRIX:
        command += f" --matrix {shlex.quote(str(matrix.path))}"
    return StoredLocks(own_path, content, command, inherited_entries, inherited_entries | own_entries, entry_paths)


def _find_inherited_paths(matrix: Matrix, own_path: Path) -> list[Path]:
    """Return the other locks that exist. A matrix file that is a symlink also has the lock beside its target."""
    candidates = [name.with_suffix(_SUFFIX) for file in matrix.files for name in (file.resolve(), file)]
    paths_by_target = {path.resolve(): path for path in candidates if path.exists()}
    paths_by_target.pop(own_path.resolve(), None)
    return list(paths_by_target.values())


def serialize_lock(entries: Mapping[str, LockEntry]) -> bytes:
    document = {"format": FORMAT, "modules": {name: _serialize_entry(entry) for name, entry in entries.items()}}
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def _serialize_entry(entry: LockEntry) -> dict[str, Any]:
    stored, defaults = dict(entry.unknown_keys), LockEntry()
    for key, field_name in _FIELD_NAMES.items():
        if getattr(entry, field_name) != getattr(defaults, field_name):
            stored[key] = getattr(entry, field_name)
    return stored


def parse_lock(content: bytes, path: Path) -> dict[str, LockEntry]:
    """Return the entries by module name. `path` is for error messages."""
    advice = "Restore it, or delete it and run 'ebtorch lock'"
    entries = {}
    try:
        document = json.loads(content, object_pairs_hook=_build_unique_dict)
        if document["format"] != FORMAT:
            raise InputError(f"this lock has format {document['format']}; upgrade ebtorch", path)
        for name, stored in document["modules"].items():
            if not _is_valid_entry(stored):
                raise InputError(f"the entry for {name} is damaged. {advice}", path)
            entries[name] = _parse_entry(stored)
            for arch, urls in entries[name].wheels.items():
                _build_unique_dict([(f"{LockedFile.from_url(url).project} in {name} for {arch}", None) for url in urls])
    except _DuplicateKeyError as error:
        raise InputError(f"this lock has {error} twice, as after a bad merge. {advice}", path) from None
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {error.msg}. {advice}", SourceLocation(path, error.lineno)) from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(f"this is not a lock of ebtorch. {advice}", path) from None
    return entries


def _parse_entry(stored: dict[str, Any]) -> LockEntry:
    fields = {field_name: stored[key] for key, field_name in _FIELD_NAMES.items() if key in stored}
    # An earlier release stored the token in an index URL's path.
    fields["inputs"] = json.loads(strip_credentials(json.dumps(fields.get("inputs", {}))))
    return LockEntry(**fields, unknown_keys={key: value for key, value in stored.items() if key not in _FIELD_NAMES})


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise _DuplicateKeyError(key)
        values[key] = value
    return values


def _is_valid_entry(stored: dict[str, Any]) -> bool:
    try:
        for urls in (*stored.get("wheels", {}).values(), *stored.get("build_wheels", {}).values()):
            for url in urls:
                LockedFile.from_url(url)
    except ValueError:
        return False
    checks = [(DIGEST_PATTERN, digest) for digest in stored.get("images", {}).values()]
    checks.append((".*", stored.get("absent", "")))
    checks += [(r"[\w.-]+", name) for names in stored.get("needed_by", {}).values() for name in names]
    if not all(re.fullmatch(pattern, value) for pattern, value in checks):
        return False
    return bool(stored.get("asked", {}).keys()) == ("wheels" in stored)
