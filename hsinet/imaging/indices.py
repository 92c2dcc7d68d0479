"""Vegetation indices. For each wavelength in its formula, an index uses the scan's nearest band within a range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hsinet.errors import InputError, suggest_choice
from hsinet.formats.bands import are_numbered

_MAX_REFLECTANCE = 1.5  # values with a higher median are not on the scale from 0 to 1


class Band(NamedTuple):
    """A wavelength in an index's formula, and the range in which a scan's band may replace it. All are in nm."""

    nm: float
    low: float
    high: float


def _narrow_band(nm: float, within: float = 10) -> Band:
    """A band at ``nm`` that may be replaced by one at most ``within`` nm away."""
    return Band(nm, nm - within, nm + within)


# The broad bands' ranges include the bands of multispectral cameras and satellites.
_BLUE = Band(480, 440, 510)
_GREEN = Band(550, 520, 590)
_RED = Band(670, 620, 690)
_RED_EDGE = Band(720, 700, 745)
_NIR = Band(800, 760, 900)
_ANY_RED = Band(670, 600, 690)  # includes the red of a photograph


@dataclass(frozen=True)
class VegetationIndex:
    """A vegetation index: a formula, and the bands that are its arguments."""

    bands: tuple[Band, ...]
    formula: Callable[..., Any]
    needs_fractions: bool = False  # whether the formula needs reflectance on the scale from 0 to 1

    def nearest(self, wavelengths: np.ndarray) -> list[int | None]:
        """For each band of the formula, the position of the nearest of ``wavelengths``; None if none is in range."""
        if are_numbered(wavelengths):  # the file has only band numbers, and no wavelengths
            return [None] * len(self.bands)
        positions: list[int | None] = []
        for band in self.bands:
            in_range = (wavelengths >= band.low) & (wavelengths <= band.high)
            distances = np.where(in_range, np.abs(wavelengths - band.nm), np.inf)
            positions.append(int(distances.argmin()) if in_range.any() else None)
        return positions

    def compute(self, values: np.ndarray) -> np.ndarray:
        """The vegetation index of (..., bands) values, in the formula's order of bands. Division by 0 gives NaN."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            index = np.asarray(self.formula(*np.moveaxis(values, -1, 0)))
        index[np.isinf(index)] = np.nan
        return index


def _normalised_difference(first: Any, second: Any) -> Any:
    return (first - second) / (first + second)


# docs/plots.md gives the source of each index.
INDICES = {
    "ndvi": VegetationIndex((_NIR, _RED), _normalised_difference),
    "gndvi": VegetationIndex((_NIR, _GREEN), _normalised_difference),
    "ndre": VegetationIndex((Band(790, 760, 900), _RED_EDGE), _normalised_difference),
    "cire": VegetationIndex((_NIR, _RED_EDGE), lambda nir, edge: nir / edge - 1),
    "sr": VegetationIndex((_NIR, _RED), lambda nir, red: nir / red),
    "savi": VegetationIndex(
        (_NIR, _RED), lambda nir, red: 1.5 * (nir - red) / (nir + red + 0.5), needs_fractions=True
    ),
    "osavi": VegetationIndex(
        (_NIR, _RED), lambda nir, red: (nir - red) / (nir + red + 0.16), needs_fractions=True
    ),
    "evi": VegetationIndex(
        (_NIR, _RED, _BLUE),
        lambda nir, red, blue: 2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1),
        needs_fractions=True,
    ),
    "mcari": VegetationIndex(
        (_narrow_band(700), _narrow_band(670), _narrow_band(550)),
        lambda edge, red, green: (edge - red - 0.2 * (edge - green)) * edge / red,
        needs_fractions=True,
    ),
    "mtci": VegetationIndex(
        (_narrow_band(753.75), _narrow_band(708.75), _narrow_band(681.25)),
        lambda nir, edge, red: (nir - edge) / (edge - red),
    ),
    "pri": VegetationIndex((_narrow_band(531), _narrow_band(570)), _normalised_difference),
    "psri": VegetationIndex(
        (_narrow_band(678), _narrow_band(500), _narrow_band(750)), lambda red, blue, nir: (red - blue) / nir
    ),
    "ari": VegetationIndex(
        (_narrow_band(550), _narrow_band(700)), lambda green, edge: 1 / green - 1 / edge, needs_fractions=True
    ),
    "wi": VegetationIndex((_narrow_band(900), _narrow_band(970)), lambda reference, water: reference / water),
    "ndwi": VegetationIndex((_narrow_band(860, 20), _narrow_band(1240, 20)), _normalised_difference),
    "ngrdi": VegetationIndex((_GREEN, _ANY_RED), _normalised_difference),
    "exg": VegetationIndex((_ANY_RED, _GREEN, _BLUE), lambda r, g, b: (2 * g - r - b) / (r + g + b)),
}
# Excess green minus excess red, which is above zero on plants (Meyer and Neto 2008).
GREEN_OVER_RED = VegetationIndex((_ANY_RED, _GREEN, _BLUE), lambda r, g, b: 3 * g - 2.4 * r - b)


def index_names(given: object) -> list[str]:
    """Check the setting ``indices`` (a name or a list), and return its names in lower case without repeats."""
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    for name in names:
        if name not in INDICES:
            raise InputError(f"There is no vegetation index {name!r}. {suggest_choice(name, INDICES)}")
    return list(dict.fromkeys(names))


def index_bands(name: str, wavelengths: np.ndarray, quantity: str, source: object) -> list[int]:
    """The positions in ``wavelengths`` of the bands that the vegetation index ``name`` needs.

    Raises ``InputError``, naming the file ``source``, if a band is missing or ``quantity`` is not a kind of
    reflectance.
    """
    if quantity not in ("reflectance", "relative", "colour"):
        raise InputError(
            f"The index {name} needs reflectance, but {source} holds {quantity}. Remove {name} from indices=."
        )
    if are_numbered(wavelengths):
        raise InputError(
            f"The index {name} needs wavelengths, but {source} has none. Give one for each band in nm, as in "
            "'band_wavelengths=[475,560,668,717,842]'."
        )
    positions = INDICES[name].nearest(wavelengths)
    for band, position in zip(INDICES[name].bands, positions, strict=True):
        if position is None:
            raise InputError(
                f"{name} needs a band from {band.low:g} to {band.high:g} nm, and the nearest in {source} is at "
                f"{wavelengths[np.abs(wavelengths - band.nm).argmin()]:g} nm. Remove {name} from indices=."
            )
    return [position for position in positions if position is not None]


def check_scale(name: str, values: np.ndarray, source: object) -> None:
    """Raise ``InputError`` if the index ``name`` needs reflectance from 0 to 1 and ``values`` are much larger."""
    finite = values[np.isfinite(values)]
    if INDICES[name].needs_fractions and len(finite) and np.median(finite) > _MAX_REFLECTANCE:
        raise InputError(
            f"{name} needs reflectance from 0 to 1, but the values of {source} are near {np.median(finite):.4g}. "
            "Give the stored value that means 100% reflectance, as in scale=10000, or a --white reference."
        )


def describe_bands(names: Sequence[str], wavelengths: np.ndarray) -> str:
    """A note for the user that lists which of ``wavelengths`` each vegetation index is computed from."""
    described = []
    for name in names:
        used = (f"{wavelengths[band]:g}" for band in INDICES[name].nearest(wavelengths) if band is not None)
        described.append(f"{name} {', '.join(used)}")
    return f"Bands of the indices, in nm: {'; '.join(described)}."
