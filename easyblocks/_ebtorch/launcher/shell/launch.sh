# shellcheck shell=bash disable=SC2154 disable=SC2153
# libexec/entry sources this file for every command. It finds a Python for the launcher, on the host or in the container.
set +o posix

# Execute the command that PATH would resolve to without this module.
exec_shadowed_command() {
    local _ET_CANDIDATE
    while TMOUT=0 read -r _ET_CANDIDATE; do
        [[ $_ET_CANDIDATE -ef ${_ET_CANDIDATE%/*}/../libexec/entry || $_ET_CANDIDATE -ef $_ET_ROOT/libexec/entry ]] || break
    done < <(type -aP "${0##*/}")
    [[ $_ET_CANDIDATE ]] && exec "$_ET_CANDIDATE" "$@"
    die "${0##*/} is not available here. Run 'module unload $_ET_MODULE' first." 127
}

die() {
    printf '%s: %s\n' "$_ET_MODULE" "$1" >&2
    exit "${2:-1}"
}

# Usage: exec_launcher MODE ARGUMENT_COUNT PYTHON...
# Python starts with an empty environment. It reads the caller's environment and arguments from a waiting subshell.
exec_launcher() {
    # If the caller has closed standard error, Bash has opened this script on descriptor 2.
    [[ /proc/self/fd/2 -ef $0 ]] && exec 2>&-
    # If a standard descriptor were closed, the pipe would get its number.
    { exec {_ET_PIPE}> >(TMOUT=0 read -r); } </dev/null >/dev/null 2>&1
    exec -c "${@:3}" -BIS -X utf8 "$_ET_REVISION/libexec/launch.py" "$1" $! "$_ET_PIPE" "$2" "$0" "$EBTORCH_ADDONS"
}

if [[ -d /.singularity.d ]]; then
    _ET_LABELS=
    [[ -f /.singularity.d/labels.json ]] && IFS='' TMOUT=0 read -rd '' _ET_LABELS </.singularity.d/labels.json
    # The module's variables reach every container that is started while it is loaded, even when its binds do not.
    [[ /runscripts -ef $_ET_ROOT/runscripts ]] && _ET_MATCH=binds || _ET_MATCH=
    [[ ! $_ET_MATCH && :$PATH: == *":$_ET_ROOT/bin:/runscripts:"* ]] && _ET_MATCH=path
    if [[ $_ET_MATCH == binds && $_ET_LABELS == "$_ET_IMAGE_LABELS" ]]; then
        exec_launcher inside $# "${_ET_IMAGE_PYTHON[@]}"
    elif [[ $_ET_MATCH && $_ET_LABELS == "$_ET_IMAGE_LABELS" ]]; then
        die "this container lacks the module's binds, because APPTAINER_BIND or SINGULARITY_BIND was replaced. Run 'singularity' by name, not by path, or set that variable before 'module load'."
    elif [[ ${0##*/} == activation ]]; then
        # Another image was started with the module loaded: print that image's own $WITH_CONDA.
        # shellcheck disable=SC2016
        exec -c /bin/bash -c 'for f in /.singularity.d/env/*.sh; do . "$f"; done >&2; echo "$WITH_CONDA"'
    elif [[ $_ET_MATCH && ${0##*/} != get-master ]]; then
        exec_shadowed_command "$@"
    fi
fi

# `eb` searches PATH for its Python, and runs it with these arguments.
[[ "$1 $2" == '-c import easybuild.framework' || "$1 $2" == '-m easybuild.main' ]] && exec_shadowed_command "$@"

[[ $EBTORCH_HOST_PYTHON ]] && _ET_HOST_PYTHONS=("$EBTORCH_HOST_PYTHON")
for _ET_CANDIDATE in "${_ET_HOST_PYTHONS[@]}"; do
    [[ -f $_ET_CANDIDATE && -x $_ET_CANDIDATE ]] && exec_launcher "$_ET_SIDE" $# "$_ET_CANDIDATE"
done
# The runtime itself needs no Python.
[[ $0 == */singularity || $0 == */apptainer ]] && exec_shadowed_command "$@"
die "this node needs Python 3.6 or later, and has none in ${_ET_HOST_PYTHONS[*]}. Ask your site to install one, or name one in EBTORCH_HOST_PYTHON."
