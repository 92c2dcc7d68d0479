"""Which names are wavelengths: the headers of a table, or the names of a cube's bands."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.bands import (
    LONGEST_USUAL_NM,
    SHORTEST_NM,
    SURELY_A_SPECTRUM,
    UNIT,
    Bands,
    could_be_light,
    named_unit,
    nanometres,
)
from hsinet.formats.numbers import PLAIN_DIGITS, TWOFOLD, number

_GROUPED = r"[1-9][0-9]?(?:,[0-9]{3}\.|\.[0-9]{3},)[0-9]+|^[1-9][0-9]?[ '’][0-9]{3}(?:[.,][0-9]+)?"
_NUMBER = rf"{_GROUPED}|[0-9]+(?:[.,][0-9]+)?(?:e[+-]?0{{0,2}}[0-9])?"
_QUANTITY = r"[ _.](?:refl?|reflectance|abs|absorbance|trans|transmittance|pcnt)"  # as in scan_visnir.350_ref
_HEADER = re.compile(
    rf"(|.*?[^\d.,]|.*?\D[.,])({_NUMBER})[ _.]*[(\[]?({UNIT})?[)\].]?(?:{_QUANTITY})?", re.IGNORECASE
)
_SUM = re.compile(r"([0-9]{1,5}) \+ ([0-9]{1,5})$")  # SCiO writes spectrum_12 + 740
_COUNTED_BAND = re.compile(
    rf"^(?:band|b)[ _]?[0-9]+(?::? ?[(\[]|: ?| - )(?=[0-9][0-9.,e+-]* ?(?:{UNIT}))", re.IGNORECASE
)
_SPELT_NM = re.compile(r"(?<=[0-9])[ _]?(?:nanomet(?:er|re)s?|纳米)(?=[)\]]?$)", re.IGNORECASE)
_UNDERSCORED = re.compile(r"^(x[0-9]{3,5})_([0-9]+)$")  # R's janitor writes x1069_5
_COUNTER = re.compile(r"v|var|f|feature|ch|channel|px|pixel|spectrum|spectra", re.IGNORECASE)
_LEAST_COUNTED = 40  # columns: fewer may be a lab sheet's weeks or rings
_BAND_NUMBER = re.compile(r"(?:(.*)[ _.])?band", re.IGNORECASE)
_NOT_A_TISSUE = re.compile(
    r"|[xrabw]|nm|wl|wvl?|wn|wave(length|number)?|lambda|λ|band|refl?|reflectance|abs|absorbance|spc|spec|nirs?",
    re.IGNORECASE,
)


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
    def axis_unit(self) -> str:
        """The unit, if the series is a spectrum. ``wn1800`` names one, but does not make a spectrum of ``wn1``."""
        return self.unit or ("cm-1" if re.search(r"(?i)(?<![a-z])wn$", self.prefix) else "")

    @property
    def is_plain(self) -> bool:
        return bool(self.unit or _NOT_A_TISSUE.fullmatch(self.prefix))


def sort_columns(headers: Sequence[str], source: str, unit: str = "", numbered: bool = False) -> Columns:
    """Find the spectrum among the headers.

    Args:
        unit: That of the headers which name none.
        numbered: Where no wavelengths are found, take a run such as ``V1`` … ``V700`` for bands.
    """
    every = _series(headers, unit)
    candidates = (_without_strays(_without_years(series)) for series in every)
    found = _spectra(list(filter(_could_be_light, candidates)))
    notes: list[str] = []
    axes = [
        (series.prefix, series.positions, nanometres(series.numbers, series.axis_unit, notes))
        for series in found
    ]
    if numbered and not axes and (axes := _numbered(every)):
        first, last = (headers[position] for position in axes[0][1][[0, -1]])
        notes.append(
            f"{first!r} to {last!r} are taken as numbered bands, as no header is a wavelength. Settings in nm "
            "then count bands, and the model suits only spectra that are numbered alike."
        )
    parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for name, positions, nm in axes:
        parts[name if len({name for name, *_ in axes}) > 1 else ""].append((positions, nm))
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


def wavelengths_of(names: Sequence[str], notes: list[str], unit: str = "") -> np.ndarray | None:
    """(names,) the nm that each name gives, if they are one spectrum. What had to be assumed joins ``notes``.

    ``unit`` is that of the names which state none.

    >>> wavelengths_of(["Band 1 (0.84 µm)", "Band 2 (6.5E-1 µm)"], []).tolist(), wavelengths_of(["b1", "b2"], [])
    ([840.0, 650.0], None)
    """
    every = _series([name.strip() for name in names], unit)
    if len(every) != 1 or len(every[0].numbers) < len(names) or not _could_be_light(every[0]):
        return None
    return nanometres(every[0].numbers, every[0].axis_unit, notes, "bands' names")


def _numbered(every: list[_Series]) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """The tissue, positions and numbers of series called ``band``, or else of the one long unbroken count."""
    counts = [series for series in every if not series.unit and not (series.numbers % 1).any()]
    called = [
        (match[1] or "", series.positions, series.numbers)
        for series in counts
        if (match := _BAND_NUMBER.fullmatch(series.prefix)) and len(series.numbers) > 1
    ]
    unbroken = [
        ("", series.positions, series.numbers)
        for series in counts
        if (series.is_plain or _COUNTER.fullmatch(series.prefix))
        and len(series.numbers) >= _LEAST_COUNTED
        and series.numbers[0] < SURELY_A_SPECTRUM
        and (np.diff(series.numbers) == 1).all()
    ]
    return called or (unbroken if len(unbroken) == 1 else [])


def _series(headers: Sequence[str], default_unit: str) -> list[_Series]:
    members: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    for position, header in enumerate(headers):
        if header.isascii() and header.replace(".", "", 1).isdigit():
            members["", default_unit].append((position, header))
        elif len(header) < 100 and (match := _HEADER.fullmatch(_plain(header))):
            key = match[1].rstrip(" _.-:([").lower(), match[3] or default_unit
            members[key].append((position, match[2]))
    series = []
    for (prefix, unit), pairs in members.items():
        positions, texts = zip(*pairs, strict=True)
        spelt = headers[positions[0]][: len(prefix)]
        unit = unit.lower() or named_unit(prefix)
        series.append(_Series(spelt, unit, np.array(positions), _values(texts, unit)))
    return series


def _plain(header: str) -> str:
    """The header without other programs' habits, such as GDAL's ``Band 12 (512.5 Nanometers)``."""
    header = _COUNTED_BAND.sub("", _SPELT_NM.sub(" nm", header.translate(PLAIN_DIGITS)))
    return _SUM.sub(lambda parts: str(int(parts[1]) + int(parts[2])), _UNDERSCORED.sub(r"\1.\2", header))


def _values(texts: Sequence[str], unit: str) -> np.ndarray:
    """The last mark in a number is its decimal mark, but ``1,000`` is a thousand unless it is of micrometres."""
    try:
        values = np.array(list(map(float, texts)))
    except ValueError:
        values = np.array([number(text) for text in texts])
    small = values < SHORTEST_NM
    grouped = unit[:1] not in ("u", "µ", "μ") and (not small.all() or unit or "," in texts[0])
    if grouped and all(TWOFOLD.fullmatch(texts[i]) for i in np.flatnonzero(small).tolist()):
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
    usual = series.numbers[(series.numbers >= SHORTEST_NM) & (series.numbers <= LONGEST_USUAL_NM)]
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
    bare_micrometres = not series.unit and series.numbers.min(initial=np.inf) < SHORTEST_NM
    return could_be_light(series.numbers, series.unit) and (series.is_plain or not bare_micrometres)


def _spectra(candidates: list[_Series]) -> list[_Series]:
    """The main series, and those that are long or have its wavelengths. Others are traits (``gdd_300``)."""
    if not candidates:
        return []
    main = max(candidates, key=lambda series: (min(len(series.numbers), SURELY_A_SPECTRUM), series.is_plain))
    found = [
        series
        for series in candidates
        if len(series.numbers) >= SURELY_A_SPECTRUM
        or series.prefix == main.prefix
        or np.array_equal(series.numbers, main.numbers)
    ]
    return found if main.is_plain or len(main.numbers) >= 5 or len(found) > 1 else []
