"""Real PyTorch, through the job scripts that the module ships."""

import json
import re

import pytest

from support import build_once

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
TRAIN = """
import json, os, sys
import torch
import torch.distributed as dist

is_single_process = "RANK" not in os.environ
if not is_single_process:
    dist.init_process_group("gloo")
rank, size = (0, 1) if is_single_process else (dist.get_rank(), dist.get_world_size())
torch.manual_seed(0)
x, y = torch.randn(24, 4), torch.randn(24, 1)
# Ranks start from different weights and see different data, so only communication can make them agree.
torch.manual_seed(rank)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
trained = model if is_single_process else torch.nn.parallel.DistributedDataParallel(model)
for _ in range(20):
    model.zero_grad()
    torch.nn.functional.mse_loss(trained(x[rank::size]), y[rank::size]).backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad
with open(f"{sys.argv[1]}/{rank}-{os.uname()[1]}.json", "w") as file:
    json.dump(torch.nn.utils.parameters_to_vector(model.parameters()).tolist(), file)
if not is_single_process:
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture
def user(create_cluster_user, installed):
    user = create_cluster_user(installed("real"))
    (user.home / "train.py").write_text(TRAIN)
    return user


def read_weights(directory):
    return {path.stem: json.loads(path.read_text()) for path in directory.glob("*.json")}


@pytest.mark.parametrize(
    ("job_script", "mount_mode"), [("tasks.sbatch", "shared"), ("torchrun.sbatch --nproc_per_node=2", "private")]
)
def test_ddp_matches_a_single_process(user, run_batch_job, shared, job_script, mount_mode):
    (expected,) = read_weights(
        build_once(shared / "one-process", lambda directory: user.sh(f"python train.py {directory}"))
    ).values()
    status, output = run_batch_job(
        user, f"$CONTAINERROOT/examples/{job_script} train.py .", env={"EBTORCH_MOUNT": mount_mode}
    )
    assert status == "0:0", output
    rank_weights = read_weights(user.home)
    assert sorted(rank_weights) == ["0-n1", "1-n1", "2-n2", "3-n2"]
    assert all(values == rank_weights["0-n1"] for values in rank_weights.values())
    assert rank_weights["0-n1"] == pytest.approx(expected, abs=1e-5)


def test_all_reduce_check_runs_under_singularity_exec(user):
    check = "conda-python-distributed $CONTAINERROOT/examples/allreduce.py --mib 1 2 --rounds 2"
    output = user.sh(f"srun -N2 singularity exec $SIFPYTORCH {check}").stdout
    assert "rank 0 of 2: n1, cpu, gloo" in output and "rank 1 of 2: n2, cpu, gloo" in output
    rows = re.findall(r"(\d+) MiB +([\d.]+) ms +([\d.]+) GB/s", output)
    assert [size for size, _, _ in rows] == ["1", "2"]
    for size, milliseconds, bandwidth in rows:
        assert float(bandwidth) == pytest.approx(int(size) * 2**20 / float(milliseconds) / 1e6, rel=0.01, abs=0.001)


@pytest.mark.parametrize("job_script", ["tasks.sbatch", pytest.param("torchrun.sbatch", marks=pytest.mark.long)])
def test_job_script_without_arguments_runs_the_all_reduce_check(user, run_batch_job, job_script):
    status, output = run_batch_job(user, f"--nodes=1 --ntasks-per-node=1 $CONTAINERROOT/examples/{job_script}")
    assert status == "0:0" and "rank 0 of 1" in output and "256 MiB" in output


def test_a_failed_torchrun_worker_fails_the_job(user, run_batch_job):
    (user.home / "fail.py").write_text('import os, time; time.sleep(1000 * (os.environ["RANK"] == "0")); exit(3)')
    status, output = run_batch_job(user, "$CONTAINERROOT/examples/torchrun.sbatch fail.py")
    assert status != "0:0" and re.search(r"exitcode +: 3", output)
