"""The order of sys.path, with the real `site` of the oldest and the newest Python."""

import json
import shutil
import sys

import pytest
from easybuild.easyblocks.generic._ebtorch.startup import search_path

from support import get_clean_environment, run

STDLIB = ["/pythonpath", "/lib/python3.zip", "/lib/python3", "/lib/python3/lib-dynload"]
REPORT = "import json, os, site, sys; print(json.dumps([sys.path, site.getsitepackages(), os.environ['PTH_FILES']]))"


def test_an_entry_moves_with_the_site_directory_before_it():
    entries = [*STDLIB, "venv", "base", "base-pth", "layer", "layer-pth", "venv", "venv-pth", "user", "base"]
    expected = [*STDLIB, "venv", "venv-pth", "user", "layer", "layer-pth", "base", "base-pth"]
    assert search_path.sort_entries(entries, ["venv", "user", "layer", "base"]) == expected


def test_a_site_directory_on_pythonpath_stays_in_front():
    assert search_path.sort_entries(["base", *STDLIB, "venv", "base"], ["venv", "base"]) == ["base", *STDLIB, "venv"]


@pytest.mark.parametrize("python", ["/usr/bin/python3", sys.executable], ids=["pth-files-first", "pth-files-last"])
@pytest.mark.parametrize("options", [[], ["-s"]], ids=["user-site", "no-user-site"])
def test_the_order_and_each_pth_file(tmp_path, python, options):
    run([python, "-m", "venv", "--without-pip", "--system-site-packages", tmp_path / "venv"])
    (venv_site,) = tmp_path.glob("venv/lib/*/site-packages")
    names = ["venv", "packed", "user", "addon", "layer"]
    directories = {name: tmp_path / name / venv_site.relative_to(tmp_path / "venv") for name in names}
    for name, directory in directories.items():
        (directory / "project").mkdir(parents=True)
        code = f"import os; os.environ['PTH_FILES'] += ' {name}'" if name != "venv" else ""
        (directory / "project.pth").write_text(f"project\n{code}\n")
    shutil.copy(search_path.__file__, venv_site)
    arguments = [str(tmp_path / "addon"), str(tmp_path / "layer")], str(tmp_path / "packed")
    (venv_site / "hook.py").write_text(f"import search_path; search_path.SearchPath(*{arguments}).add_directories()")
    (venv_site / "ebtorch.pth").write_text("import hook\n")
    env = get_clean_environment() | {"PYTHONUSERBASE": str(tmp_path / "user"), "PTH_FILES": ""}

    result = run([tmp_path / "venv/bin/python", *options, "-c", REPORT], env=env)

    entries, site_packages, pth_files = json.loads(result.output)
    enabled = [name for name in names if not (options and name in ("user", "packed"))]
    expected = [str(path) for name in enabled for path in (directories[name], directories[name] / "project")]
    start = entries.index(str(venv_site))
    assert entries[start : start + len(expected)] == expected
    assert len(entries) == len(set(entries)) > start + len(expected)
    assert sorted(pth_files.split()) == sorted(enabled[1:])
    assert {str(directories["addon"]), str(directories["layer"])} <= set(site_packages)
