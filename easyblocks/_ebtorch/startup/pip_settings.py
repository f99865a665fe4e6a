"""Give pip's options and configuration the meaning that they have with no container."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..model.compiling import HOST_CONFIG_FILES
from ..model.layout import HOST
from . import running_python

# The kernel's limit, MAXSYMLINKS.
_MAX_SYMLINKS = 40
# pip's own status_codes.VIRTUALENV_NOT_FOUND.
VIRTUALENV_NOT_FOUND = 3


def add_host_config_files(configuration: Any) -> None:
    """Make pip's `configuration` module read the host's global pip.conf, with precedence over the image's."""
    get_files = configuration.get_configuration_files

    def get_files_with_hosts() -> Any:
        return {
            kind: [*paths, *filter(None, map(find_host_path, HOST_CONFIG_FILES))] if kind == "global" else paths
            for kind, paths in get_files().items()
        }

    configuration.get_configuration_files = get_files_with_hosts


def find_host_path(path: str, host_root: str = HOST) -> str:
    """Return the container's path of the host's file `path`, or '' if there is none."""
    if not path.startswith("/") or path.startswith(("/dev/", "/proc/")):
        return ""
    for _ in range(_MAX_SYMLINKS):
        # The kernel would resolve an absolute symlink in the image.
        if not os.path.islink(host_root + path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(host_root + path))
    return host_root + path if os.path.exists(host_root + path) else ""


def relocate_paths(options: Any, host_root: str = HOST) -> None:
    """Replace the paths in `options` that the image shadows. The launcher cannot see those in a pip.conf."""
    for name in "cert", "client_cert":
        if path := find_host_path(getattr(options, name, None) or "", host_root):
            setattr(options, name, path)
    for name in "find_links", "constraints", "build_constraints", "requirements":
        if paths := getattr(options, name, None):
            paths = [path if os.path.exists(path) else find_host_path(path, host_root) or path for path in paths]
            setattr(options, name, paths)


def undo_venv_defaults(options: Any) -> None:
    """The installation is a venv to pip, but not to its user."""
    if running_python.in_user_venv():
        return
    if getattr(options, "src_dir", None) == os.path.join(sys.prefix, "src"):
        options.src_dir = os.path.abspath("src")
    if getattr(options, "local", False):
        options.local = False


def lacks_required_venv(command: Any, options: Any) -> bool:
    return bool(options.require_venv) and not command.ignore_require_venv and not running_python.in_user_venv()
