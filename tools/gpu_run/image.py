"""Make an image of this machine's own system, Python and torch, with no root and no copy on the way."""

from __future__ import annotations

import contextlib
import functools
import glob
import io
import os
import platform
import re
import shlex
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

from .machine import Machine
from .running import Runner, StepError

VENV = "/opt/machine-venv"
# Of /etc only what programs need, so that no key or password is packed.
SYSTEM = "/bin /sbin /lib /lib64 /usr /etc/alternatives /etc/ld.so.c* /etc/nsswitch.conf /etc/os-release /etc/python3*"
UNUSED = "/usr/share /usr/src /usr/local/share /usr/lib/debug /usr/lib/firmware /usr/lib/jvm /usr/lib/modules"
# The driver stays out, so that the run shows whether the module brings in the node's. A toolkit has two look-alikes.
DRIVER = re.compile(r"(?<!/compat)(?<!/stubs)/(libcuda\.so[^/]*|libnvidia-[^/]*|nvidia-smi)$")
# The runtime shows the host's at these paths.
SHADOWED_PATHS = ("/tmp", "/var/tmp", "/dev")
SIF_ARCHITECTURES = {"x86_64": "2", "aarch64": "4", "ppc64le": "6"}


def _is_within_any(path: str, directories: Iterable[str]) -> bool:
    return any(Path(path).is_relative_to(directory) for directory in directories)


def find_system_paths(machine: Machine) -> list[str]:
    """What the image has at the same path as the machine."""
    if _is_within_any(machine.prefix, SHADOWED_PATHS):
        raise StepError(f"The Python in {machine.prefix} would be shadowed in a container. Name another one in PYTHON.")
    found = [path for pattern in SYSTEM.split() for path in glob.glob(pattern)]
    found += [] if _is_within_any(machine.prefix, found) else [machine.prefix]
    # Such as an MPI in /opt. A library is loaded by the name of a link beside it.
    directories = {os.path.dirname(path) for path in machine.libraries if not DRIVER.search(path)}
    others = [
        directory
        for directory in sorted(directories)
        if not _is_within_any(directory, [*found, *machine.sites, *SHADOWED_PATHS])
    ]
    return found + [str(path) for directory in others for path in Path(directory).glob("*.so*")]


def map_image_paths(machine: Machine) -> dict[str, str]:
    """Map each path of the image to its source on this machine. Other site directories are merged into a venv."""
    sources = {path: path for path in find_system_paths(machine)}
    site = f"{VENV}/lib/{os.path.basename(machine.python)}/site-packages"
    for directory in machine.sites:
        for name in sorted(os.listdir(directory)):
            sources.setdefault(f"{site}/{name}", os.path.realpath(f"{directory}/{name}"))
    return sources


def generate_image_files(machine: Machine) -> dict[str, str]:
    inside = find_system_paths(machine)
    programs = [
        f"{VENV}/bin",
        *(directory for directory in machine.path if _is_within_any(directory, inside)),
        "/usr/bin",
        "/bin",
    ]
    parents = set(map(os.path.dirname, inside))
    libraries = [
        directory for directory in machine.library_path if _is_within_any(directory, inside) or directory in parents
    ]
    libraries.append("/.singularity.d/libs")
    variables = {"PATH": ":".join(dict.fromkeys(programs)), "LD_LIBRARY_PATH": ":".join(libraries)}
    return {
        "/.singularity.d/env/10-machine.sh": "".join(
            f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()
        ),
        "/.singularity.d/labels.json": f'{{"torch": "{machine.torch}"}}\n',
        f"{VENV}/pyvenv.cfg": f"home = {os.path.dirname(machine.python)}\ninclude-system-site-packages = true\n",
        **dict.fromkeys(["/etc/group", "/etc/hosts", "/etc/passwd", "/etc/resolv.conf"], ""),
    }


def write_tar_archive(archive: tarfile.TarFile, machine: Machine, work: Path) -> None:
    unused = {*UNUSED.split(), f"{machine.prefix}/pkgs", f"{machine.prefix}/envs", *machine.sites, str(work)}

    def filter_entry(image_path: str, source: str, entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = source + f"/{entry.name}".removeprefix(image_path)
        if path in unused or DRIVER.search(path) or re.search(r"_static\w*\.a$", path) or entry.isdev():
            # Or else another name of this file would be packed as a link to it.
            archive.inodes = {key: name for key, name in archive.inodes.items() if name != entry.name}  # type: ignore[attr-defined]
            return None
        entry.mode = 0o755 if entry.mode & 0o100 else 0o644
        return entry if entry.issym() or os.access(path, os.R_OK) else None

    def add_entry(path: str, kind: bytes, data: bytes = b"", link: str = "") -> None:
        entry = tarfile.TarInfo(path[1:])
        entry.type, entry.mode, entry.size, entry.linkname = kind, 0o755, len(data), link
        archive.addfile(entry, io.BytesIO(data))

    for path in "/.singularity.d/libs", "/dev", "/proc", "/sys", "/tmp", "/var/tmp":
        add_entry(path, tarfile.DIRTYPE)
    for path, text in generate_image_files(machine).items():
        add_entry(path, tarfile.REGTYPE, os.fsencode(text))
    for name in "python", "python3":
        add_entry(f"{VENV}/bin/{name}", tarfile.SYMTYPE, link=machine.python)
    for image_path, source in map_image_paths(machine).items():
        if os.path.lexists(source):
            archive.add(source, image_path, filter=functools.partial(filter_entry, image_path, source))


def build_sif(run: Runner, machine: Machine, squashfs: Path, sif: Path) -> None:
    options = ["-tar", "-comp", "lz4", "-all-root", "-no-xattrs", "-no-duplicates", "-quiet", "-no-progress"]
    command = ["mksquashfs", "-", str(squashfs), *options, "-mem", "512M"]
    with (
        contextlib.suppress(BrokenPipeError),
        subprocess.Popen(command, stdin=subprocess.PIPE, env=run.env) as packer,
        tarfile.open(fileobj=packer.stdin, mode="w|", bufsize=2**16, format=tarfile.GNU_FORMAT) as archive,
    ):
        archive.copybufsize = 2**16  # type: ignore[attr-defined]
        write_tar_archive(archive, machine, run.working_directory)
    if packer.wait():
        raise StepError(f"mksquashfs failed. If {squashfs.parent} is full, name another directory in TMPDIR.")
    partition = ["--datatype", "4", "--parttype", "2", "--partfs", "1", "--groupid", "1"]
    run("apptainer", "sif", "new", sif)
    run("apptainer", "sif", "add", *partition, "--partarch", SIF_ARCHITECTURES[platform.machine()], sif, squashfs)
