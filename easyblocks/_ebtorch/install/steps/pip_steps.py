"""The base class of the easyblocks that install packages with pip."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from easybuild.framework.easyblock import FETCH_STEP
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option, log_path, source_paths
from easybuild.tools.filetools import copy_file, symlink

from ...model.inputs import InputFile
from ...model.parameters import CREDENTIAL_PARAMETER_NAMES
from ...model.urls import find_secrets, redact_credentials
from .. import credentials, easybuild_internals, parameters
from ..image.image_source import find_file
from ..packages import layer_pip, locked_wheels
from ..packages.compiling import Compiler
from ..packages.layer import PipLayer
from .revision_steps import RevisionSteps


class PipSteps(RevisionSteps):
    """Fetch the locked files, keep credentials out of the logs, and prepare to fill a `layer`."""

    builddir: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The log stays private until close_log has redacted it, and so also after a killed run.
        self._log_mode = os.stat(self.logfile).st_mode
        os.chmod(self.logfile, 0o600)
        self.layer: PipLayer | None = None
        self.wheels: dict[str, Path] = {}

    # Parameters

    def read_parameters(self) -> dict[str, Any]:
        """Return the easyconfig's validated parameters, including any credentials."""
        raise NotImplementedError

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The parameters with their credentials redacted, and so safe to store in an installation."""
        values = self.read_parameters()
        return values | {name: redact_credentials(values[name]) for name in CREDENTIAL_PARAMETER_NAMES}

    # Credentials

    @functools.cached_property
    def sensitive_text(self) -> str:
        """The parameters, arguments and environment variables in which this run may have received credentials."""
        values = [self.cfg.get_ref(name) for name in CREDENTIAL_PARAMETER_NAMES]
        return repr([values, sys.argv, dict(os.environ)])

    def run_all_steps(self, *args: Any, **kwargs: Any) -> Any:
        if find_secrets(self.sensitive_text) and not self.dry_run:
            credentials.redact_files_at_exit(easybuild_internals.find_temporary_files(self), self.sensitive_text)
        try:
            return super().run_all_steps(*args, **kwargs)
        except OSError as error:
            raise EasyBuildError("%s. Check the space and your rights there, and run eb again", error) from error

    def close_log(self) -> None:
        """Redact credentials in what EasyBuild keeps: the log, the test report and the easyconfig's copies."""
        super().close_log()
        if not self.dry_run and find_secrets(self.sensitive_text):
            credentials.redact_files(
                [Path(self.logfile), *easybuild_internals.find_archived_easyconfigs(self)], self.sensitive_text
            )
            log_directory = Path(self.installdir, log_path(ec=self.cfg))
            if log_directory.is_dir() and log_directory.stat().st_uid == os.geteuid():
                credentials.keep_private_until_exit(log_directory, self.sensitive_text)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(self.logfile, self._log_mode)

    # Fetching

    @property
    def source_caches(self) -> list[str]:
        return [os.path.join(path, self.name[0].lower(), self.name) for path in source_paths()]

    @property
    def force_download(self) -> bool:
        return build_option("force_download") in ("all", "sources")

    def obtain_file(self, filename: str, *args: Any, **kwargs: Any) -> Any:
        """Return None for a missing checksums.json, which a dry run would report as found and then fail to read."""
        path = super().obtain_file(filename, *args, **kwargs)
        is_missing = self.dry_run and easybuild_internals.is_optional_file(kwargs) and not os.path.exists(path or "")
        return None if is_missing else path

    def obtain_optional_file(self, filename: str | None) -> Path | None:
        """Return the absolute path of the file that a parameter names, or None if the parameter is unset."""
        return Path(self.obtain_file(filename)).absolute() if filename else None

    def fetch_step(self, skip_checksums: bool = False) -> None:
        """Skip the checksums here. The checksum step verifies them, and an image has gigabytes."""
        super().fetch_step(skip_checksums=True)

    def run_step(self, step: str, step_methods: Any) -> None:
        """Append fetch_wheels to the fetch step, however a subclass implements that step."""
        # `options` must not be read before EasyBuild has a value for %(installdir)s.
        if step == FETCH_STEP and self.cfg.get_ref("pip_wheels"):
            step_methods = easybuild_internals.append_step_method(step_methods, self.fetch_wheels)
        super().run_step(step, step_methods)

    def fetch_wheels(self) -> None:
        """Download the files in pip_wheels and pip_build_wheels to the source cache, and verify them."""
        options = self.read_parameters()
        candidates = [options["pip_index_url"], options["torch_index_url"], os.environ.get("PIP_INDEX_URL")]
        index_urls = list(filter(None, candidates))
        for parameter, directory in locked_wheels.DIRECTORY_BY_PARAMETER.items():
            for wheel in map(locked_wheels.parse_locked_url, options[parameter]):
                if self.dry_run:
                    self.dry_run_msg(f"  * {redact_credentials(wheel.url)} would be downloaded")
                    continue
                cache_name = locked_wheels.get_cache_file_name(wheel)
                path = None if self.force_download else find_file(cache_name, self.source_caches)
                if path:
                    locked_wheels.verify_checksum(wheel, path)
                else:
                    path = Path(self.source_caches[0], cache_name)
                    locked_wheels.download_locked_file(wheel, path, index_urls)
                self.wheels[f"{directory}/{wheel.name}"] = path.resolve()

    # Building

    def extract_step(self) -> None:
        """Copy the sources to the build directory. Images and locked wheels are symlinked."""
        for source in self.src:
            target = os.path.join(self.builddir, source["name"])
            if source["name"].lower().endswith(".sif"):
                symlink(source["path"], os.path.join(self.builddir, os.path.basename(target)))
            else:
                copy_file(source["path"], target)
            easybuild_internals.mark_as_unpacked(source, self.builddir)
        for name, path in self.wheels.items():
            Path(self.builddir, name).parent.mkdir(exist_ok=True)
            Path(self.builddir, name).symlink_to(path)

    def create_compiler(
        self,
        layer: PipLayer,
        accelerator: str,
        accelerator_version: str | None,
        default_targets: list[str],
        system_identity: object,
    ) -> Compiler:
        """Return a Compiler for `layer`. `default_targets` apply if neither the easyconfig nor eb names GPUs."""
        return Compiler(
            layer,
            accelerator=accelerator,
            cuda_version=(accelerator_version or "") if accelerator == "cuda" else "",
            site_targets=parameters.get_gpu_targets(self.options, accelerator) or default_targets,
            max_job_count=easybuild_internals.get_parallel_job_count(self),
            system_identity=system_identity,
            source_caches=self.source_caches,
            ignore_cache=self.force_download,
        )

    def patch_step(self, *args: Any, **kwargs: Any) -> None:
        """Defer the patches to patch_layer."""

    def patch_layer(self, layer: PipLayer) -> None:
        super().patch_step(beginpath=str(layer.get_site_packages()))

    def install_addon_requirements(self, compiler: Compiler) -> None:
        """Install an add-on's requirements in the layer of `compiler`, apply the patches, and list the packages."""
        layer_pip.install_requirements(
            compiler, self.obtain_optional_file(compiler.layer.options["pip_requirements_file"])
        )
        self.patch_layer(compiler.layer)
        layer_pip.export_requirements(compiler.layer)

    # Installing

    def collect_inputs(self, known_checksums: dict[str, str]) -> list[InputFile]:
        """Return the files that the easyconfig names, and those that they include.

        `known_checksums` is keyed by path.
        """
        paths = [item["path"] for item in (*self.src, *self.patches)]
        if self.layer:
            paths += self.layer.requirements.files
        easyconfig = os.path.abspath(self.cfg.path or "")
        return [
            InputFile.from_path(path, easyconfig, known_checksums.get(path, ""))
            for path in dict.fromkeys(map(os.path.abspath, paths))
        ]
