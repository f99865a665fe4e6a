"""Read EasyBuild's configuration as eb would, without its side effects."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from easybuild.tools.options import CONFIG_ENV_VAR_PREFIX, EasyBuildOptions


class _Options(EasyBuildOptions):
    def postprocess(self) -> None:
        """Do nothing. The base class would create directories and load plugins."""


def read_options(arguments: Sequence[str] = (), *, with_paths: bool = False) -> Any:
    """Return eb's options for the command line `arguments`. `with_paths` also derives the paths under --prefix."""
    # EasyBuild locates its easyconfigs relative to the eb script.
    needs_script_path = "EB_SCRIPT_PATH" not in os.environ and not shutil.which("eb")
    if needs_script_path:
        os.environ["EB_SCRIPT_PATH"] = str(Path(sys.argv[0]).absolute().with_name("eb"))
    try:
        parser = _Options(go_args=list(arguments), prog="eb", envvar_prefix=CONFIG_ENV_VAR_PREFIX)
        if with_paths:
            parser._postprocess_config()
    finally:
        if needs_script_path:
            del os.environ["EB_SCRIPT_PATH"]
    return parser.options
