"""Parse YAML into untyped nodes with line numbers, and enforce size limits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError, SourceLocation

MAX_BYTES = 4 * 1024 * 1024
MAX_VALUES = 500_000
MAX_CHARACTERS = 16 * 1024 * 1024
MAX_DEPTH = 32

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_HINT = "Use no tabs or no-break spaces, and put quotes around a value that starts with > ! * % @ { or holds ': '."


@dataclass
class Node:
    """A scalar (`text`), a sequence (`items`) or a mapping (`pairs`)."""

    location: SourceLocation
    text: str | None = None
    items: list[Node] | None = None
    pairs: list[tuple[Node, Node]] | None = None
    quoted: bool = False
    # Totals for the subtree, with aliases expanded.
    value_count: int = 1
    character_count: int = 0
    depth: int = 0

    @property
    def is_blank(self) -> bool:
        return not self.quoted and self.text in ("", "~", "null")


def read_document(path: Path) -> Node:
    """Return the file's only document. Scalars remain strings, so 3.10 does not become 3.1."""
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB; use axes to shorten it", path)
    return parse_document(content, path)


def parse_document(content: bytes, path: Path) -> Node:
    """Return the only document in `content`. `path` is used for source locations."""
    try:
        documents = [node for node in _Composer(path, content).iter_documents() if not node.is_blank]
    except yaml.MarkedYAMLError as error:
        location = SourceLocation(path, error.problem_mark.line + 1 if error.problem_mark else 1)
        raise InputError(f"not valid YAML: {error.problem}. {_HINT}", location) from None
    except yaml.reader.ReaderError as error:
        location = SourceLocation(path, content.count(b"\n", 0, error.position) + 1)
        raise InputError(f"not readable as text: {error.reason}. Save the file as UTF-8.", location) from None
    if not documents:
        raise InputError("the file is empty; it should start with 'format: 1'", path)
    if len(documents) > 1:
        raise InputError("a second YAML document starts here; remove the '---' before it", documents[1].location)
    return documents[0]


class _Composer:
    """Builds nodes from parser events, so that parsing stops as soon as a limit is exceeded."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        self.events: Iterator[Any] = yaml.parse(content, Loader=_LOADER)
        self.anchors: dict[str, Node] = {}

    def iter_documents(self) -> Iterator[Node]:
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._compose_node(next(self.events), 0)

    def _compose_node(self, event: Any, level: int) -> Node:
        location = SourceLocation(self.path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(f"no anchor '&{event.anchor}' is complete before this line. {_HINT}", location)
            return self.anchors[event.anchor]
        if event.tag and not event.tag.endswith(":str"):
            raise InputError(f"YAML reads '{event.tag}' as a tag; put quotes around the value", location)
        if isinstance(event, yaml.ScalarEvent):
            quoted = bool(event.style or event.tag)
            node = Node(location, text=event.value, quoted=quoted, character_count=len(event.value))
        else:
            node = self._compose_collection(location, isinstance(event, yaml.MappingStartEvent), level)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _compose_collection(self, location: SourceLocation, is_mapping: bool, level: int) -> Node:
        node, children = Node(location), []
        for event in self.events:
            if level + node.depth > MAX_DEPTH:
                raise InputError(f"values are nested deeper than the limit of {MAX_DEPTH} levels", location)
            if isinstance(event, yaml.CollectionEndEvent):
                break
            child = self._compose_node(event, level + 1)
            children.append(child)
            node.value_count += child.value_count
            node.character_count += child.character_count
            node.depth = max(node.depth, child.depth + 1)
            if node.value_count > MAX_VALUES:
                raise InputError(f"with its aliases expanded, this passes the limit of {MAX_VALUES:,} values", location)
            if node.character_count > MAX_CHARACTERS:
                limit = f"{MAX_CHARACTERS >> 20} MiB of text"
                raise InputError(f"with its aliases expanded, this passes the limit of {limit}", location)
        if is_mapping:
            node.pairs = _resolve_merge_keys(list(zip(children[::2], children[1::2])))
        else:
            node.items = children
        return node


def _resolve_merge_keys(pairs: list[tuple[Node, Node]]) -> list[tuple[Node, Node]]:
    """Expand YAML's merge key, <<. Explicit keys take precedence, then earlier sources."""
    explicit_pairs = [pair for pair in pairs if pair[0].text != "<<"]
    seen_keys = {key.text for key, _ in explicit_pairs}
    inherited_pairs = []
    for key, value in pairs:
        if key.text != "<<":
            continue
        for source in value.items or [value]:
            if source.pairs is None:
                raise InputError("'<<' takes a mapping or a list of mappings", key.location)
            inherited_pairs += [pair for pair in source.pairs if pair[0].text not in seen_keys]
            seen_keys.update(name.text for name, _ in source.pairs)
    return inherited_pairs + explicit_pairs
