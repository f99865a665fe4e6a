"""EasyBuild support for a native PyTorch module from wheels, which can be rebuilt while jobs use it."""

from __future__ import annotations

import os
import platform
import re
import shlex
from pathlib import Path
from typing import Any

import easybuild.easyblocks.generic
from easybuild.easyblocks.generic.pythonbundle import PythonBundle
from easybuild.framework.easyblock import EXTENSIONS_STEP
from easybuild.framework.easyconfig.default import CUSTOM
from easybuild.tools import LooseVersion
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option
from easybuild.tools.modules import get_software_root

# --include-easyblocks symlinks only this file into EasyBuild, so _ebtorch must be made importable first.
if (_directory := os.path.dirname(os.path.realpath(__file__))) not in easybuild.easyblocks.generic.__path__:
    easybuild.easyblocks.generic.__path__.append(_directory)

from ._ebtorch.install import easybuild_internals, parameters
from ._ebtorch.install.contents import addon
from ._ebtorch.install.render import render_template
from ._ebtorch.install.steps.native_steps import NativeSteps
from ._ebtorch.model import manifest, native_metadata
from ._ebtorch.revisions.store import read_manifest

__all__ = ["PyTorchBundle"]
TOOLS_MODULE_NAME = "PyTorch-tools"
# The first release whose start-up hook reads native_metadata.PATH.
MINIMUM_TOOLS_RELEASE = "0.5.0"
ADDON_CONFLICT_MESSAGE = (
    "cannot be loaded under add-ons that were built for another PyTorch module. Unload those first."
)


class PyTorchBundle(NativeSteps, PythonBundle):
    """A PythonBundle whose rebuild adds a revision beside the old one, and switches only when everything has passed."""

    @staticmethod
    def extra_options(extra_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        options = {"sanity_check_projects": [[], "Extensions whose top-level modules the sanity check imports", CUSTOM]}
        options |= parameters.build_extra_options(["keep_revisions_days"])
        return PythonBundle.extra_options({**options, **(extra_vars or {})})

    def configure_step(self) -> None:
        if build_option("skip_extensions"):
            raise EasyBuildError("--skip-extensions would publish a revision without torch. Run eb without it")
        if not self.dry_run and (tools_root := get_software_root(TOOLS_MODULE_NAME)):
            tools = read_manifest(manifest.load_manifest, Path(tools_root))
            if LooseVersion(tools.built_by) < LooseVersion(MINIMUM_TOOLS_RELEASE):
                raise EasyBuildError(
                    "%s was built by ebtorch %s, and this module needs %s or later. Rebuild it first, "
                    "as the easystack from `ebtorch status --easystack` does",
                    tools.module,
                    tools.built_by,
                    MINIMUM_TOOLS_RELEASE,
                )
        super().configure_step()

    def run_step(self, step: str, step_methods: Any) -> None:
        if step == EXTENSIONS_STEP and not self.dry_run:
            step_methods = easybuild_internals.append_step_method(step_methods, self.record_torch_build)
        super().run_step(step, step_methods)

    def record_torch_build(self) -> None:
        """Write the build ID and the manifest.

        The version comes from version.py, because a PyPI wheel's file name lacks the accelerator's label.
        """
        texts = [path.read_text() for path in Path(self.installdir).glob("lib/python*/site-packages/torch/version.py")]
        match = re.search(r"""__version__ = ['"]([\w.+]+)""", "".join(texts))
        self.write_metadata(f"{self.module_name}/{match[1] if match else self.version}-{platform.machine()}")
        self.write_manifest()

    def sanity_check_step(self, *args: Any, **kwargs: Any) -> None:
        projects = self.cfg["sanity_check_projects"]
        names = [
            name
            for directory in Path(self.installdir).glob("lib/python*/site-packages")
            for name in addon.describe_packages(directory, projects)[1]
        ]
        commands = [f"python -s -c {shlex.quote(f'import {name}')}" for name in dict.fromkeys(names)]
        # EasyBuild ignores an easyblock's own commands where the easyconfig has any.
        configured = self.cfg.get_ref("sanity_check_commands")
        with easybuild_internals.override_parameters(self, sanity_check_commands=[*configured, *commands]):
            super().sanity_check_step(*args, **kwargs)

    def make_module_dep(self, *args: Any, **kwargs: Any) -> str:
        """Unload the add-ons of another base first, because unloading an add-on unloads its dependencies."""
        is_lua = self.module_generator.SYNTAX == "Lua"
        text = "" if self.dry_run else self._render_template("addons-unload.lua" if is_lua else "addons-conflict.tcl")
        return f"\n{text}{super().make_module_dep(*args, **kwargs)}"

    def render_module_footer(self, syntax: str) -> str:
        # Without the hook of PyTorch-tools, pip does not install to the user's directory.
        has_tools = any(dependency["name"] == TOOLS_MODULE_NAME for dependency in self.cfg.dependencies())
        build_id = native_metadata.read_build_id(self.installdir) if has_tools else ""
        return self._render_template(
            f"native-footer.{syntax}",
            user_bin=f"/{native_metadata.USER_SUBDIRECTORY}/{build_id}/bin" if build_id else "",
        )

    def _render_template(self, template: str, **values: str) -> str:
        return render_template(
            template, manifest=self.create_manifest(self.root), addon_conflict_message=ADDON_CONFLICT_MESSAGE, **values
        )
