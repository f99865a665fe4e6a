"""eb and pytorch-doctor run a module's commands as a user would. Each check must be able to fail."""

import shlex

import pytest
from easybuild.easyblocks.generic._ebtorch.commands import self_check

from support import PRIVATE_MOUNTS, WORK, build_once, install_tool, run, wheels
from support.sites import ALL_CHECKS, Site

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("self-check")]
# For each check: a file of the new revision, a sed script that breaks the feature, and a part of the reported cause.
DEFECTS = {
    "layers": ("startup/__init__.py", r"s/, \*prefixes\]/]/", "expected first: ['/ebtorch-layer/"),
    "host-program": ("launcher/host/exec_handler.py", "s/os.umask(umask)/os.chdir('absent')/", "'absent'"),
    "pip": ("startup/pip_guard.py", "$ a raise SystemExit('pip is broken')", "pip is broken"),
    "venv": ("launcher/container/dispatch.py", "s/venv or settings.root/settings.root/", "expected below"),
    "user-packages": (
        "startup/search_path.py",
        r"s/\(.self.user_dir\w*\), \(.self.prefix_dir\w*\)/\2, \1/",
        "finds torch at /ebtorch-layer/",
    ),
    "child-process": ("startup/child.py", "$ a raise SystemExit('no child starts')", "no child starts"),
    "pack": (
        "startup/__init__.py",
        "s/packed_prefix = USER_SQUASHFS/packed_prefix = ''/",
        "expected below /ebtorch-user",
    ),
}


def write_easyconfig(site, **parameters):
    return site.write_easyconfig(
        "bare", pip_requirements=["torch"], pip_wheel_dir=str(site.path / "wheels"), copy_image=False, **parameters
    )


@pytest.fixture
def site(shared):
    """A site with one revision, whose torch is in its layer."""

    def install_site(directory):
        site = Site(directory)
        wheels.write_stub_torch(site.path / "wheels", "2.13.0+cpu")
        output = site.eb(write_easyconfig(site), env=ALL_CHECKS).output
        assert f"checks passed: {', '.join(self_check.CHECKS)}\n" in output

    return Site(build_once(shared / "site-self-check", install_site))


def select_check(name):
    return {"EBTORCH_SKIP_CHECKS": ",".join(self_check.CHECKS.keys() - {name})}


def assert_first_revision_is_current(site):
    assert [path.name for path in (site.root / "revisions").glob("[0-9]*")] == [site.revision.name] == ["1"]


def test_every_check_has_a_test_that_fails_it():
    assert {*DEFECTS, "statx"} == self_check.CHECKS.keys()


@pytest.mark.parametrize("name", DEFECTS)
def test_eb_rejects_a_revision_with_a_broken_feature(site, name):
    path, script, cause = DEFECTS[name]
    package = "%(installdir)s/libexec/python/_ebtorch"
    commands = [f"sed -i {shlex.quote(script)} {package}/{path}", f"find {package} -name '*.pyc' -delete"]
    # An easyconfig's own sanity check does not replace ours.
    easyconfig = write_easyconfig(site, postinstallcmds=commands, sanity_check_commands=["true"])
    message = site.eb_expecting_failure(easyconfig, "--rebuild", env=select_check(name))
    assert f"the check '{name}' failed" in message and cause in message
    assert_first_revision_is_current(site)


def test_eb_rejects_a_runtime_that_hangs_on_statx(site, tmp_path):
    install_tool("need_conda_package apptainer; need_conda_package libfuse3=3.18")
    runtime = tmp_path / "apptainer"
    run(["cp", "-a", WORK / "apptainer", runtime])
    run(["cp", "-a", "--remove-destination", *WORK.glob("libfuse3-3.18/lib/libfuse3.so*"), runtime / "lib"])
    env = select_check("statx") | {"PATH": f"{runtime}/bin:{site.env['PATH']}"}
    message = site.eb_expecting_failure(write_easyconfig(site), "--rebuild", env=env)
    assert "the check 'statx' failed" in message and "did not return in 10 s" in message
    assert_first_revision_is_current(site)
    assert run(["pgrep", "--full", f"{site.root}/libexec/check_inside.py"], check=False).stdout == ""


def test_doctor_runs_the_same_checks_and_leaves_no_files(site, tmp_path):
    (tmp_path / "tmp").mkdir()
    user = site.create_user(tmp_path / "home", TMPDIR=str(tmp_path / "tmp"), **ALL_CHECKS)
    assert f"Checks        passed: {', '.join(self_check.CHECKS)}" in user.get_output_lines("pytorch-doctor")
    assert not list((tmp_path / "tmp").iterdir()) and not (user.packages / "lib").exists()
    broken_env = {"APPTAINER_BIND": "/bin/false:/usr/lib/python3/dist-packages/pip/__main__.py"} | select_check("pip")
    assert "PROBLEM The check 'pip' failed" in user.run_expecting_failure("pytorch-doctor", env=broken_env)
    message = user.run_expecting_failure("pytorch-doctor", env={"EBTORCH_SKIP_CHECKS": "stat"})
    assert "Expected all, or any of statx" in message


def test_doctor_reports_a_full_home_directory(site, tmp_path):
    user = site.create_user(tmp_path / "home")
    script = "mkdir .local; mount -t tmpfs -o size=64k none .local; head -c 64k /dev/zero >.local/full; pytorch-doctor"
    message = user.run_expecting_failure(script, prefix=PRIVATE_MOUNTS)
    assert f"pip cannot write to {user.packages}: No space left" in message and "set EBTORCH_USER_DIR" in message
