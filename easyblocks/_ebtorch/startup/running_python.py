"""The installation, add-ons and user directory of the running Python. Every start of Python imports this module."""

import os
import sys

from ..model.layout import DEFAULT_USER_BASE, USER_SQUASHFS
from . import search_path

ROOT = __file__.rsplit("/", 5)[0]
# The module's directory for this user, unless the user has set PYTHONUSERBASE.
PACKAGES = os.environ.get("PYTHONUSERBASE", "")
ADDONS = os.environ.get("_EBTORCH_ADDONS", "").split()
SITE = search_path.SITE_PACKAGES


def in_user_venv() -> bool:
    return sys.executable != ROOT + "/bin/python"


def is_native() -> bool:
    """Whether this copy belongs to PyTorch-tools."""
    return not os.path.exists(ROOT + "/pyvenv.cfg")


def installs_to_user_directory() -> bool:
    """Whether pip installs to the directory that a container module gives each user."""
    return not in_user_venv()


def uses_squashfs() -> bool:
    """Whether the user's SquashFS image is mounted, and no PYTHONUSERBASE of the user's replaces its directory."""
    return os.environ.get(DEFAULT_USER_BASE, PACKAGES) == PACKAGES and os.path.isdir(USER_SQUASHFS + "/lib")


def sees_system_packages() -> bool:
    with open(os.path.dirname(sys.executable) + "/../pyvenv.cfg", "rb") as config:
        return b"include-system-site-packages=true" in config.read().lower().replace(b" ", b"")
