"""freeze-image: write one standalone image of the loaded modules and the user's packages.

The base image is mounted a second time, where no bind mount shadows any of it. The host's mksquashfs reads it there,
through /proc, together with the files from contents.py. So nothing is extracted, and nothing needs root.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import math
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ... import command_context
from ...model import loaded, read_permissions
from ...model.errors import CommandError
from ...model.layout import LAYER
from ...startup import running_python
from .contents import ImageContents

IMAGE_MOUNT = Path("/ebtorch-image")
COMPRESSIONS = ("gzip", "zstd", "lz4")
# If the container has a user namespace, FUSE serves only the processes in it.
ENTER_NAMESPACE_SCRIPT = (
    '[[ /proc/$0/ns/user -ef /proc/self/ns/user ]] || exec nsenter -U -t "$0" --preserve-credentials "$@"; exec "$@"'
)
# The values of `sif add --partarch`.
SIF_ARCHITECTURES = {"x86_64": "2", "aarch64": "4", "ppc64le": "6"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the new image, such as mine.sif")
    parser.add_argument(
        "--compression", choices=COMPRESSIONS, default="gzip", help="gzip, the default, is slow but mounts everywhere"
    )


def run(file: Path, compression: str) -> None:
    """Write one standalone image of the module, the loaded add-ons, and your packages or the active venv."""
    if os.path.lexists(file):
        raise CommandError(f"{file} exists already. Remove it, or name another file.")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise CommandError(f"cannot write to the directory {file.parent}. Name a file in another one.")
    image = os.environ.get("APPTAINER_CONTAINER") or os.environ["SINGULARITY_CONTAINER"]
    if "_FREEZING" not in os.environ:
        _restart_with_image_mounted(image, ["--compression", compression, "--", str(file)])
    if not (IMAGE_MOUNT / ".singularity.d").is_dir():
        raise CommandError(f"the runtime has not mounted {image} a second time.")
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
    # Keep pip from changing the user's packages meanwhile.
    if os.access(command_context.USER_DIRECTORY.path, os.W_OK):
        command_context.USER_DIRECTORY.acquire_lock(
            command_context.get_manifest().architecture, command_context.print_warning
        )
    _write_image(file.absolute(), Path(image), ImageContents(IMAGE_MOUNT), compression)


def _restart_with_image_mounted(image: str, arguments: list[str]) -> None:
    """Rerun the command in a new container, because a running one cannot mount anything."""
    listing = subprocess.run([*_get_runtime_command(), "sif", "list", image], stdout=subprocess.PIPE, text=True).stdout
    partition = re.search(r"(?m)^\s*(\d+) *\|.*Squashfs/\*System", listing)
    if not partition or "Overlay" in listing or re.search("[,:]", image):
        raise CommandError(f"{image} is not a SIF with one SquashFS file system, at a path with no comma or colon.")
    bind = f"{image}:{IMAGE_MOUNT}:id={partition[1]},image-src=/,ro"
    modules = loaded.read_from_environment().serialize()
    assignments = ["_FREEZING=1", "EBTORCH_MOUNT=private", f"{loaded.VARIABLE}={modules}"]
    with_bind = ["bash", "-pc", 'APPTAINER_BIND=$APPTAINER_BIND,$0 exec "$@"', bind]
    command = [sys.executable, f"{running_python.ROOT}/libexec/python/tools.py", "freeze-image", *arguments]
    command_context.exec_command([command_context.get_host_env_stub(), *assignments, *with_bind, *command])


def _get_runtime_command() -> list[str]:
    """Return the command that runs the host's runtime without the module's binds and other runtime variables."""
    manifest = command_context.get_manifest()
    script = 'unset "${!APPTAINER@}" "${!SINGULARITY@}"; PATH=$PATH:$1; [[ -x $0 ]] && exec "$0" "${@:2}"; exit 127'
    return [command_context.get_host_env_stub(), "bash", "-pc", script, manifest.runtime, manifest.tool_path]


def _write_image(file: Path, base_image: Path, contents: ImageContents, compression: str) -> None:
    _print_progress(1, "Measuring")
    base_paths = [path for path in sorted(IMAGE_MOUNT.iterdir()) if path.name != ".singularity.d"]
    layer_paths = [Path(LAYER)] if contents.keeps_layer else []
    copied_size = _get_total_size([part.site for part in contents.parts])
    copied_size += sum(path.stat().st_size for part in contents.parts for path in part.files.values())
    image_size = base_image.stat().st_size + copied_size + _get_total_size(layer_paths)
    # The SquashFS file system briefly exists twice: as a file, and in the SIF.
    check_free_space({Path(tempfile.gettempdir()): copied_size, file.parent: 2 * image_size})
    unreadable = _find_unreadable_paths(IMAGE_MOUNT)
    with contextlib.ExitStack() as cleanup:
        staging = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="freeze-image-")))
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent)))
        squashfs, temporary_image, exclude_file = scratch / "system.sqsh", scratch / "image.sif", scratch / "excluded"

        _print_progress(2, f"Copying {', '.join(part.title for part in contents.parts) or 'settings'}")
        contents.write_to(staging)

        _print_progress(3, f"Packing with {compression}")
        exclude_file.write_bytes(b"".join(os.fsencode(f"{_get_host_path(path)}\n") for path in unreadable))
        if not _run_mksquashfs([*base_paths, *layer_paths, *staging.iterdir()], squashfs, exclude_file, compression):
            raise CommandError(f"mksquashfs failed, and {file} was not written. Check the quota of {file.parent}.")

        _print_progress(4, "Writing the image")
        if not _create_sif(temporary_image, squashfs):
            raise CommandError(f"the runtime could not write the image, and {file} was not written. Check your quota.")
        squashfs.unlink()

        _print_progress(5, "Trying it")
        _test_image(temporary_image, contents.prefix)
        with temporary_image.open("rb") as written:
            os.fsync(written.fileno())
        temporary_image.chmod(0o777 & ~os.umask(0o077))
        private_path = _restrict_image_permissions(temporary_image, contents)
        temporary_image.rename(file)
    size = _format_megabytes(file.stat().st_size)
    print(f"Wrote {file}, {size}. {contents.prefix}/contents.txt in it lists what it holds.")
    if private_path:
        print(f"Only you can read it, as with {private_path}. 'chmod a+r {file}' opens it to others.")
    for note in contents.omitted:
        print(f"Left out: {note}")
    if unreadable:
        print(
            f"Left out: {len(unreadable)} files and directories of the base's image that you may not read, "
            f"such as {unreadable[0]}"
        )


def _run_mksquashfs(sources: list[Path], output: Path, exclude_file: Path, compression: str) -> bool:
    """Run the host's mksquashfs on paths of this container. Returns whether it succeeded."""
    search_path = f"PATH={command_context.get_manifest().tool_path}:/usr/bin:/bin:/usr/sbin:/sbin"
    command = [
        command_context.get_host_env_stub(),
        search_path,
        "bash",
        "-pc",
        ENTER_NAMESPACE_SCRIPT,
        str(os.getpid()),
    ]
    command += ["mksquashfs", *map(_get_host_path, sources), str(output)]
    command += ["-comp", compression, "-all-root", "-no-xattrs", "-exit-on-error", "-ef", str(exclude_file)]
    if compression == "zstd":
        command += ["-Xcompression-level", "3"]
    return subprocess.call(command, stdout=2 if os.isatty(2) else subprocess.DEVNULL) == 0


def _create_sif(output: Path, squashfs: Path) -> bool:
    """Create a SIF whose primary system partition is `squashfs`. Returns whether it succeeded."""
    options = ["--datatype", "4", "--parttype", "2", "--partfs", "1"]
    options += ["--partarch", SIF_ARCHITECTURES[platform.machine()], "--groupid", "1"]
    steps = ["new", str(output)], ["add", *options, str(output), str(squashfs)]
    return all(subprocess.call([*_get_runtime_command(), "sif", *arguments]) == 0 for arguments in steps)


def _restrict_image_permissions(image: Path, contents: ImageContents) -> str:
    """Make `image` no more readable than the user's files in it. Returns one that its group cannot read, or ''."""
    sources = [command_context.USER_DIRECTORY.get_squashfs_path()] if running_python.uses_squashfs() else []
    for part in contents.parts:
        if part.belongs_to_user:
            sources += map(str, [*part.site.parents, *part.files.values()])
            sources += read_permissions.walk_paths(str(part.site))
    return read_permissions.restrict_permissions(str(image), filter(os.path.lexists, sources))


def _test_image(image: Path, prefix: str) -> None:
    """Check that its Python starts without this site's binds and variables, and imports torch if this one can."""
    options = ["--contain", "--no-home", "--cleanenv", "--pwd", "/"]
    if os.geteuid() == 0:
        options.append("--userns")
    imports = "sys, torch" if importlib.util.find_spec("torch") else "sys"
    code = f"import {imports}; sys.exit(sys.prefix != {prefix!a})"
    if subprocess.call([*_get_runtime_command(), "--silent", "exec", *options, image, "python", "-c", code]):
        raise CommandError(
            "Python or torch does not work in the new image, so it was not kept. It may need a library of this host."
        )


def _get_host_path(path: Path) -> str:
    return f"/proc/{os.getpid()}/root{path}"


def _print_progress(step: int, text: str) -> None:
    print(f"[{step}/5] {text}...", file=sys.stderr, flush=True)


def _format_megabytes(size: int) -> str:
    return f"{math.ceil(size / 10**6):,} MB"


def _get_total_size(directories: list[Path]) -> int:
    entries = (entry for directory in directories for entry in os.walk(directory))
    paths = (os.path.join(parent, name) for parent, _, files in entries for name in files)
    return sum(os.path.getsize(path) for path in paths if os.path.isfile(path))


def _find_unreadable_paths(root: Path) -> list[Path]:
    """If the kernel mounts an image, rather than FUSE, some of its files are readable only by root."""
    paths = (Path(parent, name) for parent, subdirectories, files in os.walk(root) for name in subdirectories + files)
    return [path for path in paths if not os.access(path, os.R_OK) and not path.is_symlink()]


def check_free_space(required_bytes: dict[Path, int]) -> None:
    """Raise CommandError if a file system has less space than its directories in `required_bytes` need together."""
    for directory in required_bytes:
        device = directory.stat().st_dev
        required = sum(size for path, size in required_bytes.items() if path.stat().st_dev == device)
        free = shutil.disk_usage(directory).free
        if free < required:
            raise CommandError(
                f"this needs about {_format_megabytes(required)} in {directory} while it works, but only "
                f"{_format_megabytes(free)} are free. Name a file in another directory, or set TMPDIR. "
                "Nothing was written."
            )
