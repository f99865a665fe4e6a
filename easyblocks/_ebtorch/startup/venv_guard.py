"""Make `python -m venv`, and any program that uses that module, record the loaded modules and configure uv."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..model import loaded
from . import running_python, search_path


def patch_venv_module(module: Any) -> None:
    # A project may have a directory called venv.
    if not (module.__file__ or "").startswith(os.path.dirname(os.__file__) + "/venv/"):
        return
    builder = module.EnvBuilder
    configure, create = builder.create_configuration, builder.create

    def create_configuration(self: Any, context: Any) -> None:
        configure(self, context)
        if os.environ.get(loaded.VARIABLE):
            loaded.write_to_venv(context.env_dir, os.environ[loaded.VARIABLE])
        if running_python.is_native() and not self.system_site_packages:
            _link_tools_hook(context.env_dir)

    def create_for_uv(self: Any, env_dir: str) -> None:
        create(self, env_dir)
        if self.system_site_packages and not self.upgrade:
            from . import uv_settings

            uv_settings.add_to_activation(Path(env_dir).absolute())

    builder.create_configuration, builder.create = create_configuration, create_for_uv


def _link_tools_hook(venv: str) -> None:
    """An isolated venv sees native modules on PYTHONPATH, but lacks EasyBuild's sitecustomize, which runs the hook."""
    directory = search_path.get_site_directory(venv)
    # The variable names the revision of PyTorch-tools that is loaded when the venv's Python starts.
    suffix = search_path.get_site_directory("")
    line = f"import os, site; site.addsitedir(os.environ.get('EBROOTPYTORCHMINTOOLS', os.devnull) + {suffix!a})"
    Path(directory, "ebtorch-tools.pth").write_text(f"{line}\n")
