"""File locks for writers. They cannot prove that a file is unused: some file systems lose locks, or have none."""

import errno
import fcntl

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class LockBusyError(Exception):
    """Another process holds the lock."""


def acquire_lock(
    fd: int, *, shared: bool = False, wait: bool = True, before_waiting: "Callable[[], object]" = int
) -> bool:
    """Lock the first byte of a file, until this process closes any descriptor of it.

    Returns False if the file system has no locks. Without `wait`, raises LockBusyError if another process holds it.
    These are POSIX locks, because flock() does not reach other nodes on GPFS.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        try:
            fcntl.lockf(fd, operation | fcntl.LOCK_NB, 1)
        except (BlockingIOError, PermissionError):
            if not wait:
                raise LockBusyError from None
            before_waiting()
            fcntl.lockf(fd, operation, 1)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True
