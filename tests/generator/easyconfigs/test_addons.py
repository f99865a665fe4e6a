"""Add-ons: modules on top of container cells."""

import hashlib
import json
import re
import textwrap

import jsonschema
import pytest
import yaml
from easybuild.easyblocks.generic.pytorchlayer import PyTorchLayer
from hypothesis import given, settings
from hypothesis import strategies as st

from ebtorch import cli
from ebtorch.matrix import cells, schema

BASES = """\
builds:
  - {pytorch: [2.8.0, 2.9.1], accelerator: cpu, image_uri: "docker://a"}
"""
# The dependent add-on comes first, on line 5.
STACK = (
    BASES
    + """\
addons:
  - {name: Sentence-Transformers, version: 5.1, pip_requirements: [s==5.1], needs: transformers, when: {pytorch: 2.9}}
  - {name: Transformers, version: 4.57.1, pip_requirements: [transformers==4.57.1], homepage: "https://example.org"}
"""
)
BASE, DEPENDENCY, DEPENDENT = (
    f"{name}PyTorch-2.9.1-cpu" for name in ("", "Transformers-4.57.1-", "Sentence-Transformers-5.1-")
)
OLD_DEPENDENCY = "Transformers-4.57.1-PyTorch-2.8.0-cpu"


def list_generated_names(maintainer):
    return {path.stem for path in maintainer.output.glob("*.eb")}


def test_addons_are_crossed_with_the_containers_that_they_select(maintainer):
    source = "builds:\n  - {pytorch: 2.9.1, accelerator: cpu, toolchain: foss/2025b}\n"
    assert maintainer.generate(STACK.replace("builds:\n", source)).err == ""
    assert list_generated_names(maintainer) == {
        BASE,
        DEPENDENCY,
        DEPENDENT,
        OLD_DEPENDENCY,
        "PyTorch-2.8.0-cpu",
        "PyTorch-2.9.1-foss-2025b-ebtorch",
    }
    dependent = maintainer.read_addon(DEPENDENT)
    assert "{name}-{version}{versionsuffix}".format(**dependent) == DEPENDENT
    assert (dependent["easyblock"], dependent["pip_requirements"]) == ("PyTorchLayer", ["s==5.1"])
    assert dependent["dependencies"] == [("PyTorch", "2.9.1", "-cpu"), ("Transformers", "4.57.1", "-PyTorch-2.9.1-cpu")]
    assert maintainer.read_addon(DEPENDENCY)["homepage"] == "https://example.org"


def test_matrix_has_each_parameter_of_the_easyblock():
    assert set(schema.ADDON_PARAMETERS) == {*PyTorchLayer.extra_options(), "cuda_compute_capabilities"}


def test_addon_follows_its_bases_name(maintainer):
    maintainer.generate("""
        builds: [{pytorch: 2.5.0, version: 20240801, versionsuffix: "", accelerator: cpu, image_uri: "docker://a"}]
        addons: [{name: A, version: 1.10, suffix: -site, pip_requirements_file: a.txt}]
    """)
    assert maintainer.read_addon("A-1.10-PyTorch-20240801-site")["dependencies"] == [("PyTorch", "20240801")]


def test_naming_an_addon_generates_its_dependencies(maintainer):
    maintainer.generate(STACK, "sentence-transformers/5.1-*", "--easystack", "stack.yaml")
    assert list_generated_names(maintainer) == {BASE, DEPENDENCY, DEPENDENT}
    listed = yaml.safe_load((maintainer.directory / "stack.yaml").read_text())["easyconfigs"]
    assert [name for item in listed for name in item] == [f"{name}.eb" for name in (BASE, DEPENDENCY, DEPENDENT)]
    assert f"Did you mean '{DEPENDENCY}'" in maintainer.generate_expecting_failure(
        STACK, "Transformer/4.57.1-PyTorch-2.9.1-cpu"
    )


def test_addons_are_removed_with_their_base(maintainer):
    maintainer.generate(STACK)
    maintainer.write_matrix(STACK + "exclude: {pytorch: 2.8}")
    assert f"would remove easyconfigs/{OLD_DEPENDENCY}.eb" in maintainer.run("generate", "--check", status=1).out
    maintainer.run("generate")
    assert list_generated_names(maintainer) == {BASE, DEPENDENCY, DEPENDENT}
    assert maintainer.generate(STACK + "exclude: {kind: addon}").err == ""
    assert list_generated_names(maintainer) == {BASE, "PyTorch-2.8.0-cpu"}


def test_addon_of_a_dropped_base_is_dropped(maintainer):
    text = STACK.replace("accelerator: cpu", "accelerator: cpu, python: [3.9]")
    assert "it depends on PyTorch/2.9.1-cpu-python-3.9, whose status is 'dropped'" in maintainer.generate(text).err
    assert list_generated_names(maintainer) == {"PyTorch-2.8.0-cpu-python-3.9", f"{OLD_DEPENDENCY}-python-3.9"}
    assert "'dropped'" in maintainer.generate_expecting_failure(text, f"{DEPENDENCY}-python-3.9.eb")


def test_sites_pip_settings_reach_addons_and_other_settings_do_not(maintainer):
    text = STACK + textwrap.dedent("""
        profiles:
          site: {pip_index_url: "https://mirror/a%(b)s", pip_env: {A: a, B: b}, pip_wheel_dir: /wheels, binds: /data}
        overrides:
          - {profile: site, compression: gzip}
          - {torch_index_url: "https://mirror/{wheel_index}", pip_requirements: numpy, description: d}
          - when: {addon: "transformers >=4.50", pytorch: 2.9}
            pip_env: {C: c}
            host_commands: [transformers]
            without: {pip_env: A}
    """)
    assert maintainer.generate(text).err == ""
    base, dependency, dependent = map(maintainer.read_addon, (BASE, DEPENDENCY, DEPENDENT))
    for key in ("pip_index_url", "torch_index_url", "pip_wheel_dir", "pip_env", "compression"):
        assert dependent[key] == base[key]
    assert dependent["torch_index_url"] == "https://mirror/cpu"
    assert (dependency["pip_env"], dependency["host_commands"]) == ({"B": "b", "C": "c"}, ["transformers"])
    assert dependency["pip_requirements"] == ["transformers==4.57.1"] and dependency["description"] != "d"
    assert "binds" not in dependency and "host_commands" not in {
        *base,
        *dependent,
        *maintainer.read_addon(OLD_DEPENDENCY),
    }

    explained = maintainer.run("explain", DEPENDENT).out
    assert re.search(r"ebtorch.yaml:3, its base\n(      .*\n)*      pip_wheel_dir: /wheels\n", explained)
    assert "its base\n      PyTorch/2.9.1-cpu\n  ebtorch.yaml:5, needs\n      Transformers/4.57.1-" in explained


def test_patch_rule_must_name_the_addon(maintainer):
    rules = []
    for name, when in {"a": "{addon: Transformers}", "b": "{kind: container}", "c": "{pytorch: 2.9}"}.items():
        sha256 = hashlib.sha256(maintainer.write(f"patches/{name}.patch", name).read_bytes()).hexdigest()
        rules.append(f"{{name: {name}.patch, sha256: {sha256}, when: {when}}}")
    maintainer.write("patches/rules.yaml", f"format: 1\npatches: [{', '.join(rules)}]")
    maintainer.generate(STACK)
    assert [maintainer.read_addon(name).get("patches") for name in (BASE, DEPENDENCY, DEPENDENT)] == [
        ["b.patch"],
        ["a.patch"],
        None,
    ]
    assert maintainer.read_addon(DEPENDENCY)["checksums"] == [{"a.patch": hashlib.sha256(b"a").hexdigest()}]
    assert (maintainer.output / "a.patch").is_file()


def test_listings_and_schema(maintainer):
    text = STACK + "overrides: [{when: {pytorch: 2.9}, default: true}]"
    cell = maintainer.list_cells(text)["Sentence-Transformers/5.1-PyTorch-2.9.1-cpu"]
    assert (cell["kind"], cell["pytorch"], cell["base"], cell["default"]) == (
        "addon",
        "2.9.1",
        "PyTorch/2.9.1-cpu",
        True,
    )
    assert cell["needs"] == ["Transformers/4.57.1-PyTorch-2.9.1-cpu"]
    assert re.search(r"\nTransformers/\S+2.9.1-cpu +addon +ok +the default version\n", maintainer.run("list").out)
    section = maintainer.run("list", "--markdown").out.partition("## add-ons")[2]
    assert f"| `{DEPENDENT}.eb` (default) |  | `s==5.1`, on Transformers |" in section
    jsonschema.validate(yaml.safe_load("format: 1\n" + text), json.loads(schema.format_json_schema()))


def test_starters_example_works(maintainer):
    maintainer.run("init")
    path = maintainer.directory / "ebtorch.yaml"
    path.write_text(re.sub(r"(?m)^# (addons:|  )", r"\1", path.read_text()))
    assert maintainer.run("generate").err == ""
    assert len([name for name in list_generated_names(maintainer) if name.startswith("Lightning-")]) == 2


def test_version_disambiguates_two_addon_dependencies(maintainer):
    text = STACK + "  - {name: Transformers, version: 5.0.0, pip_requirements: t}"
    assert "write NAME/VERSION" in maintainer.generate_expecting_failure(text)
    maintainer.generate(text.replace("needs: transformers", "needs: Transformers/5.0.0"))
    assert maintainer.read_addon(DEPENDENT)["dependencies"][1][:2] == ("Transformers", "5.0.0")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("needs: transformers", "needs: Transformer", ":5: there is no add-on 'Transformer'. Did you mean 'Transfo"),
        ("needs: transformers", "needs: Transformers/4", "Did you mean 'Transformers/4.57.1'?"),
        ("homepage:", "needs: Sentence-Transformers, homepage:", "Sentence-Transformers -> Transformers -> Sentence-"),
        ("homepage:", "needs: Transformers, homepage:", ":6: add-ons cannot need each other: Transformers -> Transf"),
        ("homepage:", "unless: {pytorch: 2.9}, homepage:", "needs transformers, which is not selected for"),
        ("addons:", "exclude: {addon: Transformers}\naddons:", "which is not selected for PyTorch/2.9.1-cpu"),
        ("name: Transformers", "name: pytorch", ":6: an add-on needs a name of its own"),
        ("name: Transformers", "name: ../a", ":6: 'name' takes a module's name"),
        ("version: 5.1, ", "", ":5: 'version' is missing"),
        ("pip_requirements: [s==5.1], ", "", "needs 'pip_requirements' or 'pip_requirements_file'"),
        ("homepage:", "binds: /a, homepage:", ":6: unknown key 'binds'"),
        ("homepage:", "parameters: {dependencies: []}, homepage:", "use 'when' and 'needs'"),
        ("homepage:", "parameters: {modulclass: a}, homepage:", "Did you mean 'moduleclass'?"),
        ("addons:", "addons:\n  - {name: Transformers, version: 4.57.1, pip_requirements: t}", "two cells are called"),
        ("homepage:", "default: true, homepage:", "Transformers can have one default version"),
        ("accelerator: cpu", "accelerator: cpu, default: true", "both PyTorch/2.8.0-cpu and PyTorch/2.9.1-cpu would"),
    ],
)  # fmt: skip
def test_invalid_addon_is_rejected_with_a_reason(maintainer, old, new, message):
    assert message in maintainer.generate_expecting_failure(STACK.replace(old, new))


def test_addon_without_a_base_gets_a_warning(maintainer):
    warning = maintainer.generate(STACK.replace("{pytorch: 2.9}", "{pytorch: 3}")).err
    assert warning == "ebtorch: warning: ebtorch.yaml:5: this add-on matches no cell\n"


def test_addons_count_towards_the_limit(maintainer, monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELLS", 4)
    assert ":5: the matrix passes the limit of 4 cells" in maintainer.generate_expecting_failure(STACK)


YAML_VALUES = [
    "",
    "[]",
    "{}",
    "A",
    "a/1",
    "B/",
    "[B, B]",
    "'>=2'",
    "true",
    "{pytorch: 2.9}",
    "'{arch}'",
    "'%(x)s'",
    "ü",
]


@settings(max_examples=25)
@given(st.dictionaries(st.sampled_from(["name", "version", "when", "needs", "suffix"]), st.sampled_from(YAML_VALUES)))
def test_any_addon_gives_a_result_or_a_message(maintainer, changes):
    entry = {"name": "A", "version": "1", "pip_requirements": "a", **changes}
    lines = "".join(f"    {key}: {value}\n" for key, value in entry.items())
    maintainer.write_matrix(
        f"extends: []\n{BASES}addons:\n  - {{name: B, version: 1, pip_requirements: b}}\n  -\n{lines}"
    )
    assert cli.main(["generate"]) in (0, 2)


def test_default_of_an_addon_follows_its_base_unless_one_is_marked(maintainer):
    def get_defaults(overrides):
        listed = maintainer.list_cells(f"{STACK}overrides: [{{when: {{pytorch: 2.8}}, default: true}}, {overrides}]")
        return {cell["files"][0].removesuffix(".eb") for cell in listed.values() if cell["default"]}

    assert get_defaults("") == {"PyTorch-2.8.0-cpu", OLD_DEPENDENCY}
    assert get_defaults("{when: {kind: addon}, default: false}") == {"PyTorch-2.8.0-cpu"}
    assert get_defaults("{when: {addon: Transformers, pytorch: 2.9}, default: true}") == {
        "PyTorch-2.8.0-cpu",
        DEPENDENCY,
    }


@pytest.mark.slow
def test_easystack_sets_only_the_marked_defaults(maintainer):
    # The framework sets the defaults, so empty modules suffice. With no default set, Lmod loads the newest version.
    maintainer.write_matrix(
        BASES
        + textwrap.dedent("""
            addons: [{name: A, version: 1, pip_requirements: a, when: {pytorch: 2.9}}]
            overrides:
              - {when: {kind: [container, addon]}, parameters: {easyblock: Bundle}}
              - {when: {pytorch: 2.8}, default: true}
        """)
    )
    maintainer.run("generate", "--easystack", "stack.yaml")
    script = "eb --easystack stack.yaml && module use site/modules/all && module load PyTorch && echo $LOADEDMODULES"
    assert maintainer.run_offline("eval", script).splitlines()[-1] == "PyTorch/2.8.0-cpu"
    modules = maintainer.directory / "site/modules/all"
    assert [path.parent.name for path in modules.glob("*/default")] == ["PyTorch"]
    assert (modules / "A/1-PyTorch-2.9.1-cpu.lua").is_file()


@pytest.mark.slow
def test_robot_resolves_the_chain(maintainer):
    maintainer.generate(STACK)
    planned = maintainer.run_offline("eb", f"{DEPENDENT}.eb", "--robot=easyconfigs", "--dry-run")
    assert re.findall(r"\[ \] \S*/(\S+)\.eb ", planned) == [BASE, DEPENDENCY, DEPENDENT]
