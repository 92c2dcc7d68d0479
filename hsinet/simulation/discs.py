"""Simulated scans of stem discs, whose pith and heartwood boundary are known."""

from dataclasses import dataclass

import numpy as np

_OUTLINE_POINTS = 720


@dataclass(frozen=True, eq=False)
class SimulatedDisc:
    """A simulated scan of a stem disc, with its true geometry. Points are (x, y) = (column, row) in pixels."""

    cube: np.ndarray  # (lines, samples, bands) float32
    pith: np.ndarray  # (2,)
    heartwood: np.ndarray  # (points, 2) closed outline
    outer: np.ndarray  # (points, 2) closed outline of the xylem, under the bark
    defects: np.ndarray  # (lines, samples), true where a crack, label or mould covers most of the pixel


def wood_spectra(wavelengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invented reflectance spectra (bands,) of heartwood and of sapwood, at ``wavelengths`` from 400 to 2500 nm."""

    def band(centre: float, width: float) -> np.ndarray:
        """A Gaussian absorption peak of height 1 over the wavelengths. ``centre`` and ``width`` are in nm."""
        return np.exp(-0.5 * ((np.asarray(wavelengths) - centre) / width) ** 2)

    absorbance = 0.3 + 1.2 * band(380, 150) + 0.1 * band(1200, 40) + 0.4 * band(1460, 60)
    absorbance += 0.5 * band(1930, 60) + 0.6 * band(2300, 250)
    extractives = 0.06 + 0.3 * band(500, 90) + 0.12 * band(1710, 45) - 0.06 * band(1930, 60)
    return np.exp(-absorbance - extractives), np.exp(-absorbance)


def simulate_disc(
    size: int | tuple[int, int],
    wavelengths: np.ndarray,
    heartwood: np.ndarray,
    sapwood: np.ndarray,
    seed: int = 0,
) -> SimulatedDisc:
    """Simulate a scan of a stem disc, with its true pith and outlines.

    The disc is lobed, and has an off-centre pith, rings, bark, cracks, a label, mould and uneven light.

    Args:
        size: The scan's (lines, samples), or one number for a square.
        wavelengths: (bands,) in nm.
        heartwood, sapwood: (bands,) the mean reflectance of the sound wood, apart from the light's scale. Give one
            spectrum twice for a disc without heartwood.
        seed: The seed of the random numbers.
    """
    rng = np.random.default_rng(seed)
    lines, samples = (size, size) if isinstance(size, int) else size
    radius = min(lines, samples) * rng.uniform(0.3, 0.37)
    centre = complex(samples - 1, lines - 1) / 2 + 0.03 * radius * complex(*rng.normal(size=2))
    pith_offset = radius * rng.uniform(0.03, 0.25) * _random_direction(rng)
    pith = centre + pith_offset

    # Points are complex numbers, x + 1j · y. An outline is its distance from the pith at each angle.
    angles = np.linspace(-np.pi, np.pi, _OUTLINE_POINTS, endpoint=False)
    rays = np.exp(1j * angles)
    shift_along_ray = pith_offset / rays
    outer = (np.sqrt(radius**2 - shift_along_ray.imag**2) - shift_along_ray.real) * (
        1 + _random_lobes(rng, angles, 0.05, 7)
    )
    bark = outer + radius * rng.uniform(0.04, 0.13) * (1 + _random_lobes(rng, angles, 0.5, 24))
    inner = outer * rng.uniform(0.3, 0.72) * (1 + _random_lobes(rng, angles, 0.09, 9))

    y, x = np.ogrid[:lines, :samples]
    from_pith = x + 1j * y - pith
    distance = np.abs(from_pith)
    angle = np.angle(from_pith)
    to_inner, to_outer, to_bark = (
        np.interp(angle, angles, radii, period=2 * np.pi) for radii in (inner, outer, bark)
    )
    in_heart = _edge_coverage(to_inner - distance)
    in_wood = _edge_coverage(to_outer - distance)
    in_bark = _edge_coverage(to_bark - distance)

    # Rings are round at the pith and take on the stem's shape further out.
    depth = distance / (outer.mean() + (to_outer - outer.mean()) * np.minimum(distance / to_outer, 1) ** 0.5)
    latewood = _ring_pattern(rng, depth, radius) * in_wood
    grain = 1 - rng.uniform(0.08, 0.3) * latewood - 0.3 * _edge_coverage(0.015 * radius - distance)
    rough = 1 + 0.15 * rng.standard_normal(distance.shape)
    # Each pixel is a mixture of heartwood, sapwood, the latewood's tint, bark and background, and then of the defects.
    shares = [
        in_heart * grain,
        (in_wood - in_heart) * grain,
        latewood,
        (in_bark - in_wood) * rough,
        1 - in_bark,
    ]
    brightness = float(np.mean(sapwood))
    spectra = [
        heartwood,
        sapwood,
        sapwood * (_random_tint(rng, wavelengths, 0.03) - 1),
        sapwood * rng.uniform(0.25, 0.65) * _random_tint(rng, wavelengths, 0.2),
        brightness * rng.choice([0.04, 0.1, 0.25, 1.6]) * _random_tint(rng, wavelengths, 0.05),
    ]
    defects = np.zeros(distance.shape, bool)
    for cover, spectrum in (
        (
            _mould_coverage(rng, from_pith, radius) * in_wood,
            sapwood * 0.55 * _random_tint(rng, wavelengths, 0.25),
        ),
        (_crack_coverage(rng, from_pith, radius) * in_bark, sapwood * 0.12),
        (
            _label_coverage(rng, from_pith + pith_offset, radius),
            np.full(len(wavelengths), 1.25 * np.max(sapwood)),
        ),
    ):
        shares = [*(share * (1 - cover) for share in shares), cover]
        spectra.append(spectrum)
        defects |= cover > 0.5

    from_centre = (from_pith + pith_offset) / radius
    light = (
        1
        + rng.uniform(0.05, 0.2) * (from_centre * _random_direction(rng)).real
        - 0.04 * (np.abs(from_centre) ** 2 - 0.5)
    )
    mixture = (np.stack(shares, -1) * np.maximum(light, 0.2)[..., None]).astype(np.float32)
    cube = rng.standard_normal((lines, samples, len(wavelengths)), np.float32)
    cube *= 0.015 * brightness
    cube += mixture @ np.array(spectra, np.float32)
    points = [np.column_stack([z.real, z.imag]) for z in (pith, pith + inner * rays, pith + outer * rays)]
    return SimulatedDisc(cube, points[0][0], points[1], points[2], defects)


def _edge_coverage(inside_by: np.ndarray) -> np.ndarray:
    """The share of each pixel that lies inside an edge.

    ``inside_by`` is the distance in pixels from the edge to the pixel's centre, and is negative outside.
    """
    return np.clip(inside_by + 0.5, 0, 1)


def _random_direction(rng: np.random.Generator) -> complex:
    """A random direction in the plane, as a complex number of length 1."""
    return complex(np.exp(2j * np.pi * rng.random()))


def _random_lobes(rng: np.random.Generator, angles: np.ndarray, size: float, max_lobes: int) -> np.ndarray:
    """A random, smooth relative change of a radius at each of the ``angles``, which makes a circle lobed.

    It is a sum of waves with 2 to ``max_lobes`` lobes, whose amplitudes are about ``size`` over their number of
    lobes.
    """
    counts = np.arange(2, max_lobes + 1)[:, None]
    phases = rng.uniform(0, 2 * np.pi, counts.shape)
    return (size * rng.uniform(0, 2, counts.shape) / counts * np.cos(counts * angles + phases)).sum(0)


def _random_tint(rng: np.random.Generator, wavelengths: np.ndarray, size: float) -> np.ndarray:
    """A smooth random factor near 1 for each band, which changes a spectrum's colour by about ``size``."""
    position = np.pi * (wavelengths - np.min(wavelengths)) / (np.ptp(wavelengths) or 1)
    return np.exp(size * rng.normal(0, 0.6, 3) @ np.cos(np.outer([1, 2, 3], position)))


def _ring_pattern(rng: np.random.Generator, depth: np.ndarray, radius: float) -> np.ndarray:
    """The darkness of annual rings at each pixel, with a mean of about 0.

    ``depth`` is 0 at the pith and 1 at the bark, and ``radius`` is in pixels. Rings darken slowly, end sharply and get
    narrower outwards. No ring is narrower than about 3 pixels.
    """
    count = max(2, min(int(rng.integers(8, 26)), int(radius / 4)))
    widths = rng.uniform(0.7, 1.3, count) * np.linspace(1.3, 0.7, count)
    year = 2 * np.pi * np.interp(depth, np.append(0, widths.cumsum()) / widths.sum(), np.arange(count + 1))
    return -0.4 * np.sin(year + 0.5) - 0.15 * np.sin(2 * year)


def _crack_coverage(rng: np.random.Generator, position: np.ndarray, radius: float) -> np.ndarray:
    """The share of each pixel that one to three random radial cracks cover, in a disc of this ``radius``.

    ``position`` holds each pixel's position from the pith, as x + 1j · y.
    """
    cover = np.zeros(position.shape)
    for _ in range(rng.integers(1, 4)):
        along = position * _random_direction(rng) / radius
        opening = np.clip(along.real - rng.uniform(0.05, 0.6), 0, None) * rng.uniform(0.015, 0.04) * radius
        aside = radius * np.abs(along.imag - 0.015 * np.sin(7 * along.real))
        cover = np.maximum(cover, _edge_coverage(opening - aside) * np.minimum(2 * opening, 1))
    return cover


def _label_coverage(rng: np.random.Generator, position: np.ndarray, radius: float) -> np.ndarray:
    """The share of each pixel that a randomly placed rectangular label covers, in a disc of this ``radius``.

    ``position`` holds each pixel's position from the disc's centre, as x + 1j · y.
    """
    local = (position - radius * rng.uniform(0.3, 0.7) * _random_direction(rng)) * _random_direction(rng)
    return _edge_coverage(0.16 * radius - np.abs(local.real)) * _edge_coverage(
        0.09 * radius - np.abs(local.imag)
    )


def _mould_coverage(rng: np.random.Generator, position: np.ndarray, radius: float) -> np.ndarray:
    """The share of each pixel that one to three random oval patches of mould cover, in a disc of this ``radius``.

    ``position`` holds each pixel's position from the pith, as x + 1j · y.
    """
    cover = np.zeros(position.shape)
    for _ in range(rng.integers(1, 4)):
        local = (position / radius - rng.uniform(0.4, 0.95) * _random_direction(rng)) * _random_direction(rng)
        relative_distance = np.hypot(local.real, 1.5 * local.imag) / rng.uniform(0.07, 0.18)
        cover = np.maximum(cover, 0.9 * np.clip(3 * (1.1 - relative_distance), 0, 1))
    return cover
