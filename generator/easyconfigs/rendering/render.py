"""Render easyconfigs and reports from the Jinja templates."""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path
from typing import Any

import jinja2

from .literals import format_literal

# A blank line separates the groups.
ParameterGroups = list[dict[str, Any]]

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parents[2] / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_ENVIRONMENT.filters.update(
    python=format_literal,
    group_by_label=lambda pairs: itertools.groupby(pairs, key=lambda pair: pair[1]),
    yaml=lambda value: json.dumps(str(value), ensure_ascii=False),
    escape_markdown=lambda text: re.sub(r"[][\\`*_<>|&#~]", r"\\\g<0>", " ".join(text.split())),
    escape_table_cell=lambda text: " ".join(text.split()).replace("|", r"\|"),
)


def render_template(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(f"{template}.j2").render(values)


def render_easyconfig(groups: ParameterGroups) -> str:
    return render_template("easyconfig.eb", groups=[group for group in groups if group])
