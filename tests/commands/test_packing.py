"""make-squashfs and unmake-squashfs never lose a file, whichever process wrote it and when."""

import hashlib
import os
import random
import signal
import subprocess
import time

import pytest

from support import UNPRIVILEGED, wait_until, wheels

pytestmark = [pytest.mark.slow, pytest.mark.alone]
# Lists the files that the user's Python can import: those of the SquashFS image, then the unpacked ones.
PRINT_CHECKSUMS = """
import hashlib, os, pathlib
for top in "/ebtorch-user", os.environ["PYTHONUSERBASE"]:
    for path in pathlib.Path(top, "lib").rglob("*"):
        if path.is_file() and "__pycache__" not in path.parts:
            print(path.relative_to(top), hashlib.sha256(path.read_bytes()).hexdigest())
"""


@pytest.fixture
def user(user):
    for name in "abcdefgh":
        wheels.write_wheel(user.home / "wheels", name, "1.0")
    user.sh("pip -q install a")
    return user


def snapshot_files(directory):
    """Return the mode and content of each path in `directory`/lib, except bytecode."""

    def read_content(path):
        return (
            os.readlink(path) if path.is_symlink() else path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        )

    paths = [path for path in (directory / "lib").rglob("*") if "__pycache__" not in path.parts]
    return {str(path.relative_to(directory)): (oct(path.lstat().st_mode), read_content(path)) for path in paths}


def get_site_packages(user):
    return user.packages / f"lib/python{user.site.manifest['facts']['python_version'].rsplit('.', 1)[0]}/site-packages"


def test_setup_py_install_while_packed_is_importable_and_kept(user):
    for name in "one", "two":
        (user.home / name).mkdir()
        (user.home / name / f"{name}.py").touch()
        setup = f"import setuptools; setuptools.setup(name='{name}', version='1', py_modules=['{name}'])"
        (user.home / name / "setup.py").write_text(setup)
    script = """
        (cd one; python setup.py install --user); make-squashfs --ignore-jobs; (cd two; python setup.py install --user)
        for command in : make-squashfs unmake-squashfs; do $command; python -c 'import a, one, two'; done
    """
    user.sh(script)
    assert len(list(get_site_packages(user).glob("*.egg*"))) == 2


def test_modes_and_special_files_survive(user):
    directory = get_site_packages(user) / "odd"
    (directory / "read-only").mkdir(parents=True)
    (directory / "empty").mkdir()
    for name, mode in ("read-only/file", 0o444), ("team", 0o664), ("private", 0o600), ("new\nline \xe9", 0o2775):
        (directory / name).write_text(name)
        (directory / name).chmod(mode)
    (directory / "link").symlink_to("nowhere")
    os.mkfifo(directory / "fifo")
    (directory / "read-only").chmod(0o555)
    for path in directory, directory.parent, directory / "empty":
        path.chmod(0o2770)
    before = snapshot_files(user.packages)
    script = f"umask 077; make-squashfs --ignore-jobs; test ! -e {user.packages}/lib; unmake-squashfs"
    user.sh(script, prefix=UNPRIVILEGED)
    assert snapshot_files(user.packages) == before


@pytest.mark.parametrize(
    "job_env", ["", "SLURMD_NODENAME=n1 SLURM_JOB_ID=1 SLURM_STEP_ID=$((++step))"], ids=["", "job"]
)
def test_python_started_during_packing_imports_the_packages(user, job_env):
    script = f"""
        for _ in 1 2; do
            (until [[ -e end ]]; do {job_env} python -c 'import a.late' && echo seen || echo missed; done) &
        done
        for _ in 1 2; do make-squashfs --ignore-jobs; unmake-squashfs --ignore-jobs; done >&2
        touch end; wait
    """
    assert set(user.get_output_lines(script, env={"EBTORCH_IDLE_SECONDS": "1"})) == {"seen"}


def test_squashfs_image_is_no_more_readable_than_its_files(user):
    user.sh("umask 022; make-squashfs")
    user.sh(f"umask 022; unmake-squashfs; chmod 700 {user.packages}/lib; make-squashfs")
    assert [path.stat().st_mode & 0o777 for path in sorted(user.packages.glob("pack-*"))] == [0o644, 0o600]
    user.packages.chmod(0o2770)
    assert f"your team cannot read {user.packages}/lib" in user.run_expecting_failure("unmake-squashfs; make-squashfs")


def test_packing_on_another_node_blocks_make_squashfs(user):
    (user.packages / ".scratch-login-2-1234").mkdir()
    assert "process 1234 on login-2 is packing or unpacking" in user.run_expecting_failure("make-squashfs")


def test_deleted_squashfs_image_is_reported_by_every_command(user):
    user.sh("make-squashfs --ignore-jobs")
    next(user.packages.glob("pack-*")).unlink()
    cause = "file that held your packed packages is gone"
    for command in "python -c pass", "pip install b", "make-squashfs", "pytorch-doctor":
        message = user.run_expecting_failure(command)
        assert cause in message and "unmake-squashfs" in message
    assert "Install your packages anew" in user.sh("unmake-squashfs").stdout
    assert user.sh("pip -q install a; python -c 'import a'").output == ""


def test_nested_pip_works_and_a_concurrent_pip_reports_its_wait(user):
    """pip holds its lock from its first change on, and builds an editable project only after that."""
    (user.home / "setup.py").write_text("""if True:
        import os, setuptools, subprocess, sys, time
        if "develop" in sys.argv:
            subprocess.run([sys.executable, "-m", "pip", "install", "b"], check=True)
            open("inner", "w")
            while not os.path.exists("go"): time.sleep(0.1)
        setuptools.setup(name="outer", version="1", py_modules=[])
    """)
    script = """
        pip -q install --no-build-isolation -e . & until [[ -e inner ]]; do sleep 0.1; done
        pip -q install c 2>notice & until [[ -s notice ]]; do sleep 0.1; done
        touch go; wait -n; wait -n; python -c 'import b, c'; cat notice
    """
    assert "waiting for another pip" in user.sh(script, timeout=200).stdout


@pytest.mark.parametrize("claimed", [True, False], ids=["claimed", "from the first release"])
def test_each_cpu_architecture_has_its_own_directory(user, claimed):
    architecture = user.site.manifest["architecture"]
    other_architecture = "aarch64" if architecture == "x86_64" else "x86_64"
    if claimed:
        (user.packages / ".architecture" / architecture).rename(user.packages / ".architecture" / other_architecture)
    else:
        (user.packages / ".architecture" / architecture).rmdir()
        (user.packages / ".architecture").rmdir()
        (get_site_packages(user) / "a-1.0.dist-info/WHEEL").write_text(
            f"Tag: cp311-cp311-manylinux_2_28_{other_architecture}\n"
        )
    before = snapshot_files(user.packages)
    wheels.write_wheel(user.home / "wheels", "b", "1.0", scripts=["tool"])
    script = "pip -q install b; module load PyTorch; type -P tool; make-squashfs >&2; tool >&2; ! python -c 'import a'"
    assert user.get_output_lines(script) == [f"{user.packages}@{architecture}/bin/tool"]
    assert snapshot_files(user.packages) == before


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.long)])
def test_any_mix_of_writers_packing_and_kills_keeps_every_file(user, seed):
    rng, names = random.Random(seed), list("bcdefgh")
    expected = {name: value for name, value in snapshot_files(user.packages).items() if value[1]}

    def write_file():
        path = get_site_packages(user) / f"data{rng.randrange(2)}" / f"file{rng.randrange(3)}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(rng.randbytes(rng.choice([0, 10, 300_000])))
        path.chmod(rng.choice([0o644, 0o664, 0o755]))
        name = str(path.relative_to(user.packages))
        expected[name] = snapshot_files(user.packages)[name]

    def install_package():
        name = names.pop()
        if user.sh(f"pip -q install {name}", check=False).returncode == 0:
            expected.update(
                {path: value for path, value in snapshot_files(user.packages).items() if f"s/{name}/" in path}
            )

    def run_command(command, *, kill=False, concurrent_action=None):
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            [user.root / "bin" / command, "--ignore-jobs"], env=user.env, start_new_session=True, **streams
        ) as process:
            if kill or concurrent_action:
                wait_until(lambda: process.poll() is not None or list(user.packages.glob(".scratch-*")))
                time.sleep(rng.random())
            if concurrent_action:
                concurrent_action()
            if kill and process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)

    for _ in range(5):
        for command in "make-squashfs", "unmake-squashfs":
            rng.choice([write_file, write_file, install_package] if names else [write_file])()
            run_command(command, kill=rng.random() < 0.5, concurrent_action=rng.choice([None, write_file]))
            checksums = dict(line.split() for line in user.python(PRINT_CHECKSUMS).stdout.splitlines())
            assert checksums.items() >= {name: content for name, (_, content) in expected.items()}.items()
    user.sh("make-squashfs; unmake-squashfs")
    assert snapshot_files(user.packages).items() >= expected.items()
