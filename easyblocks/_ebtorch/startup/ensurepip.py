"""A fallback for images that lack Python's own ensurepip: copy the image's pip into a venv."""

from __future__ import annotations

import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from ..model.distributions import find_distributions
from ..model.layout import PIP_PREFIX
from ..model.manifest import load_container
from . import running_python

SCRIPT = "#!{python}\nimport sys\nfrom pip._internal.cli.main import main\n\nsys.exit(main())\n"


def _find_image_pip() -> metadata.Distribution:
    search_path = [
        *load_container(running_python.ROOT).facts.sys_path,
        f"{running_python.ROOT}/{PIP_PREFIX}/{running_python.SITE}",
    ]
    for package in find_distributions(name="pip", path=search_path):
        return package
    sys.exit("the image has neither ensurepip nor pip. Use 'python -m venv --without-pip'.")


def version() -> str:
    return _find_image_pip().version


def bootstrap(**_: object) -> None:
    if not running_python.in_user_venv():
        return
    source, target = Path(str(_find_image_pip().locate_file(""))), Path(sys.prefix, running_python.SITE)
    for path in [source / "pip", *source.glob("pip-*-info")]:
        shutil.copytree(path, target / path.name, dirs_exist_ok=True)
    for name in "pip", "pip3", f"pip{sysconfig.get_python_version()}":
        script = Path(sys.prefix, "bin", name)
        script.write_text(SCRIPT.format(python=sys.executable))
        script.chmod(script.stat().st_mode | 0o111)
