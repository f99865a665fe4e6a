"""Encodings, spellings and errors in matrix files."""

import json
import subprocess
import sys

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ebtorch import cli
from ebtorch.easyconfigs.rendering import render
from ebtorch.matrix import cells, loader, schema, yamlfile
from ebtorch.planning import build

CLEAN = """\
format: 1
extends: []
builds:
  - pytorch: 2.2.0
    accelerator: rocm/5.6
    python: "3.10"
    image_uri: docker://python:{python}-slim-bookworm
    wheels: [torch]
    short_name: true
    profile: lumi
    description: |
      Für alle.
      Second line.
"""
ENTRY = "extends: []\nbuilds:\n  - pytorch: 2.9.1\n    accelerator: cpu\n    image_uri: docker://a\n"


def test_spellings_give_the_same_bytes(maintainer):
    variants = [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("rocm/5.6", "ROCm/5.6").replace("lumi", "LUMI").replace("true", "Yes").encode(),
        CLEAN.replace("rocm/5.6", "ROCm 5.6").replace('"3.10"', "3.10").replace("2.2.0", "v2.2.0").encode(),
        CLEAN.replace("rocm/5.6", "[rocm5.6]").replace("pytorch:", "PyTorch:").replace("[torch]", "Torch").encode(),
        ("\n---\n" + CLEAN.replace("builds:\n", "builds:  \n\n").replace("short_name", "short-name") + "---").encode(),
    ]
    maintainer.write("ebtorch.yaml", CLEAN)
    maintainer.run("generate")
    assert maintainer.read_easyconfig("2.2.0-rocm")["image_uri"] == "docker://python:3.10-slim-bookworm"
    for number, variant in enumerate(variants):
        maintainer.write("ebtorch.yaml", variant)
        maintainer.run("generate", "--output", number)
        assert maintainer.read_files(maintainer.directory / str(number)) == maintainer.read_files(maintainer.output), (
            variant
        )


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("    pyton: 3.10", "ebtorch.yaml:7: unknown key 'pyton'. Did you mean 'python'?"),
        ("    PyTorch: 2.8.0", "ebtorch.yaml:7: 'pytorch' is repeated (first on line 4)"),
        ("    python: 3.10, 3.11", "ebtorch.yaml:7: 'python' takes a version such as 3.10, not '3.10, 3.11'"),
        ("    python:", "ebtorch.yaml:7: 'python' has no value"),
        ("    profile: lummi", "ebtorch.yaml:7: there is no profile 'lummi'. Did you mean 'lumi'?"),
        ("    compression: zst", "Did you mean 'zstd'?"),
        ("    checksums: abc", "ebtorch.yaml:7: 'checksums' takes a SHA-256"),
        ("    suffix: -a/../b", "ebtorch.yaml:7: 'suffix' takes"),
        ("    suffix: -{pythn}", "Did you mean 'python'?"),
        ("    suffix: -{python}", "has no value for {python}"),
        ("    sources: a.sif", "give 'sources' or 'image_uri', not both"),
        ("    pins: {CMake: 3}", "ebtorch.yaml:7: 'pins' is only for source builds"),
        ("    parameters: {version: 3}", "'version' cannot be set under 'parameters'"),
        ("    pip_requirements: [numpy>=1,<2]", "quote one that holds a comma"),
        ("    exclude: {accelerator: rcom}", "Did you mean 'rocm'?"),
        ("    exclude:\n      pytorch: >=2", "put quotes around a value"),
        ("    exclude:\n      pytorch: !=2", "ebtorch.yaml:8: YAML reads '!=2' as a tag"),
        ("    suffix: mysite", "'suffix' takes '' or a suffix such as -mysite"),
        ("    cuda: 12.8", "ebtorch.yaml:7: unknown key 'cuda'. Write 'accelerator: cuda/VERSION'."),
        ("    include: {accelerator: cu128}", "as cuda/12.8"),
        ("    include: {image_uri: 'python:3.12'}", "ebtorch.yaml:7: 'image_uri' takes a URI that starts with"),
        ("    optional_binds: /a, /b", "ebtorch.yaml:7: 'optional_binds' takes a list of /SOURCE"),
        ("    image_dirs: images", "ebtorch.yaml:7: 'image_dirs' takes an absolute path"),
        (f"    checksums: {'a' * 64}", "end its 'image_uri' in @sha256:DIGEST"),
        (
            "    parameters: {modloadmgs: a}",
            "yaml:7: EasyBuild has no parameter 'modloadmgs'. Did you mean 'modloadmsg'",
        ),
        ("    exclude: {pytorch: ['>=2.1', '<2.4']}", "ebtorch.yaml:7: one item of a list is enough"),
        ("    exclude: {pytorch: ['!=2.1.*', '!=2.4.*']}", "holds for every version"),
        ("    exclude: {toolchain: ['foss >=2023a', '<2025a']}", "holds for every version"),
        ("    keep_revisions_days: -1", "ebtorch.yaml:7: 'keep_revisions_days' takes a whole number"),
        ("    container_paths: {PATH: '/a::/b'}", "ebtorch.yaml:7: 'PATH' takes absolute paths joined by colons"),
        ("    run_on_host: git, ssh", "ebtorch.yaml:7: 'run_on_host' takes a list of programs' names"),
        ("    conda_tools: [git>=2,<3]", "quote one that holds a comma"),
        ('    description: "a\\0"', "ebtorch.yaml:7: 'description' holds a NUL character"),
        ("    exclude: {}", "would exclude every cell"),
        ("\tpython: 3.10", "ebtorch.yaml:7: not valid YAML"),
        ("  - {pytorch: 2.9.1, accelerator: cpu, image_uri: docker://b}", "ebtorch.yaml:7: two cells are called"),
        ("  - {accelerator: cpu}", "ebtorch.yaml:7: 'pytorch' is missing"),
        ("  - {pytorch: 2.8.0, accelerator: cpu}", "needs 'sources' or 'image_uri'"),
        ("profiles: {a: {extends: b}, b: {extends: a}}", "extends itself"),
        ("profiles: {lumi: {}}", "profile 'lumi' exists already"),
        ("---\nformat: 1", "ebtorch.yaml:8: a second YAML document"),
        ("description: &a [*a]", "no anchor '&a' is complete"),
    ],
)
def test_error_names_its_source_location_and_cause(maintainer, addition, message):
    assert message in maintainer.generate_expecting_failure(ENTRY + addition + "\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"builds: []", "'format' is missing"),
        (b"format: 2\nnovelty: 1", "reads format 1, not '2'"),
        (b"format: 1\ndescription: f\xfcr alle\n", "ebtorch.yaml:2: not readable as text"),
        (b"- 1", "takes lines of the form 'key: value'"),
        (b"format: 1\nextends: ebtorch.yaml", "extends itself"),
        (b"format: 1\nextends: other.yaml", "ebtorch.yaml:2: there is no file other.yaml"),
    ],
)
def test_unusable_file(maintainer, content, message):
    maintainer.write("ebtorch.yaml", content)
    assert message in maintainer.run("generate", status=2).err


def test_valid_input_that_resembles_an_error_is_accepted(maintainer):
    maintainer.generate(ENTRY + "    exclude: [{pytorch: ['<2.1', '>=2.10']}, {accelerator: ['cuda >=5', 'rocm <7']}]")
    maintainer.generate(ENTRY + "overrides: {when: {kind: source}, parameters: {buildcmd: a}}")
    maintainer.generate(ENTRY + "    parameters: {easyblock: MyContainer, my_option: 1}")
    assert maintainer.read_easyconfig("2.9.1-cpu")["my_option"] == 1


def test_missing_file_and_unwritable_output(maintainer):
    assert "absent.yaml: No such file" in maintainer.run("list", "--matrix", "absent.yaml", status=2).err
    maintainer.write("easyconfigs", "a file")
    assert "easyconfigs" in maintainer.generate_expecting_failure(ENTRY)


def test_limits(maintainer):
    assert "larger than the limit of 4 MiB" in maintainer.generate_expecting_failure("#" * yamlfile.MAX_BYTES)
    assert "nested deeper" in maintainer.generate_expecting_failure("builds: " + "[" * 100 + "]" * 100)
    assert "nested deeper" in maintainer.generate_expecting_failure(
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))
    )
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(20))
    assert "limit of 500,000 values" in maintainer.generate_expecting_failure("a0: &a0 x\n" + aliases)
    axis = ", ".join(f"3.{n}" for n in range(500))
    product = f"builds: [{{pytorch: [{axis}], python: [{axis}], accelerator: cpu}}]"
    assert f"limit of {cells.MAX_CELLS:,} cells" in maintainer.generate_expecting_failure(product)


def test_long_text_is_rejected_before_rendering(maintainer, monkeypatch):
    monkeypatch.delattr(render, "render_easyconfig")
    text = "x" * 1_000_000
    aliases = ", ".join(f"V{n}: *a" for n in range(2000))
    aliased = ENTRY + f"    description: &a {text}\n    container_env: {{{aliases}}}"
    assert (
        "ebtorch.yaml:8: with its aliases expanded, this passes the limit of 16 MiB"
        in maintainer.generate_expecting_failure(aliased)
    )
    versions = str([f"2.9.{n}" for n in range(2000)])
    repeated = ENTRY.replace("2.9.1", versions) + f"    description: {text}"
    assert "ebtorch.yaml:4: the output passes the limit of 512 MiB" in maintainer.generate_expecting_failure(repeated)


def test_output_limit_counts_the_files_as_they_are_written(maintainer, monkeypatch):
    text = ENTRY + "    short_name: true"
    maintainer.generate(text)
    size = sum(map(len, maintainer.read_files(maintainer.output).values()))
    monkeypatch.setattr(build, "MAX_OUTPUT_BYTES", size)
    maintainer.generate(text)
    monkeypatch.setattr(build, "MAX_OUTPUT_BYTES", size - 1)
    assert "the output passes the limit" in maintainer.generate_expecting_failure(text)


def test_anchors_and_merge_keys(maintainer):
    maintainer.generate("""
        extends: []
        builds:
          - &base {pytorch: 2.8.0, accelerator: cpu, image_uri: "docker://a:{pytorch}"}
          - {<<: *base, pytorch: 2.9.1}
    """)
    assert maintainer.read_easyconfig("2.9.1-cpu")["image_uri"] == "docker://a:2.9.1"


def test_schema_accepts_the_shipped_files_and_refuses_a_misspelling():
    validator = jsonschema.Draft7Validator(json.loads(schema.format_json_schema()))
    validator.check_schema(validator.schema)
    for path in loader.DATA_DIRECTORY.rglob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    assert not validator.is_valid(yaml.safe_load(CLEAN.replace("python:", "pyton:", 1)))


def test_init_gives_a_working_matrix_and_never_replaces_one(maintainer):
    maintainer.run("init")
    assert json.loads((maintainer.directory / "ebtorch.schema.json").read_text())["required"] == ["format"]
    assert maintainer.run("generate").err == ""
    assert maintainer.read_easyconfig("2.9.1-rocm-6.4-python-3.12")["optional_binds"] == ["/scratch"]
    maintainer.write("ebtorch.yaml", "mine")
    assert "exists already" in maintainer.run("init", status=2).err
    assert (maintainer.directory / "ebtorch.yaml").read_text() == "mine"


@pytest.mark.slow
def test_command_finds_easybuild_without_eb_on_path(maintainer):
    command = [sys.executable.rpartition("/")[0] + "/ebtorch", "list", "2.9.1-foss-2025b-ebtorch"]
    result = subprocess.run(command, env={"PATH": "/usr/bin:/bin"}, capture_output=True, text=True)
    assert (result.stderr, result.stdout.split()[-2:]) == ("", ["source", "ok"])


YAML_VALUES = [
    "",
    "''",
    "~",
    "[]",
    "{}",
    "[[a]]",
    "{a: b}",
    "{x86_64: a}",
    "2.9.1",
    "3.10",
    "cuda/12.8",
    "rocm",
    "ipu",
    "true",
]
YAML_VALUES += ["'>=2'", "torch", "foss/2025b", "a/b", "'{arch}'", "'%(x)s'", "aarch64", "lumi", "any", "ü", "1" * 5000]
KEYS = [*schema.AXES, *schema.SETTINGS, "arch", "like", "group", "profile", "without", "include", "exclude"]


@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(YAML_VALUES), min_size=1, max_size=2))
def test_any_entry_gives_a_result_or_a_message(maintainer, changes):
    entry = {"pytorch": "2.9.1", "accelerator": "cpu", "image_uri": "docker://a", **changes}
    maintainer.write_matrix(
        "extends: []\nbuilds:\n  -\n" + "".join(f"    {key}: {value}\n" for key, value in entry.items())
    )
    assert cli.main(["generate"]) in (0, 2)
