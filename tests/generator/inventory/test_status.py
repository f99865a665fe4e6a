import json
import os
import shutil

import pytest
import yaml
from easybuild.easyblocks.generic._ebtorch.model.inputs import InputFile
from easybuild.easyblocks.generic._ebtorch.model.manifest import Options

BASE, ADDON, TOP = "PyTorch/2.9.1-cpu", "Low/1.0-PyTorch-2.9.1-cpu", "High/1.0-PyTorch-2.9.1-cpu"
MATRIX = f"""
builds:
  - pytorch: 2.9.1
    accelerator: cpu
    default: true
    sources: one.sif
    checksums: "{"1" * 64}"
    container_env: {{TOKEN: first-secret}}
    pip_index_url: http://user:first-secret@127.0.0.1:1/simple
    pip_env: {{GIT_TOKEN: "user:first-secret"}}
addons:
  - {{name: High, version: 1.0, pip_requirements: [high], needs: [Low]}}
  - {{name: Low, version: 1.0, pip_requirements: [low]}}
"""


@pytest.fixture
def base_root(maintainer, fake_install):
    maintainer.generate(MATRIX)
    base = fake_install(BASE, options=Options("cpu", container_env={"TOKEN": "first-secret"}))
    for name in ADDON, TOP:
        fake_install(name, base=str(base))
    return base


def get_status(maintainer, *arguments, **options):
    modules = json.loads(maintainer.run("status", "--json", *arguments, **options).out)["modules"]
    return {module["module"]: module for module in modules}


def get_states(maintainer, *arguments, **options):
    return {name: module["state"] for name, module in get_status(maintainer, *arguments, **options).items()}


def generate_easystack(maintainer):
    maintainer.run("status", "--easystack", "update.yaml")
    entries = yaml.safe_load((maintainer.directory / "update.yaml").read_text())["easyconfigs"]
    return {path.rpartition("/")[2].partition("-")[0]: entry[path]["options"] for entry in entries for path in entry}


def test_new_image_makes_the_base_stale_and_rebuilds_its_addons(maintainer, base_root, monkeypatch):
    # It needs neither a runtime nor a module tool.
    monkeypatch.setenv("PATH", "")
    assert set(get_states(maintainer, "--check").values()) == {"installed"} and generate_easystack(maintainer) == {}
    assert "EB_SCRIPT_PATH" not in os.environ

    maintainer.write_matrix(MATRIX.replace("one.sif", "two.sif").replace("1" * 64, "2" * 64))
    assert get_states(maintainer, "--check", status=1) == {BASE: "stale", ADDON: "installed", TOP: "installed"}
    assert "sources: +two.sif, -one.sif" in maintainer.run("status").out
    assert "run 'ebtorch generate' first" in maintainer.run("status", "--easystack", "update.yaml", status=2).err
    maintainer.run("generate")
    stack = generate_easystack(maintainer)
    assert list(stack) == ["PyTorch", "Low", "High"]
    assert stack["PyTorch"] == {"robot": "easyconfigs", "rebuild": True, "set-default-module": True}


def test_a_setting_rebuilds_the_base_alone_and_shows_no_secret(maintainer, base_root):
    maintainer.generate(MATRIX.replace("user:first-secret", "user:second-secret"))
    assert set(get_states(maintainer).values()) == {"installed"}
    maintainer.generate(MATRIX.replace("first-secret", "second-secret").replace("[high]", "[high, more]"))
    output = maintainer.run("status").out
    assert "container_env differs in TOKEN" in output and "pip_requirements: +more" in output and "secret" not in output
    assert list(generate_easystack(maintainer)) == ["PyTorch", "High"]


def test_addons_are_stale_when_their_base_has_another_torch(maintainer, base_root, fake_install):
    fake_install(BASE, torch="2.0", size=5)
    modules = get_status(maintainer)
    assert modules[ADDON]["differences"] == [
        "built for Python 3.12 and torch 1.0, but its base now has Python 3.12 and torch 2.0"
    ]
    assert [module["state"] for module in modules.values()] == ["installed", "stale", "stale"]
    maintainer.run("revisions", BASE, "--switch", 1)
    assert set(get_states(maintainer).values()) == {"installed"}


def test_missing_orphaned_damaged_and_old_revisions(maintainer, base_root, fake_install):
    fake_install(BASE, size=3_000_000)
    fake_install(BASE)
    # A layer that the current revision shares would not be freed.
    os.link(maintainer.write(base_root / "revisions/1/shared.sif", "x" * 1_000_000), base_root / "current/shared.sif")
    maintainer.write("site/software/zlib/1.3/easybuild/zlib-1.3.eb", "name = 'zlib'")
    maintainer.write("site/software/PyTorch/2.1.2-foss-2023a/easybuild/PyTorch-2.1.2-foss-2023a.eb", "")
    (maintainer.directory / f"site/modules/all/{ADDON}.lua").unlink()
    maintainer.write_matrix(MATRIX.replace("name: High", "name: Other"))
    other = TOP.replace("High", "Other")
    assert get_states(maintainer) == {BASE: "installed", ADDON: "missing", other: "missing", TOP: "orphaned"}
    assert 3_000_000 < get_status(maintainer)[BASE]["old_revisions_bytes"] < 3_050_000
    assert "Old revisions take 3.0 MB" in maintainer.run("status").out
    assert list(get_states(maintainer, ADDON)) == [BASE, ADDON]

    maintainer.write_matrix(MATRIX)
    (maintainer.directory / "site/software" / TOP / "current/libexec/record.json").write_text("{")
    assert "it cannot be read" in get_status(maintainer)[TOP]["differences"][0]


def test_source_builds_and_other_architectures(maintainer):
    source = "  - {pytorch: 2.9.1, accelerator: cpu, toolchain: foss/2025b}\n"
    foreign = "  - {pytorch: 2.9.1, accelerator: cpu, arch: ppc64le, image_uri: 'docker://127.0.0.1:1/a:1'}\n"
    name = "PyTorch/2.9.1-foss-2025b-ebtorch"
    maintainer.generate(f"builds:\n{source}{foreign}")
    assert get_states(maintainer) == {name: "missing"}
    archived = maintainer.write(f"site/software/{name}/easybuild/{name.replace('/', '-')}.eb", "")
    shutil.copy(maintainer.output / archived.name, archived)
    maintainer.write(f"site/modules/all/{name}", "")
    assert get_states(maintainer) == {name: "installed"}
    maintainer.write_matrix(f"builds:\n{source.replace('}', ', max_failed_tests: 999}')}")
    assert get_status(maintainer)[name]["differences"][0].endswith("-> 999")
    maintainer.write_matrix(f"builds:\n{foreign}")
    assert get_states(maintainer, "--check") == {name: "orphaned"}


def test_a_changed_file_makes_its_module_stale(maintainer, base_root, fake_install):
    requirements_file = maintainer.write("easyconfigs/needs.txt", "low==1.0\n")
    fake_install(BASE, inputs=[InputFile.from_path(str(requirements_file), str(maintainer.output / "a.eb"))])
    os.utime(requirements_file, (0, 0))
    assert set(get_states(maintainer, "--check").values()) == {"installed"}
    requirements_file.write_text("low==2.0\n")
    assert get_status(maintainer, "--check", status=1)[BASE]["differences"] == ["needs.txt has changed"]
    assert list(generate_easystack(maintainer)) == ["PyTorch", "Low", "High"]


def test_a_module_with_an_older_launcher_is_shown(maintainer, base_root, fake_install):
    fake_install(BASE, built_by="0.3.0")
    assert "the older launcher of ebtorch 0.3.0" in maintainer.run("status").out
    assert list(generate_easystack(maintainer)) == ["PyTorch"]
