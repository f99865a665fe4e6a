"""A file that is derived from other files is never more readable than they are."""

import os
import struct

import pytest
from easybuild.easyblocks.generic._ebtorch.model import read_permissions


def encode_acl(*entries):
    """Encode (tag, permissions, ID) entries. The tags are 1 (owner), 2 (user), 4 (group), 16 (mask), 32 (other)."""
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "gid", "expected_mode"),
    [
        (0o755, 0o644, 0, 0o644),
        (0o700, 0o644, 0, 0o600),
        (0o711, 0o644, 0, 0o600),
        (0o755, 0o640, 0, 0o640),
        (0o755, 0o640, 5, 0o600),
        (0o755, 0o604, 0, 0o600),
        (0o755, 0o644, 5, 0o644),
    ],
)
def test_mode_is_restricted_to_the_readers_of_the_sources(tmp_path, directory_mode, file_mode, gid, expected_mode):
    lib, image = tmp_path / "lib", tmp_path / "pack"
    lib.mkdir()
    for path, mode in (image, 0o644), (lib / "file", file_mode), (lib, directory_mode):
        path.touch()
        path.chmod(mode)
    os.chown(lib / "file", -1, gid or os.getegid())
    (lib / "link").symlink_to("nowhere")
    result = read_permissions.restrict_permissions(str(image), read_permissions.walk_paths(str(lib)))
    assert bool(result) == (expected_mode == 0o600)
    assert image.stat().st_mode & 0o777 == expected_mode


def test_reader_listed_only_in_the_images_acl_loses_access(tmp_path):
    source, image = tmp_path / "source", tmp_path / "pack"
    for path in source, image:
        path.touch(0o640)
    acl = encode_acl((1, 6, -1), (2, 4, 1234), (4, 4, -1), (16, 4, -1), (32, 0, -1))
    os.setxattr(image, "system.posix_acl_access", acl)
    assert read_permissions.restrict_permissions(str(image), [str(source)]) and image.stat().st_mode & 0o777 == 0o600
    for path in source, image:
        os.setxattr(path, "system.posix_acl_access", acl)
    assert (
        not read_permissions.restrict_permissions(str(image), [str(source)]) and image.stat().st_mode & 0o777 == 0o640
    )
