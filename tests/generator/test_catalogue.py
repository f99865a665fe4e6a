"""The shipped easyconfigs, with the real eb."""

import itertools
import re

import pytest
from easybuild.tools.filetools import det_patched_files

from ebtorch.planning.upstream import robot
from support import REPO

# Upstream's own easyconfigs have each of these pairs in both orders.
UNORDERED_PATCH_PAIRS = [
    {"PyTorch-1.12.1_fix-vsx-loadu.patch", "PyTorch-1.12.1_fix-vsx-vector-funcs.patch"},
    {
        "PyTorch-2.9.1_skip-flex-attention-tests-on-unsupported-cpus.patch",
        "PyTorch-2.9.1_skip-flex-attention-test_block_mask_non_divisible.patch",
    },
]


@pytest.fixture
def shipped():
    return sorted(path.name for path in (REPO / "easyconfigs").glob("*.eb"))


@pytest.fixture
def source_builds(shipped):
    return [name for name in shipped if "-foss-" in name]


@pytest.fixture(params=["newest", pytest.param("all", marks=pytest.mark.long)])
def selected_builds(request, source_builds):
    """eb takes seconds for each. All of them have upstream's dependencies, as the test that reproduces them shows."""
    return source_builds if request.param == "all" else [[name for name in source_builds if "CUDA" in name][-1]]


def test_shipped_files_are_up_to_date(maintainer):
    assert maintainer.run("generate", "--matrix=shipped", "--check", "--output", REPO / "easyconfigs").err == ""
    assert maintainer.run("list", "--markdown").out == (REPO / "docs/catalogue.md").read_text()


def test_each_version_and_accelerator_has_a_short_name(shipped, source_builds):
    directory = REPO / "easyconfigs"
    for name in {name for name in shipped if name.startswith("PyTorch-")} - set(source_builds):
        values = robot.parse_easyconfig(directory / name)
        short = directory / f"PyTorch-{values['version']}-{values['accelerator']}.eb"
        long_path = directory / "{name}-{version}{versionsuffix}.eb".format(**robot.parse_easyconfig(short))
        assert long_path != short and long_path.read_bytes() == short.read_bytes()


def test_lumis_module_name_and_settings():
    values = robot.parse_easyconfig(REPO / "easyconfigs/PyTorch-2.2.0-rocm-5.6.1-python-3.10-singularity-20240208.eb")
    assert values["sources"] == ["lumi-pytorch-rocm-5.6.1-python-3.10-pytorch-v2.2.0-dockerhash-f421797bd407.sif"]
    assert {"/opt/cray", "/scratch", "/usr/lib64/libjansson.so.4"} <= set(values["optional_binds"])
    assert values["gpu_per_task"] is True
    assert re.fullmatch(r"mask_cpu:(0x[0-9a-f]{16},){7}0x[0-9a-f]{16}", values["modextravars"]["EBTORCH_CPU_BIND"])


def test_image_of_lumis_guide_keeps_its_own_network_libraries():
    values = robot.parse_easyconfig(REPO / "easyconfigs/PyTorch-2.10.0-rocm-7.0-python-3.12-multitorch-20260415.eb")
    release = "u24r70f21m50t210-20260415_130625"
    assert values["image_dirs"] == [f"/appl/local/laifs/containers/lumi-multitorch-{release}"]
    assert values["sources"] == [f"lumi-multitorch-full-{release}.sif"]
    assert values["multinode_env"] == {"FI_MR_CACHE_MONITOR": "userfaultfd"}
    assert "/scratch" in values["optional_binds"] and "/usr/lib64/libcxi.so.1" not in values["optional_binds"]


def normalize_parameters(values):
    """Remove what may differ: the description, the suffix, the order of lists, and the checksum format."""
    values = {key: value for key, value in values.items() if key not in ("description", "versionsuffix")}
    files = [item if isinstance(item, str) else item["filename"] for item in values["sources"]] + values["patches"]
    assert len(files) == len(values["checksums"])
    values["checksums"] = {
        file: sha if isinstance(sha, str) else sha[file] for file, sha in zip(files, values["checksums"], strict=True)
    }
    values["patches"] = sorted(values["patches"])
    values["excluded_tests"] = {arch: set(tests) for arch, tests in values["excluded_tests"].items()}
    return values


@pytest.mark.slow
def test_source_builds_reproduce_upstream(maintainer, upstream, source_builds):
    directory = upstream / "p/PyTorch"
    originals = sorted(path for path in directory.glob("*.eb") if not path.stem.endswith("-whl"))
    generated = [REPO / "easyconfigs" / f"{path.stem}-ebtorch.eb" for path in originals]
    assert len(originals) == 26 and sorted(path.name for path in generated) == source_builds
    touched = {
        path.name: {re.sub(r"^(b|pytorch[^/]*)/", "", file) for file in det_patched_files(path=path)}
        for path in directory.glob("*.patch")
    }
    parsed = maintainer.parse_with_easybuild([*generated, *originals])
    for path, new, old in zip(originals, parsed[:26], parsed[26:], strict=True):
        assert normalize_parameters(new) == normalize_parameters(old), path.name
        for first, second in itertools.combinations(old["patches"], 2):
            if touched[first] & touched[second] and {first, second} not in UNORDERED_PATCH_PAIRS:
                assert new["patches"].index(first) < new["patches"].index(second), path.name


@pytest.mark.slow
def test_every_easyconfig_passes_check_contrib(maintainer, shipped):
    assert maintainer.run_offline("eb", *shipped, "--check-contrib").count("[PASS]") == 2 * len(shipped)


@pytest.mark.slow
def test_source_builds_resolve(maintainer, selected_builds):
    resolved = maintainer.run_offline("eb", *selected_builds, "--robot", "--dry-run")
    assert all(f"/{name} (module" in resolved for name in selected_builds)


@pytest.mark.slow
def test_source_builds_pass_a_dry_run(maintainer, selected_builds):
    # Where foss is not installed, EasyBuild removes its own temporary directory early and then fails to clean it up.
    output = maintainer.run_offline("eb", *selected_builds, "-x", "--disable-cleanup-tmpdir")
    assert output.count("[SUCCESS]") == len(selected_builds)
    assert not re.search(r"\.(patch|py) (will be downloaded|.*MISSING)", output)


@pytest.mark.slow
@pytest.mark.parametrize("short", [False, pytest.param(True, marks=pytest.mark.long)])
def test_containers_pass_a_dry_run(maintainer, shipped, source_builds, short):
    # Run separately, because eb deduplicates files of one module. A short name's file is identical to the long name's.
    names = [name for name in shipped if name not in source_builds and (name.count("-") == 2) == short]
    output = maintainer.run_offline("eb", *names, "-x", "--ignore-locks")
    assert output.count("[SUCCESS]") == len(names) > 0
    # In a dry run, EasyBuild itself causes these two errors.
    ignored = re.findall(r"WARNING: ignoring error (.*)", output)
    assert not [error for error in ignored if "rpath_wrappers" not in error and "checksums.json" not in error]
