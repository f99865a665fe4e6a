"""ebtorch find: list the modules and revisions that contain a package."""

from __future__ import annotations

import argparse
import json
from typing import Any

from easybuild.tools.build_log import EasyBuildError

from ..errors import InputError
from ..inventory import formatting, installed
from ..inventory.installations import Site
from ..inventory.matching import PackageQuery
from ..matrix.schema import FORMAT
from .common import add_command, log_messages


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "find", run, "list the installed modules and revisions that contain a package")
    parser.add_argument(
        "requirement",
        metavar="REQUIREMENT",
        help="a package name with optional versions, such as 'torch<2.6' or libssl3",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a module contains it")


def run(arguments: argparse.Namespace) -> int:
    query, site = PackageQuery(arguments.requirement), Site()
    if not site.software.is_dir():
        raise InputError("there is no such directory, so nothing was searched; check EASYBUILD_PREFIX", site.software)
    installations = installed.list_installations(site)
    matches, incomplete, errors = list[dict[str, Any]](), [], []
    for module, installation in installations.items():
        for number, is_current in installation.list_revisions().items():
            location = {"module": module, "revision": number, "current": is_current}
            try:
                inventory = installation.read_inventory(number)
                if installation.is_native:
                    packages, warnings = installed.list_dependency_packages(site, installation, number)
                    inventory = {"packages": inventory["packages"] + packages, "gaps": inventory["gaps"] + warnings}
            except (EasyBuildError, OSError) as error:
                errors.append(f"{module}: {getattr(error, 'msg', error)}")
                inventory = {"packages": [], "gaps": ["it cannot be read"]}
            matches += [location | package for package in query.filter_packages(inventory["packages"])]
            incomplete += [location | {"reason": warning} for warning in inventory["gaps"]]
    if arguments.json:
        print(json.dumps({"format": FORMAT, "matches": matches, "incomplete": incomplete}, indent=2))
    elif matches:
        rows = [
            (
                match["module"],
                _format_revision(match),
                match["name"],
                match["version"],
                match["type"],
                _format_path(match),
            )
            for match in matches
        ]
        print(formatting.format_table([("MODULE", "REVISION", "PACKAGE", "VERSION", "TYPE", "PATH"), *rows]), end="")
    else:
        caveat = ", as far as their lists go" if incomplete else ""
        print(
            f"None of ebtorch's {len(installations)} modules in {site.software} holds {arguments.requirement}{caveat}."
        )
    log_messages("warning", [_format_scan_warning(warning) for warning in incomplete])
    log_messages("error", errors)
    return 2 if errors else int(arguments.check and bool(matches))


def _format_path(match: dict[str, Any]) -> str:
    return f"{match['path']} (from {match['from']})" if "from" in match else match.get("path", "")


def _format_revision(location: dict[str, Any]) -> str:
    state = "current" if location["current"] else "replaced"
    return state if location["revision"] is None else f"{location['revision']} ({state})"


def _format_scan_warning(warning: dict[str, Any]) -> str:
    if warning["current"]:
        return f"the list of {warning['module']} is incomplete, because {warning['reason']}"
    cause = warning["reason"].partition(". ")[0]
    return f"the list of {warning['module']}, replaced revision {warning['revision']}, is incomplete, because {cause}"
