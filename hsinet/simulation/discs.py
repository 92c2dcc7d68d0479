"""Stem discs with a known pith and known boundaries, for tests, benchmarks and the demo."""

from dataclasses import dataclass

import numpy as np

_OUTLINE_POINTS = 720


@dataclass(frozen=True, eq=False)
class SimulatedDisc:
    """A scan and its truth. Points are (x, y) = (column, row) in pixels."""

    cube: np.ndarray  # (lines, samples, bands) float32
    pith: np.ndarray  # (2,)
    heartwood: np.ndarray  # (points, 2) closed outline
    outer: np.ndarray  # (points, 2) closed outline of the xylem, under the bark
    defects: np.ndarray  # (lines, samples), true where a crack, label or mould covers most of the pixel


def wood_spectra(wavelengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Made-up reflectances of heartwood and sapwood, (bands,) each, for 400 to 2500 nm."""

    def band(centre: float, width: float) -> np.ndarray:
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
    """A lobed disc with an off-centre pith, rings, bark, cracks, a label, mould, uneven light and noise.

    ``size`` is (lines, samples). ``heartwood`` and ``sapwood`` are (bands,) spectra, which the sound wood keeps
    on average, up to the light's scale. Give one spectrum twice for a disc without heartwood.
    """
    rng = np.random.default_rng(seed)
    lines, samples = (size, size) if isinstance(size, int) else size
    radius = min(lines, samples) * rng.uniform(0.3, 0.37)
    centre = complex(samples - 1, lines - 1) / 2 + 0.03 * radius * complex(*rng.normal(size=2))
    shift = radius * rng.uniform(0.03, 0.25) * _turn(rng)
    pith = centre + shift

    angles = np.linspace(-np.pi, np.pi, _OUTLINE_POINTS, endpoint=False)
    rays = np.exp(1j * angles)
    seen = shift / rays
    outer = (np.sqrt(radius**2 - seen.imag**2) - seen.real) * (1 + _lobes(rng, angles, 0.05, 7))
    bark = outer + radius * rng.uniform(0.04, 0.13) * (1 + _lobes(rng, angles, 0.5, 24))
    inner = outer * rng.uniform(0.3, 0.72) * (1 + _lobes(rng, angles, 0.09, 9))

    y, x = np.ogrid[:lines, :samples]
    place = x + 1j * y - pith
    r, angle = np.abs(place), np.angle(place)
    to_inner, to_outer, to_bark = (
        np.interp(angle, angles, radii, period=2 * np.pi) for radii in (inner, outer, bark)
    )
    in_heart, in_wood, in_bark = _cover(to_inner - r), _cover(to_outer - r), _cover(to_bark - r)

    # Rings are round at the pith and take on the stem's shape further out.
    depth = r / (outer.mean() + (to_outer - outer.mean()) * np.minimum(r / to_outer, 1) ** 0.5)
    latewood = _latewood(rng, depth, radius) * in_wood
    grain = 1 - rng.uniform(0.08, 0.3) * latewood - 0.3 * _cover(0.015 * radius - r)
    rough = 1 + 0.15 * rng.standard_normal(r.shape)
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
        sapwood * (_tint(rng, wavelengths, 0.03) - 1),
        sapwood * rng.uniform(0.25, 0.65) * _tint(rng, wavelengths, 0.2),
        brightness * rng.choice([0.04, 0.1, 0.25, 1.6]) * _tint(rng, wavelengths, 0.05),
    ]
    defects = np.zeros(r.shape, bool)
    for cover, spectrum in (
        (_mould(rng, place, radius) * in_wood, sapwood * 0.55 * _tint(rng, wavelengths, 0.25)),
        (_cracks(rng, place, radius) * in_bark, sapwood * 0.12),
        (_label(rng, place + shift, radius), np.full(len(wavelengths), 1.25 * np.max(sapwood))),
    ):
        shares = [*(share * (1 - cover) for share in shares), cover]
        spectra.append(spectrum)
        defects |= cover > 0.5

    across = (place + shift) / radius
    light = 1 + rng.uniform(0.05, 0.2) * (across * _turn(rng)).real - 0.04 * (np.abs(across) ** 2 - 0.5)
    mixture = (np.stack(shares, -1) * np.maximum(light, 0.2)[..., None]).astype(np.float32)
    cube = rng.standard_normal((lines, samples, len(wavelengths)), np.float32)
    cube *= 0.015 * brightness
    cube += mixture @ np.array(spectra, np.float32)
    points = [np.column_stack([z.real, z.imag]) for z in (pith, pith + inner * rays, pith + outer * rays)]
    return SimulatedDisc(cube, points[0][0], points[1], points[2], defects)


def _cover(inside_by: np.ndarray) -> np.ndarray:
    """The share of a pixel on the inner side of an edge, from its centre's distance inside it."""
    return np.clip(inside_by + 0.5, 0, 1)


def _turn(rng: np.random.Generator) -> complex:
    return complex(np.exp(2j * np.pi * rng.random()))


def _lobes(rng: np.random.Generator, angles: np.ndarray, size: float, most: int) -> np.ndarray:
    counts = np.arange(2, most + 1)[:, None]
    phases = rng.uniform(0, 2 * np.pi, counts.shape)
    return (size * rng.uniform(0, 2, counts.shape) / counts * np.cos(counts * angles + phases)).sum(0)


def _tint(rng: np.random.Generator, wavelengths: np.ndarray, size: float) -> np.ndarray:
    """A smooth random factor near 1 for each band."""
    position = np.pi * (wavelengths - np.min(wavelengths)) / (np.ptp(wavelengths) or 1)
    return np.exp(size * rng.normal(0, 0.6, 3) @ np.cos(np.outer([1, 2, 3], position)))


def _latewood(rng: np.random.Generator, depth: np.ndarray, radius: float) -> np.ndarray:
    """Rings that darken slowly, end sharply and narrow outwards, with mean 0. None is under about 3 px."""
    count = max(2, min(int(rng.integers(8, 26)), int(radius / 4)))
    widths = rng.uniform(0.7, 1.3, count) * np.linspace(1.3, 0.7, count)
    year = 2 * np.pi * np.interp(depth, np.append(0, widths.cumsum()) / widths.sum(), np.arange(count + 1))
    return -0.4 * np.sin(year + 0.5) - 0.15 * np.sin(2 * year)


def _cracks(rng: np.random.Generator, place: np.ndarray, radius: float) -> np.ndarray:
    cover = np.zeros(place.shape)
    for _ in range(rng.integers(1, 4)):
        along = place * _turn(rng) / radius
        opening = np.clip(along.real - rng.uniform(0.05, 0.6), 0, None) * rng.uniform(0.015, 0.04) * radius
        aside = radius * np.abs(along.imag - 0.015 * np.sin(7 * along.real))
        cover = np.maximum(cover, _cover(opening - aside) * np.minimum(2 * opening, 1))
    return cover


def _label(rng: np.random.Generator, place: np.ndarray, radius: float) -> np.ndarray:
    local = (place - radius * rng.uniform(0.3, 0.7) * _turn(rng)) * _turn(rng)
    return _cover(0.16 * radius - np.abs(local.real)) * _cover(0.09 * radius - np.abs(local.imag))


def _mould(rng: np.random.Generator, place: np.ndarray, radius: float) -> np.ndarray:
    cover = np.zeros(place.shape)
    for _ in range(rng.integers(1, 4)):
        local = (place / radius - rng.uniform(0.4, 0.95) * _turn(rng)) * _turn(rng)
        reach = np.hypot(local.real, 1.5 * local.imag) / rng.uniform(0.07, 0.18)
        cover = np.maximum(cover, 0.9 * np.clip(3 * (1.1 - reach), 0, 1))
    return cover
