"""``roi=foreground`` and ``roi=auto``: find a sample, such as seeds, a leaf or wood, on a plain background.

A scan's *rim* is its outermost pixels with data. The rim's median spectrum is taken as the background.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from hsinet.errors import InputError
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.regions import SAMPLE_KEPT, WHOLE_KEPT, Region, Segmentation, Whole
from hsinet.imaging.scan import Scan

BINS = 8  # the spectrum is reduced to this many bins of bands before a sample is sought
_MIN_CONTRAST = 2  # threshold / background noise; below it, the threshold only divides the noise
_SPECK_SHARE = 0.02  # of the largest component's area; smaller components are dust

# roi=auto has stricter limits, so that texture, uneven light or a landscape is not taken for a sample.
_CLEAR_CONTRAST = 4  # least threshold / background noise
_MIN_RELATIVE_THRESHOLD = 0.05  # least threshold / norm of the background's spectrum
_MAX_RIM_SHARE = 0.4  # of the rim's pixels that may belong to the sample
_MIN_SAMPLE_PIXELS = 9  # in the largest component
_PREVIEW_PIXELS = 40_000  # a larger scan is subsampled to about this size for the decision

_SEVERAL_OBJECTS = "Several separate objects are averaged into one row. roi=objects gives each its own row."
_PADDING_LEFT_OUT = (
    "Pixels of one constant value at the scan's edge are left out as padding. All other pixels are used."
)


class Foreground:
    """The region of interest (ROI) of one sample on a plain background, which gives one row.

    The sample is the pixels that are far from the median spectrum of the scan's border, by the threshold of Otsu
    (1979).
    """

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Label the sample's pixels. Raises ``InputError`` if nothing differs from the background."""
        segmentation = _BackgroundDistance.from_scan(scan).segment_sample()
        if segmentation is None:
            raise InputError(
                f"Nothing in {scan.file} differs enough from the background at the scan's border. "
                "Use roi=whole if the sample fills the scan, or paint a label image and add --mask mask.png."
            )
        return segmentation


class SampleOrWhole:
    """The default region of interest: the sample if it clearly differs from a plain background, else every pixel.

    Each scan is decided alone, so that its row never depends on other scans. The column ``roi`` says whether a scan
    got ``foreground`` or ``whole``.
    """

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Label the sample if a subsampled scan clearly shows one, and otherwise every pixel that is not padding.

        Padding is a constant fill value at the scan's edge. The result is one region, whose column ``roi`` says which
        choice was made.
        """
        step = math.ceil(math.sqrt(math.prod(scan.shape) / _PREVIEW_PIXELS))
        step = min(step, math.ceil(min(scan.shape) / 32))  # keep about 32 pixels across a narrow scan
        contrast = _BackgroundDistance.from_scan(scan, step)
        sample = None
        if contrast.has_clear_sample():
            if step > 1:
                contrast = _BackgroundDistance.from_scan(scan)
            sample = contrast.segment_sample()

        whole_row = [Region("", {"": 1}, {"roi": "whole"})]
        if sample is None:
            return replace(Whole()(scan, corrections), regions=whole_row, notes=[WHOLE_KEPT])
        padding = _find_padding(scan, contrast, sample.labels > 0)
        if padding is not None:
            return Segmentation((~padding).astype(np.uint8), whole_row, notes=[_PADDING_LEFT_OUT])
        # Add pale areas that the sample encloses, such as wood grain, but not holes that show the background.
        not_background = contrast.distance > max(_CLEAR_CONTRAST * contrast.noise, contrast.threshold / 4)
        return replace(
            sample,
            labels=sample.labels | (ndimage.binary_fill_holes(sample.labels) & not_background),
            regions=[Region("", {"": 1}, {"roi": "foreground"})],
            notes=[SAMPLE_KEPT, *sample.notes] if _SEVERAL_OBJECTS in sample.notes else [SAMPLE_KEPT],
        )


@dataclass
class _BackgroundDistance:
    """The Euclidean distance of each pixel's spectrum from the background, which is measured at the scan's border."""

    has_data: np.ndarray  # (lines, samples) false in any outer margin without data
    rim: np.ndarray  # (lines, samples) true for the outermost pixels with data
    distance: np.ndarray  # (lines, samples)
    threshold: float = 0.0  # the distance that separates sample from background
    noise: float = 0.0  # the median distance on the rim
    background_norm: float = 0.0

    @classmethod
    def from_scan(cls, scan: Scan, step: int = 1) -> "_BackgroundDistance":
        """Measure each pixel's distance from the background's spectrum, at every ``step``-th line and sample.

        The background is the median spectrum of the rim (the outermost pixels with data). The threshold between sample
        and background comes from Otsu's method.
        """
        image = scan.binned(BINS, step=step)
        has_data = area_with_data(image)
        rim = border_pixels(has_data)
        image, background = estimate_background(image, rim)
        image -= background
        distance = np.sqrt(np.einsum("lsb,lsb->ls", image, image))
        finite = np.isfinite(distance)
        if not finite[rim].any():
            return cls(has_data, rim, distance)
        return cls(
            has_data,
            rim,
            distance,
            threshold=two_class_threshold(distance[finite]),
            noise=float(np.median(distance[rim & finite])),
            background_norm=float(np.linalg.norm(background)),
        )

    def has_clear_sample(self) -> bool:
        """Whether the scan shows a solid sample that differs strongly from the background.

        Most of the rim (the outermost pixels with data) must be background. A scan whose background was already removed
        always has a clear sample.
        """
        if is_cut_out(self.has_data):
            return True
        if self.threshold <= max(
            _CLEAR_CONTRAST * self.noise, _MIN_RELATIVE_THRESHOLD * self.background_norm
        ):
            return False
        sample = self.distance > self.threshold
        return bool(
            sample[self.rim].mean() <= _MAX_RIM_SHARE
            and connected_components(sample)[1].max() >= _MIN_SAMPLE_PIXELS
            # The sample must be 2 pixels wide somewhere, since a faulty detector line is 1 pixel wide.
            and ndimage.binary_erosion(sample, np.ones((2, 2))).any()
        )

    def segment_sample(self) -> Segmentation | None:
        """Label the sample's pixels as one region, without specks. None if nothing differs from the background."""
        regions = [Region("", {"": 1})]
        if is_cut_out(self.has_data):
            note = "The scan's border has no data, so all pixels with data are taken as the sample."
            return Segmentation(self.has_data.astype(np.uint8), regions, notes=[note])
        if self.threshold <= _MIN_CONTRAST * self.noise:
            return None
        components, areas = connected_components(self.distance > self.threshold)
        is_kept = areas > _SPECK_SHARE * areas.max()
        confidence = 1 - self.noise / self.threshold
        # A note suggests roi=objects if more than three components have over a quarter of the largest area.
        large_components = np.sum(areas > 0.25 * areas.max())
        notes = [_SEVERAL_OBJECTS] if large_components > 3 else []
        return Segmentation(is_kept.astype(np.uint8)[components], regions, confidence, notes)


def _find_padding(scan: Scan, contrast: _BackgroundDistance, sample: np.ndarray) -> np.ndarray | None:
    """A (lines, samples) mask of padding, if the supposed ``sample`` is only padding; otherwise None.

    Padding is a constant fill value that touches the scan's edge and that the header does not declare, as in the
    corner of a mosaic.
    """
    distances = contrast.distance[sample]
    if not (sample[contrast.rim].any() and 0 < distances.min() == distances.max()):
        return None
    spectrum = scan.pixels(np.array([sample.argmax()]))
    # A fill value is the same in every band. A positive one is accepted only if the background has noise.
    is_fill_value = np.ptp(spectrum) == 0 and (spectrum.max() <= 0 or contrast.noise > 0)
    return contrast.distance == distances[0] if is_fill_value else None


def area_with_data(image: np.ndarray) -> np.ndarray:
    """The (lines, samples) mask of the area with data in a (lines, samples, bins) image.

    It is false only in an outer margin of NaN. Pixels of NaN that the data enclose are true.
    """
    data = np.isfinite(image[..., 0])
    if not data.all():
        data = ndimage.binary_fill_holes(np.isfinite(image).any(axis=2))
    return data


def border_pixels(area: np.ndarray) -> np.ndarray:
    """The pixels of a (lines, samples) mask that touch its outside or the image's edge, as a mask."""
    padded = np.pad(area, 1)
    return area & ~(padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2])


def estimate_background(image: np.ndarray, rim: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the background's spectrum as the median over ``rim``, the (lines, samples) mask of the image's border.

    Returns:
        The (lines, samples, bins) image without the bins that are NaN on all of the rim, and the (bins,) background.
    """
    has_values = np.isfinite(image[rim]).any(axis=0)
    if not has_values.all():
        image = image[..., has_values]
    return image, np.nanmedian(image[rim], axis=0) if has_values.any() else np.zeros(0, image.dtype)


def fit_illumination(brightness: np.ndarray, mask: np.ndarray, tolerance: float) -> np.ndarray:
    """Fit uneven lighting: a quadratic surface through the (lines, samples) ``brightness`` under ``mask``.

    Returns the surface at every pixel. The least-squares fit is repeated without outliers. A residual below
    ``tolerance`` is never an outlier.
    """
    where = np.flatnonzero(mask)
    rows, columns = np.divmod(where[:: 1 + len(where) // 3000], mask.shape[1])  # at most 3,000 pixels
    down, across = (np.vander(np.linspace(-1, 1, side), 3, increasing=True) for side in mask.shape)
    # The six terms of the surface are 1, x, y, x², xy and y², with x across and y down.
    powers_down = [0, 0, 1, 0, 1, 2]
    powers_across = [0, 1, 0, 2, 1, 0]
    design = down[rows][:, powers_down] * across[columns][:, powers_across]
    observed = brightness[rows, columns]
    coefficients = np.zeros(6)
    for _ in range(3):
        residuals = np.abs(observed - design @ coefficients)
        inliers = residuals <= 3 * np.median(residuals) + tolerance
        coefficients = np.linalg.lstsq(design[inliers], observed[inliers])[0]
    return (down[:, powers_down] * coefficients).astype(np.float32) @ across[:, powers_across].T.astype(
        np.float32
    )


def connected_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Label the connected components of a (lines, samples) mask.

    Returns:
        The label image, and the area of each label in pixels. The background has label 0 and area 0.
    """
    labels = ndimage.label(mask, output=np.intp)[0]  # as an index, any other type would be copied
    return labels, np.bincount(labels[mask], minlength=1)


def is_cut_out(has_data: np.ndarray) -> bool:
    """Whether a scan's background was already removed, judged by the (lines, samples) mask of its pixels with data.

    That is so if those pixels touch no edge of the image, and fill less than 90% of their bounding rectangle.
    """
    lines = has_data.max(axis=1)
    samples = has_data.max(axis=0)
    touches_edge = lines[[0, -1]].any() or samples[[0, -1]].any()
    return bool(not touches_edge and has_data.sum() < 0.9 * lines.sum() * samples.sum())


def two_class_threshold(values: np.ndarray) -> float:
    """The threshold midway between the means of the two classes that Otsu's method finds in ``values``.

    Otsu's own threshold may lie at the low end of the gap between the classes.
    """
    from skimage.filters import threshold_otsu

    values = values.clip(max=np.quantile(values, 0.999))  # a few glints must not make a class of their own
    above = values > threshold_otsu(values)
    return float(values[above].mean() + values[~above].mean()) / 2 if above.any() else 0.0
