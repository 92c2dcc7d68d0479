"""Simulated trays of seeds, whose true masks and wells are known."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

_OVERSAMPLING = 3  # seeds are drawn on a finer grid, so a pixel at an edge holds a true mixture


@dataclass
class Tray:
    """A simulated scan of a tray. Its wells are counted from 1, row by row."""

    cube: np.ndarray  # (lines, samples, bands) float32 reflectance
    wells: np.ndarray  # (lines, samples) the well whose seed covers at least half of the pixel, or 0
    protein: np.ndarray  # (rows, columns) in %; NaN where the well is empty


def seed_spectra(wavelengths: np.ndarray, protein: np.ndarray) -> np.ndarray:
    """Invented reflectance spectra (seeds, bands) of brown seeds, with an absorption dip that deepens with protein.

    ``wavelengths`` (bands,) are in nm, and ``protein`` (seeds,) is in %.
    """
    position = (wavelengths - wavelengths[0]) / np.ptp(wavelengths)
    coat = 0.15 + 0.45 / (1 + np.exp((0.3 - position) / 0.12))
    dip = np.exp(-0.5 * ((position - 0.75) / 0.08) ** 2)
    return coat * (1 - 0.012 * protein[:, None] * dip)


def simulate_tray(
    wavelengths: np.ndarray,
    grid: tuple[int, int] = (8, 12),
    *,
    pitch: int = 24,
    margin: float = 0.8,
    background: float | np.ndarray = 0.05,
    seed_colour: float | np.ndarray | None = None,
    empty: float | np.ndarray = 0.1,
    touching: float = 0.05,
    shadow: float = 0.55,
    degrees: float = 0.0,
    noise: float = 0.005,
    seed: int = 0,
) -> Tray:
    """Simulate a scan of a tray with a seed in most wells, under uneven light.

    The seeds are oval and domed, vary in size and brightness, and cast shadows.

    Args:
        wavelengths: (bands,) in nm.
        grid: The rows and columns of wells.
        pitch: Pixels from one well to the next.
        margin: The distance from the outer wells' centres to the scan's edge, in wells.
        background: The tray's reflectance: one value, or (bands,).
        seed_colour: The seeds' reflectance, if it is not to come from :func:`seed_spectra`.
        empty: The share of wells without a seed, or (rows, columns) true for those.
        touching: The share of seeds that roll towards a neighbour, until the two touch.
        shadow: The share of the light that is left in a shadow.
        degrees: How far the tray is turned, clockwise.
        noise: The standard deviation of every value, in reflectance.
        seed: The seed of the random numbers.
    """
    rng = np.random.default_rng(seed)
    filled = ~empty if isinstance(empty, np.ndarray) else rng.random(grid) >= empty
    rows, columns = np.indices(grid)
    centres = pitch * (columns + 1j * rows + rng.normal(0, 0.04, (*grid, 2)) @ [1, 1j])
    # Each seed is an ellipse: its half length, half width and direction.
    size = pitch * rng.uniform(0.85, 1.15, grid)
    ovals = np.dstack([0.34 * size, rng.uniform(0.2, 0.26, grid) * size, rng.uniform(0, np.pi, grid)])
    _roll_together(centres, ovals, filled, touching, rng)

    rotation = np.exp(1j * np.radians(degrees))
    corners = (
        pitch * rotation * np.array([0, grid[1] - 1, 1j * (grid[0] - 1), grid[1] - 1 + 1j * (grid[0] - 1)])
    )
    centres = centres * rotation - complex(corners.real.min(), corners.imag.min()) + margin * pitch * (1 + 1j)
    ovals[..., 2] += np.radians(degrees)
    lines = round(np.ptp(corners.imag) + 2 * margin * pitch)
    samples = round(np.ptp(corners.real) + 2 * margin * pitch)
    well_map, shading = _draw_seeds((lines, samples), centres, ovals, filled)

    protein = np.where(filled, rng.normal(13, 2, grid), np.nan)
    colours = seed_spectra(wavelengths, np.nan_to_num(protein.ravel()))
    if seed_colour is not None:
        colours[:] = seed_colour
    colours *= rng.uniform(0.75, 1.25, (len(colours), 1))
    in_shadow = ndimage.shift(well_map > 0, np.array([0.1, 0.14]) * pitch * _OVERSAMPLING, order=0)
    background_light = 1 - (1 - shadow) * ndimage.uniform_filter(
        in_shadow.astype(np.float32), 2 * _OVERSAMPLING
    )

    y, x = np.ogrid[-1 : 1 : lines * 1j, -1 : 1 : samples * 1j]
    light = 1 + 0.05 * rng.uniform(-1, 1) * y - 0.1 * x**2
    spectra = np.vstack([np.broadcast_to(background, len(wavelengths)), colours]).astype(np.float32)
    brightness = np.where(well_map > 0, shading, background_light)
    cube = noise * rng.standard_normal((lines, samples, len(wavelengths)), np.float32)
    for down, across in np.ndindex(_OVERSAMPLING, _OVERSAMPLING):
        part = np.s_[down::_OVERSAMPLING, across::_OVERSAMPLING]
        cube += (
            spectra[well_map[part]]
            * (brightness[part] * light / _OVERSAMPLING**2).astype(np.float32)[..., None]
        )
    cover = (well_map > 0).reshape(lines, _OVERSAMPLING, samples, _OVERSAMPLING).mean(axis=(1, 3))
    return Tray(
        cube,
        well_map[_OVERSAMPLING // 2 :: _OVERSAMPLING, _OVERSAMPLING // 2 :: _OVERSAMPLING] * (cover >= 0.5),
        protein,
    )


def _roll_together(
    centres: np.ndarray, ovals: np.ndarray, filled: np.ndarray, share: float, rng: np.random.Generator
) -> None:
    """Move some pairs of neighbouring seeds towards each other until they overlap a little.

    ``centres`` changes in place.

    Args:
        centres: (rows, columns) the seeds' centres in pixels, as sample + 1j · line.
        ovals: (rows, columns, 3) each seed's half length, half width and direction.
        filled: (rows, columns) which wells have a seed.
        share: About this share of the seeds is moved.
        rng: The random generator.
    """
    is_unmoved = filled.copy()
    for row, column in np.argwhere(rng.random(filled.shape) < share / 2):
        other = (row + 1, column) if rng.random() < 0.5 else (row, column + 1)
        if (
            other[0] == len(is_unmoved)
            or other[1] == is_unmoved.shape[1]
            or not (is_unmoved[row, column] and is_unmoved[other])
        ):
            continue
        step = centres[other] - centres[row, column]
        touching_distance = 0.0
        for long, short, direction in (ovals[row, column], ovals[other]):
            angle = np.angle(step) - direction
            touching_distance += 1 / np.hypot(np.cos(angle) / long, np.sin(angle) / short)
        move = step * (1 - 0.95 * touching_distance / abs(step)) / 2
        centres[row, column] += move
        centres[other] -= move
        is_unmoved[row, column] = is_unmoved[other] = False


def _draw_seeds(
    shape: tuple[int, int], centres: np.ndarray, ovals: np.ndarray, filled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the seeds as ellipses on the oversampled grid of a scan with this ``shape`` (lines, samples).

    Returns two images: the well number of the seed at each cell (0 for none), and its shading, from 0.7 at the edge to
    1. For each well, ``centres`` has the seed's centre in pixels, as sample + 1j · line. ``ovals`` has its half length,
    half width and direction, and ``filled`` says whether the well has a seed.
    """
    well_map = np.zeros((shape[0] * _OVERSAMPLING, shape[1] * _OVERSAMPLING), np.int32)
    dome = np.zeros(well_map.shape, np.float32)
    for well in np.flatnonzero(filled):
        centre = _OVERSAMPLING * centres.flat[well]
        long, short, direction = ovals.reshape(-1, 3)[well] * [_OVERSAMPLING, _OVERSAMPLING, 1]
        box = tuple(
            slice(max(0, int(middle - long)), min(side, int(middle + long) + 2))
            for middle, side in zip((centre.imag, centre.real), well_map.shape, strict=True)
        )
        y, x = np.ogrid[box]
        offset = (x + 1j * y - centre) * np.exp(-1j * direction)
        shading = 1 - 0.3 * ((offset.real / long) ** 2 + (offset.imag / short) ** 2)
        on_top = shading > np.maximum(dome[box], 0.7)
        well_map[box][on_top] = well + 1
        dome[box][on_top] = shading[on_top]
    return well_map, dome
