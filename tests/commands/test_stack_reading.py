"""The components of job-stacks, on Python processes that these tests start."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.commands import job_stacks
from easybuild.easyblocks.generic._ebtorch.commands.job_stacks import node, report, slurm
from easybuild.easyblocks.generic._ebtorch.diagnostics import stack_reader
from hypothesis import given
from hypothesis import strategies as st

from support import WORK, helpers, launcher, wait_until

# Prints its own stacks as Python reports them, then sleeps. Its line table has large and negative offsets.
PROGRAM = (
    """
import json, sys, threading, time, traceback
def idle():
    time.sleep(1000)
def größe():
    yield [idle() for _ in "x"]
class Model:
    def 模型(self):
        for number in range(2):
            try:
                wide = [number] * 3 + [1, 2]"""
    + " + [number]" * 200
    + "\n" * 5000
    + """
            finally:
                number and sorted(
                    [1],
                    key=lambda _: next(größe()),
                )
def print_stacks():
    time.sleep(0.3)
    frames = sys._current_frames()
    stacks = [traceback.extract_stack(frames[thread.ident])[::-1] for thread in (threading.main_thread(), other)]
    print(json.dumps([[f"{f.name} ({f.filename}:{f.lineno})" for f in stack] for stack in stacks]), flush=True)
other = threading.Thread(target=idle)
other.start()
threading.Thread(target=print_stacks).start()
Model().模型()
"""
)


@contextlib.contextmanager
def start_program(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process.pid, process.stdout.readline()
        finally:
            process.kill()


def describe_process(pid, *arguments, py_spy_directory=Path(sys.executable).parent):
    invocation = launcher.make_invocation(env={"HOME": "/none", "PATH": str(py_spy_directory)})
    options = job_stacks.parse_arguments(list(arguments))
    return node.PythonProcesses(launcher.make_settings(), invocation, options).inspect_process(pid)


def test_py_spy_stacks_match_pythons_own(tmp_path):
    (tmp_path / "é 🙂.py").write_text(PROGRAM)
    for python in {sys.executable, "/usr/bin/python3"}:
        with start_program(python, tmp_path / "é 🙂.py") as (pid, line):
            # py-spy prefixes a nested name with its class or function.
            threads = [
                [re.sub(r"^\S*\.", "", frame) for frame in frames] for frames in describe_process(pid)["threads"]
            ]
            assert threads[:2] == json.loads(line)


def test_busy_program_is_read_and_continues():
    code = "def deep(n): return n and deep(n - 1) + len([n])\nprint(flush=True)\nwhile True: deep(30)"
    with start_program(sys.executable, "-c", code) as (pid, _):
        stacks = [str(describe_process(pid)["threads"]) for _ in range(10)]
        assert all("<module>" in stack for stack in stacks) and "deep" in str(stacks)


def test_missing_py_spy_is_reported():
    with start_program(sys.executable, "-uc", "print(); import time; time.sleep(1000)", env={}) as (pid, _):
        assert "pip install py-spy" in describe_process(pid, py_spy_directory="/none")["problem"]


def test_permission_error_suggests_a_working_alternative():
    """The reader may not trace a process that has more capabilities than it has."""
    code = "from commands.test_stack_reading import describe_process; import sys; "
    code += "print(describe_process(int(sys.argv[1]))['problem'])"
    reader = ["setpriv", "--bounding-set=-sys_ptrace", sys.executable, "-c", code]
    with start_program(helpers.HOST_PYTHON, "-uc", "print(); import time; time.sleep(1000)") as (pid, _):
        output = subprocess.check_output(
            [*reader, str(pid)], text=True, env=os.environ | {"PYTHONPATH": "tests"}, cwd=WORK.parent
        )
    assert "does not let you read it" in output
    for text in output, node.explain_ptrace_denial("1"):
        subprocess.run([sys.executable, "-c", text.partition("with: ")[2].strip() or "fail"], check=True)


def test_suggested_stack_dump_does_not_crash_a_busy_program():
    line = node.explain_ptrace_denial("2").partition("with: ")[2].replace("600", "0.002")
    workload = "import ast, copy; copy.deepcopy(ast.parse(open(ast.__file__).read()))"
    result = subprocess.run([sys.executable, "-c", line + f"\n{workload}" * 25], capture_output=True, text=True)
    assert result.returncode == 0 and result.stderr.count("in <module>") > 10


def test_read_timeout_is_reported(monkeypatch):
    with start_program(sys.executable, "-uc", "print(); import time; time.sleep(1000)", env={"RANK": "3"}) as (pid, _):
        monkeypatch.setattr(
            stack_reader, "read_thread_stacks", lambda *_: wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
        )
        description = describe_process(pid, "--wait=1")
    assert description["rank"] == 3 and "took too long" in description["problem"]


def make_process(number, *frames, **overrides):
    identity = {"node": f"n{number // 8}", "pid": 1000 + number, "command": "python train.py"}
    return {
        **identity,
        "rank": number,
        "task": number // 8,
        "threads": [list(frames), [f"helper{number}"]],
        **overrides,
    }


def test_outlier_rank_is_reported_separately_among_hundreds():
    processes = [make_process(n, "load" if n == 300 else "all_reduce", "step") for n in range(512)]
    processes += [make_process(n, "worker", is_child=True) for n in range(512)] + [make_process(0, "agent", rank=None)]
    assert report.render_report(processes[::-1], all_threads=False).split("\n\n") == [
        "512 other processes (below ranks 0-511) on 64 nodes\n    worker",
        "1 other process on n0\n  n0, pid 1000: python train.py\n    agent",
        "511 ranks (0-299,301-511) on 64 nodes\n    step\n    all_reduce",
        "1 rank (300) on n37\n  rank 300, n37, pid 1300: python train.py\n    step\n    load\n",
    ]
    assert report.render_report(processes[:2], all_threads=True).count("1 rank (") == 2


@given(st.lists(st.text(st.sampled_from(" +.\né\udcff"), max_size=3).map(lambda text: text * 400), max_size=3))
def test_node_reports_round_trip_through_short_lines(texts):
    lines = {name: list(slurm.encode_response(name, [{"text": text} for text in texts])) for name in ("a", "b")}
    reader = slurm.ResponseParser()
    for pair in zip(*lines.values(), strict=True):
        assert all(len(line) < 1000 and reader.parse_line(line.rstrip("\n")) for line in pair)
    assert reader.complete == {name: [{"text": text} for text in texts] for name in "ab"}
