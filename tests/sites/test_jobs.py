"""Jobs under Slurm with cgroups, with each runtime."""

import json
import re

import pytest

from sites import node, software
from support import wait_until


def run_two_ranks(user, script):
    first, second = json.loads(user.sh(script).stdout)
    assert [first["rank"], second["rank"]] == ["0 of 2", "1 of 2"]
    assert first["torch"] == second["torch"] == user.installation.torch_version
    return first, second


def test_a_steps_containers_end_with_it(alice, runtime):
    software.end_sessions()
    first, second = run_two_ranks(alice, "srun --ntasks=2 conda-python-distributed $JOBS/ranks.py")
    assert (first["namespaces"] == second["namespaces"]) == (runtime == "unprivileged")
    assert re.search(r"/job_\d+/step_0/user/task_0$", first["cgroup"])
    assert second["cgroup"] == first["cgroup"].replace("task_0", "task_1")
    assert first["no_new_privs"] and second["no_new_privs"]
    wait_until(lambda: not software.find_leaked_resources(), 30)
    node.sh("test ! -e ~alice/.apptainer/instances")


def test_the_script_with_a_task_for_each_gpu(alice):
    run_two_ranks(alice, "submit $CONTAINERROOT/examples/tasks.sbatch $JOBS/ranks.py; finish")


def test_the_script_with_torchrun(alice):
    script = "PYTHONPATH=$JOBS/stub submit $CONTAINERROOT/examples/torchrun.sbatch train.py; finish"
    assert alice.get_output_lines(script) == ["0 of 1 at node train.py"]


def test_ranks_start_under_singularity_exec(alice):
    run_two_ranks(alice, "cp $JOBS/ranks.py .; srun --ntasks=2 singularity exec $SIF conda-python-distributed ranks.py")


def test_a_python_batch_script_runs_and_can_call_slurm(alice):
    path, *rest = alice.sh("submit $JOBS/submit.py; finish").stdout.split()
    assert path.startswith("/var/spool/slurmd/")
    assert rest == [alice.installation.torch_version, "second"]


def test_job_stacks_reads_a_job_whose_signal_handler_then_runs_once_and_can_import(alice):
    script = """
        submit --ntasks=2 --wrap "srun python $JOBS/checkpoint.py"
        await ready-0 ready-1
        job-stacks --wait=300 $job >stacks
        scancel --signal=USR1 $job
        finish; cat saved-0 saved-1 stacks"""
    lines = alice.get_output_lines(script)
    assert lines[:3] == ["sqlite3 late 1", "sqlite3 late 1", "2 ranks (0-1) on node"]
    assert lines[-1].strip().startswith(f"<module> ({software.JOBS_DIRECTORY}/checkpoint.py:")


@pytest.mark.parametrize("tracker", ["linuxproc", "pgid", "cgroup"])
def test_a_cancelled_job_saves_once_and_a_background_program_finishes(alice, tracker):
    software.use_process_tracker(tracker)
    script = """
        submit --wrap "srun python $JOBS/checkpoint.py"
        await ready-0; scancel $job
        while is_queued; do sleep 3; done; cat saved-0
        submit --wrap "python $JOBS/background.py; timeout 300 sh -c 'until test -e late; do sleep 1; done'"
        finish; cat late"""
    assert alice.get_output_lines(script) == ["sqlite3 late 1", "parent", "late"]
