"""The easyconfig of a source build, for upstream's PyTorch easyblock."""

from __future__ import annotations

from typing import Any

from ..errors import InputError
from ..matrix.cells import Cell
from ..matrix.settings import Settings
from ..patches.rules import Patch
from ..planning.upstream.dependencies import (
    DependencyResolver,
    get_dependency_spec,
    get_external_module_specs,
    has_external_python,
)
from . import tools
from .common import HOMEPAGE, assemble_parameters, build_file_parameters, get_source_checksums, get_tarball_name
from .cuda_libraries import UNSUPPORTED_COMPILER
from .rendering.literals import escape_templates
from .rendering.render import ParameterGroups

SUFFIX = "-ebtorch"
RELEASES_URL = "https://github.com/%(namelower)s/%(name)s/releases/download/v%(version)s"
# EasyBuild's name for each architecture.
EASYBUILD_ARCHES = {"x86_64": "x86_64", "aarch64": "AArch64", "ppc64le": "POWER"}


def get_versionsuffix(cell: Cell, settings: Settings) -> str:
    name, version = cell.accelerator
    label = "CUDA" if name == "cuda" else name
    automatic = "" if name == "cpu" else f"-{label}-{version}".rstrip("-")
    return settings.get("versionsuffix", automatic) + settings.get("suffix", SUFFIX)


def get_dependency_names(cell: Cell, settings: Settings) -> dict[str, list[str]]:
    """Return the names for `builddependencies` and `dependencies`. The cell implies CUDA and Python, listed first."""
    implied = ["CUDA"] if cell.accelerator.name == "cuda" else []
    if not has_external_python(settings):
        implied.append("Python")
    return {
        "builddependencies": sorted(settings.get("builddependencies", []), key=str.lower),
        "dependencies": implied + sorted(set(settings.get("dependencies", [])) - set(implied), key=str.lower),
    }


def build_parameters(
    cell: Cell, settings: Settings, patches: list[Patch], resolver: DependencyResolver, *, gcc_too_new: bool
) -> ParameterGroups:
    if not (settings.get("dependencies") or settings.get("external_modules")):
        raise InputError("no override gives it 'dependencies'; take another version's with 'like: VERSION'")
    tarball = get_tarball_name(cell.pytorch)
    sources = [tarball, *map(dict, settings.get("extra_sources", []))]
    for name, checksum in get_source_checksums(cell, settings).items():
        # A port cannot compute the tarball's checksum from the source tree. The cell's notes report that it is missing.
        if not checksum and not ("ported" in settings and name == tarball):
            raise InputError(f"{name} needs a checksum; add 'checksums: {{{name}: SHA256}}'")

    options = {key: settings[key] for key in ("cuda_compute_capabilities", "custom_opts") if settings.get(key)}
    if not resolver.cuda:
        options.pop("cuda_compute_capabilities", None)
    if gcc_too_new and not any(UNSUPPORTED_COMPILER in option for option in options.get("custom_opts", [])):
        options["custom_opts"] = [*options.get("custom_opts", []), f"CMAKE_CUDA_FLAGS={UNSUPPORTED_COMPILER}"]
    test_options = {}
    if settings.get("excluded_tests"):
        test_options["excluded_tests"] = _group_excluded_tests(settings["excluded_tests"])
    if "max_failed_tests" in settings:
        test_options["max_failed_tests"] = settings["max_failed_tests"]

    description = settings.get("description", "The PyTorch tensor and neural network library, built from source.")
    dependencies = {
        key: [get_dependency_spec(resolver.resolve_dependency(name).package) for name in names]
        for key, names in get_dependency_names(cell, settings).items()
    }
    dependencies["dependencies"] += get_external_module_specs(settings) + tools.get_dependency_specs(settings)
    return assemble_parameters(
        settings,
        {"name": "PyTorch", "version": cell.pytorch, "versionsuffix": get_versionsuffix(cell, settings)},
        {"homepage": HOMEPAGE, "description": escape_templates(description)},
        {"toolchain": resolver.generation.toolchain._asdict()},
        {"source_urls": [RELEASES_URL], **build_file_parameters(cell, settings, sources, patches)},
        dependencies,
        escape_templates(options),
        escape_templates(test_options),
    )


def _group_excluded_tests(tests: list[str] | dict[str, list[str]]) -> Any:
    """Return `excluded_tests` in EasyBuild's form: by architecture, with the key '' for all architectures."""
    if isinstance(tests, list):
        return {"": sorted(tests)}
    common = set.intersection(*(set(tests.get(arch, [])) for arch in EASYBUILD_ARCHES))
    arch_specific = {EASYBUILD_ARCHES[arch]: sorted(set(names) - common) for arch, names in tests.items()}
    return {arch: names for arch, names in {"": sorted(common), **arch_specific}.items() if names}
