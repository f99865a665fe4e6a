"""Resolve the wheels that are needed only to build the sdists of a layer."""

from __future__ import annotations

from dataclasses import replace

from easybuild.easyblocks.generic._ebtorch.model.compiling import TORCH_FAMILY, get_nvcc_requirements
from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile
from packaging.utils import canonicalize_name

from ..easyconfigs import requirements
from ..errors import InputError
from . import resolver
from .indexes import IndexClient
from .network import UnavailableError


def resolve_build_requirements(
    request: resolver.Request,
    layer: resolver.Resolution,
    extra_requirements: list[str],
    cuda: str,
    indexes: IndexClient,
) -> list[str]:
    """Return the URLs of the build requirements of the layer's sdists.

    `cuda` is the CUDA version if the base has no nvcc, and otherwise ''.
    """
    files = list(map(LockedFile.from_url, layer.urls))
    dependency_versions = request.dependency_versions | {file.project: file.version for file in files}
    lines = [*extra_requirements, *(line for sdist in layer.sdists for line in sdist.build_requires)]
    # Without it, torch compiles one file at a time.
    if any(sdist.has_code_to_compile for sdist in layer.sdists):
        lines.append("ninja")
    if cuda and any(sdist.has_cuda for sdist in layer.sdists):
        # The CUDA runtime that torch depends on has the more precise version.
        installed_versions = request.installed_versions | dependency_versions
        lines += get_nvcc_requirements(installed_versions.get("nvidia-cuda-runtime", cuda))
    try:
        # A package is built against the module's torch, whichever version it requires.
        requested = [
            requirement
            for requirement in requirements.parse_named_requirements(lines)
            if not TORCH_FAMILY.fullmatch(canonicalize_name(requirement.name))
        ]
        sdist_projects = request.dependency_sdists | {file.project for file in files if file.is_sdist}
        build_request = replace(
            request,
            requirements=requested,
            dependency_versions=dependency_versions,
            dependency_sdists=sdist_projects,
            forced_sdists=[],
            no_deps=False,
            may_compile=False,
        )
        return resolver.resolve_packages(build_request, indexes).urls if requested else []
    except InputError as error:
        raise UnavailableError(f"its build requirements cannot be locked: {error}") from None


def sort_for_building(layer: resolver.Resolution, extra_requirements: list[str]) -> list[str]:
    """Return the layer's URLs, with each sdist that is a build requirement before the other sdists."""
    lines = [*extra_requirements, *(line for sdist in layer.sdists for line in sdist.build_requires)]
    needed = {canonicalize_name(requirement.name) for requirement in requirements.parse_named_requirements(lines)}
    files = {url: LockedFile.from_url(url) for url in layer.urls}
    return sorted(files, key=lambda url: files[url].is_sdist and files[url].project not in needed)
