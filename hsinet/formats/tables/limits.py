"""Limits on the size of a table, and checks that a compressed file stays within them. docs/tables.md lists them."""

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
RATIO = 200  # a file may unpack to at most this many times its size
SMALL = 2**25  # bytes to which any file may unpack, whatever its size
SMALL_SHEETS = 4_000_000  # cells that any workbook may span, whatever its size
ROWS = 10_000_000
COLUMNS = 100_000
CELLS = 500_000_000
WORKBOOK_CELLS = 50_000_000
HEADER_LETTERS = 1_000


def check(source: str, count: int, most: int, what: str) -> None:
    """Refuse the file ``source`` if its ``count`` of ``what``, such as "rows", is over the limit ``most``."""
    if count > most:
        raise InputError(
            f"{source} has over {most:,} {what}, which is hsinet's limit. Remove what you do not need from the file."
        )


def max_unpacked_bytes(path: Path) -> int:
    """Return the most bytes to which this compressed file may unpack, given its size on disk."""
    return min(BYTES, max(SMALL, RATIO * path.stat().st_size))


def check_unpacked(path: Path, size: int) -> None:
    """Refuse a compressed file if ``size``, its unpacked size in bytes, is over the limit."""
    check(str(path), size, BYTES, "bytes once unpacked")
    if size > max_unpacked_bytes(path):
        raise InputError(
            f"{path} unpacks to over {RATIO} times its size, which is hsinet's limit. Real measurements seldom "
            "compress so well. If it is a real table, save it as plain CSV."
        )


def check_shape(source: str, rows: int, columns: int) -> None:
    """Refuse a table with too many rows, columns or cells. ``source`` names it in the message."""
    check(source, rows, ROWS, "rows")
    check(source, columns, COLUMNS, "columns")
    check(source, rows * columns, CELLS, "cells")


_PIECE = 2**23  # bytes that are unpacked at a time
_COMPRESSORS = {rb"\x1f\x8b": gzip, rb"BZh[1-9]1AY&SY": bz2, rb"\xfd7zXZ\0": lzma}  # by a file's first bytes
_CELL_BYTES = 32  # that calamine sets aside for each cell up to a sheet's last, filled or not
_FILLED_COLUMN = re.compile(rb"""r=["']([A-Za-z]++)[^>/]*+>""")
_FILLED_ROW = re.compile(rb"""r=["'][A-Za-z]*+([0-9]++)[^>/]*+>""")
_SHARED_TEXT = re.compile(rb"""t=["']s["'][^>]*+>\s*<[\w:]*v>([0-9]{1,9})""")


def read_unpacked(path: Path) -> bytes:
    """Return a file's bytes, decompressed if it is gzip, bzip2 or xz. A file that unpacks too far is refused."""
    with path.open("rb") as raw:
        packer = next(
            (packer for magic, packer in _COMPRESSORS.items() if re.match(magic, raw.peek(10))), None
        )
        if packer is None:
            return raw.read()
        size = path.stat().st_size
        unpacked = io.BytesIO()
        is_size_checked = False
        previous_position = 0
        try:
            with packer.open(raw) as packed:
                while piece := packed.read(_PIECE):
                    unpacked.write(piece)
                    check_unpacked(path, unpacked.tell())
                    # At the latest compression ratio, the rest of the file would unpack to this many bytes.
                    rest = (size - raw.tell()) * len(piece) // max(1, raw.tell() - previous_position)
                    previous_position = raw.tell()
                    if not is_size_checked and unpacked.tell() + rest > max_unpacked_bytes(path):
                        is_size_checked = True
                        _check_size_without_reading(path, packer)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(
                f"{path} is a damaged {packer.__name__} file ({error}). Copy or compress it again."
            ) from None
    return unpacked.getvalue()


def _check_size_without_reading(path: Path, packer: ModuleType) -> None:
    """Decompress a file without keeping its content, to refuse an oversized one before it fills the memory."""
    with packer.open(path) as packed:
        while packed.read(2**20):
            check_unpacked(path, packed.tell())


def check_parquet(path: Path) -> None:
    """Refuse a Parquet file that would be too large in memory, before reading it.

    Parquet stores a repeated number or text only once, so a small file can hold a huge table.
    """
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(path)
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    rows = max(metadata.num_rows, sum(group.num_rows for group in groups))
    check_shape(str(path), rows, metadata.num_columns)
    check_unpacked(path, sum(group.total_byte_size for group in groups))
    # Estimate the size in memory: at least 8 bytes for each value, and then the length of each text.
    size = 0
    text_columns = []
    for i, column in enumerate(metadata.schema):
        count = sum(group.column(i).num_values for group in groups) if column.max_repetition_level else rows
        size += count * max(8, column.length)
        if column.physical_type == "BYTE_ARRAY" and not any(
            "DELTA" in "".join(group.column(i).encodings) for group in groups
        ):
            text_columns.append(column.path)
    check_unpacked(path, size)
    with pq.ParquetFile(path, metadata=metadata, read_dictionary=text_columns) as file:
        for group in range(len(groups)) if text_columns else ():
            for column in file.read_row_group(group, text_columns).columns:
                for chunk in column.chunks if pa.types.is_dictionary(column.type) else ():
                    lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
                    size += pc.sum(lengths).as_py() or 0
            check_unpacked(path, size)


def check_workbook(path: Path, archive: zipfile.ZipFile) -> None:
    """Refuse an ``.xlsx`` or ``.ods`` workbook that would be too large in memory, before reading it.

    A sheet's stated dimensions are not trusted: its XML is scanned for the cells.
    """
    check_unpacked(path, sum(member.file_size for member in archive.infolist()))
    # An .xlsx file stores each text once, as a "shared string", and any number of cells may refer to it.
    lengths = np.zeros(1, dtype=int)
    for name in archive.namelist():
        if name.lower().endswith("sharedstrings.xml"):
            starts = (found.start() for found in re.finditer(rb"<(?:\w+:)?si\b|\Z", archive.read(name)))
            lengths = np.append(np.diff(np.fromiter(starts, int)), 0)
    cells = size = 0
    for name in archive.namelist():
        with archive.open(name) as part:
            if name == "content.xml":
                sheets = list(_measure_ods_sheets(path, part))
            elif re.search(r"sheet[^/]*\.xml$|worksheets/[^/]*\.xml$", name.lower()):
                sheets = [_measure_xlsx_sheet(path, part, lengths)]
            else:
                continue
        for rows, columns, letters in sheets:
            check_sheet(path, rows, columns, cells)
            cells += rows * columns
            size += letters
            check_unpacked(path, size)


def check_sheet(path: Path, rows: int, columns: int, earlier: int = 0) -> None:
    """Refuse a sheet with too many cells. ``earlier`` is the number of cells in the sheets before it."""
    room = max(SMALL_SHEETS, max_unpacked_bytes(path) // _CELL_BYTES)
    if rows * columns > min(WORKBOOK_CELLS, room - earlier):
        raise InputError(
            f"{path} reaches row {rows:,} and column {columns:,}. That is too many cells in a sheet, or too many "
            "for a file of its size. Delete any stray cell far from the table, or save the table as CSV."
        )


def iter_row_chunks(path: Path, part: IO[bytes]) -> Iterator[bytes]:
    """Yield a sheet's XML from the stream ``part``, in pieces that each end at the end of a row."""
    rest = b""
    while piece := part.read(_PIECE):
        rest += piece
        if rows := re.match(rb"(?s).*</[\w:-]{0,20}row>", rest):
            yield rows[0]
            rest = rest[rows.end() :]
        check(str(path), len(rest), 4 * _PIECE, "bytes in a row")
    yield rest


def _measure_xlsx_sheet(path: Path, part: IO[bytes], lengths: np.ndarray) -> tuple[int, int, int]:
    """Measure an ``.xlsx`` sheet: its rows, its columns, and the characters that its cells take from shared strings.

    Shared strings are texts that the workbook stores once for all cells that use them, and ``lengths`` are their
    lengths. ``part`` is the sheet's XML.
    """
    last = counted = columns = letters = 0
    for xml in iter_row_chunks(path, part):
        for name in set(_FILLED_COLUMN.findall(xml)):
            # Column A is 1, and column AA is 27.
            column_number = reduce(lambda count, code: 26 * count + code - 64, name[:7].upper(), 0)
            columns = max(columns, column_number)
        last = max([last, *(int(row[:12]) for row in set(_FILLED_ROW.findall(xml)))])
        widths = [row.count(b"</v>") + row.count(b"</is>") for row in xml.split(b"row>")]
        counted += len(widths) - widths.count(0)  # cells need not state their place
        columns = max(columns, *widths)
        shared = np.array(_SHARED_TEXT.findall(xml), dtype=int)
        letters += int(lengths.take(shared, mode="clip").sum())
    return max(last, counted), columns, letters


def _measure_ods_sheets(path: Path, part: IO[bytes]) -> Iterator[tuple[int, int, int]]:
    """For each sheet in an OpenDocument file's XML, yield its numbers of rows, columns and repeated characters.

    In this format a row, a cell or a space can state a repeat count, so a small file can describe a huge sheet.
    """

    def repeats(attribute: bytes, xml: bytes) -> list[int]:
        """Return the values of each repeat-count ``attribute``, such as ``rows-repeated``, in a piece of XML."""
        return [int(count) for count in re.findall(attribute + rb"""\s*=\s*["']\+?0*([0-9]{1,18})""", xml)]

    seen = rows = columns = letters = 0
    for xml in iter_row_chunks(path, part):
        for row in re.split(rb"(?=<table:table(?:-row)?[\s>/])", xml):
            if re.match(rb"<table:table[\s>]", row):
                yield rows, columns, letters
                seen = rows = columns = letters = 0
            if not row.startswith(b"<table:table-row"):
                continue
            row = row.partition(b"</table:table-row")[0].partition(b"</table:table>")[0]
            height = max(repeats(b"rows-repeated", row), default=1)
            seen += height
            last = max(row.rfind(b"value"), row.rfind(b"table:formula"))
            if last < 0:
                continue
            filled = row[: row.find(b">", last)]
            wide = repeats(b"columns-repeated", filled)
            width = (
                filled.count(b"<table:table-cell") + filled.count(b"<table:covered") + sum(wide) - len(wide)
            )
            rows = seen
            columns = max(columns, width)
            for cell in row.split(b"<table:table-cell") if wide or height > 1 or b"text:c" in row else ():
                if b"string" in cell:
                    copies = height * max(repeats(b"columns-repeated", cell), default=1)
                    letters += copies * (len(cell) + sum(repeats(b"text:c", cell)))
    yield rows, columns, letters
