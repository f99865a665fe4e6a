"""The other container runtimes that ./run-tests installs."""

import os
import shutil

from . import WORK


def use_runtime(site, name):
    """Replace the default Apptainer on the site's PATH with `apptainer-1.1`, `apptainer-1.4.2` or `singularityce`."""
    site.env["PATH"] = site.env["PATH"].replace(os.path.dirname(shutil.which("apptainer")), str(WORK / name / "bin"))
