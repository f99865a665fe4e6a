"""ebtorch lock: resolve tags to digests, and requirements to exact wheels."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from ..errors import InputError, format_suggestion
from ..lock.lockfile import Lock
from ..matrix import loader
from ..planning import planned
from ..planning.lock_entry import LockEntry
from ..planning.plan import Plan
from ..planning.versions.packages import get_wheel_versions
from .common import (
    DEFAULT_MATRIX,
    add_command,
    add_names_argument,
    add_plan_options,
    get_matrix_path,
    list_build_errors,
    load_unpinned_plan,
    lock_output_directory,
    log_messages,
)


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "lock", run, "pin images and packages in a lock file beside the matrix")
    add_plan_options(parser, default=str(DEFAULT_MATRIX))
    add_names_argument(parser)
    parser.add_argument("--check", action="store_true", help="use no network; exit with 1 if the lock is out of date")
    parser.add_argument("--upgrade", action="store_true", help="update image digests and upgrade all packages")
    parser.add_argument("--upgrade-images", action="store_true", help="update image digests, and keep package versions")
    parser.add_argument(
        "--upgrade-package", metavar="NAME", action="append", default=[], help="upgrade this package (may be repeated)"
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("easyconfigs"),
        help="the output directory of generate (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    path = get_matrix_path(arguments)
    if path == loader.CATALOGUE:
        raise InputError(
            "the catalogue cannot be locked; run 'ebtorch init', or write a matrix with 'extends: shipped'"
        )
    if arguments.check and (arguments.upgrade or arguments.upgrade_images or arguments.upgrade_package):
        raise InputError(
            "--check changes nothing, so it goes with no --upgrade; 'ebtorch outdated' finds newer releases"
        )
    with contextlib.nullcontext() if arguments.check else lock_output_directory(path.parent):
        plan, lock = load_unpinned_plan(arguments, queries_indexes=not arguments.check)
        if errors := list_build_errors(plan.select_builds(arguments.names)):
            log_messages("error", errors)
            return 2
        return _check_lock(plan, lock, arguments.names) if arguments.check else _update_lock(plan, lock, arguments)


def _check_lock(plan: Plan, lock: Lock, names: list[str]) -> int:
    modules = planned.get_planned_modules(plan)
    selected = {build.module for build in plan.include_dependencies(plan.select_builds(names))}
    problems = []
    for module in (module for module in modules if module.name in selected):
        if changed := lock.describe_changed_inputs(module):
            problems.append(f"{module.name}: its {changed} changed")
        elif lock.is_incomplete(module):
            problems.append(f"{module.name}: not locked")
    if not names:
        problems += [f"{name}: the matrix does not have it" for name in _list_orphaned_entries(lock, plan)]
    if problems:
        print(*problems, f"Run '{lock.update_command}' to bring {lock.path} up to date.", sep="\n")
    else:
        print("Everything that can be locked is locked.")
    return int(bool(problems))


def _list_orphaned_entries(lock: Lock, plan: Plan) -> list[str]:
    """Return the module names in the matrix's own lock that the matrix no longer has."""
    return sorted(lock.get_own_entries().keys() - {build.module for build in plan.builds})


def _update_lock(plan: Plan, lock: Lock, arguments: argparse.Namespace) -> int:
    # Imported here, so that the other commands start without the network libraries.
    from ..lock.entries import LockUpdater, UpgradeOptions
    from ..lock.registries import RegistryClient

    modules = planned.get_planned_modules(plan)
    selected = {build.module for build in plan.select_builds(arguments.names)}
    errors = []
    packages = {str(canonicalize_name(name)) for name in arguments.upgrade_package}
    entries = [lock.get_entry(module) for module in modules]
    url_lists = [files for entry in entries for files in (*entry.wheels.values(), *entry.build_wheels.values())]
    locked_projects = {name for files in url_lists for name in get_wheel_versions(files)}
    for name in packages - locked_projects:
        raise InputError(
            f"no module has a locked package called '{name}'. {format_suggestion(name, sorted(locked_projects))}",
            lock.path,
        )
    upgrade = UpgradeOptions(arguments.upgrade or arguments.upgrade_images, arguments.upgrade, packages)
    # An add-on needs its dependencies locked, and must be locked again when they change.
    dependencies = {
        dependency.name for module in modules if module.name in selected for dependency in module.dependencies
    }
    dependents = {
        module.name
        for module in modules
        if selected.intersection(dependency.name for dependency in module.dependencies)
    }
    related = dependencies | (dependents & lock.entries.keys())

    previous_content = lock.saved_content
    updater = LockUpdater(
        lock,
        arguments.output,
        lambda label, text: log_messages(label, [text]),
        lambda text: print(text, flush=True),
        RegistryClient(plan),
    )
    for module in modules:
        # PyTorch-tools has nothing to lock, and saving after it would write an empty lock file.
        if module.build.cell.kind != "tools" and (module.name in selected or module.name in related):
            try:
                updater.update_entry(module, upgrade if module.name in selected else UpgradeOptions())
            except InputError as error:
                base = module.base.build
                if base.needs_index_check and not base.cell.is_explicit and base.module not in lock.entries:
                    log_messages("note", [f"{module.name}: stays dropped. {error}"])
                else:
                    errors.append(f"{module.build.cell.location}: {module.name}: {error}")
            else:
                # Save now, because pulling the next image may take long.
                lock.save_if_changed()
    if not arguments.names:
        for name in _list_orphaned_entries(lock, plan):
            lock.set_entry(name, lock.inherited_entries.get(name, LockEntry()))
            lock.save_if_changed()
            print(f"{name}: removed, because the matrix does not have it")
    log_messages("error", errors)
    print(
        f"{lock.path} is unchanged."
        if lock.saved_content == previous_content
        else f"Wrote {lock.path}. Now run 'ebtorch generate'."
    )
    return 2 if errors else 0
