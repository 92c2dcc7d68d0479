"""Put a new table of spectra in the place of the last, which has to be as hsinet wrote it."""

from pathlib import Path

import pandas as pd

from hsinet.errors import InputError
from hsinet.formats.atomic import checksum, naming
from hsinet.formats.stored.extract_record import Record, record_folder, write_record
from hsinet.formats.tables import write_table


def replace_table(table: Path, content: pd.DataFrame, record: Record) -> None:
    present = unedited(table, record)
    draft = record_folder(table) / f".draft-{table.name}"
    with naming(table):
        write_table(content, draft)
    # Recorded first, so that a crash before the rename leaves a table that is still known as ours.
    written = checksum(draft)
    record.checksums = [*present, written]
    write_record(record, table)
    try:
        draft.replace(table)
    except PermissionError:
        raise _held(table) from None
    finally:
        draft.unlink(missing_ok=True)
    record.checksums = [written]  # an edited table that is put back later is not ours
    write_record(record, table)


def unedited(table: Path, record: Record) -> list[str]:
    """The checksum of the table, if it exists. One that hsinet did not write is refused."""
    try:
        present = [checksum(table)] if table.exists() else []
    except PermissionError:
        raise _held(table) from None
    if not set(present) <= set(record.checksums):
        raise InputError(
            f"{table} was changed after extract wrote it, and the changes would be lost. Keep your own "
            "columns in a sheet for --join, and run extract again with --overwrite."
        )
    return present


def _held(table: Path) -> InputError:
    return InputError(
        f"{table} is locked or protected. If it is open in Excel or another program, close it there without "
        "saving, and try again."
    )
