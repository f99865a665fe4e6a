"""Decide whether a program may still use the copy of the user's packages from before they were packed or unpacked.

A lock cannot show that: a forked child holds none, and file systems lose locks, limit them to one node, or have none.
"""

import os
import time

from ..launcher import processes
from ..model import files
from ..model.deletion import DeletionPolicy
from ..model.errors import suppress
from ..model.invocation import Invocation
from ..model.settings import Settings
from ..model.user_directory import UserDirectory

# How long a node may cache the old symlink, as NFS does. It also covers clock skew.
_LAG_SECONDS = 60


def find_blockers(
    settings: Settings, invocation: Invocation, user_directory: UserDirectory, paths: "list[str]", *, ignore_jobs: bool
) -> "dict[str, str]":
    """Map each previous copy in `paths` to "stays, because ..." or to ''.

    With `ignore_jobs`, only this node's processes can block a deletion.
    """
    pids = _find_local_processes(settings, user_directory)
    if pids:
        return dict.fromkeys(paths, f"stays, because programs on this node may use it, such as process {pids[0]}")
    for usage_file, node in user_directory.find_outdated_usage().items():
        if node == invocation.node or ignore_jobs:
            with suppress(FileNotFoundError):
                os.unlink(usage_file)
    nodes = ", ".join(sorted(set(user_directory.find_outdated_usage().values())))
    usage_blocker = ""
    if nodes:
        usage_blocker = (
            f"stays, because programs outside jobs have used it on {nodes}; run '{invocation.name}' there too"
        )
    is_shared = user_directory.is_group_shared() or os.stat(user_directory.path).st_uid != os.geteuid()
    policy = DeletionPolicy(invocation.env, ignore_jobs=ignore_jobs, current_user_only=not is_shared)
    return {
        path: policy.find_blocker(_get_replacement_time(user_directory, path) + _LAG_SECONDS) or usage_blocker
        for path in paths
    }


def get_marker_path(squashfs_path: str) -> str:
    """Return the file whose mtime records when an image was replaced, so that a later switch keeps its deadline."""
    return f"{os.path.dirname(squashfs_path)}/.hidden-{os.path.basename(squashfs_path)}"


def _get_replacement_time(user_directory: UserDirectory, path: str) -> float:
    with suppress(FileNotFoundError):
        return os.stat(get_marker_path(path)).st_mtime
    return os.lstat(user_directory.link).st_mtime


def _find_local_processes(settings: Settings, user_directory: UserDirectory) -> "list[int]":
    """Return the pids on this node that use, or may use, a previous copy.

    It polls, because a command that is starting has not selected a copy yet. It needs two empty scans in a row, because
    one scan can miss a process that forks and exits.
    """
    deadline, empty_scans = time.monotonic() + 3, 0
    while empty_scans < 2:
        other_pids = [pid for pid in processes.list_pids() if pid != os.getpid()]
        results = {pid: _uses_previous_copy(settings, user_directory, pid) for pid in other_pids}
        pids = [pid for pid, result in results.items() if result is not False]
        if any(results.values()) or (pids and time.monotonic() > deadline):
            return pids
        empty_scans = 0 if pids else empty_scans + 1
        time.sleep(0.02)
    return []


def _uses_previous_copy(settings: Settings, user_directory: UserDirectory, pid: int) -> "bool | None":
    """Return None if that is unknown for a process of this module, as when it has cleared its environment."""
    name = files.read_text_or_empty(f"/proc/{pid}/comm")
    if not name or name.startswith("ebtorch-"):
        return False
    if not user_directory.is_group_shared() and processes.get_uid(pid) != os.getuid():
        return False
    if not any(mount.target == settings.root for mount in processes.list_mounts(pid)):
        argv = files.read_text_or_empty(f"/proc/{pid}/cmdline").split("\0")
        is_launcher = any(item.startswith(f"{settings.root}/") and item.endswith("/launch.py") for item in argv)
        is_packing = any(item.endswith("make-squashfs") for item in argv)
        return None if is_launcher and "host" in argv and not is_packing else False
    env = processes.read_environment(pid)
    # Under `singularity exec`, only Python has PYTHONUSERBASE.
    user_base = env.get("PYTHONUSERBASE") or os.path.dirname(env.get("EBTORCH_MODULE_USER_BIN", ""))
    if not user_base:
        return None
    current_image = os.path.basename(user_directory.get_squashfs_path())
    mounted_image = os.path.basename(env.get("_EBTORCH_PACK", ""))
    return files.is_same_file(user_base, user_directory.path) and mounted_image != current_image
