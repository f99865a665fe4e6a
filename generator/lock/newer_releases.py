"""Find the images and torch releases that are newer than a module's, and suggest matrix entries for them."""

from __future__ import annotations

import json
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.index_selection import TORCH_PROJECTS
from easybuild.easyblocks.generic._ebtorch.model.urls import strip_credentials
from packaging.version import Version

from ..errors import InputError
from ..matrix.schema import CONTAINER_SETTINGS
from ..planning.planned import Module
from ..planning.versions import tables
from . import lockfile
from .image_tags import Tag, parse_numbers
from .indexes import IndexClient
from .lockfile import Lock
from .registries import ImageReference, RegistryClient

# These describe one image or one release, or would give two entries the same name.
_NOT_INHERITED = {
    *("version", "torch_version", "accelerator_version", "short_name", "compilers", "image_python", "pip_wheels")
}
_INHERITED = {*CONTAINER_SETTINGS, "group", "profile", "arch", "modextravars", "without", "glibc"} - _NOT_INHERITED


@dataclass
class UpdateReport:
    """The available updates for one module. The fields are the keys of `ebtorch outdated --json`."""

    module: str
    moved: list[dict[str, str]] = field(default_factory=list)
    newer_tags: list[str] = field(default_factory=list)
    newer_torch: list[str] = field(default_factory=list)
    entries: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class UpdateChecker:
    def __init__(
        self, modules: Sequence[Module], lock: Lock, registries: RegistryClient, log_query: Callable[[str], None]
    ) -> None:
        self.lock, self.log_query = lock, log_query
        self.registries, self.indexes = registries, IndexClient()
        # Images and cells that the matrix already has are not reported.
        self._images = {uri.partition("@")[0] for module in modules for uri in lockfile.list_registry_images(module)}
        self._cells = {_get_axes(_build_matrix_entry(module)) for module in modules if not module.dependencies}

    def check_module(self, module: Module) -> UpdateReport:
        report = UpdateReport(module.name)
        for check in self._check_images, self._check_torch_releases:
            try:
                check(module, report)
            except InputError as error:
                report.errors.append(str(error))
        return report

    def _check_images(self, module: Module, report: UpdateReport) -> None:
        locked = self.lock.get_entry(module).images
        for uri in lockfile.list_registry_images(module):
            image = ImageReference.from_uri(uri)
            if not image.tag:
                continue
            self.log_query(f"{image.host} about {image.repository}:{image.tag}")
            newer = Tag(image.tag).select_newer(self.registries.list_tags(image))
            newer = [tag for tag in newer if f"{image.name}:{tag.text}" not in self._images]
            report.newer_tags += [f"{image.name}:{tag.text}" for tag in newer]
            # A site's drivers may rule out the newest, so also suggest the newest for the same CUDA or ROCm.
            kind = module.build.cell.accelerator.name
            same_accelerator = [tag for tag in newer if tag.versions.get(kind) == Tag(image.tag).versions.get(kind)]
            for tag in dict.fromkeys(newer[:1] + same_accelerator[:1]):
                self._suggest_entry(
                    self._build_entry_for_tag(module, uri, replace(image, tag=tag.text, digest="")),
                    report,
                    image=tag.text,
                )
            pinned = image.digest or locked.get(uri)
            if pinned and (current_digest := self.registries.get_digest(image)) != pinned:
                pinned_in = "matrix" if image.digest else "lock"
                report.moved.append(
                    {"image": f"{image.name}:{image.tag}", "pinned_in": pinned_in, "was": pinned, "now": current_digest}
                )

    def _build_entry_for_tag(self, module: Module, uri: str, image: ImageReference) -> dict[str, Any]:
        entry, versions, old_image = _build_matrix_entry(module), Tag(image.tag).versions, ImageReference.from_uri(uri)
        if "pytorch" not in versions:
            # NGC's and Python's tags name no versions, but their environment variables do.
            variables = self.registries.get_environment(image)
            for name in "pytorch", "cuda", "rocm", "python":
                pattern = r"\d+\.\d+(\.\d+)?" if name == "pytorch" else r"\d+\.\d+"
                if match := re.match(pattern, variables.get(f"{name.upper()}_VERSION", "")):
                    versions.setdefault(name, match[0])
        kind = module.build.cell.accelerator.name
        if not _adds_torch(module):
            entry["pytorch"] = versions.get("pytorch", entry["pytorch"])
            if kind in versions:
                entry["accelerator"] = f"{kind}/{versions[kind]}"
        if entry.pop("python", None) and "python" in versions:
            entry["python"] = versions["python"]
        entry["image_uri"] = f"{image.name}:{image.tag}" + (
            f"@{self.registries.get_digest(image)}" if old_image.digest else ""
        )
        if isinstance(image_uri := module.parameters["image_uri"], dict):
            entry["arch"] = [arch for arch in image_uri if image_uri[arch] == uri]
        if "suffix" in entry:
            first, second = (re.findall(r"\d+(?:\.\d+)*", tag)[0] for tag in (old_image.tag, image.tag))
            entry["suffix"] = entry["suffix"].replace(first, second)
        return entry

    def _check_torch_releases(self, module: Module, report: UpdateReport) -> None:
        parameters, cell = module.parameters, module.build.cell
        if not _adds_torch(module) or parameters.get("pip_wheel_dir"):
            return
        index_url = parameters.get("torch_index_url") or parameters.get("pip_index_url") or self.indexes.default_url
        if not index_url.startswith("http"):
            return
        self.log_query(f"{strip_credentials(index_url)} about torch")
        files = [file for file in self.indexes.list_files(index_url, "torch") if not file.is_yanked]
        if not files:
            raise InputError(f"{strip_credentials(index_url)} has no torch; check the URL and any credentials")
        # For a cell without a Python version, the wheels for every version count.
        pythons = {f"3.{minor}" for file in files for minor in re.findall(r"-cp3(\d+)-", file.filename)} or {"3.12"}
        own_python = module.build.bundle.python if module.build.bundle else cell.python
        wheel_sets = [
            self.indexes.find_wheels(index_url, "torch", python, arch)
            for python in ([own_python] if own_python else pythons)
            for arch in cell.arches or [platform.machine()]
        ]
        releases = {
            version.base_version
            for wheels in wheel_sets
            for version in wheels
            if not version.is_prerelease and not wheels[version].is_yanked
        }
        newer = [release for release in releases if parse_numbers(release) > tables.parse_release(cell.pytorch)]
        newer = [
            release
            for release in newer
            if _get_axes({**_build_matrix_entry(module), "pytorch": release}) not in self._cells
        ]
        report.newer_torch = sorted(newer, key=Version, reverse=True)
        if newer:
            self._suggest_entry(_build_entry_for_torch(module, report.newer_torch[0]), report)

    def _suggest_entry(self, entry: dict[str, Any], report: UpdateReport, image: str = "") -> None:
        if _get_axes(entry) in self._cells:
            entry["suffix"] = f"{entry.get('suffix', '')}-{image}"
        report.entries.append(entry)


def _adds_torch(module: Module) -> bool:
    return any(re.match(r"(?i)torch\b(?![-_.])", line) for line in module.parameters.get("pip_requirements", []))


def _build_matrix_entry(module: Module) -> dict[str, Any]:
    """Return the cell as a standalone matrix entry. Overrides are omitted, because they will match it too."""
    cell, settings = module.build.cell, module.build.settings
    entry: dict[str, Any] = {"pytorch": cell.pytorch, "toolchain": str(cell.toolchain)}
    entry |= {"accelerator": str(cell.accelerator), "python": cell.python}
    # With pip_wheels, the dependencies and pins were chosen for exactly those files.
    inherited = _INHERITED if "pip_wheels" in settings else _INHERITED | {"dependencies", "pins"}
    for section in cell.sections:
        for key in filter(inherited.__contains__, section):
            is_appended = isinstance(section[key], list) and key not in ("arch", "sources")
            entry[key] = [*entry.get(key, []), *section[key]] if is_appended else section[key]
    entry |= {key: settings.get(key) for key in ("image_uri", "sources", "suffix")}
    redacted: dict[str, Any] = json.loads(strip_credentials(json.dumps(entry)))
    # The environment variables in pip_env often hold tokens.
    entry = {key: value for key, value in redacted.items() if value not in ("", None) and key != "pip_env"}
    return entry | ({"suffix": ""} if cell.toolchain.name and settings.get("suffix") == "" else {})


def _get_axes(entry: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(entry.get(key) for key in ("pytorch", "toolchain", "accelerator", "python", "suffix"))


def _build_entry_for_torch(module: Module, version: str) -> dict[str, Any]:
    entry = {**_build_matrix_entry(module), "pytorch": version}
    lines = []
    for line in entry.pop("pip_requirements", []):
        name = re.split(r"[^\w.-]", line)[0].lower()
        lines.append(f"torch=={version}" if name == "torch" else name if name in TORCH_PROJECTS else line)
    return entry | ({"pip_requirements": lines} if lines else {})
