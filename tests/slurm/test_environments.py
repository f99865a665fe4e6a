"""Ranks, the master address and visible GPUs, for the environment that each launcher creates."""

import os

import pytest
from easybuild.easyblocks.generic._ebtorch import startup
from easybuild.easyblocks.generic._ebtorch.distributed import ranks
from easybuild.easyblocks.generic._ebtorch.model.errors import CommandError
from hypothesis import given
from hypothesis import strategies as st

from support.launcher import get_command_environment, make_invocation, parse_environment

JOB = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=a[1-3] SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=5 SLURM_GTIDS=0"
STEP = f"{JOB} SLURM_STEP_ID=2 SLURM_STEP_NODELIST=a[2-3] SLURM_STEP_NUM_TASKS=5 SLURM_PROCID=4 SLURM_LOCALID=1"
STEP += " SLURM_GTIDS=3,4"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4"
HYDRA = "PMI_RANK=6 PMI_SIZE=8 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4"
FLUX = "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 FLUX_JOB_ID=f1"
PALS = "PALS_RANKID=6 PMIX_RANK=6 PALS_LOCAL_RANKID=2 PALS_LOCAL_SIZE=4 PALS_APID=a"
RANK_VARIABLES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]


def get_distributed_env(env, **site_settings):
    return get_command_environment("conda-python-distributed", env, **site_settings)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        pytest.param("", "0 1 0 1 127.0.0.1", id="outside a job"),
        pytest.param(JOB, "0 1 0 1 127.0.0.1", id="batch script without srun"),
        pytest.param(STEP, "4 5 1 2 a2", id="step"),
        pytest.param(f"{STEP} PMI_RANK=4 PMI_SIZE=5", "4 5 1 2 a2", id="step with pmi2"),
        pytest.param(f"{STEP} {OPEN_MPI}", "6 8 2 4 a1", id="Open MPI"),
        pytest.param(f"{STEP} {HYDRA}", "6 8 2 4 a1", id="MPICH"),
        pytest.param("PMI_RANK=1 PMI_SIZE=2 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2", "1 2 1 2 127.0.0.1", id="other PMI"),
        pytest.param(f"{OPEN_MPI} MASTER_ADDR=x", "6 8 2 4 x", id="Open MPI without Slurm"),
        pytest.param(f"{STEP} PMIX_RANK=4 PMIX_NAMESPACE=slurm.pmix.7.2", "4 5 1 2 a2", id="step with pmix"),
        pytest.param(f"{STEP} PALS_RANKID=4 PMIX_RANK=4", "4 5 1 2 a2", id="step on a Cray"),
        pytest.param(f"{PALS} WORLD_SIZE=8 MASTER_ADDR=x", "6 8 2 4 x", id="PALS"),
        pytest.param(f"{PALS} PMI_RANK=6 PMI_SIZE=8 MASTER_ADDR=x", "6 8 2 4 x", id="PALS with PMI"),
        pytest.param(f"{FLUX} FLUX_JOB_NNODES=1 FLUX_TASK_LOCAL_ID=3", "3 4 3 4 127.0.0.1", id="Flux on one node"),
        pytest.param(f"{STEP} {FLUX} MASTER_ADDR=x", "3 4 1 - x", id="Flux within Slurm"),
        pytest.param("PMIX_RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", "1 2 1 2 127.0.0.1", id="PMIx"),
        pytest.param(f"{STEP} RANK= MASTER_ADDR=", "4 5 1 2 a2", id="empty values"),
    ],
)
def test_rank_variables(env, expected):
    task_env = get_distributed_env(env)
    assert [task_env.get(name, "-") for name in RANK_VARIABLES] == expected.split()
    assert 1024 <= int(task_env["MASTER_PORT"]) < 29400


@pytest.mark.parametrize("name", [*RANK_VARIABLES, "MASTER_PORT"])
def test_user_value_takes_precedence(name):
    default_env, task_env = get_distributed_env(STEP), get_distributed_env(f"{STEP} {name}=1234")
    assert task_env == default_env | {name: "1234"}


@given(job_id=st.integers(1, 2**26))
def test_ports_of_neighbouring_jobs_and_steps_differ(job_id):
    steps = [f"SLURM_JOB_ID={job_id + offset} SLURM_STEP_ID={step}" for offset in (0, 1, 199) for step in (0, 1, 95)]
    ports = {int(get_distributed_env(f"{STEP} {step}")["MASTER_PORT"]) for step in steps}
    assert len(ports) == 9 and min(ports) >= 10000 and max(ports) < 29400


def test_site_settings_apply_only_to_multinode_steps():
    site_settings = {"master_addr_suffix": "i", "multinode_env": {"NET": "AWS Libfabric", "MINE": "site"}}
    multinode = get_distributed_env(f"{STEP} MINE=user", **site_settings)
    assert (multinode["MASTER_ADDR"], multinode["NET"], multinode["MINE"]) == ("a2i", "AWS Libfabric", "user")
    single_node = get_distributed_env(f"{STEP} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=a3", **site_settings)
    assert (single_node["MASTER_ADDR"], single_node.get("NET")) == ("a3", None)


@pytest.mark.parametrize(
    ("accelerator", "workers", "env"),
    [("cpu", "1", ""), ("xpu", "xpu", ""), ("rocm", "gpu", ""), ("cuda", "3", "PET_NPROC_PER_NODE=3")],
)
def test_torchruns_defaults(accelerator, workers, env):
    env = parse_environment(
        f"{STEP} SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_GTIDS=1 MASTER_PORT=5 {env}"
    )
    task_env = get_command_environment("conda-torchrun", env, accelerator, gpu_per_task=True)
    expected = f"PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE={workers} PET_MASTER_ADDR=a2 PET_MASTER_PORT=5"
    actual = {name: value for name, value in task_env.items() if "PET_" in name or "DEVICES" in name}
    assert actual == parse_environment(expected)


@pytest.mark.parametrize(
    ("command", "env", "expected_message"),
    [
        ("conda-python-distributed", OPEN_MPI, "Set MASTER_ADDR"),
        ("conda-python-distributed", "PMI_RANK=0 PMI_SIZE=2", "PMI_LOCAL_RANK is ''"),
        ("conda-python-distributed", f"{STEP} MASTER_PORT=http", "MASTER_PORT is 'http'"),
        ("conda-python-distributed", f"{STEP} SLURM_JOB_ID=x[$(id)]", "SLURM_JOB_ID is 'x[$(id)]'"),
        ("conda-python-distributed", f"{STEP} EBTORCH_GPU_PER_TASK=yes", "Set it to 1 or 0"),
        ("conda-python-distributed", "PMIX_RANK=0", "Set WORLD_SIZE for each task"),
        (
            "conda-python-distributed",
            f"{STEP} PMIX_RANK=0 PMIX_NAMESPACE=prterun-a2-1@1",
            "Set WORLD_SIZE for each task",
        ),
        ("conda-python-distributed", PALS, "Set WORLD_SIZE for each task"),
        ("conda-torchrun", PALS, "Set WORLD_SIZE for each task"),
        ("conda-python-distributed", FLUX, "Set LOCAL_WORLD_SIZE for each task"),
        ("conda-torchrun", STEP, "--ntasks-per-node=1"),
    ],
)
def test_invalid_environment_is_reported(command, env, expected_message):
    with pytest.raises(CommandError) as error:
        get_command_environment(command, env)
    assert error.value.status == 1 and expected_message in str(error.value)


# The task has local rank 1. In GPUS, each letter abbreviates one of these visible-devices variables.
DEVICE_VARIABLES = {
    "C": "CUDA_VISIBLE_DEVICES",
    "R": "ROCR_VISIBLE_DEVICES",
    "H": "HIP_VISIBLE_DEVICES",
    "Z": "ZE_AFFINITY_MASK",
    "O": "GPU_DEVICE_ORDINAL",
}
GPUS = [
    # accelerator, gpu_per_task, initial variables, expected variables, expected LOCAL_RANK
    ("cuda", "", "", "", 1),
    ("cuda", "", "C=0,1,2,3", "C=0,1,2,3", 1),
    ("cuda", "", "C=0", "C=0", 0),
    ("cuda", "", "C=3", "C=3", 0),
    ("cuda", "", "C=", "C=", 1),
    ("cuda", "", "C=MIG-a,MIG-b", "C=MIG-b", 0),
    ("cuda", "1", "", "C=1", 0),
    ("cuda", "1", "C=2,3", "C=3", 0),
    ("cuda", "1", "C=2", "C=2", 0),
    ("cuda", "1", "C=GPU-a1,MIG-b2", "C=MIG-b2", 0),
    ("cuda", "1", "C=", "C=", 1),
    ("cuda", "1", "C=-1", "C=-1", 1),
    ("cuda", "1", "C=NoDevFiles", "C=NoDevFiles", 1),
    ("cuda", "1", "C=2,3 LOCAL_RANK=1", "C=2,3", 1),
    ("cuda", "1", "C=2,3 EBTORCH_GPU_PER_TASK=0", "C=2,3", 1),
    ("cuda", "", "C=2,3 EBTORCH_GPU_PER_TASK=1", "C=3", 0),
    ("rocm", "", "R=4,5", "R=4,5 H=0,1", 1),
    ("rocm", "", "R=5", "R=5 H=0", 0),
    ("rocm", "", "R=5 C=5 O=5", "R=5 H=0", 0),
    ("rocm", "", "R=4,5 H=1", "R=4,5 H=1", 0),
    ("rocm", "1", "", "R=1 H=0", 0),
    ("rocm", "1", "R=4,5", "R=5 H=0", 0),
    ("rocm", "1", "R=4,5 C=4,5 O=4,5", "R=5 H=0", 0),
    ("rocm", "1", "R=4,5,6 H=2,0", "R=4,5,6 H=0", 0),
    ("rocm", "1", "H=6,7", "H=7", 0),
    ("rocm", "1", "C=6,7", "C=7", 0),
    ("rocm", "", "R=", "R=", 1),
    ("xpu", "", "Z=2,3", "Z=2,3", 1),
    ("xpu", "1", "Z=0.0,0.1", "Z=0.1", 0),
    ("cpu", "1", "C=0", "C=0", 1),
    ("ipu", "1", "", "", 1),
]


def abbreviate_device_variables(env):
    return {letter: env[name] for letter, name in DEVICE_VARIABLES.items() if name in env}


@pytest.mark.parametrize(("accelerator", "per_task", "initial", "expected", "local_rank"), GPUS)
def test_visible_devices_and_local_rank(accelerator, per_task, initial, expected, local_rank):
    env = parse_environment(STEP) | {
        DEVICE_VARIABLES.get(name, name): value for name, value in parse_environment(initial).items()
    }
    task_env = get_command_environment(
        "conda-python-distributed", env, accelerator, gpu_per_task=bool(per_task), torch="2.4"
    )
    assert abbreviate_device_variables(task_env) == parse_environment(expected)
    assert task_env["LOCAL_RANK"] == str(local_rank)


@pytest.mark.parametrize(
    ("arguments", "env", "endpoint"),
    [
        ("--rdzv-backend=c10d", "", "a2:5"),
        ("--rdzv_backend c10d", "", "a2:5"),
        ("--rdzv-backend=c10d", "PET_RDZV_ENDPOINT=mine:1", "mine:1"),
        ("--rdzv-backend=static", "", None),
    ],
)
def test_the_c10d_rendezvous_gets_an_endpoint(arguments, env, endpoint):
    env = parse_environment(
        f"{STEP} SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_GTIDS=1 MASTER_PORT=5 {env}"
    )
    assert get_command_environment(f"conda-torchrun {arguments}", env).get("PET_RDZV_ENDPOINT") == endpoint


@pytest.mark.parametrize(
    ("torch_version", "expected"), [("2.3", ""), ("2.4", "H=0,1,2"), ("2.6", "C=0,1,2"), ("2.7", "")]
)
def test_script_can_select_its_gpu_under_rocm(torch_version, expected, monkeypatch):
    env = get_command_environment(
        "python", "ROCR_VISIBLE_DEVICES=4,6,7 CUDA_VISIBLE_DEVICES=4,6,7", "rocm", torch=torch_version
    )
    assert abbreviate_device_variables(env) == parse_environment(f"R=4,6,7 {expected}")
    monkeypatch.setattr(os, "environ", env | {"CUDA_VISIBLE_DEVICES": "2"})
    startup.ImportHook().find_spec("torch")
    # HIP prefers HIP_VISIBLE_DEVICES to CUDA_VISIBLE_DEVICES.
    assert (os.environ.get("HIP_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"]) == "2"


@pytest.mark.parametrize(
    ("command", "env", "threads"),
    [
        ("conda-torchrun", "CUDA_VISIBLE_DEVICES=0,1,2,3", "1000"),
        ("conda-torchrun --nproc_per_node=2", "", "2000"),
        ("conda-torchrun", "", None),
        ("conda-torchrun", "CUDA_VISIBLE_DEVICES=0,1 OMP_NUM_THREADS=5", "5"),
        ("conda-python-distributed", f"{OPEN_MPI} MASTER_ADDR=x", "1000"),
        ("conda-python-distributed", "", "4000"),
    ],
)
def test_the_workers_of_a_pbs_job_share_its_cores(command, env, threads):
    task_env = get_command_environment(command, f"PBS_JOBID=1.x NCPUS=4000 OMP_NUM_THREADS=4000 {env}", "cuda")
    assert task_env.get("OMP_NUM_THREADS") == threads


def test_device_list_narrowed_by_a_script_is_renumbered():
    parent_env = get_command_environment("python", "ROCR_VISIBLE_DEVICES=4,6,7", "rocm", torch="2.4")
    child_env = get_command_environment("python", parent_env | {"ROCR_VISIBLE_DEVICES": "6"}, "rocm", torch="2.4")
    assert [parent_env["HIP_VISIBLE_DEVICES"], child_env["HIP_VISIBLE_DEVICES"]] == ["0,1,2", "0"]


@given(
    accelerator=st.sampled_from(["cuda", "rocm", "xpu"]),
    devices=st.lists(st.integers(0, 15), min_size=1, unique=True),
    local_id=st.integers(0, 64),
    per_task=st.booleans(),
)
def test_the_local_rank_always_names_one_of_the_given_gpus(accelerator, devices, local_id, per_task):
    variable = DEVICE_VARIABLES[{"cuda": "C", "rocm": "R", "xpu": "Z"}[accelerator]]
    env = f"{STEP} SLURM_LOCALID={local_id} {variable}={','.join(map(str, devices))}"
    task_env = get_command_environment("conda-python-distributed", env, accelerator, gpu_per_task=per_task)
    assert int(task_env[variable].split(",")[int(task_env["LOCAL_RANK"])]) == devices[local_id % len(devices)]


@pytest.mark.parametrize(
    ("command", "env", "is_multinode"),
    [
        ("python", "", False),
        ("python", "SLURM_JOB_NODELIST=a1", False),
        ("python", JOB, True),
        ("python", OPEN_MPI, True),
        ("python", HYDRA, True),
        ("python", FLUX, True),
        ("python", "WORLD_SIZE=4 LOCAL_WORLD_SIZE=4", False),
        ("torchrun --nnodes=1 --nproc_per_node 4", "", False),
        ("torchrun --nnodes 1:4", "", True),
        ("accelerate launch --num_machines 2", "", True),
        ("conda-python-distributed", f"{STEP} SLURM_STEP_NUM_TASKS=2", False),
        ("conda-python-distributed", f"{STEP} SLURM_STEP_NUM_TASKS=2 WORLD_SIZE=2", False),
        ("conda-python-distributed", f"{JOB} RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", False),
        ("conda-torchrun --nnodes=1", JOB, False),
    ],
)
def test_multinode_detection(command, env, is_multinode):
    assert ranks.spans_nodes(make_invocation(command, env)) == is_multinode


@pytest.mark.parametrize(
    ("command", "env"),
    [
        ("conda-python-distributed", "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"),
        ("conda-python-distributed", f"{JOB} RANK=1 WORLD_SIZE=2"),
        ("conda-python-distributed", f"{STEP} SLURM_STEP_NUM_TASKS=2 RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2"),
        ("conda-torchrun --nnodes=2 --node-rank=1", ""),
        ("conda-torchrun", "PET_NNODES=2 PET_NODE_RANK=1"),
    ],
)
def test_multinode_env_applies_to_ranks_that_are_set_manually(command, env):
    env = get_command_environment(command, f"{env} MASTER_ADDR=a1 MASTER_PORT=5", multinode_env={"NET": "hsn"})
    assert env["NET"] == "hsn"
