"""Parse numbers in any common notation, and recognise the words and codes that mean "missing".

The readers of tables, cubes, spectrometer files and marker files all use this module, so they agree on every number.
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
_HIGHEST_FILL = -999  # a higher code, such as -99 or 9999, can be a real reading of an instrument

_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, thousands in (".,", ",.")
}
AMBIGUOUS_NUMBER = re.compile(
    r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}"
)  # as in 1,234: a decimal or a thousands mark
PLAIN_DIGITS = str.maketrans("０１２３４５６７８９．，－−\xa0\u202f\u2009", "0123456789.,--   ")
_OUTER_SEPARATOR = re.compile(r";|(?<![0-9]),|,(?![0-9])")
_SEPARATORS = str.maketrans(",;", "  ")


def parse_number(cell: object, mark: str | None = None) -> float | None:
    """Parse a cell as a float. Returns NaN for a word that means "missing", and None for any other non-number.

    ``mark`` is the decimal mark. By default it is the last point or comma in the cell.

    >>> parse_number("1.234,5", ","), parse_number("1,5", "."), parse_number("n/a", "."), parse_number("3,5E2")
    (1234.5, None, nan, 350.0)
    """
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, Real | Decimal) and not isinstance(cell, bool) else None
    text = cell.translate(PLAIN_DIGITS).strip()
    if text.lower() in MISSING:
        return math.nan
    text = text.removesuffix("%").rstrip()
    mark = mark or ("," if text.rfind(",") > text.rfind(".") else ".")
    if not _NUMBER_PATTERNS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))


def parse_with_either_mark(text: str) -> float | None:
    """Parse text as :func:`parse_number` does, but take a comma or a point as the decimal mark, never as thousands."""
    return parse_number(text.replace(",", "."), ".")


def is_number(cell: object) -> bool:
    """Whether a cell is a number with either decimal mark. A missing value is not a number."""
    values = (parse_number(cell, mark) for mark in ".,")
    return any(value is not None and not math.isnan(value) for value in values)


def decimal_mark(cells: Iterable[object]) -> str | None:
    """Return the decimal mark, "." or ",", that most cells use, or None if the cells do not decide it.

    ``1,5`` and ``1.234,5`` use a comma. ``1,234`` is no evidence, as its comma may separate thousands.
    """
    votes_for_point = 0
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            votes_for_point += (parse_number(cell, ".") is not None) - (parse_number(cell, ",") is not None)
            if abs(votes_for_point) > 50:  # a clear majority
                break
    if votes_for_point == 0:
        return None
    return "." if votes_for_point > 0 else ","


def normalise_separators(text: str, count: int | None = None) -> str:
    """Replace the commas and semicolons that separate a list of numbers by spaces.

    ``count`` is how many numbers the file declares. Commas between two digits are kept as decimal marks if that is the
    only way to get ``count`` numbers.
    """
    split_at_all_commas = text.translate(_SEPARATORS)
    if "," not in text or len(split_at_all_commas.split()) == count:
        return split_at_all_commas
    with_decimal_commas = _OUTER_SEPARATOR.sub(" ", text)
    return with_decimal_commas if len(with_decimal_commas.split()) == count else split_at_all_commas


def read_numbers(text: str, count: int | None = None) -> np.ndarray:
    """Parse a list of numbers that are separated by spaces, commas or semicolons, as instruments write them.

    Args:
        text: The list. A word for "missing" gives NaN, and any other word raises ``ValueError``.
        count: How many numbers the file declares. It tells decimal commas from separators, and is not enforced.

    Example:
        >>> read_numbers("400,5, 4,015E2", 2).tolist(), read_numbers("400,5, 401,NA", 4).tolist()
        ([400.5, 401.5], [400.0, 5.0, 401.0, nan])
    """
    spaced = normalise_separators(text, count)
    try:
        return np.array(spaced.replace(",", ".").split(), dtype=float)
    except ValueError:
        cells = spaced.split()
        values = [parse_number(cell) for cell in cells]
    if None in values:
        raise ValueError(f"{cells[values.index(None)][:40]!r} is not a number")
    return np.array(values, dtype=float)


def matches_missing_code(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that equal a common missing-value code, such as -9999, or are at least 1e30.

    Such a value may still be a real measurement: :func:`find_missing_codes` decides that.
    """
    return np.asarray(np.isin(values, CODES) | (np.isfinite(values) & (np.abs(values) >= HUGE)))


def find_missing_codes(values: np.ndarray, margin: float = 10) -> np.ndarray:
    """Return the distinct missing-value codes, such as -99, that occur in ``values`` far from all other values.

    A code is far if it is negative and no other value is. It is also far if its distance from the others is over
    ``margin`` times their range and over a quarter of its own size. So 99 is a real value beside 97.4 and 97.5.

    >>> find_missing_codes(np.array([21, 25, -99, 99, 9999])).tolist()
    [-99, 99, 9999]
    >>> find_missing_codes(np.array([-80, -99, -120])).tolist()
    []
    """
    coded = matches_missing_code(values)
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
    """Return a mask of the readings that are NaN, infinite, a fill value or equal to ``ignore``; None if none is.

    A fill value is a number that a program writes for "no data": at least 1e30 in size, or a code such as −9999 (−999
    or lower). Real readings can be that low too. So a code is kept as a real reading if at least as many other readings
    lie between half and twice its value.

    >>> missing_values(np.array([0.2, -9999, 0.3])).tolist(), missing_values(np.array([-9000, -9999, -12000]))
    ([False, True, False], None)
    """
    may_have_fills = False
    if stored.dtype.kind in "if":
        is_bounded = stored.dtype.kind == "i" or float(stored.max(initial=0)) < HUGE
        may_have_fills = not (is_bounded and float(stored.min(initial=0)) > _HIGHEST_FILL)
        if not may_have_fills and ignore is not None and not _HIGHEST_FILL < ignore < HUGE:
            return None  # all readings are in the usual range, and `ignore` is outside it
    missing = None if ignore is None else stored == ignore
    if may_have_fills:
        missing = _fill_mask(stored) if missing is None else missing | _fill_mask(stored)
    return missing if missing is not None and missing.any() else None


def _fill_mask(stored: np.ndarray) -> np.ndarray:
    """Return a mask of the readings that are NaN, infinite or a fill value (a code for "no data", such as −9999).

    ``stored`` must have at least one reading that is NaN, at least 1e30, or −999 or lower.
    """
    suspect = ~(stored > np.float32(_HIGHEST_FILL / 2))
    if stored.dtype.kind == "f":
        suspect |= stored >= np.float32(HUGE)
    suspects = stored[suspect]
    is_uniform = not (suspects != suspects[0]).any() or np.isnan(suspects).all()  # the usual, fast case
    suspects = (suspects[:1] if is_uniform else suspects).astype(float)
    is_fill = ~(np.abs(suspects) < HUGE)
    for code in CODES:
        if code <= _HIGHEST_FILL and (coded := np.abs(suspects - code) < 1e-3).any():
            is_similar = (suspects >= 2 * code) & (suspects <= code / 2)
            # The code is a fill value only if it is more common than all other readings of similar size together.
            if 2 * coded.sum() > is_similar.sum():
                is_fill |= coded
    if not is_fill.all():
        suspect[suspect] = is_fill
    return np.asarray(suspect)


def fills_to_nan(stored: np.ndarray, ignore: float | None = None) -> np.ndarray:
    """Convert an instrument's readings to float64, with NaN for "no data" codes such as −9999, and for ``ignore``."""
    missing = missing_values(stored, ignore)
    return stored.astype(float) if missing is None else np.where(missing, np.nan, stored.astype(float))
