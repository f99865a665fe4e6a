"""For PyTorch-tools: check that Python imports each locked package from the module that provides it."""

from __future__ import annotations

import os
import re
import site
import sys
from importlib import metadata

from ...model import native_metadata
from ...model.distributions import find_distributions
from ...model.files import is_within
from ...startup import search_path, torch_compatibility


def _map_roots_to_variables() -> dict[str, str]:
    """Map each loaded module's root to its EBROOT variable. The longest comes last, because roots may be nested."""
    roots = {root: name for name, root in os.environ.items() if name.startswith("EBROOT") and root}
    return {root: roots[root] for root in sorted(roots, key=len)}


def _describe_location(package: metadata.Distribution) -> str:
    directory = str(package.locate_file(""))
    for root, variable in reversed(_map_roots_to_variables().items()):
        if is_within(directory, root):
            return f"the module in {root} (${variable})"
    return directory


def _parse_version(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version.partition("+")[0])))


def find_shadowed_packages() -> list[tuple[bool, str]]:
    """For each locked package that another version shadows, return whether that version is older, and a message."""
    sites = {root: search_path.get_site_directory(root) for root in _map_roots_to_variables()}
    # Before 0.5.0, a revision had a .pth file instead of the metadata.
    locked_sites = [
        directory
        for root, directory in sites.items()
        if native_metadata.read_metadata(root) or os.path.exists(f"{directory}/module-order.pth")
    ]
    overriding_sites = [*locked_sites, site.getusersitepackages()]
    importable = torch_compatibility.find_importable_packages()
    results = []
    for locked in find_distributions(path=locked_sites):
        name = torch_compatibility.get_canonical_name(locked)
        imported = importable.get(name, locked)
        directory = str(imported.locate_file(""))
        # A venv, the user's directory and an add-on take precedence by design.
        is_intended = directory in overriding_sites or is_within(directory, sys.prefix)
        if imported.version != locked.version and not is_intended:
            message = (
                f"{name} {imported.version} from {_describe_location(imported)} shadows the locked {locked.version}. "
                "Remove or unload that, or load PyTorch after it."
            )
            results.append((_parse_version(imported.version) < _parse_version(locked.version), message))
    return results


def check_startup_hook() -> list[str]:
    """Return a warning if this Python has not run the start-up hook of PyTorch-tools."""
    if "_ebtorch_tools" in sys.modules:
        return []
    return [
        "This Python does not read $EBPYTHONPREFIXES, so only the runscripts apply your site's settings, and pip may "
        "replace torch. Make a venv with --system-site-packages, from a Python that EasyBuild has installed."
    ]
