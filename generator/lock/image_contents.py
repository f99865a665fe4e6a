"""Determine the Python version and the packages of an image, by running eb up to its configure step."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.urls import CREDENTIALS_REGISTRY_VARIABLE, strip_credentials

from ..easyconfigs.rendering import render
from ..easyconfigs.wheel_bundle import Bundle
from ..errors import InputError
from ..planning.upstream import configuration


@dataclass
class ImageContents:
    """The report of the easyblock's files/probe/contents.py. The fields are its JSON keys."""

    python: str
    packages: dict[str, dict[str, Any]]  # each has `version`, and `requires` if that is known
    constraints: list[str]  # those that the image sets for pip
    glibc: str = ""
    has_nvcc: bool = False
    abi: str = ""  # the interpreter's own ABI tag, such as cp314t; empty for the default one of `python`

    @property
    def is_free_threaded(self) -> bool:
        return "t" in self.abi

    def get_version(self, name: str) -> str | None:
        return self.packages.get(name, {}).get("version")


def get_toolchain_contents(bundle: Bundle, *, for_addon: bool) -> ImageContents:
    """Return the equivalent of an image's contents for a wheel cell, from the easyconfigs of its modules.

    With `for_addon`, only the modules that the cell depends on count, and not the optional ones that it could use.
    """
    installed = bundle.dependency_packages if for_addon else bundle.available_packages
    packages = {name: {"version": package.version} for name, package in installed.items()}
    # SciPy and every other compiled package of the toolchain are built against this one.
    constraints = [f"numpy=={packages['numpy']['version']}"] if "numpy" in packages else []
    return ImageContents(bundle.python, packages, constraints, bundle.request.get("glibc", ""), has_nvcc=True)


def inspect_image_contents(
    parameters: dict[str, Any], source_directory: Path, credentials_registry: str
) -> ImageContents:
    """Run an easyconfig up to its configure step. A pulled image stays in the source cache, for the installation."""
    values = {key: value for key, value in parameters.items() if not key.startswith(("pip_", "conda_", "torch_index"))}
    values |= {"patches": [], "checksums": values.get("checksums", [])[: len(values.get("sources", []))]}
    site = configuration.read_options(with_paths=True)
    source_path = site.sourcepath if isinstance(site.sourcepath, str) else ":".join(site.sourcepath)
    Path(site.buildpath).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ebtorch-lock-", dir=site.buildpath) as temporary_directory:
        easyconfig = Path(temporary_directory, "image.eb")
        easyconfig.write_text(render.render_easyconfig([values]), encoding="utf-8")
        eb = shutil.which("eb") or str(Path(sys.executable).with_name("eb"))
        command = [
            eb,
            str(easyconfig),
            "--stop=configure",
            "--force",
            f"--sourcepath={source_path}:{source_directory.resolve()}",
        ]
        # Keep eb away from the site's own installations.
        paths = "buildpath", "installpath", "installpath-software", "installpath-modules", "locks-dir", "tmp-logdir"
        command += [f"--{name}={temporary_directory}/{name}" for name in paths]
        # This eb sees only one image, and would assume that the runtime's credentials are for its registry.
        environment = {**os.environ, CREDENTIALS_REGISTRY_VARIABLE: credentials_registry or "none"}
        result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        reports = list(Path(temporary_directory).glob("buildpath/*/*/*/contents.json"))
        if result.returncode or not reports:
            output = (result.stdout + result.stderr).splitlines()
            lines = [line for line in output if "FAILED" in line] or output[-5:]
            raise InputError(strip_credentials("eb could not inspect its image: " + " ".join(lines)))
        return ImageContents(**json.loads(reports[0].read_bytes()))
