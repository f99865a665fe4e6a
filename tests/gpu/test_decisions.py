"""The parts of ./run-tests --gpu that its rehearsal on a CPU cannot show."""

import dataclasses
import io
import os
import sys
import tarfile
import time
from unittest import mock

import pytest

from support import REPO, wait_until

with mock.patch.object(sys, "path", [*sys.path, str(REPO / "tools")]):
    from gpu_run import bundle, checks, image
    from gpu_run.machine import Machine
    from gpu_run.running import Runner, StepError

MACHINE = Machine("2.11.0+cu130", "13.0", ["GPU"] * 2, "/usr/bin/python3.12", "/usr", [], [], [], [])
DOCTOR = """Container     joined
torch         2.11.0+cu130 (/opt/torch)
GPUs          2 seen by this cuda build; the node has cuda devices
Tensor test   8x8 matrix product on cuda sums to 512
Result        no problem found
"""
TRAINING = "torch 2.11.0+cu130 on cuda\nstep 300  loss 0.00057\n"
ALL_REDUCE = """rank 0 of 2: node, cuda:0, nccl
rank 1 of 2: node, cuda:1, nccl
   16 MiB      0.100 ms  167.772 GB/s bus bandwidth
"""


@pytest.mark.parametrize(
    ("check", "output", "old", "new"),
    [
        ("check_doctor", DOCTOR, "2 seen", "1 seen"),
        ("check_doctor", DOCTOR, "on cuda", "on cpu"),
        ("check_training", TRAINING, "on cuda", "on cpu"),
        ("check_training", TRAINING, "0.00057", "0.00090"),
        ("check_training", TRAINING, "0.00057", "nan"),
        ("check_all_reduce", ALL_REDUCE, "nccl", "gloo"),
        ("check_all_reduce", ALL_REDUCE, "cuda:1", "cuda:0"),
        ("check_speed", 'report: {"products": 1.0, "kernels": 2.0}', "2.0", "2.3"),
    ],
)
def test_check_fails_if_the_module_deviates_from_the_host(tmp_path, check, output, old, new):
    site = mock.Mock(directory=tmp_path)
    run_check = getattr(checks.Checks(site, lambda *_: output, MACHINE, "cuda"), check)
    site.run_with_module.return_value = output
    run_check()
    site.run_with_module.return_value = output.replace(old, new)
    with pytest.raises(StepError):
        run_check()


def test_the_image_has_the_packages_and_the_toolkit_but_no_driver(tmp_path, monkeypatch):
    included = ["python/bin/python3.12", "python/compat/libcuda.so.1", "python/lib/libcudart.so.13", "mpi/libmpi.so"]
    excluded = [
        "python/lib/libcuda.so.1",
        "python/lib/libnvidia-ml.so.1",
        "python/bin/nvidia-smi",
        "driver/libcuda.so.1",
    ]
    excluded += ["python/pkgs/old", "mpi/secret.key", "python/lib/libcublas_static.a"]
    for name in [*included, *excluded, "venv/torch/first", "user/torch/second", "user/numpy/own"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    os.link(tmp_path / "python/bin/nvidia-smi", tmp_path / "python/bin/other-name")
    machine = dataclasses.replace(
        MACHINE,
        prefix=f"{tmp_path}/python",
        sites=[f"{tmp_path}/venv", f"{tmp_path}/user"],
        libraries=[f"{tmp_path}/{name}" for name in ("mpi/libmpi.so", "driver/libcuda.so.1", "venv/torch/first")],
    )
    with pytest.raises(StepError, match="would be shadowed"):
        image.find_system_paths(dataclasses.replace(machine, prefix="/tmp/python"))
    monkeypatch.setattr(image, "SYSTEM", "")
    monkeypatch.setattr(image, "SHADOWED_PATHS", ())
    with tarfile.open(tmp_path / "image.tar", "w") as archive:
        image.write_tar_archive(archive, machine, tmp_path / "work")
    with tarfile.open(tmp_path / "image.tar") as archive:
        files = {f"/{entry.name}" for entry in archive if entry.isreg()}
    site = f"{image.VENV}/lib/python3.12/site-packages"
    assert files - set(image.generate_image_files(machine)) == {
        *(f"{tmp_path}/{name}" for name in [*included, "python/bin/other-name"]),
        f"{site}/torch/first",
        f"{site}/numpy/own",
    }


@pytest.mark.parametrize("fault", ["missing", "cut", "text", "another processor"])
def test_unusable_bundle_error_names_the_pack_command(tmp_path, fault):
    data = io.BytesIO()
    (tmp_path / "architecture").write_text("vax")
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        archive.add(tmp_path / "architecture", "architecture")
    if fault != "missing":
        (tmp_path / "bundle").write_bytes({"cut": data.getvalue()[:60], "text": b"<html>"}.get(fault, data.getvalue()))
    with pytest.raises(StepError, match="--gpu pack"):
        bundle.unpack_bundle(tmp_path / "bundle", tmp_path / "unpacked")


def test_timeout_kills_the_command_and_its_children(tmp_path):
    os.mkfifo(tmp_path / "held")
    reader = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK)
    with pytest.raises(StepError, match="timed out"):
        Runner(tmp_path, os.environ, time.monotonic() + 1)("sh", "-c", "sleep 600 >held & wait")

    def has_no_writer():
        try:
            return os.read(reader, 1) == b""
        except BlockingIOError:
            return False

    wait_until(has_no_writer)
    os.close(reader)
