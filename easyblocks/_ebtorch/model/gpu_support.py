"""Which GPUs PyTorch's official builds and ROCm's releases support. A comment gives the source of the rows below it."""

import re
from collections import namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Sequence

ARCHES = ("x86_64", "aarch64")
# The first and last release of PyTorch, their CUDA, and the compute capabilities on each CPU architecture, if known.
CudaBuild = namedtuple("CudaBuild", ("first", "last", "cuda", "x86_64", "aarch64"))
CUDA_BUILDS = (
    # moi90/pytorch_compute_capabilities table.md
    CudaBuild("2.6", "2.7", "11.8", "3.7 5.0 6.0 7.0 7.5 8.0 8.6 9.0", ""),
    CudaBuild("2.6", "2.6", "12.4", "5.0 6.0 7.0 7.5 8.0 8.6 9.0", ""),
    CudaBuild("2.6", "2.7", "12.6", "5.0 6.0 7.0 7.5 8.0 8.6 9.0", ""),
    CudaBuild("2.7", "2.7", "12.8", "7.5 8.0 8.6 9.0 10.0 12.0", ""),
    # jhj0517/Whisper-WebUI issue 653, which quotes PyTorch's build script
    CudaBuild("2.8", "2.8", "12.6", "5.0 6.0 7.0 7.5 8.0 8.6 9.0", ""),
    # pytorch/pytorch pull request 158700
    CudaBuild("2.8", "2.8", "12.8", "7.0 7.5 8.0 8.6 9.0 10.0 12.0", ""),
    CudaBuild("2.8", "2.8", "12.9", "7.0 7.5 8.0 8.6 9.0 10.0 12.0", ""),
    # pytorch/pytorch RELEASE.md (pull requests 164471, 175253, 182849, 197555)
    CudaBuild("2.9", "2.14", "12.6", "5.0 6.0 7.0 7.5 8.0 8.6 9.0", "8.0 9.0"),
    # pytorch/pytorch RELEASE.md (pull requests 164471, 175253)
    CudaBuild("2.9", "2.10", "12.8", "7.0 7.5 8.0 8.6 9.0 10.0 12.0", "8.0 9.0 10.0 12.0"),
    # pytorch/pytorch RELEASE.md (pull requests 175253); issue 172663
    CudaBuild("2.11", "2.11", "12.8", "7.5 8.0 8.6 9.0 10.0 12.0", "8.0 9.0 10.0 12.0"),
    # pytorch/pytorch RELEASE.md (pull requests 164471, 182849); PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py of
    # the wheels of 2.14.1 to 2.16.0
    CudaBuild("2.9", "2.16", "13.0", "7.5 8.0 8.6 9.0 10.0 12.0", "8.0 9.0 10.0 11.0 12.0"),
    # pytorch/pytorch RELEASE.md (pull requests 182849); PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py of the
    # wheels of 2.14.1 to 2.16.0
    CudaBuild("2.12", "2.16", "13.2", "7.5 8.0 8.6 9.0 10.0 12.0", "8.0 9.0 10.0 11.0 12.0"),
    # PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py of the wheels of 2.14.1 to 2.16.0
    CudaBuild("2.14", "2.16", "13.4", "7.5 8.0 8.6 9.0 10.0 12.0", "8.0 9.0 10.0 11.0 12.0"),
)
# A row also holds for the later releases of its minor version.
ROCM_TARGETS = {
    # ROCm/ROCm (branch docs/5.4.3) docs/release/gpu_os_support.md
    "5.4": "gfx906 gfx908 gfx90a gfx1030",
    # ROCm/ROCm (branch docs/5.5.1) docs/release/gpu_os_support.md
    "5.5": "gfx906 gfx908 gfx90a gfx1030",
    # ROCm/ROCm (branch docs/5.6.1) docs/release/gpu_os_support.md
    "5.6": "gfx906 gfx908 gfx90a gfx1030",
    # ROCm/ROCm (branch docs/5.7.1) docs/release/gpu_os_support.md
    "5.7": "gfx906 gfx908 gfx90a gfx1030 gfx1100",
    # ROCm/ROCm@e396b4898f docs/compatibility/compatibility-matrix-historical-6.0.csv
    "6.0": "gfx908 gfx90a gfx942 gfx1030 gfx1100",
    "6.1": "gfx908 gfx90a gfx942 gfx1030 gfx1100",
    "6.2": "gfx908 gfx90a gfx942 gfx1030 gfx1100",
    "6.3": "gfx908 gfx90a gfx942 gfx1030 gfx1100",
    # ROCm/legacy-rocm-build@7d1262c36c docs/compatibility/compatibility-matrix-historical-6.0.csv
    "6.4": "gfx908 gfx90a gfx942 gfx1030 gfx1100",
    "6.4.1": "gfx908 gfx90a gfx942 gfx1030 gfx1100 gfx1200 gfx1201",
    # copy of AMD's ROCm compatibility matrix, repository not identified
    "7.0": "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1200 gfx1201",
    "7.1": "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1200 gfx1201",
    "7.2": "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1200 gfx1201",
    # the rocm-sdk-device packages in a copy of the script that fills PyTorch's index, repository not identified
    "7.14": "gfx908 gfx90a gfx942 gfx950 gfx1010 gfx1011 gfx1012 gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 "
    "gfx1036 gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153 gfx1200 gfx1201 gfx1250",
    # the rocm-sdk-device packages for Linux in a third-party GitHub file, repository not identified
    "10.0": "gfx908 gfx90a gfx942 gfx950 gfx1010 gfx1011 gfx1012 gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 "
    "gfx1036 gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153 gfx1200 gfx1201 gfx1250",
}


def _parse_version(version: str) -> "tuple[int, ...]":
    return tuple(map(int, version.split(".")))


def is_binary_compatible(kernel: "Sequence[int]", gpu: "Sequence[int]") -> bool:
    """Both are compute capabilities. A kernel also runs on the later GPUs of its major version."""
    return kernel[0] == gpu[0] and kernel[1] <= gpu[1]


def supports_gpu(arch_list: "Sequence[str]", gpu: str) -> bool:
    """Return whether one of `arch_list`, such as sm_80, compute_90 or gfx90a, runs on a `gpu` such as 8.6 or gfx90a."""
    if gpu.startswith("gfx"):
        # A name may have a suffix of features, as in gfx90a:sramecc+:xnack-.
        return any(name.split(":")[0] == gpu.split(":")[0] or "generic" in name for name in arch_list)
    capability = _parse_version(re.split(r"[^\d.]", gpu)[0])
    for name in arch_list:
        match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name)
        if not match:
            return True  # An unknown kind of target may be compatible.
        target = (int(match[2]), int(match[3]))
        # The driver compiles PTX, which is named compute_*, for any later GPU. Other code needs the same major version.
        is_ptx = match[1] == "compute" and not match[4]
        runs_natively = capability == target if match[4] == "a" else is_binary_compatible(target, capability)
        if runs_natively or (is_ptx and capability > target):
            return True
    return False


def get_cuda_builds(pytorch: "tuple[int, ...]") -> "dict[str, CudaBuild]":
    """Return the official builds of the release `pytorch`, by CUDA version."""
    return {
        build.cuda: build
        for build in CUDA_BUILDS
        if _parse_version(build.first) <= pytorch[:2] <= _parse_version(build.last)
    }


def find_cuda_builds_for_gpu(gpu: "Sequence[int]", arches: "Sequence[str]" = ARCHES[:1]) -> "list[CudaBuild]":
    """Return the builds that have kernels for the compute capability `gpu` on any of these CPU architectures."""

    def has_kernels(build: CudaBuild) -> bool:
        return any(
            is_binary_compatible(_parse_version(kernel), gpu)
            for arch in arches
            for kernel in getattr(build, arch, "").split()
        )

    return list(filter(has_kernels, CUDA_BUILDS))


def recommend_cuda_build(gpu: "Sequence[int]", arches: "Sequence[str]" = ARCHES[:1]) -> str:
    """Return the name of the newest build that supports the compute capability `gpu`, or ''."""
    newest = max(find_cuda_builds_for_gpu(gpu, arches), key=lambda build: _parse_version(build.last), default=None)
    return f"PyTorch {newest.last} for CUDA {newest.cuda}" if newest else ""


def get_gfx_targets(rocm: "tuple[int, ...]") -> "list[str]":
    """Return the GPUs that the release `rocm` supports, or an empty list if it is unknown."""
    known = [name for name in ROCM_TARGETS if _parse_version(name)[:2] == rocm[:2] and _parse_version(name) <= rocm]
    return ROCM_TARGETS[known[-1]].split() if known else []


def find_first_rocm_version(target: str) -> str:
    """Return the first known release that supports the GPU `target`, or ''."""
    return next((name for name, targets in ROCM_TARGETS.items() if target in targets.split()), "")
