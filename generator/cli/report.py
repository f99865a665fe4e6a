"""Format builds as JSON, as a table, as Markdown and as an explanation."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..easyconfigs.common import get_gpu_targets, get_source_checksums
from ..easyconfigs.rendering import render
from ..matrix.schema import FORMAT, TOOLS_SETTINGS
from ..matrix.settings import get_item_name
from ..planning.build import GENERATED_STATUSES, Build
from ..planning.plan import Plan


def _summarize_build(build: Build) -> dict[str, Any]:
    cell = build.cell
    return {
        "module": build.module,
        "files": [f"{name}.eb" for name in build.names],
        "kind": cell.kind,
        "group": cell.group,
        "pytorch": cell.pytorch,
        "toolchain": str(cell.toolchain),
        "accelerator": str(cell.accelerator),
        "python": cell.python,
        "arch": list(cell.arches),
        "patches": [patch.name for patch in build.patches],
        "status": build.status,
        "notes": build.notes,
        "place": str(cell.location),
        "default": build.is_default,
        "needs_lock": build.needs_lock,
        "unused_settings": build.settings.get("unused", []),
        "compiles": build.compiled_packages,
        "base": build.base.module if build.base else "",
        "needs": [dependency.module for dependency in build.needs],
    }


def format_json(builds: Sequence[Build]) -> str:
    return json.dumps({"format": FORMAT, "cells": [_summarize_build(build) for build in builds]}, indent=2) + "\n"


def format_table(builds: Sequence[Build]) -> str:
    rows = [("MODULE", "KIND", "STATUS", "NOTES")]
    for build in builds:
        notes = list(build.notes)
        if build.is_default:
            notes.insert(0, "the default version")
        if build.needs_lock:
            notes.append("not locked yet")
        if build.compiled_packages:
            notes.append(f"compiles {', '.join(build.compiled_packages)}")
        if build.status in GENERATED_STATUSES and (unused := build.settings.get("unused")):
            notes.append(f"has no use for {', '.join(unused)}")
        rows.append((build.module, build.cell.kind, build.status, "; ".join(notes)))
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return "".join("  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() + "\n" for row in rows)


def format_markdown(builds: Sequence[Build], description: str) -> str:
    """Format the generated builds. The column "Really installed" appears only if a cell has `installed`."""
    columns = ["Easyconfig", "Short name", "Made from", "Compilers in the image"]
    if any("installed" in build.settings for build in builds):
        columns.append("Really installed")
    groups: dict[str, list[list[str]]] = {}
    for build in builds:
        if build.status in GENERATED_STATUSES:
            short_name = build.short_name and f"`{build.short_name}.eb`"
            compilers = build.settings.get("compilers", "not known" if build.cell.kind == "container" else "")
            row = [
                f"`{build.name}.eb`" + (" (default)" if build.is_default else ""),
                short_name,
                _describe_origin(build),
                compilers,
                build.settings.get("installed", "no"),
            ]
            title = "add-ons" if build.base else build.cell.group or build.cell.kind
            groups.setdefault(title, []).append(row[: len(columns)])
    return render.render_template("catalogue.md", description=description, columns=columns, groups=groups)


def _describe_origin(build: Build) -> str:
    if build.cell.kind == "tools":
        return "ebtorch"
    if build.cell.kind == "source":
        return f"source, {len(build.patches)} patches"
    if build.bundle:
        return f"official wheels, on {build.cell.toolchain}"
    if build.base:
        packages = [*build.settings.get("pip_requirements", []), build.settings.get("pip_requirements_file")]
        return ", ".join(f"`{item}`" for item in packages if item) + "".join(
            f", on {needed.software}" for needed in build.needs
        )
    images = build.settings.get("image_uri") or build.settings["sources"][0]
    parts = []
    for image in images.values() if isinstance(images, dict) else [images]:
        name, pinned, _ = image.partition("@sha256:")
        parts.append(f"`{name}`" + (", pinned by digest" if pinned else ""))
    return " or ".join(parts) + (", with official wheels" if build.settings.get("wheels") else "")


def format_explanation(plan: Plan, build: Build) -> str:
    cell = build.cell
    chosen = {package.name: f"{package.stem} ({why})" for package, why in build.dependencies}
    settings, dependencies = [], []
    for key, item, origin in _iter_setting_origins(plan, build):
        if key.endswith("dependencies") and item in chosen:
            dependencies.append((chosen.pop(item), origin))
        else:
            settings.append((f"{key}: {item}", origin))
    module_dependencies = [(build.base.module, "its base")] if build.base else []
    module_dependencies += [
        (dependency.module, f"{cell.sections[0].key_locations['needs']}, needs") for dependency in build.needs
    ]
    if build.tools:
        module_dependencies.append((build.tools.module, "its profile"))
    sections = {
        "What has been checked": build.verifications,
        "Settings (a later value replaces an earlier one)": settings,
        "Settings that it has no use for": [
            (key, _explain_unused_setting(key)) for key in build.settings.get("unused", [])
        ],
        "Dependencies": module_dependencies + [(text, "the cell itself") for text in chosen.values()] + dependencies,
        **_build_package_sections(build),
        "Packages that it compiles": [(name, _describe_compile_targets(build)) for name in build.compiled_packages],
        "Also generated": [
            (companion.package.stem, f"derived from {companion.template_path}") for companion in build.derived_libraries
        ],
        "Patches, in order": [(patch.name, f"{patch.rule.location}, {patch.rule}") for patch in build.patches],
    }
    axes = {key: value for key, value in {**cell.get_axis_values(), "like": ", ".join(cell.like)}.items() if str(value)}
    return render.render_template("explain.txt", build=build, axes=axes, sections=sections)


def _explain_unused_setting(key: str) -> str:
    if key in TOOLS_SETTINGS:
        return "these need PyTorch-tools, which a plain bundle lacks, and a source build that has no profile"
    return "they are for other kinds of cell"


def _describe_compile_targets(build: Build) -> str:
    if build.cell.accelerator.name not in ("cuda", "rocm"):
        return "against its torch"
    targets = [target for group in get_gpu_targets(build.cell, build.settings).values() for target in group]
    return f"against its torch, for {', '.join(targets) or 'all GPUs that this torch is built for'}"


def _build_package_sections(build: Build) -> dict[str, list[tuple[str, str]]]:
    if build.needs_lock:
        return {"Python packages": [("run 'ebtorch lock' to choose them", "not known yet")]}
    if not build.bundle:
        return {}
    reasons = sorted(build.bundle.iter_package_origins(), key=lambda reason: reason[2])
    return {
        "Python packages that it brings": [(package, why) for is_bundled, package, why in reasons if is_bundled],
        "Python packages from its dependencies": [
            (package, why) for is_bundled, package, why in reasons if not is_bundled
        ],
    }


def _iter_setting_origins(plan: Plan, build: Build) -> Iterator[tuple[str, Any, str]]:
    """Yield the key, value and origin of each item that a settings layer contributes."""
    cell = build.cell
    layers = {
        id(layer.section): layer
        for arch in plan.resolver.get_arches(cell)
        for layer in plan.resolver.get_layers(cell, arch)
    }
    files = get_source_checksums(cell, build.settings)
    for layer in layers.values():
        for key, value in layer.section.items():
            if key == "ported" or (key not in build.settings and key not in ("profile", "without")):
                continue
            if key == "pip_env":
                items = list(value)  # the values are often tokens
            elif isinstance(value, dict):
                items = [f"{name} = {item}" for name, item in value.items() if key != "checksums" or name in files]
            else:
                items = [get_item_name(item) for item in value] if isinstance(value, list) else [value]
            yield from ((key, item, f"{layer.section.location}, {layer.origin}") for item in items)
