"""The colour of wood, as a brightness and a hue, and the defects that differ from it."""

import math

import numpy as np
from scipy import ndimage

from hsinet.imaging.discs.geometry import enlarged, grown, shrink
from hsinet.imaging.foreground import fit_light

_FLOOR = 0.1  # of the wood's level, added before the logarithm so that noise in the dark stays small
_LEAST_TISSUE = 500  # pixels, that tell how much a tissue varies
_ZONES = 10  # of equal area, from the pith outwards


def log_brightness(image: np.ndarray) -> np.ndarray:
    """(lines, samples) from (lines, samples, bands), before anything is known about the wood."""
    total = np.maximum(image @ np.ones(image.shape[2], np.float32), 0)
    return np.log(total + np.float32(_FLOOR * np.quantile(total[::2, ::2], 0.9) + 1e-30))


def wood_colours(image: np.ndarray, pith: complex) -> np.ndarray:
    """(lines, samples, bands) float32: channel 0 is log brightness, and the others span the hue.

    The wood round the pith is 0 in all of them, so the lamp's spectrum and the detector's gain drop out. A
    distance between hues is the root mean square difference of the log spectra, brightness aside.
    """
    reach, row, column = max(2, min(image.shape[:2]) // 8), round(pith.imag), round(pith.real)
    near = image[max(0, row - reach) : row + reach, max(0, column - reach) : column + reach]
    step = 1 + reach // 16
    median = np.median(near[::step, ::step], axis=(0, 1))
    median = np.maximum(median, 0.05 * median.max() + 1e-30)
    logs = np.log(np.maximum(image / median, 0) + np.float32(_FLOOR))
    count = len(median)
    cosines = np.cos(np.pi * np.outer(np.arange(count) + 0.5, np.arange(count)) / count) / count
    cosines[:, 1:] *= np.sqrt(2)
    return logs @ cosines.astype(np.float32)


def wood_floor(channels: int) -> np.ndarray:
    """The least that sound wood is taken to vary by, in each channel."""
    return np.array([0.04, *[0.01] * (channels - 1)])


def whitening(deviations: np.ndarray, floor: np.ndarray | float) -> np.ndarray:
    """A matrix that turns (samples, channels) deviations into independent units of their usual size.

    The furthest samples are set aside, three times over. No channel's unit is smaller than its ``floor``.
    """
    least = np.diag(np.broadcast_to(floor, deviations.shape[1]) ** 2)
    covariance = np.diag((1.48 * np.median(np.abs(deviations), axis=0)) ** 2)
    for _ in range(3):
        matrix = np.linalg.inv(np.linalg.cholesky(covariance + least)).T
        distance = ((deviations @ matrix) ** 2).sum(1)
        usual = deviations[distance <= np.median(distance) * (1 + 5 / np.sqrt(len(least)))]
        covariance = usual.T @ usual / len(usual)
    return np.linalg.inv(np.linalg.cholesky(covariance + least)).T.astype(np.float32)


def find_defects(
    colours: np.ndarray, rings: np.ndarray, pith: complex, wood: np.ndarray, heart: np.ndarray, limit: float
) -> np.ndarray:
    """(lines, samples), true where a pixel of ``wood`` is over ``limit`` deviations from sound wood.

    Pixels are judged singly, which finds cracks, and then over about a ring's width, which finds faint stains.
    Each is compared with its own tissue, and a stain also with the wood of the same age, since the core of a tissue
    may be darker than its edge. A pixel of one tissue that looks like the other is sound.
    """
    sap = wood & ~heart
    levels = [np.median(_sample(colours, side if side.any() else wood), axis=0) for side in (heart, sap)]
    gap = levels[0] - levels[1]
    residual = colours - levels[1]
    residual[heart] -= gap
    residual[..., 0] -= fit_light(residual[..., 0], wood, wood_floor(1)[0])
    core = ndimage.binary_erosion(wood)
    oddness = _oddness(residual, core, heart, gap)
    defects = oddness > limit * _leniency(oddness, rings, pith, core)

    factor = round(math.sqrt(wood.sum()) / 70)
    if factor > 1:
        patches, _ = ndimage.label(defects, np.ones((3, 3)))
        speck = np.bincount(patches.ravel())[patches] < factor**2  # a pore, or sawdust
        defects &= ~speck | (oddness > 2 * limit) & (rings < -0.3)  # or a piece of a hairline crack
        sound = (core & ~defects).astype(np.float32)
        share, summed = (
            ndimage.uniform_filter(shrink(layer, factor), 3, axes=(0, 1))
            for layer in (sound, residual * sound[..., None])
        )
        blurred = summed / np.maximum(share, 0.1)[..., None]
        judged = share > 0.5
        in_heart = shrink(heart * 1.0, factor) > 0.5
        depth = _depth(shrink(wood * 1.0, factor) > 0.5, enlarged(pith, 1 / factor))
        faint = _oddness(blurred, judged, in_heart, gap)
        for tissue in (judged & in_heart, judged & ~in_heart):
            blurred[tissue] -= _trend(blurred[tissue], depth[tissue], judged.sum() // _ZONES)
        faint = np.minimum(faint, _oddness(blurred, judged, in_heart, gap))
        stains = ndimage.binary_propagation(faint > limit, mask=faint > 0.6 * limit)
        defects |= grown(stains, factor, wood.shape)
    return ndimage.binary_dilation(defects) & wood


def _oddness(residual: np.ndarray, judged: np.ndarray, heart: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Deviations from the nearest blend of the two tissues, in brightness or in all channels together."""
    oddness = np.zeros(judged.shape, np.float32)
    for tissue, to_other in ((judged & heart, -gap), (judged & ~heart, gap)):
        if not tissue.any():
            continue
        usual = _sample(residual, tissue if tissue.sum() >= _LEAST_TISSUE else judged)
        matrix = whitening(usual, wood_floor(len(gap)))
        whitened = residual[tissue] @ matrix  # its first column is brightness alone
        towards = to_other @ matrix
        whitened -= np.clip(whitened @ towards / (towards @ towards + 1e-9), 0, 1)[:, None] * towards
        distance = np.sqrt(np.einsum("ij,ij->i", whitened, whitened))
        oddness[tissue] = np.maximum(np.abs(whitened[:, 0]), distance - math.sqrt(len(gap)) + 1)
    return oddness


def _depth(wood: np.ndarray, pith: complex) -> np.ndarray:
    """(lines, samples) from 0 at the pith to 1 at the wood's edge."""
    y, x = np.indices(wood.shape)
    radius = np.abs(x + 1j * y - pith)
    return radius / (radius + ndimage.distance_transform_edt(np.pad(wood, 1))[1:-1, 1:-1] + 1e-9)


def _trend(values: np.ndarray, depth: np.ndarray, zone_size: int) -> np.ndarray:
    """(pixels, channels) values as they change with depth: a line through the medians of zones of this size."""
    if not len(values):
        return values
    zones = np.array_split(depth.argsort(), max(1, len(values) // max(zone_size, 1)))
    middles = [np.median(depth[zone]) for zone in zones]
    medians = np.array([np.median(values[zone], axis=0) for zone in zones])
    return np.column_stack([np.interp(depth, middles, channel) for channel in medians.T])


def _leniency(oddness: np.ndarray, rings: np.ndarray, pith: complex, wood: np.ndarray) -> np.ndarray:
    """1 to 2.5: dark latewood is no defect, and is known by its direction or by being common at its depth."""
    y, x = np.ogrid[: wood.shape[0], : wood.shape[1]]
    zone = (np.hypot(x - pith.real, y - pith.imag) / math.sqrt(wood.sum() + 1) * 20).astype(int)
    counts, sums = (
        np.bincount(zone[wood], weights, zone.max() + 1) for weights in (None, np.minimum(oddness[wood], 4))
    )
    return np.clip(np.maximum((sums / np.maximum(counts, 1))[zone] / 1.2, 1 + 3 * rings), 1, 2.5)


def _sample(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    rows, columns = np.nonzero(mask)
    step = 1 + len(rows) // 3000
    return image[rows[::step], columns[::step]]
