"""Collect the stacks from the nodes of a running Slurm job, with an additional job step."""

import json
import os
import re
import subprocess
import time
from argparse import Namespace
from subprocess import PIPE
from typing import Any, Iterable, Iterator

from ...launcher import processes
from ...model.errors import CommandError
from ...model.files import find_executable
from ...model.invocation import Invocation
from ...model.settings import Settings

# The step reserves none of the job's resources, and waits for none.
STEP_OPTIONS = """
    --overlap --ntasks-per-node=1 --cpus-per-task=1 --mem=0 --gres=none --cpu-bind=none --mpi=none --kill-on-bad-exit=0
    --export=ALL --input=none --chdir=/ --job-name=job-stacks --time=10 --quiet
""".split()
# Slurm's other environment variables would describe the caller's own job, or act as options.
KEPT_SLURM_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
# srun interleaves the tasks' lines if they are longer than 1,024 bytes.
CHUNK_SIZE = 700
MAX_RETRIED_NODES = 64


def encode_response(node: str, processes: "Iterable[dict[str, Any]]") -> "Iterator[str]":
    """Yield a node's output lines: the JSON of each process, in chunks.

    A chunk ends with '+' if another follows, and else with '.'. An empty chunk ends the response.
    """
    for text in map(json.dumps, processes):
        for start in range(0, len(text), CHUNK_SIZE):
            end = start + CHUNK_SIZE
            yield f"stacks {node} {text[start:end]}{'+' if end < len(text) else '.'}\n"
    yield f"stacks {node} .\n"


class ResponseParser:
    """Reassembles each node's processes from the interleaved lines of all nodes."""

    def __init__(self) -> None:
        self.complete: dict[str, list[dict[str, Any]]] = {}
        self.partial: dict[str, list[dict[str, Any]]] = {}
        self.chunks: dict[str, str] = {}
        self.error_lines: list[str] = []

    def parse_line(self, line: str) -> bool:
        """Return whether `line` is part of a node's response."""
        match = re.fullmatch(r"stacks (\S+) (.*)([+.])", line)
        if not match:
            self.error_lines.append(line)
            return False
        node, chunk, terminator = match.groups()
        text = self.chunks.pop(node, "") + chunk
        if terminator == "+":
            self.chunks[node] = text
        elif text:
            self.partial.setdefault(node, []).append(json.loads(text))
        else:
            self.complete[node] = self.partial.pop(node, [])
        return True


class Job:
    def __init__(self, settings: Settings, invocation: Invocation, options: Namespace) -> None:
        self.settings, self.options = settings, options
        self.env = {
            name: value
            for name, value in invocation.env.items()
            if name in KEPT_SLURM_VARIABLES or not name.startswith(("SLURM", "SRUN_", "SQUEUE_"))
        }
        # The job ID of each node. A heterogeneous job has several.
        self.nodes = self._find_nodes(options.job)
        self.responses = ResponseParser()

    def _build_command(self, name: str, *arguments: str) -> "list[str]":
        path = find_executable(name, self.env.get("PATH", ""))
        if not path:
            raise CommandError(
                f"a job is found through Slurm, and {name} is not on PATH. Run job-stacks alone on each node."
            )
        return [path, *arguments]

    def _query_slurm(self, *argv: str) -> "list[str]":
        result = subprocess.run(self._build_command(*argv), env=self.env, stdout=PIPE, stderr=PIPE)  # noqa: UP022
        if result.returncode:
            error = " ".join(os.fsdecode(result.stderr).split())
            raise CommandError(f"cannot find job {self.options.job} ({error}). 'squeue --me' lists your jobs.")
        return os.fsdecode(result.stdout).splitlines()

    def _find_nodes(self, job: str) -> "dict[str, str]":
        # The columns are the job ID, the ID with any array index, the uid, the state and the node list.
        lines = self._query_slurm("squeue", "-h", f"--jobs={job}", "--format=%A|%i|%U|%T|%N")
        rows = [line.split("|") for line in lines]
        running = [row for row in rows if row[3] == "RUNNING"]
        if not running:
            raise CommandError(f"job {job} is {rows[0][3].lower() if rows else 'over'}. Only a running job has stacks.")
        if any(row[2] != str(os.getuid()) for row in running):
            raise CommandError(f"job {job} is another user's. 'squeue --me' lists your jobs.")
        if len(running) > 1 and "_" in running[0][1]:
            raise CommandError(f"job {job} is an array. Name one of its jobs, such as {running[0][1]}.")
        return {node: row[0] for row in running for node in self._query_slurm("scontrol", "show", "hostnames", row[4])}

    @property
    def unresponsive_nodes(self) -> "list[str]":
        return [node for node in self.nodes if node not in self.responses.complete]

    def collect_processes(self) -> "list[dict[str, Any]]":
        job_ids = sorted(set(self.nodes.values()))
        self._run_steps([[node for node in self.nodes if self.nodes[node] == job_id] for job_id in job_ids])
        # Slurm starts a step through a tree of nodes, so an unresponsive one may have cut off others.
        if 1 < len(self.unresponsive_nodes) <= MAX_RETRIED_NODES:
            self._run_steps([[node] for node in self.unresponsive_nodes])
        by_node = {**self.responses.partial, **self.responses.complete}
        return [process for node_processes in by_node.values() for process in node_processes]

    def _start_step(self, nodes: "list[str]") -> "subprocess.Popen[bytes]":
        allocation = [f"--jobid={self.nodes[nodes[0]]}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
        if len(nodes) == 1:
            allocation.append(f"--nodelist={nodes[0]}")
        task = [f"{self.settings.revision}/bin/job-stacks", f"--wait={self.options.wait}"]
        if self.options.native:
            task.append("--native")
        task += [f"--on-node={job_id}" for job_id in set(self.nodes.values())]
        command = self._build_command("srun", *allocation, *STEP_OPTIONS, *task)
        return subprocess.Popen(command, env=self.env, stdout=PIPE, stderr=subprocess.STDOUT)

    def _run_steps(self, node_groups: "list[list[str]]") -> None:
        """Run a step on each group, until all nodes have responded or none has sent anything for --wait seconds."""
        steps = [self._start_step(nodes) for nodes in node_groups]
        buffers = {step.stdout.fileno(): b"" for step in steps if step.stdout}
        self.responses.partial, self.responses.chunks = {}, {}
        deadline = time.monotonic() + self.options.wait
        while buffers and self.unresponsive_nodes and time.monotonic() < deadline:
            for fd in processes.poll_readable(list(buffers), 0.2):
                data = os.read(fd, 65536)
                *lines, buffers[fd] = (buffers[fd] + data).split(b"\n")
                if not data:
                    del buffers[fd]
                for line in lines:
                    if self.responses.parse_line(line.decode(errors="replace")):
                        deadline = time.monotonic() + self.options.wait
        _stop_steps(steps, timeout_seconds=0 if self.unresponsive_nodes else 2)


def _stop_steps(steps: "list[subprocess.Popen[bytes]]", timeout_seconds: float) -> None:
    """Wait for each srun, then send SIGTERM, then SIGKILL. On SIGTERM, srun cancels only its own step."""
    for seconds, send_signal in (timeout_seconds, subprocess.Popen.terminate), (1, subprocess.Popen.kill):
        deadline = time.monotonic() + seconds
        for step in steps:
            try:
                step.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                send_signal(step)
