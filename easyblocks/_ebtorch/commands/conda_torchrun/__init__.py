"""conda-torchrun: torchrun, with its node rank and rendezvous taken from the job."""

import signal

from ...distributed import gpu_visibility, ranks
from ...model.errors import CommandError
from ...model.invocation import Invocation
from ...model.settings import Settings


def plan(settings: Settings, invocation: Invocation) -> Invocation:
    """torchrun reads PET_X as the default of --x. Its static rendezvous need not guess which node is the host."""
    rank_info = ranks.detect_rank_info(invocation)
    invocation = ranks.add_multinode_env(settings, invocation)
    if rank_info.local_world_size > 1 or rank_info.local_rank:
        task_count = rank_info.local_world_size or "several"
        raise CommandError(
            f"conda-torchrun starts a node's workers itself, but {invocation.node} has {task_count} tasks. "
            "Start one on each node, as with --ntasks-per-node=1, or use conda-python-distributed."
        )
    master = ranks.get_master_variables(settings, invocation, rank_info)
    defaults = {
        "NNODES": str(rank_info.world_size),
        "NODE_RANK": str(rank_info.rank),
        "NPROC_PER_NODE": settings.torchrun_workers,
    }
    if "c10d" in ranks.get_option_values(invocation.arguments, "--rdzv-backend"):
        defaults["RDZV_ENDPOINT"] = f"{master['MASTER_ADDR']}:{master['MASTER_PORT']}"
    torchrun_variables = {f"PET_{name}": value for name, value in {**defaults, **master}.items()}
    env = {**torchrun_variables, **invocation.env, **master}
    workers = [env["PET_NPROC_PER_NODE"], *ranks.get_option_values(invocation.arguments, "--nproc-per-node")][-1]
    visible_gpus = gpu_visibility.parse_device_list(env.get(gpu_visibility.get_effective_variable(settings, env), ""))
    ranks.divide_omp_threads(env, int(workers) if workers.isdecimal() else len(visible_gpus))
    # By default these would terminate torchrun while it starts, and any worker that has no handler yet.
    ignored = [*invocation.ignored_signals, int(signal.SIGUSR1), int(signal.SIGUSR2)]
    invocation = invocation.replace(env=env, ignored_signals=ignored)
    return invocation.as_python(f"{settings.root}/libexec/python/tools.py", "torchrun-agent")
