"""Read text tables with any separator. Arrow parses a regular table quickly; any other is parsed row by row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from hsinet.errors import InputError
from hsinet.formats.headers import Columns, classify_columns
from hsinet.formats.numbers import MISSING, decimal_mark
from hsinet.formats.tables import layout, limits
from hsinet.formats.tables.assemble import assemble_table
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.limits import read_unpacked
from hsinet.formats.tables.numbers import Origin
from hsinet.formats.tables.table import Table
from hsinet.formats.tables.write import unescape_formulas
from hsinet.formats.text import decode

_SLAB_BYTES = 2**25  # parsed at a time, since Arrow needs several times as much memory as its input
_MISSING_WORDS = sorted({*MISSING, *map(str.upper, MISSING), "NaN"})


def count_lines(data: bytes, start: int = 0) -> int:
    """Count the lines of ``data`` from the byte ``start`` on, including a last line that has no line break."""
    codes = np.frombuffer(data, np.uint8)
    end = ord("\n" if b"\n" in data else "\r")
    # Counting in pieces keeps the temporary arrays small.
    ends = sum(np.count_nonzero(codes[i : i + 2**18] == end) for i in range(start, len(data), 2**18))
    return int(ends) + (data[-1] not in b"\r\n")


def _parse_with_arrow(
    data: bytes, start: int, separator: str, columns: Columns, origin: Origin
) -> tuple[list[pd.Series], np.ndarray, np.ndarray] | None:
    """Parse the data rows of a text table with Arrow, from the byte ``start`` on.

    Returns the non-spectral columns as text, the spectra (rows, bands), and each row's line counted from ``start``.
    Blank lines are dropped. Returns None if any row is irregular, such as one with too few cells or a word in a
    band.
    """
    if data.find(b'"', start) >= 0 and data.find(f'{separator} "'.encode(), start) >= 0:
        return None  # Arrow would keep quotation marks that follow a space
    names = list(map(str, range(len(columns.facts) + len(columns.spectrum))))
    bands = [names[i] for i in columns.spectrum.tolist()]
    lines = count_lines(data, start)
    limits.check_shape(origin.source, lines, len(names))
    options = (
        pyarrow.csv.ReadOptions(column_names=names, block_size=max(2**21, 2048 * len(names))),
        pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_string()) | dict.fromkeys(bands, pa.float64()),
            null_values=_MISSING_WORDS,
            decimal_point=origin.decimal or ".",
            check_utf8=False,
        ),
    )
    spectra = np.empty((lines, len(bands)))
    texts = []
    row = 0
    while start < len(data):
        end = data.find(b"\n", start + _SLAB_BYTES) + 1 or len(data)
        try:
            slab = pyarrow.csv.read_csv(pa.py_buffer(data)[start:end], *options)
        except pa.ArrowInvalid:
            return None
        # An odd number of quotation marks means that this piece of the file ends inside a quoted cell.
        cut_in_a_cell = (
            end < len(data) and data.find(b'"', start, end) >= 0 and data.count(b'"', start, end) % 2
        )
        if cut_in_a_cell or row + len(slab) > lines:
            return None
        _copy_bands(spectra[row:], slab.select(bands))
        texts.append(slab.select(list(map(int, columns.facts))))
        start = end
        row += len(slab)
        del slab
    if row != lines:  # a cell holds a line break, or a quotation mark is open
        return None
    facts = [column.to_pandas().str.lstrip(" ") for column in pa.concat_tables(texts).columns]
    if len(texts) > 1:
        texts.clear()
        pa.default_memory_pool().release_unused()
    return _drop_blank_rows(facts, spectra)


def _drop_blank_rows(
    facts: list[pd.Series], spectra: np.ndarray
) -> tuple[list[pd.Series], np.ndarray, np.ndarray]:
    """Drop the rows without any value. Returns the remaining text columns and spectra, and those rows' positions."""
    # Most rows have a value in the first band, so the other cells seldom need a look.
    filled = ~np.asarray(np.isnan(spectra[:, :1]).all(axis=1))
    for cells in facts:
        if not filled.all():
            filled |= (cells.str.strip() != "").to_numpy()
    if not filled.all():
        filled[~filled] = ~np.isnan(spectra[~filled]).all(axis=1)
        facts = [cells[filled] for cells in facts]
        spectra = spectra[filled]
    return [cells.mask(cells == "") for cells in facts], spectra, np.flatnonzero(filled)


def _copy_bands(spectra: np.ndarray, bands: pa.Table) -> None:
    """Copy the Arrow table ``bands`` into the first rows of the array ``spectra``, with NaN for nulls."""
    row = 0
    for batch in bands.to_batches() if bands.num_columns else ():
        spectra[row : row + len(batch)] = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        row += len(batch)


_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_HEAD_BYTES = 20_000  # of a file with long lines, enough to recognise its layout


def read_delimited(path: Path, encoding: str | None = None) -> Table:
    """Read a CSV, TSV or similar text file, which may be compressed, as a Table."""
    data = read_unpacked(path)
    if encoding or not data.isascii():
        data = decode(data, str(path), encoding).encode()
    table = _parse_text(data, str(path))
    names = unescape_formulas(pd.Series(table.facts.columns, dtype=str))
    columns = (
        unescape_formulas(cells) if cells.dtype == "str" else cells for _, cells in table.facts.items()
    )
    facts = pd.DataFrame(dict(zip(names, columns, strict=True)), index=table.facts.index)
    return replace(table, facts=facts)


def _parse_text(data: bytes, source: str) -> Table:
    """Parse the UTF-8 bytes of a text table as a Table. ``source`` names the file in messages."""
    first_lines = _first_lines(data)
    if not first_lines:
        raise InputError(f"{source} is empty. Check that it is the right file.")
    separator = guess_separator(first_lines)
    limits.check(
        source, max((line.count(separator) for line in first_lines), default=0), limits.COLUMNS, "columns"
    )
    origin = Origin(
        source, "line", np.arange(1, len(first_lines) + 1), ambiguous_marks=".," if separator == ";" else ","
    )
    table = _read_regular(data, first_lines, separator, origin)
    if table is not None:
        return table
    limits.check(source, count_lines(data), limits.ROWS, "rows")
    lines, rows = zip(*_iter_rows(data.decode(), separator, source), strict=True)
    if (
        separator != ","
        and len(rows) > 1
        and all(len(row) == len(rows[0]) + 1 and row[-1] for row in rows[1:])
    ):
        rows[0].insert(0, "")  # R's write.table gives its row names no header
    return layout.table_from_rows(rows, replace(origin, places=np.array(lines, dtype=int)))


def _first_lines(data: bytes, most_bytes: int = _HEAD_BYTES) -> list[str]:
    """Return the first 100 lines of ``data``. Stop earlier once there are 8 lines and over ``most_bytes`` bytes."""
    lines: list[str] = []
    for match in _LINE.finditer(data):
        lines.append(match[0].decode())
        if len(lines) == layout.HEAD_ROWS or (match.end() > most_bytes and len(lines) >= 8):
            break
    return lines


def guess_separator(first_lines: list[str]) -> str:
    """Guess a text table's separator from its first lines: the tab, semicolon, comma or bar that most lines have.

    Commas may be decimal marks. So only the lines with the most common number of commas are counted, and another
    separator is preferred in a tie. If the lines have none of these characters, the separator may be a space.
    """
    lines = [re.sub(r'"[^"]*"', "x", line).strip("\r\n ") for line in first_lines]

    def agreement(separator: str) -> int:
        """Count the lines that contain ``separator``. For a comma, count only lines with the commonest number."""
        counts = Counter(filter(None, (line.count(separator) for line in lines)))
        return max(counts.values(), default=0) if separator == "," else counts.total()

    best = max("\t;,|", key=agreement)
    spaced = [len(line.split()) for line in lines if line]
    is_space_separated = not agreement(best) and len(set(spaced)) <= 2 and min(spaced, default=0) > 1
    return " " if is_space_separated else best


def _iter_rows(text: str, separator: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row of a text table. Broken quoting is refused."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: a quotation mark is out of place or a cell is too long ({error}). "
            "Correct the line, or save the table again as CSV."
        ) from None


def _read_regular(data: bytes, first_lines: list[str], separator: str, origin: Origin) -> Table | None:
    """Read a regular text table quickly with Arrow. Returns None if it needs the slower, row-by-row reader.

    A table is regular if each line below its header is blank, or a full row with plain numbers in its bands.
    ``first_lines`` are the decoded first lines of ``data``.
    """
    # The last line is parsed too, to see whether the table ends in totals or a footnote.
    tail = data[-max(_HEAD_BYTES, 2 * len(first_lines[-1])) :].rstrip(f"{separator}\r\n ".encode())
    last = tail[max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1 :].decode(errors="ignore")
    try:
        lines, rows = _non_blank_rows("".join(first_lines), separator)
        _, ending = _non_blank_rows(last, separator)
    except InputError:
        return None
    if not ending or len(rows) < 2 or separator == " ":
        return None
    top = layout.header_row(rows)
    header = rows[top]
    body = rows[top + 1 :]
    if not body or layout.describes_columns(body[0]) or layout.is_transposed(rows[top:]):
        return None
    if layout.footer_rows([header, *ending], certain=False) or not (header[0] or body[0][0]):
        return None
    headers = [as_text(cell) for cell in header]
    columns = classify_columns(headers, origin.source)
    if not len(columns.spectrum):
        more_lines = _first_lines(data, len(data))
        if len(more_lines) > len(first_lines):  # the wavelengths may run down the first column
            return _read_regular(data, more_lines, separator, origin)
        columns = classify_columns(headers, origin.source, numbered=True)
    origin = replace(origin, decimal=decimal_mark(chain.from_iterable(body)))
    if len(columns.spectrum) and origin.decimal is None and "." in origin.ambiguous_marks:
        return None  # 1.234 could be a decimal number or a thousand
    start = len("".join(first_lines[: lines[top + 1] - 1]).encode())
    parsed = _parse_with_arrow(data, start, separator, columns, origin)
    if parsed is None:
        return None
    facts, spectra, kept = parsed
    if facts and (facts[0] == header[columns.facts[0]]).any():
        return None  # the header is repeated among the data
    notes = layout.skipped_row_notes(origin, {"above the header": [line - 1 for line in lines[:top]]})
    table = assemble_table(headers, columns, facts, spectra, replace(origin, places=lines[top + 1] + kept))
    table.notes.extend(notes)
    return table


def _non_blank_rows(text: str, separator: str) -> tuple[list[int], list[list[str]]]:
    """Return the line numbers and the cells of the rows of ``text`` that are not blank."""
    rows = {line: row for line, row in _iter_rows(text, separator, "") if any(map(layout.is_filled, row))}
    return list(rows), list(rows.values())
