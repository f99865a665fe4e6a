"""Hide a module from `module avail`, while every name by which a job script may load it keeps working.

The rule goes into the modulerc file at the top of each module tree. One beside the module file would compete with the
site's choice of a default version, because Lmod reads only the first of `default`, `.modulerc` and `.version` there.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.model.files import read_text_or_empty, write_text_atomically
from easybuild.easyblocks.generic.pytorchcontainer import garbage_collection

from ..errors import InputError
from .module_files import ModuleFile, ModuleFiles

_TCL_HEADER = "#%Module\n"


def hide_module(index: ModuleFiles, root: Path) -> None:
    for file in _list_visible_files(index, root):
        path = _choose_modulerc(file)
        syntax, comment = ("lua", "--") if path.suffix == ".lua" else ("tcl", "#")
        version = file.name.partition("/")[2]
        others = [other for other in index.all if other.path.parent == file.path.parent and other.name != file.name]
        visible = [other for other in others if _is_visible(other) and not other.is_being_removed]
        versions = [other.name.partition("/")[2] for other in visible]
        # Lmod resolves neither NAME nor NAME/PREFIX to a hidden module. So the last version stays visible there, and
        # each prefix that matches no other version becomes a symbolic version.
        taken = {prefix for other in versions for prefix in _list_prefixes(other)}
        taken |= {other.name.partition("/")[2] for other in others}
        prefixes = [prefix for prefix in _list_prefixes(version) if prefix not in taken]
        rule = garbage_collection.render_hide_rule(syntax, file.name, root, prefixes, bool(versions))
        begin, end = (f"{comment} {keyword} ebtorch remove {file.name}\n" for keyword in ("BEGIN", "END"))
        _replace_rule(path, file.name, begin + rule + end if rule else "")


def unhide_module(index: ModuleFiles, root: Path) -> None:
    for file in _list_visible_files(index, root):
        for name in ".modulerc.lua", ".modulerc":
            _replace_rule(file.path.parents[1] / name, file.name, "")


def strip_rules(text: str, name: str = "") -> str:
    """Remove the rule for module `name`, by default every rule, from the text of a modulerc file."""
    pattern = re.escape(name) or ".*"
    return re.sub(rf"(?m)^(--|#) BEGIN (ebtorch remove {pattern}\n)(?:.*\n)*?\1 END \2", "", text)


def _list_visible_files(index: ModuleFiles, root: Path) -> Iterator[ModuleFile]:
    return filter(_is_visible, index.find_by_installation(root))


def _is_visible(file: ModuleFile) -> bool:
    return file.is_module and not file.path.name.startswith(".")


def _list_prefixes(version: str) -> list[str]:
    return [version[: separator.start()] for separator in re.finditer(r"(?<=\w)[.+-]", version)]


def _choose_modulerc(file: ModuleFile) -> Path:
    """Lmod ignores .modulerc if .modulerc.lua exists, so an existing file has priority."""
    lua, tcl = (file.path.parents[1] / name for name in (".modulerc.lua", ".modulerc"))
    return lua if lua.exists() or (file.path.suffix == ".lua" and not tcl.exists()) else tcl


def _replace_rule(path: Path, name: str, rule: str) -> None:
    old_text = read_text_or_empty(str(path))
    text = strip_rules(old_text, name)
    if rule:
        text = text or ("" if path.suffix == ".lua" else _TCL_HEADER)
        text += rule if not text or text.endswith("\n") else f"\n{rule}"
    if text == old_text:
        return
    try:
        if text in ("", _TCL_HEADER) and not path.is_symlink():
            path.unlink()
        elif os.path.lexists(path):
            # read_if_there returns '' for an unreadable file too, which must not be overwritten.
            path.read_bytes()
            write_text_atomically(path.resolve(), text)
        else:
            garbage_collection.write_public_file(path, text)
    except OSError as error:
        raise InputError(f"cannot update the rule that hides {name}: {error.strerror}", path) from None
