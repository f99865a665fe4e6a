"""The EasyBuild internals that the easyblocks depend on. A failure names what a release has changed.

To try another release, put the directory of a venv that has it and Jinja in $TEST_EASYBUILD.
"""

import inspect
import json
import os
import shutil
from pathlib import Path

import pytest
from easybuild.easyblocks.generic._ebtorch.install import easybuild_internals

from support import REPO, WORK

pytestmark = pytest.mark.slow
MARKER = "correct-horse"
EASYCONFIG = f"""
easyblock = 'Checks'
name = 'Checks'
version = '1'
toolchain = SYSTEM
homepage = 'https://pytorch.org/'
description = 'It has "quotes".'
sources = ['source.txt']
modextravars = {{'HERE': '%(installdir)s'}}
modextrapaths = {{'EXTRA': 'bin'}}
moduleclass = 'ai'
# {MARKER}
"""
CHANGES = """
from easybuild.framework import easyblock
for name in "check_lock", "create_lock", "remove_lock":
    setattr(easyblock, name, lambda lock, old=getattr(easyblock, name): old(lock.replace("_", "+")))
old_fetch, old_describe = EasyBlock.fetch_step, EasyBlock.make_module_description
EasyBlock.fetch_step = lambda self, skip_checksums=False, parallel=False: old_fetch(self, skip_checksums)
EasyBlock.make_module_description = lambda self: old_describe(self).replace("local root", "root")
EasyBlock.manifest = None
del EasyBlock.sanity_check_cuda
"""


def run_checks(site, venv, *options, change=""):
    """Run easybuild_checks.py in eb, and return each failure by the name of the function or method."""
    (site.path / "generic").mkdir()
    shutil.copy(Path(__file__).with_name("easybuild_checks.py"), site.path / "generic/checks.py")
    (site.path / "Checks-1.eb").write_text(EASYCONFIG)
    (site.path / "source.txt").touch()
    (site.path / "tmp").mkdir()
    env = {"VERDICTS": f"{site.path}/verdicts.json", "CHANGE_EASYBUILD": change, "MARKER": MARKER}
    env |= {"EASYBUILD_TMPDIR": f"{site.path}/tmp", "EASYBUILD_TMP_LOGDIR": f"{site.path}/tmp/logs"}
    env |= {"PATH": f"{venv}/bin:{site.env['PATH']}"} if venv else {}
    easyblocks = f"--include-easyblocks={REPO}/easyblocks/*.py,generic/*.py"
    result = site.eb("Checks-1.eb", easyblocks, "--rebuild", "--rpath", *options, env=env, check=False)
    assert (site.path / "verdicts.json").exists(), result.output
    verdicts = json.loads((site.path / "verdicts.json").read_text())
    functions = inspect.getmembers(easybuild_internals, inspect.isfunction)
    public = [
        name for name, function in functions if function.__module__ == easybuild_internals.__name__ and name[0] != "_"
    ]
    unchecked = {name: f"eb did not get so far, or it has no check:\n{result.output[-2000:]}" for name in public}
    return {name: error for name, error in (unchecked | verdicts).items() if error}


@pytest.mark.parametrize(
    ("venv", "syntax"),
    [(os.environ.get("TEST_EASYBUILD"), "Lua"), (os.environ.get("TEST_EASYBUILD"), "Tcl")]
    + [(WORK / f"venv-{release}", "Lua") for release in ("4.9.4", "5.0.0")],
    ids=["lua", "tcl", "4.9.4", "5.0.0"],
)
def test_easybuild_works_as_the_easyblocks_assume(site, venv, syntax):
    errors = run_checks(site, venv, f"--module-syntax={syntax}")
    assert not errors, "\n".join(f"EasyBuild has changed {name}:\n{error}" for name, error in errors.items())


def test_each_change_is_named(site):
    assert sorted(run_checks(site, None, change=CHANGES)) == [
        "EasyBlock.fetch_step",
        "EasyBlock.manifest",
        "EasyBlock.sanity_check_cuda",
        "get_lock_path",
        "get_statements_after_help",
    ]
