"""Write a revision's package inventory, which a site can search without starting a container."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option
from easybuild.tools.filetools import compute_checksum

from ...model.manifest import INVENTORY_PATH, ImageMetadata
from ...model.urls import redact_credentials
from ..image import images
from ..image.runtime import Runtime, get_output_tail
from ..packages.layer import Layer
from . import package_scan


def identify_image(image: Path, uri: str | None, sources: list[dict[str, Any]]) -> dict[str, str]:
    """Return the image's file name and URI, with the digest in `uri` or else the SHA-256 of the file."""
    identity = {"file": image.name}
    location, digest = images.split_digest(uri) if uri else ("", None)
    if location:
        identity["uri"] = redact_credentials(location)
    if digest:
        return identity | {"digest": digest}
    # Reuse a verified checksum, since an image has gigabytes. With alternative checksums, the matching one is unknown.
    checksum = next((source.get("checksum") for source in sources if Path(source["path"]).absolute() == image), None)
    if isinstance(checksum, dict):
        checksum = checksum.get(image.name)
    if isinstance(checksum, str) and re.fullmatch("[0-9a-f]{64}", checksum) and not build_option("ignore_checksums"):
        return identity | {"sha256": checksum}
    return identity | {"sha256": compute_checksum(str(image), "sha256")}


def scan_container(
    runtime: Runtime, image: Path, metadata: ImageMetadata, binds: list[str], layer: Layer | None
) -> dict[str, Any]:
    """Return the inventory of the image and of any `layer`."""
    directories = ["/"]
    if layer:
        directories, binds = ["/", layer.mount], [*binds, layer.bind]
    # The image's Python may find its own library only after the image's activation.
    python = ["env", f"LD_LIBRARY_PATH={metadata.entered.get('LD_LIBRARY_PATH', '')}", metadata.base_python, "-IS"]
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copyfile(package_scan.__file__, Path(scratch, "package_scan.py"))
        result = runtime.run_in_container(
            image,
            [*python, "/ebtorch-scan/package_scan.py", "/ebtorch-scan/found.json", *directories],
            binds=[*binds, f"{scratch}:/ebtorch-scan"],
            options=["--contain", "--no-home", "--cleanenv", "--pwd", "/"],
        )
        if result.returncode:
            raise EasyBuildError("Listing the image's packages failed: %s", get_output_tail(result))
        contents: dict[str, Any] = json.loads(Path(scratch, "found.json").read_bytes())
    return contents


def scan_directory(directory: Path, container_path: str) -> dict[str, Any]:
    """Return the inventory of `directory`, with paths as they are when it is mounted at `container_path`."""
    scan = package_scan.PackageScan()
    scan.add_environments(directory, container_path)
    return vars(scan)


def write_inventory(revision: Path, contents: dict[str, Any]) -> None:
    (revision / INVENTORY_PATH).write_text(json.dumps(contents, separators=(",", ":")), encoding="utf-8")
