"""The colour of wood, as brightness and hue, and the defects (cracks, knots, stains) that differ from it."""

import math

import numpy as np
from scipy import ndimage

from hsinet.imaging.discs.geometry import downsample, upsample_mask, upsample_point
from hsinet.imaging.foreground import fit_illumination

_LOG_OFFSET = 0.1  # of the wood's level, added before the logarithm so that noise in dark pixels stays small
_MIN_TISSUE_PIXELS = 500  # needed to estimate a tissue's own covariance
_ZONES = 10  # rings of equal area, from the pith outwards, in which the wood's normal colour is estimated


def log_brightness(image: np.ndarray) -> np.ndarray:
    """The logarithm of each pixel's sum over bands, for a (lines, samples, bands) image. An offset damps dark noise."""
    total = np.maximum(image @ np.ones(image.shape[2], np.float32), 0)
    return np.log(total + np.float32(_LOG_OFFSET * np.quantile(total[::2, ::2], 0.9) + 1e-30))


def wood_colours(image: np.ndarray, pith: complex) -> np.ndarray:
    """Transform a (lines, samples, bands) image to channels of log brightness (channel 0) and hue (the others).

    Spectra are divided by the median spectrum near ``pith``, which removes the lamp's spectrum and the detector's
    gain. The channels are a cosine transform of their logarithms. So the distance between two hues is the root mean
    square difference of two log spectra, apart from brightness. The result is float32, in the image's shape.
    """
    reach = max(2, min(image.shape[:2]) // 8)
    row = round(pith.imag)
    column = round(pith.real)
    near = image[max(0, row - reach) : row + reach, max(0, column - reach) : column + reach]
    step = 1 + reach // 16
    median = np.median(near[::step, ::step], axis=(0, 1))
    # No band is divided by less than 5% of the brightest band.
    median = np.maximum(median, 0.05 * median.max() + 1e-30)
    logs = np.log(np.maximum(image / median, 0) + np.float32(_LOG_OFFSET))
    count = len(median)
    cosines = np.cos(np.pi * np.outer(np.arange(count) + 0.5, np.arange(count)) / count) / count
    cosines[:, 1:] *= np.sqrt(2)
    return logs @ cosines.astype(np.float32)


def minimum_wood_sd(channels: int) -> np.ndarray:
    """The smallest standard deviation assumed for sound wood in each channel: log brightness, then the hues."""
    return np.array([0.04, *[0.01] * (channels - 1)])


def robust_whitening(deviations: np.ndarray, min_sd: np.ndarray | float) -> np.ndarray:
    """A matrix that whitens (samples, channels) deviations: their product with it has about unit covariance.

    The covariance is estimated three times, each time without the outliers. The square of ``min_sd`` is added to
    each channel's variance.
    """
    ridge = np.diag(np.broadcast_to(min_sd, deviations.shape[1]) ** 2)
    # 1.48 × the median absolute deviation estimates a standard deviation.
    covariance = np.diag((1.48 * np.median(np.abs(deviations), axis=0)) ** 2)
    for _ in range(3):
        matrix = np.linalg.inv(np.linalg.cholesky(covariance + ridge)).T
        squared_distance = ((deviations @ matrix) ** 2).sum(1)
        inliers = deviations[squared_distance <= np.median(squared_distance) * (1 + 5 / np.sqrt(len(ridge)))]
        covariance = inliers.T @ inliers / len(inliers)
    return np.linalg.inv(np.linalg.cholesky(covariance + ridge)).T.astype(np.float32)


def find_defects(
    colours: np.ndarray, rings: np.ndarray, pith: complex, wood: np.ndarray, heart: np.ndarray, limit: float
) -> np.ndarray:
    """A (lines, samples) mask of the cracks, knots and stains in a stem disc.

    Each pixel is compared with its own tissue, heartwood or sapwood. A pixel that looks like the other tissue is no
    defect.

    Args:
        colours: The image, from ``wood_colours``.
        rings: The image's ``ring_strength``: near 1 on growth rings, and near −1 on radial cracks.
        pith: The pith, as x + iy.
        wood: The mask of all the wood.
        heart: The mask of the heartwood.
        limit: How many standard deviations a defect differs from sound wood, at least.
    """
    heart_colour, sap_colour = (
        np.median(_sample_pixels(colours, tissue if tissue.any() else wood), axis=0)
        for tissue in (heart, wood & ~heart)
    )
    gap = heart_colour - sap_colour
    residual = colours - sap_colour
    residual[heart] -= gap
    residual[..., 0] -= fit_illumination(residual[..., 0], wood, minimum_wood_sd(1)[0])
    interior = ndimage.binary_erosion(wood)
    anomaly = _anomaly_score(residual, interior, heart, gap)
    defects = anomaly > limit * _latewood_allowance(anomaly, rings, pith, interior)

    factor = round(math.sqrt(wood.sum()) / 70)  # about a growth ring's width, in pixels
    if factor > 1:
        patches, _ = ndimage.label(defects, np.ones((3, 3)))
        is_speck = np.bincount(patches.ravel())[patches] < factor**2  # a pore, or sawdust
        is_hairline_crack = (anomaly > 2 * limit) & (rings < -0.3)  # strong, and across the rings
        defects &= ~is_speck | is_hairline_crack

        # Averaging over about a ring's width shows faint stains, which single pixels do not.
        sound = (interior & ~defects).astype(np.float32)
        sound_share, sound_sum = (
            ndimage.uniform_filter(downsample(layer, factor), 3, axes=(0, 1))
            for layer in (sound, residual * sound[..., None])
        )
        stain_score = _stain_score(
            blurred=sound_sum / np.maximum(sound_share, 0.1)[..., None],
            judged=sound_share > 0.5,
            heart=downsample(heart * 1.0, factor) > 0.5,
            radius=_relative_radius(downsample(wood * 1.0, factor) > 0.5, upsample_point(pith, 1 / factor)),
            gap=gap,
        )
        # A stain starts where the score exceeds the limit, and spreads over neighbours above 60% of the limit.
        stains = ndimage.binary_propagation(stain_score > limit, mask=stain_score > 0.6 * limit)
        defects |= upsample_mask(stains, factor, wood.shape)
    return ndimage.binary_dilation(defects) & wood


def _stain_score(
    blurred: np.ndarray, judged: np.ndarray, heart: np.ndarray, radius: np.ndarray, gap: np.ndarray
) -> np.ndarray:
    """Score each pixel of a blurred stem disc as a possible stain, in standard deviations from sound wood.

    The score is the lower of two values of ``_anomaly_score``: before and after the trend from pith to bark is removed.
    A tissue's inner part may be darker than its edge, so a stain must also differ from wood of the same age. The trend
    is subtracted from ``blurred`` in place. ``radius`` runs from 0 at the pith to 1 at the wood's edge. The other
    arguments are those of ``_anomaly_score``.
    """
    with_trend = _anomaly_score(blurred, judged, heart, gap)
    for tissue in (judged & heart, judged & ~heart):
        blurred[tissue] -= _radial_trend(blurred[tissue], radius[tissue], judged.sum() // _ZONES)
    return np.minimum(with_trend, _anomaly_score(blurred, judged, heart, gap))


def _anomaly_score(
    residual: np.ndarray, judged: np.ndarray, heart: np.ndarray, gap: np.ndarray
) -> np.ndarray:
    """How many standard deviations each pixel is from the nearest blend of heartwood and sapwood.

    The score is the larger of two: in brightness alone, and in all channels together.

    Args:
        residual: (lines, samples, channels) each pixel's colour minus that of its tissue.
        judged: The mask of the pixels to score. The others get 0.
        heart: The mask of the heartwood.
        gap: (channels,) the heartwood's colour minus the sapwood's.
    """
    anomaly = np.zeros(judged.shape, np.float32)
    for tissue, to_other in ((judged & heart, -gap), (judged & ~heart, gap)):
        if not tissue.any():
            continue
        sample = _sample_pixels(residual, tissue if tissue.sum() >= _MIN_TISSUE_PIXELS else judged)
        matrix = robust_whitening(sample, minimum_wood_sd(len(gap)))
        whitened = residual[tissue] @ matrix  # its first column is brightness alone
        towards = to_other @ matrix
        whitened -= np.clip(whitened @ towards / (towards @ towards + 1e-9), 0, 1)[:, None] * towards
        distance = np.sqrt(np.einsum("ij,ij->i", whitened, whitened))
        # Noise alone gives a distance of about √channels, which is shifted to 1.
        anomaly[tissue] = np.maximum(np.abs(whitened[:, 0]), distance - math.sqrt(len(gap)) + 1)
    return anomaly


def _relative_radius(wood: np.ndarray, pith: complex) -> np.ndarray:
    """Each pixel's position between the pith (0) and the nearest edge of the mask ``wood`` (1)."""
    y, x = np.indices(wood.shape)
    radius = np.abs(x + 1j * y - pith)
    return radius / (radius + ndimage.distance_transform_edt(np.pad(wood, 1))[1:-1, 1:-1] + 1e-9)


def _radial_trend(values: np.ndarray, radius: np.ndarray, zone_size: int) -> np.ndarray:
    """The trend of (pixels, channels) values along their (pixels,) ``radius``, evaluated at each pixel.

    It interpolates linearly between the medians of zones of about ``zone_size`` pixels.
    """
    if not len(values):
        return values
    zones = np.array_split(radius.argsort(), max(1, len(values) // max(zone_size, 1)))
    middles = [np.median(radius[zone]) for zone in zones]
    medians = np.array([np.median(values[zone], axis=0) for zone in zones])
    return np.column_stack([np.interp(radius, middles, channel) for channel in medians.T])


def _latewood_allowance(
    anomaly: np.ndarray, rings: np.ndarray, pith: complex, wood: np.ndarray
) -> np.ndarray:
    """A factor from 1 to 2.5 at each pixel, which raises the limit for defects where dark latewood is likely.

    Latewood is the dark part of a growth ring. It runs along the rings, where the ring strength ``rings`` is high. Or
    it raises ``anomaly`` (standard deviations from sound wood) all round the pith at one radius.
    """
    y, x = np.ogrid[: wood.shape[0], : wood.shape[1]]
    # Zones are circular bands round the pith, about 11 in a whole disc.
    zone = (np.hypot(x - pith.real, y - pith.imag) / math.sqrt(wood.sum() + 1) * 20).astype(int)
    counts = np.bincount(zone[wood], minlength=zone.max() + 1)
    sums = np.bincount(zone[wood], np.minimum(anomaly[wood], 4), minlength=zone.max() + 1)
    zone_mean = (sums / np.maximum(counts, 1))[zone]
    return np.clip(np.maximum(zone_mean / 1.2, 1 + 3 * rings), 1, 2.5)


def _sample_pixels(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """At most 3,000 evenly spaced pixels of a (lines, samples, channels) image under a mask, as (pixels, channels)."""
    rows, columns = np.nonzero(mask)
    step = 1 + len(rows) // 3000
    return image[rows[::step], columns[::step]]
