"""pytorch-doctor's check of GPU kernels and the driver, with a fake torch and a stub driver."""

import ctypes
import platform
from types import SimpleNamespace

import pytest
from easybuild.easyblocks.generic._ebtorch.commands.pytorch_doctor.gpu_kernels import check_gpu_support

from support import run

CU126 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CU130 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


def find_problems_with_fake_torch(accelerator, architectures, gpus, cuda="13.0"):
    devices = SimpleNamespace(
        is_available=lambda: bool(gpus), device_count=gpus.__len__, get_arch_list=architectures.split
    )
    devices.get_device_properties = gpus.__getitem__
    torch = SimpleNamespace(cuda=devices, version=SimpleNamespace(cuda=cuda))
    return check_gpu_support(torch, accelerator)


@pytest.mark.parametrize(
    ("architectures", "capability", "advice"),
    [
        (CU130, (7, 0), "CUDA 12.6"),
        (CU130, (8, 9), None),
        (CU130, (10, 3), None),
        (CU130, (11, 0), "PyTorch 2.16 for CUDA 13" if platform.machine() == "aarch64" else "No known official build"),
        (CU126, (6, 1), None),
        (CU126, (12, 0), "CUDA 13"),
        (CU126, (3, 5), "No known official build"),
        (f"{CU126} compute_90", (12, 0), None),
        ("sm_100a compute_100a", (10, 3), "CUDA 13"),
        ("sm_100f", (10, 3), None),
        ("sm_86", (8, 0), "CUDA 13"),
        ("", (8, 0), None),
    ],
)
def test_nvidia_kernels(architectures, capability, advice):
    gpu = SimpleNamespace(name="Some GPU", major=capability[0], minor=capability[1])
    messages = find_problems_with_fake_torch("cuda", architectures, [gpu, gpu])
    assert len(messages) == bool(advice)
    assert all(
        advice in text and "Some GPU (compute capability {}.{})".format(*capability) in text for text in messages
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gfx90a:sramecc+:xnack-", ""), ("gfx950:xnack-", "ROCm 7.0 or later that is built for gfx950"), ("", "")],
)
def test_amd_kernels(name, expected):
    messages = find_problems_with_fake_torch(
        "rocm", "gfx90a gfx942:xnack-", [SimpleNamespace(name="Instinct", gcnArchName=name)]
    )
    assert len(messages) == bool(expected) and expected in "".join(messages)


@pytest.mark.parametrize(
    ("driver_version", "cuda", "expected"),
    [
        (
            12040,
            "13.0",
            "12.4, and this torch is for CUDA 13.0. Load a PyTorch for CUDA 12, or ask your site for driver 580",
        ),
        (12040, "12.8", ""),
        (None, "13.0", ""),
    ],
)
def test_driver_version(tmp_path, monkeypatch, driver_version, cuda, expected):
    if driver_version:
        code = f"int cuDriverGetVersion(int *version) {{ *version = {driver_version}; return 0; }}"
        run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=code)
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(str(tmp_path / name)))
    messages = find_problems_with_fake_torch("cuda", CU130, [], cuda)
    assert len(messages) == bool(expected) and expected in "".join(messages)


def test_cpu_build_is_not_checked():
    assert check_gpu_support(None, "cpu") == []
