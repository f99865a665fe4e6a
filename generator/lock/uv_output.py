"""Parse the result of `uv pip compile`.

The requirements.txt format is the only one with the dependency graph and the activated extras.
uv 0.14 omits both from pylock.toml, and the lock stores the graph as `needed_by`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

# The options that give the format which parse_compiled_requirements reads.
OUTPUT_OPTIONS = ("--annotation-style=line", "--no-strip-extras")


@dataclass(frozen=True)
class ResolvedPackages:
    versions: dict[str, str]
    needed_by: dict[str, list[str]]  # the direct dependents of each package
    with_extras: set[str]  # the packages that are required with an extra


def parse_compiled_requirements(text: str) -> ResolvedPackages:
    """Parse lines of the form `NAME[EXTRAS]==VERSION ; MARKER  # via DEPENDENT, DEPENDENT`."""
    versions, needed_by, with_extras = {}, {}, set()
    for line in text.splitlines():
        requirement, _, annotation = line.partition("# via ")
        name, separator, version = requirement.partition(";")[0].strip().partition("==")
        if not separator:
            continue
        name, bracket, _ = name.partition("[")
        versions[name] = version
        if bracket:
            with_extras.add(name)
        # The annotation also lists uv's input files, which do not match a project name.
        needed_by[name] = [item for item in annotation.strip().split(", ") if re.fullmatch(r"[\w.-]+", item)]
    return ResolvedPackages(versions, needed_by, with_extras)
