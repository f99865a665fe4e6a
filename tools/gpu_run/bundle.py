"""The bundle holds what a bare machine lacks: Apptainer, Lmod and EasyBuild. ebtorch itself comes from the clone."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

from .running import StepError

MAX_BUNDLE_BYTES = 55_000_000
PACKAGES = "easybuild-framework==5.4.1 easybuild-easyblocks==5.4.1 jinja2==3.1.6 markupsafe==3.0.3 packaging==25.0"
# What is used of each conda environment. The libraries that these load come along.
PARTS = {
    "apptainer": "bin/apptainer bin/*squashfs bin/squashfuse_ll bin/fuse-overlayfs etc/apptainer libexec/apptainer",
    "lmod": "bin/lua lib/lua share/lua/5.* lmod/lmod",
}
LMOD = "lmod/lmod/lmod"
PACK_AGAIN = "Run './run-tests --gpu pack' on a connected machine with this kind of processor, and copy the file here."


def pack_bundle(work: Path, target: Path) -> None:
    """`work` has the conda environments of tools/setup.sh."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        root, temporary_path = Path(scratch, "bundle"), Path(scratch, target.name)
        for name, patterns in PARTS.items():
            _copy_parts((work / name).resolve(), patterns.split(), root / name)
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile", "--target"]
        if subprocess.run([*pip, root / "python", *PACKAGES.split()]).returncode:
            raise StepError("pip could not fetch EasyBuild. Pack on a machine that reaches a package index.")
        # MarkupSafe works without its extension, and then on every Python.
        for extension in (root / "python").rglob("*.so"):
            extension.unlink()
        (root / "architecture").write_text(platform.machine())
        with tarfile.open(temporary_path, "w:gz", compresslevel=6) as archive:
            archive.add(root, ".")
        if (size := temporary_path.stat().st_size) >= MAX_BUNDLE_BYTES:
            raise StepError(
                f"The bundle has {size} bytes, and must stay under {MAX_BUNDLE_BYTES}. Trim PARTS in {__file__}."
            )
        temporary_path.replace(target)


def _copy_parts(prefix: Path, patterns: list[str], target: Path) -> None:
    for path in (path for pattern in patterns for path in prefix.glob(pattern)):
        copy = target / path.relative_to(prefix)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy)
        else:
            shutil.copy(path, copy)
    originals = [prefix / path.relative_to(target) for path in target.rglob("*") if path.is_file()]
    programs = [path for path in originals if path.read_bytes().startswith(b"\x7fELF")]
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, env={"PATH": os.defpath}).stdout
    (target / "lib").mkdir(exist_ok=True)
    for library in set(map(Path, re.findall(r"=> (/.*) \(0x", listing))):
        if library.resolve().is_relative_to(prefix):
            shutil.copy(library, target / "lib" / library.name)


def unpack_bundle(bundle: Path, directory: Path) -> None:
    try:
        with tarfile.open(bundle) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(directory)
        architecture = (directory / "architecture").read_text()
    except (FileNotFoundError, EOFError, tarfile.TarError, zlib.error) as error:
        raise StepError(f"{bundle} is missing or damaged ({error}). {PACK_AGAIN}") from error
    if architecture != platform.machine():
        raise StepError(f"{bundle} is for {architecture}, and this is {platform.machine()}. {PACK_AGAIN}")
    # Apptainer finds its own files at any path. Lmod's scripts name the prefix where they were installed.
    old = (directory / LMOD / "libexec/lmod").read_bytes().partition(b"/bin/lua")[0].removeprefix(b"#!")
    for path in filter(Path.is_file, (directory / LMOD).rglob("*")):
        if old in (text := path.read_bytes()) and b"\0" not in text:
            path.write_bytes(text.replace(old, bytes(directory / "lmod")))
    (directory / "apptainer/var/apptainer/mnt/session").mkdir(parents=True)
