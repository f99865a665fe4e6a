"""Slurm's commands, called in the container, run on the host."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import LAUNCH_MODES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
TEXT = st.text(st.sampled_from("ab \t\n'\"\\$`(){}[]*?;&|<>#~!,:=/-é"), max_size=12)
SUBMITIT_SCRIPT = """
import submitit

def describe_task(number):
    import os, torch
    return number * 2, os.uname()[1], submitit.JobEnvironment().global_rank, torch.__version__

executor = submitit.SlurmExecutor("logs")
executor.update_parameters(nodes=2, ntasks_per_node=1, time=5)
job = executor.submit(describe_task, 21)
print(job.results())
"""


def test_submitit(user, with_each_launch_mode, wheelhouse):
    (user.home / "submit.py").write_text(SUBMITIT_SCRIPT)
    lines = user.get_output_lines(f"pip -q install -f {wheelhouse} submitit; python submit.py")
    # submitit first warns that this cluster has no accounting.
    assert lines[-1] == str([(42, "n1", 0, "2.13.0+cpu"), (42, "n2", 1, "2.13.0+cpu")])


@settings(max_examples=3)
@given(arguments=st.lists(TEXT, max_size=15), value=TEXT)
def test_arguments_and_environment_variables_pass_unchanged(user, arguments, value):
    (user.home / "outer.py").write_text(
        "import json, os, subprocess\n"
        "argv, os.environ['NEW'] = json.loads(input())\n"
        """subprocess.run(['srun', 'bash', '-c', r'printf "%s\\0" "$NEW" "$OLD" "$@"', '-', *argv], check=True)"""
    )
    result = user.sh("python outer.py", input=json.dumps([arguments, value]), env={"OLD": value})
    assert result.stdout.split("\0")[:-1] == [value, value, *arguments]


def test_the_job_gets_the_hosts_environment_and_the_programs_changes(user):
    names = "CHANGED GONE CC RANK TRITON_CACHE_DIR _EBTORCH_INSIDE SINGULARITY_CONTAINER"
    (user.home / "job").write_text(f'#!/bin/bash\nfor name in {names}; do echo "${{!name--}}"; done; pwd')
    (user.home / "sub").mkdir()
    # The shell execs its last command.
    code = """import os; os.execlp("bash", "bash", "-c", "cd sub; unset GONE; CHANGED=new exec srun bash ../job")"""
    lines = user.get_output_lines(
        f"conda-python-distributed -c '{code}'", env={"CHANGED": "old", "GONE": "1", "CC": "hostcc"}
    )
    assert lines == ["new", "-", "hostcc", "-", "-", "-", "-", f"{user.home}/sub"]


def test_stdin_stderr_and_exit_status_pass_through(user):
    script = """start-shell -c 'echo typed | srun -Q bash -c "cat; echo oh >&2; exit 7"'"""
    result = user.sh(script, check=False)
    assert (result.returncode, result.stdout) == (7, "typed\n") and "oh\n" in result.stderr


def test_task_can_signal_its_own_job_and_then_run_another_host_command(user):
    code = """if True:
        import os, signal, subprocess, threading
        got = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: got.set())
        subprocess.run(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]])
        got.wait()
        subprocess.run(["squeue", "--noheader", "--format=%T"], check=True)
    """
    (user.home / "task.py").write_text(code)
    # In a per-command container, the signal would terminate the runtime's FUSE server.
    assert user.get_output_lines("srun python task.py", env=LAUNCH_MODES["joined"]) == ["RUNNING"]


def test_terminating_the_caller_terminates_the_host_command(user, cluster):
    user.sh(
        "start-shell -c 'srun bash -c \"touch up; sleep 1000\" & until [[ -e up ]]; do sleep 0.1; done; kill $!; wait'"
    )
    assert "srun" not in cluster.list_processes().values()


def test_a_job_from_a_torchrun_worker_gets_ranks_of_its_own(user):
    code = "import os, subprocess; os.environ.update(TORCHELASTIC_RUN_ID='a', RANK='7'); subprocess.run(sys.argv[1:])"
    print_rank = "conda-python-distributed -c 'import os; print(os.environ[\"RANK\"])'"
    assert sorted(user.get_output_lines(f'python -c "import sys; {code}" srun -n2 {print_rank}')) == ["0", "1"]
