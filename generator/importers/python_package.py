"""Convert the easyconfig of a Python package or bundle into an add-on entry."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..errors import InputError
from ..planning.upstream.robot import RobotPath, parse_easyconfig
from ..planning.upstream.templates import TemplateResolver, is_external
from .malformed_parameters import report_malformed_parameters

_EASYBLOCKS = ("PythonBundle", "PythonPackage", "CargoPythonBundle", "CargoPythonPackage")
_PROVIDED_BY_BASE = ("Python", "PyTorch", "CUDA", "cuDNN", "NCCL", "UCX-CUDA", "Triton")
# Each release is compatible with one torch release, so a pin would restrict the add-on to one base.
_TORCH_LIBRARIES = ("torchvision", "torchaudio")
_DROPPED_KEYS = ("preinstallopts", "installopts", "prebuildopts", "postinstallcmds", "modextrapaths", "modextravars")
_PYPI_URL = re.compile(
    r"https?://(?:pypi\.(?:python\.)?org|pypi\.io|files\.pythonhosted\.org)/(?:packages/source/./([^/]+))?"
)


class NotAnAddonError(InputError):
    pass


@dataclass
class _Package:
    name: str
    version: str
    options: dict[str, Any]
    origin: str  # where the source is downloaded from; empty for PyPI

    @property
    def requirement(self) -> str:
        """The requirement, or '' if the package is not from PyPI, where another project may own the name."""
        if self.name in _TORCH_LIBRARIES:
            return self.name
        extras = self.options.get("use_pip_extras")
        name = f"{self.name}[{extras}]" if extras else self.name
        try:
            requirement = Requirement(f"{name}=={self.version}")
        except InvalidRequirement:
            return ""
        return "" if self.origin else str(requirement)

    @property
    def origin_message(self) -> str:
        text = f"{self.name} {self.version} does not come from PyPI"
        return f"{text} but from {self.origin}" if self.origin else text


def create_entry(path: Path, robot: RobotPath) -> tuple[dict[str, Any], list[str]]:
    """Return the add-on entry, and a note for each part of the easyconfig that it omits."""
    values = parse_easyconfig(path)
    if values.get("easyblock") not in _EASYBLOCKS:
        raise NotAnAddonError("it is neither a PythonBundle nor a PythonPackage", path)
    with report_malformed_parameters(path):
        return _extract_entry(path, values, robot)


def _extract_entry(path: Path, values: dict[str, Any], robot: RobotPath) -> tuple[dict[str, Any], list[str]]:
    packages = _extract_packages(values)
    if not packages:
        raise NotAnAddonError("it has no Python package of its own", path)
    main = _find_main_package(values, packages) or packages[-1]
    if main.name in _TORCH_LIBRARIES:
        raise NotAnAddonError(f"{main.name} must match torch; put it under 'wheels' in the container's entry", path)
    if not main.requirement:
        raise NotAnAddonError(f"{main.origin_message}; write an add-on whose requirement names that source", path)

    requirements = {package.name: package.requirement for package in packages if package.requirement}
    notes = [f"Left out: {package.origin_message}." for package in packages if not package.requirement]
    notes += _describe_dropped_changes(values, packages)
    templates = TemplateResolver(values)
    specs = templates.resolve_templates(values.get("dependencies", []))
    dependencies = {spec[0]: spec[1] for spec in specs if not is_external(spec)}
    notes += [f"Left out: the external module {spec[0]}." for spec in specs if is_external(spec)]
    for name, version in dependencies.items():
        if name not in _PROVIDED_BY_BASE:
            converted, note = _convert_dependency(name, version, robot)
            for project, requirement in converted.items():
                requirements.setdefault(project, requirement)
            if note:
                notes.append(note)

    entry = {"name": values["name"], "version": values["version"]}
    if values.get("homepage"):
        entry["homepage"] = templates.resolve_templates(values["homepage"])
    if release := re.match(r"\d+\.\d+", dependencies.get("PyTorch", "")):
        entry["when"] = [{"pytorch": f">={release[0]}"}]
    return {**entry, "pip_requirements": list(requirements.values())}, notes


def _convert_dependency(name: str, version: str, robot: RobotPath) -> tuple[dict[str, str], str]:
    """Return the requirements that replace an EasyBuild dependency, by project, and a note if it has no equivalent."""
    if name in _TORCH_LIBRARIES:
        return {name: name}, ""
    full_versions = [text for text in robot.list_versions(name) if f"{text}-".startswith(f"{version}-")]
    path = robot.find_easyconfig(name, full_versions[0]) if full_versions else None
    if not path:
        return {}, f"Left out: the dependency {name} {version}, which is not on the robot path."
    values = parse_easyconfig(path)
    if values.get("easyblock") not in _EASYBLOCKS:
        return {}, f"Left out: the dependency {name} {version}, which is not a plain Python package."
    packages = _extract_packages(values)
    main = _find_main_package(values, packages)
    if not main:
        # For a collection such as SciPy-bundle, pip installs only the required packages. Older packages do not declare
        # their incompatibility with NumPy 2.
        has_numpy_1 = any(package.name == "numpy" and package.version.startswith("1.") for package in packages)
        return {"numpy": "numpy<2"} if has_numpy_1 else {}, ""
    if not main.requirement:
        return {}, f"Left to pip, if a package asks for it: the dependency {main.origin_message}."
    # Drop the extras, which are for direct users of that module.
    return {main.name: replace(main, options={}).requirement}, ""


def _describe_dropped_changes(values: dict[str, Any], packages: list[_Package]) -> Iterator[str]:
    """Yield a note for each patch and for each package's build options, which an add-on entry cannot express."""
    owners = [(package.name, package.options) for package in packages if package.requirement]
    if values["easyblock"].endswith("Bundle"):
        owners.insert(0, (values["name"], TemplateResolver(values).resolve_templates(values)))
    for name, options in owners:
        for patch in options.get("patches", []):
            if isinstance(patch, str):
                filename = patch
            elif isinstance(patch, dict):
                filename = patch["name"]
            else:
                filename = patch[0]
            yield f"Not applied: the patch {filename}."
        if keys := [key for key in _DROPPED_KEYS if options.get(key)]:
            yield f"Not carried over: {', '.join(keys)} of {name}."


def _find_main_package(values: dict[str, Any], packages: list[_Package]) -> _Package | None:
    """Return the package that has the easyconfig's name, or else its version."""
    candidates = [package for package in packages if package.version == values["version"]]
    candidates += [package for package in packages if package.name == canonicalize_name(values["name"])]
    return candidates[-1] if candidates else None


def _extract_packages(values: dict[str, Any]) -> list[_Package]:
    templates = TemplateResolver(values)
    package_options = list(templates.iter_extensions(values))
    if values["easyblock"].endswith("Package"):
        package_options.append(templates.resolve_templates(values))
    return [_parse_package(options) for options in package_options]


def _parse_package(options: dict[str, Any]) -> _Package:
    sources = options.get("sources", [])
    source = sources[0] if sources and isinstance(sources, list) else sources
    source = source if isinstance(source, dict) else {}
    url = (source.get("source_urls") or options.get("source_urls") or ["https://pypi.org/"])[0]
    if source.get("git_config"):
        url = source["git_config"]["url"]
    elif options.get("download_instructions"):
        url = "a download by hand"
    pypi_match = _PYPI_URL.match(url)
    name = pypi_match[1] if pypi_match and pypi_match[1] else options["name"]
    return _Package(canonicalize_name(name), options["version"], options, "" if pypi_match else url)
