"""Check a cell against the compatibility tables."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from easybuild.easyblocks.generic._ebtorch.model import gpu_support

from ...matrix.cells import Cell
from ...matrix.conditions import NameVersion, satisfies_constraint
from ...matrix.settings import Settings
from . import tables
from .tables import parse_release

# Docker's official images of Python and of bare distributions, also on a mirror.
_PLAIN_IMAGE = re.compile(
    r"docker://(docker\.io/|\S+/library/|library/)?"
    r"(python|buildpack-deps|debian|ubuntu|fedora|almalinux|rockylinux)([:@]|$)"
)


class Finding(NamedTuple):
    check: str  # the key under `allow`
    message: str
    is_failure: bool = True  # False if the tables are inconclusive


def _create_unknown_finding(check: str, message: str) -> Finding:
    return Finding(check, message, is_failure=False)


def check_compatibility(cell: Cell, settings: Settings, *, python: str, gcc: str = "") -> Iterator[Finding]:
    """Yield a finding for each check that fails or is inconclusive. `python` and `gcc` are versions, or ''."""
    if python:
        yield from _check_python(cell.pytorch, python)
    if settings.get("wheels"):
        yield from _check_wheel_index(cell)
        if "torchaudio" in settings["wheels"]:
            yield from _check_torchaudio(cell)
        versions = tables.find_wheel_row(cell.pytorch) or {}
        for package in settings["wheels"]:
            if package != "torch" and "pip_wheels" not in settings and not versions.get(package):
                yield _create_unknown_finding(
                    "wheel_index",
                    f"the {package} of PyTorch {cell.pytorch} is not known, "
                    "so it is the newest compatible version on the index",
                )
    name, version = cell.accelerator
    if name == "cuda" and version:
        if cell.kind == "source":
            yield from _check_cuda(cell.pytorch, version)
        # This includes wheel cells, because their dependents compile with their nvcc.
        if cell.toolchain.name:
            yield from _check_gcc(version, gcc)
        for capability in settings.get("cuda_compute_capabilities", []):
            findings = list(_check_cuda_kernels(cell, capability)) if _is_official_build(settings) else []
            if not any(finding.is_failure for finding in findings):
                findings = list(check_compute_capability(version, capability)) or findings
            yield from findings
    if name == "xpu" and cell.kind == "container" and settings.get("wheels"):
        yield _check_intel_driver(settings)
    if name == "rocm" and version:
        for target in settings.get("gfx_targets", []):
            yield from _check_gfx_target(version, target)


def _check_python(pytorch: str, python: str) -> Iterator[Finding]:
    row = tables.find_version_row("pytorch-releases", pytorch)
    minor = parse_release(python)[:2]
    if not row:
        yield _create_unknown_finding("python", f"the Python versions of PyTorch {pytorch} are not known")
    elif row["python_experimental"] and minor == parse_release(row["python_experimental"])[:2]:
        yield _create_unknown_finding("python", f"Python {python} is experimental in PyTorch {pytorch}")
    elif not parse_release(row["python_min"])[:2] <= minor <= parse_release(row["python_max"])[:2]:
        supported = f"{row['python_min']} to {row['python_max']}"
        yield Finding("python", f"PyTorch {pytorch} needs Python {supported}, not {python}")


def _check_wheel_index(cell: Cell) -> Iterator[Finding]:
    row = tables.find_wheel_row(cell.pytorch)
    index = tables.get_wheel_index_name(cell.pytorch, cell.accelerator)
    if row and index in row["indexes"].split(","):
        return
    if row and row["indexes_complete"] == "yes" and not _is_accelerator_unlisted(row, cell.accelerator.name):
        indexes = row["indexes"].replace(",", ", ")
        yield Finding("wheel_index", f"PyTorch {cell.pytorch} has wheels for {indexes}, not for {index}")
    else:
        message = f"it is not known whether PyTorch {cell.pytorch} has wheels for {index}"
        yield _create_unknown_finding("wheel_index", message)


def _check_torchaudio(cell: Cell) -> Iterator[Finding]:
    """Check torchaudio's last release, which supports later PyTorch releases but is missing from newer indexes."""
    torchaudio = (tables.find_wheel_row(cell.pytorch) or {}).get("torchaudio", "")
    if not torchaudio or parse_release(torchaudio)[:2] == parse_release(cell.pytorch)[:2]:
        return
    if row := tables.find_wheel_row(torchaudio):
        index = tables.get_wheel_index_name(cell.pytorch, cell.accelerator)
        if index not in row["indexes"].split(","):
            message = f"PyTorch {cell.pytorch} goes with torchaudio {torchaudio}, which {index} lacks"
            yield Finding("wheel_index", message)


def _is_accelerator_unlisted(row: tables.Row, accelerator: str) -> bool:
    """Return whether the accelerator had wheels by this release, although `row` lists no index for it."""
    family = tables.find_index_family(accelerator)
    if not family or parse_release(row["version"]) < parse_release(family["version"]):
        return False
    prefix = family["index"].partition("{")[0]
    return not any(index.startswith(prefix) for index in row["indexes"].split(","))


def _check_cuda(pytorch: str, cuda: str) -> Iterator[Finding]:
    row = tables.find_version_row("pytorch-releases", pytorch)
    if not row:
        yield _create_unknown_finding("cuda", f"the CUDA versions of PyTorch {pytorch} are not known")
        return
    supported = [parse_release(version)[:2] for version in row["cuda"].split(",")]
    major, minor, _ = parse_release(cuda)
    if (major, minor) not in supported:
        message = f"PyTorch {pytorch} was released for CUDA {row['cuda'].replace(',', ', ')}, not for {cuda}"
        # A different minor release often builds, so only a different major release is a failure.
        yield Finding("cuda", message, is_failure=all(major != supported_major for supported_major, _ in supported))


def _check_gcc(cuda: str, gcc: str) -> Iterator[Finding]:
    row = tables.find_version_row("cuda", cuda)
    if not row or not gcc:
        yield _create_unknown_finding("gcc", f"it is not known whether CUDA {cuda} accepts this toolchain's compiler")
    elif not satisfies_constraint(NameVersion(version=row["gcc"]), NameVersion(version=gcc)):
        yield Finding("gcc", f"CUDA {cuda} needs GCC {row['gcc']}, and the toolchain has {gcc}")


def check_compute_capability(cuda: str, capability: str) -> Iterator[Finding]:
    """Check that the CUDA version `cuda` can compile for `capability`."""
    row = tables.find_version_row("cuda", cuda)
    capability_version = parse_release(re.sub(r"[^\d.]", "", capability))
    if not row:
        message = f"it is not known whether CUDA {cuda} has compute capability {capability}"
        yield _create_unknown_finding("gpu_target", message)
    elif not parse_release(row["cc_min"]) <= capability_version <= parse_release(row["cc_max"]):
        supported = f"{row['cc_min']} to {row['cc_max']}"
        yield Finding("gpu_target", f"CUDA {cuda} has compute capabilities {supported}, not {capability}")


def _is_official_build(settings: Settings) -> bool:
    """Return whether torch is from the official wheels, or from pytorch/pytorch images, which contain them."""
    image_uri = str(settings.get("image_uri"))
    return bool(settings.get("wheels") or re.match(r"docker://(docker\.io/)?pytorch/pytorch:", image_uri))


def _check_cuda_kernels(cell: Cell, capability: str) -> Iterator[Finding]:
    """Check that the official build for the cell's CUDA version has kernels for `capability`."""
    cuda = "{}.{}".format(*parse_release(cell.accelerator.version))
    capability_version = parse_release(re.sub(r"[^\d.]", "", capability))
    # For a cell without `arch`, kernels on any architecture are sufficient.
    arches = [arch for arch in gpu_support.ARCHES if arch in cell.arches] or gpu_support.ARCHES
    builds = gpu_support.get_cuda_builds(parse_release(cell.pytorch))
    compatible_builds = gpu_support.find_cuda_builds_for_gpu(capability_version, arches)
    label = f"PyTorch {cell.pytorch} for CUDA {cuda}"
    if cuda not in builds or not getattr(builds[cuda], arches[0]):
        yield _create_unknown_finding("gpu_target", f"it is not known whether {label} has kernels for {capability}")
    elif builds[cuda] not in compatible_builds:
        if alternatives := [build.cuda for build in builds.values() if build in compatible_builds]:
            advice = f"its build for CUDA {' or '.join(alternatives)}"
        else:
            advice = gpu_support.recommend_cuda_build(capability_version, arches) or "no official build"
        yield Finding("gpu_target", f"{label} has no kernels for compute capability {capability}; {advice} has them")


def _check_intel_driver(settings: Settings) -> Finding:
    """Check for the Level Zero driver, which torch needs. Neither the wheels nor a runtime option provide it."""
    image_uri = settings.get("image_uri", "")
    images = image_uri.values() if isinstance(image_uri, dict) else [image_uri]
    host_files = str([settings.get(key) for key in ("host_libraries", "binds", "optional_binds")])
    if "libze_intel_gpu" in host_files or not any(map(_PLAIN_IMAGE.match, images)):
        message = "it is not known whether the container gets Intel's whole Level Zero driver"
        return _create_unknown_finding("driver", message)
    return Finding(
        "driver", "this image lacks Intel's Level Zero driver, so torch would see no GPU; use an image that has it"
    )


def _check_gfx_target(rocm: str, target: str) -> Iterator[Finding]:
    targets = gpu_support.get_gfx_targets(parse_release(rocm))
    if not targets:
        yield _create_unknown_finding("gpu_target", f"it is not known whether ROCm {rocm} supports {target}")
    elif target not in targets:
        yield Finding("gpu_target", f"ROCm {rocm} supports {', '.join(targets)}, not {target}")
