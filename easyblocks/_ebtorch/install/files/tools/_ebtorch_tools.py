"""The start-up hook of PyTorch-tools. EasyBuild's Python finds the .pth or .start file that names it."""

import os
import sys

_is_started = False


def start() -> None:
    global _is_started
    if _is_started:
        return
    _is_started = True
    from _ebtorch import startup
    from _ebtorch.startup import running_python, search_path

    # eb must build with the packages and the pip that an easyconfig describes.
    is_easybuild = "EB_SCRIPT_PATH" in os.environ
    is_isolated_venv = sys.prefix != sys.base_prefix and not running_python.sees_system_packages()
    has_user_directory = search_path.set_native_path(
        use_user_directory=not is_easybuild, is_isolated_venv=is_isolated_venv
    )
    if is_easybuild:
        return
    from _ebtorch import installed
    from _ebtorch.launcher.native.main import prepare_python
    from _ebtorch.startup.native_pip import PipImportHook

    prepare_python(installed.VALUES)
    if has_user_directory:
        sys.meta_path.insert(0, PipImportHook())
    # It comes first, because it must see each import that the other hook handles.
    sys.meta_path.insert(0, startup.ImportHook())
