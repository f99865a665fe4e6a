"""A shell unloads a native module through the current module file, though it may have loaded an earlier revision."""

import re

from easybuild.tools.modules import get_software_root_env_var_name


def use_loaded_root_on_unload(text: str, name: str) -> str:
    """Make the module file `text` remove the paths of the loaded revision, which need not be the current one."""
    variable = get_software_root_env_var_name(name)
    lua = f'if mode() == "unload" then root = os.getenv("{variable}") or root end'
    tcl = f"if {{[module-info mode remove] && [info exists ::env({variable})]}} {{ set root $::env({variable}) }}"
    return _insert_after_root(text, lua, tcl)


def resolve_current_link_on_load(text: str) -> str:
    """Make the module file `text` resolve its root, the symlink `current`, so that a shell keeps its revision."""
    lua = 'root = root:gsub("current$", "") .. ((lfs.symlinkattributes(root) or {}).target or "current")'
    tcl = "set root [file dirname $root]/[file readlink $root]"
    return _insert_after_root(text, lua, tcl)


def _insert_after_root(text: str, lua: str, tcl: str) -> str:
    text = re.sub(r'(?m)^local root = "/.*', lambda line: f"{line[0]}\n{lua}", text, count=1)
    return re.sub(r"(?m)^set root /.*", lambda line: f"{line[0]}\n{tcl}", text, count=1)
