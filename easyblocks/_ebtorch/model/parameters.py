"""The easyconfig parameters. The easyblocks and the matrix's schema both read these declarations.

To reach the launcher, a parameter also needs a field of the same name in manifest.Options and in settings.Settings.
"""

from typing import Any, NamedTuple

from .accelerators import ACCELERATORS


class ValueFormat(NamedTuple):
    """The syntax of a string, or of each string in a list."""

    # An ASCII regular expression for the whole value.
    pattern: str
    # Completes the error message "'KEY' takes ...".
    expected: str
    # The sentence that shows the author of an easyconfig how to correct the value.
    hint: str


class Parameter(NamedTuple):
    """`value_type` is str, int, bool, list (of strings), or dict (of environment variables)."""

    value_type: type
    default: Any
    description: str
    value_format: "ValueFormat | None" = None
    choices: "tuple[str, ...]" = ()
    # Whether the value may be a dict with one entry for each CPU architecture.
    per_architecture: bool = False
    may_contain_credentials: bool = False


# Fastest to read first.
COMPRESSIONS = ("lz4", "zstd", "gzip")
VARIABLE_NAME_PATTERN = r"[A-Za-z_]\w*"

ABSOLUTE_PATH = ValueFormat(r"/.*", "an absolute path", "Use an absolute path")
BIND = ValueFormat(
    r"/[^:,\n]*(:/[^:,\n]*(:[\w=/,.-]+)?)?",
    "a list of /SOURCE[:/TARGET[:OPTIONS]]",
    "Give each bind on its own, as /SOURCE[:/TARGET[:OPTIONS]]",
)
COMMAND_NAME = ValueFormat(r"\w[\w.+-]*", "names of commands", "Give each command on its own, by its name alone")
COMPUTE_CAPABILITY = ValueFormat(
    r"\d+\.\d[af]?(\+PTX)?", "a compute capability such as 8.0", "Give each item on its own, such as '8.0'"
)
CONDA_SPEC = ValueFormat(
    r"\w[\w.-]*( *[=<>!~][\w.*=<>!~,|+ -]+)?",
    "conda packages such as gxx or 'git>=2'",
    "Give each package on its own, such as 'git' or 'gxx=12'",
)
GFX_TARGET = ValueFormat(r"gfx[\w:+-]+", "a target such as gfx90a", "Give each item on its own, such as 'gfx90a'")
INDEX_URL = ValueFormat(
    r"(?s)(https?|file)://.*", "a URL", "It must be a URL, such as https://download.pytorch.org/whl/cpu"
)
MODULE_NAME = ValueFormat(r"\w[\w.+-]*(/[\w.+-]+)+", "a module, as NAME/VERSION", "Give a module as NAME/VERSION")
MODULE_NAME_OR_PATH = ValueFormat(
    rf"{MODULE_NAME.pattern}|/[^:,\n]*",
    "a module as NAME/VERSION, or an absolute path",
    "Give a module as NAME/VERSION, or a path",
)
PROJECT_NAME = ValueFormat(
    r"\w[\w.-]*", "names of packages, such as [torch-scatter]", "Give each item on its own, such as 'torch-scatter'"
)

# The generator derives these from a cell.
TARGET_PARAMETERS = {
    "accelerator": Parameter(str, None, "What torch must be built for.", choices=tuple(ACCELERATORS)),
    "accelerator_version": Parameter(
        str, None, "The CUDA, ROCm or Poplar release that torch must be built for.", per_architecture=True
    ),
    "gfx_targets": Parameter(list, [], "AMD GPUs to compile packages for, such as gfx90a.", GFX_TARGET),
    "image_uri": Parameter(str, None, "The image to pull, optionally ending in @sha256:DIGEST.", per_architecture=True),
    "torch_version": Parameter(
        str, None, "The release of torch to expect; the module's version by default.", per_architecture=True
    ),
}
# The generator copies the next three groups from the matrix to the easyconfig, in this order.
IMAGE_PARAMETERS = {
    "image_python": Parameter(str, None, "The path of Python in the image.", ABSOLUTE_PATH),
    "image_dirs": Parameter(list, [], "Central directories of images.", ABSOLUTE_PATH),
    "copy_image": Parameter(bool, True, "false uses the image in image_dirs, without a copy."),
    "keep_revisions_days": Parameter(int, 30, "For how many days a rebuild keeps the revision that it replaces."),
    "compression": Parameter(str, None, "For layers and for pulled or built images.", choices=COMPRESSIONS),
}
PACKAGE_PARAMETERS = {
    "torch_index_url": Parameter(
        str,
        None,
        "The index for torch, torchvision, torchaudio and their accelerator's libraries.",
        INDEX_URL,
        may_contain_credentials=True,
    ),
    "pip_index_url": Parameter(
        str,
        None,
        "The index for other packages, and for torch too if there is no torch_index_url.",
        may_contain_credentials=True,
    ),
    "pip_requirements": Parameter(list, [], "Lines of a requirements file.", may_contain_credentials=True),
    "pip_requirements_file": Parameter(str, None, "A requirements file."),
    "pip_wheel_dir": Parameter(str, None, "A directory of wheels that replaces every index.", ABSOLUTE_PATH),
    "pip_wheels": Parameter(
        list,
        None,
        "The exact wheels, or those for each architecture. 'ebtorch lock' finds them.",
        per_architecture=True,
        may_contain_credentials=True,
    ),
    "pip_compile": Parameter(list, [], "Packages to compile, even if they have a wheel.", PROJECT_NAME),
    "pip_build_wheels": Parameter(
        list,
        [],
        "The exact wheels that build the sdists in pip_wheels.",
        per_architecture=True,
        may_contain_credentials=True,
    ),
    "pip_no_deps": Parameter(bool, False, "Install only what is listed."),
    "pip_env": Parameter(
        dict, {}, "Environment variables set while pip builds packages.", may_contain_credentials=True
    ),
    "conda_env": Parameter(str, None, "An environment.yml."),
    "conda_tools": Parameter(list, [], "Programs from conda-forge to add, such as gxx and git.", CONDA_SPEC),
}
RUN_PARAMETERS = {
    "host_commands": Parameter(list, None, "The image's console scripts to offer on the host."),
    "run_on_host": Parameter(list, [], "More of the host's programs that the container may call.", COMMAND_NAME),
    "shared_container": Parameter(bool, True, "false starts a container for each command."),
    "automatic_binds": Parameter(bool, True, "false shows the container only the binds that are listed."),
    "binds": Parameter(list, [], "SOURCE[:TARGET[:OPTIONS]]. A node that lacks one refuses to start.", BIND),
    "optional_binds": Parameter(list, [], "Binds that are skipped on a node that lacks the source.", BIND),
    "host_libraries": Parameter(list, [], "Libraries of the host that replace the image's."),
    "host_mpi": Parameter(str, None, "The site's MPI, for mpi4py and other MPI programs.", MODULE_NAME),
    "network_plugin": Parameter(
        str, None, "The module, directory or file of the site's plugin for NCCL or RCCL.", MODULE_NAME_OR_PATH
    ),
    "container_env": Parameter(dict, {}, "Environment variables set in the container."),
    "container_paths": Parameter(dict, {}, "Directories to prepend to search paths."),
    "multinode_env": Parameter(dict, {}, "Environment variables set for runs on more than one node."),
    "gpu_flag": Parameter(bool, True, "false passes neither --nv nor --rocm."),
    "gpu_per_task": Parameter(bool, False, "Show each distributed task one GPU."),
    "master_addr_suffix": Parameter(str, "", "Appended to the master's host name."),
}
PARAMETERS = {**TARGET_PARAMETERS, **IMAGE_PARAMETERS, **PACKAGE_PARAMETERS, **RUN_PARAMETERS}

CREDENTIAL_PARAMETER_NAMES = tuple(name for name in PARAMETERS if PARAMETERS[name].may_contain_credentials)
# An add-on takes the other parameters from the container module that it depends on.
ADDON_PARAMETER_NAMES = (
    *(name for name in PACKAGE_PARAMETERS if name.startswith(("pip_", "torch_"))),
    "host_commands",
    "keep_revisions_days",
    "compression",
    "gfx_targets",
)
NATIVE_ADDON_PARAMETER_NAMES = tuple(
    name for name in ADDON_PARAMETER_NAMES if name not in ("compression", "host_commands")
)
# The parameters of a container module that PyTorch-tools applies to a native module.
TOOLS_RUN_PARAMETER_NAMES = ("container_env", "multinode_env", "gpu_per_task", "master_addr_suffix", "network_plugin")
TOOLS_PARAMETER_NAMES = (*TOOLS_RUN_PARAMETER_NAMES, "keep_revisions_days")
