"""The catalogue's add-ons, locked against pip's own index, on the real CPU image."""

import os

import pytest
import yaml

from support import OFFLINE, REPO, images
from support.sites import Site

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(3600)]
# Read at import time, because this directory's fixtures remove them.
PIP_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("PIP_") or name == "HOME"}
USAGE_SCRIPT = """
import lightning, transformers
config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16)
print(transformers.__version__, lightning.__version__, len(transformers.GPT2Model(config).h))
"""


def test_they_install_from_a_lock_with_no_network(maintainer, monkeypatch, tmp_path):
    site = Site(tmp_path / "site")
    for name, value in (site.env | PIP_SETTINGS).items():
        monkeypatch.setenv(name, value)
    shipped = yaml.safe_load((REPO / "generator/data/catalogue.yaml").read_text())["addons"]
    # tests/install/test_real_packages.py has those that compile.
    shipped = [addon for addon in shipped if "pip_compile" not in addon]
    addons = [{key: addon[key] for key in ("name", "version", "pip_requirements")} for addon in shipped]
    versions = {addon["name"]: addon["version"] for addon in addons}
    image = {"sources": images.REAL.name, "image_dirs": str(images.REAL.parent), "copy_image": False}
    maintainer.write_matrix(
        yaml.dump({"builds": [{"pytorch": "2.13.0", "accelerator": "cpu", **image}], "addons": addons})
    )
    maintainer.run("lock")
    maintainer.run("generate")
    maintainer.run("status", "--easystack", "all.yaml")
    assert all(
        "pip_wheels" in maintainer.read_addon(f"{name}-{versions[name]}-PyTorch-2.13.0-cpu") for name in versions
    )
    site.eb("--fetch", *maintainer.output.glob("*.eb"))
    site.eb("--easystack", tmp_path / "all.yaml", prefix=OFFLINE)
    maintainer.run("status", "--check")

    lines = site.create_user(tmp_path / "home").get_output_lines(
        f"module load {' '.join(versions)}; python -c '{USAGE_SCRIPT}'; jupyter-lab --version"
    )
    assert lines == [f"{versions['Transformers']} {versions['Lightning']} 1", versions["JupyterLab"]]
