"""From the numbers along a spectrum's axis, whose unit a file may not state, to nanometres."""

import re

import numpy as np

from hsinet.formats.bands import SHORTEST_NM

UNIT = r"nm|[uµμ]m|cm\^?[-−⁻.]?[1¹]|1/cm"
SURELY_A_SPECTRUM = 20  # bands
LONGEST_USUAL_NM = 3000
_FOURIER_STEPS = 15_798 / 2.0 ** np.arange(10, 17)  # cm⁻¹: halvings of the reference laser's wavenumber
_WORDS = {"nanomet": "nm", "micromet": "um", "micron": "um", "wavenumber": "cm-1"}


def named_unit(heading: str) -> str:
    """The unit that a heading such as ``Wavelength (nm)`` names, if any."""
    found = re.search(rf"(?<![a-z])(?:(?:{UNIT})(?![a-z])|{'|'.join(_WORDS)})", heading.lower())
    return _WORDS.get(found[0], found[0]) if found else ""


def in_micrometres(numbers: np.ndarray, unit: str) -> bool:
    if unit:
        return unit[0] in "uµμ"
    spans = 0.18 <= numbers.min() < 2.6 and numbers.max() <= 25
    return bool(len(numbers) >= SURELY_A_SPECTRUM and spans and (numbers % 1).any())


def could_be_light(numbers: np.ndarray, unit: str = "") -> bool:
    if len(numbers) < (2 if unit else 3) or not 0 < numbers.min() <= numbers.max() < 1e5:
        return False
    measured = (
        len(numbers) >= SURELY_A_SPECTRUM and (numbers % 1).any()
    )  # a detector may start a little lower
    return bool(unit) or numbers.min() >= SHORTEST_NM - 30 * measured or in_micrometres(numbers, unit)


def nanometres(numbers: np.ndarray, unit: str, notes: list[str], what: str = "band headers") -> np.ndarray:
    """The axis in nm, in the given order. What had to be assumed of ``what`` joins ``notes``."""
    if in_micrometres(numbers, unit):
        notes.append(f"The {what} are taken as micrometres.")
        return np.round(numbers * 1000, 9)
    if unit == "nm":
        return numbers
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
