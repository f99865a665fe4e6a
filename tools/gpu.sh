#!/bin/bash
# ./run-tests --gpu. Only `pack` and `rehearse` use the network. See docs/gpu.md.
tools=$(cd "$(dirname "$0")" && pwd)

case ${1-} in
pack)
    # shellcheck source=tools/setup.sh
    source "$tools/setup.sh"
    need_easybuild
    need_lmod
    need_conda_package apptainer
    ;;
rehearse)
    exec "$tools/../run-tests" -m long tests/gpu "${@:2}"
    ;;
esac
exec "${PYTHON:-python3}" -Bc 'import sys; sys.path[0] = sys.argv.pop(1); from gpu_run.main import main; main()' "$tools" "$@"
