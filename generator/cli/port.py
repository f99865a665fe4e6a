"""ebtorch port: print the matrix entry that ports a source build to another release."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

from ..easyconfigs.rendering import render
from ..errors import InputError
from ..importers.yaml_output import dump_yaml
from ..matrix import schema, yamlfile
from ..matrix.loader import is_shipped
from ..patches import ported_patches
from ..patches.ported_entry import Port
from ..patches.tree import SourceTree
from ..planning.build import GENERATED_STATUSES
from .common import add_command, add_plan_options, load_unpinned_plan, log_messages


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "port", run, "print the entry that ports a source build to another release")
    add_plan_options(parser)
    parser.add_argument(
        "--source", metavar="TREE", type=Path, required=True, help="an unpacked PyTorch source tree; it is not modified"
    )
    parser.add_argument(
        "--toolchain", metavar="NAME/VERSION", help="the new cell's toolchain (default: the old cell's)"
    )
    parser.add_argument("name", metavar="NAME", help="the source cell to start from")


def run(arguments: argparse.Namespace) -> int:
    tree = SourceTree(arguments.source)
    plan, _ = load_unpinned_plan(arguments)
    old_build, *others = plan.select_builds([arguments.name])
    if others:
        raise InputError(f"'{arguments.name}' names {len(others) + 1} cells; name one, such as {old_build.module}")
    if old_build.cell.kind != "source":
        raise InputError(f"{old_build.module} is no source build; 'ebtorch list --matrix shipped' shows some")
    if old_build.status not in GENERATED_STATUSES:
        raise InputError(
            f"{old_build.module} cannot be generated itself: {' '.join(old_build.notes)}", old_build.cell.location
        )
    if tree.version == old_build.cell.pytorch:
        raise InputError(
            f"this is the source of {old_build.module} itself; 'ebtorch check-patches' tries its list", tree.path
        )
    if arguments.toolchain and not re.fullmatch(r"[A-Za-z][\w-]*/\d[\w.-]*", arguments.toolchain):
        raise InputError(f"--toolchain takes a name such as foss/2025b, and not {arguments.toolchain!r}")
    result = Port(plan, old_build, tree, arguments.toolchain)
    new_build = result.build
    print(
        render.render_template("port.txt", port=result, tree=tree.path, groups=_group_outcomes(result)),
        end="",
        file=sys.stderr,
    )
    log_messages("warning", result.warnings)
    if new_build.status not in GENERATED_STATUSES:
        if result.outcomes:
            print(
                f"This entry is a start, to be changed as the error says:\n{dump_yaml([result.entry])}", file=sys.stderr
            )
        raise InputError(f"{new_build.module} cannot be built: {' '.join(new_build.notes)}")
    for other in plan.builds:
        if other.name == new_build.name and other.status != "excluded":
            raise InputError(
                f"the matrix has {new_build.module} already; take it out, and run this again", other.cell.location
            )
    if plan.patch_rules.is_written_for(tree.version):
        log_messages(
            "note", [f"the rules have a list for {tree.version}, which an entry without 'like' and 'ported' gets"]
        )
    print(f"{new_build.module} is {new_build.status}: {'; '.join(new_build.notes)}.", file=sys.stderr)
    print(_format_for_appending(dump_yaml([result.entry]), plan.matrix.path), end="")
    return 0


def _format_for_appending(entry: str, path: Path) -> str:
    """Indent `entry` so that it can be appended to the matrix, even if that lacks its final newline."""
    default_text, content = "\n" + textwrap.indent(entry, "  "), path.read_bytes()
    if is_shipped(path):
        return default_text
    for text in default_text, f"\n{entry}", "\n" + textwrap.indent(entry, "    "), f"\nbuilds:{default_text}":
        with contextlib.suppress(InputError):
            schema.MATRIX.parse_node(yamlfile.parse_document(content + text.encode(), path), path.name)
            return text
    log_messages("warning", [f"the entry cannot be appended to {path}; paste it under 'builds'"])
    return default_text


def _group_outcomes(result: Port) -> dict[str, list[ported_patches.Outcome]]:
    """Group the patches by outcome, with the most urgent group first."""

    def select_outcomes(status: str) -> list[ported_patches.Outcome]:
        return [outcome for outcome in result.outcomes if outcome.status == status]

    failed = select_outcomes(ported_patches.FAILED)
    product_patches = [outcome for outcome in failed if outcome.touches_product]
    test_patches = [outcome for outcome in failed if not outcome.touches_product]
    return {
        "Failed patches of the product, left out until you port them": product_patches,
        "Failed patches that touch only tests, left out": test_patches,
        "Patches that cannot be tried on this tree, and stay in the list": select_outcomes(ported_patches.UNTRIED),
        "Dropped patches": select_outcomes(ported_patches.DROPPED),
        "Kept patches": select_outcomes(ported_patches.KEPT),
    }
