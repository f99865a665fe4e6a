"""Derive the variables of torch.distributed from those that a scheduler or an MPI launcher has set for this task."""

import os

from ..model.errors import CommandError
from ..model.invocation import Invocation
from ..model.settings import Settings
from . import schedulers
from .hostlist import get_first_host, is_number

DISTRIBUTED_COMMANDS = ("conda-python-distributed", "conda-torchrun")
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# A prime number of ports, below torchrun's own 29400 and 29500 and Linux's ephemeral 32768.
FIRST_PORT, PORT_COUNT = 10000, 19391


class RankInfo:
    """The position of one task in a distributed run.

    `local_world_size` is 0 if it is unknown. `node_list` is a Slurm host list, or None for all nodes of the job.
    All tasks of a run have the same `run_id`, which selects the port, and other runs rarely do.
    """

    def __init__(
        self, rank: int, world_size: int, local_rank: int, local_world_size: int, node_list: "str | None", run_id: int
    ) -> None:
        self.rank, self.world_size = rank, world_size
        self.local_rank, self.local_world_size = local_rank, local_world_size
        self.node_list, self.run_id = node_list, run_id
        # Whether `world_size` is correct only if the launcher has started a task on every slot of the job.
        self.is_world_size_assumed = False

    @property
    def spans_nodes(self) -> bool:
        return self.world_size > self.local_world_size


def parse_number(name: str, value: str) -> int:
    """Convert the `value` of the environment variable `name`."""
    if not is_number(value) or len(value) > 10:
        raise CommandError(f"{name} is '{value}', but a distributed run needs a number there.")
    return int(value)


def _read_number(invocation: Invocation, name: str) -> int:
    return parse_number(name, invocation.getenv(name))


def _read_rank_variables(invocation: Invocation, *names: str, local_size: int = 0) -> "tuple[int, int, int, int]":
    """Return the values for RANK_VARIABLES, from the launcher's corresponding environment variables `names`.

    A nonzero `local_size` is the last value. If the launcher omits a value, the user must set its variable in
    RANK_VARIABLES: a guess could let each task train alone.
    """
    values = []
    for launcher_name, torch_name in zip([*names, "LOCAL_WORLD_SIZE"], RANK_VARIABLES):
        name = launcher_name if invocation.getenv(launcher_name) else torch_name
        is_set = bool(invocation.getenv(name))
        # With MASTER_ADDR, nothing depends on the number of tasks on this node.
        if torch_name == "LOCAL_WORLD_SIZE" and (local_size or (invocation.getenv("MASTER_ADDR") and not is_set)):
            values.append(local_size)
        elif is_set:
            values.append(_read_number(invocation, name))
        else:
            raise CommandError(
                f"{names[0]} shows that a launcher started this task, but {launcher_name} is ''. "
                f"Set {torch_name} for each task."
            )
    return values[0], values[1], values[2], values[3]


def _build_rank_info(
    invocation: Invocation, run_name: str, rank: int, world_size: int, local_rank: int, local_size: int
) -> RankInfo:
    """Return a RankInfo whose run_id is a hash of the job ID and the launcher's `run_name`, which may be empty."""
    run_id = 0
    for byte in os.fsencode(schedulers.get_job_id(invocation.env) + run_name):
        run_id = (run_id * 131 + byte) % 1000000007
    # A single-node run need not be on the job's first node.
    node_list = None if world_size > local_size else ""
    return RankInfo(rank, world_size, local_rank, local_size, node_list, run_id)


def _read_rank_info(invocation: Invocation, run_name: str, *names: str, local_size: int = 0) -> RankInfo:
    return _build_rank_info(invocation, run_name, *_read_rank_variables(invocation, *names, local_size=local_size))


def is_slurm_step(invocation: Invocation) -> bool:
    """A batch script is not a step, although it has SLURM_PROCID and inherits the variables of a submitting step."""
    has_step_variables = all(map(invocation.getenv, ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_PROCID")))
    return has_step_variables and ".batch]" not in invocation.ancestor_commands


def _read_slurm_rank_info(invocation: Invocation) -> RankInfo:
    local_size = invocation.getenv("SLURM_GTIDS").count(",") + 1
    names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"
    values = _read_rank_variables(invocation, *names, local_size=local_size)
    job_id, step_id = _read_number(invocation, "SLURM_JOB_ID"), _read_number(invocation, "SLURM_STEP_ID")
    # The first 97 steps of any 199 consecutive jobs all get different ports.
    return RankInfo(*values, invocation.getenv("SLURM_STEP_NODELIST"), job_id * 97 + step_id)


def _read_flux_rank_info(invocation: Invocation) -> RankInfo:
    node_count, job_size = invocation.getenv("FLUX_JOB_NNODES"), invocation.getenv("FLUX_JOB_SIZE")
    local_size = 0
    if job_size and node_count == job_size:
        local_size = 1
    elif job_size and node_count == "1":
        local_size = parse_number("FLUX_JOB_SIZE", job_size)
    names = "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"
    rank_info = _read_rank_info(invocation, invocation.getenv("FLUX_JOB_ID"), *names, local_size=local_size)
    rank_info.node_list = ""
    return rank_info


def _read_pals_rank_info(invocation: Invocation) -> RankInfo:
    """PALS reports the world size only through PMI, which not every site enables."""
    getenv, scheduler = invocation.getenv, schedulers.detect_scheduler(invocation.env)
    if getenv("PMI_SIZE") or getenv("WORLD_SIZE") or not (scheduler.node_file_variable and getenv("PALS_LOCAL_SIZE")):
        names = "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"
        return _read_rank_info(invocation, getenv("PALS_APID"), *names)
    rank = _read_number(invocation, "PALS_RANKID")
    local_rank = _read_number(invocation, "PALS_LOCAL_RANKID")
    local_size = _read_number(invocation, "PALS_LOCAL_SIZE")
    node_count = len(scheduler.list_nodes(invocation.env))
    world_size = node_count * local_size
    # The ranks are distributed over the nodes in blocks, or round-robin.
    if rank >= world_size or local_rank not in (rank % local_size, rank // node_count):
        raise CommandError(
            "PALS does not report the number of tasks, and the nodes have different numbers. Set WORLD_SIZE."
        )
    rank_info = _build_rank_info(invocation, getenv("PALS_APID"), rank, world_size, local_rank, local_size)
    rank_info.is_world_size_assumed = node_count > 1
    return rank_info


def _find_own_node(invocation: Invocation, nodes: "list[str]") -> str:
    """Return the entry of `nodes` for this host, or ''. Case and domain are ignored."""
    short_name = invocation.node.lower().partition(".")[0]
    return next((node for node in nodes if node.lower().partition(".")[0] == short_name), "")


def _infer_rank_info_from_slots(invocation: Invocation, scheduler: schedulers.Scheduler) -> RankInfo:
    """pbsdsh, blaunch and qrsh report no world size, so assume one task for each slot or one torchrun for each node."""
    if invocation.getenv("RANK") and invocation.getenv("WORLD_SIZE"):
        return _read_rank_info(invocation, "", *RANK_VARIABLES)

    def build_error(reason: str) -> CommandError:
        return CommandError(
            f"cannot determine RANK in the {scheduler.name} job, because {reason}. Use mpirun, or one conda-torchrun "
            f"on each node, or set {', '.join(RANK_VARIABLES[:3])} and {RANK_VARIABLES[3]} for each task."
        )

    slots = scheduler.list_slots(invocation.env)
    nodes = list(dict.fromkeys(slots))
    if invocation.getenv(scheduler.node_index_variable):
        reported_index = _read_number(invocation, scheduler.node_index_variable)
        own_node = nodes[reported_index] if reported_index < len(nodes) else ""
    else:
        own_node = _find_own_node(invocation, nodes)
    if not own_node:
        raise build_error(f"the job's list of nodes lacks {invocation.node}")
    node_index = nodes.index(own_node)
    local_slots = [slot for slot, host in enumerate(slots) if host == own_node]
    slot_variable = scheduler.slot_index_variable
    reported_slot = invocation.getenv(slot_variable)
    slot = parse_number(slot_variable, reported_slot) - scheduler.first_slot if reported_slot else local_slots[0]
    if invocation.name == "conda-torchrun":
        # A launcher numbers only the tasks that it starts: one for each node, or one each time that it is run.
        is_only_task = slot in (local_slots[0], node_index, 0)
        local_rank, local_size = (0, 1) if is_only_task else (1, 0)
        return _build_rank_info(invocation, "", node_index, len(nodes), local_rank, local_size)
    if not reported_slot and len(slots) > len(nodes):
        raise build_error("a node has several slots, and the launcher does not number its tasks")
    if slot not in local_slots:
        raise build_error(f"{slot_variable} is {reported_slot}, and that slot is not on {invocation.node}")
    rank_info = _build_rank_info(invocation, "", slot, len(slots), local_slots.index(slot), len(local_slots))
    # Even with one slot: OpenPBS's `pbsdsh -c` and `blaunch -z` can start more tasks than there are slots.
    rank_info.is_world_size_assumed = True
    return rank_info


def _get_variable_names(prefix: str) -> "list[str]":
    return [prefix + name for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]


def detect_rank_info(invocation: Invocation) -> RankInfo:
    """Return the RankInfo from the launcher that started this task. Without a launcher, it is rank 0 of 1.

    Launchers that can run inside a Slurm step are tested first, because their tasks inherit the step's variables.
    """
    getenv = invocation.getenv
    if getenv("OMPI_COMM_WORLD_RANK"):
        return _read_rank_info(invocation, getenv("PMIX_NAMESPACE"), *_get_variable_names("OMPI_COMM_WORLD_"))
    if getenv("PMI_RANK") and getenv("MPI_LOCALRANKID"):
        # MPICH's and Intel's mpirun identify the run only on the command line of hydra_pmi_proxy.
        ports = get_option_values(invocation.ancestor_commands.split(), "--control-port", "--upstream-port")
        names = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
        return _read_rank_info(invocation, ports[0] if ports else "", *names)
    if getenv("JSM_NAMESPACE_RANK"):
        return _read_rank_info(invocation, getenv("PMIX_NAMESPACE"), *_get_variable_names("JSM_NAMESPACE_"))
    if getenv("FLUX_TASK_RANK"):
        return _read_flux_rank_info(invocation)
    if getenv("PMIX_RANK") and not getenv("PMIX_NAMESPACE").startswith("slurm.") and not getenv("PALS_RANKID"):
        return _read_rank_info(invocation, getenv("PMIX_NAMESPACE"), "PMIX_RANK", *RANK_VARIABLES[1:])
    if is_slurm_step(invocation):
        return _read_slurm_rank_info(invocation)
    if getenv("PALS_RANKID"):
        return _read_pals_rank_info(invocation)
    if getenv("MV2_COMM_WORLD_RANK"):
        return _read_rank_info(invocation, getenv("MPIRUN_ID"), *_get_variable_names("MV2_COMM_WORLD_"))
    if getenv("PMI_RANK"):
        return _read_rank_info(invocation, getenv("PMI_JOBID") + getenv("PALS_APID"), *_get_variable_names("PMI_"))
    scheduler = schedulers.detect_scheduler(invocation.env)
    if scheduler.is_task(invocation.env):
        return _infer_rank_info_from_slots(invocation, scheduler)
    return RankInfo(rank=0, world_size=1, local_rank=0, local_world_size=1, node_list="", run_id=invocation.pid)


def get_option_values(arguments: "list[str]", *names: str) -> "list[str]":
    """Return the values of the options `names`, given as `--a-b VALUE` or `--a-b=VALUE`, also with underscores."""
    values = []
    for argument, next_argument in zip(arguments, [*arguments[1:], ""]):
        name, equals_sign, value = argument.partition("=")
        if name.replace("_", "-") in names:
            values.append(value if equals_sign else next_argument)
    return values


def spans_nodes(invocation: Invocation) -> bool:
    """Return whether the site's `multinode_env` applies.

    For DISTRIBUTED_COMMANDS, the launcher's task layout decides, unless the user has set another.
    """
    getenv = invocation.getenv
    has_remote_ranks = bool(getenv("WORLD_SIZE") and getenv("LOCAL_WORLD_SIZE") not in ("", getenv("WORLD_SIZE")))
    if invocation.name in DISTRIBUTED_COMMANDS:
        rank_info = detect_rank_info(invocation)
        if rank_info.spans_nodes or has_remote_ranks:
            return True
        if invocation.name == "conda-torchrun":
            return _requests_several_nodes(invocation)
        if getenv("LOCAL_WORLD_SIZE") or getenv("WORLD_SIZE") in ("", str(rank_info.world_size)):
            return False
    local_size = getenv("MPI_LOCALNRANKS") or getenv("PMI_LOCAL_SIZE") or getenv("PALS_LOCAL_SIZE")
    return bool(
        schedulers.has_several_nodes(invocation.env)
        or _requests_several_nodes(invocation)
        or getenv("OMPI_COMM_WORLD_SIZE") != getenv("OMPI_COMM_WORLD_LOCAL_SIZE")
        or (getenv("PMI_SIZE") and not getenv("SLURM_JOB_ID") and getenv("PMI_SIZE") != local_size)
        or has_remote_ranks
    )


def _requests_several_nodes(invocation: Invocation) -> bool:
    """Return whether an option or environment variable gives a node count, or a range MIN:MAX, above 1."""
    counts = [invocation.getenv("FLUX_JOB_NNODES"), invocation.getenv("PET_NNODES")]
    counts += get_option_values(invocation.arguments, "--nnodes", "--num-machines", "--num-nodes")
    maximums = (count.rpartition(":")[2] for count in counts)
    return any(is_number(maximum) and int(maximum) > 1 for maximum in maximums)


def add_multinode_env(settings: Settings, invocation: Invocation) -> Invocation:
    """Add the site's `multinode_env` as defaults, if the run spans nodes.

    The launcher may not have added it: a script that was started for one node can start the ranks of a larger run.
    """
    if not spans_nodes(invocation):
        return invocation
    return invocation.replace(env={**settings.multinode_env, **invocation.env})


def divide_omp_threads(env: "dict[str, str]", worker_count: int) -> None:
    """Divide OMP_NUM_THREADS among the workers if PBS has set it, like NCPUS, to all cores of the node's chunk.

    `worker_count` is 0 if it is unknown.
    """
    thread_count = env.get("OMP_NUM_THREADS", "")
    if not (env.get("PBS_JOBID") and is_number(thread_count) and thread_count == env.get("NCPUS")):
        return
    if worker_count:
        env["OMP_NUM_THREADS"] = str(max(1, int(thread_count) // worker_count))
    else:
        # torchrun sets it to 1 if it starts several workers.
        del env["OMP_NUM_THREADS"]


def get_master_variables(settings: Settings, invocation: Invocation, rank_info: RankInfo) -> "dict[str, str]":
    """Return MASTER_ADDR and MASTER_PORT. Every task computes the same values without communication."""
    port = invocation.getenv("MASTER_PORT") or str(FIRST_PORT + rank_info.run_id % PORT_COUNT)
    parse_number("MASTER_PORT", port)
    if rank_info.is_world_size_assumed and rank_info.rank == 0 and not invocation.getenv("WORLD_SIZE"):
        if rank_info.world_size > 1:
            settings.warn(
                f"taking this run to fill the job, with {rank_info.world_size} tasks. If it has fewer, set WORLD_SIZE."
            )
        else:
            names = ", ".join(RANK_VARIABLES)
            settings.warn(f"the job has one slot, so this task trains alone. If it is one of several, set {names}.")
    master_addr = invocation.getenv("MASTER_ADDR") or _get_master_addr(settings, invocation, rank_info)
    return {"MASTER_ADDR": master_addr, "MASTER_PORT": port}


def _get_master_addr(settings: Settings, invocation: Invocation, rank_info: RankInfo) -> str:
    if not rank_info.spans_nodes:
        return get_first_host(rank_info.node_list) if rank_info.node_list else "127.0.0.1"
    first_node, own_node = _get_first_and_own_node(invocation, rank_info)
    # Slurm sorts its host lists, and a launcher may skip nodes. The other tasks would then never reach rank 0.
    if rank_info.rank == 0 and own_node and first_node not in (own_node, invocation.node.partition(".")[0]):
        raise CommandError(
            f"rank 0 runs on {own_node}, but the other tasks expect it on the first node, {first_node}. "
            f"Set MASTER_ADDR={_add_master_addr_suffix(settings, invocation, own_node)} for this step."
        )
    return _add_master_addr_suffix(settings, invocation, first_node)


def _get_first_and_own_node(invocation: Invocation, rank_info: RankInfo) -> "tuple[str, str]":
    """Return the scheduler's names for the run's first node and for this one. The second is '' if it is unknown."""
    scheduler, node_list = schedulers.detect_scheduler(invocation.env), rank_info.node_list
    if node_list is None and scheduler.node_file_variable:
        try:
            nodes = scheduler.list_nodes(invocation.env)
        except CommandError as error:
            raise CommandError(f"{error} Or set MASTER_ADDR to the node of rank 0.") from None
        return nodes[0], _find_own_node(invocation, nodes)
    if node_list is None:
        node_list = invocation.getenv("SLURM_JOB_NODELIST")
    if not node_list:
        raise CommandError(
            "this run spans several nodes, and no scheduler lists them. Set MASTER_ADDR to the node of rank 0."
        )
    return get_first_host(node_list), invocation.getenv("SLURMD_NODENAME")


def _add_master_addr_suffix(settings: Settings, invocation: Invocation, host: str) -> str:
    # The suffix applies to a short host name, and node files often have fully qualified ones.
    if settings.master_addr_suffix and schedulers.detect_scheduler(invocation.env).node_file_variable:
        host = host.partition(".")[0]
    return host + settings.master_addr_suffix
