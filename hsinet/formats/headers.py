"""Find the wavelengths among the headers of a table, or among the names of a cube's bands."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import (
    LONGEST_USUAL_NM,
    MIN_SPECTRUM_BANDS,
    SHORTEST_NM,
    UNIT,
    Bands,
    could_be_wavelengths,
    to_nanometres,
    unit_in_heading,
)
from hsinet.formats.numbers import AMBIGUOUS_NUMBER, PLAIN_DIGITS, parse_number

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
_NM_AS_WORD = re.compile(r"(?<=[0-9])[ _]?(?:nanomet(?:er|re)s?|纳米)(?=[)\]]?$)", re.IGNORECASE)
_UNDERSCORED = re.compile(r"^(x[0-9]{3,5})_([0-9]+)$")  # R's janitor writes x1069_5
_COUNTER = re.compile(r"v|var|f|feature|ch|channel|px|pixel|spectrum|spectra", re.IGNORECASE)
_MIN_NUMBERED_BANDS = 40  # fewer numbered columns may be a lab sheet's weeks or rings
_BAND_NUMBER = re.compile(r"(?:(.*)[ _.])?band", re.IGNORECASE)
_NOT_A_TISSUE = re.compile(
    r"|[xrabw]|nm|wl|wvl?|wn|wave(length|number)?|lambda|λ|band|refl?|reflectance|abs|absorbance|spc|spec|nirs?",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Columns:
    """A table's columns, divided into spectral bands and all others (the facts)."""

    bands: Bands
    spectrum: np.ndarray  # (bands,) the position of each band among the headers
    facts: list[int]  # the positions of all other columns
    notes: list[str]  # sentences that say what had to be assumed


@dataclass(frozen=True, eq=False)
class _Series:
    """Headers that consist of the same prefix, a number and the same unit, such as ``X500`` and ``X510``."""

    prefix: str
    unit: str
    positions: np.ndarray  # (columns,) among all headers
    numbers: np.ndarray  # (columns,) the number in each header

    def only(self, keep: np.ndarray) -> "_Series":
        """Return the series with only the headers for which ``keep`` is true."""
        return _Series(self.prefix, self.unit, self.positions[keep], self.numbers[keep])

    @property
    def axis_unit(self) -> str:
        """The unit of the numbers as a spectral axis: the stated unit, or else cm⁻¹ if the prefix ends in ``wn``."""
        return self.unit or ("cm-1" if re.search(r"(?i)(?<![a-z])wn$", self.prefix) else "")

    @property
    def is_plain(self) -> bool:
        """Whether the headers state a unit, or have no prefix that could be the name of a tissue or trait."""
        return bool(self.unit or _NOT_A_TISSUE.fullmatch(self.prefix))


def classify_columns(headers: Sequence[str], source: str, unit: str = "", numbered: bool = False) -> Columns:
    """Divide a table's columns into spectral bands and other columns, by their headers.

    Args:
        headers: All the table's headers.
        source: The table's name, for messages.
        unit: The unit of the headers that state none; "" to guess it.
        numbered: If no wavelengths are found, take a series such as ``V1`` … ``V700`` as numbered bands.
    """
    all_series = _group_headers(headers, unit)
    candidates = (_drop_distant_numbers(_drop_years(series)) for series in all_series)
    found = _choose_spectra(list(filter(_could_be_spectrum, candidates)))
    notes: list[str] = []
    axes = [
        (series.prefix, series.positions, to_nanometres(series.numbers, series.axis_unit, notes))
        for series in found
    ]
    if numbered and not axes:
        axes = _find_numbered_bands(all_series)
        if axes:
            first, last = (headers[position] for position in axes[0][1][[0, -1]])
            notes.append(
                f"No header is a wavelength, so {first!r} to {last!r} are taken as numbered bands. Settings in nm "
                "then mean band numbers, and a model can only predict spectra whose bands are numbered the same way."
            )
    bands, spectrum = _order_bands(axes, headers, source)
    facts = np.delete(np.arange(len(headers)), spectrum).tolist()
    between_bands = set(np.intersect1d(spectrum - 1, spectrum + 1).tolist())
    band_like = [headers[i] for i in facts if i in between_bands or headers[i].isdecimal()]
    if len(spectrum) and band_like:
        notes.append(
            f"These columns are not read as wavelengths, so they are not in the spectra: {first_few(band_like)}."
        )
    return Columns(bands, spectrum, facts, notes)


def _order_bands(
    axes: list[tuple[str, np.ndarray, np.ndarray]], headers: Sequence[str], source: str
) -> tuple[Bands, np.ndarray]:
    """Order band columns by tissue and wavelength, and return the bands and their positions among ``headers``.

    Each of ``axes`` is a tissue's name, column positions and wavelengths in nm. A repeated wavelength is refused.
    """
    has_several_tissues = len({name for name, *_ in axes}) > 1
    parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for name, positions, nm in axes:
        parts[name if has_several_tissues else ""].append((positions, nm))
    spectrum = [np.empty(0, int)]
    wavelengths = [np.empty(0)]
    tissue = [np.empty(0, str)]
    for name, pieces in parts.items():
        positions, nm = map(np.concatenate, zip(*pieces, strict=True))
        order = np.argsort(nm, kind="stable")
        repeats = np.flatnonzero(np.diff(nm[order]) == 0)
        if repeats.size:
            first, second = positions[order[repeats[0] : repeats[0] + 2]]
            raise InputError(
                f"{source} has the band {headers[first]!r} twice, in columns {first + 1} and {second + 1}. Delete "
                "one. Or, if each row has several spectra, put a tissue's name before each wavelength, as in leaf_500."
            )
        spectrum.append(positions[order])
        wavelengths.append(nm[order])
        tissue.append(np.full(len(nm), name))
    return Bands(np.concatenate(wavelengths), np.concatenate(tissue)), np.concatenate(spectrum)


def wavelengths_from_headers(names: Sequence[str], notes: list[str], unit: str = "") -> np.ndarray | None:
    """Return the wavelengths (names,) in nm if all ``names`` together form one spectrum, and otherwise None.

    ``unit`` is that of the names that state none. Assumptions are appended to ``notes``.

    >>> wavelengths_from_headers(["Band 1 (0.84 µm)", "Band 2 (6.5E-1 µm)"], []).tolist()
    [840.0, 650.0]
    >>> print(wavelengths_from_headers(["b1", "b2"], []))
    None
    """
    all_series = _group_headers([name.strip() for name in names], unit)
    if (
        len(all_series) != 1
        or len(all_series[0].numbers) < len(names)
        or not _could_be_spectrum(all_series[0])
    ):
        return None
    return to_nanometres(all_series[0].numbers, all_series[0].axis_unit, notes, "bands' names")


def _find_numbered_bands(all_series: list[_Series]) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Find bands that have numbers instead of wavelengths. Returns each tissue's name, positions and numbers.

    A series is a group of headers with one prefix and a number. The bands are the series whose prefix is ``band``
    (after any tissue's name), or else the only long series whose numbers rise in steps of 1.
    """
    integer_series = [series for series in all_series if not series.unit and not (series.numbers % 1).any()]
    named_band = [
        (match[1] or "", series.positions, series.numbers)
        for series in integer_series
        if (match := _BAND_NUMBER.fullmatch(series.prefix)) and len(series.numbers) > 1
    ]
    consecutive = [
        ("", series.positions, series.numbers)
        for series in integer_series
        if (series.is_plain or _COUNTER.fullmatch(series.prefix))
        and len(series.numbers) >= _MIN_NUMBERED_BANDS
        and series.numbers[0] < MIN_SPECTRUM_BANDS
        and (np.diff(series.numbers) == 1).all()
    ]
    return named_band or (consecutive if len(consecutive) == 1 else [])


def _group_headers(headers: Sequence[str], default_unit: str) -> list[_Series]:
    """Parse each header as a prefix, a number and a unit, and group the headers that share a prefix and a unit."""
    groups: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    for position, header in enumerate(headers):
        if header.isascii() and header.replace(".", "", 1).isdigit():
            groups["", default_unit].append((position, header))
        elif len(header) < 100 and (match := _HEADER.fullmatch(_normalise_header(header))):
            key = match[1].rstrip(" _.-:([").lower(), match[3] or default_unit
            groups[key].append((position, match[2]))
    series = []
    for (prefix, unit), pairs in groups.items():
        positions, texts = zip(*pairs, strict=True)
        prefix_as_written = headers[positions[0]][: len(prefix)]
        unit = unit.lower() or unit_in_heading(prefix)
        series.append(
            _Series(prefix_as_written, unit, np.array(positions), _parse_header_numbers(texts, unit))
        )
    return series


def _normalise_header(header: str) -> str:
    """Rewrite other programs' band headers, such as GDAL's ``Band 12 (512.5 Nanometers)``, as a number and a unit."""
    header = _COUNTED_BAND.sub("", _NM_AS_WORD.sub(" nm", header.translate(PLAIN_DIGITS)))
    return _SUM.sub(lambda parts: str(int(parts[1]) + int(parts[2])), _UNDERSCORED.sub(r"\1.\2", header))


def _parse_header_numbers(texts: Sequence[str], unit: str) -> np.ndarray:
    """Parse the numbers in band headers. ``1,000`` is a thousand, unless the ``unit`` is micrometres."""
    try:
        values = np.array(list(map(float, texts)))
    except ValueError:
        values = np.array([parse_number(text) for text in texts])
    small = values < SHORTEST_NM
    may_have_thousands = unit[:1] not in ("u", "µ", "μ") and (not small.all() or unit or "," in texts[0])
    # Numbers that are too small for nm are read as thousands, if all of them look like 1,000 or 1.000.
    if may_have_thousands and all(
        AMBIGUOUS_NUMBER.fullmatch(texts[i]) for i in np.flatnonzero(small).tolist()
    ):
        values[small] = np.round(values[small] * 1000)
    return values


def _drop_years(series: _Series) -> _Series:
    """Return a series of numbered headers without those from 1900 to 2100 that seem to be years, not wavelengths.

    Such headers are kept if they have a unit, continue the wavelengths beside them, or are too many to be years.
    """
    numbers = series.numbers
    is_year_like = (numbers >= 1900) & (numbers <= 2100) & (numbers == numbers.round())
    if series.unit or not is_year_like.any():
        return series
    keep = np.full(len(numbers), not is_year_like.all() or len(numbers) > 60)
    steps = np.diff(numbers)
    if not keep.any():
        return series.only(keep)
    usual_step = np.median(steps)
    has_direction = usual_step and np.mean(np.sign(steps) == np.sign(usual_step)) >= 0.6
    if has_direction and _is_ordered(numbers[~is_year_like]):
        # A run of headers ends at a column of another kind, a step backwards, or a step of over five usual steps.
        breaks = (np.diff(series.positions) > 1) | (steps / usual_step <= 0) | (steps / usual_step > 5)
        for run in np.split(np.arange(len(numbers)), np.flatnonzero(breaks) + 1):
            keep[run] = (
                len(run) > 30
                or not is_year_like[run].all()
                or _lies_between_bands(run, numbers, is_year_like)
            )
    return series.only(keep)


def _drop_distant_numbers(series: _Series) -> _Series:
    """Return a series of numbered headers without the few, such as ``1`` or ``20240501``, that are far from the rest.

    This applies only if no unit is stated, and at least 70% of the numbers are usual wavelengths in nm.
    """
    usual = series.numbers[(series.numbers >= SHORTEST_NM) & (series.numbers <= LONGEST_USUAL_NM)]
    if series.unit or len(usual) < max(3, 0.7 * len(series.numbers)):
        return series
    keep = (series.numbers > usual.min() - 100) & (series.numbers < usual.max() + 500)
    return series.only(keep) if keep.sum() == len(usual) else series


def _is_ordered(numbers: np.ndarray) -> bool:
    """Whether at least 95% of the steps between successive ``numbers`` go in the same direction."""
    rises = np.diff(numbers) > 0
    return min(rises.sum(), (~rises).sum()) <= len(rises) // 20


def _lies_between_bands(run: np.ndarray, numbers: np.ndarray, year: np.ndarray) -> bool:
    """Whether a run of headers that look like years lies between two wavelengths, one below 2000 and one above.

    ``run`` gives the run's positions in ``numbers``, and ``year`` is true for each number that could be a year.
    """
    before = numbers[: run[0]][~year[: run[0]]]
    after = numbers[run[-1] :][~year[run[-1] :]]
    return bool(len(before) and len(after) and (before[-1] - 2000) * (after[0] - 2000) < 0)


def _could_be_spectrum(series: _Series) -> bool:
    """Whether the numbers in a series of headers, such as ``X500`` and ``X510``, could be wavelengths.

    If the prefix could be a trait's name, numbers that are too small for nm are accepted only with a stated unit.
    """
    bare_micrometres = not series.unit and series.numbers.min(initial=np.inf) < SHORTEST_NM
    return could_be_wavelengths(series.numbers, series.unit) and (series.is_plain or not bare_micrometres)


def _choose_spectra(candidates: list[_Series]) -> list[_Series]:
    """Choose which series of numbered headers are spectra, and which are only traits such as ``gdd_300``.

    The main series is the longest. Among long series, one with a unit or without a tissue's name is preferred. Another
    series is a spectrum too if it is long, or has the main one's prefix or wavelengths.
    """
    if not candidates:
        return []
    main = max(candidates, key=lambda series: (min(len(series.numbers), MIN_SPECTRUM_BANDS), series.is_plain))
    found = [
        series
        for series in candidates
        if len(series.numbers) >= MIN_SPECTRUM_BANDS
        or series.prefix == main.prefix
        or np.array_equal(series.numbers, main.numbers)
    ]
    # Fewer than five headers with an unknown prefix are taken as traits, unless a second series was found too.
    return found if main.is_plain or len(main.numbers) >= 5 or len(found) > 1 else []
