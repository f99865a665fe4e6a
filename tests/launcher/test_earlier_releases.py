"""Installations and user data of earlier releases work with this release, before and after a rebuild."""

import json

import pytest
from easybuild.easyblocks.generic.pytorchcontainer import Revisions

from support import WORK, pypi, run, wheels
from support.releases import FIRST, SECOND, THIRD, get_easyblocks_option

pytestmark = pytest.mark.slow
USE_PACKAGES_SCRIPT = """
    old-tool; new-tool; v/bin/python -c 'import old, new, mine; print("venv")'
    start-shell -c 'test -e $CONTAINERROOT/libexec/python/_ebtorch/model && echo new || echo old'
    singularity_exec $SIF python -c 'import old, new, mine; print("exec")'
"""


def install_with_release(release, site, *files):
    # ebtorch is not installed in these EasyBuild venvs.
    easybuild = WORK / ("venv-4.9.4" if release == FIRST else "venv-5.0.0")
    site.eb(*files, get_easyblocks_option(release), "--robot=.", env={"PATH": f"{easybuild}/bin:{site.env['PATH']}"})


def test_squashfs_image_and_venv_of_the_first_release_survive_a_rebuild(site, tmp_path):
    easyconfig = site.write_easyconfig(copy_image=False)
    install_with_release(FIRST, site, easyconfig)
    user = site.create_user(tmp_path / "home", EBTORCH_IDLE_SECONDS="1")
    wheels.write_wheel(user.home / "wheels", "mine", "1.0")
    user.sh("pip -q install mine; make-squashfs; python -m venv --without-pip --system-site-packages v")
    assert Revisions(site.root).load_manifest().built_by == "0.1.0" and not (user.packages / "lib").exists()
    site.eb(easyconfig, "--rebuild")
    assert user.sh("v/bin/python -c 'import mine'; unmake-squashfs >&2; python -c 'import mine'").stdout == ""
    assert list(user.packages.glob("lib/*/site-packages/mine/late.py"))


@pytest.mark.parametrize(("release", "version"), [(SECOND, "0.2.0"), (THIRD, "0.3.0")])
def test_earlier_bases_and_addons_work_with_current_ones(site, tmp_path, release, version):
    for name in "old", "new":
        wheels.write_wheel(site.path / "wheels", name, "1.0", scripts=[f"{name}-tool"])
    base = site.write_easyconfig(copy_image=False).rename(site.path / "PyTorch-2.13.0.eb")
    install_with_release(release, site, base, site.write_addon("Old", ["old"]))
    assert Revisions(site.root).load_manifest().built_by == version
    site.eb(site.write_addon("New", ["new"]))
    user, load_addons = site.create_user(tmp_path / "home", EBTORCH_IDLE_SECONDS="1"), "module load Old New"
    wheels.write_wheel(user.home / "wheels", "mine", "1.0")
    user.sh("pip -q install mine; make-squashfs; python -m venv --without-pip --system-site-packages v")
    user.env["PYTHONPATH"] = str(pypi.install_packages("ipykernel"))
    user.sh(f"{load_addons}; export -p >old-shell; register-kernel; copy-packages --export list.txt")

    def detect_launcher(setup_script):
        lines = user.get_output_lines(f"{setup_script}\n{USE_PACKAGES_SCRIPT}", load=False)
        assert lines[:3] + lines[4:] == [f"1.0 {site.root}/bin/python"] * 2 + ["venv", "exec"]
        return lines[3]

    assert detect_launcher(load_addons) == "old"
    site.eb(base, "--rebuild")
    user.sh(f"{load_addons}; export -p >new-shell")
    assert [detect_launcher(load_addons), detect_launcher("source old-shell")] == ["new", "old"]
    (kernel_file,) = user.home.glob(".local/share/jupyter/kernels/*/kernel.json")
    kernel = json.loads(kernel_file.read_text())
    run([kernel["argv"][0], "-c", "import ipykernel, old, new, mine"], env=user.env | kernel["env"])
    colleague = site.create_user(tmp_path / "colleague", PIP_FIND_LINKS=str(user.home / "wheels"))
    assert (
        "add-on"
        not in colleague.sh(f"{load_addons}; copy-packages {user.home}/list.txt; python -c 'import mine'").stderr
    )
    user.sh("unmake-squashfs; make-squashfs")
    Revisions(site.root).switch(1)
    assert [detect_launcher(load_addons), detect_launcher("source new-shell")] == ["old", "new"]
