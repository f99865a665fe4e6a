"""Make pip choose, build and cache packages for the module's torch.

The work is done with pip's own options: constraints, a cache directory and build requirements. pip has no interface for
plugins, so a few of its internals are wrapped to pass them. The tests try an old and the newest release.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Iterator, NoReturn

from ..model import compiling, interconnect
from ..model.distributions import find_distributions
from ..model.names import canonicalize_name
from . import pip_settings, pip_user_directory, running_python, stub_wheels, torch_compatibility

BUILD_COMMANDS = ("install", "wheel", "download", "lock")
COMMANDS = (*BUILD_COMMANDS, "uninstall", "cache", "config", "index", "list", "freeze")
NEWEST_TESTED_PIP = "26.3.1"
# The sys.path of the running pip, as JSON, for a pip that starts in one of its isolated build environments.
_PARENT_PATH = "_EBTORCH_PIP_PATH"
# In the name of the temporary directory of an isolated build environment.
_BUILD_ENVIRONMENT = "/pip-build-env-"
# One for each running command. A program may call pip's main() any number of times.
_guards: list[Guard] = []


def install_guard(command: str) -> None:
    """Call this before pip imports the module of `command`. Later, pip refuses all imports, so they all happen here."""
    try:
        _wrap_commands()
        if command in BUILD_COMMANDS:
            _wrap_installer()
    except (ImportError, AttributeError) as error:
        # That pip must be able to remove itself.
        if command == "install" and not any(argument.startswith("pip==") for argument in sys.argv):
            sys.exit(
                f"ERROR: pip {import_module('pip').__version__} has changed inside ({error}), so this module cannot "
                f"keep its torch safe. Run 'python -m pip install --force-reinstall pip=={NEWEST_TESTED_PIP}'."
            )


def _import_pip_module(module: str) -> Any:
    return import_module(f"pip._internal.{module}")


def _wrap_commands() -> None:
    base = _import_pip_module("cli.base_command").Command
    main = base.main
    if main.__module__ == __name__:
        return

    def guarded_main(command: Any, argv: list[str]) -> Any:
        run = command.run
        command.run = lambda options, arguments: _run_command(command, run, argv, options, arguments)
        try:
            return main(command, argv)
        finally:
            del command.run

    base.main = guarded_main
    pip_settings.add_host_config_files(_import_pip_module("configuration"))


def _wrap_installer() -> None:
    installing, building = _import_pip_module("req"), _import_pip_module("req.req_install")
    install, load = installing.install_given_reqs, building.load_pyproject_toml
    if load.__module__ == __name__:
        return

    def checked_install(requirements: list[Any], *args: Any, **options: Any) -> Any:
        return install(_guards[-1].check_install(requirements, options) if _guards else requirements, *args, **options)

    def load_with_torch(*args: Any, **options: Any) -> Any:
        build_system = load(*args, **options)
        return _guards[-1].add_torch_to_build_system(build_system) if _guards else build_system

    installing.install_given_reqs, building.load_pyproject_toml = checked_install, load_with_torch


def _run_command(command: Any, run: Any, argv: list[str], options: Any, arguments: list[str]) -> Any:
    if pip_settings.lacks_required_venv(command, options):
        print("ERROR: Could not find an activated virtualenv (required).", file=sys.stderr)
        return pip_settings.VIRTUALENV_NOT_FOUND
    pip_settings.relocate_paths(options)
    pip_settings.undo_venv_defaults(options)
    if command.name not in (*BUILD_COMMANDS, "uninstall", "cache"):
        return run(options, arguments)
    try:
        with Guard(command.name, options).activate() as active:
            return active.run(run, arguments)
    except _RetryWithIndexError as retry:
        return subprocess.call([sys.executable, *_get_pip_launcher(), command.name, *retry.args, *argv])


def _get_pip_launcher() -> list[str]:
    """Return the interpreter's arguments that start this very pip, which may be in a zipapp or another Python's."""
    directory = import_module("pip").__path__[0]
    if not os.path.isdir(directory):
        return [directory]
    runner = os.path.join(directory, "__pip-runner__.py")
    return [runner] if os.path.exists(runner) else ["-m", "pip"]


def _get_search_path() -> list[str]:
    """Return the directories of the module's packages. Build isolation takes them off sys.path."""
    if _PARENT_PATH in os.environ and any(_BUILD_ENVIRONMENT in path for path in sys.path):
        return list(json.loads(os.environ[_PARENT_PATH]))
    return stub_wheels.get_package_directories()


class _RetryWithIndexError(Exception):
    """Rerun pip with the options in `args`, because PyTorch's index may have a compatible build."""


class Guard:
    """The rules for one run of pip's `command`, whose parsed `options` it changes."""

    def __init__(self, command: str, options: Any) -> None:
        self.command, self.options, self.search_path = command, options, _get_search_path()
        self.may_replace = os.environ.get(torch_compatibility.REPLACE_TORCH_VARIABLE) == "1"
        self.torch = None if self.may_replace else torch_compatibility.find_importable_torch(self.search_path)
        self.packages: dict[str, metadata.Distribution] = {}
        if self.torch and command in BUILD_COMMANDS:
            self.packages = torch_compatibility.find_importable_packages(path=self.search_path)
        if os.environ.get(compiling.IN_LAYER_VARIABLE):
            # What conda or an earlier pip has put into the layer is the module's too.
            provided = self.packages
        elif self.packages and not torch_compatibility.is_user_installed(self.packages["torch"]):
            provided = torch_compatibility.find_importable_packages(include_user=False, path=self.search_path)
        else:
            provided = {}
        self.protected = {name: provided[name] for name in torch_compatibility.get_protected_versions(provided)}
        self.installs_to_user_directory = running_python.installs_to_user_directory()
        self.cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def activate(self) -> Iterator[Guard]:
        """Undo all changes to the process on exit, because a program that has called pip's main() continues."""
        with self.cleanup:
            self.scratch = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pip-module-")))
            _guards.append(self)
            self.cleanup.callback(_guards.pop)
            variables = {
                **compiling.get_gpu_build_variables(_get_gpu_targets()),
                _PARENT_PATH: json.dumps(self.search_path),
            }
            for name in variables.keys() - os.environ.keys():
                os.environ[name] = variables[name]
                self.cleanup.callback(os.environ.pop, name, None)
            yield self

    def raise_error(self, message: str) -> NoReturn:
        raise _import_pip_module("exceptions").CommandError(message)

    def run(self, run: Any, arguments: list[str]) -> Any:
        options = self.options
        if self.installs_to_user_directory and self.command in ("install", "uninstall"):
            pip_user_directory.allow_removal(_import_pip_module("req.req_uninstall").UninstallPathSet)
            if self.command == "uninstall":
                pip_user_directory.begin_change(self.raise_error, self.cleanup)
        if self.command == "cache":
            return self.run_cache_command(run, arguments)
        self.select_cache_directory()
        fills_build_environment = self.command == "install" and _BUILD_ENVIRONMENT in (options.prefix_path or "")
        # A backend's dynamic requirements get a pip of their own, which would download a torch for them.
        if fills_build_environment and not any(argument.startswith("torch @ file:") for argument in arguments):
            arguments = self.replace_family(arguments)
        constrains = self.command == "install" and self.protected and not self.is_standalone()
        if constrains:
            options.constraints = [*options.constraints, self.write_constraints()]
        try:
            return run(options, arguments)
        except _import_pip_module("exceptions").DistributionNotFound as error:
            if constrains and re.search("ResolutionImpossible|found for (torch|triton)", str(error)):
                self.raise_error(f"{error}\n{self.get_torch_hint()}")
            raise

    def is_standalone(self) -> bool:
        """Return whether `pip install` ignores the installed packages, and fills a directory that has none."""
        prefix = self.options.prefix_path
        return bool(
            self.options.target_dir or (prefix and (self.options.ignore_installed or _BUILD_ENVIRONMENT in prefix))
        )

    def select_cache_directory(self) -> None:
        if self.torch and self.options.cache_dir:
            gpus = re.findall(r"[\w.+]+", " ".join(os.environ.get(name, "") for name in compiling.GPU_ARCH_VARIABLES))
            name = "-".join([torch_compatibility.compute_build_tag(self.torch), *gpus])[:200]
            self.options.cache_dir = os.path.join(self.options.cache_dir, name)
        elif self.may_replace and self.command != "cache":
            # Which torch a wheel is built for is then not known.
            self.options.cache_dir = None

    def run_cache_command(self, run: Any, arguments: list[str]) -> Any:
        """`purge` and `remove` apply to the subdirectories of all builds of torch, `list` and `info` to this one's."""
        options = self.options
        if arguments[:1] in (["purge"], ["remove"]) and options.cache_dir:
            statuses = []
            for directory in (*sorted(glob.glob(f"{glob.escape(options.cache_dir)}/torch-*")), options.cache_dir):
                options.cache_dir = directory
                statuses.append(run(options, arguments))
            return max(statuses)
        if arguments[:1] != ["dir"]:
            self.select_cache_directory()
        return run(options, arguments)

    def get_torch_hint(self) -> str:
        version = self.protected["torch"].version
        return (
            f"The module has torch {version}, and pip keeps it, with the packages that it pins. "
            "Nothing was installed. Choose releases that are compatible with it. "
            f"To have another torch, set {torch_compatibility.REPLACE_TORCH_VARIABLE}=1."
        )

    def write_constraints(self) -> str:
        """Write a constraints file that keeps the protected packages, and return its path."""
        uninstalled_pins = [
            line
            for name, line in torch_compatibility.get_exact_pins(self.protected["torch"]).items()
            if name not in self.protected
        ]
        # pip needs a wheel for a package that it must reinstall, or that a user-installed one shadows.
        reinstalls = self.options.force_reinstall or self.options.ignore_installed
        needs_stub = {
            name: package
            for name, package in self.protected.items()
            if reinstalls or _get_visible_version(name) != package.version
        }
        lines = stub_wheels.write_stub_wheels(self.scratch / "installed", needs_stub)
        lines += [f"{name}=={package.version}" for name, package in self.protected.items() if name not in needs_stub]
        path = self.scratch / "the-modules-torch.txt"
        path.write_text("".join(f"{line}\n" for line in lines + uninstalled_pins))
        return str(path)

    def add_torch_to_build_system(self, build_system: Any) -> Any:
        """Add stub wheels for torch's family to a build system. Many import torch without requiring it."""
        if not build_system:
            return build_system
        return build_system._replace(requires=self.replace_family(build_system.requires))

    def replace_family(self, lines: list[str]) -> list[str]:
        """Return the build requirements in `lines`, with stub wheels for the installed packages of torch's family."""
        names = [canonicalize_name(re.split(r"[^\w.-]", line.strip())[0]) for line in lines]
        if not self.torch:
            if "torch" in names:
                self.refuse_second_torch_in_layer()
            return lines
        family = {name: package for name, package in self.packages.items() if compiling.TORCH_FAMILY.fullmatch(name)}
        stubs = stub_wheels.write_stub_wheels(
            self.scratch / "for-builds", family, for_builds=True, search_path=self.search_path
        )
        return stubs + [line for name, line in zip(names, lines) if name not in family]

    def refuse_second_torch_in_layer(self) -> None:
        if os.environ.get(compiling.IN_LAYER_VARIABLE):
            self.raise_error(
                "An sdist would be built against another torch than the one that this layer gets. Lock the "
                "module with 'ebtorch lock', or move that package to an add-on. In conda_env, take torch from conda."
            )

    def check_install(self, requirements: list[Any], destination: dict[str, Any]) -> list[Any]:
        """Return the requirements to install. `destination` has the keyword arguments of install_given_reqs."""
        has_torch = any(canonicalize_name(item.name) == "torch" and not _is_stub(item) for item in requirements)
        if _BUILD_ENVIRONMENT in (destination.get("prefix") or ""):
            if has_torch and not self.torch:
                self.refuse_second_torch_in_layer()
            return requirements
        if not self.is_standalone():
            requirements = self.check_compatibility(requirements)
        if has_torch and self.torch:
            for requirement in requirements:
                if self.is_built_locally(requirement) and _depends_on_torch(requirement):
                    self.raise_error(
                        f"{requirement.name} has been built against torch {self.torch.version}, and pip would put "
                        "another beside it. Nothing was installed. Add --no-deps, or install torch into a venv first."
                    )
        if (
            requirements
            and self.installs_to_user_directory
            and destination.get("use_user_site")
            and not destination.get("root")
        ):
            pip_user_directory.begin_change(self.raise_error, self.cleanup)
        return requirements

    def is_built_locally(self, requirement: Any) -> bool:
        """Return whether pip builds it from source in this run, or has cached the wheel from an earlier build."""
        cache = self.options.cache_dir
        return bool(requirement.source_dir or (cache and str(requirement.local_file_path).startswith(cache + os.sep)))

    def check_compatibility(self, requirements: list[Any]) -> list[Any]:
        """Reject incompatible builds, which constraints cannot distinguish. Returns `requirements` without stubs."""
        for name in {canonicalize_name(item.name) for item in requirements}.intersection(interconnect.MPI_PROJECTS):
            if site_mpi := os.environ.get(interconnect.HOST_MPI_VARIABLE):
                self.raise_error(
                    f"{name} would shadow the mpirun of {site_mpi}, which this module uses. Install mpi4py without it."
                )
            print(f"WARNING: {name} brings an mpirun of its own, which now comes before the site's.", file=sys.stderr)
        if not self.protected:
            return requirements
        requirements = [item for item in requirements if not _is_stub(item)]
        for requirement in requirements:
            name = canonicalize_name(requirement.name)
            if name in self.protected:
                self.raise_error(
                    f"pip would shadow the module's {name} with {requirement.link.filename}.\n{self.get_torch_hint()}"
                )
            for package in _read_wheel(requirement):
                if mismatch := torch_compatibility.describe_build_mismatch(
                    package, self.protected["torch"], requirement.link.filename
                ):
                    self.refuse_build(name, mismatch)
        return requirements

    def refuse_build(self, name: str, mismatch: str) -> NoReturn:
        index = os.environ.get(compiling.TORCH_INDEX_VARIABLE, "")
        if not compiling.TORCH_FAMILY.fullmatch(name):
            self.raise_error(
                f"{mismatch}. Nothing was installed. Choose a compatible build, or add --no-binary {name}."
            )
        page = f"{index.rstrip('/')}/{name}/"
        # A pipe cannot be read twice.
        can_repeat = all(os.path.isfile(file) and not file.startswith("/dev/") for file in self.options.requirements)
        if index and can_repeat and not self.options.no_index and page not in self.options.find_links:
            raise _RetryWithIndexError(f"--find-links={page}")
        official = f"https://download.pytorch.org/whl/{torch_compatibility.get_accelerator_label(self.protected['torch'])}/{name}/"
        self.raise_error(f"{mismatch}. Nothing was installed. For a compatible build, add --find-links {official}")


def _get_visible_version(name: str) -> str:
    return next((package.version for package in find_distributions(name=name)), "")


def _read_wheel(requirement: Any) -> Iterator[metadata.Distribution]:
    path = requirement.local_file_path or ""
    return find_distributions(path=[path] if path.endswith(".whl") else [])


def _is_stub(requirement: Any) -> bool:
    return any(map(torch_compatibility.is_stub, _read_wheel(requirement)))


def _depends_on_torch(requirement: Any) -> bool:
    """Return whether a locally built package requires torch, or is linked to it, as torch-scatter is."""
    if torch_compatibility.requires_torch(requirement.metadata.get_all("Requires-Dist") or []):
        return True
    if not requirement.is_wheel:
        # An old pip is about to run `setup.py install` or `setup.py develop`.
        script = Path(requirement.setup_py_path)
        return script.exists() and b"torch" in script.read_bytes()
    with zipfile.ZipFile(requirement.local_file_path) as wheel:
        libraries = [name for name in wheel.namelist() if re.search(r"\.so(\.\d+)*$", name)]
        return any(re.search(compiling.TORCH_LIBRARY, wheel.read(name)) for name in libraries)


def _get_gpu_targets() -> list[str]:
    """Return the site's GPU targets, or an empty list if there is no GPU compiler."""
    toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", os.environ.get("ROCM_PATH"), "/opt/rocm"]
    path = os.pathsep.join([os.environ.get("PATH", ""), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)])
    has_compiler = shutil.which("nvcc", path=path) or shutil.which("hipcc", path=path)
    return os.environ.get(compiling.GPU_TARGETS_VARIABLE, "").split() if has_compiler else []
