"""The installation and the host, as seen by a command that runs in the module's Python."""

from __future__ import annotations

import functools
import os
import signal
import sys
from typing import NoReturn

from .model.errors import CommandError
from .model.manifest import ContainerManifest, load_container, load_manifest
from .model.user_directory import UserDirectory
from .startup import running_python

USER_DIRECTORY = UserDirectory(running_python.PACKAGES)


@functools.lru_cache(maxsize=None)
def get_manifest() -> ContainerManifest:
    return load_container(running_python.ROOT)


def print_warning(message: str) -> None:
    print(f"{load_manifest(running_python.ROOT).module}: {message}", file=sys.stderr)


def get_host_env_stub() -> str:
    """Return the path of the stub for the host's `env`, through which any host program can be run."""
    if "_EBTORCH_STUBS" not in os.environ:
        raise CommandError("this needs a host command, which can be run only under the module's own commands.")
    return os.environ["_EBTORCH_STUBS"] + "/tools/env"


def exec_command(argv: list[str]) -> NoReturn:
    # Python ignores these signals, and the program would inherit that.
    for signal_number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(signal_number, signal.SIG_DFL)
    os.execv(argv[0], argv)
