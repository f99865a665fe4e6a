"""List installed distributions. Only Python 3.8 and later can call this."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib import metadata
    from typing import Any, Iterator


def find_distributions(**context: "Any") -> "Iterator[metadata.Distribution]":
    """Like importlib.metadata.distributions, but skip a .dist-info directory that has no name or version.

    An interrupted uninstall leaves such a directory. pip ignores it, and Python 3.15 raises MetadataNotFound for it.
    """
    from importlib import metadata

    for distribution in metadata.distributions(**context):
        try:
            fields = distribution.metadata
        except FileNotFoundError:
            continue
        if "Name" in fields and "Version" in fields:
            yield distribution
