"""Convert an easyconfig that installs PyTorch's wheels into a wheel entry, with the same files where possible."""

from __future__ import annotations

import platform
import re
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile
from packaging.utils import canonicalize_name

from ..easyconfigs import wheel_build
from ..matrix.cells import Cell
from ..matrix.conditions import NameVersion
from ..planning.upstream.dependencies import has_external_python
from ..planning.upstream.robot import RobotPath, parse_easyconfig
from ..planning.upstream.templates import TemplateResolver, is_external
from ..planning.upstream.toolchains import list_packages
from .malformed_parameters import report_malformed_parameters

_DROPPED_KEYS = ("patches", "preinstallopts", "installopts", "postinstallcmds", "modextravars")
_TORCH_PROJECTS = ("torch", "torchvision", "torchaudio")
_ARCHES = ("x86_64", "aarch64")


class _File(NamedTuple):
    """An extension's source file. `url` is empty unless the easyconfig has both its location and its SHA-256."""

    project: str
    version: str
    download_filename: str
    url: str
    options: dict[str, Any]


def is_wheel_build(values: dict[str, Any]) -> bool:
    easyblocks = (wheel_build.PLAIN_EASYBLOCK, wheel_build.REVISIONS_EASYBLOCK)
    return values.get("name") == "PyTorch" and values.get("easyblock") in easyblocks


def create_entry(path: Path, robot: RobotPath) -> tuple[dict[str, Any], list[str]]:
    """Return the wheel entry, and a note for each part of the easyconfig that it omits or changes."""
    with report_malformed_parameters(path):
        return _extract_entry(path, robot)


def _extract_entry(path: Path, robot: RobotPath) -> tuple[dict[str, Any], list[str]]:
    values = parse_easyconfig(path)
    files_by_arch = _get_files_by_arch(path)
    all_files = [file for files in files_by_arch.values() for file in files]
    resolve = TemplateResolver(values).resolve_templates
    version = values["version"]
    toolchain = NameVersion(values["toolchain"]["name"], values["toolchain"]["version"])
    specs = resolve(values.get("dependencies", []))
    pins = {spec[0]: "".join(spec[1:3]) for spec in specs if not is_external(spec)}
    torch = next(file for file in all_files if file.project == "torch")
    notes: list[str] = []
    accelerator = _detect_accelerator(torch, pins.pop("CUDA", ""), robot, notes)

    entry: dict[str, Any] = {"pytorch": version, "toolchain": str(toolchain), "accelerator": str(accelerator)}
    suffix = resolve(values.get("versionsuffix", ""))
    if suffix != wheel_build.get_versionsuffix(Cell(version, toolchain, accelerator, ""), {}):
        entry |= {"versionsuffix": suffix, "suffix": ""}
    if robot.find_easyconfig("PyTorch", f"{version}-{toolchain.name}-{toolchain.version}{suffix}"):
        entry["hide_upstream"] = True
    entry["arch"] = list(files_by_arch)
    entry["wheels"] = [name for name in _TORCH_PROJECTS if any(file.project == name for file in all_files)]
    entry |= {"dependencies": [name for name in pins if name != "Python"], "pins": pins}
    entry["external_modules"] = [spec[0] for spec in specs if is_external(spec)]
    if has_external_python(entry):
        if python_tag := re.search(r"-cp(\d)(\d+)-", torch.download_filename):
            entry["python"] = f"{python_tag[1]}.{python_tag[2]}"
        else:
            notes.append("Add 'python: X.Y', with the version of its external Python.")
    if all(file.url and file.project != "numpy" for file in all_files):
        entry["pip_wheels"] = {arch: [file.url for file in files] for arch, files in files_by_arch.items()}
    else:
        entry["pip_requirements"] = _get_pinned_requirements(files_by_arch, with_numpy=has_external_python(entry))
        notes.append("Not every extension is a wheel with a URL and a checksum, so 'ebtorch lock' chooses the files.")
    if not robot.find_easyconfig(*toolchain):
        notes.append(f"To generate it, put the easyconfigs of {toolchain} on the robot path.")
    owners = [("PyTorch", values), *((file.project, file.options) for file in all_files)]
    dropped = [f"{key} of {name}" for name, options in owners for key in _DROPPED_KEYS if options.get(key)]
    notes += [f"Not carried over: {item}." for item in dict.fromkeys(dropped)]
    return {key: value for key, value in entry.items() if value not in ([], {})}, notes


def _get_files_by_arch(path: Path) -> dict[str, list[_File]]:
    """Return the extensions' files for each architecture for which the easyconfig has a torch wheel."""
    files_by_arch: dict[str, list[_File]] = {}
    for arch in sorted(_ARCHES, key=lambda arch: arch != platform.machine()):
        values = parse_easyconfig(path, arch)
        templates = TemplateResolver(values)
        templates.template_values["arch"] = arch
        files = [_parse_extension(options) for options in templates.iter_extensions(values)]
        other_arch_suffixes = tuple(f"{other}.whl" for other in _ARCHES if other != arch)
        # If a file name contains %(arch)s and has a single checksum, that is valid for only one architecture.
        names_by_sha256 = {
            file.url[-64:]: file.download_filename
            for accepted_files in files_by_arch.values()
            for file in accepted_files
            if file.url
        }
        has_valid_checksums = all(
            names_by_sha256.get(file.url[-64:], file.download_filename) == file.download_filename for file in files
        )
        torch_names = [file.download_filename for file in files if file.project == "torch"]
        torch_wheels = [name for name in torch_names if name.endswith(".whl")]
        if has_valid_checksums and torch_wheels and not torch_wheels[0].endswith(other_arch_suffixes):
            files_by_arch[arch] = files
    if not files_by_arch:
        raise ValueError("no extension is a wheel of torch")
    return {arch: files_by_arch[arch] for arch in _ARCHES if arch in files_by_arch}


def _parse_extension(options: dict[str, Any]) -> _File:
    sources = options.get("sources") or options.get("source_tmpl") or ""
    source = sources[0] if isinstance(sources, list) else sources
    source = source if isinstance(source, dict) else {"filename": source}
    filename = urllib.parse.unquote(source.get("download_filename") or source["filename"])
    checksum = (options.get("checksums") or [""])[0]
    if isinstance(checksum, dict):
        checksum = checksum.get(source["filename"], "")
    source_urls = source.get("source_urls") or options.get("source_urls") or []
    url = ""
    # PyPI serves no wheels under /packages/source/. EasyBuild looks up their real URL when it downloads.
    if len(source_urls) == 1 and filename.endswith(".whl") and "/packages/source/" not in source_urls[0]:
        url = f"{source_urls[0].rstrip('/')}/{urllib.parse.quote(filename)}#sha256={checksum}"
        try:
            LockedFile.from_url(url)
        except ValueError:
            url = ""
    version = urllib.parse.unquote(options["version"])
    return _File(canonicalize_name(options["name"]), version, filename, url, options)


def _get_pinned_requirements(files_by_arch: dict[str, list[_File]], *, with_numpy: bool) -> list[str]:
    """Return NAME==VERSION for each package except torch, with a marker if only one architecture has it."""
    arches_by_pin: dict[str, list[str]] = {}
    for arch, files in files_by_arch.items():
        for file in files:
            if file.project != "torch" and (with_numpy or file.project != "numpy"):
                arches_by_pin.setdefault(f"{file.project}=={file.version.partition('+')[0]}", []).append(arch)
    return [
        pin if len(arches) == len(files_by_arch) else f"{pin}; platform_machine == '{arches[0]}'"
        for pin, arches in arches_by_pin.items()
    ]


def _detect_accelerator(torch: _File, cuda: str, robot: RobotPath, notes: list[str]) -> NameVersion:
    """Return the accelerator that the torch wheel is built for. Append to `notes` if it differs from `cuda`.

    `cuda` is the version of the CUDA dependency. The wheel bundles its libraries, so a site may load any CUDA, or none.
    """
    name_and_urls = " ".join([torch.download_filename, *torch.options.get("source_urls", [])])
    label = re.search(r"(?:^|[+/ ])(?:cu(\d+)(\d)|rocm(\d+\.\d+)|(xpu|cpu))\b", name_and_urls)
    if not label:
        return NameVersion("cuda", cuda) if cuda else NameVersion("cpu")
    cuda_major, cuda_minor, rocm_release, other_accelerator = label.groups()
    if not cuda_major:
        return NameVersion("rocm", rocm_release) if rocm_release else NameVersion(other_accelerator)
    release = f"{cuda_major}.{cuda_minor}"
    if f"{cuda}.".startswith(f"{release}."):
        return NameVersion("cuda", cuda)
    available = [package.label for package in list_packages(robot, "CUDA")]
    matches = [version for version in available if f"{version}.".startswith(f"{release}.")]
    selected = matches[-1] if matches else release
    notes.append(
        f"Its torch is built for CUDA {release}, so the module loads CUDA {selected} instead of {cuda or 'none'}."
    )
    return NameVersion("cuda", selected)
