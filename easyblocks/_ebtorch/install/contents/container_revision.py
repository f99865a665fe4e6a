"""Create a container module's revision from its image and its layer."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easybuild.tools.build_log import EasyBuildError, print_warning

from ... import VERSION
from ...model import interconnect
from ...model.accelerators import ACCELERATORS
from ...model.inputs import InputFile
from ...model.layout import PIP_PREFIX
from ...model.manifest import LAYER_FILE, ContainerManifest, ImageMetadata, Options, build_from_dict
from ...revisions.store import Revisions
from ..image import host_libraries, missing_pip, site_network, squashfs
from ..image.runtime import Runtime, get_output_tail, run_command
from ..packages.layer import Layer
from . import host_commands, installation, inventory, layer_file, py_spy

# Prints the locales, the output of the command in its arguments, and whether Python ($0) starts without variables.
_RUNTIME_PROBE = """
    LC_ALL=C locale -a 2>/dev/null | sed "s/^/locale:/"; "$@"
    [[ $(env -i "$0" -VV 2>&1) == "$("$0" -VV)" ]] && echo needs-no-variables
"""


@dataclass(frozen=True)
class ContainerRevision:
    """A new revision of a container module, in `directory`. `options` are the easyconfig's parameters."""

    directory: Path
    revisions: Revisions
    options: dict[str, Any]
    runtime: Runtime
    image: Path
    site_binds: list[str]
    layer: Layer | None
    compression: str

    def create_manifest(
        self,
        module_name: str,
        metadata: ImageMetadata,
        base_metadata: ImageMetadata | None,
        inputs: list[InputFile],
        modules_tool: Any,
    ) -> ContainerManifest:
        """`metadata` describes the image with its layer, and `base_metadata` the image alone."""
        options, layer = self.options, self.layer
        layer_binds = [layer.bind] if layer else []
        image_directories = list(options["image_dirs"])
        if options["copy_image"]:
            image_directories.insert(0, str(self.directory))
        network_libraries, network_env = self._find_network_libraries(modules_tool)
        venv_prefixes = [item.prefix for item in (metadata, base_metadata) if item and item.in_venv]
        commands = host_commands.select_container_commands(metadata, options["host_commands"])
        manifest = ContainerManifest(
            module=module_name,
            root=str(self.revisions.root),
            built_by=VERSION,
            revision=str(self.directory),
            image_paths=[os.path.join(directory, self.image.name) for directory in image_directories],
            runtime=self.runtime.path,
            tool_path=self.runtime.tool_path,
            compression=self.compression,
            can_mount_squashfs=bool(layer) or squashfs.can_mount_squashfs(self.runtime, self.image, self.compression),
            has_layer=bool(layer),
            layer_digest=layer_file.compute_layer_digest(layer, metadata.python_version, self.compression)
            if layer
            else "",
            prefixes=list(dict.fromkeys(venv_prefixes)),
            commands=host_commands.exclude_mpi_launchers(commands, options["host_mpi"]),
            library_binds=host_libraries.resolve_library_binds(
                self.runtime,
                self.image,
                options["host_libraries"],
                network_libraries,
                python=metadata.python,
                binds=layer_binds,
            ),
            network_env=network_env,
            options=build_from_dict(Options, options),
            facts=metadata,
            inputs=inputs,
            **self._probe_runtime(metadata.base_python, layer_binds),
        )
        site_network.verify_network_libraries(self.runtime, self.image, manifest, self.site_binds + layer_binds)
        return manifest

    def write_files(self, manifest: ContainerManifest, image_identity: dict[str, str], *, silent: bool) -> None:
        """Write the launcher, pip if the image has none, the package inventory, the layer and the image."""
        installation.write_revision(manifest)
        if not manifest.facts.has_pip:
            site_packages = self.directory / PIP_PREFIX / manifest.facts.site_packages
            missing_pip.install_pip(
                manifest.facts, site_packages, lambda command: self._run_in_image(manifest, command)
            )
        self._write_inventory(manifest, image_identity, silent=silent)
        if self.layer:
            layer_file.install_layer(
                self.layer, manifest.layer_digest, self.compression, self.revisions, self.directory
            )
        self._compile_bytecode(manifest)
        if self.options["copy_image"]:
            self.revisions.copy_deduplicated(self.image, self.directory / self.image.name)

    def _find_network_libraries(self, modules_tool: Any) -> tuple[list[host_libraries.LibraryRequest], dict[str, str]]:
        """Return the libraries of host_mpi and network_plugin, and the environment variables that select them."""
        libraries: list[host_libraries.LibraryRequest] = []
        variables: dict[str, str] = {}
        if mpi_module := self.options["host_mpi"]:
            mpi_libraries, mpi_path = site_network.find_mpi_libraries_and_libmpi_path(modules_tool, mpi_module)
            libraries.append(mpi_libraries)
            variables |= {interconnect.HOST_MPI_VARIABLE: mpi_module, interconnect.MPI_LIBRARY_VARIABLE: mpi_path}
        # A profile sets network_plugin for all of its modules, including those without NCCL.
        if (plugin := self.options["network_plugin"]) and ACCELERATORS[self.options["accelerator"]].has_nccl:
            libraries.append(site_network.find_plugin_libraries(modules_tool, plugin))
            variables |= {interconnect.NETWORK_PLUGIN_VARIABLE: plugin, **interconnect.PLUGIN_VARIABLES}
        return libraries, variables

    def _probe_runtime(self, python: str, binds: list[str]) -> dict[str, Any]:
        """Return the manifest's fields that depend on the runtime's configuration.

        A setuid runtime creates no user namespace, and a site may give containers a private /dev.
        """
        stat_command = ["stat", "-Lc", "%d:%i", "/proc/self/ns/user", "/dev"]
        command = ["/bin/bash", "-c", _RUNTIME_PROBE, python, *stat_command]
        container_output = self.runtime.run_in_container(self.image, command, binds=binds).stdout.split()
        host_output = run_command(stat_command).stdout.split()
        return {
            # Root never gets a user namespace, so its result is inconclusive.
            "join": "plain" if host_output[0] in container_output and os.geteuid() else "namespace",
            "needs_no_variables": "needs-no-variables" in container_output,
            "hides_devices": host_output[1] not in container_output,
            "runtime_configuration": self.runtime.configuration_path,
            "locales": [item.removeprefix("locale:") for item in container_output if item.startswith("locale:")],
        }

    def _write_inventory(self, manifest: ContainerManifest, image_identity: dict[str, str], *, silent: bool) -> None:
        contents = inventory.scan_container(self.runtime, self.image, manifest.facts, self.site_binds, self.layer)
        for warning in contents["gaps"]:
            print_warning(f"`ebtorch find` will not know all of this module's packages: {warning}", silent=silent)
        contents["packages"] += py_spy.install_py_spy(self.directory)
        if not manifest.facts.has_pip:
            pip_inventory = inventory.scan_directory(self.directory / PIP_PREFIX, f"{manifest.root}/{PIP_PREFIX}")
            contents["packages"] += pip_inventory["packages"]
        inventory.write_inventory(self.directory, contents | {"image": image_identity})

    def _compile_bytecode(self, manifest: ContainerManifest) -> None:
        """Every start imports these files from a read-only mount. This also tests that the layer can be mounted."""
        paths = self.directory / "libexec/python/_ebtorch", self.directory / PIP_PREFIX
        directories = [str(path) for path in paths if path.exists()]
        flags = ["-q", "--invalidation-mode=unchecked-hash"]
        self._run_in_image(manifest, [manifest.facts.base_python, "-m", "compileall", *flags, *directories])

    def _run_in_image(self, manifest: ContainerManifest, command: list[str]) -> None:
        """Run `command` with the revision writable, and with the layer's SquashFS image if that exists yet."""
        layer_binds = manifest.own_binds(self.directory)[2:] if (self.directory / LAYER_FILE).exists() else []
        result = self.runtime.run_in_container(self.image, command, binds=[str(self.directory), *layer_binds])
        if result.returncode:
            raise EasyBuildError("%s cannot run the new revision: %s", self.runtime.path, get_output_tail(result))
