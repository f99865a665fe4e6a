"""A directory of packages, and the commands that install into it, in a container or on the host."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from easybuild.tools import environment
from easybuild.tools.build_log import EasyBuildError

from ...model.compiling import HOST_CONFIG_FILES
from ...model.files import is_within
from ...model.layout import HOST
from ...model.layout import LAYER as MOUNT
from ...model.manifest import ImageMetadata
from ...model.urls import find_secrets
from .. import static_files
from ..image.environment import ISOLATED_VARIABLES
from ..image.runtime import Argv, Runtime, get_output_tail, run_command
from . import module_environment
from .requirements import Requirements

# These are subdirectories, because conda must create its prefixes itself.
ENVIRONMENT_SUBDIRECTORY, TOOLS_SUBDIRECTORY = "env", "tools"
PYTHON = f"{MOUNT}/{ENVIRONMENT_SUBDIRECTORY}/bin/python"
# Variables that name host files which pip, conda or git must be able to read.
HOST_FILE_VARIABLES = """
    SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO CONDARC NETRC
    PIP_CERT PIP_CLIENT_CERT PIP_CONFIG_FILE PIP_CONSTRAINT PIP_BUILD_CONSTRAINT PIP_FIND_LINKS
"""


def is_bindable(path: str) -> bool:
    """The runtime provides /dev, /proc and /sys. It binds with nodev, so a bound /dev/null could not be opened."""
    is_provided = any(is_within(path, directory) for directory in ("/dev", "/proc", "/sys"))
    return path.startswith("/") and not is_provided and (os.path.isfile(path) or os.path.isdir(path))


class PipLayer:
    """A venv in the build directory, into which pip installs on the host."""

    base_metadata: ImageMetadata | None = None

    def __init__(self, build_directory: Path, options: dict[str, Any], mount: str = "") -> None:
        self.build_directory, self.options = build_directory, options
        # `pins_directory` collects the files that reproduce the installed versions.
        self.directory, self.pins_directory = build_directory / "layer", build_directory / "records"
        # The environment variables that activating the layer's conda environment sets.
        self.activation: dict[str, str] = {}
        for directory in self.directory, self.pins_directory, build_directory / "tmp", build_directory / "home":
            directory.mkdir()
        self.mount = mount or str(self.directory)
        self.prefix = self.directory / ENVIRONMENT_SUBDIRECTORY
        self.python = self.to_mounted_path(self.prefix / "bin/python")
        self.requirements, self.scripts_directory = Requirements(build_directory), build_directory / "pip-scripts"
        static_files.copy_package(self.scripts_directory)
        static_files.copy_static_directory("layer", self.scripts_directory)
        self.protect_credentials(repr([options, dict(os.environ)]))

    def protect_credentials(self, text: str) -> None:
        """Make the build directory private if `text` has credentials, which pip, git and conda write to files there."""
        if find_secrets(text):
            self.build_directory.chmod(self.build_directory.stat().st_mode & ~0o077)

    def to_mounted_path(self, path: Path) -> str:
        """Return `path`, which is in the layer, as the layer's commands see it."""
        return str(self.mount / path.relative_to(self.directory))

    def get_site_packages(self) -> Path:
        # conda links lib/python3.1 to lib/python3.10 and later.
        return next(path for path in self.prefix.glob("lib/python3*/site-packages") if not path.parent.is_symlink())

    def compile_bytecode(self) -> None:
        """Compile now, because the layer will be read-only. Failures are ignored: some packages ship invalid files."""
        self.run([self.python, "-m", "compileall", "-qq", "-j0", self.to_mounted_path(self.get_site_packages())], None)

    def run(self, command: Argv, name: str | None = "Python", **options: Any) -> str:
        """Run `command` with run_unchecked, and return its output.

        Fail with `name` in the error, unless that is None.
        """
        result = self.run_unchecked(command, **options)
        if result.returncode and name:
            raise EasyBuildError("%s failed while building the layer:\n%s", name, get_output_tail(result))
        return result.stdout

    def query_python(self, subcommand: str, *arguments: str | Path, hermetic: bool = False) -> Any:
        """Run a `subcommand` of files/layer/compiled.py in the layer's Python, and return its JSON result."""
        result_file = self.build_directory / "answer.json"
        self.run(
            [self.python, self.scripts_directory / "compiled.py", subcommand, result_file, *arguments],
            hermetic=hermetic,
        )
        return json.loads(result_file.read_bytes())

    def run_unchecked(
        self,
        command: Argv,
        *,
        variables: Mapping[str, str] | None = None,
        prepend_paths: Mapping[str, str] | None = None,
        binds: Iterable[str] = (),
        stream_output: bool = False,
        hermetic: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        """Run `command` with the layer's Python first on PATH. A container needs `binds` to see the host's files.

        A `hermetic` command gets none of the maintainer's environment variables or configuration files.
        """
        env = {
            "TMPDIR": str(self.build_directory / "tmp"),
            "PIP_NO_CACHE_DIR": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PYTHONNOUSERSITE": "1",
            "PIP_USER": "0",
            "PIP_ROOT_USER_ACTION": "ignore",
            "PIP_REQUIRE_VIRTUALENV": "0",
        }
        if self.options["pip_wheel_dir"]:
            env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.options["pip_wheel_dir"]}
        exports = self._get_entrypoint_variables() | self.activation
        if hermetic:
            exports |= env | {"HOME": str(self.build_directory / "home"), "PIP_CONFIG_FILE": os.devnull}
        exports |= dict(variables or {}) | self.options["pip_env"]
        self.protect_credentials("\n".join(self.requirements.lines))
        # The script overrides the image's variables. Unlike a command line, it cannot be read by other users.
        with tempfile.NamedTemporaryFile("wb", dir=self.build_directory, buffering=0) as script:
            for key in filter(str.isidentifier, exports):
                script.write(os.fsencode(f"command export {key}={shlex.quote(exports[key])}\n"))
            for key, prefix in (*self._get_path_prefixes().items(), *(prepend_paths or {}).items()):
                script.write(os.fsencode(f'export {key}={shlex.quote(prefix)}"${{{key}:+:${key}}}"\n'))
            script.write(b'exec "$@"\n')
            return self._execute_command(["/bin/sh", script.name, *command], env, binds, stream_output, hermetic)

    def describe_hermetic_environment(self) -> dict[str, str]:
        """Return what a hermetic command inherits, for a cache key."""
        return module_environment.replace_locations(self._get_module_variables(), tempfile.gettempdir())

    def _get_module_variables(self) -> dict[str, str]:
        return module_environment.select_variables(os.environ, environment.ORIG_OS_ENVIRON, environment.get_changes())

    def _get_entrypoint_variables(self) -> dict[str, str]:
        return {}

    def _get_path_prefixes(self) -> dict[str, str]:
        """Put the layer first, or the dependencies on PYTHONPATH would shadow the packages that it replaces."""
        return {"PATH": os.path.dirname(self.python), "PYTHONPATH": str(self.get_site_packages())}

    def _execute_command(
        self, command: Argv, env: dict[str, str], binds: Iterable[str], stream_output: bool, hermetic: bool
    ) -> subprocess.CompletedProcess[str]:
        # EB_SCRIPT_PATH turns off the start-up hook of PyTorch-tools.
        inherited = {**self._get_module_variables(), "EB_SCRIPT_PATH": "eb"} if hermetic else os.environ
        return run_command(command, env={**inherited, **env}, cwd=self.build_directory, stream_output=stream_output)


class Layer(PipLayer):
    """A layer that is built in a container, where it is at `mount`.

    `base_metadata` describes the image's Python, and is None if a conda environment provides Python.
    """

    def __init__(
        self,
        runtime: Runtime,
        image: Path,
        build_directory: Path,
        binds: list[str],
        options: dict[str, Any],
        base_metadata: ImageMetadata | None,
        mount: str = MOUNT,
    ) -> None:
        super().__init__(build_directory, options, mount)
        self.runtime, self.image, self.binds, self.base_metadata = runtime, image, binds, base_metadata
        self.tools_directory, self.bind = self.directory / TOOLS_SUBDIRECTORY, f"{self.directory}:{mount}"

    @property
    def tools_environment(self) -> dict[str, str]:
        return {"PATH": self.to_mounted_path(self.tools_directory / "bin")} if self.tools_directory.exists() else {}

    def create_venv(self, base_metadata: ImageMetadata) -> None:
        prefix = self.to_mounted_path(self.prefix)
        self.run([base_metadata.base_python, "-m", "venv", "--without-pip", "--system-site-packages", prefix])
        if base_metadata.in_venv:
            self.add_prefixes([base_metadata.prefix])

    def add_prefixes(self, prefixes: list[str]) -> list[Path]:
        """Let the layer's Python import the packages of `prefixes`, after its own. Returns the files that do that."""
        module = self.get_site_packages() / "_ebtorch_search_path.py"
        pth_file = self.get_site_packages() / "ebtorch-layer.pth"
        shutil.copyfile(static_files.PACKAGE_DIRECTORY / "startup/search_path.py", module)
        pth_file.write_text(
            f"import {module.stem}; {module.stem}.extend_venv({self.to_mounted_path(self.prefix)!a}, {prefixes!a})\n"
        )
        return [module, pth_file]

    def describe_hermetic_environment(self) -> dict[str, str]:
        return self._get_entrypoint_variables() | self.activation

    def _get_entrypoint_variables(self) -> dict[str, str]:
        """Compilers and libraries may be on their paths only after the image's activation and entrypoint."""
        if not self.base_metadata:
            return {}
        return {
            name: value
            for name, value in self.base_metadata.entered.items()
            if self.base_metadata.environment.get(name) != value
        }

    def _get_path_prefixes(self) -> dict[str, str]:
        directories = [os.path.dirname(self.python)]
        tools_environment = self.tools_environment
        if self.base_metadata:
            directories.append(os.path.dirname(self.base_metadata.python))
            tools_environment = tools_environment or self.base_metadata.tools_environment
        return {"PATH": ":".join(filter(None, [*directories, tools_environment.get("PATH")]))}

    def _execute_command(
        self, command: Argv, env: dict[str, str], binds: Iterable[str], stream_output: bool, hermetic: bool
    ) -> subprocess.CompletedProcess[str]:
        inherited = self.runtime.build_environment()
        env = {key: value for key, value in inherited.items() if key not in ISOLATED_VARIABLES} | env
        command_binds = [
            bind for bind in dict.fromkeys([*self.requirements.host_paths, *binds]) if is_bindable(bind.split(":")[0])
        ]
        options: list[str | Path] = ["--pwd", self.build_directory]
        if hermetic:
            options.append("--cleanenv")
        else:
            command_binds = [*_get_configuration_binds(env), *command_binds]
        mounts = [*self.binds, *command_binds, str(self.build_directory), self.bind]
        return self.runtime.run_in_container(
            self.image, command, binds=mounts, options=options, env=env, stream_output=stream_output
        )


def _get_configuration_binds(env: Mapping[str, str]) -> list[str]:
    """Return the binds for the paths in HOST_FILE_VARIABLES, and for the host's pip.conf and the files it names."""
    paths = filter(
        is_bindable, dict.fromkeys(path for key in HOST_FILE_VARIABLES.split() for path in env.get(key, "").split())
    )
    # A directory such as /tmp must stay writable.
    binds = [path if os.path.isdir(path) else f"{path}:{path}:ro" for path in paths]
    if any(map(os.path.exists, HOST_CONFIG_FILES)):
        binds.append(f"/etc:{HOST}/etc:ro")
    return binds
