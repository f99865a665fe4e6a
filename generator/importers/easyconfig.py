"""Extract the cell, settings, patches and dependencies from the easyconfig of a PyTorch source build."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easybuild.framework.easyconfig.constants import EASYCONFIG_CONSTANTS

from ..easyconfigs import source_build
from ..easyconfigs.common import get_tarball_name
from ..easyconfigs.rendering.literals import escape_templates
from ..errors import InputError
from ..matrix.cells import Cell
from ..matrix.conditions import NameVersion
from ..patches.rules import compute_sha256
from ..planning.upstream.robot import RobotPath, parse_easyconfig
from ..planning.upstream.templates import TemplateResolver, is_external
from ..planning.versions import tables
from .malformed_parameters import report_malformed_parameters
from .wheel_bundle import is_wheel_build

# Documentation is not imported, and the other parameters are generated from the cell.
_IGNORED_KEYS = ("easyblock", "name", "homepage", "description", "whatis", "usage", "examples", "citing", "docurls")
# The forms of the system toolchain at the end of a dependency tuple.
_SYSTEM_TOOLCHAIN_SPECS = [(True,), (EASYCONFIG_CONSTANTS["SYSTEM"][0],)]


class NotASourceBuildError(InputError):
    pass


@dataclass
class Recipe:
    """The data that is imported from one easyconfig."""

    path: Path
    cell: Cell
    suffix: str
    patches: dict[str, Path]  # in application order
    checksums: dict[str, str]
    dependencies: dict[str, tuple[str, str]]  # name: (version, versionsuffix)
    settings: dict[str, Any]
    system_dependencies: list[str]  # dependencies that specify the system toolchain
    notes: list[str]


def read_recipe(path: Path, robot: RobotPath) -> Recipe:
    values = parse_easyconfig(path)
    if is_wheel_build(values):
        raise NotASourceBuildError("it installs wheels; import it apart from source builds, to get an entry", path)
    if values.get("name") != "PyTorch" or values.get("easyblock") not in (None, "EB_PyTorch"):
        raise NotASourceBuildError("it does not use EasyBuild's PyTorch easyblock", path)
    with report_malformed_parameters(path):
        return _extract_recipe(path, values, robot)


def _extract_recipe(path: Path, values: dict[str, Any], robot: RobotPath) -> Recipe:
    """Pop the parameters that have a matrix key from `values`. The remainder becomes the setting `parameters`."""
    resolve = TemplateResolver(values).resolve_templates
    version, toolchain = values.pop("version"), values.pop("toolchain")
    tables.parse_release(version)  # raises ValueError for an invalid version
    if toolchain["name"] == "system":
        raise InputError("it has the system toolchain, and a source build of a matrix needs another", path)
    all_specs = {key: resolve(values.pop(key, [])) for key in ("builddependencies", "dependencies")}
    specs_by_key = {key: [spec for spec in group if not is_external(spec)] for key, group in all_specs.items()}
    specs = [spec for group in specs_by_key.values() for spec in group]
    versions = {spec[0]: spec[1] for spec in specs}
    cuda = versions.get("CUDA", "")
    suffix = resolve(values.pop("versionsuffix", ""))

    tarball = get_tarball_name(version)
    main_source, *extra_sources = [
        {"filename": source} if isinstance(source, str) else source for source in values.pop("sources")
    ]
    extra_sources = [{**source, "filename": resolve(source["filename"])} for source in extra_sources]
    if "source_urls" in main_source:
        values["source_urls"] = main_source.pop("source_urls")
    if resolve(main_source) != {"filename": tarball}:
        raise NotASourceBuildError(f"its first source is not a plain download of {tarball}", path)
    patches = resolve(values.pop("patches", []))
    for value in (*patches, *versions.values()):
        if not isinstance(value, str):
            raise ValueError(f"{value!r}, in patches or dependencies, is not plain text")
    filenames = [tarball, *(source["filename"] for source in extra_sources), *patches]
    checksums = _extract_checksums(filenames, resolve(values.pop("checksums", [])))

    implied = ("CUDA", "Python")
    settings: dict[str, Any] = {
        key: [spec[0] for spec in group if spec[0] not in implied] for key, group in specs_by_key.items()
    }
    settings["extra_sources"] = extra_sources
    settings["external_modules"] = [spec[0] for group in all_specs.values() for spec in group if is_external(spec)]
    for key in ("excluded_tests", "max_failed_tests", "custom_opts", "cuda_compute_capabilities"):
        # Outside `parameters`, a template would be escaped.
        if key in values and escape_templates(values[key]) == values[key]:
            settings[key] = values.pop(key)
    if resolve(values.get("source_urls")) == [resolve(source_build.RELEASES_URL)]:
        del values["source_urls"]
    if values.get("moduleclass") == "ai":
        del values["moduleclass"]
    settings["parameters"] = {key: value for key, value in values.items() if key not in _IGNORED_KEYS}
    if not isinstance(settings.get("excluded_tests", {}), dict):
        raise ValueError("excluded_tests is not a dict")
    if unknown_arches := settings.get("excluded_tests", {}).keys() - {"", *source_build.EASYBUILD_ARCHES.values()}:
        raise InputError(f"'excluded_tests' names an unknown architecture, '{unknown_arches.pop()}'", path)
    json.dumps(settings)  # rejects values that the matrix cannot represent, such as a set

    dependencies = {spec[0]: (spec[1], "".join(spec[2:3])) for spec in specs if spec[0] != "CUDA"}
    if not cuda and any("-CUDA-" in versionsuffix for _, versionsuffix in dependencies.values()):
        raise NotASourceBuildError("it takes CUDA from its toolchain, and a matrix needs CUDA as a dependency", path)
    accelerator = NameVersion("cuda", cuda) if cuda else NameVersion("cpu")
    cell = Cell(version, NameVersion(toolchain["name"], toolchain["version"]), accelerator, python="")
    patch_paths = {name: _find_patch(name, checksums.get(name), path, robot) for name in patches}
    system_dependencies = [spec[0] for spec in specs if spec[3:] in _SYSTEM_TOOLCHAIN_SPECS]
    sources = [name for name in filenames if name not in patches]
    notes = [f"{name} has no single SHA-256; give one under 'checksums'" for name in sources if name not in checksums]
    for spec in all_specs["builddependencies"]:
        if is_external(spec):
            notes.append(f"{spec[0]} will be loaded after the build too")
    for name in resolve(settings["parameters"].get("tests", [])):
        if (path.parent / name).is_file() and not robot.find_file("PyTorch", name):
            notes.append(f"copy its test {name} into the output directory")
    suffix = suffix.replace(f"-CUDA-{cuda}", "")
    return Recipe(path, cell, suffix, patch_paths, checksums, dependencies, settings, system_dependencies, notes)


def _find_patch(name: str, checksum: str | None, easyconfig: Path, robot: RobotPath) -> Path:
    """Locate a patch in the same search order as eb, and verify `checksum` if there is one."""
    path = easyconfig.parent / name
    if not path.is_file():
        path = robot.find_file("PyTorch", name) or path
    if not path.is_file() or Path(name).name != name:
        raise InputError(f"its patch {name} is neither beside it nor on the robot path", easyconfig)
    if checksum and checksum != compute_sha256(path):
        raise InputError(f"its checksum for {name} is not that of {path}", easyconfig)
    return path


def _extract_checksums(filenames: list[str], checksums: list[Any]) -> dict[str, str]:
    """Map each file name to its checksum, omitting those that are not a single SHA-256."""
    values = {name: value.get(name) if isinstance(value, dict) else value for name, value in zip(filenames, checksums)}
    return {name: str(value) for name, value in values.items() if re.fullmatch(r"[0-9a-f]{64}", str(value))}
