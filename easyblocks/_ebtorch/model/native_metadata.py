"""The metadata of a wheel cell's or a native add-on's revision, for the start-up hook of PyTorch-tools.

The file is plain text, because importing json would slow every start of Python.
"""

from . import files
from .value import Value

PATH = "libexec/native-metadata.txt"
# Relative to EBTORCH_USER_DIR.
USER_SUBDIRECTORY = "native"


class NativeMetadata(Value):
    # The wheel cell's build of torch, as MODULE/TORCH_VERSION-ARCHITECTURE. Empty on any other PyTorch module.
    build_id: str
    # The EBROOT variables of the modules that this one depends on.
    dependency_variables: "list[str]"

    def serialize(self) -> str:
        return "\n".join([self.build_id, *self.dependency_variables]) + "\n"


def read_metadata(root: str) -> "NativeMetadata | None":
    lines = files.read_text_or_empty(f"{root}/{PATH}").splitlines() if root else []
    return NativeMetadata(build_id=lines[0], dependency_variables=lines[1:]) if lines else None


def read_build_id(root: str) -> str:
    metadata = read_metadata(root)
    return metadata.build_id if metadata else ""
