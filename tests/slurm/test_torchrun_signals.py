"""Under conda-torchrun, a worker's signal handler runs once, and nothing but the scheduler interrupts it."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from support import LAUNCH_MODES, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
# Rank N saves for the Nth number of seconds, records each signal that the kernel has delivered, and exits.
WORKER = """
import os, signal, sys, time

rank, exit_status = int(os.environ["RANK"]), int(sys.argv[1])
reader, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
received = []
for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
    signal.signal(number, lambda number, _: received.append(number))
with open(f"starts-{rank}", "a") as file:
    print(os.getpid(), file=file)
while not set(received) - {signal.SIGUSR1}:
    if received:
        open(f"notified-{rank}", "w").close()
    time.sleep(0.05)
time.sleep(float(sys.argv[2 + rank]))
with open(f"checkpoint-{rank}", "w") as file:
    print(*(signal.Signals(number).name for number in os.read(reader, 100)), file=file)
if exit_status:
    sys.exit(exit_status)
"""


@pytest.fixture
def user(create_cluster_user, installed):
    user = create_cluster_user(installed("real"), **LAUNCH_MODES["joined"])
    (user.home / "worker.py").write_text(WORKER)
    return user


def read_files(user, prefix):
    return [path.read_text().strip() for path in sorted(user.home.glob(f"{prefix}-*"))]


def wait_for_workers(user, prefix="starts"):
    wait_until(lambda: len(read_files(user, prefix)) == 2)


@pytest.fixture
def start_torchrun(installed, tmp_path):
    """Start two workers outside Slurm, so that a test can choose the processes that it signals."""
    user = installed("real").create_user(tmp_path / "home", EBTORCH_IDLE_SECONDS="0", **LAUNCH_MODES["joined"])
    (user.home / "worker.py").write_text(WORKER)
    agents = []

    def start_torchrun(arguments):
        command = user.build_command(f"exec conda-torchrun --nproc_per_node=2 {arguments}")
        agents.append(subprocess.Popen(command, env=user.env, cwd=user.home, start_new_session=True))
        wait_for_workers(user)
        return user, agents[-1]

    yield start_torchrun
    for agent in agents:
        agent.kill()
        agent.wait()


@pytest.mark.parametrize("save_seconds", [3, pytest.param(35, marks=pytest.mark.long)])
def test_a_node_that_has_saved_does_not_end_the_step(user, cluster, save_seconds):
    """proctrack/linuxproc signals every process. torchrun's own timeout is 30 seconds."""
    script = f"sbatch --parsable -o out $CONTAINERROOT/examples/torchrun.sbatch worker.py 0 {save_seconds} 0.5"
    job_id = user.sh(script).stdout.strip()
    wait_for_workers(user)
    user.sh(f"scancel --signal=TERM {job_id}.0", load=False)
    wait_until(cluster.is_idle, 120)
    assert read_files(user, "checkpoint") == ["SIGTERM"] * 2, (user.home / "out").read_text()
    assert " ExitCode=0:0" in cluster.run(["scontrol", "show", "job", job_id]).stdout


def test_a_signal_to_the_agent_alone_is_forwarded_and_no_worker_restarts(start_torchrun):
    """proctrack/cgroup signals only the task. SIGUSR1 leaves the workers running."""
    user, agent = start_torchrun("--max-restarts=1 worker.py 3 2 0.5")
    agent.send_signal(signal.SIGUSR1)
    wait_for_workers(user, "notified")
    agent.terminate()
    assert agent.wait(60) == 3
    assert read_files(user, "checkpoint") == ["SIGUSR1 SIGTERM"] * 2
    assert all(pids.isdecimal() for pids in read_files(user, "starts"))


@pytest.mark.parametrize("option", ["", pytest.param("--run-path", marks=pytest.mark.long)])
def test_a_signal_to_the_process_group_is_delivered_once(start_torchrun, option):
    """proctrack/pgid signals the process group. Only with --run-path are the workers in the agent's group."""
    user, agent = start_torchrun(f"{option} worker.py 0 1.5 1.5")
    os.killpg(agent.pid, signal.SIGINT)
    assert agent.wait(60) == 0
    assert read_files(user, "checkpoint") == ["SIGINT"] * 2


@pytest.mark.long
def test_an_explicit_shutdown_timeout_applies(start_torchrun):
    user, agent = start_torchrun("--shutdown-timeout=1 worker.py 0 100 100")
    agent.terminate()
    assert agent.wait(20) == 128 + signal.SIGKILL
    assert not any(Path("/proc", pid).exists() for pid in read_files(user, "starts"))
