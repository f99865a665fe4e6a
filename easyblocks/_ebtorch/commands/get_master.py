"""get-master: print the first host of a Slurm hostlist."""

import os

from ..distributed.hostlist import get_first_host
from ..model.errors import CommandError
from ..model.invocation import Invocation
from ..model.settings import Settings


def run(settings: Settings, invocation: Invocation) -> None:
    if len(invocation.arguments) != 1 or invocation.arguments[0].startswith("-"):
        raise CommandError('get-master prints the first host of a list. Usage: get-master "$SLURM_JOB_NODELIST"', 2)
    os.write(1, os.fsencode(get_first_host(invocation.arguments[0]) + "\n"))
