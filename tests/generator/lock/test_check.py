"""A site's CI."""

import re

import pytest
import yaml

from support import REPO, run
from support.publisher import publish_image

pytestmark = pytest.mark.slow


def test_the_manuals_pipeline_in_a_fresh_clone(maintainer, port, tmp_path_factory, monkeypatch):
    def format_entry(version, tag):
        return f"  - {{pytorch: {version}, accelerator: cpu, image_uri: 'docker://127.0.0.1:{port}/{tag}'}}\n"

    def run_lock_check(text):
        maintainer.write_matrix(text)
        return maintainer.run("lock", "--check", status=1).out.splitlines()[:-1]

    publish_image(port, "a:1")
    text = "builds:\n" + format_entry("2.8.0", "a:1")
    assert run_lock_check(text) == ["PyTorch/2.8.0-cpu: not locked"]
    maintainer.run("lock")
    assert run_lock_check(text + format_entry("2.9.1", "a:1")) == ["PyTorch/2.9.1-cpu: not locked"]
    assert run_lock_check(text.replace("a:1", "a:2")) == ["PyTorch/2.8.0-cpu: its image_uri changed"]
    assert "PyTorch/2.8.0-cpu: the matrix does not have it" in run_lock_check(text.replace("2.8.0", "2.9.1"))
    wheel_cell = "  - {pytorch: 2.13.0, toolchain: foss/2023a, accelerator: cpu, wheels: torch}\n"
    assert run_lock_check(text + wheel_cell) == ["PyTorch/2.13.0-foss-2023a-whl: not locked"]

    source = "  - {pytorch: 2.1.2, toolchain: foss/2023a, accelerator: cpu}\n"
    maintainer.generate(
        text + source, "--output", maintainer.output, "--easystack", maintainer.directory / "stack.yaml"
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    run([*git, "init"])
    run([*git, "add", "ebtorch.yaml", "ebtorch.lock.json", "stack.yaml", "easyconfigs", "patches"])
    run([*git, "commit", "-m", "Offer PyTorch"])
    clone = tmp_path_factory.mktemp("clone")
    run([*git, "clone", ".", clone])
    assert not [
        name
        for name, content in maintainer.read_files(clone).items()
        if ".git/" not in name and bytes(maintainer.directory) in content
    ]

    monkeypatch.chdir(clone)
    (pipeline,) = re.findall(r"(?ms)^```yaml\n(.*?)^```", (REPO / "docs/locking.md").read_text())
    output = maintainer.run_offline("eval", " && ".join(yaml.safe_load(pipeline)["check"]["script"]))
    assert "(module: PyTorch/2.8.0-cpu)" in output and "(module: PyTorch/2.1.2-foss-2023a-ebtorch)" in output
    assert run([*git, "status", "--porcelain"]).stdout == ""
