"""Resolve `host_libraries` to binds at install time, so that no start has to search the host."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError, print_warning

from ...model.interconnect import DRIVER_LIBRARIES
from ...model.layout import LAYER
from ...model.layout import LIBRARIES as MOUNT
from .runtime import Runtime, get_output_tail, run_command

# The C library and its loader only work as a matching set, so the image keeps its own.
GLIBC_LIBRARY_PATTERN = re.compile(
    r"(ld-.*|ld64|lib(c|m|mvec|dl|rt|pthread|util|resolv|anl|nss_.*|thread_db|BrokenLocale))\.so"
)
SYSTEM_DIRECTORY_PATTERN = re.compile(r"(/usr)?/lib(64|/[\w-]+-linux-gnu)?")


@dataclass
class LibraryRequest:
    """`libraries` maps names in the container to host paths. They load `plugins`, and need `directories` bound."""

    libraries: dict[str, str] = field(default_factory=dict)
    plugins: list[str] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    # The LD_LIBRARY_PATH with which to resolve their dependencies on the host.
    search_path: str = ""


def resolve_library_binds(
    runtime: Runtime,
    image: Path,
    entries: list[str],
    requests: Sequence[LibraryRequest],
    *,
    python: str,
    binds: list[str],
) -> list[str]:
    """Return binds that replace the image's libraries with the host's, and add the dependencies that the image lacks.

    `entries` is the parameter host_libraries, whose libraries must load in `python`. Those of `requests` are not
    tested here, because some load only together with torch.
    """
    libraries = _resolve_entries(entries)
    names_to_test = list(libraries)
    for request in requests:
        libraries = request.libraries | libraries
    if not libraries:
        return []
    providers, provider_directories = _find_verbs_providers(libraries)
    libraries = providers | libraries
    search_path = ":".join([*(request.search_path for request in requests), os.environ.get("LD_LIBRARY_PATH", "")])
    image_files, image_names = _list_image_libraries(runtime, image, binds)
    plugins = [path for request in requests for path in request.plugins]
    dependencies = {
        name: path
        for library in dict.fromkeys([*libraries.values(), *plugins])
        for name, path in find_library_dependencies(library, search_path).items()
        if name not in image_names and not GLIBC_LIBRARY_PATTERN.match(name)
    }
    library_binds = [f"{path}:{MOUNT}/{name}:ro" for name, path in sorted((dependencies | libraries).items())]
    # A RUNPATH or RPATH would prefer the image's copy, so bind over that too.
    library_binds += [f"{libraries[name]}:{path}:ro" for path, name in sorted(image_files.items()) if name in libraries]
    library_binds += [f"{directory}:{directory}:ro" for directory in dict.fromkeys(provider_directories)]
    # Such a directory may be inside one that jobs write to, so only the host's permissions apply.
    directories = [directory for request in requests for directory in request.directories]
    library_binds += [f"{path}:{path}:rw" for path in _filter_absent_in_image(runtime, image, directories, binds)]
    _verify_libraries_load(runtime, image, python, [*providers, *names_to_test], [*binds, *library_binds])
    return library_binds


def _resolve_entries(entries: list[str]) -> dict[str, str]:
    """Return the host path for each library name that `entries` provide, except those of glibc."""
    libraries: dict[str, str] = {}
    for entry in entries:
        paths = _find_libraries(entry)
        if not paths:
            print_warning(f"host_libraries names {entry}, which this node lacks. It is left out.")
        # The first entry that has a library provides all of its names.
        resolved_stems = {_get_library_stem(name) for name in libraries}
        for path in paths:
            if _get_library_stem(path) not in resolved_stems:
                for alias in _find_aliases(path):
                    libraries.setdefault(os.path.basename(alias), alias)
    return {name: path for name, path in libraries.items() if not GLIBC_LIBRARY_PATTERN.match(name)}


def _list_image_libraries(runtime: Runtime, image: Path, binds: list[str]) -> tuple[dict[str, str], set[str]]:
    """Return the name of each library file in the image by its path, and those names together with ldconfig's."""
    roots = ["/", LAYER] if any(f":{LAYER}" in bind for bind in binds) else ["/"]
    script = 'ldconfig -p; shopt -s nullglob; find "$@" /usr /opt -xdev -name "lib*.so*" -printf "copy %p\\n"'
    command = ["/bin/bash", "-c", script, "-", *roots]
    listing = runtime.run_in_container(image, command, binds=binds, options=["--contain"]).stdout
    files = {path: os.path.basename(path) for path in re.findall(r"^copy (.*)", listing, re.MULTILINE)}
    return files, {*re.findall(r"^\s+(\S+) \(.*=>", listing, re.MULTILINE), *files.values()}


def _verify_libraries_load(runtime: Runtime, image: Path, python: str, names: list[str], binds: list[str]) -> None:
    code = "import ctypes, sys; [ctypes.CDLL(name, mode=1) for name in sys.argv[1:]]"
    shell = ["/bin/bash", "-c", f'LD_LIBRARY_PATH={MOUNT}:$LD_LIBRARY_PATH exec "$@"', "-"]
    result = runtime.run_in_container(image, [*shell, python, "-c", code, *names], binds=binds)
    if result.returncode:
        raise EasyBuildError(
            "A library from host_libraries does not load in the image: %s\n"
            "Add the library that it misses to host_libraries. If it needs a newer GLIBC, use a newer image",
            get_output_tail(result, 1),
        )


def _filter_absent_in_image(runtime: Runtime, image: Path, directories: list[str], binds: list[str]) -> list[str]:
    """Return the outermost `directories` that the image lacks. Binding another, such as /opt, would shadow files."""
    if not directories:
        return []
    script = 'for directory; do [[ -e $directory ]] || echo "absent $directory"; done'
    output = runtime.run_in_container(
        image, ["/bin/bash", "-c", script, "-", *directories], binds=binds, options=["--contain"]
    ).stdout
    absent = set(map(Path, re.findall(r"^absent (.*)", output, re.MULTILINE)))
    return [str(directory) for directory in sorted(absent) if not absent.intersection(directory.parents)]


def _find_verbs_providers(libraries: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the providers of libibverbs and their configuration directories.

    libibverbs finds no device without them, and ldd lists neither.
    """
    library = next(
        (Path(path).resolve() for name, path in libraries.items() if _get_library_stem(name) == "libibverbs"), None
    )
    if not library:
        return {}, []
    plugins = [path for directory in ("libibverbs", ".") for path in library.parent.glob(f"{directory}/lib*-rdmav*.so")]
    # Some providers are libraries too, such as libmlx5.so.1, which NCCL loads by that name.
    paths = [
        path for plugin in plugins if plugin.exists() for path in (str(plugin), *_find_aliases(str(plugin.resolve())))
    ]
    directories = map(os.fsdecode, re.findall(rb"/[\w/.-]*libibverbs\.d(?=\0)", library.read_bytes()))
    return {os.path.basename(path): path for path in paths}, list(filter(os.path.isdir, directories))


def _find_libraries(entry: str) -> list[str]:
    """Return the files for one entry of host_libraries.

    A name resolves as in the host's loader. Among a pattern's matches, the highest version comes first.
    """
    if entry.startswith("/"):
        matches = sorted(glob.glob(entry), key=_get_natural_sort_key, reverse=True)
        paths = [path for match in matches for path in (sorted(glob.glob(f"{match}/lib*.so*")) or [match])]
    else:
        ldconfig = shutil.which("ldconfig", path=f"{os.environ['PATH']}:/sbin:/usr/sbin") or "ldconfig"
        directories = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        candidates = [path for directory in directories for path in sorted(glob.glob(f"{directory}/lib*.so*"))]
        candidates += re.findall(r"\(.*64.*\) => (.*)", run_command([ldconfig, "-p"]).stdout)
        stem = entry if ".so" in entry else f"{entry}.so"
        paths = [
            path
            for path in candidates
            if any(fnmatch.fnmatch(os.path.basename(path), stem + end) for end in ("", ".*"))
        ]
    # libfabric.so, libfabric.so.1 and libfabric.so.2 all come from the first directory that has any of them.
    directory_by_stem: dict[str, str] = {}
    return [
        path
        for path in paths
        if _is_elf_file(path)
        and directory_by_stem.setdefault(_get_library_stem(path), os.path.dirname(path)) == os.path.dirname(path)
    ]


def _get_library_stem(path: str) -> str:
    return os.path.basename(path).split(".so")[0]


def _find_aliases(path: str) -> list[str]:
    """Return all names of the file. Programs load libfabric.so.1 even if the site names libfabric.so."""
    siblings = glob.glob(glob.escape(os.path.join(os.path.dirname(path), _get_library_stem(path))) + ".so*")
    return [path, *sorted(other for other in siblings if os.path.isfile(other) and os.path.samefile(other, path))]


def _is_elf_file(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


def _get_natural_sort_key(path: str) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", path)]


def find_library_dependencies(library: str, search_path: str) -> dict[str, str]:
    """Return the dependencies of `library` on the host by name, except the GPU driver, which the runtime binds."""
    directories = ":".join(filter(None, [os.path.dirname(library), *search_path.split(":")]))
    output = run_command(["ldd", library], env={**os.environ, "LD_LIBRARY_PATH": directories}).stdout
    matches = re.findall(r"^\s+(\S+) => (/.*) \(0x", output, re.MULTILINE)
    return {name: os.path.normpath(path) for name, path in matches if not name.startswith(DRIVER_LIBRARIES)}
