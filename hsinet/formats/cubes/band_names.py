"""Read wavelengths from the names of a cube's bands, such as ``Band 3 (668 nm)``, ``668`` or ``Red``."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from hsinet.errors import first_few
from hsinet.formats.bands import UNIT, could_be_wavelengths, to_nanometres, unit_in_heading
from hsinet.formats.headers import wavelengths_from_headers
from hsinet.formats.numbers import parse_number

# In nm, the centres of the bands of MicaSense's RedEdge cameras.
_NOMINAL_NM = {
    "coastal coastalblue": 444.0,
    "b blue blu": 475.0,
    "g green gre grn": 560.0,
    "r red": 668.0,
    "re reg rededge": 717.0,
    "nir nearir nearinfrared": 842.0,
}
_NUMBER = r"[0-9]+(?:[.,][0-9]+)?(?:e[+-]?[0-9])?"
_WITH_UNIT = re.compile(rf"({_NUMBER})[ _]*({UNIT}|nanomet|micromet|micron)")
# As in "Red edge-705".
_TRAILING_NUMBER = re.compile(r"(?:^|[ _:(-])(?<!band[ _])([0-9]{3,4}(?:\.[0-9]+)?)\)?$")
_FILLER = re.compile(r"band|reflectance|[\W_0-9]")


@lru_cache(maxsize=4096)
def wavelength_from_name(name: str) -> float | None:
    """Return the wavelength in nm that a band's name states, or the typical one for a colour; else None.

    >>> [wavelength_from_name(name) for name in ("Red (0.65 µm)", "Red edge-705", "NIR", "Band 200")]
    [650.0, 705.0, 842.0, None]
    """
    return _stated_wavelength(name) or _nominal_wavelength(name)


def wavelengths_from_names(names: Sequence[str], notes: list[str]) -> np.ndarray | None:
    """Return the wavelengths (bands,) in nm that the bands' names give, with NaN for a name such as ``Thermal``.

    Returns None unless most names give a wavelength and no two give the same. Assumptions are appended to ``notes``.
    """
    nm = np.array([wavelength_from_name(name) or np.nan for name in names])
    if np.isnan(nm).any() and not re.fullmatch(r"(?i)band[ _]?[0-9]+", names[0]):
        series = wavelengths_from_headers(names, notes)
        nm = nm if series is None else series
    known = nm[np.isfinite(nm)]
    if 2 * len(known) <= len(nm) or len(set(known)) < len(known):
        return None
    colours = []
    for name in names:
        nominal = _nominal_wavelength(name)
        if nominal and not _stated_wavelength(name):
            colours.append((nominal, name))
    if colours:
        listed = ", ".join(f"{name} {nominal:g}" for nominal, name in sorted(colours))
        notes.append(
            f"Bands that are named only by a colour get typical wavelengths: {listed} nm. To give your camera's "
            "wavelengths, list one for each band, as in 'band_wavelengths=[450,560,650]'."
        )
    left_out = [
        name or "one without a name" for name, value in zip(names, nm, strict=True) if np.isnan(value)
    ]
    if left_out:
        notes.append(f"Bands whose names give no wavelength are left out: {first_few(left_out)}.")
    return nm


def _stated_wavelength(name: str) -> float | None:
    """Return the wavelength in nm that is written as a number in a band's name, or None."""
    name = name[:200].lower().strip()
    if found := _WITH_UNIT.search(name):
        value = parse_number(found[1])
        return float(to_nanometres(np.array([value]), unit_in_heading(found[2]), [])[0]) if value else None
    found = _TRAILING_NUMBER.search(name)
    return float(found[1]) if found and could_be_wavelengths(np.full(3, float(found[1]))) else None


def _nominal_wavelength(name: str) -> float | None:
    """Return the typical wavelength in nm of a band that is named by a colour, such as ``Red edge``, or None."""
    word = _FILLER.sub("", name[:200].lower())
    if len(word) == 1 and len(name.strip()) > 1:  # B2 means band 2, not blue
        return None
    return next((nm for words, nm in _NOMINAL_NM.items() if word in words.split()), None)
