import platform
import subprocess

import pytest
from easybuild.easyblocks.generic._ebtorch.install import parameters, render
from easybuild.easyblocks.generic._ebtorch.install.image import images, probe
from easybuild.easyblocks.generic._ebtorch.model.parameters import PARAMETERS
from easybuild.tools.build_log import EasyBuildError
from hypothesis import given, settings
from hypothesis import strategies as st

from support import REPO, WORK

DIGEST = "sha256:" + "ab" * 32


def read_parameters(**given_values):
    defaults = {name: parameter.default for name, parameter in PARAMETERS.items()}
    return parameters.read_container_parameters(defaults | {"version": "2.2.0", "accelerator": "cpu"} | given_values)


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"accelerator": "gpu"}, "ipu, rocm, cuda, xpu, cpu"),
        ({"conda_tools": ["gxx git"]}, "each package on its own"),
        ({"conda_tools": ["--offline"]}, "each package on its own"),
        ({"torch_index_url": "rocm5.6"}, "must be a URL"),
        ({"run_on_host": ["/usr/bin/git"]}, "by its name alone"),
        ({"run_on_host": ["git ssh"]}, "each command on its own"),
        ({"keep_revisions_days": -1}, "Use 0 or more"),
        ({"keep_revisions_days": True}, "must be a whole number"),
        ({"accelerator_version": 5.10}, "accelerator_version must be a quoted string"),
        ({"pip_requirements": "numpy"}, "pip_requirements must be a list"),
        ({"binds": ["/a,/b"]}, "each bind on its own"),
        ({"optional_binds": ["relative"]}, "each bind on its own"),
        ({"container_env": {"A B": "1"}}, "variable's name"),
        ({"pip_env": {"A": 3.10}}, "quoted string"),
        ({"image_dirs": ["images"]}, "absolute path"),
        ({"copy_image": False}, "Name it in image_dirs"),
        ({"compression": "xz"}, "lz4, zstd, gzip"),
        ({"image_uri": {"sparc": "docker://a"}}, f"no entry for {platform.machine()}"),
    ],
)
def test_bad_values_are_named(values, expected_message):
    with pytest.raises(EasyBuildError) as error:
        read_parameters(**values)
    assert expected_message in error.value.msg


@pytest.mark.parametrize(("machine", "uri", "version"), [("x86_64", "a", "2.2.0"), ("aarch64", "b", "2.3.0")])
def test_values_are_chosen_by_architecture_in_any_letter_case(monkeypatch, machine, uri, version):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    values = read_parameters(
        accelerator="ROCm", image_uri={"x86_64": "a", "AArch64": "b"}, torch_version={"aarch64": "2.3.0"}
    )
    assert (values["accelerator"], values["image_uri"], values["torch_version"]) == ("rocm", uri, version)


def test_a_malformed_index_url_is_not_quoted_in_the_error():
    with pytest.raises(EasyBuildError) as error:
        read_parameters(torch_index_url="user:secret@host/simple")
    assert "torch_index_url" in error.value.msg and "secret" not in error.value.msg


def test_the_reference_lists_every_parameter():
    reference = (REPO / "docs/parameters.md").read_text()
    assert [name for name in PARAMETERS if f"| `{name}` |" not in reference] == []


@pytest.mark.parametrize(
    ("requested", "actual", "is_same"),
    [
        ("2.4.0", "2.4.0a0+f70bd71a48.nv24.06", True),
        ("2.4.0a0+f70bd71a48", "2.4.0a0+f70bd71a48.nv24.06", True),
        ("2.6.0", "2.6.0.dev20240918+rocm6.2", True),
        ("2.0", "2.0.1+cpu", True),
        ("2.1", "2.13.0", False),
        ("2.2.0", "2.2.1", False),
        ("nightly", "2.2.1", False),
    ],
)
def test_releases_are_compared_by_their_numbers(requested, actual, is_same):
    assert probe.is_same_release(requested, actual) is is_same


def test_pulled_files_of_different_images_have_different_names():
    uris = ["docker://a/b:1", "docker://c/b:1", f"docker://a/b:1@{DIGEST}", "oci-archive:/x/../b"]
    names = [images.get_image_file_name(uri) for uri in uris]
    assert len(set(names)) == 4
    assert not any("/" in name or name.startswith(".") for name in names)


@pytest.mark.parametrize(
    ("uri", "expected_message"),
    [
        ("rocm/pytorch:latest", "docker://"),
        ("docker://a@sha256:12", "64 hex"),
        ("docker://me:secret@host/a", "password"),
    ],
)
def test_bad_uris_are_refused(uri, expected_message):
    with pytest.raises(EasyBuildError) as error:
        images.get_image_file_name(uri)
    assert expected_message in error.value.msg and "secret" not in error.value.msg


LANGUAGES = {
    "shell": (["bash"], render.quote_shell, "printf '%s\\0' {}"),
    "lua": ([WORK / "lmod/bin/lua", "-"], render.quote_lua, 'io.write({}, "\\0")'),
    "tcl": (
        [WORK / "lmod/bin/tclsh"],
        render.quote_tcl,
        'proc p {{}} {{ puts -nonewline {}\n}}; p; puts -nonewline "\\0"',
    ),
}
TEXT = st.text(st.sampled_from("a07 \t\r\n\x01\x1a'\"\\$`(){}[]%#;=-é€"), max_size=12)


@pytest.mark.parametrize("language", LANGUAGES)
@settings(max_examples=25)
@given(texts=st.lists(TEXT, min_size=10, max_size=30))
def test_quoted_text_round_trips(language, texts):
    command, quote, statement = LANGUAGES[language]
    script = "".join(statement.format(quote(text)) + "\n" for text in texts)
    output = subprocess.run(command, input=script.encode(), capture_output=True, env={"LC_ALL": "C.UTF-8"}).stdout
    assert output.decode().split("\0")[:-1] == texts
