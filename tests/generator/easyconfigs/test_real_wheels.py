"""Wheel cells with the real PyTorch, on the stub toolchain."""

import shutil
import sys

import pytest

from ebtorch.lock.indexes import IndexClient
from support import WORK, index, native, run

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(3600)]

TRAIN = """
import torch
torch.manual_seed(0)
inputs = torch.randn(64, 3)
targets = inputs @ torch.tensor([[1.0], [2.0], [3.0]])
model = torch.nn.Linear(3, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(200):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
print("trained", *model.weight.detach().numpy().round(2)[0])
print("compiled", torch.compile(lambda x: (x * 2).relu().sum(), fullgraph=True)(torch.arange(4.0)).item())
from torch.utils.cpp_extension import load_inline
extension = load_inline("twice", "torch::Tensor twice(torch::Tensor x) { return x * 2; }", functions=["twice"])
print("extended", extension.twice(torch.tensor(21)).item())
"""
CMAKE = """
cmake_minimum_required(VERSION 3.18)
project(example CXX)
find_package(Torch REQUIRED)
add_executable(example example.cpp)
target_link_libraries(example ${TORCH_LIBRARIES})
"""
PROGRAM = """
#include <ATen/ATen.h>
#include <cstdio>
int main() { std::printf("linked %g\\n", at::ones({2, 3}).sum().item<double>()); }
"""
PRINT_MAPPED_LIBRARIES = "print(*{line.split()[-1] for line in open('/proc/self/maps') if '.so' in line}, sep='\\\\n')"


@pytest.fixture
def site(tmp_path):
    yield native.NativeSite(tmp_path / "site")
    shutil.rmtree(tmp_path / "site/sources", ignore_errors=True)


def install_cell(maintainer, site, entry):
    maintainer.write_matrix(f"builds: [{{toolchain: foss/2023a, arch: x86_64, {entry}}}]")
    maintainer.run("lock")
    maintainer.run("generate")
    site.eb(*maintainer.output.glob("*.eb"), "--robot")


def test_cpu_wheel_works_and_supports_upstreams_dependents(maintainer, site, upstream):
    with index.serve_directory(WORK / "wheels") as server:
        urls = f"torch_index_url: '{server.url}/whl/cpu', pip_index_url: '{server.url}/simple'"
        install_cell(maintainer, site, f"pytorch: 2.13.0, accelerator: cpu, wheels: torch, {urls}")
    for name, text in {"train.py": TRAIN, "CMakeLists.txt": CMAKE, "example.cpp": PROGRAM}.items():
        (site.path / name).write_text(text)
    lines = site.sh("""
        module load PyTorch/2.13.0-foss-2023a-whl
        python -m venv --system-site-packages venv && source venv/bin/activate
        python train.py
        python -m pip check
        python -c 'import numpy; print("numpy", numpy.__version__)'
        cmake -S . -B build && cmake --build build && build/example
    """).stdout.splitlines()
    assert {"trained 1.0 2.0 3.0", "compiled 12.0", "extended 42", "numpy 1.25.1", "linked 6"} <= set(lines)

    site.eb(*site.write_dependents(upstream, native.DEPENDENTS, ("2.13.0", "-whl")))
    program = "import ignite.metrics, pyro, thop, torch; layer = torch.nn.Linear(3, 2)\n"
    program += (
        "print(thop.profile(layer, (torch.ones(1, 3),), verbose=False)[0], pyro.param('a', torch.ones(1)).item())"
    )
    assert site.sh(f'module load THOP PyTorch-Ignite pyro-ppl; python -c "{program}"').stdout.split() == ["6.0", "1.0"]


def test_cuda_wheel_keeps_its_libraries_beside_another_release(maintainer, site, tmp_path):
    entry = "pytorch: 2.14.1, accelerator: cuda/13.0.2, wheels: [torch, torchvision]"
    install_cell(maintainer, site, f"{entry}, pip_index_url: '{IndexClient().default_url}'")
    other = tmp_path / "other"
    older = ["nvidia-cublas==13.0.0.19", "nvidia-nvjitlink==13.0.39", "nvidia-cuda-runtime==13.0.48"]
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", other, *older])
    library_directory = site.path / "software/PyTorch/2.14.1-foss-2023a-CUDA-13.0.2-whl/revisions/1"
    library_directory /= "lib/python3.11/site-packages/nvidia/cu13/lib"
    # Python's torch loads some libraries by their paths first. A C++ program does not.
    for import_code in (
        "import torch, torchvision",
        f"import ctypes; ctypes.CDLL('{library_directory}/libcusolver.so.12')",
    ):
        mapped = site.sh(f"""
            module load PyTorch
            LD_LIBRARY_PATH={other}/nvidia/cu13/lib:$LD_LIBRARY_PATH python -c "{import_code}; {PRINT_MAPPED_LIBRARIES}"
        """).stdout.splitlines()
        assert {f"{library_directory}/libcublasLt.so.13", f"{library_directory}/libnvJitLink.so.13"} <= set(mapped)
        assert [path for path in mapped if path.startswith(str(other))] == []
