"""Call the launcher's functions directly, with no installation and no container."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.install import static_files
from easybuild.easyblocks.generic._ebtorch.launcher.container import dispatch
from easybuild.easyblocks.generic._ebtorch.main import load_command
from easybuild.easyblocks.generic._ebtorch.model.accelerators import ACCELERATORS
from easybuild.easyblocks.generic._ebtorch.model.invocation import Invocation, Layers
from easybuild.easyblocks.generic._ebtorch.model.settings import Settings

from . import REPO

PACKAGE = REPO / "easyblocks/_ebtorch"
EMPTY_FACTORIES = {"list[str]": list, "dict[str, str]": dict, str: str, bool: bool}


def make_settings(accelerator="cpu", **values):
    """Return the Settings of an installation for `accelerator`. Fields that are not in `values` are empty."""
    empty = {name: EMPTY_FACTORIES[kind]() for name, kind in Settings.__annotations__.items()}
    defaults = {"module": "PyTorch/1", "root": "/sw", "python": sys.executable, "python_version": "3.11"}
    defaults["device_count_variable"] = ACCELERATORS[accelerator].device_count_variables.get(
        values.pop("torch", ""), ""
    )
    return Settings(empty | ACCELERATORS[accelerator]._asdict() | defaults | values)


@functools.cache
def get_code_root():
    """Return a directory that contains an installation's Python code."""
    directory = Path(tempfile.mkdtemp(prefix="ebtorch-code-"))
    atexit.register(shutil.rmtree, directory)
    static_files.copy_static_directory("libexec", directory / "libexec")
    static_files.copy_package(directory / "libexec/python")
    return str(directory)


def make_invocation(command="python", env="", **state):
    """Return an Invocation on the node `here`. `env` is a dict, or assignments such as "A=1 B=2"."""
    name, *arguments = command.split()
    env = parse_environment(env) if isinstance(env, str) else dict(env)
    defaults = {"node": "here", "pid": os.getpid(), "ignored_signals": [], "blocked_signals": [], "limits": {}}
    return Invocation(name=name, arguments=arguments, env=env, **defaults | state)


def make_layers(**values):
    return Layers(**{"packages": "", "addons": [], "addon_commands": []} | values)


def get_command_environment(command, env, accelerator="cpu", **values):
    """Return the environment that `command` gets when it is invoked in the container."""
    return dispatch.plan_exec(
        make_settings(accelerator, **values), make_invocation(command, env), make_layers(), load_command
    )[1].env


def parse_environment(text):
    return dict(assignment.split("=", 1) for assignment in text.split())
