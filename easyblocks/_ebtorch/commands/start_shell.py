"""start-shell: open a shell in the container."""

from __future__ import annotations

import os
import sys

from .. import command_context

RAW = True


def run(arguments: list[str]) -> None:
    """Open a Bash shell in the container. Any arguments are passed to Bash."""
    # Without the user's start-up files, which are written for the host.
    options = ["--norc"]
    if not arguments:
        if sys.stdin.isatty():
            options.append("-i")
        os.environ["PS1"] = command_context.get_manifest().module.split("/")[0] + r" \w> "
        os.environ.pop("PROMPT_COMMAND", None)
    command_context.exec_command(["/bin/bash", *options, *arguments])
