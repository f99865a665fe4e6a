"""What this machine's Python and torch are like."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .running import Runner, StepError

PROGRAMS = Path(__file__).resolve().with_name("programs")


@dataclass(frozen=True)
class Machine:
    """programs/describe.py reports these."""

    torch: str
    cuda: str | None
    gpus: list[str]
    # The Python below any venv, and its prefix.
    python: str
    prefix: str
    # Directories of packages that this Python would not find by itself: a venv's, the user's, or torch's on PYTHONPATH.
    sites: list[str]
    # The libraries that were loaded once torch had run.
    libraries: list[str]
    path: list[str]
    library_path: list[str]

    @property
    def release(self) -> str:
        return re.findall(r"\d+\.\d+\.\d+", self.torch)[0]


def parse_report(output: str) -> Any:
    """Our programs print one line of JSON, perhaps among torch's warnings."""
    for line in output.splitlines():
        if line.startswith("report: "):
            return json.loads(line.removeprefix("report: "))
    raise StepError(f"The program gave no report:\n{output}")


def describe_machine(native: Runner) -> Machine:
    try:
        return Machine(**parse_report(native(sys.executable, PROGRAMS / "describe.py")))
    except StepError as error:
        raise StepError(f"{error}\n{sys.executable} has no working torch. Name another Python in PYTHON.") from None
