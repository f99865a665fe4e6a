"""Upstream's own easyconfigs of PyTorch's wheels."""

import runpy
import urllib.parse

import pytest

from ebtorch.planning.upstream import robot


@pytest.mark.parametrize("name", ["2.9.1-foss-2025a-whl", "2.9.1-foss-2025a-CUDA-12.8.0-whl"])
def test_it_regenerates_with_the_same_files(maintainer, upstream, name):
    path = upstream / f"p/PyTorch/PyTorch-{name}.eb"
    assert maintainer.generate("builds:" + maintainer.run("import", path).out).err == ""
    original = robot.parse_easyconfig(path)
    _, version, options = original["exts_list"][-1]
    (checksums,), (source_url,) = options["checksums"], options["source_urls"]
    for arch in "x86_64", "aarch64":
        values = runpy.run_path(str(maintainer.output / path.name), {"ARCH": arch, "SYSTEM": None})
        sympy, (_, generated_version, generated) = values["exts_list"]
        (file,) = (file for file in checksums if arch in file)
        assert generated["sources"] == [{"filename": urllib.parse.unquote(file), "download_filename": file}]
        assert (generated_version, generated["source_urls"], generated["checksums"]) == (
            version,
            [source_url],
            [checksums[file]],
        )
        assert sympy[2]["checksums"] == original["exts_list"][0][2]["checksums"]
        assert {spec[:2] for spec in values["dependencies"]} >= {spec[:2] for spec in original["dependencies"]}


def test_unsupported_parameters_are_reported(maintainer, upstream):
    text = (upstream / "p/PyTorch/PyTorch-2.9.1-foss-2025a-whl.eb").read_text()
    changed = maintainer.write("changed.eb", text.replace("'-whl'", "'-mine'") + "postinstallcmds = ['true']\n")
    result = maintainer.run("import", changed)
    assert "Not carried over: postinstallcmds of PyTorch" in result.err
    assert list(maintainer.list_cells("builds:" + result.out)) == ["PyTorch-tools/1.0", "2.9.1-foss-2025a-mine"]
    broken = maintainer.write("broken.eb", text + "exts_list = exts_list[:1]\n")
    assert "no extension is a wheel of torch" in maintainer.run("import", broken, status=2).err
