"""Install a conda environment in a layer, and record its versions."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError

from ...model.names import canonicalize_name
from ...model.urls import strip_credentials
from .. import credentials
from . import layer_pip
from .compiling import Compiler
from .environment_file import EnvironmentFile
from .layer import Layer

CONFIGURATION_FILES = ("~/.condarc", "~/.mambarc", "~/.conda/.condarc", "~/.config/conda/.condarc")


def find_conda() -> Path:
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not tool:
        raise EasyBuildError(
            "conda_env and conda_tools need micromamba, mamba or conda on PATH. List one in builddependencies"
        )
    return Path(tool).resolve()


def run_conda(layer: Layer, prefix: str | Path, *arguments: str | Path, stream_output: bool = True) -> str:
    """Run the host's tool in the container, so that it solves for the image's C library."""
    tool = find_conda()
    tool_prefix = tool.parent.parent
    mounted_tool = tool if (tool_prefix / "conda-meta").is_dir() else Path("/ebtorch-tool", tool.name)
    bind = f"{tool_prefix}:{tool_prefix}:ro" if mounted_tool == tool else f"{tool}:{mounted_tool}:ro"
    cache = layer.build_directory / "conda"
    variables = {
        "MAMBA_ROOT_PREFIX": str(cache),
        "CONDA_PKGS_DIRS": str(cache / "pkgs"),
        "CONDA_REGISTER_ENVS": "false",
    }
    # An older conda has no --yes for `env create`. The image's PYTHONPATH is not for conda's own Python.
    variables |= {"CONDA_ALWAYS_YES": "true", "MAMBA_ALWAYS_YES": "true", "PYTHONPATH": ""}
    # conda stores channel URLs in its cache, including those from its configuration files.
    paths = map(os.path.expanduser, [*CONFIGURATION_FILES, os.environ.get("CONDARC", "")])
    for path in filter(os.path.isfile, paths):
        layer.protect_credentials(Path(path).read_text(errors="replace"))
    return layer.run(
        [mounted_tool, *arguments, "--prefix", prefix],
        tool.name,
        variables=variables,
        binds=[bind],
        stream_output=stream_output,
    )


def create_environment(layer: Layer, specification: Path) -> None:
    """Install conda's packages. conda would give the pip: section to a pip or uv that lacks the module's rules."""
    environment_file = EnvironmentFile(specification)
    layer.requirements.add_lines(environment_file.pip, str(specification), layer.build_directory)
    layer.requirements.files.append(str(specification))
    layer.protect_credentials(environment_file.text)
    conda_only_file = layer.build_directory / f"plain-{specification.stem}.yml"
    try:
        conda_only_file.write_text(environment_file.strip_pip_section(), encoding="utf-8")
        run_conda(layer, layer.to_mounted_path(layer.prefix), "env", "create", "--file", conda_only_file)
    finally:
        credentials.redact_files([conda_only_file])
    if not (layer.prefix / "bin/python").is_symlink():
        raise EasyBuildError("%s installs no Python. Add python to its dependencies", specification.name)
    _write_activation_script(layer.prefix, environment_file.variables)
    layer.activation = _read_activation(layer)


def install_pip_section(compiler: Compiler, specification: Path) -> None:
    if lines := [line for _, line in EnvironmentFile(specification).pip]:
        layer_pip.install_pip_section(compiler, lines)


def _read_activation(layer: Layer) -> dict[str, str]:
    """Return the variables that activating the environment sets, such as CC for conda's compilers."""
    before, after = layer.build_directory / "before-activation", layer.build_directory / "after-activation"
    script = layer.scripts_directory / "activate.sh"
    layer.run(["bash", script, layer.to_mounted_path(layer.prefix), before, after], "conda's activation", hermetic=True)
    added = set(after.read_bytes().split(b"\0")) - set(before.read_bytes().split(b"\0"))
    before.unlink()
    after.unlink()
    return {name: value for name, _, value in (os.fsdecode(item).partition("=") for item in sorted(added))}


def _write_activation_script(prefix: Path, variables: dict[str, str]) -> None:
    """Export the packages' variables and then `variables` in an activation script.

    conda sets them before it runs the scripts, but the probe runs only the scripts.
    """
    values = {}
    for path in sorted(prefix.glob("etc/conda/env_vars.d/*")):
        values.update(json.loads(path.read_bytes()))
    if values := values | variables:
        script = prefix / "etc/conda/activate.d/00-variables.sh"
        script.parent.mkdir(parents=True, exist_ok=True)
        lines = [f"export {shlex.quote(f'{name}={value}')}\n" for name, value in values.items()]
        script.write_text("".join(lines), encoding="utf-8")


def export_environment(layer: Layer, specification: Path) -> None:
    """Write an environment.yml that reproduces the installed versions."""
    environment_file = EnvironmentFile(specification)
    exported = run_conda(layer, layer.to_mounted_path(layer.prefix), "env", "export", stream_output=False)
    # conda writes a path as the name, which micromamba refuses, and adds a channel that needs a licence.
    exported = re.sub(r"(?m)^(name|prefix|variables):.*\n( .*\n)*", "", strip_credentials(exported))
    if not re.search(r"\bdefaults\b", environment_file.text):
        exported = re.sub(r"(?m)^ *- defaults\n", "", exported)
    # Its pip: section has only versions, which another package of that name on another index may have too.
    if section := re.search(r"(?m)^( *)- pip:\n((?:\1 +- .*\n)*)", exported):
        pins = layer_pip.freeze_requirements(layer)
        projects = map(canonicalize_name, re.findall(r"(?m)^ *- \W?([\w.-]+)", section[2]))
        lines = [*layer_pip.format_index_options(layer), *(pins[project] for project in projects if project in pins)]
        items = "".join(f"{section[1]}  - {_quote_yaml(line)}\n" for line in lines)
        exported = exported[: section.start(2)] + items + exported[section.end(2) :]
    if environment_file.variables:
        exported += "variables:\n" + "".join(
            f"  {name}: {_quote_yaml(text)}\n" for name, text in environment_file.variables.items()
        )
    (layer.pins_directory / "environment.yml").write_text(exported, encoding="utf-8")


def _quote_yaml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def finalize_layer(layer: Layer) -> None:
    """Redact conda's metadata and select a libstdc++. Call this after conda has installed into the layer."""
    credentials.redact_files(layer.directory.glob("*/conda-meta/*"))
    _prefer_newer_cxx_library(layer)


def _prefer_newer_cxx_library(layer: Layer) -> None:
    """Load the layer's libstdc++ at Python's start-up if it is newer than the image's.

    A process uses the first libstdc++ that it loads. torch would load the image's, which may be too old for conda's
    packages and for what its compilers build, and no search path overrides an RPATH.
    """

    def parse_release_number(path: str | Path) -> int:
        return int(str(path).rpartition(".")[2])

    name = "libstdc++.so.6.0.*[0-9]"
    layer_library = max(layer.directory.glob(f"*/lib/{name}"), key=parse_release_number, default=None)
    # The system's, and that of a Python from conda.
    directories = ["/usr/lib64", "/usr/lib"]
    if layer.base_metadata:
        directories.append(f"{Path(layer.base_metadata.base_python).parents[1]}/lib")
    listing = layer.run(["find", *directories, "-maxdepth", "2", "-name", name], None)
    if layer_library and all(
        parse_release_number(layer_library) > parse_release_number(path) for path in re.findall(r"(?m)^/.*\d$", listing)
    ):
        (layer.get_site_packages() / "0-libstdc++.pth").write_text(
            f"import _ctypes; _ctypes.dlopen({layer.to_mounted_path(layer_library)!a})\n"
        )
