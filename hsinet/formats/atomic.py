"""Write files safely: a file appears complete or not at all, and has one writer at a time."""

import errno
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from hsinet.errors import InputError


def resolve_output_path(out: Path | str) -> Path:
    """Resolve the path given as ``--out`` through any links. A path that cannot exist is refused."""
    try:
        Path(out).stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(
                f"--out {out} leads into a loop of links, and so to no file. Delete the link, or choose another --out."
            ) from None
        if error.errno == errno.ENOTDIR:
            raise InputError(f"--out {out} treats a file as a folder. Choose another --out.") from None
    return Path(out).resolve()


@contextmanager
def name_file_in_disk_errors(out: Path | str) -> Iterator[None]:
    """Re-raise a "disk full" error in the ``with`` block so that it names ``out``, and not a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(out)) from None


@contextmanager
def atomic_write(path: Path | str) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to ``path`` if the ``with`` block raises no error.

    The temporary file is hidden, lies in the same folder and has the same suffix. Missing folders are created.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        with name_file_in_disk_errors(path):
            yield temporary
            flush_to_disk(temporary)
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def flush_to_disk(file: Path) -> None:
    """Wait until the operating system has written the file to the disk."""
    with file.open("r+b") as handle:
        os.fsync(handle.fileno())


def checksum(file: Path | str) -> str:
    """Return the SHA-256 digest of a file's content, as ``sha256:`` and hexadecimal digits."""
    with Path(file).open("rb") as handle:
        return "sha256:" + hashlib.file_digest(handle, "sha256").hexdigest()


def unused_backup_name(file: Path) -> Path:
    """Return an unused name under which to keep a user's file: ``a.kept.csv``, then ``a.kept2.csv``, and so on."""
    names = (file.with_name(f"{file.stem}.kept{n if n > 1 else ''}{file.suffix}") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def lock_output(target: Path) -> Iterator[None]:
    """Lock ``target`` for writing while the block runs, or refuse if another process has locked it.

    The lock is a hidden file beside ``target``. The operating system releases it if the process dies.
    """
    file = target.with_name(f".{target.name}.lock")
    try:
        lock = _acquire_lock(file)
    except Timeout:
        raise InputError(f"Another run is writing {target}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file; there the lock removes its own
            file.unlink()
        lock.release()


def _acquire_lock(file: Path) -> BaseFileLock:
    """Acquire and return a lock on ``file``. Raises ``filelock.Timeout`` if another process holds it."""
    lock: BaseFileLock = FileLock(file)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # This network disk has no locks. A soft lock is a file that names its process, and expires when that ends.
        lock = SoftFileLock(file.with_suffix(".held"))
        lock.acquire(timeout=0.2)
    return lock
