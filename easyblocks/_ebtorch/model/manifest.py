"""The manifest of a revision, as any release has stored it in libexec/record.json. Field names are stored keys.

Format 1 is that of 0.1.0. It lacks the fields that have a default, and its installation has no revisions.
The key `kind` selects the class. Earlier releases ignore it, and infer the kind from `has_launcher` and `base`.
"""

# ruff: noqa: RUF012 (manifests are immutable, so its defaults can be shared)
import json
import os
import re
from typing import Any, NamedTuple

from . import layout, migrations
from .accelerators import ACCELERATORS, Accelerator
from .errors import CommandError
from .inputs import InputFile

FORMAT = 2
MANIFEST_PATH = "libexec/record.json"
INVENTORY_PATH = "libexec/contents.json"
LAYER_FILE = "layer.sqsh"
# The shell's and Python's own variables, and the search paths, which are extended rather than replaced.
NOT_ACTIVATION = {"_", "SHLVL", "PWD", "OLDPWD", "PS1", "LC_CTYPE", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH"}


class ImageMetadata(NamedTuple):
    """What install/files/probe/describe.py reports. Paths are those in the container."""

    python: str
    base_python: str
    python_version: str
    prefix: str
    in_venv: bool
    sys_path: "list[str]"
    has_pip: bool
    has_torch: bool
    packages: "dict[str, str]"
    scripts: "dict[str, str]"
    programs: "dict[str, str]"
    jupyter_prefix: "str | None"
    folders: "list[str]"
    labels: str
    # The environment variables after $WITH_CONDA or a conda environment's scripts, and as the image sets them.
    activated: "dict[str, str]"
    environment: "dict[str, str]" = {}
    # With a command appended, these arguments run the image's entrypoint and then that command.
    entrypoint: "list[str]" = []
    # `activated`, after the entrypoint. That may depend on the node, so these are only for building.
    entered: "dict[str, str]" = {}
    # Which of cc, c++, git and the GPUs' compilers exist. Older manifests lack this key.
    compilers: "list[str]" = []
    has_headers: bool = True
    # Defaults that conda_tools need. Its PATH comes after the bin directories of Python, and before the image's PATH.
    tools_environment: "dict[str, str]" = {}
    torch_error: "str | None" = None
    torch_version: "str | None" = None
    accelerator: "str | None" = None
    accelerator_version: "str | None" = None
    # HIP's version, if the build also reports ROCm's.
    runtime_version: "str | None" = None
    # sys.abiflags has "t" in a free-threaded build.
    abiflags: str = ""
    # The result of site.getsitepackages().
    site_directories: "list[str]" = []
    # The wheel of pip that the image's ensurepip would install, if there is one.
    pip_wheel: str = ""

    @property
    def python_minor(self) -> str:
        return ".".join(self.python_version.split(".")[:2])

    @property
    def python_abi(self) -> str:
        """The version in the names of directories and programs, such as 3.12 or 3.14t."""
        return self.python_minor + ("t" if "t" in self.abiflags else "")

    @property
    def site_packages(self) -> str:
        return f"lib/python{self.python_abi}/site-packages"

    @property
    def activation(self) -> "dict[str, str]":
        """The environment variables that $WITH_CONDA or a conda environment's scripts set."""
        return {
            name: value
            for name, value in sorted(self.activated.items())
            if self.environment.get(name) != value and name.isidentifier() and name not in NOT_ACTIVATION
        }

    @property
    def tool_defaults(self) -> "dict[str, str]":
        return {name: value for name, value in self.tools_environment.items() if name != "PATH"}

    @property
    def missing_compilers(self) -> "list[str]":
        """A warning for each missing compiler or header, with its fix."""
        if not self.entered:  # The release that wrote this manifest did not detect compilers.
            return []
        warnings = []
        if not {"cc", "c++"} <= set(self.compilers):
            warnings.append(
                "The image has no C and C++ compilers, which torch.compile, C++ extensions and sdists need. "
                "To add them, rebuild the module with conda_tools = ['gxx'] in its easyconfig."
            )
        elif not self.has_headers:
            warnings.append(
                "The image lacks Python's headers, which torch.compile, C++ extensions and sdists need. "
                "To add them, rebuild the module with conda_tools = ['gxx'] in its easyconfig."
            )
        compiler = ACCELERATORS[self.accelerator or "cpu"].compiler
        if compiler and compiler not in self.compilers:
            warnings.append(
                f"The image has no {compiler}, which extensions with GPU code need. "
                "To have it, build the module on an image with the GPU's whole toolkit, such as a -devel image."
            )
        return warnings

    def build_path_prefix(self, name: str, leading: "list[str]") -> str:
        """Return what to prepend to the image's search path `name`: `leading`, then what activation adds."""
        image_entries = self.environment.get(name, "").split(":")
        entries = [*leading, *self.activated.get(name, "").split(":")]
        return ":".join(dict.fromkeys(entry for entry in entries if entry and entry not in image_entries))


class Options(NamedTuple):
    """The easyconfig's parameters that matter after the build. parameters.py declares them.

    The defaults apply to manifests that were written before the parameter existed.
    """

    accelerator: str
    binds: "list[str]" = []
    optional_binds: "list[str]" = []
    automatic_binds: bool = True
    run_on_host: "list[str]" = []
    shared_container: bool = True
    container_env: "dict[str, str]" = {}
    container_paths: "dict[str, str]" = {}
    multinode_env: "dict[str, str]" = {}
    master_addr_suffix: str = ""
    gpu_flag: bool = True
    gpu_per_task: bool = False
    image_uri: "str | None" = None
    keep_revisions_days: int = 30
    torch_index_url: "str | None" = None
    host_mpi: "str | None" = None
    # From cuda_compute_capabilities or gfx_targets.
    gpu_targets: "list[str]" = []


class AddonOptions(NamedTuple):
    keep_revisions_days: int


class ContainerManifest(NamedTuple):
    """A container module's revision."""

    module: str
    root: str
    # The release of ebtorch that built it, whose launcher it has.
    built_by: str
    image_paths: "list[str]"
    runtime: str
    tool_path: str
    compression: str
    has_layer: bool
    prefixes: "list[str]"
    commands: "list[str]"
    library_binds: "list[str]"
    options: Options
    facts: ImageMetadata
    revision: str = ""
    architecture: str = os.uname().machine
    # Any other value means that the runtime is setuid.
    join: str = "namespace"
    hides_devices: bool = False
    layer_digest: str = ""
    runtime_configuration: str = ""
    locales: "list[str]" = []
    # Whether the image's Python starts with an empty environment.
    needs_no_variables: bool = False
    # The environment variables that select the site's MPI and network plugin.
    network_env: "dict[str, str]" = {}
    # Whether the runtime mounts a SquashFS file, as a user's packed packages need.
    can_mount_squashfs: bool = True
    inputs: "list[InputFile]" = []

    @property
    def build(self) -> str:
        """What users' compiled packages depend on."""
        return f"Python {self.facts.python_abi} and torch {self.facts.torch_version}"

    @property
    def accelerator(self) -> Accelerator:
        return ACCELERATORS[self.options.accelerator]

    @property
    def optional_binds(self) -> "list[str]":
        return [*self.options.optional_binds, *self.library_binds]

    @property
    def search_path_prefixes(self) -> "dict[str, str]":
        """What the layer, the host's libraries and the image's activation prepend to each search path."""
        metadata = self.facts
        python_directories = [*(f"{prefix}/bin" for prefix in self.prefixes), os.path.dirname(metadata.python)]
        programs = [metadata.build_path_prefix("PATH", python_directories), metadata.tools_environment.get("PATH")]
        return {
            "PATH": ":".join(filter(None, programs)),
            "LD_LIBRARY_PATH": metadata.build_path_prefix(
                "LD_LIBRARY_PATH", [layout.LIBRARIES] if self.library_binds else []
            ),
            "PYTHONPATH": metadata.build_path_prefix("PYTHONPATH", []),
        }

    @property
    def venv_sites(self) -> "list[str]":
        return [f"{prefix}/{self.facts.site_packages}" for prefix in self.prefixes]

    def own_binds(self, revision: "str | os.PathLike[str]") -> "list[str]":
        """Return the binds that mount `revision` over the installation, so that a running container sees no switch.

        The mount is read-only, which makes pip fall back to the user's directory.
        """
        binds = [f"{revision}:{self.root}:ro", f"{revision}/runscripts:/runscripts:ro"]
        if self.has_layer:
            binds.append(f"{revision}/{LAYER_FILE}:{layout.LAYER}:{layout.SQUASHFS_BIND_OPTIONS}")
        return binds


class AddonManifest(NamedTuple):
    """An add-on's revision. `base` and `needs` are the installations that it depends on, and `build` is the base's."""

    module: str
    root: str
    built_by: str
    revision: str
    base: str
    base_module: str
    build: str
    needs: "list[str]"
    packages: "dict[str, str]"
    imports: "list[str]"
    commands: "list[str]"
    layer_digest: str
    options: AddonOptions
    inputs: "list[InputFile]" = []

    @property
    def name(self) -> str:
        return self.module.partition("/")[0]

    @property
    def key(self) -> str:
        """Its name as EasyBuild spells it in environment variables such as EBROOTNAME."""
        return self.name.replace("+", "plus").replace("-", "min").replace(".", "").upper()

    @property
    def mount(self) -> str:
        return get_addon_mount_point(self.name)

    @property
    def own_binds(self) -> "list[str]":
        return [
            f"{self.revision}:{self.root}:ro",
            f"{self.revision}/{LAYER_FILE}:{self.mount}:{layout.SQUASHFS_BIND_OPTIONS}",
        ]


class NativeManifest(NamedTuple):
    """A revision of a module that has no container: a wheel cell, one of its add-ons, or PyTorch-tools."""

    module: str
    root: str
    built_by: str
    revision: str
    options: AddonOptions
    has_launcher: bool = False
    inputs: "list[InputFile]" = []
    # For an add-on: the installation of its PyTorch module.
    base: str = ""


_KINDS = {ContainerManifest: "container", AddonManifest: "addon", NativeManifest: "native"}


def get_addon_mount_point(name: str) -> str:
    return f"{layout.ADDONS}/{re.sub(r'[^A-Za-z0-9_.+-]', '_', name)}"


def load_manifest(directory: "str | os.PathLike[str]") -> "ContainerManifest | AddonManifest | NativeManifest":
    """Read the manifest of a revision, or of an installation's current revision. Raises CommandError."""
    try:
        with open(os.path.join(directory, MANIFEST_PATH), encoding="utf-8") as file:
            stored = json.load(file)
        if stored["format"] > FORMAT or stored.get("kind", "container") not in _KINDS.values():
            raise CommandError(f"{directory} was installed by a newer ebtorch. Upgrade ebtorch, or use `eb --rebuild`")
        stored = migrations.migrate_manifest(stored, os.path.join(directory, INVENTORY_PATH))
        stored["inputs"] = [InputFile(*row) for row in stored.get("inputs", [])]
        if stored["kind"] == _KINDS[NativeManifest]:
            return build_from_dict(NativeManifest, stored, options=build_from_dict(AddonOptions, stored["options"]))
        if stored["kind"] == _KINDS[AddonManifest]:
            return build_from_dict(AddonManifest, stored, options=build_from_dict(AddonOptions, stored["options"]))
        return build_from_dict(
            ContainerManifest,
            stored,
            options=build_from_dict(Options, stored["options"]),
            facts=build_from_dict(ImageMetadata, stored["facts"]),
        )
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CommandError(f"{directory} holds no installation ({error}). Install it with `eb --rebuild`") from error


def load_container(directory: "str | os.PathLike[str]") -> ContainerManifest:
    manifest = load_manifest(directory)
    if not isinstance(manifest, ContainerManifest):
        raise CommandError(f"{directory} holds no container module")
    return manifest


def load_addon(directory: "str | os.PathLike[str]") -> AddonManifest:
    manifest = load_manifest(directory)
    if not isinstance(manifest, AddonManifest):
        raise CommandError(f"{directory} holds no container module's add-on")
    return manifest


def serialize_manifest(manifest: "ContainerManifest | AddonManifest | NativeManifest") -> str:
    stored = {
        "format": FORMAT,
        "kind": _KINDS[type(manifest)],
        **manifest._asdict(),
        "options": manifest.options._asdict(),
    }
    if isinstance(manifest, ContainerManifest):
        stored.update(build=manifest.build, facts=manifest.facts._asdict())
    return json.dumps(stored, indent=1)


def build_from_dict(named_tuple: Any, values: "dict[str, Any]", **overrides: object) -> Any:
    """Return an instance of `named_tuple`, from those `values` and `overrides` that it has a field for."""
    fields = {name: value for name, value in {**values, **overrides}.items() if name in named_tuple._fields}
    return named_tuple(**fields)
