"""Text tables, whatever their separator. A regular one is parsed by Arrow, any other row by row."""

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

from hsinet.errors import InputError
from hsinet.formats.tables import limits
from hsinet.formats.tables.assemble import assemble
from hsinet.formats.tables.files import layout
from hsinet.formats.tables.files.bulk import count_lines, parse_rows
from hsinet.formats.tables.files.packed import read_unpacked
from hsinet.formats.tables.formulas import restore
from hsinet.formats.tables.headers import sort_columns
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.numbers import decimal_mark
from hsinet.formats.tables.origin import Origin
from hsinet.formats.tables.table import Table
from hsinet.formats.text import decode

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_HEAD_BYTES = 20_000  # of wide rows, enough to see their layout


def read_delimited(path: Path, encoding: str | None = None) -> Table:
    raw = read_unpacked(path)
    table = _parse(
        raw if raw.isascii() and not encoding else decode(raw, str(path), encoding).encode(), str(path)
    )
    names = restore(pd.Series(table.facts.columns, dtype=str))
    columns = (restore(cells) if cells.dtype == "str" else cells for _, cells in table.facts.items())
    facts = pd.DataFrame(dict(zip(names, columns, strict=True)), index=table.facts.index)
    return replace(table, facts=facts)


def _parse(data: bytes, source: str) -> Table:
    """``data`` is UTF-8."""
    if not (head := _head(data)):
        raise InputError(f"{source} is empty.")
    separator = _separator(head)
    limits.check(source, max((line.count(separator) for line in head), default=0), limits.COLUMNS, "columns")
    origin = Origin(source, "line", np.arange(1, len(head) + 1), doubted=".," if separator == ";" else ",")
    if (table := _read_regular(data, head, separator, origin)) is not None:
        return table
    limits.check(source, count_lines(data), limits.ROWS, "rows")
    lines, rows = zip(*_records(data.decode(), separator, source), strict=True)
    if (
        separator != ","
        and len(rows) > 1
        and all(len(row) == len(rows[0]) + 1 and row[-1] for row in rows[1:])
    ):
        rows[0].insert(0, "")  # R's write.table gives its row names no header
    return layout.from_rows(rows, replace(origin, places=np.array(lines, dtype=int)))


def _head(data: bytes, most_bytes: int = _HEAD_BYTES) -> list[str]:
    lines: list[str] = []
    for match in _LINE.finditer(data):
        lines.append(match[0].decode())
        if len(lines) == layout.HEAD_ROWS or (match.end() > most_bytes and len(lines) >= 8):
            break
    return lines


def _separator(head: list[str]) -> str:
    """The one in the most lines. Commas, being decimal marks too, must come equally often, and lose ties."""
    lines = [re.sub(r'"[^"]*"', "x", line).strip("\r\n ") for line in head]

    def agreement(separator: str) -> int:
        counts = Counter(filter(None, (line.count(separator) for line in lines)))
        return max(counts.values(), default=0) if separator == "," else counts.total()

    best = max("\t;,|", key=agreement)
    spaced = [len(line.split()) for line in lines if line]
    return " " if not agreement(best) and len(set(spaced)) <= 2 and min(spaced, default=0) > 1 else best


def _records(text: str, separator: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line it starts on."""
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


def _read_regular(data: bytes, head: list[str], separator: str, origin: Origin) -> Table | None:
    """None unless every line below the header is blank or a full row with plain numbers for its bands."""
    tail = data[-max(_HEAD_BYTES, 2 * len(head[-1])) :].rstrip(f"{separator}\r\n ".encode())
    last = tail[max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1 :].decode(errors="ignore")
    try:
        lines, rows = _filled_records("".join(head), separator)
        _, ending = _filled_records(last, separator)
    except InputError:
        return None
    if not ending or len(rows) < 2 or separator == " ":
        return None
    top = layout.header_row(rows)
    header, body = rows[top], rows[top + 1 :]
    if not body or layout.describes_columns(body[0]) or layout.in_columns(rows[top:]):
        return None
    if layout.footer_rows([header, *ending], certain=False) or not (header[0] or body[0][0]):
        return None
    headers = [as_text(cell) for cell in header]
    columns = sort_columns(headers, origin.source)
    if not len(columns.spectrum) and len(longer := _head(data, len(data))) > len(head):
        return _read_regular(data, longer, separator, origin)  # the wavelengths may run down the first column
    if not len(columns.spectrum):
        columns = sort_columns(headers, origin.source, numbered=True)
    origin = replace(origin, decimal=decimal_mark(chain.from_iterable(body)))
    if len(columns.spectrum) and origin.decimal is None and "." in origin.doubted:
        return None
    start = len("".join(head[: lines[top + 1] - 1]).encode())
    if (parsed := parse_rows(data, start, separator, columns, origin)) is None:
        return None
    facts, spectra, kept = parsed
    if facts and (facts[0] == header[columns.facts[0]]).any():
        return None  # the header again
    notes = layout.left_out(origin, {"above the header": [line - 1 for line in lines[:top]]})
    table = assemble(headers, columns, facts, spectra, replace(origin, places=lines[top + 1] + kept))
    table.notes.extend(notes)
    return table


def _filled_records(text: str, separator: str) -> tuple[list[int], list[list[str]]]:
    records = {line: row for line, row in _records(text, separator, "") if any(map(layout.is_filled, row))}
    return list(records), list(records.values())
