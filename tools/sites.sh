#!/bin/bash
# Usage: ./run-tests --sites [PYTEST_ARGUMENT...]   run the tests, on the node that is up or else on a new one
#        ./run-tests --sites nfs-requests           count the requests to NFS for importing the real torch
#        ./run-tests --sites boot | shell [USER] | halt
# shellcheck source=tools/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$REPO"

node() {
    PYTHONPATH=tests python -m sites.node "$@"
}

make_system() {
    print_heading "Making the node's system in .work/sites"
    rm -rf "$WORK/sites/python"
    pip install -qq --no-compile --no-deps --target "$WORK/sites/python" easybuild-{framework,easyblocks}==5.4.1
    as_root "make the node's system" tools/sites-system.sh "$WORK/sites" "$WORK/sites/python"
}

if [[ ${1-} =~ ^(shell|halt)$ ]]; then
    node "$@"
    exit
fi

need_debian_packages debian-archive-keyring e2fsprogs gcc libc6-dev mmdebstrap openssh-client qemu-system-x86
need_conda_package micromamba
need_apptainer
need_torch_image
PATH+=:$WORK/micromamba/bin
mkdir -p "$WORK/sites"
run_once sites/system "$(cksum <tools/sites-system.sh)" make_system
run_once sites/gitpython "" pip download -qq --only-binary :all: --constraint "$PINS" --dest "$WORK/sites/gitpython" GitPython

if ! node is-up; then
    print_heading "Booting the node"
    trap 'node halt' EXIT
    node boot
    [[ ${1-} != boot ]] || trap - EXIT
fi
[[ ${1-} != boot ]] || exit 0
[[ ${1-} != nfs-requests ]] || set -- tests/sites/nfs_requests.py "${@:2}"

print_heading "pytest"
pytest --override-ini testpaths=tests/sites --timeout 3600 --verbose "$@"
