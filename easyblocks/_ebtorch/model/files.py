"""Read, compare and replace files. Every start imports this module, so it needs only `os`."""

import os

from .errors import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def read_text(path: str) -> str:
    """Return the file's content, decoded like a file name."""
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall())


def read_text_or_empty(path: str) -> str:
    with suppress(OSError):
        return read_text(path)
    return ""


def list_directory(directory: str) -> "list[str]":
    """Return the sorted names, or an empty list if `directory` cannot be read."""
    with suppress(OSError):
        return sorted(os.listdir(directory))
    return []


def is_same_file(path: str, other_path: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(path, other_path)
    return False


def is_executable(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def find_executable(name: str, search_path: str) -> str:
    """Return the first match on the colon-separated `search_path`, or ''."""
    paths = (f"{directory or '.'}/{name}" for directory in search_path.split(":"))
    return next(filter(is_executable, paths), "")


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or inside it. Symlinks are not resolved."""
    return (path + "/").startswith(directory.rstrip("/") + "/")


def to_filesystem_encoding(value: "Any") -> "Any":
    """Recursively convert UTF-8 strings to this Python's encoding of file names. Python 3.6 has no UTF-8 mode."""
    if isinstance(value, str):
        return os.fsdecode(value.encode("utf-8", "surrogateescape"))
    if isinstance(value, dict):
        return {to_filesystem_encoding(key): to_filesystem_encoding(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(to_filesystem_encoding, value))
    return value


class atomic_replace:
    """A context manager that yields a temporary path beside `path`, and renames it to `path` on success."""

    def __init__(self, path: "str | os.PathLike[str]") -> None:
        self.path = os.fspath(path)
        # Random, because pids repeat between nodes, and the target's name may already have the maximum length.
        self.temporary_path = os.path.join(os.path.dirname(self.path), f".new-{os.urandom(8).hex()}")

    def __enter__(self) -> str:
        return self.temporary_path

    def __exit__(self, exception_type: object, *_: object) -> None:
        try:
            if not exception_type:
                os.replace(self.temporary_path, self.path)
        finally:
            with suppress(OSError):
                os.unlink(self.temporary_path)


def write_text_atomically(path: "str | os.PathLike[str]", text: str) -> None:
    """A reader sees either the old text or the new one. An existing file keeps its mode."""
    with atomic_replace(path) as temporary_path, open(temporary_path, "wb") as file:
        with suppress(FileNotFoundError):
            os.chmod(temporary_path, os.stat(path).st_mode)
        file.write(os.fsencode(text))


def replace_symlink(path: "str | os.PathLike[str]", target: "str | os.PathLike[str]") -> None:
    """Point `path` at `target` atomically, unless it already does."""
    if not os.path.islink(path) or os.readlink(path) != os.fspath(target):
        with atomic_replace(path) as temporary_path:
            os.symlink(target, temporary_path)
