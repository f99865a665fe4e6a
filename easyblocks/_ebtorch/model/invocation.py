"""One invocation of a module's command, and what the host side of the launcher decides for it."""

# ruff: noqa: RUF012 (values are immutable, so their defaults can be shared)
import os

from . import loaded
from .errors import CommandError, suppress
from .layout import DEFAULT_USER_DIRECTORY
from .settings import Settings
from .user_directory import UserDirectory
from .value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Tuple

    # For a path among the arguments: its longest prefix that exists on the host, the device and inode of that, whether
    # the image's file is an acceptable substitute, and the container's path to the host's file, if there is one.
    NamedPath = Tuple[str, Tuple[int, ...], bool, str]


class Invocation(Value):
    """The caller's state. It is read once, and replaces os.environ. A later stage changes a copy, with `replace`."""

    # The command, such as python or torchrun, and the venv whose Python it is, if any.
    name: str
    venv = ""
    arguments: "list[str]"
    env: "dict[str, str]"
    # The environment variables that the user has set with the prefix APPTAINERENV_ or SINGULARITYENV_.
    forced_variables: "tuple[str, ...]" = ()
    node: str
    pid: int
    # Empty if it no longer exists.
    working_directory = ""
    ignored_signals: "list[int]"
    blocked_signals: "list[int]"
    limits: "dict[int, tuple[int, int]]"
    # The command lines of the parallel launchers among this process's ancestors.
    ancestor_commands = ""

    def getenv(self, name: str) -> str:
        """Return the caller's environment variable `name`, or ''."""
        return self.env.get(name, "")

    @property
    def label(self) -> str:
        """An identifier that is unique across nodes."""
        return f"{self.node}-{self.pid}"

    @property
    def home(self) -> str:
        return self.getenv("HOME") or _get_passwd_home()

    def check_working_directory(self) -> None:
        if not self.working_directory:
            raise CommandError("the working directory no longer exists. Change to another one.")

    def as_python(self, *leading_arguments: str) -> "Invocation":
        """Return an invocation of Python with `leading_arguments` before the user's."""
        return self.replace(name="python", arguments=[*leading_arguments, *self.arguments])

    def get_user_directory(self, settings: Settings) -> UserDirectory:
        # An editor starts a venv's Python with an empty environment.
        venv = self.venv or self.getenv("VIRTUAL_ENV")
        base = self.getenv("EBTORCH_USER_DIR") or loaded.read_from_venv(venv).user_dir
        base = base or f"{self.home}/{DEFAULT_USER_DIRECTORY}"
        return UserDirectory.for_module(base, settings.module, settings.architecture)


def extract_path_candidates(argument: str) -> "list[str]":
    """Return the parts of `argument` that may be absolute or relative paths, as in /a, --data=a or sets=[/a,b]."""
    key, equals, value = argument.partition("=")
    if argument.startswith("/") or not equals:
        value = argument
    candidates = [argument] if "/" in key else []
    candidates += [value, *(item.strip("[] ") for item in value.split(","))]
    return [candidate for candidate in dict.fromkeys(candidates) if candidate and not candidate.startswith("-")]


def _get_passwd_home() -> str:
    import pwd

    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_dir
    raise CommandError(f"HOME is not set, and the user {os.getuid()} has no name on this node. Set HOME.")


class Layers(Value):
    """The packages that an invocation gets in addition to the installation's."""

    # The user's directory, and its SquashFS image if the packages are packed.
    packages: str
    squashfs_path = ""
    # The add-ons' mount points in search order, and the directories of their commands.
    addons: "list[str]"
    addon_commands: "list[str]"


class HostAccess(Value):
    """How an invocation in the container reaches the host's files and programs."""

    # New values for the environment variables that name a file which the image shadows.
    relocated_variables: "dict[str, str]" = {}
    named_paths: "dict[str, NamedPath]" = {}
    # Whether the image has a directory of its own at the path of the working directory.
    working_directory_is_shadowed = False
    # The binds that mount a directory of the host at a different path.
    remapped_binds: "list[str]" = []
    # The socket of the host exec server, and the names of the host's programs by the directory of their stubs.
    exec_socket = ""
    programs: "dict[str, list[str]]" = {}
    # The user's own directories on the host's PATH.
    user_directories: "list[str]" = []
    # Whether other invocations run in the same container.
    shared = False
