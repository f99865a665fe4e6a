"""ebtorch revisions: list an installation's revisions, roll back to one, or delete the expired ones."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic._ebtorch.model.deletion import DeletionPolicy
from easybuild.easyblocks.generic.pytorchcontainer import MANIFEST_PATH, PRUNE_HINT, Revisions
from easybuild.tools.build_log import EasyBuildError

from ..errors import InputError
from ..inventory import formatting, installed, removal
from ..inventory.installations import Site
from ..inventory.installed import Installation
from .common import add_command, log_messages


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "revisions", run, "list, switch or prune the revisions of installed modules")
    parser.add_argument(
        "module", nargs="?", metavar="MODULE", help="a module name or installation directory (default: all)"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--switch", metavar="N", type=int, help="make revision N the current one (rollback)")
    action.add_argument("--prune", action="store_true", help="remove the revisions that have expired")
    parser.add_argument("--days", metavar="N", type=float, help="with --prune: overrides keep_revisions_days")
    parser.add_argument("--ignore-jobs", action="store_true", help="with --prune: delete now, even what a job may use")


def run(arguments: argparse.Namespace) -> int:
    if arguments.days is not None and not (arguments.prune and arguments.days >= 0):
        raise InputError(f"--days goes with --prune, and takes 0 or more (got {arguments.days:g})")
    if arguments.ignore_jobs and not arguments.prune:
        raise InputError("--ignore-jobs goes with --prune")
    if arguments.switch is not None and not arguments.module:
        raise InputError("--switch needs the name of a module")
    site = Site()
    installations = (
        [_find_installation(site, arguments.module)]
        if arguments.module
        else installed.list_installations(site).values()
    )
    directories = [installation.directory for installation in installations]
    if not directories:
        print(f"ebtorch has installed nothing in {site.software}.")
    policy = DeletionPolicy(os.environ, ignore_jobs=arguments.ignore_jobs)
    errors = []
    for directory in directories:
        try:
            print(_run_action(directory, arguments, policy), end="")
        except PermissionError as error:
            errors.append(f"{error.filename}: {error.strerror}. Run this as the user who installed the module")
        except EasyBuildError as error:
            errors.append(error.msg)
    log_messages("error", errors)
    if arguments.prune and not arguments.module:
        for module, status in removal.resume_removals(site, policy):
            outcome = f"{status}. {PRUNE_HINT}" if status else "was removed, and its installation is deleted"
            print(f"{module} {outcome}.")
    return 2 if errors else 0


def _find_installation(site: Site, name: str) -> Installation:
    """Find an installation by module name or directory. The directory may be outside the site."""
    for directory in site.software / name, Path(name):
        if os.path.isfile(directory / MANIFEST_PATH):
            if directory.resolve().parent.name == "revisions":
                raise InputError(f"{name} is one revision; give its installation, {directory.resolve().parents[1]}")
            return Installation(directory.resolve())
    return installed.find_installation(site, name)


def _run_action(directory: Path, arguments: argparse.Namespace, policy: DeletionPolicy) -> str:
    """Switch, prune or list the revisions in `directory`, and return the text to print."""
    store, installation = Revisions(directory), Installation(directory)
    module = installation.manifest.module if installation.manifest else installation.module
    if store.current is None:
        if installation.manifest:
            message = f"{module} has no revisions yet, because ebtorch 0.1.0 installed it. The next rebuild adds them"
        else:
            message = (
                f"{module} has been built once. A wheel cell gets revisions when an easystack of 'status' updates it"
            )
        if arguments.switch is not None:
            raise InputError(message)
        return f"{message}.\n"
    if arguments.switch is not None:
        store.switch(arguments.switch)
        if original := store.find_original_root():
            cause = f"{directory} is a copy of {original}, and its module file and commands still lead there"
            log_messages("warning", [f"{cause}, so its users will see no change. Rebuild it here with 'eb --rebuild'"])
        return f"{module} now uses revision {arguments.switch}. Running jobs keep theirs.\n"
    sizes = store.compute_sizes()
    if arguments.prune:
        notes: list[str] = []
        removed = store.prune(arguments.days, policy=policy, log=notes.append)
        lines = [f"{note}. {PRUNE_HINT}" for note in notes]
        if removed:
            freed = formatting.format_size(sum(sizes.values()) - sum(store.compute_sizes().values()))
            lines.insert(0, f"removed revision {', '.join(map(str, removed))} ({freed})")
        return "".join(f"{module}: {line}.\n" for line in lines or ["nothing has expired"])
    rows = [("  REVISION", "BUILT", "EBTORCH", "SIZE", "STATE")]
    for number, replaced_time in store.kept().items():
        built = formatting.format_age((store.get_directory(number) / MANIFEST_PATH).stat().st_mtime)
        state = "current" if replaced_time is None else f"replaced {formatting.format_age(replaced_time)}"
        rows.append(
            (f"  {number}", built, store.load_manifest(number).built_by, formatting.format_size(sizes[number]), state)
        )
    for number in store.list_pending_deletions():
        rows.append((f"  {number}", "", "", formatting.format_size(sizes[number]), "waits to be deleted"))
    return f"{module}\n{formatting.format_table(rows)}"
