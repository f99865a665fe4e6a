"""The paths in an installation and in its container."""

# The mount points of what an installation and its user add to the image.
LAYER = "/ebtorch-layer"
LIBRARIES = "/ebtorch-libs"
ADDONS = "/ebtorch-addons"
USER_SQUASHFS = "/ebtorch-user"
# The host's root directory, for files that the image shadows.
HOST = "/ebtorch-host"
# A directory in memory with the lifetime of the container.
SCRATCH = "/ebtorch-scratch"
# Where the runtime mounts the host's GPU libraries.
DRIVER = "/.singularity.d/libs"
# The options that bind a SquashFS file. Without `ro`, the runtime warns every user who may not write to the file.
SQUASHFS_BIND_OPTIONS = "image-src=/,ro"

# In an installation. In a container that the launcher has started, this is the image's Python; see startup/child.py.
INTERPRETER = "interpreter/python3"
SELF_CHECK = "libexec/self-check"
# The prefix that holds pip, if the image has none.
PIP_PREFIX = "libexec/pip"
PY_SPY = "libexec/tools/py-spy"
# The default of EBTORCH_USER_DIR, relative to the home directory.
DEFAULT_USER_DIRECTORY = ".local/share/ebtorch"
# The names of the container runtime. A module has a command for each.
RUNTIMES = ("apptainer", "singularity")
# The environment variable that holds the launcher's value for PYTHONUSERBASE, to distinguish it from the user's.
# Launchers forward the variables that start with PYTHON to other nodes, so the two stay together.
DEFAULT_USER_BASE = "PYTHON_EBTORCH_USERBASE"
# LUMI's job scripts run the commands in these environment variables, to activate the module's Python in the container.
ACTIVATORS = ("WITH_CONDA", "WITH_VENV", "WITH_CONDA_VENV")
