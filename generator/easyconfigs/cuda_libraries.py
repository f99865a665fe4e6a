"""Derive a missing cuDNN, NCCL, magma or UCX-CUDA easyconfig from the closest one on the robot path, its template.

EasyBuild's `tweak` edits an easyconfig's text and cannot set the CUDA dependency, so this module uses its parser.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easybuild.tools import LooseVersion

from ..errors import InfeasibleCellError, InputError
from ..planning.upstream.dependencies import DependencyResolver, get_dependency_spec
from ..planning.upstream.robot import parse_easyconfig
from ..planning.upstream.toolchains import Package, list_packages
from ..planning.versions import tables
from ..planning.versions.compatibility import check_compute_capability
from .rendering.literals import Code
from .rendering.render import ParameterGroups

UNSUPPORTED_COMPILER = "-allow-unsupported-compiler"

_CUDNN_URL = "https://developer.download.nvidia.com/compute/cudnn/redist/cudnn/linux-%(cudnnarch)s"
_CUDNN_ARCHES = ("x86_64", "sbsa", "ppc64le")
_PARAMETER_GROUPS = (
    ("easyblock",),
    ("name", "version", "versionsuffix"),
    ("homepage", "description"),
    ("toolchain", "toolchainopts"),
    ("github_account", "source_urls", "sources", "patches", "checksums"),
    ("builddependencies", "dependencies"),
)


@dataclass
class DerivedLibrary:
    package: Package
    template_path: Path
    parameters: ParameterGroups
    dependencies: list[Package]


def get_cudnn_archive_name(version: str, cuda: str, arch: str) -> str:
    return f"cudnn-linux-{arch}-{version}_cuda{tables.parse_release(cuda)[0]}-archive.tar.xz"


def derive_easyconfig(
    package: Package, resolver: DependencyResolver, checksums: Mapping[str, str], *, gcc_too_new: bool
) -> DerivedLibrary:
    """Adapt a template's version, toolchain and dependencies to `package`. `checksums` are for cuDNN's archives."""
    template = _select_template(package, resolver)
    assert template.path
    values = parse_easyconfig(template.path)
    has_toolchain = bool(package.toolchain.name)
    values.update(
        version=package.version,
        versionsuffix="-CUDA-%(cudaver)s",
        toolchain=package.toolchain._asdict() if has_toolchain else Code("SYSTEM"),
    )
    if package.name == "cuDNN" and not _has_same_download(template, package):
        values.update(_build_cudnn_source_parameters(package, checksums))

    dependencies = []
    for key in ("builddependencies", "dependencies"):
        if key in values:
            resolved = [resolver.resolve_template_dependency(spec) for spec in values[key]]
            values[key] = [get_dependency_spec(dependency) for dependency in resolved]
            dependencies += resolved
    if "cuda_compute_capabilities" in values:
        values["cuda_compute_capabilities"] = [
            capability
            for capability in values["cuda_compute_capabilities"]
            if not any(finding.is_failure for finding in check_compute_capability(package.cuda, capability))
        ]
    if gcc_too_new and has_toolchain:
        for key in ("preconfigopts", "prebuildopts"):
            values[key] = f"export NVCC_APPEND_FLAGS={UNSUPPORTED_COMPILER} && " + values.get(key, "")

    groups = [{key: values.pop(key) for key in keys if key in values} for keys in _PARAMETER_GROUPS]
    return DerivedLibrary(package, template.path, [*groups, values], dependencies)


def _has_same_download(template: Package, package: Package) -> bool:
    """Return whether both have the same version and the same major release of CUDA."""
    if template.version != package.version:
        return False
    return tables.parse_release(template.cuda)[0] == tables.parse_release(package.cuda)[0]


def _select_template(package: Package, resolver: DependencyResolver) -> Package:
    available = [other for other in list_packages(resolver.generation.robot, package.name) if other.cuda]
    if package.name == "cuDNN":
        # cuDNN is a binary download, so any version with the same libraries is suitable.
        candidates = [other for other in available if other.version.split(".")[0] == package.version.split(".")[0]]
    else:
        candidates = [other for other in available if other.version == package.version]
    if not candidates:
        versions = ", ".join(dict.fromkeys(other.version for other in available))
        raise InfeasibleCellError(
            f"the robot path has no easyconfig to derive {package.name} {package.version} from; pin one of {versions}"
        )
    return max(
        candidates,
        key=lambda candidate: (
            _has_same_download(candidate, package),
            candidate.toolchain == package.toolchain,
            candidate.cuda == package.cuda,
            LooseVersion(candidate.version),
            LooseVersion(candidate.cuda),
        ),
    )


def _build_cudnn_source_parameters(package: Package, checksums: Mapping[str, str]) -> dict[str, Any]:
    names = [get_cudnn_archive_name(package.version, package.cuda, arch) for arch in _CUDNN_ARCHES]
    archive_checksums = {name: checksums[name] for name in names if name in checksums}
    if not archive_checksums:
        raise InputError(f"cuDNN {package.version} needs a checksum; add 'checksums: {{{names[0]}: SHA256}}'")
    return {
        "source_urls": [_CUDNN_URL],
        "sources": [get_cudnn_archive_name(package.version, package.cuda, "%(cudnnarch)s")],
        "checksums": [archive_checksums],
    }
