"""The lock between processes. It is held on a file, since a lock on a folder does not span NFS clients."""

import errno
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maskloom.errors import DataWarning

log = logging.getLogger("maskloom")

_ATTEMPTS = 20


@contextmanager
def locked(path: Path, *, wait: bool = True, quietly: bool = False) -> Iterator[None]:
    """Hold the lock file `path`, which is made here and removed afterwards. The lock dies with its process.

    Without `wait`, a lock that another holds is a BlockingIOError.
    """
    import filelock

    while True:
        with os.fdopen(descriptor := _create(path), "rb"):
            try:
                if not filelock.lock_descriptor(descriptor, blocking=False):
                    if not wait:
                        raise BlockingIOError(errno.EAGAIN, "another process holds this lock", str(path))
                    level = logging.DEBUG if quietly else logging.INFO
                    log.log(level, "waiting for another process, which holds %s", path)
                    filelock.lock_descriptor(descriptor)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                message = f"{path}: this file system has no locks. Write to it from one process at a time."
                warnings.warn(message, DataWarning, stacklevel=2)
            if not _still_names(path, descriptor):  # the last holder removed the file while we waited
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
                    filelock.unlock_descriptor(descriptor)  # a child forked meanwhile shares the descriptor
            return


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
