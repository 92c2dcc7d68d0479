"""One measured spectrum."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hsinet.errors import InputError


@dataclass(frozen=True, eq=False)
class Spectrum:
    """One measurement of a point spectrometer."""

    name: str
    wavelengths: np.ndarray  # (bands,) nm, strictly rising
    values: np.ndarray  # (bands,) reflectance and transmittance as fractions; NaN where undefined
    quantity: str  # "reflectance", "absorbance", "transmittance", "counts", ...
    notes: list[str] = field(default_factory=list)
    joins: tuple[float, ...] = ()  # nm, where the file says that one detector ends
    facts: dict[str, Any] = field(default_factory=dict)  # what a library says of it, such as its id


def ratio(target: np.ndarray, white: np.ndarray) -> np.ndarray:
    """Target over white reference, NaN where the reference is zero."""
    return target / np.where(white != 0, white, np.nan)


def without_repeats(spectrum: Spectrum) -> Spectrum:
    """The spectrum over rising wavelengths, with the mean of the points that share one."""
    nm, point, repeats = np.unique(spectrum.wavelengths, return_inverse=True, return_counts=True)
    notes = ["Points that repeat a wavelength are averaged."] * (len(nm) < len(point))
    values = np.bincount(point, spectrum.values) / repeats
    return replace(spectrum, wavelengths=nm, values=values, notes=spectrum.notes + notes)


def scaled(y: np.ndarray, unit: str, path: object, cure: str) -> tuple[np.ndarray, str, list[str]]:
    """Values as fractions, the quantity that ``unit`` names, and notes. ``cure`` says how to state percent."""
    unit = unit.lower()
    if re.search(r"absorb|\babs\b|\blog(arithm|10)?\b", unit):
        return y, "absorbance", []
    if not re.search(r"reflect|transmi|% ?[rt]\b|\b[rt] ?\(?%", unit):
        return (
            y,
            "relative",
            ["The file names no reflectance, transmittance or absorbance: values are as stored."],
        )
    quantity = "reflectance" if re.search(r"reflect|% ?r\b|\br ?\(?%", unit) else "transmittance"
    if re.search("%|percent", unit):
        return y / 100, quantity, []
    above = np.mean(y > 1.5) if len(y) else 0
    if above > 0.5:
        return (
            y / 100,
            quantity,
            [f"The {quantity} has no stated scale and cannot be a fraction: read as percent."],
        )
    if above > 0.05:
        raise InputError(
            f"{path} does not say whether its {quantity} is percent or a fraction, and neither fits. "
            f"If it is percent, {cure.format(quantity.upper())}."
        )
    return y, quantity, [f"The {quantity} has no stated scale: read as a fraction."]


def damaged(path: object, cause: str) -> InputError:
    return InputError(f"{path} cannot be read: {cause}. Copy or export it from the instrument again.")
