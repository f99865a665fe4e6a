"""Adapt a source build that is `like` an older one to its release's requirements, and list what is unverified."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.requirements import Requirement

from ..easyconfigs import source_build
from ..easyconfigs.common import get_source_checksums, get_tarball_name
from ..errors import InfeasibleCellError
from ..matrix.settings import Settings
from .build import Build
from .upstream import requirement_providers
from .upstream.dependencies import DependencyResolver, has_external_python
from .upstream.toolchains import Package
from .versions import tables

CHECKED, UNCHECKED = "checked", "not checked"
# Compile once, in the build step as with setup.py, so that `prebuildopts` keeps its meaning.
_PIP_BUILD_PARAMETERS = {
    "buildcmd": "%(python)s -m pip wheel --verbose --no-build-isolation --no-deps --no-index --wheel-dir=dist .",
    "install_src": "dist/*.whl",
}


def adapt_to_release(build: Build, resolver: DependencyResolver, python: str) -> None:
    """Update the build's settings, notes and status. Raise InfeasibleCellError if a mandatory module is missing."""
    settings = build.settings = dict(build.settings)
    row = tables.find_build_row(build.cell.pytorch) or {}
    ported = settings.get("ported", {})
    command = settings.get("parameters", {}).get("buildcmd") or "setup.py"
    if ported.get("build_system", row.get("build_system")) == "scikit-build-core" and "setup.py" in command:
        settings["parameters"] = {**settings.get("parameters", {}), **_PIP_BUILD_PARAMETERS}
        build.verifications.append(("it builds with scikit-build-core, so pip replaces setup.py", CHECKED))
    if not has_external_python(settings):
        missing = []
        for key, group in ("requires", "dependencies"), ("build_requires", "builddependencies"):
            for requirement in map(Requirement, ported.get(key) or row.get(key, "").split()):
                if not requirement.marker or requirement.marker.evaluate(_get_marker_environment(python)):
                    missing += _provide_requirement(build, resolver, requirement, group)
        _check_missing_requirements(build, missing)
    build.verifications += _iter_other_verifications(build, ported)
    build.verifications.sort(key=lambda pair: pair[1])
    build.notes.append(f"it is like {' and '.join(build.cell.like)}, and has never been compiled")
    tarball = get_tarball_name(build.cell.pytorch)
    if not get_source_checksums(build.cell, settings)[tarball]:
        build.notes.append(f"{tarball} has no checksum")
    if ported.get("failed"):
        build.notes.append(f"patches of the product that have failed and are left out: {len(ported['failed'])}")
    if build.status == "ok":
        build.status = "unverified"


def _get_marker_environment(python: str) -> dict[str, str]:
    return {"python_version": ".".join(python.split(".")[:2]), "python_full_version": python, "sys_platform": "linux"}


def _get_loaded_modules(build: Build, resolver: DependencyResolver, group: str) -> list[Package]:
    """Return the modules that are loaded at run time if `group` is 'dependencies', otherwise at build time."""
    names_by_group = source_build.get_dependency_names(build.cell, build.settings)
    names = names_by_group["dependencies"]
    if group != "dependencies":
        names = names_by_group["builddependencies"] + names
    # The build's pins may have changed since `resolver` was created.
    resolver = DependencyResolver(resolver.generation, resolver.cuda, build.cell.python, build.settings.get("pins", {}))
    return [resolver.resolve_dependency(name).package for name in names]


def _provide_requirement(build: Build, resolver: DependencyResolver, requirement: Requirement, group: str) -> list[str]:
    """Add a module that provides `requirement` to the setting `group`, unless one is loaded already.

    Return a description of the requirement if it is missing and mandatory, otherwise an empty list.
    """
    settings, generation = build.settings, resolver.generation
    provider = requirement_providers.find_provider(requirement, _get_loaded_modules(build, resolver, group), generation)
    if provider.module and (provider.is_compatible or provider.is_too_new):
        name = provider.module.name
        if provider.is_new:
            if name not in settings.get("dependencies", []):
                build_dependencies = settings.get("builddependencies", [])
                settings["builddependencies"] = [other for other in build_dependencies if other != name]
                settings[group] = [*settings.get(group, []), name]
            settings["pins"] = {**settings.get("pins", {}), name: provider.module.label}
        source = f"added {provider.module.stem}" if provider.is_new else provider.module.stem
        if provider.is_compatible:
            build.verifications.append((f"it needs {requirement}: {source}", CHECKED))
        else:
            build.verifications.append((f"whether {provider.version} will do for {requirement}: {source}", UNCHECKED))
            if group == "dependencies":
                build.notes.append(
                    f"it asks for {requirement} and gets {provider.version}, so 'pip check' needs a patch"
                )
        return []
    description = (
        f"{requirement}, of which {generation.toolchain} has {provider.version if provider.module else 'none'}"
    )
    # PyTorch lists build tools that a normal build never runs, and a patch may relax a run-time requirement.
    if group == "builddependencies" and (requirement.specifier or requirement.name == "scikit-build-core"):
        return [description]
    build.verifications.append((f"whether it can do without {description}", UNCHECKED))
    build.notes.append(f"it asks for {description}")
    return []


def _check_missing_requirements(build: Build, missing: list[str]) -> None:
    """Raise InfeasibleCellError if `missing` is not empty, unless `allow` has the key `requirements`."""
    if not missing:
        return
    message = f"PyTorch {build.cell.pytorch} is built with {'; and with '.join(missing)}"
    if not (reason := build.settings.get("allow", {}).get("requirements")):
        raise InfeasibleCellError(
            f"{message}. The robot path has no module that provides it. Add an easyconfig, take a newer toolchain, "
            "or add 'allow: {requirements: YOUR REASON}'."
        )
    build.status = "allowed"
    build.notes.append(f"{message}; allowed: {reason}")


def _iter_other_verifications(build: Build, ported: Settings) -> Iterator[tuple[str, str]]:
    """Yield (description, CHECKED or UNCHECKED) for the patches, the tests and the compilation."""
    if ported:
        applied = [patch.name for patch in build.patches if patch.name in ported.get("applied", [])]
        yield f"{len(applied)} of its {len(build.patches)} patches apply to the tree that it was ported to", CHECKED
        yield "which of its excluded tests exist in that tree", CHECKED
        if not ported.get("requires"):
            yield "what it needs to run, which could not be read from that tree", UNCHECKED
        for patch in build.patches:
            if patch.name not in applied:
                yield f"whether {patch.name} applies", UNCHECKED
        for name in ported.get("failed", []):
            yield f"whether it can do without {name}", UNCHECKED
    else:
        yield "its patches, its excluded tests and all that it needs; 'ebtorch port' tries them on a tree", UNCHECKED
    if has_external_python(build.settings):
        yield "what it needs of its external Python", UNCHECKED
    yield "whether it compiles, and passes its tests", UNCHECKED
