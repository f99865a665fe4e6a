"""What native modules share with container modules. test_wheel_cells.py plans them."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from support import index, native, native_stack, sources, toolchain, wheels
from support.native_stack import CONTAINER, WHEEL

pytestmark = pytest.mark.slow
VENV = "python -m venv --without-pip --system-site-packages v; . v/bin/activate"


def format_version_command(*names):
    return f"python -c 'import {', '.join(names)}; print({', '.join(f'{name}.__version__' for name in names)})'"


@pytest.fixture
def stack(shared):
    return native_stack.get_site(shared)


def test_one_entry_gives_addons_of_both_kinds(stack, tmp_path):
    user = stack.create_user(tmp_path)
    code = "import built, filelock, sys, tqdm; print(built.torch, filelock.__version__, '/ebtorch' in tqdm.__file__)"
    script = f'module load {{}}; python -c "{code}"; train | cut -d " " -f 1'
    assert user.get_output_lines(script.format("Built/1-PyTorch-2.13.0-cpu"), load=False) == [
        "2.13.0+cpu 9.0 True",
        "1.0",
    ]
    # The toolchain's filelock satisfies the requirement.
    name = "Built/1-foss-2023a-PyTorch-2.13.0-whl"
    assert user.get_output_lines(script.format(name), load=False) == ["2.13.0+cpu 3.12.2 False", "1.0"]
    assert user.get_output_lines(f"module load {name}; {VENV}; train", load=False) == [f"1.0 {tmp_path}/v/bin/python"]
    page = stack.ebtorch("status --markdown")
    assert page.index(f"module load {name}") > page.index(f"module load {WHEEL}") and CONTAINER in page
    assert "these modules depend on" in stack.ebtorch(f"remove --yes {WHEEL}", check=False)


LIST_ADDONS = 'echo $(tr : "\\n" <<<$LOADEDMODULES | grep -E "^(PyTorch|Trainer)/" | sort)'
NATIVE_TRAINER, CONTAINER_TRAINER = "Trainer/1-foss-2023a-PyTorch-2.13.0-whl", "Trainer/1-PyTorch-2.13.0-cpu"


def test_an_addon_of_both_kinds_takes_the_build_for_the_loaded_base_and_follows_it(stack, tmp_path):
    script = f"""
        module load {WHEEL} Trainer; {LIST_ADDONS}; {format_version_command("filelock")}
        module load {CONTAINER}; {LIST_ADDONS}; {format_version_command("filelock")}
        module load {WHEEL}; {LIST_ADDONS}; {format_version_command("filelock", "trainer")}
        module purge; module load {CONTAINER} Trainer; {LIST_ADDONS}
        module purge; env | grep -E '^EBTORCH_MODULE|/native/' || :
    """
    wheel, container = f"{WHEEL} {NATIVE_TRAINER}", f"{CONTAINER} {CONTAINER_TRAINER}"
    expected = [wheel, "3.12.2", container, "9.0", wheel, "3.12.2 1.0", container]
    assert stack.create_user(tmp_path).get_output_lines(script, load=False) == expected


@pytest.mark.parametrize(
    ("base", "addon", "message"),
    [
        (WHEEL, CONTAINER_TRAINER, f"goes on top of {CONTAINER}, but another PyTorch module is loaded"),
        (CONTAINER, NATIVE_TRAINER, f"goes on top of {WHEEL}, but another container module is loaded"),
    ],
)
def test_an_addon_refuses_a_base_of_the_other_kind(stack, tmp_path, base, addon, message):
    assert message in stack.create_user(tmp_path).run_expecting_failure(
        f"module load {base}; module load {addon}", load=False
    )


def test_module_restore_leaves_no_wheel_module_on_the_search_path(stack, tmp_path):
    code = "import sys, torch; print([path for path in [torch.__file__, *sys.path] if '-whl/' in path])"
    script = f"""
        set +e; module --force save none; module load {CONTAINER}; module save container; module purge
        module load {NATIVE_TRAINER}; module restore container; python -c "{code}"; module purge
        module load {NATIVE_TRAINER}; module restore none; module load {CONTAINER}; python -c "{code}"
    """
    assert stack.create_user(tmp_path).get_output_lines(script, load=False) == ["[]", "[]"]


@pytest.mark.parametrize("pip", ["the toolchain's", "the newest"])
def test_user_pip_keeps_torch_and_venv_packages_take_precedence(stack, tmp_path, pip):
    # As with EasyBuild's default prefix, the modules are installed under PYTHONUSERBASE.
    user, directory = stack.create_user(tmp_path, PYTHONUSERBASE=str(stack.path)), tmp_path / "wheels"
    sources.add_build_tools(directory)
    sources.write_recording_sdist(directory, "naming", build_requires=["setuptools", "torch"])
    wheels.write_stub_torch(directory, "2.16.0")
    for name, version in ("sympy", "1.13.3"), ("filelock", "1.0"):
        wheels.write_wheel(directory, name, version)
    for version, torch in ("0.28.0", "2.13.0"), ("0.31.0", "2.16.0"):
        wheels.write_wheel(directory, "torchvision", version, requires=[f"torch=={torch}"])
    script = f"""
        module load {WHEEL}; {VENV}; {f"python -m pip -q install {native.get_newest_pip()}" if "newest" in pip else ":"}
        python -m pip -q install torchvision naming sympy==1.13.3 filelock==1.0
        {format_version_command("torch", "torchvision", "sympy", "filelock")}
        python -c 'import naming; print(naming.torch)'
        ! python -m pip install torch==2.16.0 >refusal 2>&1; pytorch-doctor | tail -n 1
    """
    assert user.get_output_lines(script, load=False) == [
        "2.13.0+cpu 0.28.0 1.13.3 1.0",
        "2.13.0+cpu",
        "Result        no problem found",
    ]
    assert "EBTORCH_REPLACE_TORCH" in (tmp_path / "refusal").read_text()


def test_locked_packages_take_precedence_over_dependencies_and_doctor_reports_shadowing(stack, tmp_path):
    user = stack.create_user(tmp_path)
    shutil.unpack_archive(wheels.write_wheel(tmp_path, "fsspec", "2020.1"), tmp_path / "old" / toolchain.SITE, "zip")
    (tmp_path / "Old.lua").write_text(
        f'setenv("EBROOTOLD", "{tmp_path}/old") prepend_path("PYTHONPATH", "{tmp_path}/old/{toolchain.SITE}")'
    )
    script = (
        f"module load {WHEEL} SciPy-bundle Python-bundle-PyPI; {format_version_command('fsspec')}; pytorch-doctor >&2"
    )
    assert user.get_output_lines(script, load=False) == ["2026.1"]
    message = user.run_expecting_failure(f"module use $PWD; module load {WHEEL} Old; pytorch-doctor", load=False)
    assert f"fsspec 2020.1 from the module in {tmp_path}/old ($EBROOTOLD) shadows the locked 2026.1" in message


def test_tools_work_with_any_pytorch_module(stack, tmp_path):
    """The stub simulates one of upstream's modules, built for ROCm."""
    wheel = native.write_stub_torch(tmp_path, "2.9.1", hip="6.4")
    shutil.unpack_archive(wheel, tmp_path / "theirs" / toolchain.SITE, "zip")
    names = ["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "SITE"]
    code = f"import os; print(*map(os.environ.get, {names}));"
    code += "print(os.environ['TRITON_CACHE_DIR'].startswith(os.environ['EBTORCH_NODE_DIR']))"
    script = f"""
        module load {toolchain.PYTHON} PyTorch-tools
        export EBROOTPYTORCH=$PWD/theirs PYTHONPATH=$PWD/theirs/{toolchain.SITE} EBTORCH_NODE_DIR=$PWD
        export ROCR_VISIBLE_DEVICES=2,3 CUDA_VISIBLE_DEVICES=2,3 EBTORCH_GPU_PER_TASK=1
        python -c "{code}"; conda-python-distributed -c "{code}"; echo $EBTORCH_SRUN_OPTIONS
    """
    expected = ["2,3 None None ours", "True", "2 None 0 ours", "True", "--unbuffered"]
    assert stack.create_user(tmp_path).get_output_lines(script, load=False) == expected


def test_the_tools_refuse_a_container_module_beside_them(stack, tmp_path):
    assert "has these commands already" in stack.create_user(tmp_path).run_expecting_failure(
        f"module load {CONTAINER} PyTorch-tools", load=False
    )


def test_find_and_sbom_include_dependency_modules(stack):
    result = stack.sh("ebtorch find --json --check 'jinja2<3.1.6'", check=False)
    found = {(match["module"], match["version"], match["from"]) for match in json.loads(result.stdout)["matches"]}
    assert result.returncode == 1 and (WHEEL, "3.1.2", toolchain.BUNDLE) in found and len(found) == 3
    assert "2023.6.0" not in stack.ebtorch("find --check 'fsspec<2026'")
    assert "pkg:pypi/jinja2@3.1.2" in stack.ebtorch("sbom Built/1-foss-2023a-PyTorch-2.13.0-whl")


def test_a_hierarchy_with_eessis_settings(tmp_path):
    site = native.NativeSite(tmp_path / "site")
    toolchain.write_module_hierarchy(site.path / "modules/all")
    settings = {"MODULE_NAMING_SCHEME": "HierarchicalMNS", "FILTER_ENV_VARS": "LD_LIBRARY_PATH", "RPATH": "1"}
    settings |= {"PREFER_PYTHON_SEARCH_PATH": "EBPYTHONPREFIXES", "READ_ONLY_INSTALLDIR": "1", "MODULE_EXTENSIONS": "1"}
    settings |= {"ZIP_LOGS": "gzip", "UMASK": "022", "IGNORE_OSDEPS": "1"}
    site.env |= {f"EASYBUILD_{name}": value for name, value in settings.items()}
    site.env["MODULEPATH"] = f"{site.path}/modules/all/Core"
    native_stack.install_stack(site, container=False)
    script = f"""
        module load GCC OpenMPI Built; {format_version_command("fsspec", "trainer")}; pytorch-doctor >&2
        echo "$LD_LIBRARY_PATH $PYTHONPATH" | grep -c {site.path} || :
    """
    assert site.sh(script).stdout.splitlines() == ["2026.1 1.0", "0"]
    assert "pkg:pypi/jinja2@3.1.2" in site.ebtorch("sbom PyTorch/2.13.0-whl")
    assert "1 " in site.ebtorch("revisions PyTorch/2.13.0-whl")
    site.ebtorch("remove --yes --ignore-jobs MPI/GCC/12.3.0/OpenMPI/4.1.5/Built/1-PyTorch-2.13.0-whl")
    assert not list(site.path.glob("**/Built/1-*"))


KILL_HOOK = """
import os
def pre_{}_hook(block, *_, **__):
    os.kill(os.getpid(), 9)
"""
STEPS = "fetch ready extract prepare configure build install extensions postproc sanitycheck cleanup module permissions"
# Prints the environment variables that remain after loading one revision and unloading with another's module file.
LEFTOVER_ENV_SCRIPT = f"""
    module load {WHEEL}; (module purge; {{}} >&2); module purge
    env | grep -v '^_' | grep /software/PyTorch/ || :
"""


def get_newest_revision(site):
    return max(int(path.name) for path in site.path.glob("software/PyTorch/*/revisions/*") if path.name.isdigit())


@pytest.mark.parametrize("steps", ["sanitycheck", pytest.param(STEPS, marks=pytest.mark.long)], ids=["one", "each"])
def test_updating_a_plain_bundle_does_not_affect_running_jobs(tmp_path, steps):
    site, directory = native.NativeSite(tmp_path / "site"), tmp_path / "index"
    site.env["EASYBUILD_READ_ONLY_INSTALLDIR"] = "1"
    native.write_stub_torch(directory, requires=["sympy"])
    wheels.write_wheel(directory, "sympy", "1.14.0")
    load = f"module load {WHEEL}; {format_version_command('sympy')}"
    with index.serve_directory(directory) as server:
        entry = (
            "pytorch: 2.13.0, toolchain: foss/2023a, accelerator: cpu, wheels: torch, arch: x86_64, plain_bundle: true"
        )
        site.generate_from_matrix(
            f"builds: [{{{entry}, pip_index_url: '{server.url}/simple', pip_requirements: sympy>=1.14}}]"
        )
        (easyconfig,) = site.path.glob("easyconfigs/*.eb")
        site.eb(easyconfig)
        assert "has been built once" in site.ebtorch("revisions")
        code = "import torch; print(flush=True); input(); import sympy.late; print(sympy.__version__)"
        command = site.create_user(tmp_path / "home").build_command(
            f"module load {WHEEL}; python -c '{code}'", load=False
        )
        with subprocess.Popen(command, env=site.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
            job.stdout.readline()
            wheels.write_wheel(directory, "sympy", "1.15.0")
            site.sh("ebtorch lock --upgrade; ebtorch generate; ebtorch status --easystack update.yaml")
            assert "easyblock = 'PythonBundle'" in easyconfig.read_text()
            for step in steps.split():
                (site.path / "kill.py").write_text(KILL_HOOK.format(step))
                killed = site.eb("--easystack", "update.yaml", "--hooks=kill.py", check=False)
                assert killed.returncode == -signal.SIGKILL, step
                assert site.sh(load).stdout == ("1.15.0\n" if step == "permissions" else "1.14.0\n"), step
            site.eb("--easystack", "update.yaml")
            assert site.sh(load).stdout == "1.15.0\n"
            assert "revision 0 stays" in site.ebtorch("revisions --prune --days 0")
            assert site.sh(LEFTOVER_ENV_SCRIPT.format(f"ebtorch revisions {WHEEL} --switch 0")).stdout == ""
            assert (
                site.sh(
                    LEFTOVER_ENV_SCRIPT.format(f"ebtorch revisions {WHEEL} --switch {get_newest_revision(site)}")
                ).stdout
                == ""
            )
            assert job.communicate("\n")[0] == "1.14.0\n"
    site.ebtorch("status --check")
    assert "0 (replaced)" in site.ebtorch("find 'sympy<1.15'")
    assert site.sh(f"ebtorch revisions {WHEEL} --switch 0 >&2; {load}").stdout == "1.14.0\n"
    site.sh(f"ebtorch revisions {WHEEL} --switch {get_newest_revision(site)}")
    # A program on another login node may open its files by path until the grace period ends.
    os.utime(next(site.path.glob("software/PyTorch/*/revisions/0.replaced")), (0, 0))
    without_jobs = "mkdir idle; ln -s /bin/true idle/scontrol; ln -s /bin/true idle/squeue; PATH=$PWD/idle:$PATH"
    assert "revision 0 stays until" in site.sh(f"{without_jobs} ebtorch revisions --prune").output
    assert list(site.path.glob("software/PyTorch/*/lib/*/site-packages/sympy-1.14.0.dist-info"))
    site.ebtorch("revisions --prune --days 0 --ignore-jobs")
    assert site.sh(load).stdout == "1.15.0\n" and not list(site.path.glob("software/**/sympy-1.14.0.dist-info"))
    site.ebtorch(f"remove --yes --ignore-jobs {WHEEL}")
    assert not list(site.path.glob("software/PyTorch/*"))
