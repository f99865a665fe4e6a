"""Credentials, retries and timeouts in the download of a locked wheel."""

import base64

import pytest
from easybuild.easyblocks.generic._ebtorch.install.packages import http_download, response_deadline
from easybuild.tools.build_log import EasyBuildError

from support import servers

TOKEN = "ab-0123456789abcdef"


def encode_basic_auth(credentials):
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


@pytest.fixture(autouse=True)
def options(monkeypatch, tmp_path):
    """EasyBuild's build options."""
    values = {}
    monkeypatch.setattr(http_download, "build_option", values.get)
    monkeypatch.setattr(http_download, "RETRY_DELAYS", (0,))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    return values


@pytest.mark.parametrize("source", ["url", "easybuild"])
def test_credentials_are_sent_only_to_the_index(tmp_path, options, source):
    def send_redirect(request):
        target = "/moved" if request.path == "/a.whl" else f"http://{storage.host}/stored"
        request.send_reply(302, headers={"Location": target})

    with (
        servers.serve_handler(lambda request: request.send_reply(200, b"wheel")) as storage,
        servers.serve_handler(send_redirect) as index,
    ):
        indexes = [f"http://ada:p%40ss@{index.host}/simple"] if source == "url" else []
        if source == "easybuild":
            options["http_header_fields_urlpat"] = [
                f"^http://{index.host}/::Authorization: {encode_basic_auth('ada:p@ss')}"
            ]
        http_download.download_file(f"http://{index.host}/a.whl", tmp_path / "a.whl", indexes)
    assert index.requests == [("/a.whl", encode_basic_auth("ada:p@ss")), ("/moved", encode_basic_auth("ada:p@ss"))]
    assert storage.requests == [("/stored", None)] and (tmp_path / "a.whl").read_text() == "wheel"


def test_netrc_is_used_if_the_url_has_no_credentials_and_the_token_is_restored(tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login bob password other\n")
    with servers.serve_handler(lambda request: request.send_reply(200)) as index:
        for credentials in "", "ada:pass@":
            indexes = [
                f"http://127.0.0.1:1/t/{TOKEN[::-1]}/simple",
                f"http://{credentials}{index.host}/t/{TOKEN}/simple",
            ]
            http_download.download_file(f"http://{index.host}/t/****/a.whl", tmp_path / "a.whl", indexes)
    assert index.requests == [
        (f"/t/{TOKEN}/a.whl", encode_basic_auth(credentials)) for credentials in ("bob:other", "ada:pass")
    ]


@pytest.mark.parametrize(
    ("respond", "expected_message", "attempt_count"),
    [
        (lambda request: request.send_slowly(servers.SLOW_RESPONSE_PREFIXES["headers"]), "too slowly", 2),
        (lambda request: request.send_slowly(servers.SLOW_RESPONSE_PREFIXES["body"]), "too slowly", 2),
        (lambda request: request.wfile.write(servers.SLOW_RESPONSE_PREFIXES["body"] + b"cut"), "IncompleteRead", 2),
        (lambda request: request.send_reply(302, headers={"Location": request.path}), "infinite loop", 5),
        (lambda request: request.send_reply(503), "503", 2),
        (lambda request: request.send_reply(401), "401", 1),
    ],
)
def test_a_bad_server_gives_an_error_that_has_no_token(tmp_path, monkeypatch, respond, expected_message, attempt_count):
    monkeypatch.setattr(response_deadline, "SPAN_SECONDS", 0.1)
    with servers.serve_handler(respond) as index, pytest.raises(EasyBuildError) as error:
        http_download.download_file(f"http://{index.host}/t/{TOKEN}/a.whl", tmp_path / "a.whl", [])
    assert expected_message in error.value.msg and TOKEN not in error.value.msg and len(index.requests) == attempt_count
