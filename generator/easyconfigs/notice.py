"""The message that `module load` prints for a deprecated module."""

from __future__ import annotations

import re
from typing import Any

from ..errors import InputError
from ..matrix.settings import Settings
from .rendering.literals import escape_templates


def build_parameters(settings: Settings, easyconfig: dict[str, Any]) -> dict[str, str]:
    """Return `modloadmsg` for a deprecated module, appended to the site's. `easyconfig` has the other parameters."""
    if not (notice := settings.get("deprecated")):
        return {}
    # Under a hierarchical naming scheme, only these parts of the module name stay the same.
    text = f"{easyconfig['name']} {easyconfig['version']} is deprecated: {' '.join(notice['reason'].split())}"
    if not text.endswith((".", "!", "?")):
        text += "."
    if "successor" in notice:
        text += f" Use {notice['successor']} instead."
    # Our easyblocks quote any text. With EasyBuild's quoting, Tcl would evaluate these characters or fail to load.
    uses_easybuild_quoting = easyconfig.get("easyblock") not in ("PyTorchContainer", "PyTorchLayer")
    if uses_easybuild_quoting and (unsafe_character := re.search(r"[][{}\\]|[^ -~]", text)):
        raise InputError(
            f"EasyBuild cannot write {unsafe_character[0]!r} into the message of a wheel module or a source build; "
            "give a 'reason' in ASCII, with no square or curly brackets and no backslash"
        )
    message = escape_templates(text)
    site_message = settings.get("parameters", {}).get("modloadmsg")
    if isinstance(site_message, str):
        message = f"{site_message.rstrip()}\n{message}"
    # EasyBuild would enclose such a text in Python's triple quotes, even in Tcl.
    if uses_easybuild_quoting and "'" in message and '"' in message:
        raise InputError(
            "EasyBuild cannot write both single and double quotes into the message of a wheel module or a source "
            "build; use one kind in the 'reason' and in your own 'modloadmsg'"
        )
    return {"modloadmsg": message}
