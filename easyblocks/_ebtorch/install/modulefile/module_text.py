"""Render the parts of a module file with the easyconfig's text. EasyBuild's quoting would let it run as code."""

from __future__ import annotations

import re
from collections.abc import Callable

from easybuild.framework.easyblock import EasyBlock
from easybuild.tools.modules import get_software_root_env_var_name

from .. import easybuild_internals
from ..render import render_template


def render_description(block: EasyBlock, usage: str, make_description: Callable[[], str]) -> str:
    """Return the output of EasyBuild's `make_description`, with the help text and whatis lines safely quoted."""
    usage = "\n".join(filter(None, [usage, block.cfg["usage"]])).strip()
    texts = {
        "help": easybuild_internals.generate_help_text(block, usage),
        "whatis": easybuild_internals.generate_whatis_lines(block),
    }
    statements = easybuild_internals.get_statements_after_help(block, make_description)
    template = f"description.{block.module_generator.SYNTAX.lower()}"
    return render_template(template, root_variable=get_software_root_env_var_name(block.name), **texts) + statements


def render_extra_statements(block: EasyBlock, make_extra: Callable[[], str]) -> str:
    """Return the output of EasyBuild's `make_extra`, with modextravars and modloadmsg safely quoted."""
    syntax = block.module_generator.SYNTAX.lower()
    string_values = {name: value for name, value in block.cfg["modextravars"].items() if isinstance(value, str)}
    with block.cfg.disable_templating():
        # EasyBuild still renders the values in its dict form, which have options.
        other_values = {name: value for name, value in block.cfg["modextravars"].items() if name not in string_values}
    message = block.cfg["modloadmsg"] or ""
    with easybuild_internals.override_parameters(block, modextravars=other_values, modloadmsg=""):
        text = make_extra()
    variables = [
        _encode_variable(name, value)
        for name, value in string_values.items()
        if block.module_generator.define_env_var(name)
    ]
    return text + render_template(f"variables.{syntax}", variables=variables, message=message.removesuffix("\n"))


def _encode_variable(name: str, value: str) -> tuple[str, str, str]:
    """Return `name`, a value that every module tool can set, and a sh command for the exact value if that differs.

    Lmod would run what follows a line break as a command. In a Tcl file it also trims values, and fails on a tab.
    """
    portable = re.sub(r"[\t\r\n]", " ", value).rstrip(" ")
    octal = "".join(f"\\{byte:03o}" for byte in value.encode())
    return name, portable, f"export {name}=$'{octal}';" if portable != value and name.isidentifier() else ""
