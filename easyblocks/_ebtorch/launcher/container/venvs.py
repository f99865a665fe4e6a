"""Select and configure the user's virtual environments."""

import os

from ...model import command_table, files, loaded
from ...model.errors import CommandError
from ...model.invocation import Invocation
from ...model.settings import Settings
from ...model.user_directory import STAMP


def is_module_venv(settings: Settings, venv: str) -> bool:
    return loaded.is_venv_of(settings.root, settings.site_packages, venv)


def warn_if_outdated(settings: Settings, invocation: Invocation, user_base: str) -> None:
    """Warn if `user_base` or the venv was installed for another Python or torch. Compiled packages would then fail."""
    venv = invocation.venv or invocation.getenv("VIRTUAL_ENV")
    directories = [user_base, venv] if is_module_venv(settings, venv) else [user_base]
    for directory in directories:
        built_for = files.read_text_or_empty(f"{directory}/{STAMP}").strip()
        if built_for and built_for != settings.build:
            settings.warn(
                f"the packages in {directory} were installed for {built_for}, but the module now has {settings.build}. "
                f"Reinstall those that fail; 'rm {directory}/{STAMP}' ends this notice."
            )


def select_venv(settings: Settings, invocation: Invocation) -> str:
    """Return the venv to run in, or ''. Every command uses the active one, so that python, pip and scripts agree."""
    active_venv = invocation.getenv("VIRTUAL_ENV")
    if invocation.venv or not active_venv or is_module_venv(settings, active_venv):
        return invocation.venv or active_venv
    if command_table.has_flag(invocation.name, command_table.ALLOW_BROKEN_ENVIRONMENT):
        return ""
    for python in files.list_directory(f"{active_venv}/lib"):
        pth_file = f"{active_venv}/lib/{python}/site-packages/ebtorch.pth"
        if os.path.islink(pth_file):
            other_root = os.readlink(pth_file).rpartition("/lib/")[0]
            raise CommandError(
                f"the active venv {active_venv} belongs to the module in {other_root}. Load that one, or run "
                f"'deactivate'. 'copy-packages {active_venv}' installs its packages for this one."
            )
    return ""


def configure_venv(settings: Settings, invocation: Invocation, venv: str) -> None:
    """Point `venv` at the image's Python and our start-up hook. `python -m venv` links it only to this launcher."""
    if not os.access(venv, os.W_OK):
        return
    site_directory = f"{venv}/{settings.site_packages}"
    pth_file = f"{site_directory}/ebtorch.pth"
    home_line = f"home = {os.path.dirname(settings.python)}"
    try:
        if not os.path.exists(f"{venv}/{STAMP}"):
            files.write_text_atomically(f"{venv}/{STAMP}", f"{settings.build}\n")
        # Another tool has just created this venv. For a venv of an earlier release, the loaded modules are unknown.
        if not os.path.lexists(pth_file) and not loaded.read_from_venv(venv).base:
            loaded.write_to_venv(venv, invocation.getenv(loaded.VARIABLE))
        lines = files.read_text(f"{venv}/pyvenv.cfg").splitlines()
        if lines[:1] == [home_line] and os.path.exists(pth_file):
            return
        os.makedirs(site_directory, exist_ok=True)
        files.replace_symlink(pth_file, f"{settings.root}/{settings.site_packages}/ebtorch.pth")
        other_lines = [line for line in lines if line.partition("=")[0].strip() != "home"]
        files.write_text_atomically(f"{venv}/pyvenv.cfg", "\n".join([home_line, *other_lines, ""]))
    except OSError as error:
        raise CommandError(f"cannot update the venv {venv}: {error.strerror}. Check its quota.") from error
