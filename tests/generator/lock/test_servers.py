"""lock and outdated against registries and indexes that misbehave, or whose files change."""

import base64
import hashlib
import json
import subprocess

import pytest
from easybuild.easyblocks.generic._ebtorch.install.packages import response_deadline

from ebtorch.errors import InputError
from ebtorch.lock import entries, registries, resolver
from ebtorch.lock.image_contents import ImageContents, inspect_image_contents
from ebtorch.lock.indexes import IndexClient
from support import servers, wheels
from support.publisher import MANIFEST

DIGEST, TOKEN = "sha256:" + "1" * 64, "ab-0123456789abcdef"


@pytest.fixture(autouse=True)
def image(monkeypatch):
    monkeypatch.setattr(entries, "inspect_image_contents", lambda *_: ImageContents("3.10.14", {}, []))
    monkeypatch.setattr(response_deadline, "SPAN_SECONDS", 0.1)


def get_lock_path(maintainer):
    return maintainer.directory / "ebtorch.lock.json"


class FakeRegistry:
    """Responds correctly, except for the path suffixes that have a handler in `faults`."""

    def __init__(self):
        self.faults = {}

    def __call__(self, request):
        for path_suffix, fault in self.faults.items():
            if request.path.partition("?")[0].endswith(path_suffix):
                return fault(request)
        headers = {"Docker-Content-Digest": DIGEST, "Content-Type": MANIFEST}
        request.send_reply(200, b'{"tags": ["1"]}' * (request.command == "GET"), headers)


@pytest.fixture
def registry(maintainer):
    with servers.serve_handler(FakeRegistry()) as server:
        uri = f"docker://{server.host}/docker.localhost/library/python:1"
        maintainer.write_matrix(f"builds: [{{pytorch: 2.9.1, accelerator: cpu, image_uri: '{uri}'}}]")
        maintainer.run("lock")
        yield server


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (servers.MAINTENANCE_PAGE, {"Content-Type": "text/html"}),
        (servers.MAINTENANCE_PAGE, {"Content-Type": "text/html", "Docker-Content-Digest": "sha256:" + "2" * 64}),
        (b'{"errors": [{"code": "UNAVAILABLE"}]}', {"Content-Type": "application/json"}),
        (b"[]", {}),
        (b"", {}),
    ],
)
def test_a_maintenance_page_is_no_image(maintainer, registry, body, headers):
    before = get_lock_path(maintainer).read_bytes()
    registry.respond.faults[""] = lambda request: request.send_reply(200, body, headers)
    assert "down for maintenance" in maintainer.run("lock", "--upgrade", status=2).err
    assert "down for maintenance" in maintainer.run("outdated", status=2).err
    assert get_lock_path(maintainer).read_bytes() == before and DIGEST.encode() in before


def test_mirror_is_queried_even_if_its_path_names_another_host(maintainer, registry):
    assert "Found nothing newer." in maintainer.run("outdated").out
    assert ("/v2/docker.localhost/library/python/tags/list", None) in registry.requests


@pytest.mark.parametrize("fault", ["circle", "endless", "other-host", *servers.SLOW_RESPONSE_PREFIXES])
def test_pagination_is_limited_and_slow_responses_time_out(maintainer, registry, monkeypatch, fault):
    monkeypatch.setattr(registries, "MAX_PAGES", 5)

    def send_tags(request):
        if fault in servers.SLOW_RESPONSE_PREFIXES:
            return request.send_slowly(servers.SLOW_RESPONSE_PREFIXES[fault])
        link = f"http://{other.host}/next" if fault == "other-host" else request.path
        page = {"tags": [str(len(registry.requests)) if fault == "endless" else "1"]}
        request.send_reply(200, json.dumps(page).encode(), {"Link": f'<{link}>; rel="next"'})

    registry.respond.faults["/tags/list"] = send_tags
    with servers.serve_handler(FakeRegistry()) as other:
        message = maintainer.run("outdated", status=2).err
    expected_messages = {
        "circle": "repeats a page or exceeds 5 pages",
        "endless": "repeats a page or exceeds 5 pages",
        "other-host": "another server",
    }
    assert expected_messages.get(fault, "timed out") in message and other.requests == [] and len(registry.requests) < 10


class FakeIndex:
    """Serves a directory of wheels under any path, with relative links. `extra` goes into each link."""

    def __init__(self, directory):
        self.directory, self.extra, self.hashes, self.fault = directory, "", True, None
        self.query, self.text = "", ""

    def __call__(self, request):
        name = request.path.partition("?")[0].rstrip("/").rpartition("/")[2]
        if self.fault and self.fault(request):
            return None
        if name.endswith(".whl"):
            return request.send_reply(200, (self.directory / name).read_bytes() * (request.command == "GET"))
        links = [f"<title>Links for {name}</title>"]
        for path in self.directory.glob(f"{name}-*"):
            fragment = f"#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}" * self.hashes
            links.append(f'<a href="{path.name}{self.query}{fragment}" {self.extra}>{self.text or path.name}</a>')
        request.send_reply(200, "".join(links).encode(), {"Content-Type": "text/html"})


@pytest.fixture
def index(maintainer, tmp_path):
    with servers.serve_handler(FakeIndex(tmp_path / "wheels")) as server:
        server.wheel = wheels.write_wheel(tmp_path / "wheels", "tool", "1.0")
        server.matrix = f"""
            builds:
              - {{pytorch: 2.9.1, accelerator: cpu, sources: a.sif, image_dirs: /images, pip_requirements: [tool],
                 pip_index_url: 'http://ada:horse@{server.host}/t/{TOKEN}/simple'}}
        """
        maintainer.write_matrix(server.matrix)
        yield server


def test_changed_yanked_or_deleted_wheels_are_reported(maintainer, index):
    maintainer.run("lock")
    before = get_lock_path(maintainer).read_bytes()
    index.respond.extra = 'data-yanked="it eats data"'
    assert f"{index.wheel.name} has been yanked (it eats data)" in maintainer.run("lock").err
    index.respond.extra = ""
    wheels.write_wheel(index.wheel.parent, "tool", "1.0", code="other = 1")
    for options in [], ["--upgrade"]:
        assert "no longer has the bytes that were locked" in maintainer.run("lock", *options, status=2).err
    assert get_lock_path(maintainer).read_bytes() == before
    assert "has new bytes" in maintainer.run("lock", "--upgrade-package", "tool").out

    index.wheel.unlink()
    wheels.write_wheel(index.wheel.parent, "tool", "1.1")
    assert f"{index.wheel.name} has vanished" in maintainer.run("lock", status=2).err
    assert "tool 1.0 -> 1.1" in maintainer.run("lock", "--upgrade-package", "tool").out
    index.respond.fault = lambda request: request.send_reply(401) or True
    assert "its locked files were not checked" in maintainer.run("lock").err


def test_a_badly_merged_lock_is_refused(maintainer, index):
    maintainer.run("lock")
    text = get_lock_path(maintainer).read_text()
    (line,) = (line for line in text.splitlines() if ".whl" in line)
    merged = {
        "tool in PyTorch/2.9.1-cpu for x86_64 twice": text.replace(line, f"{line},\n{line.replace('-1.0-', '-2.0-')}"),
        "PyTorch/2.9.1-cpu twice": text.replace('"modules": {', '"modules": {"PyTorch/2.9.1-cpu": {},'),
    }
    for expected_message, content in merged.items():
        get_lock_path(maintainer).write_text(content)
        assert all(expected_message in maintainer.run(command, status=2).err for command in ("lock", "generate"))


@pytest.mark.parametrize(
    ("path_suffix", "expected_message"), [("/tool/", "the file list of tool"), (".whl", "an archive")]
)
def test_a_maintenance_page_is_no_project_and_no_wheel(maintainer, index, path_suffix, expected_message):
    def send_maintenance_page(request):
        if request.path.endswith(path_suffix) and "python-requests" in request.headers["User-Agent"]:
            return request.send_reply(200, servers.MAINTENANCE_PAGE, {"Content-Type": "text/html"}) or True

    index.respond.hashes, index.respond.fault = False, send_maintenance_page
    assert f"does not return {expected_message}" in maintainer.run("lock", status=2).err
    assert not get_lock_path(maintainer).exists()


@pytest.mark.parametrize(
    ("agent", "expected_message"), [("python-requests", "timed out"), ("uv", "uv has not resolved")]
)
def test_slow_index_times_out(maintainer, index, monkeypatch, agent, expected_message):
    monkeypatch.setattr(resolver, "UV_TIMEOUT_SECONDS", 0.5)
    index.respond.fault = lambda request: (
        agent in request.headers["User-Agent"] and (request.send_slowly(servers.SLOW_RESPONSE_PREFIXES["body"]) or True)
    )
    assert expected_message in maintainer.run("lock", status=2).err


def test_index_credentials_and_token_are_used_and_never_printed(maintainer, index, fake_install):
    maintainer.write("site/.netrc", "machine 127.0.0.1 login bob password other\n")
    results = [maintainer.run("lock"), maintainer.run("generate")]
    assert {authorization for _, authorization in index.requests} - {None} == {
        f"Basic {base64.b64encode(b'ada:horse').decode()}"
    }
    fake_install("PyTorch/2.9.1-cpu")
    results.append(maintainer.run("status", "--check"))
    text = get_lock_path(maintainer).read_text()

    # An earlier release wrote the token into the lock.
    get_lock_path(maintainer).write_text(text.replace("****", TOKEN))
    results.append(maintainer.run("status", "--check"))
    maintainer.write_matrix(index.matrix.replace("/simple", "/other"))
    results += [maintainer.run("lock"), maintainer.run("status")]
    assert "/t/****/other" in results[-1].out
    assert [secret for secret in (TOKEN, "horse") if secret in repr(results) + text] == []


def test_a_files_name_comes_from_its_link(maintainer, index):
    index.respond.text = "tool-1.0-py3..&gt;"
    maintainer.run("lock")
    assert f"/{index.wheel.name}#sha256=" in get_lock_path(maintainer).read_text()
    assert maintainer.run("lock").err == ""


def test_a_signed_link_is_not_locked(maintainer, index):
    index.respond.query = "?token=battery"
    message = maintainer.run("lock", status=2).err
    assert "a secret in its query" in message and "battery" not in message and not get_lock_path(maintainer).exists()


def test_an_index_in_pip_env_is_refused_by_name(maintainer, index):
    maintainer.write_matrix(index.matrix.replace("[tool],", "[tool], pip_env: {PIP_FIND_LINKS: /wheels},"))
    assert "cannot follow the PIP_FIND_LINKS" in maintainer.run("lock", status=2).err


def test_no_fallback_to_pypi_if_pip_configuration_is_invalid(maintainer, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", str(maintainer.write("pip.conf", "index-url = lost its section")))
    with pytest.raises(InputError, match="cannot read pip's index-url"):
        assert IndexClient().default_url


def test_no_credentials_are_on_a_command_line(maintainer, index, monkeypatch):
    commands, original_run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **options: commands.append(command) or original_run(command, **options)
    )
    maintainer.run("lock")
    assert "compile" in repr(commands) and "horse" not in repr(commands) and TOKEN not in repr(commands)


class AuthenticatedRegistry(FakeRegistry):
    def __call__(self, request):
        if request.headers["Authorization"]:
            return super().__call__(request)
        request.send_reply(401, b"", {"WWW-Authenticate": 'Basic realm="test"'})


@pytest.mark.parametrize("command", ["lock", "outdated"])
def test_runtime_credentials_are_sent_only_to_their_registry(maintainer, monkeypatch, command):
    monkeypatch.setenv("APPTAINER_DOCKER_USERNAME", "ada")
    monkeypatch.setenv("APPTAINER_DOCKER_PASSWORD", "horse")
    with (
        servers.serve_handler(AuthenticatedRegistry()) as ours,
        servers.serve_handler(AuthenticatedRegistry()) as other,
    ):
        maintainer.write_matrix(f"""
            builds:
              - {{pytorch: 2.8.0, accelerator: cpu, image_uri: 'docker://{ours.host}/a:1'}}
              - {{pytorch: 2.9.1, accelerator: cpu, image_uri: 'docker://{other.host}/a:1'}}
        """)
        assert f"set EBTORCH_LOGIN_REGISTRY={ours.host}" in maintainer.run(command, status=2).err
        maintainer.run(command, "2.9.1-cpu", status=2)
        monkeypatch.setenv("EBTORCH_LOGIN_REGISTRY", ours.host)
        maintainer.run(command, status=2)
        maintainer.run(command, "2.8.0-cpu")
    assert {authorization for _, authorization in other.requests} == {None}


def test_eb_receives_the_registry_that_the_credentials_are_for(maintainer, monkeypatch):
    maintainer.write("bin/eb", '#!/bin/sh\necho "FAILED for $EBTORCH_LOGIN_REGISTRY"').chmod(0o755)
    monkeypatch.setenv("PATH", str(maintainer.directory / "bin"), prepend=":")
    monkeypatch.setattr(entries, "inspect_image_contents", inspect_image_contents)
    maintainer.write_matrix("""
        builds:
          - {pytorch: 2.8.0, accelerator: cpu, sources: a.def, pip_requirements: [tool]}
          - {pytorch: 2.9.0, accelerator: cpu, image_uri: 'docker://127.0.0.1:1/a'}
          - {pytorch: 2.9.1, accelerator: cpu, image_uri: 'docker://127.0.0.1:2/a'}
    """)
    assert "FAILED for none" in maintainer.run("lock", "2.8.0-cpu", status=2).err


# Locks of the files that a matrix extends


def write_extending_matrix(maintainer, text="", extends="ebtorch.yaml"):
    return "--matrix", maintainer.write("tree/tree.yaml", f"format: 1\nextends: ../{extends}\n{text}")


def read_extending_lock(maintainer):
    return json.loads((maintainer.directory / "tree/tree.lock.json").read_text())["modules"]


def list_locked_files(maintainer, name="2.9.1-cpu"):
    return [url.rpartition("/")[2].split("-py3")[0] for url in maintainer.read_easyconfig(name)["pip_wheels"]["x86_64"]]


def test_a_lock_applies_along_a_chain_of_extends(maintainer, index, fake_install):
    maintainer.run("lock")
    maintainer.run("generate")
    fake_install("PyTorch/2.9.1-cpu")
    maintainer.write("middle.yaml", "format: 1\nextends: ebtorch.yaml")
    (maintainer.directory / "link.yaml").symlink_to("ebtorch.yaml")
    for parent in "link.yaml", "middle.yaml":
        matrix_options = write_extending_matrix(maintainer, extends=parent)
        assert maintainer.run("generate", "--check", *matrix_options).err == ""
    maintainer.run("status", "--check", *matrix_options)

    # The extending matrix's lock copies no entry, so it follows an upgrade of the inherited lock.
    wheels.write_wheel(index.wheel.parent, "tool", "1.1")
    maintainer.run("lock", *matrix_options)
    assert read_extending_lock(maintainer) == {}
    maintainer.run("lock", "--upgrade")
    maintainer.run("generate", *matrix_options)
    assert list_locked_files(maintainer) == ["tool-1.1"]

    before = get_lock_path(maintainer).read_bytes()
    wheels.write_wheel(index.wheel.parent, "tool", "1.2")
    maintainer.run("lock", "--upgrade", *matrix_options)
    maintainer.run("generate", *matrix_options)
    assert list_locked_files(maintainer) == ["tool-1.2"] and get_lock_path(maintainer).read_bytes() == before


def test_a_changed_cell_is_locked_again_from_the_inherited_versions(maintainer, index):
    maintainer.run("lock")
    for name in "tool", "more":
        wheels.write_wheel(index.wheel.parent, name, "2.0")
    matrix_options = write_extending_matrix(maintainer, "overrides: [{pip_requirements: [more]}]")
    message = maintainer.run("generate", *matrix_options, status=2).err
    assert (
        "ebtorch.lock.json is out of date" in message and f"run 'ebtorch lock --matrix {matrix_options[1]}'" in message
    )
    maintainer.run("lock", *matrix_options)
    maintainer.run("generate", *matrix_options)
    assert list_locked_files(maintainer) == ["more-2.0", "tool-1.0"]


def test_hashes_are_never_dropped_silently(maintainer, index):
    maintainer.run("lock")
    matrix_options = write_extending_matrix(maintainer, "overrides: [{pip_requirements: [--pre]}]")
    assert "is out of date" in maintainer.run("generate", *matrix_options, status=2).err
    assert "'--pre' is an option" in maintainer.run("lock", *matrix_options).err
    maintainer.run("generate", *matrix_options)
    assert "pip_wheels" not in maintainer.read_easyconfig("2.9.1-cpu")


def test_a_renamed_cell_keeps_its_image_and_packages(maintainer, index, registry, monkeypatch):
    monkeypatch.setattr(registries.RegistryClient, "get_arches", lambda *_: {"x86_64"})
    image = f"image_uri: 'docker://{registry.host}/a:1'"
    maintainer.write_matrix(index.matrix.replace("sources: a.sif, image_dirs: /images", image))
    maintainer.run("lock")
    matrix_options = write_extending_matrix(maintainer, "overrides: [{suffix: -tree}]")
    assert maintainer.run("generate", *matrix_options).err == ""
    assert maintainer.read_easyconfig("2.9.1-cpu-tree")["image_uri"].endswith(DIGEST)
    assert list_locked_files(maintainer, "2.9.1-cpu-tree") == ["tool-1.0"]
    moved = {"Docker-Content-Digest": "sha256:" + "2" * 64, "Content-Type": MANIFEST}
    registry.respond.faults["/manifests/1"] = lambda request: request.send_reply(200, b"", moved)
    assert (
        f"ebtorch lock --matrix {matrix_options[1]} --upgrade-images" in maintainer.run("outdated", *matrix_options).out
    )
