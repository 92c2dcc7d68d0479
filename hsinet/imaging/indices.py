"""Vegetation indices. Each takes the bands that are nearest to its wavelengths, within a range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hsinet.errors import InputError, suggest
from hsinet.formats.bands import are_numbered

_MOST_FRACTION = 1.5  # values of a higher level are no reflectance from 0 to 1


class Band(NamedTuple):
    """A wavelength that an index wants, and the range in which another may stand for it, in nm."""

    nm: float
    low: float
    high: float


def _narrow(nm: float, within: float = 10) -> Band:
    return Band(nm, nm - within, nm + within)


# The broad bands' ranges take in those of multispectral cameras and satellites.
_BLUE = Band(480, 440, 510)
_GREEN = Band(550, 520, 590)
_RED = Band(670, 620, 690)
_RED_EDGE = Band(720, 700, 745)
_NIR = Band(800, 760, 900)
_ANY_RED = Band(670, 600, 690)  # a photograph's, too


@dataclass(frozen=True)
class Index:
    """A formula, and the bands that are its arguments."""

    bands: tuple[Band, ...]
    formula: Callable[..., Any]
    needs_fractions: bool = False  # whether its value depends on the scale of the reflectance

    def nearest(self, wavelengths: np.ndarray) -> list[int | None]:
        """For each of its bands, the nearest of these that is in range; None if none is."""
        found: list[int | None] = []
        for band in self.bands:
            in_range = (
                (wavelengths >= band.low) & (wavelengths <= band.high) & (not are_numbered(wavelengths))
            )
            distances = np.where(in_range, np.abs(wavelengths - band.nm), np.inf)
            found.append(int(distances.argmin()) if in_range.any() else None)
        return found

    def of(self, values: np.ndarray) -> np.ndarray:
        """The index of (..., its bands) values. NaN where it divides by zero."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            index = np.asarray(self.formula(*np.moveaxis(values, -1, 0)))
        index[np.isinf(index)] = np.nan
        return index


def _normalised_difference(first: Any, second: Any) -> Any:
    return (first - second) / (first + second)


# docs/plots.md gives each one's source.
INDICES = {
    "ndvi": Index((_NIR, _RED), _normalised_difference),
    "gndvi": Index((_NIR, _GREEN), _normalised_difference),
    "ndre": Index((Band(790, 760, 900), _RED_EDGE), _normalised_difference),
    "cire": Index((_NIR, _RED_EDGE), lambda nir, edge: nir / edge - 1),
    "sr": Index((_NIR, _RED), lambda nir, red: nir / red),
    "savi": Index((_NIR, _RED), lambda nir, red: 1.5 * (nir - red) / (nir + red + 0.5), True),
    "osavi": Index((_NIR, _RED), lambda nir, red: (nir - red) / (nir + red + 0.16), True),
    "evi": Index(
        (_NIR, _RED, _BLUE), lambda nir, red, blue: 2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1), True
    ),
    "mcari": Index(
        (_narrow(700), _narrow(670), _narrow(550)),
        lambda edge, red, green: (edge - red - 0.2 * (edge - green)) * edge / red,
        True,
    ),
    "mtci": Index(
        (_narrow(753.75), _narrow(708.75), _narrow(681.25)),
        lambda nir, edge, red: (nir - edge) / (edge - red),
    ),
    "pri": Index((_narrow(531), _narrow(570)), _normalised_difference),
    "psri": Index((_narrow(678), _narrow(500), _narrow(750)), lambda red, blue, nir: (red - blue) / nir),
    "ari": Index((_narrow(550), _narrow(700)), lambda green, edge: 1 / green - 1 / edge, True),
    "wi": Index((_narrow(900), _narrow(970)), lambda reference, water: reference / water),
    "ndwi": Index((_narrow(860, 20), _narrow(1240, 20)), _normalised_difference),
    "ngrdi": Index((_GREEN, _ANY_RED), _normalised_difference),
    "exg": Index((_ANY_RED, _GREEN, _BLUE), lambda r, g, b: (2 * g - r - b) / (r + g + b)),
}
# Excess green less excess red, which is above zero on plants (Meyer and Neto 2008).
GREEN_OVER_RED = Index((_ANY_RED, _GREEN, _BLUE), lambda r, g, b: 3 * g - 2.4 * r - b)


def index_names(given: object) -> list[str]:
    """The setting ``indices`` as a list of known names, each once."""
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    for name in names:
        if name not in INDICES:
            raise InputError(f"There is no index {name!r}. {suggest(name, INDICES)}")
    return list(dict.fromkeys(names))


def index_bands(name: str, wavelengths: np.ndarray, quantity: str, source: object) -> list[int]:
    """The bands that an index takes of these. It is refused if one is lacking, or if they are no reflectance."""
    if quantity not in ("reflectance", "relative", "colour"):
        raise InputError(f"{name} is made from reflectance, and {source} gives {quantity}. Leave it out.")
    if are_numbered(wavelengths):
        raise InputError(
            f"{name} needs wavelengths, and {source} has none. Give them with band_wavelengths=."
        )
    found = INDICES[name].nearest(wavelengths)
    for band, place in zip(INDICES[name].bands, found, strict=True):
        if place is None:
            raise InputError(
                f"{name} needs a band from {band.low:g} to {band.high:g} nm, and the nearest in {source} is at "
                f"{wavelengths[np.abs(wavelengths - band.nm).argmin()]:g} nm. Leave it out of indices=."
            )
    return [place for place in found if place is not None]


def check_scale(name: str, values: np.ndarray, source: object) -> None:
    """Refuse an index that needs reflectance from 0 to 1, if these values of its bands are on another scale."""
    known = values[np.isfinite(values)]
    if INDICES[name].needs_fractions and len(known) and np.median(known) > _MOST_FRACTION:
        raise InputError(
            f"{name} needs reflectance from 0 to 1, and the values of {source} are near {np.median(known):.4g}. "
            "Give the value of reflectance 1, as in scale=10000, or a --white reference."
        )


def describe_bands(names: Sequence[str], wavelengths: np.ndarray) -> str:
    """A note on the wavelengths that each index is made from."""
    described = []
    for name in names:
        used = (f"{wavelengths[band]:g}" for band in INDICES[name].nearest(wavelengths) if band is not None)
        described.append(f"{name} {', '.join(used)}")
    return f"Bands of the indices, in nm: {'; '.join(described)}."
