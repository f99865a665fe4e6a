"""Print the Python stack of every rank of a running Slurm job, or of your Python processes on this node.

Ranks with the same stack are shown together. The innermost frame comes last.
"""

import argparse
import os
import re

from ...model.errors import CommandError, suppress
from ...model.invocation import Invocation
from ...model.settings import Settings
from . import node, report, slurm


def parse_job_id(text: str) -> str:
    if not re.fullmatch(r"[0-9]+([_+][0-9]+)?", text):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not the id of a Slurm job. Under other schedulers, run job-stacks alone on each node."
        )
    return text


def parse_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"invalid seconds value: {text!r}. Expected a number between 0 and 1000000.")


def parse_arguments(arguments: "list[str]") -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="job-stacks", description=__doc__)
    parser.add_argument("job", nargs="?", type=parse_job_id, metavar="JOB", help="such as 1234, or 1234_5 in an array")
    parser.add_argument("--threads", action="store_true", help="show every thread, not only the main one")
    parser.add_argument("--native", action="store_true", help="add C and C++ frames; py-spy pauses each process for it")
    parser.add_argument(
        "--wait", type=parse_seconds, default=10, metavar="SECONDS", help="timeout for a node's response (default: 10)"
    )
    parser.add_argument("--on-node", action="append", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def run(settings: Settings, invocation: Invocation) -> None:
    options = parse_arguments(invocation.arguments)
    local_processes = node.PythonProcesses(settings, invocation, options)
    if options.on_node:
        for line in slurm.encode_response(local_processes.node, local_processes):
            os.write(1, line.encode())
        return
    job = slurm.Job(settings, invocation, options) if options.job else None
    processes = job.collect_processes() if job else list(local_processes)
    with suppress(BrokenPipeError), open(1, "wb", closefd=False) as output:
        output.write(report.render_report(processes, all_threads=options.threads).encode(errors="backslashreplace"))
    if job and job.unresponsive_nodes:
        distinct_errors = list(dict.fromkeys(job.responses.error_lines))
        details = "".join(f"\n  {line}" for line in distinct_errors[:5])
        raise CommandError(
            f"no full answer from {', '.join(job.unresponsive_nodes)}. A node that is down or overloaded can hang a "
            f"job. --wait={options.wait * 6:g} waits longer.{details}"
        )
    if not processes:
        raise CommandError(f"job {options.job} runs no Python." if job else f"you run no Python on {invocation.node}.")
    unreadable_count = sum("problem" in process for process in processes)
    if unreadable_count:
        raise CommandError(f"{unreadable_count} of {len(processes)} processes could not be read.")
