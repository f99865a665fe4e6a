"""Make pip install to the user's directory for a wheel cell's build of torch."""

import os
import site
import sys

from . import _find_spec_with_patch, search_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class PipImportHook:
    """Configures pip when it imports one of its commands. Other programs pay only for this comparison."""

    def find_spec(self, name: str, path: "Any" = None, *_: object) -> "Any":
        if not name.startswith("pip._internal.commands."):
            return None
        import sysconfig

        # sysconfig reads only PYTHONUSERBASE, which child processes would take for the user's own setting.
        sysconfig.get_config_vars()["userbase"] = site.getuserbase()
        if not name.endswith(".install"):
            return None
        # A package there may have been built for another torch, so it must not satisfy a requirement.
        shared_site = search_path.get_site_directory(os.path.expanduser("~/.local"))
        if "install" in sys.argv and shared_site in sys.path:
            sys.path.remove(shared_site)
        return _find_spec_with_patch(_default_to_user_install, name, path) if sys.prefix == sys.base_prefix else None


def _default_to_user_install(install_module: "Any") -> None:
    """Otherwise a maintainer's pip would write into the Python module, which all users share."""
    is_writable = install_module.site_packages_writable
    install_module.site_packages_writable = lambda root, isolated: bool(root) and is_writable(root, isolated)
