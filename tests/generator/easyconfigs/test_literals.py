"""User-supplied strings are quoted correctly in an easyconfig."""

import ast
import json

import pycodestyle
import pytest
import yaml
from easybuild.framework.easyconfig.easyconfig import resolve_template
from easybuild.framework.easyconfig.parser import EasyConfigParser
from hypothesis import given, settings
from hypothesis import strategies as st

from ebtorch.easyconfigs.rendering import literals, render

SPECIAL_STRINGS = [
    "%",
    "%s",
    "%(name)s",
    "%(nothing)s",
    "(name)s",
    "'",
    '"""',
    "\\",
    "\n",
    "\r",
    " ",
    "{{",
    "\n[x]\n",
    "x" * 70,
    r"\d+",
    "\t",
    "$HOME",
    "nid[001-004]",
    "]==]",
]
TEXT = st.lists(st.sampled_from([*SPECIAL_STRINGS, "shared_lib_ext"]) | st.text(max_size=4), max_size=12).map("".join)
VALUES = st.recursive(
    TEXT | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60)
@given(VALUES)
def test_easybuild_reads_back_the_value(value):
    required = {"name": "a", "version": "1", "homepage": "b", "toolchain": {"name": "c", "version": "2"}}
    text = render.render_easyconfig([required, {"description": literals.escape_templates(value)}])
    parsed = EasyConfigParser(rawcontent=text, auto_convert_value_types=False).get_config_dict()
    assert resolve_template(parsed, {"name": "PyTorch"}) == {**required, "description": value}


@settings(max_examples=60)
@given(VALUES)
def test_source_is_a_literal_in_easybuilds_style(value):
    text = render.render_easyconfig([{"description": value}])
    assert ast.literal_eval(ast.parse(text).body[0].value) == value
    assert pycodestyle.Checker(lines=text.splitlines(True), max_line_length=120).check_all() == 0


@pytest.mark.parametrize("item", [False, -(10**17), "", "a b", [], {}, [1], {"a": 1}])
def test_keys_of_any_length_stay_within_the_line_limit(item):
    for length in range(90, 125):
        for value in ({"k" * length: item}, [{"k" * length: item}, 1, 2]):
            text = render.render_easyconfig([{"description": value}])
            assert ast.literal_eval(ast.parse(text).body[0].value) == value
            assert max(map(len, text.splitlines())) <= 120, text


@settings(max_examples=30)
@given(TEXT.filter(lambda text: "\0" not in text))
def test_text_goes_from_the_matrix_through_templating_unchanged(maintainer, text):
    entry = {"pytorch": "2.9.1", "accelerator": "cpu", "image_uri": "docker://a"}
    given = {"description": text, "container_env": {"A": text}, "modextravars": {"B": text}}
    matrix = {"format": "1", "extends": [], "builds": [{**entry, **given}]}
    maintainer.write("ebtorch.yaml", yaml.safe_dump(matrix, default_style='"').encode())
    maintainer.run("generate")
    values = resolve_template(maintainer.read_easyconfig("2.9.1-cpu"), {"name": "PyTorch"})
    assert {key: values[key] for key in given} == given


@pytest.mark.slow
def test_text_reaches_easybuild_unchanged(maintainer):
    text = "".join(SPECIAL_STRINGS) + " ü\nname = 'other'"
    entry = {"pytorch": "2.9.1", "accelerator": "cpu", "image_uri": "docker://a", "description": text}
    entry.update(
        container_env={"A": text},
        host_libraries=[text],
        modextravars={"B": text},
        parameters={"site_contacts": "%(name)s"},
    )
    maintainer.generate(f"builds: [{json.dumps(entry)}]")
    (values,) = maintainer.parse_with_easybuild([maintainer.output / "PyTorch-2.9.1-cpu.eb"])
    assert values["description"] == values["container_env"]["A"] == values["modextravars"]["B"] == text
    assert values["host_libraries"] == [text]
    assert values["site_contacts"] == values["name"] == "PyTorch"
