"""ebtorch remove: uninstall a module, with its module files and symlinks."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.deletion import DeletionPolicy

from ..errors import InputError
from ..inventory import installed, removal
from ..inventory.installations import Site
from ..inventory.removal import Removal
from .common import add_command, log_messages


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "remove", run, "uninstall a module, with all of its revisions")
    parser.add_argument("module", metavar="MODULE", help="a module name or installation directory")
    parser.add_argument("--yes", action="store_true", help="do not prompt for confirmation")
    parser.add_argument("--ignore-jobs", action="store_true", help="delete it now, even if a job may use it")


def run(arguments: argparse.Namespace) -> int:
    site = Site()
    policy = DeletionPolicy(os.environ, ignore_jobs=arguments.ignore_jobs)
    directory = site.software / arguments.module
    if not directory.exists() and removal.get_trash_directory(directory).is_dir():
        if blocker := removal.empty_trash(directory, policy):
            _print_pending(arguments.module, f"was removed, and its installation {blocker}")
        else:
            print(f"Removed what an earlier run had left of {arguments.module}.")
        return 0
    target = installed.find_installation(site, arguments.module)
    plan = Removal.plan(site, target)
    symlink_targets = [target.directory.resolve()] if target.directory.is_symlink() else []
    print(f"{target.module} consists of:", *plan.files, target.directory, *symlink_targets, sep="\n  ", flush=True)
    log_messages("warning", plan.warnings)
    if not arguments.yes:
        if not _prompt_for_confirmation():
            print("Nothing was removed.")
            return 1
        if Removal.plan(site, target).files != plan.files:
            raise InputError(f"{target.module} has changed since the prompt; run this again")
    if status := plan.run_stages(policy):
        _print_pending(target.module, status)
    else:
        print(f"Removed {target.module}.")
    print("If your site keeps a cache of its modules, update it now.")
    return 0


def _print_pending(module: str, status: str) -> None:
    print(
        f"{module} {status}.\n"
        "To continue, run this or 'ebtorch revisions --prune' later. Add --ignore-jobs if you know that no job uses it."
    )


def _prompt_for_confirmation() -> bool:
    print("Remove all of this? [y/N] ", end="", flush=True)
    if not (answer := sys.stdin.readline()):
        print()
        raise InputError("there was no answer, so nothing was removed; in a script, give --yes")
    return answer.strip().lower() in ("y", "yes")
