"""``roi=foreground`` and ``roi=auto``: whatever lies on a plain background, such as seeds, a leaf or a core."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from hsinet.errors import InputError
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.regions import SAMPLE_KEPT, WHOLE_KEPT, Region, Segmentation, Whole
from hsinet.imaging.scan import Scan

BINS = 8
_LEAST_CONTRAST = 2  # the threshold, as a multiple of the background's own scatter
_SPECK = 0.02  # of the largest piece's area

# What roi=auto asks of a sample, so that texture, uneven light or a landscape is not cut in two.
_CLEAR_CONTRAST = 4  # the threshold over the background's scatter
_LEAST_DIFFERENCE = 0.05  # the threshold over the background's level
_MOST_OF_RIM = 0.4
_LEAST_PIXELS = 9
_JUDGED_PIXELS = 40_000

_SEVERAL = "Several separate objects are averaged into one row. roi=objects gives each its own."
_PADDING_CUT = (
    "Pixels of one constant value at the scan's edge are taken for padding, and all others are used."
)


class Foreground:
    """The ROI of an object on a plain background.

    One row: the pixels far from the median spectrum of the scan's rim, by the threshold of Otsu (1979).
    """

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        if (found := _Contrast.of(scan).sample()) is None:
            raise InputError(
                f"Nothing in {scan.file} stands out from the background at its rim. "
                "Use roi=whole if the sample fills the scan, or draw a --mask."
            )
        return found


class SampleOrWhole:
    """The default ROI: ``Foreground`` where a sample clearly stands out from a plain background, else ``Whole``.

    Each scan is judged alone, so that its row never depends on the others. The fact ``roi`` says which it got.
    """

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        step = math.ceil(math.sqrt(math.prod(scan.shape) / _JUDGED_PIXELS))
        step = min(step, math.ceil(min(scan.shape) / 32))
        judged = _Contrast.of(scan, step)
        is_clear = judged.is_clear()
        full = _Contrast.of(scan) if is_clear and step > 1 else judged
        if is_clear and (found := full.sample()):
            if (padding := _padding(scan, full, found.labels > 0)) is not None:
                regions = [Region("", {"": 1}, {"roi": "whole"})]
                return Segmentation((~padding).astype(np.uint8), regions, notes=[_PADDING_CUT])
            # Pale grain within the sample is part of it, unlike a hole through which the background shows.
            unlike = full.distance > max(_CLEAR_CONTRAST * full.scatter, full.threshold / 4)
            labels = found.labels | (ndimage.binary_fill_holes(found.labels) & unlike)
            return replace(
                found,
                labels=labels,
                regions=[Region("", {"": 1}, {"roi": "foreground"})],
                notes=[SAMPLE_KEPT, *found.notes] if _SEVERAL in found.notes else [SAMPLE_KEPT],
            )
        whole = Whole()(scan, corrections)
        return replace(whole, regions=[Region("", {"": 1}, {"roi": "whole"})], notes=[WHOLE_KEPT])


@dataclass
class _Contrast:
    """How far each pixel is from the background at the scan's rim."""

    data: np.ndarray  # (lines, samples) true inside any border of no data
    rim: np.ndarray  # (lines, samples)
    distance: np.ndarray  # (lines, samples)
    threshold: float = 0.0
    scatter: float = 0.0  # the rim's usual distance
    level: float = 0.0  # the length of the background's spectrum

    @classmethod
    def of(cls, scan: Scan, step: int = 1) -> "_Contrast":
        image = scan.binned(BINS, step=step)
        data = measured_area(image)
        rim = rim_of(data)
        image, background = against_rim(image, rim)
        image -= background
        distance = np.sqrt(np.einsum("lsb,lsb->ls", image, image))
        if not (known := np.isfinite(distance))[rim].any():
            return cls(data, rim, distance)
        scatter = float(np.median(distance[rim & known]))
        level = float(np.linalg.norm(background))
        return cls(data, rim, distance, two_class_threshold(distance[known]), scatter, level)

    def is_clear(self) -> bool:
        """Whether a solid piece stands far out from a background that has most of the rim."""
        if is_cut_out(self.data):
            return True
        if self.threshold <= max(_CLEAR_CONTRAST * self.scatter, _LEAST_DIFFERENCE * self.level):
            return False
        sample = self.distance > self.threshold
        return bool(
            sample[self.rim].mean() <= _MOST_OF_RIM
            and connected_pieces(sample)[1].max() >= _LEAST_PIXELS
            and ndimage.binary_erosion(sample, np.ones((2, 2))).any()  # unlike a faulty line of the detector
        )

    def sample(self) -> Segmentation | None:
        """None if nothing stands out."""
        if is_cut_out(self.data):
            note = "The sample is what is left inside a border of no data."
            return Segmentation(self.data.astype(np.uint8), [Region("", {"": 1})], notes=[note])
        if self.threshold <= _LEAST_CONTRAST * self.scatter:
            return None
        pieces, areas = connected_pieces(self.distance > self.threshold)
        kept = areas > _SPECK * areas.max()
        confidence = 1 - self.scatter / self.threshold
        notes = [_SEVERAL] if np.sum(areas > 0.25 * areas.max()) > 3 else []
        return Segmentation(kept.astype(np.uint8)[pieces], [Region("", {"": 1})], confidence, notes)


def _padding(scan: Scan, contrast: _Contrast, sample: np.ndarray) -> np.ndarray | None:
    """The pixels of an undeclared fill value, as in a corner of a mosaic, if they are all that stands out."""
    distances = contrast.distance[sample]
    if not (sample[contrast.rim].any() and 0 < distances.min() == distances.max()):
        return None
    spectrum = scan.pixels(np.array([sample.argmax()]))
    unmeasured = np.ptp(spectrum) == 0 and (spectrum.max() <= 0 or contrast.scatter > 0)
    return contrast.distance == distances[0] if unmeasured else None


def measured_area(image: np.ndarray) -> np.ndarray:
    """(lines, samples) of (lines, samples, bins), true inside any border of no data, which is no background."""
    data = np.isfinite(image[..., 0])
    if not data.all():
        data = ndimage.binary_fill_holes(np.isfinite(image).any(axis=2))
    return data


def rim_of(area: np.ndarray) -> np.ndarray:
    """The outermost pixels of a (lines, samples) mask."""
    padded = np.pad(area, 1)
    return area & ~(padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2])


def against_rim(image: np.ndarray, rim: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The image without the bins that its rim lacks, and the rim's median spectrum, which is the background."""
    live = np.isfinite(image[rim]).any(axis=0)
    if not live.all():
        image = image[..., live]
    return image, np.nanmedian(image[rim], axis=0) if live.any() else np.zeros(0, image.dtype)


def fit_light(brightness: np.ndarray, mask: np.ndarray, tolerance: float) -> np.ndarray:
    """(lines, samples) a quadratic surface fitted to the brightness under a mask, with outliers set aside.

    A pixel within ``tolerance`` of the surface is never an outlier.
    """
    rows, columns = np.nonzero(mask)
    step = 1 + len(rows) // 3000
    rows = rows[::step]
    columns = columns[::step]
    down, across = (np.vander(np.linspace(-1, 1, side), 3, increasing=True) for side in mask.shape)
    powers_down = [0, 0, 1, 0, 1, 2]
    powers_across = [0, 1, 0, 2, 1, 0]
    design = down[rows][:, powers_down] * across[columns][:, powers_across]
    seen = brightness[rows, columns]
    fit = np.zeros(6)
    for _ in range(3):
        miss = np.abs(seen - design @ fit)
        near = miss <= 3 * np.median(miss) + tolerance
        fit = np.linalg.lstsq(design[near], seen[near])[0]
    return (down[:, powers_down] * fit).astype(np.float32) @ across[:, powers_across].T.astype(np.float32)


def connected_pieces(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each connected piece, and the areas by number. What is off the mask has 0 for both."""
    pieces = ndimage.label(mask, output=np.intp)[0]  # as an index, any other type would be copied
    return pieces, np.bincount(pieces[mask], minlength=1)


def is_cut_out(data: np.ndarray) -> bool:
    """Whether the pixels with data have a shape of their own, clear of the edges, and not that of a frame."""
    lines = data.max(axis=1)
    samples = data.max(axis=0)
    clear = not (lines[[0, -1]].any() or samples[[0, -1]].any())
    return bool(clear and data.sum() < 0.9 * lines.sum() * samples.sum())


def two_class_threshold(values: np.ndarray) -> float:
    """A threshold midway between the means of Otsu's two classes. His own may lie at the low end of a gap."""
    from skimage.filters import threshold_otsu

    values = values.clip(max=np.quantile(values, 0.999))  # a few glints must not make a class of their own
    above = values > threshold_otsu(values)
    return float(values[above].mean() + values[~above].mean()) / 2 if above.any() else 0.0
