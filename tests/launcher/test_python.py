"""The module's Python behaves like any other, in each image layout."""

import json
import os
import pwd

import pytest
from jupyter_client.manager import start_new_kernel

from support import images, pypi, run, wheels

pytestmark = pytest.mark.slow
PRINT_VERSIONS = "python -c 'import numpy, torch; print(numpy.__version__, torch.__version__)'"


def get_torch_version(user):
    return user.site.manifest["facts"]["torch_version"]


def test_sys_executable_works_on_the_host_and_inside(any_user):
    code = "import subprocess as s, sys; s.check_call([sys.executable, '-Ic', 'import torch']); print(sys.executable)"
    executable = any_user.python(code).stdout.strip()
    assert executable == f"{any_user.root}/bin/python"
    result = run(
        [executable, "-c", "import torch; print(torch.__version__)"],
        env={"PATH": "/usr/bin:/bin", "HOME": str(any_user.home)},
    )
    assert result.stdout.strip() == get_torch_version(any_user)


def test_a_venv_runs_in_the_container_and_sees_torch(any_user, unbound_directory):
    wheels.write_wheel(any_user.home / "wheels", "numpy", "2.0", scripts=["tool"])
    venv = unbound_directory / "v"
    script = f"""
        python -m venv --system-site-packages {venv}; . {venv}/bin/activate; pip -q install numpy==2.0
        {PRINT_VERSIONS}; tool; torchrun; accelerate
        conda-python-simple -c 'import sys; print(sys.prefix)'
        APPTAINER_BIND+=,{venv} singularity_exec $SIF conda-python-simple -c 'import sys; print(sys.prefix)'
        deactivate; {PRINT_VERSIONS}; module unload PyTorch; {venv}/bin/tool
    """
    python, torch_version = f"{venv}/bin/python", get_torch_version(any_user)
    assert any_user.get_output_lines(script) == [
        *[f"2.0 {torch_version}", f"2.0 {python}", f"{torch_version} {python}", f"1.0 {python}", str(venv), str(venv)],
        *[f"1.0 {torch_version}", f"2.0 {python}"],
    ]
    assert not any_user.packages.exists()


@pytest.mark.parametrize("options", ["", "--copies"])
def test_isolated_venv_cannot_import_the_images_packages(installed, tmp_path, options):
    code = "import importlib.util, sys; print(sys.prefix, importlib.util.find_spec('torch'))"
    script = f'python -m venv --without-pip {options} v; v/bin/python -c "{code}"; cd v/bin; ./python3 -c "{code}"'
    assert installed("venv").create_user(tmp_path).get_output_lines(script) == [f"{tmp_path}/v None"] * 2


def test_host_packages_are_isolated_but_project_directories_are_importable(any_user, unbound_directory):
    home, version = any_user.home, any_user.site.manifest["facts"]["python_version"].rsplit(".", 1)[0]
    host_sites = [
        home / f".local/lib/python{version}/site-packages",
        home / "soft/lib/python2.7/site-packages",
        home / "soft2/python",
    ]
    for directory in *host_sites, unbound_directory:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / ("project.py" if directory == unbound_directory else "numpy.py")).write_text(
            f"__version__ = '{directory}'"
        )
    # A directory that another module adds to PYTHONPATH is owned by another user.
    os.chown(host_sites[1], 2, 2)
    host_env = {"CC": "cc", "CPATH": "/host", "CUDA_HOME": "/host", "LD_LIBRARY_PATH": "/host"}
    host_env["PYTHONHOME"] = str(home / "soft2")
    env = host_env | {
        "PYTHONPATH": f"{host_sites[1]}:{host_sites[2]}:{unbound_directory}",
        "EBROOTSOFT": str(home / "soft2"),
    }
    code = f"import json, numpy, os, project; print(json.dumps([numpy.__version__, *map(os.getenv, {list(host_env)})]))"

    def probe_container(**extra_env):
        return json.loads(any_user.python(code, env=env | extra_env).stdout)

    image_cuda = "/opt/image-cuda" if "cuda" in any_user.site.manifest["options"]["accelerator"] else None
    isolated = ["1.0", None, None, image_cuda, "/.singularity.d/libs", None]
    assert probe_container() == isolated
    singularity_command = f'APPTAINER_BIND+=,{unbound_directory} singularity_exec $SIF python -c "{code}"'
    assert json.loads(any_user.sh(singularity_command, env=env).stdout) == isolated
    assert probe_container(EBTORCH_KEEP="CC,CPATH")[:3] == ["1.0", "cc", "/host"]
    assert probe_container(APPTAINERENV_CC="gcc")[1] == "gcc"
    assert probe_container(EBTORCH_ISOLATE="0") == [
        str(host_sites[1]),
        "cc",
        "/host",
        "/host",
        "/.singularity.d/libs:/host",
        None,
    ]
    assert probe_container(EBTORCH_ISOLATE="0", PYTHONPATH=str(unbound_directory))[0] == str(host_sites[0])


def test_all_commands_agree_on_a_venv_that_was_activated_first(user):
    wheels.write_wheel(user.home / "wheels", "outer", "1.0", scripts=["tool"])
    wheels.write_wheel(user.home / "wheels", "inner", "2.0")
    script = """
        pip -q install outer; python -m venv --without-pip --system-site-packages v
        . v/bin/activate; module unload PyTorch; module load PyTorch
        pip -q install inner; python -c 'import inner; print(inner.__file__.split("/lib/")[0])'; tool
    """
    assert user.get_output_lines(script) == [f"{user.home}/v", f"1.0 {user.home}/v/bin/python"]


def test_private_launcher_variables_are_not_exported(user):
    code = "import os; print([name for name in os.environ if name.startswith('_ET_') or 'CONFIGDIR' in name])"
    assert user.python(code).stdout == "[]\n"


def test_python_starts_with_an_empty_environment(user):
    code = "import site; print(site.USER_BASE)"
    expected_user_base = f"{pwd.getpwuid(os.getuid()).pw_dir}/.local/share/ebtorch/PyTorch/2.13.0"
    assert user.get_output_lines(f"env -i {user.root}/bin/python -c '{code}'") == [expected_user_base]


def test_environment_set_by_a_parent_reaches_its_child(user):
    child_code = "import os; print(os.environ['CC'], os.environ['PYTHONPATH'])"
    code = "import os, subprocess, sys; os.environ.update(CC='gcc', PYTHONPATH='/a/site-packages'); "
    code += f"subprocess.run([sys.executable, '-c', {child_code!r}])"
    assert user.python(code).stdout == "gcc /a/site-packages\n"


def test_activation_is_applied(installed, tmp_path):
    script = "start-shell -c 'echo $SET_BY_ACTIVATION $CONDA_PREFIX'"
    assert installed("conda").create_user(tmp_path).get_output_lines(script, env={"CONDA_PREFIX": "/host"}) == [
        f"yes {images.CONDA}"
    ]


def test_jupyter_runs_a_torch_cell_on_the_registered_kernel(installed, tmp_path, monkeypatch):
    user = installed("real").create_user(tmp_path / "home", EBTORCH_USER_DIR=str(tmp_path / "project"))
    user.sh("register-kernel", env={"PIP_FIND_LINKS": str(pypi.download_wheels("ipykernel"))})
    # The Jupyter server has no module loaded.
    monkeypatch.setenv("HOME", str(user.home))
    monkeypatch.chdir(tmp_path)
    manager, client = start_new_kernel(kernel_name="pytorch-2.13.0", startup_timeout=120)
    try:
        outputs = []
        cell = "import torch; print(torch.arange(5).sum())"
        client.execute_interactive(
            cell, timeout=120, output_hook=lambda message: outputs.append(message["content"].get("text", ""))
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "".join(outputs) == "tensor(10)\n"
    assert os.listdir(tmp_path / "project") == ["PyTorch"]
