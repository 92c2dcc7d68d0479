"""A point spectrometer's spectrum, and the steps that all readers share: scaling, ordering and splicing."""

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
    facts: dict[str, Any] = field(default_factory=dict)  # other values that a library stores, such as an id


def divide_by_white(target: np.ndarray, white: np.ndarray) -> np.ndarray:
    """Divide a sample's readings by the white reference's, with NaN where the reference is zero."""
    return target / np.where(white != 0, white, np.nan)


def average_repeated_wavelengths(spectrum: Spectrum) -> Spectrum:
    """Return the spectrum sorted by wavelength, with points that share a wavelength replaced by their mean."""
    nm, point, repeats = np.unique(spectrum.wavelengths, return_inverse=True, return_counts=True)
    notes = ["Points that repeat a wavelength are averaged."] if len(nm) < len(point) else []
    values = np.bincount(point, spectrum.values) / repeats
    return replace(spectrum, wavelengths=nm, values=values, notes=spectrum.notes + notes)


def scale_to_fractions(
    y: np.ndarray, unit: str, path: object, advice: str
) -> tuple[np.ndarray, str, list[str]]:
    """Recognise the quantity that a file holds, and convert percent reflectance or transmittance to fractions.

    Args:
        y: (bands,) the stored values.
        unit: The file's text about them, such as ``% Reflectance``.
        path: The file, for messages.
        advice: How the user can state percent in this format; ``{}`` stands for the quantity.

    Returns:
        The values, the quantity ("reflectance", "transmittance", "absorbance" or "relative"), and notes.
    """
    unit = unit.lower()
    if re.search(r"absorb|\babs\b|\blog(arithm|10)?\b", unit):
        return y, "absorbance", []
    if not re.search(r"reflect|transmi|% ?[rt]\b|\b[rt] ?\(?%", unit):
        note = "The file names no reflectance, transmittance or absorbance, so its values are used as stored."
        return y, "relative", [note]
    quantity = "reflectance" if re.search(r"reflect|% ?r\b|\br ?\(?%", unit) else "transmittance"
    if re.search("%|percent", unit):
        return y / 100, quantity, []
    # Values over 1.5 are too high for fractions. If only 5% to 50% of the values are so high, the scale is unclear.
    share_too_high = np.mean(y > 1.5) if len(y) else 0
    if share_too_high > 0.5:
        note = f"The {quantity} has no stated scale and is too high for a fraction, so it is read as percent."
        return y / 100, quantity, [note]
    if share_too_high > 0.05:
        raise InputError(
            f"{path} does not say whether its {quantity} is percent or a fraction, and its values do not show "
            f"which. If it is percent, {advice.format(quantity.upper())}."
        )
    return y, quantity, [f"The {quantity} has no stated scale, and is read as a fraction from 0 to 1."]


def damaged_file_error(path: object, cause: str) -> InputError:
    """Build the error for a spectrometer's file that cannot be read. ``cause`` is a clause that says why."""
    return InputError(f"{path} cannot be read: {cause}. Copy or export it from the instrument again.")


_FITTED_BANDS = 10  # on each side of a join, through which a straight line is fitted
_MAX_DETECTORS = 8  # more overlaps than this mean that the wavelengths are shuffled


def make_wavelengths_increasing(spectrum: Spectrum, path: Path) -> Spectrum:
    """Return the spectrum with strictly increasing wavelengths.

    A decreasing axis is reversed. Where two detectors overlap, each is cut at the middle of the overlap, with a
    note. Wavelengths that are impossible or shuffled are refused.
    """
    nm = spectrum.wavelengths
    values = spectrum.values
    if len(nm) < 2 or not ((nm > 0) & (nm < 1e7)).all():
        raise damaged_file_error(path, "it has fewer than two wavelengths, or an impossible one")
    if nm[0] > nm[-1]:
        nm = nm[::-1]
        values = values[::-1]
    starts = np.flatnonzero(np.diff(nm) <= 0) + 1
    cuts = (nm[starts - 1] + nm[starts]) / 2
    detector = np.searchsorted(starts, np.arange(len(nm)), side="right")
    keep = (nm > np.r_[0, cuts][detector]) & (nm <= np.r_[cuts, np.inf][detector])
    if len(cuts) >= _MAX_DETECTORS or (np.diff(cuts) <= 0).any() or keep.sum() < 2:
        raise damaged_file_error(path, "its wavelengths are out of order")
    notes = []
    if len(cuts):
        notes.append(f"The detectors' ranges overlap, so they are cut at {_format_wavelengths(cuts)} nm.")
    return replace(spectrum, wavelengths=nm[keep], values=values[keep], notes=spectrum.notes + notes)


def splice_detectors(spectrum: Spectrum, joins: Sequence[float], path: Path) -> Spectrum:
    """Remove the steps between detectors at ``joins`` (nm), by shifting each detector to meet its neighbour.

    The second detector, which drifts least, stays as measured. A step is the gap at the join between straight lines
    fitted to the nearest bands on each side. A band exactly at a join belongs to the detector below it.
    """
    nm = spectrum.wavelengths
    values = spectrum.values
    edges = [0, *np.searchsorted(nm, sorted(joins), side="right"), len(nm)]
    if min(np.diff(edges)) < 2:
        raise InputError(
            f"{path} runs from {nm[0]:g} to {nm[-1]:g} nm, so detectors cannot join at "
            f"{_format_wavelengths(joins)} nm. Set joins to wavelengths inside that range, as in 'joins=[1000,1800]', "
            "with at least two bands on each side."
        )
    detectors = [np.arange(start, stop) for start, stop in pairwise(edges)]
    steps = [0.0]
    for below, above in pairwise(detectors):
        join = (nm[below[-1]] + nm[above[0]]) / 2
        end_below = below[-_FITTED_BANDS:]
        start_above = above[:_FITTED_BANDS]
        low = _fitted_line_at(join, nm[end_below], values[end_below])
        high = _fitted_line_at(join, nm[start_above], values[start_above])
        steps.append(high - low if np.isfinite(high - low) else 0.0)
    offsets = np.repeat(np.cumsum(steps) - steps[1], np.diff(edges))
    note = f"The steps between detectors at {_format_wavelengths(joins)} nm are removed."
    return replace(spectrum, values=values - offsets, notes=[*spectrum.notes, note])


def _fitted_line_at(point: float, x: np.ndarray, y: np.ndarray) -> float:
    """Fit a least-squares line to ``x`` and ``y``, and return its value at ``point``."""
    centred = x - x.mean()
    return y.mean() + (point - x.mean()) * (centred @ y) / (centred @ centred)


def _format_wavelengths(wavelengths: Sequence[float] | np.ndarray) -> str:
    """Format wavelengths for a message, as in "1000 and 1800"."""
    return " and ".join(f"{nm:g}" for nm in wavelengths)


_SPECTRA = "JCAMP-DX, SPC or CSV"
_CUBE = "an ENVI cube or a GeoTIFF"
_TABLE = "CSV"
# The formats that hsinet does not read, by suffix: what to call each, and what the user can export instead.
UNSUPPORTED_FORMATS = {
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


def refuse_unsupported_format(path: Path) -> None:
    """Refuse a binary file in a known format that hsinet cannot read, and say how to export it. Text always passes."""
    if path.suffix.lower() in UNSUPPORTED_FORMATS:
        with path.open("rb") as handle:
            start = handle.read(4096)
        if b"\0" in start or not start[:16].isascii():
            name, export = (
                _NIRCAL if start.upper().startswith(b"NIRCAL") else UNSUPPORTED_FORMATS[path.suffix.lower()]
            )
            raise InputError(f"{path} is {name} file, which hsinet does not read. Export it as {export}.")
