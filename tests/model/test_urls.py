"""Redaction of credentials, parsing of a locked file's URL, and the registry that receives credentials."""

import json

import pytest
from easybuild.easyblocks.generic._ebtorch.model import urls
from easybuild.easyblocks.generic._ebtorch.model.urls import (
    LockedFile,
    find_secrets,
    redact_credentials,
    strip_credentials,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.utils import parse_sdist_filename, parse_wheel_filename

seeded = settings(derandomize=True, deadline=None, max_examples=150)
HASH = "#sha256=" + "a" * 64
SECRET = st.text("abXY019_-", max_size=24).map("Zq7{}".format)
PASSWORD = st.text("aZ9%@:!$&=+ä", max_size=12).map("Zq7{}".format)
SCHEME = st.sampled_from(["http", "https", "HTTPS", "git+https", "hg+http", "ftp", "s3"])
HOST = st.sampled_from(["host", "a.example:8443", "127.0.0.1", "[::1]:80"])
PATH = st.sampled_from(["/simple", "/a/b.git@v1", "/x-1.0-py3-none-any.whl"])
FIELD = st.sampled_from(["token", "private_token", "X-Amz-Signature", "sig", "apiKey", "password"])
# Tuples of a URL, its secret and its redacted form.
PRIVATE_URL = st.one_of(
    st.builds(lambda s, h, p, x: (f"{s}://me:{x}@{h}{p}", x, f"{s}://****@{h}{p}"), SCHEME, HOST, PATH, PASSWORD),
    st.builds(lambda s, h, p, x: (f"{s}://{x}@{h}{p}", x, f"{s}://****@{h}{p}"), SCHEME, HOST, PATH, SECRET),
    st.builds(lambda h, p, x: (f"git+ssh://me:{x}@{h}{p}", x, f"git+ssh://****@{h}{p}"), HOST, PATH, PASSWORD),
    st.builds(lambda h, p, x: (f"https://{h}/t/{x}{p}", x, f"https://{h}/t/****{p}"), HOST, PATH, SECRET),
    st.builds(
        lambda h, f, x: (f"https://{h}/a?raw=1&{f}={x}{HASH}", x, f"https://{h}/a?raw=1&{f}=****{HASH}"),
        *(HOST, FIELD, SECRET),
    ),
)
TEMPLATE = st.sampled_from(
    ["{}", "x @ {} ; os_name == 'posix'", "['{}', 'me@work']", '{{"url": "{}"}}', "--index-url={}"]
)


@seeded
@given(st.lists(st.tuples(PRIVATE_URL, TEMPLATE), min_size=1, max_size=3))
def test_only_the_secret_is_redacted(lines):
    text = "\n".join(template.format(url) for (url, _, _), template in lines)
    redacted = "\n".join(template.format(redacted_url) for (_, _, redacted_url), template in lines)
    assert redact_credentials(text) == redact_credentials(redacted) == redacted
    assert find_secrets(text) == {secret for (_, secret, _), _ in lines} and not find_secrets(redacted)
    # Locks are compared without credentials, whichever form they were written in.
    public = redacted.replace("****@", "")
    assert strip_credentials(text) == strip_credentials(redacted) == strip_credentials(public) == public
    assert json.loads(strip_credentials(json.dumps([text]))) == [public]


@pytest.mark.parametrize(
    "text",
    [
        "git+ssh://git@host/a.git@v1",
        "git+https://host/a.git@v1#egg=a",
        "docker://ubuntu:24.04@sha256:" + "a" * 64,
        "https://${TOKEN}@host/t/${TOKEN}/a?token=${TOKEN}",
        "https://host/t/torch/torch-2.0-py3-none-any.whl",
        "https://host/packages/t/0123456789abcdef0123/a.whl",
        "https://host/a.whl?download=1&ref=0123456789abcdef0123456789abcdef01234567",
        "file:///home/me@site/a",
        "['https://host','me@site']",
    ],
)
def test_text_without_a_secret_is_unchanged(text):
    assert redact_credentials(text) == text and not find_secrets(text)


def test_secrets_in_unusual_positions_are_redacted():
    assert redact_credentials({"a": ["https://me:it's@host/a?Zq7-0123456789abcdef", 1]}) == {
        "a": ["https://****@host/a?****", 1]
    }
    assert find_secrets("https://Zq7:x-oauth-basic@host/a?t=0123456789abcdef") == {"Zq7", "0123456789abcdef"}


@seeded
@given(SECRET)
def test_token_is_restored_only_for_its_own_server(token):
    indexes = ["https://other/t/Zq8/simple", f"https://me:pw@host/t/{token}/simple"]
    assert urls.restore_token(redact_credentials(url := f"https://host/t/{token}/a.whl"), indexes) == url
    assert urls.restore_token("https://host2/t/****/a.whl", indexes) == "https://host2/t/****/a.whl"


@seeded
@given(
    st.lists(st.sampled_from(["flash", "Attn", "3d", "zope.i"]), min_size=1, max_size=3),
    st.sampled_from(["2.5.0", "1!2.0rc1", "2.0+cu128"]),
    st.sampled_from(["", "?raw=1"]),
)
def test_file_name_is_parsed_as_packaging_parses_it(name_parts, version, query):
    for name, parse in [
        (f"{'-'.join(name_parts)}-{version}.tar.gz", parse_sdist_filename),
        (f"{'_'.join(name_parts)}-{version}-1-py3-none-any.whl", parse_wheel_filename),
    ]:
        url = f"https://host/a/{name.replace('+', '%2B')}{query}"
        file = LockedFile.from_url(url + HASH)
        assert (file.project, file.version) == tuple(map(str, parse(name)[:2]))
        assert (file.url, file.name, file.sha256) == (url, name, "a" * 64)


@pytest.mark.parametrize("url", ["https://h/a-1.whl", f"https://h/-r-1.whl{HASH}", f"https://h/a-%2F1.whl{HASH}"])
def test_invalid_locked_file_url_is_rejected(url):
    with pytest.raises(ValueError):
        LockedFile.from_url(url)


IMAGES = {
    "docker://ubuntu:24.04": "registry-1.docker.io",
    "docker://rocm/pytorch": "registry-1.docker.io",
    "docker://docker.io/rocm/pytorch": "registry-1.docker.io",
    "oras://Site.example/a": "site.example",
    "docker://site.example:5000/a": "site.example:5000",
    "docker://localhost/a": "localhost",
    "oci-archive:/a.tar": "",
}


@seeded
@given(st.sets(st.sampled_from(sorted(IMAGES))), st.sampled_from(["", "docker.io", "docker://site.example"]))
def test_credentials_are_never_sent_to_two_registries(images, selected_registry):
    environ = {
        "SINGULARITY_DOCKER_USERNAME": "me",
        "DOCKER_PASSWORD": "pw",
        "EBTORCH_LOGIN_REGISTRY": selected_registry,
    }
    requested = {IMAGES[image] for image in images} - {""}
    registries = list(map(urls.get_registry, images))
    authenticated = {
        registry
        for registry in registries
        if urls.get_registry_credentials(registry, environ, registries) == ("me", "pw")
    }
    if selected_registry:
        assert authenticated == requested & {
            "registry-1.docker.io" if selected_registry == "docker.io" else "site.example"
        }
    else:
        assert authenticated == (requested if len(requested) == 1 else set())
    for registry in requested - authenticated:
        assert f"EBTORCH_LOGIN_REGISTRY={registry}" in urls.get_authentication_hint(registry, environ, registries)


@pytest.mark.parametrize(
    ("uri", "repository"),
    [
        ("docker://pytorch/pytorch:2.2.0", "docker.io/pytorch/pytorch"),
        ("docker://python:3.10", "docker.io/library/python"),
        ("docker://index.docker.io/rocm/pytorch", "docker.io/rocm/pytorch"),
        ("docker://nvcr.io/nvidia/pytorch:24.06-py3@sha256:00", "nvcr.io/nvidia/pytorch"),
        ("oras://localhost:5000/torch:1", "localhost:5000/torch"),
    ],
)
def test_fully_qualified_repository_name(uri, repository):
    assert urls.get_repository(uri) == repository
