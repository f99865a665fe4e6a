"""Run a command that needs the module's Python, which is 3.8 or later. libexec/python/tools.py calls this."""

from __future__ import annotations

import argparse
import sys

from . import command_context
from .main import load_command
from .model.errors import CommandError


def main(name: str, *arguments: str) -> None:
    """Parse `arguments` and run the command `name`. An expected error becomes a message and an exit status."""
    command = load_command(name)
    try:
        if getattr(command, "RAW", False):
            return command.run(list(arguments))
        parser = argparse.ArgumentParser(prog=name, description=command.run.__doc__)
        if hasattr(command, "add_arguments"):
            command.add_arguments(parser)
        command.run(**vars(parser.parse_args(arguments)))
    except CommandError as error:
        command_context.print_warning(str(error))
        sys.exit(error.status)
    except (OSError, UnicodeError) as error:
        command_context.print_warning(f"{name} stopped, and nothing is lost: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
