"""Find the user's packages that are incompatible with the module's torch, whichever tool has installed them."""

from __future__ import annotations

import contextlib
from importlib import import_module, metadata

from ...diagnostics import shared_libraries
from ...model.compiling import TORCH_FAMILY
from ...model.names import canonicalize_name
from ...model.urls import strip_credentials
from ...startup import torch_compatibility
from ...user_packages import requirement_lines


def check_user_packages() -> list[str]:
    """Return a message for each incompatible package, with the command that fixes it."""
    provided = torch_compatibility.find_importable_packages(include_user=False)
    if "torch" not in provided:
        return []
    torch = provided["torch"]
    protected = torch_compatibility.get_protected_versions(provided)
    importable = torch_compatibility.find_importable_packages()
    user_packages = {name: item for name, item in importable.items() if torch_compatibility.is_user_installed(item)}
    if "torch" in user_packages:
        uninstall = _format_uninstall_command(user_packages.keys() & protected)
        return [f"Your own torch shadows the module's. Unless you meant that, run '{uninstall}'."]
    messages = []
    pins = torch_compatibility.get_exact_pins(torch)
    for name, package in sorted(user_packages.items()):
        uninstall, version = _format_uninstall_command({name}), package.version
        if name in protected and (
            version != protected[name] or torch_compatibility.describe_build_mismatch(package, torch)
        ):
            messages.append(
                f"Your {name} {version} shadows the {protected[name]} that goes with torch. Run '{uninstall}'."
            )
            continue
        conflict = _describe_version_conflict("torch", [pins.get(name, "")], name, version)
        conflict = conflict or _describe_incompatibility(package, importable["torch"])
        if conflict:
            requirement = _get_reinstall_requirement(package)
            messages.append(f"{conflict}. Run '{uninstall} && python -m pip install {requirement}'.")
        elif error := shared_libraries.find_load_error(package):
            rebuild_options = "" if TORCH_FAMILY.fullmatch(name) else f"--no-cache-dir --no-binary {name} "
            messages.append(
                f"{name} {version} was compiled for another torch: {error}. "
                f"Run '{uninstall} && python -m pip install {rebuild_options}{_get_reinstall_requirement(package)}'."
            )
    return messages


def _format_uninstall_command(names: set[str]) -> str:
    return f"python -m pip uninstall -y {' '.join(sorted(names))}"


def _get_reinstall_requirement(package: metadata.Distribution) -> str:
    """Return pip's argument. For a package that came from no index, the bare name could install an unrelated one."""
    name = torch_compatibility.get_canonical_name(package)
    origin = strip_credentials(requirement_lines.get_direct_url_requirement(name, package))
    if TORCH_FAMILY.fullmatch(name) or not package.read_text("direct_url.json"):
        return name
    if not origin or origin.endswith(".whl"):
        return "PATH-OF-ITS-SOURCE"
    return origin if origin.startswith("--editable") else f'"{origin}"'


def _describe_incompatibility(package: metadata.Distribution, torch: metadata.Distribution) -> str:
    """Return a message if `package` is built for, or requires, another torch. Otherwise return ''."""
    if mismatch := torch_compatibility.describe_build_mismatch(package, torch):
        return mismatch
    dependent = f"{torch_compatibility.get_canonical_name(package)} {package.version}"
    return _describe_version_conflict(dependent, package.requires or [], "torch", torch.version)


def _describe_version_conflict(dependent: str, requirements: list[str], name: str, version: str) -> str:
    """Return a message if one of the `requirements` of `dependent` rejects this `version` of `name`, or ''."""
    for line in requirements:
        if not canonicalize_name(line).startswith(name):
            continue
        # The image's pip vendors `packaging`. Without pip, the user could fix nothing anyway.
        with contextlib.suppress(ValueError, ImportError):
            requirement = import_module("pip._vendor.packaging.requirements").Requirement(line)
            is_for_name = canonicalize_name(requirement.name) == name
            if is_for_name and torch_compatibility.rejects_version(requirement, version):
                return f"{dependent} needs {name}{requirement.specifier}, and you have {version}"
    return ""
