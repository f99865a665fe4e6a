"""Start-up hook, run from ebtorch.pth in the installation and in users' venvs.

Every Python start pays for this file, so it imports little, not even __future__.
"""

import os
import sys

from ..model.layout import INTERPRETER, USER_SQUASHFS
from . import search_path, split_packages
from .running_python import ADDONS, ROOT, SITE, in_user_venv, sees_system_packages, uses_squashfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_started = False


def start(prefixes: "list[str]") -> None:
    """Put the user's packages, the add-ons and `prefixes` (the layer and the image's venv) before the image's."""
    global _started
    if _started:
        return
    _started = True
    if sys.executable == f"{ROOT}/{INTERPRETER}":
        from . import child

        child.relaunch_if_needed(ROOT, SITE, prefixes)
    # See model/interpreter.py. A program may run sys.orig_argv again.
    getattr(sys, "orig_argv", [""])[0] = sys.executable
    # New venvs link to this.
    sys._base_executable = ROOT + "/bin/python"  # type: ignore[attr-defined]
    if not in_user_venv() or sees_system_packages():
        # user_packages/pack_step.py mounts a SquashFS image to inspect it, and imports nothing from it.
        packed_prefix = USER_SQUASHFS if uses_squashfs() and "_EBTORCH_USE_PACK" not in os.environ else ""
        search_path.SearchPath([*(f"{addon}/env" for addon in ADDONS), *prefixes], packed_prefix).add_directories()
        split_packages.install_finder()
    sys.meta_path.insert(0, ImportHook())


class ImportHook:
    """A meta path finder that patches pip, venv and torch when they are imported."""

    def find_spec(self, name: str, path: "Any" = None, *_: object) -> "Any":
        if name.startswith("pip._internal.commands."):
            from . import pip_guard

            if name.rpartition(".")[2] in pip_guard.COMMANDS:
                pip_guard.install_guard(name.rpartition(".")[2])
        elif name == "venv":
            from . import venv_guard

            return _find_spec_with_patch(venv_guard.patch_venv_module, name, path)
        elif name == "torch" and "_EBTORCH_COUNTED" in os.environ:
            _sync_hip_visible_devices()
        elif name == "torch.utils.cpp_extension":
            from . import extensions

            extensions.set_extensions_directory()
        elif name == "torch.utils.file_baton":
            from . import extensions

            return _find_spec_with_patch(extensions.patch_file_baton, name, path)
        return None


def _find_spec_with_patch(patch: "Any", name: str, path: "Any") -> "Any":
    """Return the module's normal spec, whose loader also calls `patch` on the module after executing it."""
    from importlib.machinery import PathFinder

    spec: Any = PathFinder.find_spec(name, path)
    if not (spec and spec.origin):
        return None
    original_exec_module = spec.loader.exec_module

    def exec_module(module: "Any") -> None:
        original_exec_module(module)
        patch(module)

    spec.loader.exec_module = exec_module
    return spec


def _sync_hip_visible_devices() -> None:
    """Apply the script's CUDA_VISIBLE_DEVICES, which HIP ignores once the launcher has set HIP_VISIBLE_DEVICES."""
    if os.environ.get("HIP_VISIBLE_DEVICES") == os.environ["_EBTORCH_COUNTED"] and "CUDA_VISIBLE_DEVICES" in os.environ:
        os.environ["HIP_VISIBLE_DEVICES"] = os.environ["_EBTORCH_COUNTED"] = os.environ["CUDA_VISIBLE_DEVICES"]
