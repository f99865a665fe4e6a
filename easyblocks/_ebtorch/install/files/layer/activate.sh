#!/bin/bash
# In the image: write the environment before and after a conda environment's activation.
# Usage: activate.sh PREFIX BEFORE_FILE AFTER_FILE

_ET_AFTER=$3
env -0 >"$2"
export CONDA_PREFIX=$1
set --
for _ET_SCRIPT in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    [[ -f $_ET_SCRIPT ]] && source "$_ET_SCRIPT"
done
env -0 >"$_ET_AFTER"
