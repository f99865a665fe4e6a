"""Dependencies, derived easyconfigs and names of source builds."""

import pytest

from ebtorch.planning.upstream import robot

pytestmark = pytest.mark.slow

CELL = "pytorch: 2.1.2, toolchain: foss/2023a, accelerator: cpu"


def test_several_versions_need_a_pin(maintainer):
    entry = "builds: [{pytorch: 2.3.0, toolchain: FOSS-2023A, accelerator: cpu, pins: {%s}}]"
    assert "CMake has several versions for foss/2023a: 3.26.3, 3.31.8" in maintainer.generate_expecting_failure(
        entry % ""
    )
    assert "has no CMake 3.1 for foss/2023a (it has" in maintainer.generate_expecting_failure(entry % "CMake: 3.1")
    assert "Did you mean 'CMake'?" in maintainer.generate_expecting_failure(entry % "CMak: 3.26.3")
    maintainer.generate(f"builds: [{{{CELL}, pins: {{cmake: 3.31.8}}}}]")
    assert ("CMake", "3.31.8") in maintainer.read_easyconfig("2.1.2-foss-2023a-ebtorch")["builddependencies"]


def test_versions_come_from_the_configured_robot_path(maintainer, monkeypatch):
    maintainer.write("mine/Ninja-9.9-GCCcore-12.3.0.eb", "name = 'Ninja'")
    monkeypatch.setenv("EASYBUILD_ROBOT_PATHS", f"{maintainer.directory / 'mine'}:")
    assert "Ninja has several versions for foss/2023a: 9.9, 1.11.1" in maintainer.generate_expecting_failure(
        f"builds: [{{{CELL}}}]"
    )
    assert "need easybuild-easyconfigs" in maintainer.generate_expecting_failure(
        f"builds: [{{{CELL}}}]", "--robot-paths", "mine"
    )


def test_misspelt_toolchain(maintainer):
    assert "Did you mean 'foss'?" in maintainer.generate_expecting_failure(
        f"builds: [{{{CELL.replace('foss', 'fos')}}}]"
    )
    assert "no easyconfig for foss/2013a" in maintainer.generate_expecting_failure(
        f"builds: [{{{CELL.replace('2023a', '2013a')}}}]"
    )


def test_typo_is_an_error_where_dropping_would_remove_easyconfigs(maintainer):
    entry = "builds: [{pytorch: 2.1.2, toolchain: [foss/2023a, foss/2023b], accelerator: cpu, %s}]"
    maintainer.generate(entry % "")
    assert "Did you mean 'SciPy-bundle'?" in maintainer.generate_expecting_failure(entry % "dependencies: scipy-bundle")
    assert "need easybuild-easyconfigs" in maintainer.generate_expecting_failure(entry % "", "--robot-paths", "typo")
    assert "'pins' cannot choose CUDA" in maintainer.generate_expecting_failure(entry % "pins: {CUDA: 12.1.1}")


def test_upstream_is_shadowed_only_on_request(maintainer):
    assert "would shadow" in maintainer.generate_expecting_failure(f"builds: [{{{CELL}, suffix: ''}}]")
    maintainer.generate(f"builds: [{{{CELL}, suffix: '', hide_upstream: true}}]")
    assert maintainer.read_easyconfig("2.1.2-foss-2023a")["versionsuffix"] == ""


def test_tests_are_excluded_for_each_architecture(maintainer):
    maintainer.generate(f"""
        builds: [{{{CELL}, max_failed_tests: 3, custom_opts: USE_MKLDNN=0, without: {{excluded_tests: doctests}}}}]
        overrides:
          - {{when: {{arch: ppc64le}}, excluded_tests: test_nn}}
          - {{when: {{arch: [aarch64, ppc64le]}}, excluded_tests: test_fx}}
    """)
    values = maintainer.read_easyconfig("2.1.2-foss-2023a-ebtorch")
    common = values["excluded_tests"].pop("")
    assert "test_native_mha" in common and "doctests" not in common
    assert values["excluded_tests"] == {"AArch64": ["test_fx"], "POWER": ["test_fx", "test_nn"]}
    assert (values["max_failed_tests"], values["custom_opts"]) == (3, ["USE_MKLDNN=0"])


def test_missing_cuda_libraries_are_generated_and_resolve(maintainer, make_robot_path, upstream):
    excluded = [
        "p/PyTorch/PyTorch-1.13.1-foss-2022b-CUDA-11.7.0.eb",
        "c/cuDNN/cuDNN-8.5.0.96-CUDA-11.7.0.eb",
        "m/magma/magma-2.7.1-foss-2022b-CUDA-11.7.0.eb",
        "n/NCCL/NCCL-2.16.2-GCCcore-12.2.0-CUDA-11.7.0.eb",
        "u/UCX-CUDA/UCX-CUDA-1.13.1-GCCcore-12.2.0-CUDA-11.7.0.eb",
    ]
    names = [path.rpartition("/")[2] for path in excluded]
    robot_paths = f"--robot-paths={maintainer.output}:{make_robot_path(*excluded)}"
    entry = "{pytorch: 1.13.1, toolchain: foss/2022b, accelerator: cuda/11.7.0, suffix: '', allow: {gcc: patched}}"
    maintainer.generate(f"builds: [{entry}]", robot_paths)
    assert sorted(maintainer.read_files(maintainer.output)) == sorted(names)
    # Its own output is now on the robot path, and must not change the result.
    maintainer.run("generate", "--check", robot_paths)

    resolved = maintainer.run_offline("eb", names[0], "--robot", "--dry-run", robot_paths)
    assert all(f"easyconfigs/{name} (module" in resolved for name in names)
    maintainer.run_offline("eb", *names, "--check-contrib", robot_paths)

    libraries = maintainer.parse_with_easybuild(
        [*(maintainer.output / name for name in names[1:]), *(upstream / p for p in excluded[1:])]
    )
    for generated, original in zip(libraries[:4], libraries[4:], strict=True):
        for key in ("version", "sources", "patches", "checksums", "dependencies", "builddependencies"):
            assert generated[key] == original[key], (generated["name"], key)
        assert generated["sanity_check_paths"] == original["sanity_check_paths"]
    assert "-allow-unsupported-compiler" in libraries[2]["prebuildopts"]


def test_new_pair_of_toolchain_and_cuda(maintainer):
    entry = "pytorch: 2.1.2, toolchain: foss/2023b, accelerator: cuda/12.8.0"
    maintainer.generate(f"builds: [{{{entry}, pins: {{NCCL: 2.18.3}}}}]")
    nccl = robot.parse_easyconfig(maintainer.output / "NCCL-2.18.3-GCCcore-13.2.0-CUDA-12.8.0.eb")
    assert nccl["builddependencies"] == [("binutils", "2.40")]
    assert ("UCX-CUDA", "1.15.0", "-CUDA-%(cudaver)s") in nccl["dependencies"]
    name = "PyTorch-2.1.2-foss-2023b-CUDA-12.8.0-ebtorch.eb"
    assert name in maintainer.run_offline("eb", name, f"--robot={maintainer.output}", "--dry-run")


def test_derived_library_drops_targets_that_its_cuda_lacks(maintainer):
    maintainer.generate("""
        builds:
          - {pytorch: 2.9.1, toolchain: foss/2025b, accelerator: cuda/13.0.0,
             without: {dependencies: [cuDNN, cuSPARSELt, Triton]}}
    """)
    magma = robot.parse_easyconfig(maintainer.output / "magma-2.9.0-foss-2025b-CUDA-13.0.0.eb")
    assert magma["cuda_compute_capabilities"] == ["7.5", "8.0", "8.6", "9.0"]


def test_missing_checksum_is_an_error(maintainer):
    entry = "builds: [{pytorch: 2.1.2, toolchain: foss/2023a, accelerator: cuda/12.1.1, pins: {%s}}]"
    assert "cudnn-linux-x86_64-8.9.99_cuda12-archive.tar.xz: SHA256" in maintainer.generate_expecting_failure(
        entry % "cuDNN: 8.9.99"
    )
    assert "no easyconfig to derive NCCL 2.99 from" in maintainer.generate_expecting_failure(entry % "NCCL: 2.99")


@pytest.mark.slow
def test_build_under_upstreams_name_satisfies_its_dependents(maintainer):
    maintainer.generate(
        "builds: [{pytorch: 2.6.0, toolchain: foss/2024a, accelerator: cpu, suffix: '', hide_upstream: on}]"
    )
    planned = maintainer.run_offline("eb", "skorch-1.3.0-foss-2024a.eb", "--robot=easyconfigs", "--dry-run")
    (line,) = [line for line in planned.splitlines() if "(module: PyTorch/" in line]
    assert f"{maintainer.output}/PyTorch-2.6.0-foss-2024a.eb (module: PyTorch/2.6.0-foss-2024a)" in line
