"""Real images of the kinds that sites use. All except REAL contain a stub torch, which keeps tests fast.

LAYOUTS differ in the location of Python. FAMILIES imitate the catalogue's images, as their Dockerfiles and release
notes describe them. Together they cover the catalogue's Python versions.
"""

import hashlib
import inspect
import shutil

from . import REPO, WORK, build_once, roots, run, wheels
from .roots import BASE, PATH, build_sif

__all__ = [
    "BASE",
    "CONDA",
    "FAMILIES",
    "LAYOUTS",
    "PYTHON_VERSIONS",
    "REAL",
    "TORCH",
    "build_sif",
    "get_devel_sif",
    "get_oci_archive",
    "get_sif",
]

REAL = WORK / "pytorch-2.13.0-cpu.sif"
CONDA = "/opt/miniconda3/envs/pytorch"
# What each image holds, as easyconfig parameters.
LAYOUTS = {
    "system": {"version": "2.13.0", "accelerator": "cpu"},
    "conda": {"version": "2.2.0", "accelerator": "rocm", "accelerator_version": "5.6.1"},
    "venv": {"version": "2.4.0", "accelerator": "cuda", "accelerator_version": "12.5"},
}
FAMILIES = {
    "pytorch-conda": {"version": "2.2.0", "accelerator": "cuda", "accelerator_version": "12.1"},
    "pytorch-system": {"version": "2.10.0", "accelerator": "cuda", "accelerator_version": "12.8"},
    "ngc": {"version": "2.10.0", "accelerator": "cuda", "accelerator_version": "13.1"},
    "rocm": {"version": "2.0.1", "accelerator": "rocm", "accelerator_version": "5.6"},
    "lumi-conda": {"version": "2.7.1", "accelerator": "rocm", "accelerator_version": "6.2.4"},
    "lumi-venv": {"version": "2.10.0", "accelerator": "rocm", "accelerator_version": "7.0"},
}
# Each has an image python-VERSION. The last is free-threaded.
PYTHON_VERSIONS = ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15", "3.14t"]
TORCH = {
    "system": {"version": "2.13.0+cpu"},
    "conda": {"version": "2.2.0+rocm5.6", "hip": "5.6.31061-8c743ae5d"},
    "venv": {"version": "2.4.0a0+f70bd71a48.nv24.6", "cuda": "12.5"},
    "pytorch-conda": {"version": "2.2.0", "cuda": "12.1"},
    "pytorch-system": {"version": "2.10.0+cu128", "cuda": "12.8"},
    "ngc": {"version": "2.10.0a0+b4e4ee81d3.nv25.12", "cuda": "13.1"},
    "rocm": {"version": "2.0.1", "hip": "5.6.31061-8c743ae5d"},
    "lumi-conda": {"version": "2.7.1+rocm6.2.4", "hip": "6.2.0"},
    "lumi-venv": {"version": "2.10.0+rocm7.0", "hip": "7.0.0"},
}


def get_sif(name):
    """Return the SIF for one of LAYOUTS or FAMILIES, or one without torch: `bare` (Debian's Python) or `python`."""
    return _get_cached_image(name, f"{name}.sif", roots.Root.write_sif)


def get_devel_sif():
    """Return REAL with compilers added. The lock keeps two workers from building it concurrently."""
    run(["flock", WORK / "devel-image.lock", "bash", "-c", "source tools/setup.sh; need_devel_image"], cwd=REPO)
    return REAL.with_name(f"{REAL.stem}-devel.sif")


def get_oci_archive(name="python"):
    """Return the image `name` as an archive, for image_uri = 'oci-archive:PATH'."""
    return _get_cached_image(name, f"{name}.tar", roots.Root.write_oci_archive)


def _get_cached_image(name, filename, write_image):
    """Build the image with its `_build_NAME` recipe, unless the cache has one from the same source code."""
    version = name.removeprefix("python-")
    if version in PYTHON_VERSIONS:
        recipe, argument = _build_relocated_python, version
    else:
        recipe, argument = globals()["_build_" + name.replace("-", "_")], TORCH.get(name)
    inputs = [
        *map(inspect.getsource, (recipe, roots, wheels.write_wheel)),
        wheels.STUB_TORCH_CODE,
        wheels.MAIN,
        argument,
    ]

    def build_image(directory):
        (directory / "work").mkdir()
        root = roots.Root(directory / "work")
        recipe(root, argument)
        write_image(root, directory / filename)
        shutil.rmtree(root.directory)

    return (
        build_once(
            WORK / "images" / f"{filename}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}", build_image
        )
        / filename
    )


def _build_bare(root, torch):
    pass


def _build_system(root, torch):
    root.install_torch("python3", torch)


def _build_conda(root, torch):
    # The oldest Python that images in the catalogue have.
    root.install_conda_packages(CONDA, "python=3.8", "pip")
    root.install_torch(f"{CONDA}/bin/python", torch)
    root.write(
        "/opt/miniconda3/activate", f"export PATH={CONDA}/bin:$PATH CONDA_PREFIX={CONDA} SET_BY_ACTIVATION=yes\n"
    )
    root.write("/.singularity.d/env/80-image.sh", "export WITH_CONDA='source /opt/miniconda3/activate pytorch'\n")


def _build_venv(root, torch):
    root.run("python3", "-m", "venv", "/opt/venv")
    root.install_torch("/opt/venv/bin/python", torch)
    root.write("/.singularity.d/env/80-image.sh", "export CUDA_HOME=${CUDA_HOME:-/opt/image-cuda}\n")


def _build_python(root, torch):
    """python:3.10, whose pip is the one that came with that Python. Like the -slim image, it has no compilers."""
    root.install_python("3.10", "pip=23.0.1")
    root.set_oci_config(PATH=f"/usr/local/bin:{PATH}", LANG="C.UTF-8", cmd=["python3"])


def _build_relocated_python(root, version):
    """A conda environment that was created elsewhere and copied to /opt/conda, so its compiled-in prefix is wrong."""
    root.remove_debian_python()
    root.remove_git()
    package = "python-freethreading" if version.endswith("t") else "python"
    root.install_conda_packages("/opt/original", f"{package}={version.rstrip('t')}", "pip")
    (root.path / "opt/original").rename(root.path / "opt/conda")
    root.install_torch("/opt/conda/bin/python", {"version": "2.13.0+cpu"})
    root.set_oci_config(PATH=f"/opt/conda/bin:{PATH}")


def _build_without_pip(root, torch):
    root.install_torch("python3", {"version": "2.13.0+cpu"})
    root.remove("usr/lib/python3*/ensurepip usr/share/python-wheels usr/lib/python3/dist-packages/pip* usr/bin/pip*")


def _build_pytorch_conda(root, torch):
    """pytorch/pytorch before 2.10: conda's base environment is on PATH, and there is no other Python and no git."""
    root.remove_debian_python()
    root.remove_git()
    root.install_conda_packages("/opt/conda", "python=3.9", "pip")
    root.install_torch("/opt/conda/bin/python", torch)
    root.set_oci_config(
        PATH=f"/usr/local/nvidia/bin:/usr/local/cuda/bin:/opt/conda/bin:{PATH}",
        LD_LIBRARY_PATH="/usr/local/nvidia/lib:/usr/local/nvidia/lib64",
        NVIDIA_VISIBLE_DEVICES="all",
        PYTORCH_VERSION=torch["version"],
        cmd=["/bin/bash"],
    )


def _build_pytorch_system(root, torch):
    """pytorch/pytorch from 2.10: the system's Python, which is externally managed and has no ensurepip."""
    root.remove_git()
    root.install_torch("python3", torch)
    root.remove("usr/lib/python3*/ensurepip usr/share/python-wheels")
    root.create_symlink("/usr/bin/python", "python3")
    root.set_oci_config(
        PATH=f"/usr/local/nvidia/bin:/usr/local/cuda/bin:{PATH}",
        LD_LIBRARY_PATH="/usr/local/nvidia/lib:/usr/local/nvidia/lib64",
        NVIDIA_VISIBLE_DEVICES="all",
        cmd=["/bin/bash"],
    )


def _build_ngc(root, torch):
    """nvcr.io/nvidia/pytorch: many environment variables, pip constraints, and an entrypoint that checks the node."""
    root.install_torch("python3", torch)
    root.create_symlink("/usr/bin/python", "python3")
    root.write("/etc/pip/constraint.txt", f"torch=={torch['version']}\nnumpy==1.0\n")
    root.write("/usr/local/cuda/bin/nvcc", "#!/bin/sh\necho 'a stub for nvcc'\n")
    root.write("/etc/shinit_v2", "export SET_BY_BASH_ENV=yes\n")
    root.write("/etc/bash.bashrc", ". /etc/shinit_v2\n")
    entrypoint = """#!/bin/bash
        printf '\\n=============\\n== PyTorch ==\\n=============\\n\\n'
        export SET_BY_ENTRYPOINT=yes ENTRYPOINT_NODE=$(uname -n)
        if [[ ! -e /dev/nvidiactl ]]; then
            echo 'WARNING: this node has no NVIDIA driver.'
            export NVIDIA_CPU_ONLY=1
        fi
        (($#)) || set -- /bin/bash
        exec "$@"
    """
    root.write("/opt/nvidia/nvidia_entrypoint.sh", entrypoint)
    root.set_oci_config(
        PATH=f"/usr/local/nvidia/bin:/usr/local/cuda/bin:{PATH}",
        LD_LIBRARY_PATH="/usr/local/cuda/compat/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64",
        LIBRARY_PATH="/usr/local/cuda/lib64/stubs:",
        CUDA_HOME="/usr/local/cuda",
        ENV="/etc/shinit_v2",
        BASH_ENV="/etc/bash.bashrc",
        LC_ALL="C.UTF-8",
        PIP_CONSTRAINT="/etc/pip/constraint.txt",
        PIP_BREAK_SYSTEM_PACKAGES="1",
        TORCH_CUDA_ARCH_LIST="7.5 8.0 8.6 9.0 10.0 12.0+PTX",
        OMP_NUM_THREADS="1",
        NVIDIA_REQUIRE_CUDA="cuda>=9.0",
        entrypoint=["/opt/nvidia/nvidia_entrypoint.sh"],
    )


def _build_rocm(root, torch):
    """rocm/pytorch: a conda environment that is on PATH but not activated, before the system's Python."""
    root.install_conda_packages("/opt/conda/envs/py_3.8", "python=3.8", "pip")
    root.install_torch("/opt/conda/envs/py_3.8/bin/python", torch)
    root.write("/opt/rocm-5.6.0/bin/hipcc", "#!/bin/sh\necho 'a stub for hipcc'\n")
    root.create_symlink("/opt/rocm", "rocm-5.6.0")
    root.set_oci_config(
        PATH=f"/opt/rocm/bin:/opt/conda/envs/py_3.8/bin:/opt/conda/bin:{PATH}",
        ROCM_PATH="/opt/rocm",
        PYTORCH_ROCM_ARCH="gfx900;gfx906;gfx908;gfx90a;gfx1030",
        cmd=["bash"],
    )


def _build_lumi_conda(root, torch):
    """LUMI's older images: there is no Python until the command in $WITH_CONDA has run."""
    root.remove_debian_python()
    root.remove_git()
    root.install_conda_packages(CONDA, "python=3.13", "pip")
    root.install_torch(f"{CONDA}/bin/python", torch)
    activate = """
        export CONDA_PREFIX=/opt/miniconda3/envs/$1 CONDA_DEFAULT_ENV=$1
        export PATH=$CONDA_PREFIX/bin:/opt/miniconda3/condabin:$PATH PS1="($1) $PS1"
    """
    root.write("/opt/miniconda3/bin/activate", activate)
    root.write("/opt/rocm/bin/hipcc", "#!/bin/sh\necho 'a stub for hipcc'\n")
    root.set_oci_config(
        PATH=f"/opt/rocm/bin:{PATH}",
        LD_LIBRARY_PATH="/opt/rocm/lib:/opt/aws-ofi-rccl",
        ROCM_PATH="/opt/rocm",
        WITH_CONDA="source /opt/miniconda3/bin/activate pytorch",
    )


def _build_lumi_venv(root, torch):
    """The LUMI AI Factory's images: a venv on PATH and PYTHONPATH, and an entrypoint that reads Slurm's variables."""
    root.install_python("3.12")
    root.remove_git()
    root.run("/usr/local/bin/python3", "-m", "venv", "/opt/venv")
    root.install_torch("/opt/venv/bin/python", torch)
    entrypoint = """#!/usr/bin/env bash
        [[ $SLURM_NNODES == 1 && ! $SLURM_GPUS_ON_NODE ]] && export FI_HMEM_DISABLE_P2P=1
        [[ $ROCR_USE_SLURM_LOCALID == 1 && $SLURM_LOCALID ]] && export ROCR_VISIBLE_DEVICES=$SLURM_LOCALID
        exec "$@"
    """
    root.write("/opt/oci-entrypoint.sh", entrypoint)
    root.set_oci_config(
        PATH=f"/opt/venv/bin:{PATH}",
        PYTHONPATH="/opt/venv/lib/python3.12/site-packages:",
        entrypoint=["/opt/oci-entrypoint.sh"],
    )
