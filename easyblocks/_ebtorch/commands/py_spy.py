"""py-spy: run the module's copy. On the host it can read the Python processes of all containers."""

import os
import re

from ..diagnostics import stack_reader
from ..launcher import processes
from ..model.errors import CommandError
from ..model.files import is_executable
from ..model.invocation import Invocation
from ..model.layout import PY_SPY
from ..model.settings import Settings


def run(settings: Settings, invocation: Invocation) -> None:
    if not is_executable(f"{settings.revision}/{PY_SPY}"):
        raise CommandError("this module was installed without py-spy. Run 'pip install py-spy'.", 127)
    command = [f"{settings.revision}/{PY_SPY}", *invocation.arguments]
    pid = re.search(r"(?:^| )(?:--pid|-p)[ =]?(\d+)", " ".join(invocation.arguments))
    native = bool({"--native", "-n"}.intersection(invocation.arguments))
    prefix = stack_reader.get_enter_command(settings, invocation, int(pid[1]), native=native) if pid else []
    if prefix:
        # The process may belong to another module, whose container does not have this file.
        descriptor = os.open(command[0], os.O_RDONLY)
        os.set_inheritable(descriptor, True)
        command = [*prefix, f"/proc/self/fd/{descriptor}", *invocation.arguments]
    processes.set_signal_state(invocation.ignored_signals, invocation.blocked_signals)
    processes.exec_program(command[0], command, invocation.env)
