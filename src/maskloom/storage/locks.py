"""The lock between processes. It is held on a file, since a lock on a folder does not span NFS clients."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from maskloom.errors import log

LEASE = ".lease"
"""Ends the name of the file that stands in for a lock, on a file system that has none."""
LEASE_SECONDS = 60.0
_ATTEMPTS = 20


@contextmanager
def locked(path: Path, *, wait: bool = True, quietly: bool = False) -> Iterator[None]:
    """Hold the lock file `path`, which is made here and removed afterwards. The lock dies with its process.

    Without `wait`, a lock that another holds is a BlockingIOError.
    """
    import filelock

    while True:
        descriptor = _create(path)
        with os.fdopen(descriptor, "rb"), ExitStack() as held:
            try:
                if not filelock.lock_descriptor(descriptor, blocking=False):
                    if not wait:
                        raise _taken(path)
                    level = logging.DEBUG if quietly else logging.INFO
                    log.log(level, "waiting for another process, which holds %s", path)
                    filelock.lock_descriptor(descriptor)
                held.callback(_unlock, descriptor)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                # Its holder keeps renewing it. Whether the holder has died on another machine shows only in time.
                lease = filelock.SoftFileLease(f"{path}{LEASE}", lease_duration=LEASE_SECONDS)
                try:
                    held.enter_context(lease.acquire(timeout=-1 if wait else 1.2 * LEASE_SECONDS))
                except filelock.Timeout:
                    raise _taken(path) from None
            if not _still_names(path, descriptor):  # the last holder removed the file while we waited
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return


def _unlock(descriptor: int) -> None:
    """Closing is not enough, since a child that was forked meanwhile shares the descriptor."""
    import filelock

    with suppress(OSError):
        filelock.unlock_descriptor(descriptor)


def _taken(path: Path) -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, "another process holds this lock", str(path))


def _still_names(path: Path, descriptor: int) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def _create(path: Path) -> int:
    for _ in range(_ATTEMPTS):  # a holder that is leaving can remove the folder between these two steps
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
