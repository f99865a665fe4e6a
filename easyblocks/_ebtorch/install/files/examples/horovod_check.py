"""Check that Horovod joins all tasks and averages their gradients. It uses the CPUs."""

import os
import socket
import sys

import horovod.torch as hvd
import torch

hvd.init()
rank, size = hvd.rank(), hvd.size()
# An MPI that cannot talk to the launcher makes each task a run of its own.
if size != int(os.environ.get("SLURM_STEP_NUM_TASKS", size)):
    sys.exit(f"Horovod has {size} of the step's tasks. Choose the image's kind of MPI with SLURM_MPI_TYPE.")

weight = torch.nn.Parameter(torch.zeros(1))
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), named_parameters=[("weight", weight)])
(-(rank + 1) * weight).sum().backward()
optimizer.step()
if abs(weight.item() - (size + 1) / 2) > 1e-4 * size:
    sys.exit(f"rank {rank}: the mean of the gradients is wrong")
print(f"rank {rank} of {size}: {socket.gethostname()}, weight {weight.item():g}\n", end="", flush=True)
