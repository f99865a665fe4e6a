"""Redact passwords and tokens in installed files. EasyBuild installs its log and the easyconfig too."""

from __future__ import annotations

import atexit
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..model.files import write_text_atomically
from ..model.urls import REDACTED, find_secrets, redact_credentials


def redact_files(paths: Iterable[Path], sensitive_text: str = "") -> None:
    """Redact the credentials in the files' URLs, and other occurrences of the secrets in `sensitive_text`."""
    secrets, unambiguous = find_secrets(sensitive_text) - {""}, _find_unambiguous_secrets(sensitive_text)
    for path in [path for path in paths if path.is_file()]:
        original = os.fsdecode(path.read_bytes())
        redacted = redact_credentials(original)
        for secret in sorted(secrets, key=len, reverse=True):
            if secret in unambiguous:
                redacted = redacted.replace(secret, REDACTED)
            else:
                # An easyconfig may assemble a URL from its local variables.
                redacted = re.sub(
                    rf"(\blocal_\w+ *= *['\"](\S*:)?){re.escape(secret)}(?=['\"])", rf"\1{REDACTED}", redacted
                )
        if redacted != original:
            _replace_file(path, redacted)


def _find_unambiguous_secrets(text: str) -> set[str]:
    """Return the secrets in `text` that cannot also be ordinary text, such as a package name or a user name."""
    return {
        secret
        for secret in find_secrets(text)
        if (f":{secret}@" in text and len(secret) >= 8 and not secret.isalpha())
        or (len(secret) >= 16 and re.search(r"\d|[a-z][A-Z]", secret))
    }


def redact_files_at_exit(paths: Iterator[Path], sensitive_text: str) -> None:
    """Iterate `paths` only at exit, because EasyBuild writes its files after the easyblock's last call."""
    atexit.register(redact_files, paths, sensitive_text)


def keep_private_until_exit(directory: Path, sensitive_text: str) -> None:
    """Make `directory` readable only by its owner until it has been redacted at exit."""
    mode = directory.stat().st_mode

    def redact_and_restore_mode() -> None:
        redact_files(directory.rglob("*"), sensitive_text)
        directory.chmod(directory.stat().st_mode | mode & 0o055)

    directory.chmod(mode & ~0o055)
    atexit.register(redact_and_restore_mode)


def _replace_file(path: Path, text: str) -> None:
    """Replace `path` by renaming, because conda's files are hard links into its cache.

    --read-only-installdir may have made the parent directory read-only.
    """
    mode = path.parent.stat().st_mode
    if mode & stat.S_IWUSR:
        write_text_atomically(path, text)
    else:
        path.parent.chmod(mode | stat.S_IWUSR)
        write_text_atomically(path, text)
        path.parent.chmod(mode)
