"""Update a module's lock entry, with as few changes as possible."""

from __future__ import annotations

import platform
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.model.index_selection import TORCH_PROJECTS
from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile

from ..easyconfigs import requirements
from ..easyconfigs.wheel_bundle import Bundle
from ..errors import InputError
from ..matrix.schema import ARCHES
from ..planning.build import copy_with_wheels
from ..planning.lock_entry import LockEntry, UrlsByArch
from ..planning.planned import Module
from ..planning.versions.packages import describe_version_changes, get_wheel_versions
from . import build_requirements, changed_files, lockfile, resolver
from .image_contents import ImageContents, get_toolchain_contents, inspect_image_contents
from .indexes import IndexClient, get_glibc_minor
from .lockfile import Lock
from .network import UnavailableError
from .registries import ImageReference, RegistryClient

# With these, pip would select other files than uv, such as a private package instead of PyPI's of that name.
_PIP_SELECTION_VARIABLES = {
    f"PIP_{name}" for name in ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS", "NO_INDEX", "CONSTRAINT")
}


@dataclass
class UpgradeOptions:
    """What may change in an entry that is already locked."""

    images: bool = False
    all_packages: bool = False
    packages: Collection[str] = ()


@dataclass
class LockUpdater:
    """Updates the entries of `lock`. `log` takes a label and a message; `report_change` takes each change."""

    lock: Lock
    source_directory: Path
    log: Callable[[str, str], None]
    report_change: Callable[[str], None]
    registries: RegistryClient
    indexes: IndexClient = field(default_factory=IndexClient)
    _contents_cache: dict[str, ImageContents] = field(default_factory=dict)
    _locked_bundles: dict[str, Bundle] = field(default_factory=dict)  # by module name, for their add-ons

    def update_entry(self, module: Module, upgrade: UpgradeOptions) -> None:
        """Update the module's entry and report the changes. On any exception, the previous entry is restored."""
        changes: list[str] = []
        entry = self.lock.get_entry(module)
        try:
            entry = self._build_entry(module, entry, upgrade, changes)
        finally:
            self.lock.set_entry(module.name, entry)
        for change in changes:
            self.report_change(f"{module.name}: {change}")

    def _build_entry(
        self, module: Module, old_entry: LockEntry, upgrade: UpgradeOptions, changes: list[str]
    ) -> LockEntry:
        if any(self.lock.get_entry(dependency).missing_requirement for dependency in module.dependencies):
            return LockEntry()
        entry = LockEntry(images=self._resolve_digests(module, old_entry.images, upgrade, changes))
        # The packages are resolved for the image that the new digests name.
        self.lock.set_entry(module.name, entry)
        bundle = module.build.bundle
        if lockfile.has_layer(module) and (reason := lockfile.find_blocking_reason(module)):
            self.log("note", f"{module.name}: its packages are not locked, because {reason}")
            return entry
        if bundle and not old_entry.wheels and (requirement := self._find_missing_requirement(module)):
            self.log("note", f"{module.name}: dropped, because its index has no wheel of {requirement}")
            return replace(entry, missing_requirement=requirement)
        if not lockfile.has_layer(module):
            return entry
        wheels, build_wheels, needed_by = self._resolve_wheels(module, old_entry, upgrade, changes)
        self._verify_locked_files(module, old_entry, _merge_urls(wheels, build_wheels), upgrade, changes)
        if not wheels:
            return entry
        if bundle:
            self._locked_bundles[module.name] = copy_with_wheels(bundle, wheels, needed_by)
        return replace(
            entry,
            inputs=self.lock.compute_inputs(module),
            wheels=wheels,
            build_wheels={arch: urls for arch, urls in build_wheels.items() if urls},
            needed_by=needed_by if bundle else None,
        )

    def _find_missing_requirement(self, module: Module) -> str:
        """Return the first PyTorch requirement of a wheel cell that its index has for no architecture, or ''."""
        assert module.build.bundle
        request, python = module.build.bundle.request, module.build.bundle.python
        index_url = request.get("torch_index_url") or request.get("pip_index_url") or self.indexes.default_url
        arches = list(filter(module.supports_arch, ARCHES))
        glibc = get_glibc_minor(request.get("glibc", ""))
        for line in request["pip_requirements"]:
            for requirement in requirements.parse_named_requirements([line]):
                if requirement.name not in TORCH_PROJECTS:
                    continue
                wheels = (self.indexes.find_wheels(index_url, requirement.name, python, arch, glibc) for arch in arches)
                if any(requirement.specifier.contains(version) for versions in wheels for version in versions):
                    continue
                if module.build.cell.is_explicit:
                    raise UnavailableError(f"{index_url} has no wheel of {line} for Python {python}")
                return str(line)
        return ""

    def _resolve_digests(
        self, module: Module, old_digests: dict[str, str], upgrade: UpgradeOptions, changes: list[str]
    ) -> dict[str, str]:
        """Return the digest of each unpinned image URI, and append the differences to `changes`."""
        digests = {}
        for uri in lockfile.list_unpinned_images(module):
            digests[uri] = old_digests.get(uri, "")
            if upgrade.images or not digests[uri]:
                image = ImageReference.from_uri(uri)
                self.log("querying", f"{image.host} for {image.repository}:{image.tag}")
                digests[uri] = self.registries.get_digest(image)
            if digests[uri] != old_digests.get(uri):
                changes.append(f"{uri} is {digests[uri]}")
        return digests

    def _resolve_wheels(
        self, module: Module, old_entry: LockEntry, upgrade: UpgradeOptions, changes: list[str]
    ) -> tuple[UrlsByArch, UrlsByArch, dict[str, list[str]]]:
        """Return the file URLs and the build requirements' URLs by architecture, and each package's dependents."""
        host_arch, old_wheels = platform.machine(), old_entry.wheels
        wheels = dict(old_wheels) if old_entry.inputs == self.lock.compute_inputs(module) else {}
        old_build_wheels = old_entry.build_wheels
        build_wheels = dict(old_build_wheels) if wheels else {}
        locked_projects = {
            name for urls in _merge_urls(wheels, build_wheels).values() for name in get_wheel_versions(urls)
        }
        needs_upgrade = upgrade.all_packages or locked_projects.intersection(upgrade.packages)
        needed_by = dict(old_entry.needed_by or {}) if wheels and not needs_upgrade else {}
        if host_arch in wheels and not needs_upgrade:
            return wheels, build_wheels, needed_by
        requested_arches = [arch for arch in dict.fromkeys((host_arch, *ARCHES)) if module.supports_arch(arch)]
        lockable_arches, image_arches = self._get_arches(module, requested_arches)
        for arch in lockable_arches:
            if arch in wheels and not needs_upgrade:
                continue
            preferred = {}
            if not upgrade.all_packages:
                known_urls = [
                    *old_build_wheels.get(arch, build_wheels.get(host_arch, [])),
                    *old_wheels.get(arch, wheels.get(host_arch, [])),
                ]
                known_versions = get_wheel_versions(known_urls)
                preferred = {name: version for name, version in known_versions.items() if name not in upgrade.packages}
            try:
                resolution, build_wheels[arch] = self._resolve_for_arch(module, arch, preferred)
            except UnavailableError as error:
                # A cell without `arch` skips the other architectures that lack its wheels.
                has_explicit_arches = module.build.cell.arches or len(requested_arches) < len(ARCHES)
                if arch == host_arch or arch in old_wheels or has_explicit_arches:
                    raise
                self.log("note", f"{module.name}: left out {arch}. {error}")
                continue
            wheels[arch] = resolution.urls
            for name, dependents in resolution.needed_by.items():
                needed_by[name] = sorted({*needed_by.get(name, []), *dependents})
            old_versions = get_wheel_versions(old_wheels.get(arch, []))
            if differences := describe_version_changes(old_versions, get_wheel_versions(wheels[arch])):
                changes.append(f"{arch}: {', '.join(differences).replace(' none ->', '')}")
        for arch in image_arches:
            if arch not in lockable_arches and (arch not in wheels or needs_upgrade):
                self.log("note", f"{module.name}: to lock its packages for {arch}, run this on such a machine too")
        return wheels, build_wheels, needed_by

    def _verify_locked_files(
        self,
        module: Module,
        old_entry: LockEntry,
        wheels: dict[str, list[str]],
        upgrade: UpgradeOptions,
        changes: list[str],
    ) -> None:
        """Compare `wheels` with the old entry and the indexes. Raise InputError for a changed or missing file."""
        if module.build.bundle and any("/t/****/" in url for urls in wheels.values() for url in urls):
            raise InputError("its index has a token in its path, which EasyBuild would install for all to read")
        inputs, keys = self.lock.compute_inputs(module), ("pip_index_url", "torch_index_url")
        # A different index may legitimately have a different file under the same name.
        has_index_changed = any(old_entry.inputs.get(key) != inputs.get(key) for key in keys)
        changes += changed_files.check_replaced_files(
            _merge_urls(old_entry.wheels, old_entry.build_wheels),
            wheels,
            None if has_index_changed else upgrade.packages,
        )
        layers = [layer.parameters for layer in (module, *module.dependencies) if lockfile.has_layer(layer)]
        index_urls = [layer.get("pip_index_url") or self.indexes.default_url for layer in layers]
        index_urls += filter(None, (layer.get("torch_index_url") for layer in layers))
        index_urls = list(dict.fromkeys(index_urls))
        errors = []
        try:
            for is_error, message in changed_files.check_against_indexes(wheels, index_urls, self.indexes):
                if is_error:
                    errors.append(message)
                else:
                    self.log("warning", f"{module.name}: {message}")
        except UnavailableError as error:
            self.log("warning", f"{module.name}: its locked files were not checked, because {error}")
        if errors:
            raise InputError("; ".join(errors))

    def _get_arches(self, module: Module, requested_arches: list[str]) -> tuple[list[str], list[str]]:
        """Return the architectures that this machine can lock, and those that the image has.

        Only this machine's variant of an image can be run. The other variants are assumed to have the same packages.
        """
        host_arch, image_uri = platform.machine(), self.lock.get_pinned_image_uri(module.base)
        resolvable_arches = (host_arch, *resolver.CROSS_RESOLVABLE_ARCHES)
        if module.base.build.bundle:
            lockable_arches = [arch for arch in requested_arches if arch in resolvable_arches]
            if module.dependencies:
                lockable_arches = [
                    arch for arch in lockable_arches if arch in self.lock.get_wheels(module.base) or arch == host_arch
                ]
            return lockable_arches, list(module.build.cell.arches) or lockable_arches
        uris = image_uri if isinstance(image_uri, dict) else dict.fromkeys(requested_arches, image_uri)
        if host_arch not in requested_arches:
            return [], requested_arches
        uri = uris[host_arch] or ""
        manifest_arches = {host_arch}
        if uri.startswith("docker://"):
            manifest_arches = self.registries.get_arches(ImageReference.from_uri(uri))
        image_arches = [arch for arch in requested_arches if arch in manifest_arches or uris[arch] != uris[host_arch]]
        if host_arch not in manifest_arches:
            return [], image_arches
        lockable_arches = [arch for arch in image_arches if uris[arch] == uris[host_arch] and arch in resolvable_arches]
        return lockable_arches, image_arches

    def _resolve_for_arch(
        self, module: Module, arch: str, preferred: dict[str, str]
    ) -> tuple[resolver.Resolution, list[str]]:
        """Return the resolution of the module's requirements, and the URLs of its build requirements."""
        for name in module.parameters.get("pip_env", {}).keys() & _PIP_SELECTION_VARIABLES:
            raise InputError(
                f"a lock cannot follow the {name} in its 'pip_env'. Use 'pip_index_url', 'torch_index_url' and "
                "'pip_requirements', or set 'lock_packages: false'"
            )
        layers = [dependency for dependency in module.dependencies if lockfile.has_layer(dependency)]
        dependency_files: list[LockedFile] = []
        for dependency in layers:
            if arch not in self.lock.get_wheels(dependency) or self.lock.describe_changed_inputs(dependency):
                raise UnavailableError(f"it depends on {dependency.name}, whose packages are not locked for {arch}")
            dependency_files += map(LockedFile.from_url, self.lock.get_wheels(dependency)[arch])
        bundle = module.base.build.bundle
        if module.dependencies:
            bundle = self._locked_bundles.get(module.base.name, bundle)
        if bundle:
            image = get_toolchain_contents(bundle, for_addon=bool(module.dependencies))
        else:
            image = self._inspect_base_image(module.base)
        self.log("resolving", f"{module.name} for Python {image.python} on {arch}")
        index_url, *dependency_index_urls = (
            layer.parameters.get("pip_index_url") or self.indexes.default_url for layer in (module, *layers)
        )
        torch_indexes = (layer.parameters.get("torch_index_url") for layer in (module, *layers))
        request = resolver.Request(
            requirements=requirements.parse_named_requirements(module.parameters["pip_requirements"]),
            image=image,
            arch=arch,
            index_url=index_url,
            torch_index_url=next(filter(None, torch_indexes), None),
            no_deps=bool(module.parameters.get("pip_no_deps")),
            dependency_versions={file.project: file.version for file in dependency_files},
            dependency_index_urls=dependency_index_urls,
            preferred_versions=preferred,
            is_native=bool(bundle),
            may_compile=not module.build.bundle,
            forced_sdists=module.parameters.get("pip_compile", []),
            dependency_sdists={file.project for file in dependency_files if file.is_sdist},
        )
        resolution = resolver.resolve_packages(request, self.indexes)
        if not module.parameters.get("pip_index_url"):
            self.indexes.check_extra_indexes(
                [LockedFile.from_url(url).project for url in resolution.urls], request.torch_index_url
            )
        if not resolution.sdists or module.build.bundle:
            return resolution, []
        name, version = module.build.cell.accelerator
        tools = " ".join(module.base.parameters.get("conda_tools", []))
        lacks_nvcc = name == "cuda" and not (image.has_nvcc or re.search(r"cuda-(nvcc|compiler|toolkit)", tools))
        extra_requirements = module.build.settings.get("pip_build_requirements", [])
        cuda = (version or "any") if lacks_nvcc else ""
        build_wheels = build_requirements.resolve_build_requirements(
            request, resolution, extra_requirements, cuda, self.indexes
        )
        resolution.urls = build_requirements.sort_for_building(resolution, extra_requirements)
        return resolution, build_wheels

    def _inspect_base_image(self, base: Module) -> ImageContents:
        parameters = base.parameters
        if image := self.lock.get_pinned_image_uri(base):
            parameters["image_uri"] = image
        if lockfile.list_unpinned_images(base) and not self.lock.get_entry(base).images:
            raise InputError(f"it depends on {base.name}, whose image is not locked")
        key = repr(
            [parameters.get(name) for name in ("image_uri", "sources", "checksums", "image_dirs", "image_python")]
        )
        if key not in self._contents_cache:
            self.log("inspecting", f"the image of {base.name}; eb first pulls it if the source cache lacks it")
            self._contents_cache[key] = inspect_image_contents(
                parameters, self.source_directory, self.registries.credentials_registry
            )
        return self._contents_cache[key]


def _merge_urls(wheels: UrlsByArch, build_wheels: UrlsByArch) -> UrlsByArch:
    return {arch: [*build_wheels.get(arch, []), *files] for arch, files in wheels.items()}
