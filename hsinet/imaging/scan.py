"""A calibrated scan: a cube or a photograph that is read in pieces, never whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsinet.formats.cubes.cube import PIECE_VALUES, Cube, Window
from hsinet.formats.numbers import missing_values

MOST_WHOLE_PIXELS = 200_000_000  # of a scan whose masks are held in memory
CACHED_VALUES = 400_000  # float32 values that stay in the cache
_TRUE_COLOUR = (640.0, 550.0, 465.0)
_CAMERA_CEILINGS = (2**12 - 1, 2**14 - 1)  # headers seldom say that 16 bits hold fewer
_MOST_MAPPED = 400_000_000  # bytes that stay mapped between passes; a larger file is let go piece by piece
_DENSE_BOX = 0.15  # the share of a box that a label must fill for whole columns to be faster than its pixels
_SUMMED_LINES = 256  # so many lines are added in float32, which holds such a sum of 16-bit counts exactly
Columns = slice | np.ndarray


class Pixels(NamedTuple):
    """Some of a scan's pixels, with their spectra."""

    where: np.ndarray  # (pixels,) flat positions in the scan
    values: np.ndarray  # (pixels, bands), none missing


@dataclass(eq=False)
class Scan:
    """A cube or photograph, calibrated as it is read.

    Values are ``(stored − dark) · gain`` in float32. Make one with ``open_scan`` or ``Scan.of``.

    NaN marks what cannot be used: a dead detector element, a value that stands for no data, and all the
    bands of a pixel that is saturated in one of those read.
    """

    file: Path
    stored: Callable[[], np.ndarray]  # gives a (lines, samples, file's bands) view, without reading it
    wavelengths: np.ndarray  # (bands,) nm, rising; a photograph has blue, green and red
    quantity: str  # "reflectance", "relative" (no references) or "colour" (a photograph, 0 to 1)
    kept: Columns = field(default_factory=lambda: slice(None))  # the file's bands behind `wavelengths`
    dark: np.ndarray | None = None  # (samples, bands)
    gain: np.ndarray | None = None  # (samples, bands); NaN where the detector is dead
    ceiling: float | None = None  # stored values from here up are saturated
    suspects: Sequence[int] = ()  # lower ceilings, one of which holds if the scan peaks exactly at it
    ignore: float | None = None
    notes: list[str] = field(default_factory=list)
    cube: Cube | None = None  # where it is stored; None for a plain photograph or an array

    @classmethod
    def of(
        cls, values: np.ndarray, wavelengths: Sequence[float] | np.ndarray, quantity: str = "reflectance"
    ) -> "Scan":
        """A scan of a (lines, samples, bands) array in memory."""
        return cls(Path("array"), lambda: values, np.asarray(wavelengths, dtype=float), quantity)

    @classmethod
    def uncalibrated(cls, cube: Cube, kept: Columns, saturation: float | None) -> "Scan":
        """A scan of a cube's stored values. ``saturation`` is that of a full detector, if it is known."""
        header = cube.header
        counts = header.dtype.kind in "ui"
        declared = saturation or header.ceiling
        return cls(
            header.file,
            cache(cube.values) if header.file_size <= _MOST_MAPPED else cube.values,
            header.wavelengths[kept],
            "relative",
            kept,
            ceiling=declared or (np.iinfo(header.dtype).max if counts else None),
            suspects=_CAMERA_CEILINGS if counts and not declared else (),
            ignore=header.ignore,
            notes=list(header.notes),
            cube=cube,
        )

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Lines and samples."""
        lines, samples, _ = self.cube.header.shape if self.cube else self.stored().shape
        return lines, samples

    def window(self, window: Window) -> "Scan":
        """A part of the scan, for which no more of the file is read than it needs."""
        values = self.cube.window(window) if self.cube else self.stored()[window]
        dark, gain = (None if part is None else part[window[1]] for part in (self.dark, self.gain))
        # A part may peak at a camera's usual ceiling by chance.
        return replace(self, stored=lambda: values, dark=dark, gain=gain, suspects=(), cube=None)

    def nearest(self, wavelengths: Sequence[float] | np.ndarray) -> np.ndarray:
        """The band nearest to each wavelength."""
        return np.abs(self.wavelengths - np.asarray(wavelengths)[:, None]).argmin(axis=1)

    def spans(self, values: int = PIECE_VALUES) -> list[slice]:
        """Runs of lines that cover the scan, each of about so many stored values."""
        lines, samples, bands = self.stored().shape
        step = max(1, values // (samples * bands))
        return [slice(start, min(start + step, lines)) for start in range(0, lines, step)]

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Each run of lines with its (lines, samples, bands) values."""
        for lines in self.spans():
            yield lines, self.calibrated(self.raw(lines))

    def image(self, bands: Sequence[int] | np.ndarray, step: int = 1) -> np.ndarray:
        """(lines, samples, len(bands)) values of a few bands, at every ``step``-th line and sample."""
        bands = np.asarray(bands)
        image = self._empty_image(len(bands), step)
        for lines, values in self._image_pieces(bands, step):
            image[lines] = values
        return image

    def few_bands(self, bands: Sequence[int] | np.ndarray, lines: slice = slice(None)) -> np.ndarray:
        """(lines, samples, len(bands)) values that are read at once: for a small scan, or for a run of lines."""
        bands = np.asarray(bands)
        return self.calibrated(self.stored()[lines][..., self.bands_in_file[bands]], bands=bands)

    def _empty_image(self, layers: int, step: int) -> np.ndarray:
        """(lines, samples, layers), with each layer's values side by side. NumPy is slow along a short axis."""
        size = [math.ceil(side / step) for side in self.shape]
        return np.empty((layers, *size), np.float32).transpose(1, 2, 0)

    def _image_pieces(self, bands: np.ndarray, step: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of the image's lines with their values, each small enough for the cache."""
        samples = slice(None, None, step)
        height = max(1, CACHED_VALUES * step // (self.shape[1] * len(bands)))
        done = 0
        for lines in self.spans(16 * PIECE_VALUES):
            view = self.stored()[lines][-lines.start % step :: step, samples]
            for top in range(0, len(view), height):
                raw = view[top : top + height][..., self.bands_in_file[bands]]
                yield slice(done, done + len(raw)), self.calibrated(raw, samples, bands)
                done += len(raw)

    def binned(self, count: int, width: int = 4, step: int = 1) -> np.ndarray:
        """(lines, samples, at most count) means of ``width`` neighbouring bands, spread over the range.

        A bin is NaN only where none of its bands is usable. ``step`` is as for ``image``.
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
        """(pixels, bands) values at rising flat positions, as ``np.flatnonzero`` gives for a mask."""
        values = np.empty((len(where), len(self.wavelengths if bands is None else bands)), np.float32)
        rows, samples = np.divmod(where, self.shape[1])
        step = CACHED_VALUES // values.shape[1]
        for lines in self.spans(8 * PIECE_VALUES):
            stored = self.stored()
            first, end = np.searchsorted(rows, [lines.start, lines.stop])
            for part in (slice(start, min(start + step, end)) for start in range(first, end, step)):
                if bands is None:
                    values[part] = self.calibrated(
                        stored[rows[part], samples[part]][:, self.kept], samples[part]
                    )
                else:
                    raw = stored[rows[part, None], samples[part, None], self.bands_in_file[bands]]
                    values[part] = self.calibrated(raw, samples[part], bands)
        return values

    def shown_bands(self) -> np.ndarray:
        """The bands to show as red, green and blue: true colour where they allow it, else false colour."""
        low, high = self.wavelengths[[0, -1]]
        visible = low <= 500 and high >= 600
        return self.nearest(_TRUE_COLOUR if visible else low + (high - low) * np.array([0.15, 0.45, 0.75]))

    def preview(self, step: int = 1) -> np.ndarray:
        """(lines, samples, 3) uint8 to look at."""
        values = self.image(self.shown_bands(), step)
        if self.quantity != "colour" and (finite := np.count_nonzero(np.isfinite(values))):
            sample = values.flat[:: math.ceil(finite / 30_000)]
            sample = sample[np.isfinite(sample)]
            white = np.quantile(sample, 0.98) if len(sample) else 1
            values /= white if white > 0 else 1
            values = np.power(values.clip(0, 1, out=values), np.float32(0.7), out=values)
        values[np.isnan(values)] = 0
        values *= 255
        return np.rint(values, out=values).astype(np.uint8)

    def raw(self, lines: slice, rows: Columns = slice(None), samples: Columns = slice(None)) -> np.ndarray:
        """The kept bands of a run of lines, or of some pixels in it, as they were stored."""
        return self.stored()[lines][rows, samples][..., self.kept]

    def calibrated(
        self, raw: np.ndarray, samples: Columns = slice(None), bands: Columns = slice(None)
    ) -> np.ndarray:
        """Values of (..., bands) stored numbers that came from these samples and bands of the detector."""
        with np.errstate(over="ignore", invalid="ignore"):  # a fill value may be the largest float
            values = self.scaled(raw.astype(np.float32), samples, bands)
        if (missing := missing_values(raw, self.ignore)) is not None:
            values[missing] = np.nan
        if (saturated := self.saturated(raw, samples, bands)) is not None:
            values[saturated] = np.nan
        return values

    def scaled(
        self, values: np.ndarray, samples: Columns = slice(None), bands: Columns = slice(None)
    ) -> np.ndarray:
        """Apply the references, in place, to floats on the stored scale."""
        dark, gain = (self.dark, self.gain) if isinstance(samples, slice) else self._by_sample
        if dark is not None:
            values -= dark[:, bands][samples]
        if gain is not None:
            values *= gain[:, bands][samples]
        return values

    def saturated(
        self, raw: np.ndarray, samples: Columns = slice(None), bands: Columns = slice(None)
    ) -> np.ndarray | None:
        """Which of these (..., bands) stored pixels are saturated in a live band; None if none can be."""
        if (over := self._full(raw)) is None:
            return None
        if self.ignore is not None:
            over &= raw != self.ignore
        for reference in (self.dark, self.gain):
            if reference is not None:
                over &= np.isfinite(reference[:, bands][samples])
        return np.asarray(over.any(axis=-1))

    def usable(self, raw: np.ndarray, peak: float | None = None) -> np.ndarray | bool:
        """Which stored values are neither saturated nor missing; plain True if all are.

        ``peak`` is the highest of them, if the caller has found it already.
        """
        usable: np.ndarray | bool = True
        if (full := self._full(raw, peak)) is not None:
            usable = ~full
        if (missing := missing_values(raw, self.ignore)) is not None:
            usable = usable & ~missing
        return usable

    def _full(self, raw: np.ndarray, peak: float | None = None) -> np.ndarray | None:
        if self.ceiling is None or not raw.size:
            return None
        ceiling = self.ceiling
        peak = np.fmax.reduce(raw, axis=None) if peak is None else peak
        # Only a suspicious peak is worth a pass over the whole file.
        if self.suspects and peak in (*self.suspects, self.ignore) and self._peak in self.suspects:
            ceiling = self._peak
        return raw >= ceiling if peak >= ceiling else None

    @cached_property
    def bands_in_file(self) -> np.ndarray:
        """(bands,) the place of each band among those that are stored."""
        return np.arange(self.stored().shape[2])[self.kept]

    @cached_property
    def _by_sample(self) -> list[np.ndarray | None]:
        """The references with each sample's bands side by side, for scattered pixels."""
        return [
            None if reference is None else np.ascontiguousarray(reference)
            for reference in (self.dark, self.gain)
        ]

    @cached_property
    def _peak(self) -> float:
        pieces = (self.stored()[lines] for lines in self.spans())
        return max(
            float(piece.max(initial=0, where=self.ignore is None or piece != self.ignore)) for piece in pieces
        )


class Sums:
    """The mean spectrum and pixel counts under each of ``count`` labels, built up part by part.

    Indexed by label. Saturated pixels are left out whole; dead ones only in the bands that are dead.
    """

    def __init__(self, count: int, bands: int) -> None:
        self._sums = np.zeros((count, bands))
        self._counts = np.zeros(self._sums.shape, np.int64)
        self.pixels, self.saturated, self.dead = np.zeros((3, count), np.int64)

    @property
    def spectra(self) -> np.ndarray:
        """(count, bands); NaN where a label has no usable value."""
        with np.errstate(invalid="ignore"):
            return self._sums / self._counts

    def merge(self, other: "Sums", labels: Sequence[int]) -> None:
        """Add the sums of another part, whose labels are these here."""
        for name, totals in vars(self).items():
            totals[labels] += getattr(other, name)

    def add_box(self, scan: Scan, box: Window, mask: np.ndarray, label: int) -> None:
        """Add the pixels of a box of the scan that are true in its (lines, samples) mask.

        Calibration is linear and the same all down a column, so it is applied once, to the column's mean.
        """
        stored = scan.stored()[box]
        total = np.zeros_like(stored[0][:, scan.kept], np.float64)
        counts = np.zeros(len(total), np.int64)
        # A few lines at a time stay in the cache.
        height = min(_SUMMED_LINES, math.ceil(CACHED_VALUES / total.size))
        for top in range(0, len(stored), height):
            raw = stored[top : top + height][..., scan.kept]
            used = mask[top : top + height]
            if not used.any():
                continue
            values = raw.astype(np.promote_types(raw.dtype, np.float32), copy=False)
            # The copy lies in one piece, so it is searched faster than the stored values.
            usable = scan.usable(raw, None if scan.ceiling is None else np.fmax.reduce(values, axis=None))
            if not isinstance(usable, bool):
                is_whole = usable.all(axis=2)
                rows, samples = np.nonzero(used & ~is_whole)
                self._add_pixels(scan, raw[rows, samples], samples + box[1].start, np.full(len(rows), label))
                used = used & is_whole
                values = np.where(usable, values, 0)
            weights = used.astype(values.dtype)
            total += np.einsum("lsb,ls->sb", values, weights)
            counts += weights.sum(axis=0).astype(np.int64)
        total /= np.maximum(counts, 1)[:, None]
        self._add_label(label, scan.scaled(total, box[1]), counts)

    def _add_pixels(self, scan: Scan, raw: np.ndarray, samples: np.ndarray, labels: np.ndarray) -> None:
        if (saturated := scan.saturated(raw, samples)) is not None:
            self.saturated += np.bincount(labels[saturated], minlength=len(self.saturated))
            raw = raw[~saturated]
            samples = samples[~saturated]
            labels = labels[~saturated]
        self._add(scan.calibrated(raw, samples), labels, 1)

    def _add(self, values: np.ndarray, labels: np.ndarray, weight: int) -> None:
        for label in np.unique(labels[labels > 0]):
            under = labels == label
            labelled = values if under.all() else values[under]
            self._add_label(label, labelled, np.full(len(labelled), weight))

    def _add_label(self, label: int, values: np.ndarray, weights: np.ndarray) -> None:
        """Add (rows, bands) calibrated values, each of which stands for so many pixels."""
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


class Means(Sums):
    """The sums under the labels of a whole scan."""

    def __init__(self, scan: Scan, labels: np.ndarray, count: int, read: Sequence[Pixels] = ()) -> None:
        """``labels`` is (lines, samples), from 0 (left out) to below ``count``. ``read`` is not read again."""
        super().__init__(count, len(scan.wavelengths))
        labels = labels.copy() if read else labels
        for where, values in read:
            self._add(values, labels.flat[where], 1)
            labels.flat[where] = 0
        height = scan.spans()[0].stop
        for lines in scan.spans(4 * PIECE_VALUES):  # so long that few small objects are cut in two
            rest = np.array(labels[lines])
            for top in range(0, len(rest), height):
                part = rest[top : top + height]
                self._add_columns(scan, slice(lines.start + top, lines.start + top + len(part)), part)
            if rest.any():
                self._add_boxes(scan, lines, rest)
            if rest.any():
                rows, samples = np.nonzero(rest)
                self._add_pixels(scan, scan.raw(lines, rows, samples), samples, rest[rows, samples])

    def _add_columns(self, scan: Scan, lines: slice, labels: np.ndarray) -> None:
        """Take the columns that hold one label, and clear them from ``labels``. They need no weights."""
        steady = (labels == labels[0]).all(axis=0) & (labels[0] > 0)
        if steady.mean() < 0.1:
            return
        raw = scan.raw(lines)
        peak = int(raw.max()) if raw.dtype.kind == "u" else None
        if not isinstance(usable := scan.usable(raw, peak), bool):
            steady &= usable.all(axis=(0, 2))
        with np.errstate(invalid="ignore", over="ignore"):
            mean = scan.scaled(_sum_of_lines(raw, peak) / len(raw))
        self._add(mean if steady.all() else mean[steady], labels[0, steady], len(raw))
        labels[:, steady] = 0

    def _add_boxes(self, scan: Scan, lines: slice, labels: np.ndarray) -> None:
        """Take each label that fills enough of its box, and clear it from ``labels``."""
        places = np.nonzero(labels)
        under = labels[places].astype(np.intp)
        sizes = np.bincount(under)
        starts = np.full((2, len(sizes)), max(labels.shape))
        stops = np.zeros_like(starts)
        for axis, place in enumerate(places):
            np.minimum.at(starts[axis], under, place)
            np.maximum.at(stops[axis], under, place + 1)
        for label in np.flatnonzero(sizes > _DENSE_BOX * np.prod(stops - starts, axis=0)).tolist():
            top, left = starts[:, label]
            bottom, right = stops[:, label]
            part = labels[top:bottom, left:right]
            mask = part == label
            self.add_box(
                scan, (slice(lines.start + top, lines.start + bottom), slice(left, right)), mask, label
            )
            part[mask] = 0


def _sum_of_lines(raw: np.ndarray, peak: int | None) -> np.ndarray:
    """(samples, bands) the sum of stored lines. ``peak`` is their highest value, if they are unsigned counts.

    Widening the numbers costs more than adding them. So counts are first added in their own type, in groups of
    as many lines as cannot overflow it: 16 lines for a 12-bit camera.
    """
    wide = np.int32 if raw.dtype.itemsize <= 2 and len(raw) < 2**15 else np.float64
    group = 1 if peak is None else np.iinfo(raw.dtype).max // max(peak, 1)
    if group < 2:
        return raw.sum(axis=0, dtype=wide)
    total: np.ndarray = np.zeros_like(raw[0], wide)
    for start in range(0, len(raw), group):
        total += raw[start : start + group].sum(axis=0, dtype=raw.dtype.name)
    return total


def bridge_gaps(pixels: np.ndarray, wavelengths: np.ndarray) -> np.ndarray:
    """Fill, in place, the dead bands of (pixels, bands) from their neighbours, for steps that need them all.

    Returns which pixels are whole afterwards. One that lacks over a quarter of its bands is left as it is.
    """
    whole = ~np.isnan(pixels @ np.ones(pixels.shape[1], pixels.dtype))
    broken = np.flatnonzero(~whole)
    gaps = np.isnan(pixels[broken])
    few = gaps.mean(axis=1) <= 0.25
    broken = broken[few]
    gaps = gaps[few]
    # Pixels from one column of the detector lack the same bands.
    packed = np.packbits(gaps, axis=1)
    _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), True, True)
    for number, example in enumerate(first):
        rows = broken[pattern == number, None]
        dead = gaps[example]
        live = np.flatnonzero(~dead)
        place = np.interp(wavelengths[dead], wavelengths[live], np.arange(len(live)))
        below, above = (pixels[rows, live[side(place).astype(int)]] for side in (np.floor, np.ceil))
        pixels[rows, np.flatnonzero(dead)] = below + (above - below) * (place % 1)
    whole[broken] = True
    return whole
