"""Rebuilds under running jobs, failures and kills, rollback, and installations of the first release."""

import json
import os
import signal
import subprocess

import pytest
from easybuild.easyblocks.generic.pytorchcontainer import Revisions
from easybuild.tools.build_log import EasyBuildError

from support import UNPRIVILEGED, WORK, images, pypi, releases, run, wait_until, wheels

pytestmark = pytest.mark.slow
# The module file and the launcher must report the same build.
PRINT_MARKS = "echo $IN_MODULE; start-shell -c 'echo $IN_CONTAINER'"
STEPS = "fetch ready extract patch prepare configure build test install extensions postproc sanitycheck cleanup module"
KILL_HOOKS = """
import os, sys

def kill(*_, **__):
    os.kill(os.getpid(), 9)

def on_event(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("/current"):
        kill()

if os.environ["KILL_AT"] == "switch":
    sys.addaudithook(on_event)
else:
    globals()[os.environ["KILL_AT"] + "_hook"] = kill
"""
JOB = """
import os, subprocess, sys
for line in sys.stdin:
    code = "import os, torch.late; print(torch.__version__, os.getenv('IN_CONTAINER'))"
    subprocess.run([sys.executable, "-c", code], check=True)
"""
TRAIN = """
import os, torch, torch.distributed as dist

class Data(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, _): return torch.full((1,), float(open(os.environ["MARK_FILE"]).read()))

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn")
    for epoch in range(3):
        while not os.path.exists(f"epoch-{epoch}"):
            __import__("time").sleep(0.2)
        for batch in loader:
            model(batch).sum().backward()
            os.write(1, f"{batch.item():.0f}\\n".encode())
    dist.destroy_process_group()
"""


def write_marked_easyconfig(site, mark, layout="system", **parameters):
    values = {"modextravars": {"IN_MODULE": mark}, "container_env": {"IN_CONTAINER": mark}, "version": "2.13.0"}
    return site.write_easyconfig(layout, **values, torch_version=images.LAYOUTS[layout]["version"], **parameters)


def query_job(job):
    print(file=job.stdin, flush=True)
    return job.stdout.readline().strip()


@pytest.mark.parametrize("steps", ["install module", pytest.param(STEPS, marks=pytest.mark.long)], ids=["two", "all"])
def test_a_failed_or_killed_rebuild_leaves_the_old_module_or_the_new(site, tmp_path, steps):
    site.eb(write_marked_easyconfig(site, "old", copy_image=False))
    user = site.create_user(tmp_path / "home")
    failures = {
        "postproc step": {"postinstallcmds": ["rm %(installdir)s/bin/python; false"]},
        "Sanity check failed": {"sanity_check_commands": ["false"]},
        "module file does not load": {"modluafooter": "error('broken')"},
    }
    for expected_message, parameters in failures.items():
        options = ["--rebuild", *(["--skip-sanity-check"] if "load" in expected_message else [])]
        assert expected_message in site.eb_expecting_failure(
            write_marked_easyconfig(site, "new", copy_image=False, **parameters), *options
        )
        assert user.get_output_lines(PRINT_MARKS) == ["old", "old"] and not (site.root / "revisions/2").exists()
    (site.path / "hooks.py").write_text(KILL_HOOKS)
    rebuild = [write_marked_easyconfig(site, "new", copy_image=False), "--rebuild"]
    for point in [*(f"pre_{step}" for step in steps.split()), "switch", "post_module"]:
        result = site.eb(*rebuild, "--hooks=hooks.py", env={"KILL_AT": point}, check=False)
        assert result.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL), result.output
        assert user.get_output_lines(PRINT_MARKS) == ["new" if point == "post_module" else "old"] * 2
        if point == "switch":
            with pytest.raises(EasyBuildError, match="has no revision 2"):
                Revisions(site.root).switch(2)
    site.eb(*rebuild)
    assert sorted(os.listdir(site.root / "revisions")) == [".lock", "1", "1.replaced", "2", "2.replaced", "3"]


def test_jobs_and_shells_keep_their_revision_and_a_site_can_roll_back(site, tmp_path):
    site.eb(write_marked_easyconfig(site, "old"), "--read-only-installdir", prefix=UNPRIVILEGED)
    user, revisions = site.create_user(tmp_path / "home"), Revisions(site.root)
    user.sh("python -m venv --without-pip --system-site-packages v; export -p >shell")
    in_shell = (
        f'source shell; {PRINT_MARKS}; singularity_exec "$SIF" python -c "import torch; print(torch.__version__)"'
    )
    in_venv = "v/bin/python -c 'import torch; print(torch.__version__)' 2>&-"
    new_torch = images.TORCH["conda"]["version"]
    with user.start_python(JOB) as job:
        assert query_job(job) == "2.13.0+cpu old"
        # Another image, under another name, with another Python at another path.
        note = {"postinstallcmds": ["echo note >%(installdir)s/note"], "modextrapaths": {"NOTES": "note"}}
        site.eb(
            write_marked_easyconfig(site, "new", "conda", **note),
            "--rebuild",
            "--read-only-installdir",
            prefix=UNPRIVILEGED,
        )
        assert query_job(job) == "2.13.0+cpu old"
        job.stdin.close()
    assert user.get_output_lines(in_shell, load=False) == ["old", "old", "2.13.0+cpu"]
    assert user.get_output_lines(f"{PRINT_MARKS}; cat $NOTES; {in_venv}") == ["new", "new", "note", new_torch]
    assert user.get_output_lines(
        "source shell; module unload PyTorch; env | grep -c EBTORCH_MODULE || :", load=False
    ) == ["0"]

    revisions.switch(1)
    assert user.get_output_lines(f"{PRINT_MARKS}; {in_venv}") == ["old", "old", "2.13.0+cpu"]
    assert revisions.prune() == [] and list(revisions.kept()) == [1, 2]
    site.eb(
        write_marked_easyconfig(site, "last", keep_revisions_days=0),
        "--rebuild",
        "--read-only-installdir",
        prefix=UNPRIVILEGED,
    )
    # No Slurm is available here.
    assert list(revisions.kept()) == [1, 2, 3]
    wait_until(
        lambda: (
            revisions.prune(ignore_jobs=True) is None
            or (not revisions.list_pending_deletions() and len(revisions.kept()) == 1)
        )
    )
    assert list(revisions.kept()) == [3] and len(list(site.root.glob("revisions/*/*.sif"))) == 3
    assert len({path.stat().st_ino for path in site.root.glob("revisions/*/*.sif")}) == 1
    assert user.get_output_lines(in_shell, load=False) == ["old", "last", "2.13.0+cpu"]


@pytest.mark.long
def test_a_training_job_and_new_pythons_run_through_five_rebuilds(site, tmp_path):
    directory = tmp_path / "wheels"
    wheels.write_wheel(directory, "extra", "1.0")
    values = {"sources": [images.REAL.name], "image_dirs": [str(WORK)], "pip_wheel_dir": str(directory)}

    def install_revision(number, *arguments):
        mark = {"container_env": {"MARK_FILE": "%(installdir)s/mark"}}
        mark["postinstallcmds"] = [f"echo {number} >%(installdir)s/mark"]
        site.install(None, *arguments, "--skip-sanity-check", pip_requirements=["extra"], **values, **mark)

    install_revision(0)
    user = site.create_user(tmp_path / "home", OMP_NUM_THREADS="1")
    (user.home / "train.py").write_text(TRAIN)
    loop = (
        "until [[ -e end ]]; do module purge; module load PyTorch; python -c 'import extra; print(1)'; sleep 0.3; done"
    )
    options = {"env": user.env, "cwd": user.home, "text": True, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(user.build_command(loop), stderr=subprocess.STDOUT, **options) as start_loop,
        subprocess.Popen(user.build_command("torchrun --standalone --nproc_per_node=2 train.py"), **options) as job,
    ):
        try:
            for epoch, numbers in enumerate([[], [1, 2], [3, 4, 5]]):
                for number in numbers:
                    install_revision(number, "--rebuild")
                (user.home / f"epoch-{epoch}").touch()
                assert [job.stdout.readline() for _ in range(4)] == ["0\n"] * 4
        finally:
            for name in "end", "epoch-1", "epoch-2":
                (user.home / name).touch()
        assert set(start_loop.stdout.read().splitlines()) == {"1"}
        assert (start_loop.wait(), job.wait()) == (0, 0)
    assert user.get_output_lines("start-shell -c 'cat $MARK_FILE'") == ["5"]
    for name in images.REAL.name, "layer.sqsh":
        assert [path.stat().st_nlink for path in site.root.glob(f"revisions/*/{name}")] == [6] * 6
    assert sum(len(files) for _, _, files in os.walk(site.revision)) < 1000


def install_with_the_first_release(site, easyconfig):
    # That EasyBuild has no ebtorch of its own.
    path = {"PATH": f"{WORK}/venv-4.9.4/bin:{site.env['PATH']}"}
    site.eb(easyconfig, releases.get_easyblocks_option(releases.FIRST), env=path)
    assert site.manifest["format"] == 1


def test_installation_of_the_first_release_migrates(site, tmp_path):
    directory = tmp_path / "home/wheels"
    for name in "layered", "mine", "invenv":
        wheels.write_wheel(directory, name, "1.0")
    layer = {"pip_requirements": ["layered"], "pip_wheel_dir": str(directory)}
    install_with_the_first_release(site, write_marked_easyconfig(site, "old", **layer))
    user = site.create_user(tmp_path / "home")
    kernel_wheels = pypi.download_wheels("ipykernel")
    script = f"""
        pip -q install mine; PIP_FIND_LINKS={kernel_wheels} register-kernel; make-squashfs
        python -m venv --without-pip --system-site-packages v; v/bin/python -m pip -q install invenv
        module load PyTorch; export -p >shell
    """
    user.sh(script)
    (spec,) = user.home.glob(".local/share/jupyter/kernels/*/kernel.json")
    kernel = json.loads(spec.read_text())

    def assert_everything_works(mark):
        code = "import layered, mine, os; print(os.getenv('IN_CONTAINER'))"
        script = f'{PRINT_MARKS}; v/bin/python -c "import invenv; {code}"; singularity_exec $SIF python -c "{code}"'
        assert user.get_output_lines(script) == [mark] * 4
        assert run([*kernel["argv"][:-2], "--version"], env=user.env | kernel["env"]).stdout[0].isdigit()
        return script

    script = assert_everything_works("old")
    site.eb(write_marked_easyconfig(site, "old", **layer), "--module-only", "--rebuild")
    assert_everything_works("old")
    with user.start_python(JOB) as job:
        assert query_job(job) == "2.13.0+cpu old"
        site.eb(write_marked_easyconfig(site, "new", **layer), "--rebuild")
        assert query_job(job) == "2.13.0+cpu old"
        job.stdin.close()
    assert_everything_works("new")
    assert user.get_output_lines(f"source shell; {script}", load=False) == ["old"] * 4
    assert (site.root / "system.sif").stat().st_nlink == 3

    revisions = Revisions(site.root)
    revisions.switch(0)
    assert_everything_works("old")
    revisions.switch(1)
    wait_until(lambda: revisions.prune(0, ignore_jobs=True) == [0])
    assert_everything_works("new")
    assert user.get_output_lines(f"source shell; {script}", load=False) == ["old", "new", "new", "new"]
    user.sh("unmake-squashfs; python -c 'import mine'")
    regular_files = [path for path in site.root.rglob("*") if path.is_file() and not path.is_symlink()]
    assert {path.relative_to(site.root).parts[0] for path in regular_files} == {"revisions", "easybuild", "libexec"}
    assert [path.name for path in regular_files if path.parent == site.root / "libexec"] == ["entry"]
