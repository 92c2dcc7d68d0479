"""A calibrated scan that is read in pieces, and the mean spectra under its labels.

A scan's axes are (lines, samples, bands), as in ENVI: lines are the image's rows, and samples are its columns.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsinet.formats.cubes.cube import PIECE_VALUES, Cube, Window
from hsinet.formats.numbers import missing_values

MAX_MASK_PIXELS = 200_000_000  # the largest scan whose label image is held in memory
CACHED_VALUES = 400_000  # the number of float32 values that fit the CPU's cache
_TRUE_COLOUR = (640.0, 550.0, 465.0)  # nm of red, green and blue
# The saturation levels of 12-bit and 14-bit cameras. They store 16 bits, and headers seldom give the true depth.
_CAMERA_CEILINGS = (2**12 - 1, 2**14 - 1)
_MAX_MAPPED_BYTES = 400_000_000  # a larger file is memory-mapped anew for each piece, to free the memory
# A label that fills this share of its bounding box is summed faster as a box than by pixel.
_MIN_BOX_FILL = 0.15
_SUMMED_LINES = 256  # float32 holds the sum of this many 16-bit counts exactly
Columns = slice | np.ndarray  # an index into one axis


class Pixels(NamedTuple):
    """Some of a scan's pixels, with their spectra."""

    where: np.ndarray  # (pixels,) flat positions in the scan
    values: np.ndarray  # (pixels, bands), none missing


@dataclass(eq=False)
class Scan:
    """A cube or photograph, calibrated as it is read.

    Values are ``(stored − dark) · gain`` in float32. Make one with ``open_scan`` or ``Scan.from_array``.

    Unusable values are NaN: a dead detector element, the file's no-data value, and every band of a pixel that
    is saturated in any band that was read.
    """

    file: Path
    stored: Callable[[], np.ndarray]  # gives a (lines, samples, file's bands) view, without reading it
    wavelengths: np.ndarray  # (bands,) nm, rising; a photograph has blue, green and red
    quantity: str  # "reflectance", "relative" (no references) or "colour" (a photograph, 0 to 1)
    kept: Columns = field(default_factory=lambda: slice(None))  # which of the file's bands are used
    dark: np.ndarray | None = None  # (samples, bands)
    gain: np.ndarray | None = None  # (samples, bands); NaN where the detector is dead
    ceiling: float | None = None  # stored values from here up are saturated
    possible_ceilings: Sequence[int] = ()  # one of these replaces `ceiling` if it equals the scan's maximum
    ignore: float | None = None  # the stored value that means no data
    notes: list[str] = field(default_factory=list)
    cube: Cube | None = None  # where it is stored; None for a plain photograph or an array

    @classmethod
    def from_array(
        cls, values: np.ndarray, wavelengths: Sequence[float] | np.ndarray, quantity: str = "reflectance"
    ) -> "Scan":
        """Wrap a (lines, samples, bands) array in memory as a scan. ``wavelengths`` are in nm."""
        return cls(Path("array"), lambda: values, np.asarray(wavelengths, dtype=float), quantity)

    @classmethod
    def uncalibrated(cls, cube: Cube, kept: Columns, saturation: float | None) -> "Scan":
        """A scan that gives the ``kept`` bands of a cube as stored, without white or dark reference.

        ``saturation`` is the stored value of a saturated detector. By default it comes from the header or the data
        type.
        """
        header = cube.header
        is_integer = header.dtype.kind in "ui"
        # The ceiling is the saturation level. If none is declared, a 12-bit or 14-bit camera's is possible too.
        declared = saturation or header.ceiling
        largest_integer = np.iinfo(header.dtype).max if is_integer else None
        return cls(
            header.file,
            cache(cube.values) if header.file_size <= _MAX_MAPPED_BYTES else cube.values,
            header.wavelengths[kept],
            "relative",
            kept,
            ceiling=declared or largest_integer,
            possible_ceilings=_CAMERA_CEILINGS if is_integer and not declared else (),
            ignore=header.ignore,
            notes=list(header.notes),
            cube=cube,
        )

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The scan's size in pixels, as (lines, samples)."""
        lines, samples, _ = self.cube.header.shape if self.cube else self.stored().shape
        return lines, samples

    def window(self, window: Window) -> "Scan":
        """The rectangle (line slice, sample slice) of this scan, as a scan. Only that part of the file is read."""
        values = self.cube.window(window) if self.cube else self.stored()[window]
        dark, gain = (None if part is None else part[window[1]] for part in (self.dark, self.gain))
        # The maximum of a small part may equal a camera's saturation level by chance, so none is inferred from it.
        return replace(self, stored=lambda: values, dark=dark, gain=gain, possible_ceilings=(), cube=None)

    def nearest(self, wavelengths: Sequence[float] | np.ndarray) -> np.ndarray:
        """The index of the scan's band that is nearest to each of ``wavelengths``, which are in nm."""
        return np.abs(self.wavelengths - np.asarray(wavelengths)[:, None]).argmin(axis=1)

    def line_slices(self, values: int = PIECE_VALUES) -> list[slice]:
        """Consecutive slices of lines that cover the scan. Each holds about ``values`` stored numbers."""
        lines, samples, bands = self.stored().shape
        step = max(1, values // (samples * bands))
        return [slice(start, min(start + step, lines)) for start in range(0, lines, step)]

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Read the scan a few lines at a time, and yield each slice of lines with its calibrated values.

        The values are (lines, samples, bands).
        """
        for lines in self.line_slices():
            yield lines, self.calibrated(self.raw(lines))

    def image(self, bands: Sequence[int] | np.ndarray, step: int = 1) -> np.ndarray:
        """Read a few bands as a calibrated (lines, samples, len(bands)) image, at every ``step``-th line and sample."""
        bands = np.asarray(bands)
        image = self._empty_image(len(bands), step)
        for lines, values in self._image_pieces(bands, step):
            image[lines] = values
        return image

    def read_bands(self, bands: Sequence[int] | np.ndarray, lines: slice = slice(None)) -> np.ndarray:
        """Read calibrated (lines, samples, len(bands)) values in one step. For a large scan, use ``image``."""
        bands = np.asarray(bands)
        return self.calibrated(self.stored()[lines][..., self.bands_in_file[bands]], bands=bands)

    def _empty_image(self, layers: int, step: int) -> np.ndarray:
        """An uninitialised (lines, samples, layers) array for every ``step``-th line and sample of the scan.

        Each layer is contiguous in memory, because NumPy is slow along a short last axis.
        """
        size = [math.ceil(side / step) for side in self.shape]
        return np.empty((layers, *size), np.float32).transpose(1, 2, 0)

    def _image_pieces(self, bands: np.ndarray, step: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Read ``bands`` at every ``step``-th line and sample, in pieces that fit the CPU's cache.

        Yields a slice of the subsampled image's lines, and their calibrated (lines, samples, bands) values.
        """
        samples = slice(None, None, step)
        height = max(1, CACHED_VALUES * step // (self.shape[1] * len(bands)))
        done = 0
        for lines in self.line_slices(16 * PIECE_VALUES):
            view = self.stored()[lines][-lines.start % step :: step, samples]
            for top in range(0, len(view), height):
                raw = view[top : top + height][..., self.bands_in_file[bands]]
                yield slice(done, done + len(raw)), self.calibrated(raw, samples, bands)
                done += len(raw)

    def binned(self, count: int, width: int = 4, step: int = 1) -> np.ndarray:
        """A (lines, samples, bins) image with at most ``count`` bins, spread evenly over the scan's bands.

        Each bin is the mean of ``width`` neighbouring bands, and is NaN only where none of them is usable. Every
        ``step``-th line and sample is read.
        """
        groups = np.array_split(np.arange(len(self.wavelengths)), min(count, len(self.wavelengths)))
        width = min(width, len(groups[-1]))
        bands = np.concatenate([group[(len(group) - width) // 2 :][:width] for group in groups])
        image = self._empty_image(len(groups), step)
        for lines, piece in self._image_pieces(bands, step):
            values = piece.reshape(*piece.shape[:2], len(groups), width)
            means = values.sum(axis=3, out=image[lines])
            means /= width
            gaps = np.isnan(means)
            if gaps.any():
                with np.errstate(invalid="ignore"):
                    means[gaps] = np.nansum(values[gaps], axis=1) / np.isfinite(values[gaps]).sum(axis=1)
        return image

    def pixels(self, where: np.ndarray, bands: np.ndarray | None = None) -> np.ndarray:
        """Read the calibrated (pixels, bands) spectra of single pixels, in all bands or in ``bands``.

        ``where`` holds their flat positions in ascending order, as ``np.flatnonzero`` gives for a mask.
        """
        values = np.empty((len(where), len(self.wavelengths if bands is None else bands)), np.float32)
        rows, samples = np.divmod(where, self.shape[1])
        step = CACHED_VALUES // values.shape[1]
        for lines in self.line_slices(8 * PIECE_VALUES):
            stored = self.stored()
            first, end = np.searchsorted(rows, [lines.start, lines.stop])
            for start in range(first, end, step):
                part = slice(start, min(start + step, end))
                if bands is None:
                    raw = stored[rows[part], samples[part]][:, self.kept]
                    values[part] = self.calibrated(raw, samples[part])
                else:
                    raw = stored[rows[part, None], samples[part, None], self.bands_in_file[bands]]
                    values[part] = self.calibrated(raw, samples[part], bands)
        return values

    def display_bands(self) -> np.ndarray:
        """The three bands to show as red, green and blue: true colour if the scan covers it, else false colour."""
        low, high = self.wavelengths[[0, -1]]
        visible = low <= 500 and high >= 600
        # False colour uses the bands at 15%, 45% and 75% of the range of wavelengths.
        return self.nearest(_TRUE_COLOUR if visible else low + (high - low) * np.array([0.15, 0.45, 0.75]))

    def preview(self, step: int = 1) -> np.ndarray:
        """A (lines, samples, 3) uint8 picture of every ``step``-th line and sample. A cube's contrast is stretched."""
        values = self.image(self.display_bands(), step)
        finite = np.count_nonzero(np.isfinite(values))
        if self.quantity != "colour" and finite:
            sample = values.flat[:: math.ceil(finite / 30_000)]
            sample = sample[np.isfinite(sample)]
            # The 98th percentile becomes white, and a gamma of 0.7 brightens the dark parts.
            white = np.quantile(sample, 0.98) if len(sample) else 1
            values /= white if white > 0 else 1
            values = np.power(values.clip(0, 1, out=values), np.float32(0.7), out=values)
        values[np.isnan(values)] = 0
        values *= 255
        return np.rint(values, out=values).astype(np.uint8)

    def raw(self, lines: slice, rows: Columns = slice(None), samples: Columns = slice(None)) -> np.ndarray:
        """The stored, uncalibrated values of the used bands in ``lines``.

        ``rows`` and ``samples`` select pixels within those lines.
        """
        return self.stored()[lines][rows, samples][..., self.kept]

    def calibrated(
        self, raw: np.ndarray, samples: Columns = slice(None), bands: Columns = slice(None)
    ) -> np.ndarray:
        """Calibrate (..., bands) stored numbers to float32, with NaN for missing values and saturated pixels.

        ``samples`` and ``bands`` say which detector elements ``raw`` came from, and so which reference values apply.
        """
        with np.errstate(over="ignore", invalid="ignore"):  # a fill value may be the largest float
            values = self.apply_references(raw.astype(np.float32), samples, bands)
        missing = missing_values(raw, self.ignore)
        if missing is not None:
            values[missing] = np.nan
        saturated = self.saturated(raw, samples, bands)
        if saturated is not None:
            values[saturated] = np.nan
        return values

    def apply_references(
        self, values: np.ndarray, samples: Columns = slice(None), bands: Columns = slice(None)
    ) -> np.ndarray:
        """Calibrate float ``values`` in place as ``(values − dark) · gain``, and return them.

        ``samples`` and ``bands`` say which detector elements the values came from, and so which reference values apply.
        """
        dark, gain = (self.dark, self.gain) if isinstance(samples, slice) else self._contiguous_references
        if dark is not None:
            values -= dark[:, bands][samples]
        if gain is not None:
            values *= gain[:, bands][samples]
        return values

    def saturated(
        self, raw: np.ndarray, samples: Columns = slice(None), bands: Columns = slice(None)
    ) -> np.ndarray | None:
        """A mask of the pixels in (..., bands) ``raw`` that are saturated in any band whose detector element works.

        Returns None if no value reaches the saturation level. ``samples`` and ``bands`` say where ``raw`` came from.
        """
        over = self._at_ceiling(raw)
        if over is None:
            return None
        if self.ignore is not None:
            over &= raw != self.ignore
        for reference in (self.dark, self.gain):
            if reference is not None:
                over &= np.isfinite(reference[:, bands][samples])
        return np.asarray(over.any(axis=-1))

    def usable(self, raw: np.ndarray, peak: float | None = None) -> np.ndarray | bool:
        """A mask of the stored values that are neither saturated nor missing, or simply True if all are usable.

        ``peak`` is the maximum of ``raw``, if the caller has computed it already.
        """
        saturated = self._at_ceiling(raw, peak)
        usable = True if saturated is None else ~saturated
        missing = missing_values(raw, self.ignore)
        return usable if missing is None else usable & ~missing

    def _at_ceiling(self, raw: np.ndarray, peak: float | None = None) -> np.ndarray | None:
        """A mask of the stored values that reach the saturation level; None if none does. ``peak`` is their maximum."""
        if self.ceiling is None or not raw.size:
            return None
        ceiling = self.ceiling
        peak = np.fmax.reduce(raw, axis=None) if peak is None else peak
        # If the whole file's maximum (_peak) equals a 12-bit or 14-bit camera's limit, that is the saturation level.
        # It takes a pass over the file, so it is computed only if this piece's maximum suggests it.
        may_be_clipped = self.possible_ceilings and peak in (*self.possible_ceilings, self.ignore)
        if may_be_clipped and self._peak in self.possible_ceilings:
            ceiling = self._peak
        return raw >= ceiling if peak >= ceiling else None

    @cached_property
    def bands_in_file(self) -> np.ndarray:
        """For each band that the scan uses, its index among all the bands in the file."""
        return np.arange(self.stored().shape[2])[self.kept]

    @cached_property
    def _contiguous_references(self) -> list[np.ndarray | None]:
        """The calibration arrays ``dark`` and ``gain`` in C order, which is faster for looking up scattered pixels."""
        return [
            None if reference is None else np.ascontiguousarray(reference)
            for reference in (self.dark, self.gain)
        ]

    @cached_property
    def _peak(self) -> float:
        """The largest stored value in the whole file, apart from the no-data value."""
        pieces = (self.stored()[lines] for lines in self.line_slices())
        return max(
            float(piece.max(initial=0, where=self.ignore is None or piece != self.ignore)) for piece in pieces
        )


class LabelSums:
    """Running sums of spectra for the labels 0 to ``count`` − 1, from which their mean spectra follow.

    A saturated pixel is left out entirely. A dead pixel is left out only in the bands that it lacks.

    Attributes:
        pixels: (count,) the number of pixels that were summed for each label.
        saturated: (count,) the number of saturated pixels.
        dead: (count,) the number of pixels that lack at least one band.
    """

    def __init__(self, count: int, bands: int) -> None:
        self._sums = np.zeros((count, bands))
        self._counts = np.zeros(self._sums.shape, np.int64)
        self.pixels, self.saturated, self.dead = np.zeros((3, count), np.int64)

    @property
    def spectra(self) -> np.ndarray:
        """The (labels, bands) mean spectra; NaN where a label has no usable value."""
        with np.errstate(invalid="ignore"):
            return self._sums / self._counts

    def merge(self, other: "LabelSums", labels: Sequence[int]) -> None:
        """Add the sums and counts of ``other``. Its label i is added to ``labels[i]`` here."""
        for name, totals in vars(self).items():
            totals[labels] += getattr(other, name)

    def add_box(self, scan: Scan, box: Window, mask: np.ndarray, label: int) -> None:
        """Add the spectra of the pixels under ``mask`` to the sums of ``label``. ``mask`` covers the scan's ``box``.

        Calibration is linear and constant down a column, so it is applied once, to each column's mean.
        """
        stored = scan.stored()[box]
        total = np.zeros_like(stored[0][:, scan.kept], np.float64)
        counts = np.zeros(len(total), np.int64)
        # A few lines at a time fit the CPU's cache.
        height = min(_SUMMED_LINES, math.ceil(CACHED_VALUES / total.size))
        for top in range(0, len(stored), height):
            raw = stored[top : top + height][..., scan.kept]
            used = mask[top : top + height]
            if not used.any():
                continue
            if raw.dtype.kind != "f":
                raw = raw.copy(order="K")  # contiguous integers are checked and converted faster
            usable = scan.usable(raw)
            values = raw.astype(np.promote_types(raw.dtype, np.float32), copy=False)
            if not isinstance(usable, bool):  # pixels with a saturated or missing value are added singly
                is_complete = usable.all(axis=2)
                rows, samples = np.nonzero(used & ~is_complete)
                self._add_pixels(scan, raw[rows, samples], samples + box[1].start, np.full(len(rows), label))
                used = used & is_complete
                values = np.where(usable, values, 0)
            weights = used.astype(values.dtype)
            total += np.einsum("lsb,ls->sb", values, weights)
            counts += weights.sum(axis=0).astype(np.int64)
        total /= np.maximum(counts, 1)[:, None]
        self._add_to_label(label, scan.apply_references(total, box[1]), counts)

    def _add_pixels(self, scan: Scan, raw: np.ndarray, samples: np.ndarray, labels: np.ndarray) -> None:
        """Calibrate (pixels, bands) stored spectra, and add each to the sums of its label.

        ``samples`` gives each pixel's image column. Saturated pixels are counted, and not summed.
        """
        saturated = scan.saturated(raw, samples)
        if saturated is not None:
            self.saturated += np.bincount(labels[saturated], minlength=len(self.saturated))
            raw = raw[~saturated]
            samples = samples[~saturated]
            labels = labels[~saturated]
        self._add_spectra(scan.calibrated(raw, samples), labels, 1)

    def _add_spectra(self, values: np.ndarray, labels: np.ndarray, weight: int) -> None:
        """Add (rows, bands) calibrated spectra to the sums of their (rows,) labels. Label 0 is skipped.

        Each row is the mean of ``weight`` pixels.
        """
        for label in np.unique(labels[labels > 0]):
            under = labels == label
            labelled = values if under.all() else values[under]
            self._add_to_label(label, labelled, np.full(len(labelled), weight))

    def _add_to_label(self, label: int, values: np.ndarray, weights: np.ndarray) -> None:
        """Add (rows, bands) calibrated spectra to one label. Row i is the mean of ``weights[i]`` pixels.

        A band that is NaN is skipped, and the row's pixels are then counted as dead.
        """
        total = np.einsum("rb,r->b", values, weights, dtype=np.float64)
        pixels = count = weights.sum()
        if np.isnan(total).any():
            gaps = np.isnan(values)
            total = weights @ np.where(gaps, 0, values)
            count = weights @ ~gaps
            pixels = weights[~gaps.all(axis=1)].sum()
            self.dead[label] += weights[gaps.any(axis=1)].sum()
        self._sums[label] += total
        self._counts[label] += count
        self.pixels[label] += pixels


class ScanSums(LabelSums):
    """The mean spectrum and the pixel counts of every label in a scan's label image.

    Each pixel is summed in the fastest of three ways that applies: with its whole column, with its label's bounding
    box, or singly.
    """

    def __init__(self, scan: Scan, labels: np.ndarray, count: int, read: Sequence[Pixels] = ()) -> None:
        """Read the scan and sum its pixels by label.

        Args:
            scan: The scan.
            labels: (lines, samples) integers below ``count``. Pixels with 0 are left out.
            count: The number of labels, including 0.
            read: Pixels whose spectra are in memory already, and need not be read again.
        """
        super().__init__(count, len(scan.wavelengths))
        labels = labels.copy() if read else labels
        for where, values in read:
            self._add_spectra(values, labels.flat[where], 1)
            labels.flat[where] = 0
        height = scan.line_slices()[0].stop
        for lines in scan.line_slices(4 * PIECE_VALUES):  # with long slices, few objects are cut in two
            remaining = np.array(labels[lines])
            for top in range(0, len(remaining), height):
                part = remaining[top : top + height]
                self._add_columns(scan, slice(lines.start + top, lines.start + top + len(part)), part)
            if remaining.any():
                self._add_boxes(scan, lines, remaining)
            if remaining.any():
                rows, samples = np.nonzero(remaining)
                self._add_pixels(scan, scan.raw(lines, rows, samples), samples, remaining[rows, samples])

    def _add_columns(self, scan: Scan, lines: slice, labels: np.ndarray) -> None:
        """Add to the sums each image column whose pixels have one label in all of ``lines``.

        This is the fastest way to sum. Those columns are set to 0 in ``labels``, so that they are not added again.
        """
        is_uniform = (labels == labels[0]).all(axis=0) & (labels[0] > 0)
        if is_uniform.mean() < 0.1:  # with so few columns, reading whole lines saves no time
            return
        raw = scan.raw(lines)
        peak = int(raw.max()) if raw.dtype.kind == "u" else None
        usable = scan.usable(raw, peak)
        if not isinstance(usable, bool):
            is_uniform &= usable.all(axis=(0, 2))
        with np.errstate(invalid="ignore", over="ignore"):
            mean = scan.apply_references(_sum_lines(raw, peak) / len(raw))
        self._add_spectra(mean if is_uniform.all() else mean[is_uniform], labels[0, is_uniform], len(raw))
        labels[:, is_uniform] = 0

    def _add_boxes(self, scan: Scan, lines: slice, labels: np.ndarray) -> None:
        """Add to the sums each label that fills enough of its bounding box within ``lines``, by reading that box.

        Those labels are set to 0 in ``labels``, so that they are not added again.
        """
        where = np.flatnonzero(labels > 0)
        coordinates = np.divmod(where, labels.shape[1])
        pixel_labels = labels.ravel()[where].astype(np.intp)
        sizes = np.bincount(pixel_labels)
        starts = np.full((2, len(sizes)), max(labels.shape))
        stops = np.zeros_like(starts)
        for axis, coordinate in enumerate(coordinates):
            np.minimum.at(starts[axis], pixel_labels, coordinate)
            np.maximum.at(stops[axis], pixel_labels, coordinate + 1)
        for label in np.flatnonzero(sizes > _MIN_BOX_FILL * np.prod(stops - starts, axis=0)).tolist():
            top, left = starts[:, label]
            bottom, right = stops[:, label]
            part = labels[top:bottom, left:right]
            mask = part == label
            self.add_box(
                scan, (slice(lines.start + top, lines.start + bottom), slice(left, right)), mask, label
            )
            part[mask] = 0


def _sum_lines(raw: np.ndarray, peak: int | None) -> np.ndarray:
    """Sum stored (lines, samples, bands) values over the lines. ``peak`` is their maximum, if they are unsigned.

    Converting to a wider type costs more than adding. So unsigned values are first added in their own type, in
    groups of as many lines as cannot overflow it: 16 lines for a 12-bit camera.
    """
    wide = np.int32 if raw.dtype.itemsize <= 2 and len(raw) < 2**15 else np.float64
    group = 1 if peak is None else np.iinfo(raw.dtype).max // max(peak, 1)
    if group < 2:
        return raw.sum(axis=0, dtype=wide)
    total: np.ndarray = np.zeros_like(raw[0], wide)
    for start in range(0, len(raw), group):
        total += raw[start : start + group].sum(axis=0, dtype=raw.dtype.name)
    return total


def interpolate_missing_bands(pixels: np.ndarray, wavelengths: np.ndarray) -> np.ndarray:
    """Fill the NaN bands of (pixels, bands) spectra in place, by linear interpolation over ``wavelengths``.

    A pixel that lacks over a quarter of its bands is left unchanged.

    Returns:
        (pixels,) true for the pixels that now have every band.
    """
    is_complete = ~np.isnan(pixels @ np.ones(pixels.shape[1], pixels.dtype))
    incomplete = np.flatnonzero(~is_complete)
    gaps = np.isnan(pixels[incomplete])
    is_fillable = gaps.mean(axis=1) <= 0.25
    incomplete = incomplete[is_fillable]
    gaps = gaps[is_fillable]
    # Pixels from one column of the detector lack the same bands.
    packed = np.packbits(gaps, axis=1)
    _, first, pattern = np.unique(
        packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    for number, example in enumerate(first):
        rows = incomplete[pattern == number, None]
        dead = gaps[example]
        live = np.flatnonzero(~dead)
        position = np.interp(wavelengths[dead], wavelengths[live], np.arange(len(live)))
        below, above = (pixels[rows, live[side(position).astype(int)]] for side in (np.floor, np.ceil))
        pixels[rows, np.flatnonzero(dead)] = below + (above - below) * (position % 1)
    is_complete[incomplete] = True
    return is_complete
