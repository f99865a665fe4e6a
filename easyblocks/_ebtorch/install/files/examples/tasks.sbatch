#!/bin/bash
# One task for each GPU. Load the module, then add your account, partition and GPUs:
#   sbatch --ntasks-per-node=4 --gpus-per-node=4 tasks.sbatch [SCRIPT [ARGUMENT...]]
# Without a script, it checks the all-reduce.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:10:00

: "${CONTAINERROOT:?Load the PyTorch module before you submit this job}"
(($#)) || set -- "$CONTAINERROOT/examples/allreduce.py"

# The site's profile may set these two.
read -ra options <<<"$EBTORCH_SRUN_OPTIONS"
# In some releases of Slurm, srun does not inherit this.
[[ $SLURM_CPUS_PER_TASK ]] && options+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")
# CPU masks are for whole nodes, and Slurm refuses a step whose masks exceed the job's share of a node.
if [[ $EBTORCH_CPU_BIND ]]; then
    if srun "${options[@]}" --cpu-bind="$EBTORCH_CPU_BIND" true </dev/null; then
        options+=("--cpu-bind=$EBTORCH_CPU_BIND")
    else
        echo "srun refuses EBTORCH_CPU_BIND=$EBTORCH_CPU_BIND in this job. Using Slurm's default CPU binding." >&2
    fi
fi

srun --kill-on-bad-exit "${options[@]}" conda-python-distributed -u "$@"
