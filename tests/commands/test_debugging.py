"""The commands of docs/debugging.md, with the real gdb and py-spy."""

import re

import pytest

from support import LAUNCH_MODES, REPO, WORK, install_tool

pytestmark = pytest.mark.slow
MANUAL_PAGE = (REPO / "docs/debugging.md").read_text()
IDLE_PROGRAM = "import os, time; print(os.getpid()); time.sleep(1000)"


def find_documented_command(prefix):
    return re.search(rf"{re.escape(prefix)}[^`#\n]*", MANUAL_PAGE)[0].strip()


def test_gdb_starts_python_and_attaches_to_it(user):
    install_tool("need_conda_package gdb")
    gdb = f"{WORK}/gdb/bin/gdb -batch -ex"
    (user.home / "train.py").write_text("import ctypes; ctypes.string_at(0)")
    output = user.sh(find_documented_command("start-shell -c 'gdb --args").replace("gdb", f"{gdb} run -ex bt")).stdout
    assert "SIGSEGV" in output and "_PyEval_EvalFrameDefault" in output
    with user.start_python(IDLE_PROGRAM) as program:
        try:
            attach = find_documented_command("start-shell -c 'gdb -p").replace("PID", program.stdout.readline().strip())
            assert "_PyEval_EvalFrameDefault" in user.sh(attach.replace("gdb", f"{gdb} bt")).stdout
            assert program.poll() is None
        finally:
            program.kill()


def test_py_spy_records_and_reads_native_frames_from_the_host(user):
    with user.start_python(IDLE_PROGRAM) as program:
        try:
            pid = program.stdout.readline().strip()
            user.sh(f"{find_documented_command('py-spy record').replace('PID', pid)} --idle --duration 1")
            assert "&lt;module&gt; (&lt;string&gt;:1)" in (user.home / "profile.svg").read_text()
            nsenter = find_documented_command("nsenter").partition("/path/to")[0].replace("PID", pid)
            output = user.sh(f"{nsenter} {user.root}/libexec/tools/py-spy dump --native --pid {pid}", load=False).stdout
            assert "libc.so.6" in output and "<module>" in output
        finally:
            program.kill()


@pytest.mark.parametrize("launch_mode", LAUNCH_MODES)
def test_stacks_of_a_python_that_the_host_does_not_have(installed, tmp_path, launch_mode):
    user = installed("conda").create_user(tmp_path, **LAUNCH_MODES[launch_mode])
    with user.start_python(IDLE_PROGRAM) as program:
        try:
            pid = program.stdout.readline().strip()
            assert "<module> (<string>:1)" in user.sh(f"py-spy dump --pid {pid}").stdout
            stacks = user.sh("job-stacks", check=False).stdout
            assert "<module> (<string>:1)" in stacks and "Permission denied" not in stacks
        finally:
            program.kill()
