"""Install a layer's SquashFS image in a revision. An unchanged layer is hard-linked to that of an earlier revision."""

from __future__ import annotations

import hashlib
import os
import shutil
from pathlib import Path

from easybuild.tools.filetools import compute_checksum

from ...model.manifest import LAYER_FILE
from ...revisions.store import Revisions, link_or_copy
from ..image import squashfs
from ..packages.layer import Layer


def compute_layer_digest(layer: Layer, *build_settings: str) -> str:
    """Hash the layer's paths, modes and contents with `build_settings`. SquashFS files are not reproducible."""
    digest = hashlib.sha256(repr(build_settings).encode())
    for path in sorted(layer.directory.rglob("*")):
        # Bytecode and conda's history contain the build time.
        if path.parent.name == "__pycache__" or path.match("conda-meta/history"):
            continue
        content = os.readlink(path) if path.is_symlink() else path.is_file() and compute_checksum(str(path), "sha256")
        digest.update(ascii((str(path.relative_to(layer.directory)), path.lstat().st_mode, content)).encode())
    return digest.hexdigest()


def install_layer(layer: Layer, layer_digest: str, compression: str, revisions: Revisions, target: Path) -> None:
    candidates = (
        revisions.get_directory(number) / LAYER_FILE
        for number in revisions.kept()
        if getattr(revisions.load_manifest(number), "layer_digest", "") == layer_digest
    )
    if identical_layer := next(filter(Path.is_file, candidates), None):
        link_or_copy(identical_layer, target / LAYER_FILE)
    else:
        squashfs.create_squashfs(layer.runtime, layer.directory, target / LAYER_FILE, compression)
    for path in layer.pins_directory.iterdir():
        shutil.copyfile(path, target / path.name)
