"""The packages that a user installs are compatible with the module's torch."""

import itertools
import shutil
import sys
import zipfile

import pytest

from support import PRIVATE_MOUNTS, build_once, index, native, sources, wheels
from support.sites import Site

pytestmark = pytest.mark.slow
ACTIVATE_VENV = "python -m venv --without-pip --system-site-packages v; . v/bin/activate\n"
NEWEST_PIP = "pip==26.3.1"
# A second process can lock the user's directory only if main() has released it.
IN_PROCESS = """
import os, pip, site, subprocess, sys
commands = ["list"], ["install", "nvidia"], ["install", "torchvision"]
statuses = [pip.main(["-qqq", *command]) for command in commands]
lock = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB); print('unlocked')"
print(*statuses, subprocess.check_output([sys.executable, "-c", lock, site.USER_BASE + "/.lock"], text=True), end="")
"""
NESTED_PIP = """
def get_requires_for_build_wheel(*_, **__):
    return ["timm"]

def prepare():
    import os, subprocess, sys
    target = os.path.expanduser("~/vendored")
    subprocess.run([sys.executable, "-m", "pip", "install", "--target", target, "inner"], check=True)
"""


@pytest.fixture(params=["the image's pip", "the newest pip"])
def each_pip(request, user):
    if "newest" in request.param:
        user.sh(f"pip -q install {native.get_newest_pip()}")
    return user


@pytest.fixture
def pinned_torch_user(shared, tmp_path):
    """A user of a module whose torch pins Triton, and a library through another package, as the CUDA builds do."""

    def install_site(directory):
        requirements = [
            "triton==3.7.0; platform_system == 'Linux'",
            "toolkit[blas]==13.0",
            "absent==1; python_version < '3'",
        ]
        wheels.write_stub_torch(directory / "wheels", "2.13.0+cpu", requires=[*requirements, "sympy>=1"])
        wheels.write_wheel(directory / "wheels", "toolkit", "13.0", requires=["blas==13.1.*"])
        for name, version in ("triton", "3.7.0"), ("blas", "13.1.2"), ("sympy", "1.14"):
            wheels.write_wheel(directory / "wheels", name, version)
        Site(directory).install(
            "bare", pip_requirements=["torch"], pip_wheel_dir=str(directory / "wheels"), copy_image=False
        )

    return Site(build_once(shared / "site-pinning", install_site)).create_user(tmp_path / "home")


def unpack_wheels(user, *files):
    """Install wheels into the user's directory without pip's checks, as another installer would."""
    for path in files:
        shutil.unpack_archive(path, user.packages / "lib/python3.11/site-packages", "zip")


def write_torch_releases(directory):
    wheels.write_stub_torch(directory, "2.16.0", cuda="13.2", requires=["nvidia"])
    wheels.write_wheel(directory, "nvidia", "1.0")
    for version, torch_version in ("0.27.0", "2.12.0"), ("0.28.0", "2.13.0"), ("0.31.0", "2.16.0"):
        wheels.write_wheel(directory, "torchvision", version, requires=[f"torch=={torch_version}"])
    wheels.write_wheel(directory, "timm", "1.0", requires=["torch", "torchvision"])
    return directory


PRINT_VERSIONS = "python -c 'import torch, torchvision; print(torch.__version__, torchvision.__version__)'"


def test_pip_selects_the_compatible_release_and_downloads_no_torch(each_pip, tmp_path):
    user = each_pip
    (user.home / "requirements.txt").write_text("torch>=2.2\ntorchvision\n")
    (user.home / "own.txt").write_text("timm<1\n")
    script = f"""
        pip -q install -r requirements.txt; {PRINT_VERSIONS}
        pip -q install --upgrade --force-reinstall timm; {PRINT_VERSIONS}
        ! PIP_CONSTRAINT=own.txt pip -q install timm 2>/dev/null; pip -q uninstall -y timm torchvision
        {ACTIVATE_VENV} python -m pip -q install --upgrade torch timm; {PRINT_VERSIONS}
        ls v/lib/*/site-packages | grep -c ^torch-  || :
    """
    with index.serve_directory(write_torch_releases(tmp_path / "index")) as server:
        lines = user.get_output_lines(script, env={"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{server.url}/simple"})
    assert lines == ["2.13.0+cpu 0.28.0"] * 3 + ["0"]
    assert not [name for name in server.downloads if name.startswith(("torch-", "nvidia"))]


def test_sdist_is_built_against_the_modules_torch(each_pip):
    directory = write_torch_releases(each_pip.home / "wheels")
    sources.add_build_tools(directory)
    wheels.write_wheel(directory, "helper", "1.0", requires=["torch>=2"])
    wheels.write_wheel(directory, "numpy", "2.0")
    setup_code = "import helper, numpy; assert numpy.__version__ == '2.0'"
    sources.write_recording_sdist(
        directory, "naming", build_requires=["setuptools", "torch", "helper", "numpy>=2"], extra_code=setup_code
    )
    sources.write_recording_sdist(directory, "silent")
    script = "pip -q install --use-pep517 naming silent; "
    script += "python -c 'import naming, silent; print(naming.torch, silent.torch)'"
    assert each_pip.get_output_lines(f"{script}; pip list 2>&1 | grep -c helper || :") == ["2.13.0+cpu 2.13.0+cpu", "0"]


def test_target_rejects_only_an_sdist_that_depends_on_torch(each_pip, tmp_path):
    index_directory = write_torch_releases(tmp_path / "index")
    sources.add_build_tools(index_directory)
    sources.write_backend_sdist(index_directory, "pure")
    sources.write_backend_sdist(index_directory, "declared", requires=["torch"])
    sources.write_backend_sdist(index_directory, "linked", files={"linked/_C.so": "\0libc10.so\0"})
    script = """
        for name in pure declared declared linked; do
            pip install --target $name $name torch >log 2>&1 && echo accepted || grep -c 'another beside it' log
            grep -c "cached $name.*whl" log || :
        done
    """
    with index.serve_directory(index_directory) as server:
        lines = each_pip.get_output_lines(script, env={"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{server.url}/simple"})
    assert list(itertools.batched(lines, 2, strict=True)) == [("accepted", "0"), ("1", "0"), ("1", "1"), ("1", "0")]
    assert sorted(path.parent.name for path in each_pip.home.glob("*/torch")) == ["pure"]


@pytest.mark.long
def test_constraints_apply_however_pip_is_started(user):
    write_torch_releases(user.home / "wheels")
    with zipfile.ZipFile(shutil.copy(native.get_newest_pip(), user.home / "pip.pyz"), "a") as zipapp:
        zipapp.writestr("__main__.py", "import runpy; runpy.run_module('pip', run_name='__main__')")
    (user.home / "twice.py").write_text(IN_PROCESS)
    # Unconstrained, each would take torchvision 0.31.0 and its torch.
    script = f"""
        python twice.py; {PRINT_VERSIONS}; python pip.pyz -q uninstall -y torchvision
        python pip.pyz -q install torchvision; {PRINT_VERSIONS}; rm -r {user.packages}/lib
        {ACTIVATE_VENV} deactivate; pip --python v/bin/python -q install torchvision; v/bin/{PRINT_VERSIONS}
        {sys.executable} -m pip -q --python $(which python) install torchvision; {PRINT_VERSIONS}
    """
    assert user.get_output_lines(script, timeout=300) == ["0 0 0 unlocked"] + ["2.13.0+cpu 0.28.0"] * 4


def test_the_pips_of_an_isolated_build_use_the_modules_torch(each_pip, tmp_path):
    """One pip installs the backend's dynamic requirements, and the backend starts another."""
    index_directory = write_torch_releases(tmp_path / "index")
    sources.write_backend_sdist(index_directory, "inner", build_requires=["torch"], code=sources.RECORD_TORCH)
    sources.write_backend_sdist(index_directory, "outer", code=NESTED_PIP)
    with index.serve_directory(index_directory) as server:
        env = {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{server.url}/simple"}
        lines = each_pip.get_output_lines("pip -q install outer; PYTHONPATH=vendored python -c 'import inner'", env=env)
    assert lines == ["2.13.0+cpu"]
    assert not [name for name in server.downloads if name.startswith(("torch-", "nvidia"))]


def test_wheel_for_another_torch_release_is_rejected(user):
    """As in flash-attention's own wheels, only the file name has the label."""
    wheel = wheels.write_wheel(user.home, "flash", "2.8.3")
    labelled_wheel = wheel.rename(wheel.with_name("flash-2.8.3+torch2.11cxx11abiTRUE-py3-none-any.whl"))
    message = user.run_expecting_failure(f"pip install {labelled_wheel}")
    assert "is built for torch 2.11, and the module has torch 2.13.0+cpu" in message


def test_pip_settings_are_honored(user):
    write_torch_releases(user.home / "wheels")
    (user.home / "target.conf").write_text("[install]\ntarget = configured\n")
    for directory in "cache/wheels", "cache/torch-2.0.0-00000000/wheels":
        wheels.write_wheel(user.home / directory, "cached", "1.0")
    script = f"""
        PIP_REQUIRE_VIRTUALENV=1 pip install nvidia 2>/dev/null || echo $?
        PIP_CONFIG_FILE=target.conf pip -q install nvidia; ls -d configured/nvidia
        PIP_PREFIX=prefix pip -q install torchvision; basename -a $(find prefix -name '*.dist-info')
        PIP_USER=1 pip -q install nvidia; PIP_LOCAL=1 pip freeze | grep nvidia
        export PIP_CACHE_DIR=$HOME/cache; pip cache dir; pip -q cache purge; find cache -name '*.whl' | wc -l
        {ACTIVATE_VENV} PIP_REQUIRE_VIRTUALENV=1 python -m pip -q install torchvision; {PRINT_VERSIONS}
    """
    expected = ["3", "configured/nvidia", "torchvision-0.28.0.dist-info", "nvidia==1.0", f"{user.home}/cache", "0"]
    assert user.get_output_lines(script) == [*expected, "2.13.0+cpu 0.28.0"]


def test_pip_reads_the_hosts_global_configuration(user, tmp_path):
    """The pip.conf and the directory that it names are in a private overlay of the host's /etc."""
    wheels.write_wheel(tmp_path / "etc/site-wheels", "mirrored", "1.0")
    (tmp_path / "etc/pip.conf").write_text("[global]\nfind-links = /etc/site-wheels\n")
    overlay = f'mount -t overlay overlay -o lowerdir={tmp_path}/etc:/etc /etc && exec "$@"'
    script = "unset PIP_FIND_LINKS; pip -q install mirrored; python -c 'import mirrored; print(mirrored.__version__)'"
    assert user.get_output_lines(script, prefix=[*PRIVATE_MOUNTS, "sh", "-c", overlay, "-"]) == ["1.0"]


def test_cached_wheel_is_reused_only_for_the_same_torch_build(installed, user, tmp_path):
    other_user = installed("venv").create_user(user.home)
    sources.add_build_tools(tmp_path / "index")
    sources.write_recording_sdist(tmp_path / "index", "built")
    print_build = "python -c 'import built; print(built.torch, built.token)'"
    with index.serve_directory(tmp_path / "index") as server:
        env = {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{server.url}/simple", "PIP_CACHE_DIR": str(tmp_path / "cache")}
        script = f"pip -q install built; {print_build}; pip -q uninstall -y built; pip -q install built; {print_build}"
        first, second = user.get_output_lines(script, env=env)
        copied = other_user.get_output_lines(f"copy-packages {user.packages} >&2; {print_build}", env=env)
        script = f"pip -q uninstall -y built; TORCH_CUDA_ARCH_LIST=9.0 pip -q install built; {print_build}"
        assert user.get_output_lines(script, env=env) != [first]
    assert first == second and first.startswith("2.13.0+cpu ")
    assert copied[0].startswith("2.4.0a0+")


def test_pinned_dependencies_of_torch_are_kept_and_the_doctor_finds_conflicts(pinned_torch_user):
    user, directory = pinned_torch_user, write_torch_releases(pinned_torch_user.home / "wheels")
    for name, version in ("triton", "2.1.0"), ("blas", "14.0"), ("sympy", "1.13"):
        wheels.write_wheel(directory, name, version)
    for requirement in "triton==2.1.0", "blas==14.0":
        assert "set EBTORCH_REPLACE_TORCH=1" in user.run_expecting_failure(f"pip install {requirement}")
    user.sh("pip -q install sympy==1.13; pytorch-doctor")
    unpack_wheels(user, *directory.glob("triton-*"), *directory.glob("torchvision-0.31*"))
    problems = [line for line in user.sh("pytorch-doctor", check=False).stdout.splitlines() if "PROBLEM" in line]
    assert len(problems) == 2 and "torchvision 0.31.0 needs torch==2.16.0, and you have 2.13.0+cpu" in problems[0]
    assert "Your triton 2.1.0 shadows the 3.7.0" in problems[1]
    fix_commands = "\n".join(line.split("Run '")[1].removesuffix("'.") for line in problems)
    assert user.get_output_lines(f"{{ {fix_commands}; pytorch-doctor; }} >&2; {PRINT_VERSIONS}") == [
        "2.13.0+cpu 0.28.0"
    ]


def test_build_for_another_accelerator_is_rejected_or_replaced(user, tmp_path):
    # A wheel from PyPI has its build label only in version.py.
    version_file = {"torchvision/version.py": "__version__ = '0.28.0+cu130'"}
    wheels.write_wheel(tmp_path / "pypi", "torchvision", "0.28.0", requires=["torch==2.13.0"], extra_files=version_file)
    labelled = wheels.write_wheel(tmp_path / "pytorch", "torchvision", "0.28.0+cu130", requires=["torch==2.13.0"])
    assert "is built for cu130, and the module's torch for cpu" in user.run_expecting_failure(f"pip install {labelled}")
    unpack_wheels(user, labelled)
    assert "is built for cu130" in user.run_expecting_failure("pytorch-doctor")
    labelled.unlink()
    wheels.write_wheel(tmp_path / "pytorch", "torchvision", "0.28.0+cpu", requires=["torch==2.13.0"])
    with index.serve_directory(tmp_path / "pypi") as pypi, index.serve_directory(tmp_path / "pytorch") as pytorch:
        env = {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{pypi.url}/simple"}
        message = user.run_expecting_failure("pip -q uninstall -y torchvision; pip install torchvision", env=env)
        assert "/whl/cpu/torchvision/" in message
        env["EBTORCH_TORCH_INDEX_URL"] = f"{pytorch.url}/whl/cpu"
        assert user.get_output_lines(f"pip -q install torchvision; {PRINT_VERSIONS}", env=env) == [
            "2.13.0+cpu 0.28.0+cpu"
        ]


def test_uv_in_a_venv_and_in_a_project(user, tmp_path):
    directory = write_torch_releases(tmp_path / "index")
    sources.add_build_tools(directory)
    sources.write_recording_sdist(directory, "naming", build_requires=["setuptools", "torch"])
    (user.home / "pyproject.toml").write_text('[project]\nname = "study"\nversion = "1"\nrequires-python = ">=3.11"\n')
    print_build = "python -c 'import naming; print(naming.torch)'"
    script = f"""
        mkdir 'a directory'; cd 'a directory'
        {ACTIVATE_VENV} uv pip install --no-config timm naming; {PRINT_VERSIONS}; {print_build}
        bash -ec 'python -m venv --without-pip --system-site-packages w; . w/bin/activate; uv pip install timm'
        pytorch-doctor >&2; deactivate; env | grep -cE '^UV_(.*CONSTRAINT|CACHE)' || :
        cd; prepare-uv >&2; uv add torchvision naming; uv run {PRINT_VERSIONS}; uv run {print_build}
    """
    user.env = {name: value for name, value in user.env.items() if not name.startswith("UV_")}
    with index.serve_directory(directory) as server:
        env = {"UV_DEFAULT_INDEX": f"{server.url}/simple", "UV_PYTHON_DOWNLOADS": "never", "NO_PROXY": "127.0.0.1"}
        lines = user.get_output_lines(script, env=env)
    assert lines == ["2.13.0+cpu 0.28.0", "2.13.0+cpu", "0", "2.13.0+cpu 0.28.0", "2.13.0+cpu"]
    assert not [name for name in server.downloads if name.startswith(("torch-", "nvidia"))]


def test_pip_with_changed_internals_suggests_a_supported_release(user):
    (user.home / "wheels").mkdir()
    shutil.copy(native.get_newest_pip(), user.home / "wheels")
    user.sh(f"pip -q install {NEWEST_PIP}")
    for path in user.packages.glob("lib/*/site-packages/pip/_internal/**/*.py"):
        if "install_given_reqs" in (text := path.read_text()):
            path.write_text(text.replace("install_given_reqs", "install_them"))
    message = user.run_expecting_failure("pip install extra")
    assert f"Run 'python -m pip install --force-reinstall {NEWEST_PIP}'" in message
    user.sh(f"python -m pip -q install --force-reinstall {NEWEST_PIP}; pip -q install numpy")
