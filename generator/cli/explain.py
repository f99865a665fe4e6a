"""ebtorch explain: show the origin of each setting, dependency and patch of a cell."""

from __future__ import annotations

import argparse
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.urls import redact_credentials

from . import report
from .common import add_command, add_plan_options, load_plan


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "explain", run, "show the origin of each setting, dependency and patch of a cell")
    add_plan_options(parser)
    parser.add_argument("name", metavar="NAME", help="a module or easyconfig name")


def run(arguments: argparse.Namespace) -> int:
    plan = load_plan(arguments)
    print(
        redact_credentials(
            "\n".join(report.format_explanation(plan, build) for build in plan.select_builds([arguments.name]))
        ),
        end="",
    )
    return 0
