"""Start-up of a Python that a program in the container has started. Data loaders start thousands, so skip the launcher.

In the container, bin/python is the script `#!INTERPRETER -X`. So the kernel starts the image's Python directly, and
passes the script's path as a harmless -X option. The launcher is needed only if the parent has changed the environment.
"""

import os
import sys

from ..model import files, loaded
from ..model.interpreter import get_launch_arguments
from ..model.layout import INTERPRETER


def relaunch_if_needed(root: str, site_packages: str, prefixes: "list[str]") -> None:
    """Return if this process already has the state that the launcher would give it. Otherwise, exec."""
    invoked_path = next((option for option in sys._xoptions if "/" in option), "")
    directory, env = os.path.dirname(invoked_path), os.environ
    is_module_python = directory in ("", f"{root}/bin", os.path.dirname(sys.executable))
    venv = "" if is_module_python else os.path.dirname(directory)
    selection = loaded.get_selection_key(loaded.add_venv_modules(env, root, venv) if venv else env)
    is_prepared = (
        env.get("_EBTORCH_INSIDE") == root and "_EBTORCH_COUNTED" not in env and selection == env.get("_EBTORCH_ASKED")
    )
    if is_prepared and is_module_python and env.get("VIRTUAL_ENV", "") in ("", *prefixes):
        sys.executable = f"{root}/bin/python"
        if invoked_path:
            del sys._xoptions[invoked_path]
            getattr(sys, "orig_argv", [])[:3] = [sys.executable]
        return
    if sys.flags.no_site:
        sys.exit(f"{invoked_path} was started with -S, and cannot take up its packages later. Leave out -S.")
    # /proc has the original values, which Python has not modified.
    arguments = files.read_text("/proc/self/cmdline").split("\0")[1:-1]
    entries = files.read_text("/proc/self/environ").split("\0")
    original_env = dict(entry.partition("=")[::2] for entry in entries if len(entry) > 1)
    python = os.readlink(f"{root}/{INTERPRETER}")
    is_adopted = files.read_text_or_empty(f"{venv}/pyvenv.cfg").startswith(f"home = {os.path.dirname(python)}\n")
    hook = f"{venv}/{site_packages}/ebtorch.pth"
    if is_prepared and is_adopted and invoked_path.startswith("/") and os.path.exists(hook):
        argv0, extra_env = get_launch_arguments(python, "{}.{}".format(*sys.version_info), f"{venv}/bin/python")
        os.execve(python, [argv0, *arguments[2:]], {**original_env, **extra_env})
    os.execve(f"{root}/libexec/entry", ["python", *arguments], original_env)
