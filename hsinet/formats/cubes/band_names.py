"""The wavelengths that the names of a cube's bands give, such as ``Band 3 (668 nm)``, ``668`` or ``Red``."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from hsinet.errors import some
from hsinet.formats.bands import UNIT, could_be_light, named_unit, nanometres
from hsinet.formats.headers import wavelengths_of
from hsinet.formats.numbers import number

# In nm, the centres of the bands of MicaSense's RedEdge cameras.
_NOMINAL = {
    "coastal coastalblue": 444.0,
    "b blue blu": 475.0,
    "g green gre grn": 560.0,
    "r red": 668.0,
    "re reg rededge": 717.0,
    "nir nearir nearinfrared": 842.0,
}
_NUMBER = r"[0-9]+(?:[.,][0-9]+)?(?:e[+-]?[0-9])?"
_WITH_UNIT = re.compile(rf"({_NUMBER})[ _]*({UNIT}|nanomet|micromet|micron)")
_AT_THE_END = re.compile(r"(?:^|[ _:(-])(?<!band[ _])([0-9]{3,4}(?:\.[0-9]+)?)\)?$")  # as in "Red edge-705"
_FILLER = re.compile(r"band|reflectance|[\W_0-9]")


@lru_cache(maxsize=4096)
def named_wavelength(name: str) -> float | None:
    """The wavelength in nm that a band's name states or, for a colour, implies.

    >>> [named_wavelength(name) for name in ("Red (0.65 µm)", "Red edge-705", "NIR", "Band 200")]
    [650.0, 705.0, 842.0, None]
    """
    return _stated_wavelength(name) or _nominal_wavelength(name)


def named_wavelengths(names: Sequence[str], notes: list[str]) -> np.ndarray | None:
    """(bands,) nm, and NaN for a band such as ``Thermal``. None unless most names give one, each its own.

    What had to be assumed joins ``notes``.
    """
    nm = np.array([named_wavelength(name) or np.nan for name in names])
    if np.isnan(nm).any() and not re.fullmatch(r"(?i)band[ _]?[0-9]+", names[0]):
        series = wavelengths_of(names, notes)
        nm = nm if series is None else series
    known = nm[np.isfinite(nm)]
    if 2 * len(known) <= len(nm) or len(set(known)) < len(known):
        return None
    if colours := sorted(
        (nominal, name)
        for name in names
        if not _stated_wavelength(name) and (nominal := _nominal_wavelength(name))
    ):
        listed = ", ".join(f"{name} {nominal:g}" for nominal, name in colours)
        notes.append(
            f"Bands are known by their names, and get usual wavelengths: {listed} nm. For the camera's own, "
            "use band_wavelengths=."
        )
    if others := [
        name or "one without a name" for name, value in zip(names, nm, strict=True) if np.isnan(value)
    ]:
        notes.append(f"Bands whose names give no wavelength are left out: {some(others)}.")
    return nm


def _stated_wavelength(name: str) -> float | None:
    name = name[:200].lower().strip()
    if found := _WITH_UNIT.search(name):
        value = number(found[1])
        return float(nanometres(np.array([value]), named_unit(found[2]), [])[0]) if value else None
    found = _AT_THE_END.search(name)
    return float(found[1]) if found and could_be_light(np.full(3, float(found[1]))) else None


def _nominal_wavelength(name: str) -> float | None:
    word = _FILLER.sub("", name[:200].lower())
    if len(word) == 1 and len(name.strip()) > 1:  # B2 is the second band
        return None
    return next((nm for words, nm in _NOMINAL.items() if word in words.split()), None)
