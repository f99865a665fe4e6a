"""job-stacks on a real hung all-reduce."""

import pytest

from support import pypi, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
HUNG_ALL_REDUCE = """
import os, pathlib, time, torch, torch.distributed as dist

def load_batch():
    while not os.path.exists("go"):
        time.sleep(0.1)

dist.init_process_group("gloo")
total = torch.tensor(10 ** dist.get_rank())
pathlib.Path(f"ready-{dist.get_rank()}").touch()
if dist.get_rank() == 2:
    load_batch()
dist.all_reduce(total)
pathlib.Path(f"sum-{dist.get_rank()}").write_text(str(int(total)))
dist.barrier()
dist.destroy_process_group()
"""
IDLE_PROGRAM = """
import os, pathlib, time
def idle():
    pathlib.Path("ready-" + os.environ.get("SLURM_PROCID", "0")).write_text(str(os.getpid()))
    while not os.path.exists("go"): time.sleep(0.1)
idle()
"""


def start_job(user, cluster, command, rank_count, options="-N2"):
    """Start an exclusive job with no module loaded, wait until its ranks are ready, and return its ID."""
    script = f"sbatch --parsable -o out --exclusive --mem=0 {options} --wrap 'srun {command}'"
    job_id = user.sh(script, load=False).stdout.strip()
    wait_until(lambda: len(list(user.home.glob("ready-*"))) == rank_count, 300)
    return job_id


def finish_job(user, cluster, job_id):
    (user.home / "go").touch()
    wait_until(lambda: "JobState=COMPLETED" in cluster.run(["scontrol", "show", "job", job_id]).stdout, 120, 0.3)


def parse_stack_groups(output):
    """Return the heading and the innermost function of each group in the output of job-stacks."""
    blocks = [block.splitlines() for block in output.strip().split("\n\n")]
    return [(lines[0], lines[-1].split()[0]) for lines in blocks]


def test_three_ranks_wait_in_the_all_reduce_for_one_that_sleeps(create_cluster_user, installed, cluster):
    user = create_cluster_user(installed("real"))
    (user.home / "train.py").write_text(HUNG_ALL_REDUCE)
    job_id = start_job(
        user, cluster, f"{user.root}/runscripts/conda-python-distributed train.py", 4, "-N2 --ntasks-per-node=2"
    )
    expected = [("3 ranks (0-1,3) on n1, n2", "all_reduce"), ("1 rank (2) on n2", "load_batch")]
    # The environment variables of the caller's own job must be ignored.
    other_job_env = {
        "SLURM_JOB_ID": "99999",
        "SLURM_NTASKS": "64",
        "SLURM_CPU_BIND": "map_cpu:999",
        "SRUN_CPUS_PER_TASK": "99",
    }
    wait_until(
        lambda: parse_stack_groups(user.sh(f"job-stacks --wait=60 {job_id}", env=other_job_env).stdout) == expected
    )

    user.sh(f"pip -q install -f {pypi.download_wheels('py-spy')} py-spy")
    assert parse_stack_groups(user.sh(f"{user.root}/bin/job-stacks --wait=60 {job_id}", load=False).stdout) == expected
    native_output = user.sh(f"job-stacks --wait=120 --native {job_id}").stdout
    assert "libtorch_cpu.so" in native_output
    finish_job(user, cluster, job_id)
    assert [path.read_text() for path in user.home.glob("sum-*")] == ["1111"] * 4
    # torch itself warns that the cluster has no DNS.
    assert [line for line in (user.home / "out").read_text().splitlines() if "[c10d]" not in line] == []


def test_unresponsive_node_is_reported_and_the_job_continues(user, cluster):
    (user.home / "idle.py").write_text(IDLE_PROGRAM)
    job_id = start_job(user, cluster, f"{user.root}/bin/python idle.py", 2)
    slurmd_pid = (cluster.directory / "n1.pid").read_text().strip()
    cluster.run(["bash", "-c", f"kill -STOP {slurmd_pid}"])
    try:
        result = user.sh(f"job-stacks --wait=5 {job_id}", check=False)
    finally:
        cluster.run(["bash", "-c", f"kill -CONT {slurmd_pid}"])
    assert result.returncode == 1 and "no full answer from n1." in result.stderr
    assert parse_stack_groups(result.stdout) == [("1 rank (1) on n2", "idle")]
    finish_job(user, cluster, job_id)


def test_without_a_job_id_the_local_python_processes_are_shown(user, with_each_launch_mode):
    (user.home / "idle.py").write_text(IDLE_PROGRAM)
    script = """
        python idle.py &
        until [[ -s ready-0 ]]; do sleep 0.1; done
        start-shell -c 'job-stacks --wait=60'
        touch go; wait"""
    output = user.sh(script).stdout
    assert parse_stack_groups(output) == [("1 other process on login", "idle")]
    assert f"pid {(user.home / 'ready-0').read_text()}: python idle.py" in output


def test_missing_stacks_are_explained(user, cluster):
    held_job = user.sh("sbatch --parsable --hold --wrap true").stdout.strip()
    assert f"job {held_job} is pending" in user.run_expecting_failure(f"job-stacks {held_job}")
    assert "cannot find job 99999" in user.run_expecting_failure("job-stacks 99999")
    assert "run job-stacks alone on each node" in user.run_expecting_failure("job-stacks 7.server")
    assert "you run no Python on login" in user.run_expecting_failure("job-stacks")
