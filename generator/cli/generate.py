"""ebtorch generate: write easyconfigs and patch lists."""

from __future__ import annotations

import argparse
import collections
from pathlib import Path
from typing import Any

from ..easyconfigs.writing import generated_files, transaction
from ..planning.build import GENERATED_STATUSES
from ..planning.names import get_name_candidates
from .common import (
    DEFAULT_MATRIX,
    add_command,
    add_names_argument,
    add_plan_options,
    list_unlocked_errors,
    load_plan,
    lock_output_directory,
    log_messages,
    require_matrix,
)


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "generate", run, "write easyconfigs and patch lists")
    add_plan_options(parser, default=str(DEFAULT_MATRIX))
    add_names_argument(parser)
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("easyconfigs"),
        help="the output directory (default: %(default)s)",
    )
    parser.add_argument("--check", action="store_true", help="write nothing; exit with 1 if a file would change")
    parser.add_argument("--diff", action="store_true", help="write nothing; show what would change")
    parser.add_argument("--easystack", metavar="FILE", type=Path, help="also write a file for eb --easystack")


def run(arguments: argparse.Namespace) -> int:
    require_matrix(arguments)
    if arguments.check or arguments.diff:
        return _generate_files(arguments)
    # The matrix is read under the lock too, so the last run to write has the newest one.
    with lock_output_directory(arguments.output):
        return _generate_files(arguments)


def _generate_files(arguments: argparse.Namespace) -> int:
    plan = load_plan(arguments)
    builds = plan.include_dependencies(plan.select_builds(arguments.names))
    generated = [build for build in builds if build.status in GENERATED_STATUSES]
    requested_names = {spelling for name in arguments.names for spelling in get_name_candidates(name)}
    requested_names -= {name.lower() for build in generated for name in build.names}
    errors, dropped = [], []
    for build in builds:
        message = f"{build.cell.location}: {build.name}: {' '.join(build.notes)}"
        if build.status == "error" or requested_names.intersection(map(str.lower, build.names)):
            errors.append(message)
        elif build.status == "dropped":
            dropped.append(message)
    if errors := errors + list_unlocked_errors(builds):
        log_messages("error", errors)
        return 2
    log_messages("dropped", dropped)

    changes = generated_files.compute_changes(
        generated, arguments.output, easystack=arguments.easystack, prune=not arguments.names
    )
    edited = [change for change in changes if change.new is None and not change.is_generated]
    log_messages(
        "warning", [f"{change.path} is no longer in the matrix; kept, because it was edited" for change in edited]
    )
    changes = [change for change in changes if change not in edited]
    if arguments.check or arguments.diff:
        for change in changes:
            by_hand = "" if change.is_generated else " (written or edited by hand)"
            print(change.format_diff() if arguments.diff else f"would {change.verb} {change.path}{by_hand}\n", end="")
        return int(arguments.check and bool(changes))

    transaction.apply_changes(generated_files.restrict_file_modes(plan.matrix.files, changes))
    counts = collections.Counter(change.verb for change in changes)
    summary = ", ".join(f"{count} {verb}d" for verb, count in counts.items()) or "none changed"
    print(f"Cells: {len(generated)} generated, {len(dropped)} dropped. Files for {arguments.output}: {summary}.")
    return 0
