"""One writer at a time for a file or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hsinet.errors import InputError


@contextmanager
def claim(target: Path) -> Iterator[None]:
    """Hold the right to write ``target``. The system lets go of it when the process dies."""
    file = target.with_name(f".{target.name}.lock")
    try:
        lock = FileLock(file).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing {target}. Wait for it, or choose another --out.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file; there the lock removes its own
                file.unlink()
