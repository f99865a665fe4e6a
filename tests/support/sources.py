"""Small sdists."""

import io
import shutil
import tarfile
import time
from pathlib import Path

from . import REPO, pypi, wheels

# Like torch-scatter's setup.py, it imports torch without declaring it. The package records its build environment.
RECORDING_SETUP = """
import os, setuptools, torch
seen = {{name: os.environ.get(name) for name in ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH", "MAX_JOBS", "FLAVOUR")}}
{extra_code}
open("{name}.py", "w").write(f"torch = {{torch.__version__!r}}; seen = {{seen!r}}; token = {{os.urandom(8).hex()!r}}")
setuptools.setup(name="{name}", version="{version}", py_modules=["{name}"], install_requires={requires})
"""
# torch's large headers would prove no more than this small one.
CXX = """
#include <Python.h>
#include <c10/core/Device.h>
static PyObject *name(PyObject *, PyObject *number) {
    return PyUnicode_FromString(c10::Device(c10::kCUDA, PyLong_AsLong(number)).str().c_str());
}
static PyMethodDef methods[] = {{"name", name, METH_O, ""}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "devices", "", -1, methods};
PyMODINIT_FUNC PyInit_devices() { return PyModule_Create(&module); }
"""
EXTENSION = """
import setuptools, subprocess
from torch.utils import cpp_extension
{extra_code}
setuptools.setup(
    name="{name}", version="{version}", ext_modules=[cpp_extension.{kind}("{name}", ["{file}"])],
    cmdclass={{"build_ext": cpp_extension.BuildExtension}},
)
"""
# It builds faster than setuptools. `prepare` returns the package's code, or None.
BACKEND = """
import pathlib, wheels

def prepare():
    pass
{code}
def build_wheel(directory, *_, **__):
    contents = dict(code=prepare(), requires={requires}, extra_files={files})
    return wheels.write_wheel(pathlib.Path(directory), {name!r}, "1.0", **contents).name

def prepare_metadata_for_build_wheel(directory, *_, **__):
    info = pathlib.Path(directory, "{name}-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text(open("PKG-INFO").read())
    return info.name
"""
# Importing the package prints the version of the torch that built it.
RECORD_TORCH = """
def prepare():
    import torch
    return f"print({torch.__version__!r})"
"""


def write_sdist(directory, name, version, files, *, requires=()):
    directory.mkdir(parents=True, exist_ok=True)
    info = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {"PKG-INFO": info + "".join(f"Requires-Dist: {line}\n" for line in requires), **files}
    path = directory / f"{name}-{version}.tar.gz"
    with tarfile.open(path, "w:gz") as tar_file:
        for member, text in files.items():
            entry = tarfile.TarInfo(f"{name}-{version}/{member}")
            entry.size, entry.mtime = len(text.encode()), time.time()
            tar_file.addfile(entry, io.BytesIO(text.encode()))
    return path


def write_recording_sdist(
    directory, name, version="1.0", *, requires=(), build_requires=None, extra_code="", files=None
):
    files = {
        "setup.py": RECORDING_SETUP.format(name=name, version=version, requires=list(requires), extra_code=extra_code),
        **(files or {}),
    }
    if build_requires:
        files["pyproject.toml"] = f"[build-system]\nrequires = {build_requires}\n"
    return write_sdist(directory, name, version, files, requires=requires)


def write_backend_sdist(directory, name, *, requires=(), build_requires=(), code="", files=None):
    """An sdist with an in-tree build backend. `files` go into its wheel."""
    project = f'[build-system]\nrequires = {list(build_requires)}\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    backend = BACKEND.format(name=name, requires=list(requires), code=code, files=files)
    contents = {"pyproject.toml": project, "backend.py": backend, "wheels.py": Path(wheels.__file__).read_text()}
    return write_sdist(directory, name, "1.0", contents, requires=requires)


def write_cxx_extension(directory, version="1.0", *, code=CXX, extra_code=""):
    setup = EXTENSION.format(
        name="devices", version=version, kind="CppExtension", file="devices.cpp", extra_code=extra_code
    )
    return write_sdist(directory, "devices", version, {"setup.py": setup, "devices.cpp": code})


def write_cuda_extension(directory):
    """Write an sdist with the CUDA kernel that ./run-tests --gpu runs."""
    setup = EXTENSION.format(name="doubling", version="1.0", kind="CUDAExtension", file="doubling.cu", extra_code="")
    code = (REPO / "tools/gpu_run/programs/doubling.cu").read_text()
    return write_sdist(directory, "doubling", "1.0", {"setup.py": setup, "doubling.cu": code})


def add_build_tools(directory, *extra_requirements):
    """Copy the real wheels of setuptools, wheel and `extra_requirements` to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in pypi.download_wheels("setuptools", "wheel", *extra_requirements).glob("*.whl"):
        shutil.copy(path, directory)
