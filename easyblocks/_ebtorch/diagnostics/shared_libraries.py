"""Test whether a package's shared libraries load against this torch, and read which GPUs they have code for."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import struct
from importlib import import_module, metadata

from ..model.compiling import TORCH_LIBRARY

# The loader errors that show an incompatibility. A library may also lack the GPU driver, or what its package preloads.
_INCOMPATIBILITY = re.compile(
    r"undefined symbol: _Z\w{0,8}?(2at|3c10|5torch|6caffe2)|lib(torch|c10)\w*\.so|GLIBC|CXXABI"
)
_FATBIN_MAGIC = struct.pack("<IH", 0xBA55ED50, 1)


def list_libraries(package: metadata.Distribution) -> list[str]:
    paths = [str(file.locate()) for file in package.files or [] if re.search(r"\.so(\.\d+)*$", file.name)]
    return list(filter(os.path.isfile, paths))


def list_libraries_linked_to_torch(package: metadata.Distribution) -> list[str]:
    return [path for path in list_libraries(package) if _search_elf(path, TORCH_LIBRARY, first_only=True)]


def _search_elf(path: str, pattern: bytes, *, first_only: bool = False) -> list[re.Match[bytes]]:
    with open(path, "rb") as file:
        if file.read(4) != b"\x7fELF":
            return []
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    matches = [re.search(pattern, content)] if first_only else re.finditer(pattern, content)
    return [match for match in matches if match]


def find_strings(path: str, pattern: bytes) -> set[str]:
    """Return the values of the first group of `pattern` in the ELF file `path`."""
    return {match[1].decode() for match in _search_elf(path, pattern)}


def find_load_error(package: metadata.Distribution) -> str:
    """Return the loader's error if the package's libraries are incompatible with this torch, or ''."""
    errors = {path: _try_load_library(path) for path in list_libraries_linked_to_torch(package)}
    for path, error in errors.items():
        # Some packages ship a library for each accelerator, and load only one of them.
        if error and ("undefined symbol" in error or all(errors.values())):
            return error.replace(path, os.path.basename(path))
    return ""


def _try_load_library(path: str) -> str:
    """Return the loader's error if torch causes one, or ''. It forks, as two libraries may conflict in one process."""
    try:
        import_module("torch")
    except Exception:
        return ""  # Another check reports that.
    read_fd, write_fd = os.pipe()
    child_pid = os.fork()
    if not child_pid:
        try:
            ctypes.CDLL(path)
        except OSError as error:
            os.write(write_fd, os.fsencode(str(error)))
        finally:
            os._exit(0)
    os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        message = os.fsdecode(pipe.read())
    os.waitpid(child_pid, 0)
    return message if _INCOMPATIBILITY.search(message.replace(path, "")) else ""


def list_gpu_targets(path: str) -> list[str]:
    """Return the targets of a library's device code, such as sm_80, compute_90 or gfx90a.

    The targets of AMD's compressed bundles cannot be read.
    """
    targets = find_strings(path, rb"amdgcn-amd-amdhsa--(gfx[0-9a-f]+(-generic)?)")
    for match in _search_elf(path, re.escape(_FATBIN_MAGIC) + b"\x10\0"):
        content, offset = match.string, match.start() + 16
        end = min(offset + struct.unpack_from("<Q", content, offset - 8)[0], len(content))
        while offset + 32 <= end:
            kind, header_size, payload_size, target = struct.unpack_from("<H2xIQ12xI", content, offset)
            if kind in (1, 2):
                targets.add(f"{'compute' if kind == 1 else 'sm'}_{target}")
            offset += max(header_size, 32) + payload_size
    return sorted(targets)
