"""Render the page that lists the loadable modules for a site's users."""

from __future__ import annotations

import ast
import contextlib
import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.files import is_same_file
from easybuild.easyblocks.generic._ebtorch.model.manifest import AddonManifest, ContainerManifest
from easybuild.easyblocks.generic.pytorchcontainer import MAIN_PACKAGES, Revisions
from easybuild.tools.build_log import EasyBuildError
from packaging.utils import canonicalize_name

from ..easyconfigs.rendering import render
from . import installed
from .installations import Site
from .installed import Installation
from .module_files import ModuleFile

_COMPILERS = {"cc": "C", "c++": "C++", "nvcc": "nvcc", "hipcc": "hipcc", "icpx": "icpx"}


@dataclass
class PageEntry:
    name: str
    load: str
    notice: str
    packages: list[str] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    compilers: str = ""
    addons: list[PageEntry] = field(default_factory=list)


def render_users_page(site: Site, patterns: Sequence[str], problems: list[str]) -> str:
    """Return the Markdown page of the visible modules. Append unreadable installations to `problems`."""
    index, entries = site.module_files, list[tuple[Installation, PageEntry]]()
    for installation in installed.list_installations(site).values():
        files = [
            file
            for file in index.find_by_installation(installation.directory)
            if file.is_module and not file.path.name.startswith(".")
        ]
        files = [file for file in files if not file.is_being_removed]
        try:
            for file in sorted(files, key=lambda file: file.name != installation.module)[:1]:
                entries.append((installation, _build_entry(installation, _get_load_arguments(file, site.modules))))
        except (EasyBuildError, OSError, SyntaxError) as error:
            problems.append(f"{installation.module} cannot be read: {getattr(error, 'msg', error)}")
    known_names = [name for installation, _ in entries for name in (installation.module, installation.directory.name)]
    problems += [f"no installed module matches '{text}'" for text in patterns if not fnmatch.filter(known_names, text)]
    bases = []
    for base, entry in entries:
        names = base.module, base.directory.name
        if not _is_base(base) or not any(fnmatch.filter(names, pattern) for pattern in patterns or ["*"]):
            continue
        bases.append(entry)
        for other, addon in entries:
            if _is_addon_for(site, other, base):
                entry.addons.append(addon)
    bases.sort(key=lambda entry: list(map(int, re.findall(r"\d+", entry.name))), reverse=True)
    return render.render_template("users.md", modules=sorted(bases, key=lambda entry: bool(entry.notice)))


def _is_base(installation: Installation) -> bool:
    return isinstance(installation.manifest, ContainerManifest) or (
        installation.is_native and installation.directory.parent.name == "PyTorch"
    )


def _is_addon_for(site: Site, other: Installation, base: Installation) -> bool:
    addon = other.manifest
    if isinstance(addon, AddonManifest) and isinstance(base.manifest, ContainerManifest):
        return is_same_file(addon.base, str(base.directory)) and addon.build == base.manifest.build
    module_file = other.find_module_file(site, None) if other.is_native else None
    if not module_file:
        return False
    base_files = site.module_files.find_by_installation(base.directory)
    loaded_files = (file for name in module_file.loads for file in site.module_files.resolve_load(module_file, name))
    return any(file in base_files for file in loaded_files)


def _get_load_arguments(file: ModuleFile, tree: Path) -> str:
    """Return the arguments of `module load` for `file`.

    In a hierarchy, such as MPI/GCC/12.3.0/OpenMPI/4.1.5, the directories name the modules to load first.
    """
    directories = list(file.path.relative_to(tree).parts[:-2])
    if directories[:1] in (["Core"], ["Compiler"], ["MPI"], ["Toolchain"]):
        return " ".join([*map("/".join, zip(directories[1::2], directories[2::2])), file.name])
    return "/".join([*directories, file.name])


def _build_entry(installation: Installation, load: str) -> PageEntry:
    manifest, settings = installation.manifest, _read_literal_parameters(installation)
    entry = PageEntry(installation.module, load, notice=str(settings.get("modloadmsg", "")).replace("%%(", "%("))
    if not _is_base(installation):
        requested = [canonicalize_name(re.split(r"[^\w.-]", line)[0]) for line in settings.get("pip_requirements", [])]
        entry.packages = _list_main_packages(
            manifest.packages if isinstance(manifest, AddonManifest) else _get_package_versions(installation), requested
        )
    elif isinstance(manifest, ContainerManifest):
        metadata = manifest.facts
        accelerator = " ".join(filter(None, [manifest.accelerator.label, metadata.accelerator_version]))
        entry.versions = [f"PyTorch {metadata.torch_version}", f"Python {metadata.python_version}", accelerator]
        compilers = ", ".join(label for name, label in _COMPILERS.items() if name in metadata.compilers)
        entry.compilers = compilers or ("none" if metadata.entered else "not known")
        entry.packages = _list_main_packages(metadata.packages)
    else:
        versions = _get_package_versions(installation)
        pythons = [f"Python {path.name[6:]}" for path in installation.directory.glob("lib/python3*")]
        gpus = [" ".join(pair) for pair in re.findall(r"-(CUDA|ROCm)-([\d.]+)", installation.module)]
        entry.versions = [f"PyTorch {versions.get('torch', settings.get('version'))}", *pythons, *gpus]
        toolchain = settings.get("toolchain", {})
        entry.compilers = f"those of {toolchain.get('name')}/{toolchain.get('version')}" if toolchain else "not known"
        entry.packages = _list_main_packages(versions)
    return entry


def _get_package_versions(installation: Installation) -> dict[str, str]:
    return {package["name"]: package["version"] for package in installation.read_inventory()["packages"]}


def _list_main_packages(versions: dict[str, str], requested: Sequence[str] = ()) -> list[str]:
    return [
        f"{name} {versions[name]}" for name in dict.fromkeys([*requested, *MAIN_PACKAGES.split()]) if name in versions
    ]


def _read_literal_parameters(installation: Installation) -> dict[str, Any]:
    """Return the parameters of the installed easyconfig whose values are literals."""
    values = {}
    for node in ast.parse(Revisions(installation.directory).read_easyconfig() or "").body:
        if isinstance(node, ast.Assign):
            with contextlib.suppress(ValueError):
                values[ast.unparse(node.targets[0])] = ast.literal_eval(node.value)
    return values
