"""Resolve the add-ons (PyTorchLayer modules) whose installations EBTORCH_ADDONS lists, in order of precedence."""

import os

from ...model import addon_settings, command_table, files, loaded
from ...model.errors import CommandError
from ...model.invocation import Invocation
from ...model.layout import SQUASHFS_BIND_OPTIONS
from ...model.settings import Settings


def _select_revision(settings: Settings, root: str, env: "dict[str, str]") -> str:
    """Return the add-on's revision that the job uses on another node, or that the shell has loaded, or `current`."""
    revisions = [value for name, value in env.items() if name.startswith("EBTORCH_MODULE_REVISION_")]
    revisions += loaded.read_inherited(env).get_addons_for_base(settings.root)
    matches = [path for path in revisions if path.startswith(root + "/")]
    if not matches:
        matches = [path for path in revisions if files.is_same_file(path.rpartition("/revisions/")[0], root)]
    return matches[-1] if matches else f"{root}/current"


def _report_unusable_addon(settings: Settings, invocation: Invocation, root: str, message: str) -> None:
    """Raise CommandError, because Python would import the base's versions of the add-on's packages.

    A command that diagnoses or repairs this gets only a warning.
    """
    venv_addons = loaded.read_from_venv(invocation.venv or invocation.getenv("VIRTUAL_ENV")).addons
    if root in map(loaded.get_installation_root, venv_addons):
        message += " A venv forgets it if you run 'deactivate' and repeat its 'python -m venv'."
    else:
        message += " To go on without it, unload it."
    if not command_table.has_flag(invocation.name, command_table.ALLOW_BROKEN_ENVIRONMENT):
        raise CommandError(message)
    settings.warn(message)


def resolve_addons(settings: Settings, invocation: Invocation) -> "tuple[list[str], list[str], list[str]]":
    """Return the mount points, the command directories and the binds of the usable add-ons."""
    mount_points: list[str] = []
    command_directories, binds = [], []
    for root in loaded.get_addon_roots(invocation.env):
        revision = _select_revision(settings, root, invocation.env)
        addon = addon_settings.load_addon_settings(revision)
        if not addon:
            _report_unusable_addon(settings, invocation, root, f"the add-on in {root} is gone.")
        elif addon.mount in mount_points:
            continue
        elif addon.base != settings.root and not files.is_same_file(addon.base, settings.root):
            # The add-on belongs to the loaded module, and this command to another.
            continue
        elif addon.build != settings.build:
            message = f"{addon.module} was built for {addon.build}, but this module now has {settings.build}."
            _report_unusable_addon(settings, invocation, root, f"{message} Ask your site to rebuild it.")
        else:
            # `current` and a pruned revision are symlinks, whose targets may change.
            if os.path.islink(revision):
                revision = os.path.realpath(revision)
            mount_points.append(addon.mount)
            command_directories.append(f"{root}/bin")
            binds += [f"{revision}:{root}:ro", f"{revision}/layer.sqsh:{addon.mount}:{SQUASHFS_BIND_OPTIONS}"]
    return mount_points, command_directories, binds
