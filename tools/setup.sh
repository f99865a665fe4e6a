# shellcheck shell=bash
# What ./demo, ./run-tests and ./benchmark need on Debian or Ubuntu. Everything goes into .work, and is kept.

set -euo pipefail
REPO=$(cd "${BASH_SOURCE[0]%/*}/.." && pwd)
WORK=$REPO/.work
TORCH_VERSION=2.13.0
# Every package from PyPI comes in the release that this file names.
PINS=$REPO/tools/pins.txt
mkdir -p "$WORK"
# pip does not compile what it installs here. Python compiles the little that is used, and must be able to keep it.
unset PYTHONDONTWRITEBYTECODE

print_heading() {
    printf '\n== %s\n' "$*"
}

# Usage: as_root REASON COMMAND...
as_root() {
    if ((EUID == 0)); then
        "${@:2}"
    else
        echo "Using sudo to $1."
        sudo --preserve-env=DEBIAN_FRONTEND,http_proxy "${@:2}"
    fi
}

need_debian_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    print_heading "Installing ${missing[*]}"
    as_root "update the package lists" apt-get -qq update
    DEBIAN_FRONTEND=noninteractive as_root "install ${missing[*]}" \
        apt-get -qq install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Usage: run_once NAME INPUTS COMMAND...    Runs the command unless it has succeeded with the same inputs.
run_once() {
    local stamp=$WORK/$1.done
    [[ -f $stamp && $(<"$stamp") == "$2" ]] && return
    rm -f "$stamp"
    "${@:3}"
    printf %s "$2" >"$stamp"
}

# Usage: in_background COMMAND...    wait_for_background fails if one of them has failed.
background=()
in_background() {
    "$@" &
    background+=($!)
}

wait_for_background() {
    local pid
    for pid in "${background[@]}"; do
        wait "$pid"
    done
    background=()
}

# Usage: make_venv NAME PIP_ARGUMENT...
make_venv() {
    print_heading "Installing ${*:2} in .work/$1"
    [[ -x $WORK/$1/bin/python ]] || "${VENV_PYTHON:-$WORK/venv/bin/python}" -m venv --without-pip "$WORK/$1"
    # A build of ebtorch reads only the variable.
    PIP_CONSTRAINT=$PINS "$WORK/venv/bin/pip" --python "$WORK/$1/bin/python" install -qq --no-compile "${@:2}"
}

make_main_venv() {
    local python
    python=python$(<"$REPO/.python-version")
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        echo "The development tools need $python, with its ensurepip module, on PATH." >&2
        exit 1
    fi
    rm -f "$WORK"/ebtorch*.done
    "$python" -m venv --clear "$WORK/venv"
    make_venv venv easybuild==5.4.1 py-rattler
}

need_easybuild() {
    run_once venv "$(<"$REPO/.python-version")" make_main_venv
    PATH=$WORK/venv/bin:$PATH
}

# Usage: need_ebtorch EXTRA    A strict editable install links file by file, so a new file needs a new install.
need_ebtorch() {
    local files
    files=$(cd "$REPO" && { cat setup.cfg "$PINS" && find easyblocks easyconfigs generator patches -type f ! -name '*.pyc'; } | cksum)
    [[ -d $REPO/build ]] || rm -f "$WORK"/ebtorch*.done
    run_once "ebtorch-$1" "$files" make_venv venv --config-settings editable_mode=strict --editable "${REPO}[$1]"
}

# Usage: need_conda_package NAME[=VERSION] [MORE...]    Installs from conda-forge, in .work/NAME or .work/NAME-VERSION.
need_conda_package() {
    run_once "${1/=/-}" "${*:2} $(cksum <"$REPO/tools/conda_install.py")" install_conda_package "$@"
}

install_conda_package() {
    print_heading "Installing $1 from conda-forge in .work/${1/=/-}"
    python "$REPO/tools/conda_install.py" "$WORK/${1/=/-}" "$@"
}

# As a site's own would be.
need_site_mpis() {
    need_conda_package openmpi=5.0
    need_conda_package mpich=4.3
}

need_lmod() {
    need_conda_package lmod
    export LMOD_INIT=$WORK/lmod/lmod/lmod/init/bash LMOD_CMD=$WORK/lmod/lmod/lmod/libexec/lmod
}

need_apptainer() {
    if ! type -P apptainer >/dev/null; then
        need_conda_package apptainer
        PATH=$WORK/apptainer/bin:$PATH
    fi
    if ! unshare --user --map-root-user true; then
        echo "Apptainer needs user namespaces, which this machine forbids. See 'Requirements' in README.md." >&2
        exit 1
    fi
}

make_base_system() {
    local release mirror
    # shellcheck source=/dev/null
    release=$(source /etc/os-release && echo "$VERSION_CODENAME")
    [[ $(apt-get indextargets) ]] || as_root "update the package lists" apt-get -qq update
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $release" 'Component: main' | sed -n 1p)
    print_heading "Making a minimal $release system with Python in .work/base"
    # shellcheck disable=SC2016
    as_root "run debootstrap" bash -eo pipefail -c '
        rm -rf "$1"
        debootstrap --variant=minbase --components=main"$5" --include=python3,python3-venv,python3-pip,libgomp1,git \
            "$2" "$1" "$3" | grep --line-buffered -E "^I: (Installing|Unpacking the|Configuring the|Base)|^E:"
        rm -rf "$1"/dev/* "$1"/var/cache/apt/* "$1"/var/lib/apt/lists/* "$1"/usr/share/{doc,locale,man}
        chown -R "$4" "$1"' \
        - "$WORK/base" "$release" "$mirror" "$EUID:$(id -g)" "$(grep -qx ID=ubuntu /etc/os-release && echo ,universe)"
}

download_torch() {
    # pip evaluates environment markers for the interpreter that runs it, even with --python-version.
    local download=(pip --python "$WORK/base/usr/bin/python3" download -qq --dest "$WORK/wheels" --only-binary :all:)
    print_heading "Downloading torch $TORCH_VERSION for CPUs"
    # PyPI has only the CUDA build. Take the CPU one from pip's own sources if they have it, else from PyTorch.
    "${download[@]}" --no-deps "torch==$TORCH_VERSION+cpu" 2>/dev/null ||
        "${download[@]}" --no-deps "torch==$TORCH_VERSION+cpu" --index-url https://download.pytorch.org/whl/cpu
    "${download[@]}" --constraint "$PINS" "$WORK"/wheels/torch-*.whl numpy
}

make_torch_image() {
    print_heading "Making the image .work/pytorch-$TORCH_VERSION-cpu.sif"
    rm -rf "$WORK/rootfs"
    cp -a "$WORK/base/." "$WORK/rootfs"
    apptainer --silent exec --userns --writable --contain --no-home --cleanenv --pwd / --bind "$WORK/wheels:/mnt" \
        --env PIP_BREAK_SYSTEM_PACKAGES=1,PIP_ROOT_USER_ACTION=ignore "$WORK/rootfs" \
        python3 -m pip install -q --no-cache-dir --no-index --find-links /mnt torch numpy
    apptainer --silent build --force --mksquashfs-args '-comp lz4' "$WORK/pytorch-$TORCH_VERSION-cpu.sif" "$WORK/rootfs"
}

# The same, with what torch.compile and extensions need. Unpacking the packages needs no root, unlike installing them.
make_devel_image() {
    local root=$WORK/devel/root package
    print_heading "Making the image .work/pytorch-$TORCH_VERSION-cpu-devel.sif, with compilers"
    rm -rf "$WORK/devel"
    mkdir -p "$WORK/devel/partial"
    cp -al "$WORK/rootfs/." "$root"
    apt-get -qq install --download-only --no-install-recommends -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::status="$root/var/lib/dpkg/status" -o Dir::Cache="$WORK/devel" -o Dir::Cache::archives=. \
        g++ ninja-build python3-dev
    for package in "$WORK"/devel/*.deb; do
        dpkg-deb --fsys-tarfile "$package" |
            tar -xC "$root" --keep-directory-symlink --no-same-owner --exclude=./usr/share --exclude='*san.*'
    done
    ln -s gcc "$root/usr/bin/cc"
    ln -s g++ "$root/usr/bin/c++"
    apptainer --silent build --force --mksquashfs-args '-comp lz4' "$WORK/pytorch-$TORCH_VERSION-cpu-devel.sif" "$root"
    rm -rf "$WORK/devel"
}

need_base_system() {
    need_debian_packages debootstrap
    run_once base "" make_base_system
}

need_torch_image() {
    need_base_system
    run_once wheels "$TORCH_VERSION" download_torch
    run_once image "$TORCH_VERSION" make_torch_image
}

need_devel_image() {
    need_torch_image
    run_once devel-image "$TORCH_VERSION" make_devel_image
}
