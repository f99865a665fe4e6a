"""A secret goes only where it belongs, and each line of a layer's files is honoured or refused."""

import base64
import contextlib
import threading
from pathlib import Path

import pytest
import yaml
from easybuild.easyblocks.generic._ebtorch.install.packages.environment_file import EnvironmentFile
from easybuild.easyblocks.generic._ebtorch.install.packages.requirements import Requirements
from easybuild.easyblocks.generic._ebtorch.model.inputs import InputFile
from easybuild.tools.build_log import EasyBuildError

from support import index, run, servers, wheels

slow = pytest.mark.slow


@contextlib.contextmanager
def record_command_lines():
    """Yield a set that collects every command line that `ps` could show to any user of the node."""
    command_lines, done = set(), threading.Event()

    def poll_processes():
        while not done.wait(0.02):
            for path in Path("/proc").glob("[0-9]*/cmdline"):
                with contextlib.suppress(OSError):
                    command_lines.add(path.read_bytes())

    thread = threading.Thread(target=poll_processes)
    thread.start()
    try:
        yield command_lines
    finally:
        done.set()
        thread.join()


@slow
def test_no_command_line_has_a_password_and_saved_requirements_reproduce_the_layer(site, tmp_path):
    """The local project makes pip start a second pip, to which it passes its index URLs."""
    private, extra, project = tmp_path / "private", tmp_path / "extra", tmp_path / "project"
    built = wheels.write_wheel(project, "project", "1.0")
    code = f"import shutil\ndef build_wheel(to, *_, **__): return shutil.copy({built.name!r}, to).rpartition('/')[2]\n"
    wheels.write_wheel(private, "backend", "1.0", code=code)
    wheels.write_wheel(extra, "elsewhere", "1.0")
    (project / "pyproject.toml").write_text("[build-system]\nrequires = ['backend']\nbuild-backend = 'backend'\n")
    (private / "login").write_text("me:only-for-this-test-7")
    with index.serve_directory(private) as first, index.serve_directory(extra) as second:
        (site.path / "needs.txt").write_text(f"--extra-index-url {second.url}/simple\nelsewhere\n{project}\n")
        index_url = first.url.replace("//", "//me:only-for-this-test-7@") + "/simple"
        with record_command_lines() as command_lines:
            site.install(copy_image=False, pip_index_url=index_url, pip_requirements_file="needs.txt")
        assert any(b"private_arguments.py" in line for line in command_lines)
        assert not [line for line in command_lines if b"only-for-this-test-7" in line]
        assert run(["grep", "-r", "only-for-this-test-7", site.root], check=False).returncode == 1
        assert [InputFile(*row).name for row in site.manifest["inputs"]][1:] == ["needs.txt"]
        recorded = (site.root / "requirements.txt").read_text()
        (site.path / "again.txt").write_text(recorded)
        site.install(
            "system", "--rebuild", copy_image=False, pip_index_url=index_url, pip_requirements_file="again.txt"
        )
    assert (site.root / "requirements.txt").read_text() == recorded and "elsewhere==1.0" in recorded
    site.create_user(tmp_path / "home").sh("python -c 'import elsewhere, project'")


@slow
@pytest.mark.parametrize("is_registry_named", [False, True], ids=["two registries", "one is named"])
def test_eb_sends_credentials_only_to_their_registry(site, is_registry_named):
    def send_unauthorized(handler):
        handler.send_response(401)
        handler.send_header("WWW-Authenticate", 'Basic realm="test"')
        handler.send_header("Content-Length", "0")
        handler.end_headers()

    with servers.serve_handler(send_unauthorized) as first, servers.serve_handler(send_unauthorized) as second:
        env = {"APPTAINER_DOCKER_USERNAME": "me", "APPTAINER_DOCKER_PASSWORD": "secret", "APPTAINER_NO_HTTPS": "1"}
        files = []
        for number, server in enumerate([first, second]):
            written = site.write_easyconfig(None, version=f"2.{number}", image_uri=f"docker://{server.host}/torch:1")
            files.append(written.rename(site.path / f"PyTorch-2.{number}.eb"))
        message = site.eb_expecting_failure(
            "--fetch", *files, env=env | {"EBTORCH_LOGIN_REGISTRY": first.host if is_registry_named else ""}
        )
    sent_credentials = {
        authorization
        for _, authorization in first.requests
        if authorization and base64.b64decode(authorization.split()[1]) == b"me:secret"
    }
    assert first.requests and bool(sent_credentials) == is_registry_named and not second.requests
    assert (f"set EBTORCH_LOGIN_REGISTRY={first.host}" in message) != is_registry_named


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("-e .", "an editable package would stay outside the layer"),
        ("--editable=git+https://example.org/x#egg=x", "an editable package"),
        ("numpy --index-url https://example.org", "only on a line of its own"),
        ("--hash=sha256:00", "only after a requirement"),
        ("-f nowhere", "does not exist"),
        ("-r needs.txt", "includes itself"),
        ("--no-such-option", "unrecognized"),
    ],
)
def test_a_line_that_pip_would_not_honour_is_refused_by_name(tmp_path, line, reason):
    (tmp_path / "needs.txt").write_bytes(f"\ufeffeinops  # fine\r\n\r\n{line}\r\n".encode())
    with pytest.raises(EasyBuildError, match=f"needs.txt, line 3, has .*{reason}"):
        Requirements(tmp_path).add_file(tmp_path / "needs.txt")


@pytest.mark.parametrize(
    "text",
    [
        "variables:\n  A: 3.10\n  B: 'it''s'  # why\ndependencies: [python]\n",
        """variables: {A: "3.10", B: "it's"}\r\n""",
    ],
)
def test_the_variables_of_an_environment_file(tmp_path, text):
    (tmp_path / "environment.yml").write_text("\ufeff" + text)
    assert EnvironmentFile(tmp_path / "environment.yml").variables == {"A": "3.10", "B": "it's"}


@pytest.mark.parametrize(
    "section", ["- pip:\n  - a\n  - 'b>1'  # why\n", "- 'pip': [a, b>1]\n", "- pip:\n    - a\n    - b>1\n"]
)
def test_conda_gets_a_dependency_on_pip_in_place_of_the_pip_section(tmp_path, section):
    (tmp_path / "environment.yml").write_text(f"dependencies:\n- python\n{section}- uv\n")
    specification = EnvironmentFile(tmp_path / "environment.yml")
    assert [line for _, line in specification.pip] == ["a", "b>1"]
    assert yaml.safe_load(specification.strip_pip_section()) == {"dependencies": ["python", "pip", "uv"]}


@pytest.mark.parametrize(
    "text", ["variable:\n  A: 1", "variables:\n  A: |\n    1", "variables:\n  A: https://me:pw@host/"]
)
def test_unsupported_environment_file_content_is_rejected(tmp_path, text):
    (tmp_path / "environment.yml").write_text(f"dependencies: [python]\n{text}\n")
    with pytest.raises(EasyBuildError, match=r"environment.yml, line \d, has"):
        EnvironmentFile(tmp_path / "environment.yml")
