"""The mean spectrum under each label, in one pass over a scan."""

from collections.abc import Sequence

import numpy as np

from hsinet.imaging.scan import Pixels, Scan


class Means:
    """The mean spectrum and pixel counts under each label of a scan.

    Indexed by label. Saturated pixels are left out whole; dead ones only in the bands that are dead.
    """

    def __init__(self, scan: Scan, labels: np.ndarray, count: int, read: Sequence[Pixels] = ()) -> None:
        """``labels`` is (lines, samples), from 0 (left out) to below ``count``. ``read`` is not read again."""
        self._sums = np.zeros((count, len(scan.wavelengths)))
        self._counts = np.zeros(self._sums.shape, np.int64)
        self.pixels, self.saturated, self.dead = np.zeros((3, count), np.int64)
        labels = labels.copy() if read else labels
        for where, values in read:
            self._add(values, labels.flat[where], 1)
            labels.flat[where] = 0
        for lines in scan.spans():
            rest = np.array(labels[lines])
            self._add_columns(scan, lines, rest)
            if rest.any():
                rows, samples = np.nonzero(rest)
                self._add_pixels(scan, scan.raw(lines, rows, samples), samples, rest[rows, samples])

    @property
    def spectra(self) -> np.ndarray:
        """(count, bands); NaN where a label has no usable value."""
        with np.errstate(invalid="ignore"):
            return self._sums / self._counts

    def _add_columns(self, scan: Scan, lines: slice, labels: np.ndarray) -> None:
        """Take the columns that hold one label, and clear them from ``labels``.

        Calibration is linear and the same all down a column, so it is applied once, to the column's mean.
        """
        steady = (labels == labels[0]).all(axis=0) & (labels[0] > 0)
        if steady.mean() < 0.1:
            return
        raw = scan.raw(lines)
        if not isinstance(usable := scan.usable(raw), bool):
            steady &= usable.all(axis=(0, 2))
        small = raw.dtype.itemsize <= 2 and len(raw) < 2**15
        with np.errstate(invalid="ignore", over="ignore"):
            mean = scan.scaled(raw.sum(axis=0, dtype=np.int32 if small else np.float64) / len(raw))
        self._add(mean[steady], labels[0, steady], len(raw))
        labels[:, steady] = 0

    def _add_pixels(self, scan: Scan, raw: np.ndarray, samples: np.ndarray, labels: np.ndarray) -> None:
        if (saturated := scan.saturated(raw, samples)) is not None:
            self.saturated += np.bincount(labels[saturated], minlength=len(self.saturated))
            raw, samples, labels = raw[~saturated], samples[~saturated], labels[~saturated]
        self._add(scan.calibrated(raw, samples), labels, 1)

    def _add(self, values: np.ndarray, labels: np.ndarray, weight: int) -> None:
        for label in np.unique(labels[labels > 0]):
            under = labels == label
            labelled = values if under.all() else values[under]
            total, count, pixels = labelled.sum(axis=0, dtype=np.float64), len(labelled), len(labelled)
            if np.isnan(total).any():
                gaps = np.isnan(labelled)
                total, count = labelled.sum(axis=0, dtype=np.float64, where=~gaps), count - gaps.sum(axis=0)
                pixels -= gaps.all(axis=1).sum()
                self.dead[label] += weight * gaps.any(axis=1).sum()
            self._sums[label] += weight * total
            self._counts[label] += weight * count
            self.pixels[label] += weight * pixels


def bridge_gaps(pixels: np.ndarray, wavelengths: np.ndarray) -> np.ndarray:
    """Fill, in place, the dead bands of (pixels, bands) from their neighbours, for steps that need them all.

    Returns which pixels are whole afterwards. One that lacks over a quarter of its bands is left as it is.
    """
    whole = ~np.isnan(pixels @ np.ones(pixels.shape[1], pixels.dtype))
    broken = np.flatnonzero(~whole)
    gaps = np.isnan(pixels[broken])
    few = gaps.mean(axis=1) <= 0.25
    broken, gaps = broken[few], gaps[few]
    # Pixels from one column of the detector lack the same bands.
    packed = np.packbits(gaps, axis=1)
    _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), True, True)
    for number, example in enumerate(first):
        rows, live, dead = broken[pattern == number, None], np.flatnonzero(~gaps[example]), gaps[example]
        place = np.interp(wavelengths[dead], wavelengths[live], np.arange(len(live)))
        below, above = (pixels[rows, live[side(place).astype(int)]] for side in (np.floor, np.ceil))
        pixels[rows, np.flatnonzero(dead)] = below + (above - below) * (place % 1)
    whole[broken] = True
    return whole
