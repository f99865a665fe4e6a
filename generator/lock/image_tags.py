"""Parse image tags. Two tags belong to one family if they differ only in their numbers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_NUMBER = r"\d+(?:\.\d+)*"
# Where the tags of rocm/pytorch and pytorch/pytorch name each version.
_VERSION_PATTERNS = {
    "pytorch": rf"pytorch[-_](?:release[-_])?({_NUMBER})|^({_NUMBER})-cuda",
    "cuda": rf"cuda-?({_NUMBER})",
    "rocm": rf"rocm-?({_NUMBER})",
    "python": r"(?<![a-z])py(?:thon)?-?(\d\.\d+)",
}


def parse_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


@dataclass(frozen=True)
class Tag:
    text: str

    @property
    def versions(self) -> dict[str, str]:
        """The versions of pytorch, cuda, rocm and python that the tag names."""
        matches = {name: re.search(pattern, self.text) for name, pattern in _VERSION_PATTERNS.items()}
        return {name: match[match.lastindex or 0] for name, match in matches.items() if match}

    @property
    def family(self) -> str:
        # AMD has written pytorch_2.0.1, pytorch_release-2.1.2 and pytorch_release_2.2.1.
        text = re.sub(r"[-_]release", "", self.text).replace("_", "-")
        # If no number is labelled, keep the number of components: 3.12.8 is a release of 3.12, not a successor.
        return re.sub(_NUMBER if self.versions else r"\d+", "#", text)

    @property
    def sort_key(self) -> list[tuple[int, ...]]:
        return [*map(parse_numbers, self.versions.values()), *map(parse_numbers, re.findall(_NUMBER, self.text))]

    def select_newer(self, tags: Iterable[str]) -> list[Tag]:
        """Return the newer tags of the same family, newest first."""
        family, sort_key = self.family, self.sort_key
        newer_tags = [tag for tag in map(Tag, tags) if tag.family == family and tag.sort_key > sort_key]
        return sorted(newer_tags, key=lambda tag: tag.sort_key, reverse=True)
