"""In the image: write what a resolver must know about this Python, as JSON. Usage: contents.py OUTPUT COMPILER..."""

import json
import os
import platform
import sys
import sysconfig
from pathlib import Path

from _ebtorch.model.distributions import find_distributions
from _ebtorch.model.names import canonicalize_name

packages: dict = {}
for package in find_distributions():
    packages.setdefault(
        canonicalize_name(package.metadata["Name"]), {"version": package.version, "requires": package.requires or []}
    )
files = filter(Path.is_file, map(Path, os.environ.get("PIP_CONSTRAINT", "").split()))
constraints = [line.partition("#")[0].strip() for file in files for line in file.read_text().splitlines()]
library, version = platform.libc_ver()
contents: dict = {"python": platform.python_version(), "packages": packages, "constraints": constraints}
contents["glibc"] = version if library == "glibc" else ""
# SOABI is such as cpython-314t-x86_64-linux-gnu.
implementation, _, rest = (sysconfig.get_config_var("SOABI") or "").partition("-")
contents["abi"] = "cp" + rest.partition("-")[0] if implementation == "cpython" else ""
contents["has_nvcc"] = "nvcc" in sys.argv[2:]
Path(sys.argv[1]).write_text(json.dumps(contents))
