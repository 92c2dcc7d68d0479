"""One measured spectrum."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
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


_FITTED_BANDS = 10  # on each side of a join
_MOST_DETECTORS = 8


def rising(spectrum: Spectrum, path: Path) -> Spectrum:
    """Turn a falling axis round, and cut each overlap at its middle so that detectors never interleave."""
    nm, values = spectrum.wavelengths, spectrum.values
    if len(nm) < 2 or not ((nm > 0) & (nm < 1e7)).all():
        raise damaged(path, "it holds no run of wavelengths")
    if nm[0] > nm[-1]:
        nm, values = nm[::-1], values[::-1]
    starts = np.flatnonzero(np.diff(nm) <= 0) + 1
    cuts = (nm[starts - 1] + nm[starts]) / 2
    detector = np.searchsorted(starts, np.arange(len(nm)), side="right")
    keep = (nm > np.r_[0, cuts][detector]) & (nm <= np.r_[cuts, np.inf][detector])
    if len(cuts) >= _MOST_DETECTORS or (np.diff(cuts) <= 0).any() or keep.sum() < 2:
        raise damaged(path, "its wavelengths are out of order")
    notes = [f"Overlapping detectors are cut at {_listed(cuts)} nm."] if len(cuts) else []
    return replace(spectrum, wavelengths=nm[keep], values=values[keep], notes=spectrum.notes + notes)


def spliced(spectrum: Spectrum, joins: Sequence[float], path: Path) -> Spectrum:
    """Shift each detector to meet its neighbour. The second, which drifts least, stays as measured.

    A step is the gap at the join between straight lines through the nearest bands on either side. The band at
    a join belongs to the detector below it.
    """
    nm, values = spectrum.wavelengths, spectrum.values
    edges = [0, *np.searchsorted(nm, sorted(joins), side="right"), len(nm)]
    if min(np.diff(edges)) < 2:
        raise InputError(
            f"{path} runs from {nm[0]:g} to {nm[-1]:g} nm, so detectors cannot join at {_listed(joins)} nm. "
            "Give joins inside that range, with at least two bands on each side."
        )
    detectors = [np.arange(start, stop) for start, stop in pairwise(edges)]
    steps = [0.0]
    for below, above in pairwise(detectors):
        join = (nm[below[-1]] + nm[above[0]]) / 2
        low, high = (
            _line_at(join, nm[i], values[i]) for i in (below[-_FITTED_BANDS:], above[:_FITTED_BANDS])
        )
        steps.append(high - low if np.isfinite(high - low) else 0.0)
    offsets = np.repeat(np.cumsum(steps) - steps[1], np.diff(edges))
    note = f"The steps between detectors at {_listed(joins)} nm are removed."
    return replace(spectrum, values=values - offsets, notes=[*spectrum.notes, note])


def _line_at(point: float, x: np.ndarray, y: np.ndarray) -> float:
    centred = x - x.mean()
    return y.mean() + (point - x.mean()) * (centred @ y) / (centred @ centred)


def _listed(wavelengths: Sequence[float] | np.ndarray) -> str:
    return " and ".join(f"{nm:g}" for nm in wavelengths)


_SPECTRA, _CUBE, _TABLE = "JCAMP-DX, SPC or CSV", "an ENVI cube or a GeoTIFF", "CSV"
UNREAD = {
    suffix: (name, export)
    for suffixes, name, export in [
        (".spa .spg .srs", "a Thermo OMNIC", f"{_SPECTRA} from OMNIC"),
        (".nir .cal .anl", "a FOSS", "text or JCAMP-DX from WinISI, Vision or Mosaic"),
        (".sp .fsm", "a PerkinElmer", f"{_SPECTRA} from Spectrum"),
        (".jws", "a JASCO", f"{_SPECTRA} from Spectra Manager"),
        (".dsw .bsw .a2r", "an Agilent", _SPECTRA),
        (".procspec", "an Ocean Optics", "text from OceanView or SpectraSuite"),
        (".raw8 .rfl8 .abs8 .trm8", "an Avantes", "text from AvaSoft"),
        (".sam", "a VIAVI MicroNIR", _TABLE),
        (".unsb .00d", "an Unscrambler", _TABLE),
        (".cu3 .cu3s", "a Cubert", _CUBE),
        (".h5 .hdf5 .he5 .hdf .nc", "an HDF or NetCDF", f"{_CUBE}, or a table as CSV"),
        (".rds .rda .rdata", "an R", "CSV, with write.csv"),
        (".npy .npz", "a NumPy", "CSV or an ENVI cube, with the wavelengths"),
        (".sav .dta .sas7bdat .jmp", "a statistics program's", _TABLE),
    ]
    for suffix in suffixes.split()
}
_NIRCAL = ("a BÜCHI NIRCal", "JCAMP-DX from NIRCal")  # it shares .nir with FOSS


def check_readable(path: Path) -> None:
    """Refuse a file of such a format by name. Text is let through, whatever it is called."""
    if path.suffix.lower() in UNREAD:
        with path.open("rb") as handle:
            start = handle.read(4096)
        if b"\0" in start or not start[:16].isascii():
            name, export = _NIRCAL if start.upper().startswith(b"NIRCAL") else UNREAD[path.suffix.lower()]
            raise InputError(f"{path} is {name} file, which hsinet does not read. Export it as {export}.")
