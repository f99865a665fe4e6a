"""Describe a module and its dependencies as a CycloneDX SBOM."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType
from cyclonedx.output.json import JsonV1Dot5
from easybuild.easyblocks.generic._ebtorch.model.manifest import AddonManifest
from easybuild.easyblocks.generic._ebtorch.model.urls import get_repository
from packageurl import PackageURL

from .installations import Site
from .installed import Installation
from .module_files import ModuleFile, ModuleFiles


class Sbom:
    """The SBOM of revision `number` of `target`. `warnings` has a message for each part that is missing."""

    def __init__(self, site: Site, target: Installation, number: int | None) -> None:
        self._site, self._bom = site, Bom()
        self._components: dict[str, Component] = {}
        self.warnings: list[str] = []
        tool = Component(type=ComponentType.APPLICATION, name="ebtorch", version=metadata.version("ebtorch"))
        self._bom.metadata.tools.components.add(tool)
        top = self._bom.metadata.component = self._add_installation(target, number)
        self._bom.components = [component for component in self._components.values() if component is not top]
        self._bom.metadata.properties = [
            Property(name="ebtorch:incomplete", value=warning) for warning in self.warnings
        ]

    def format_json(self) -> str:
        # The newest format that the scanners of a long-lived system can be expected to read.
        return JsonV1Dot5(self._bom).output_as_string(indent=2)

    def _add_installation(self, installation: Installation, number: int | None = None) -> Component:
        if installation.module in self._components:
            return self._components[installation.module]
        store, inventory = installation.store, installation.read_inventory(number)
        number = store.current if store and number is None else number
        module = self._add_module(installation.module, {} if number is None else {"ebtorch:revision": str(number)})
        self.warnings += [f"{installation.module}: {warning}" for warning in inventory["gaps"]]
        parts = [self._add_package(package, inventory.get("system", {})) for package in inventory["packages"]]
        if "image" in inventory:
            parts += self._add_image(inventory["image"], inventory["system"])
        if store and not installation.is_native:
            manifest = store.load_manifest(number)
            if isinstance(manifest, AddonManifest):
                parts += [self._add_dependency(Path(directory)) for directory in (manifest.base, *manifest.needs)]
        elif file := installation.find_module_file(self._site, number):
            parts += self._add_loaded_modules(self._site.loadable_module_files, file)
        else:
            self.warnings.append(f"{installation.module}: it has no module file, so its dependencies are unknown")
        self._bom.register_dependency(module, parts)
        return module

    def _add_dependency(self, directory: Path) -> Component:
        dependency = Installation(directory)
        if dependency.store:
            return self._add_installation(dependency)
        self.warnings.append(f"{dependency.module}: it is gone from {directory}")
        return self._add_module(dependency.module)

    def _add_loaded_modules(self, index: ModuleFiles, file: ModuleFile) -> list[Component]:
        """Add the modules that `file` loads, recursively, with their Python packages. Return the direct ones."""
        modules = []
        for name in file.loads:
            is_new = name not in self._components
            modules.append(self._add_module(name))
            if not is_new:
                continue
            candidates = index.resolve_load(file, name)
            if len(candidates) != 1:
                self.warnings.append(
                    f"{name}: {'several module files have' if candidates else 'no module file has'} that name"
                )
                continue
            root = candidates[0].root
            packages = [
                self._add_package(package, {}) for package in (self._site.list_python_packages(root) if root else [])
            ]
            self._bom.register_dependency(
                self._components[name], [*packages, *self._add_loaded_modules(index, candidates[0])]
            )
        return modules

    def _add_module(self, module: str, properties: dict[str, str] | None = None) -> Component:
        name, _, version = module.rpartition("/")
        return self._add_component(module, properties or {}, type=ComponentType.APPLICATION, name=name, version=version)

    def _add_image(self, image: dict[str, str], system: dict[str, str]) -> list[Component]:
        digest = image.get("digest") or (f"sha256:{image['sha256']}" if "sha256" in image else None)
        hashes = [HashType(alg=HashAlgorithm.SHA_256, content=digest.partition(":")[2])] if digest else []
        scheme, _, location = image.get("uri", "").partition("://")
        if "digest" in image and scheme in ("docker", "oras"):
            name, _, tag = location.rpartition("/")[2].partition(":")
            qualifiers = {"repository_url": get_repository(image["uri"]), "tag": tag}
            purl = PackageURL("oci", name=name.lower(), version=digest, qualifiers=qualifiers)
        else:
            purl = PackageURL("generic", name=image["file"] or "image", qualifiers={"checksum": digest or ""})
        name = image.get("uri", purl.name)
        parts = [
            self._add_component(
                str(purl), {}, type=ComponentType.CONTAINER, name=name, version=digest, hashes=hashes, purl=purl
            )
        ]
        if system:
            # Scanners select a distribution's vulnerability database by this component.
            fields = {"name": system["name"], "version": system["version"] or None}
            parts.append(
                self._add_component(f"system:{system['name']}", {}, type=ComponentType.OPERATING_SYSTEM, **fields)
            )
        return parts

    def _add_package(self, package: dict[str, str], system: dict[str, str]) -> Component:
        purl = _build_purl(package, system)
        component = self._add_component(str(purl), {}, name=package["name"], version=package["version"], purl=purl)
        if "path" in package:
            component.properties.add(Property(name="ebtorch:path", value=package["path"]))
        return component

    def _add_component(self, key: str, properties: dict[str, str], **fields: Any) -> Component:
        if key not in self._components:
            property_list = [Property(name=name, value=value) for name, value in properties.items()]
            self._components[key] = Component(bom_ref=key, properties=property_list, **fields)
        return self._components[key]


def _build_purl(package: dict[str, str], system: dict[str, str]) -> PackageURL:
    kind, name, version = package["type"], package["name"], package["version"]
    if kind not in ("deb", "rpm"):
        qualifiers = {key: package.get(key, "") for key in ("build", "channel", "subdir")}
        return PackageURL(kind, name=name, version=version, qualifiers=qualifiers)
    # `upstream` is not in the specification. Grype needs it, since distributions issue advisories by source name.
    source = package.get("source_file") or "@".join(filter(None, map(package.get, ("source", "source_version"))))
    qualifiers = {"arch": package["arch"], "distro": "-".join(filter(None, system.values())), "upstream": source}
    if kind == "rpm":
        qualifiers["epoch"], _, version = version.rpartition(":")
    return PackageURL(kind, system["name"], name, version, qualifiers)
