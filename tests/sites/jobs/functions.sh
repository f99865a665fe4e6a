# shellcheck shell=bash
# Functions for the tests' scripts. Each Slurm query takes a second under emulation, so they poll slowly.

# Usage: submit SBATCH_ARGUMENT...
submit() {
    job=$(sbatch --parsable --nodes=1 --output=job.out --error=job.err "$@")
}

is_queued() {
    [[ $(squeue --noheader --jobs="$job") ]]
}

# Usage: await FILE...    Wait until the job has created each FILE, or has ended.
await() {
    local file
    for file; do
        while [[ ! -e $file ]] && is_queued; do sleep 3; done
    done
}

# Wait for the job, print its output, and fail if it failed.
finish() {
    while is_queued; do sleep 3; done
    cat job.out
    cat job.err >&2
    [[ $(scontrol show job "$job") == *JobState=COMPLETED* ]]
}
