"""Install the launcher and its settings in a revision."""

from __future__ import annotations

import os
import pprint
from pathlib import Path
from typing import Any

from ...model import accelerators, compiling, layout
from ...model.manifest import ContainerManifest
from ...model.settings import Settings
from .. import static_files
from ..image import environment
from ..image.runtime import run_command
from ..render import render_template

# The system Python of a node. EL8 has only the second.
HOST_PYTHONS = ("/usr/bin/python3", "/usr/libexec/platform-python")


def build_launcher_settings(manifest: ContainerManifest) -> dict[str, Any]:
    """Return the value of each field of the launcher's Settings."""
    metadata = manifest.facts
    return {
        # A parameter reaches the launcher if Settings has a field of its name.
        **{name: value for name, value in manifest.options._asdict().items() if name in Settings.__annotations__},
        "module": manifest.module,
        "root": manifest.root,
        "revision": manifest.revision,
        "build": manifest.build,
        "architecture": manifest.architecture,
        "runtime": manifest.runtime,
        "runtime_configuration": manifest.runtime_configuration,
        "tool_path": manifest.tool_path,
        "compression": manifest.compression,
        "hides_devices": manifest.hides_devices,
        "optional_binds": manifest.optional_binds,
        "image_paths": manifest.image_paths,
        "can_mount_squashfs": manifest.can_mount_squashfs,
        "locales": manifest.locales,
        "venv_sites": manifest.venv_sites,
        "search_path_prefixes": manifest.search_path_prefixes,
        **accelerators.get_launcher_settings(manifest.accelerator, metadata.torch_version or ""),
        "container_env": manifest.network_env | manifest.options.container_env,
        "interpreter_binds": _get_interpreter_binds(manifest),
        "setuid": manifest.join != "namespace",
        "required_binds": manifest.options.binds,
        "own_binds": [
            *manifest.own_binds(manifest.revision),
            f"{manifest.revision}/libexec/profile.sh:/etc/profile:ro",
        ],
        "site_directories": [*manifest.venv_sites, *metadata.site_directories],
        "image_directories": metadata.folders,
        "image_labels": metadata.labels,
        "entrypoint": metadata.entrypoint,
        "python": metadata.base_python,
        "python_version": metadata.python_abi,
        "scripts": {name: metadata.scripts[name] for name in manifest.commands if name in metadata.scripts},
        "programs": {name: metadata.programs[name] for name in manifest.commands if name in metadata.programs},
        "isolated": environment.ISOLATED_VARIABLES,
        "image_env": environment.get_image_variables(metadata),
        "activation": metadata.activation,
        "image_pythonpath": metadata.activated.get("PYTHONPATH", ""),
        "image_search_paths": [metadata.activated.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")],
        "tools_env": metadata.tool_defaults
        | compiling.get_pip_variables(manifest.options.gpu_targets, manifest.options.torch_index_url),
    }


def format_child_script(manifest: ContainerManifest) -> str:
    """Return bin/python as a container sees it. The second line is for debuggers, which pass the file to a shell."""
    return f'#!{manifest.root}/{layout.INTERPRETER} -X\nexec "$0" "$@"\n'


def _get_interpreter_binds(manifest: ContainerManifest) -> list[str]:
    """Return the bind for the child script, if its shebang is usable.

    Linux before 5.1 reads only 127 bytes of a shebang, and no version supports quoting in it.
    """
    is_valid_shebang = (
        len(format_child_script(manifest).encode().splitlines()[0]) < 127 and len(manifest.root.split()) == 1
    )
    bind = f"{manifest.revision}/libexec/interpreter:{manifest.root}/interpreter:ro"
    return [bind] if is_valid_shebang and manifest.needs_no_variables else []


def format_settings_module(values: dict[str, Any]) -> str:
    """Return the ASCII source of installed.py."""
    text = f"# To change a value, change the easyconfig and rebuild.\nVALUES = {pprint.pformat(values, width=120)}\n"
    return text.encode("ascii", "backslashreplace").decode()


def install_launcher(manifest: ContainerManifest, libexec: Path) -> None:
    libraries = manifest.facts.environment.get("LD_LIBRARY_PATH", "").replace(layout.DRIVER, "").strip(":")
    prefix = ["/usr/bin/env", f"LD_LIBRARY_PATH={libraries}"] if libraries else []
    copy_launcher(build_launcher_settings(manifest), libexec, [*prefix, manifest.facts.base_python])
    (libexec / "activation").symlink_to(libexec / "entry")


def copy_launcher(values: dict[str, Any], libexec: Path, image_python: list[str]) -> None:
    """Copy the launcher with the settings `values`. `image_python` is an argv, and empty for PyTorch-tools."""
    static_files.copy_file_contents(static_files.PACKAGE_DIRECTORY / "launcher/shell", libexec)
    static_files.copy_package(libexec / "python")
    shell_settings = render_template("settings.sh", **values, host_pythons=HOST_PYTHONS, image_python=image_python)
    files = {"settings.sh": shell_settings, "python/_ebtorch/installed.py": format_settings_module(values)}
    for name, text in files.items():
        (libexec / name).write_text(text, encoding="utf-8")
    # An installation is read-only, so a Python without matching bytecode would compile at every start.
    for python in filter(os.path.isfile, [*HOST_PYTHONS, os.environ.get("EBTORCH_HOST_PYTHON", "")]):
        run_command([python, "-I", "-m", "compileall", "-q", libexec / "python/_ebtorch"], env={})
