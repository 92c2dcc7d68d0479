"""A table's columns as numbers, with the place and the cause of each cell that cannot be trusted."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from hsinet.errors import InputError
from hsinet.formats.numbers import MISSING, TWOFOLD, decimal_mark, is_code, is_number, number, remote_codes


@dataclass(frozen=True, eq=False)
class Origin:
    """The file that a table's rows came from, and their places in it."""

    source: str
    unit: str  # "line", "row" or "column"
    places: np.ndarray  # (rows,) as the user's editor counts them
    decimal: str | None = None  # the decimal mark that the file's numbers prove
    doubted: str = ","  # the marks that may set off thousands (1,234) where nothing proves one
    elsewhere: np.ndarray | None = None  # (rows,) the file and place of a row from another file, or None

    def take(self, rows: np.ndarray | slice) -> "Origin":
        elsewhere = None if self.elsewhere is None else self.elsewhere[rows]
        return replace(self, places=self.places[rows], elsewhere=elsewhere)

    def extended(self, wheres: Sequence[str]) -> "Origin":
        """With further rows, from these places in other files."""
        elsewhere = np.full(len(self.places), None) if self.elsewhere is None else self.elsewhere
        places = np.pad(self.places, (0, len(wheres)), "edge")
        return replace(self, places=places, elsewhere=np.r_[elsewhere, np.array(wheres, object)])

    def where(self, row: int) -> str:
        if self.elsewhere is not None and self.elsewhere[row]:
            return str(self.elsewhere[row])
        return f"{self.source}, {self.unit} {self.places[row]}"


NO_NAME = MISSING - {"na"}
_MEASUREMENT = re.compile(
    r"[<>≤≥~]=? ?[+-]?[.,]?\d|[+-]?\d+[.,]\d+(?: ?[^\d\s.,_-]|$)|[+-]?\d+ ?%|\d+ [a-zµ/]{1,5}$"
)


def mostly_numbers(column: pd.Series) -> bool:
    """Whether a column holds measurements, be it with a few words among them."""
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
    are_most_rows = 2 * sum(cells[cell] for cell in numeric) >= sum(cells.values())
    are_most_values = 3 * len(numeric) > 2 * len(cells)
    return are_most_rows or are_most_values


def first_unusable(values: np.ndarray, codes: bool = True) -> tuple[int, str] | None:
    """The flat position of an infinity, or with ``codes`` of one such as -9999 far from the rest, and the cause."""
    if not values.size:
        return None
    ends = np.array([np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)])
    for end in ends[np.isinf(ends)]:
        return int(np.argmax(values == end)), "is infinite"
    for code in remote_codes(values) if codes and is_code(ends).any() else ():
        return int(np.argmax(values == code)), f"is {code:g}, which looks like a code for a missing value"
    return None


def to_numbers(column: pd.Series, origin: Origin, where: Callable[[int], str]) -> np.ndarray:
    """A column as float64, NaN where missing. ``where`` names the cell at a position."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=float, na_value=np.nan, copy=True)
    if isinstance(column.dtype, pd.StringDtype) and (plain := _plain_numbers(column, origin)) is not None:
        return plain
    codes, distinct = pd.factorize(column)
    cells = distinct.tolist()
    mark = decimal_mark(cells) or origin.decimal
    values = [number(cell, mark or ".") for cell in cells]
    for index, cause in _faults(cells, values, mark, origin.doubted):
        raise InputError(f"{where(int(np.argmax(codes == index)))} holds {str(cells[index])[:60]!r}, {cause}")
    return np.array([*values, math.nan], dtype=float)[codes]


def _plain_numbers(column: pd.Series, origin: Origin) -> np.ndarray | None:
    """All at once, if the cells hold nothing but digits around the file's decimal mark."""
    if origin.decimal != "." and (origin.decimal or "." in origin.doubted):
        if column.str.contains(".", regex=False).any():
            return None
        if origin.decimal:
            column = column.str.replace(",", ".")
    try:
        return np.array(pa.array(column).cast(pa.float64()), dtype=float)
    except pa.ArrowInvalid:
        return None


def _faults(cells: list, values: list, mark: str | None, doubted: str) -> Iterator[tuple[int, str]]:
    """The cells that cannot be trusted, each with the cause and the cure."""
    for index, (cell, value) in enumerate(zip(cells, values, strict=True)):
        if value is None and is_number(cell):
            yield (
                index,
                f"but other numbers have {mark or '.'!r} as their decimal mark. Use one mark.",
            )
        elif value is None:
            yield index, "which is not a number. Type a number there, or leave the cell empty."
    texts = {index: cell.strip() for index, cell in enumerate(cells) if isinstance(cell, str)}
    twofold = {index: match[1] for index, text in texts.items() if (match := TWOFOLD.fullmatch(text))}
    others = [abs(value) for index, value in enumerate(values) if index not in twofold and abs(value) > 0]
    usual = np.median(others) if others else math.inf
    for index, used in twofold.items():
        # Thousands among numbers a thousand times smaller are more likely a wrong decimal mark.
        if used in doubted if mark is None else used != mark and abs(values[index]) > 30 * usual:
            yield index, f"where {used!r} may set off decimals or thousands. Save the column with 4 decimals."
    percent = {index: True for index, text in texts.items() if text.endswith("%")}
    if percent and any(0 < abs(value) <= 1 for index, value in enumerate(values) if index not in percent):
        yield next(iter(percent)), "but other cells may be fractions. Write them all in one way."
