"""Which column headers are wavelengths."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.bands import Bands
from hsinet.formats.tables.numbers import PLAIN_DIGITS, TWOFOLD, number

_UNIT = r"nm|[uµμ]m|cm\^?[-−⁻.]?[1¹]|1/cm"
_GROUPED = r"[1-9][0-9]?(?:,[0-9]{3}\.|\.[0-9]{3},)[0-9]+|^[1-9][0-9]?[ '’][0-9]{3}(?:[.,][0-9]+)?"
_NUMBER = rf"{_GROUPED}|[0-9]+(?:[.,][0-9]+)?(?:e\+0?[0-9])?"
_HEADER = re.compile(rf"(|.*?[^\d.,]|.*?\D[.,])({_NUMBER})[ _.]*[(\[]?({_UNIT})?[)\].]?", re.IGNORECASE)
_NOT_A_TISSUE = re.compile(
    r"|[xrabw]|nm|wl|wvl?|wn|wave(length|number)?|lambda|λ|band|refl?|reflectance|abs|absorbance|spc|spec|nirs?",
    re.IGNORECASE,
)
_SURELY_A_SPECTRUM = 20  # columns
_SHORTEST_NM = 180
_LONGEST_USUAL_NM = 3000


@dataclass(frozen=True, eq=False)
class Columns:
    """A table's columns, sorted into bands and facts."""

    bands: Bands
    spectrum: np.ndarray  # (bands,) the position of each band among the headers
    facts: list[int]
    notes: list[str]


@dataclass(frozen=True, eq=False)
class _Series:
    """The headers that share a prefix and a unit."""

    prefix: str
    unit: str
    positions: np.ndarray
    numbers: np.ndarray

    def only(self, keep: np.ndarray) -> "_Series":
        return _Series(self.prefix, self.unit, self.positions[keep], self.numbers[keep])

    @property
    def is_plain(self) -> bool:
        return bool(self.unit or _NOT_A_TISSUE.fullmatch(self.prefix))


def sort_columns(headers: Sequence[str], source: str, unit: str = "") -> Columns:
    """Find the spectrum among the headers. ``unit`` is that of the headers which name none."""
    candidates = (_without_strays(_without_years(series)) for series in _series(headers, unit))
    found = _spectra(list(filter(_could_be_light, candidates)))
    notes: list[str] = []
    names = [series.prefix for series in found]
    parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for name, series in zip(names, found, strict=True):
        parts[name if len(set(names)) > 1 else ""].append((series.positions, _nanometres(series, notes)))
    spectrum, wavelengths, tissue = [np.empty(0, int)], [np.empty(0)], [np.empty(0, str)]
    for name, pieces in parts.items():
        positions, nm = map(np.concatenate, zip(*pieces, strict=True))
        order = np.argsort(nm, kind="stable")
        if (twice := np.flatnonzero(np.diff(nm[order]) == 0)).size:
            first, second = positions[order[twice[0] : twice[0] + 2]]
            raise InputError(
                f"{source} has the band {headers[first]!r} twice, in columns {first + 1} and {second + 1}. "
                "Delete one, or put a tissue's name before each spectrum's wavelengths (leaf_500)."
            )
        spectrum.append(positions[order])
        wavelengths.append(nm[order])
        tissue.append(np.full(len(nm), name))
    taken = np.concatenate(spectrum)
    facts = np.delete(np.arange(len(headers)), taken).tolist()
    among = set(np.intersect1d(taken - 1, taken + 1).tolist())
    if len(taken) and (odd := [headers[i] for i in facts if i in among or headers[i].isdecimal()]):
        notes.append(f"Not taken for wavelengths: {some(odd)}.")
    return Columns(Bands(np.concatenate(wavelengths), np.concatenate(tissue)), taken, facts, notes)


def named_unit(header: str) -> str:
    """The unit that a heading such as ``Wavelength (nm)`` names, if any."""
    match = re.search(rf"(?<![a-z])({_UNIT}|wavenumber)", header, re.IGNORECASE)
    return match[1] if match else ""


def _series(headers: Sequence[str], default_unit: str) -> list[_Series]:
    members: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    for position, header in enumerate(headers):
        if header.isascii() and header.replace(".", "", 1).isdigit():
            members["", default_unit].append((position, header))
        elif len(header) < 100 and (match := _HEADER.fullmatch(header.translate(PLAIN_DIGITS))):
            key = match[1].rstrip(" _.-:([").lower(), match[3] or default_unit
            members[key].append((position, match[2]))
    series = []
    for (prefix, unit), pairs in members.items():
        positions, texts = zip(*pairs, strict=True)
        spelt = headers[positions[0]][: len(prefix)]
        series.append(_Series(spelt, unit.lower() or named_unit(prefix), np.array(positions), _values(texts)))
    return series


def _values(texts: Sequence[str]) -> np.ndarray:
    """The last mark in a number is its decimal mark, but ``1,000`` after ``999`` is a thousand."""
    try:
        values = np.array(list(map(float, texts)))
    except ValueError:
        values = np.array([number(text, "," if text.rfind(",") > text.rfind(".") else ".") for text in texts])
    small = values < _SHORTEST_NM
    if not small.all() and all(TWOFOLD.fullmatch(texts[i]) for i in np.flatnonzero(small).tolist()):
        values[small] = np.round(values[small] * 1000)
    return values


def _without_years(series: _Series) -> _Series:
    """Drop the numbers that could be years and do not carry on the run of wavelengths beside them."""
    numbers = series.numbers
    year = (numbers >= 1900) & (numbers <= 2100) & (numbers == numbers.round())
    if series.unit or not year.any():
        return series
    keep = np.full(len(numbers), not year.all() or len(numbers) > 60)
    steps = np.diff(numbers)
    if keep.any() and np.mean(np.sign(steps) == np.sign(usual := np.median(steps))) >= 0.6 and usual:
        breaks = (np.diff(series.positions) > 1) | (steps / usual <= 0) | (steps / usual > 5)
        if _is_ordered(numbers[~year]):
            for run in np.split(np.arange(len(numbers)), np.flatnonzero(breaks) + 1):
                keep[run] = len(run) > 30 or not year[run].all() or _is_inside(run, numbers, year)
    return series.only(keep)


def _without_strays(series: _Series) -> _Series:
    """Drop the odd number, such as ``1`` or ``20240501``, that lies far outside a spectrum in nanometres."""
    usual = series.numbers[(series.numbers >= _SHORTEST_NM) & (series.numbers <= _LONGEST_USUAL_NM)]
    if series.unit or len(usual) < max(3, 0.7 * len(series.numbers)):
        return series
    keep = (series.numbers > usual.min() - 100) & (series.numbers < usual.max() + 500)
    return series.only(keep) if keep.sum() == len(usual) else series


def _is_ordered(numbers: np.ndarray) -> bool:
    rises = np.diff(numbers) > 0
    return min(rises.sum(), (~rises).sum()) <= len(rises) // 20


def _is_inside(run: np.ndarray, numbers: np.ndarray, year: np.ndarray) -> bool:
    """Whether the run lies between two undoubted bands, both in the file and in wavelength."""
    before, after = numbers[: run[0]][~year[: run[0]]], numbers[run[-1] :][~year[run[-1] :]]
    return bool(len(before) and len(after) and (before[-1] - 2000) * (after[0] - 2000) < 0)


def _could_be_light(series: _Series) -> bool:
    numbers = series.numbers
    if len(numbers) < (2 if series.unit else 3) or not 0 < numbers.min() <= numbers.max() < 1e5:
        return False
    return bool(series.unit) or numbers.min() >= _SHORTEST_NM or _in_micrometres(series)


def _in_micrometres(series: _Series) -> bool:
    numbers = series.numbers
    unmarked = len(numbers) >= _SURELY_A_SPECTRUM and 0.18 <= numbers.min() < 2.6 and numbers.max() <= 25
    return series.unit[:1] in ("u", "µ", "μ") or bool(unmarked and series.is_plain and (numbers % 1).any())


def _spectra(candidates: list[_Series]) -> list[_Series]:
    """The main series, and those that are long or have its wavelengths. Others are traits (``gdd_300``)."""
    if not candidates:
        return []
    main = max(candidates, key=lambda series: (min(len(series.numbers), _SURELY_A_SPECTRUM), series.is_plain))
    found = [
        series
        for series in candidates
        if len(series.numbers) >= _SURELY_A_SPECTRUM
        or series.prefix == main.prefix
        or np.array_equal(series.numbers, main.numbers)
    ]
    return found if main.is_plain or len(main.numbers) >= 5 or len(found) > 1 else []


def _nanometres(series: _Series, notes: list[str]) -> np.ndarray:
    numbers = series.numbers
    if _in_micrometres(series):
        notes.append("The band headers are taken as micrometres.")
        return np.round(numbers * 1000, 9)
    if series.unit == "nm" or (not series.unit and numbers.max() <= _LONGEST_USUAL_NM):
        return numbers
    # Instruments that reach this far sample evenly in wavenumber, whichever unit they write.
    if not series.unit and _unevenness(1 / numbers) < _unevenness(numbers):
        return numbers
    notes.append("The band headers are taken as wavenumbers (cm⁻¹) and turned into nm.")
    return 1e7 / numbers


def _unevenness(axis: np.ndarray) -> float:
    steps = np.diff(np.unique(axis))
    return float(np.median(np.abs(np.log(steps / np.median(steps))))) if len(steps) else 0.0
