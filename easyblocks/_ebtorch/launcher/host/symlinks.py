"""Follow a path's symbolic links, because the container must see each location that they pass through."""

import os

from ...model.files import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .file_systems import HostFiles

# Linux's MAXSYMLINKS.
MAX_LINK_COUNT = 40


def list_redirections(
    path: str, working_directory: str, host_files: "HostFiles", roots: "list[str] | None" = None
) -> "list[str]":
    """Return the absolute path that `path` becomes after each symbolic link, and after its `..` components.

    With `roots`, only links below those directories are read, so no other file system is accessed.
    """
    redirections: list[str] = []
    # Source code, as in `python -c`, would cost a lookup for each slash.
    if "\n" in path:
        return redirections
    current, remaining = "/" if path.startswith("/") else working_directory, path.split("/")
    # The links in /proc depend on the process that reads them.
    while remaining and len(redirections) < MAX_LINK_COUNT and not is_within(current, "/proc"):
        parent, current = current, os.path.normpath(os.path.join(current, remaining.pop(0)))
        may_read = roots is None or any(is_within(current, root) for root in roots)
        target = host_files.read_link(current) if may_read else ""
        if target:
            current, remaining = "/" if target.startswith("/") else parent, target.split("/") + remaining
            redirections.append(os.path.normpath(os.path.join(current, *remaining)))
    if ".." in path.split("/"):
        redirections.append(os.path.normpath(os.path.join(current, *remaining)))
    return redirections
