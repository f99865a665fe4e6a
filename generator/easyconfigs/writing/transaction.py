"""Write generated files as a transaction: change all of them or none, and never a manually edited file."""

from __future__ import annotations

import contextlib
import difflib
import os
import signal
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from easybuild.easyblocks.generic._ebtorch.model.files import atomic_replace
from easybuild.easyblocks.generic._ebtorch.model.urls import redact_credentials

from ...errors import InputError
from ..rendering import fingerprints


class Change(NamedTuple):
    path: Path
    old: bytes | None  # None if the file does not exist
    new: bytes | None  # None to remove the file
    is_generated: bool = True  # False if the existing file was written or edited manually
    mode: int = 0o666  # the maximum permissions of the new file

    @property
    def verb(self) -> str:
        if self.old is None:
            return "create"
        return "remove" if self.new is None else "update"

    def format_diff(self) -> str:
        """Return a unified diff, with credentials redacted."""
        old, new = ((content or b"").decode(errors="replace").splitlines(True) for content in (self.old, self.new))
        return str(redact_credentials("".join(difflib.unified_diff(old, new, str(self.path), str(self.path)))))


def compare_files(
    expected: Mapping[Path, bytes], stale_candidates: Iterable[Path] = (), copies: Collection[Path] = ()
) -> Iterator[Change]:
    """Yield a change for each file that differs from `expected`, and a removal for each stale generated file.

    `copies` are generated files that cannot contain a fingerprint.
    """
    for path in dict.fromkeys([*expected, *stale_candidates]):
        new = expected.get(path)
        if not os.path.lexists(path):
            yield Change(path, None, new)
            continue
        old = path.read_bytes() if path.is_file() else b""
        if old != new and (new is not None or path in copies or fingerprints.has_fingerprint(old)):
            is_generated = not path.is_symlink() and (path in copies or fingerprints.is_unmodified(old))
            yield Change(path, old, new, is_generated)


def apply_changes(changes: Collection[Change]) -> None:
    """Apply all `changes`, and roll back on an exception or a signal."""
    edited_paths = [str(change.path) for change in changes if not change.is_generated]
    if edited_paths:
        raise InputError(
            "nothing was written, because these files were written or edited by hand. "
            "Move them away, or put the change into the matrix and delete them:\n  " + "\n  ".join(edited_paths)
        )
    changes_to_roll_back: Collection[Change] = ()
    # SIGTERM from a time limit and SIGHUP from a closed terminal must roll back as SIGINT does.
    signals = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in signals:
            signal.signal(number, signal.default_int_handler)
        # Everything that can fail for lack of disk space or permissions happens before the first rename.
        for directory in {change.path.parent for change in changes}:
            directory.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as pending_renames:
            # The stack unwinds in reverse, so the files are renamed in the order of `changes`.
            for change in reversed(list(changes)):
                if change.new is not None:
                    temporary_path = pending_renames.enter_context(atomic_replace(change.path))
                    _write_temporary_file(temporary_path, change, change.new)
            changes_to_roll_back = changes
        for change in changes:
            if change.new is None:
                change.path.unlink()
    except BaseException:
        for change in changes_to_roll_back:
            with contextlib.suppress(OSError):
                _roll_back_change(change)
        raise
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


def _write_temporary_file(temporary_path: str, change: Change, content: bytes) -> None:
    """Create `temporary_path` with no more group and other permissions than the file that it replaces."""
    mode = change.mode
    with contextlib.suppress(FileNotFoundError):
        mode &= change.path.stat().st_mode | 0o600
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def _roll_back_change(change: Change) -> None:
    if change.old is None:
        change.path.unlink()
    elif not change.path.exists() or change.path.read_bytes() != change.old:
        with atomic_replace(change.path) as temporary_path:
            _write_temporary_file(temporary_path, change, change.old)
