"""Handle easyconfig parameters of unexpected types. An easyconfig is a program, so any value is possible."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError

from ..errors import InputError


@contextlib.contextmanager
def report_malformed_parameters(path: Path) -> Iterator[None]:
    """Convert the exceptions that a missing or malformed parameter causes into an InputError for `path`."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, EasyBuildError) as error:
        raise InputError(f"a parameter is missing or has a form that a matrix cannot hold: {error}", path) from None
