"""Keep the caches of compiled kernels on node-local storage. MIOpen's database fails on shared file systems."""

import os
import stat

from ...distributed import schedulers
from ...model import files
from ...model.errors import suppress
from ...model.invocation import Invocation
from ...model.layout import SCRATCH
from ...model.settings import Settings
from .. import processes
from .environment import set_defaults


def get_node_directory(invocation: Invocation) -> str:
    return invocation.getenv("EBTORCH_NODE_DIR") or "/tmp"


def _get_directory_name(node: str) -> str:
    return f"ebtorch-{os.geteuid()}-{node}"


def ensure_private_directory(parent: str, node: str) -> str:
    """Find or create a subdirectory of `parent` that only this user can access. Return its path, or '' on failure.

    All of a user's processes try the same names in the same order, so they agree even if another user owns the first.
    """
    if not parent.startswith("/"):
        return ""
    for suffix in ["", *(f".{number}" for number in range(1, 100))]:
        path = f"{parent}/{_get_directory_name(node)}{suffix}"
        try:
            with suppress(FileExistsError):
                os.mkdir(path, 0o700)
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                # A program has recreated it with the default mode, after a /tmp cleaner removed it.
                if status.st_mode & 0o055:
                    os.chmod(path, 0o700)
                return path
        except FileNotFoundError:
            # A /tmp cleaner has just removed it, or `parent` does not exist.
            continue
        except OSError:
            break
    return ""


def get_cache_symlink_path(invocation: Invocation, scratch: str = SCRATCH) -> str:
    """Return the symlink through which programs access their caches. Its target can change while they run."""
    return f"{scratch}/node-{processes.compute_digest(get_node_directory(invocation))[:8]}"


def update_cache_symlink(invocation: Invocation, symlink: str) -> str:
    """Point `symlink` at a directory in which this user's cache directory is private. Return the target, or ''."""
    node_directory = get_node_directory(invocation)
    private_directory = ensure_private_directory(node_directory, invocation.node)
    # A program can recreate a deleted directory below the symlink's target, but not the target itself.
    has_default_name = os.path.basename(private_directory) == _get_directory_name(invocation.node)
    target = node_directory if has_default_name else private_directory
    if target:
        with suppress(OSError):
            files.replace_symlink(symlink, target)
    return target


def set_cache_variables(settings: Settings, invocation: Invocation, env: "dict[str, str]") -> None:
    """Add the cache directories to `env`, and restore EBTORCH_CACHE_ARCHIVE if it is set.

    No cache is ever deleted, because another job may be using it.
    """
    symlink = get_cache_symlink_path(invocation)
    parent = update_cache_symlink(invocation, symlink)
    if not parent:
        settings.warn(
            f"cannot create a directory in {get_node_directory(invocation)} on {invocation.node}, so kernel caches "
            "stay in their default locations. Set EBTORCH_NODE_DIR to node-local storage."
        )
        # Inductor's default is in /tmp, under a name that any user can create.
        env.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{invocation.home}/.cache/torchinductor")
        return
    with suppress(OSError):
        usage = os.statvfs(parent)
        if usage.f_blocks and not usage.f_bavail:
            settings.warn(
                f"{parent} is full, so compiling kernels will fail. Free some space, or set EBTORCH_NODE_DIR."
            )
    archive = invocation.getenv("EBTORCH_CACHE_ARCHIVE")
    subdirectory = "node"
    if archive:
        # One directory for each archive and job, so that unpacking replaces no file that is in use.
        subdirectory = f"from/{archive.replace('..', '__')}/job-{schedulers.get_job_id(invocation.env) or 'none'}"
    relative_path = f"{_get_directory_name(invocation.node)}/cache/{settings.module}/{subdirectory}"
    env["EBTORCH_CACHE_DIR"] = f"{parent}/{relative_path}"
    directory = f"{symlink if os.path.islink(symlink) else parent}/{relative_path}"
    if archive and not os.path.isdir(directory):
        argv = [settings.python, "-IS", f"{settings.root}/libexec/python/tools.py", "restore-caches"]
        processes.reap_child(processes.spawn_program(argv, env, {}))
    # These two caches hold shared libraries, which may not load in a revision with another image or compiler.
    tag = processes.compute_digest([settings.revision, settings.image_labels])[:8]
    set_defaults(
        env, {"TRITON_CACHE_DIR": f"{directory}/triton-{tag}", "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor-{tag}"}
    )
    # Extensions are often built for the node's CPU. startup/extensions.py adds a subdirectory for the build of torch.
    env.setdefault("TORCH_EXTENSIONS_DIR", f"{directory}/extensions")
    # Triton and Inductor create their directories, but the GPU drivers do not.
    for variable, name in settings.caches.items():
        env.setdefault(variable, f"{directory}/{name}")
        with suppress(OSError):
            os.makedirs(f"{directory}/{name}", exist_ok=True)
