"""ebtorch sbom: print a module's software bill of materials (SBOM)."""

from __future__ import annotations

import argparse
from typing import Any

from ..errors import InputError
from ..inventory import installed
from ..inventory.installations import Site
from .common import add_command, log_messages


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "sbom", run, "print the SBOM of a module and its dependencies, as CycloneDX")
    parser.add_argument("module", metavar="MODULE", help="a module name or installation directory")
    parser.add_argument("--revision", metavar="N", type=int, help="the revision to describe (default: the current one)")


def run(arguments: argparse.Namespace) -> int:
    # Its library takes longer to import than most commands take to run.
    from ..inventory.sbom import Sbom

    site = Site()
    target = installed.find_installation(site, arguments.module)
    if arguments.revision not in (None, *target.list_revisions()):
        available = ", ".join(str(number) for number in target.list_revisions() if number is not None) or "none"
        raise InputError(f"{target.module} has no revision {arguments.revision}. It has: {available}")
    sbom = Sbom(site, target, arguments.revision)
    print(sbom.format_json())
    log_messages("warning", [f"the SBOM is incomplete for {warning}" for warning in sbom.warnings])
    return 0
