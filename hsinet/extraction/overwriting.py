"""When a new extraction may take the place of a table that exists."""

from pathlib import Path

from hsinet.errors import InputError, some
from hsinet.extraction.batch import method_of
from hsinet.formats.atomic import checksum
from hsinet.formats.stored.extract_record import Record


def check_replaceable(table: Path, record: Record, earlier: Record | None, overwrite: bool) -> None:
    """Without ``overwrite``, a table is replaced only by a fuller one that is made in the same way."""
    if not table.exists():
        return
    if table.is_dir():
        raise InputError(f"{table} is a folder. Name a file with --out.")
    if any(source.file.exists() and table.samefile(source.file) for source in record.sources.values()):
        raise InputError(f"{table} is one of the scans. Choose another --out.")
    record.checksums = [checksum(table)]
    if overwrite:
        return
    if earlier is None or record.checksums[0] not in earlier.checksums:
        reason = "is not as extract left it"
    elif method_of(earlier) != method_of(record):
        reason = "was made with other settings"
    elif gone := [
        name for name in earlier.sources if name not in earlier.failures and _gone(name, earlier, record)
    ]:
        reason = f"holds scans that are not named now ({some(gone)})"
    else:
        return
    raise InputError(f"{table} exists and {reason}. Choose another --out, or add --overwrite.")


def _gone(name: str, earlier: Record, record: Record) -> bool:
    file = earlier.sources[name].file
    return name not in record.sources or (file.exists() and record.sources[name].file != file)
