"""register-kernel: register the loaded modules as a Jupyter kernel."""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from .. import command_context
from ..model import loaded
from ..model.errors import CommandError
from ..model.layout import USER_SQUASHFS
from ..startup import running_python


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", metavar="DIR", help="register it for all users, in DIR/share/jupyter/kernels")
    parser.add_argument("--display-name", metavar="TEXT", help="its name in Jupyter (default: the modules' names)")


def run(prefix: str | None, display_name: str | None) -> None:
    """Register this module, or the active venv, as a Jupyter kernel. Installs ipykernel if it is missing."""
    modules = loaded.read_from_environment()
    title = command_context.get_manifest().module
    if running_python.in_user_venv():
        title += f" ({os.path.basename(sys.prefix)})"
    title = " + ".join([title, *sorted(map(os.path.basename, running_python.ADDONS))])
    name = re.sub(r"[^a-z0-9._]+", "-", title.lower()).strip("-")
    ipykernel = importlib.util.find_spec("ipykernel")
    if prefix:
        if not ipykernel or str(ipykernel.origin).startswith((f"{running_python.PACKAGES}/", f"{USER_SQUASHFS}/")):
            raise CommandError(
                "a kernel for all users needs ipykernel from the module, an add-on or a venv, and not from your own "
                "packages. Load an add-on that has it, and run 'pip uninstall ipykernel' if you have your own."
            )
        # Each user has their own packages.
        modules = modules.replace(user_dir="")
        os.umask(os.umask(0) & ~0o055)
    elif not ipykernel and subprocess.call([sys.executable, "-m", "pip", "install", "ipykernel"]):
        raise CommandError("the kernel needs ipykernel, which pip could not install.")
    kernels = Path(prefix, "share/jupyter/kernels") if prefix else Path(_get_jupyter_data_directory(), "kernels")
    if _is_for_another_environment(kernels / name / "kernel.json", modules.user_dir):
        location = sys.prefix if running_python.in_user_venv() else modules.user_dir or "your home"
        name += "-" + hashlib.sha256(os.fsencode(f"{sys.executable}:{modules.user_dir}")).hexdigest()[:8]
        title += f" in {location}"
    command = [sys.executable, "-m", "ipykernel", "install", f"--prefix={prefix}" if prefix else "--user"]
    command += ["--name", name, f"--display-name={display_name or title}"]
    for variable, value in modules.to_environment().items():
        command += ["--env", variable, value]
    if subprocess.call(command):
        raise CommandError("ipykernel could not write the kernel.")
    if prefix:
        # ipykernel copies the modes of its own files.
        for path in [kernels / name, *(kernels / name).iterdir()]:
            path.chmod(path.stat().st_mode | (0o555 if path.is_dir() else 0o444))


def _get_jupyter_data_directory() -> str:
    """Use a subprocess: this one's sys.path lacks the user site if pip has only just created it."""
    code = "from jupyter_core import paths; print(paths.jupyter_data_dir(), end='')"
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout


def _is_for_another_environment(kernel_file: Path, user_dir: str) -> bool:
    """Replacing such a kernel would run its notebooks with other packages."""
    try:
        kernel = json.loads(kernel_file.read_bytes())
        return (kernel["argv"][0], kernel.get("env", {}).get("EBTORCH_USER_DIR", "")) != (sys.executable, user_dir)
    except (FileNotFoundError, LookupError, ValueError):
        return False
