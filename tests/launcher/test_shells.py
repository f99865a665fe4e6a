"""Shells in the container: login shells, `module`, common tools, and pytorch-doctor's check of the user's shell."""

import json
import os
import secrets
import shutil
import socket
import subprocess

import pytest

from support import WORK, pypi, run, stack, wait_until
from support.stack import NEW, OLD, PRINT_IMPORTABLE

pytestmark = pytest.mark.slow
TERMINAL_CLIENT = """
import json, sys, urllib.request, websocket
url, token, command = sys.argv[1:]
request = urllib.request.Request(f"{url}api/terminals?token={token}", b"{}")
name = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))["name"]
websocket_url = f"ws{url[4:]}terminals/websocket/{name}?token={token}"
terminal = websocket.create_connection(websocket_url, timeout=120, http_no_proxy=["*"])
terminal.send(json.dumps(["stdin", command + "; exit\\r"]))
while (message := terminal.recv()) and json.loads(message)[0] != "disconnect":
    print(json.loads(message)[1], end="")
"""


@pytest.fixture
def user(shared, tmp_path):
    """A user with a host module, whose program prints its environment if it runs on the host."""
    user = stack.get_site(shared).create_user(tmp_path / "home")
    (tmp_path / "tool/bin").mkdir(parents=True)
    program = tmp_path / "tool/bin/tool"
    program.write_text('#!/bin/sh\n[ -d /.singularity.d ] || echo "host $CC $LD_LIBRARY_PATH $TOOL_DATA"\n')
    program.chmod(0o755)
    (user.home / "modules").mkdir()
    (user.home / "modules/tool").write_text(
        f"#%Module\nsetenv EBROOTTOOL {tmp_path}/tool\nprepend-path PATH {tmp_path}/tool/bin\n"
        "setenv CC hostcc\nprepend-path LD_LIBRARY_PATH /tool/lib\nsetenv TOOL_DATA {a $(b)}\n"
    )
    user.env.pop("LD_LIBRARY_PATH", None)
    return user


def test_jupyter_terminal_inherits_the_servers_modules(user):
    packages = pypi.install_packages("jupyter-server")
    token, runtime_directory = secrets.token_hex(), user.home / "runtime"
    env = user.env | {
        "PYTHONPATH": str(packages),
        "JUPYTER_RUNTIME_DIR": str(runtime_directory),
        "JUPYTER_TOKEN": token,
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--allow-root --ip=127.0.0.1 --port={port} --ServerApp.jpserver_extensions=jupyter_server_terminals=True"
    # The image has no such shell.
    script = f"module use modules; module load Blas tool; SHELL=/bin/tcsh exec python -m jupyter_server {options}"
    with subprocess.Popen(user.build_command(script), env=env, cwd=user.home) as server:
        try:
            wait_until(lambda: server.poll() is not None or list(runtime_directory.glob("jpserver-*-open.html")), 120)
            url = json.loads(next(runtime_directory.glob("jpserver-*.json")).read_text())["url"]
            probes = f"python -c '{PRINT_IMPORTABLE}'; tool; module -t list"
            command = f"(shopt -q login_shell && type -P python; {probes}) &>output"
            terminal_output = run(["python", "-c", TERMINAL_CLIENT, url, token, command], env=env).output
        finally:
            server.terminate()
    assert (user.home / "output").read_text().splitlines() == [
        *[f"{user.root}/bin/python", "blas.", "host hostcc /tool/lib a $(b)"],
        *[f"PyTorch/{NEW}", f"Blas/1-PyTorch-{NEW}", "tool"],
    ], terminal_output


def test_a_login_shell_keeps_its_path(each_launch_mode):
    script = """start-shell -c 'echo $PATH; bash -lc "echo \\$PATH"; sh -lc "echo \\$PATH"'"""
    expected_path, *login_paths = each_launch_mode.get_output_lines(script)
    assert login_paths == [expected_path] * 2


def test_module_works_inside(user):
    (user.home / "script.sh").write_text(f"""
        set -euo pipefail
        python -c '{PRINT_IMPORTABLE}'; module load Blas; python -c '{PRINT_IMPORTABLE}'; blas-tool
        module load nope 2>/dev/null || echo "refused $?"
        # Snakemake generates these commands for `envmodules`.
        (module purge && module load tool; tool; echo "${{CC-none}} $TOOL_DATA"; module unload tool; type tool || :)
        ml PyTorch/{OLD}; python -c 'import sys, blas; print(sys.prefix)'
    """)
    assert user.get_output_lines("module use $PWD/modules; start-shell script.sh") == [
        *[".", "blas.", f"1.0 {user.root}/bin/python", "refused 1"],
        *["host hostcc /tool/lib a $(b)", "none a $(b)", str(user.root.with_name(OLD))],
    ]


def test_module_works_inside_with_environment_modules(user):
    script = f"""
        source {WORK}/environment-modules/init/bash; module use $PWD/modules
        {user.root}/bin/start-shell -c 'module load tool; tool; module list -t 2>&1 | tail -1'
    """
    assert run(["bash", "-c", script], env=user.env, cwd=user.home).output == "host hostcc /tool/lib a $(b)\ntool\n"


def test_common_host_tools_are_available_and_a_missing_one_gets_a_hint(user):
    (user.home / "data").write_text("text\n")
    names = [name for name in ("curl", "wget", "unzip", "less") if os.path.exists(f"/usr/bin/{name}")]
    assert "curl" in names
    assert user.get_output_lines(f"start-shell -c 'type {' '.join(names)} >&2 && curl -s file://$PWD/data'") == ["text"]
    result = user.sh("start-shell -c 'dpkg-nope'", check=False)
    assert result.returncode == 127 and "export EBTORCH_RUN_ON_HOST=dpkg-nope" in result.stderr


def test_doctor_reports_a_conda_environment_that_shadows_the_module(user):
    activate = f'eval "$({shutil.which("micromamba")} shell activate -s bash {WORK}/python-3.6/)"'
    message = user.run_expecting_failure(f"{activate}; ! python -c 'import torch' 2>/dev/null; pytorch-doctor")
    assert "python-3.6/bin/python, and not this module's: a conda environment" in message
    assert "PROBLEM" not in user.sh(f"{activate}; module load PyTorch; pytorch-doctor", load=False).stdout
