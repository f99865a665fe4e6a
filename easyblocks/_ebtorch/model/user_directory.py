"""A user's directory of packages for one module. docs/architecture.md lists its contents.

Its only state is the symlink to the SquashFS image, which changes atomically. After unpacking, the symlink points to an
empty image, because a loaded module may still have it among its binds.
"""

import os

from . import files
from .errors import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

LINK, EMPTY_SQUASHFS, SQUASHFS_PREFIX = "packages.sqsh", "empty.sqsh", "pack-"
# In this directory and in a venv: the Python and torch that the packages were installed for.
STAMP = "built-for"
# Has one subdirectory, named after the CPU architecture that has claimed the directory.
CLAIMS = ".architecture"


class UserDirectory:
    def __init__(self, path: str) -> None:
        self.path = path
        self.lib = f"{path}/lib"
        self.link = f"{path}/{LINK}"
        self.stamp = f"{path}/{STAMP}"
        self.architectures_directory = f"{path}/{CLAIMS}"
        self.usage_directory = f"{path}/.used"

    @classmethod
    def for_module(cls, base: str, module: str, architecture: str) -> "UserDirectory":
        """The first CPU architecture to use BASE/MODULE claims it. Any other gets BASE/MODULE@ARCHITECTURE.

        The footers of the module files apply the same rule, because a module tool cannot call Python.
        """
        default = cls(f"{base}/{module}")
        claims = files.list_directory(default.architectures_directory)
        return cls(f"{default.path}@{architecture}") if claims and architecture not in claims else default

    def get_squashfs_path(self) -> str:
        """Return the path of the image that holds the packages, or '' if they are not packed."""
        name = ""
        with suppress(OSError):
            name = os.readlink(self.link)
        return f"{self.path}/{name}" if name.startswith(SQUASHFS_PREFIX) else ""

    def describe_missing_squashfs(self) -> str:
        """Return an error message if the packages are packed but their image is missing, or ''."""
        squashfs_path = self.get_squashfs_path()
        if not squashfs_path or os.path.exists(squashfs_path):
            return ""
        return (
            f"the file that held your packed packages is gone from {self.path}; it may have been purged. "
            "Restore it from a backup, or run 'unmake-squashfs' and install the packages again."
        )

    def is_group_shared(self) -> bool:
        """Return whether the directory, or its nearest existing ancestor, is set-group-ID and group-writable."""
        path = self.path
        while not os.path.exists(path):
            path = os.path.dirname(path)
        return os.stat(path).st_mode & 0o2020 == 0o2020

    def record_usage(self, node: str, squashfs_path: str) -> None:
        """Record that a program outside any job uses this image, or the unpacked files if `squashfs_path` is ''.

        Only `node` itself can detect when the last such program has exited.
        """
        usage_file = f"{self.usage_directory}/{node}@{os.path.basename(squashfs_path)}"
        if not os.path.exists(usage_file):
            with suppress(OSError):
                with suppress(FileExistsError):
                    os.mkdir(self.usage_directory)
                    os.chmod(self.usage_directory, os.stat(self.path).st_mode)
                os.close(os.open(usage_file, os.O_WRONLY | os.O_CREAT, 0o666))

    def find_outdated_usage(self) -> "dict[str, str]":
        """Map each file from record_usage that refers to a previous copy of the packages to its node."""
        current_image = os.path.basename(self.get_squashfs_path())
        nodes = {}
        for name in files.list_directory(self.usage_directory):
            node, _, image = name.rpartition("@")
            if image != current_image:
                nodes[f"{self.usage_directory}/{name}"] = node
        return nodes

    def acquire_lock(self, architecture: str, warn: "Callable[[str], object]") -> bool:
        """Create the directory, and lock it until this process exits. Returns False if the file system has no locks."""
        from . import locks

        # Each member of the group may change what another has installed.
        if self.is_group_shared():
            os.umask(os.umask(0) & ~0o070)
        if not os.path.exists(self.path):
            os.makedirs(f"{self.architectures_directory}/{architecture}", exist_ok=True)
        message = f"waiting for another pip, make-squashfs or unmake-squashfs that is changing {self.path}..."
        lock_fd = os.open(f"{self.path}/.lock", os.O_RDWR | os.O_CREAT, 0o666)
        return locks.acquire_lock(lock_fd, before_waiting=lambda: warn(message))
