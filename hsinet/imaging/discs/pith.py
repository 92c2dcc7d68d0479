"""Find the pith of a stem disc: the point that the growth rings circle, and that wood rays and cracks point to.

Points are complex, x + iy. A direction of angle θ is stored as exp(2iθ), so that opposite gradients agree. Rings may
be ellipses: at an offset z from the pith their normal is ``z + oval · conj(z)``, where ``oval`` is complex.
"""

import math
from functools import cache

import numpy as np
from scipy import fft, ndimage

from hsinet.imaging.discs.geometry import downsample, upsample_point

_CELLS = 64  # the vote for the pith is taken on at most this many cells each way
_HARMONICS = (1, 0.85, 0.65, 0.4)  # Fourier weights of a peak about 15° wide round the expected direction
_MIN_GRADIENT = 0.005  # log brightness per pixel; weaker gradients come from the lighting, not the grain
_RAY_WEIGHT = 0.8  # of a vote by a wood ray or crack; a vote by a growth ring has 1
# The ring shapes that are tried: a circle, then 4 slight and 8 strong ellipses in different directions.
_OVALS = (0, *(size * 1j ** (4 * k / count) for size, count in ((0.22, 4), (0.45, 8)) for k in range(count)))


def grain_directions(brightness: np.ndarray) -> np.ndarray:
    """The direction across the wood's grain at each pixel of a (lines, samples) image of log brightness.

    Each value is complex. Its angle is twice that of the local gradient, and its magnitude, from 0 to 1, says how
    clear the direction is.
    """
    x, y = (ndimage.gaussian_filter(brightness, 0.6, order=order) for order in ((0, 1), (1, 0)))
    magnitude = np.hypot(x, y)
    # Strong gradients are scaled to a length near 1, and weak ones to a length near 0.
    gradient = (x + 1j * y) / (magnitude + np.float32(np.quantile(magnitude[::2, ::2], 0.6) + _MIN_GRADIENT))
    return ndimage.gaussian_filter(gradient**2, 1, truncate=2)


def ring_strength(directions: np.ndarray, pith: complex) -> np.ndarray:
    """How well the ``grain_directions`` at each pixel agree with circles round ``pith``.

    The value is near 1 on growth rings, near −1 on radial cracks, and 0 on average in noise.
    """
    y, x = np.ogrid[: directions.shape[0], : directions.shape[1]]
    offset = (x + 1j * y - pith).astype(np.complex64)
    return (directions * offset.conj() ** 2).real / (np.abs(offset) ** 2 + 1e-6)


def find_pith(directions: np.ndarray) -> complex:
    """Locate the pith, as x + iy, from a disc's ``grain_directions``.

    ``directions`` is the complex direction across the grain at each pixel. Every pixel votes for the centres that its
    direction agrees with, as in a Hough transform. The centre with most votes is then refined by fits to smaller and
    smaller neighbourhoods.
    """
    factor = math.ceil(max(directions.shape) / _CELLS)
    unit = directions / (np.abs(directions) + 1e-9)
    fields = [directions]
    for _ in _HARMONICS[1:]:
        fields.append(fields[-1] * unit)
    cells = np.stack([downsample(field, factor) for field in fields])
    spectra = fft.fft2(cells, (2 * _CELLS, 2 * _CELLS))
    votes = np.stack([fft.ifft2((spectra * kernel).sum(0)).real for kernel in _voting_kernels()])
    votes = votes[:, : cells.shape[1], : cells.shape[2]]
    best, row, column = np.unravel_index(votes.argmax(), votes.shape)
    pith = upsample_point(complex(column, row), factor)
    oval = complex(_OVALS[best])
    for share in (0.08, 0.04, 0.02):
        pith, oval = _refine_pith(directions, pith, oval, max(share * min(directions.shape), 4))
    return pith


@cache
def _voting_kernels() -> np.ndarray:
    """The Fourier transforms of the grain directions expected round a pith, with which ``find_pith`` convolves.

    The shape is (ring shapes, harmonics, 2 × cells, 2 × cells). A cell is a block of pixels. Cells near the pith
    have more weight.
    """
    steps = fft.fftfreq(2 * _CELLS, 0.5 / _CELLS).astype(np.float32)
    offset = steps + 1j * steps[:, None]
    normals = offset + np.array(_OVALS, np.complex64)[:, None, None] * offset.conj()
    ring, ray = (
        direction.conj() ** 2 / (np.abs(direction) ** 2 + 1e-9) for direction in (normals, 1j * offset)
    )
    nearness = 1 / (np.abs(offset) + 2)
    ring_harmonic = nearness
    ray_harmonic = _RAY_WEIGHT * nearness
    kernels = []
    for weight in _HARMONICS:
        ring_harmonic = ring_harmonic * ring
        ray_harmonic = ray_harmonic * ray
        kernels.append(weight * (ring_harmonic + ray_harmonic))
    return fft.fft2(np.stack(kernels, 1))


def _refine_pith(
    directions: np.ndarray, pith: complex, oval: complex, width: float
) -> tuple[complex, complex]:
    """Refine the pith's position and the rings' ellipticity ``oval``, and return both.

    Four robust Gauss–Newton steps minimise the angles between the observed grain ``directions`` and the expected
    rings or rays. Pixels are weighted by a Gaussian round the pith, with a standard deviation of ``width`` pixels.
    """
    step = max(1, int(width / 10))
    reach = 2.5 * width
    box = tuple(slice(max(0, int(at - reach)), int(at + reach) + 1, step) for at in (pith.imag, pith.real))
    patch = directions[box]
    y, x = np.indices(patch.shape) * step
    points = (x + box[1].start + 1j * (y + box[0].start)).ravel()
    observed = patch.ravel()
    for _ in range(4):
        offset = points - pith + 1e-6
        normal = offset + oval * offset.conj()
        distance = np.abs(offset)
        prior_weight = (
            np.abs(observed) * np.exp(-0.5 * (distance / width) ** 2) * distance**2 / (distance + width / 3)
        )
        # Each pixel is fitted twice: as part of a ring, and as part of a ray. The four parameters are the real and
        # imaginary parts of the pith and of `oval`.
        normal_derivatives = [
            -1 - oval + 0 * offset,
            1j * (oval - 1) + 0 * offset,
            offset.conj(),
            1j * offset.conj(),
        ]
        ring_jacobian = np.stack(normal_derivatives) / normal
        ray_jacobian = np.array([-1, -1j, 0, 0])[:, None] / offset
        jacobian = np.concatenate([ring_jacobian, ray_jacobian], axis=1).imag
        residual = (
            np.angle(np.concatenate([observed * normal.conj() ** 2, -observed * offset.conj() ** 2])) / 2
        )
        # A pixel whose direction is wrong by much more than 0.25 radians gets almost no weight.
        weight = np.concatenate([prior_weight, _RAY_WEIGHT * prior_weight]) * np.exp(
            -0.5 * (residual / 0.25) ** 2
        )
        damping = (0.02 * weight.sum() + 1e-9) * np.diag([width**-2, width**-2, 1, 1])
        update = np.linalg.solve((jacobian * weight) @ jacobian.T + damping, jacobian @ (weight * residual))
        pith += complex(*update[:2])
        oval += complex(*update[2:])
        oval /= max(1, abs(oval) / 0.6)  # limit the ellipticity to 0.6
    lines, samples = directions.shape
    return complex(np.clip(pith.real, 0, samples - 1), np.clip(pith.imag, 0, lines - 1)), oval
