"""The CPU rehearsal of ./run-tests --gpu. The devel image simulates a machine with only Python and torch."""

import shutil

import pytest

from support import REPO, UNPRIVILEGED, WORK, build_once, images, run

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
SYSTEM_PACKAGES = "usr/local/lib/python3.11/dist-packages"
ASSERT_BARE = """
    ((EUID)) && [[ ! $(type -P apptainer singularity eb lua) && $(wc -l </proc/net/route) -le 1 ]] ||
        { echo 'This machine is not bare.'; exit 3; }
"""


@pytest.fixture(scope="session")
def clone(shared):
    """The files to copy to the GPU machine: the tracked files and the bundle."""

    def copy_repository(directory):
        for name in run(["git", "ls-files", "-coz", "--exclude-standard"], cwd=REPO).stdout.split("\0")[:-1]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, directory / name)
        (directory / ".work").mkdir()
        run([REPO / "run-tests", "--gpu", "pack", "--bundle", directory / ".work/gpu-bundle.tar.gz"])

    directory = build_once(shared / "gpu-clone", copy_repository)
    assert (directory / ".work/gpu-bundle.tar.gz").stat().st_size < 55e6
    return directory


def run_on_bare_machine(clone, directory, script, *binds):
    for name in "home", "tmp":
        (directory / name).mkdir()
    binds = [f"{clone}:/mnt:ro", f"{directory}/home:/home/user", f"{directory}/tmp:/tmp", *binds]
    exec_command = ["apptainer", "--silent", "exec", "--userns", "--containall", "--no-home", "--net", "--network=none"]
    exec_command += [*(f"--bind={bind}" for bind in binds), images.get_devel_sif()]
    shell = ["env", "-i", "HOME=/home/user", "PATH=/usr/bin:/bin", "bash", "-c", ASSERT_BARE + script]
    return run([*UNPRIVILEGED, *exec_command, *shell], check=False)


def assert_passed(result):
    """Assert that every check passed, and return each check's output line by name."""
    print(result.stdout)
    assert result.returncode == 0, result.output
    lines = {line.split()[1]: line for line in result.stdout.splitlines() if line.startswith("ok ")}
    assert list(lines) == ["bundle", "image", "eb", "doctor", "training", "torch.compile", "all-reduce", "speed"]
    assert "joined through its namespace" in lines["doctor"] and "gloo, 2 ranks" in lines["all-reduce"]
    return lines


def test_with_fuse_and_the_systems_torch(clone, tmp_path):
    lines = assert_passed(run_on_bare_machine(clone, tmp_path, "/mnt/run-tests --gpu --cpu", "/dev/fuse"))
    assert "mounted with FUSE" in lines["image"]
    assert not list(tmp_path.glob("tmp/ebtorch-gpu-*"))


def test_without_fuse_and_with_torch_in_a_venv(clone, tmp_path):
    (tmp_path / "empty").mkdir()
    binds = f"{tmp_path}/empty:/{SYSTEM_PACKAGES}", f"{WORK}/rootfs/{SYSTEM_PACKAGES}:/srv:ro"
    script = """
        python3 -m venv --without-pip ~/venv && rmdir ~/venv/lib/*/site-packages &&
        ln -s /srv ~/venv/lib/python3.11/site-packages && PYTHON=~/venv/bin/python /mnt/run-tests --gpu --cpu"""
    assert "unpacked" in assert_passed(run_on_bare_machine(clone, tmp_path, script, *binds))["image"]


def test_a_machine_without_a_gpu_does_not_pass(clone, tmp_path):
    result = run_on_bare_machine(clone, tmp_path, "/mnt/run-tests --gpu")
    assert result.returncode == 1 and "sees no NVIDIA GPU" in result.stderr, result.output
    assert "ok" not in result.stdout
