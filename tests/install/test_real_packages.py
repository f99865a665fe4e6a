"""Real packages that compile, from a lock, against the real torch and with no network."""

import shutil
import sys

import pytest
import yaml

from ebtorch.lock.indexes import IndexClient
from support import OFFLINE, REPO, images, index, run, sources

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(3600)]
SCATTER = """
import torch, torch_scatter
values, indices = torch.tensor([3.0, 1.0, 4.0, 1.0, 5.0]), torch.tensor([0, 0, 1, 1, 1])
print(*(part.tolist() for part in torch_scatter.scatter_max(values, indices)))
"""
# With no working compiler, DeepSpeed cannot build the optimizer at run time.
ADAM = """
import os; os.environ["CXX"] = "/bin/false"
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
torch.manual_seed(0)
start, gradients = torch.randn(1000), torch.randn(10, 1000)
results = []
for kind in DeepSpeedCPUAdam, torch.optim.AdamW:
    weights = torch.nn.Parameter(start.clone())
    optimizer = kind([weights], lr=0.1, weight_decay=0.01)
    for weights.grad in gradients:
        optimizer.step()
    results.append(weights.detach())
torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
print("moved", (results[0] - start).abs().mean().item() > 0.1)
"""


def install_addon(site, base, addon, image="devel"):
    path = images.get_devel_sif() if image == "devel" else images.get_sif(image)
    image = {"sources": path.name, "image_dirs": str(path.parent), "copy_image": False}
    (path,) = site.generate_from_matrix(yaml.dump({"builds": [image | base], "addons": [addon]}))
    site.eb(*path.parent.glob("PyTorch-*.eb"))
    site.eb("--fetch", path)
    site.eb(path, prefix=OFFLINE)
    return site.create_user(site.path / "home")


def test_torch_scatter(site):
    addon = {"name": "Scatter", "version": "2.1.2", "pip_requirements": ["torch-scatter==2.1.2"]}
    user = install_addon(
        site, {"pytorch": "2.13.0", "accelerator": "cpu", "pip_index_url": IndexClient().default_url}, addon
    )
    assert user.get_output_lines(f"module load Scatter; python -c '{SCATTER}'") == ["[3.0, 5.0] [0, 4]"]


def test_the_catalogues_deepspeed(site):
    catalogue = yaml.safe_load((REPO / "generator/data/catalogue.yaml").read_text())
    (addon,) = (addon for addon in catalogue["addons"] if addon["name"] == "DeepSpeed")
    (override,) = (rule for rule in catalogue["overrides"] if rule["when"]["accelerator"] == "cpu")
    addon = {**addon, "when": {"accelerator": "cpu"}, "pip_env": addon["pip_env"] | override["pip_env"]}
    user = install_addon(
        site, {"pytorch": "2.13.0", "accelerator": "cpu", "pip_index_url": IndexClient().default_url}, addon
    )
    assert "moved True" in user.get_output_lines(f"module load DeepSpeed; python -c '{ADAM}'")


def test_a_cuda_extension_needs_no_gpu_and_no_nvcc_in_the_image(site, tmp_path):
    sources.write_cuda_extension(tmp_path / "index")
    base = {
        "pytorch": "2.14.1",
        "accelerator": "cuda/13.0",
        "wheels": ["torch"],
        "pip_index_url": IndexClient().default_url,
    }
    base |= {"cuda_compute_capabilities": ["8.0", "9.0"], "conda_tools": ["gxx=14.3.0"]}
    with index.serve_directory(tmp_path / "index") as server:
        addon = {"name": "Doubling", "version": "1.0", "pip_requirements": ["doubling"]}
        user = install_addon(site, base, addon | {"pip_index_url": f"{server.url}/simple"}, "bare")
    code = (
        "import shutil, torch, doubling; shutil.copy(doubling.__file__, 'doubling.so'); print(shutil.which('nvcc')); "
    )
    code += "from _ebtorch.diagnostics.shared_libraries import list_gpu_targets; "
    code += "print(*list_gpu_targets(doubling.__file__))"
    assert user.get_output_lines(f'module load Doubling; python -c "{code}"') == ["None", "sm_80 sm_90"]
    run([sys.executable, "-m", "pip", "install", "--target", tmp_path / "tool", "nvidia-cuda-cuobjdump==13.5.76"])
    listing = run([next(tmp_path.glob("tool/nvidia/*/bin/cuobjdump")), "--list-elf", user.home / "doubling.so"]).stdout
    assert [line.split(".")[-2] for line in listing.splitlines()] == ["sm_80", "sm_90"]
    shutil.rmtree(site.path / "sources")
