"""Render the Jinja templates. Each target language has one quoting filter."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import Any

from ..model import command_table, layout, user_directory

TEMPLATE_DIRECTORY = Path(__file__).resolve().parent / "templates"
# Each add-on's module file adds to these.
ADDON_LISTS = ("EBTORCH_ADDONS", "EBTORCH_MODULE_ADDONS", "EBTORCH_MODULE_ADDON_BASE")
# A native module adds its directories to these.
SEARCH_PATHS = ("PYTHONPATH", "EBPYTHONPREFIXES", "PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CMAKE_PREFIX_PATH")


def quote_shell(text: object) -> str:
    return shlex.quote(str(text))


def quote_lua(text: object) -> str:
    escaped = re.sub(r'[\x00-\x1f\x7f"\\]', lambda match: f"\\{ord(match[0]):03d}", str(text))
    return f'"{escaped}"'


def quote_tcl(text: object) -> str:
    escaped = re.sub(r'[\x00-\x1f\x7f"\\$\[\]{}]', lambda match: f"\\{ord(match[0]):03o}", str(text))
    return f'"{escaped}"'


def render_template(template: str, **values: Any) -> str:
    # Imported late, so that `eb --list-easyblocks` works where Jinja is missing.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(sh=quote_shell, lua=quote_lua, tcl=quote_tcl, python=ascii)
    environment.globals.update(COMMANDS=command_table.COMMANDS, ADDON_LISTS=ADDON_LISTS, SEARCH_PATHS=SEARCH_PATHS)
    environment.globals.update(DEFAULT_USER_DIRECTORY=layout.DEFAULT_USER_DIRECTORY, CLAIMS=user_directory.CLAIMS)
    return environment.get_template(f"{template}.j2").render(values)
