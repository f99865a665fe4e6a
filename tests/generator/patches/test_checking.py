import shutil

import pytest

from ebtorch.patches import checker
from support import debian, run

MODULE = "PyTorch/1.13.1-foss-2022b-CUDA-11.7.0-ebtorch"


def get_verdicts(maintainer, tree, *arguments):
    lines = maintainer.run("check-patches", "--source", tree, *arguments, status=1).out.splitlines()
    assert MODULE in lines[0]
    return {line[22:].split()[0]: line[:22].strip() for line in lines[1:-1]}


@pytest.mark.slow
def test_on_debians_source(maintainer, upstream):
    debian_source = debian.unpack_pytorch_source("1.13.1", maintainer.directory)
    before = {path: path.stat().st_mtime_ns for path in debian_source.rglob("*") if path.is_file()}
    first = get_verdicts(maintainer, debian_source)
    assert {path: path.stat().st_mtime_ns for path in debian_source.rglob("*") if path.is_file()} == before
    assert len(first) == 43
    assert {name: verdict for name, verdict in first.items() if verdict != "applies"} == {
        f"PyTorch-{name}.patch": "touches absent files"
        for name in (
            "1.10.0_fix-kineto-crash",
            "1.13.1_fix-gcc-12-missing-includes",
            "1.13.1_fix-gcc-12-warning-in-fbgemm",
            "1.13.1_fix-kineto-crash-on-exit",
        )
    }

    def apply_patch(name, tree):
        run(["patch", "--batch", "--forward", "-p1", "-i", upstream / "p/PyTorch" / name], cwd=tree)

    patched_tree = shutil.copytree(debian_source, maintainer.directory / "whole", symlinks=True)
    for name in (name for name, verdict in first.items() if verdict == "applies"):
        apply_patch(name, patched_tree)

    applied, broken = "PyTorch-1.13.1_no-cuda-stubs-rpath.patch", "PyTorch-1.13.1_increase-tolerance-test_optim.patch"
    apply_patch(applied, debian_source)
    (debian_source / "test/test_optim.py").write_text("rewritten\n")
    assert get_verdicts(maintainer, debian_source, MODULE) == {**first, applied: "already applied", broken: "fails"}


def test_each_patch_sees_the_earlier_ones(maintainer):
    def write_patch(name, old, new, file="torch/a.py"):
        return maintainer.write(name, f"--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n-{old}\n+{new}\n")

    maintainer.write("tree/torch/a.py", "one\n")
    maintainer.write("tree/CMakeLists.txt", "one\n")
    patches = {
        write_patch("1", "one", "two"): "applies",
        write_patch("2", "two", "three"): "applies",
        write_patch("3", "zero", "three"): "already applied",
        write_patch("4", "one", "four"): "fails",
        maintainer.write("5", "--- /dev/null\n+++ b/torch/new/b.py\n@@ -0,0 +1 @@\n+one\n"): "applies",
        write_patch("6", "one", "two", "torch/new/b.py"): "applies",
        maintainer.write("7", "--- a/torch/a.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-three\n"): "applies",
        write_patch("8", "three", "four"): "touches absent files",
        write_patch("9", "one", "two", "torch/submodule/CMakeLists.txt"): "touches absent files",
        write_patch("10", "one", "two", "../tree/CMakeLists.txt"): "fails",
        maintainer.write("11", "no diff"): "fails",
    }
    before = maintainer.read_files()
    assert [result.verdict for result in checker.check_patches(patches, maintainer.directory / "tree")] == list(
        patches.values()
    )
    assert maintainer.read_files() == before


def test_source_must_be_a_pytorch_tree(maintainer):
    assert "not an unpacked PyTorch source" in maintainer.run("check-patches", "--source", ".", status=2).err
