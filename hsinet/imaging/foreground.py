"""``roi=foreground``: whatever lies on a plain background, such as seeds, a leaf or a core."""

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from hsinet.errors import InputError
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

_BINS = 8
_LEAST_CONTRAST = 2  # the threshold, as a multiple of the background's own scatter
_SPECK = 0.02  # of the largest piece's area


class Foreground:
    """The ROI of an object on a plain background.

    One row: the pixels far from the median spectrum of the scan's rim, by the threshold of Otsu (1979).
    """

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        image = scan.binned(_BINS)
        data = np.isfinite(image).any(axis=2)  # a border of no data is not the background
        data = data if data.all() else ndimage.binary_fill_holes(data)
        if _is_cut_out(data):
            note = "The sample is what is left inside a border of no data."
            return Segmentation(data.astype(np.uint8), [Region("", {"": 1})], notes=[note])
        rim = data & ~ndimage.binary_erosion(data)
        image = image[..., np.isfinite(image[rim]).any(axis=0)]
        image -= np.nanmedian(image[rim], axis=0)
        distance = np.sqrt(np.einsum("lsb,lsb->ls", image, image))
        known = np.isfinite(distance)
        threshold, scatter = 0.0, 0.0
        if known[rim].any():
            threshold, scatter = _threshold(distance[known]), float(np.median(distance[rim & known]))
        if threshold <= _LEAST_CONTRAST * scatter:
            raise InputError(
                f"Nothing in {scan.file} stands out from the background at its rim. "
                "Use roi=whole if the sample fills the scan, or draw a --mask."
            )
        pieces = ndimage.label(distance > threshold)[0]
        areas = np.bincount(pieces.ravel())
        areas[0] = 0
        labels = (areas > _SPECK * areas.max()).astype(np.uint8)[pieces]
        return Segmentation(labels, [Region("", {"": 1})], confidence=1 - scatter / threshold)


def _is_cut_out(data: np.ndarray) -> bool:
    """Whether the pixels with data have a shape of their own, clear of the edges, and not that of a frame."""
    lines, samples = data.max(axis=1), data.max(axis=0)
    clear = not (lines[[0, -1]].any() or samples[[0, -1]].any())
    return bool(clear and data.sum() < 0.9 * lines.sum() * samples.sum())


def _threshold(values: np.ndarray) -> float:
    """Midway between the means of Otsu's two classes: in an empty gap, scikit-image takes its lowest end."""
    values = values.clip(max=np.quantile(values, 0.999))  # a few glints must not make a class of their own
    above = values > threshold_otsu(values)
    return float(values[above].mean() + values[~above].mean()) / 2 if above.any() else 0.0
