"""The environment that tasks get from srun and mpirun on a real cluster."""

import re
from pathlib import Path

import pytest

from support import LAUNCH_MODES, build_once, stack, wheels
from support.cluster import NO_CROSS_MEMORY_ENV
from support.sites import Site

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
RANK_VARIABLES = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR"


def format_print_args(names):
    """Return Python arguments that print the host name and the environment variables `names` in one write."""
    values = f'[os.uname()[1], *(os.environ.get(name, "-") for name in "{names}".split())]'
    return f"""-c 'import os; os.write(1, (" ".join({values}) + "\\n").encode())'"""


@pytest.fixture
def site_user(create_cluster_user, shared):
    """A user at a site with a profile, whose image has a fake ROCm torch and the oldest Python."""
    profile = {"gpu_per_task": True, "master_addr_suffix": "i", "multinode_env": {"NCCL_SOCKET_IFNAME": "hsn0"}}
    profile["modextravars"] = {"EBTORCH_SRUN_OPTIONS": "--label --unbuffered", "EBTORCH_CPU_BIND": "none"}
    return create_cluster_user(
        Site(build_once(shared / "site-profile", lambda path: Site(path).install("conda", **profile)))
    )


@pytest.mark.parametrize("command_prefix", ["", "singularity exec $SIFPYTORCH"], ids=["host command", "LUMI's form"])
def test_ranks_of_unevenly_distributed_tasks(user, command_prefix):
    lines = user.get_output_lines(
        f"srun -N2 -n3 {command_prefix} conda-python-distributed {format_print_args(RANK_VARIABLES)}"
    )
    assert sorted(lines) == ["n1 0 3 0 2 n1", "n1 1 3 1 2 n1", "n2 2 3 0 1 n1"]


def test_the_master_is_the_steps_first_node_and_ports_differ(user):
    step = f"srun -N1 -n1 -r1 conda-python-distributed {format_print_args('MASTER_ADDR MASTER_PORT')}"
    (user.home / "job").write_text(f"{step}; {step}")
    lines = [line.split() for line in user.get_output_lines("salloc -N2 bash job & salloc -N2 bash job; wait")]
    assert [line[:2] for line in lines] == [["n2", "n2"]] * 4
    ports = {int(line[2]) for line in lines}
    assert len(ports) == 4
    assert max(ports) < int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])


def test_a_batch_script_is_one_process_even_when_a_step_submitted_it(user):
    (user.home / "job").write_text(f"#!/bin/bash\nconda-python-distributed {format_print_args(RANK_VARIABLES)}")
    submit_command = "[[ $SLURM_PROCID == 1 ]] || sbatch -Q --wait -N1 -n2 -w n2 -o out job"
    assert user.get_output_lines(f"srun -N1 -n2 -w n1 bash -c '{submit_command}'; cat out") == ["n2 0 1 0 1 127.0.0.1"]


def test_arbitrary_task_distribution_requires_master_addr(user):
    step = f"srun -n2 -m arbitrary -w n2,n1 conda-python-distributed {format_print_args('RANK MASTER_ADDR')}"
    # srun kills the waiting rank 1 and drops its unread output. The delay on stderr simulates a busy node.
    (user.home / "task").write_text("""
        exec 2> >(read -r line; sleep 0.5; echo "$line" >&2)
        exec conda-python-distributed -c 'import time; time.sleep(1000)'""")
    message = user.run_expecting_failure("srun -K -n2 -m arbitrary -w n2,n1 bash task")
    assert "Set MASTER_ADDR=n2 for this step" in message
    assert sorted(user.get_output_lines(f"MASTER_ADDR=n2 {step}")) == ["n1 1 n2", "n2 0 n2"]


@pytest.mark.parametrize("launcher", ["", "EBTORCH_MOUNT=runtime", "singularity"])
def test_a_rank_finishes_its_checkpoint_after_another_has_failed(user, launcher):
    (user.home / "train.py").write_text("""if True:
        import os, sys, time
        if os.environ["RANK"] == "0":
            time.sleep(4)
            open("checkpoint", "w").write("complete")
        sys.exit(3)""")
    command = "srun -N2 -n2 singularity exec $SIF" if launcher == "singularity" else f"{launcher} srun -N2 -n2"
    result = user.sh(f"{command} conda-python-distributed train.py", check=False)
    assert (result.returncode, (user.home / "checkpoint").read_text()) == (3, "complete")


def test_the_job_script_ends_the_step_when_a_rank_fails(user, run_batch_job):
    code = 'import os, sys, time; sys.exit(3) if os.environ["RANK"] == "1" else time.sleep(1000)'
    status, output = run_batch_job(user, f"--ntasks-per-node=1 $CONTAINERROOT/examples/tasks.sbatch -c '{code}'")
    assert status != "0:0" and "task 1: Exited with exit code 3" in output


def test_a_failed_command_kills_neither_other_tasks_nor_its_own_shell(user):
    (user.home / "task.py").write_text("""if True:
        import os, sys, time
        if os.environ["SLURM_PROCID"] == "0":
            sys.exit(1)
        time.sleep(4)
        print(sys.argv[1])""")
    script = """
        srun -n2 python task.py python &
        srun -n2 --kill-on-bad-exit=0 conda-python-distributed task.py option &
        WORLD_SIZE=1 RANK=0 srun -n2 conda-python-distributed task.py sweep &
        srun -n2 bash -c 'conda-python-distributed task.py first || { sleep 3; echo fallback; }' &
        srun -n2 bash -c 'conda-python-distributed typo.py; sleep 3; echo shell' &
        wait; echo ${SLURM_KILL_BAD_EXIT-unset}
    """
    expected = ["fallback", "first", "option", "python", "shell", "shell", "sweep", "unset"]
    assert sorted(user.get_output_lines(script)) == expected


def test_a_rank_is_the_process_that_slurm_started(user):
    code = 'import os; print(os.getpid() == int(os.environ["SLURM_TASK_PID"]))'
    assert (
        user.get_output_lines(f"srun -N2 -n2 conda-python-distributed -c '{code}'", env=LAUNCH_MODES["joined"])
        == ["True"] * 2
    )


def test_job_with_export_none_keeps_the_modules_that_its_script_loads(create_cluster_user, shared, run_batch_job):
    user = create_cluster_user(stack.get_site(shared))
    script = f"""#!/bin/bash
        source {user.site.init}; module use {user.site.path}/modules/all; export EBTORCH_USER_DIR=$PWD/mine
        module load Dnn Blas; srun $(which python) -c '{stack.PRINT_IMPORTABLE}; import site; print(site.USER_BASE)'
        module unload Dnn; srun $(which python) -c '{stack.PRINT_IMPORTABLE}'
    """
    (user.home / "job").write_text(script)
    expected = f"blas dnn.\n{user.home}/mine/PyTorch/2.13.0\nblas.\n"
    assert run_batch_job(user, "--export=NONE job") == ("0:0", expected)


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_ranks_under_mpirun(user, wheelhouse, mpi):
    options = "--allow-run-as-root --bind-to none" if mpi == "openmpi" else ""
    arguments = format_print_args(f"{RANK_VARIABLES} MASTER_PORT")
    command = f"{wheelhouse}/{mpi}/bin/mpirun {options} -n 3 conda-python-distributed {arguments}"
    (user.home / "job").write_text(f"{command} >first; {command} >second")
    user.sh("salloc -N2 -n3 bash job")
    ports = []
    for name in "first", "second":
        lines = sorted(line.rsplit(" ", 1) for line in (user.home / name).read_text().splitlines())
        assert [rank_info for rank_info, _ in lines] == ["n1 0 3 0 2 n1", "n1 1 3 1 2 n1", "n2 2 3 0 1 n1"]
        ports += {port for _, port in lines}
    assert len(ports) == len(set(ports)) == 2


def test_mpi4py_under_pmi2(user, with_each_launch_mode, wheelhouse):
    code = """if True:
        import array, os
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        # Large enough to exceed MPI's limit for short messages.
        data = array.array("q", [world.rank + 1]) * 2**18
        world.Allreduce(MPI.IN_PLACE, data)
        os.write(1, f"{world.rank} {os.environ['RANK']} {set(data)}\\n".encode())
    """
    (user.home / "sum.py").write_text(code)
    user.sh(f"pip -q install -f {wheelhouse} mpi4py mpich")
    for nodes, env in (1, {}), (2, NO_CROSS_MEMORY_ENV):
        lines = user.get_output_lines(f"srun -N{nodes} --mpi=pmi2 -n3 conda-python-distributed sum.py", env=env)
        assert sorted(lines) == ["0 0 {6}", "1 1 {6}", "2 2 {6}"]


def test_gpus_allocated_by_slurm_are_visible(site_user):
    arguments = format_print_args("SLURM_LOCALID LOCAL_RANK ROCR_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES")
    step = f"conda-python-distributed {arguments}"

    def run_tasks(option, **env):
        return sorted(site_user.get_output_lines(f"srun -w n1 -n2 {option} {step}", env=env))

    assert run_tasks("--gpus=2", EBTORCH_GPU_PER_TASK="0") == ["n1 0 0 0,1 -", "n1 1 1 0,1 -"]
    one_gpu_per_task = ["n1 0 0 0 -", "n1 1 0 1 -"]
    assert run_tasks("--gpus-per-task=1", EBTORCH_GPU_PER_TASK="0") == run_tasks("--gpus=2") == one_gpu_per_task


def test_the_job_script_applies_the_sites_profile(site_user, run_batch_job):
    names = "MASTER_ADDR NCCL_SOCKET_IFNAME SLURM_CPU_BIND_TYPE"
    _, output = run_batch_job(
        site_user, f"--ntasks-per-node=1 $CONTAINERROOT/examples/tasks.sbatch {format_print_args(names)}"
    )
    lines = [line for line in output.splitlines() if not line.startswith("srun: ")]
    assert sorted(lines) == ["0: n1 n1i hsn0 none", "1: n2 n1i hsn0 none"]


def test_the_job_script_runs_without_a_cpu_binding_that_slurm_refuses(user, run_batch_job):
    """This cluster does not enforce CPU masks, so the test uses a value that srun cannot parse."""
    arguments = f"--ntasks-per-node=1 $CONTAINERROOT/examples/tasks.sbatch {format_print_args('RANK')}"
    status, output = run_batch_job(user, arguments, env={"EBTORCH_CPU_BIND": "invalid"})
    assert status == "0:0" and "srun refuses EBTORCH_CPU_BIND=invalid" in output
    assert sorted(output.splitlines()[-2:]) == ["n1 0", "n2 1"]


def test_a_warm_cache_reaches_a_later_job_on_another_node(site_user):
    database = 'os.environ["MIOPEN_USER_DB_PATH"] + "/kernels.ukdb"'
    script = f"""
        export EBTORCH_CACHE_ARCHIVE=$PWD/warm.zip
        echo 'import os; open({database}, "w").write("warm")' >compile.py
        salloc -w n1 bash -c 'srun python compile.py && srun save-caches'
        srun -w n2 python -c 'import os; print(os.path.realpath({database}), open({database}).read())'
    """
    (line,) = site_user.get_output_lines(script)
    assert re.fullmatch(rf"{site_user.env['EBTORCH_NODE_DIR']}/ebtorch-\d+-n2/\S+ warm", line)


def test_the_sites_network_settings_reach_every_command(site_user):
    arguments = format_print_args("NCCL_SOCKET_IFNAME")
    script = f"srun -N2 python {arguments}; srun -N1 -w n1 python {arguments}"
    assert sorted(site_user.get_output_lines(script)) == ["n1 -", "n1 hsn0", "n2 hsn0"]


def test_a_python_script_is_a_job_script(user, run_batch_job):
    """Slurm runs its own copy of the script, from its spool directory."""
    (user.home / "job.py").write_text("#!/usr/bin/env python\nimport torch\nprint(__file__)\n")
    status, output = run_batch_job(user, "job.py")
    assert status == "0:0" and output.startswith("/var/spool/"), output


def test_newest_lumi_image_runs_as_its_guide_describes(create_cluster_user, installed):
    user = create_cluster_user(installed("lumi-venv"))
    code = 'import os, torch; print(torch.__version__, os.getenv("FI_HMEM_DISABLE_P2P"))'
    (user.home / "guide.py").write_text(code)
    script = """
        srun -N1 singularity run $SIF python guide.py
        srun -N1 singularity run "$SIF" bash -c 'export RANK=$SLURM_PROCID && python -u guide.py'
        srun -N1 python guide.py
    """
    assert user.get_output_lines(script) == ["2.10.0+rocm7.0 1"] * 3
    # Its venv is on PYTHONPATH too.
    wheels.write_wheel(user.home / "wheels", "numpy", "2.0")
    assert user.get_output_lines("pip -q install numpy==2.0; python -c 'import numpy; print(numpy.__version__)'") == [
        "2.0"
    ]


def test_get_master_needs_no_container_and_works_in_one(user):
    script = """
        EBTORCH_DEBUG=1 get-master 'r[1-2]n[01-04]'
        srun -N2 singularity --silent exec $SIF bash -c '/runscripts/get-master "$SLURM_NODELIST"'
    """
    assert user.sh(script).output == "r1n01\nn1\nn1\n"
    assert "Usage: get-master" in user.run_expecting_failure("get-master")
