"""Inspect an image, and verify its torch against the easyconfig."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError

from ...model.accelerators import ACCELERATORS
from ...model.layout import LAYER
from ...model.manifest import ImageMetadata
from .. import static_files
from . import squashfs
from .runtime import Runtime, get_output_tail

# An entrypoint that runs longer is assumed to be a server, and not a wrapper for a command.
ENTRYPOINT_SECONDS = 20


def inspect_image(path: Path) -> ImageMetadata:
    """Return the metadata of the SIF at `path`, which must contain a Python."""
    runtime = Runtime.find_on_path()
    squashfs.check_sif(runtime, path)
    return probe_image(runtime, path)


def probe_image(
    runtime: Runtime,
    image: Path,
    *,
    python: str | None = None,
    binds: Iterable[str] = (),
    commands: Sequence[str] = (),
    tools: Mapping[str, str] | None = None,
) -> ImageMetadata:
    """Return the metadata of `python`, else of the Python with torch, else of the first Python on PATH.

    `commands` are programs to locate, and `tools` is the environment of the layer's conda_tools.
    """
    tools = dict(tools or {})
    arguments = [str(ENTRYPOINT_SECONDS), LAYER, tools.get("PATH", ""), python or "", *commands]
    with tempfile.TemporaryDirectory() as scratch:
        static_files.copy_probe(Path(scratch))
        result = runtime.run_in_container(
            image,
            ["/bin/bash", "/ebtorch-probe/find-python.sh", *arguments],
            binds=[*binds, f"{scratch}:/ebtorch-probe"],
            options=["--contain", "--no-home", "--cleanenv", "--pwd", "/"],
        )
        if result.returncode:
            raise EasyBuildError("%s does not start, or has no /bin/bash: %s", image, get_output_tail(result))
        candidates = [_load_metadata(path, result) for path in sorted(Path(scratch).glob("python-*.json"))]
    if not candidates:
        raise EasyBuildError(
            "%s has no Python 3.8 or later %s. Set image_python to its path, or bring one with conda_env. %s",
            image.name,
            f"at {python}" if python else "on PATH, behind $WITH_CONDA or in a venv",
            get_output_tail(result) if result.stdout.strip() else "",
        )
    with_torch = list({metadata.prefix: metadata for metadata in candidates if metadata.has_torch}.values())
    if len(with_torch) > 1:
        paths = ", ".join(metadata.python for metadata in with_torch)
        raise EasyBuildError("%s has several Pythons with torch: %s. Choose one with image_python", image.name, paths)
    return (with_torch or candidates)[0]._replace(tools_environment=tools)


def _load_metadata(description: Path, result: subprocess.CompletedProcess[str]) -> ImageMetadata:
    """Load one Python's `description`, with the files that find-python.sh wrote beside it."""

    def read_fields(name: str) -> list[str]:
        path = description.with_name(name)
        return os.fsdecode(path.read_bytes()).split("\0")[:-1] if path.exists() else []

    def read_variables(name: str) -> dict[str, str]:
        return dict(field.partition("=")[::2] for field in read_fields(name))

    values = json.loads(description.read_text())
    build = values.pop("torch_build", {})
    metadata = ImageMetadata(
        **values,
        environment=read_variables("environment"),
        activated=read_variables("activated"),
        entrypoint=read_fields("entrypoint"),
        entered=read_variables("entered" if read_fields("entrypoint") else "activated"),
    )
    if metadata.has_torch and not (metadata.torch_version or metadata.torch_error):
        return metadata._replace(torch_error=f"Python died while importing it: {get_output_tail(result, 2)}")
    if not metadata.torch_version:
        return metadata
    versions = {
        name: build.get(accelerator_type.version_attribute) or metadata.packages.get(accelerator_type.version_package)
        for name, accelerator_type in ACCELERATORS.items()
    }
    accelerator = next(filter(versions.get, versions), "cpu")
    if release := build.get(ACCELERATORS[accelerator].release_attribute):
        return metadata._replace(
            accelerator=accelerator, accelerator_version=release, runtime_version=versions[accelerator]
        )
    return metadata._replace(accelerator=accelerator, accelerator_version=versions[accelerator])


def verify_torch(
    metadata: ImageMetadata, *, torch_version: str, accelerator: str, accelerator_version: str | None
) -> None:
    """Fail unless the image has a working torch of this version, built for this accelerator."""
    if not metadata.has_torch:
        raise EasyBuildError(
            "The image's Python (%s) has no torch. Add it with pip_requirements, or set image_python", metadata.python
        )
    if metadata.torch_error:
        raise EasyBuildError("torch does not work in the image: %s. Does it need a bind?", metadata.torch_error)
    if not is_same_release(torch_version, metadata.torch_version or ""):
        raise EasyBuildError(
            "The image has PyTorch %s, but the easyconfig asks for %s. Correct version or torch_version",
            metadata.torch_version,
            torch_version,
        )
    if metadata.accelerator != accelerator:
        raise EasyBuildError(
            "The image's torch %s is a %s build, but the easyconfig asks for %s. Change the image or accelerator",
            metadata.torch_version,
            metadata.accelerator,
            accelerator,
        )
    # Older builds report HIP's build number in place of ROCm's patch level, and an easyconfig may name HIP's version.
    actual_versions = [metadata.accelerator_version, metadata.runtime_version]
    if accelerator_version and not any(
        is_same_release(accelerator_version, version or "", component_count=2) for version in actual_versions
    ):
        raise EasyBuildError(
            "The image's torch is built for %s %s, but the easyconfig asks for %s. Correct accelerator_version",
            accelerator,
            metadata.accelerator_version,
            accelerator_version,
        )


def is_same_release(expected: str, actual: str, component_count: int = 3) -> bool:
    """Compare only the leading numbers, so that 2.4.0a0+f70bd71a48.nv24.06 matches 2.4.0, and 2.0.1 matches 2.0."""
    expected_numbers, actual_numbers = (
        re.findall(r"\d+", re.split(r"[^\d.]", version)[0])[:component_count] for version in (expected, actual)
    )
    return bool(expected_numbers) and expected_numbers == actual_numbers[: len(expected_numbers)]
