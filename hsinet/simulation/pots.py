"""Simulated pots of conifer seedlings, whose true plant mask is known."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

_FINE = 4  # needles are drawn on a finer grid, so a pixel at an edge holds a true mixture
# Where the Scots pine paper's three plants stand, as shares of the lines and samples.
THREE_PLANTS = ((0.25, 0.72), (0.49, 0.26), (0.75, 0.72))


@dataclass
class Pot:
    """A simulated scan of a seedling, with its true cover."""

    cube: np.ndarray  # (lines, samples, bands) float32 reflectance
    cover: np.ndarray  # (lines, samples) share of each pixel that is needle

    @property
    def plant(self) -> np.ndarray:
        """The true mask: pixels that are at least half needle."""
        return self.cover >= 0.5


def simulate_pot(
    needles: np.ndarray,
    backgrounds: np.ndarray,
    shape: tuple[int, int] = (620, 650),
    plants: tuple[tuple[float, float], ...] = THREE_PLANTS,
    noise: float = 0.005,
    seed: int = 0,
) -> Pot:
    """Shoots of needles one or two pixels wide, over patches of background, under uneven light.

    Each needle takes one of the (n, bands) spectra ``needles``, and each patch one of ``backgrounds``.
    ``noise`` is the standard deviation of every value, in reflectance.
    """
    random = np.random.default_rng(seed)
    drawn = _needles(shape, plants, len(needles), random).reshape(shape[0], _FINE, shape[1], _FINE)
    patches = _patches(shape, len(backgrounds), random)
    light = 0.95 + 0.1 * _smooth(shape, 200, random)
    spectra = np.vstack([needles, backgrounds]).astype(np.float32)
    cube, cover = np.empty((*shape, spectra.shape[1]), np.float32), (drawn > 0).mean(axis=(1, 3))
    for line in range(shape[0]):
        on_needle = (drawn[line, ..., None] == np.arange(1, len(needles) + 1)).mean(axis=(0, 2))
        on_patch = patches[line, :, None] == np.arange(len(backgrounds))
        shares = np.hstack([on_needle, on_patch * (1 - cover[line, :, None])]) * light[line, :, None]
        cube[line] = shares.astype(np.float32) @ spectra + noise * random.standard_normal(
            cube.shape[1:], np.float32
        )
    return Pot(cube, cover)


def _needles(
    shape: tuple[int, int], plants: tuple[tuple[float, float], ...], kinds: int, random: np.random.Generator
) -> np.ndarray:
    """On the fine grid, which kind of needle lies on top, from 1."""
    canvas = Image.new("L", (shape[1] * _FINE, shape[0] * _FINE))
    pen, reach = ImageDraw.Draw(canvas), 0.19 * min(shape)

    def heading() -> complex:
        return np.exp(2j * np.pi * random.random())

    for down, across in plants:
        stem = across * shape[1] + 1j * down * shape[0]
        for _ in range(7):
            tip = stem + 0.55 * reach * random.random() ** 0.5 * heading()
            for _ in range(round(0.6 * reach)):
                base, way = stem + (tip - stem) * random.uniform(0.6, 1), heading()
                end, side = (
                    base + reach * random.uniform(0.2, 0.45) * way,
                    1j * way * random.uniform(1, 2) / 2,
                )
                # Pillow fills a polygon's outline too, which adds one fine cell to its width.
                side *= 1 - 0.5 / _FINE / abs(side)
                corners = _FINE * np.array([base - side, base + side, end + side, end - side])
                pen.polygon([(z.real, z.imag) for z in corners], fill=int(random.integers(kinds)) + 1)
    return np.asarray(canvas)


def _patches(shape: tuple[int, int], kinds: int, random: np.random.Generator) -> np.ndarray:
    """Which kind of background each pixel shows, in ragged patches about 12 pixels across."""
    down, across = (np.indices(shape) + 12 * np.array([_smooth(shape, 8, random) for _ in shape])).astype(
        int
    ) // 12
    return random.integers(kinds, size=(down.max() + 1, across.max() + 1))[down, across]


def _smooth(shape: tuple[int, int], size: int, random: np.random.Generator) -> np.ndarray:
    """Values from 0 to 1 that vary over about ``size`` pixels."""
    coarse = random.random((shape[0] // size + 2, shape[1] // size + 2), np.float32)
    return np.asarray(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BILINEAR))
