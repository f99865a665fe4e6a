"""Real packages from PyPI, downloaded once, in the versions that tools/pins.txt pins."""

import hashlib
import sys

from . import REPO, WORK, build_once, images, run

PINS = REPO / "tools/pins.txt"
# pip evaluates environment markers for the interpreter that runs it, even with --python-version.
PIP = [sys.executable, "-m", "pip", "--python", images.BASE / "usr/bin/python3", "--quiet"]


def _run_pip_cached(command, requirements):
    options = ["--only-binary=:all:", "--constraint", PINS, *requirements]
    name = hashlib.sha256(repr((command, options, PINS.read_text())).encode()).hexdigest()[:12]
    return build_once(WORK / "pypi" / name, lambda path: run([*PIP, *command, path, *options]))


def download_wheels(*requirements):
    """Return a directory of wheels for the images' Python."""
    return _run_pip_cached(["download", "--dest"], requirements)


def install_packages(*requirements):
    """Return a directory for the images' PYTHONPATH, with `requirements` installed in it."""
    return _run_pip_cached(["install", "--no-compile", "--target"], requirements)
