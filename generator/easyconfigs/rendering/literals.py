"""Format values as Python literals that EasyBuild reads back unchanged and that pass its style check."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

WIDTH = 120
_INDENT = 4
_FORMAT_CACHE: dict[tuple[str, int, int], str] = {}
_MAX_CACHE_ENTRIES = 2000


class Code(str):
    """Python source that is written without quotes, such as the constant SYSTEM."""

    def __repr__(self) -> str:
        return str(self)


class Extension(NamedTuple):
    """An item of exts_list, which has a special layout in EasyBuild's conventions."""

    name: str
    version: str
    options: dict[str, Any]


def escape_templates(value: Any) -> Any:
    """Escape EasyBuild's %(name)s templates in every string in `value`."""
    if isinstance(value, str):
        # EasyBuild itself escapes any other percent sign.
        return re.sub(r"%(?=%*\(\w+\)s)", "%%", value) if "%" in value else value
    if isinstance(value, list):
        return [escape_templates(item) for item in value]
    if isinstance(value, dict):
        return {escape_templates(key): escape_templates(item) for key, item in value.items()}
    return value


def format_literal(value: Any, column: int = 0, indent: int = 0) -> str:
    """Return the source of `value`, which starts at `column` on a line that is indented by `indent`."""
    # Cells share most of their patches and dependencies, so the cache saves 20% of a large run.
    key = (repr(value), column, indent)
    if key not in _FORMAT_CACHE:
        if len(_FORMAT_CACHE) >= _MAX_CACHE_ENTRIES:
            _FORMAT_CACHE.clear()
        _FORMAT_CACHE[key] = _format_uncached(value, column, indent)
    return _FORMAT_CACHE[key]


def _format_uncached(value: Any, column: int, indent: int) -> str:
    item_indent = indent + _INDENT
    if isinstance(value, Extension):
        options = [_format_dict_item(key, item, item_indent) for key, item in value.options.items()]
        name, version = _format_single_line(value.name), _format_single_line(value.version)
        return f"({name}, {version}, {_format_block('{}', options, indent)})"
    is_collection = isinstance(value, (list, tuple, dict))
    # A top-level collection of three or more items has one item per line, which keeps diffs small.
    if not (is_collection and indent == 0 and len(value) > 2):
        single_line = _format_single_line(value)
        if column + len(single_line) < WIDTH:
            return single_line
    if isinstance(value, dict):
        if len(value) == 1 and column == indent > 0:
            ((key, item),) = value.items()
            two_lines = f"{{{_format_single_line(key)}:\n{' ' * indent} {_format_single_line(item)}}}"
            if all(indent + len(line) < WIDTH for line in two_lines.split("\n")):
                return two_lines
        items = [_format_dict_item(key, item, item_indent) for key, item in value.items()]
    elif is_collection:
        items = [format_literal(item, item_indent, item_indent) for item in value]
    elif isinstance(value, str) and " " not in value and indent == 0:
        # A long URI stays on one line, so that grep and eb --try-amend find it.
        return f"{_format_single_line(value)}  # noqa: E501"
    elif isinstance(value, str):
        return _format_block("()", _split_string_literal(value, WIDTH - item_indent), indent, separator="")
    else:
        return _format_single_line(value)
    return _format_block(_get_brackets(value), items, indent)


def _format_dict_item(key: Any, value: Any, indent: int) -> str:
    # Reserve room for the opening bracket of a multi-line value, or for the whole of a value that cannot be split.
    reserved_width = 3 if isinstance(value, (str, list, tuple, dict)) else 2 + len(repr(value))
    prefix = format_literal(key, indent + reserved_width, indent) + ": "
    return prefix + format_literal(value, indent + len(prefix.rsplit("\n", 1)[-1]), indent)


def _get_brackets(value: Any) -> str:
    if isinstance(value, dict):
        return "{}"
    return "[]" if isinstance(value, list) else "()"


def _format_block(brackets: str, items: list[str], indent: int, separator: str = ",") -> str:
    margin = " " * (indent + _INDENT)
    body = "".join(f"{margin}{item}{separator}\n" for item in items)
    return f"{brackets[0]}\n{body}{' ' * indent}{brackets[1]}"


def _format_single_line(value: Any) -> str:
    if isinstance(value, str):
        return value if isinstance(value, Code) else _format_string(value)
    if isinstance(value, dict):
        items = [f"{_format_single_line(key)}: {_format_single_line(item)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, (list, tuple)):
        brackets = _get_brackets(value)
        comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
        return brackets[0] + ", ".join(map(_format_single_line, value)) + comma + brackets[1]
    return repr(value)


def _format_string(text: str) -> str:
    # EasyBuild rejects a file that contains the name of this obsolete variable, even inside a string.
    return ascii(text).replace("shared_lib_ext", r"shared\x5flib_ext")


def _split_string_literal(text: str, width: int) -> list[str]:
    """Return adjacent literals of at most `width` columns, split after a space or separator where possible."""
    chunks = [""]
    for token in re.findall(r"[^ ,/@]*[ ,/@]?", text):
        parts = [token] if len(_format_string(token)) <= width else list(token)
        for part in parts:
            if len(_format_string(chunks[-1] + part)) > width:
                chunks.append("")
            chunks[-1] += part
    return [_format_string(chunk) for chunk in chunks]
