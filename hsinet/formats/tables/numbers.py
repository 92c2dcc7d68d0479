"""Convert a table's columns to numbers, and report the file and line of any cell that is unclear."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from hsinet.errors import InputError
from hsinet.formats.numbers import (
    AMBIGUOUS_NUMBER,
    MISSING,
    decimal_mark,
    find_missing_codes,
    is_number,
    matches_missing_code,
    parse_number,
)


@dataclass(frozen=True, eq=False)
class Origin:
    """The file that a table's rows came from, and each row's line or row number there, for messages."""

    source: str
    unit: str  # "line", "row" or "column"
    places: np.ndarray  # (rows,) line, row or column numbers, as the user's editor shows them
    decimal: str | None = None  # the decimal mark that the file's numbers show, if they show one
    ambiguous_marks: str = ","  # marks that may separate thousands (1,234) if the decimal mark is unknown
    elsewhere: np.ndarray | None = None  # (rows,) the file and place of a row from another file, or None

    def take(self, rows: np.ndarray | slice) -> "Origin":
        """Return the file name and line numbers of only the selected ``rows``."""
        elsewhere = None if self.elsewhere is None else self.elsewhere[rows]
        return replace(self, places=self.places[rows], elsewhere=elsewhere)

    def extended(self, wheres: Sequence[str]) -> "Origin":
        """Return a copy with rows from another file appended. ``wheres`` gives each new row's file and line as text."""
        elsewhere = np.full(len(self.places), None) if self.elsewhere is None else self.elsewhere
        places = np.pad(self.places, (0, len(wheres)), "edge")
        return replace(self, places=places, elsewhere=np.r_[elsewhere, np.array(wheres, object)])

    def where(self, row: int) -> str:
        """Return the file and line of the row at this position, as in ``scans.csv, line 12``."""
        if self.elsewhere is not None and self.elsewhere[row]:
            return str(self.elsewhere[row])
        return f"{self.source}, {self.unit} {self.places[row]}"


NO_NAME = MISSING - {"na"}  # the words for "missing" in a column of names, where NA can be a real name
_MEASUREMENT = re.compile(
    r"[<>≤≥~]=? ?[+-]?[.,]?\d|[+-]?\d+[.,]\d+(?: ?[^\d\s.,_-]|$)|[+-]?\d+ ?%|\d+ [a-zµ/]{1,5}$"
)


def mostly_numbers(column: pd.Series) -> bool:
    """Whether a column holds numeric measurements, even if a few cells are words or values such as ``<0.1``."""
    if pd.api.types.is_bool_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if pd.api.types.is_numeric_dtype(column):
        return True
    counts = column.value_counts(sort=False).head(2000)
    cells = {cell: count for cell, count in counts.items() if str(cell).strip().lower() not in MISSING}
    numeric = set(filter(is_number, cells))
    measured = {cell for cell in cells if _MEASUREMENT.match(str(cell).strip())}  # "<0.1", "12.5 mg"
    if numeric or len(measured) > 12:  # a few values such as "10 days" are classes
        numeric |= measured
    # It is enough that half of the rows, or over two thirds of the distinct values, are numbers.
    are_most_rows = 2 * sum(cells[cell] for cell in numeric) >= sum(cells.values())
    are_most_values = 3 * len(numeric) > 2 * len(cells)
    return are_most_rows or are_most_values


def first_unusable(values: np.ndarray, codes: bool = True) -> tuple[int, str] | None:
    """Find an infinite value or, if ``codes`` is true, a missing-value code such as -9999 far from the other values.

    Returns its position in the flattened array and a clause that describes it, or None if there is none.
    """
    if not values.size:
        return None
    ends = np.array([np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)])
    for end in ends[np.isinf(ends)]:
        return int(np.argmax(values == end)), "is infinite"
    for code in find_missing_codes(values) if codes and matches_missing_code(ends).any() else ():
        return int(np.argmax(values == code)), f"is {code:g}, which looks like a code for a missing value"
    return None


def to_numbers(column: pd.Series, origin: Origin, where: Callable[[int], str]) -> np.ndarray:
    """Convert a column to float64, with NaN for missing cells. A word or an unclear decimal mark is refused.

    ``origin`` gives the file's decimal mark, and ``where`` describes the cell at a position for a message.
    """
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=float, na_value=np.nan, copy=True)
    if isinstance(column.dtype, pd.StringDtype):
        plain = _parse_plain_numbers(column, origin)
        if plain is not None:
            return plain
    codes, distinct = pd.factorize(column)
    cells = distinct.tolist()
    mark = decimal_mark(cells) or origin.decimal
    values = [parse_number(cell, mark or ".") for cell in cells]
    for index, cause in _find_unclear_cells(cells, values, mark, origin.ambiguous_marks):
        raise InputError(f"{where(int(np.argmax(codes == index)))} holds {str(cells[index])[:60]!r}, {cause}")
    return np.array([*values, math.nan], dtype=float)[codes]


def _parse_plain_numbers(column: pd.Series, origin: Origin) -> np.ndarray | None:
    """Convert a text column to floats quickly with Arrow. Returns None unless all cells are plain, clear numbers."""
    # Unless the point is surely the decimal mark, a point may separate thousands, and needs the slower parser.
    if origin.decimal != "." and (origin.decimal or "." in origin.ambiguous_marks):
        if column.str.contains(".", regex=False).any():
            return None
        if origin.decimal:
            column = column.str.replace(",", ".")
    try:
        return np.array(pa.array(column).cast(pa.float64()), dtype=float)
    except pa.ArrowInvalid:
        return None


def _find_unclear_cells(
    cells: list, values: list, mark: str | None, ambiguous_marks: str
) -> Iterator[tuple[int, str]]:
    """Yield the position of each cell that is not clearly a number, with the end of a message on how to correct it.

    ``values`` are the ``cells`` as parsed with the decimal mark ``mark``. If ``mark`` is None (unknown), a number
    such as ``1,234`` is unclear if its comma or point is in ``ambiguous_marks``.
    """
    for index, (cell, value) in enumerate(zip(cells, values, strict=True)):
        if value is None and is_number(cell):
            yield (
                index,
                f"but other numbers have {mark or '.'!r} as their decimal mark. Use one decimal mark in all cells.",
            )
        elif value is None:
            yield index, "which is not a number. Type a number there, or leave the cell empty."
    texts = {index: cell.strip() for index, cell in enumerate(cells) if isinstance(cell, str)}
    marks_by_cell = {
        index: match[1] for index, text in texts.items() if (match := AMBIGUOUS_NUMBER.fullmatch(text))
    }
    others = [
        abs(value) for index, value in enumerate(values) if index not in marks_by_cell and abs(value) > 0
    ]
    usual = np.median(others) if others else math.inf
    for index, used in marks_by_cell.items():
        # A number that is read as thousands, but is far larger than the others, probably has a wrong decimal mark.
        seems_wrong_mark = used != mark and abs(values[index]) > 30 * usual
        is_unclear = used in ambiguous_marks if mark is None else seems_wrong_mark
        if is_unclear:
            yield (
                index,
                f"where {used!r} may be a decimal mark or may separate thousands. Save the column with 4 decimals, "
                "which makes that clear.",
            )
    percent = {index: True for index, text in texts.items() if text.endswith("%")}
    if percent and any(0 < abs(value) <= 1 for index, value in enumerate(values) if index not in percent):
        yield (
            next(iter(percent)),
            "but other cells may be fractions. Write all as percentages or all as fractions.",
        )
