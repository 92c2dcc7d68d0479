"""Read a table from a file or a DataFrame, and join lab sheets to it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from hsinet.errors import InputError, some
from hsinet.formats.cubes.files import header_of
from hsinet.formats.tables import limits
from hsinet.formats.tables.assemble import (
    from_frame,
    is_instrument_file,
    read_instrument_file,
    with_a_column_for_each_trait,
)
from hsinet.formats.tables.conditions import Conditions, chosen_rows, header_in, spelt, without_rivals
from hsinet.formats.tables.delimited import read_delimited
from hsinet.formats.tables.join import (
    Join,
    identifiers,
    join_sheet,
    key_column,
    no_key,
    two_column_cure,
    with_combined_keys,
    with_lab_only_rows,
)
from hsinet.formats.tables.labels import distinct_labels
from hsinet.formats.tables.limits import check_parquet, read_unpacked
from hsinet.formats.tables.numbers import NO_NAME, Origin
from hsinet.formats.tables.table import Table
from hsinet.formats.tables.workbook import MAGICS, largest_sheet_as_text, read_sheet, read_sheets
from hsinet.formats.text import check_encoding, decode, encodings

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
    """Read one row per sample from CSV, TSV (plain, gzip, bzip2 or xz), Excel, Parquet or a DataFrame.

    Args:
        source: The file or DataFrame.
        id: The column of sample names, by default ``id``. Where the files in ``join`` call it otherwise, it
            gives all the names: ``"Sample Name=plots"``. ``"tray:well"`` names a sample by two columns.
        join: Lab sheets, whose columns are added by id.
        sheet: Which sheet of a workbook.
        where: Keeps the rows with these values, as in ``{"site": "North"}``; they keep their numbers.
        encoding: That of the text files which have no byte-order mark, such as ``cp1252``.
        lab_only: Traits. A sample that only a lab sheet has gets a row, without a spectrum, if it has one of them.
        copy: If false, the spectra may be a read-only view of the DataFrame, in any memory order.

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
    conditions, others = spelt("--where", where), sources(join)
    encoded = file_encodings([source, *others], encoding)
    if _is_workbook(source):
        table = read_sheet(Path(source), sheet)
    elif sheet is not None:
        raise InputError(f"--sheet {sheet!r} was given, but the table is not a workbook.")
    else:
        table = _read_single(source, "the DataFrame", encoded, copy)
    table.notes.insert(0, _summary(table))
    table = with_a_column_for_each_trait(table, conditions)
    names = [id or "id"] if id is None or table.find(id) else id.split("=")
    table = with_combined_keys(table, names)
    key = next(filter(None, map(table.find, names)), None)
    if key is None and id:
        # Ids such as T1_A1 can meet a layout sheet's two columns.
        key = table.find("id") if others and ":" in id else None
        key = key or table.column(next(part for part in names[0].split(":") if not table.find(part)))
    distinct_ids = None
    if key is not None:
        distinct_ids = distinct_labels(table.cells(key), NO_NAME)
        table = replace(table, ids=identifiers(table, key) if distinct_ids is None else distinct_ids)
    # Rows go before the join where they can, as if the user had deleted them. A sheet may fill a column's gaps.
    early = [
        rule for rule in conditions if (name := header_in(table, rule)) and table.facts[name].notna().all()
    ]
    table, joins = _kept(table, early), list[Join]()
    for other in others:
        if _is_workbook(other):
            sheets = list(read_sheets(Path(other)).values())
        else:
            sheets = [_read_single(other, "the joined DataFrame", encoded)]
        sheets = [found for found in sheets if found.source != table.source] or sheets
        sheets = [
            with_combined_keys(with_a_column_for_each_trait(found, conditions), names) for found in sheets
        ]
        table, made = _join(table, key, sheets, names, conditions)
        joins += made
    last = table.rows.max()
    if key and lab_only:
        table = with_lab_only_rows(table, key, joins, lab_only)
        table = table.take(chosen_rows(table, "--where", early)) if early else table
    table = _kept(table, [rule for rule in conditions if rule not in early])
    if added := np.count_nonzero(table.rows > last):
        table.notes.append(
            f"Added {added:,} rows for samples that are only in a lab sheet, so that their values count."
        )
    if table.ids is not None and table.ids is not distinct_ids:
        named = table.ids[table.ids.astype(bool)].tolist()
        if (samples := len(set(named))) < len(named):
            table.notes.append(f"Rows share ids: {len(named)} rows are of {samples} samples.")
    return table


def read_cells(source: Source, encoding: str | None = None) -> pd.DataFrame | bytes:
    """A table that is too wide for :func:`read_table`, such as one of markers: as a DataFrame, or as UTF-8 text."""
    if isinstance(source, pd.DataFrame):
        return source
    path = Path(source)
    form = _form(path)
    if form == b"PAR1":
        return _read_parquet(path)
    if form in MAGICS:
        return largest_sheet_as_text(path)
    data = read_unpacked(path)
    if encoding or not data.isascii():
        data = decode(data, str(path), encoding).encode()
    return data if b"\n" in data else data.replace(b"\r", b"\n")


def sources(join: Source | Sequence[Source] | None) -> list[Source]:
    """The lab sheets, as a list."""
    return [join] if isinstance(join, Source) else list(join or ())


def file_encodings(given: list[Any], encoding: str | None) -> dict[str, str | None]:
    """The encoding of each text file among one command's tables, by name."""
    if encoding is None:
        return {}
    check_encoding(encoding)
    if not (texts := [str(source) for source in given if _is_text(source)]):
        raise InputError(f"--encoding {encoding} is for text files such as CSV, and none was given.")
    if len(texts) == 1:
        return {texts[0]: encoding}
    return encodings({name: read_unpacked(header_of(Path(name)) or Path(name)) for name in texts}, encoding)


def _kept(table: Table, conditions: list[str]) -> Table:
    if not conditions:
        return table
    rows = chosen_rows(table, "--where", conditions)
    table.notes.append(f"Kept {rows.sum():,} of {len(table):,} rows, by --where {some(conditions)}.")
    return table.take(rows)


def _join(
    table: Table, key: str | None, sheets: list[Table], names: list[str], conditions: list[str]
) -> tuple[Table, list[Join]]:
    """Join those of one file's sheets that have a key, and say how."""
    if key is None:
        shared = [name for name in table.facts if any(sheet.find(name) for sheet in sheets)]
        hint = (
            f"It shares {some(shared)} with {sheets[0].source}." if shared else f"It has {some(table.facts)}."
        )
        raise InputError(
            f"--join needs --id, as {table.source} has no column named 'id'. {hint}{two_column_cure(table, sheets[0])}"
        )
    keyed = [(sheet, column) for sheet in sheets if (column := key_column(table, sheet, names))]
    if not keyed:
        raise no_key(table, max(sheets, key=len), names)
    joins = []
    for sheet, theirs in keyed:
        ours = (any(sheet.find(name) == theirs for name in names) and table.find(theirs)) or key
        joins.append(Join(ours, without_rivals(sheet, theirs, conditions), theirs))
        table, samples = join_sheet(table, *joins[-1])
        if ours == key and table.ids is not None and len(set(samples)) < len(set(table.ids)):
            table = replace(table, ids=samples)
    return table, joins


def _is_workbook(source: Source) -> bool:
    return not isinstance(source, pd.DataFrame) and _form(Path(source)) in MAGICS


def _is_text(source: Source) -> bool:
    """Whether it is a text file, or a spectral library, whose header is one."""
    if isinstance(source, pd.DataFrame):
        return False
    form = _form(Path(source))
    return header_of(Path(source)) is not None if form is None else form not in (*MAGICS, b"PAR1")


def _form(path: Path) -> bytes | None:
    """A file's first bytes, or None if it is an instrument's."""
    if not path.is_file():
        raise InputError(
            f"{path} is a folder, not a table." if path.is_dir() else f"There is no file {path}."
        )
    limits.check(str(path), path.stat().st_size, limits.BYTES, "bytes")
    try:
        with path.open("rb") as handle:
            return None if is_instrument_file(path) else handle.read(4)
    except PermissionError:
        raise InputError(f"{path} may not be read. Close it in other programs, or ask for access.") from None


def _read_single(source: Source, frame_name: str, encoded: dict[str, str | None], copy: bool = True) -> Table:
    if isinstance(source, pd.DataFrame):
        frame, origin = source, Origin(frame_name, "row", np.arange(len(source)))
    elif (form := _form(Path(source))) is None:
        return read_instrument_file(Path(source), encoded.get(str(source)))
    elif form == b"PAR1":
        frame = _read_parquet(Path(source))
        origin = Origin(str(source), "row", np.arange(len(frame)) + 1)
    else:
        return read_delimited(Path(source), encoded.get(str(source)))
    if not len(frame):
        raise InputError(f"{origin.source} has no rows.")
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = pd.concat([frame.index.to_frame()[levels], frame], axis=1)
    return from_frame(frame, origin, copy=copy)


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    try:
        check_parquet(path)
        with pyarrow.parquet.ParquetFile(path) as file:
            return file.read().to_pandas()
    except InputError:
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({error}). Save it again.") from None


def _summary(table: Table) -> str:
    spans = [
        f"{len(nm)} {name + ' ' if name else ''}bands ({nm[0]:.0f}–{nm[-1]:.0f} nm)"
        for name, columns in table.bands.tissues.items()
        for nm in [table.bands.wavelengths[columns]]
    ]
    columns = f"{', '.join(spans)} and {table.facts.shape[1]} other" if spans else table.facts.shape[1]
    return f"Read {table.source}: {len(table)} rows, {columns} columns."


@dataclass(frozen=True, eq=False)
class TableInput:
    """The table, and the flags that say how to read it: the arguments of :func:`read_table`."""

    table: Source | None
    id: str | None = None
    join: Source | Sequence[Source] | None = None
    sheet: str | None = None
    where: Conditions | None = None
    encoding: str | None = None

    def read(self, quiet: bool = False, lab_only: Sequence[str] = (), copy: bool = True) -> Table:
        """The table. What was read is logged, unless ``quiet``. The other arguments are :func:`read_table`'s."""
        if self.table is None:
            raise InputError("Name a table to read, or set data=simulated.")
        table = read_table(self.table, join=self.join, lab_only=lab_only, copy=copy, **self.flags)
        if not quiet:
            table.notes.extend(_waiting_discs(table))
            for note in table.notes:
                logging.getLogger("hsinet").info(note)
        return table

    @property
    def sources(self) -> list[Source | None]:
        """The table and its lab sheets."""
        return [self.table, *sources(self.join)]

    @property
    def flags(self) -> dict[str, Any]:
        """The other arguments, as a run's record holds them."""
        where = spelt("--where", self.where) or None
        return {"id": self.id, "sheet": self.sheet, "where": where, "encoding": self.encoding}


def _waiting_discs(table: Table) -> list[str]:
    """A note of the rows that ``extract`` left without spectra until they are reviewed."""
    if table.ids is None or not {"review", "has_heartwood"} <= set(table.facts.columns):
        return []
    unjudged = (table.facts["review"] == "unreviewed") & table.facts["has_heartwood"].isna()
    waiting = table.ids[unjudged.to_numpy(bool) & np.isnan(table.spectra).all(axis=1)]
    note = (
        f"Waiting for hsinet review, and without spectra until then: {len(waiting):,} of {len(table):,} discs "
        f"({some(waiting)})."
    )
    return [note] if len(waiting) else []
