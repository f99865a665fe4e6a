"""The ebtorch command. Each subcommand is a module with a function `add_parser`."""

from __future__ import annotations

import argparse
import gc
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from ..errors import InputError

# In the order of --help.
_SUBCOMMANDS = (
    *("generate", "list_cells", "explain", "init", "import_files", "check_patches", "port"),
    *("status", "lock", "outdated", "revisions", "find", "sbom", "remove", "schema", "completion"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    That is 1 if --check finds work, a patch does not apply or the user declines, 2 for an error, and otherwise 0.
    """
    try:
        return _run_command(_build_parser().parse_args(argv))
    except ImportError as error:
        # The documented installation beside a site's EasyBuild omits most libraries.
        missing = " ".join(f"'{name}'" for name in _find_missing_libraries())
        advice = f"Add ebtorch's libraries with: pip install {missing}" if missing else "Install ebtorch again with pip"
        print(f"ebtorch: error: this command lacks a library ({error}). {advice}", file=sys.stderr)
        return 2


def _find_missing_libraries() -> list[str]:
    required = [line for line in metadata.requires("ebtorch") or [] if "extra" not in line]
    missing = [line for line in required if not any(metadata.distributions(name=re.split(r"[^\w.-]", line)[0]))]
    # A site's EasyBuild comes from its module.
    return [line for line in missing if not line.startswith("easybuild")]


def _run_command(arguments: argparse.Namespace) -> int:
    from easybuild.tools.build_log import EasyBuildError

    from .common import log_messages

    try:
        exit_status: int = arguments.run(arguments)
        sys.stdout.flush()
        return exit_status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except InputError as error:
        message = str(error)
    except EasyBuildError as error:
        message = error.msg
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    log_messages("error", [message])
    return 2


def program() -> int:
    """The console script. It suppresses most garbage collection, which takes a sixth of the run on a large plan."""
    gc.set_threshold(200_000)
    try:
        return main()
    finally:
        gc.freeze()


def _build_parser() -> argparse.ArgumentParser:
    from easybuild.easyblocks.generic._ebtorch import VERSION

    parser = argparse.ArgumentParser(prog="ebtorch", description="Generate PyTorch easyconfigs from one matrix.")
    parser.add_argument("--version", action="version", version=f"ebtorch {VERSION}")
    parser.set_defaults(root_parser=parser)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _SUBCOMMANDS:
        import_module(f".{name}", __name__).add_parser(subparsers)
    return parser
