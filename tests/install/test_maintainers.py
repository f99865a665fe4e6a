"""Rebuilds by another maintainer, through a symlink to the prefix, and with a site's own easyblock."""

import os
import shutil

import pytest

from support import UNPRIVILEGED, run, wheels
from support.sites import ENVIRONMENT_MODULES, LMOD, Site

pytestmark = pytest.mark.slow
SUBCLASS = """
from easybuild.easyblocks.generic.pytorchcontainer import PyTorchContainer

class SitesOwn(PyTorchContainer):
    def sanity_check_step(self):
        super().sanity_check_step({"files": ["licence"], "dirs": []}, custom_commands=["test -e /no/such/file"])
"""


def transfer_ownership(site):
    """Make another member of the group the owner of the site's files."""
    parts = [site.path / name for name in ("software", "modules", "ebfiles_repo")]
    sudo = ["sudo"] if os.geteuid() else []
    run([*sudo, "chown", "-hR", "4242", *parts])


@pytest.mark.parametrize("option", ["--umask=002", pytest.param("--group-writable-installdir", marks=pytest.mark.long)])
def test_a_second_maintainer_rebuilds_prunes_and_removes(site, tmp_path, option):
    # Without a umask, EasyBuild needs a site to have prepared its shared directories.
    for name in "software/.locks", "software/PyTorch", "modules/all/PyTorch", "modules/ai/PyTorch":
        (site.path / name).mkdir(parents=True)
    run(["chmod", "-R", "g+w", site.path / "software", site.path / "modules"])
    site.eb(site.write_easyconfig(copy_image=False), option, prefix=UNPRIVILEGED)
    transfer_ownership(site)
    second = {"modextravars": {"MARK": "second"}, "pip_index_url": "https://me:horse-123@host/simple"}
    site.eb(
        site.write_easyconfig(copy_image=False, keep_revisions_days=0, **second),
        option,
        "--rebuild",
        prefix=UNPRIVILEGED,
    )
    assert site.create_user(tmp_path / "home").get_output_lines("echo $MARK") == ["second"]
    prune = [*UNPRIVILEGED, "ebtorch", "revisions", "--prune", "--ignore-jobs"]
    assert "removed revision 1" in run(prune, env=site.env).stdout
    assert sorted(os.listdir(site.root / "revisions")) == [".lock", "1", "2"]
    assert len(list(site.root.glob("easybuild/**/*.log"))) == 2
    assert run(["grep", "-rlF", "horse-", site.root], check=False).stdout == ""
    transfer_ownership(site)
    run([*UNPRIVILEGED, "ebtorch", "remove", "--yes", "--ignore-jobs", "PyTorch/2.13.0"], env=site.env)
    assert list(site.path.glob("software/PyTorch/*")) == []


@pytest.mark.parametrize("tool", ["lmod", pytest.param("tcl", marks=pytest.mark.long)])
def test_a_prefix_behind_a_link_is_the_same_site(tmp_path, tool):
    site = Site(tmp_path / "real", init=LMOD if tool == "lmod" else ENVIRONMENT_MODULES)
    if tool == "tcl":
        site.env |= {"EASYBUILD_MODULE_SYNTAX": "Tcl", "EASYBUILD_MODULES_TOOL": "EnvironmentModules"}
    (tmp_path / "link").symlink_to("real")
    wheels.write_wheel(site.path / "wheels", "low", "1.0")

    def write_marked_easyconfig(mark):
        return site.write_easyconfig(copy_image=False, container_env={"MARK": mark})

    site.eb(
        write_marked_easyconfig("old"),
        site.write_addon("Low", ["low"]),
        env={"EASYBUILD_PREFIX": str(tmp_path / "link")},
    )
    user, use = site.create_user(tmp_path / "home"), "python -c 'import low, os; print(os.getenv(\"MARK\"))'"
    user.sh("module load Low; export -p >shell")
    site.eb(write_marked_easyconfig("new"), "--rebuild")
    assert user.get_output_lines(f"module load Low; {use}") == ["new"]
    assert user.get_output_lines(f"source shell; {use}", load=False) == ["old"]

    # An earlier release let a rebuild change which path to the prefix the module file uses.
    path = next(site.path.glob("modules/all/Low/*"))
    text = path.read_text().replace(f"{tmp_path}/link/software/PyTorch", f"{tmp_path}/real/software/PyTorch")
    path.unlink()
    path.write_text(text)
    user.sh("module load Low; module purge; module load Low")
    shutil.copytree(site.root / "bin", tmp_path / "other/bin", symlinks=True)
    other = {"EBTORCH_MODULE_PATH": f"{tmp_path}/other/bin:/runscripts"}
    assert "another container module" in user.run_expecting_failure("module load Low", load=False, env=other)


def test_a_subclass_adds_to_the_sanity_check(installed, site):
    (site.path / "generic").mkdir()
    (site.path / "generic/sitesown.py").write_text(SUBCLASS)
    easyconfig = site.write_easyconfig(easyblock="SitesOwn", copy_image=False)
    path_options = [f"--installpath={installed('system').path}", f"--locks-dir={site.path}/locks"]
    message = site.eb_expecting_failure(
        easyconfig, "--sanity-check-only", "--include-easyblocks=generic/*.py", *path_options
    )
    assert "no file found at 'licence'" in message and "command test -e /no/such/file failed" in message
    assert "file 'bin/python' found: OK" in message and "x = torch.ones(2, 2)" in message
