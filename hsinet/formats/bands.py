"""The bands that tables, cubes and saved models share: their wavelengths, units and tissues."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hsinet.errors import InputError, suggest

SHORTEST_NM = 180
UNIT = r"nm|[uµμ]m|cm\^?[-−⁻.]?[1¹]|1/cm"
SURELY_A_SPECTRUM = 20  # bands
LONGEST_USUAL_NM = 3000
_FOURIER_STEPS = 15_798 / 2.0 ** np.arange(10, 17)  # cm⁻¹: halvings of the reference laser's wavenumber
_WORDS = {"nanomet": "nm", "纳米": "nm", "micromet": "um", "micron": "um", "微米": "um", "wavenumber": "cm-1"}
_RARE_UNITS = {"mm": r"mm|millimet(er|re)s?", "m": r"m|met(er|re)s?", "å": r"å|[aå]ngstr[oö]ms?"}
_NANOMETRES_IN = {"nm": 1.0, "mm": 1e6, "m": 1e9, "å": 0.1}


@dataclass(frozen=True, eq=False)
class Bands:
    """Which wavelength of which tissue each column of a block of spectra holds.

    The columns of one tissue are adjacent and their wavelengths rise. A lone spectrum has the tissue ``""``.
    """

    wavelengths: np.ndarray  # (bands,) nm
    tissue: np.ndarray  # (bands,) text

    @classmethod
    def of(cls, wavelengths: Sequence[float] | np.ndarray, tissue: str = "") -> "Bands":
        """The bands of one spectrum."""
        return cls(np.asarray(wavelengths, dtype=float), np.full(len(wavelengths), tissue))

    def __len__(self) -> int:
        return len(self.wavelengths)

    def __getitem__(self, columns: slice | np.ndarray) -> "Bands":
        return Bands(self.wavelengths[columns], self.tissue[columns])

    @property
    def tissues(self) -> dict[str, slice]:
        """Each tissue's columns, in the table's order."""
        names, starts, counts = np.unique(self.tissue, return_index=True, return_counts=True)
        return {str(names[i]): slice(int(starts[i]), int(starts[i] + counts[i])) for i in starts.argsort()}

    @property
    def holes(self) -> np.ndarray:
        """The positions of one tissue's bands that follow a stretch without any, where a drawn line breaks."""
        return np.flatnonzero(np.diff(self.wavelengths) > 5 * np.ptp(self.wavelengths) / len(self)) + 1

    @property
    def headers(self) -> list[str]:
        """Column names as hsinet writes them: ``1069.5`` or ``heartwood_1069.5``; ``band_7`` if numbered."""
        pairs = zip(self.tissue, self.wavelengths, strict=True)
        numbered = "band_" if are_numbered(self.wavelengths) else ""
        unit = "nm" if (self.wavelengths > 3000).any() and not numbered else ""  # bare, they look like cm⁻¹
        return [f"{tissue}{'_' if tissue else ''}{numbered}{nm:.10g}{unit}" for tissue, nm in pairs]


def are_numbered(wavelengths: np.ndarray) -> bool:
    """Whether these are the numbers of bands whose wavelengths are unknown."""
    return bool(len(wavelengths) and wavelengths.min() < SHORTEST_NM and not (wavelengths % 1).any())


def named_unit(heading: str) -> str:
    """The unit that a heading such as ``Wavelength (nm)`` names, if any."""
    found = re.search(rf"(?<![a-z])(?:(?:{UNIT})(?![a-z])|{'|'.join(_WORDS)})", heading.lower())
    return _WORDS.get(found[0], found[0]) if found else ""


def stated_unit(field: str) -> str:
    """The unit in a field that holds nothing else, such as ENVI's ``wavelength units``; "" if it is none.

    >>> stated_unit("Nanometers"), stated_unit("Millimeters"), stated_unit("Unknown")
    ('nm', 'mm', '')
    """
    rare = (unit for unit, pattern in _RARE_UNITS.items() if re.fullmatch(pattern, field.strip().lower()))
    return next(rare, "") or named_unit(field)


def in_micrometres(numbers: np.ndarray, unit: str) -> bool:
    if unit:
        return unit[0] in "uµμ"
    spans = 0.18 <= numbers.min() < 2.6 and numbers.max() <= 25
    return bool(len(numbers) >= SURELY_A_SPECTRUM and spans and (numbers % 1).any())


def could_be_light(numbers: np.ndarray, unit: str = "") -> bool:
    if len(numbers) < (2 if unit else 3) or not 0 < numbers.min() <= numbers.max() < 1e5:
        return False
    # A detector may start a little lower.
    measured = len(numbers) >= SURELY_A_SPECTRUM and (numbers % 1).any()
    return bool(unit) or numbers.min() >= SHORTEST_NM - 30 * measured or in_micrometres(numbers, unit)


def nanometres(numbers: np.ndarray, unit: str, notes: list[str], what: str = "band headers") -> np.ndarray:
    """The axis in nm, in the given order. What had to be assumed of ``what`` joins ``notes``."""
    if in_micrometres(numbers, unit):
        notes.append(f"The {what} are taken as micrometres.")
        return np.round(numbers * 1000, 9)
    if unit in _NANOMETRES_IN:
        return numbers if unit == "nm" else np.round(numbers * _NANOMETRES_IN[unit], 9)
    falling = len(numbers) > 2 and bool((np.diff(numbers) < 0).all())
    if unit or _are_wavenumbers(numbers, falling):
        cure = "" if unit else " If they are nm, say so in the file, as in '1100 nm'."
        notes.append(f"The {what} are taken as wavenumbers (cm⁻¹) and turned into nm.{cure}")
        return 1e7 / numbers
    if falling or numbers.max() > LONGEST_USUAL_NM:
        notes.append(
            f"The {what} run from {numbers[0]:g} to {numbers[-1]:g} and name no unit: nm is assumed. If they are "
            f"wavenumbers, say so in the file, as in '{numbers[0]:g} cm-1'."
        )
    return numbers


def _are_wavenumbers(numbers: np.ndarray, falling: bool) -> bool:
    """Instruments that reach past the near infrared sample evenly in wavenumber, whichever unit they write."""
    if numbers.max() > LONGEST_USUAL_NM:
        return _unevenness(1 / numbers) >= _unevenness(numbers)
    line, step = np.linspace(numbers[0], numbers[-1], len(numbers), retstep=True)
    even = falling and len(numbers) >= SURELY_A_SPECTRUM and np.abs(numbers - line).max() <= 1
    return bool(even and np.isclose(-step, _FOURIER_STEPS, rtol=0.005).any())


def _unevenness(axis: np.ndarray) -> float:
    steps = np.diff(np.unique(axis))
    return float(np.median(np.abs(np.log(steps / np.median(steps))))) if len(steps) else 0.0


def tissue_of(target: str, bands: Bands, mapped: Mapping[str, Sequence[str]]) -> str | None:
    """The tissue that ``mapped`` lists the target under, or else the one whose name it starts with."""
    tissues = {name.casefold(): name for name in bands.tissues if name}
    for tissue, targets in mapped.items():
        if str(tissue).casefold() not in tissues:
            raise InputError(
                f"data.tissues names {tissue!r}, which has no bands. {suggest(str(tissue), tissues)}"
            )
        if target in ([targets] if isinstance(targets, str) else targets):
            return tissues[str(tissue).casefold()]
    starts = [key for key in tissues if target.casefold().startswith(key)]
    return tissues[max(starts, key=len)] if starts else None


def empty_tissues(spectra: np.ndarray, bands: Bands) -> dict[str, np.ndarray]:
    """For each tissue, (rows,) which rows have no value in any of its bands, as a disc without heartwood has."""
    empty = {}
    for tissue, part in bands.tissues.items():
        rows = empty[tissue] = np.isnan(spectra[:, part.start])
        rows[rows] = np.isnan(spectra[rows, part]).all(1)
    return empty


def with_stand_ins(spectra: np.ndarray, bands: Bands) -> np.ndarray:
    """The spectra with another row's in place of each empty tissue, so that only true gaps are left.

    A stand-in keeps the arithmetic finite. The caller must neither learn from it nor report on it.
    """
    empty = {tissue: rows for tissue, rows in empty_tissues(spectra, bands).items() if rows.any()}
    filled = spectra.copy() if empty else spectra
    for tissue, rows in empty.items():
        part = bands.tissues[tissue]
        filled[rows, part] = np.nan_to_num(spectra[rows.argmin(), part], posinf=0, neginf=0)
    return filled
