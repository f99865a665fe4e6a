"""Compare the matrix with the installed modules."""

from __future__ import annotations

import ast
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic._ebtorch import VERSION
from easybuild.easyblocks.generic._ebtorch.model import native_metadata
from easybuild.easyblocks.generic._ebtorch.model.manifest import (
    MANIFEST_PATH,
    AddonManifest,
    ContainerManifest,
    NativeManifest,
    load_container,
)
from easybuild.easyblocks.generic._ebtorch.model.urls import REDACTED, redact_credentials, strip_credentials
from easybuild.easyblocks.generic.pytorchcontainer import Revisions, read_manifest
from easybuild.tools.build_log import EasyBuildError
from packaging.version import Version

from ..easyconfigs.wheel_build import BY_ARCH, EVERY_ARCH, PLAIN_EASYBLOCK, REVISIONS_EASYBLOCK
from ..matrix.cells import TOOLS
from ..planning.planned import CONTENT_PARAMETER_PREFIXES, Module
from ..planning.versions.packages import describe_version_changes, get_wheel_versions
from .installations import Site
from .installed import is_generated


@dataclass
class ModuleStatus:
    module: str
    state: str  # installed, missing, stale or orphaned
    folder: Path  # named after its key in `status --json`
    differences: list[str] = field(default_factory=list)
    rebuild: bool = False  # it belongs in the easystack
    old_revisions_bytes: int = 0
    content_changes: bool = False
    module_only: bool = False  # a new module file is all that it needs


def compute_statuses(modules: Sequence[Module], site: Site, easyconfigs: Path) -> list[ModuleStatus]:
    """Return the status of each module in installation order, followed by the orphaned ones."""
    statuses: dict[str, ModuleStatus] = {}
    for module in modules:
        if not module.supports_arch(platform.machine()):
            continue
        status = statuses[module.name] = _compute_status(module, site, easyconfigs)
        changing = [
            dependency.name
            for dependency in module.dependencies
            if dependency.name in statuses and statuses[dependency.name].content_changes
        ]
        if changing and not status.rebuild:
            status.rebuild = True
            status.differences = [f"needs a rebuild after {changing[0]}, whose image or packages will change"]
    source_builds = {f"PyTorch/{path.name}": path for path in site.software.glob("PyTorch/*")}
    installations = site.find_installations()
    for name, directory in sorted({**source_builds, **installations}.items()):
        if name not in statuses and (name in installations or is_generated(directory)):
            statuses[name] = ModuleStatus(name, "orphaned", directory, ["the matrix does not have it"])
    for status in statuses.values():
        if status.module in installations:
            store = Revisions(status.folder)
            status.old_revisions_bytes = sum((store.compute_sizes() | {store.current or 0: 0}).values())
    return list(statuses.values())


def _compute_status(module: Module, site: Site, easyconfigs: Path) -> ModuleStatus:
    directory = site.software / module.name

    def create_rebuild_status(state: str, *differences: str, content_changes: bool = True) -> ModuleStatus:
        return ModuleStatus(
            module.name, state, directory, list(differences), rebuild=True, content_changes=content_changes
        )

    try:
        installed = Revisions(directory).read_easyconfig()
        has_manifest = (directory / MANIFEST_PATH).exists()
        if installed is None and has_manifest:
            return create_rebuild_status("stale", "its easyconfig is gone")
        if installed is None:
            return create_rebuild_status("missing")
        manifest = Revisions(directory).load_manifest() if has_manifest else None
        changed = _diff_parameters(installed, module.build.content.decode(), manifest)
        differences = [_describe_difference(key, *values) for key, values in changed.items()]
        files = []
        if manifest:
            files = [input_file.name for input_file in manifest.inputs if input_file.has_changed(str(easyconfigs))]
            differences += [*(f"{name} has changed" for name in files), *_find_outdated_parts(manifest)]
    except (EasyBuildError, OSError, SyntaxError, ValueError) as error:
        return create_rebuild_status("stale", strip_credentials(f"it cannot be read: {getattr(error, 'msg', error)}"))
    content_changes = bool(files) or any(key.startswith(CONTENT_PARAMETER_PREFIXES) for key in changed)
    if site.lacks_module_file(module.name):
        return create_rebuild_status(
            "missing", "it has a directory, but no module file", *differences, content_changes=content_changes
        )
    if differences:
        status = create_rebuild_status("stale", *differences, content_changes=content_changes)
        # Without revisions, a rebuild for these would take the files away from running jobs.
        status.module_only = not manifest and _affects_only_module_file(changed)
        return status
    return ModuleStatus(module.name, "installed", directory)


def _affects_only_module_file(changed: dict[str, tuple[Any, Any]]) -> bool:
    old, new = (
        [dependency for dependency in dependencies or [] if dependency[0] != TOOLS]
        for dependencies in changed.get("dependencies", ([], []))
    )
    return changed.keys() <= {"modloadmsg", "dependencies"} and old == new


def _find_outdated_parts(manifest: ContainerManifest | AddonManifest | NativeManifest) -> list[str]:
    """Return the differences that a change of the base or a newer ebtorch has caused."""
    differences = []
    if isinstance(manifest, NativeManifest) and not manifest.has_launcher:
        return _find_native_differences(manifest)
    if isinstance(manifest, AddonManifest):
        base_build = read_manifest(load_container, Path(manifest.base)).build
        if base_build != manifest.build:
            differences.append(f"built for {manifest.build}, but its base now has {base_build}")
    if Version(manifest.built_by) < Version(VERSION):
        component = "module file" if isinstance(manifest, AddonManifest) else "launcher"
        differences.append(
            f"it has the older {component} of ebtorch {manifest.built_by}; a rebuild brings the fixes of {VERSION}"
        )
    return differences


def _find_native_differences(manifest: NativeManifest) -> list[str]:
    """A wheel cell or an add-on holds none of ebtorch's code, so most releases need no rebuild of it."""
    metadata = native_metadata.read_metadata(manifest.revision)
    if not metadata and Version(manifest.built_by) < Version("0.5.0"):
        return [f"it has the older module file of ebtorch {manifest.built_by}; a rebuild brings the fixes of {VERSION}"]
    base_build_id = native_metadata.read_build_id(f"{manifest.base}/current") if manifest.base else ""
    if metadata and metadata.build_id and base_build_id not in ("", metadata.build_id):
        return [f"built for {metadata.build_id}, but its base now has {base_build_id}"]
    return []


def _diff_parameters(
    installed: str, expected: str, manifest: ContainerManifest | AddonManifest | NativeManifest | None
) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each parameter that differs. A changed password is no difference."""
    if strip_credentials(installed) == strip_credentials(expected):
        return {}
    old, new = map(_parse_parameters, (installed, expected))
    # An easystack has updated this plain bundle.
    if (old.get("easyblock"), new.get("easyblock")) == (REVISIONS_EASYBLOCK, PLAIN_EASYBLOCK):
        old["easyblock"] = PLAIN_EASYBLOCK
    # The installed easyconfig has its tokens redacted. Those for pip are credentials; the others reach programs.
    if "pip_env" in new:
        new["pip_env"] = redact_credentials(new["pip_env"])
    if isinstance(manifest, ContainerManifest):
        for key in old.keys() & {"container_env", "multinode_env"}:
            stored_env = getattr(manifest.options, key)
            old[key] = {name: stored_env.get(name) if value == REDACTED else value for name, value in old[key].items()}
    return {key: (old.get(key), new.get(key)) for key in {**new, **old} if old.get(key) != new.get(key)}


def _parse_parameters(text: str) -> dict[str, Any]:
    """Parse an easyconfig as data. EasyBuild's parser would execute it, and take several times as long."""
    assignments = (node for node in ast.parse(text).body if isinstance(node, ast.Assign))
    values = {ast.unparse(node.targets[0]): _evaluate_node(node.value) for node in assignments}
    for key in "image_uri", "pip_wheels", "pip_build_wheels":
        if isinstance(values.get(key), dict):
            values[key] = values[key].get(platform.machine())
    if isinstance(values.get(BY_ARCH), dict):
        values["exts_list"] = [*values.pop(EVERY_ARCH, []), *values.pop(BY_ARCH).get(platform.machine(), [])]
    return values


def _evaluate_node(node: Any) -> Any:
    if isinstance(node, ast.Dict):
        return {str(key and _evaluate_node(key)): _evaluate_node(item) for key, item in zip(node.keys, node.values)}
    if isinstance(node, (ast.List, ast.Tuple)):
        return list(map(_evaluate_node, node.elts))
    value = node.value if isinstance(node, ast.Constant) else ast.unparse(node)
    return strip_credentials(value) if isinstance(value, str) else value


def _describe_difference(key: str, old: Any, new: Any) -> str:
    if key == "pip_build_wheels":
        return "build " + _describe_packages(get_wheel_versions(old or []), get_wheel_versions(new or []))
    if key == "pip_wheels":
        if old is None or new is None:
            return f"its packages are {'no longer' if new is None else 'now'} locked"
        return _describe_packages(get_wheel_versions(old), get_wheel_versions(new))
    if key == "exts_list" and not isinstance(old, str) and not isinstance(new, str):
        return _describe_packages(*({item[0]: item[1] for item in items or []} for items in (old, new)))
    # Show only the names, because environment variables often hold tokens.
    if isinstance(old or new, dict) and isinstance(new or old, dict):
        names = [name for name in {**(old or {}), **(new or {})} if (old or {}).get(name) != (new or {}).get(name)]
        return f"{key} differs in {', '.join(map(str, names))}"
    if isinstance(old or new, list) and isinstance(new or old, list):
        parts = [f"+{item}" for item in new or [] if item not in (old or [])]
        parts += [f"-{item}" for item in old or [] if item not in (new or [])]
        return f"{key}: {', '.join(parts) or 'another order'}"
    return f"{key}: {'unset' if old is None else repr(old)} -> {'unset' if new is None else repr(new)}"


def _describe_packages(before: dict[str, str], after: dict[str, str]) -> str:
    return "packages: " + (", ".join(describe_version_changes(before, after)) or "other files of the same versions")
