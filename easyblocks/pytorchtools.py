"""EasyBuild support for the runscripts and commands of a container module, beside a native PyTorch."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from typing import Any

import easybuild.easyblocks.generic
from easybuild.framework.easyblock import EasyBlock

# --include-easyblocks symlinks only this file into EasyBuild, so _ebtorch must be made importable first.
if (_directory := os.path.dirname(os.path.realpath(__file__))) not in easybuild.easyblocks.generic.__path__:
    easybuild.easyblocks.generic.__path__.append(_directory)

from ._ebtorch.install import easybuild_internals, parameters, static_files
from ._ebtorch.install.contents import inventory, launcher_files, py_spy
from ._ebtorch.install.contents.installation import make_executable, write_files
from ._ebtorch.install.image import host_libraries, site_network
from ._ebtorch.install.render import render_template
from ._ebtorch.install.steps.native_steps import NativeSteps
from ._ebtorch.model import command_table, interconnect
from ._ebtorch.model.manifest import MANIFEST_PATH
from ._ebtorch.model.parameters import TOOLS_PARAMETER_NAMES
from ._ebtorch.revisions.store import ENTRY

__all__ = ["PyTorchTools"]
# Python reads .pth files only in the directory of its minor version. Free-threaded builds exist from 3.13.
PYTHON_DIRECTORY_NAMES = [
    *(f"python3.{minor}" for minor in range(8, 21)),
    *(f"python3.{minor}t" for minor in range(13, 21)),
]
PLUGIN_DIRECTORY = "network-plugin"
# The plugin directory is first on LD_LIBRARY_PATH, so it must not shadow the toolchain's libraries.
_COMPILER_RUNTIME_LIBRARIES = ("libatomic.", "libgcc_s.", "libgfortran.", "libgomp.", "libstdc++.")


class PyTorchTools(NativeSteps):
    """Install the module PyTorch-tools. It depends on no toolchain, and serves whichever PyTorch is loaded."""

    @staticmethod
    def extra_options(extra_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        return EasyBlock.extra_options({**parameters.build_extra_options(TOOLS_PARAMETER_NAMES), **(extra_vars or {})})

    def prepare_step(self, *args: Any, **kwargs: Any) -> None:
        easybuild_internals.skip_compiler_wrappers(self)
        super().prepare_step(*args, **kwargs)

    def configure_step(self) -> None:
        self.options = parameters.read_tools_parameters(self.cfg)

    def build_step(self) -> None:
        """Nothing is built."""

    def install_step(self) -> None:
        if self.dry_run:
            self.dry_run_msg(f"would install the commands in {self.installdir}")
            return
        target = Path(self.installdir)
        for directory in "libexec", "examples":
            static_files.copy_static_directory(directory, target / directory)
        static_files.copy_static_directory("tools", target / "libexec/python")
        # This ensurepip is only for images that lack one.
        (target / "libexec/python/ensurepip.py").unlink()
        identity = {"module": self.module_name, "root": self.installdir, "revision": self.installdir}
        values = {**self.options, **identity, "architecture": platform.machine(), "image_labels": ""}
        if plugin := self.options["network_plugin"]:
            self._link_plugin(plugin, target / PLUGIN_DIRECTORY)
        launcher_files.copy_launcher(values, target / "libexec", [])
        # From 3.15, Python ignores the import line where a .start file has the same name (PEP 829).
        hooks = {
            "pth": f"{target}/libexec/python\nimport _ebtorch_tools; _ebtorch_tools.start()\n",
            "start": "_ebtorch_tools:start\n",
        }
        files = {
            f"lib/{python}/site-packages/ebtorch-tools.{extension}": text
            for python in PYTHON_DIRECTORY_NAMES
            for extension, text in hooks.items()
        }
        write_files(target, {**files, ENTRY: render_template("tools-entry", revision=self.installdir)})
        make_executable(target / ENTRY)
        commands_by_directory = {
            "bin": command_table.NATIVE,
            "runscripts": command_table.list_commands_in("runscripts"),
        }
        for directory, commands in commands_by_directory.items():
            (target / directory).mkdir()
            for name in commands:
                (target / directory / name).symlink_to(target / ENTRY)
        inventory.write_inventory(target, {"packages": py_spy.install_py_spy(target), "gaps": []})
        self.write_manifest(has_launcher=True)

    def _link_plugin(self, plugin: str, directory: Path) -> None:
        """Symlink the plugin under every name that NCCL may load, because the NCCL version is unknown here."""
        request = site_network.find_plugin_libraries(self.modules_tool, plugin)
        library = request.libraries[interconnect.get_plugin_filenames()[0]]
        directory.mkdir()
        for name in interconnect.get_plugin_filenames():
            (directory / name).symlink_to(library)
        # A symlink changes $ORIGIN, so link the adjacent dependencies too. A module provides its own.
        candidates = [os.path.dirname(library), *request.search_path.split(":")] if plugin.startswith("/") else []
        adjacent = [path for path in candidates if not host_libraries.SYSTEM_DIRECTORY_PATTERN.fullmatch(path)]
        for name, path in host_libraries.find_library_dependencies(library, request.search_path).items():
            is_runtime = host_libraries.GLIBC_LIBRARY_PATTERN.match(name) or name.startswith(
                _COMPILER_RUNTIME_LIBRARIES
            )
            if os.path.dirname(path) in adjacent and not is_runtime:
                (directory / name).symlink_to(path)

    def _render_plugin_statements(self) -> list[str]:
        plugin, generator = self.cfg["network_plugin"], self.module_generator
        if not plugin:
            return []
        variables = {interconnect.NETWORK_PLUGIN_VARIABLE: plugin}
        if generator.define_env_var("LD_LIBRARY_PATH"):
            variables |= interconnect.PLUGIN_VARIABLES
        else:
            # This is the fallback, because only a recent NCCL accepts an absolute path.
            filename = interconnect.get_plugin_filenames()[0]
            variables["NCCL_NET_PLUGIN"] = f"{self.installdir}/{PLUGIN_DIRECTORY}/{filename}"
        return [
            "" if plugin.startswith("/") else generator.load_module(plugin),
            generator.prepend_paths("LD_LIBRARY_PATH", PLUGIN_DIRECTORY),
            *(generator.set_environment(name, value) for name, value in variables.items()),
        ]

    def render_module_usage(self) -> str:
        return render_template("tools-help.txt", names=command_table.NATIVE)

    def make_module_req(self, *args: Any, **kwargs: Any) -> str:
        """Emit only modextrapaths, because lib contains nothing for compilers."""
        return super().make_module_req(*args, **kwargs) if easybuild_internals.drop_search_paths(self) else ""

    def make_module_pythonpath(self) -> list[str]:
        """Leave PYTHONPATH unset, because Python ignores the .pth files there."""
        return []

    def render_module_footer(self, syntax: str) -> str:
        generator, runscripts = self.module_generator, f"{self.installdir}/runscripts"
        variables = {"CONTAINERROOT": self.installdir, "RUNSCRIPTS": runscripts, "RUNSCRIPTSPYTORCH": runscripts}
        statements = [
            render_template(f"tools-conflict.{syntax}"),
            generator.prepend_paths("PATH", ["runscripts", "bin"]),
            generator.prepend_paths("EBPYTHONPREFIXES", ""),
            *self._render_plugin_statements(),
            *(generator.set_environment(name, value) for name, value in variables.items()),
        ]
        return "".join(statements)

    def sanity_check_step(self, *args: Any, **kwargs: Any) -> None:
        command = '[ "$(get-master "n[1-2]")" = n1 ]'
        self.check_installation({"files": [ENTRY, MANIFEST_PATH], "dirs": ["runscripts"]}, command, *args, **kwargs)
