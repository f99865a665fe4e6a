"""ebtorch completion: print a shell script that completes commands, options and paths."""

from __future__ import annotations

import argparse
import functools
from typing import Any

from ..errors import InputError, format_suggestion
from .common import add_command


def add_parser(subparsers: Any) -> None:
    run = functools.partial(print_completion_script, subparsers)
    parser = add_command(subparsers, "completion", run, "print a shell completion script")
    parser.add_argument("shell", metavar="SHELL", help="the shell, such as bash, zsh or tcsh")


def print_completion_script(subparsers: Any, arguments: argparse.Namespace) -> int:
    import shtab

    if arguments.shell not in shtab.SUPPORTED_SHELLS:
        hint = format_suggestion(arguments.shell, shtab.SUPPORTED_SHELLS)
        raise InputError(f"there is no completion for '{arguments.shell}'. {hint}")
    paths = {"FILE": shtab.FILE, "TREE": shtab.DIRECTORY, "DIR": shtab.DIRECTORY}
    for command in subparsers.choices.values():
        for action in command._actions:
            if action.metavar in paths:
                action.complete = paths[action.metavar]
    print(shtab.complete(arguments.root_parser, arguments.shell))
    return 0
