"""The one table of the users' commands. Each has a module or package in commands/, named like it with underscores.

A command's execution context determines what its module defines.
"""

# In the module's Python, with its packages. It defines `run(**options)`, whose docstring is the command's --help,
# and `add_arguments(parser)` if it takes any. With RAW = True, `run(arguments)` gets them unparsed.
IN_PYTHON = "python"
# In the launcher, on Python 3.6, just before Python starts. `plan(settings, invocation)` returns Python's invocation.
AS_PYTHON = "plan"
# In the launcher, on Python 3.6, without a container. It defines `run(settings, invocation)`.
IN_LAUNCHER = "launcher"
# The same, but always on the host, even if it is called in the container.
ON_HOST = "host"

# name: (execution context, directory of its symlink, synopsis of its arguments, description for `module help`)
COMMANDS = {
    "list-packages": (AS_PYTHON, "bin", "", "list all packages"),
    "make-squashfs": (ON_HOST, "bin", "", "pack your packages into one file"),
    "unmake-squashfs": (ON_HOST, "bin", "", "unpack them, so that pip can change them"),
    "copy-packages": (IN_PYTHON, "bin", "", "install the packages of another version here"),
    "register-kernel": (IN_PYTHON, "bin", "", "offer this module in Jupyter"),
    "editor-sources": (IN_PYTHON, "bin", "DIR", "give an editor the sources of torch"),
    "prepare-uv": (IN_PYTHON, "bin", "", "make a uv project use this Python and torch"),
    "freeze-image": (IN_PYTHON, "bin", "FILE.sif", "write all that is loaded as one image"),
    "start-shell": (IN_PYTHON, "bin", "[-c COMMAND]", "open a shell in the container"),
    "pytorch-doctor": (IN_PYTHON, "bin", "", "check the set-up; attach its output to a ticket"),
    "job-stacks": (ON_HOST, "bin", "[JOB]", "see where each rank of a job is"),
    "py-spy": (IN_LAUNCHER, "bin", "", ""),
    "conda-python-simple": (AS_PYTHON, "runscripts", "", ""),
    "conda-python-distributed": (AS_PYTHON, "runscripts", "", ""),
    "conda-torchrun": (AS_PYTHON, "runscripts", "", ""),
    "get-master": (IN_LAUNCHER, "runscripts", "", ""),
    "save-caches": (IN_PYTHON, "runscripts", "", ""),
    "self-check": (ON_HOST, "libexec", "", ""),
}

# Steps that our own code runs through libexec/python/tools.py, like an IN_PYTHON command. They have no symlink.
_INTERNAL_MODULES = {
    "restore-caches": "commands.save_caches.restore_step",
    "pack-step": "user_packages.pack_step",
    "torchrun-agent": "commands.conda_torchrun.agent",
}

# Flags that change how the launcher starts a command.
# Print the runtime's options, the binds and the ignored PYTHONPATH entries to standard output first.
PRINT_START_REPORT = "print-start-report"
# Start although the SquashFS image of the user's packages is missing.
ALLOW_MISSING_SQUASHFS = "allow-missing-pack"
# Start without an unusable add-on, and outside an active venv of another module, instead of failing.
ALLOW_BROKEN_ENVIRONMENT = "allow-broken-environment"
# Omit the hint that the user has packages for other versions of the module.
OMIT_COPY_HINT = "omit-copy-hint"
# Paths among the arguments refer to the container's files, so do not translate them to the host's.
KEEP_ARGUMENT_PATHS = "keep-argument-paths"
_FLAGS = {
    "start-shell": (KEEP_ARGUMENT_PATHS,),
    "pytorch-doctor": (PRINT_START_REPORT, ALLOW_MISSING_SQUASHFS, ALLOW_BROKEN_ENVIRONMENT),
    "copy-packages": (ALLOW_BROKEN_ENVIRONMENT, OMIT_COPY_HINT),
}

# Of those in bin, PyTorch-tools has these. The others need a container, or the user's directory for one.
NATIVE = ("list-packages", "pytorch-doctor", "job-stacks", "py-spy")


def get_execution_context(name: str) -> str:
    """Return IN_PYTHON, AS_PYTHON, IN_LAUNCHER or ON_HOST, or '' if `name` is not in COMMANDS."""
    return COMMANDS[name][0] if name in COMMANDS else ""


def list_commands_in(directory: str) -> "list[str]":
    """Return the commands that have a symlink in this `directory` of an installation."""
    return [name for name, row in COMMANDS.items() if row[1] == directory]


def has_flag(name: str, flag: str) -> bool:
    return flag in _FLAGS.get(name, ())


def get_module_name(name: str) -> str:
    """Return the name of the module that implements the command `name`, relative to the package _ebtorch."""
    return _INTERNAL_MODULES.get(name) or "commands." + name.replace("-", "_")
