"""Which index a project comes from. The easyblock's pip and `ebtorch lock` must agree on it."""

from typing import Dict, Iterable, List, NamedTuple, Optional

# These come from PyTorch's index whenever one is given.
TORCH_PROJECTS = frozenset({"torch", "torchvision", "torchaudio"})


class IndexFile(NamedTuple):
    """A file on a project's page. An index need not publish its hash."""

    filename: str
    hash_name: Optional[str]
    digest: Optional[str]


def is_distinct_project(files: Iterable[IndexFile], default_index_files: Iterable[IndexFile]) -> bool:
    """Return whether an index has a project of its own under a name that the default index may also have.

    An index that mirrors a project shares a file with the default index. If they share none, the default index's
    project is unrelated and must not be installed. `default_index_files` is not consumed if `files` is empty.
    """
    files_by_name: Dict[str, List[IndexFile]] = {}
    for file in files:
        files_by_name.setdefault(file.filename, []).append(file)
    if not files_by_name:
        return False
    for default_file in default_index_files:
        for file in files_by_name.get(default_file.filename, []):
            are_comparable = file.digest and default_file.digest and file.hash_name == default_file.hash_name
            if not are_comparable or file.digest == default_file.digest:
                return False
    return True
