"""The largest table that is read. docs/tables.md states these."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hsinet.errors import InputError

BYTES = 4 * 2**30  # of a file, once unpacked
RATIO = 200  # a file unpacks to at most so many times its size
SMALL = 2**25  # bytes, to which any file may unpack
SMALL_SHEETS = 4_000_000  # cells, which any workbook may span
ROWS = 10_000_000
COLUMNS = 100_000
CELLS = 500_000_000
WORKBOOK_CELLS = 50_000_000
HEADER_LETTERS = 1_000


def check(source: str, count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(
            f"{source} has over {most:,} {what}, which is hsinet's limit. Keep only what you need."
        )


def most_unpacked(path: Path) -> int:
    return min(BYTES, max(SMALL, RATIO * path.stat().st_size))


def check_unpacked(path: Path, size: int) -> None:
    check(str(path), size, BYTES, "bytes once unpacked")
    if size > most_unpacked(path):
        raise InputError(
            f"{path} unpacks to over {RATIO} times its size, which is hsinet's limit: measurements do not repeat "
            "so much. If it is a real table, save it as plain CSV."
        )


def check_shape(source: str, rows: int, columns: int) -> None:
    check(source, rows, ROWS, "rows")
    check(source, columns, COLUMNS, "columns")
    check(source, rows * columns, CELLS, "cells")


_PIECE = 2**23
_PACKERS = {rb"\x1f\x8b": gzip, rb"BZh[1-9]1AY&SY": bz2, rb"\xfd7zXZ\0": lzma}  # by a file's first bytes
_CELL_BYTES = 32  # that calamine sets aside for each cell up to a sheet's last, filled or not
_FILLED_COLUMN = re.compile(rb"""r=["']([A-Za-z]++)[^>/]*+>""")
_FILLED_ROW = re.compile(rb"""r=["'][A-Za-z]*+([0-9]++)[^>/]*+>""")
_SHARED_TEXT = re.compile(rb"""t=["']s["'][^>]*+>\s*<[\w:]*v>([0-9]{1,9})""")


def read_unpacked(path: Path) -> bytes:
    """A file's bytes, unpacked if it is gzip, bzip2 or xz."""
    with path.open("rb") as raw:
        packer = next((packer for magic, packer in _PACKERS.items() if re.match(magic, raw.peek(10))), None)
        if packer is None:
            return raw.read()
        size, unpacked, measured, before = path.stat().st_size, io.BytesIO(), False, 0
        try:
            with packer.open(raw) as packed:
                while piece := packed.read(_PIECE):
                    unpacked.write(piece)
                    check_unpacked(path, unpacked.tell())
                    rest = (size - raw.tell()) * len(piece) // max(1, raw.tell() - before)
                    before = raw.tell()
                    if not measured and unpacked.tell() + rest > most_unpacked(path):
                        measured = True
                        _measure(path, packer)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(
                f"{path} is a damaged {packer.__name__} file ({error}). Copy or pack it again."
            ) from None
    return unpacked.getvalue()


def _measure(path: Path, packer: ModuleType) -> None:
    """Unpack a file that is heading past the limit, and keep none of it."""
    with packer.open(path) as packed:
        while packed.read(2**20):
            check_unpacked(path, packed.tell())


def check_parquet(path: Path) -> None:
    """Parquet stores a repeated number or text once."""
    import pyarrow.parquet as pq

    about = pq.read_metadata(path)
    groups = [about.row_group(i) for i in range(about.num_row_groups)]
    rows = max(about.num_rows, sum(group.num_rows for group in groups))
    check_shape(str(path), rows, about.num_columns)
    check_unpacked(path, sum(group.total_byte_size for group in groups))
    size, texts = 0, []
    for i, column in enumerate(about.schema):
        count = sum(group.column(i).num_values for group in groups) if column.max_repetition_level else rows
        size += count * max(8, column.length)
        if column.physical_type == "BYTE_ARRAY" and not any(
            "DELTA" in "".join(group.column(i).encodings) for group in groups
        ):
            texts.append(column.path)
    check_unpacked(path, size)
    with pq.ParquetFile(path, metadata=about, read_dictionary=texts) as file:
        for group in range(len(groups)) if texts else ():
            for column in file.read_row_group(group, texts).columns:
                for chunk in column.chunks if pa.types.is_dictionary(column.type) else ():
                    lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
                    size += pc.sum(lengths).as_py() or 0
            check_unpacked(path, size)


def check_workbook(path: Path, archive: zipfile.ZipFile) -> None:
    """A sheet's stated dimensions are not trusted: its cells are looked at."""
    check_unpacked(path, sum(member.file_size for member in archive.infolist()))
    lengths = np.zeros(1, dtype=int)
    for name in archive.namelist():
        if name.lower().endswith("sharedstrings.xml"):
            starts = (found.start() for found in re.finditer(rb"<(?:\w+:)?si\b|\Z", archive.read(name)))
            lengths = np.append(np.diff(np.fromiter(starts, int)), 0)
    cells = size = 0
    for name in archive.namelist():
        with archive.open(name) as part:
            if name == "content.xml":
                sheets = list(_ods_sheets(path, part))
            elif re.search(r"sheet[^/]*\.xml$|worksheets/[^/]*\.xml$", name.lower()):
                sheets = [_xlsx_sheet(path, part, lengths)]
            else:
                continue
        for rows, columns, letters in sheets:
            check_sheet(path, rows, columns, cells)
            cells, size = cells + rows * columns, size + letters
            check_unpacked(path, size)


def check_sheet(path: Path, rows: int, columns: int, earlier: int = 0) -> None:
    """Refuse a sheet for whose cells there is no room, beside those of ``earlier`` sheets."""
    room = max(SMALL_SHEETS, most_unpacked(path) // _CELL_BYTES)
    if rows * columns > min(WORKBOOK_CELLS, room - earlier):
        raise InputError(
            f"{path} reaches row {rows:,} and column {columns:,}: too many cells in a sheet, or too many for a "
            "file of its size. Delete any stray cell far from the table, or save the table as CSV."
        )


def whole_rows(path: Path, part: IO[bytes]) -> Iterator[bytes]:
    """A sheet's XML in pieces that end with a row."""
    rest = b""
    while piece := part.read(_PIECE):
        rest += piece
        if rows := re.match(rb"(?s).*</[\w:-]{0,20}row>", rest):
            yield rows[0]
            rest = rest[rows.end() :]
        check(str(path), len(rest), 4 * _PIECE, "bytes in a row")
    yield rest


def _xlsx_sheet(path: Path, part: IO[bytes], lengths: np.ndarray) -> tuple[int, int, int]:
    """Rows, columns, and the letters that cells take from the shared texts, which have these ``lengths``."""
    last = counted = columns = letters = 0
    for xml in whole_rows(path, part):
        for name in set(_FILLED_COLUMN.findall(xml)):
            columns = max(columns, reduce(lambda count, code: 26 * count + code - 64, name[:7].upper(), 0))
        last = max([last, *(int(row[:12]) for row in set(_FILLED_ROW.findall(xml)))])
        widths = [row.count(b"</v>") + row.count(b"</is>") for row in xml.split(b"row>")]
        counted += len(widths) - widths.count(0)  # cells need not state their place
        columns = max(columns, *widths)
        shared = np.array(_SHARED_TEXT.findall(xml), dtype=int)
        letters += int(lengths.take(shared, mode="clip").sum())
    return max(last, counted), columns, letters


def _ods_sheets(path: Path, part: IO[bytes]) -> Iterator[tuple[int, int, int]]:
    """The same for each sheet of an OpenDocument file, where a row, a cell or a space states its repeats."""

    def repeats(attribute: bytes, xml: bytes) -> list[int]:
        return [int(count) for count in re.findall(attribute + rb"""\s*=\s*["']\+?0*([0-9]{1,18})""", xml)]

    seen = rows = columns = letters = 0
    for xml in whole_rows(path, part):
        for row in re.split(rb"(?=<table:table(?:-row)?[\s>/])", xml):
            if re.match(rb"<table:table[\s>]", row):
                yield rows, columns, letters
                seen = rows = columns = letters = 0
            if not row.startswith(b"<table:table-row"):
                continue
            row = row.partition(b"</table:table-row")[0].partition(b"</table:table>")[0]
            seen += (height := max(repeats(b"rows-repeated", row), default=1))
            if (last := max(row.rfind(b"value"), row.rfind(b"table:formula"))) < 0:
                continue
            filled = row[: row.find(b">", last)]
            wide = repeats(b"columns-repeated", filled)
            width = (
                filled.count(b"<table:table-cell") + filled.count(b"<table:covered") + sum(wide) - len(wide)
            )
            rows, columns = seen, max(columns, width)
            for cell in row.split(b"<table:table-cell") if wide or height > 1 or b"text:c" in row else ():
                if b"string" in cell:
                    copies = height * max(repeats(b"columns-repeated", cell), default=1)
                    letters += copies * (len(cell) + sum(repeats(b"text:c", cell)))
    yield rows, columns, letters
