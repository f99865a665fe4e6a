"""Copy the py-spy that was installed with ebtorch into a revision, for job-stacks."""

from __future__ import annotations

import shutil
from pathlib import Path

from easybuild.tools.build_log import print_warning

from ...model.distributions import find_distributions
from ...model.layout import PY_SPY
from .installation import make_executable


def install_py_spy(revision: Path) -> list[dict[str, str]]:
    """Return the entries to add to the revision's package inventory."""
    for package in find_distributions(name="py-spy"):
        for file in package.files or []:
            if file.name == "py-spy" and Path(file.locate()).is_file():
                (revision / PY_SPY).parent.mkdir()
                shutil.copyfile(file.locate(), revision / PY_SPY)
                make_executable(revision / PY_SPY)
                return [{"type": "pypi", "name": "py-spy", "version": package.version, "path": str(revision / PY_SPY)}]
    print_warning("EasyBuild's Python has no py-spy, so users of job-stacks must install their own")
    return []
