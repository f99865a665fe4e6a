"""Separate the environment variables of a native build's modules and toolchain from those of the maintainer's shell."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from ...model.files import is_within

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
# The state of the module tool and of eb, which differs between runs and means nothing to a build.
_BOOKKEEPING = re.compile(r"_|LMOD_|MODULE|LOADEDMODULES$|EBDEVEL|EASYBUILD_|(TMPDIR|TEMP|TMP|XDG_CACHE_HOME)$")


def select_variables(
    current: Mapping[str, str], shell: Mapping[str, str], set_by_eb: Collection[str]
) -> dict[str, str]:
    """Return `current` without the variables and search path entries that come only from `shell`."""
    roots = _get_module_roots(current).values()

    def is_from_module(value: str, shell_values: list[str]) -> bool:
        return value not in shell_values or any(is_within(value, root) for root in roots)

    selected = {}
    for name, value in current.items():
        if _BOOKKEEPING.match(name):
            continue
        if name.endswith(("PATH", "PREFIXES", "_DIRS")):
            inherited = shell.get(name, "").split(":")
            entries = [entry for entry in value.split(":") if is_from_module(entry, inherited)]
            if entries:
                selected[name] = ":".join(entries)
        elif name in set_by_eb or name.startswith("EBVERSION") or is_from_module(value, [shell.get(name, "")]):
            selected[name] = value
    selected["PATH"] = ":".join(dict.fromkeys(filter(None, [*selected.get("PATH", "").split(":"), *SYSTEM_PATH])))
    return selected


def replace_locations(variables: Mapping[str, str], temporary_directory: str) -> dict[str, str]:
    """Return `variables` with placeholders for the paths that differ between two trees, or two runs of eb."""
    roots = sorted(_get_module_roots(variables).items(), key=lambda item: (-len(item[1]), item[0]))
    replaced = {}
    for name, value in variables.items():
        text = value
        for root_name, root in roots:
            text = text.replace(root, f"${root_name}")
        replaced[name] = re.sub(rf"{re.escape(temporary_directory)}(/[^/:\s]*)?", "$TMPDIR", text)
    return replaced


def _get_module_roots(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name.startswith("EBROOT") and value}
