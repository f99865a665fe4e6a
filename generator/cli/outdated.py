"""ebtorch outdated: report moved tags, newer images and newer torch releases."""

from __future__ import annotations

import argparse
import dataclasses
import json
import textwrap
from typing import TYPE_CHECKING, Any

from ..importers.yaml_output import dump_yaml
from ..matrix.schema import FORMAT
from ..planning import planned
from .common import (
    DEFAULT_MATRIX,
    add_command,
    add_names_argument,
    add_plan_options,
    list_build_errors,
    load_unpinned_plan,
    log_messages,
    require_matrix,
)

if TYPE_CHECKING:
    from ..lock.newer_releases import UpdateReport

_MAX_SHOWN = 5


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "outdated", run, "show moved tags, newer images and newer torch releases")
    add_plan_options(parser, default=str(DEFAULT_MATRIX))
    add_names_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--check", action="store_true", help="exit with 1 if an update is available")


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that the other commands start without the network libraries.
    from ..lock.newer_releases import UpdateChecker
    from ..lock.registries import RegistryClient

    require_matrix(arguments)
    plan, lock = load_unpinned_plan(arguments)
    selected, modules = plan.select_builds(arguments.names), planned.get_planned_modules(plan)
    errors = list_build_errors(selected)
    selected_modules = {build.module for build in selected if build.cell.kind in ("container", "wheel")}
    checker = UpdateChecker(modules, lock, RegistryClient(plan), lambda text: log_messages("querying", [text]))
    reports = [checker.check_module(module) for module in modules if module.name in selected_modules]
    errors += [f"{report.module}: {error}" for report in reports for error in report.errors]
    updates = [report for report in reports if report.moved or report.newer_tags or report.newer_torch]
    if arguments.json:
        print(json.dumps({"format": FORMAT, "modules": list(map(dataclasses.asdict, reports))}, indent=2))
    elif updates:
        print(_format_reports(updates, lock.update_command), end="")
    else:
        print("Found nothing newer" + (", but some queries failed." if errors else "."))
    log_messages("error", errors)
    return 2 if errors else int(arguments.check and bool(updates))


def _format_reports(reports: list[UpdateReport], lock_command: str) -> str:
    lines = []
    for report in reports:
        lines.append(report.module)
        for move in report.moved:
            lines.append(f"  {move['image']} has moved from {move['was'][:19]} to {move['now'][:19]}. To follow it:")
            locked = move["pinned_in"] == "lock"
            lines.append(
                f"    {lock_command} --upgrade-images {report.module}"
                if locked
                else f"    image_uri: {move['image']}@{move['now']}"
            )
        tags = [uri.rpartition(":")[2] for uri in report.newer_tags]
        for label, items in ("Newer tags", tags), ("Newer torch", report.newer_torch):
            remainder = f", and {len(items) - _MAX_SHOWN} more" if len(items) > _MAX_SHOWN else ""
            if items:
                lines.append(f"  {label}: {', '.join(items[:_MAX_SHOWN])}{remainder}")
    # Modules of one family lead to the same newest image.
    keys = "pytorch", "toolchain", "accelerator", "python", "suffix"
    entries = {tuple(map(entry.get, keys)): entry for report in reports for entry in report.entries}
    if entries:
        lines += [
            "",
            "# To offer the newest, add these under 'builds':",
            textwrap.indent(dump_yaml([*entries.values()]), "  "),
        ]
    return "\n".join(lines).rstrip("\n") + "\n"
