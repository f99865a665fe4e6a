"""ReFrame tests of the loaded PyTorch module on a partition. Run them from a directory that the nodes share.

    tests=$CONTAINERROOT/examples/acceptance.py
    reframe -c $tests -r --performance-report --system SYSTEM:PARTITION

A Slurm site that has no ReFrame configuration can use the one at the end of this file:

    reframe -C $tests -c $tests -r --performance-report -J partition=gpu -J account=NAME -S gpus_per_node=4
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import reframe as rfm
import reframe.utility.sanity as sn
from reframe.core.builtins import parameter, performance_function, run_before, sanity_function, variable
from reframe.core.logging import getlogger

EXAMPLES = '"${CONTAINERROOT:?Load a PyTorch module first}"/examples'
LIST_ADAPTERS = "echo Adapters: $(ls /sys/class/infiniband /sys/class/cxi 2>/dev/null | grep -v :)"


def check_devices(output: str) -> str:
    """Return an error if the run did not finish on the expected kind of device, or ''."""
    build = re.search(r"^torch \S+, built for (\w+)$", output, re.M)
    devices = re.findall(r"^(?:passed on |rank \d+ of \d+: \S+, )(\w+)", output, re.M)
    if build and build[1] != "cpu" and ("cpu" in devices or "torch sees no GPU" in output):
        return f"this {build[1]} build ran on the CPU. Ask for GPUs (-S gpus_per_node=N), and see pytorch-doctor"
    return "" if build and devices else "it did not finish"


def parse_transports(output: str) -> list[str]:
    """Return the transports that carried data, from the log of NCCL or RCCL. It also names those that it only tried."""
    if re.search(r"^rank \d+ of .*, gloo$", output, re.M):
        return ["TCP (gloo)"]
    networks = re.findall(r"NCCL INFO .* via NET/([^/\n]+)/", output)
    local = re.findall(r"NCCL INFO .* via (P2P|SHM)\b", output)
    if not networks and not local:
        networks = re.findall(r"NCCL INFO Using network (.*\S)", output)
    # The libfabric plugin has the same name whether it has found a fast network or fallen back on TCP.
    providers = re.findall(r"NET/OFI Selected [Pp]rovider is (\w+)", output)
    found = set(local)
    for network in networks:
        if network == "Socket":
            found.add("TCP (sockets)")
        elif providers and re.search("Libfabric|OFI", network):
            found.update("TCP (libfabric)" if name in ("tcp", "sockets") else f"libfabric {name}" for name in providers)
        else:
            found.add(network)
    return sorted(found)


def check_network(output: str, fast_network: str) -> str:
    """Return an error if the nodes did not communicate over the expected network, or ''."""
    adapters = re.search(r"^Adapters: (.+)", output, re.M)
    plugin = re.search(r"^Site's plugin: (?!none$)(.+)", output, re.M)
    used = parse_transports(output)
    # PyTorch's gloo supports only TCP, and Intel's library does not log its choice in this form.
    if fast_network == "no" or (fast_network == "auto" and not ((adapters or plugin) and ", nccl" in output)):
        return ""
    if slow := [name for name in used if name.startswith("TCP")]:
        network = f"the node has {adapters[1]}" if adapters else "the site has a faster network"
        network = f"the site has named the plugin {plugin[1]}" if plugin else network
        return f"the all-reduce used {slow[0]}, although {network}. Run pytorch-doctor in a job"
    return "" if used else "the log does not say which network the all-reduce used"


class _Check(rfm.RunOnlyRegressionTest):
    # By default, the number in the partition's `devices`.
    gpus_per_node: Any = variable(int, value=-1)

    valid_systems = ["*"]  # noqa: RUF012
    valid_prog_environs = ["*"]  # noqa: RUF012
    sourcesdir = None
    time_limit = "15m"

    @run_before("run")
    def request_gpus(self) -> None:
        partition = self.current_partition
        if self.gpus_per_node < 0:
            self.gpus_per_node = sum(device.num_devices for device in partition.select_devices("gpu"))
        if self.gpus_per_node and "_rfm_gpu" in partition.resources:
            self.num_gpus_per_node = self.gpus_per_node
        elif self.gpus_per_node and partition.scheduler.registered_name in ("slurm", "squeue"):
            self.job.options += [f"--gpus-per-node={self.gpus_per_node}"]

    def read_output(self) -> str:
        paths = (Path(self.stagedir, str(name)) for name in (self.job.stdout, self.job.stderr))
        return "\n".join(path.read_text(errors="replace") for path in paths)

    def assert_no_error(self, error: str) -> bool:
        # ReFrame formats the message.
        return bool(sn.assert_false(error, msg=error.replace("{", "{{").replace("}", "}}")))


@rfm.simple_test
class Doctor(_Check):
    descr = "pytorch-doctor finds no problem"
    executable = "pytorch-doctor"

    @sanity_function
    def assert_no_problems(self) -> bool:
        problems = re.findall(r"^PROBLEM +(.*)", self.read_output(), re.M)
        return self.assert_no_error(
            "" if "no problem found" in self.read_output() else " ".join(problems) or "it did not finish"
        )


@rfm.simple_test
class Compute(_Check):
    descr = "A training step on each device, or torch.compile"
    work: Any = parameter(["train", "compile"])
    executable = "python"

    @run_before("run")
    def set_arguments(self) -> None:
        self.executable_opts = ["-u", f"{EXAMPLES}/acceptance_steps.py", self.work]

    @sanity_function
    def assert_ran_on_each_device(self) -> bool:
        output = self.read_output()
        count = len(re.findall(r"^passed on (?!cpu)", output, re.M))
        error = check_devices(output)
        if not error and count < self.gpus_per_node:
            error = f"it passed on {count} of {self.gpus_per_node} GPUs"
        if not error and "\nall passed\n" not in output:
            error = "it did not finish"
        return self.assert_no_error(error)


@rfm.simple_test
class AllReduce(_Check):
    descr = "An all-reduce gives the right sum, over the right network"
    nodes: Any = parameter([1, 2])
    # yes, no, or auto: yes for a CUDA or ROCm build on a node that has an InfiniBand, RoCE or Slingshot adapter,
    # and wherever the site has named a network_plugin.
    fast_network: Any = variable(str, value="auto")
    mib: Any = variable(int, value=256)
    transport: Any = variable(str, value="")
    executable = "conda-python-distributed"

    @run_before("run", always_last=True)
    def configure_tasks(self) -> None:
        if self.fast_network not in ("yes", "no", "auto"):
            raise ValueError(f"fast_network is {self.fast_network!r}. Use yes, no or auto")
        self.skip_if(self.job.launcher.registered_name == "local", "this partition has no parallel launcher")
        self.skip_if(self.nodes == self.gpus_per_node == 1, "a node has only one GPU")
        self.num_tasks_per_node = self.gpus_per_node or 2 // self.nodes
        self.num_tasks = self.nodes * self.num_tasks_per_node
        self.executable_opts = ["-u", f"{EXAMPLES}/allreduce.py", "--mib", str(self.mib)]
        self.env_vars["NCCL_DEBUG"] = "INFO"
        self.prerun_cmds = [LIST_ADAPTERS, "unset NCCL_DEBUG_FILE NCCL_DEBUG_SUBSYS"]
        if self.job.launcher.registered_name == "srun":
            # The site's profile may set that variable.
            self.job.launcher.options = ["--kill-on-bad-exit", "$EBTORCH_SRUN_OPTIONS"]

    @sanity_function
    def assert_expected_transport(self) -> bool:
        output = self.read_output()
        self.transport = ", ".join(parse_transports(output)) or "not known"
        getlogger().info(f"The all-reduce on {self.nodes} node(s) used: {self.transport}")
        hosts = re.findall(r"^rank \d+ of \d+: (\S+),", output, re.M)
        error = check_devices(output)
        if not error and (len(hosts), len(set(hosts))) != (self.num_tasks, self.nodes):
            error = f"{len(hosts)} of {self.num_tasks} ranks ran, on {len(set(hosts))} node(s)"
        if not error and "bus bandwidth" not in output:
            error = "it did not finish"
        if not error and self.nodes > 1:
            error = check_network(output, self.fast_network)
        return self.assert_no_error(error)

    @performance_function("GB/s")
    def bus_bandwidth(self) -> float:
        return float(re.findall(r"([\d.]+) GB/s bus bandwidth", self.read_output())[-1])


class Mpi(_Check):
    descr = "mpi4py all-reduces on two nodes with the site's MPI"
    num_tasks, num_tasks_per_node = 2, 1
    executable = "python"
    executable_opts = [f"{EXAMPLES}/mpi_check.py"]  # noqa: RUF012

    @sanity_function
    def assert_single_communicator(self) -> bool:
        output = self.read_output()
        self.skip_if("No module named 'mpi4py'" in output, "neither the module nor you have mpi4py")
        ranks = re.findall(r"^rank \d+ of (\d+): \S+, (.*)", output, re.M)
        getlogger().info(f"The all-reduce used: {', '.join({used for _, used in ranks}) or 'nothing'}")
        if [size for size, _ in ranks] == ["1", "1"]:
            return self.assert_no_error(
                "each task ran alone. Tell srun how to start this MPI, as with SLURM_MPI_TYPE=pmix"
            )
        return self.assert_no_error("" if len(ranks) == 2 else "it did not finish")


if os.environ.get("EBTORCH_HOST_MPI"):
    rfm.simple_test(Mpi)

site_configuration = {
    "systems": [
        {
            "name": "slurm",
            "hostnames": [".*"],
            # squeue works without Slurm's accounting.
            "partitions": [{"name": "default", "scheduler": "squeue", "launcher": "srun", "environs": ["builtin"]}],
        }
    ]
}
