"""An add-on's settings for the launcher. Every release writes and reads this file, so its format must not change.

Releases 0.2.0 and 0.3.0 also read _ET_ADDON_OWN_BINDS. Without it, a base that is rolled back to a revision of theirs
would start without the add-on's packages, and print no error.
"""

from . import files

PATH = "libexec/addon.sh"


class AddonSettings:
    """The fields of the add-on's manifest that every start needs, without the cost of importing json."""

    def __init__(self, text: str) -> None:
        values = parse_assignments(text)
        self.module, self.base = values.get("MODULE", ""), values["BASE"]
        self.build, self.mount = values["BUILD"], values["AT"]


def load_addon_settings(revision: str) -> "AddonSettings | None":
    text = files.read_text_or_empty(f"{revision}/{PATH}")
    return AddonSettings(text) if text else None


def parse_assignments(text: str) -> "dict[str, str]":
    """Return the value of each _ET_ADDON_NAME=VALUE line by NAME. It reverses shlex.quote, and supports no arrays."""
    entries = (line.partition("=") for line in text.split("\n_ET_ADDON_")[1:])
    return {name: "'".join(part.replace("'", "") for part in value.split("'\"'\"'")) for name, _, value in entries}
