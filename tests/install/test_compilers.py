"""With the real torch: compiling in an image that has compilers, and in one that gets them from conda_tools."""

import re
import tarfile
from pathlib import Path

import pytest

from support import OFFLINE, WORK, images, index, run, sources

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SETUP = (
    "from setuptools import Extension, setup; setup(name='{0}', version='1', ext_modules=[Extension('{0}', ['m.c'])])"
)
MODULE = """#include <Python.h>
static struct PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{0}", "{0} in C"}};
PyMODINIT_FUNC PyInit_{0}(void) {{ return PyModule_Create(&module); }}
"""
# The stream needs a libstdc++ as new as the compiler. torch's large headers would prove no more than this small one.
COMPILE_SCRIPT = """
import torch, from_git, from_sdist
from torch.utils.cpp_extension import load_inline

source = '''
#include <Python.h>
#include <c10/core/Device.h>
#include <iostream>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "small"};
PyMODINIT_FUNC PyInit_small() { std::cout << c10::Device("cuda:1") << std::endl; return PyModule_Create(&module); }
'''
load_inline("small", source, no_implicit_headers=True)
print(from_git.__doc__, from_sdist.__doc__)
print(torch.compile(lambda x: (x * 2 + 1).sum())(torch.arange(4.0)))
"""
# Without these, torch first compiles a trial for each of the CPU's instruction sets, and a header for later use.
FAST_INDUCTOR_ENV = {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}


def write_project(directory, name):
    directory.mkdir()
    (directory / "setup.py").write_text(SETUP.format(name))
    (directory / "m.c").write_text(MODULE.format(name))
    return directory


@pytest.fixture
def sdist(tmp_path):
    with tarfile.open(tmp_path / "from_sdist-1.tar.gz", "w:gz") as archive:
        archive.add(write_project(tmp_path / "from_sdist-1", "from_sdist"), "from_sdist-1")
    return str(tmp_path / "from_sdist-1.tar.gz")


def assert_everything_compiles(user, *extra_requirements):
    commit = "git init -q && git add -A && git -c user.name=t -c user.email=t@localhost commit -qm t"
    run(["bash", "-c", commit], cwd=write_project(user.home / "repository", "from_git"))
    (user.home / "work.py").write_text(COMPILE_SCRIPT)
    requirements = " ".join(["git+file://$HOME/repository", *extra_requirements])
    script = f"pip -q install --no-build-isolation {requirements}; python work.py"
    assert user.get_output_lines(script, env=FAST_INDUCTOR_ENV) == [
        "cuda:1",
        "from_git in C from_sdist in C",
        "tensor(16.)",
    ]


@pytest.mark.long
def test_the_demos_image(site, sdist, tmp_path):
    image = {"sources": [images.get_devel_sif().name], "image_dirs": [str(WORK)], "copy_image": False}
    assert "To add them" not in site.eb(site.write_easyconfig(None, **image)).output
    assert_everything_compiles(site.create_user(tmp_path / "home"), sdist)


def test_conda_tools_on_an_image_without_compilers_or_headers(site, sdist, tmp_path):
    """Here the sdist is built for the layer."""
    image = {"sources": [images.REAL.name], "image_dirs": [str(WORK)], "copy_image": False}
    layer = {"pip_requirements": [sdist], "pip_no_deps": True, "pip_env": {"PIP_NO_BUILD_ISOLATION": "0"}}
    output = site.eb(site.write_easyconfig(None, conda_tools=["gxx=16.2.0", "git=2.56.0"], **image, **layer)).output
    assert "To add them" not in output and "\ngxx=" in (site.root / "conda-tools.txt").read_text()
    user = site.create_user(tmp_path / "home")
    code = "import shutil, sys, torch; print(sys.base_prefix, torch.__file__.split('/')[1], shutil.which('git'))"
    assert user.get_output_lines(f'python -c "{code}"') == ["/usr usr /ebtorch-layer/tools/bin/git"]
    assert_everything_compiles(user)

    # An add-on from a lock, compiled with the base's tools.
    directory = tmp_path / "index"
    sources.add_build_tools(directory, "ninja==1.13.0")
    sources.write_cxx_extension(
        directory, extra_code="[subprocess.run([x, '--version'], check=True) for x in ('make', 'cmake', 'ar', 'ld')]"
    )
    sources.write_cxx_extension(directory, "0.1", code="int broken() { return missing; }")
    base = f"{{pytorch: 2.13.0, accelerator: cpu, versionsuffix: '', sources: {images.REAL.name}, image_dirs: {WORK}}}"
    with index.serve_directory(directory) as server:
        addon = f"{{name: NAME, version: 1, pip_requirements: [REQUIREMENT], pip_index_url: '{server.url}/simple'}}"
        addons = [
            addon.replace("NAME", name).replace("REQUIREMENT", requirement)
            for name, requirement in (("Broken", "devices<1"), ("Devices", "devices"))
        ]
        broken, working = site.generate_from_matrix(f"builds: [{base}]", f"addons: [{', '.join(addons)}]")
        site.eb("--fetch", broken, working)
    assert "compiling devices 1.0" in site.eb(working, prefix=OFFLINE).output
    assert user.get_output_lines("module load Devices; python -c 'import torch, devices; print(devices.name(3))'") == [
        "cuda:3"
    ]
    message = site.eb_expecting_failure(broken, prefix=OFFLINE)
    assert re.search(r"devices.cpp:1:\d+: error: .missing. was not declared", message)
    assert "ninja: build stopped" in Path(re.search(r"All its output is in (\S+)", message)[1]).read_text()
