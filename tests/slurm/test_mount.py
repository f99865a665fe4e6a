"""The number and lifetime of containers. The cluster's user fixture checks that no process outlives a job."""

from collections import Counter

import pytest

from support import LAUNCH_MODES, helpers, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
WAITING_PROGRAM = """
import os, sys, time
open(f"{sys.argv[1]}-{os.getpid()}", "w").close()
while not os.path.exists(f"end-{sys.argv[1]}"):
    time.sleep(0.1)
import torch.late
"""


def count_mounts(cluster):
    return Counter(cluster.list_processes().values())["squashfuse_ll"]


@pytest.mark.parametrize(("mount_mode", "first_step_mounts"), [("", 2), ("private", 4)])
def test_a_mount_serves_one_step_on_one_node_and_ends_with_it(user, cluster, mount_mode, first_step_mounts):
    (user.home / "wait.py").write_text(WAITING_PROGRAM)
    steps = "srun -n4 python wait.py a & srun --overlap -N1 -n1 python wait.py b && wait $! && touch done; sleep 1000"
    user.sh(f"sbatch -N2 --ntasks-per-node=2 --wrap '{steps}'", env={"EBTORCH_MOUNT": mount_mode})
    wait_until(lambda: len(list(user.home.glob("[ab]-*"))) == 5)
    assert count_mounts(cluster) == first_step_mounts + 1
    (user.home / "end-a").touch()
    wait_until(lambda: count_mounts(cluster) == 1)
    (user.home / "end-b").touch()
    wait_until(lambda: count_mounts(cluster) == 0 and (user.home / "done").exists())


def test_killed_job_leaks_no_process(user, cluster, with_each_launch_mode):
    (user.home / "wait.py").write_text(WAITING_PROGRAM)
    job_id = user.sh("sbatch --parsable --wrap 'python wait.py a & srun python wait.py a'").stdout
    wait_until(lambda: len(list(user.home.glob("a-*"))) == 2)
    assert count_mounts(cluster) == 2
    user.sh(f"scancel --full --signal=KILL {job_id}")
    wait_until(lambda: count_mounts(cluster) == 0)
    wait_until(lambda: not helpers.find_processes(user))


def test_no_helper_outlives_its_task_while_the_step_continues(user, cluster):
    """`srun --wait-for-children` would wait for it. A second task, which starts no container, keeps the step alive."""
    task = "((SLURM_PROCID)) || exec python -c pass; until [[ -e end ]]; do sleep 0.1; done"
    (user.home / "task").write_text(f'((SLURM_PROCID)) || python -c \'open("ran", "w")\'; {task}')
    user.sh("sbatch -N1 -n2 --wrap 'srun bash task'")
    wait_until(lambda: (user.home / "ran").exists())
    wait_until(lambda: not helpers.find_processes(user, "ebtorch") and count_mounts(cluster) == 0, 20)
    assert not cluster.is_idle()
    (user.home / "end").touch()


@pytest.mark.parametrize("launch_mode", LAUNCH_MODES)
def test_python_is_the_task_or_its_descendant_for_slurm_accounting(user, launch_mode):
    (user.home / "probe.py").write_text("""if True:
        import os
        pid = os.getpid()
        while pid > 1 and pid != int(os.environ["SLURM_TASK_PID"]):
            pid = int(open(f"/proc/{pid}/stat").read().rpartition(") ")[2].split()[1])
        print(pid > 1)
    """)
    assert user.get_output_lines("srun python probe.py", env=LAUNCH_MODES[launch_mode]) == ["True"]


@pytest.mark.parametrize(
    ("mount_mode", "namespace_count", "expected_cma"), [("", 1, "-"), ("private", 2, "0"), ("runtime", 2, "0")]
)
def test_cross_memory_attach_is_disabled_unless_ranks_share_a_user_namespace(
    user, mount_mode, namespace_count, expected_cma
):
    # All ranks are alive at once, so no namespace's number is used twice.
    code = """if True:
        import os, time
        open("rank-" + os.environ["SLURM_PROCID"], "w").close()
        while not os.path.exists("rank-0") or not os.path.exists("rank-1"): time.sleep(0.1)
        os.write(1, f"{os.readlink('/proc/self/ns/user')} {os.getenv('MPIR_CVAR_CH4_CMA_ENABLE', '-')}\\n".encode())
    """
    (user.home / "probe.py").write_text(code)
    lines = user.get_output_lines("srun --mpi=pmi2 -N1 -n2 python probe.py", env={"EBTORCH_MOUNT": mount_mode})
    namespaces, cma_values = map(set, zip(*map(str.split, lines), strict=True))
    assert (len(namespaces), cma_values) == (namespace_count, {expected_cma})
