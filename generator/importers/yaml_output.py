"""Serialize imported data as YAML that is easy to read and to diff."""

from __future__ import annotations

from typing import Any

import yaml


class _FlowMapping(dict[str, Any]):
    """A mapping that is written on one line."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


_Dumper.add_representer(
    _FlowMapping, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, True)
)


def dump_yaml(document: Any) -> str:
    return yaml.dump(_apply_styles(document), Dumper=_Dumper, sort_keys=False, width=1000)


def _apply_styles(value: Any, key: str = "") -> Any:
    """Convert the conditions under `when` and `unless` to flow style, and tuples to lists."""
    if isinstance(value, list) and key in ("when", "unless"):
        return _FlowMapping(value[0]) if len(value) == 1 else [_FlowMapping(clause) for clause in value]
    if isinstance(value, (list, tuple)):
        return [_apply_styles(item) for item in value]
    if isinstance(value, dict):
        return {name: _apply_styles(item, name) for name, item in value.items()}
    return value
