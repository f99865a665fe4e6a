"""The files that a revision was built from, other than its easyconfig, and whether they have changed since."""

import hashlib
import os
from typing import NamedTuple


class InputFile(NamedTuple):
    # Relative to the easyconfig's directory if the file was inside it, and otherwise absolute.
    name: str
    path: str
    size: int
    # The mtime, in nanoseconds.
    modified: int
    sha256: str

    @classmethod
    def from_path(cls, path: str, easyconfig: str, sha256: str = "") -> "InputFile":
        status = os.stat(path)
        relative_path = os.path.relpath(path, os.path.dirname(easyconfig))
        name = path if relative_path.startswith("../") else relative_path
        return cls(name, path, status.st_size, status.st_mtime_ns, sha256 or _compute_sha256(path))

    def has_changed(self, easyconfig_directory: str) -> bool:
        """Like eb, prefer the file in `easyconfig_directory`. A file that has been deleted counts as unchanged."""
        path = next(filter(os.path.isfile, [os.path.join(easyconfig_directory, self.name), self.path]), "")
        if not path:
            return False
        status = os.stat(path)
        if status.st_size != self.size:
            return True
        return status.st_mtime_ns != self.modified and _compute_sha256(path) != self.sha256


def _compute_sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()
