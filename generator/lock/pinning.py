"""Derive the plan whose easyconfigs have the lock's digests and wheels."""

from __future__ import annotations

from dataclasses import replace

from ..errors import InputError
from ..planning import planned
from ..planning.build import Build
from ..planning.plan import Plan
from ..planning.planned import Module
from .lockfile import Lock, has_lockable_layer


def pin_plan(plan: Plan, lock: Lock) -> tuple[Plan, list[str]]:
    """Return a pinned copy of `plan`, and warnings. A build whose entry is out of date gets the status 'error'."""
    if not lock.entries:
        return plan, []
    warnings, replacements = [], []
    for module in planned.get_planned_modules(plan):
        if changed_inputs := lock.describe_changed_inputs(module):
            path = lock.entry_paths.get(module.name, lock.path)
            note = f"{path} is out of date, because its {changed_inputs} changed; run '{lock.update_command}'"
            pinned_build = replace(module.build, status="error", notes=[note])
        elif module.build.bundle:
            pinned_build = _pin_wheel_cell(module, lock)
        else:
            if lock.is_incomplete(module):
                warnings.append(f"the lock lacks the image or packages of {module.name}; run '{lock.update_command}'")
            pinned_build = _pin_parameters(module, lock)
        replacements.append((module.build, pinned_build))
    return plan.replace_builds(replacements), warnings


def _pin_wheel_cell(module: Module, lock: Lock) -> Build:
    entry = lock.get_entry(module)
    if not entry.wheels or not has_lockable_layer(module):
        return module.build
    build = replace(module.build)
    try:
        build.set_wheels(entry.wheels, entry.needed_by or {})
    except InputError as error:
        return replace(module.build, status="error", notes=[str(error)])
    return build


def _pin_parameters(module: Module, lock: Lock) -> Build:
    entry = lock.get_entry(module)
    groups = [dict(group) for group in module.build.parameters]
    for group in groups:
        if "image_uri" in group:
            group["image_uri"] = lock.get_pinned_image_uri(module)
        if "pip_requirements" in group and entry.wheels and has_lockable_layer(module):
            group["pip_wheels"] = entry.wheels
            if entry.build_wheels:
                group["pip_build_wheels"] = entry.build_wheels
    return replace(module.build, parameters=groups)
