"""The pith, as the point that the rings circle and that rays and cracks leave.

Points are complex, x + iy. A direction of angle θ is held as exp(2iθ), so that opposite gradients agree. Rings
may be ellipses: at an offset z from the pith their normal is ``z + oval · conj(z)``.
"""

import math
from functools import cache

import numpy as np
from scipy import fft, ndimage

from hsinet.imaging.discs.geometry import enlarged, shrink

_CELLS = 64  # the vote is taken on at most this many cells each way
_HARMONICS = (1, 0.85, 0.65, 0.4)  # a peak some 15° wide round the expected direction
_FAINTEST = 0.005  # a slope of log brightness per pixel; gentler ones are the light, not the grain
_RAYS = 0.8  # a vote along a ray, against 1 for a vote along a ring
_OVALS = (0, *(size * 1j ** (4 * k / count) for size, count in ((0.22, 4), (0.45, 8)) for k in range(count)))


def grain(brightness: np.ndarray) -> np.ndarray:
    """The direction across the grain of a (lines, samples) log image. Its size, 0 to 1, is how clear it is."""
    x, y = (ndimage.gaussian_filter(brightness, 0.6, order=order) for order in ((0, 1), (1, 0)))
    size = np.hypot(x, y)
    slope = (x + 1j * y) / (size + np.float32(np.quantile(size[::2, ::2], 0.6) + _FAINTEST))
    return ndimage.gaussian_filter(slope**2, 1, truncate=2)


def ring_strength(directions: np.ndarray, pith: complex) -> np.ndarray:
    """From −1 to 1: positive where the grain circles the pith, and zero on average in noise."""
    y, x = np.ogrid[: directions.shape[0], : directions.shape[1]]
    offset = (x + 1j * y - pith).astype(np.complex64)
    return (directions * offset.conj() ** 2).real / (np.abs(offset) ** 2 + 1e-6)


def find_pith(directions: np.ndarray) -> complex:
    """A vote over the whole image, then a fit to ever fewer of the innermost rings."""
    factor = math.ceil(max(directions.shape) / _CELLS)
    unit = directions / (np.abs(directions) + 1e-9)
    fields = [directions]
    for _ in _HARMONICS[1:]:
        fields.append(fields[-1] * unit)
    cells = np.stack([shrink(field, factor) for field in fields])
    spectra = fft.fft2(cells, (2 * _CELLS, 2 * _CELLS))
    votes = np.stack([fft.ifft2((spectra * kernel).sum(0)).real for kernel in _kernels()])
    votes = votes[:, : cells.shape[1], : cells.shape[2]]
    best, row, column = np.unravel_index(votes.argmax(), votes.shape)
    pith, oval = enlarged(complex(column, row), factor), complex(_OVALS[best])
    for share in (0.08, 0.04, 0.02):
        pith, oval = _fit(directions, pith, oval, max(share * min(directions.shape), 4))
    return pith


@cache
def _kernels() -> np.ndarray:
    """(ovals, harmonics, 2 cells, 2 cells) transforms of the expected directions; near cells count more."""
    steps = fft.fftfreq(2 * _CELLS, 0.5 / _CELLS).astype(np.float32)
    offset = steps + 1j * steps[:, None]
    normals = offset + np.array(_OVALS, np.complex64)[:, None, None] * offset.conj()
    ring, ray = (
        direction.conj() ** 2 / (np.abs(direction) ** 2 + 1e-9) for direction in (normals, 1j * offset)
    )
    nearness = 1 / (np.abs(offset) + 2)
    rings, rays, kernels = nearness, _RAYS * nearness, []
    for weight in _HARMONICS:
        rings, rays = rings * ring, rays * ray
        kernels.append(weight * (rings + rays))
    return fft.fft2(np.stack(kernels, 1))


def _fit(directions: np.ndarray, pith: complex, oval: complex, width: float) -> tuple[complex, complex]:
    """Robust Gauss–Newton steps on the angles between the grain and the rings or rays within ``width``."""
    step = max(1, int(width / 10))
    centre, reach = (pith.imag, pith.real), 2.5 * width
    box = tuple(slice(max(0, int(at - reach)), int(at + reach) + 1, step) for at in centre)
    patch = directions[box]
    y, x = np.indices(patch.shape) * step
    points, seen = (x + box[1].start + 1j * (y + box[0].start)).ravel(), patch.ravel()
    for _ in range(4):
        offset = points - pith + 1e-6
        normal = offset + oval * offset.conj()
        distance = np.abs(offset)
        trust = np.abs(seen) * np.exp(-0.5 * (distance / width) ** 2) * distance**2 / (distance + width / 3)
        turns = [
            np.stack(
                [-1 - oval + 0 * offset, 1j * (oval - 1) + 0 * offset, offset.conj(), 1j * offset.conj()]
            )
            / normal,
            np.array([-1, -1j, 0, 0])[:, None] / offset,
        ]
        slopes = np.concatenate(turns, axis=1).imag
        miss = np.angle(np.concatenate([seen * normal.conj() ** 2, -seen * offset.conj() ** 2])) / 2
        weight = np.concatenate([trust, _RAYS * trust]) * np.exp(-0.5 * (miss / 0.25) ** 2)
        damping = (0.02 * weight.sum() + 1e-9) * np.diag([width**-2, width**-2, 1, 1])
        move = np.linalg.solve((slopes * weight) @ slopes.T + damping, slopes @ (weight * miss))
        pith, oval = pith + complex(*move[:2]), oval + complex(*move[2:])
        oval /= max(1, abs(oval) / 0.6)
    lines, samples = directions.shape
    return complex(np.clip(pith.real, 0, samples - 1), np.clip(pith.imag, 0, lines - 1)), oval
