"""EasyBuild support for a module of Python packages on top of a native PyTorch module."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

import easybuild.easyblocks.generic
from easybuild.framework.easyblock import EasyBlock
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.modules import get_software_root

# --include-easyblocks symlinks only this file into EasyBuild, so _ebtorch must be made importable first.
if (_directory := os.path.dirname(os.path.realpath(__file__))) not in easybuild.easyblocks.generic.__path__:
    easybuild.easyblocks.generic.__path__.append(_directory)

from ._ebtorch.install import parameters
from ._ebtorch.install.contents import addon
from ._ebtorch.install.image.runtime import get_output_tail, run_command
from ._ebtorch.install.modulefile import addon_default
from ._ebtorch.install.packages.layer import PipLayer
from ._ebtorch.install.steps.native_steps import NativeSteps
from ._ebtorch.install.steps.pip_steps import PipSteps
from ._ebtorch.model import accelerators, native_metadata
from ._ebtorch.model.loaded import get_installation_root
from ._ebtorch.model.manifest import MANIFEST_PATH, load_manifest
from ._ebtorch.model.parameters import NATIVE_ADDON_PARAMETER_NAMES
from ._ebtorch.revisions.store import read_manifest

__all__ = ["PyTorchPackages"]


class PyTorchPackages(NativeSteps, PipSteps):
    """Install the packages that a native module's dependencies lack, compiled for their torch."""

    @staticmethod
    def extra_options(extra_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        return EasyBlock.extra_options(
            parameters.build_extra_options(NATIVE_ADDON_PARAMETER_NAMES) | (extra_vars or {})
        )

    def read_parameters(self) -> dict[str, Any]:
        return parameters.read_addon_parameters(self.cfg)

    def fetch_step(self, skip_checksums: bool = False) -> None:
        if not parameters.has_pip_layer(self.options):
            raise EasyBuildError("PyTorchPackages needs pip_requirements or pip_requirements_file")
        super().fetch_step()

    def configure_step(self) -> None:
        if os.environ.get("EBTORCH_MODULE_PATH"):
            raise EasyBuildError("A container module is loaded. On top of one, use easyblock = 'PyTorchLayer'")
        if not (self.dry_run or get_software_root("PyTorch")):
            raise EasyBuildError("dependencies must hold a PyTorch module, or an add-on that depends on one")

    def build_step(self) -> None:
        if self.dry_run:
            self.dry_run_msg("would install the requirements in a venv")
            return
        self.layer = layer = PipLayer(Path(self.builddir), self.read_parameters())
        result = run_command(["python", "-m", "venv", "--without-pip", "--system-site-packages", layer.prefix])
        if result.returncode:
            raise EasyBuildError("Making a venv failed: %s", get_output_tail(result))
        accelerator = accelerators.detect_accelerator(layer.query_python("version-file"))
        compiler = self.create_compiler(layer, accelerator, None, [], self._get_toolchain_variables())
        self.install_addon_requirements(compiler)

    def _get_toolchain_variables(self) -> object:
        """Return the variables that affect a compiled wheel. With RPATH, those include the dependencies' roots."""
        pattern = "EBVERSION|(C|CXX|F)FLAGS$" + ("|EBROOT" if self.toolchain.use_rpath else "")
        return {name: value for name, value in os.environ.items() if re.match(pattern, name)}

    def install_step(self) -> None:
        if not self.layer:
            self.dry_run_msg(f"would install the packages and their commands in {self.installdir}")
            return
        layer, target = self.layer, Path(self.installdir)
        site_packages = target / layer.get_site_packages().relative_to(layer.prefix)
        _copy_venv_packages(layer, target)
        shutil.copytree(layer.pins_directory, target / "share/requirements")
        torch_root = get_software_root("PyTorch")
        self.write_metadata(native_metadata.read_build_id(torch_root))
        run_command(["python", "-m", "compileall", "-qq", "-j0", site_packages])
        self.write_manifest(self.collect_inputs({}), base=get_installation_root(torch_root))

    def _get_base_root(self) -> str:
        """Return the installation root of the PyTorch module. Manifests before 0.5.0 lack it."""
        recorded = getattr(read_manifest(load_manifest, Path(self.installdir)), "base", "")
        return recorded or get_installation_root(get_software_root("PyTorch") or "")

    def _describe_packages(self) -> tuple[dict[str, str], list[str]]:
        directories = list(Path(self.installdir).glob("lib/python3*/site-packages"))
        return addon.describe_packages(directories[0]) if directories else ({}, [])

    def render_module_footer(self, syntax: str) -> str:
        """Add the module to EBPYTHONPREFIXES, for PyTorch-tools. EasyBuild 5 may have been configured to do so."""
        generator = self.module_generator
        text = addon.render_native_footer(self.module_name, self._get_base_root(), self._describe_packages()[0], syntax)
        if not generator.added_paths_per_key.get("EBPYTHONPREFIXES"):
            text += generator.prepend_paths("EBPYTHONPREFIXES", "")
        return text

    def make_module_dep(self, *args: Any, **kwargs: Any) -> str:
        base_check = ""
        if not self.dry_run:
            base, syntax = self._get_base_root(), self.module_generator.SYNTAX.lower()
            base_check = addon.render_base_check_for(self.module_name, base, "/".join(Path(base).parts[-2:]), syntax)
        return base_check + str(super().make_module_dep(*args, **kwargs))

    def make_module_step(self, fake: bool = False) -> str:
        path = super().make_module_step(fake=fake)
        if not (fake or self.dry_run):
            addon_default.write_default_modulerc(self.modules_tool, Path(self.mod_filepath))
        return path

    def make_extension_list(self, formatted: bool = True) -> list[tuple[str, str]]:
        return list(self._describe_packages()[0].items())

    def sanity_check_step(self, *args: Any, **kwargs: Any) -> None:
        code = "; ".join(f"import {name}" for name in ("torch", *self._describe_packages()[1]))
        self.check_installation(
            {"files": [MANIFEST_PATH], "dirs": ["lib"]}, f"python -s -c {shlex.quote(code)}", *args, **kwargs
        )

    def sanity_check_rpath(self, *args: Any, **kwargs: Any) -> list[str]:
        """Skip this check: EasyBuild did not link the wheels, and the build step has loaded what it compiled."""
        return []

    def sanity_check_cuda(self, *args: Any, **kwargs: Any) -> list[str]:
        """Skip this check, because the build step has verified the device code."""
        return []


def _copy_venv_packages(layer: PipLayer, target: Path) -> None:
    """Copy the layer's venv to `target`, without the files that make it a venv."""
    venv_file_patterns = {
        layer.prefix: r"pyvenv\.cfg|lib64|\.gitignore",
        layer.prefix / "bin": r".{1,2}thon[\d.]*|[Aa]ctivate.*",
    }

    def select_venv_files(directory: str, names: list[str]) -> list[str]:
        return [name for name in names if re.fullmatch(venv_file_patterns.get(Path(directory), ""), name)]

    shutil.copytree(layer.prefix, target, symlinks=True, ignore=select_venv_files, dirs_exist_ok=True)
    # Rewrite both of pip's shebang forms, so that the scripts run in the user's venv.
    interpreter = re.escape(os.fsencode(layer.python))
    for script in filter(Path.is_file, target.glob("bin/*")):
        content = re.sub(rb"\A#!" + interpreter, b"#!/usr/bin/env python", script.read_bytes())
        script.write_bytes(re.sub(rb"\A(#!/bin/sh\n'''exec' )\"?" + interpreter + rb'"?', rb"\1python", content))
