"""The bands that tables, cubes and saved models share: their wavelengths, units and tissues."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hsinet.errors import InputError, suggest_choice

SHORTEST_NM = 180  # air absorbs shorter wavelengths, so smaller numbers are not nanometres
LONGEST_USUAL_NM = 3000  # the end of the near infrared; larger numbers may be wavenumbers
MIN_SPECTRUM_BANDS = 20  # bands; a shorter series of numbered columns may be traits
UNIT = r"nm|[uµμ]m|cm\^?[-−⁻.]?[1¹]|1/cm"
_FOURIER_STEPS = 15_798 / 2.0 ** np.arange(10, 17)  # cm⁻¹: halvings of the reference laser's wavenumber
_UNIT_WORDS = {
    "nanomet": "nm",
    "纳米": "nm",
    "micromet": "um",
    "micron": "um",
    "微米": "um",
    "wavenumber": "cm-1",
}
_RARE_UNITS = {"mm": r"mm|millimet(er|re)s?", "m": r"m|met(er|re)s?", "å": r"å|[aå]ngstr[oö]ms?"}
_NANOMETRES_IN = {"nm": 1.0, "mm": 1e6, "m": 1e9, "å": 0.1}


@dataclass(frozen=True, eq=False)
class Bands:
    """The wavelength and the tissue of each column in an array of spectra.

    The columns of one tissue are adjacent, in order of increasing wavelength. If there is only one spectrum per row,
    its tissue is ``""``.
    """

    wavelengths: np.ndarray  # (bands,) nm
    tissue: np.ndarray  # (bands,) text

    @classmethod
    def from_wavelengths(cls, wavelengths: Sequence[float] | np.ndarray, tissue: str = "") -> "Bands":
        """Build the bands of a single tissue from their wavelengths in nm."""
        return cls(np.asarray(wavelengths, dtype=float), np.full(len(wavelengths), tissue))

    def __len__(self) -> int:
        return len(self.wavelengths)

    def __getitem__(self, columns: slice | np.ndarray) -> "Bands":
        return Bands(self.wavelengths[columns], self.tissue[columns])

    @property
    def tissues(self) -> dict[str, slice]:
        """The slice of columns that each tissue takes up, by tissue name and in the table's order."""
        names, starts, counts = np.unique(self.tissue, return_index=True, return_counts=True)
        return {str(names[i]): slice(int(starts[i]), int(starts[i] + counts[i])) for i in starts.argsort()}

    @property
    def holes(self) -> np.ndarray:
        """The positions of the bands that follow a wide gap in wavelength, where a plotted line should break.

        A gap is wide if it is over about five times the mean step. This is for the bands of a single tissue.
        """
        return np.flatnonzero(np.diff(self.wavelengths) > 5 * np.ptp(self.wavelengths) / len(self)) + 1

    @property
    def headers(self) -> list[str]:
        """The bands' column names: ``1069.5`` or ``heartwood_1069.5``, or ``band_7`` if wavelengths are unknown."""
        pairs = zip(self.tissue, self.wavelengths, strict=True)
        numbered = "band_" if are_numbered(self.wavelengths) else ""
        # Without a unit, large numbers would be read back as wavenumbers.
        unit = "nm" if (self.wavelengths > LONGEST_USUAL_NM).any() and not numbered else ""
        return [f"{tissue}{'_' if tissue else ''}{numbered}{nm:.10g}{unit}" for tissue, nm in pairs]


def are_numbered(wavelengths: np.ndarray) -> bool:
    """Whether ``wavelengths`` are only band numbers (1, 2, 3, ...), because the true wavelengths are unknown."""
    return bool(len(wavelengths) and wavelengths.min() < SHORTEST_NM and not (wavelengths % 1).any())


def unit_in_heading(heading: str) -> str:
    """Return the wavelength unit that a heading such as ``Wavelength (nm)`` mentions, or "" if it has none."""
    found = re.search(rf"(?<![a-z])(?:(?:{UNIT})(?![a-z])|{'|'.join(_UNIT_WORDS)})", heading.lower())
    return _UNIT_WORDS.get(found[0], found[0]) if found else ""


def parse_unit_field(field: str) -> str:
    """Parse a field that holds only a wavelength unit, such as ENVI's ``wavelength units``; "" if it is unknown.

    >>> parse_unit_field("Nanometers"), parse_unit_field("Millimeters"), parse_unit_field("Unknown")
    ('nm', 'mm', '')
    """
    rare = (unit for unit, pattern in _RARE_UNITS.items() if re.fullmatch(pattern, field.strip().lower()))
    return next(rare, "") or unit_in_heading(field)


def are_micrometres(numbers: np.ndarray, unit: str) -> bool:
    """Whether wavelengths are in micrometres, judged by their ``unit`` or, if that is "", by their range."""
    if unit:
        return unit[0] in "uµμ"
    # The spectrum starts between the ultraviolet and the near infrared, and ends within the mid infrared.
    is_in_range = 0.18 <= numbers.min() < 2.6 and numbers.max() <= 25
    return bool(len(numbers) >= MIN_SPECTRUM_BANDS and is_in_range and (numbers % 1).any())


def could_be_wavelengths(numbers: np.ndarray, unit: str = "") -> bool:
    """Whether ``numbers`` could be the wavelengths or wavenumbers of a spectrum. ``unit`` is "" if none is stated."""
    if len(numbers) < (2 if unit else 3) or not 0 < numbers.min() <= numbers.max() < 1e5:
        return False
    # Many numbers with decimals are the wavelengths of a detector's pixels.
    is_detector_axis = len(numbers) >= MIN_SPECTRUM_BANDS and (numbers % 1).any()
    shortest = SHORTEST_NM - 30 if is_detector_axis else SHORTEST_NM  # these may start a little lower
    return bool(unit) or numbers.min() >= shortest or are_micrometres(numbers, unit)


def to_nanometres(numbers: np.ndarray, unit: str, notes: list[str], what: str = "band headers") -> np.ndarray:
    """Convert a spectral axis to nm, keeping its order.

    Args:
        numbers: (bands,) wavelengths or wavenumbers.
        unit: Their unit, or "" to guess it.
        notes: A list, to which a sentence is appended for each assumption.
        what: What those sentences call the numbers.
    """
    if are_micrometres(numbers, unit):
        notes.append(f"The {what} are taken as micrometres.")
        return np.round(numbers * 1000, 9)
    if unit in _NANOMETRES_IN:
        return numbers if unit == "nm" else np.round(numbers * _NANOMETRES_IN[unit], 9)
    falling = len(numbers) > 2 and bool((np.diff(numbers) < 0).all())
    if unit or _are_wavenumbers(numbers, falling):
        advice = "" if unit else " If they are nm, say so in the file, as in '1100 nm'."
        notes.append(f"The {what} are taken as wavenumbers (cm⁻¹) and converted to nm.{advice}")
        return 1e7 / numbers
    if falling or numbers.max() > LONGEST_USUAL_NM:
        notes.append(
            f"The {what} run from {numbers[0]:g} to {numbers[-1]:g} and name no unit: nm is assumed. If they are "
            f"wavenumbers, say so in the file, as in '{numbers[0]:g} cm-1'."
        )
    return numbers


def _are_wavenumbers(numbers: np.ndarray, falling: bool) -> bool:
    """Guess whether an axis without a unit is in cm⁻¹. ``falling`` says that its numbers decrease.

    Instruments that reach past the near infrared sample evenly in wavenumber, whichever unit they write. So an axis
    with even steps is in cm⁻¹ if it goes beyond 3000, or if it decreases in the steps that Fourier-transform
    instruments use.
    """
    if numbers.max() > LONGEST_USUAL_NM:
        return _unevenness(1 / numbers) >= _unevenness(numbers)
    line, step = np.linspace(numbers[0], numbers[-1], len(numbers), retstep=True)
    is_even = falling and len(numbers) >= MIN_SPECTRUM_BANDS and np.abs(numbers - line).max() <= 1
    return bool(is_even and np.isclose(-step, _FOURIER_STEPS, rtol=0.005).any())


def _unevenness(axis: np.ndarray) -> float:
    """Measure how much the steps of an axis vary: their median absolute log ratio to the median step."""
    steps = np.diff(np.unique(axis))
    return float(np.median(np.abs(np.log(steps / np.median(steps))))) if len(steps) else 0.0


def tissue_of_target(target: str, bands: Bands, mapped: Mapping[str, Sequence[str]]) -> str | None:
    """Return the tissue whose spectrum belongs to the trait ``target``, or None.

    A tissue is a part of a sample with its own spectrum, such as heartwood. ``mapped`` (the setting ``data.tissues``)
    lists the traits of each tissue. A trait that is not listed belongs to the tissue whose name starts its own name, as
    in ``heartwood_lignin``. A listed tissue that has no bands is refused.
    """
    tissues = {name.casefold(): name for name in bands.tissues if name}
    for tissue, targets in mapped.items():
        if str(tissue).casefold() not in tissues:
            raise InputError(
                f"data.tissues names {tissue!r}, but the table has no bands of that tissue. "
                f"{suggest_choice(str(tissue), tissues)}"
            )
        if target in ([targets] if isinstance(targets, str) else targets):
            return tissues[str(tissue).casefold()]
    starts = [key for key in tissues if target.casefold().startswith(key)]
    return tissues[max(starts, key=len)] if starts else None


def empty_tissues(spectra: np.ndarray, bands: Bands) -> dict[str, np.ndarray]:
    """For each tissue, such as heartwood, return a mask (rows,) of the rows in which all its bands are NaN."""
    empty = {}
    for tissue, part in bands.tissues.items():
        is_empty = np.isnan(spectra[:, part.start])  # only these rows need a look at all bands
        is_empty[is_empty] = np.isnan(spectra[is_empty, part]).all(1)
        empty[tissue] = is_empty
    return empty


def fill_empty_tissues(spectra: np.ndarray, bands: Bands) -> np.ndarray:
    """Return ``spectra`` (rows, bands) with placeholder values where a row lacks a whole tissue, such as heartwood.

    The values come from the first row that has the tissue, and only keep NaN out of later calculations. The caller must
    neither train on them nor report results for them. Single missing bands stay NaN. ``spectra`` is not changed.
    """
    empty = {tissue: rows for tissue, rows in empty_tissues(spectra, bands).items() if rows.any()}
    filled = spectra.copy() if empty else spectra
    for tissue, rows in empty.items():
        part = bands.tissues[tissue]
        filled[rows, part] = np.nan_to_num(spectra[rows.argmin(), part], posinf=0, neginf=0)
    return filled
