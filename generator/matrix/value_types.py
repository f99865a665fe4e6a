"""The value types of the matrix format. Each validates and converts a YAML node, and has a JSON Schema."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError, SourceLocation, format_suggestion
from .yamlfile import Node

Schema = dict[str, Any]


class Section(dict[str, Any]):
    """A parsed mapping, with the source location of itself and of each key."""

    def __init__(self, location: SourceLocation) -> None:
        self.location = location
        self.key_locations: dict[str, SourceLocation] = {}


class ValueType(ABC):
    @abstractmethod
    def parse_node(self, node: Node, key: str) -> Any:
        """Return the converted value, or raise an InputError that names `key`."""

    @abstractmethod
    def to_json_schema(self) -> Schema: ...


@dataclass
class Text(ValueType):
    """A scalar that matches `pattern`. `convert` raises ValueError to reject it; `expected` describes valid values."""

    expected: str = "text"
    pattern: str = r"(?s).*"
    convert: Callable[[str], Any] = str

    def parse_node(self, node: Node, key: str) -> Any:
        if node.text is None:
            actual = "a list" if node.items is not None else "a mapping (quote text that starts with '{' or holds ': ')"
            raise InputError(f"'{key}' takes {self.expected}, not {actual}", node.location)
        if node.is_blank:
            raise InputError(f"'{key}' has no value; it takes {self.expected}", node.location)
        text = node.text if node.quoted else node.text.strip()
        if "\0" in text:
            raise InputError(
                f"'{key}' holds a NUL character, which no environment variable or module file can", node.location
            )
        try:
            if not re.fullmatch(self.pattern, text, re.ASCII):
                raise ValueError
            return self.convert(text)
        except ValueError:
            raise InputError(f"'{key}' takes {self.expected}, not {text[:200]!r}", node.location) from None

    def to_json_schema(self) -> Schema:
        # An editor parses an unquoted 3.10 or true as a number or a boolean.
        return {"type": ["string", "number", "boolean"]}


@dataclass
class Choice(ValueType):
    """A case-insensitive enumeration."""

    names: Sequence[str]
    synonyms: dict[str, str] = field(default_factory=dict)

    def parse_node(self, node: Node, key: str) -> Any:
        name = Text(f"one of {', '.join(self.names)}").parse_node(node, key).strip().lower()
        name = self.synonyms.get(name, name)
        if name not in self.names:
            raise InputError(
                f"'{node.text}' is not valid for '{key}'. {format_suggestion(name, self.names)}", node.location
            )
        return name

    def to_json_schema(self) -> Schema:
        return {"enum": list(self.names)}


class Flag(ValueType):
    _literals = Choice(("true", "false"), {"yes": "true", "on": "true", "no": "false", "off": "false"})

    def parse_node(self, node: Node, key: str) -> bool:
        return self._literals.parse_node(node, key) == "true"

    def to_json_schema(self) -> Schema:
        return {"type": "boolean"}


@dataclass
class ListOf(ValueType):
    """A list. A single item needs no brackets."""

    item: ValueType
    may_be_empty: bool = True

    def parse_node(self, node: Node, key: str) -> list[Any]:
        item_nodes = node.items
        if item_nodes is None:
            item_nodes = [] if node.is_blank else [node]
        if not item_nodes and not self.may_be_empty:
            raise InputError(f"'{key}' has no value; give one, or remove the key", node.location)
        return [self.item.parse_node(item_node, key) for item_node in item_nodes]

    def to_json_schema(self) -> Schema:
        item_schema = self.item.to_json_schema()
        return {"anyOf": [item_schema, {"type": ["array", "null"], "items": item_schema}]}


@dataclass
class MapOf(ValueType):
    key: ValueType
    value: ValueType

    def parse_node(self, node: Node, key: str) -> Section:
        section = Section(node.location)
        for name, value in _iter_mapping_items(node, key, section, lambda key_node: self.key.parse_node(key_node, key)):
            section[name] = self.value.parse_node(value, name)
        return section

    def to_json_schema(self) -> Schema:
        return {"type": ["object", "null"], "additionalProperties": self.value.to_json_schema()}


@dataclass
class Record(ValueType):
    """A mapping with fixed, case-insensitive keys. `fields` maps each key to its type and its help text."""

    fields: dict[str, tuple[ValueType, str]]
    required: Sequence[str] = ()

    def parse_node(self, node: Node, key: str) -> Section:
        section = Section(node.location)
        for name, value in _iter_mapping_items(node, key, section, self._parse_field_name):
            section[name] = self.fields[name][0].parse_node(value, name)
        for name in self.required:
            if name not in section:
                raise InputError(f"'{name}' is missing. {self.fields[name][1]}", node.location)
        return section

    def _parse_field_name(self, node: Node) -> str:
        name = (node.text or "").strip().lower().replace("-", "_")
        if name not in self.fields:
            hint = format_suggestion(name, self.fields)
            if name in ("cuda", "rocm") and "accelerator" in self.fields:
                hint = f"Write 'accelerator: {name}/VERSION'."
            raise InputError(f"unknown key {node.text!r}. {hint}", node.location)
        return name

    def to_json_schema(self) -> Schema:
        properties = {
            name: {"description": help_text, **value_type.to_json_schema()}
            for name, (value_type, help_text) in self.fields.items()
        }
        schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
        if self.required:
            schema["required"] = list(self.required)
        return schema


@dataclass
class OrMapping(ValueType):
    """A union: the type `mapping` if the node is a mapping, otherwise the type `plain`."""

    plain: ValueType
    mapping: ValueType

    def parse_node(self, node: Node, key: str) -> Any:
        return (self.plain if node.pairs is None else self.mapping).parse_node(node, key)

    def to_json_schema(self) -> Schema:
        return {"anyOf": [self.plain.to_json_schema(), self.mapping.to_json_schema()]}


class AnyValue(ValueType):
    """Any easyconfig value. Unquoted integers, true, false and null are converted; other scalars are strings."""

    def parse_node(self, node: Node, key: str) -> Any:
        if node.pairs is not None:
            return dict(MapOf(Text(), self).parse_node(node, key))
        if node.items is not None:
            # EasyBuild requires tuples inside lists, as in `dependencies`.
            items = [self.parse_node(item, key) for item in node.items]
            return [tuple(item) if isinstance(item, list) else item for item in items]
        text = node.text or ""
        if node.quoted:
            return text
        if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
            return int(text)
        return None if node.is_blank else {"true": True, "false": False}.get(text.lower(), text)

    def to_json_schema(self) -> Schema:
        return {}


def _iter_mapping_items(
    node: Node, key: str, section: Section, parse_key: Callable[[Node], str]
) -> Iterator[tuple[str, Node]]:
    """Yield (parsed key, value node), record each key in `section.key_locations`, and reject duplicate keys."""
    if node.pairs is None and not node.is_blank:
        raise InputError(f"'{key}' takes lines of the form 'key: value', with a space after the colon", node.location)
    for key_node, value_node in node.pairs or []:
        name = parse_key(key_node)
        if name in section.key_locations:
            first_line = section.key_locations[name].line
            raise InputError(f"'{name}' is repeated (first on line {first_line}); keep one of them", key_node.location)
        section.key_locations[name] = key_node.location
        yield name, value_node
