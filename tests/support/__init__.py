"""Real sites, images and wheels for the tests. ./run-tests installs the programs that they use."""

import fcntl
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
WORK = REPO / ".work"
# Runs as an unprivileged user who, unlike a real second user, can open /dev/fuse whenever root can.
UNPRIVILEGED = ["unshare", "--user", "--map-user=daemon", "--map-group=daemon"]
OFFLINE = ["unshare", "--user", "--map-root-user", "--net"]
PRIVATE_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]
# The environment variables that select each launch mode: the shared container, or a per-command container, which a
# setuid runtime always uses.
LAUNCH_MODES = {
    "joined": {"EBTORCH_MOUNT": "", "EBTORCH_JOIN": ""},
    "plain": {"EBTORCH_MOUNT": "runtime", "EBTORCH_JOIN": ""},
}


def get_clean_environment():
    excluded_pattern = re.compile(
        r"APPTAINER|SINGULARITY|EBTORCH|EASYBUILD|EBROOT|SLURM|PYTHON|LMOD|_*LMOD|MODULE|BASH_|VIRTUAL_ENV"
    )
    return {name: value for name, value in os.environ.items() if not excluded_pattern.match(name)}


def run(command, *, check=True, **options):
    """Run `command`, and return its CompletedProcess with stdout and stderr joined in `output`."""
    options.setdefault("env", get_clean_environment())
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run([str(argument) for argument in command], capture_output=True, text=True, **options)
    result.output = result.stdout + result.stderr
    assert not check or result.returncode == 0, f"{command} exited with {result.returncode}:\n{result.output[-6000:]}"
    return result


def build_once(directory, populate):
    """Create `directory` and call `populate(directory)`, unless a worker already has. Return `directory`."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{directory}.lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not (directory / ".done").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            populate(directory)
            (directory / ".done").touch()
    return directory


def wait_until(condition, timeout_seconds=60, interval_seconds=0.05):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(interval_seconds)
    return value


def install_tool(step):
    """Run a step of tools/setup.sh that only a few tests need. The lock serializes the workers."""
    run(["flock", WORK / "tool.lock", "bash", "-c", f"source tools/setup.sh; {step}"], cwd=REPO)
