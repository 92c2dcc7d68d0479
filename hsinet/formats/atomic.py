"""Writing files safely: a file appears whole or not at all, and has one writer at a time."""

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


def destination(out: Path | str) -> Path:
    """Where ``--out`` leads, through any links."""
    try:
        Path(out).stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(
                f"--out {out} leads into a loop of links. Delete the link, or choose another --out."
            ) from None
        if error.errno == errno.ENOTDIR:
            raise InputError(f"--out {out} treats a file as a folder. Choose another --out.") from None
    return Path(out).resolve()


@contextmanager
def naming(out: Path | str) -> Iterator[None]:
    """Make a full disk's error name ``out``, and not a hidden draft or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(out)) from None


@contextmanager
def replacing(path: Path | str) -> Iterator[Path]:
    """Yield a hidden sibling with the same suffix. It takes the place of ``path`` if the block ends well."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        with naming(path):
            yield draft
            flush(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def flush(file: Path) -> None:
    """Wait until the file is on the disk."""
    with file.open("r+b") as handle:
        os.fsync(handle.fileno())


def checksum(file: Path | str) -> str:
    with Path(file).open("rb") as handle:
        return "sha256:" + hashlib.file_digest(handle, "sha256").hexdigest()


def kept_name(file: Path) -> Path:
    """A free name for a user's file that has to make way: ``a.kept.csv``, then ``a.kept2.csv``."""
    names = (file.with_name(f"{file.stem}.kept{n if n > 1 else ''}{file.suffix}") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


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
