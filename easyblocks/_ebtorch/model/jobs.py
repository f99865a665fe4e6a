"""List the jobs that Slurm knows. deletion.py decides what follows from them."""

import os
import re
import subprocess
from typing import Mapping, NamedTuple

TIMEOUT_SECONDS = 20
_MAX_SHOWN = 10


class JobQueryError(Exception):
    """The list of jobs is unavailable, which does not mean that it is empty. The message gives the cause."""


class Job(NamedTuple):
    # As in SLURM_JOB_ID, or for an array's tasks in SLURM_ARRAY_JOB_ID.
    job_id: str
    user: str
    state: str
    submit_time: int


def list_jobs(env: "Mapping[str, str]", *, current_user_only: bool = False) -> "list[Job]":
    """Return the queued and running jobs of all users, or of the caller. squeue omits a cluster that is down."""
    config = dict(re.findall(r"(?m)^(\w+) += (.*)$", _run_slurm_command(env, "scontrol", "show", "config")))
    sees_all = os.getuid() == 0 or config.get("SlurmUser", "").endswith(f"({os.getuid()})")
    if "jobs" in config.get("PrivateData", "") and not (current_user_only or sees_all):
        raise JobQueryError("Slurm hides other users' jobs (PrivateData=jobs)")
    command = ["squeue", "--all", "--noheader", "--format=%F %u %T %V"]
    if current_user_only:
        command.append(f"--user={os.getuid()}")
    # Clusters that share a database often share their file systems too.
    if config.get("AccountingStorageType", "").endswith("slurmdbd"):
        command.append("--clusters=all")
    jobs = []
    for line in _run_slurm_command(env, *command).splitlines():
        row = re.fullmatch(r"(\d+) (.+) (\S+) (\d+)", line)
        if row:
            jobs.append(Job(row[1], row[2], row[3].lower(), int(row[4])))
        elif line.strip() and not line.startswith("CLUSTER: "):
            raise JobQueryError(f"squeue's answer cannot be read: {line}")
    return jobs


def format_jobs(jobs: "list[Job]") -> str:
    distinct_jobs = list({job.job_id: job for job in jobs}.values())
    names = [f"{job.job_id} ({job.user}, {job.state})" for job in distinct_jobs[:_MAX_SHOWN]]
    if len(distinct_jobs) > _MAX_SHOWN:
        names.append(f"and {len(distinct_jobs) - _MAX_SHOWN} more")
    return ", ".join(names)


def _run_slurm_command(caller_env: "Mapping[str, str]", *command: str) -> str:
    # SQUEUE_USERS and the like would filter the jobs, and SLURM_CLUSTERS would query another cluster.
    env = {name: value for name, value in caller_env.items() if not name.startswith(("SQUEUE_", "SLURM_CLUSTERS"))}
    try:
        result = subprocess.run(  # noqa: UP022 (Python 3.6)
            command,
            env={**env, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except OSError:
        raise JobQueryError(f"this node has no Slurm ({command[0]} does not start)") from None
    except subprocess.TimeoutExpired:
        raise JobQueryError(f"{command[0]} gave no answer in {TIMEOUT_SECONDS} s") from None
    if result.returncode:
        raise JobQueryError((result.stderr.strip().splitlines() or [f"{command[0]} failed"])[-1])
    return result.stdout
