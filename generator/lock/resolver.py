"""Run uv to select the versions that pip would install on top of an image, or of a toolchain's modules."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import uv
from easybuild.easyblocks.generic._ebtorch.model.compiling import ROCM_SDK, TORCH_FAMILY, find_protected_packages
from easybuild.easyblocks.generic._ebtorch.model.index_selection import TORCH_PROJECTS
from easybuild.easyblocks.generic._ebtorch.model.stub_wheel import write_stub_wheel
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage

from .archives import SdistMetadata
from .image_contents import ImageContents
from .indexes import IndexClient, get_glibc_minor
from .network import UnavailableError
from .sources import SdistCandidates
from .uv_output import OUTPUT_OPTIONS, ResolvedPackages, parse_compiled_requirements

# uv can resolve for any other architecture only when it runs on it.
CROSS_RESOLVABLE_ARCHES = ("x86_64", "aarch64")
# From an index that has no metadata files, uv downloads whole wheels.
UV_TIMEOUT_SECONDS = 1800


@dataclass
class Request:
    requirements: list[Requirement]
    image: ImageContents
    arch: str
    index_url: str
    torch_index_url: str | None = None
    no_deps: bool = False
    dependency_versions: dict[str, str] = field(default_factory=dict)  # the packages of the layers that it depends on
    dependency_index_urls: list[str] = field(default_factory=list)
    preferred_versions: dict[str, str] = field(default_factory=dict)
    is_native: bool = False  # the "image" is a toolchain's modules
    may_compile: bool = True
    forced_sdists: list[str] = field(default_factory=list)  # pip_compile: compiled even if they have a wheel
    dependency_sdists: set[str] = field(default_factory=set)

    @property
    def installed_versions(self) -> dict[str, str]:
        image_versions = {name: package["version"] for name, package in self.image.packages.items()}
        return image_versions | self.dependency_versions


@dataclass
class Resolution:
    urls: list[str]  # of each file that must be added, with its hash
    needed_by: dict[str, list[str]]  # for each package, added or present
    sdists: list[SdistMetadata]  # of the sdists among those files


@dataclass
class _Origins:
    """The projects that do not come as wheels from the default index."""

    image: set[str]
    torch_index: set[str]
    sdist_candidates: SdistCandidates


def resolve_packages(request: Request, indexes: IndexClient) -> Resolution:
    """Return the files to install on top of the image and the layers. Raise UnavailableError if uv finds none."""
    # Probe the indexes first: uv never times out on a slow response, and reads a maintenance page as an empty project.
    for requirement in request.requirements[:1]:
        for index_url in filter(None, (request.index_url, request.torch_index_url)):
            indexes.list_files(index_url, canonicalize_name(requirement.name))
    with tempfile.TemporaryDirectory() as temporary_directory:
        result, origins = _resolve_until_stable(request, indexes, Path(temporary_directory))
    added = {
        name: locked_version
        for name, locked_version in sorted(result.versions.items())
        if not _is_same_version(locked_version, request.installed_versions.get(name))
    }
    sdists = origins.sdist_candidates.select_sdists(added)
    if unused := sorted(set(request.forced_sdists) - sdists.keys()):
        reason = "nothing in 'pip_requirements' needs"
        if unused[0] in result.versions:
            reason = "is already installed in its image or dependencies"
        raise UnavailableError(f"'pip_compile' names {unused[0]}, which {reason}")
    files = [
        sdists.get(name) or _find_wheel(name, version, request, origins, indexes) for name, version in added.items()
    ]
    urls = [indexes.get_locked_url(file) for file in files]
    return Resolution(urls, result.needed_by, [indexes.read_sdist(file) for file in sdists.values()])


def _resolve_until_stable(request: Request, indexes: IndexClient, directory: Path) -> tuple[ResolvedPackages, _Origins]:
    """Run uv repeatedly, because a project's origin is known only once it appears in a result."""
    named = {canonicalize_name(requirement.name) for requirement in request.requirements}
    torch_index_url, packages = request.torch_index_url, request.image.packages
    candidates = _create_sdist_candidates(request, indexes)
    origins = _Origins(set(packages), set(), candidates)
    if torch_index_url:
        origins.torch_index.update((named & TORCH_PROJECTS) - packages.keys())
    while True:
        _allow_sdists_without_wheels(request, candidates)
        try:
            result = _run_uv_compile(request, origins, directory)
        except UnavailableError as error:
            if not _allow_sdists_from_error(str(error), request, candidates):
                raise
            continue
        not_in_image = {
            name
            for name, version in result.versions.items()
            if not _is_same_version(version, request.image.get_version(name))
        }
        new_torch_projects = {
            name
            for name in not_in_image - origins.torch_index - candidates.select_sdists(result.versions).keys()
            if torch_index_url and indexes.belongs_to_torch_index(name, request.index_url, torch_index_url)
        }
        # An easyconfig does not list the requirements of a package's extras, so those come from the index.
        unread = {name for name in origins.image & result.with_extras if "requires" not in packages[name]}
        has_new_metadata = candidates.read_metadata({name: result.versions[name] for name in not_in_image})
        if not (has_new_metadata or new_torch_projects or unread):
            return result, origins
        origins.torch_index |= new_torch_projects
        origins.image -= unread


def _create_sdist_candidates(request: Request, indexes: IndexClient) -> SdistCandidates:
    index_urls = list(
        dict.fromkeys(filter(None, [request.index_url, request.torch_index_url, *request.dependency_index_urls]))
    )
    image = request.image
    candidates = SdistCandidates(
        indexes,
        index_urls,
        image.python,
        request.arch,
        get_glibc_minor(image.glibc),
        set(request.forced_sdists),
        image.abi,
    )
    for name in request.forced_sdists:
        if not candidates.allow_project(name):
            raise UnavailableError(f"'pip_compile' names {name}, but no index has its sdist for Python {image.python}")
    for name in request.dependency_sdists:
        _allow_sdists(name, request, candidates)
    return candidates


def _allow_sdists_without_wheels(request: Request, candidates: SdistCandidates) -> None:
    """Allow the sdists of requirements that have no wheel. Otherwise uv would downgrade their dependents."""
    sdist_requirements = map(Requirement, _filter_valid_requirements(candidates.list_requirements()))
    transitive = [requirement for requirement in sdist_requirements if not requirement.marker]
    for requirement in [*request.requirements, *transitive]:
        name = canonicalize_name(requirement.name)
        if request.may_compile and name not in request.installed_versions and candidates.lacks_wheel(requirement):
            _allow_sdists(name, request, candidates)


def _allow_sdists(name: str, request: Request, candidates: SdistCandidates) -> bool:
    # A project of the same name on another index is unrelated to PyTorch's.
    torch_index_url = request.torch_index_url
    if torch_index_url and candidates.indexes.belongs_to_torch_index(name, request.index_url, torch_index_url):
        return candidates.allow_project(name, [torch_index_url])
    return candidates.allow_project(name)


def _allow_sdists_from_error(error_text: str, request: Request, candidates: SdistCandidates) -> bool:
    """Allow the sdists of the projects that uv's error names as missing. Return whether any is new."""
    matches = re.findall(r"required for `([\w.-]+)`", error_text)
    matches += re.findall(r"([\w.-]+)(?:\[\S*\])?(?:[=<>!~]\S*)? (?:was not found|ha(?:s|ve) no)", error_text)
    matches += re.findall(r"no versions? of ([\w.-]+)", error_text)
    names: set[str] = set(map(canonicalize_name, matches))
    if re.search(rf"(?<![\w+.-]){ROCM_SDK}[\[=<> ]", error_text):
        names.add(ROCM_SDK)
    allowed = [name for name in sorted(names) if request.may_compile or name == ROCM_SDK]
    return any([_allow_sdists(name, request, candidates) for name in allowed])


def _find_wheel(
    name: str, version: str, request: Request, origins: _Origins, indexes: IndexClient
) -> DistributionPackage:
    python, glibc = request.image.python, get_glibc_minor(request.image.glibc)
    index_urls = [request.torch_index_url]
    if name not in origins.torch_index:
        index_urls = [request.index_url, request.torch_index_url, *request.dependency_index_urls]
    for index_url in filter(None, index_urls):
        wheels = indexes.find_wheels(index_url, name, python, request.arch, glibc, request.image.abi)
        if file := wheels.get(Version(version)):
            return file
    raise UnavailableError(f"no index has a wheel of {name} {version} for Python {python}")


def _is_same_version(version: str, other_version: str | None) -> bool:
    with contextlib.suppress(InvalidVersion):
        return Version(version) == Version(other_version or "")
    return False


def _write_stub_wheels(request: Request, origins: _Origins, directory: Path) -> list[str]:
    """Write a stub wheel for each package of the image and each candidate sdist. Return the constraints for uv."""
    shutil.rmtree(directory / "image", ignore_errors=True)
    (directory / "image").mkdir()
    constraints = [*_filter_valid_requirements(request.image.constraints), *origins.sdist_candidates.iter_constraints()]
    for name, version, requires in origins.sdist_candidates.iter_release_requirements():
        _write_requirements_stub(directory / "image", name, version, requires)
    packages = request.image.packages
    fixed_projects = find_protected_packages(packages, lambda name: packages[name].get("requires", []))
    for name in sorted(origins.image):
        package = request.image.packages[name]
        with contextlib.suppress(InvalidVersion):
            path = _write_requirements_stub(
                directory / "image", name, Version(package["version"]), package.get("requires", [])
            )
            # These work only in the image's own build.
            if name in fixed_projects and name not in request.dependency_versions:
                constraints.append(f"{name} @ {path.as_uri()}")
    return constraints + [
        f"{name}=={pinned_version}"
        for name, pinned_version in request.dependency_versions.items()
        if TORCH_FAMILY.fullmatch(name)
    ]


def _write_requirements_stub(directory: Path, name: str, version: Version, requires: list[str]) -> Path:
    requirements = _filter_valid_requirements(requires)
    lines = [f"Requires-Dist: {requirement}" for requirement in requirements]
    lines += [f"Provides-Extra: {extra}" for extra in set(re.findall(r'extra == "([^"]+)"', " ".join(requirements)))]
    return Path(write_stub_wheel(str(directory), name, str(version), metadata_lines=lines))


def _filter_valid_requirements(lines: list[str]) -> list[str]:
    """Return the valid requirements among `lines`, without their URLs."""
    requirements = []
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line)
            requirement.url = None
            requirements.append(str(requirement))
    return requirements


def _write_uv_inputs(request: Request, origins: _Origins, constraints: list[str], directory: Path) -> None:
    from_torch_index = origins.torch_index
    other_urls = [url for url in dict.fromkeys(request.dependency_index_urls) if url != request.index_url]
    indexes = [f"{{url = {json.dumps(url)}}}" for url in (request.index_url, *other_urls)]
    if request.torch_index_url:
        indexes.append(f'{{name = "pytorch", url = {json.dumps(request.torch_index_url)}, ignore-error-codes = [403]}}')
    # Without an index that is marked as the default, uv would add PyPI.
    indexes[-1] = indexes[-1][:-1] + ", default = true}"
    named = {canonicalize_name(requirement.name) for requirement in request.requirements}
    dependencies = [*map(str, request.requirements), *sorted(from_torch_index - named)]
    # Otherwise uv ignores the versions that this torch pins.
    if "torch" in request.dependency_versions and not request.no_deps:
        dependencies.append("torch")
    if origins.sdist_candidates.releases.get(ROCM_SDK) and not request.may_compile:
        dependencies.append("setuptools>=70.1")  # A PythonBundle has no separate build environment.
    tool_sources = ", ".join(f'"{name}" = {{index = "pytorch"}}' for name in from_torch_index)
    preferred_versions = request.preferred_versions | request.installed_versions
    pins = _filter_valid_requirements([f"{name}=={version}" for name, version in preferred_versions.items()])
    files = {
        "uv.toml": f"index = [{', '.join(indexes)}]\n",
        "pyproject.toml": '[project]\nname = "ebtorch-layer"\nversion = "0"\n'
        f"dependencies = {json.dumps(dependencies)}\n"
        f"[tool.uv]\nindex = [{', '.join(indexes)}]\nsources = {{{tool_sources}}}\n",
        "constraints.txt": "\n".join(constraints),
        # uv keeps the versions in its output file where it can, as pip keeps what is installed.
        "versions.txt": "\n".join(pins),
    }
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")


def _run_uv_compile(request: Request, origins: _Origins, directory: Path) -> ResolvedPackages:
    constraints = _write_stub_wheels(request, origins, directory)
    _write_uv_inputs(request, origins, constraints, directory)
    command = [uv.find_uv_bin(), "pip", "compile", "pyproject.toml", "--config-file=uv.toml", "--cache-dir=cache"]
    command += ["--constraints=constraints.txt", "--find-links=image", "--output-file=versions.txt"]
    command += ["--index-strategy=unsafe-best-match", "--only-binary=:all:", "--no-header", "--quiet"]
    command += OUTPUT_OPTIONS
    command += [
        f"--python={_get_interpreter(request.image, directory)}",
        f"--python-version={request.image.python}",
        "--color=never",
    ]
    platform = f"{request.arch}-manylinux_2_{get_glibc_minor(request.image.glibc)}"
    if request.arch in CROSS_RESOLVABLE_ARCHES:
        command.append(f"--python-platform={platform}")
    if request.no_deps:
        command.append("--no-deps")
    # Only the matrix selects indexes, so remove uv's settings, except those for the connection.
    ignored_variables = re.compile(r"UV_(?!HTTP_|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST)")
    environment = {name: value for name, value in os.environ.items() if not ignored_variables.match(name)}
    try:
        result = subprocess.run(
            command,
            cwd=directory,
            env=environment,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=UV_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(
            f"uv has not resolved its packages in {UV_TIMEOUT_SECONDS} s. Check the indexes"
        ) from None
    if result.returncode:
        raise UnavailableError(_format_uv_error(result.stderr, request))
    return parse_compiled_requirements((directory / "versions.txt").read_text(encoding="utf-8"))


def _get_interpreter(image: ImageContents, directory: Path) -> str:
    """Return a Python for uv to query, which is free-threaded if and only if the image's is.

    uv's --python-version takes no ABI. uv derives the wheel tags from `gil_disabled` in the interpreter's JSON report.
    """
    if image.is_free_threaded == bool(sysconfig.get_config_var("Py_GIL_DISABLED")):
        return sys.executable
    edit = f's/"gil_disabled": *[a-z]*/"gil_disabled": {json.dumps(image.is_free_threaded)}/'
    wrapper = directory / "python"
    wrapper.write_text(f'#!/bin/sh\n{shlex.quote(sys.executable)} "$@" | sed {shlex.quote(edit)}\n', encoding="utf-8")
    wrapper.chmod(0o700)
    return str(wrapper)


def _format_uv_error(output: str, request: Request) -> str:
    summary = " ".join(re.sub(r"[^\x00-\x7f]", "", output).replace("ebtorch-layer", "the layer").split())
    python = ("free-threaded " if request.image.is_free_threaded else "") + f"Python {request.image.python}"
    message = f"uv cannot resolve its packages for {python} on {request.arch}: {summary.rstrip('.')}."
    if "torch" in request.installed_versions and "torch" in summary:
        message += f" The image's torch {request.installed_versions['torch']} is never replaced."
    if request.is_native and "numpy" in summary:
        message += f" SciPy-bundle's NumPy {request.installed_versions.get('numpy')} is never replaced."
    if re.search("no usable wheels|building from source", summary):
        message += (
            " No index has a compatible sdist either."
            if request.may_compile
            else " Only wheels can be locked here; name its module under 'dependencies', or make it an add-on."
        )
    return message
