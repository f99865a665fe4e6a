"""Files written by earlier releases load completely. stored/ has each release's lock for the matrix there."""

import json
from pathlib import Path

import pytest

from ebtorch.planning.upstream import robot
from support import REPO, run

STORED = Path(__file__).with_name("stored")
RELEASES = ("e5a24e7", "0644d5c", "be695d1")


@pytest.mark.parametrize("release", RELEASES)
def test_matrices_and_patch_rules(maintainer, release):
    """Their catalogues include the files of 'ebtorch import', and their starters are those of 'ebtorch init'."""
    old = maintainer.directory / "old"
    old.mkdir()
    run(["bash", "-c", f"git -C {REPO} archive {release} generator/data patches easyconfigs | tar -x -C {old}"])
    data, lists = old / "generator/data", old / "patches/lists"
    (data / "upstream/patches").symlink_to(old / "patches")
    maintainer.run("generate", "--matrix", data / "starter.yaml", "--output", "starter")
    # One cell's image lacks a driver, which is a reason to drop it now.
    text = "extends: old/generator/data/catalogue.yaml\noverrides: [{when: {accelerator: xpu}, allow: {driver: old}}]"
    maintainer.generate(text)

    def parse_easyconfigs(directory):
        keys = "version", "image_uri", "sources", "checksums", "patches", "pip_requirements", "dependencies"
        return {path.name: list(map(robot.parse_easyconfig(path).get, keys)) for path in directory.glob("*.eb")}

    def read_patch_lists(directory):
        return {path.name: path.read_text().splitlines()[1:] for path in directory.iterdir()}

    assert parse_easyconfigs(maintainer.output) == parse_easyconfigs(old / "easyconfigs") != {}
    assert read_patch_lists(maintainer.directory / "patches/lists") == read_patch_lists(lists) != {}


@pytest.mark.parametrize("release", RELEASES[1:])
def test_locks(maintainer, release):
    maintainer.write("ebtorch.yaml", (STORED / "ebtorch.yaml").read_bytes())
    lock = maintainer.write("ebtorch.lock.json", (STORED / f"{release}.lock.json").read_bytes())
    assert maintainer.run("generate").err == ""
    base, top = json.loads(lock.read_text())["modules"].values()
    assert maintainer.read_easyconfig("2.9.1-cpu")["image_uri"] == "@".join(*base["images"].items())
    assert maintainer.read_easyconfig("2.9.1-cpu")["pip_wheels"] == base["wheels"]
    assert maintainer.read_addon("Top-2.0-PyTorch-2.9.1-cpu")["pip_wheels"] == top["wheels"]
