"""Check the MPI library and the NCCL plugin that this Python loads, for the easyblock and for pytorch-doctor."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import re
import subprocess
import sys
from importlib import import_module

from ..model import files, interconnect
from ..startup import torch_compatibility
from . import shared_libraries

# The packages of an image that may be linked to an MPI.
_MPI_USERS = ("deepspeed", "h5py", "horovod", "mpi4py", "torch")
# By the version in libmpi's soname.
_MPI_ABIS = {"12": "MPICH's", "40": "Open MPI's"}
_MPI_SONAME = rb"\0libmpi(?:ch)?\.so\.(\d+)\0"
_PLUGIN_SYMBOL = rb"ncclNetPlugin_v(\d+)\0"


def get_mpi_version(library: str) -> str:
    """Raises OSError if `library` does not load. MPI allows this query before MPI_Init."""
    buffer, length = ctypes.create_string_buffer(1 << 16), ctypes.c_int()
    ctypes.CDLL(library).MPI_Get_library_version(buffer, ctypes.byref(length))
    first_field = re.split(r"[,\n]", buffer.value.decode(errors="replace"))[0]
    return " ".join(first_field.split())


def check_mpi(library: str) -> list[str]:
    """Return an error if `library` does not load, or one for each package that is linked to another MPI ABI."""
    try:
        get_mpi_version(library)
    except OSError as error:
        return [f"{os.path.basename(library)} does not load: {error}"]
    site_abi = library.rpartition(".")[2]
    errors = []
    for name, package in torch_compatibility.find_importable_packages().items():
        if name not in _MPI_USERS:
            continue
        paths = shared_libraries.list_libraries(package)
        if name == "torch":
            paths = [path for path in paths if path.endswith("libtorch_cpu.so")]
        # mpi4py's wheels have a library for each ABI.
        abis = {abi for path in paths for abi in shared_libraries.find_strings(path, _MPI_SONAME)}
        if abis and site_abi not in abis:
            errors.append(
                f"{name} is built for {_describe_abi(min(abis))}, and the site's MPI has {_describe_abi(site_abi)}"
            )
    return errors


def _describe_abi(abi: str) -> str:
    return f"{_MPI_ABIS.get(abi, 'another')} ABI (libmpi.so.{abi})"


def _read_plugin_api_versions(library: str) -> set[int]:
    return set(map(int, shared_libraries.find_strings(library, _PLUGIN_SYMBOL)))


def _find_nccl() -> tuple[str, set[int]]:
    """Return the path of torch's NCCL or RCCL, and the plugin API versions that it accepts.

    Old builds link it statically into libtorch.
    """
    with contextlib.suppress(Exception):
        import_module("torch")
    memory_map = files.read_text("/proc/self/maps")
    paths = re.findall(r"/.*/lib(?:[nr]ccl|torch_cuda|torch_hip)\.so[.\d]*$", memory_map, re.M)
    for entry in sys.path:
        paths += glob.glob(f"{glob.escape(entry)}/nvidia/nccl/lib/libnccl.so*")
    for path in sorted(dict.fromkeys(paths), key=lambda path: "libtorch" in path):
        if versions := _read_plugin_api_versions(path):
            return path, versions
    return "", set()


def _load_dependencies(library: str) -> None:
    """Raise OSError if a dependency other than the GPU driver is missing. dlopen reports only the first missing one."""
    output = subprocess.run(["ldd", library], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False).stdout
    for line in os.fsdecode(output).splitlines():
        if re.search(r"version .* not found", line):
            raise OSError(line)
        if line.endswith("=> not found") and not line.split()[0].startswith(interconnect.DRIVER_LIBRARIES):
            # torch may already have loaded it from a private directory.
            ctypes.CDLL(line.split()[0])


def find_plugin() -> str:
    """Return the path of the plugin that NCCL would load, or ''. Raises OSError if that does not load."""
    directories = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), ""]
    for name in interconnect.get_plugin_filenames(os.environ.get("NCCL_NET_PLUGIN", "")):
        try:
            handle = ctypes.CDLL(name)
        except OSError as error:
            if str(error).startswith(f"{name}: cannot open"):
                continue
            # Only a node with a GPU has the driver.
            paths = list(filter(os.path.isfile, (os.path.join(directory, name) for directory in directories)))
            if paths and str(error).startswith("libcuda.so.1: cannot open"):
                _load_dependencies(paths[0])
                return paths[0]
            raise
        # The path is the second field of the loader's struct link_map.
        return os.fsdecode(ctypes.cast(handle._handle, ctypes.POINTER(ctypes.c_char_p))[1])
    return ""


def check_plugin() -> str:
    """Return the reason why NCCL would run without a plugin, or ''."""
    nccl, accepted = _find_nccl()
    try:
        plugin = find_plugin()
    except OSError as error:
        return f"the plugin does not load: {error}"
    if not plugin:
        return f"NCCL finds no plugin, with NCCL_NET_PLUGIN={os.environ.get('NCCL_NET_PLUGIN', '')}"
    offered = _read_plugin_api_versions(plugin)
    if not accepted:
        return "this torch has no NCCL or RCCL that takes a plugin"
    if not offered:
        return "that library is no plugin: it has no symbol ncclNetPlugin_vN"
    if not offered & accepted:
        return (
            f"the plugin is too {'old' if max(offered) < min(accepted) else 'new'}: it offers version "
            f"{' and '.join(map(str, sorted(offered)))} of the interface, "
            f"and {os.path.basename(nccl)} takes {min(accepted)} to {max(accepted)}"
        )
    return ""


def list_fabric_providers() -> list[str] | None:
    """Return the providers of the libfabric that a plugin has loaded, or None if none is loaded."""
    try:
        fabric = ctypes.CDLL("libfabric.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    info, providers = ctypes.c_void_p(), []
    fabric.fi_getinfo(fabric.fi_version(), None, None, ctypes.c_uint64(0), None, ctypes.byref(info))
    fabric.fi_tostr.restype = ctypes.c_char_p
    while info:
        providers += re.findall(r"prov_name: (\w+)", fabric.fi_tostr(info, 0).decode(errors="replace"))
        # The first field of struct fi_info points to the next one.
        info = ctypes.c_void_p.from_address(info.value or 0)
    return sorted(set(providers))


def has_only_tcp(providers: list[str]) -> bool:
    """A provider whose name starts with ofi_ is only a utility layer over another."""
    return all(name in ("net", "shm", "sm2", "sockets", "tcp", "udp") or name.startswith("ofi_") for name in providers)
