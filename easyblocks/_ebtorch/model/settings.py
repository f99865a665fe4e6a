"""The launcher's settings. The easyblock writes their values to the installation's _ebtorch/installed.py."""

import os
import sys

from .errors import suppress
from .files import to_filesystem_encoding


class Settings:
    module: str
    root: str
    revision: str
    # What users' compiled packages depend on, and the CPU architecture that they are for.
    build: str
    architecture: str

    runtime: str
    # The runtime's configuration file, and the directories of its SquashFS tools.
    runtime_configuration: str
    tool_path: str
    compression: str
    can_mount_squashfs: bool
    setuid: bool
    hides_devices: bool
    shared_container: bool

    required_binds: "list[str]"
    optional_binds: "list[str]"
    own_binds: "list[str]"
    # These let a child Python start without the launcher. See startup/child.py.
    interpreter_binds: "list[str]"
    automatic_binds: bool
    run_on_host: "list[str]"

    image_paths: "list[str]"
    # The image's non-empty directories near the root, which a bind at the same path would shadow.
    image_directories: "list[str]"
    image_labels: str
    locales: "list[str]"
    entrypoint: "list[str]"
    python: str
    # Such as 3.12, or 3.14t for a free-threaded build.
    python_version: str
    scripts: "dict[str, str]"
    programs: "dict[str, str]"

    # The environment variables that belong to the host's software.
    isolated: "list[str]"
    # The environment variables that the image sets, and those that $WITH_CONDA or a conda environment's scripts add.
    image_env: "dict[str, str]"
    activation: "dict[str, str]"
    image_pythonpath: str
    image_search_paths: "list[str]"
    venv_sites: "list[str]"
    # Those, and the base interpreter's own site directories.
    site_directories: "list[str]"
    search_path_prefixes: "dict[str, str]"
    tools_env: "dict[str, str]"
    container_env: "dict[str, str]"
    container_paths: "dict[str, str]"
    multinode_env: "dict[str, str]"
    master_addr_suffix: str

    gpu_flag: bool
    gpu_per_task: bool
    # From the table in accelerators.py, which explains them.
    devices: "list[str]"
    flag: str
    flag_if_hidden: str
    visibility_variables: "list[str]"
    duplicate_visibility_variables: "list[str]"
    device_count_variable: str
    caches: "dict[str, str]"
    driver_variables: "list[str]"
    torchrun_workers: str

    def __init__(self, values: "dict[str, object]") -> None:
        vars(self).update(values if sys.getfilesystemencoding() == "utf-8" else to_filesystem_encoding(values))

    @property
    def site_packages(self) -> str:
        return f"lib/python{self.python_version}/site-packages"

    def warn(self, message: str) -> None:
        with suppress(OSError):
            os.write(2, os.fsencode(f"{self.module}: {message}\n"))
