"""The loaded modules as one line: BASE:USER_DIR:ADDON:ADDON..., in which each module is the path of its revision.

`module load` sets EBTORCH_ADDONS, and the user sets EBTORCH_USER_DIR. The line preserves both where no module is
loaded. Every command has it in PYTHON_EBTORCH, because launchers such as DeepSpeed's forward the environment variables
that start with PYTHON to other nodes. A venv stores it in a file.
"""

import os

from . import files
from .errors import CommandError, suppress
from .value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Mapping

VARIABLE = "PYTHON_EBTORCH"
VENV_FILE = "ebtorch-loaded"
# Releases 0.2.0 and 0.3.0 stored the user's directory here.
_OLD_VENV_FILE = "ebtorch-user-dir"


class LoadedModules(Value):
    base: str
    user_dir: str
    # In order of precedence.
    addons: "list[str]"

    def serialize(self) -> str:
        return ":".join([self.base, self.user_dir, *self.addons])

    def get_addons_for_base(self, root: str) -> "list[str]":
        """Return the add-ons, or none if the base is not the installation `root`."""
        return self.addons if get_installation_root(self.base) == root else []

    def to_environment(self) -> "dict[str, str]":
        """Return the environment variables that select these add-ons and this user directory, also after a rebuild."""
        variables = {"EBTORCH_ADDONS": ":".join(map(get_installation_root, self.addons))}
        if self.user_dir:
            variables["EBTORCH_USER_DIR"] = self.user_dir
        return variables

    def describe_modules(self) -> "list[str]":
        """Return a line for each module, such as 'base: PyTorch/2.13.0, revision 2'."""
        addon_lines = [f"add-on: {_describe_revision(addon)}" for addon in self.addons]
        return [f"base: {_describe_revision(self.base)}", *addon_lines]


def parse_line(line: str) -> LoadedModules:
    base, _, rest = line.strip("\r\n").partition(":")
    user_dir, *addons = rest.split(":")
    return LoadedModules(base=base, user_dir=user_dir, addons=list(filter(None, addons)))


def read_from_environment() -> LoadedModules:
    """For a Python that the launcher has started."""
    return parse_line(os.environ.get(VARIABLE, ""))


def read_from_container(base: str, user_dir: str, addon_roots: "list[str]") -> LoadedModules:
    """Find each add-on's revision. In the container, an add-on's installation has only the one that is mounted."""
    addons = []
    for root in addon_roots:
        revisions = files.list_directory(f"{root}/revisions")
        addons.append(f"{root}/revisions/{revisions[0]}" if revisions else root)
    return LoadedModules(base=base, user_dir=user_dir, addons=addons)


def read_from_venv(venv: str) -> LoadedModules:
    """Return what `venv` was created with. All fields are empty if `venv` is '', and `base` for one before 0.3.0."""
    if not venv:
        return parse_line("")
    modules = parse_line(files.read_text_or_empty(f"{venv}/{VENV_FILE}"))
    user_dir = modules.user_dir or files.read_text_or_empty(f"{venv}/{_OLD_VENV_FILE}").rstrip("\n")
    return modules.replace(user_dir=user_dir)


def is_venv_of(root: str, site_packages: str, venv: str) -> bool:
    """Return whether `venv` has a symlink to the Python or the start-up hook of the installation `root`."""
    if not (venv and os.path.isfile(f"{venv}/pyvenv.cfg")):
        return False
    hook = f"{site_packages}/ebtorch.pth"
    links = [("bin/python", "bin/python"), ("bin/python", "libexec/entry"), (hook, hook)]
    return any(files.is_same_file(f"{venv}/{link}", f"{root}/{target}") for link, target in links)


def write_to_venv(venv: str, line: str) -> None:
    files.write_text_atomically(f"{venv}/{VENV_FILE}", f"{line}\n")
    with suppress(FileNotFoundError):
        os.unlink(f"{venv}/{_OLD_VENV_FILE}")


def read_inherited(env: "Mapping[str, str]") -> LoadedModules:
    """Return the modules of the parent process.

    Under --export=NONE, srun forwards only SLURM_* variables. So the modules that a job loads also set two of those.
    """
    if env.get(VARIABLE) or env.get("EBTORCH_MODULE_PATH"):
        return parse_line(env.get(VARIABLE, ""))
    job_id = env.get("SLURM_JOB_ID", "")
    return parse_line(":".join(env.get(f"SLURM_EBTORCH_{part}_{job_id}", "") for part in ("BASE", "ADDONS")))


def add_inherited_modules(env: "dict[str, str]", root: str) -> "dict[str, str]":
    """Return `env` with the parent process's add-ons and user directory, if its base was the installation `root`."""
    modules = read_inherited(env)
    return _add_modules(env, modules.user_dir, modules.addons) if get_installation_root(modules.base) == root else env


def add_venv_modules(env: "Mapping[str, str]", root: str, venv: str) -> "dict[str, str]":
    """Return `env` with the add-ons and user directory that `venv`, or else the active venv, was created with."""
    modules = read_from_venv(venv or env.get("VIRTUAL_ENV", ""))
    return _add_modules(env, modules.user_dir, modules.get_addons_for_base(root))


def _add_modules(env: "Mapping[str, str]", user_dir: str, addons: "list[str]") -> "dict[str, str]":
    """The values in `env` take precedence."""
    env = dict(env)
    if user_dir and not env.get("EBTORCH_USER_DIR"):
        env["EBTORCH_USER_DIR"] = user_dir
    if addons:
        env["EBTORCH_ADDONS"] = ":".join(dict.fromkeys([*get_addon_roots(env), *map(get_installation_root, addons)]))
    return env


def get_addon_roots(env: "dict[str, str]") -> "list[str]":
    return list(filter(None, env.get("EBTORCH_ADDONS", "").split(":")))


def get_selection_key(env: "Mapping[str, str]") -> str:
    """Return the requested user directory and add-ons. Invocations with the same key can share their packages."""
    return f"{env.get('EBTORCH_USER_DIR', '')}:{env.get('EBTORCH_ADDONS', '')}"


def get_installation_root(revision: str) -> str:
    """Strip /revisions/N from the path `revision`, if it ends so."""
    root, _, number = revision.rpartition("/revisions/")
    return root if number.isdigit() else revision


def _describe_revision(revision: str) -> str:
    from . import manifest

    root = get_installation_root(revision)
    name = "/".join(root.split("/")[-2:])
    # A container has one revision mounted over the installation, and a site may have removed both.
    for directory in root, revision:
        with suppress(CommandError):
            name = manifest.load_manifest(directory).module
    return name if root == revision else f"{name}, revision {os.path.basename(revision)}"
