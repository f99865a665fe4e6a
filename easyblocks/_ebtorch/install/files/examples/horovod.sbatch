#!/bin/bash
# Horovod, with one task for each GPU. Load a module that has it, then add your account, partition and GPUs:
#   sbatch --ntasks-per-node=4 --gpus-per-node=4 horovod.sbatch [SCRIPT [ARGUMENT...]]
# Without a script, it checks a step of training.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:10:00

: "${CONTAINERROOT:?Load the PyTorch module before you submit this job}"
(($#)) || set -- "$CONTAINERROOT/examples/horovod_check.py"

# The site's profile may set this.
read -ra options <<<"$EBTORCH_SRUN_OPTIONS"
[[ $SLURM_CPUS_PER_TASK ]] && options+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")

# pmi2 suits an image with MPICH. For Open MPI, submit with SLURM_MPI_TYPE=pmix.
srun --kill-on-bad-exit --mpi="${SLURM_MPI_TYPE:-pmi2}" "${options[@]}" python -u "$@"
