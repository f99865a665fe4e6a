"""Axes, conditions, layers of settings and profiles."""

import pytest
from easybuild.easyblocks.generic._ebtorch.model.parameters import PARAMETERS
from easybuild.easyblocks.generic.pytorchcontainer import ACCELERATORS

from ebtorch.matrix.conditions import NameVersion, satisfies_constraint
from ebtorch.matrix.schema import CONTAINER_SETTINGS


@pytest.mark.parametrize(
    ("condition", "version", "expected"),
    [
        ("2.1", "2.1.2", True),
        ("2.1", "2.10.0", False),
        (">=2.9", "2.10.0", True),
        (">=2023", "2023a", True),
        ("<2023b", "2023a", True),
        ("2023a", "2023b", False),
        (">2025b", "2026.1", True),
        ("!=12.1", "", False),
    ],
)
def test_version_tests(condition, version, expected):
    assert satisfies_constraint(NameVersion(version=condition), NameVersion(version=version)) is expected


def test_axes_includes_and_excludes(maintainer):
    cells = maintainer.list_cells("""
        extends: []
        builds:
          - pytorch: [2.9.1, 2.10.0]
            accelerator: [cpu, cuda/12.8]
            python: 3.10
            image_uri: docker://a
            exclude: {pytorch: ">=2.10", accelerator: cuda}
            include: [{pytorch: 2.10.0, accelerator: cuda/13.0}]
        exclude: {pytorch: 2.9, accelerator: cpu}
    """)
    assert {name: cell["status"] for name, cell in cells.items()} == {
        "2.9.1-cpu-python-3.10": "excluded",
        "2.9.1-cuda-12.8-python-3.10": "ok",
        "2.10.0-cpu-python-3.10": "ok",
        "2.10.0-cuda-12.8-python-3.10": "excluded",
        "2.10.0-cuda-13.0-python-3.10": "ok",
    }


def test_layers_apply_from_inherited_override_to_own_override(maintainer):
    maintainer.write(
        "base/site.yaml",
        """
        format: 1
        extends: []
        overrides:
          - container_env: {A: base, B: base, C: base, D: base, E: base}
            binds: [/base, /gone]
        """,
    )
    maintainer.generate("""
        extends: base/site.yaml
        profiles:
          mine: {extends: jsc, container_env: {B: profile, C: profile, D: profile}}
        builds:
          - {pytorch: 2.9.1, accelerator: cpu, image_uri: docker://a,
             container_env: {C: entry, D: entry}, binds: /entry}
        overrides:
          - when: {pytorch: ">=2.9,<2.10"}
            profile: mine
            container_env: {D: override}
            without: {container_env: E, binds: /gone}
          - unless: {accelerator: cpu}
            container_env: {A: wrong}
    """)
    values = maintainer.read_easyconfig("2.9.1-cpu")
    assert values["container_env"] == {"A": "base", "B": "profile", "C": "entry", "D": "override"}
    assert values["binds"] == ["/base", "/entry"]
    assert (values["master_addr_suffix"], values["multinode_env"]["NCCL_SOCKET_IFNAME"]) == ("i", "ib0")


def test_site_extends_the_catalogue(maintainer):
    maintainer.generate("""
        extends: shipped
        exclude: [{kind: source}, {group: [lumi, rocm, pytorch]}]
        overrides:
          - when: {accelerator: rocm}
            profile: slingshot
    """)
    values = maintainer.read_easyconfig("2.2.0-rocm")
    assert values["modextravars"] == {"EBTORCH_SRUN_OPTIONS": "--network=disable_rdzv_get"}
    assert values["multinode_env"]["FI_CXI_RDZV_PROTO"] == "alt_read"
    assert "NCCL_NET_GDR_LEVEL" not in values["multinode_env"]
    assert "multinode_env" not in maintainer.read_easyconfig("2.13.0-cpu")
    assert not [name for name in maintainer.read_files(maintainer.output) if "foss" in name or "singularity" in name]


def test_sites_profile_adds_to_the_entrys(maintainer):
    maintainer.generate("""
        profiles: {mine: {optional_binds: /data, gpu_per_task: false}}
        builds: [{pytorch: 2.9.1, accelerator: cpu, sources: a.sif, profile: lumi}]
        overrides: [{profile: mine}]
    """)
    values = maintainer.read_easyconfig("2.9.1-cpu")
    assert values["image_dirs"] == ["/appl/local/containers/easybuild-sif-images"]
    assert (values["optional_binds"][-2:], values["gpu_per_task"]) == (["/appl", "/data"], False)


def test_value_for_one_architecture_keeps_the_default_for_the_others(maintainer):
    maintainer.generate("""
        builds: [{pytorch: 2.4.0, accelerator: cuda/12.5, image_uri: docker://a, accelerator_version: {arm64: 12.3}}]
    """)
    expected = {"x86_64": "12.5", "aarch64": "12.3", "ppc64le": "12.5"}
    assert maintainer.read_easyconfig("2.4.0-cuda-12.5")["accelerator_version"] == expected


def test_architectures_share_one_easyconfig(maintainer):
    maintainer.generate("""
        extends: []
        builds:
          - pytorch: 2.4.0
            accelerator: cuda/12.5
            arch: [x86_64, arm64, ppc64le]
            exclude: {arch: ppc64le}
            image_uri: docker://ngc:24.06-{arch}
        overrides:
          - when: {arch: aarch64}
            image_uri: docker://ngc:24.02
            torch_version: 2.3.0
            accelerator_version: 12.3
    """)
    values = maintainer.read_easyconfig("2.4.0-cuda-12.5")
    assert values["image_uri"] == {"x86_64": "docker://ngc:24.06-x86_64", "aarch64": "docker://ngc:24.02"}
    assert values["torch_version"] == {"x86_64": "2.4.0", "aarch64": "2.3.0"}
    assert values["accelerator_version"] == {"x86_64": "12.5", "aarch64": "12.3"}


def test_other_settings_cannot_differ_by_architecture(maintainer):
    assert "'binds' differs between CPU architectures" in maintainer.generate_expecting_failure("""
        extends: []
        builds: [{pytorch: 2.9.1, accelerator: cpu, image_uri: docker://a}]
        overrides: [{when: {arch: aarch64}, binds: /arm}]
    """)


def test_lines_without_effect_are_reported(maintainer):
    maintainer.write("patches/forgotten.patch", "")
    warnings = maintainer.generate(
        """
        builds: [{pytorch: 2.9.1, accelerator: cpu, image_uri: docker://a, without: {binds: /typo}}]
        overrides: [{when: {pytorch: 2.8}, binds: /a}]
        exclude: [{accelerator: ipu}]
        profiles: {mine: {checksums: {typo.sif: SHA256}}}
    """.replace("SHA256", "a" * 64)
    ).err.splitlines()
    assert sorted(warnings) == [
        "ebtorch: warning: ebtorch.yaml:2: no cell has '/typo' to take out",
        "ebtorch: warning: ebtorch.yaml:3: this override matches no cell",
        "ebtorch: warning: ebtorch.yaml:4: this exclusion matches no cell",
        "ebtorch: warning: ebtorch.yaml:5: no cell has a source called typo.sif",
        "ebtorch: warning: patches/forgotten.patch: this patch is not applied, "
        "because patches/rules.yaml has no entry for it",
    ]


def test_wheels_come_from_the_index_of_the_accelerator(maintainer):
    maintainer.generate("""
        extends: []
        builds:
          - pytorch: 2.6.0
            accelerator: [cpu, cuda/12.4.1, rocm/6.2, xpu]
            image_uri: docker://a
            wheels: [torch, torchvision]
            pip_requirements: scipy
    """)
    for name, index in {"cpu": "cpu", "cuda-12.4.1": "cu124", "rocm-6.2": "rocm6.2.4", "xpu": "xpu"}.items():
        values = maintainer.read_easyconfig(f"2.6.0-{name}")
        assert values["torch_index_url"] == f"https://download.pytorch.org/whl/{index}"
        assert "pip_index_url" not in values
        assert values["pip_requirements"] == ["torch==2.6.0", "torchvision==0.21.0", "scipy"]


def test_unknown_companion_wheel_is_not_guessed(maintainer):
    text = "builds: [{pytorch: 2.13.0, accelerator: cpu, image_uri: docker://a, wheels: torchaudio}]"
    assert maintainer.list_cells(text)["2.13.0-cpu"]["status"] == "unverified"
    maintainer.run("generate")
    assert maintainer.read_easyconfig("2.13.0-cpu")["pip_requirements"] == ["torchaudio"]


def test_explain_names_the_origin_of_everything(maintainer):
    maintainer.write_matrix("""
        builds:
          - {pytorch: 2.1.2, toolchain: foss/2023a, accelerator: [cuda/12.1.1, rocm/5.6]}
        overrides:
          - max_failed_tests: 7
            reason: slow file system
    """)
    text = maintainer.run("explain", "PyTorch/2.1.2-foss-2023a-CUDA-12.1.1-ebtorch").out
    assert "ebtorch.yaml:5, always: slow file system\n      max_failed_tests: 7\n" in text
    assert "NCCL-2.18.3-GCCcore-12.3.0-CUDA-12.1.1 (pinned)" in text
    assert "Ninja-1.11.1-GCCcore-12.3.0 (the only version for foss/2023a)" in text
    assert "when {pytorch >=1.12.0,<=2.9.1}\n      PyTorch-1.7.0_disable-dev-shm-test.patch\n" in text
    assert "dropped\n  EasyBuild cannot build PyTorch for rocm" in maintainer.run("explain", "*rocm*").out
    assert (
        "Did you mean 'PyTorch-2.1.2-foss-2023a-CUDA"
        in maintainer.run("explain", "2.1.2-foss-2023a-CUDA", status=2).err
    )


def test_every_parameter_of_the_easyblock_is_a_setting():
    assert set(PARAMETERS) - set(CONTAINER_SETTINGS) == {"accelerator"}


ENTRY = "extends: []\nbuilds:\n  - pytorch: 2.9.1\n    accelerator: rocm/6.4\n"


def test_settings_for_running_reach_the_easyconfig(maintainer):
    expected = {
        "automatic_binds": False,
        "shared_container": False,
        "keep_revisions_days": 0,
        "container_paths": {"PATH": "/opt/a:/opt/b c"},
        "run_on_host": ["ffmpeg"],
        "conda_tools": ["gxx", "git>=2,<3"],
        "torch_index_url": "https://mirror.example/torch",
    }
    lines = "".join(f"    {key}: {value}\n" for key, value in expected.items())
    maintainer.generate(ENTRY + "    image_uri: docker://a\n" + lines)
    values = maintainer.read_easyconfig("2.9.1-rocm-6.4")
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("settings", "torch_index"),
    [
        ("pip_index_url: https://site.example", None),
        ("parameters: {pip_index_url: 'https://site.example'}", None),
        ("pip_index_url: https://site.example\n    torch_index_url: file:///whl/{wheel_index}", "file:///whl/rocm6.4"),
    ],
)
def test_sites_index_replaces_pytorchs_unless_both_are_given(maintainer, settings, torch_index):
    maintainer.generate(ENTRY + f"    image_uri: docker://a\n    wheels: torch\n    {settings}\n")
    values = maintainer.read_easyconfig("2.9.1-rocm-6.4")
    assert (values["pip_index_url"], values.get("torch_index_url")) == ("https://site.example", torch_index)


def test_each_accelerator_of_the_easyblock_has_a_cell(maintainer):
    maintainer.generate(f"builds: [{{pytorch: 2.9.1, accelerator: {list(ACCELERATORS)}, image_uri: docker://a}}]")
    for name, accelerator in ACCELERATORS.items():
        values = maintainer.read_easyconfig(f"2.9.1-{name}")
        assert values["accelerator"] == name and f"for {accelerator.label} in" in values["description"]


def test_intel_wheel_status_follows_the_compatibility_tables(maintainer):
    cells = maintainer.list_cells(
        "builds: [{pytorch: [2.4.1, 2.7.1, 2.10.0], accelerator: xpu, image_uri: docker://a, wheels: torch}]"
    )
    assert [cell["status"] for cell in cells.values()] == ["dropped", "unverified", "unverified"]
    assert ["has wheels for" in " ".join(cell["notes"]) for cell in cells.values()] == [True, True, False]


def test_lumi_sets_gpu_direct_only_for_old_rocm(maintainer):
    maintainer.generate("""
        profiles: {mine: {extends: lumi}}
        builds: [{pytorch: 2.4.1, accelerator: [rocm/5.6, rocm/6.1.3, rocm/6.2, rocm/7.0, cpu], sources: a.sif}]
        overrides: [{profile: mine}, {when: {accelerator: rocm/5.6}, multinode_env: {NCCL_NET_GDR_LEVEL: PHB}}]
    """)
    levels = {"rocm-5.6": "PHB", "rocm-6.1.3": "3", "rocm-6.2": None, "rocm-7.0": None, "cpu": None}
    for name, level in levels.items():
        assert maintainer.read_easyconfig(f"2.4.1-{name}")["multinode_env"].get("NCCL_NET_GDR_LEVEL") == level
    assert "profile lumi, when {accelerator rocm/<6.2}" in maintainer.run("explain", "*6.1.3").out


def test_profiles_override_that_matches_no_cell_is_reported(maintainer):
    warnings = maintainer.generate("""
        profiles:
          mine: {extends: infiniband, overrides: {when: {accelerator: rocm}, binds: /a}}
          spare: {overrides: {binds: /b}}
        builds: [{pytorch: 2.9.1, accelerator: cpu, image_uri: docker://a, profile: mine}]
    """).err
    assert warnings == "ebtorch: warning: ebtorch.yaml:3: this override matches no cell\n"
    assert maintainer.read_easyconfig("2.9.1-cpu")["host_libraries"] == ["libibverbs", "librdmacm"]


@pytest.mark.parametrize(
    ("entry", "override", "expected"),
    [
        ("A", "sources: new.sif, checksums: {new.sif: B}", {"new.sif": "B"}),
        ("A", "sources: new.sif, checksums: B", {"new.sif": "B"}),
        ("A", "checksums: {old.sif: B}", {"old.sif": "B"}),
        ("{old.sif: A}", "checksums: B", {"old.sif": "B"}),
        ("A", "sources: [old.sif]", {"old.sif": "A"}),
        ("A", "sources: new.sif", None),
    ],
)
def test_checksum_stays_with_its_file_and_the_later_one_takes_precedence(maintainer, entry, override, expected):
    text = ENTRY + f"    sources: old.sif\n    checksums: {entry}\noverrides: [{{{override}}}]"
    warnings = maintainer.generate(text.replace("A", "a" * 64).replace("B", "b" * 64)).err
    checksums = expected and [{name: letter.lower() * 64 for name, letter in expected.items()}]
    assert maintainer.read_easyconfig("2.9.1-rocm-6.4").get("checksums") == checksums
    assert ("ebtorch.yaml:8: new.sif replaces a source that had a checksum" in warnings) == (expected is None)


def test_site_markdown_omits_the_catalogues_test_status(maintainer):
    text = "extends: shipped\nexclude: {kind: source}\noverrides:\n"
    text += "  - {when: {group: wheels, pytorch: 2.13}, image_uri: docker://mine}\n"
    text += "  - {when: {group: wheels, pytorch: 2.7, arch: aarch64}, image_uri: docker://arm}\n"
    maintainer.write_matrix(text)
    page = maintainer.run("list", "--markdown").out
    assert "Really installed" not in page and "in the tests only" not in page
    assert "3.10-bookworm`, with official wheels | gcc, g++ |\n" in page
    assert "`docker://mine`, with official wheels | not known |\n" in page
    assert "`docker://arm` or `docker://python:3.12-bookworm`, with official wheels | not known |\n" in page

    maintainer.write_matrix(text + "  - {when: {group: ngc}, installed: on our cluster}\n")
    page = maintainer.run("list", "--markdown").out
    assert "| on our cluster |\n" in page and "in the tests only" not in page
