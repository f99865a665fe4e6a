"""Describe installed packages as pip requirements. This module runs in the image's Python."""

from __future__ import annotations

import json
import os
import re
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from .. import command_context
from ..model.compiling import TORCH_FAMILY
from ..model.distributions import find_distributions
from ..startup import torch_compatibility


def list_requirements(prefixes: list[Path]) -> list[str]:
    """Return a line for each package in `prefixes`, except those that come with torch or with the module."""
    paths = [str(path) for prefix in prefixes for path in prefix.glob("lib/python3*/site-packages")]
    provided = command_context.get_manifest().facts.packages
    lines: dict[str, str] = {}
    for package in find_distributions(path=paths):
        name = torch_compatibility.get_canonical_name(package)
        comes_with_torch = re.fullmatch(r"torch|pip|setuptools|(pytorch-)?triton.*|nvidia-.*-cu\d+", name)
        if not (comes_with_torch or torch_compatibility.is_stub(package)):
            line = _format_requirement(name, package)
            # An upgrade of one of the image's packages applied to the other image only.
            if name not in provided or "://" in line:
                lines.setdefault(name, line)
    # `setup.py develop` and older releases of pip record an editable project in an .egg-link file.
    for link in (link for path in paths for link in Path(path).glob("*.egg-link")):
        egg, *rest = link.read_text().splitlines()
        lines[link.stem] = f"--editable {Path(os.path.normpath(Path(egg, *rest))).as_uri()}"
    return [f"{line}\n" for _, line in sorted(lines.items())]


def _format_requirement(name: str, package: metadata.Distribution) -> str:
    # torch's family has one release for each torch, which pip selects.
    from_index = name if TORCH_FAMILY.fullmatch(name) else f"{name}=={package.version.partition('+')[0]}"
    return get_direct_url_requirement(name, package) or from_index


def get_direct_url_requirement(name: str, package: metadata.Distribution) -> str:
    """Return the requirement in direct_url.json (PEP 610), or '' if there is none or its local file is gone."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    fragment = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if origin.get("dir_info", {}).get("editable"):
        return f"--editable {origin['url']}{fragment}"
    if "vcs_info" in origin:
        return f"{name} @ {origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}{fragment}"
    url = urlparse(origin.get("url", ""))
    if url.scheme and (url.scheme != "file" or os.path.exists(unquote(url.path))):
        return f"{name} @ {origin['url']}{fragment}"
    return ""
