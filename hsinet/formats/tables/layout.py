"""Find the table among the cells of a text file or a sheet: skip titles and totals, and transpose it if needed."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, takewhile

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.formats.bands import unit_in_heading
from hsinet.formats.headers import classify_columns
from hsinet.formats.numbers import decimal_mark, is_number
from hsinet.formats.tables import limits
from hsinet.formats.tables.assemble import table_from_frame
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.numbers import Origin
from hsinet.formats.tables.table import Table

Row = Sequence[object]  # an empty cell is ""
HEAD_ROWS = 100  # the header must be among this many first rows

_TOTAL = re.compile(r"(grand )?totals?|sum(me)?|gesamt|means?|average|avg|mittelwert|moyenne|promedio")
_STATISTIC = re.compile(r"min(imum)?|max(imum)?|median|s\.?[de]\.?|st\.? ?d(ev)?|cv|n|count")
_CAPTION = re.compile(r"[^\W\d]{3,}:( |$)")
_UNIT = re.compile(
    r"[-–]+|[(\[].*[)\]]|%.{0,6}|[a-zµ°]{1,4}/[a-z0-9²³ ]{1,6}|[nµucmk]?[mg][23²³]?|ppm|°c|units?"
)
_TYPE = re.compile(
    r"<?(u?int|float)(8|16|32|64)?>?|<?(integer|double|dbl|real|num|numeric|str|string|unicode|chr|character|text"
    r"|bool|boolean|factor|fct|date|datetime|time"
    r"|continuous|discrete|categorical|nominal|ordinal|scale|class|meta|ignore|weight)>?"
)
_AXIS = re.compile(
    r"wave[ _]?(length|number)s?\b.*|(wvl|wl|wave|lambda|λ|nm|bands?|cm-1)(\W.*|_nm)?|wavelength_.*"
    r"|wellenl.*|longueur d.onde.*|longitud de onda.*"
)


class NoDataError(InputError):
    """A file or sheet is empty, or has no rows below its header."""


def table_from_rows(rows: Sequence[Row], origin: Origin) -> Table:
    """Build a Table from raw rows of cells, leaving out titles, rows of units, repeated headers and footers.

    ``origin.places`` numbers the rows, blank ones included. A table with one sample per column is transposed. The
    table's notes say what was left out. If there are no rows of data, ``NoDataError`` is raised.
    """
    kept = [i for i, row in enumerate(rows) if any(map(is_filled, row))]
    if not kept:
        raise NoDataError(f"{origin.source} is empty. Check that it is the right file.")
    top = header_row([rows[i] for i in kept[:HEAD_ROWS]])
    header = rows[kept[top]]
    body = kept[top + 1 :]
    bottom = len(body) - footer_rows([rows[i] for i in body[-HEAD_ROWS:]])
    skipped = {"above the header": kept[:top], "below the data": body[bottom:]}
    body = body[:bottom]
    skipped["units or types"] = list(takewhile(lambda i: describes_columns(rows[i]), body[:3]))
    body = body[len(skipped["units or types"]) :]
    skipped["the header again"] = [i for i in body if rows[i] == header]
    body = [i for i in body if rows[i] != header]
    if not body:
        raise NoDataError(
            f"{origin.source} has no rows of data below its header. Check that it is the right file."
        )
    notes = skipped_row_notes(origin, skipped)
    origin = origin.take(np.array(body))
    grid = _to_cell_array(header, [rows[i] for i in body], origin, notes)
    origin = replace(origin, decimal=decimal_mark(islice(chain.from_iterable(grid[1:]), 100_000)))
    unit = ""
    used = np.flatnonzero((grid != "").any(axis=0))
    if is_transposed(grid[:HEAD_ROWS, used].tolist()):
        corner = as_text(grid[0, used[0]])
        grid = grid[:, used].T
        if not corner or _AXIS.fullmatch(corner.lower()):
            unit = unit_in_heading(corner)
            grid[0, 0] = "id"
        origin = replace(origin, unit="column", places=used[1:] + 1)
        notes.append("The wavelengths run down the first column, so each column is read as one sample.")
    cells = np.where(grid[1:] == "", np.array(None), grid[1:])
    table = table_from_frame(
        pd.DataFrame(cells, columns=pd.Index(grid[0], dtype=object), dtype=object), origin, unit
    )
    table.notes.extend(notes)
    return table


def is_filled(cell: object) -> bool:
    """Whether a cell holds anything other than white space."""
    return not isinstance(cell, str) or bool(cell.strip())


def header_row(rows: Sequence[Row]) -> int:
    """Return the position of the header among a file's first non-blank ``rows``.

    It is the first row with over half as many filled cells as the fullest row. But a later row of names can replace it
    if that row has more filled cells, or equally many while the first row is a comment.
    """
    filled = [sum(map(is_filled, row)) for row in rows]
    filled = [  # pandas and R leave the corner above their row names blank
        count + (count == len(row) - 1 > 1 and row[0] == "") for count, row in zip(filled, rows, strict=True)
    ]
    top = next(i for i, count in enumerate(filled) if 2 * count > max(filled))
    for below in range(top + 1, len(rows) - 1):
        first = as_text(rows[top][0])
        remark = first.startswith("#") or first.endswith(":")
        if filled[below] + remark > filled[top]:
            # A row of data can be fuller than its header, by a remark in a column that has no name.
            is_full = not remark and filled[top] >= max(3, np.median(filled[below:]), filled[below] - 1)
            if not _could_be_header(rows[below]) or (is_full and _could_be_header(rows[top])):
                break
            top = below
        elif filled[top] == max(filled):
            break
    return top


def footer_rows(rows: Sequence[Row], certain: bool = True) -> int:
    """Count the last ``rows`` that are footnotes, totals or other statistics, and not data.

    A row labelled like "Max" or "SD" could be a sample. If ``certain`` is true, such a row is counted only if a clear
    total or footnote is above it.
    """
    count = 0
    texts = [as_text(next(filter(is_filled, row))).lower() for row in rows]
    labels = [text.rstrip(": ") for text in texts]
    fullest = max((sum(map(is_filled, row[:100])) for row in rows), default=0)
    for seen in range(1, len(rows)):
        label = labels[-seen]
        lone = sum(map(is_filled, rows[-seen])) == 1 < fullest
        total = _TOTAL.fullmatch(label) and labels.count(label) == 1  # "average" can be a class
        is_sentence = lone and (label.count(" ") >= 2 or label[:1] in "#*`")
        if total or is_sentence or _is_caption(texts[-seen], rows[-seen], fullest):
            count = seen
        elif _STATISTIC.fullmatch(label):
            count = count if certain else seen
        else:
            break
    return count


def _is_caption(first_cell: str, row: Row, fullest: int) -> bool:
    """Whether a row is a caption such as ``Source: field book``. ``fullest`` is the most filled cells in any row."""
    return bool(_CAPTION.match(first_cell)) and sum(map(is_filled, row)) < min(3, fullest)


def describes_columns(row: Row) -> bool:
    """Whether a row below the header holds the columns' units, types or (in Orange's files) roles, and not data."""
    cells = [as_text(cell).lower() for cell in filter(is_filled, row[:2000])]
    are_orange_types = len(cells) > 3 and "c" in cells and set(cells) <= {"c", "d", "s"}
    if are_orange_types or all(map(_UNIT.fullmatch, cells)):
        return True
    types = sum(bool(_TYPE.fullmatch(cell)) for cell in cells)
    if len(cells) > 20:  # a row of data with this many cells would have numbers, so looser matches are safe
        types += sum(cell == "c" or bool(_UNIT.fullmatch(cell)) for cell in cells if cell.strip("-–"))
    return 2 * types > len(cells) and not any(map(is_number, cells))


def is_transposed(rows: Sequence[Row]) -> bool:
    """Whether a table is transposed, with wavelengths down its first column and one sample in each other column.

    Plot numbers can look like wavelengths. So unless the first header names wavelengths, the values must also look
    like spectra.
    """
    names = [as_text(row[0]) for row in rows]
    try:
        bands = classify_columns(names[1:], "", unit_in_heading(names[0])).spectrum + 1
    except InputError:  # the same number twice
        return False
    if not len(bands) or len(rows[0]) < 2:
        return False
    if _AXIS.fullmatch(names[0].lower()):
        return True
    block = [rows[i][1:20] for i in bands]
    if _has_bands(rows[0]) or {len(row) for row in block} != {len(rows[0][1:20])}:
        return False
    if not all(map(is_number, chain.from_iterable(block))):
        return False
    # Rows of text above the bands describe the samples. The bands must then outnumber those rows.
    if any(is_filled(cell) and not is_number(cell) for row in rows[1 : bands.min()] for cell in row[1:20]):
        return len(bands) >= bands.min()
    values = (
        pd.DataFrame(block).astype(str).replace(",", ".", regex=True).apply(pd.to_numeric, errors="coerce")
    )
    # A spectrum is smooth: its usual step is under a tenth of its range, and most of its values differ.
    smooth = values.diff().abs().median() < 0.1 * (values.max() - values.min())
    return len(bands) >= 20 and bool(smooth.all() and values.nunique().min() > len(bands) / 2)


def skipped_row_notes(origin: Origin, rows: dict[str, list[int]]) -> list[str]:
    """Return a list with one note on the skipped rows, or an empty list.

    ``rows`` maps each reason, such as "above the header", to the positions of the rows that were skipped for it.
    """
    parts = []
    for what, positions in rows.items():
        places = origin.places[positions]
        if len(places):
            span = f" {places[0]}" if len(places) == 1 else f"s {places[0]} to {places[-1]}"
            parts.append(f"{origin.unit}{span} ({what})")
    return [f"Left out of {origin.source}: {', '.join(parts)}."] if parts else []


def _could_be_header(row: Row) -> bool:
    """Whether a row could be a header: it has no numbers, or its numbers are wavelengths."""
    return not any(map(is_number, row)) or _has_bands(row)


def _has_bands(row: Row) -> bool:
    """Whether a row's cells are wavelengths in order, as in a header. A row of detector readings is not in order."""
    try:
        positions = classify_columns([as_text(cell) for cell in row[:200]], "").spectrum
    except InputError:
        return False
    # `positions` is sorted by wavelength, so in a header most of them are adjacent columns.
    return len(positions) > 0 and np.mean(np.abs(np.diff(positions)) == 1) > 0.8


def _to_cell_array(header: Row, body: list[Row], origin: Origin, notes: list[str]) -> np.ndarray:
    """Stack the header and the rows into one object array (1 + rows, columns), padding short rows with "".

    A row with more filled cells than the header is refused. Short rows are reported in ``notes``.
    """
    width = len(header)
    limits.check_shape(origin.source, len(body), width)
    grid = np.full((len(body) + 1, width), "", dtype=object)
    grid[0] = header
    short = []
    for i, row in enumerate(body):
        if any(map(is_filled, row[width:])):
            raise InputError(
                f"{origin.where(i)} has {len(row)} cells, but the header has {width}. "
                "Put double quotes around any cell that contains the separator, or give the extra column a header."
            )
        if len(row) < width and any(map(is_filled, header[len(row) :])):
            short.append(i)
        grid[i + 1, : len(row)] = row[:width]
    if short:
        notes.append(
            f"{len(short)} rows end early, such as {origin.where(short[0])}. Their last cells are read as empty."
        )
    return grid
