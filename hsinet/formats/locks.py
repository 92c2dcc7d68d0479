"""One writer at a time for a file or a folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from hsinet.errors import InputError


@contextmanager
def claim(target: Path) -> Iterator[None]:
    """Hold the right to write ``target``. The system lets go of it when the process dies."""
    file = target.with_name(f".{target.name}.lock")
    try:
        lock = _acquired(file)
    except Timeout:
        raise InputError(f"Another run is writing {target}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file; there the lock removes its own
            file.unlink()
        lock.release()


def _acquired(file: Path) -> BaseFileLock:
    lock: BaseFileLock = FileLock(file)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # A network disk without locks. This kind is a file that names its process, and lapses when that dies.
        lock = SoftFileLock(file.with_suffix(".held"))
        lock.acquire(timeout=0.2)
    return lock
