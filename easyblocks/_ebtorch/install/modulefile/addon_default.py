"""Make Environment Modules select an add-on's build for the loaded base. With Lmod, the module files do that."""

from __future__ import annotations

from pathlib import Path

from easybuild.tools.build_log import print_warning
from easybuild.tools.modules import Lmod, ModulesTool

from ...model.files import write_text_atomically
from ..render import render_template

HEADER = "# Written by the PyTorchLayer easyblock."


def write_default_modulerc(modules_tool: ModulesTool, module_file: Path) -> None:
    """Write the .modulerc beside `module_file`. It is the same for all builds, and inspects them when evaluated."""
    if isinstance(modules_tool, Lmod):
        return
    path, text = module_file.with_name(".modulerc"), render_template("addon-default.tcl", header=HEADER)
    existing_text = path.read_text(errors="replace") if path.exists() else HEADER
    if HEADER not in existing_text:
        print_warning(f"{path} is the site's own, so `module load {path.parent.name}` will not follow the loaded base")
    elif existing_text != text:
        write_text_atomically(path, text)
