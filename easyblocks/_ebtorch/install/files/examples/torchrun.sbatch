#!/bin/bash
# One torchrun on each node, with a worker for each GPU. Load the module, then add your account, partition and GPUs:
#   sbatch --gpus-per-node=4 --cpus-per-task=32 torchrun.sbatch [[TORCHRUN_OPTION...] SCRIPT [ARGUMENT...]]
# Without a script, it checks the all-reduce.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00

: "${CONTAINERROOT:?Load the PyTorch module before you submit this job}"
(($#)) || set -- "$CONTAINERROOT/examples/allreduce.py"

# The site's profile may set this.
read -ra options <<<"$EBTORCH_SRUN_OPTIONS"

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "${options[@]}" conda-torchrun "$@"
