"""Start the image's Python so that its sys.executable is a path of the installation or of a venv."""


def get_launch_arguments(python: str, python_version: str, executable: str) -> "tuple[str, dict[str, str]]":
    """Return argv[0] for the binary `python`, and the environment variables to add, so that it becomes `executable`.

    Python 3.15 searches for its standard library from the target of argv[0], which must then be the binary itself. It
    takes sys.executable from __PYVENV_LAUNCHER__, even under -I, and removes that variable from its environment.
    """
    if int(python_version.split(".")[1].rstrip("t")) < 15:
        return executable, {}
    return python, {"__PYVENV_LAUNCHER__": executable}
