"""The job scripts for Horovod and Ray, with the real packages on two nodes."""

import re

import pytest

from support import pypi
from support.cluster import NO_CROSS_MEMORY_ENV

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("slurm"), pytest.mark.timeout(2400)]
HOROVOD = """
channels: [conda-forge]
dependencies: [python=3.9, horovod=0.28.1, pytorch=2.1.2=cpu*, numpy<2]
"""
RAY = "ray==2.60.0"


def test_horovod_averages_gradients(site, create_cluster_user, run_batch_job):
    (site.path / "environment.yml").write_text(HOROVOD)
    user = create_cluster_user(
        site.install("bare", version="2.1.2", conda_env="environment.yml", copy_image=False), **NO_CROSS_MEMORY_ENV
    )
    status, output = run_batch_job(user, "$CONTAINERROOT/examples/horovod.sbatch")
    expected = [f"rank {rank} of 4: n{1 + rank // 2}, weight 2.5" for rank in range(4)]
    assert (status, sorted(re.findall("rank .*", output))) == ("0:0", expected), output

    status, output = run_batch_job(user, "$CONTAINERROOT/examples/horovod.sbatch", env={"SLURM_MPI_TYPE": "none"})
    assert status != "0:0" and "weight" not in output, output


def test_ray_computes_on_both_nodes(installed, create_cluster_user, run_batch_job, cluster):
    user = create_cluster_user(installed("real"))
    # The paths of Ray's sockets must be short.
    user.env["EBTORCH_NODE_DIR"] = str(cluster.directory)
    status, output = run_batch_job(user, "$CONTAINERROOT/examples/ray.sbatch")
    assert status != "0:0" and "No module named 'ray'" in output, output

    user.sh(f"pip -q install -f {pypi.download_wheels(RAY)} ray")
    status, output = run_batch_job(user, "$CONTAINERROOT/examples/ray.sbatch")
    assert status == "0:0" and f"sum {sum(range(2000))} from n1 n2\n" in output, output
