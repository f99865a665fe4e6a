"""Convert a SIF into a container entry."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic.pytorchcontainer import inspect_image

from ..errors import InputError
from ..patches.rules import compute_sha256


def create_entry(path: Path) -> dict[str, Any]:
    sha256 = compute_sha256(path)
    image = inspect_image(path.absolute())
    release = re.match(r"\d+(\.\d+)*", image.torch_version or "")
    if image.torch_error:
        raise InputError(f"torch does not work in the image: {image.torch_error}", path)
    if not release:
        raise InputError("the image has no torch; write an entry that adds it with 'wheels' or 'conda_env'", path)
    accelerator_minor = ".".join((image.accelerator_version or "").split(".")[:2])
    return {
        "pytorch": release[0],
        "accelerator": "/".join(filter(None, (image.accelerator, accelerator_minor))),
        "python": image.python_minor,
        "sources": path.name,
        "checksums": sha256,
        "image_dirs": [str(path.absolute().parent)],
        **_get_frozen_image_settings(path, image.labels, {*image.scripts, *image.programs}),
    }


def _get_frozen_image_settings(path: Path, labels: str, available_commands: set[str]) -> dict[str, Any]:
    """Return settings from freeze-image's label, if present. The suffix distinguishes the module from its base."""
    try:
        frozen = json.loads(json.loads(labels)["org.ebtorch.frozen"])
    except (ValueError, KeyError):
        return {}
    modules = [line.partition(": ")[2].partition(",")[0] for line in frozen["modules"]]
    return {
        "suffix": "-" + re.sub(r"[^A-Za-z0-9_.+-]", "_", path.stem),
        "description": f"A frozen environment, made from {' and '.join(modules)}.",
        "host_commands": [name for name in frozen["commands"] if name in available_commands],
    }
