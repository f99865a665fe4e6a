"""With a layer's Python: describe what a build depends on, or check what has been built.

Usage: compiled.py VERB OUTPUT [ARGUMENT...]
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from _ebtorch.diagnostics import shared_libraries
from _ebtorch.model import gpu_support
from _ebtorch.model.compiling import ROCM_SDK, TORCH_FAMILY
from _ebtorch.model.distributions import find_distributions
from _ebtorch.startup import torch_compatibility


def describe_build_environment() -> dict[str, Any]:
    torch, versions = torch_compatibility.find_importable_torch(), {}
    for name in filter(shutil.which, ["cc", "c++", "gcc", "g++", "nvcc", "hipcc", "icpx"]):
        versions[name] = subprocess.run([name, "--version"], capture_output=True, text=True).stdout
    packages = {
        name: package.version for name, package in sorted(torch_compatibility.find_importable_packages().items())
    }
    return {
        "torch": torch and torch_compatibility.compute_build_tag(torch),
        "packages": packages,
        "compilers": versions,
    }


def read_version_file() -> str:
    torch = torch_compatibility.find_importable_torch()
    return torch_compatibility.read_version_file(torch) if torch else ""


def list_torch_gpu_targets() -> list[str]:
    """Return the GPUs that torch itself is built for."""
    with contextlib.suppress(ImportError, AttributeError):
        import torch

        names = (torch._C._cuda_getArchFlags() or "").split()
        return [re.sub(r"sm_(\d+)(\d)", r"\1.\2", name) for name in names if not name.startswith("compute")]
    return []


def check_built_packages(site_packages: str, *gpus: str) -> list[str]:
    """Return an error for each package in `site_packages` that is incompatible with torch, or lacks code for `gpus`."""
    errors, torch = [], torch_compatibility.find_importable_torch()
    for package in find_distributions(path=[site_packages]):
        name = torch_compatibility.get_canonical_name(package)
        if TORCH_FAMILY.fullmatch(name) or name.startswith((ROCM_SDK, "nvidia-")):
            continue
        if torch and (mismatch := torch_compatibility.describe_build_mismatch(package, torch)):
            errors.append(mismatch)
        if error := shared_libraries.find_load_error(package):
            errors.append(f"{name} does not load against this torch: {error}")
        # A wheel for all systems may have a library for each GPU.
        is_built_here = "-linux_" in (package.read_text("WHEEL") or "")
        if not (gpus and is_built_here):
            continue
        for path in shared_libraries.list_libraries(package):
            built = shared_libraries.list_gpu_targets(path)
            if built and (missing := [gpu for gpu in gpus if not gpu_support.supports_gpu(built, gpu)]):
                errors.append(
                    f"{os.path.basename(path)} of {name} has no code for {' and '.join(missing)}, "
                    f"only for {' '.join(built)}"
                )
    return errors


def complete_toolkit(home: str) -> None:
    """The compiler's wheels have neither the headers of torch's own libraries, nor the .so symlinks for the linker."""
    toolkits = [path for entry in sys.path for path in Path(entry).glob(f"nvidia/{Path(home).name}")]
    for toolkit in (path for path in toolkits if not path.samefile(home)):
        for path in (path for path in toolkit.rglob("*") if path.is_file()):
            _create_symlink(Path(home, path.relative_to(toolkit)), path)
    for path in sorted(Path(home).glob("lib/lib*.so.*")):
        _create_symlink(path.with_name(f"{path.name.partition('.so')[0]}.so"), path)


def _create_symlink(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.symlink_to(target)


if __name__ == "__main__":
    verbs: dict[str, Any] = {
        "describe": describe_build_environment,
        "targets": list_torch_gpu_targets,
        "version-file": read_version_file,
        "check": check_built_packages,
        "toolkit": complete_toolkit,
    }
    Path(sys.argv[2]).write_text(json.dumps(verbs[sys.argv[1]](*sys.argv[3:])))
