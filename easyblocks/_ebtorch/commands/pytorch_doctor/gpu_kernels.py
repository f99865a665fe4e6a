"""Check that this torch has kernels for the node's GPUs, and that the driver can run them."""

from __future__ import annotations

import ctypes
import platform
from typing import Any

from ...model import gpu_support

# The minimum driver version for each major release of CUDA. It runs the builds for all minor releases.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}


def check_gpu_support(torch: Any, accelerator: str) -> list[str]:
    """Return a message for each problem, which names a build that would work."""
    if accelerator not in ("cuda", "rocm"):
        return []
    if not torch.cuda.is_available():
        return _check_driver_version(torch.version.cuda) if accelerator == "cuda" and torch.version.cuda else []
    arch_list = torch.cuda.get_arch_list()
    try:
        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except RuntimeError as error:
        return [f"torch counts GPUs, but cannot open them: {error!r}. Report this node to your site."]
    if not arch_list:
        return []
    check_kernels = _check_nvidia_kernels if accelerator == "cuda" else _check_amd_kernels
    messages = [check_kernels(gpu, arch_list) for gpu in gpus]
    return list(dict.fromkeys(filter(None, messages)))


def _check_driver_version(cuda_version: str) -> list[str]:
    driver_version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver_version))
    except OSError:
        return []  # A node without a driver has no GPU to use.
    driver_major, driver_minor = driver_version.value // 1000, driver_version.value % 1000 // 10
    required_major = int(cuda_version.split(".")[0])
    if not 0 < driver_major < required_major:
        return []
    update = f"driver {_FIRST_DRIVER[required_major]} or later" if required_major in _FIRST_DRIVER else "a newer driver"
    return [
        f"The node's driver runs CUDA up to {driver_major}.{driver_minor}, and this torch is for CUDA {cuda_version}. "
        f"Load a PyTorch for CUDA {driver_major}, or ask your site for {update}."
    ]


def _check_nvidia_kernels(gpu: Any, arch_list: list[str]) -> str:
    capability = f"{gpu.major}.{gpu.minor}"
    if gpu_support.supports_gpu(arch_list, capability):
        return ""
    build = gpu_support.recommend_cuda_build((gpu.major, gpu.minor), [platform.machine()])
    hint = f"Load a build that has them, such as {build}." if build else "No known official build has them."
    return (
        f"This torch has no kernels for {gpu.name} (compute capability {capability}), "
        f"only {' '.join(arch_list)}. {hint}"
    )


def _check_amd_kernels(gpu: Any, arch_list: list[str]) -> str:
    # Old releases of torch lack gcnArchName.
    target = getattr(gpu, "gcnArchName", "").split(":")[0]
    if not target or gpu_support.supports_gpu(arch_list, target):
        return ""
    built_targets = [name.split(":")[0] for name in arch_list]
    rocm_version = gpu_support.find_first_rocm_version(target)
    build = f"for ROCm {rocm_version} or later " if rocm_version else ""
    return (
        f"This torch has no kernels for {gpu.name} ({target}), only {' '.join(built_targets)}. "
        f"Load a PyTorch {build}that is built for {target}."
    )
