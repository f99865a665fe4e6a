"""Run a revision's own checks, which commands/self_check.py defines."""

from __future__ import annotations

import os

from easybuild.tools.build_log import EasyBuildError, print_msg

from ...model.layout import SELF_CHECK
from ..image.runtime import get_output_tail, run_command


def run_self_check(revision: str, names: list[str], variables: dict[str, str], *, silent: bool) -> None:
    """Run the checks in `names`, or all if it is empty, with `variables` added to the environment."""
    # A revision from before 0.5.0 has none.
    if not os.path.exists(f"{revision}/{SELF_CHECK}"):
        return
    result = run_command([f"{revision}/{SELF_CHECK}", *names], env={**os.environ, **variables})
    if result.returncode:
        raise EasyBuildError("Sanity check failed: %s", get_output_tail(result))
    print_msg(f"checks {result.stdout.strip().splitlines()[-1]}", silent=silent)
