"""Simulated trays of seeds, whose true masks and wells are known."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

_FINE = 3  # seeds are drawn on a finer grid, so a pixel at an edge holds a true mixture


@dataclass
class Tray:
    """A simulated scan of a tray. Its wells are counted from 1, row by row."""

    cube: np.ndarray  # (lines, samples, bands) float32 reflectance
    wells: np.ndarray  # (lines, samples) the well whose seed covers at least half of the pixel, or 0
    protein: np.ndarray  # (rows, columns) in %; NaN where the well is empty


def seed_spectra(wavelengths: np.ndarray, protein: np.ndarray) -> np.ndarray:
    """(seeds, bands) reflectance of brown seeds, with a dip that deepens with (seeds,) protein in %."""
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
    """Oval, domed seeds of varied size and brightness that cast shadows, under uneven light.

    Args:
        wavelengths: (bands,) in nm.
        grid: The rows and columns of wells.
        pitch: Pixels from one well to the next.
        margin: From the outer wells' centres to the scan's edge, in wells.
        background: The tray's reflectance: one value, or (bands,).
        seed_colour: The seeds' reflectance, if they are not to have ``seed_spectra``.
        empty: The share of wells without a seed, or (rows, columns) true for those.
        touching: The share of seeds that roll towards a neighbour, until the two touch.
        shadow: The share of the light that is left in a shadow.
        degrees: How far the tray is turned, clockwise.
        noise: The standard deviation of every value, in reflectance.
        seed: Of the random numbers.
    """
    random = np.random.default_rng(seed)
    filled = ~empty if isinstance(empty, np.ndarray) else random.random(grid) >= empty
    rows, columns = np.indices(grid)
    centres = pitch * (columns + 1j * rows + random.normal(0, 0.04, (*grid, 2)) @ [1, 1j])
    # Each seed is an ellipse: its half length, half width and direction.
    size = pitch * random.uniform(0.85, 1.15, grid)
    ovals = np.dstack([0.34 * size, random.uniform(0.2, 0.26, grid) * size, random.uniform(0, np.pi, grid)])
    _roll_together(centres, ovals, filled, touching, random)

    turn = np.exp(1j * np.radians(degrees))
    corners = pitch * turn * np.array([0, grid[1] - 1, 1j * (grid[0] - 1), grid[1] - 1 + 1j * (grid[0] - 1)])
    centres = centres * turn - complex(corners.real.min(), corners.imag.min()) + margin * pitch * (1 + 1j)
    ovals[..., 2] += np.radians(degrees)
    lines = round(np.ptp(corners.imag) + 2 * margin * pitch)
    samples = round(np.ptp(corners.real) + 2 * margin * pitch)
    owner, dome = _draw_seeds((lines, samples), centres, ovals, filled)

    protein = np.where(filled, random.normal(13, 2, grid), np.nan)
    colours = seed_spectra(wavelengths, np.nan_to_num(protein.ravel()))
    if seed_colour is not None:
        colours[:] = seed_colour
    colours *= random.uniform(0.75, 1.25, (len(colours), 1))
    cast = ndimage.shift(owner > 0, np.array([0.1, 0.14]) * pitch * _FINE, order=0)
    lit = 1 - (1 - shadow) * ndimage.uniform_filter(cast.astype(np.float32), 2 * _FINE)

    y, x = np.ogrid[-1 : 1 : lines * 1j, -1 : 1 : samples * 1j]
    light = 1 + 0.05 * random.uniform(-1, 1) * y - 0.1 * x**2
    spectra = np.vstack([np.broadcast_to(background, len(wavelengths)), colours]).astype(np.float32)
    brightness = np.where(owner > 0, dome, lit)
    cube = noise * random.standard_normal((lines, samples, len(wavelengths)), np.float32)
    for down, across in np.ndindex(_FINE, _FINE):
        part = np.s_[down::_FINE, across::_FINE]
        cube += spectra[owner[part]] * (brightness[part] * light / _FINE**2).astype(np.float32)[..., None]
    cover = (owner > 0).reshape(lines, _FINE, samples, _FINE).mean(axis=(1, 3))
    return Tray(cube, owner[_FINE // 2 :: _FINE, _FINE // 2 :: _FINE] * (cover >= 0.5), protein)


def _roll_together(
    centres: np.ndarray, ovals: np.ndarray, filled: np.ndarray, share: float, random: np.random.Generator
) -> None:
    """Move some pairs of neighbours towards each other, in place, until they overlap a little."""
    free = filled.copy()
    for row, column in np.argwhere(random.random(filled.shape) < share / 2):
        other = (row + 1, column) if random.random() < 0.5 else (row, column + 1)
        if other[0] == len(free) or other[1] == free.shape[1] or not (free[row, column] and free[other]):
            continue
        step = centres[other] - centres[row, column]
        reach = 0.0
        for long, short, direction in (ovals[row, column], ovals[other]):
            angle = np.angle(step) - direction
            reach += 1 / np.hypot(np.cos(angle) / long, np.sin(angle) / short)
        move = step * (1 - 0.95 * reach / abs(step)) / 2
        centres[row, column] += move
        centres[other] -= move
        free[row, column] = free[other] = False


def _draw_seeds(
    shape: tuple[int, int], centres: np.ndarray, ovals: np.ndarray, filled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """On the fine grid, the well of the seed that lies there, and that seed's shading from 0.7 to 1."""
    owner = np.zeros((shape[0] * _FINE, shape[1] * _FINE), np.int32)
    dome = np.zeros(owner.shape, np.float32)
    for well in np.flatnonzero(filled):
        centre = _FINE * centres.flat[well]
        long, short, direction = ovals.reshape(-1, 3)[well] * [_FINE, _FINE, 1]
        box = tuple(
            slice(max(0, int(middle - long)), min(side, int(middle + long) + 2))
            for middle, side in zip((centre.imag, centre.real), owner.shape, strict=True)
        )
        y, x = np.ogrid[box]
        offset = (x + 1j * y - centre) * np.exp(-1j * direction)
        shading = 1 - 0.3 * ((offset.real / long) ** 2 + (offset.imag / short) ** 2)
        on_top = shading > np.maximum(dome[box], 0.7)
        owner[box][on_top] = well + 1
        dome[box][on_top] = shading[on_top]
    return owner, dome
