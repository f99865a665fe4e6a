"""Find the importable torch and the packages that are protected with it, and detect incompatible builds."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import site
import sys
from importlib import metadata
from typing import Any
from urllib.parse import unquote, urlsplit

from ..model import compiling
from ..model.compiling import TORCH_FAMILY
from ..model.distributions import find_distributions
from ..model.layout import USER_SQUASHFS
from ..model.names import canonicalize_name

# A line in the metadata of a wheel from stub_wheels.py. Existing venvs hold it, so it must not change.
STUB_MARKER = "Summary: Stands for the package of a module."
REPLACE_TORCH_VARIABLE = "EBTORCH_REPLACE_TORCH"


def get_canonical_name(package: metadata.Distribution) -> str:
    return canonicalize_name(package.metadata["Name"])


def is_user_installed(package: metadata.Distribution) -> bool:
    """Return whether `package` is in a directory that this Python's pip installs to, and so is not the module's."""
    # Only `lib` counts, because EasyBuild's default prefix is in ~/.local too.
    directories = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, site.getuserbase(), USER_SQUASHFS))
    return str(package.locate_file("")).startswith(directories)


def is_stub(package: metadata.Distribution) -> bool:
    return STUB_MARKER in (package.read_text("METADATA") or "")


def find_importable_packages(
    *, include_user: bool = True, path: list[str] | None = None
) -> dict[str, metadata.Distribution]:
    """Return the first distribution of each name on `path` or sys.path, ignoring stubs."""
    packages: dict[str, metadata.Distribution] = {}
    for package in find_distributions(path=path or sys.path):
        if (include_user or not is_user_installed(package)) and not is_stub(package):
            packages.setdefault(get_canonical_name(package), package)
    return packages


def find_importable_torch(path: list[str] | None = None) -> metadata.Distribution | None:
    candidates = find_distributions(name="torch", path=path or sys.path)
    return next((package for package in candidates if not is_stub(package)), None)


def requires_torch(requirements: list[str]) -> bool:
    """Return whether torch is among `requirements`, other than for an extra."""
    return any(re.match(r"torch(?![\w.-])(?!.*extra *==)", line) for line in requirements)


def get_exact_pins(package: metadata.Distribution) -> dict[str, str]:
    return compiling.parse_exact_pins(package.requires or [])


def get_protected_versions(packages: dict[str, metadata.Distribution]) -> dict[str, str]:
    """Return the versions of torch, its family and what torch pins, by name."""
    names = compiling.find_protected_packages(packages, lambda name: packages[name].requires or [])
    return {name: packages[name].version for name in names}


def strip_prerelease(version: str) -> str:
    """Convert 2.4.0a0+nv24 to 2.4.0+nv24. NVIDIA labels its builds of a release as pre-releases."""
    return re.sub(r"^([\d.]*\d)[^+]*\+", r"\1+", version)


def rejects_version(requirement: Any, version: str) -> bool:
    """Return whether a Requirement of `packaging` applies to this Python, and excludes `version`."""
    if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
        return False
    spellings = version, strip_prerelease(version)
    return not any(requirement.specifier.contains(spelling, prereleases=True) for spelling in spellings)


def compute_build_tag(torch: metadata.Distribution) -> str:
    """Return an identifier for this build of torch, Python and glibc. Many builds have the same version."""
    hashes = sorted(re.findall(r"(?m)^torch/.*sha256.*", torch.read_text("RECORD") or ""))
    inputs = [hashes, read_version_file(torch), sys.version, os.confstr("CS_GNU_LIBC_VERSION")]
    return f"torch-{torch.version}-{hashlib.sha256(ascii(inputs).encode()).hexdigest()[:8]}"


def read_version_file(package: metadata.Distribution) -> str:
    """Return the text of the package's version.py, or ''."""
    with contextlib.suppress(OSError, KeyError):
        return str(package.locate_file(f"{get_canonical_name(package)}/version.py").read_text())
    return ""


def get_accelerator_label(package: metadata.Distribution) -> str:
    """Return a label such as cpu, cu130 or rocm6.1. PyTorch's wheels on PyPI have it only in version.py."""
    return _find_accelerator(_get_local_version(package))


def _find_accelerator(local_version: str) -> str:
    match = re.search(r"(?:^|[\d. ])(cpu|xpu|cu\d+|rocm\d+(\.\d+)*)", local_version)
    return match[1] if match else ""


def _get_local_version(package: metadata.Distribution, filename: str = "") -> str:
    """Return each local version label that names the package's build. flash-attention has one only in its file name."""
    texts = [package.version, filename]
    with contextlib.suppress(ValueError, KeyError):
        texts.append(unquote(urlsplit(json.loads(package.read_text("direct_url.json") or "{}")["url"]).path))
    texts = [os.path.basename(text) for text in texts if text == package.version or text.endswith(".whl")]
    if TORCH_FAMILY.fullmatch(get_canonical_name(package)):
        texts += re.findall(r"__version__ = .*", read_version_file(package))
    return " ".join(re.findall(r"\+([a-z\d.]+)", " ".join(texts).lower()))


def describe_build_mismatch(package: metadata.Distribution, torch: metadata.Distribution, filename: str = "") -> str:
    """Return a message if `package`, or its wheel `filename`, is labelled for another accelerator or torch release.

    Otherwise return ''. The minor releases of CUDA are compatible with each other, as are all releases of ROCm.
    """
    local_version = _get_local_version(package, filename)
    title = f"{get_canonical_name(package)} {package.version}"
    package_label, torch_label = _find_accelerator(local_version), get_accelerator_label(torch)
    families = {re.sub(r"(?<=cu\d\d)\d|(?<=rocm).*", "", label) for label in (package_label, torch_label)}
    if torch_label and package_label not in ("", "cpu") and len(families) > 1:
        return f"{title} is built for {package_label}, and the module's torch for {torch_label}"
    release = _find_torch_release(local_version)
    if release and release != ".".join(torch.version.split(".")[:2]):
        return f"{title} is built for torch {release}, and the module has torch {torch.version}"
    return ""


def _find_torch_release(local_version: str) -> str:
    """Return the MAJOR.MINOR in a label such as cu12torch2.11cxx11abitrue, or PyTorch Geometric's pt211cu128."""
    match = re.search(r"torch(\d)\.(\d+)", local_version) or re.search(r"(?:^| )pt(\d)\.?(\d+)", local_version)
    return f"{match[1]}.{match[2]}" if match else ""
