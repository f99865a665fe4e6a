"""A wheel cell that has no profile: its users' packages, and what the fourth release has stored."""

import subprocess

import pytest

from support import build_once, index, native, releases, sources, toolchain, wheels
from support.native_stack import WHEEL

pytestmark = pytest.mark.slow
ENTRY = "pytorch: 2.13.0, toolchain: foss/2023a, accelerator: cpu, wheels: torch, arch: x86_64"
USER_BASE = f".local/share/ebtorch/native/{WHEEL}/2.13.0+cpu-x86_64"


def format_prefix_command(name):
    return f"python -c 'import {name}; print({name}.__file__.partition(\"/lib/\")[0])'"


def update_site(site):
    site.sh("ebtorch lock; ebtorch generate; ebtorch status --easystack update.yaml")
    site.eb("--easystack", "update.yaml")
    site.ebtorch("status --check")


@pytest.fixture
def user(shared, tmp_path):
    def install_cell(directory):
        site = native.NativeSite(directory)
        native.write_stub_torch(directory / "index")
        with index.serve_directory(directory / "index") as server:
            site.generate_from_matrix(f"builds: [{{{ENTRY}, pip_index_url: '{server.url}/simple'}}]")
            update_site(site)

    return native.NativeSite(build_once(shared / "site-wheel-cell", install_cell)).create_user(tmp_path)


def test_pip_builds_for_the_modules_torch_and_installs_to_its_directory(user, tmp_path):
    sources.add_build_tools(tmp_path / "wheels")
    sources.write_recording_sdist(tmp_path / "wheels", "naming", build_requires=["setuptools", "torch"])
    wheels.write_stub_torch(tmp_path / "wheels", "2.16.0")
    wheels.write_wheel(tmp_path / "wheels", "filelock", "99", scripts=["lock-tool"])
    wheels.write_wheel(tmp_path / "wheels", "other", "1.0")
    script = f"""
        python -m pip -q install naming filelock==99; python -c 'import naming; print(naming.torch)'
        {format_prefix_command("filelock")}; lock-tool | cut -d ' ' -f 1; pytorch-doctor | tail -n 1
        PYTHONNOUSERSITE=1 python -c 'import filelock; print(filelock.__version__)'
        (export PYTHONUSERBASE=$PWD/project; python -m pip -q install --user other; {format_prefix_command("other")})
        module purge; module load {toolchain.PYTHON}; ! python -c 'import naming' 2>/dev/null
    """
    assert user.get_output_lines(script, load=WHEEL) == [
        *["2.13.0+cpu", f"{tmp_path}/{USER_BASE}", "99", "Result        no problem found"],
        *["3.12.2", f"{tmp_path}/project"],
    ]
    assert not (tmp_path / ".local/lib").exists()


def test_isolated_venv_takes_precedence_over_the_module_and_keeps_its_torch(user, tmp_path):
    wheels.write_stub_torch(tmp_path / "wheels", "2.16.0")
    wheels.write_wheel(tmp_path / "wheels", "filelock", "99")
    script = f"""
        python -m venv --without-pip v; . v/bin/activate; export PYTHONPATH=$PYTHONPATH:{native.get_newest_pip()}
        python -m pip -q install filelock==99; {format_prefix_command("filelock")}
        python -m pip install torch==2.16.0 2>&1 | grep -o EBTORCH_REPLACE_TORCH || :
    """
    assert user.get_output_lines(script, load=WHEEL) == [f"{tmp_path}/v", "EBTORCH_REPLACE_TORCH"]


def test_a_module_file_in_another_tree_follows_current_and_leaves_the_revision_alone(user, tmp_path):
    site, revision = user.site, user.site.path / "software" / WHEEL / "revisions/1"
    original = (revision / "modulefile.lua").read_text()
    options = "--module-only", "--force", f"--installpath-modules={tmp_path}/tree", "--filter-env-vars=LIBRARY_PATH"
    site.eb(*site.path.glob("easyconfigs/PyTorch-2*.eb"), *options)
    assert (revision / "modulefile.lua").read_text() == original
    assert str(revision) not in (tmp_path / f"tree/all/{WHEEL}.lua").read_text()
    script = f"module use $PWD/tree/all; module load {WHEEL}; echo ${{_LMFILES_##*:}}; {format_prefix_command('torch')}"
    assert user.get_output_lines(script, load=False) == [f"{tmp_path}/tree/all/{WHEEL}.lua", str(revision)]


@pytest.mark.parametrize("has_profile", [False, pytest.param(True, marks=pytest.mark.long)])
def test_modules_and_user_packages_of_the_fourth_release_migrate(tmp_path, has_profile):
    site, directory = native.NativeSite(tmp_path / "site"), tmp_path / "index"
    user = site.create_user(tmp_path / "home")
    native.write_stub_torch(directory)
    wheels.write_wheel(directory, "trainer", "1.0", requires=["torch"])
    wheels.write_wheel(user.home / "wheels", "mine", "1.0")
    modules, current_env = f"{WHEEL} Trainer" if has_profile else WHEEL, site.env
    with index.serve_directory(directory) as server:
        site.env = current_env | releases.get_release_environment(releases.FOURTH)
        profile_setting = ", profile: generic" if has_profile else ""
        addon = "addons: [{name: Trainer, version: 1, pip_requirements: trainer, when: {kind: wheel}}]"
        site.generate_from_matrix(
            f"builds: [{{{ENTRY}, pip_index_url: '{server.url}/simple'{profile_setting}}}]",
            addon if has_profile else "",
        )
        update_site(site)
        site.env = current_env
        assert list(site.path.glob("software/PyTorch/**/module-order.pth"))
        user.sh("python -m pip -q install --user mine; export -p >shell", load=modules)
        code = "import torch; print(flush=True); input(); import mine, torch.late; print(torch.late.__file__)"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(user.build_command(f"python -c '{code}'", load=modules), env=user.env, **pipes) as job:
            job.stdout.readline()
            if has_profile:
                site.ebtorch("generate")
                message = site.eb_expecting_failure(*site.path.glob("easyconfigs/PyTorch-2*.eb"), "--rebuild")
                assert "PyTorch-tools/1.0-generic was built by ebtorch 0.4.0" in message
            update_site(site)
            late_import = job.communicate("\n")[0]
    root = site.path / "software" / WHEEL
    old, new = (f"{root}/revisions/1", f"{root}/revisions/2") if has_profile else (str(root), f"{root}/revisions/1")
    assert late_import.startswith(f"{old}/lib/")
    assert user.get_output_lines(f"source shell; {format_prefix_command('torch')}", load=False) == [old]
    # The changelog has this command.
    copy = "python -m pip freeze --path ~/.local/lib/python3.11/site-packages >old.txt"
    copy += "; python -m pip -q install -r old.txt"
    script = (
        f"{format_prefix_command('torch')}; {format_prefix_command('mine')}; {copy}; {format_prefix_command('mine')}"
    )
    assert user.get_output_lines(script, load=modules) == [new, f"{user.home}/.local", f"{user.home}/{USER_BASE}"]
    assert (user.home / ".local" / toolchain.SITE / "mine").is_dir()
    if has_profile:
        assert user.get_output_lines(format_prefix_command("trainer"), load=modules)[0].endswith("/revisions/2")
