"""Compare the entries of a lock with the planned modules, and save them. Nothing here needs a network."""

from __future__ import annotations

import hashlib
import json
from difflib import SequenceMatcher
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.urls import strip_credentials

from ..easyconfigs import requirements
from ..easyconfigs.writing import transaction
from ..errors import InputError
from ..planning.lock_entry import LockEntry
from ..planning.planned import Module
from .storage import StoredLocks, serialize_lock

_INPUT_PARAMETERS = (
    "image_python",
    "pip_requirements",
    "pip_index_url",
    "torch_index_url",
    "pip_no_deps",
    "glibc",
    "pip_compile",
)
# With any of these, the packages do not come from an index.
_NON_INDEX_PARAMETERS = ("conda_env", "pip_requirements_file", "pip_wheel_dir", "pip_wheels")


class Lock:
    """The lock entries of a matrix, including those that it inherits from the files that it extends.

    Only entries that differ from the inherited ones are saved, so the others keep following their own lock files.
    """

    def __init__(self, stored: StoredLocks, modules: list[Module]) -> None:
        self.path = stored.path
        self.update_command = stored.update_command
        self.saved_content = stored.content
        self.entry_paths = stored.entry_paths
        self.inherited_entries = dict(stored.inherited_entries)
        self.entries = dict(stored.entries)
        for module in modules:
            if module.name not in self.inherited_entries and not (entry := self._find_renamed_entry(module)).is_empty:
                self.inherited_entries[module.name] = entry
                self.entries.setdefault(module.name, entry)

    def get_entry(self, module: Module) -> LockEntry:
        """Return the module's entry, which is empty if the module is not locked."""
        return self.entries.get(module.name, LockEntry())

    def set_entry(self, module_name: str, entry: LockEntry) -> None:
        if entry.is_empty:
            self.entries.pop(module_name, None)
        else:
            self.entries[module_name] = entry

    def _find_renamed_entry(self, module: Module) -> LockEntry:
        """Return the inherited entry with the same image and inputs, for a cell whose suffix the matrix has changed."""
        unpinned_uris = set(list_unpinned_images(module))
        names = [name for name, entry in self.inherited_entries.items() if entry.images.keys() == unpinned_uris]
        inputs = self.compute_inputs(module) if names and has_lockable_layer(module) else {}
        for name in sorted(names, key=lambda name: -SequenceMatcher(None, name, module.name).ratio()):
            entry = self.inherited_entries[name]
            if inputs and unpinned_uris:
                inputs["image"] = _pin_image_uri(module, entry.images)
            if entry.inputs == inputs:
                return entry
        return LockEntry()

    def get_own_entries(self) -> dict[str, LockEntry]:
        """Return the entries that differ from the inherited ones. An empty entry cancels an inherited one."""
        entries = {name: self.entries.get(name, LockEntry()) for name in {*self.entries, *self.inherited_entries}}
        return {
            name: entry for name, entry in entries.items() if entry != self.inherited_entries.get(name, LockEntry())
        }

    def save_if_changed(self) -> None:
        content = serialize_lock(self.get_own_entries())
        if content != self.saved_content:
            transaction.apply_changes([transaction.Change(self.path, self.saved_content, content)])
            self.saved_content = content

    def get_pinned_image_uri(self, module: Module) -> Any:
        """Return the module's image_uri (a string, a dict by architecture, or None) with the locked digests."""
        return _pin_image_uri(module, self.get_entry(module).images)

    def get_wheels(self, module: Module) -> dict[str, list[str]]:
        return self.get_entry(module).wheels if has_layer(module) else {}

    def compute_inputs(self, module: Module) -> dict[str, Any]:
        """Return everything that the module's wheels are resolved from, without credentials."""
        parameters, base = module.parameters, module.base.parameters
        inputs = {key: parameters[key] for key in _INPUT_PARAMETERS if parameters.get(key)}
        if build_requirements := module.build.settings.get("pip_build_requirements"):
            inputs["pip_build_requirements"] = build_requirements
        # The patches' checksums follow those of the sources.
        sources = base.get("sources", [])
        if bundle := module.base.build.bundle:
            inputs["modules"] = sorted(package.stem for package, _ in (*bundle.required, *bundle.optional))
        else:
            checksums = base.get("checksums", [])[: len(sources)]
            inputs["image"] = self.get_pinned_image_uri(module.base) or [*sources, *checksums]
        dependency_wheels = [self.get_wheels(dependency) for dependency in filter(has_layer, module.dependencies)]
        if dependency_wheels:
            serialized = json.dumps(dependency_wheels, sort_keys=True)
            inputs["modules below"] = hashlib.sha256(serialized.encode()).hexdigest()[:16]
        if module.build.cell.arches:
            inputs["arch"] = sorted(module.build.cell.arches)
        redacted: dict[str, Any] = json.loads(strip_credentials(json.dumps(inputs)))
        return redacted

    def describe_changed_inputs(self, module: Module) -> str:
        """Return the names of the inputs that have changed since the module was locked, or ''."""
        entry = self.get_entry(module)
        if entry.images and not entry.images.keys() >= set(list_unpinned_images(module)):
            return "image_uri"
        if not entry.inputs or not has_layer(module) or _has_opted_out(module):
            return ""
        if find_blocking_reason(module):
            return "package source"
        locked_inputs, current_inputs = entry.inputs, self.compute_inputs(module)
        keys = {**current_inputs, **locked_inputs}
        return " and ".join(key for key in keys if locked_inputs.get(key) != current_inputs.get(key))

    def is_incomplete(self, module: Module) -> bool:
        """Return whether the module has an image tag or lockable packages that its entry lacks."""
        entry = self.get_entry(module)
        if list_unpinned_images(module) and not entry.images:
            return True
        return has_lockable_layer(module) and not entry.wheels


def _pin_image_uri(module: Module, digests: dict[str, str]) -> Any:
    def append_digest(uri: Any) -> Any:
        return f"{uri}@{digests[uri]}" if uri in digests else uri

    image_uri = module.parameters.get("image_uri")
    if isinstance(image_uri, dict):
        return {arch: append_digest(uri) for arch, uri in image_uri.items()}
    return append_digest(image_uri)


def list_registry_images(module: Module) -> list[str]:
    image_uri = module.parameters.get("image_uri") or {}
    uris = dict.fromkeys(image_uri.values() if isinstance(image_uri, dict) else [image_uri])
    return [uri for uri in uris if uri.startswith(("docker://", "oras://"))]


def list_unpinned_images(module: Module) -> list[str]:
    """Return the module's registry URIs that have no digest."""
    return [uri for uri in list_registry_images(module) if "@sha256:" not in uri]


def has_layer(module: Module) -> bool:
    parameters = module.parameters
    return any(parameters.get(key) for key in ("pip_requirements", "pip_requirements_file", "conda_env"))


def has_lockable_layer(module: Module) -> bool:
    return has_layer(module) and not find_blocking_reason(module)


def _has_opted_out(module: Module) -> bool:
    return not module.build.settings.get("lock_packages", True) or bool(module.parameters.get("pip_wheels"))


def find_blocking_reason(module: Module) -> str:
    """Return the reason why the module's packages cannot be locked, or ''."""
    parameters = module.parameters
    if not module.build.settings.get("lock_packages", True):
        return "it has 'lock_packages: false'"
    if key := next((key for key in _NON_INDEX_PARAMETERS if parameters.get(key)), None):
        return f"it has '{key}'"
    if any(parameters.get(key, "").startswith(("file:", "/")) for key in ("pip_index_url", "torch_index_url")):
        return "its index is a directory"
    for line in parameters.get("pip_requirements", []):
        try:
            requirements.parse_named_requirements([line])
        except InputError as error:
            return str(error)
    for dependency in filter(has_layer, module.dependencies):
        if find_blocking_reason(dependency):
            return f"those of {dependency.name} are not"
    return ""
