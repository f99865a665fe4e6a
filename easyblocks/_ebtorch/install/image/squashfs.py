"""Create SquashFS images, and test which of them this node can mount."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError

from ...model.layout import LAYER, SQUASHFS_BIND_OPTIONS
from ...model.parameters import COMPRESSIONS
from .runtime import Runtime, get_output_tail, run_command


def get_mksquashfs_options(compression: str) -> list[str]:
    # zstd's default level packs ten times slower, and reads no faster.
    return ["-comp", "zstd", "-Xcompression-level", "3"] if compression == "zstd" else ["-comp", compression]


def create_squashfs(runtime: Runtime, directory: Path, target: Path, compression: str) -> None:
    env = runtime.build_environment()
    if not shutil.which("mksquashfs", path=env["PATH"]):
        raise EasyBuildError("mksquashfs is not on PATH. Install squashfs-tools")
    # Root owns every file in the image, so each must be world-readable whatever the umask was.
    run_command(["chmod", "-R", "a+rX", directory])
    flags = ["-noappend", "-all-root", "-no-xattrs", "-no-progress", "-exit-on-error"]
    result = run_command(["mksquashfs", directory, target, *flags, *get_mksquashfs_options(compression)], env=env)
    if result.returncode:
        raise EasyBuildError("Packing %s failed: %s", target, get_output_tail(result))


def choose_compression(runtime: Runtime, requested: str | None, *, for_layer: bool) -> tuple[str, str]:
    """Return the first compression that mounts, and "". A setuid runtime uses the kernel, which may lack some.

    If none mounts, return gzip and the reason why this node cannot install the module, if there is one.
    """
    for compression in dict.fromkeys([requested, "gzip"] if requested else COMPRESSIONS):
        if error_message := _try_mounting(runtime, compression, for_layer):
            continue
        if requested and compression != requested:
            raise EasyBuildError(
                "%s cannot pack or mount %s files here. Leave compression unset", runtime.path, requested
            )
        return compression, ""
    start_error = _try_mounting(runtime, "gzip", False) if for_layer else error_message
    if re.search(r"namespace|suid|setuid|/dev/fuse", start_error):
        return "gzip", (
            f"{runtime.path} cannot start containers on this node: {start_error}\n"
            "It needs user namespaces or a setuid installation"
        )
    if for_layer:
        return "gzip", (
            f"{runtime.path} cannot mount a layer on this node: {error_message}\n"
            "That takes setuid, or Apptainer with squashfuse. Use another runtime, or an image that has the packages"
        )
    # The test is inconclusive, because a site may allow only SIFs, or only those in its own directories.
    return requested or "gzip", ""


def can_mount_squashfs(runtime: Runtime, image: Path, compression: str) -> bool:
    """Whether `runtime` mounts a SquashFS file in a container of `image`. A site may allow only SIFs."""
    with tempfile.TemporaryDirectory() as scratch:
        content, squashfs_file = Path(scratch, "content"), Path(scratch, "content.sqsh")
        (content / "marker").mkdir(parents=True)
        try:
            create_squashfs(runtime, content, squashfs_file, compression)
        except EasyBuildError:
            return False
        return not runtime.run_in_container(
            image, ["ls", f"{LAYER}/marker"], binds=[f"{squashfs_file}:{LAYER}:{SQUASHFS_BIND_OPTIONS}"]
        ).returncode


def _try_mounting(runtime: Runtime, compression: str, include_layer: bool) -> str:
    """Mount an image with one text file, and read that with the host's cat. Return the error, or ""."""
    host_directories = [path for path in ("/usr", "/bin", "/lib", "/lib64") if os.path.isdir(path)]
    text = "compressible " * 100
    with tempfile.TemporaryDirectory() as scratch:
        root, image = Path(scratch, "root"), Path(scratch, "image.sqsh")
        for directory in *host_directories, "/dev", "/etc", "/proc", "/sys", "/tmp", "/var/tmp", LAYER:
            (root / directory[1:]).mkdir(parents=True)
        (root / "text").write_text(text)
        try:
            create_squashfs(runtime, root, image, compression)
        except EasyBuildError as error:
            return error.msg
        binds, file = list(host_directories), "/text"
        if include_layer:
            binds.append(f"{image}:{LAYER}:{SQUASHFS_BIND_OPTIONS}")
            file = f"{LAYER}/text"
        result = runtime.run_in_container(image, ["/bin/cat", file], binds=binds, options=["--contain", "--no-home"])
    return "" if text in result.stdout else get_output_tail(result, 1)


def check_sif(runtime: Runtime, image: Path) -> None:
    """Fail if `image` is not a SIF, or is truncated."""
    result = run_command([runtime.path, "sif", "list", image])
    if result.returncode:
        raise EasyBuildError("%s is not a SIF image (%s). Fetch or build it again", image, get_output_tail(result, 1))
    ends = re.findall(r"\|\d+-(\d+) *\|", result.stdout)
    size, expected_size = image.stat().st_size, max(map(int, ends), default=0)
    if size < expected_size:
        raise EasyBuildError(
            "%s is truncated: it has %d of %d bytes. Fetch or build it again", image, size, expected_size
        )
