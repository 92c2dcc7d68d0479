"""Read a table from a file or a DataFrame, and join lab sheets to it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from hsinet.errors import InputError, first_few
from hsinet.formats.cubes.files import find_header
from hsinet.formats.tables import limits
from hsinet.formats.tables.assemble import (
    is_instrument_file,
    pivot_long_table,
    read_instrument_file,
    table_from_frame,
)
from hsinet.formats.tables.conditions import (
    Conditions,
    condition_column,
    filter_duplicate_ids,
    normalise_conditions,
    rows_matching,
)
from hsinet.formats.tables.delimited import read_delimited
from hsinet.formats.tables.join import (
    Join,
    add_combined_keys,
    add_lab_only_rows,
    find_key_column,
    identifiers,
    join_sheet,
    missing_key_error,
    two_column_advice,
)
from hsinet.formats.tables.labels import distinct_labels
from hsinet.formats.tables.limits import check_parquet, read_unpacked
from hsinet.formats.tables.numbers import NO_NAME, Origin
from hsinet.formats.tables.table import Table
from hsinet.formats.tables.workbook import WORKBOOK_SIGNATURES, largest_sheet_as_text, read_sheet, read_sheets
from hsinet.formats.text import assign_encodings, check_encoding, decode

Source: TypeAlias = str | Path | pd.DataFrame


def read_table(
    source: Source,
    *,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    lab_only: Sequence[str] = (),
    copy: bool = True,
) -> Table:
    """Read a table of samples from CSV, TSV (plain, gzip, bzip2 or xz), Excel, Parquet or a DataFrame.

    Args:
        source: The file or DataFrame.
        id: The column of sample names, by default ``id``. If the lab sheets use other headers, give them all:
            ``"Sample Name=plots"``. ``"tray:well"`` names a sample by two columns.
        join: Lab sheets, whose columns are added by id.
        sheet: The name of the sheet to read, if ``source`` is a workbook.
        where: Keep only the rows with these values, as in ``{"site": "North"}``. They keep their row numbers.
        encoding: The encoding of text files that have no byte-order mark, such as ``cp1252``.
        lab_only: Names of traits. A sample that is only in a lab sheet gets a row, without a spectrum, if it has a
            value of one of these traits.
        copy: If false, the spectra may be read-only and share memory with the DataFrame, in any memory order.

    Example:
        >>> table = read_table(pd.DataFrame({"id": ["a"], "500": [0.1], "510": [0.2], "520": [0.3]}))
        >>> table.bands.wavelengths.tolist()
        [500.0, 510.0, 520.0]
    """
    if not isinstance(source, Source):
        raise InputError(
            f"A table is a path or a DataFrame, not {type(source).__name__}. "
            "For an array of spectra, use pd.DataFrame(spectra, columns=wavelengths)."
        )
    conditions = normalise_conditions("--where", where)
    others = as_source_list(join)
    encoded = file_encodings([source, *others], encoding)
    if _is_workbook(source):
        table = read_sheet(Path(source), sheet)
    elif sheet is not None:
        raise InputError(f"--sheet {sheet!r} was given, but the table is not a workbook. Leave out --sheet.")
    else:
        table = _read_single(source, "the DataFrame", encoded, copy)
    table.notes.insert(0, _describe_table(table))
    table = pivot_long_table(table, conditions)
    names = [id or "id"] if id is None or table.find(id) else id.split("=")
    table = add_combined_keys(table, names)
    key = _find_id_column(table, names, id, has_sheets=bool(others))
    distinct_ids = None
    if key is not None:
        distinct_ids = distinct_labels(table.cells(key), NO_NAME)
        table = replace(table, ids=identifiers(table, key) if distinct_ids is None else distinct_ids)
    # Rows are filtered before the join, as if the user had deleted them. But a condition on a column with empty cells
    # waits until after the join, since a lab sheet may fill those cells.
    early = [
        rule
        for rule in conditions
        if (name := condition_column(table, rule)) and table.facts[name].notna().all()
    ]
    table = _filter_rows(table, early)
    joins: list[Join] = []
    for other in others:
        sheets = _read_lab_sheets(other, table.source, encoded, names, conditions)
        table, made = _join_sheets(table, key, sheets, names, conditions)
        joins += made
    last = table.rows.max()
    if key and lab_only:
        table = add_lab_only_rows(table, key, joins, lab_only)
        table = table.take(rows_matching(table, "--where", early)) if early else table
    table = _filter_rows(table, [rule for rule in conditions if rule not in early])
    added = np.count_nonzero(table.rows > last)
    if added:
        table.notes.append(
            f"Added {added:,} rows for samples that are only in a lab sheet, so that their lab values are used too."
        )
    if table.ids is not None and table.ids is not distinct_ids:
        named = table.ids[table.ids.astype(bool)].tolist()
        samples = len(set(named))
        if samples < len(named):
            table.notes.append(
                f"Rows with the same id are read as repeat scans of one sample: {len(named)} rows are of {samples} "
                "samples."
            )
    return table


def _find_id_column(table: Table, names: list[str], id: str | None, has_sheets: bool) -> str | None:
    """Return the header of the table's id column, which has one of ``names``.

    If there is none, the result is None. But if the user named a column in ``id``, a missing column is refused.
    ``has_sheets`` says that lab sheets will be joined.
    """
    key = next(filter(None, map(table.find, names)), None)
    if key is None and id:
        # A single column of ids such as T1_A1 can match a lab sheet's two columns.
        key = table.find("id") if has_sheets and ":" in id else None
        key = key or table.column(next(part for part in names[0].split(":") if not table.find(part)))
    return key


def _read_lab_sheets(
    source: Source, main_source: str, encoded: dict[str, str | None], names: list[str], conditions: list[str]
) -> list[Table]:
    """Read the tables in one ``--join`` file, each with one column per trait and with any combined id added.

    A combined id is made of several columns, as in ``tray:well``. A workbook gives all its sheets except the main
    table, which is named ``main_source``. ``encoded`` gives each text file's encoding, ``names`` are the headers that
    an id column may have, and ``conditions`` are those of ``--where``.
    """
    if _is_workbook(source):
        sheets = list(read_sheets(Path(source)).values())
    else:
        sheets = [_read_single(source, "the joined DataFrame", encoded)]
    sheets = [sheet for sheet in sheets if sheet.source != main_source] or sheets
    return [add_combined_keys(pivot_long_table(sheet, conditions), names) for sheet in sheets]


def read_cells(source: Source, encoding: str | None = None) -> pd.DataFrame | bytes:
    """Load a table without parsing its columns, for tables too wide for :func:`read_table`, such as markers.

    Returns a DataFrame for Parquet or a DataFrame, and UTF-8 bytes for text files and workbooks.
    """
    if isinstance(source, pd.DataFrame):
        return source
    path = Path(source)
    form = _file_signature(path)
    if form == b"PAR1":
        return _read_parquet(path)
    if form in WORKBOOK_SIGNATURES:
        return largest_sheet_as_text(path)
    data = read_unpacked(path)
    if encoding or not data.isascii():
        data = decode(data, str(path), encoding).encode()
    return data if b"\n" in data else data.replace(b"\r", b"\n")


def as_source_list(join: Source | Sequence[Source] | None) -> list[Source]:
    """Return the argument ``join``, which may be one lab sheet, several or None, as a list."""
    return [join] if isinstance(join, Source) else list(join or ())


def file_encodings(given: list[Any], encoding: str | None) -> dict[str, str | None]:
    """Return the encoding to use for each text file among a command's ``given`` tables, by path.

    ``encoding`` is the value of ``--encoding``; without it the result is empty. It is refused if it is unknown, or if
    no table is a text file.
    """
    if encoding is None:
        return {}
    check_encoding(encoding)
    texts = [str(source) for source in given if _is_text(source)]
    if not texts:
        raise InputError(
            f"--encoding {encoding} is for text files such as CSV, and none was given. Leave out --encoding."
        )
    if len(texts) == 1:
        return {texts[0]: encoding}
    return assign_encodings(
        {name: read_unpacked(find_header(Path(name)) or Path(name)) for name in texts}, encoding
    )


def _filter_rows(table: Table, conditions: list[str]) -> Table:
    """Return the rows that meet the ``--where`` conditions, and add their number to the table's notes."""
    if not conditions:
        return table
    rows = rows_matching(table, "--where", conditions)
    table.notes.append(f"Kept {rows.sum():,} of {len(table):,} rows, by --where {first_few(conditions)}.")
    return table.take(rows)


def _join_sheets(
    table: Table, key: str | None, sheets: list[Table], names: list[str], conditions: list[str]
) -> tuple[Table, list[Join]]:
    """Join to the table each of one file's ``sheets`` that has an id column. Returns the table and the joins made.

    ``key`` is the table's id column, ``names`` are the headers that an id column may have, and ``conditions`` are
    those of ``--where``.
    """
    if key is None:
        shared = [name for name in table.facts if any(sheet.find(name) for sheet in sheets)]
        hint = (
            f"It shares {first_few(shared)} with {sheets[0].source}."
            if shared
            else f"Its columns are {first_few(table.facts)}."
        )
        raise InputError(
            f"{table.source} has no column named 'id', so --join needs --id with the name of the id column, as in "
            f"--id sample. {hint}"
            f"{two_column_advice(table, sheets[0])}"
        )
    keyed = [(sheet, column) for sheet in sheets if (column := find_key_column(table, sheet, names))]
    if not keyed:
        raise missing_key_error(table, max(sheets, key=len), names)
    joins = []
    for sheet, theirs in keyed:
        ours = (any(sheet.find(name) == theirs for name in names) and table.find(theirs)) or key
        joins.append(Join(ours, filter_duplicate_ids(sheet, theirs, conditions), theirs))
        table, samples = join_sheet(table, *joins[-1])
        # If the sheet shows that several ids are scans of one sample, the samples' names become the ids.
        if ours == key and table.ids is not None and len(set(samples)) < len(set(table.ids)):
            table = replace(table, ids=samples)
    return table, joins


def _is_workbook(source: Source) -> bool:
    """Whether a source is an Excel or OpenDocument file, judged by its first bytes."""
    return not isinstance(source, pd.DataFrame) and _file_signature(Path(source)) in WORKBOOK_SIGNATURES


def _is_text(source: Source) -> bool:
    """Whether a source has a text encoding: it is a text table, or a spectral library with a text header."""
    if isinstance(source, pd.DataFrame):
        return False
    form = _file_signature(Path(source))
    if form is None:
        return find_header(Path(source)) is not None
    return form not in (*WORKBOOK_SIGNATURES, b"PAR1")


def _file_signature(path: Path) -> bytes | None:
    """Return a file's first four bytes, which show its format, or None for a spectrometer's file.

    A missing, unreadable or oversized file is refused.
    """
    if not path.is_file():
        if path.is_dir():
            raise InputError(
                f"{path} is a folder, not a table. Name a file. For a folder of scans, use hsinet extract."
            )
        raise InputError(f"There is no file {path}. Check the path.")
    limits.check(str(path), path.stat().st_size, limits.BYTES, "bytes")
    try:
        with path.open("rb") as handle:
            return None if is_instrument_file(path) else handle.read(4)
    except PermissionError:
        raise InputError(
            f"hsinet has no permission to read {path}. Close the file in other programs, or ask its owner for access."
        ) from None


def _read_single(source: Source, frame_name: str, encoded: dict[str, str | None], copy: bool = True) -> Table:
    """Read a source that holds one table: a DataFrame, text, Parquet or a spectrometer's file, but no workbook.

    ``frame_name`` is what messages call a DataFrame, and ``encoded`` gives each text file's encoding by path. If
    ``copy`` is false, the spectra may share memory with a DataFrame.
    """
    if isinstance(source, pd.DataFrame):
        frame = source
        origin = Origin(frame_name, "row", np.arange(len(source)))
    elif (form := _file_signature(Path(source))) is None:
        return read_instrument_file(Path(source), encoded.get(str(source)))
    elif form == b"PAR1":
        frame = _read_parquet(Path(source))
        origin = Origin(str(source), "row", np.arange(len(frame)) + 1)
    else:
        return read_delimited(Path(source), encoded.get(str(source)))
    if not len(frame):
        raise InputError(f"{origin.source} has no rows. Check that it is the right table.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = pd.concat([frame.index.to_frame()[levels], frame], axis=1)
    return table_from_frame(frame, origin, copy=copy)


def _read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file as a DataFrame. A damaged or oversized file is refused."""
    import pyarrow.parquet

    try:
        check_parquet(path)
        with pyarrow.parquet.ParquetFile(path) as file:
            return file.read().to_pandas()
    except InputError:
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({error}). Save it again.") from None


def _describe_table(table: Table) -> str:
    """Return the note that says what was read: the numbers of rows, bands and other columns."""
    spans = []
    for name, part in table.bands.tissues.items():
        nm = table.bands.wavelengths[part]
        spans.append(f"{len(nm)} {name + ' ' if name else ''}bands ({nm[0]:.0f}–{nm[-1]:.0f} nm)")
    columns = f"{', '.join(spans)} and {table.facts.shape[1]} other" if spans else table.facts.shape[1]
    return f"Read {table.source}: {len(table)} rows, {columns} columns."


@dataclass(frozen=True, eq=False)
class TableInput:
    """A table's source and the flags that say how to read it, which are the arguments of :func:`read_table`."""

    table: Source | None
    id: str | None = None
    join: Source | Sequence[Source] | None = None
    sheet: str | None = None
    where: Conditions | None = None
    encoding: str | None = None

    def read(self, quiet: bool = False, lab_only: Sequence[str] = (), copy: bool = True) -> Table:
        """Read the table and log its notes, unless ``quiet``. The other arguments go to :func:`read_table`."""
        if self.table is None:
            raise InputError(
                "Name a table to read, such as spectra.csv. Or add data=simulated to use simulated data."
            )
        table = read_table(self.table, join=self.join, lab_only=lab_only, copy=copy, **self.flags)
        if not quiet:
            table.notes.extend(_unreviewed_disc_notes(table))
            for note in table.notes:
                logging.getLogger("hsinet").info(note)
        return table

    @property
    def sources(self) -> list[Source | None]:
        """The table's file or DataFrame, followed by those of its lab sheets."""
        return [self.table, *as_source_list(self.join)]

    @property
    def flags(self) -> dict[str, Any]:
        """The flags ``id``, ``sheet``, ``where`` and ``encoding``, as plain values to save with a run's settings."""
        where = normalise_conditions("--where", self.where) or None
        return {"id": self.id, "sheet": self.sheet, "where": where, "encoding": self.encoding}


def _unreviewed_disc_notes(table: Table) -> list[str]:
    """Return a list with a note on the stem discs that have no spectra until they are reviewed, or an empty list."""
    if table.ids is None or not {"review", "has_heartwood"} <= set(table.facts.columns):
        return []
    unjudged = (table.facts["review"] == "unreviewed") & table.facts["has_heartwood"].isna()
    waiting = table.ids[unjudged.to_numpy(bool) & np.isnan(table.spectra).all(axis=1)]
    note = (
        f"{len(waiting):,} of {len(table):,} discs ({first_few(waiting)}) have no spectra until you check their "
        "masks. To do that, run hsinet review on this table."
    )
    return [note] if len(waiting) else []
