"""conda-python-distributed: Python as one rank of torch.distributed."""

import os

from ..distributed import gpu_visibility, ranks
from ..distributed.hostlist import is_number
from ..model.invocation import Invocation
from ..model.settings import Settings


def plan(settings: Settings, invocation: Invocation) -> Invocation:
    rank_info = ranks.detect_rank_info(invocation)
    invocation = ranks.add_multinode_env(settings, invocation)
    env = {**invocation.env, **ranks.get_master_variables(settings, invocation, rank_info)}
    # A caller that sets LOCAL_RANK has already selected the GPU.
    if not env.get("LOCAL_RANK"):
        env.update(gpu_visibility.assign_gpu(settings, env, rank_info.local_rank))
    for name, value in (
        ("RANK", rank_info.rank),
        ("WORLD_SIZE", rank_info.world_size),
        ("LOCAL_WORLD_SIZE", rank_info.local_world_size),
    ):
        if not env.get(name) and (value or name == "RANK"):
            env[name] = str(value)
    # PBS sets NCPUS. With `ompthreads` it is already per task, and then the tasks do not oversubscribe the node.
    ncpus = invocation.getenv("NCPUS")
    if is_number(ncpus) and int(ncpus) * rank_info.local_world_size > (os.cpu_count() or 0):
        ranks.divide_omp_threads(env, rank_info.local_world_size)
    return invocation.replace(env=env).as_python()
