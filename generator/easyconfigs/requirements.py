"""Parse the lines of `pip_requirements` that name a project on an index, and reject all others."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packaging.requirements import InvalidRequirement, Requirement

from ..errors import InputError

# An archive's file name is also a valid project name, but pip treats it as a file.
_ARCHIVE_SUFFIXES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz", ".tar.xz", ".txz")


def parse_named_requirements(lines: Iterable[str]) -> list[Requirement]:
    """Skip comments and blank lines. Raise InputError for an option, a path or a URL."""
    texts = (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
    return [_parse_requirement(text) for text in texts if text]


def _parse_requirement(text: str) -> Requirement:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise InputError(f"the requirement '{text}' is an option, a path or a URL") from None
    if requirement.url:
        raise InputError(f"the requirement '{text}' is a URL")
    if requirement.name.lower().endswith(_ARCHIVE_SUFFIXES):
        raise InputError(f"the requirement '{text}' is a file")
    return requirement
