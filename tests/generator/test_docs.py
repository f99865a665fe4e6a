"""The commands and examples in the generator's pages work."""

import filecmp
import json
import os
import re
import shutil

import pytest
from easybuild.easyblocks.generic._ebtorch.model.parameters import PARAMETERS

from ebtorch.matrix import schema
from support import REPO, images


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPO / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_guide_leads_from_init_to_an_installed_module(maintainer, tmp_path):
    # The routine update itself needs a registry; inventory/test_year.py covers it.
    script = "".join(
        [
            "set -eo pipefail\n",
            *extract_code_blocks("maintainer-guide.md", "sh"),
            *extract_code_blocks("updating.md", "sh")[1:],
        ]
    )
    script += """
        until ebtorch revisions "$module_name" --prune --days 0 --ignore-jobs | grep removed; do sleep 1; done
    """
    image, fixed = (shutil.copy(images.get_sif("system"), tmp_path / name) for name in ("first.sif", "fixed.sif"))
    with open(fixed, "ab") as file:
        file.write(b"changed")
    output = maintainer.run_offline("eval", script, IMAGE=str(image), FIXED_IMAGE=str(fixed), EBTORCH_IDLE_SECONDS="0")
    assert "revision 1 stays, because jobs may use it, and Slurm cannot say which" in output
    (root,) = tmp_path.glob("**/software/PyTorch/2.13.0-*")
    assert os.readlink(root / "current") == "revisions/2" and filecmp.cmp(root / "fixed.sif", fixed, shallow=False)
    assert not list(root.glob("revisions/*/first.sif"))
    assert "\ntorch 2.13.0+cpu\n" in output
    assert "+container_env = {'OMP_NUM_THREADS': '1'}" in output
    assert re.search(r"\[x\] .*\(module: PyTorch/2\.13\.0-cpu-python", output)
    assert re.search(r"\[ \] .*\(module: PyTorch/2\.9\.1-rocm-6\.4", output)


@pytest.mark.parametrize(
    "example",
    [
        *extract_code_blocks("matrix.md", "yaml"),
        *extract_code_blocks("upkeep.md", "yaml"),
        *extract_code_blocks("patches.md", "yaml")[1:],
        *extract_code_blocks("compiling.md", "yaml"),
        *extract_code_blocks("network.md", "yaml"),
    ],
    ids=lambda text: text.split()[2],
)
def test_matrix_example_generates(maintainer, example):
    maintainer.write("ebtorch.yaml", example)
    assert maintainer.run("generate").err == ""
    assert maintainer.read_files(maintainer.output)


@pytest.mark.parametrize(
    "example", extract_code_blocks("wheels.md", "yaml"), ids=["several", "stack", "upstreams-name"]
)
def test_wheel_example_is_ready_to_lock(maintainer, example):
    maintainer.write("ebtorch.yaml", example)
    cells = json.loads(maintainer.run("list", "--json").out)["cells"]
    assert {(cell["kind"], cell["status"], cell["needs_lock"]) for cell in cells if cell["kind"] == "wheel"} == {
        ("wheel", "ok", True)
    }
    assert {cell["status"] for cell in cells} == {"ok"}


def test_patch_rule_example_is_valid(maintainer):
    path = maintainer.write("rules.yaml", extract_code_blocks("patches.md", "yaml")[0])
    assert len(schema.load_file(path, schema.PATCH_RULES)["patches"]) == 1


def test_reference_names_every_key():
    text = (REPO / "docs/matrix.md").read_text()
    keys = {*schema.MATRIX.fields, *schema.SETTINGS, *schema.CHECKS, "needs", "homepage"} - set(PARAMETERS)
    assert [key for key in keys if f"`{key}`" not in text] == []
