"""``roi=plots``: the polygons of a field's plots, laid over a mosaic.

A mosaic may be far larger than the memory, and plots may overlap, so there is no label image. The mosaic is read once,
window by window, and each window gives its part of the plots that cross it.
"""

import io
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsinet.errors import InputError, number, one_of, some
from hsinet.formats.cubes.cube import Header, Place, Window, windows
from hsinet.formats.cubes.gdal import place_of
from hsinet.formats.numbers import is_number, missing_values
from hsinet.formats.polygons import Polygon, Polygons, read_polygons
from hsinet.formats.stored.corrections import Corrections
from hsinet.idle import IdleRule
from hsinet.imaging.indices import GREEN_OVER_RED, INDICES
from hsinet.imaging.regions import MASK_COLOURS, Region, Segmentation
from hsinet.imaging.scan import Scan, Sums
from hsinet.parallel.machine import in_threads

_MOST_BYTES = 400_000_000  # in the windows of all threads together
_PICTURE_SIDE = 1400  # pixels, at most
_FEW_BANDS = 16
_MOST_NAMES = 400  # in the picture
_WHOLE = 0.95  # a plot of which less is imaged is named
# These are columns of the table, or mean something to other regions of interest.
_OWN_COLUMNS = (
    "id",
    "file",
    "region",
    "quantity",
    "review",
    "cover",
    "imaged_share",
    "paint",
    "well",
    "empty",
)


class Part(NamedTuple):
    """The part of a plot that lies in one window."""

    plot: int  # its number in the field
    box: Window  # around it, in the mosaic
    scan: Scan  # of the box
    inside: np.ndarray  # (lines, samples) of the box: which pixels the polygon holds


class PartMasks(NamedTuple):
    """(lines, samples) masks of a part's pixels."""

    imaged: np.ndarray  # those that have data
    green: np.ndarray | None  # None where the bands cannot tell
    soil: np.ndarray | None
    used: np.ndarray  # those that are averaged


@dataclass
class Plots:
    """The ROI that polygons draw on a georeferenced scan: one row for each, of the pixels whose centres it holds.

    Attributes:
        soil: ``drop`` leaves out the pixels that are no green plant, where the bands can tell; ``keep`` does not.
        min_ndvi: The least NDVI of a green plant.
        layer, id_field: As for ``read_polygons``.
    """

    soil: str = "drop"
    min_ndvi: float = 0.4
    layer: str | None = None
    id_field: str | None = None
    file: Path | None = None

    idle_rules = (
        IdleRule("roi.min_ndvi", lambda use: use.lacks("ndvi"), "without a red and an infrared band."),
    )

    def __post_init__(self) -> None:
        one_of("roi.soil", self.soil, ("drop", "keep"))
        number("roi.min_ndvi", self.min_ndvi, least=-1, below=1)

    def field(self, scan: Scan) -> "Field":
        """The plots that lie on this scan."""
        if self.file is None:
            raise InputError(f"The plots of {scan.file} are unknown. Name their polygons with --plots.")
        place = place_of(scan.cube.header) if scan.cube else None
        if place is None:
            raise InputError(
                f"{scan.file} has no georeference, so the plots cannot be placed on it. Export the mosaic as a "
                "GeoTIFF, or as ENVI with map info. For a scan in the lab, draw a --mask."
            )
        polygons = read_polygons(self.file, self.id_field, self.layer)
        return Field(self, scan, polygons, _in_pixels(polygons, place, self.file, scan))

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """The plots as a label image, for maps. Where two overlap, the later one has the pixels."""
        plots = self.field(scan)
        plots.measure()
        labels = np.zeros(scan.shape, np.uint16)
        for part, used in plots.used_pixels():
            labels[part.box][used] = part.plot + 1
        regions = [Region(name, {"": label}) for label, name in enumerate(plots.ids, 1)]
        return Segmentation(labels, regions, notes=plots.notes)


def _in_pixels(polygons: Polygons, place: Place, file: Path, scan: Scan) -> list[list[Polygon]]:
    """The polygons with (sample, line) for their corners."""
    import rasterio
    from rasterio.warp import transform

    if polygons.crs is None and place.crs is not None:
        raise InputError(
            f"{file} has no coordinate system, and {scan.file.name} is in {_crs_name(place.crs)}. Assign the plots "
            "theirs in a GIS, and export them again. A shapefile keeps it in the .prj file beside it."
        )
    rings = [ring for shape in polygons.shapes for part in shape for ring in part]
    x, y = np.concatenate(rings).T
    if place.crs is None:
        polygons.notes.append(
            "The mosaic names no coordinate system, and is taken to share that of the plots."
        )
    elif polygons.crs != place.crs:
        try:
            with rasterio.Env():  # without it, GDAL prints its errors too
                x, y = np.array(transform(polygons.crs, place.crs, x, y))
        except Exception as error:  # rasterio's kinds for this are private
            raise InputError(
                f"The plots of {file} cannot be moved from {_crs_name(polygons.crs)} to {_crs_name(place.crs)}, "
                f"the system of {scan.file.name} ({error}). Check that each has the right one."
            ) from error
    corners = _apply_affine(~place.transform, x, y).T
    moved = iter(np.split(corners, np.cumsum([len(ring) for ring in rings])))
    shapes = [[[next(moved) for _ in part] for part in shape] for shape in polygons.shapes]
    if not np.isfinite(corners).all() or not any(_overlap(_box(shape), _whole(scan)) for shape in shapes):
        lines, samples = scan.shape
        edges = _apply_affine(
            place.transform, np.array([0, 0, samples, samples]), np.array([0, lines, 0, lines])
        )
        raise InputError(
            f"No plot of {file} lies on {scan.file}. In the mosaic's coordinates ({_crs_name(place.crs)}), it covers "
            f"{_describe_extent(*edges)}, and the plots cover {_describe_extent(x, y)}. Check that they show "
            f"the same field, that the plots are in {_crs_name(polygons.crs)} as their file says, and that x comes "
            "before y."
        )
    return shapes


def _apply_affine(affine: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(2, points) x and y after an affine transform."""
    return np.array([affine.a * x + affine.b * y + affine.c, affine.d * x + affine.e * y + affine.f])


def _crs_name(crs: Any) -> str:
    if crs is None:
        return "an unknown system"
    return ":".join(code) if (code := crs.to_authority()) else crs.to_wkt().split('"')[1]


def _describe_extent(x: np.ndarray, y: np.ndarray) -> str:
    return f"x {x.min():.8g} to {x.max():.8g} and y {y.min():.8g} to {y.max():.8g}"


def _whole(scan: Scan) -> Window:
    return slice(0, scan.shape[0]), slice(0, scan.shape[1])


def _box(shape: list[Polygon], margin: float = 0) -> Window:
    """The window around a shape, with a margin that is this share of its longer side."""
    corners = np.concatenate([part[0] for part in shape])
    room = margin * np.ptp(corners, axis=0).max()
    left, top = map(math.floor, corners.min(axis=0) - room)
    right, bottom = map(math.ceil, corners.max(axis=0) + room)
    return slice(top, bottom), slice(left, right)


def _overlap(first: Window, second: Window) -> Window | None:
    lines, samples = (
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )
    return (lines, samples) if lines.start < lines.stop and samples.start < samples.stop else None


def _within(inner: Window, outer: Window) -> Window:
    """``inner``, counted from the corner of ``outer``."""
    lines, samples = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
    return lines, samples


def _size(window: Window) -> tuple[int, int]:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def covered(shape: list[Polygon], box: Window) -> np.ndarray:
    """(lines, samples) which pixels of a box have their centres in a shape, whose corners are (sample, line).

    It gives what GDAL's rasterizer does. A call of that costs more than reading and averaging a plot.
    """
    lines, samples = _size(box)
    centres = np.arange(box[0].start, box[0].stop) + 0.5
    masks = []
    for part in shape:
        x, y = np.concatenate([ring[:-1] for ring in part]).T[..., None]
        next_x, next_y = np.concatenate([ring[1:] for ring in part]).T[..., None]
        edge, line = np.nonzero((y <= centres) != (next_y <= centres))
        x, y, width, height = (values.take(edge) for values in (x, y, next_x - x, next_y - y))
        crossing = np.floor(x + (centres[line] - y) * width / height + 0.5)
        # Along the lines, each crossing of an edge leads into the shape or out of it.
        turns = line * samples + (crossing - box[1].start).clip(0, samples).astype(int)
        runs = np.diff(np.sort(np.concatenate([turns, [0, lines * samples]])))
        masks.append(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(lines, samples))
        # GDAL also takes the pixels whose centres lie exactly on a level edge of the outline.
        if (part[0][:, 1] % 1 == 0.5).any():
            _add_level_edges(masks[-1], part[0], box)
    return reduce(np.logical_or, masks)


def _add_level_edges(mask: np.ndarray, outline: np.ndarray, box: Window) -> None:
    """Set, in the mask of a box, the pixels whose centres lie on a level edge of the (corners, 2) outline."""
    for (x, y), (next_x, next_y) in pairwise(outline.tolist()):
        if y == next_y and y % 1 == 0.5 and box[0].start < y < box[0].stop:
            left, right = sorted(max(0, math.floor(end + 0.5) - box[1].start) for end in (x, next_x))
            mask[int(y - box[0].start), left:right] = True


def _area(shape: list[Polygon]) -> float:
    """In pixels, by the shoelace formula."""
    total = 0.0
    for part in shape:
        areas = [abs(ring[:-1, 0] @ ring[1:, 1] - ring[1:, 0] @ ring[:-1, 1]) / 2 for ring in part]
        total += areas[0] - sum(areas[1:])
    return total


@dataclass
class PlotSums:
    """What the pixels of all plots add up to. The counts are (plots,)."""

    means: Sums
    inside: np.ndarray  # pixels in the polygon
    imaged: np.ndarray  # those of them that have data
    green: np.ndarray
    soil: np.ndarray

    @classmethod
    def empty(cls, plots: int, bands: int) -> "PlotSums":
        return cls(Sums(plots, bands), *np.zeros((4, plots), np.int64))

    def merge(self, other: "PlotSums", plots: list[int]) -> None:
        self.means.merge(other.means, plots)
        for name in ("inside", "imaged", "green", "soil"):
            getattr(self, name)[plots] += getattr(other, name)


class Field:
    """The plots that lie on one mosaic, numbered from 0 in the order of their file."""

    def __init__(self, roi: Plots, scan: Scan, polygons: Polygons, shapes: list[list[Polygon]]) -> None:
        self.scan = scan
        self.notes = list(polygons.notes)
        boxes = list(map(_box, shapes))
        is_on = [_overlap(box, _whole(scan)) is not None for box in boxes]
        if missed := [name for name, on in zip(polygons.ids, is_on, strict=True) if not on]:
            self.notes.append(f"Plots that lie off the mosaic get no row ({len(missed):,}): {some(missed)}.")
        kept = np.flatnonzero(is_on).tolist()
        self.ids = [polygons.ids[plot] for plot in kept]
        self._fields = [polygons.facts[plot] for plot in kept]
        self._shapes = [shapes[plot] for plot in kept]
        self._boxes = [boxes[plot] for plot in kept]
        self._bounds = np.array(
            [[box[0].start, box[0].stop, box[1].start, box[1].stop] for box in self._boxes]
        ).T
        self._header: Header = scan.cube.header  # type: ignore[union-attr]
        self._greenness = _Greenness.of(scan, roi.min_ndvi)
        self._drops_soil = roi.soil == "drop" and self._greenness is not None
        around = _box([part for shape in self._shapes for part in shape], margin=0.03)
        self._extent = _overlap(around, _whole(scan)) or _whole(scan)

    def measure(self, picture: "FieldPicture | None" = None) -> PlotSums:
        """Read the mosaic and add up each plot. The notes then say what was left out."""
        header = self._header
        every = self._windows()
        # GDAL holds a packed window, and a copy, beside ours.
        size = (
            max(math.prod(_size(window)) for window in every)
            * header.shape[2]
            * header.dtype.itemsize
            * (3 if header.block else 1)
        )
        readers = threading.Semaphore(max(1, _MOST_BYTES // size))
        total = PlotSums.empty(len(self.ids), len(self.scan.wavelengths))
        with in_threads(partial(self._measure_window, readers, picture), every) as measured:
            for plots, sums in measured:
                total.merge(sums, plots)
        if not total.imaged.any():
            raise InputError(
                f"No plot holds a pixel with data in {self.scan.file}. Look at the plots over the mosaic in a GIS."
            )
        if self._drops_soil and not total.green.any():
            self._drops_soil = False
            self.notes.append("No plot has a green pixel, so soil is not left out.")
            return self.measure(picture)
        if self._greenness is None:
            self.notes.append(
                "Soil is not left out, and no cover is given: that needs a red and an infrared band, or red, "
                "green and blue."
            )
        elif self._drops_soil:
            cover = total.green.sum() / (total.green.sum() + total.soil.sum())
            self.notes.append(
                f"Soil is left out: green plants {self._greenness.rule}, and cover {cover:.0%} of the plots. "
                "For a ripe crop, or to use every pixel, add roi.soil=keep."
            )
        if cut := [
            name for name, share in zip(self.ids, self._imaged_shares(total), strict=True) if share < _WHOLE
        ]:
            self.notes.append(
                f"Plots that are not wholly on the mosaic, as imaged_share says ({len(cut):,}): {some(cut)}."
            )
        return total

    def facts(self, sums: PlotSums, taken: list[str]) -> list[dict[str, Any]]:
        """Each plot's id, fields, cover and imaged share. A field whose name is ``taken`` gets an ending."""
        reserved = {*_OWN_COLUMNS, *taken}
        with np.errstate(invalid="ignore"):
            covers = sums.green / (sums.green + sums.soil)
        rows = []
        for name, fields, cover, share in zip(
            self.ids, self._fields, covers, self._imaged_shares(sums), strict=True
        ):
            row: dict[str, Any] = {"id": name}
            for key, value in fields.items():
                is_reserved = key.lower() in reserved or key.lower().endswith("pixels") or is_number(key)
                row[f"{key}_of_plot" if is_reserved else key] = value
            if self._greenness:
                row["cover"] = round(float(cover), 6)
            rows.append(row | {"imaged_share": round(float(share), 3)})
        return rows

    def used_pixels(self) -> Iterator[tuple[Part, np.ndarray]]:
        """Each part of each plot, with the mask of the pixels that ``measure`` has averaged."""
        for window in self._windows():
            if plots := self._plots_in(window):
                for part in self._parts(window, self.scan.window(window), plots):
                    yield part, self._masks_of(part.scan, part.inside).used

    def picture(self) -> "FieldPicture":
        """An empty picture of the field, for ``measure`` to fill."""
        return FieldPicture(self.scan, self._extent, self.ids, self._shapes)

    def _windows(self) -> list[Window]:
        cut = (_overlap(window, self._extent) for window in windows(self._header.shape, self._header.block))
        return [window for window in cut if window]

    def _plots_in(self, window: Window) -> list[int]:
        """The plots whose boxes reach into a window."""
        lines, samples = window
        top, bottom, left, right = self._bounds
        return np.flatnonzero(
            (top < lines.stop) & (bottom > lines.start) & (left < samples.stop) & (right > samples.start)
        ).tolist()

    def _parts(self, window: Window, piece: Scan, plots: list[int]) -> Iterator[Part]:
        for plot in plots:
            if box := _overlap(self._boxes[plot], window):
                yield Part(
                    plot, box, _by_band(piece.window(_within(box, window))), covered(self._shapes[plot], box)
                )

    def _measure_window(
        self, readers: threading.Semaphore, picture: "FieldPicture | None", window: Window
    ) -> tuple[list[int], PlotSums]:
        """The plots that cross a window, and their sums in it."""
        plots = self._plots_in(window)
        sums = PlotSums.empty(len(plots), len(self.scan.wavelengths))
        if not plots:
            return plots, sums
        with readers:
            piece = self.scan.window(window)
            for part in self._parts(window, piece, plots):
                row = plots.index(part.plot)
                pixels = self._masks_of(part.scan, part.inside)
                sums.inside[row] = np.count_nonzero(part.inside)
                sums.imaged[row] = np.count_nonzero(pixels.imaged)
                if pixels.green is not None and pixels.soil is not None:
                    sums.green[row] = np.count_nonzero(pixels.green)
                    sums.soil[row] = np.count_nonzero(pixels.soil)
                sums.means.add_box(part.scan, _whole(part.scan), pixels.used, row)
            if picture:
                thinned = piece.window(picture.thinning(window))
                picture.add(window, thinned, self._masks_of(thinned, np.ones(thinned.shape, bool)).used)
        return plots, sums

    def _masks_of(self, scan: Scan, inside: np.ndarray) -> PartMasks:
        imaged = _with_data(scan, inside)
        if self._greenness is None:
            return PartMasks(imaged, None, None, imaged)
        index = self._greenness.of_pixels(scan)  # NaN where a band is saturated or missing
        green = imaged & (index > self._greenness.threshold)
        soil = imaged & (index <= self._greenness.threshold)
        return PartMasks(imaged, green, soil, imaged & ~soil if self._drops_soil else imaged)

    def _imaged_shares(self, sums: PlotSums) -> np.ndarray:
        """(plots,) the share of each plot that has data."""
        areas = sums.inside.astype(float)
        for plot, box in enumerate(self._boxes):
            if _overlap(box, _whole(self.scan)) != box:
                areas[plot] = max(areas[plot], _area(self._shapes[plot]))
        return sums.imaged / np.maximum(areas, 1)


def _by_band(scan: Scan) -> Scan:
    """A small scan with each band's values side by side, if it has few. NumPy is slow along a short axis."""
    values = scan.stored()
    if values.shape[2] > _FEW_BANDS or values.strides[1] == values.itemsize:
        return scan
    planes = np.ascontiguousarray(values.transpose(2, 0, 1))
    return replace(scan, stored=lambda: planes.transpose(1, 2, 0))


def _with_data(scan: Scan, inside: np.ndarray) -> np.ndarray:
    """Those of the pixels ``inside`` that have a band which is neither missing nor a mosaic's padding.

    Padding has one value in every band. That is 0 or, where there are enough bands to tell, white or negative.
    """
    stored = scan.stored()
    first = stored[..., scan.bands_in_file[0]]
    if len(scan.bands_in_file) < 3:
        may_be_padding = first == 0
    else:
        may_be_padding = (first <= 0) | (first == (255 if stored.itemsize == 1 else 65535))
    blank = inside
    for band in scan.bands_in_file:
        values = stored[..., band]
        is_padding = may_be_padding & (values == first) if may_be_padding.any() else may_be_padding
        missing = missing_values(values, scan.ignore)
        blank = blank & (is_padding if missing is None else missing | is_padding)
        if not blank.any():
            return inside
    return inside & ~blank


class _Greenness(NamedTuple):
    """The test that tells green plants from soil."""

    bands: list[Any]
    formula: Callable[[np.ndarray], np.ndarray]
    threshold: float
    rule: str

    @classmethod
    def of(cls, scan: Scan, min_ndvi: float) -> "_Greenness | None":
        """None if the scan lacks the bands for any test."""
        for index, threshold, rule in (
            (INDICES["ndvi"], min_ndvi, f"have an NDVI over {min_ndvi:g}"),
            (GREEN_OVER_RED, 0, "have more excess green than excess red"),
        ):
            if None not in (bands := index.nearest(scan.wavelengths)):
                return cls(bands, index.of, threshold, rule)
        return None

    def of_pixels(self, scan: Scan) -> np.ndarray:
        """(lines, samples), above the threshold on green plants."""
        return self.formula(scan.few_bands(self.bands))


@dataclass
class FieldPicture:
    """A picture of the plots on their mosaic, which is filled window by window."""

    scan: Scan
    extent: Window
    ids: list[str]
    shapes: list[list[Polygon]]
    _step: int = field(init=False)

    def __post_init__(self) -> None:
        self._step = math.ceil(max(_size(self.extent)) / _PICTURE_SIDE)
        size = [math.ceil(side / self._step) for side in _size(self.extent)]
        self._bands = np.sort(self.scan.shown_bands())
        self._values = np.full((3, *size), np.nan, np.float32).transpose(1, 2, 0)
        self._left_out = np.zeros(size, bool)

    def thinning(self, window: Window) -> Window:
        """The lines and samples of a window that the picture shows, counted within it."""
        inner = _within(window, self.extent)
        lines, samples = (slice(-part.start % self._step, None, self._step) for part in inner)
        return lines, samples

    def add(self, window: Window, thinned: Scan, used: np.ndarray) -> None:
        """Fill in a window, from the scan of its ``thinning`` and the mask of the pixels that count."""
        inner = _within(window, self.extent)
        place = tuple(
            slice(math.ceil(part.start / self._step), math.ceil(part.stop / self._step)) for part in inner
        )
        self._values[place] = thinned.few_bands(self._bands)
        self._left_out[place] = ~used

    def jpeg(self) -> bytes:
        """The mosaic with each plot outlined and, where there is room, named. Soil that is left out is dimmed."""
        from PIL import Image, ImageDraw, ImageFont

        shown = Scan.of(self._values, self.scan.wavelengths[self._bands], self.scan.quantity).preview()
        shown >>= self._left_out[..., None].view(np.uint8)
        zoom = max(1, _PICTURE_SIDE // max(shown.shape))
        picture = Image.fromarray(shown.repeat(zoom, axis=0).repeat(zoom, axis=1))
        pen = ImageDraw.Draw(picture)
        font = ImageFont.load_default(13)
        corner = [self.extent[1].start, self.extent[0].start]
        for name, shape in zip(self.ids, self.shapes, strict=True):
            rings = [((ring - corner) * zoom / self._step).clip(-1e5, 1e5) for part in shape for ring in part]
            for ring in rings:
                pen.line(ring.ravel().tolist(), MASK_COLOURS[2])
            if (np.ptp(rings[0], axis=0) > [8 * len(name), 14]).all() and len(self.ids) <= _MOST_NAMES:
                pen.text(
                    tuple(rings[0][:-1].mean(axis=0)),
                    name,
                    "white",
                    font,
                    "mm",
                    stroke_width=1,
                    stroke_fill="black",
                )
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=85, subsampling=0)
        return file.getvalue()
