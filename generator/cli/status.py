"""ebtorch status: compare the matrix with the installed modules."""

from __future__ import annotations

import argparse
import collections
import json
from pathlib import Path
from typing import Any

from ..easyconfigs.rendering import fingerprints
from ..easyconfigs.wheel_build import REVISIONS_EASYBLOCK
from ..easyconfigs.writing import generated_files, transaction
from ..errors import InputError
from ..importers.yaml_output import dump_yaml
from ..inventory import formatting, status, users_page
from ..inventory.installations import Site
from ..inventory.status import ModuleStatus
from ..matrix.schema import FORMAT
from ..planning import planned
from ..planning.build import Build
from .common import (
    DEFAULT_MATRIX,
    add_command,
    add_names_argument,
    add_plan_options,
    list_build_errors,
    list_unlocked_errors,
    load_plan,
    log_messages,
)


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "status", run, "show which modules are installed, missing, stale or orphaned")
    add_plan_options(parser)
    add_names_argument(parser)
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print JSON")
    output_format.add_argument(
        "--markdown", action="store_true", help="print a page for users about the installed modules"
    )
    parser.add_argument("--check", action="store_true", help="exit with 1 if a module is missing or stale")
    parser.add_argument(
        "--easystack", metavar="FILE", type=Path, help="write the easystack that brings the site up to date"
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("easyconfigs"),
        help="the output directory of generate (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.markdown:
        return _print_users_page(arguments)
    if not arguments.matrix and not DEFAULT_MATRIX.exists():
        advice = "Give your site's with --matrix"
        log_messages(
            "note", [f"this directory has no {DEFAULT_MATRIX}, so the shipped catalogue is the matrix. {advice}"]
        )
    plan = load_plan(arguments)
    selected = plan.include_dependencies(plan.select_builds(arguments.names))
    if errors := list_build_errors(selected) + list_unlocked_errors(selected):
        log_messages("error", errors)
        return 2
    site, modules = Site(), planned.get_planned_modules(plan)
    statuses = status.compute_statuses(modules, site, arguments.output)
    if arguments.names:
        selected_modules = {build.module for build in selected}
        statuses = [module_status for module_status in statuses if module_status.module in selected_modules]
    pending = [module_status for module_status in statuses if module_status.rebuild]
    if arguments.easystack:
        builds = {module.name: module.build for module in modules}
        _write_easystack([(builds[item.module], item) for item in pending], arguments.output, arguments.easystack)
    print(_format_json(statuses) if arguments.json else _format_table(statuses, site), end="")
    if arguments.easystack and not arguments.json:
        print(f"Now run: eb --easystack {arguments.easystack}" if pending else f"{arguments.easystack} is empty.")
    return int(arguments.check and bool(pending))


def _print_users_page(arguments: argparse.Namespace) -> int:
    if arguments.check or arguments.easystack:
        raise InputError("--markdown describes what is installed, and goes with neither --check nor --easystack")
    problems: list[str] = []
    print(users_page.render_users_page(Site(), arguments.names, problems), end="")
    log_messages("error", problems)
    return 2 if problems else 0


def _write_easystack(pending: list[tuple[Build, ModuleStatus]], directory: Path, path: Path) -> None:
    if outdated := generated_files.compute_changes(
        [build for build, _ in pending], directory, easystack=None, prune=False
    ):
        raise InputError(
            f"{outdated[0].path} is not what the matrix gives; run 'ebtorch generate' first, with this --output"
        )
    directory = generated_files.get_relative_path(directory)
    entries = []
    # Name each file with its directory. Otherwise eb prefers a file of that name in its working directory.
    for build, module_status in pending:
        options = {"robot": str(directory), "rebuild": True}
        if build.is_default:
            options["set-default-module"] = True
        if module_status.module_only:
            options["module-only"] = True
        # A plain PythonBundle would remove the module and its files first.
        if build.bundle and not build.tools and module_status.folder.is_dir():
            options["try-amend"] = f"easyblock={REVISIONS_EASYBLOCK}"
        entries.append({f"{directory / build.name}.eb": {"options": options}})
    transaction.apply_changes(
        list(transaction.compare_files({path: fingerprints.add_fingerprint(dump_yaml({"easyconfigs": entries}))}))
    )


def _format_json(statuses: list[ModuleStatus]) -> str:
    keys = "module", "state", "differences", "rebuild", "folder", "old_revisions_bytes"
    modules = [{key: getattr(module_status, key) for key in keys} for module_status in statuses]
    return json.dumps({"format": FORMAT, "modules": modules}, indent=2, default=str) + "\n"


def _format_table(statuses: list[ModuleStatus], site: Site) -> str:
    rows = [("MODULE", "STATE", "OLD REVISIONS", "WHAT DIFFERS")]
    for module_status in statuses:
        first, *rest = module_status.differences or [""]
        byte_count = module_status.old_revisions_bytes
        old_size = formatting.format_size(byte_count) if byte_count else ""
        rows.append((module_status.module, module_status.state, old_size, first))
        rows += [("", "", "", line) for line in rest]
    counts = collections.Counter(module_status.state for module_status in statuses)
    summary = f"In {site.software}: {', '.join(f'{count} {state}' for state, count in counts.items()) or 'nothing'}."
    if old_bytes := sum(module_status.old_revisions_bytes for module_status in statuses):
        old_size = formatting.format_size(old_bytes)
        summary += f" Old revisions take {old_size}; 'ebtorch revisions --prune' removes expired ones."
    return f"{formatting.format_table(rows)}{summary}\n"
