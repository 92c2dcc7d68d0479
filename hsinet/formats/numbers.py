"""How every reader reads a number, and tells it from a word or a code for "missing".

Tables, cubes, spectrometer files and marker files all come here, so that a number means the same in each.
"""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real

import numpy as np

MISSING = frozenset(
    ["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "-nan(ind)", "null", "-", "--", "–", "—", ".", "?"]
)  # fmt: skip
# What people and programs write for "missing": rows of nines, and the ends of the integer types. Each can also be a
# true value, so the values around it decide.
CODES = (
    -9, -99, -999, -9999, -99999, -999999, -99.9, -99.99, -999.9, -999.99, -9999.9, -10000,
    99, 999, 9999, 99999, 999999,
    -32768, -32767, 32767, 65535, -(2**31), 1 - 2**31,
)  # fmt: skip
HUGE = 1e30  # no measurement is so large, but the fill values of GDAL, NetCDF and the USGS library are
_HIGHEST_FILL = -999  # an instrument's reading can be any higher code

_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, thousands in (".,", ",.")
}
TWOFOLD = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")  # its mark may set off decimals or thousands
PLAIN_DIGITS = str.maketrans("０１２３４５６７８９．，－−\xa0\u202f\u2009", "0123456789.,--   ")
_OUTER_SEPARATOR = re.compile(r";|(?<![0-9]),|,(?![0-9])")
_SEPARATORS = str.maketrans(",;", "  ")


def number(cell: object, mark: str | None = None) -> float | None:
    """The cell's value: NaN if it is missing, None if it is no number.

    ``mark`` is the decimal mark. By default it is the last point or comma in the cell.

    >>> number("1.234,5", ","), number("1,5", "."), number("n/a", "."), number("3,5E2")
    (1234.5, None, nan, 350.0)
    """
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, Real | Decimal) and not isinstance(cell, bool) else None
    text = cell.translate(PLAIN_DIGITS).strip()
    if text.lower() in MISSING:
        return math.nan
    text = text.removesuffix("%").rstrip()
    mark = mark or ("," if text.rfind(",") > text.rfind(".") else ".")
    if not _SPELLINGS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))


def is_number(cell: object) -> bool:
    values = (number(cell, mark) for mark in ".,")
    return any(value is not None and not math.isnan(value) for value in values)


def decimal_mark(cells: Iterable[object]) -> str | None:
    """The mark that most cells prove: ``1,5`` and ``1.234,5`` prove a comma, ``1,234`` proves nothing."""
    lead = 0
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            lead += (number(cell, ".") is not None) - (number(cell, ",") is not None)
            if abs(lead) > 50:
                break
    return None if lead == 0 else "." if lead > 0 else ","


def spaced_numbers(text: str, count: int | None = None) -> str:
    """A list of numbers with only spaces and line breaks between them.

    A comma between two digits is a decimal mark, if only that gives the ``count`` of numbers which the file declares.
    """
    parted = text.translate(_SEPARATORS)
    if "," not in text or len(parted.split()) == count:
        return parted
    joined = _OUTER_SEPARATOR.sub(" ", text)
    return joined if len(joined.split()) == count else parted


def read_numbers(text: str, count: int | None = None) -> np.ndarray:
    """The numbers of a list, as an instrument writes it: parted by spaces, commas or semicolons.

    Args:
        text: The list. A word for "missing" gives NaN, and any other word raises ``ValueError``.
        count: How many numbers the file declares. It tells decimal commas from separators, and is not enforced.

    Example:
        >>> read_numbers("400,5, 4,015E2", 2).tolist(), read_numbers("400,5, 401,NA", 4).tolist()
        ([400.5, 401.5], [400.0, 5.0, 401.0, nan])
    """
    spaced = spaced_numbers(text, count)
    try:
        return np.array(spaced.replace(",", ".").split(), dtype=float)
    except ValueError:
        cells = spaced.split()
        values = [number(cell) for cell in cells]
    if None in values:
        raise ValueError(f"{cells[values.index(None)][:40]!r} is not a number")
    return np.array(values, dtype=float)


def is_code(values: np.ndarray) -> np.ndarray:
    """Which values are spelt like a code for "missing". :func:`remote_codes` says whether they are one."""
    return np.asarray(np.isin(values, CODES) | (np.isfinite(values) & (np.abs(values) >= HUGE)))


def remote_codes(values: np.ndarray, margin: float = 10) -> np.ndarray:
    """The codes for "missing" among the values, which are those that lie clear of all other values.

    A code is clear if it alone is negative, or if it is further from the others than ``margin`` times their range.
    It must then also differ from them by a quarter of its size: 99 is a true value beside 97.4 and 97.5.

    >>> remote_codes(np.array([21, 25, -99, 99, 9999])).tolist(), remote_codes(np.array([-80, -99, -120])).tolist()
    ([-99, 99, 9999], [])
    """
    coded = is_code(values)
    codes = np.unique(values[coded])
    others = values[np.isfinite(values) & ~coded]
    if not len(codes) or not len(others) or others.min() == others.max():
        return codes[np.abs(codes) >= HUGE]
    low = others.min()
    high = others.max()
    gaps = np.maximum(low - codes, codes - high)
    is_far = gaps > np.maximum(margin * (high - low), np.abs(codes) / 4)
    return codes[is_far | ((codes < 0) & (low >= 0))]


def missing_values(stored: np.ndarray, ignore: float | None = None) -> np.ndarray | None:
    """Which of an instrument's readings are NaN, infinite, a fill value or ``ignore``; None if none is.

    A fill value is huge, or a code from −999 down. Readings can be so low too, so a code is a reading where the
    other values of its size, from half to twice, are at least as many.

    >>> missing_values(np.array([0.2, -9999, 0.3])).tolist(), missing_values(np.array([-9000, -9999, -12000]))
    ([False, True, False], None)
    """
    may_have_fills = False
    if stored.dtype.kind in "if":
        is_bounded = stored.dtype.kind == "i" or float(stored.max(initial=0)) < HUGE
        may_have_fills = not (is_bounded and float(stored.min(initial=0)) > _HIGHEST_FILL)
        if not may_have_fills and ignore is not None and not _HIGHEST_FILL < ignore < HUGE:
            return None  # no reading is so far out
    missing = None if ignore is None else stored == ignore
    if may_have_fills:
        missing = _fills(stored) if missing is None else missing | _fills(stored)
    return missing if missing is not None and missing.any() else None


def _fills(stored: np.ndarray) -> np.ndarray:
    """Which readings are NaN, infinite or a fill value."""
    suspect = ~(stored > np.float32(_HIGHEST_FILL / 2))
    if stored.dtype.kind == "f":
        suspect |= stored >= np.float32(HUGE)
    suspects = stored[suspect]
    is_uniform = not (suspects != suspects[0]).any() or np.isnan(suspects).all()  # as it usually is
    suspects = (suspects[:1] if is_uniform else suspects).astype(float)
    is_fill = ~(np.abs(suspects) < HUGE)
    for code in CODES:
        if code <= _HIGHEST_FILL and (coded := np.abs(suspects - code) < 1e-3).any():
            alike = (suspects >= 2 * code) & (suspects <= code / 2)
            if 2 * coded.sum() > alike.sum():
                is_fill |= coded
    if not is_fill.all():
        suspect[suspect] = is_fill
    return np.asarray(suspect)


def without_fills(stored: np.ndarray, ignore: float | None = None) -> np.ndarray:
    """An instrument's readings as float64, with NaN for those that are missing."""
    missing = missing_values(stored, ignore)
    return stored.astype(float) if missing is None else np.where(missing, np.nan, stored.astype(float))
