# shellcheck shell=bash
# In the image: find its entrypoint, and test whether that runs the command that it is given.

# Sets `entrypoint` to the arguments that a command would be appended to.
find_entrypoint() {
    local runscript=/.singularity.d/runscript OCI_ENTRYPOINT=
    entrypoint=()
    if grep -qs '^OCI_ENTRYPOINT=' "$runscript"; then
        # The runscript of a pulled image evaluates its arguments in a shell, so take the entrypoint's own arguments.
        eval "$(sed -n '/^OCI_CMD=/q; /^OCI_ENTRYPOINT=/,$p' "$runscript")"
        eval "entrypoint=($OCI_ENTRYPOINT)"
    elif [[ -x $runscript ]]; then
        entrypoint=("$runscript")
    fi
}

# Usage: apply_entrypoint DIRECTORY TIMEOUT_SECONDS
# If the entrypoint runs a command, writes its arguments to DIRECTORY and exports its environment variables.
apply_entrypoint() {
    local entrypoint variable status
    find_entrypoint
    ((${#entrypoint[@]})) || return 0
    # Arguments without special characters survive a script that splits or evaluates its arguments. timeout leads a process group of its own.
    timeout --signal=KILL "$2" "${entrypoint[@]}" /bin/cp /proc/self/environ "$1/entered" </dev/null &>/dev/null &
    wait $! 2>/dev/null
    status=$?
    kill -KILL -- -$! 2>/dev/null
    [[ $status == 0 && -s $1/entered ]] || return 0
    printf '%s\0' "${entrypoint[@]}" >"$1/entrypoint"
    while IFS= read -rd '' variable; do
        export "${variable?}" 2>/dev/null
    done <"$1/entered"
}
