"""Locate the site's MPI and NCCL network plugin on the host, and test them in the image."""

from __future__ import annotations

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.environment import restore_env
from easybuild.tools.modules import get_software_root_env_var_name

from ...model import interconnect
from ...model.layout import LIBRARIES
from ...model.manifest import ContainerManifest
from .. import static_files
from .host_libraries import SYSTEM_DIRECTORY_PATTERN, LibraryRequest, find_library_dependencies
from .runtime import Runtime, get_output_tail

# The image's copies of these libraries would be incompatible with the site's MPI or plugin.
_NETWORK_LIBRARY_PATTERN = re.compile(
    r"lib(mpi|open-|pmi|prrte|mca_|hwloc|event|fabric|cxi|uc[cmpst]|ibverbs|rdmacm|xpmem|psm)"
)
_PLUGIN_SUBDIRECTORIES = ("libfabric", "openmpi", "pmix", "ucc", "ucx")
_CHECK_SCRIPT = """
import json, os, sys
sys.path.append(sys.argv[1])
from _ebtorch.diagnostics import interconnect
mpi = interconnect.check_mpi(sys.argv[2]) if sys.argv[2] else []
print("\\n" + json.dumps([mpi, interconnect.check_plugin() if sys.argv[3] else ""]))
"""


def _find_module_library_directories(modules_tool: Any, parameter: str, module: str) -> list[str]:
    """Return the library directories of `module`. With RPATH, they need not be on a search path."""
    before = dict(os.environ)
    try:
        if not modules_tool.exist([module])[0]:
            raise EasyBuildError("%s names the module %s, which cannot be loaded here", parameter, module)
        modules_tool.load([module])
        after = dict(os.environ)
    finally:
        restore_env(before)

    def get_search_path(name: str) -> list[str]:
        """Return the entries of the variable `name`, with those that the module added first."""
        entries = list(filter(None, after.get(name, "").split(":")))
        return sorted(entries, key=before.get(name, "").split(":").__contains__)

    def list_library_directories(prefixes: list[str]) -> list[str]:
        return [f"{prefix}/{name}" for prefix in prefixes if prefix for name in ("lib", "lib64", "lib/release")]

    module_root = after.get(get_software_root_env_var_name(module.partition("/")[0]), "")
    added_paths = [path for path in get_search_path("PATH") if path not in before.get("PATH", "").split(":")]
    directories = list_library_directories([module_root]) + get_search_path("LD_LIBRARY_PATH")
    directories += list_library_directories([os.path.dirname(path) for path in added_paths])
    return list(dict.fromkeys(directories))


def _create_library_request(library: Path, names: list[str], search_directories: list[str]) -> LibraryRequest:
    """Request `library` under each of `names`, with its network libraries, their plugins and their data."""
    search_path = ":".join(search_directories)
    dependencies = find_library_dependencies(str(library), search_path)
    network_libraries = {name: path for name, path in dependencies.items() if _NETWORK_LIBRARY_PATTERN.match(name)}
    parents = {Path(path).resolve().parent for path in (str(library), *network_libraries.values())}
    library_directories = {path for path in parents if not SYSTEM_DIRECTORY_PATTERN.fullmatch(str(path))}
    plugins = [
        str(path)
        for directory in sorted(library_directories)
        for name in _PLUGIN_SUBDIRECTORIES
        for path in sorted(directory.glob(f"{name}/*.so"))
    ]
    # These libraries find their plugins, configuration and help files by compiled-in paths.
    prefixes = {directory.parent for directory in library_directories if directory.name in ("lib", "lib64")}
    directories = library_directories | {prefix / name for prefix in prefixes for name in ("etc", "share")}
    subdirectories = {directory / name for directory in directories for name in _PLUGIN_SUBDIRECTORIES}
    bound_directories = [str(path) for path in sorted(prefixes | directories | subdirectories) if path.is_dir()]
    libraries = {**network_libraries, **dict.fromkeys(names, str(library))}
    return LibraryRequest(libraries, plugins, bound_directories, search_path)


def find_mpi_libraries_and_libmpi_path(modules_tool: Any, module: str) -> tuple[LibraryRequest, str]:
    """Return the libraries of the MPI `module`, and the path of its libmpi."""
    directories = _find_module_library_directories(modules_tool, "host_mpi", module)
    for library in (path for directory in directories for path in sorted(Path(directory).glob("libmpi.so.*"))):
        if re.fullmatch(r"libmpi\.so\.\d+", library.name):
            # Debian's MPICH has the same ABI under another name.
            names = [library.name]
            if library.name == "libmpi.so.12":
                names.append("libmpich.so.12")
            return _create_library_request(library, names, directories), str(library)
    raise EasyBuildError("host_mpi names %s, which has no libmpi.so.N. On a Cray, name cray-mpich-abi", module)


def find_plugin_libraries(modules_tool: Any, plugin: str) -> LibraryRequest:
    """Return the libraries of `plugin`, which is a module, a directory or a file."""
    if not plugin.startswith("/"):
        directories = _find_module_library_directories(modules_tool, "network_plugin", plugin)
    else:
        directories = [plugin, f"{plugin}/lib", f"{plugin}/lib64"]
    candidates = [path for directory in directories for path in sorted(Path(directory).glob("lib[nr]ccl-net*.so"))]
    for library in filter(Path.is_file, [Path(plugin), *candidates] if plugin.startswith("/") else candidates):
        return _create_library_request(library, interconnect.get_plugin_filenames(), directories)
    raise EasyBuildError("network_plugin names %s, which has no libnccl-net*.so or librccl-net*.so", plugin)


def verify_network_libraries(runtime: Runtime, image: Path, manifest: ContainerManifest, binds: list[str]) -> None:
    """Fail if the site's MPI or network plugin does not work in the image, or a required plugin is missing."""
    options = manifest.options
    variables = {**options.multinode_env, **manifest.network_env, **options.container_env}
    requiring_setting = interconnect.find_setting_requiring_plugin(variables) if manifest.accelerator.has_nccl else ""
    mpi_library = variables.get(interconnect.MPI_LIBRARY_VARIABLE, "")
    plugin = variables.get(interconnect.NETWORK_PLUGIN_VARIABLE, "")
    if not (mpi_library or plugin or requiring_setting):
        return
    image_variables = manifest.facts.entered
    paths = [options.container_paths.get("LD_LIBRARY_PATH"), LIBRARIES, image_variables.get("LD_LIBRARY_PATH")]
    check_variables: dict[str, str] = {
        name: image_variables[name] for name in ("NCCL_NET_PLUGIN", "PYTHONPATH") if name in image_variables
    }
    check_variables |= {name: value for name, value in variables.items() if name == "NCCL_NET_PLUGIN"}
    check_variables["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    with tempfile.TemporaryDirectory() as scratch:
        static_files.copy_package(Path(scratch))
        command = [
            "env",
            *map("=".join, check_variables.items()),
            manifest.facts.python,
            "-Bsc",
            _CHECK_SCRIPT,
            "/ebtorch-trial",
        ]
        mounts = [*binds, *manifest.library_binds, f"{scratch}:/ebtorch-trial"]
        result = runtime.run_in_container(image, [*command, mpi_library, plugin or requiring_setting], binds=mounts)
    if result.returncode:
        raise EasyBuildError(
            "Trying the site's MPI and network plugin in the image failed: %s", get_output_tail(result)
        )
    mpi_errors, plugin_error = json.loads(re.findall(r"(?m)^\[\[.*", result.stdout)[-1])
    if mpi_errors:
        raise EasyBuildError(
            "host_mpi %s is incompatible with the image: %s. %s",
            options.host_mpi,
            "; ".join(mpi_errors),
            _get_hint(mpi_errors[0]),
        )
    if plugin_error and plugin:
        raise EasyBuildError(
            "network_plugin %s is incompatible with the image: %s. %s", plugin, plugin_error, _get_hint(plugin_error)
        )
    if plugin_error:
        raise EasyBuildError(
            "The settings have %s, so no job on several nodes could start: %s. "
            "Set network_plugin to the module or the directory of your aws-ofi-nccl or aws-ofi-rccl",
            requiring_setting,
            plugin_error,
        )


def _get_hint(error: str) -> str:
    if re.search(r"GLIBC_", error):
        return "Use an image whose C library is as new as the host's"
    return "Add the library that it misses to host_libraries" if "not load" in error else "Name another one"
