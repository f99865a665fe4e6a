"""port and `like`, on small trees and upstream's real robot path."""

import hashlib
import re
import shutil

import pytest
import yaml

from support import REPO, run

OLD, NEW = "2.1.2-foss-2023a-ebtorch", "2.10.0-foss-2023a-ebtorch"
SETUPTOOLS = '[build-system]\nrequires = ["setuptools>=%s"]\nbuild-backend = "setuptools.build_meta"\n'
# Each patch changes "old" to "new" in these files.
PATCHES = {
    "applies": ["torch/kept.py"],
    "applied": ["torch/fixed.py"],
    "gone": ["torch/removed.py"],
    "submodule": ["third_party/kineto/a.cpp"],
    "of-tests": ["test/test_nn.py"],
    "of-product": ["torch/rewritten.py", "test/test_nn.py"],
    "half-gone": ["torch/other.py", "torch/removed.py"],
}
TREE = {
    "version.txt": "2.10.0a0\n",
    ".gitmodules": '[submodule "kineto"]\n\tpath = third_party/kineto\n',
    "pyproject.toml": SETUPTOOLS % 60,
    "torch/kept.py": "old\n",
    "torch/other.py": "old\n",
    "torch/fixed.py": "new\n",
    "torch/rewritten.py": "neither\n",
    "test/test_nn.py": "neither\n",
}


@pytest.fixture
def tree(maintainer):
    """A matrix with one source cell and patches of its own, and the tree of a later release."""
    rules = []
    for name, files in PATCHES.items():
        text = "".join(f"--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n-old\n+new\n" for file in files)
        maintainer.write(f"patches/{name}.patch", text)
        sha256 = hashlib.sha256(text.encode()).hexdigest()
        rules.append({"name": f"{name}.patch", "sha256": sha256, "when": {"pytorch": "2.1.2"}})
    maintainer.write("patches/rules.yaml", yaml.safe_dump({"format": 1, "written_for": ["2.1.2"], "patches": rules}))
    maintainer.write_matrix(f"""
        extends: []
        builds:
          - pytorch: 2.1.2
            toolchain: foss/2023a
            accelerator: cpu
            checksums: "{"0" * 64}"
            dependencies: [Ninja]
            excluded_tests: [test_nn, test_removed]
            custom_opts: [USE_MKLDNN=0]
    """)
    for name, text in TREE.items():
        maintainer.write(f"pytorch-v2.10.0/{name}", text)
    return maintainer.directory / "pytorch-v2.10.0"


def port_and_generate(maintainer, tree, name=OLD):
    result = maintainer.run("port", "--source", tree, name)
    with (maintainer.directory / "ebtorch.yaml").open("a") as matrix:
        matrix.write(result.out)
    maintainer.run("generate")
    return result.err


def test_each_patch_is_classified_and_the_entry_can_be_appended(maintainer, tree):
    before = maintainer.read_files(tree)
    report = port_and_generate(maintainer, tree)
    assert maintainer.read_files(tree) == before
    assert re.findall(r"(?m)^  (\S+)\.patch: (.*)", report) == [
        ("of-product", "these hunks are rejected"),
        ("half-gone", "some of its files are gone: torch/removed.py"),
        ("of-tests", "these hunks are rejected"),
        ("submodule", "the tree lacks the submodule third_party/kineto"),
        ("applied", "it is already applied"),
        ("gone", "its files are gone: torch/removed.py"),
        ("applies", "it applies"),
    ]
    product, _, rest = report.partition("Failed patches that touch only tests")
    assert "of the product" in product and "      -old\n      +new\n" in product and "of-tests" in rest
    assert re.search(r"no longer exist.*\n  test_removed\n\n", report)

    values = maintainer.read_easyconfig(NEW)
    assert values["patches"] == ["applies.patch", "submodule.patch"]
    assert (values["excluded_tests"], values["custom_opts"]) == ({"": ["test_nn"]}, ["USE_MKLDNN=0"])
    assert len(maintainer.read_easyconfig(OLD)["patches"]) == len(PATCHES)
    explanation = maintainer.run("explain", NEW).out
    for text in "unverified", "1 of its 2 patches apply", "do without of-product.patch", "whether it compiles":
        assert text in explanation
    assert (
        "has PyTorch/2.10.0-foss-2023a-ebtorch already" in maintainer.run("port", "--source", tree, OLD, status=2).err
    )


def test_a_ported_cell_can_be_ported_again(maintainer, tree):
    port_and_generate(maintainer, tree)
    later = shutil.copytree(tree, tree.with_name("pytorch-v2.11.0"))
    (later / "version.txt").write_text("2.11.0a0\n")
    port_and_generate(maintainer, later, NEW)
    assert maintainer.read_easyconfig("2.11.0-foss-2023a-ebtorch")["patches"] == ["applies.patch", "submodule.patch"]
    assert "do without of-product.patch" in maintainer.run("explain", "2.11.0-*").out


@pytest.mark.slow
def test_porting_example_in_the_manual(maintainer, tree):
    tarball = shutil.make_archive(tree, "gztar", maintainer.directory, tree.name)
    maintainer.write(tree / "third_party/kineto/a.cpp", "old\n")
    run(["tar", "-czf", tarball, tree.name])
    shutil.rmtree(tree)
    (script,) = re.findall(r"(?ms)^```sh\n(.*?)^```", (REPO / "docs/patches.md").read_text())
    maintainer.run_offline("eval", f"set -e\n{script}", OLD=OLD, NEW="2.10.0")
    sha256 = run(["sha256sum", tarball]).stdout.split()[0]
    assert maintainer.read_easyconfig(NEW)["checksums"][0] == {"pytorch-v2.10.0.tar.gz": sha256}


@pytest.mark.parametrize("form", ["unindented", "extended", "overridden"])
def test_entry_matches_the_format_of_the_matrix(maintainer, tree, form):
    text = (maintainer.directory / "ebtorch.yaml").read_text()
    if form == "unindented":
        text = text.replace("\n  ", "\n")
    elif form == "extended":
        maintainer.write("base.yaml", text)
        text = "format: 1\nextends: base.yaml"
    else:
        text = text.replace("builds:", "overrides: [{when: {kind: source}, excluded_tests: test_ours}]\nbuilds:")
    maintainer.write("ebtorch.yaml", text)
    report = port_and_generate(maintainer, tree)
    assert (
        maintainer.run("generate").err == ""
        and "test_removed" not in maintainer.read_easyconfig(NEW)["excluded_tests"][""]
    )
    assert ("an override excludes tests that no longer exist: test_ours" in report) == (form == "overridden")


def test_other_toolchain_and_references_to_the_old_release(maintainer, tree):
    text = (maintainer.directory / "ebtorch.yaml").read_text()
    text += "    parameters: {source_urls: ['https://example.org/2.1.2']}\noverrides: [{max_failed_tests: 1}]\n"
    maintainer.write("ebtorch.yaml", text)
    result = maintainer.run("port", "--source", tree, "--toolchain", "foss/2024a", OLD)
    assert yaml.safe_load(result.out)[0]["toolchain"] == "foss/2024a"
    assert "source_urls still names 2.1.2" in result.err and "paste it under 'builds'" in result.err

    maintainer.write(
        "ebtorch.yaml", text.replace("max_failed_tests: 1", f"checksums: {{{tree.name}.tar.gz: '{'1' * 64}'}}")
    )
    maintainer.write(f"{tree.name}.tar.gz", "truncated")
    assert "download it again" in maintainer.run("port", "--source", tree, OLD, status=2).err


def test_outdated_requirements_are_upgraded_or_reported(maintainer, tree):
    maintainer.write(tree / "pyproject.toml", SETUPTOOLS % 999)
    result = maintainer.run("port", "--source", tree, OLD, status=2)
    assert "setuptools>=999, of which foss/2023a has 67.7.2" in result.err and result.out == ""
    assert "- pytorch: 2.10.0\n" in result.err

    needs = '[project]\ndependencies = ["no-such-package", "other; sys_platform == \'win32\'"]\n'
    maintainer.write(tree / "pyproject.toml", (SETUPTOOLS % 77 + needs).replace("\n", "\r\n").encode("utf-8-sig"))
    maintainer.write(tree / "CMakeLists.txt", "cmake_minimum_required(VERSION 3.27 FATAL_ERROR)\n")
    report = port_and_generate(maintainer, tree)
    assert maintainer.read_easyconfig(NEW)["builddependencies"] == [("CMake", "3.31.8"), ("setuptools", "80.9.0")]
    assert "it asks for no-such-package, of which foss/2023a has none" in report and "win32" not in report


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("version.txt", "", "must hold PyTorch's version"),
        ("version.txt", "2.1.2", "this is the source of"),
        ("pyproject.toml", "[build-system", "not valid TOML"),
        ("pyproject.toml", '[build-system]\nbuild-backend = "mesonpy"', "it builds with mesonpy"),
        ("pyproject.toml", '[build-system]\nrequires = ["a b"]', "'a b' is not a requirement"),
        ("pyproject.toml", '[project]\nrequires-python = ">=3.13"', "python>=3.13, of which foss/2023a has 3.11.3"),
    ],
)
def test_trees_that_are_refused(maintainer, tree, file, text, message):
    maintainer.write(tree / file, text)
    result = maintainer.run("port", "--source", tree, OLD, status=2)
    assert message in result.err and result.out == ""


def format_like_matrix(version, extra_settings=""):
    cell = f"pytorch: {version}, like: 2.9.1, toolchain: foss/2024a, accelerator: cpu, checksums: '{'0' * 64}'"
    return f"builds: [{{{cell}, {extra_settings}}}]"


def test_like_refuses_a_build_system_that_the_toolchain_lacks(maintainer):
    assert "scikit-build-core>=1.0, of which foss/2024a has" in maintainer.generate_expecting_failure(
        format_like_matrix("2.15.0")
    )
    maintainer.generate(format_like_matrix("2.15.0", "allow: {requirements: it is in our Python}"))
    assert "-m pip wheel" in maintainer.read_easyconfig("2.15.0-foss-2024a-ebtorch")["buildcmd"]


def test_like_gets_a_newer_setuptools_and_is_unverified(maintainer):
    maintainer.generate(format_like_matrix("2.13.0"))
    assert ("setuptools", "80.9.0") in maintainer.read_easyconfig("2.13.0-foss-2024a-ebtorch")["dependencies"]
    for version in "2.10.0", "2.13.0":
        assert [cell["status"] for cell in maintainer.list_cells(format_like_matrix(version)).values()] == [
            "unverified"
        ]
