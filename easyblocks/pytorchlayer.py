"""EasyBuild support for a module of Python packages on top of a PyTorchContainer module."""

from __future__ import annotations

import functools
import os
import shlex
from pathlib import Path
from typing import Any

import easybuild.easyblocks.generic
from easybuild.framework.easyblock import EasyBlock
from easybuild.tools.build_log import EasyBuildError

# --include-easyblocks symlinks only this file into EasyBuild, so _ebtorch must be made importable first.
if (_directory := os.path.dirname(os.path.realpath(__file__))) not in easybuild.easyblocks.generic.__path__:
    easybuild.easyblocks.generic.__path__.append(_directory)

from ._ebtorch import VERSION
from ._ebtorch.install import parameters
from ._ebtorch.install.contents import addon, host_commands, inventory, layer_file
from ._ebtorch.install.contents.self_check import run_self_check
from ._ebtorch.install.image.runtime import Runtime, filter_existing_binds
from ._ebtorch.install.modulefile import addon_default
from ._ebtorch.install.packages.layer import ENVIRONMENT_SUBDIRECTORY, Layer
from ._ebtorch.install.steps.container_steps import ContainerSteps
from ._ebtorch.model.manifest import (
    LAYER_FILE,
    MANIFEST_PATH,
    AddonManifest,
    AddonOptions,
    ContainerManifest,
    get_addon_mount_point,
    load_addon,
    load_container,
)
from ._ebtorch.model.parameters import ADDON_PARAMETER_NAMES
from ._ebtorch.revisions.store import Revisions, read_manifest

__all__ = ["PyTorchLayer"]


class PyTorchLayer(ContainerSteps):
    """Install Python packages as one file, which the container of a PyTorchContainer module mounts."""

    @staticmethod
    def extra_options(extra_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        return EasyBlock.extra_options({**parameters.build_extra_options(ADDON_PARAMETER_NAMES), **(extra_vars or {})})

    def read_parameters(self) -> dict[str, Any]:
        return parameters.read_addon_parameters(self.cfg)

    @functools.cached_property
    def manifest(self) -> AddonManifest:
        return read_manifest(load_addon, self.root)

    # The dependencies, which EasyBuild has loaded in its prepare step

    @functools.cached_property
    def base_manifest(self) -> ContainerManifest:
        if not os.environ.get("EBTORCH_MODULE_PATH"):
            raise EasyBuildError("dependencies must hold a PyTorchContainer module, or an add-on that depends on one")
        manifest = read_manifest(load_container, Path(os.environ["CONTAINERROOT"]))
        if not manifest.revision:
            raise EasyBuildError("%s is too old to take add-ons. Install it again with `eb --rebuild`", manifest.module)
        return manifest

    @functools.cached_property
    def dependency_manifests(self) -> list[AddonManifest]:
        """The manifests of the add-ons among the dependencies, in order of precedence."""
        roots = filter(None, os.environ.get("EBTORCH_ADDONS", "").split(":"))
        manifests = [read_manifest(load_addon, Path(root)) for root in roots]
        stale_modules = [manifest.module for manifest in manifests if manifest.build != self.base_manifest.build]
        if stale_modules:
            base = self.base_manifest
            raise EasyBuildError("%s now has %s. Rebuild %s first", base.module, base.build, ", ".join(stale_modules))
        return manifests

    @functools.cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.base_manifest.runtime)

    # Building

    def fetch_step(self, skip_checksums: bool = False) -> None:
        if not parameters.has_pip_layer(self.options):
            raise EasyBuildError("A PyTorchLayer needs pip_requirements or pip_requirements_file")
        super().fetch_step()

    def check_readiness_step(self) -> None:
        # pip would use the packages of a loaded module that dependencies does not name.
        if os.environ.get("EBTORCH_ADDONS") or os.environ.get("EBTORCH_MODULE_PATH"):
            raise EasyBuildError("A container module or an add-on is loaded. Run `module purge` first")
        super().check_readiness_step()

    def configure_step(self) -> None:
        if self.dry_run:
            return
        base = self.base_manifest
        self.check_site()
        image = next(filter(os.path.isfile, base.image_paths), None)
        if not image:
            raise EasyBuildError("The image of %s is gone. Install it again with `eb --rebuild`", base.module)
        self.image = Path(image)

    def build_step(self) -> None:
        """Install the requirements in a layer, with the base's and the dependencies' layers mounted."""
        if self.dry_run:
            self.dry_run_msg("would install the requirements in a layer")
            return
        base, options = self.base_manifest, self.read_parameters()
        binds = filter_existing_binds([*base.options.binds, *base.optional_binds])
        binds += base.own_binds(base.revision)[2:]
        binds += [dependency.own_binds[1] for dependency in self.dependency_manifests]
        metadata = base.facts._replace(in_venv=False)
        mount = get_addon_mount_point(self.name)
        self.layer = layer = Layer(self.runtime, self.image, Path(self.builddir), binds, options, metadata, mount)
        layer.create_venv(metadata)
        # pip must find the dependencies' packages. At run time, the start-up hook adds them instead.
        prefixes = [f"{dependency.mount}/{ENVIRONMENT_SUBDIRECTORY}" for dependency in self.dependency_manifests]
        temporary_files = layer.add_prefixes([*prefixes, *base.prefixes])
        compiler = self.create_compiler(
            layer,
            base.options.accelerator,
            metadata.accelerator_version,
            base.options.gpu_targets,
            self._read_base_identity(),
        )
        self.install_addon_requirements(compiler)
        for path in temporary_files:
            path.unlink()
        layer.compile_bytecode()

    def _read_base_identity(self) -> object:
        """Return the base's image and package versions, for the cache key of compiled wheels."""
        base = self.base_manifest
        contents = Revisions(base.root).read_inventory(int(Path(base.revision).name))
        return [contents["image"], sorted((package["name"], package["version"]) for package in contents["packages"])]

    # Installing

    def install_step(self) -> None:
        if not self.layer:
            self.dry_run_msg(f"would install the layer and its commands in {self.installdir}")
            return
        base = self.base_manifest
        packages, imports = addon.describe_packages(self.layer.get_site_packages())
        commands = host_commands.select_addon_commands(
            base.facts, self.layer.prefix / "bin", self.options["host_commands"]
        )
        self.manifest = AddonManifest(
            module=self.module_name,
            root=str(self.root),
            built_by=VERSION,
            revision=self.installdir,
            base=base.root,
            base_module=base.module,
            build=base.build,
            needs=[item.root for item in self.dependency_manifests],
            packages=packages,
            imports=imports,
            commands=host_commands.exclude_mpi_launchers(commands, base.options.host_mpi),
            layer_digest=layer_file.compute_layer_digest(self.layer, base.facts.python_version, self.compression),
            options=AddonOptions(self.options["keep_revisions_days"]),
            inputs=self.collect_inputs({}),
        )
        addon.write_revision(self.manifest)
        inventory.write_inventory(
            Path(self.installdir), inventory.scan_directory(self.layer.directory, self.layer.mount)
        )
        layer_file.install_layer(
            self.layer, self.manifest.layer_digest, self.compression, self.revisions, Path(self.installdir)
        )

    # The module

    def render_module_usage(self) -> str:
        return addon.render_help(self.manifest)

    def render_module_footer(self, syntax: str) -> str:
        return addon.render_footer(
            self.manifest, syntax, installation=self.installdir, revision=self.module_revision_path
        )

    def sanity_check_step(self, *args: Any, **kwargs: Any) -> None:
        """Import the requested packages, without the installing user's packages."""
        mount_check = f"import os; os.listdir({get_addon_mount_point(self.name)!a})"
        imports = [] if self.dry_run else self.manifest.imports
        code = "; ".join([mount_check, *(f"import {name}" for name in imports)])
        command = f"EBTORCH_USER_DIR=/dev/null VIRTUAL_ENV= EBTORCH_MOUNT=runtime python -c {shlex.quote(code)}"
        self.check_installation({"files": [LAYER_FILE, MANIFEST_PATH], "dirs": []}, command, *args, **kwargs)
        if not self.dry_run:
            variables = {
                "EBTORCH_ADDONS": ":".join([self.manifest.root, *self.manifest.needs]),
                f"EBTORCH_MODULE_REVISION_{self.manifest.key}": self.installdir,
            }
            run_self_check(self.manifest.base, ["layers"], variables, silent=self.silent)

    def make_extension_list(self, formatted: bool = True) -> list[tuple[str, str]]:
        return [] if self.dry_run else list(self.manifest.packages.items())

    def make_module_dep(self, *args: Any, **kwargs: Any) -> str:
        base_check = (
            "" if self.dry_run else addon.render_base_check(self.manifest, self.module_generator.SYNTAX.lower())
        )
        return base_check + super().make_module_dep(*args, **kwargs)

    def make_module_step(self, fake: bool = False) -> str:
        path = super().make_module_step(fake=fake)
        if not (fake or self.dry_run):
            addon_default.write_default_modulerc(self.modules_tool, Path(self.mod_filepath))
        return path
