"""Add programs from conda-forge to a layer, without replacing its Python or torch."""

from __future__ import annotations

import json
import platform
import re
import shutil
from pathlib import Path

from ...model.manifest import ImageMetadata
from .layer import Layer
from .layer_conda import run_conda

CREATE_ARGUMENTS = ("create", "--override-channels", "--channel", "conda-forge")
# Builds need these with a compiler. Without binutils, ar and ld have only prefixed names.
BUILD_TOOLS = ("binutils", "cmake", "make", "ninja")
# Debian's Python expects its compilers and headers under this name.
MULTIARCH = f"{platform.machine().replace('ppc64le', 'powerpc64le')}-linux-gnu"


def install_conda_tools(layer: Layer) -> None:
    specs = layer.options["conda_tools"]
    if any(re.match(r"(gcc|gxx|c-compiler|cxx-compiler|compilers)\b", name) for name in specs):
        specs = [*specs, *BUILD_TOOLS]
    run_conda(layer, layer.to_mounted_path(layer.tools_directory), *CREATE_ARGUMENTS, *specs)
    programs = layer.tools_directory / "bin"
    aliases = {"cc": "gcc", "c++": "g++", **{f"{MULTIARCH}-{name}": name for name in ("gcc", "g++", "gcc-ar")}}
    for alias, name in aliases.items():
        if (programs / name).exists():
            _create_symlink_if_missing(programs / alias, name)
    if layer.base_metadata:
        for headers in layer.tools_directory.glob("*/sysroot/usr/include"):
            _provide_python_headers(layer, layer.base_metadata, headers)
    packages = [json.loads(path.read_text()) for path in sorted(layer.tools_directory.glob("conda-meta/*.json"))]
    pins = [f"{package['name']}={package['version']}={package['build']}\n" for package in packages]
    (layer.pins_directory / "conda-tools.txt").write_text("".join(pins))


def _provide_python_headers(layer: Layer, base_metadata: ImageMetadata, headers: Path) -> None:
    """Put Python's headers in `headers`, which conda-forge's compilers search instead of /usr/include."""
    python = f"python{base_metadata.python_abi}"
    if base_metadata.has_headers:
        _create_symlink_if_missing(headers / MULTIARCH / python, f"/usr/include/{MULTIARCH}/{python}")
        return
    # All builds of one minor release of Python have the same interface for extensions.
    headers_prefix = layer.build_directory / "python-headers"
    build = "=*_cp*t" if "t" in base_metadata.abiflags else ""
    run_conda(layer, headers_prefix, *CREATE_ARGUMENTS, "--no-deps", f"python={base_metadata.python_minor}{build}")
    shutil.copytree(headers_prefix / "include" / python, headers / python)
    for path in (headers / python).iterdir():
        _create_symlink_if_missing(headers / path.name, f"{python}/{path.name}")


def _create_symlink_if_missing(path: Path, target: str) -> None:
    """Keep any file that conda has installed at `path`."""
    path.parent.mkdir(exist_ok=True)
    if not (path.exists() or path.is_symlink()):
        path.symlink_to(target)
