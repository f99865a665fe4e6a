"""Delayed deletion of revisions and modules. The stub Slurm's empty queue simulates jobs on another cluster."""

import os
import subprocess
import sys
import time

import pytest
from easybuild.easyblocks.generic._ebtorch.install.render import render_template
from easybuild.easyblocks.generic._ebtorch.model.deletion import WAIT_DAYS
from easybuild.easyblocks.generic._ebtorch.model.manifest import (
    MANIFEST_PATH,
    AddonOptions,
    NativeManifest,
    serialize_manifest,
)
from easybuild.easyblocks.generic.pytorchcontainer import Revisions

from support import run
from support.deletion import backdate_markers
from support.sites import ENVIRONMENT_MODULES, LMOD
from support.upkeep import make_manifest

CONTAINER, OTHER_CONTAINER, NATIVE = "PyTorch/2.9.1-cpu", "PyTorch/2.8.0-cpu", "Pure/1"
SITE_PACKAGES = "lib/python3.11/site-packages"
# What EasyBuild's sitecustomize.py does for a loaded module.
IMPORT_PACKAGE = f"import os, site; site.addsitedir(os.environ['EBROOTPURE'] + '/{SITE_PACKAGES}'); import pure"


@pytest.fixture(autouse=True)
def queue_file(maintainer, monkeypatch, tmp_path):
    """The output of the stub squeue, which logs each call in squeue.log beside it."""
    path = maintainer.write(tmp_path / "slurm/queue", "")
    scripts = {"scontrol": "", "squeue": f"echo >>'{path.parent}/squeue.log'; /bin/cat '{path}'"}
    for name, script in scripts.items():
        maintainer.write(path.with_name(name), f"#!/bin/sh\n{script}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")
    monkeypatch.delenv("MODULEPATH", raising=False)
    return path


@pytest.fixture
def container_root(maintainer, fake_install):
    maintainer.generate("builds: [{pytorch: [2.8.0, 2.9.1], accelerator: cpu, image_uri: 'docker://127.0.0.1:1/a:1'}]")
    for _ in range(2):
        root = fake_install(CONTAINER)
    maintainer.write(f"site/modules/all/{CONTAINER}.lua", f'local root = "{root}"\n')
    return root


@pytest.fixture
def native_root(maintainer):
    root = maintainer.directory / "site/software" / NATIVE
    for _ in range(2):
        add_native_revision(maintainer, root)
    return root


def add_native_revision(maintainer, root):
    """It holds a pure Python package, whose submodule `late` prints the revision's number."""
    module_file = maintainer.directory / f"site/modules/all/{NATIVE}.lua"
    revisions, manifest = Revisions(root), NativeManifest(NATIVE, str(root), "0.4.0", str(root), AddonOptions(30))
    directory = revisions.begin_revision(module_file, manifest)
    maintainer.write(directory / MANIFEST_PATH, serialize_manifest(manifest._replace(revision=str(directory))))
    maintainer.write(directory / SITE_PACKAGES / "pure/__init__.py", "")
    maintainer.write(directory / SITE_PACKAGES / "pure/late.py", f"print({directory.name})")
    revisions.publish_revision(int(directory.name))
    maintainer.write(module_file, f'local root = "{directory}"\n')


def run_prune(maintainer, *options):
    return maintainer.run("revisions", "--prune", "--days", 0, *options).out


def run_late_import(revision, **env):
    """Return the output of a new Python in a shell that has loaded `revision`."""
    command = ["/bin/sh", "-c", '"$@"; exit', "-", sys.executable, "-B", "-c", f"{IMPORT_PACKAGE}.late"]
    return run(command, env={"EBROOTPURE": str(revision), **env}, check=False).output


def format_job(job_id):
    return f"{job_id} alice PENDING {int(time.time()) + 1}\n"


def test_an_empty_queue_shortens_no_wait_of_a_container_revision(maintainer, container_root):
    for directory in "1", ".withdrawn-1":
        for days in 0, WAIT_DAYS - 1:
            backdate_markers(container_root, days)
            assert "revision 1 stays until" in run_prune(maintainer)
            assert not (container_root / "revisions" / directory).is_symlink()
            assert (container_root / "revisions" / directory / "layer.sqsh").exists()
        backdate_markers(container_root, 2)
    assert "removed revision 1" in run_prune(maintainer)


def test_a_native_revision_gives_its_own_files_or_an_error_at_startup(maintainer, native_root, queue_file):
    revision = native_root / "revisions/1"
    assert "revision 1 stays until" in run_prune(maintainer) and run_late_import(revision) == "1\n"
    backdate_markers(native_root)
    queue_file.write_text(format_job(7))
    assert "7 (alice, pending)" in run_prune(maintainer)
    for env in {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "3"}, {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7"}:
        assert run_late_import(revision, **env) == "1\n"
    error = f"{NATIVE}: the revision that this shell loaded has expired. Unload the module, and load it again.\n"
    assert run_late_import(revision) == run_late_import(revision, SLURM_JOB_ID="8") == error
    child = [sys.executable, "-B", "-c", f"{IMPORT_PACKAGE}.late"]
    assert run(child, env={"EBROOTPURE": str(revision)}).stdout == "1\n"

    # The job was requeued, and so has a later submit time.
    backdate_markers(native_root)
    assert "7 (alice, pending)" in run_prune(maintainer)
    queue_file.write_text("")
    assert "removed revision 1" in run_prune(maintainer)
    assert run_late_import(revision) == run_late_import(revision, SLURM_JOB_ID="7") == error
    assert not (revision / SITE_PACKAGES / "pure").exists()


def test_a_shell_of_a_deleted_plain_installation_does_not_follow_the_current_revision(maintainer):
    root = maintainer.directory / "site/software" / NATIVE
    maintainer.write(root / SITE_PACKAGES / "pure/late.py", "print(0)")
    add_native_revision(maintainer, root)
    assert run_late_import(root) == "0\n"
    assert "removed revision 0" in run_prune(maintainer, "--ignore-jobs")
    assert "has expired" in run_late_import(root) and run_late_import(root / "revisions/1") == "1\n"
    add_native_revision(maintainer, root)
    assert "has expired" in run_late_import(root) and run_late_import(root / "revisions/2") == "2\n"


def test_a_switch_enables_a_disabled_revision(maintainer, native_root):
    run_prune(maintainer)
    backdate_markers(native_root)
    run_prune(maintainer)
    assert "has expired" in run_late_import(native_root / "revisions/1")
    maintainer.run("revisions", NATIVE, "--switch", 1)
    assert run_late_import(native_root / "revisions/1") == "1\n"


def test_a_running_pure_python_program_keeps_its_files(maintainer, native_root):
    command = [sys.executable, "-B", "-c", f"{IMPORT_PACKAGE}; print(flush=True); input(); import pure.late"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={"EBROOTPURE": str(native_root / "revisions/1")}, **options) as program:
        program.stdout.readline()
        expected = f"processes of this node use it, such as {program.pid}"
        assert expected in run_prune(maintainer, "--ignore-jobs")
        assert expected in maintainer.run("remove", "--yes", "--ignore-jobs", NATIVE).out
        assert program.communicate("\n")[0] == "1\n"
    assert "its installation is deleted" in run_prune(maintainer, "--ignore-jobs")


@pytest.mark.parametrize("module", [CONTAINER, NATIVE])
def test_an_empty_queue_shortens_no_wait_of_a_removal(maintainer, container_root, native_root, module):
    software = maintainer.directory / "site/software"
    module_file = maintainer.directory / f"site/modules/all/{module}.lua"
    states = []
    assert "can still be loaded. It stays until" in maintainer.run("remove", "--yes", module).out
    assert module not in maintainer.run("status", "--markdown").out
    for _ in range(4):
        maintainer.run("revisions", "--prune")
        has_files = any(software.glob(f"{module.partition('/')[0]}/**/record.json"))
        starts = (
            "removed this module" not in run_late_import(native_root / "revisions/2") and (software / module).exists()
        )
        states.append((module_file.exists(), starts, has_files))
        backdate_markers(software)
    assert states == [(True, True, True), (False, True, True), (False, False, True), (False, False, False)]


@pytest.mark.parametrize(
    ("init", "suffix", "site_rules"),
    [(LMOD, ".lua", ""), (LMOD, ".lua", "#%Module\n# The site's.\n"), (LMOD, "", ""), (ENVIRONMENT_MODULES, "", "")],
    ids=["lmod", "lmod-with-tcl-modulerc", "lmod-with-tcl-modules", "environment-modules"],
)
def test_a_hidden_module_loads_by_each_of_its_names(maintainer, container_root, fake_install, init, suffix, site_rules):
    tree = maintainer.directory / "site/modules/all"
    for module, root in (CONTAINER, container_root), (OTHER_CONTAINER, fake_install(OTHER_CONTAINER)):
        (tree / f"{module}.lua").unlink()
        lua, tcl = f'local root = "{root}"\nsetenv("ROOT", root)', f'#%Module\nset root "{root}"\nsetenv ROOT $root'
        maintainer.write(tree / f"{module}{suffix}", lua if suffix else tcl)
    if site_rules:
        maintainer.write(tree / ".modulerc", site_rules)

    def run_module(script):
        env = {"PATH": os.environ["PATH"], "HOME": str(maintainer.directory)}
        return run(["bash", "-c", f"source {init}; export MODULEPATH='{tree}'; {script}"], env=env).output

    def load_module(name):
        return run_module(f"module load {name}; echo $ROOT").strip().partition("/software/")[2]

    assert maintainer.run("remove", "--yes", CONTAINER).err == ""
    assert "2.9" not in run_module("module -t avail")
    assert load_module(CONTAINER) == load_module("PyTorch/2.9") == CONTAINER
    assert maintainer.run("remove", "--yes", OTHER_CONTAINER).err == ""
    assert load_module("PyTorch") in (CONTAINER, OTHER_CONTAINER) and load_module(OTHER_CONTAINER) == OTHER_CONTAINER
    maintainer.run("remove", "--yes", "--ignore-jobs", OTHER_CONTAINER)
    # A rebuild does this.
    Revisions(container_root).cancel_removal()
    assert CONTAINER in run_module("module -t avail")
    maintainer.run("remove", "--yes", "--ignore-jobs", CONTAINER)
    assert [path.read_text() for path in tree.iterdir()] == ([site_rules] if site_rules else [])


def test_a_base_can_be_removed_while_its_addon_is_hidden(maintainer, container_root, fake_install):
    addon_root = fake_install(OTHER_CONTAINER, base=str(container_root))
    maintainer.write(f"site/modules/all/{OTHER_CONTAINER}.lua", f'local root = "{addon_root}"\nload("{CONTAINER}")')
    for module in OTHER_CONTAINER, CONTAINER:
        maintainer.run("remove", "--yes", module)
    Revisions(addon_root).cancel_removal()
    backdate_markers(container_root)
    assert f"remove them first: {OTHER_CONTAINER}" in run_prune(maintainer)
    assert (maintainer.directory / f"site/modules/all/{CONTAINER}.lua").exists()


def test_markers_of_release_0_4_keep_their_jobs_and_their_time(maintainer, container_root, queue_file):
    for name in "revisions/1.retired", ".removed":
        maintainer.write(container_root / name, "jobs: 7\n")
    (maintainer.directory / f"site/modules/all/{CONTAINER}.lua").unlink()
    backdate_markers(container_root)
    queue_file.write_text(format_job(7))
    assert maintainer.run("revisions", "--prune").out.count("7 (alice, pending)") == 2
    queue_file.write_text("")
    maintainer.run("revisions", "--prune")
    (trash,) = container_root.parent.glob(".removing-*/*")
    assert (trash / "revisions/.withdrawn-1/layer.sqsh").exists()


def test_a_native_link_of_release_0_4_does_not_follow_a_switch(maintainer, native_root):
    (native_root / "revisions/0").symlink_to("../current")
    maintainer.run("revisions", NATIVE, "--switch", 1)
    assert "has expired" in run_late_import(native_root / "revisions/0")


@pytest.mark.parametrize(
    ("marker_name", "job_id", "array_id", "expected"),
    [
        ("1.retired", "7", "3", "1"),
        ("1.retired", "9", "7", "1"),
        ("1.retired", "8", "", "2"),
        ("1.retired", "", "", "2"),
        ("1.expired", "8", "3", "1"),
    ],
)
def test_which_revision_the_entry_script_starts(maintainer, container_root, marker_name, job_id, array_id, expected):
    entry = maintainer.write("entry", render_template("entry", manifest=make_manifest(CONTAINER, container_root)))
    for number in 1, 2:
        maintainer.write(container_root / f"revisions/{number}/libexec/settings.sh", f"echo {number}; exit")
    maintainer.write(container_root / "revisions" / marker_name, "jobs: 7\n")
    env = {"EBTORCH_MODULE_PATH": f"{container_root}/bin:", "EBTORCH_MODULE_REVISION": f"{container_root}/revisions/1"}
    env |= {"SLURM_JOB_ID": job_id, "SLURM_ARRAY_JOB_ID": array_id}
    assert run(["/bin/bash", entry], env=env).stdout == f"{expected}\n"


def test_a_prune_calls_squeue_once_and_is_linear_in_jobs(maintainer, container_root, fake_install, queue_file):
    for module in [CONTAINER, OTHER_CONTAINER] * 3:
        fake_install(module)
    queue_file.write_text("".join(map(format_job, range(1, 60_001))))
    start = time.process_time()
    assert run_prune(maintainer).count("and 59990 more") == 6
    # A quadratic search takes minutes.
    assert time.process_time() - start < 15
    assert queue_file.with_name("squeue.log").read_text() == "\n"
