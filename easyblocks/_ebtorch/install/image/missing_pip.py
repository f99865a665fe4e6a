"""Install pip for an image that has none."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError

from ...model.manifest import ImageMetadata
from .. import static_files


def install_pip(
    image_metadata: ImageMetadata, site_packages: Path, run_in_image: Callable[[list[str]], object]
) -> None:
    """Unpack the wheel of the image's ensurepip into `site_packages`, or else copy the pip beside EasyBuild."""
    if image_metadata.pip_wheel:
        run_in_image(
            [image_metadata.base_python, "-m", "zipfile", "--extract", image_metadata.pip_wheel, str(site_packages)]
        )
        return
    for pip in metadata.distributions(name="pip"):
        # pip's Requires-Python has the form >=3.10.
        if _parse_minor_version(image_metadata.python_version) >= _parse_minor_version(pip.metadata["Requires-Python"]):
            source = Path(str(pip.locate_file("")))
            for directory in source / "pip", *source.glob(f"pip-{pip.version}*-info"):
                static_files.copy_file_contents(directory, site_packages / directory.name)
            return
    raise EasyBuildError(
        "The image has neither pip nor ensurepip, and the pip beside EasyBuild does not run on the image's Python %s. "
        "Add pip to the image, or install an older pip beside EasyBuild",
        image_metadata.python_version,
    )


def _parse_minor_version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]
