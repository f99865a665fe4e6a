"""EasyBuild support for offering a PyTorch container as an ordinary module."""

from __future__ import annotations

import functools
import os
import shlex
from pathlib import Path
from typing import Any

import easybuild.easyblocks.generic
from easybuild.framework.easyblock import CONFIGURE_STEP, EasyBlock
from easybuild.tools.build_log import EasyBuildError, print_msg, print_warning
from easybuild.tools.config import build_path
from easybuild.tools.modules import get_software_root

# --include-easyblocks symlinks only this file into EasyBuild, so _ebtorch must be made importable first.
if (_directory := os.path.dirname(os.path.realpath(__file__))) not in easybuild.easyblocks.generic.__path__:
    easybuild.easyblocks.generic.__path__.append(_directory)

from ._ebtorch.install import parameters
from ._ebtorch.install.contents import installation, inventory
from ._ebtorch.install.contents.container_revision import ContainerRevision
from ._ebtorch.install.contents.installation import MAIN_PACKAGES
from ._ebtorch.install.contents.self_check import run_self_check
from ._ebtorch.install.image import image_source, images, probe, squashfs
from ._ebtorch.install.image.probe import inspect_image
from ._ebtorch.install.image.runtime import Runtime, filter_existing_binds
from ._ebtorch.install.packages import layer_conda, layer_pip, layer_tools
from ._ebtorch.install.packages.layer import PYTHON as LAYER_PYTHON
from ._ebtorch.install.packages.layer import Layer
from ._ebtorch.install.packages.response_deadline import DeadlineResponse
from ._ebtorch.install.steps.container_steps import ContainerSteps
from ._ebtorch.model import interconnect
from ._ebtorch.model.accelerators import ACCELERATORS
from ._ebtorch.model.manifest import MANIFEST_PATH, ContainerManifest, ImageMetadata, load_container
from ._ebtorch.revisions import garbage_collection
from ._ebtorch.revisions.store import PRUNE_HINT, REMOVAL_MARKER, Revisions, list_python_packages, read_manifest

# The public interface. The generator uses nothing else.
__all__ = [
    "ACCELERATORS",
    "MAIN_PACKAGES",
    "MANIFEST_PATH",
    "PRUNE_HINT",
    "REMOVAL_MARKER",
    "DeadlineResponse",
    "PyTorchContainer",
    "Revisions",
    "garbage_collection",
    "inspect_image",
    "list_python_packages",
    "read_manifest",
]
SANITY_CHECK_CODE = "import sys, torch; x = torch.ones(2, 2); sys.exit((x @ x).sum().item() != 8)"


class PyTorchContainer(ContainerSteps):
    """Install a PyTorch image with host commands that run inside it.

    A rebuild adds a revision beside the old one, and switches to it only when everything has passed.
    """

    # The metadata of the image without its layer. None if a conda layer provides Python.
    base_metadata: ImageMetadata | None = None

    @staticmethod
    def extra_options(extra_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        return EasyBlock.extra_options({**parameters.build_extra_options(), **(extra_vars or {})})

    def read_parameters(self) -> dict[str, Any]:
        return parameters.read_container_parameters(self.cfg)

    @functools.cached_property
    def manifest(self) -> ContainerManifest:
        return read_manifest(load_container, self.root)

    @functools.cached_property
    def runtime(self) -> Runtime:
        return Runtime.find_on_path()

    @functools.cached_property
    def image_identity(self) -> dict[str, str]:
        return inventory.identify_image(self.image, self.options["image_uri"], self.src)

    @property
    def has_layer(self) -> bool:
        return parameters.has_layer(self.options)

    @property
    def site_binds(self) -> list[str]:
        return filter_existing_binds([*self.options["binds"], *self.options["optional_binds"]])

    # Fetch the image

    def obtain_file(self, filename: str, *args: Any, **kwargs: Any) -> Any:
        """Search image_dirs before EasyBuild's own locations."""
        path = image_source.find_file(filename, self.options["image_dirs"])
        return str(path) if path else super().obtain_file(filename, *args, **kwargs)

    def check_checksums(self) -> list[str]:
        """An image in image_dirs belongs to the site and is not downloaded, so it needs no checksum."""
        cfg = self.cfg
        if cfg["image_dirs"] and len(cfg["sources"]) == 1 and not (cfg["checksums"] or cfg["patches"]):
            return []
        return super().check_checksums()

    def check_site(self) -> None:
        """Fail before any download if this node cannot complete the installation."""
        if missing := ", ".join(bind for bind in self.options["binds"] if bind not in self.site_binds):
            raise EasyBuildError("binds has %s, which this node lacks. Correct it, or use optional_binds", missing)
        if self.options["conda_env"] or self.options["conda_tools"]:
            layer_conda.find_conda()
        super().check_site()

    def fetch_step(self, skip_checksums: bool = False) -> None:
        """Locate the image. A pull is deferred to the configure step, when a runtime dependency has been loaded."""
        options = self.options
        is_fetch_only = skip_checksums or self.dry_run or self.cfg["stop"] == "fetch"
        if self.cfg["patches"] and not (options["conda_env"] or parameters.has_pip_layer(options)):
            raise EasyBuildError("patches apply to a layer, and there is none. Add pip_requirements or conda_env")
        if not is_fetch_only and not self.cfg.dependencies():
            self.check_site()
        super().fetch_step()
        if source := image_source.select_source(self.src, options["image_uri"]):
            self.image = source
        elif self.dry_run:
            self.dry_run_msg(
                f"  * {options['image_uri']} would be pulled to {images.get_image_file_name(options['image_uri'])}"
            )
        elif is_fetch_only and not skip_checksums:
            self._pull_image()

    def _pull_image(self) -> None:
        self.image = image_source.get_pull_destination(self.options, self.source_caches)
        if self.force_download or not self.image.exists():
            images.pull_image(
                self.runtime,
                self.options["image_uri"],
                self.image,
                work_directory=Path(build_path()),
                compression=self.compression,
                force=self.force_download,
            )

    def check_readiness_step(self) -> None:
        if get_software_root(self.name):
            raise EasyBuildError("%s is loaded. Run `module unload %s` first", self.name, self.name)
        super().check_readiness_step()

    # Inspect it, and build the layer

    def configure_step(self) -> None:
        """Pull or build the image if necessary, and inspect it."""
        if self.dry_run:
            self.dry_run_msg("would inspect the image for Python and torch")
            return
        self.check_site()
        options, build_directory = self.options, Path(self.builddir)
        if self.image == Path():
            self._pull_image()
        elif self.image.suffix.lower() == ".def":
            definition = build_directory / self.image.name
            self.image = image_source.build_from_definition(self.runtime, definition, options, self.compression)
        image_source.check_location(self.image, options)
        squashfs.check_sif(self.runtime, self.image)
        if not options["conda_env"]:
            self.base_metadata = self._inspect_image(options["image_python"], self.site_binds)
            if self.cfg["stop"] == CONFIGURE_STEP:
                image_source.write_lock_input(
                    self.runtime, self.image, self.base_metadata, self.site_binds, build_directory
                )

    def _inspect_image(self, python: str | None, binds: list[str]) -> ImageMetadata:
        commands = self.options["host_commands"] or []
        tools = self.layer.tools_environment if self.layer else {}
        metadata = probe.probe_image(
            self.runtime, self.image, python=python, binds=binds, commands=commands, tools=tools
        )
        # Only the final inspection, which includes any layer, shows what users will have.
        if metadata.has_torch and (self.layer or not self.has_layer):
            for warning in metadata.missing_compilers:
                print_warning(warning, silent=self.silent)
        return metadata

    def build_step(self) -> None:
        """Build the layer, if the easyconfig has one."""
        options, base_metadata = self.read_parameters(), self.base_metadata
        if self.dry_run or not self.has_layer:
            return
        conda_env = self.obtain_optional_file(options["conda_env"])
        requirements_file = self.obtain_optional_file(options["pip_requirements_file"])
        self.layer = layer = Layer(
            self.runtime, self.image, Path(self.builddir), self.site_binds, options, base_metadata
        )
        # Install the tools first, so that pip can build with them.
        if options["conda_tools"]:
            layer_tools.install_conda_tools(layer)
        if conda_env:
            layer_conda.create_environment(layer, conda_env)
        elif base_metadata:
            layer.create_venv(base_metadata)
        if conda_env or options["conda_tools"]:
            layer_conda.finalize_layer(layer)
        version = options["accelerator_version"] or (base_metadata and base_metadata.accelerator_version)
        system_identity = [self.image_identity, options["conda_tools"]]
        # Each pip run gets a new Compiler, because the first may install the torch that determines the default GPUs.
        create_compiler = functools.partial(
            self.create_compiler, layer, options["accelerator"], version, [], system_identity
        )
        if conda_env:
            layer_conda.install_pip_section(create_compiler(), conda_env)
        if parameters.has_pip_layer(options):
            layer_pip.install_requirements(create_compiler(), requirements_file)
        self.patch_layer(layer)
        layer.compile_bytecode()
        if conda_env:
            layer_conda.export_environment(layer, conda_env)
        elif parameters.has_pip_layer(options):
            layer_pip.export_requirements(layer)

    # Install

    def install_step(self) -> None:
        """Verify the image and its layer against the easyconfig, and write the new revision."""
        if self.dry_run:
            self.dry_run_msg(f"would install the image, any layer and the host commands in {self.installdir}")
            return
        metadata = self._verify_torch()
        revision = ContainerRevision(
            directory=Path(self.installdir),
            revisions=self.revisions,
            options=self.options,
            runtime=self.runtime,
            image=self.image,
            site_binds=self.site_binds,
            layer=self.layer,
            compression=self.compression,
        )
        inputs = self.collect_inputs({str(self.image): self.image_identity.get("sha256", "")})
        self.manifest = revision.create_manifest(
            self.module_name, metadata, self.base_metadata, inputs, self.modules_tool
        )
        revision.write_files(self.manifest, self.image_identity, silent=self.silent)

    def _verify_torch(self) -> ImageMetadata:
        """Check that the image with its layer has the expected torch, and return their metadata."""
        metadata = self.base_metadata
        if self.layer or not metadata:
            layer_binds = [self.layer.bind] if self.layer else []
            metadata = self._inspect_image(LAYER_PYTHON, self.site_binds + layer_binds)
        probe.verify_torch(
            metadata,
            torch_version=self.options["torch_version"],
            accelerator=self.options["accelerator"],
            accelerator_version=self.options["accelerator_version"],
        )
        message = f"found torch {metadata.torch_version} ({metadata.accelerator}) in {metadata.python}"
        print_msg(message, silent=self.silent)
        return metadata

    # The module

    def render_module_usage(self) -> str:
        return installation.render_help(self.manifest)

    def render_module_footer(self, syntax: str) -> str:
        text = installation.render_footer(
            self.manifest, syntax, installation=self.installdir, revision=self.module_revision_path
        )
        if module := self.manifest.options.host_mpi:
            # The dependency provides mpirun. The acceptance test reads the variable.
            generator = self.module_generator
            return str(
                generator.load_module(module) + generator.set_environment(interconnect.HOST_MPI_VARIABLE, module) + text
            )
        return text

    def sanity_check_step(self, *args: Any, **kwargs: Any) -> None:
        """Compute with torch through the installed commands, without the installing user's packages."""
        variables = "EBTORCH_USER_DIR=/dev/null VIRTUAL_ENV= EBTORCH_MOUNT=runtime"
        command = f"{variables} {shlex.quote(self.installdir)}/bin/python -c {shlex.quote(SANITY_CHECK_CODE)}"
        paths = {"files": ["bin/python", "bin/pip", MANIFEST_PATH], "dirs": ["runscripts"]}
        self.check_installation(paths, command, *args, **kwargs)
        # Run separately, because an easyconfig's sanity_check_commands replace the command above.
        if not self.dry_run:
            run_self_check(self.installdir, [], {}, silent=self.silent)

    def make_extension_list(self, formatted: bool = True) -> list[tuple[str, str]]:
        """List the packages as extensions, so that `module spider numpy` finds this module."""
        return [] if self.dry_run else sorted(self.manifest.facts.packages.items())
