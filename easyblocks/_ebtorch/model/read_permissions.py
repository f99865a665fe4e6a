"""Restrict a generated file to those who can read all of its inputs."""

import os
import stat
import struct

from .errors import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator

EVERYBODY = ("everybody", 0)
# The entry tags of a POSIX ACL, in the format of the extended attribute.
_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP = 2, 4, 8
_PRINCIPAL_TYPES = {_OWNING_GROUP: "group", _NAMED_GROUP: "group", _NAMED_USER: "user"}


def walk_paths(directory: str) -> "Iterator[str]":
    """Yield `directory` and every path below it."""
    yield directory
    for parent, subdirectories, files in os.walk(directory):
        yield from (os.path.join(parent, name) for name in subdirectories + files)


def _read_acl(path: str) -> "list[tuple[int, ...]]":
    """Return (tag, permissions, ID) for each entry. Without an ACL, the mode alone limits the owning group."""
    with suppress(OSError):
        attribute = os.getxattr(path, "system.posix_acl_access", follow_symlinks=False)
        return list(struct.iter_unpack("<HHI", attribute[4:]))
    return [(_OWNING_GROUP, 7, 0)]


def _get_readers(path: str, mode: int = 0) -> "set[tuple[str, int]]":
    """Return the users and groups, other than the owner, that can read `path`, or could if it had `mode`."""
    status = os.lstat(path)
    mode = mode or status.st_mode
    required = 0o5 if stat.S_ISDIR(status.st_mode) else 0o4
    can_read = {}
    for tag, permissions, identifier in _read_acl(path):
        if tag in _PRINCIPAL_TYPES:
            principal = _PRINCIPAL_TYPES[tag], status.st_gid if tag == _OWNING_GROUP else identifier
            # The mode's group bits are the ACL's mask.
            can_read[principal] = permissions & (mode >> 3) & required == required
    if mode & required == required and all(can_read.values()):
        return {EVERYBODY}
    return {principal for principal in can_read if can_read[principal]}


def restrict_permissions(file: str, sources: "Iterable[str]") -> str:
    """Remove the permissions for others and for the group from `file`, unless they can read all `sources`.

    Returns a source that the group cannot read, or ''.
    """
    group_readers = _get_readers(file, 0o640)
    mode, private_source = os.stat(file).st_mode, ""
    for path in sources:
        readers = _get_readers(path)
        if EVERYBODY not in readers:
            mode &= ~0o007
            if not group_readers <= readers:
                mode &= ~0o070
                private_source = path
                break
    os.chmod(file, stat.S_IMODE(mode))
    return private_source
