"""In the image: write what this Python has, as JSON. Usage: describe.py OUTPUT TOOLS_DIRECTORY [COMMAND...]"""

from __future__ import annotations

import glob
import importlib.util
import json
import os
import platform
import re
import shutil
import site
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any

from _ebtorch.model.distributions import find_distributions
from _ebtorch.model.names import canonicalize_name

JUPYTER_PREFIXES = [*site.PREFIXES, "/usr/local"]
COMPILERS = ["cc", "c++", "git", "nvcc", "hipcc", "icpx"]
# Sites have their own subdirectories in these, bin_directory the image's.
SHARED_PARENTS = ["/usr/local", "/var/lib", "/var/spool", "/var/cache", "/var/log", "/var/opt"]


def describe_torch() -> dict[str, Any]:
    try:
        import torch

        ones = torch.ones(2, 2)
        (ones @ ones).sum().item()
    except Exception as error:
        return {"torch_error": repr(error)}
    build = {name: str(value) for name, value in vars(torch.version).items() if value and not name.startswith("_")}
    return {"torch_version": str(torch.__version__), "torch_build": build}


def find_compilers(search: str) -> list[str]:
    """Return those of COMPILERS that exist. Like torch, also search the GPU toolkits' directories."""
    toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", os.environ.get("ROCM_PATH"), "/opt/rocm"]
    path = os.pathsep.join([search, *(f"{directory}/bin" for directory in toolkits if directory)])
    return [name for name in COMPILERS if shutil.which(name, path=path)]


def list_command_names(distribution: metadata.Distribution) -> list[str]:
    files = [line.split(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines()]
    names = [os.path.basename(file) for file in files if re.fullmatch(r"(\.\./)+bin/[^/]+", file)]
    return names + [point.name for point in distribution.entry_points if point.group == "console_scripts"]


def is_python_script(path: str) -> bool:
    with open(path, "rb") as file:
        return bool(re.match(rb"#!(.*python|/bin/sh\n'''exec')", file.read(512)))


def find_pip_wheel() -> str:
    """Linux distributions move ensurepip's wheel to WHEEL_PKG_DIR."""
    directories = [f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled", sysconfig.get_config_var("WHEEL_PKG_DIR")]
    wheels = (path for directory in filter(None, directories) for path in glob.glob(f"{directory}/pip-*.whl"))
    return next(wheels, "")


def find_nonempty_directories() -> list[str]:
    """Return the image's non-empty directories near the root, which a bind at the same path would shadow."""
    device = os.stat("/usr").st_dev
    top_level = [path for path in glob.glob("/*") if os.path.isdir(path) and os.stat(path).st_dev == device]
    second_level = [
        path
        for parent in top_level + SHARED_PARENTS
        if not os.path.islink(parent)
        for path in glob.glob(parent + "/*/")
    ]
    paths = {path.rstrip("/") for path in top_level + second_level if not path.startswith("/etc/")}
    return sorted(path for path in paths if os.access(path, os.R_OK) and os.listdir(path))


def describe_python(tools: str, extra_commands: list[str]) -> dict[str, Any]:
    packages: dict[str, str] = {}
    commands: dict[str, str] = {}
    search = ":".join(filter(None, [os.path.dirname(sys.executable), tools, os.environ["PATH"], "/usr/local/bin"]))
    # A layer's compilers may have been given Python's headers.
    headers = [
        sysconfig.get_config_var("INCLUDEPY"),
        *(glob.glob(f"{tools}/../*/sysroot/usr/include") if tools else []),
    ]
    for distribution in find_distributions():
        packages.setdefault(canonicalize_name(distribution.metadata["Name"]), distribution.version)
        # A venv's packages may come from its base prefix, whose bin directory is not on PATH.
        bin_directory = os.path.normpath(str(distribution.locate_file("../../../bin")))
        for name in list_command_names(distribution):
            commands.setdefault(name, shutil.which(name, path=bin_directory + os.pathsep + search) or "")
    for name in extra_commands:
        commands.setdefault(name, shutil.which(name, path=search) or "")
    commands = {name: path for name, path in commands.items() if path}
    base = f"{sys.base_prefix}/bin/{os.path.basename(sysconfig.get_path('stdlib'))}"
    labels = "/.singularity.d/labels.json"
    return {
        "python": sys.executable,
        "base_python": base if os.path.exists(base) else os.path.realpath(sys.executable),
        "python_version": platform.python_version(),
        "abiflags": sys.abiflags,
        "prefix": sys.prefix,
        "in_venv": sys.prefix != sys.base_prefix,
        "sys_path": sys.path[1:],
        "site_directories": site.getsitepackages(),
        "has_pip": bool(importlib.util.find_spec("pip")),
        "pip_wheel": find_pip_wheel(),
        "has_torch": bool(importlib.util.find_spec("torch")),
        "packages": packages,
        "scripts": {name: path for name, path in commands.items() if is_python_script(path)},
        "programs": {name: path for name, path in commands.items() if not is_python_script(path)},
        "jupyter_prefix": next((p for p in JUPYTER_PREFIXES if os.path.isdir(p + "/share/jupyter")), None),
        "folders": find_nonempty_directories(),
        "labels": Path(labels).read_text() if os.path.exists(labels) else "",
        "compilers": find_compilers(search),
        "has_headers": any(os.path.exists(f"{directory}/Python.h") for directory in headers),
    }


if __name__ == "__main__":
    output, image_metadata = Path(sys.argv[1]), describe_python(sys.argv[2], sys.argv[3:])
    # Written first, because importing torch may crash Python.
    output.write_text(json.dumps(image_metadata))
    if image_metadata["has_torch"]:
        output.write_text(json.dumps({**image_metadata, **describe_torch()}))
