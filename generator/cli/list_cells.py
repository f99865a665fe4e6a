"""ebtorch list: show each cell and its status."""

from __future__ import annotations

import argparse
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.urls import redact_credentials

from . import report
from .common import add_command, add_names_argument, add_plan_options, load_plan


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "list", run, "show each cell and its status")
    add_plan_options(parser)
    add_names_argument(parser)
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print JSON")
    output_format.add_argument(
        "--markdown", action="store_true", help="print the generated cells as Markdown, for a site's documentation"
    )


def run(arguments: argparse.Namespace) -> int:
    plan = load_plan(arguments)
    builds = plan.select_builds(arguments.names)
    if arguments.markdown:
        text = report.format_markdown(builds, plan.matrix.description)
    else:
        text = report.format_json(builds) if arguments.json else report.format_table(builds)
    print(redact_credentials(text), end="")
    return 0
