"""Simulated pots of conifer seedlings, whose true plant mask is known."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

_OVERSAMPLING = 4  # needles are drawn on a finer grid, so a pixel at an edge holds a true mixture
# Where the Scots pine paper's three plants stand, as shares of the lines and samples.
THREE_PLANTS = ((0.25, 0.72), (0.49, 0.26), (0.75, 0.72))


@dataclass
class Pot:
    """A simulated scan of a pot of seedlings, with the true needle cover of each pixel."""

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
    """Simulate a scan of a pot of conifer seedlings, with each pixel's true needle cover.

    The needles are one or two pixels wide, on a patchy background, in uneven light.

    Args:
        needles: (kinds, bands) reflectance spectra, of which each needle takes one.
        backgrounds: (kinds, bands) reflectance spectra, of which each patch of background takes one.
        shape: The scan's (lines, samples).
        plants: Each plant's position, as shares of the lines and of the samples.
        noise: The standard deviation of the noise in every value, in reflectance.
        seed: The seed of the random numbers.
    """
    rng = np.random.default_rng(seed)
    drawn = _draw_needles(shape, plants, len(needles), rng).reshape(
        shape[0], _OVERSAMPLING, shape[1], _OVERSAMPLING
    )
    patches = _draw_patches(shape, len(backgrounds), rng)
    light = 0.95 + 0.1 * _smooth_noise(shape, 200, rng)
    spectra = np.vstack([needles, backgrounds]).astype(np.float32)
    cube = np.empty((*shape, spectra.shape[1]), np.float32)
    cover = (drawn > 0).mean(axis=(1, 3))
    for line in range(shape[0]):
        on_needle = (drawn[line, ..., None] == np.arange(1, len(needles) + 1)).mean(axis=(0, 2))
        on_patch = patches[line, :, None] == np.arange(len(backgrounds))
        shares = np.hstack([on_needle, on_patch * (1 - cover[line, :, None])]) * light[line, :, None]
        line_noise = noise * rng.standard_normal(cube.shape[1:], np.float32)
        cube[line] = shares.astype(np.float32) @ spectra + line_noise
    return Pot(cube, cover)


def _draw_needles(
    shape: tuple[int, int], plants: tuple[tuple[float, float], ...], kinds: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw the plants' needles on the oversampled grid. A cell holds its top needle's kind, from 1, or 0 for none.

    Points are complex numbers: sample + 1j · line.
    """
    canvas = Image.new("L", (shape[1] * _OVERSAMPLING, shape[0] * _OVERSAMPLING))
    pen = ImageDraw.Draw(canvas)
    plant_radius = 0.19 * min(shape)

    def random_direction() -> complex:
        return np.exp(2j * np.pi * rng.random())

    for down, across in plants:
        stem = across * shape[1] + 1j * down * shape[0]
        for _shoot in range(7):
            tip = stem + 0.55 * plant_radius * rng.random() ** 0.5 * random_direction()
            for _needle in range(round(0.6 * plant_radius)):
                base = stem + (tip - stem) * rng.uniform(0.6, 1)
                direction = random_direction()
                end = base + plant_radius * rng.uniform(0.2, 0.45) * direction
                side = 1j * direction * rng.uniform(1, 2) / 2  # half the needle's width, at a right angle
                # Pillow fills a polygon's outline too, which adds one fine cell to its width.
                side *= 1 - 0.5 / _OVERSAMPLING / abs(side)
                corners = _OVERSAMPLING * np.array([base - side, base + side, end + side, end - side])
                pen.polygon([(z.real, z.imag) for z in corners], fill=int(rng.integers(kinds)) + 1)
    return np.asarray(canvas)


def _draw_patches(shape: tuple[int, int], kinds: int, rng: np.random.Generator) -> np.ndarray:
    """(lines, samples) the kind of background at each pixel, in irregular patches about 12 pixels across."""
    distortion = 12 * np.array([_smooth_noise(shape, 8, rng) for _ in shape])
    patch_row, patch_column = (np.indices(shape) + distortion).astype(int) // 12
    return rng.integers(kinds, size=(patch_row.max() + 1, patch_column.max() + 1))[patch_row, patch_column]


def _smooth_noise(shape: tuple[int, int], size: int, rng: np.random.Generator) -> np.ndarray:
    """A random image of this ``shape``, with values from 0 to 1 that change smoothly over about ``size`` pixels."""
    coarse = rng.random((shape[0] // size + 2, shape[1] // size + 2), np.float32)
    return np.asarray(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BILINEAR))
