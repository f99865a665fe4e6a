"""Compute the environment that a command runs in.

In order of precedence, an environment variable has the user's value, the site's, the image's, or our default. A value
that belongs to the host's software does not count as the user's.
"""

import os

from ...model.errors import CommandError
from ...model.files import is_within
from ...model.invocation import Invocation, Layers
from ...model.layout import DEFAULT_USER_BASE
from ...model.settings import Settings

# Ranks in different user namespaces cannot access each other's memory. Open MPI detects that; these libraries do not.
MPI_CROSS_NAMESPACE_DEFAULTS = {
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "FI_SHM_DISABLE_CMA": "1",
    "UCX_MODULES": "^cma",
    "UCX_POSIX_USE_PROC_LINK": "n",
}
_LOCALE_CATEGORIES = (
    "ALL ADDRESS COLLATE CTYPE IDENTIFICATION MEASUREMENT MESSAGES MONETARY NAME NUMERIC PAPER TELEPHONE TIME"
)
LOCALE_VARIABLES = ("LANG", *(f"LC_{category}" for category in _LOCALE_CATEGORIES.split()))


def get_module_roots(env: "dict[str, str]") -> "list[str]":
    """Return the installation directories of the loaded EasyBuild modules."""
    return [value for name, value in env.items() if name.startswith("EBROOT") and value]


def is_in_module(path: str, module_roots: "list[str]") -> bool:
    return any(is_within(path, root) for root in module_roots)


def set_defaults(env: "dict[str, str]", defaults: "dict[str, str]") -> None:
    for name, value in defaults.items():
        env.setdefault(name, value)


def is_kept(invocation: Invocation, name: str) -> bool:
    """Return whether the user has requested the host's value of the environment variable `name`."""
    if invocation.getenv("EBTORCH_ISOLATE") == "0" and name != "PYTHONHOME":
        return True
    return name in invocation.forced_variables or name in invocation.getenv("EBTORCH_KEEP").replace(",", " ").split()


def check_interpreter_variables(settings: Settings, invocation: Invocation) -> None:
    """Fail if the user has set a variable that selects another Python. A value from a loaded module is ignored."""
    for name in "PYTHONHOME", "PYTHONEXECUTABLE":
        value = invocation.getenv(name)
        if not value or value == settings.image_env.get(name):
            continue
        if not is_in_module(value, get_module_roots(invocation.env)):
            raise CommandError(
                f"{name} is {value}, but this module can run only its image's Python, {settings.python}. "
                f"Run 'unset {name}'."
            )


def get_user_base(invocation: Invocation, layers: Layers) -> str:
    """Return the value for PYTHONUSERBASE: the user's own, or else the module's directory for this user."""
    value = invocation.getenv("PYTHONUSERBASE")
    is_default = value == invocation.getenv(DEFAULT_USER_BASE)
    is_inherited = is_default or is_in_module(value, get_module_roots(invocation.env))
    # A step of make-squashfs or unmake-squashfs always works on the module's directory.
    return layers.packages if not value or is_inherited or invocation.getenv("_EBTORCH_USE_PACK") else value


def remove_isolated_variables(settings: Settings, invocation: Invocation) -> "dict[str, str]":
    """Return the caller's environment without the variables that belong to the host's software."""
    isolated = set(settings.isolated)
    return {name: value for name, value in invocation.env.items() if name not in isolated or is_kept(invocation, name)}


def split_pythonpath(
    settings: Settings, invocation: Invocation, image_pythonpath: str
) -> "tuple[list[str], list[str]]":
    """Return the entries of the caller's PYTHONPATH that are kept, and those that are ignored as host software."""
    entries = invocation.getenv("PYTHONPATH").split(":") if invocation.getenv("PYTHONPATH") else []
    if invocation.getenv("EBTORCH_ISOLATE") == "0":
        entries.append(f"{invocation.getenv('HOME')}/.local/{settings.site_packages}")
    entries = [entry for entry in entries if entry not in image_pythonpath.split(":") or not entry]
    module_roots = get_module_roots(invocation.env)

    def is_host_software(entry: str) -> bool:
        """Return whether `entry` is in an EasyBuild module, or is another user's and for another Python version."""
        versions = [name for name in entry.split("/") if name.startswith(("python2.", "python3."))]
        is_other_version = bool(versions) and f"python{settings.python_version}" not in versions
        return is_in_module(entry, module_roots) or (is_other_version and not _is_owned_by_user(entry))

    ignored = [] if is_kept(invocation, "PYTHONPATH") else list(filter(is_host_software, entries))
    return [entry or "." for entry in entries if entry not in ignored], ignored


def _is_owned_by_user(path: str) -> bool:
    return os.path.exists(path) and os.stat(path).st_uid == os.geteuid()


def prepend_path(env: "dict[str, str]", name: str, directories: str) -> None:
    if directories:
        env[name] = ":".join(filter(None, [directories, env.get(name)]))


def apply_site_variables(settings: Settings, image_env: "dict[str, str]", *, several_nodes: bool) -> "dict[str, str]":
    """Return `image_env` with the site's environment variables and search paths applied."""
    # An image sets PYTHONNOUSERSITE to exclude ~/.local. Here it would exclude the module's user directory.
    env = {name: value for name, value in image_env.items() if name != "PYTHONNOUSERSITE"}
    env.update(settings.multinode_env if several_nodes else {}, **settings.container_env)
    for search_paths in settings.search_path_prefixes, settings.container_paths:
        for name, directories in search_paths.items():
            prepend_path(env, name, directories)
    return env


def merge_environments(
    settings: Settings, invocation: Invocation, layers: Layers, image_env: "dict[str, str]", site_env: "dict[str, str]"
) -> "dict[str, str]":
    """Return the user's environment variables applied over `site_env`, the result of apply_site_variables()."""
    env = remove_isolated_variables(settings, invocation)
    module_roots = get_module_roots(invocation.env)
    env.update({name: image_env[name] for name in invocation.forced_variables if name in image_env})
    for name, value in site_env.items():
        if name not in env or (is_in_module(env[name], module_roots) and not is_kept(invocation, name)):
            env[name] = value

    env.pop("PYTHONPATH", None)
    user_entries, _ = split_pythonpath(settings, invocation, image_env.get("PYTHONPATH", ""))
    # Some images list a site directory there, where it would shadow the user's packages. It is on sys.path anyway.
    site_entries = [
        entry
        for entry in site_env.get("PYTHONPATH", "").split(":")
        if entry and entry.rstrip("/") not in settings.site_directories
    ]
    prepend_path(env, "PYTHONPATH", ":".join(user_entries + site_entries))

    library_paths = [site_env.get("LD_LIBRARY_PATH", "")]
    if is_kept(invocation, "LD_LIBRARY_PATH") and "LD_LIBRARY_PATH" not in invocation.forced_variables:
        library_paths.append(invocation.getenv("LD_LIBRARY_PATH"))
    env["LD_LIBRARY_PATH"] = ":".join(filter(None, library_paths))

    command_directories = [f"{layers.packages}/bin", *layers.addon_commands, f"{settings.root}/bin", "/runscripts"]
    env["PATH"] = ":".join([*command_directories, site_env.get("PATH", "/usr/bin:/bin")])
    return env


def normalize_locale(name: str) -> str:
    """Return the spelling of `locale -a`, such as en_GB.utf8 for en_GB.UTF-8."""
    language, dot, suffix = name.partition(".")
    encoding, at_sign, modifier = suffix.partition("@")
    return language + dot + encoding.lower().replace("-", "") + at_sign + modifier


def replace_missing_locales(env: "dict[str, str]", locales: "list[str]") -> None:
    """Replace each locale in `env` that is not among the image's `locales` by C.UTF-8, or else unset it."""
    available = {"", "C", "POSIX", *map(normalize_locale, locales)}
    for name in LOCALE_VARIABLES:
        if "LOCPATH" not in env and normalize_locale(env.get(name, "")) not in available:
            del env[name]
            if "C.utf8" in available:
                env[name] = "C.UTF-8"


def extract_user_variables(settings: Settings, env: "dict[str, str]") -> "dict[str, str]":
    """Return the user's part of `env`, in which `singularity exec` has merged the user's and the image's variables."""
    user_env = {name: value for name, value in env.items() if not name.startswith("_EBTORCH_USER_")}
    for name, value in settings.image_env.items():
        if user_env.get(name) == value:
            del user_env[name]
            if f"_EBTORCH_USER_{name}" in env:
                user_env[name] = env[f"_EBTORCH_USER_{name}"]
    return user_env
