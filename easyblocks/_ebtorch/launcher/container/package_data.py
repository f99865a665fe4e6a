"""Merge the share/ directories of all loaded prefixes, because packages expect their data in sys.prefix/share.

That path is a symlink to SCRATCH/share, which this module fills with symlinks.
"""

import os

from ...model import files
from ...model.errors import suppress
from ...model.invocation import Layers
from ...model.layout import SCRATCH
from ...model.settings import Settings
from .. import processes

# No package reads these, and they may have thousands of files.
NOT_MERGED = ("man", "doc", "info", "locale")


def get_jupyter_prefix(settings: Settings) -> str:
    """Return the prefix in the image or its layer that has Jupyter's data, or ''."""
    with suppress(OSError):
        return os.path.dirname(os.readlink(f"{settings.root}/etc"))
    return ""


def link_package_data(settings: Settings, layers: Layers) -> bool:
    """Create or update SCRATCH/share. Return False if the container has no SCRATCH."""
    symlink = f"{SCRATCH}/share"
    # Only the user's data can change while a container runs.
    if os.path.lexists(symlink) and not os.path.isdir(f"{layers.packages}/share"):
        return True
    if not os.path.isdir(SCRATCH):
        return False
    prefixes = [layers.packages, *(f"{addon}/env" for addon in layers.addons)]
    prefixes += [*(site.rsplit("/", 3)[0] for site in settings.venv_sites), get_jupyter_prefix(settings)]
    targets = plan_symlinks([f"{prefix}/share" for prefix in dict.fromkeys(prefixes) if prefix])
    directory = f"{symlink}-{processes.compute_digest(targets)}"
    if not files.is_same_file(symlink, directory):
        # Concurrent invocations create the same symlinks, and each publishes the directory only when it is complete.
        os.makedirs(directory, exist_ok=True)
        for name, target in targets.items():
            os.makedirs(os.path.dirname(f"{directory}/{name}"), exist_ok=True)
            with suppress(FileExistsError):
                os.symlink(target, f"{directory}/{name}")
        files.replace_symlink(symlink, directory)
    return True


def plan_symlinks(directories: "list[str]") -> "dict[str, str]":
    """Return the fewest symlinks that merge `directories`, as targets by relative path. Earlier ones have priority."""
    paths_by_name: dict[str, list[str]] = {}
    for directory in directories:
        for name in files.list_directory(directory):
            paths_by_name.setdefault(name, []).append(f"{directory}/{name}")
    targets = {}
    for name, paths in paths_by_name.items():
        if len(paths) > 1 and name not in NOT_MERGED and os.path.isdir(paths[0]):
            targets.update({f"{name}/{child}": path for child, path in plan_symlinks(paths).items()})
        else:
            targets[name] = paths[0]
    return targets
