"""unmake-squashfs: extract the user's packages from their SquashFS image."""

import os

from ..model.invocation import Invocation
from ..model.settings import Settings
from ..model.user_directory import EMPTY_SQUASHFS
from ..user_packages.squashfs_transaction import SquashfsTransaction


def run(settings: Settings, invocation: Invocation) -> None:
    """Unpack your packages from their SquashFS image, so that pip can change them."""
    transaction = SquashfsTransaction(settings, invocation, run.__doc__)
    directory = transaction.user_directory
    if not os.path.islink(directory.link):
        return transaction.report_and_clean_up("Your packages are not packed.")
    with transaction:
        current_image = directory.get_squashfs_path()
        if not current_image:
            return transaction.report_and_clean_up("Your packages are not packed.")
        if directory.describe_missing_squashfs():
            message = "pip works again. Install your packages anew."
        else:
            transaction.run_step("extract", current_image)
            message = f"Your packages are unpacked in {directory.path}."
        empty_image = f"{directory.path}/{EMPTY_SQUASHFS}"
        if not os.path.exists(empty_image):
            os.mkdir(f"{transaction.scratch}/nothing")
            transaction.run_mksquashfs(f"{transaction.scratch}/nothing", f"{transaction.scratch}/empty")
            os.rename(f"{transaction.scratch}/empty", empty_image)
        transaction.switch_to(EMPTY_SQUASHFS)
        transaction.report_and_clean_up(message)
