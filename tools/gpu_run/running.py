"""Run commands within the time that the whole run has."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


class StepError(Exception):
    """A failed step. The message has the cause and the remedy."""


@dataclass(frozen=True)
class Runner:
    working_directory: Path
    env: Mapping[str, str]
    deadline: float

    def __call__(self, *command: str | Path) -> str:
        """Return the merged stdout and stderr of `command`."""
        # A file, because a daemon that the command leaves would keep a pipe open.
        with tempfile.TemporaryFile("w+", errors="replace", dir=self.working_directory) as output:
            status = self._wait_for_command(command, output.fileno())
            output.seek(0)
            text = output.read()
        if status != 0:
            how = "timed out; increase --minutes" if status is None else f"ended with status {status}"
            raise StepError("\n".join([f"{' '.join(map(str, command))} {how}", *text.splitlines()[-60:]]))
        return text

    def _wait_for_command(self, command: Sequence[str | Path], output: int) -> int | None:
        if time.monotonic() > self.deadline:
            return None
        process = subprocess.Popen(
            command,
            cwd=self.working_directory,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            return process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return None
        finally:
            # TERM comes first, so that torchrun can end its workers.
            for number in signal.SIGTERM, signal.SIGKILL:
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(10)
