"""Revisions, installations and the previous copy of a user's packages are not deleted while a job may use them."""

import os
import random
import shutil
import sys
import time

import pytest
from easybuild.easyblocks.generic._ebtorch.model import jobs

from support import REPO, helpers, run, wait_until, wheels
from support.deletion import backdate_markers

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
# Runs directly, as a forked child or as a daemon. It imports only after the file go-NAME appears.
PROGRAM = """
import os, subprocess, sys, time, traceback
name, kind = sys.argv[1:]
for _ in range(["plain", "fork", "daemon"].index(kind)):
    os.fork() and os._exit(0)
    kind == "daemon" and os.setsid() if os.getsid(0) != os.getpid() else 0
open(f"ready-{name}", "w").close()
while not os.path.exists(f"go-{name}"):
    time.sleep(0.1)
try:
    import mine.late, sqlite3, torch.late
    subprocess.run([sys.executable, "-c", "import mine.late, torch.late"], check=True)
    result = "ok"
except BaseException:
    result = traceback.format_exc()
open(f"tmp-{name}", "w").write(result)
os.rename(f"tmp-{name}", f"done-{name}")
"""


def get_lock_fault_prefix(kind):
    return [sys.executable, str(REPO / "tests/support/lock_faults.py"), kind]


def test_revisions_and_installations_are_kept_for_queued_and_running_jobs(cluster, installed, site):
    root = shutil.copytree(installed("system").root, site.path / "software/PyTorch/2.13.0", symlinks=True)
    run(["chmod", "-R", "u+w", root])
    shutil.copytree(root / "revisions/1", root / "revisions/2", symlinks=True)
    module_file = site.path / "modules/all/PyTorch/2.13.0.lua"
    module_file.parent.mkdir(parents=True)
    module_file.write_text(f'local root = "{root}"\n')

    def submit_job(*options):
        return cluster.run(["sbatch", "--parsable", "-o", "/dev/null", *options, "--wrap=sleep 600"]).stdout.strip()

    def run_ebtorch(*arguments):
        return cluster.run(["ebtorch", *arguments], env=site.env | {"SQUEUE_USERS": "nobody"}).stdout

    def cancel_jobs():
        cluster.run(["scancel", "--partition=all"])
        wait_until(lambda: not cluster.run(["squeue", "--noheader"]).stdout)

    try:
        # A shell may be older than any limit, so these jobs are submitted after the revision was replaced.
        (root / "revisions/2.replaced").touch()
        os.utime(root / "revisions/2.replaced", (0, time.time() - 31 * 86400))
        running_job, queued_job = submit_job(), submit_job("--hold")
        wait_until(lambda: "RUNNING" in cluster.run(["squeue", "--format=%T"]).stdout)
        output = run_ebtorch("revisions", "--prune")
        assert f"{running_job} (root, running)" in output and f"{queued_job} (root, pending)" in output
        backdate_markers(root)
        assert f"{queued_job} (root, pending)" in run_ebtorch("revisions", "--prune")
        assert not (root / "revisions/2").is_symlink()
        cancel_jobs()
        time.sleep(1.1)
        later_job = submit_job("--hold")
        assert "stays" in run_ebtorch("revisions", "--prune", "--days", "0") and (root / "revisions/2").is_symlink()
        output = run_ebtorch("remove", "--yes", "PyTorch/2.13.0")
        assert f"{later_job} (root, pending)" in output and module_file.exists() and (root / "bin").is_dir()
    finally:
        cancel_jobs()
    for _ in range(3):
        assert "stays until" in run_ebtorch("revisions", "--prune")
        backdate_markers(root.parent)
    assert "its installation is deleted" in run_ebtorch("revisions", "--prune")
    assert not root.parent.exists()


def test_queued_jobs_run_after_a_prune_and_a_removal(create_cluster_user, cluster, site):
    for marker in "old", "new":
        site.eb(site.write_easyconfig(container_env={"MARK": marker}), "--rebuild", "--skip-sanity-check")
    user, root = create_cluster_user(site), site.root

    def run_ebtorch(*arguments):
        return cluster.run(["ebtorch", *arguments], env=site.env).stdout

    run_ebtorch("revisions", str(root), "--switch", "1")
    (user.home / "job.sh").write_text("#!/bin/bash\n$1\npython -c 'import os; print(os.environ[\"MARK\"])'\n")
    # The second job inherits SLURM_ARRAY_JOB_ID from the array task that submits it.
    user.sh("sbatch --hold -o own-load job.sh 'module load PyTorch/2.13.0'", load=False)
    user.sh("sbatch --array=1 -o /dev/null --wrap 'sbatch --hold -o from-array job.sh'")
    wait_until(lambda: cluster.run(["squeue", "--noheader", "--format=%r"]).stdout.split() == ["JobHeldUser"] * 2)
    run_ebtorch("revisions", str(root), "--switch", "2")
    run_ebtorch("revisions", "--prune", "--days", "0")
    run_ebtorch("remove", "--yes", str(root))
    backdate_markers(root)
    assert run_ebtorch("revisions", "--prune").count("these jobs are old enough") == 2
    user.sh("squeue --noheader --format=%i | xargs -n1 scontrol release", load=False)
    wait_until(lambda: not cluster.run(["squeue", "--noheader"]).stdout, 120)
    assert [(user.home / name).read_text() for name in ("own-load", "from-array")] == ["new\n", "old\n"]


def test_failed_slurm_query_is_not_treated_as_an_empty_queue(tmp_path):
    (tmp_path / "slurm.conf").write_text("Nonsense\n")
    with pytest.raises(jobs.JobQueryError, match="scontrol: "):
        jobs.list_jobs(os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf")})


@pytest.mark.alone
def test_packages_are_kept_for_jobs_and_for_programs_on_other_nodes(user, cluster):
    wheels.write_wheel(user.home / "wheels", "mine", "1.0")
    job_id = user.sh("pip -q install mine; sbatch --parsable --hold --wrap=true").stdout.strip()
    assert f"these jobs are old enough to use it: {job_id} (root, pending)" in user.sh("make-squashfs").stdout
    cluster.run(["scancel", job_id])
    # The queue is empty, as is that of another cluster which mounts the same file system.
    assert "The old copy stays until" in user.sh("make-squashfs").stdout
    backdate_markers(user.packages)
    (user.packages / ".used/login2@").touch()
    assert "programs outside jobs have used it on login2" in user.sh("make-squashfs").stdout
    assert (user.packages / "lib").is_dir()
    (user.packages / ".used/login2@").unlink()
    assert "stays" not in user.sh("make-squashfs").stdout and not (user.packages / "lib").exists()
    # Each SquashFS image has its own grace period, which a later switch does not restart.
    (first_image,) = user.packages.glob("pack-*")
    assert "The old copy stays until" in user.sh("unmake-squashfs").stdout and first_image.exists()
    backdate_markers(user.packages)
    assert "The old copy stays until" in user.sh("make-squashfs").stdout
    assert not first_image.exists() and (user.packages / "lib").is_dir()


def test_lock_fault_injection_works(tmp_path):
    code = "import fcntl, os; f = open('f', 'w'); fcntl.lockf(f, 2); os.fork() and os._exit(os.wait()[1] >> 8); fcntl.lockf(f, 6)"  # noqa: E501
    stderr = {
        kind: run([*get_lock_fault_prefix(kind), sys.executable, "-c", code], cwd=tmp_path, check=False).stderr
        for kind in ("working", "local", "absent")
    }
    assert "BlockingIOError" in stderr["working"] and not stderr["local"] and "not implemented" in stderr["absent"]


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.long)])
def test_no_program_fails_while_packages_are_packed_and_modules_rebuilt_and_pruned(
    create_cluster_user, cluster, site, seed
):
    rng = random.Random(seed)
    easyconfig = site.write_easyconfig(keep_revisions_days=0)
    site.eb(easyconfig, "--skip-sanity-check")
    user = create_cluster_user(site)
    wheels.write_wheel(user.home / "wheels", "mine", "1.0")
    (user.home / "program.py").write_text(PROGRAM)
    user.sh("pip -q install mine")
    commands, names = ["make-squashfs", "unmake-squashfs"], iter(range(100))

    def start_program(prefix, kind):
        name, mount_mode = next(names), rng.choice(["shared", "runtime"])
        command = f"EBTORCH_MOUNT={mount_mode} {' '.join(prefix)} python program.py {name} {kind}"
        if rng.random() < 0.5:
            user.sh(f"sbatch -o out-{name} --wrap '{command}; until test -e done-{name}; do sleep 0.2; done'")
        else:
            user.sh(f"{command} >out-{name} 2>&1 &")
        wait_until((user.home / f"ready-{name}").exists)
        return name

    def toggle_squashfs(prefix):
        user.sh(f"{' '.join(prefix)} {commands[0]}")
        commands.reverse()

    def rebuild_module(prefix):
        site.eb(easyconfig, "--rebuild", "--skip-sanity-check", prefix=[*cluster.prefix, *prefix])

    def prune_revisions(prefix):
        cluster.run([*prefix, "ebtorch", "revisions", "--prune"], env=site.env)

    for lock_behavior in "working", "local", "absent":
        prefix, running = get_lock_fault_prefix(lock_behavior), []
        kinds, changes = (
            rng.sample(["plain", "fork", "daemon"], 3),
            rng.sample([toggle_squashfs, toggle_squashfs, rebuild_module], 3),
        )
        for kind, change in zip(kinds, changes, strict=True):
            running.append(start_program(prefix, kind))
            change(prefix)
        prune_revisions(prefix)
        for name in running:
            (user.home / f"go-{name}").touch()
        for name in running:
            wait_until((user.home / f"done-{name}").exists)
            assert (user.home / f"done-{name}").read_text() == "ok"
    # After all programs have exited, the previous copies are deleted.
    wait_until(lambda: not cluster.run(["squeue", "--noheader"]).stdout)
    wait_until(lambda: "stays" not in user.sh("make-squashfs").stdout or backdate_markers(user.packages))
    helpers.kill_processes(helpers.find_namespace_servers(user))

    def has_only_the_current_revision():
        backdate_markers(site.root)
        prune_revisions([])
        return len({path.resolve() for path in site.root.glob("revisions/*/libexec")}) == 1

    wait_until(has_only_the_current_revision)
    assert not (user.packages / "lib").exists() and len(list(user.packages.glob("pack-*"))) == 1
