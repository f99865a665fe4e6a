#!/bin/bash
# A Ray cluster on the job's nodes, and one script that uses it through ray.init(). Load the module, run
# `pip install ray` if it has none, then add your account, partition and GPUs:
#   sbatch --cpus-per-task=32 --gpus-per-node=4 ray.sbatch [SCRIPT [ARGUMENT...]]
# Without a script, it checks a sum over all nodes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00

: "${CONTAINERROOT:?Load the PyTorch module before you submit this job}"
(($#)) || set -- "$CONTAINERROOT/examples/ray_check.py"

# Whoever can reach Ray's ports can run code as you, unless it asks for a token. It can since Ray 2.52.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# Ray rejects ROCR_VISIBLE_DEVICES unless HIP_VISIBLE_DEVICES is set too.
if [[ $ROCR_VISIBLE_DEVICES && ! $HIP_VISIBLE_DEVICES ]]; then
    HIP_VISIBLE_DEVICES=$(seq -s, 0 "$(tr -cd , <<<"$ROCR_VISIBLE_DEVICES" | wc -c)")
    export HIP_VISIBLE_DEVICES
fi
# Ray's workers take the ports below 20000. This script runs on the head.
port=$((20000 + SLURM_JOB_ID % 9000))
export RAY_ADDRESS=$SLURMD_NODENAME:$port

# The site's profile may set this.
read -ra options <<<"$EBTORCH_SRUN_OPTIONS"
options+=(--kill-on-bad-exit --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
# Left alone, Ray would count all of a node's processors.
start=(python -m ray.scripts.scripts start --block --num-cpus="$SLURM_CPUS_PER_TASK")

# Usage: wait_for COUNT    Wait until Ray has COUNT nodes. Fails if one of the steps ends first.
wait_for() {
    python "$CONTAINERROOT/examples/ray_check.py" --wait-for "$1" &
    wait -n && [[ ! -d /proc/$! ]]
}

srun "${options[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${start[@]}" --head --port="$port" \
    --include-dashboard=false --temp-dir="${EBTORCH_NODE_DIR:-/tmp}/ray-$SLURM_JOB_ID" &
wait_for 1 || exit
if ((others = SLURM_JOB_NUM_NODES - 1)); then
    srun "${options[@]}" --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" "${start[@]}" \
        --address="$RAY_ADDRESS" &
    wait_for "$SLURM_JOB_NUM_NODES" || exit
fi

# Slurm ends Ray with the job. `ray stop` would also end the Rays of your other jobs on these nodes.
python -u "$@"
