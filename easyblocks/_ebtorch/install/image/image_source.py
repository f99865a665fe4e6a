"""Locate the image that an easyconfig specifies: a SIF, a definition file or image_uri.

`options` are the validated parameters of a container module.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from easybuild.tools.build_log import EasyBuildError

from ...model.manifest import ImageMetadata
from .. import static_files
from . import images
from .runtime import Runtime, get_output_tail


def find_file(name: str, directories: list[str]) -> Path | None:
    """Return the file `name` in the first of `directories` that has it."""
    for directory in directories:
        if os.path.isfile(os.path.join(directory, name)):
            return Path(directory, name)
    return None


def select_source(sources: list[dict[str, Any]], image_uri: str | None) -> Path | None:
    """Return the SIF or definition file among EasyBuild's `sources`, or None if `image_uri` is to be pulled."""

    def filter_by_suffix(suffix: str) -> list[Path]:
        return [Path(source["path"]) for source in sources if source["name"].lower().endswith(suffix)]

    # A SIF that accompanies a definition file is its base image.
    paths = filter_by_suffix(".def") or filter_by_suffix(".sif")
    if len(paths) + bool(image_uri) != 1:
        raise EasyBuildError("Give one image: a .sif or .def file in sources, or image_uri")
    return paths[0].absolute() if paths else None


def get_pull_destination(options: dict[str, Any], source_caches: list[str]) -> Path:
    """Return the path to which image_uri has been pulled, or should be."""
    directories = [*source_caches, *options["image_dirs"]] if options["copy_image"] else options["image_dirs"]
    name = images.get_image_file_name(options["image_uri"])
    return find_file(name, directories) or Path(directories[0], name)


def build_from_definition(runtime: Runtime, definition: Path, options: dict[str, Any], compression: str) -> Path:
    """Build the `definition` file in the build directory, and return the SIF."""
    if not options["copy_image"]:
        raise EasyBuildError("copy_image is False, but a built image is not in image_dirs. Leave it True")
    # Use a subdirectory, because the base image may have the same name.
    image = definition.parent / "built" / f"{definition.stem}.sif"
    images.build_image(runtime, definition, image, compression=compression)
    return image


def check_location(image: Path, options: dict[str, Any]) -> None:
    """Fail if the image is not copied and the module would not find it in image_dirs."""
    if not options["copy_image"] and not find_file(image.name, options["image_dirs"]):
        directory = options["image_dirs"][0]
        raise EasyBuildError("copy_image is False, so %s must be in image_dirs. Move it to %s", image, directory)


def write_lock_input(runtime: Runtime, image: Path, metadata: ImageMetadata, binds: list[str], directory: Path) -> None:
    """Write the image's packages to contents.json in `directory`. `ebtorch lock` resolves a layer against them."""
    static_files.copy_probe(directory / "probe")
    variables = [f"{name}={metadata.entered.get(name, '')}" for name in ("PYTHONPATH", "PIP_CONSTRAINT")]
    script = [metadata.python, "-s", f"{directory}/probe/contents.py", f"{directory}/contents.json"]
    result = runtime.run_in_container(
        image, ["env", *variables, *script, *metadata.compilers], binds=[*binds, str(directory)]
    )
    if result.returncode:
        raise EasyBuildError("Listing the image's packages failed: %s", get_output_tail(result))
