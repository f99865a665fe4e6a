"""make-squashfs: pack the user's packages into a SquashFS image."""

import os
import time

from ..model import files, read_permissions
from ..model.errors import CommandError
from ..model.invocation import Invocation
from ..model.settings import Settings
from ..model.user_directory import SQUASHFS_PREFIX
from ..user_packages.squashfs_transaction import SquashfsTransaction


def run(settings: Settings, invocation: Invocation) -> None:
    """Pack your packages into one SquashFS image, which reduces the metadata load on a parallel file system."""
    transaction = SquashfsTransaction(settings, invocation, run.__doc__)
    directory = transaction.user_directory
    if not os.path.isdir(directory.lib) and not directory.get_squashfs_path():
        raise CommandError(f"there is nothing to pack in {directory.path}. Run 'pip install' first.")
    with transaction:
        error = directory.describe_missing_squashfs()
        if error:
            raise CommandError(error)
        current_image = directory.get_squashfs_path()
        if not current_image:
            _write_squashfs(transaction)
        # Programs other than pip may have written to the directory while it was packed.
        elif os.path.isdir(directory.lib) and not transaction.run_step("compare", current_image):
            transaction.run_step("extract", current_image)
            _write_squashfs(transaction)
        transaction.report_and_clean_up(
            f"Your packages are packed in {directory.link}. Run 'unmake-squashfs' before you change them."
        )


def _write_squashfs(transaction: SquashfsTransaction) -> None:
    directory, temporary_path = transaction.user_directory, f"{transaction.scratch}/pack"
    paths = (f"{directory.path}/{name}" for name in files.list_directory(directory.path) if not name.startswith("."))
    sources = list(filter(os.path.isdir, paths))
    # Record the start time by the file system's clock, which may differ from this node's.
    files.write_text_atomically(f"{transaction.scratch}/started", "")
    # Given a single directory, mksquashfs would pack only its contents.
    transaction.run_mksquashfs(*sources, temporary_path, "-keep-as-directory")
    if directory.is_group_shared():
        os.chmod(temporary_path, os.stat(temporary_path).st_mode | 0o040)
    packed_paths = (path for source in sources for path in read_permissions.walk_paths(source))
    private_path = read_permissions.restrict_permissions(temporary_path, packed_paths)
    if private_path and directory.is_group_shared():
        raise CommandError(
            f"your team cannot read {private_path}, and so could not use the SquashFS image. "
            "Make it group-readable, or remove it."
        )
    with open(temporary_path, "rb") as file:
        os.fsync(file.fileno())
    transaction.run_step("verify", temporary_path)
    name = f"{SQUASHFS_PREFIX}{int(time.time() * 1e9)}.sqsh"
    os.rename(temporary_path, f"{directory.path}/{name}")
    transaction.switch_to(name)
