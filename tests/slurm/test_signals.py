"""Slurm's signals reach the program's handler while the image is still mounted."""

import signal

import pytest

from support import LAUNCH_MODES, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
# Counts the signals that the kernel delivers, and imports only after the first.
PROGRAM = """
import os, signal, time

def checkpoint(*_):
    time.sleep(1)
    try:
        import sqlite3
        result = "imported"
    except (ImportError, OSError):
        result = "no image"
    with open(f"checkpoint-{os.uname()[1]}", "w") as file:
        print(result, len(os.read(arrivals, 100)), file=file)
    os._exit(0)

arrivals, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
signal.signal(signal.SIGUSR1, checkpoint)
signal.signal(signal.SIGTERM, checkpoint)
with open(f"ready-{os.uname()[1]}", "w") as file:
    file.write(os.environ["SLURM_TASK_PID"])
for _ in range(10000):
    time.sleep(0.1)
"""


def signal_job(
    user, cluster, command, *, nodes=1, signal_command="scancel --signal=USR1 $job", before_signal=lambda: None
):
    """Run PROGRAM as a job, signal it, and return what its handlers wrote."""
    (user.home / "program.py").write_text(PROGRAM)
    job_id = user.sh(f"sbatch --parsable -N{nodes} -o out --wrap '{command} program.py'").stdout.strip()
    wait_until(lambda: len(list(user.home.glob("ready-*"))) == nodes)
    before_signal()
    user.sh(f"job={job_id}; {signal_command}", load=False)
    wait_until(cluster.is_idle)
    return [path.read_text().strip() for path in user.home.glob("checkpoint-*")]


@pytest.mark.parametrize(
    "command",
    [
        "srun conda-python-distributed",
        "EBTORCH_MOUNT=private srun conda-python-distributed",
        "EBTORCH_MOUNT=runtime srun conda-python-distributed",
        "srun singularity exec $SIF python",
    ],
)
def test_a_handler_runs_once_and_can_import(user, cluster, command):
    """proctrack/linuxproc signals every descendant of the step."""
    assert signal_job(user, cluster, command, nodes=2) == ["imported 1"] * 2


def test_cancelled_job_saves_a_checkpoint(user, cluster, with_each_launch_mode):
    assert signal_job(user, cluster, "srun python", signal_command="scancel $job") == ["imported 1"]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_of_the_job(user, cluster, with_each_launch_mode, signal_number):
    def signal_all():
        """Slurm tracks a job by its descendants, but a cgroup would hold all that the job has started."""
        job_processes = dict(cluster.list_processes().items() - initial_processes)
        assert {"squashfuse_ll", "python"} <= {name.rstrip("3.1") for name in job_processes.values()}, job_processes
        pids = [str(pid) for pid, name in job_processes.items() if name != "slurmstepd"]
        cluster.run(["bash", "-c", f"kill -{signal_number:d} {' '.join(pids)}"], check=False)

    initial_processes = cluster.list_processes().items()
    assert signal_job(user, cluster, "exec python", signal_command=":", before_signal=signal_all) == ["imported 1"]


@pytest.mark.parametrize(
    "command",
    ["srun conda-python-distributed", "srun singularity exec $SIF python"],
)
def test_signal_to_the_task_alone_is_delivered_once(user, cluster, command):
    """proctrack/cgroup signals only the task."""
    assert signal_job(user, cluster, command, signal_command="kill -USR1 $(cat ready-*)") == ["imported 1"]


def test_torchrun_lives_while_its_workers_handle_the_signal(create_cluster_user, installed, cluster):
    user = create_cluster_user(installed("real"), **LAUNCH_MODES["joined"])
    assert signal_job(user, cluster, "srun conda-torchrun") == ["imported 1"]


def test_batch_script_that_execs_python_gets_its_signal(user, cluster):
    assert signal_job(user, cluster, "exec python", signal_command="scancel --batch --signal=USR1 $job") == [
        "imported 1"
    ]


def test_exit_status_and_streams_of_a_task_pass_through(user):
    result = user.sh("""srun -Q python -c 'import sys; print("oh", file=sys.stderr); sys.exit(42)'""", check=False)
    assert (result.returncode, result.stderr.splitlines()[0]) == (42, "oh")
    assert user.sh("srun python -c 'import os; os.abort()'", check=False).returncode == 128 + 6
    assert user.get_output_lines("srun python -c 'print(input())'", input="typed\n") == ["typed"]
