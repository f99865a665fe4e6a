"""The ReFrame tests that every installation ships."""

import json
import runpy

import pytest

from support import REPO, WORK, images

REFRAME = "tests=$CONTAINERROOT/examples/acceptance.py; reframe -C $tests -c $tests -r --report-file=report.json"
# Without these, torch first compiles a probe for each CPU instruction set, and a precompiled header.
FAST_COMPILE_ENV = {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}


def run_reframe(user, arguments, **env):
    result = user.sh(f"{REFRAME} {arguments}", check=False, env={"RFM_POLL_RATE_MAX": "1", **env})
    assert (user.home / "report.json").exists(), result.output
    cases = json.loads((user.home / "report.json").read_text())["runs"][0]["testcases"]
    return result, {case["display_name"]: case for case in cases}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_working_module_passes_on_two_nodes(create_cluster_user, site):
    site.install(None, sources=[images.get_devel_sif().name], image_dirs=[str(WORK)], copy_image=False)
    result, cases = run_reframe(create_cluster_user(site), "-S mib=1 --performance-report", **FAST_COMPILE_ENV)
    assert result.returncode == 0 and [case["result"] for case in cases.values()] == ["pass"] * 5, result.output
    multinode_case = cases["AllReduce %nodes=2"]
    assert "".join(multinode_case["job_nodelist"]) == "n[1-2]" and multinode_case["transport"] == "TCP (gloo)"
    assert [value[0] > 0 for value in multinode_case["perfvalues"].values()] == [True]


@pytest.mark.slow
def test_broken_modules_fail(create_cluster_user, installed):
    """The first is a CUDA build on nodes whose GPUs do not work. In the second, torch does not import."""
    result, cases = run_reframe(create_cluster_user(installed("venv")), "-n 'Compute.*train' -S gpus_per_node=2")
    assert result.returncode == 1 and "this cuda build ran on the CPU" in cases["Compute %work=train"]["fail_reason"]

    user = create_cluster_user(installed("system"))
    (user.home / "torch.py").write_text("raise ImportError('libtorch_cpu.so: cannot open shared object file')")
    result, cases = run_reframe(user, "-n Doctor -n 'AllReduce.*2'", PYTHONPATH=str(user.home))
    assert result.returncode == 1 and [case["result"] for case in cases.values()] == ["fail"] * 2
    assert "libtorch_cpu.so" in cases["Doctor"]["fail_reason"]


@pytest.fixture(scope="module")
def acceptance():
    return runpy.run_path(str(REPO / "easyblocks/_ebtorch/install/files/examples/acceptance.py"))


RANK_OUTPUT = "torch 2.9.1+cu128, built for cuda\nrank 0 of 2: a, cuda:0, nccl\nrank 1 of 2: b, cuda:0, nccl\n"
# What follows NCCL's prefix in logs that users have published. The first three are from issues 952 and 1814 of
# NVIDIA/nccl and 188 of NVIDIA/nccl-tests; the others are from public GitHub files of clusters with libfabric.
NCCL_LOGS = {
    "P2P, TCP (sockets)": [
        "Channel 04/0 : 9[1] -> 10[2] via P2P/IPC/read",
        "Channel 00/0 : 8[0] -> 0[0] [send] via NET/Socket/0",
    ],
    "TCP (sockets)": ["NET/Socket : Using [0]ibs85f0:192.168.1.14<0> [1]ib0:192.168.1.15<0>", "Using network Socket"],
    "IBext_v8": [
        "NET/Socket : Using [0]ibs85f0:192.168.1.14<0> [1]ib0:192.168.1.15<0>",
        "Channel 03/0 : 47[7] -> 39[7] [receive] via NET/IBext_v8/2",
    ],
    "libfabric efa": ["NET/OFI Selected Provider is efa (found 1 nics)", "Using network AWS Libfabric"],
    "TCP (libfabric)": [
        "NET/OFI No eligible providers were found",
        "NET/OFI Selected provider is tcp, fabric is 10.201.0.0/16",
        "Using network AWS Libfabric",
    ],
}


@pytest.mark.parametrize("transport", NCCL_LOGS)
def test_tcp_fails_only_if_a_faster_network_exists(acceptance, transport):
    log = RANK_OUTPUT + "".join(f"a:919:1150 [0] NCCL INFO {line}\n" for line in NCCL_LOGS[transport])
    assert ", ".join(acceptance["parse_transports"](log)) == transport
    check_network, is_tcp = acceptance["check_network"], "TCP" in transport
    assert ("although the node has mlx5_0" in check_network(f"Adapters: mlx5_0\n{log}", "auto")) == is_tcp
    assert bool(check_network(f"Adapters:\n{log}", "yes")) == is_tcp
    assert ("has named the plugin ofi/1" in check_network(f"Site's plugin: ofi/1\n{log}", "auto")) == is_tcp
    assert check_network(f"Site's plugin: none\n{log}", "auto") == ""
    assert check_network(f"Adapters:\n{log}", "auto") == check_network(f"Adapters: mlx5_0\n{log}", "no") == ""


def test_log_without_a_transport_and_gpu_build_on_the_cpu_fail(acceptance):
    assert "does not say" in acceptance["check_network"](f"Adapters: cxi0\n{RANK_OUTPUT}", "auto")
    assert acceptance["check_devices"](RANK_OUTPUT) == ""
    cpu_output = RANK_OUTPUT.replace("b, cuda:0, nccl", "b, cpu, gloo")
    assert "cuda build ran on the CPU" in acceptance["check_devices"](cpu_output)
    assert "TCP (gloo)" in acceptance["check_network"](cpu_output, "yes")
