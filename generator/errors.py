"""The errors in a user's input, and their source locations."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class SourceLocation(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class InputError(Exception):
    """An error that the user can fix. It is printed without a traceback, after its `location` if given."""

    def __init__(self, message: str, location: SourceLocation | Path | None = None) -> None:
        super().__init__(f"{location}: {message}" if location else message)


class InfeasibleCellError(Exception):
    """A cell cannot be built. It is dropped, unless the matrix requests it by name."""


def format_suggestion(invalid_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `invalid_name`, or lists them."""
    names_by_key = {name.lower(): name for name in valid_names}
    close_matches = difflib.get_close_matches(invalid_name.lower()[:200], names_by_key, n=1, cutoff=0.5)
    if close_matches:
        return f"Did you mean '{names_by_key[close_matches[0]]}'?"
    if not names_by_key:
        return "There is none to choose from."
    return f"Choose from: {', '.join(list(names_by_key.values())[:50])}."
