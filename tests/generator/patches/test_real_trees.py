"""port on Debian's source, and a ported recipe in the real eb."""

import shutil
import sys

import pytest
import yaml

from support import debian, native, run, toolchain

pytestmark = [pytest.mark.slow, pytest.mark.long]
PROJECT = {
    "version.txt": "2.10.0a0\n",
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core>=0.9"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "torch"
        version = "2.10.0"
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(torch C)
        add_library(torch SHARED answer.c)
        target_compile_definitions(torch PRIVATE ANSWER=$ENV{ANSWER})
        install(TARGETS torch DESTINATION torch/lib)
    """,
    "answer.c": "int answer(void) { return ANSWER; }\n",
    "torch/__init__.py": "import ctypes\nanswer = ctypes.CDLL(__path__[0] + '/lib/libtorch.so').answer\n",
}


def test_every_patch_that_is_ported_to_debians_source_applies(maintainer, upstream):
    tree = debian.unpack_pytorch_source("2.6.0", maintainer.directory)
    result = maintainer.run("port", "--source", tree, "2.3.0-foss-2023b-ebtorch")
    maintainer.generate("builds:" + result.out)
    (entry,), values = yaml.safe_load(result.out), maintainer.read_easyconfig("2.6.0-foss-2023b-ebtorch")
    untried = []
    for name in values["patches"]:
        patch = upstream / "p/PyTorch" / name
        if f"{name}: the tree lacks the submodule" in result.err:
            untried.append(name)
            assert "third_party/" in patch.read_text()
        else:
            run(["patch", "--batch", "--forward", "-p1", "-i", patch], cwd=tree)
    assert (len(entry["ported"]["applied"]), len(untried), len(values["patches"])) == (15, 3, 18)
    assert {("typing-extensions", "4.10.0"), ("sympy", "1.13.3")} <= set(values["dependencies"])
    maintainer.run_offline("eb", "PyTorch-2.6.0-foss-2023b-ebtorch.eb", "--robot=easyconfigs", "--dry-run")


def test_eb_builds_the_recipe_for_scikit_build_core(maintainer, tmp_path):
    for name, text in PROJECT.items():
        maintainer.write(f"pytorch-v2.10.0/{name}", text)
    tarball = shutil.make_archive("pytorch-v2.10.0", "gztar", tmp_path, "pytorch-v2.10.0")
    maintainer.write("patches/rules.yaml", "{format: 1, written_for: 2.1.2, patches: []}")
    cell = f"pytorch: 2.1.2, toolchain: foss/2023a, accelerator: cpu, checksums: '{'0' * 64}'"
    text = f"extends: []\nbuilds:\n  - {{{cell}, dependencies: Ninja, custom_opts: ANSWER=42}}\n"
    maintainer.write_matrix(text)
    maintainer.generate(text + maintainer.run("port", "--source", "pytorch-v2.10.0", "2.1.2-*").out)

    site = native.NativeSite(tmp_path / "site")
    for name, version, extra_requirements in (
        ("CMake", "3.26.3", []),
        ("scikit-build-core", "0.9.3", ["pathspec==0.12.1"]),
    ):
        root = tmp_path / name
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--ignore-installed", "--target", root]
        run([*pip, f"{name}=={version}", *extra_requirements])
        variable = name.upper().replace("-", "MIN")
        path = f'"PATH", "{root}/cmake/data/bin"' if name == "CMake" else f'"PYTHONPATH", "{root}"'
        lines = f'setenv("EBROOT{variable}", "{root}")\nsetenv("EBVERSION{variable}", "{version}")\n'
        maintainer.write(
            site.path / f"modules/all/{name}/{version}-{toolchain.CORE}.lua", f"{lines}prepend_path({path})"
        )
    shutil.copy(tarball, maintainer.output)
    site.eb(maintainer.output / "PyTorch-2.10.0-foss-2023a-ebtorch.eb", "--skip-test-step")
    assert site.sh("module load PyTorch; python -c 'import torch; print(torch.answer())'").stdout == "42\n"
