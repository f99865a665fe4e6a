"""The table of batch schedulers. docs/schedulers.md gives the source for each environment variable."""

import os

from ..model import files
from ..model.errors import CommandError, suppress
from ..model.layout import HOST

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable


class Scheduler:
    """The environment variables and commands of one scheduler. Lists are passed as space-separated strings."""

    def __init__(
        self,
        name: str,
        *,
        # At least one of these is set in a job. The first is set only on the job's nodes.
        marker_variables: str,
        job_id_variables: str,
        commands: str,
        # Names a file with a line for each slot, or with lines that begin with a host and its slot count.
        node_file_variable: str = "",
        # Holds pairs of host and slot count. Unlike the file, it is available on every node.
        host_slots_variable: str = "",
        # Returns whether the scheduler's own launcher has started the process with this environment.
        is_task: "Callable[[dict[str, str]], bool]" = lambda env: False,
        # The indexes of the task's node and slot, if that launcher sets them.
        node_index_variable: str = "",
        slot_index_variable: str = "",
        first_slot: int = 0,
    ) -> None:
        self.name = name
        self.marker_variables = marker_variables.split()
        self.job_id_variables = job_id_variables.split()
        self.commands = commands.split()
        self.node_file_variable = node_file_variable
        self.host_slots_variable = host_slots_variable
        self.is_task = is_task
        self.node_index_variable = node_index_variable
        self.slot_index_variable = slot_index_variable
        self.first_slot = first_slot

    def list_slots(self, env: "dict[str, str]") -> "list[str]":
        """Return the host name of each slot of the job."""
        variable = self.host_slots_variable
        fields = env.get(variable, "").split()
        rows = [fields[index : index + 2] for index in range(0, len(fields), 2)]
        if not rows:
            variable = self.node_file_variable
            path = env.get(variable, "")
            text = files.read_text_or_empty(path) or files.read_text_or_empty(HOST + path)
            rows = [line.split() for line in os.fsencode(text).decode("utf-8-sig", "replace").splitlines()]
        slots = [row[0] for row in rows if row for _ in range(_parse_slot_count(row[1:2]))]
        if not slots:
            raise CommandError(
                f"{variable} is '{env.get(variable, '')}', which gives no list of nodes on {os.uname().nodename}. "
                f"{self.name} may give that file to the job's script only. Copy it to a shared directory, and set "
                f"{variable} to the copy for each task."
            )
        # jsrun starts no task on the launch node, which is listed first with a single slot.
        has_launch_node = env.get("JSM_NAMESPACE_RANK", "") and slots.count(slots[0]) == 1 < slots.count(slots[-1])
        return slots[1:] if has_launch_node else slots

    def list_nodes(self, env: "dict[str, str]") -> "list[str]":
        return list(dict.fromkeys(self.list_slots(env)))


def _parse_slot_count(fields: "list[str]") -> int:
    return int(fields[0]) if fields and fields[0].isdecimal() and len(fields[0]) < 6 else 1


def _is_pbsdsh_task(env: "dict[str, str]") -> bool:
    # The job script is task 1 on node 0.
    return env.get("PBS_NODENUM", "") not in ("", "0") or env.get("PBS_TASKNUM", "").lstrip("0") not in ("", "1")


def _is_qrsh_task(env: "dict[str, str]") -> bool:
    # A task's spool directory is a subdirectory of its job's, active_jobs/JOB.
    return env.get("SGE_JOB_SPOOL_DIR", "").split("/")[-3:-2] == ["active_jobs"]


# Slurm sets all rank variables for its tasks, and has its own notation for host lists.
SLURM = Scheduler(
    "Slurm",
    marker_variables="SLURMD_NODENAME SLURM_JOB_ID SLURM_JOB_NODELIST",
    job_id_variables="SLURM_JOB_ID",
    commands="sbatch sacct scancel scontrol sinfo squeue srun",
)
# Slurm comes first, because its plugins can set PBS's variables too.
SCHEDULERS = (
    SLURM,
    # PBS Professional, OpenPBS and Torque. Only Torque numbers the slots.
    Scheduler(
        "PBS",
        marker_variables="PBS_JOBID PBS_NODEFILE",
        job_id_variables="PBS_JOBID",
        commands="qsub qalter qdel qhold qrls qselect qsig qstat pbsdsh pbsnodes pbs_tmrsh",
        node_file_variable="PBS_NODEFILE",
        is_task=_is_pbsdsh_task,
        node_index_variable="PBS_NODENUM",
        slot_index_variable="PBS_VNODENUM",
    ),
    Scheduler(
        "LSF",
        marker_variables="LSB_JOBID LSB_MCPU_HOSTS LSB_DJOB_HOSTFILE",
        job_id_variables="LSB_JOBID LSB_JOBINDEX",
        commands="bsub bacct bhist bhosts bjobs bkill blaunch bmod bpeek bqueues bresume bstop jsrun",
        node_file_variable="LSB_DJOB_HOSTFILE",
        host_slots_variable="LSB_MCPU_HOSTS",
        is_task=lambda env: bool(env.get("LSF_PM_TASKID", "")),
        slot_index_variable="LSF_PM_TASKID",
        first_slot=1,
    ),
    Scheduler(
        "Grid Engine",
        marker_variables="SGE_JOB_SPOOL_DIR PE_HOSTFILE",
        job_id_variables="JOB_ID SGE_TASK_ID",
        commands="qsub qacct qalter qconf qdel qhold qhost qrls qrsh qstat",
        node_file_variable="PE_HOSTFILE",
        is_task=_is_qrsh_task,
    ),
)
NO_SCHEDULER = Scheduler("", marker_variables="", job_id_variables="", commands="")


def detect_scheduler(env: "dict[str, str]") -> Scheduler:
    return next((scheduler for scheduler in SCHEDULERS if any(map(env.get, scheduler.marker_variables))), NO_SCHEDULER)


def get_job_id(env: "dict[str, str]") -> str:
    """Return an ID that differs between the tasks of a job array, or '' outside a job."""
    return ".".join(filter(None, map(env.get, detect_scheduler(env).job_id_variables)))


def get_node_file(env: "dict[str, str]") -> str:
    return env.get(detect_scheduler(env).node_file_variable, "")


def is_on_job_node(env: "dict[str, str]") -> bool:
    return any(map(env.get, detect_scheduler(env).marker_variables[:1]))


def get_task_pid(env: "dict[str, str]") -> int:
    """Return the PID of the process whose exit ends the current task of the job, or 0 if there is none."""
    if not is_on_job_node(env):
        return 0
    if detect_scheduler(env) is SLURM:
        return int(env["SLURM_TASK_PID"]) if env.get("SLURM_TASK_PID", "").isdecimal() else 0
    # The other schedulers start each task in a new session.
    return os.getsid(0)


def has_several_nodes(env: "dict[str, str]") -> bool:
    scheduler = detect_scheduler(env)
    if not scheduler.node_file_variable:
        return any(character in env.get("SLURM_JOB_NODELIST", "") for character in ",[")
    with suppress(CommandError):
        return len(scheduler.list_nodes(env)) > 1
    # A task that cannot read the node file must reach the same result as the tasks on the other nodes.
    return bool(get_node_file(env)) or scheduler.is_task(env)
