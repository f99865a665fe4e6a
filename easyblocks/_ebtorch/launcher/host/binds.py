"""Decide which of the host's files a container gets. All policy for bind mounts is here.

A bind has the runtime's syntax, SOURCE[:TARGET[:OPTIONS]].
"""

import os

from ...distributed import schedulers
from ...model import command_table
from ...model.errors import CommandError
from ...model.files import is_within
from ...model.invocation import Invocation, Layers, extract_path_candidates
from ...model.layout import HOST, SQUASHFS_BIND_OPTIONS, USER_SQUASHFS
from ...model.settings import Settings
from ...model.value import Value
from .symlinks import list_redirections

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...model.invocation import NamedPath
    from .file_systems import HostFiles

# The runtime binds these itself, or no program needs them.
EXCLUDED_DIRECTORIES = ("/proc", "/sys", "/dev", "/tmp", "/var/tmp", "/lost+found")
IMAGE_ONLY_DIRECTORIES = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/boot", "/etc")
# Both the host and the image have entries in these, so each entry is bound separately. Every container gets the host's
# entries in the first group. The others belong to the host's services, and are bound only if an invocation names them.
ALWAYS_MERGED_DIRECTORIES = ("/", "/opt", "/usr", "/usr/local", "/var")
MERGED_DIRECTORIES = (
    *ALWAYS_MERGED_DIRECTORIES,
    *("/run", "/var/lib", "/var/spool", "/var/cache", "/var/log", "/var/opt"),
)
# Programs in the image would find these directories by default, so they too are bound only if an invocation names them.
TOOLKIT_PREFIXES = ("cuda", "rocm", "amdgpu", "nvidia", "intel")
SYSTEM_NAMES = "bin sbin lib include share src etc man games tmp ssl x86_64 aarch64 backups lock mail run crash".split()
# The values of these environment variables cause no automatic bind.
IGNORED_VARIABLES = "PATH MANPATH INFOPATH FPATH PYTHONPATH LD_LIBRARY_PATH PWD OLDPWD HOME SHELL ENV".split()
IGNORED_VARIABLE_PREFIXES = ("_", "EBROOT", "EBDEVEL", "LMOD", "MODULE", "APPTAINER", "SINGULARITY", "SIF")
# The result of get_bind_root() for a path that the image shadows.
SHADOWED = "shadowed"
# pip silently ignores a configuration file or a --find-links directory that does not exist.
PIP_PATH_VARIABLES = """
    PIP_FIND_LINKS PIP_CONFIG_FILE PIP_CONSTRAINT PIP_BUILD_CONSTRAINT PIP_REQUIREMENT PIP_CERT PIP_CLIENT_CERT
    PIP_CACHE_DIR PIP_TARGET PIP_PREFIX PIP_ROOT PIP_SRC
""".split()


def get_source(bind: str) -> str:
    return bind.partition(":")[0]


def get_target(bind: str) -> str:
    fields = bind.split(":")
    return (fields[1] if len(fields) > 1 else bind).rstrip("/")


def is_image_bind(bind: str) -> bool:
    """Return whether `bind` mounts a file system image, such as a SquashFS file."""
    return "image-src=" in bind or ":id=" in bind


def parse_binds(text: str) -> "list[str]":
    """Split the value of APPTAINER_BIND, in which commas also separate a bind's options."""
    binds: list[str] = []
    for item in filter(None, text.split(",")):
        is_option = item in ("ro", "rw") or item.startswith(("image-src=", "id="))
        if is_option and binds and binds[-1].count(":") >= 2:
            binds[-1] += f",{item}"
        else:
            binds.append(item)
    return binds


def get_user_binds(invocation: Invocation) -> "list[str]":
    """Return the binds in APPTAINER_BIND and SINGULARITY_BIND, except those that a loaded module has added."""
    module_binds = parse_binds(invocation.getenv("EBTORCH_MODULE_BINDS"))
    binds = [*parse_binds(invocation.getenv("APPTAINER_BIND")), *parse_binds(invocation.getenv("SINGULARITY_BIND"))]
    directory = invocation.working_directory
    return deduplicate_binds(
        [bind if bind[0] == "/" else f"{directory}/{bind}" for bind in binds if bind not in module_binds]
    )


def deduplicate_binds(binds: "list[str]") -> "list[str]":
    """Keep the first bind for each target."""
    binds_by_target: dict[str, str] = {}
    for bind in binds:
        binds_by_target.setdefault(get_target(bind), bind)
    return list(binds_by_target.values())


def get_bind_root(path: str, image_directories: "list[str]") -> str:
    """Return the shortest prefix of `path` that can be bound without shadowing the image. This accesses no file.

    The result is SHADOWED if the image has a directory there, and '' if `path` needs no bind or cannot have one.
    """
    if not path.startswith("/") or path == "/":
        return ""
    if is_within(path, "/var/run"):
        path = path[len("/var") :]
    prefix = ""
    for name in path[1:].split("/"):
        prefix += f"/{name}"
        if prefix in EXCLUDED_DIRECTORIES or name in ("", ".", ".."):
            return ""
        if prefix in IMAGE_ONLY_DIRECTORIES:
            return SHADOWED
        if prefix not in MERGED_DIRECTORIES:
            if prefix not in image_directories:
                return prefix
            if prefix.count("/") > 1:
                return SHADOWED
    return SHADOWED


def list_default_bind_paths(settings: Settings, host_files: "HostFiles") -> "list[str]":
    """Return the paths that every container on this node gets."""
    values = [*settings.image_env.values(), *settings.search_path_prefixes.values(), *settings.image_search_paths]
    # The image's programs search these, and must not find the host's software there.
    searched_roots = {get_bind_root(path, settings.image_directories) for value in values for path in value.split(":")}
    paths = []
    for parent in ALWAYS_MERGED_DIRECTORIES:
        excluded_prefixes = {"/": (), "/opt": TOOLKIT_PREFIXES}.get(parent, (*TOOLKIT_PREFIXES, *SYSTEM_NAMES))
        for name in host_files.list_directory(parent):
            path = f"{parent.rstrip('/')}/{name}"
            if name.startswith((".", *excluded_prefixes)) or (parent != "/" and path in searched_roots):
                continue
            if get_bind_root(path, settings.image_directories) == path:
                paths.append(path)
    return paths


def get_path_variables(settings: Settings, env: "dict[str, str]") -> "dict[str, str]":
    """Return the environment variables whose value is one path. Lists and the host's search paths are omitted."""
    return {
        name: value
        for name, value in env.items()
        if value.startswith(("/", "FILE:/"))
        and not (name.startswith(IGNORED_VARIABLE_PREFIXES) or name in IGNORED_VARIABLES or name in settings.isolated)
        and ":" not in value[len("FILE:") :]
        and "," not in value
    }


def list_essential_paths(settings: Settings, invocation: Invocation, layers: Layers) -> "list[str]":
    """Return the paths that are bound even if the site has disabled `automatic_binds`."""
    env = invocation.env
    return [
        invocation.working_directory,
        *map(invocation.getenv, ("PWD", "HOME", "TMPDIR", "VIRTUAL_ENV", "EBTORCH_NODE_DIR")),
        invocation.venv,
        get_user_base_directory(settings, layers),
        *invocation.getenv("PYTHONPATH").split(":"),
        schedulers.get_node_file(env),
        *(path for name in PIP_PATH_VARIABLES if name in env for path in env[name].split()),
    ]


def list_argument_paths(invocation: Invocation) -> "list[str]":
    return [path for argument in invocation.arguments for path in extract_path_candidates(argument)]


def _follow_variable(invocation: Invocation, value: str, host_files: "HostFiles") -> "list[str]":
    """Return a variable's path and its redirections. An unused variable must not make a start wait for a mount."""
    path = value[value.index("/") :]
    roots = [root for root in (invocation.working_directory, invocation.getenv("HOME")) if root.strip("/")]
    return [path, *list_redirections(path, invocation.working_directory, host_files, roots)]


def list_required_paths(settings: Settings, invocation: Invocation, layers: Layers) -> "list[str]":
    """Return the absolute paths that the command must wait for if their file system does not respond."""
    sources = map(get_source, [*get_user_binds(invocation), *settings.required_binds])
    paths = [*list_essential_paths(settings, invocation, layers), *list_argument_paths(invocation), *sources]
    return [path for path in paths if path.startswith("/")]


def translate_to_host_path(path: str, binds: "list[str]") -> str:
    """Return the host's path for the container's `path`, according to the innermost of `binds` that contains it."""
    for bind in sorted(binds, key=lambda bind: -len(get_target(bind))):
        target = get_target(bind)
        if is_within(path, target):
            return get_source(bind).rstrip("/") + path[len(target) :] or "/"
    return path


def get_user_base_directory(settings: Settings, layers: Layers) -> str:
    """Return the directory that holds the user's packages for all modules, which EBTORCH_USER_DIR sets."""
    return layers.packages.rpartition(f"/{settings.module}")[0]


def select_shared_paths(settings: Settings, paths: "list[str]", host_files: "HostFiles") -> "list[str]":
    """Return the directories and files to bind, each at its own path, so that the container has `paths`."""
    candidates = set()
    for path in paths:
        root = get_bind_root(path, settings.image_directories)
        if root not in ("", SHADOWED):
            candidates.add(root if settings.automatic_binds else path.rstrip("/"))
    return [path for path in sorted(candidates) if _is_bindable(path, host_files)]


def _is_bindable(path: str, host_files: "HostFiles") -> bool:
    status = host_files.get_status(path)
    if not status or status.kind == "inaccessible":
        return False
    # Files directly in /, such as /swapfile, are omitted.
    return status.kind == "directory" or path.count("/") > 1


def relocate_variables(settings: Settings, invocation: Invocation, host_files: "HostFiles") -> "dict[str, str]":
    """Return a path below HOST for each environment variable whose path the image shadows.

    Executables are omitted, because the host's would not run in the container.
    """
    relocated = {}
    for name, value in get_path_variables(settings, invocation.env).items():
        locations = _follow_variable(invocation, value, host_files) if value.startswith("/") else []
        if any(get_bind_root(path, settings.image_directories) == SHADOWED for path in locations):
            status = host_files.get_status(value)
            if status and status.kind in ("file", "directory"):
                relocated[name] = HOST + host_files.resolve_path(value)
    return relocated


def get_configured_binds(
    settings: Settings, invocation: Invocation, host_files: "HostFiles"
) -> "tuple[list[str], list[str]]":
    """Return the user's and the site's binds, and the sources of the optional binds that this node lacks."""
    for path in map(get_source, settings.required_binds):
        if not host_files.get_status(path):
            raise CommandError(
                f"this module needs {path}, which {invocation.node} lacks. "
                "Use another node, or ask your site to make that bind optional."
            )
    available_binds = [bind for bind in settings.optional_binds if host_files.get_status(get_source(bind))]
    skipped_sources = [get_source(bind) for bind in settings.optional_binds if bind not in available_binds]
    binds = deduplicate_binds([*get_user_binds(invocation), *settings.required_binds, *available_binds])
    return binds, skipped_sources


def get_installation_binds(settings: Settings, layers: Layers, addon_binds: "list[str]") -> "list[str]":
    """Return the binds of the revision, its add-ons and the user's SquashFS image."""
    binds = [*settings.own_binds, *addon_binds]
    if layers.squashfs_path:
        binds.append(f"{layers.squashfs_path}:{USER_SQUASHFS}:{SQUASHFS_BIND_OPTIONS}")
    return binds


def inspect_argument_paths(
    settings: Settings, invocation: Invocation, bind_targets: "list[str]", host_files: "HostFiles"
) -> "dict[str, NamedPath]":
    """Describe each path among the arguments that may refer to another file in the container than on the host."""
    named_paths: dict[str, NamedPath] = {}
    if command_table.has_flag(invocation.name, command_table.KEEP_ARGUMENT_PATHS):
        return named_paths
    working_directory = invocation.working_directory

    def is_unbound(location: str) -> bool:
        root = get_bind_root(location, settings.image_directories)
        lacks_automatic_bind = root == SHADOWED or (bool(root) and not settings.automatic_binds)
        return lacks_automatic_bind and not any(is_within(location, target) for target in bind_targets)

    for path in list_argument_paths(invocation):
        if not any(map(is_unbound, [path, *list_redirections(path, working_directory, host_files)])):
            continue
        # For an output file that does not exist yet, or a glob pattern, the parent directory decides.
        exists = host_files.get_status(os.path.join(working_directory, path))
        existing_path = path if exists else os.path.dirname(path)
        absolute_path = os.path.join(working_directory, existing_path)
        status = host_files.get_status(absolute_path) if existing_path else None
        if not status:
            continue
        relocated_path = ""
        if settings.automatic_binds:
            relocated_path = HOST + host_files.resolve_path(absolute_path) + path[len(existing_path) :]
        accepts_image_copy = existing_path != path or status.kind == "executable"
        named_paths[path] = existing_path, status.identity, accepts_image_copy, relocated_path
    return named_paths


class BindPlan(Value):
    """The host's files in one container. HostAccess documents the fields that both classes have."""

    # Parent directories come first.
    binds: "list[str]"
    # Paths with a comma or a colon, which need --mount because the bind syntax cannot express them.
    mount_option_paths: "list[str]"
    # The sources of the optional binds that this node lacks.
    skipped_sources: "list[str]"
    # The runtime's working directory, which it binds by itself.
    start_directory: str
    relocated_variables: "dict[str, str]"
    named_paths: "dict[str, NamedPath]"
    remapped_binds: "list[str]"


def plan_binds(
    settings: Settings, invocation: Invocation, layers: Layers, addon_binds: "list[str]", host_files: "HostFiles"
) -> BindPlan:
    working_directory = invocation.working_directory
    paths = list_essential_paths(settings, invocation, layers)
    configured_binds, skipped_sources = get_configured_binds(settings, invocation, host_files)
    relocated_variables = {}
    if settings.automatic_binds:
        values = [*get_path_variables(settings, invocation.env).values(), *(path for path in paths if path[:1] == "/")]
        paths += list_default_bind_paths(settings, host_files)
        for value in values:
            paths += _follow_variable(invocation, value, host_files)
        for path in list_argument_paths(invocation):
            paths += [path, *list_redirections(path, working_directory, host_files)]
        relocated_variables = relocate_variables(settings, invocation, host_files)
        configured_binds.append(f"/:{HOST}")
    installation_binds = get_installation_binds(settings, layers, addon_binds)
    configured_targets = set(map(get_target, configured_binds))
    shared_paths = [path for path in select_shared_paths(settings, paths, host_files) if path not in configured_targets]
    mount_option_paths = [path for path in shared_paths if "," in path or ":" in path]
    shared_binds = [path for path in shared_paths if path not in mount_option_paths]
    bind_targets = [*shared_paths, *map(get_target, configured_binds + installation_binds)]
    is_shadowed = get_bind_root(working_directory, settings.image_directories) == SHADOWED
    return BindPlan(
        binds=[*shared_binds, *configured_binds, *installation_binds, *settings.interpreter_binds],
        mount_option_paths=mount_option_paths,
        skipped_sources=skipped_sources,
        start_directory=working_directory if is_shadowed else "/",
        relocated_variables=relocated_variables,
        named_paths=inspect_argument_paths(settings, invocation, bind_targets, host_files),
        remapped_binds=[bind for bind in configured_binds if get_source(bind).rstrip("/") != get_target(bind)],
    )
