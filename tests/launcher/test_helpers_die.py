"""A running program depends only on its image, and survives the death of any helper process."""

import collections
import contextlib
import os
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import LAUNCH_MODES, helpers, wait_until

pytestmark = pytest.mark.slow
# Each iteration reads an uncached file of the image, and runs a host program.
WORKLOAD = """
import glob, os, subprocess, sys, zlib
files, total = sorted(glob.glob("/usr/lib/python3*/**/*.py", recursive=True))[int(sys.argv[1])::7], 0
for number, path in enumerate(files[:6]):
    total += zlib.crc32(open(path, "rb").read())
    result = subprocess.run(["hostsh", "-c", f"sleep 0.1; echo {number}; exit {number}"], stdout=subprocess.PIPE)
    total += int(result.stdout) + result.returncode
print(total)
"""


@pytest.fixture
def user(user, tmp_path):
    for name in "node", "bin":
        (tmp_path / name).mkdir()
    (tmp_path / "bin/hostsh").symlink_to("/bin/bash")
    user.env |= {"EBTORCH_NODE_DIR": str(tmp_path / "node"), "EBTORCH_RUN_ON_HOST": "hostsh", **LAUNCH_MODES["joined"]}
    user.env |= {"PATH": f"{tmp_path}/bin:{user.env['PATH']}", "EBTORCH_IDLE_SECONDS": "3"}
    return helpers.track_processes(user)


def clear_node_directory(user):
    for directory in Path(user.env["EBTORCH_NODE_DIR"]).iterdir():
        shutil.rmtree(directory, ignore_errors=True)


def get_first_socket(pid):
    """Return the socket that identifies a pair of ebtorch-relay or ebtorch-wait processes, or None."""
    with contextlib.suppress(OSError):
        links = sorted(map(os.readlink, Path(f"/proc/{pid}/fd").iterdir()))
        return next((link for link in links if link.startswith("socket:")), None)


def find_killable_helpers(user):
    """Return PIDs by kind: namespace servers, their runtimes, container inits, and helpers whose spare is alive."""
    pids_by_kind, pairs = collections.defaultdict(list), collections.defaultdict(list)
    for pid, name in helpers.find_processes(user).items():
        with contextlib.suppress(OSError):
            if name == "ebtorch-keeper":
                pids_by_kind[name].append(pid)
                children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
                pids_by_kind["runtime"] += set(map(int, children)) - set(helpers.find_fuse_servers(user))
            elif name.startswith("ebtorch-"):
                pairs[name, get_first_socket(pid)].append(pid)
            elif b"launch.py\0hold\0" in Path(f"/proc/{pid}/cmdline").read_bytes() and name.startswith("python"):
                pids_by_kind["container-init"].append(pid)
    for (name, socket), pids in pairs.items():
        pids_by_kind[name] += pids if socket and len(pids) == 2 else []
    return {kind: pids for kind, pids in pids_by_kind.items() if pids}


def wait_for_namespace_server_cleanup(user):
    """Only the namespace server can stop the FUSE processes of a killed runtime, so it must not be killed meanwhile."""
    deadline = time.monotonic() + 10
    for pid in helpers.find_namespace_servers(user):
        with contextlib.suppress(OSError):
            while Path(f"/proc/{pid}/task/{pid}/children").read_text() and time.monotonic() < deadline:
                time.sleep(0.01)


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.long), pytest.param(3, marks=pytest.mark.long)])
def test_programs_finish_while_helpers_are_killed_and_the_node_directory_is_deleted(user, seed):
    rng, kill_counts = random.Random(seed), collections.Counter()
    expected = [user.python(WORKLOAD, str(index)).stdout for index in range(3)]
    minimum_kills = {"ebtorch-keeper": 5, "ebtorch-relay": 10, "ebtorch-wait": 10, "runtime": 2}
    done = False

    def run_workload(index):
        results = []
        while not done:
            results.append(user.python(WORKLOAD, str(index), check=False).output)
        return set(results)

    with ThreadPoolExecutor() as pool:
        workers, deadline = [pool.submit(run_workload, index) for index in range(3)], time.monotonic() + 150
        try:
            while (
                any(kill_counts[kind] < count for kind, count in minimum_kills.items()) and time.monotonic() < deadline
            ):
                time.sleep(rng.random() / 4)
                if candidates := find_killable_helpers(user):
                    kind = min(
                        candidates, key=lambda kind: (kill_counts[kind] / minimum_kills.get(kind, 2), rng.random())
                    )
                    pid = rng.choice(candidates[kind])
                    helpers.kill_processes([pid])
                    wait_until(lambda pid=pid: not get_first_socket(pid), interval_seconds=0.01)
                    kill_counts[kind] += 1
                    if kind == "runtime":
                        wait_for_namespace_server_cleanup(user)
                if rng.random() < 0.3:
                    clear_node_directory(user)
        finally:
            done = True
    assert [worker.result() for worker in workers] == [{text} for text in expected]
    assert all(kill_counts[kind] >= count for kind, count in minimum_kills.items()), kill_counts
    wait_until(lambda: not helpers.find_processes(user))


def test_runtime_killed_after_mounting_the_image_leaks_no_process(user):
    with user.start_python("print('done')") as process:
        (fuse_pid,) = wait_until(lambda: helpers.find_fuse_servers(user), interval_seconds=0.001)
        parent_pid = int(Path(f"/proc/{fuse_pid}/stat").read_text().rpartition(") ")[2].split()[1])
        # The namespace server may already have killed the runtime.
        helpers.kill_processes(
            {parent_pid} & set(helpers.find_processes(user)) - set(helpers.find_namespace_servers(user))
        )
        assert process.communicate()[0] == "done\n"
    wait_until(lambda: not helpers.find_processes(user))


def test_program_keeps_its_image_and_leaks_no_process_after_all_helpers_are_killed(user):
    code = "import os; print(); input(); import sqlite3, torch.late; print(os.system('hostsh -c : 2>&1') >> 8)"
    with user.start_python(code) as process:
        process.stdout.readline()
        wait_until(lambda: len(helpers.find_processes(user, "ebtorch-")) == 3)
        for signal_number in signal.SIGSTOP, signal.SIGKILL:
            helpers.kill_processes(helpers.find_processes(user, "ebtorch-"), signal_number)
        clear_node_directory(user)
        message, status = process.communicate("\n")[0].splitlines()
    assert "cannot run host command 'hostsh': no connection to socket @" in message and status == "127"
    wait_until(lambda: not helpers.find_processes(user))


def test_lost_exit_status_is_reported_as_a_failure(user):
    with subprocess.Popen(
        [user.root / "bin/start-shell", "-c", "hostsh -c 'echo; read'"],
        env=user.env,
        text=True,
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    ) as process:
        process.stdout.readline()
        wait_until(lambda: len(helpers.find_processes(user, "ebtorch-wait")) == 2)
        for signal_number in signal.SIGSTOP, signal.SIGKILL:
            helpers.kill_processes(helpers.find_processes(user, "ebtorch-wait"), signal_number)
        assert process.wait() == 125 and "its result is lost" in process.communicate("\n")[1]
