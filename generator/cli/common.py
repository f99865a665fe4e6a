"""The options and messages that subcommands share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.urls import redact_credentials

from ..easyconfigs.writing import output_lock
from ..errors import InputError
from ..lock.lockfile import Lock
from ..lock.pinning import pin_plan
from ..lock.storage import load_locks
from ..matrix import loader
from ..planning import planned
from ..planning.build import Build
from ..planning.plan import Plan
from ..planning.upstream.robot import RobotPath, get_configured_paths

DEFAULT_MATRIX = loader.DEFAULT_MATRIX
_MAX_MESSAGES = 20


def add_command(
    subparsers: Any, name: str, run: Callable[[argparse.Namespace], int], help_text: str
) -> argparse.ArgumentParser:
    """Add a subcommand and return its parser. `run` takes the parsed arguments and returns the exit status."""
    # No abbreviations: a later option would break a script that used one.
    parser: argparse.ArgumentParser = subparsers.add_parser(
        name, help=help_text, description=help_text, allow_abbrev=False
    )
    parser.set_defaults(run=run)
    return parser


def add_plan_options(
    parser: argparse.ArgumentParser, default: str = f"{DEFAULT_MATRIX} if there is one, else 'shipped'"
) -> None:
    """Add the options that load_plan reads."""
    parser.add_argument("--matrix", metavar="FILE", help=f"a matrix file, or 'shipped' (default: {default})")
    add_robot_option(parser)


def add_robot_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--robot-paths", metavar="PATHS", help="easyconfig search paths, as for eb (default: EasyBuild's configuration)"
    )


def add_names_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="select only these cells; shell wildcards are allowed")


def log_messages(label: str, messages: Sequence[str]) -> None:
    """Print up to _MAX_MESSAGES messages to stderr, with credentials redacted."""
    for message in messages[:_MAX_MESSAGES]:
        print(f"ebtorch: {label}: {redact_credentials(message)}", file=sys.stderr)
    if len(messages) > _MAX_MESSAGES:
        print(f"ebtorch: {label}: and {len(messages) - _MAX_MESSAGES} more", file=sys.stderr)


def build_robot_path(arguments: argparse.Namespace) -> RobotPath:
    return RobotPath(get_configured_paths(arguments.robot_paths))


def get_matrix_path(arguments: argparse.Namespace) -> Path:
    name = arguments.matrix
    if name is None:
        name = DEFAULT_MATRIX if DEFAULT_MATRIX.exists() else "shipped"
    return loader.CATALOGUE if name == "shipped" else Path(name)


def require_matrix(arguments: argparse.Namespace) -> None:
    """Raise InputError if no matrix is given. The catalogue would give wrong results or remove a site's files."""
    if arguments.matrix is None and not DEFAULT_MATRIX.exists():
        raise InputError(f"there is no {DEFAULT_MATRIX} here; run 'ebtorch init', or give --matrix FILE or 'shipped'")


def load_plan(arguments: argparse.Namespace) -> Plan:
    """Return the plan of the matrix, pinned to its lock and to those of the files that it extends."""
    plan, warnings = pin_plan(*load_unpinned_plan(arguments))
    log_messages("warning", warnings)
    return plan


def load_unpinned_plan(arguments: argparse.Namespace, *, queries_indexes: bool = False) -> tuple[Plan, Lock]:
    """Return the plan with the matrix's own tags and requirements, and its lock.

    With `queries_indexes`, no wheel cell is dropped for lack of wheels, because the caller will check the indexes.
    """
    matrix = loader.load_matrix(get_matrix_path(arguments))
    stored = load_locks(matrix)
    plan = Plan(matrix, build_robot_path(arguments), None if queries_indexes else stored.entries)
    log_messages("warning", plan.get_warnings())
    return plan, Lock(stored, planned.get_planned_modules(plan))


def list_build_errors(builds: Sequence[Build]) -> list[str]:
    return [
        f"{build.cell.location}: {build.name}: {' '.join(build.notes)}" for build in builds if build.status == "error"
    ]


def list_unlocked_errors(builds: Sequence[Build]) -> list[str]:
    advice = "its wheels are not locked yet; run 'ebtorch lock'"
    return [f"{build.cell.location}: {build.name}: {advice}" for build in builds if build.needs_lock]


def lock_output_directory(directory: Path) -> AbstractContextManager[None]:
    return output_lock.lock_directory(directory, lambda message: log_messages("note", [message]))
