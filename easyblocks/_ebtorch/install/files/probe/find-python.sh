# shellcheck shell=bash
# In the image: activate its environment, and describe each Python that might be the one with torch.
# Usage: find-python.sh ENTRYPOINT_SECONDS LAYER_MOUNT TOOLS_DIRECTORY PYTHON [COMMAND...]
# TOOLS_DIRECTORY and PYTHON may be empty. The results are written beside this file.

output=${BASH_SOURCE[0]%/*} seconds=$1 layer=$2 tools=$3 requested_python=$4
shift 4
# shellcheck source=easyblocks/_ebtorch/install/files/probe/entrypoint.sh
source "$output/entrypoint.sh"
env -0 >"$output/environment"

activate_environment() {
    local script
    if [[ -d ${requested_python%/bin/*}/conda-meta && ! ($WITH_CONDA && $requested_python != "$layer"/*) ]]; then
        export CONDA_PREFIX=${requested_python%/bin/*}
        for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
            # shellcheck source=/dev/null
            [[ -f $script ]] && source "$script"
        done
    elif [[ $WITH_CONDA ]]; then
        eval "$WITH_CONDA"
    fi
}
activate_environment >&2
env -0 >"$output/activated"
apply_entrypoint "$output" "$seconds"

candidates=("$requested_python")
if [[ ! $requested_python ]]; then
    candidates=("$(type -P python3)" "$(type -P python)" "$VIRTUAL_ENV/bin/python")
    for marker in /*/{pyvenv.cfg,conda-meta} /opt/*/{pyvenv.cfg,conda-meta} /opt/*/envs/*/conda-meta; do
        [[ -e $marker && $marker != /tmp/* ]] && candidates+=("${marker%/*}/bin/python")
    done
fi
n=100
for python in "${candidates[@]}"; do
    [[ -x $python ]] || continue
    "$python" -s "$output/describe.py" "$output/python-$((n++)).json" "$tools" "$@"
    # The first two are on PATH. One of those with torch is the image's intended Python.
    [[ $python == "${candidates[0]}" || $python == "${candidates[1]}" ]] &&
        grep -qs '"has_torch": true' "$output"/python-*.json && break
done
exit 0
