"""A simulated half-sib progeny trial with wood chemistry, short-wave infrared spectra and known truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.formats.bands import Bands

COMPOUNDS = ("lignin", "cellulose", "hemicellulose")
# The next arrays have a value for each compound.
_MEAN = np.array([285.0, 430.0, 215.0])  # mg/g
_STD = np.array([14.0, 18.0, 11.0])  # standard deviation among trees, mg/g
_FIRST_TISSUE_EXCESS = np.array([15.7, -9.5, -7.1])  # heartwood − sapwood, mg/g
_LAB_ERROR = np.array([0.06, 0.14, 0.05])  # as a share of the variance among trees
_FAMILY_BY_BLOCK = 0.01  # the family×block variance, as a share of that among trees
_CORRELATION = np.array([[1.0, -0.6, -0.3], [-0.6, 1.0, 0.2], [-0.3, 0.2, 1.0]])

# Absorption bands as (centre nm, width nm, absorbance): the compounds, then water and resin.
_ABSORBERS = (
    ((1143, 22, 0.10), (1415, 28, 0.22), (1447, 30, 0.20), (1672, 22, 0.34), (2134, 35, 0.36)),
    ((1216, 32, 0.13), (1366, 16, 0.10), (1490, 48, 0.42), (1590, 45, 0.24), (2100, 60, 0.62)),
    ((1172, 24, 0.12), (1471, 45, 0.36), (1724, 24, 0.28), (1910, 24, 0.24), (2086, 55, 0.5)),
    ((1190, 45, 0.015), (1440, 50, 0.07), (1930, 48, 0.17)),
    ((1195, 22, 0.010), (1392, 25, 0.008), (1705, 30, 0.028), (2280, 40, 0.035)),
)  # fmt: skip
_MINOR_CONSTITUENTS = 12  # further absorbers, which make the spectra harder to calibrate


@dataclass(frozen=True)
class SimulatedTrial:
    """A simulated progeny trial, with its true family effects."""

    table: pd.DataFrame  # id, family, block, the traits (mg/g), then the bands (reflectance)
    effects: pd.DataFrame  # the true family effects in mg/g: a row per family, a column per trait
    h2: pd.Series  # the true heritability of each trait

    @property
    def traits(self) -> list[str]:
        """The names of the table's trait columns."""
        return list(self.effects.columns)


def simulate_trial(
    families: int = 24,
    trees: int = 8,
    blocks: int = 2,
    bands: int = 181,
    tissues: Sequence[str] = ("heartwood", "sapwood"),
    unassayed: int = 0,
    shared_signal: float = 0.85,
    seed: int = 0,
    h2: tuple[float, float] = (0.2, 0.6),
) -> SimulatedTrial:
    """Simulate a half-sib progeny trial with lab values and spectra, about as noisy as real wood data.

    The absorption bands and the instrument are the same for every ``seed``, so one trial's model can predict another.

    Args:
        families: The number of families.
        trees: The number of trees in each family. They are assigned to the blocks in turn.
        blocks: The number of blocks.
        bands: The number of wavelengths for each tissue, from 1069.5 to 2284.5 nm.
        tissues: Each tissue has a spectrum and three traits, such as ``heartwood_lignin``. With ``()``, there is one
            spectrum, and the columns have no prefix: ``lignin``, ``1069.5``.
        unassayed: How many of the families, the last ones, have spectra but no lab values.
        shared_signal: The correlation of one compound between tissues. It also scales the correlations between
            compounds, so at 0 the traits are independent.
        seed: The seed of the random numbers.
        h2: The range from which each trait's heritability is drawn.
    """
    if min(families, trees, blocks, bands) < 1 or not 0 <= unassayed <= families:
        raise InputError(
            "families, trees, blocks and bands must each be at least 1, and unassayed from 0 to families."
        )
    if not (0 <= shared_signal < 1 and 0 <= h2[0] <= h2[1] <= 3):
        raise InputError(
            "shared_signal must be from 0 to below 1, and h2 a pair (low, high) between 0 and 3."
        )
    rng = np.random.default_rng(seed)
    parts = list(tissues) or [""]
    traits = [f"{part}_{compound}".lstrip("_") for part in parts for compound in COMPOUNDS]
    family = np.repeat(np.arange(families), trees)
    block = np.tile(np.arange(trees) % blocks, families)

    between_tissues = shared_signal + (1 - shared_signal) * np.eye(len(parts))
    between_compounds = shared_signal * _CORRELATION + (1 - shared_signal) * np.eye(3)
    mixing = np.linalg.cholesky(np.kron(between_tissues, between_compounds)).T

    std = np.tile(_STD, len(parts))
    lab_error = np.tile(_LAB_ERROR, len(parts))

    def draw_effects(count: int, share: np.ndarray | float) -> np.ndarray:
        """Correlated effects (count, traits) in mg/g, with this ``share`` of each trait's variance."""
        return rng.standard_normal((count, len(traits))) @ mixing * np.sqrt(share) * std

    heritability = rng.uniform(*h2, len(traits))
    effects = draw_effects(families, heritability / 4)
    mean = np.tile(_MEAN, len(parts)) + np.pad(_FIRST_TISSUE_EXCESS, (0, len(traits) - 3))
    chemistry = (
        mean
        + draw_effects(blocks, 0.04)[block]
        + effects[family]
        + draw_effects(families * blocks, _FAMILY_BY_BLOCK)[family * blocks + block]
        + draw_effects(len(family), 1 - heritability / 4 - _FAMILY_BY_BLOCK - lab_error)
    )
    assays = chemistry + rng.standard_normal(chemistry.shape) * np.sqrt(lab_error) * std
    assays[family >= families - unassayed] = np.nan

    wavelengths = np.linspace(1069.5, 2284.5, bands).round(2)
    spectra = [
        _simulate_spectra(amounts, wavelengths, family, block, rng)
        for amounts in np.hsplit(chemistry, len(parts))
    ]
    names = np.array([f"F{number + 1:0{len(str(families))}d}" for number in range(families)])
    design = {
        "id": [f"{names[mother]}-{row % trees + 1}" for row, mother in enumerate(family)],
        "family": names[family],
        "block": [f"B{number + 1}" for number in block],
    }
    headers = [header for part in parts for header in Bands.from_wavelengths(wavelengths, part).headers]
    numbers = pd.DataFrame(np.hstack([assays.round(2), *spectra]), columns=[*traits, *headers], copy=False)
    return SimulatedTrial(
        pd.concat([pd.DataFrame(design), numbers], axis=1),
        pd.DataFrame(effects, index=pd.Index(names, name="family"), columns=traits),
        pd.Series(heritability, index=traits),
    )


def _simulate_spectra(
    chemistry: np.ndarray,
    wavelengths: np.ndarray,
    family: np.ndarray,
    block: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Simulate one tissue's reflectance (trees, bands) from its ``chemistry`` (trees, 3) in mg/g, by Beer's law.

    Water, resin, minor constituents, scatter, baseline drift and noise are added. ``wavelengths`` are in nm, and
    ``family`` and ``block`` are the trees' codes.
    """

    def absorption_spectrum(absorber: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
        """(bands,) the sum of Gaussian peaks, each given as (centre nm, width nm, absorbance)."""
        centre, width, height = np.transpose(absorber)
        return np.exp(-0.5 * ((wavelengths[:, None] - centre) / width) ** 2) @ height

    def draw_nuisance(count: int) -> np.ndarray:
        """Random values (trees, count) with variance 1: 10% between families, 10% between blocks, 80% between trees."""
        shared = [rng.normal(0, 0.1**0.5, (unit.max() + 1, count))[unit] for unit in (family, block)]
        return rng.normal(0, 0.8**0.5, (len(family), count)) + shared[0] + shared[1]

    wood_rng = np.random.default_rng(1069)  # which minor constituents wood has does not depend on the seed
    minor = wood_rng.uniform((1069, 20, 0.3), (2285, 70, 1.0), (_MINOR_CONSTITUENTS, 4, 3))
    absorbers = np.array([absorption_spectrum(absorber) for absorber in (*_ABSORBERS, *minor)])
    amounts = np.hstack(
        [
            chemistry / 1000,
            1 + draw_nuisance(2) * (0.05, 0.12),
            draw_nuisance(_MINOR_CONSTITUENTS) * 0.003 * 0.85 ** np.arange(_MINOR_CONSTITUENTS),
        ]
    )
    position = (wavelengths - 1677) / 608
    scatter = 1 + 0.015 * draw_nuisance(1)
    drift = draw_nuisance(3) * (0.005, 0.002, 0.00075) + (0.14, 0.07, 0.0)
    absorbance = np.hstack([scatter * amounts, drift]) @ np.vstack([absorbers, position ** np.c_[0:3]])
    reflectance = np.exp(-np.log(10) * absorbance, out=absorbance)
    reflectance += rng.standard_normal(reflectance.shape, dtype=np.float32) * (0.0008 * (1 + position**2))
    return reflectance.round(5)
