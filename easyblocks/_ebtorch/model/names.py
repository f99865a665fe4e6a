"""The names of Python projects."""

import re


def canonicalize_name(name: str) -> str:
    """Return the normalized name of a project (PEP 503)."""
    return re.sub(r"[-_.]+", "-", name).lower()
