"""A real Slurm cluster on one machine. Each node has its own network and host name.

with Cluster() as cluster:
    cluster.run(["srun", "-N2", "hostname"])
    user.sh("srun -N2 python -V", prefix=cluster.prefix)
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import run, wait_until

NODES = ("n1", "n2")
CPUS = 8
# The nodes share a kernel, so MPI would treat them as one host and use cross-memory attach between their containers.
NO_CROSS_MEMORY_ENV = {
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "FI_SHM_DISABLE_CMA": "1",
    "UCX_MODULES": "^cma",
    "UCX_POSIX_USE_PROC_LINK": "n",
}
CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
CredType=cred/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
MailProg=/bin/true
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdSpoolDir=/var/spool/slurmd-%n
TmpFS=/var/spool/slurmd-%n
SlurmdPidFile={directory}/%n.pid
SlurmdLogFile={directory}/%n.log
GresTypes=gpu
NodeName={nodes} CPUs={cpus} RealMemory=1000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# PID 1 of the cluster's PID namespace. It exits when stdin closes, and the kernel then kills all other processes.
START_SCRIPT = """
cd "$1"
shift
hostname login
mount --bind hosts /etc/hosts
mount -t tmpfs -o mode=755 spool /var/spool
ip link set lo up
# Without an address of its own, a bridge takes a new one as nodes join.
ip link add name hsn0 address 02:00:00:00:00:01 type bridge
ip address add 10.77.0.1/24 dev hsn0
ip link set hsn0 up
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &
until [[ -S munge.socket ]]; do sleep 0.05; done
slurmctld -D &
number=1
for node; do
    ((++number))
    unshare --net --uts bash -ec '
        hostname "$1"
        ip link add hsn0 type veth peer name "to-$1" netns 1
        nsenter --target 1 --net ip link set "to-$1" master hsn0 up
        ip address add "10.77.0.$2/24" dev hsn0
        ip link set hsn0 up
        ip link set lo up
        exec slurmd -D -N "$1"' - "$node" "$number" &
done
read -r
"""
# Usage: rsh NODE COMMAND...    Start a session on a node outside Slurm, as another scheduler's daemon would.
RSH = """#!/bin/bash
exec nsenter --target="$(<"${0%/*}/$1.pid")" --net --uts setsid --wait bash -c "${*:2}"
"""


class Cluster:
    """Two nodes with CPUS processors and two GPUs each. Slurm allocates the GPUs, although no device backs them."""

    def __enter__(self):
        assert os.geteuid() == 0, "The Slurm tests need root, because slurmd sets each job's groups."
        # It holds Unix sockets, whose paths must be short.
        self.directory = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.rsh = self.directory / "rsh"
        self._write_configuration()
        env_prefix = ["env", f"SLURM_CONF={self.directory}/slurm.conf"]
        namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with open(self.directory / "start.log", "w") as log:
            self._process = subprocess.Popen(
                [*env_prefix, "unshare", *namespaces, "bash", "-ec", START_SCRIPT, "-", self.directory, *NODES],
                env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(lambda: self._is_running() and (self.directory / "slurmctld.pid").exists())
            pid = self._process.pid
            init_pid = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
            # A command prefix that runs the command on the login node, in the caller's working directory.
            enter_script = f'exec nsenter --target={init_pid} --net --uts --mount --pid env -C "$PWD" "$@"'
            self.prefix = [*env_prefix, "bash", "-pc", enter_script, "-"]
            wait_until(lambda: self._is_running() and self.is_idle())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.stdin.close()
        self._process.wait()
        shutil.rmtree(self.directory)

    def run(self, command, **options):
        return run([*self.prefix, *command], **options)

    def is_idle(self):
        return self.run(["sinfo", "--noheader", "--Node", "--format=%t"], check=False).stdout == "idle\n" * len(NODES)

    def list_processes(self):
        """Return the name of each running process, by its PID in the cluster's namespace."""
        script = 'for p in /proc/[0-9]*; do [[ $p != /proc/$$ ]] && read -r <$p/stat && echo "$REPLY"; done'
        stat_lines = self.run(["bash", "-c", script], check=False).stdout.splitlines()
        running = [line.rpartition(") ")[0].split(" (", 1) for line in stat_lines if line.rpartition(") ")[2][0] != "Z"]
        return {int(pid): name for pid, name in running}

    def get_node_name(self, pid):
        """Return the node that runs `pid`, which is a PID outside the cluster's namespace."""
        return run(["nsenter", f"--target={pid}", "--uts", "hostname"], check=False).stdout.strip()

    def _is_running(self):
        assert self._process.poll() is None, (self.directory / "start.log").read_text()
        return True

    def _write_configuration(self):
        directory = self.directory
        # NAMEi is the second name that a node has at JSC.
        hosts = [f"10.77.0.{number} {name} {name}i\n" for number, name in enumerate(["login", *NODES], 1)]
        (directory / "hosts").write_text("127.0.0.1 localhost\n" + "".join(hosts))
        (directory / "slurm.conf").write_text(
            CONFIGURATION.format(directory=directory, nodes=",".join(NODES), cpus=CPUS)
        )
        (directory / "rsh").write_text(RSH)
        (directory / "rsh").chmod(0o755)
        (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-1]\n")
        for name in "gpu0", "gpu1":
            (directory / name).symlink_to("/dev/null")
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
