"""Find the user's Python processes on this node, and read their ranks and stacks."""

import os
import queue
import re
import threading
from argparse import Namespace
from typing import Any, Iterator

from ...diagnostics import stack_reader
from ...launcher import processes
from ...model import files
from ...model.errors import suppress
from ...model.invocation import Invocation
from ...model.settings import Settings

# The launchers' environment variables for a task's index. They identify a program that computes its RANK itself.
TASK_ID_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID")


class PythonProcesses:
    """Iterates over a dict for each process. If `options.on_node` holds Slurm job IDs, only those jobs count."""

    def __init__(self, settings: Settings, invocation: Invocation, options: Namespace) -> None:
        self.settings, self.invocation, self.options = settings, invocation, options
        self.node = invocation.getenv("SLURMD_NODENAME") if options.on_node else invocation.node

    def __iter__(self) -> "Iterator[dict[str, Any]]":
        """Inspect one process at a time, because py-spy's memory counts against the job's limit."""
        for pid in sorted(processes.list_pids()):
            if processes.get_uid(pid) == os.getuid():
                details = self.inspect_process(pid)
                if details:
                    yield {"node": self.node, "pid": pid, **details}

    def inspect_process(self, pid: int) -> "dict[str, Any]":
        """Return the details of `pid`, with either `threads` or `problem`, or {} if it is irrelevant or has exited.

        It uses a thread with a timeout: even reading /proc/PID/cmdline blocks if a process is stuck in the kernel.
        """
        results: queue.Queue[dict[str, Any]] = queue.Queue()
        details: dict[str, Any] = {"command": files.read_text_or_empty(f"/proc/{pid}/comm").strip()}

        def read_into_queue() -> None:
            try:
                results.put(self._read_process(pid, details))
            except Exception as error:
                has_exited = not processes.Process(pid).state
                results.put({} if has_exited else {**details, "problem": f"reading it failed: {error}"})

        threading.Thread(target=read_into_queue, daemon=True).start()
        try:
            return results.get(timeout=self.options.wait / 2)
        except queue.Empty:
            state = processes.Process(pid).state
            return {
                **details,
                "problem": f"reading it took too long. Its state is {state}; D means that the kernel holds it.",
            }

    def _read_process(self, pid: int, details: "dict[str, Any]") -> "dict[str, Any]":
        """Updates `details` step by step, so that the caller has a partial result after a timeout."""
        if not is_python(pid) or not self._is_in_job(pid):
            return {}
        env = processes.read_environment(pid)
        argv = files.read_text(f"/proc/{pid}/cmdline").replace("\0", " ").split()
        details["command"] = " ".join(argv).rpartition("/bin/")[2]
        rank_and_task = get_rank_and_task(env)
        details["rank"], details["task"] = rank_and_task
        details["is_child"] = any(
            is_python(ancestor) and get_rank_and_task(processes.read_environment(ancestor)) == rank_and_task
            for ancestor in iterate_ancestors(pid)
        )
        try:
            py_spy = stack_reader.find_py_spy(self.settings, self.invocation, pid, env)
            threads = stack_reader.read_thread_stacks(self.settings, self.invocation, py_spy, pid, self.options)
            return {**details, "threads": threads}
        except PermissionError:
            scope = files.read_text_or_empty("/proc/sys/kernel/yama/ptrace_scope").strip()
            return {**details, "problem": explain_ptrace_denial(scope)}
        except stack_reader.StackReadError as error:
            return {**details, "problem": str(error)} if processes.Process(pid).state else {}

    def _is_in_job(self, pid: int) -> bool:
        """Check the cgroup and the ancestors too: a process may clear its environment, or overwrite it with a title."""
        job_ids = self.options.on_node
        if not job_ids or any(f"/job_{job}/" in files.read_text_or_empty(f"/proc/{pid}/cgroup") for job in job_ids):
            return True
        environments = map(processes.read_environment, [pid, *iterate_ancestors(pid)])
        env = next((env for env in environments if "SLURM_JOB_ID" in env), {})
        # One machine may be several Slurm nodes.
        return env.get("SLURM_JOB_ID") in job_ids and env.get("SLURMD_NODENAME", self.node) == self.node


def iterate_ancestors(pid: int) -> "Iterator[int]":
    while pid > 1:
        pid = processes.Process(pid).parent_pid
        yield pid


def is_python(pid: int) -> bool:
    """The launcher's own processes do not count."""
    argv = files.read_text_or_empty(f"/proc/{pid}/cmdline").split("\0")
    executable = argv[0]
    with suppress(OSError):
        executable = os.readlink(f"/proc/{pid}/exe")
    is_launcher = any(argument.endswith("/libexec/launch.py") for argument in argv)
    return bool(re.match(r"(platform-)?python", os.path.basename(executable))) and not is_launcher


def get_rank_and_task(env: "dict[str, str]") -> "list[int | None]":
    """Return a process's RANK and task index. A batch script has SLURM_PROCID too, but is not a task."""
    names = TASK_ID_VARIABLES if "SLURM_STEP_NUM_TASKS" in env else TASK_ID_VARIABLES[:-1]
    values = env.get("RANK", ""), next(filter(None, map(env.get, names)), "")
    return [int(value) if value.isdecimal() else None for value in values]


def explain_ptrace_denial(ptrace_scope: str) -> str:
    """Return a message with a workaround for this value of kernel.yama.ptrace_scope."""
    if ptrace_scope == "1":
        code = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)"
        return f"this node lets only a parent read a process. To allow it, begin your script with: {code}"
    # faulthandler's timer reads the frames while they change, and can crash the job. A Python thread holds the GIL.
    code = (
        "import sys, threading as t, time, traceback; t.Thread(daemon=True, target=lambda: [traceback.print_stack("
        "sys._current_frames()[t.main_thread().ident]) for _ in iter(lambda: time.sleep(600), 0)]).start()"
    )
    return f"this node does not let you read it. For its stacks every ten minutes, begin your script with: {code}"
