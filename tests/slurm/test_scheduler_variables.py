"""Ranks under PBS, LSF and Grid Engine, for the environment that their launchers give a task on the node `here`."""

import pytest
from easybuild.easyblocks.generic._ebtorch.distributed import ranks, schedulers
from easybuild.easyblocks.generic._ebtorch.launcher.container import caches
from easybuild.easyblocks.generic._ebtorch.launcher.host import binds, programs
from easybuild.easyblocks.generic._ebtorch.model.errors import CommandError
from hypothesis import given
from hypothesis import strategies as st

from support import launcher
from support.launcher import get_command_environment, make_invocation, parse_environment

NODE_FILES = {
    "nodes": "a\nhere\n",
    "slots": "a\na\na\nhere\nhere\n",
    "long": "a.hsn.example.org\nHERE.hsn.example.org\n",
    "saved": "\ufeffa \r\n\r\nhere\r\n\r\n",
    "one": "here\nhere\n",
    "single": "here\n",
    "empty": "\n",
    "queues": "a 1 all.q@a UNDEFINED\nhere.example.org 1 all.q@here UNDEFINED\n",
    "cores": "a 2 all.q@a UNDEFINED\na 1 long.q@a UNDEFINED\nhere 2 all.q@here UNDEFINED\n",
}
PBS = "PBS_JOBID=7.server PBS_NODENUM=0 PBS_TASKNUM=1 PBS_NODEFILE=nodes"
PBSDSH = f"{PBS} PBS_NODENUM=1 PBS_TASKNUM=10000001"
TORQUE = f"{PBS} PBS_NODEFILE=slots PBS_NODENUM=1 PBS_TASKNUM=6 PBS_VNODENUM=4"
LSF = "LSB_JOBID=7 LSB_JOBINDEX=0 LSB_MCPU_HOSTS=a+3+here+2+"
GRID_ENGINE = "JOB_ID=7 SGE_TASK_ID=undefined SGE_JOB_SPOOL_DIR=/spool/a/active_jobs/7.1 PE_HOSTFILE=queues"
QRSH = f"{GRID_ENGINE} SGE_JOB_SPOOL_DIR=/spool/here/active_jobs/7.1/1.here"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
HYDRA = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
PALS = "PALS_RANKID=6 PMIX_RANK=6 PALS_LOCAL_RANKID=2 PALS_LOCAL_SIZE=4 PALS_APID=x"
JSRUN = "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=2 PMIX_RANK=3"
RANK_VARIABLES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]
MANUAL_RANKS = "RANK=4 WORLD_SIZE=5 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"


@pytest.fixture(autouse=True)
def node_files(tmp_path, monkeypatch):
    for name, text in NODE_FILES.items():
        (tmp_path / name).write_bytes(text.encode())
    monkeypatch.chdir(tmp_path)


def parse_env(text):
    """Parse NAME=VALUE pairs, where + in a value encodes a space."""
    return {name: value.replace("+", " ") for name, value in parse_environment(text).items()}


def get_distributed_env(env, **site_settings):
    return get_command_environment("conda-python-distributed", parse_env(env), **site_settings)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        *((script, "0 1 0 1 127.0.0.1") for script in (PBS, f"{PBS} PBS_VNODENUM=0", LSF, GRID_ENGINE)),
        (PBSDSH, "1 2 0 1 a"),
        ("PBS_NODEFILE=nodes PBS_NODENUM=1", "1 2 0 1 a"),
        (f"{PBSDSH} PBS_NODEFILE=saved", "1 2 0 1 a"),
        (f"{PBSDSH} PBS_NODEFILE=long", "1 2 0 1 a.hsn.example.org"),
        (f"{PBSDSH} PBS_NODEFILE=slots {MANUAL_RANKS}", "4 5 1 2 a"),
        (f"{PBSDSH} PBS_NODEFILE= {MANUAL_RANKS} MASTER_ADDR=x", "4 5 1 2 x"),
        (TORQUE, "4 5 1 2 a"),
        (f"{TORQUE} PBS_NODEFILE=one PBS_NODENUM=0 PBS_VNODENUM=0", "0 2 0 2 127.0.0.1"),
        (f"{LSF} LSF_PM_TASKID=4", "3 5 0 2 a"),
        ("LSB_JOBID=7 LSB_DJOB_HOSTFILE=slots LSF_PM_TASKID=5", "4 5 1 2 a"),
        (QRSH, "1 2 0 1 a"),
        *((f"{task} {mpi}", "3 4 1 2 a") for task in (PBSDSH, TORQUE, LSF, QRSH) for mpi in (OPEN_MPI, HYDRA)),
        (f"{PBS} PBS_NODEFILE=gone {OPEN_MPI} MASTER_ADDR=x", "3 4 1 2 x"),
        (f"{PBS} {PALS}", "6 8 2 4 a"),
        (f"{PBS} PBS_NODEFILE=slots {PALS}", "6 8 2 4 a"),
        (f"{PBS} {PALS} PALS_RANKID=5", "5 8 2 4 a"),
        (f"{PBS} {PALS} PMI_SIZE=7", "6 7 2 4 a"),
        (f"{PBS} {PALS} WORLD_SIZE=7", "6 7 2 4 a"),
        (f"{LSF} LSB_MCPU_HOSTS=launch+1+a+42+here+42 {JSRUN}", "3 4 1 2 a"),
        (f"{LSF} LSB_MCPU_HOSTS=a+1+here+1 {JSRUN}", "3 4 1 2 a"),
        (f"{PBSDSH} SLURM_JOB_ID=9 SLURM_JOB_NODELIST=s[1-2] {OPEN_MPI}", "3 4 1 2 s1"),
    ],
)
def test_rank_variables(env, expected):
    task_env = get_distributed_env(env)
    assert [task_env[name] for name in RANK_VARIABLES] == expected.split()


@pytest.mark.parametrize(
    "env",
    [
        PBSDSH,
        f"{PBSDSH} PBS_NODEFILE=slots",
        f"{TORQUE} PBS_VNODENUM=3",
        f"{LSF} LSF_PM_TASKID=2",
        f"{LSF} LSF_PM_TASKID=1",
        f"{QRSH} PE_HOSTFILE=cores",
        f"{PBS} PALS_RANKID=1 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1",
    ],
)
def test_one_torchrun_for_each_node(env):
    task_env = get_command_environment("conda-torchrun", parse_env(env))
    assert [task_env[f"PET_{name}"] for name in ("NODE_RANK", "NNODES", "MASTER_ADDR")] == ["1", "2", "a"]


@pytest.mark.parametrize(
    ("env", "expected_message"),
    [
        (f"{PBSDSH} PBS_NODEFILE=", "Copy it to a shared directory, and set PBS_NODEFILE"),
        (f"{PBS} PBS_TASKNUM=00000002 PBS_NODEFILE=", "set PBS_NODEFILE"),
        (f"{PBSDSH} PBS_NODEFILE=empty", "PBS_NODEFILE is 'empty', which gives no list of nodes on "),
        (f"{PBSDSH} PBS_NODEFILE=slots", "set RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE"),
        (f"{PBS} PBS_TASKNUM=0000000A PBS_NODEFILE=one", "a node has several slots"),
        (f"{PBSDSH} PBS_NODENUM=2", "list of nodes lacks here"),
        (f"{PBSDSH} PBS_NODENUM=-1", "PBS_NODENUM is '-1'"),
        (f"{PBS} PBS_NODEFILE=gone {OPEN_MPI}", "Or set MASTER_ADDR"),
        (f"{PBS} PBS_NODEFILE=long {OPEN_MPI} OMPI_COMM_WORLD_RANK=0", "Set MASTER_ADDR=HERE.hsn.example.org"),
        (f"{PBS} {PALS} PALS_LOCAL_SIZE=3", "Set WORLD_SIZE"),
        (f"{PBS} {PALS} PALS_LOCAL_SIZE=3 PALS_RANKID=4 PALS_LOCAL_RANKID=0", "Set WORLD_SIZE"),
        (f"{LSF} LSF_PM_TASKID=2", "LSF_PM_TASKID is 2, and that slot is not on here"),
        (f"{LSF} LSF_PM_TASKID=1 LSB_MCPU_HOSTS=a+2", "list of nodes lacks here"),
        (f"{QRSH} PE_HOSTFILE=", "set PE_HOSTFILE"),
        (f"{QRSH} PE_HOSTFILE=cores", "a node has several slots"),
    ],
)
def test_undeterminable_rank_is_an_error(env, expected_message):
    with pytest.raises(CommandError) as error:
        get_distributed_env(env)
    assert expected_message in str(error.value)


@pytest.mark.parametrize("env", [TORQUE, f"{LSF} LSF_PM_TASKID=5"])
def test_second_torchrun_on_a_node_is_an_error(env):
    with pytest.raises(CommandError, match="Start one on each node"):
        get_command_environment("conda-torchrun", parse_env(env))


@given(slot_counts=st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_blaunch_tasks_get_consecutive_ranks_and_one_master(slot_counts):
    hosts = " ".join(f"h{node} {count}" for node, count in enumerate(slot_counts))
    slots = [(f"h{node}", local_rank, count) for node, count in enumerate(slot_counts) for local_rank in range(count)]
    masters = set()
    for rank, (node, local_rank, count) in enumerate(slots):
        invocation = make_invocation(
            "conda-python-distributed", {"LSB_MCPU_HOSTS": hosts, "LSF_PM_TASKID": str(rank + 1)}, pid=rank
        )
        invocation = invocation.replace(node=node)
        rank_info = ranks.detect_rank_info(invocation)
        assert (rank_info.rank, rank_info.world_size) == (rank, len(slots))
        assert (rank_info.local_rank, rank_info.local_world_size) == (local_rank, count)
        masters.add(str(ranks.get_master_variables(launcher.make_settings(), invocation, rank_info)))
    assert len(masters) == 1


def test_rank_0_warns_when_the_world_size_is_assumed(capfd):
    env = f"{LSF} LSB_MCPU_HOSTS=here+2+a+2 LSF_PM_TASKID=1"
    for quiet_env in f"{env} LSF_PM_TASKID=2", f"{env} WORLD_SIZE=2", f"{env} {OPEN_MPI} OMPI_COMM_WORLD_RANK=0":
        get_distributed_env(quiet_env)
    assert capfd.readouterr().err == ""
    get_distributed_env(env)
    assert "with 4 tasks. If it has fewer, set WORLD_SIZE" in capfd.readouterr().err


@pytest.mark.parametrize(
    "env", [f"{PBS} PBS_NODEFILE=single PBS_TASKNUM=00000003", f"{LSF} LSB_MCPU_HOSTS=here+1 LSF_PM_TASKID=1"]
)
def test_task_in_a_single_slot_job_warns_that_it_trains_alone(env, capfd):
    assert get_distributed_env(env)["WORLD_SIZE"] == "1"
    assert "trains alone. If it is one of several, set RANK" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("env", "other_job"),
    [
        (PBSDSH, "PBS_JOBID=7[1].server"),
        (f"{LSF} LSF_PM_TASKID=4", "LSB_JOBINDEX=1"),
        (QRSH, "SGE_TASK_ID=2"),
        (f"{GRID_ENGINE} {OPEN_MPI}", "JOB_ID=8"),
    ],
)
def test_each_job_has_its_own_port_and_its_own_copy_of_a_cache_archive(env, other_job, tmp_path):
    def get_port_and_cache(env):
        invocation = make_invocation(
            env=parse_env(f"{env} EBTORCH_NODE_DIR={tmp_path} EBTORCH_CACHE_ARCHIVE={tmp_path}/none.zip")
        )
        caches.set_cache_variables(launcher.make_settings(), invocation, invocation.env)
        return {get_distributed_env(env)["MASTER_PORT"], invocation.env["EBTORCH_CACHE_DIR"]}

    assert get_port_and_cache(env) == get_port_and_cache(env)
    assert not get_port_and_cache(env) & get_port_and_cache(f"{env} {other_job}")


def test_master_addr_suffix_replaces_the_domain():
    task_env = get_distributed_env(f"{PBSDSH} PBS_NODEFILE=long", master_addr_suffix="i", multinode_env={"NET": "hsn"})
    assert (task_env["MASTER_ADDR"], task_env["NET"]) == ("ai", "hsn")


@pytest.mark.parametrize(
    ("env", "is_multinode"),
    [
        *((job, True) for job in (PBS, LSF, GRID_ENGINE)),
        (f"{PBS} PBS_NODEFILE=one", False),
        (f"{LSF} LSB_MCPU_HOSTS=here+8", False),
        (f"{GRID_ENGINE} PE_HOSTFILE=", False),
        (f"{PBS} PBS_NODEFILE=gone", True),
        (f"{PBS} PBS_NODEFILE= PBS_TASKNUM=00000002", True),
    ],
)
def test_multinode_detection(env, is_multinode):
    assert ranks.spans_nodes(make_invocation("python", parse_env(env))) == is_multinode


def test_job_id_alone_does_not_indicate_grid_engine():
    assert not schedulers.is_on_job_node(parse_environment("JOB_ID=7"))
    assert schedulers.is_on_job_node(parse_environment(GRID_ENGINE))


def test_the_node_file_is_bound_even_without_automatic_binds():
    assert "/var/spool/aux/7" in binds.list_essential_paths(
        launcher.make_settings(), make_invocation(env=f"{PBS} PBS_NODEFILE=/var/spool/aux/7"), launcher.make_layers()
    )


@pytest.mark.parametrize("names", ["qstat qsub pbsdsh", "bjobs blaunch bsub", "qrsh qsub"])
def test_scheduler_commands_take_precedence_over_the_images(names, tmp_path):
    for name in names.split():
        (tmp_path / name).touch(0o755)
    first_on_path = programs.select_programs(launcher.make_settings(), make_invocation(env=f"PATH={tmp_path}"))[0][
        "first"
    ]
    assert sorted(first_on_path) == sorted([*names.split(), "apptainer", "singularity"])
