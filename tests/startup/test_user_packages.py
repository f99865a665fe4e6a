"""`pip install`, `make-squashfs` and `pytorch-doctor`."""

import os
import shutil
import signal
import subprocess

import pytest

from support import UNPRIVILEGED, images, run, wait_until, wheels

pytestmark = pytest.mark.slow
ONE_LAYOUT_IN_CI = ["venv", *(pytest.param(layout, marks=pytest.mark.long) for layout in ("system", "conda"))]
PRINT_PREFIX = "python -c 'import extra.late; print(extra.late.__file__.split(\"/lib/\")[0])'"


def install_extra(user):
    wheels.write_wheel(user.home / "wheels", "extra", "1.0", scripts=["tool"])
    user.sh("pip -q install extra")
    return user


def list_user_directory(user):
    return sorted(name for name in os.listdir(user.packages) if name not in (".lock", ".architecture", ".used"))


def test_pip_installs_to_the_user_directory_and_scripts_work_immediately(any_user):
    wheels.write_wheel(any_user.home / "wheels", "numpy", "2.0", scripts=["tool"])
    script = "pip -q install numpy==2.0; tool; python -m pip -q uninstall -y numpy; "
    script += "python -c 'import numpy; print(numpy.__version__)'"
    assert any_user.get_output_lines(script, prefix=UNPRIVILEGED) == [f"2.0 {any_user.root}/bin/python", "1.0"]
    assert (any_user.packages / "lib").is_dir()


def test_an_upgrade_removes_the_old_release_and_never_the_images(any_user):
    for version in "1.0", "2.0":
        wheels.write_wheel(any_user.home / "wheels", "extra", version)
    result = any_user.sh("pip -q install extra==1.0; pip -q install --upgrade extra; pip uninstall -y numpy")
    assert [path.name for path in any_user.packages.rglob("*.dist-info")] == ["extra-2.0.dist-info"]
    assert "Not uninstalling numpy" in result.stdout


@pytest.mark.parametrize(("layout", "release"), [("conda", "pip==20.3.4"), ("system", "pip==26.3.1")])
def test_other_releases_of_pip(installed, tmp_path, layout, release):
    user = installed(layout).create_user(tmp_path)
    run(["pip", "download", "-q", "--no-deps", "--dest", tmp_path / "wheels", release])
    wheels.write_stub_torch(tmp_path / "wheels", "9.0")
    wheels.write_wheel(tmp_path / "wheels", "greedy", "1.0", requires=["torch>=9"])
    for version in "1.0", "2.0":
        wheels.write_wheel(tmp_path / "wheels", "extra", version)
    user.sh(f"pip -q install --upgrade {release}")
    assert str(user.packages) in user.sh("pip -V").stdout
    assert user.sh("pip -q install extra==1.0; pip -q install -U extra; pip -q uninstall -y extra").output == ""
    assert not list(user.packages.glob("lib/*/site-packages/extra*"))
    message = user.run_expecting_failure("pip install greedy")
    assert "pip keeps it" in message and "greedy" in message


def test_the_image_is_marked_externally_managed():
    assert list(images.BASE.glob("usr/lib/python3*/EXTERNALLY-MANAGED"))


def test_two_users_share_packages_only_through_a_common_user_directory(user, tmp_path):
    other_user = user.site.create_user(tmp_path / "other")
    as_other_user = ["unshare", "--user", "--map-user=bin", "--map-group=bin"]
    install_extra(user)
    assert "No module named 'extra'" in other_user.sh(PRINT_PREFIX, prefix=as_other_user, check=False).stderr
    team_env = {"EBTORCH_USER_DIR": str(tmp_path / "team")}
    (tmp_path / "team").mkdir()
    (tmp_path / "team").chmod(0o2770)
    user.sh("umask 077; pip -q install extra", env=team_env, prefix=UNPRIVILEGED)
    directory = tmp_path / "team/PyTorch/2.13.0"
    assert other_user.get_output_lines(f"{PRINT_PREFIX}; tool", env=team_env, prefix=as_other_user) == [
        str(directory),
        f"1.0 {user.root}/bin/python",
    ]
    shared_paths = [directory, *directory.rglob("*.py"), directory / ".lock"]
    assert [path for path in shared_paths if path.stat().st_mode & 0o060 != 0o060] == []


@pytest.mark.parametrize("any_user", ONE_LAYOUT_IN_CI, indirect=True)
@pytest.mark.parametrize("setup_script", ["", "python -m venv --system-site-packages v; . v/bin/activate"])
def test_pip_replaces_torch_only_on_request(any_user, setup_script):
    wheels.write_stub_torch(any_user.home / "wheels", "9.0")
    wheels.write_wheel(any_user.home / "wheels", "greedy", "1.0", requires=["torch>=9"])
    message = any_user.run_expecting_failure(f"{setup_script}\npython -m pip install greedy")
    assert "set EBTORCH_REPLACE_TORCH=1" in message and "greedy 1.0 depends on torch>=9" in message
    script = f"{setup_script.split(';')[-1]}\nEBTORCH_REPLACE_TORCH=1 pip -q install greedy; torchrun"
    assert any_user.get_output_lines(script)[0].startswith("9.0 ")
    message = any_user.run_expecting_failure(f"{setup_script.split(';')[-1]}\npytorch-doctor")
    assert "Your own torch shadows the module's" in message


def test_rebuild_keeps_packages_and_warns_of_a_new_torch(site, tmp_path):
    user = install_extra(site.install(copy_image=False).create_user(tmp_path / "home"))
    user.sh("python -m venv --without-pip --system-site-packages v; v/bin/python -V")
    site.install("system", "--rebuild", copy_image=False)
    assert user.sh(PRINT_PREFIX).output == f"{user.packages}\n"
    site.install("venv", "--rebuild", version="2.13.0", torch_version="2.4.0", copy_image=False)
    result = user.sh(f"{PRINT_PREFIX}; v/bin/python -c 'import torch; print(torch.__version__)'")
    assert result.stdout.split() == [str(user.packages), site.manifest["facts"]["torch_version"]]
    for directory in user.packages, user.home / "v":
        assert f"the packages in {directory} were installed for Python 3" in result.stderr
    assert "and torch 2.13.0+cpu, but the module now has" in result.stderr
    assert "are for an older build" in user.run_expecting_failure("pytorch-doctor")
    assert user.sh(f"rm {user.packages}/built-for; python -c pass").output == ""


@pytest.mark.parametrize("any_user", ONE_LAYOUT_IN_CI, indirect=True)
@pytest.mark.alone
def test_packing_and_unpacking_need_no_reload(any_user):
    user = install_extra(any_user)
    wheels.write_wheel(user.home / "wheels", "more", "1.0")
    tool_output = f"1.0 {user.root}/bin/python"
    script = f"make-squashfs --ignore-jobs >&2; {PRINT_PREFIX}; EBTORCH_MOUNT=shared {PRINT_PREFIX}; "
    script += "tool; pip -q install extra; make-squashfs >&2"
    assert user.get_output_lines(script) == ["/ebtorch-user", "/ebtorch-user", tool_output]
    assert [name.split("-")[0] for name in list_user_directory(user)] == ["bin", "built", "pack", "packages.sqsh"]
    for command in "install more", "uninstall -y extra":
        assert "Run 'unmake-squashfs'" in user.run_expecting_failure(f"pip {command}")
    singularity_command = f"singularity_exec $SIF {PRINT_PREFIX}"
    script = f"{singularity_command}; unmake-squashfs --ignore-jobs >&2; {PRINT_PREFIX}; {singularity_command}; "
    script += f"pip -q install more; make-squashfs --ignore-jobs >&2; {singularity_command}; "
    script += "unmake-squashfs --ignore-jobs >&2"
    assert user.get_output_lines(script) == ["/ebtorch-user", str(user.packages), str(user.packages), "/ebtorch-user"]
    assert list_user_directory(user) == ["bin", "built-for", "empty.sqsh", "lib", "packages.sqsh"]


@pytest.mark.alone
def test_previous_copy_is_kept_for_a_running_program_and_if_slurm_is_unavailable(each_launch_mode):
    user = install_extra(each_launch_mode)
    # The forked child holds no lock of its parent's, and reading the lock file would drop one.
    code = f"import os; os.fork() and os._exit(0); open('{user.packages}/.lock').read(); print('ready')"
    for command, previous_copy in ("make-squashfs", "lib"), ("unmake-squashfs", "pack-*"):
        with user.start_python(f"{code}; input(); import extra.late; print(extra.late.VALUE)") as job:
            assert job.stdout.readline() == "ready\n"
            assert "programs on this node may use it" in user.sh(f"{command} --ignore-jobs").stdout
            assert job.communicate("\n")[0] == "late\n"
        output = user.sh(command).stdout
        assert (
            "Slurm cannot say which" in output and "--ignore-jobs" in output and list(user.packages.glob(previous_copy))
        )
        user.sh(f"{command} --ignore-jobs; {PRINT_PREFIX}")
        assert not list(user.packages.glob(previous_copy))


@pytest.mark.parametrize("command", ["make-squashfs", "unmake-squashfs"])
@pytest.mark.alone
def test_interruption_loses_no_file(user, command):
    install_extra(user)
    # Enough data that the command is still running when it is killed.
    shutil.copytree(images.BASE / "usr/lib/python3", user.packages / "lib/padding", symlinks=True)
    (user.packages / "lib/large").write_bytes(os.urandom(100_000_000))
    listing = f"cd {user.packages}; find lib -type f ! -name '*.pyc' -exec cksum {{}} + | sort"
    before = run(["bash", "-c", listing]).stdout
    if command == "unmake-squashfs":
        user.sh("make-squashfs --ignore-jobs")
    with subprocess.Popen([user.root / "bin" / command], env=user.env, start_new_session=True) as process:
        wait_until(lambda: list(user.packages.glob(".scratch-*/[pd]*")))
        os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    user.sh(f"{PRINT_PREFIX}; make-squashfs --ignore-jobs; {PRINT_PREFIX}; unmake-squashfs --ignore-jobs")
    assert run(["bash", "-c", listing]).stdout == before
    assert list_user_directory(user) == ["bin", "built-for", "empty.sqsh", "lib", "packages.sqsh"]


def test_make_squashfs_reports_no_packages_and_a_full_disk(user):
    assert "nothing to pack" in user.run_expecting_failure("make-squashfs")
    install_extra(user)
    script = f"""
        cp -a {user.packages} copy; mount -t tmpfs -o size=3m none {user.packages}; cp -a copy/. {user.packages}
        head -c 2000000 /dev/urandom >{user.packages}/lib/large; ! make-squashfs; {PRINT_PREFIX}; ls -A {user.packages}
    """
    result = user.sh(script, prefix=["unshare", "-Urm"])
    assert "your packages are as they were" in result.stderr
    assert result.stdout.split() == [str(user.packages), ".architecture", ".lock", ".used", "bin", "built-for", "lib"]


def test_doctor_report_is_complete_and_shorter_than_one_screen(any_user):
    wheels.write_wheel(any_user.home / "wheels", "numpy", "2.0")
    report = {
        line[:13].strip(): line[14:] for line in any_user.get_output_lines("pip -q install numpy==2.0; pytorch-doctor")
    }
    manifest = any_user.site.manifest
    assert len(report) < 24
    assert report["Image"] == manifest["image_paths"][0]
    assert report["Runtime"].startswith("apptainer version")
    assert "/runscripts" in report["Binds"]
    assert report["Shadowing"] == "numpy 2.0 (image: 1.0)"
    assert report["torch"].startswith(manifest["facts"]["torch_version"])
    assert report["GPUs"].startswith(f"0 seen by this {manifest['options']['accelerator']} build")
    assert report["Tensor test"].endswith("512")


def test_doctor_suggests_fixes(user):
    (user.home / "project").mkdir()
    (user.home / "project/torch.py").write_text("raise ImportError('broken')")
    assert "or on PYTHONPATH" in user.run_expecting_failure("PYTHONPATH=$PWD/project pytorch-doctor")
    assert "Ignored       /a/python2.7 on PYTHONPATH" in user.sh("PYTHONPATH=/a/python2.7 pytorch-doctor").stdout
    run(["/usr/bin/env", "python3", "-m", "venv", "--without-pip", user.home / "host"])
    assert "Run 'deactivate'" in user.run_expecting_failure(". host/bin/activate; pytorch-doctor")
