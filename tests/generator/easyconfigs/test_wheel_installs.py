"""A wheel cell with a stub torch, installed on the stub toolchain. test_real_wheels.py has the real one."""

import shutil
from pathlib import Path

import pytest

from ebtorch.easyconfigs import wheel_build
from support import WORK, index, native, sources, toolchain, wheels

pytestmark = pytest.mark.slow
SUFFIX = "-CUDA-13.0.2-whl"
SETUPTOOLS = {"setuptools": "setuptools-80.9.0-py3-none-any.whl"}
PRINT_VERSIONS = 'print(*(__import__(name).__version__ for name in ("numpy", "fsspec", "setuptools", "torchvision")))'
# Makes every name that a dependent imports from torch exist, as a class, a decorator or a constant.
MOCK_ATTRIBUTES = """
import importlib.machinery, sys

class Kind(type):
    def __getattr__(cls, name):
        return __getattr__(name)

class Anything(metaclass=Kind):
    def __init__(self, *args, **kwargs): pass
    def __call__(self, *args, **kwargs): return args[0] if args else self
    def __getattr__(self, name): return __getattr__(name)

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Kind(name, (Anything,), {})

class Submodules:
    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("torch.") else None
    def create_module(self, spec): pass
    def exec_module(self, module): module.__getattr__ = __getattr__

sys.meta_path.append(Submodules())
del cuda
from_numpy = lambda array: array
"""


@pytest.fixture
def robot_option(maintainer):
    """The option with which eb finds PyTorch-tools."""
    return f"--robot={maintainer.output}"


@pytest.fixture
def make_easyconfig(maintainer, tmp_path):
    """Return a function that generates the easyconfig of a CUDA cell. Its index runs until the test ends."""
    directory = tmp_path / "index"
    native.download_files(directory, SETUPTOOLS)
    libraries = {
        f"nvidia/cu13/lib/{path.name}": path.read_bytes() for path in native.build_cuda_libraries(tmp_path / "own", 2)
    }
    # As in cuSPARSELt's wheels for aarch64.
    tag = {"nvidia_cusparse-12.6.dist-info/WHEEL": "Wheel-Version: 1.0\nTag: py3-none-manylinux2014_sbsa\n"}
    wheels.write_wheel(directory, "nvidia_cusparse", "12.6", extra_files=libraries | tag)
    wheels.write_wheel(directory, "fsspec", "2026.1")
    wheels.write_wheel(directory, "broken", "1.0", code="raise ImportError('it is broken')\n")

    def generate_easyconfig(cuda="13.0", program=False, extra_settings=""):
        code = wheels.STUB_TORCH_CODE.format(version="2.13.0", cuda=cuda, hip=None) + MOCK_ATTRIBUTES
        requirements = ["setuptools>=77.0.3", "networkx", "nvidia-cusparse", "fsspec>=2026"]
        torch = wheels.write_wheel(directory, "torch", "2.13.0", code=code, requires=requirements, scripts=["torchrun"])
        native.add_files(torch, {"torch/share/cmake/Torch/TorchConfig.cmake": "", "torch/lib/libtorch.so": ""})
        # Like the executables in ninja's and ruff's wheels, it has no RPATH, which eb would reject.
        native.add_files(
            torch, {"torch-2.13.0.data/scripts/program": Path("/bin/true").read_bytes()} if program else {}
        )
        entry = "pytorch: 2.13.0, toolchain: foss/2023a, accelerator: cuda/13.0.2, wheels: torch, arch: x86_64"
        maintainer.write_matrix(f"builds: [{{{entry}, pip_index_url: '{server.url}/simple', {extra_settings}}}]")
        maintainer.run("lock")
        maintainer.run("generate")
        return maintainer.output / f"PyTorch-2.13.0-foss-2023a{SUFFIX}.eb"

    with index.serve_directory(directory) as server:
        yield generate_easyconfig


def test_wheel_cell_installs_keeps_its_libraries_and_supports_dependents(make_easyconfig, tmp_path, upstream):
    site = native.NativeSite(tmp_path / "site")
    path = make_easyconfig(program=True)
    site.eb(
        *path.parent.glob("PyTorch-tools-*"),
        path,
        *site.write_dependents(upstream, list(native.DEPENDENTS)[:2], ("2.13.0", SUFFIX)),
    )
    native.build_cuda_libraries(tmp_path / "other", 1)
    wheels.write_wheel(tmp_path / "mine", "setuptools", "99.0")
    wheels.write_stub_torch(tmp_path / "mine", "2.16.0")
    for version, torch in ("0.28.0", "2.13.0"), ("0.31.0", "2.16.0"):
        wheels.write_wheel(tmp_path / "mine", "torchvision", version, requires=[f"torch=={torch}"])
    packages = site.path / f"software/PyTorch/2.13.0-foss-2023a{SUFFIX}/revisions/1/{toolchain.SITE}"
    lines = site.sh(f"""
        module load THOP PyTorch-Ignite
        echo "$LD_LIBRARY_PATH" | tr : '\\n' | tail -n 1
        echo "$CMAKE_PREFIX_PATH" | tr : '\\n' | grep '/torch$'
        LD_LIBRARY_PATH={tmp_path}/other:$LD_LIBRARY_PATH \\
            python -c 'import ctypes; print(ctypes.CDLL("{packages}/nvidia/cu13/lib/libcusparse.so").release())'
        PYTHONPATH={native.get_newest_pip()}:$PYTHONPATH python -m pip check
        module load Python-bundle-PyPI SciPy-bundle
        python -m venv --without-pip --system-site-packages venv
        venv/bin/python -m pip -q install --no-index --find-links {tmp_path}/mine torchvision setuptools==99
        venv/bin/python -c 'import ignite, thop; {PRINT_VERSIONS}'
    """).stdout.splitlines()
    pip_check_output = "No broken requirements found."
    assert lines == [f"{packages}/torch/lib", f"{packages}/torch", "2", pip_check_output, "1.25.1 2026.1 99.0 0.28.0"]

    tcl = "--module-only", "--rebuild", "--module-syntax=Tcl", f"--installpath-modules={tmp_path}/tcl"
    site.eb(*path.parent.glob("PyTorch-tools-*"), path, *tcl, env={"MODULEPATH": str(toolchain.get_module_path())})
    script = f"""
        module use {tmp_path}/tcl/all; module load PyTorch; echo "${{LD_LIBRARY_PATH##*:}}"
        module unload PyTorch; echo "$LD_LIBRARY_PATH" | grep -c /torch/lib || :
    """
    assert site.sh(script).stdout.split() == [f"{packages}/torch/lib", "0"]


@pytest.mark.long
def test_the_newest_pip_installs_it_and_its_requirements_are_imported(
    make_easyconfig, tmp_path, upstream, robot_option
):
    shutil.copy(native.get_newest_pip(), tmp_path / "index")
    site = native.NativeSite(tmp_path / "site")
    assert (
        "it is broken"
        in site.eb(make_easyconfig(extra_settings="pip_requirements: broken"), robot_option, check=False).output
    )
    dependents = site.write_dependents(upstream, list(native.DEPENDENTS)[:1], ("2.13.0", SUFFIX))
    site.eb(
        make_easyconfig(extra_settings="pip_requirements: pip>=26"),
        *dependents,
        robot_option,
        "--filter-env-vars=LD_LIBRARY_PATH",
    )
    assert "torch" not in site.sh("module load THOP; python -m pip check >&2; echo $LD_LIBRARY_PATH").stdout.lower()


@pytest.mark.long
def test_another_build_fails_the_sanity_check(make_easyconfig, tmp_path, robot_option):
    result = native.NativeSite(tmp_path / "site").eb(make_easyconfig(cuda="13.2"), robot_option, check=False)
    assert result.returncode and "this is another build: 2.13.0" in result.output


@pytest.mark.long
@pytest.mark.parametrize(("release", "syntax"), [("4.9.4", "Lua"), ("5.0.0", "Tcl")])
def test_an_older_easybuild_installs_it_without_the_plugin(
    make_easyconfig, tmp_path, monkeypatch, upstream, release, syntax
):
    monkeypatch.setattr(wheel_build, "VERSION", release)
    site = native.NativeSite(tmp_path / "site")
    options = f"--module-syntax={syntax}", f"--robot-paths={upstream}"
    site.eb(
        make_easyconfig(extra_settings="plain_bundle: true"),
        *options,
        env={"PATH": f"{WORK}/venv-{release}/bin:{site.env['PATH']}"},
    )
    assert f"Built with EasyBuild version {release}" in next(site.path.glob("modules/all/PyTorch/*")).read_text()
    output = site.sh("module load PyTorch; python -c 'import torch; print(torch.version.cuda)'; echo $LD_LIBRARY_PATH")
    assert output.stdout.startswith("13.0\n") and output.stdout.endswith("/site-packages/torch/lib\n")


@pytest.mark.long
def test_rocm_sdist_is_built(maintainer, tmp_path, robot_option):
    amd = tmp_path / "served/rocm10.0"
    code = wheels.STUB_TORCH_CODE.format(version="2.15.0", cuda=None, hip="7.15.26333") + MOCK_ATTRIBUTES
    code += "import rocm_sdk; version.rocm = '10.0.0'\n"
    requirements = ["rocm[libraries]==10.0.*"]
    wheels.write_wheel(
        amd / "torch", "torch", "2.15.0+rocm10.0", code=code, requires=requirements, scripts=["torchrun"]
    )
    wheels.write_wheel(amd / "rocm-sdk-libraries", "rocm_sdk_libraries", "10.0.0")
    # This one has an easyblock of its own, which would run its tests.
    wheels.write_wheel(amd.parent / "simple/sympy", "sympy", "1.14.0")
    native.download_files(amd.parent / "simple/setuptools", SETUPTOOLS)
    setup = "from setuptools import setup; setup(name='rocm', version='10.0.0', py_modules=['rocm_sdk'], "
    setup += "extras_require={'libraries': ['rocm-sdk-libraries==10.0.0']})"
    libraries = ["rocm-sdk-libraries==10.0.0; extra == 'libraries'"]
    sources.write_sdist(amd / "rocm", "rocm", "10.0.0", {"setup.py": setup, "rocm_sdk.py": ""}, requires=libraries)
    site = native.NativeSite(tmp_path / "site")
    with native.serve_directory_listings(amd.parent) as url:
        entry = "pytorch: 2.15.0, toolchain: foss/2023a, accelerator: rocm/10.0, wheels: torch, arch: x86_64"
        entry += (
            f", pip_requirements: sympy>=1.14, torch_index_url: '{url}/{{wheel_index}}', pip_index_url: '{url}/simple'"
        )
        maintainer.write_matrix(f"builds: [{{{entry}}}]")
        maintainer.run("lock")
        maintainer.run("generate")
        site.eb(maintainer.output / "PyTorch-2.15.0-foss-2023a-ROCm-10.0-whl.eb", robot_option)
    frozen = site.sh("module load PyTorch; python -m pip list --format=freeze").stdout.split()
    assert {"rocm==10.0.0", "sympy==1.14.0", "torch==2.15.0+rocm10.0"} <= set(frozen)
