"""The same job script runs with a container module and with a wheel module."""

import concurrent.futures
import shutil

import pytest
import yaml

from ebtorch.lock.indexes import IndexClient
from support import OFFLINE, WORK, images, index, native, native_stack
from support.native_stack import CONTAINER, PROFILE, WHEEL

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
VARIABLE_NAMES = "RANK WORLD_SIZE LOCAL_RANK MASTER_ADDR NCCL_SOCKET_IFNAME SITE"
PRINT_VARIABLES = (
    f"import os; os.write(1, (' '.join(os.environ[name] for name in {VARIABLE_NAMES.split()}) + '\\n').encode())\n"
)
EXPECTED_LINES = ["0 3 0 n1i hsn0 ours", "1 3 1 n1i hsn0 ours", "2 3 0 n1i hsn0 ours"]
REFRAME = "tests=$CONTAINERROOT/examples/acceptance.py; reframe -C $tests -c $tests -r"
TRAIN = """
import lightning, torch, torch_scatter
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
x = torch.tensor([[1.0], [1.0]]) * (1 + torch.distributed.get_rank()) / 2
for _ in range(50):
    optimizer.zero_grad()
    (torch_scatter.scatter_max(model(x), torch.tensor([0, 0]), dim=0)[0] - 3 * x[0]).square().sum().backward()
    optimizer.step()
os.write(1, f"weight {model.module.weight.item():.1f}\\n".encode())
torch.distributed.destroy_process_group()
"""


def run_script_as_job(user, run_batch_job, modules, script):
    (user.home / "train.py").write_text(script)
    arguments = '--ntasks=3 --ntasks-per-node=2 "$CONTAINERROOT/examples/tasks.sbatch" train.py'
    status, output = run_batch_job(user, arguments, load=modules)
    assert status == "0:0", output
    return sorted(line for line in output.splitlines() if line[:1].isdigit() or line.startswith("weight"))


@pytest.mark.parametrize("module", [CONTAINER, WHEEL])
def test_both_kinds_get_the_same_ranks_and_settings(create_cluster_user, shared, run_batch_job, module):
    assert (
        run_script_as_job(create_cluster_user(native_stack.get_site(shared)), run_batch_job, module, PRINT_VARIABLES)
        == EXPECTED_LINES
    )


def test_failed_rank_ends_a_native_step_and_job_stacks_reads_a_native_job(create_cluster_user, shared):
    user = create_cluster_user(native_stack.get_site(shared))
    code = 'import os, sys, time; sys.exit(3) if os.environ["RANK"] == "1" else time.sleep(1000)'
    message = user.run_expecting_failure(
        f"srun -N2 -n2 --kill-on-bad-exit conda-python-distributed -c '{code}'", load=WHEEL
    )
    assert "task 1: Exited with exit code 3" in message
    (user.home / "stuck.py").write_text("import time\ndef stuck(): open('ready', 'w'); time.sleep(1000)\nstuck()")
    script = """
        job=$(sbatch --parsable -N1 --wrap 'srun conda-python-distributed stuck.py')
        until [[ -e ready ]]; do sleep 0.2; done; job-stacks --wait=60 $job
    """
    assert "stuck (" in user.sh(script, load=WHEEL).stdout


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_real_lightning_and_torch_scatter_train_on_both(create_cluster_user, run_batch_job, tmp_path):
    site = native.NativeSite(tmp_path / "site")
    with index.serve_directory(WORK / "wheels") as server:
        common = {
            "pytorch": "2.13.0",
            "accelerator": "cpu",
            "profile": "ours",
            "pip_index_url": IndexClient().default_url,
        }
        wheel = {"toolchain": "foss/2023a", "wheels": "torch", "arch": "x86_64", "torch_index_url": f"{server.url}/whl"}
        image = {"sources": images.get_devel_sif().name, "image_dirs": str(WORK), "copy_image": False}
        addon = {"name": "Stack", "version": "1", "pip_requirements": ["lightning==2.6.6", "torch-scatter==2.1.2"]}
        addon |= {"when": {"kind": ["container", "wheel"]}}
        builds = [common | wheel, common | image]
        addons = site.generate_from_matrix(
            yaml.dump({"profiles": {"ours": PROFILE}, "builds": builds, "addons": [addon]})
        )
        site.eb("--fetch", *site.path.glob("easyconfigs/*.eb"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: site.eb(path, "--robot=easyconfigs", prefix=OFFLINE), addons))
    user = create_cluster_user(site)
    for path in addons:
        assert run_script_as_job(user, run_batch_job, path.stem.replace("-", "/", 1), PRINT_VARIABLES + TRAIN) == [
            *EXPECTED_LINES,
            *["weight 3.0"] * 3,
        ]
    result = user.sh(f"{REFRAME} -n Doctor -n 'AllReduce.*2' -S mib=1", load=WHEEL, env={"RFM_POLL_RATE_MAX": "1"})
    assert "Ran 2/2 test case(s)" in result.stdout
    shutil.rmtree(site.path)
