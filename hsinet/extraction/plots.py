"""``roi=plots``: average a georeferenced mosaic under the polygons of a field's plots.

A mosaic may be far larger than the memory, and plots may overlap, so no label image is made. The mosaic is read
once, window by window, and each window adds to the plots that cross it.

A plot's *shape* is a list of polygons. Each polygon is a list of closed rings: its outline, then its holes.
"""

import io
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsinet.errors import InputError, check_choice, check_number, first_few
from hsinet.formats.cubes.cube import Georeference, Header, Window, split_into_windows
from hsinet.formats.cubes.gdal import cube_georeference
from hsinet.formats.numbers import is_number, missing_values
from hsinet.formats.polygons import Polygon, Polygons, read_polygons
from hsinet.formats.stored.corrections import Corrections
from hsinet.idle import IdleRule
from hsinet.imaging.indices import GREEN_OVER_RED, INDICES, VegetationIndex
from hsinet.imaging.regions import MASK_COLOURS, Region, Segmentation
from hsinet.imaging.scan import LabelSums, Scan
from hsinet.parallel.machine import map_in_threads

_MAX_WINDOW_BYTES = 400_000_000  # in the windows of all threads together
_PICTURE_SIDE = 1400  # pixels along the longer side, at most
_FEW_BANDS = 16  # up to this many bands, copying a plot into band order saves more time than it costs
_MAX_NAMES = 400  # a field with more plots is drawn without their names
_MIN_IMAGED_SHARE = 0.95  # of a plot's area; a note names the plots with less
# Columns that extract writes. An attribute of the polygons with such a name gets the suffix _of_plot.
_RESERVED_COLUMNS = (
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


class PlotPiece(NamedTuple):
    """The piece of one plot that lies in one window of the mosaic."""

    plot: int  # its number in the field
    box: Window  # its bounding box in the mosaic
    scan: Scan  # of the box
    inside: np.ndarray  # (lines, samples) of the box: which pixels lie inside the polygon


class PieceMasks(NamedTuple):
    """(lines, samples) masks that classify the pixels of a piece of a plot."""

    imaged: np.ndarray  # those that have data
    green: np.ndarray | None  # None, like `soil`, if the scan lacks the bands to separate plants from soil
    soil: np.ndarray | None
    used: np.ndarray  # those that are averaged


@dataclass
class Plots:
    """The regions of interest of a field: one row for each polygon, from the pixels whose centres lie inside it.

    Attributes:
        soil: ``drop`` leaves out the pixels that are not green plants, if the scan has the bands to find them.
            ``keep`` uses all pixels.
        min_ndvi: The NDVI above which a pixel is a green plant.
        layer: The layer to read, in a file with several.
        id_field: The polygons' attribute that gives each plot's id.
        file: The file of polygons.
    """

    soil: str = "drop"
    min_ndvi: float = 0.4
    layer: str | None = None
    id_field: str | None = None
    file: Path | None = None

    # The rule refuses a setting that the user typed but that would have no effect.
    idle_rules = (
        IdleRule("roi.min_ndvi", lambda use: use.lacks("ndvi"), "without a red and an infrared band."),
    )

    def __post_init__(self) -> None:
        check_choice("roi.soil", self.soil, ("drop", "keep"))
        check_number("roi.min_ndvi", self.min_ndvi, least=-1, below=1)

    def field(self, scan: Scan) -> "Field":
        """Read the polygons, and place them on a georeferenced scan."""
        if self.file is None:
            raise InputError(
                f"The plots of {scan.file} are unknown. Give their polygons, as in --plots plots.geojson."
            )
        place = cube_georeference(scan.cube.header) if scan.cube else None
        if place is None:
            raise InputError(
                f"{scan.file} has no georeference, so the plots cannot be placed on it. Export the mosaic as a "
                "GeoTIFF, or as ENVI with map info. For a scan in the lab, paint a label image and use --mask mask.png."
            )
        polygons = read_polygons(self.file, self.id_field, self.layer)
        return Field(self, scan, polygons, _to_pixel_coordinates(polygons, place, self.file, scan))

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """The plots as a label image, for maps and sampled pixels.

        Where two plots overlap, the later one gets the pixels.
        """
        plots = self.field(scan)
        plots.measure()
        labels = np.zeros(scan.shape, np.uint16)
        for piece, used in plots.used_pixels():
            labels[piece.box][used] = piece.plot + 1
        regions = [Region(name, {"": label}) for label, name in enumerate(plots.ids, 1)]
        return Segmentation(labels, regions, notes=plots.notes)


def _to_pixel_coordinates(
    polygons: Polygons, place: Georeference, file: Path, scan: Scan
) -> list[list[Polygon]]:
    """Transform the polygons' corners from their coordinate system to the scan's pixels, as (sample, line).

    ``place`` is the scan's georeference, and ``file`` names the polygons in messages. Raises ``InputError`` if no
    plot lies on the scan. If the scan names no coordinate system, a note is added to ``polygons``.
    """
    import rasterio
    from rasterio.warp import transform

    if polygons.crs is None and place.crs is not None:
        raise InputError(
            f"{file} has no coordinate system, and {scan.file.name} is in {_crs_name(place.crs)}. In a GIS, assign "
            "the plots their coordinate system, and export them again. A shapefile keeps it in the .prj file beside it."
        )
    rings = [ring for shape in polygons.shapes for part in shape for ring in part]
    x, y = np.concatenate(rings).T
    if place.crs is None:
        polygons.notes.append(
            "The mosaic names no coordinate system, so it is assumed to use the same one as the plots."
        )
    elif polygons.crs != place.crs:
        try:
            with rasterio.Env():  # without it, GDAL prints its errors too
                x, y = np.array(transform(polygons.crs, place.crs, x, y))
        except Exception as error:  # rasterio's exception classes for this are private
            raise InputError(
                f"The plots of {file} cannot be converted from {_crs_name(polygons.crs)} to {_crs_name(place.crs)}, "
                f"the system of {scan.file.name} ({error}). Check the coordinate system of both files."
            ) from error
    corners = _apply_affine(~place.transform, x, y).T
    moved = iter(np.split(corners, np.cumsum([len(ring) for ring in rings])))
    shapes = [[[next(moved) for _ in part] for part in shape] for shape in polygons.shapes]
    if not np.isfinite(corners).all() or not any(
        _intersection(_bounding_window(shape), _full_window(scan)) for shape in shapes
    ):
        lines, samples = scan.shape
        edges = _apply_affine(
            place.transform, np.array([0, 0, samples, samples]), np.array([0, lines, 0, lines])
        )
        raise InputError(
            f"No plot of {file} lies on {scan.file}. In the mosaic's coordinates ({_crs_name(place.crs)}), the mosaic "
            f"covers {_describe_extent(*edges)}, and the plots cover {_describe_extent(x, y)}. Check that both show "
            f"the same field, that the plots are in {_crs_name(polygons.crs)} as their file says, and that their "
            "coordinates give x before y."
        )
    return shapes


def _apply_affine(affine: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Apply a rasterio affine transform to points, and return their new x and y as (2, points)."""
    return np.array([affine.a * x + affine.b * y + affine.c, affine.d * x + affine.e * y + affine.f])


def _crs_name(crs: Any) -> str:
    """A coordinate system's name for messages, such as ``EPSG:32633``."""
    if crs is None:
        return "an unknown system"
    code = crs.to_authority()
    # Without a code, the name is the first quoted text of the system's WKT description.
    return ":".join(code) if code else crs.to_wkt().split('"')[1]


def _describe_extent(x: np.ndarray, y: np.ndarray) -> str:
    """The range of some points' x and y coordinates, as text for a message."""
    return f"x {x.min():.8g} to {x.max():.8g} and y {y.min():.8g} to {y.max():.8g}"


def _full_window(scan: Scan) -> Window:
    """The window (line slice, sample slice) that covers a whole scan."""
    return slice(0, scan.shape[0]), slice(0, scan.shape[1])


def _bounding_window(shape: list[Polygon], margin: float = 0) -> Window:
    """The smallest window (line slice, sample slice) that contains some polygons.

    ``margin`` widens it on every side, by that share of its longer side.
    """
    corners = np.concatenate([part[0] for part in shape])
    room = margin * np.ptp(corners, axis=0).max()
    left, top = map(math.floor, corners.min(axis=0) - room)
    right, bottom = map(math.ceil, corners.max(axis=0) + room)
    return slice(top, bottom), slice(left, right)


def _intersection(first: Window, second: Window) -> Window | None:
    """The intersection of two windows (line slice, sample slice); None if they do not overlap."""
    lines, samples = (
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )
    return (lines, samples) if lines.start < lines.stop and samples.start < samples.stop else None


def _relative_window(inner: Window, outer: Window) -> Window:
    """The window ``inner``, with its lines and samples counted from the top left corner of the window ``outer``."""
    lines, samples = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
    return lines, samples


def _window_shape(window: Window) -> tuple[int, int]:
    """The number of lines and of samples in a window (line slice, sample slice)."""
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def rasterize(shape: list[Polygon], box: Window) -> np.ndarray:
    """A (lines, samples) mask of the pixels in the window ``box`` whose centres lie inside a plot's polygons.

    The corners are (sample, line). The result equals that of GDAL's rasterizer, whose calls cost more than reading
    and averaging a plot.
    """
    lines, samples = _window_shape(box)
    centres = np.arange(box[0].start, box[0].stop) + 0.5
    masks = []
    for part in shape:
        x, y = np.concatenate([ring[:-1] for ring in part]).T[..., None]
        next_x, next_y = np.concatenate([ring[1:] for ring in part]).T[..., None]
        edge, line = np.nonzero((y <= centres) != (next_y <= centres))
        x, y, width, height = (values.take(edge) for values in (x, y, next_x - x, next_y - y))
        crossing = np.floor(x + (centres[line] - y) * width / height + 0.5)
        # Along the lines, each crossing of an edge leads into the shape or out of it.
        switches = line * samples + (crossing - box[1].start).clip(0, samples).astype(int)
        runs = np.diff(np.sort(np.concatenate([switches, [0, lines * samples]])))
        masks.append(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(lines, samples))
        # GDAL also takes the pixels whose centres lie exactly on a horizontal edge of the outline.
        if (part[0][:, 1] % 1 == 0.5).any():
            _add_horizontal_edges(masks[-1], part[0], box)
    return reduce(np.logical_or, masks)


def _add_horizontal_edges(mask: np.ndarray, outline: np.ndarray, box: Window) -> None:
    """Set to true, in ``mask``, the pixels whose centres lie exactly on a horizontal edge of a polygon's outline.

    ``mask`` covers the window ``box``. ``outline`` is (corners, 2), as (sample, line).
    """
    for (x, y), (next_x, next_y) in pairwise(outline.tolist()):
        if y == next_y and y % 1 == 0.5 and box[0].start < y < box[0].stop:
            left, right = sorted(max(0, math.floor(end + 0.5) - box[1].start) for end in (x, next_x))
            mask[int(y - box[0].start), left:right] = True


def _polygon_area(shape: list[Polygon]) -> float:
    """The area of a plot's polygons without their holes, in pixels, by the shoelace formula."""
    total = 0.0
    for part in shape:
        areas = [abs(ring[:-1, 0] @ ring[1:, 1] - ring[1:, 0] @ ring[:-1, 1]) / 2 for ring in part]
        total += areas[0] - sum(areas[1:])
    return total


@dataclass
class PlotSums:
    """Running sums for each plot: its spectra, and (plots,) counts of its pixels."""

    means: LabelSums
    inside: np.ndarray  # pixels in the polygon
    imaged: np.ndarray  # those of them that have data
    green: np.ndarray
    soil: np.ndarray

    @classmethod
    def empty(cls, plots: int, bands: int) -> "PlotSums":
        """Sums and counts of zero, for the given numbers of plots and bands."""
        return cls(LabelSums(plots, bands), *np.zeros((4, plots), np.int64))

    def merge(self, other: "PlotSums", plots: list[int]) -> None:
        """Add the sums and counts of ``other``. Its row i is added to plot ``plots[i]`` here."""
        self.means.merge(other.means, plots)
        for name in ("inside", "imaged", "green", "soil"):
            getattr(self, name)[plots] += getattr(other, name)


class Field:
    """The plots that lie on one mosaic, numbered from 0 in the order of their file.

    ``shapes`` holds each plot's polygons in the scan's pixel coordinates.
    """

    def __init__(self, roi: Plots, scan: Scan, polygons: Polygons, shapes: list[list[Polygon]]) -> None:
        """Keep the plots that overlap the scan, and choose the test that separates plants from soil."""
        self.scan = scan
        self.notes = list(polygons.notes)
        boxes = list(map(_bounding_window, shapes))
        is_on = [_intersection(box, _full_window(scan)) is not None for box in boxes]
        if missed := [name for name, on in zip(polygons.ids, is_on, strict=True) if not on]:
            self.notes.append(
                f"Plots that lie off the mosaic get no row ({len(missed):,}): {first_few(missed)}."
            )
        kept = np.flatnonzero(is_on).tolist()
        self.ids = [polygons.ids[plot] for plot in kept]
        self._fields = [polygons.facts[plot] for plot in kept]
        self._shapes = [shapes[plot] for plot in kept]
        self._boxes = [boxes[plot] for plot in kept]
        self._bounds = np.array(
            [[box[0].start, box[0].stop, box[1].start, box[1].stop] for box in self._boxes]
        ).T
        self._header: Header = scan.cube.header  # type: ignore[union-attr]
        self._green_test = _GreenTest.for_scan(scan, roi.min_ndvi)
        self._drops_soil = roi.soil == "drop" and self._green_test is not None
        around = _bounding_window([part for shape in self._shapes for part in shape], margin=0.03)
        self._extent = _intersection(around, _full_window(scan)) or _full_window(scan)

    def measure(self, picture: "FieldPicture | None" = None) -> PlotSums:
        """Read the mosaic, and sum each plot's spectra and pixels. Also fills ``picture``, and adds to ``notes``.

        If soil is to be dropped but no plot has a green pixel, the mosaic is read again with the soil kept.
        """
        header = self._header
        all_windows = self._windows()
        window_pixels = max(math.prod(_window_shape(window)) for window in all_windows)
        copies = 3 if header.block else 1  # for a file in blocks, GDAL holds two more copies of a window
        window_bytes = window_pixels * header.shape[2] * header.dtype.itemsize * copies
        readers = threading.Semaphore(max(1, _MAX_WINDOW_BYTES // window_bytes))
        total = PlotSums.empty(len(self.ids), len(self.scan.wavelengths))
        with map_in_threads(partial(self._measure_window, readers, picture), all_windows) as measured:
            for plots, sums in measured:
                total.merge(sums, plots)
        if not total.imaged.any():
            raise InputError(
                f"No plot contains a pixel with data in {self.scan.file}. Check in a GIS where the plots lie."
            )
        if self._drops_soil and not total.green.any():
            self._drops_soil = False
            self.notes.append("No plot has a green pixel, so soil is not left out.")
            return self.measure(picture)
        if self._green_test is None:
            self.notes.append(
                "Soil is not left out, and the column cover is missing. Telling plants from soil needs a red and an "
                "infrared band, or red, green and blue."
            )
        elif self._drops_soil:
            cover = total.green.sum() / (total.green.sum() + total.soil.sum())
            self.notes.append(
                f"Soil is left out: green plants {self._green_test.rule}, and cover {cover:.0%} of the plots. "
                "For a ripe crop, or to use every pixel, add roi.soil=keep."
            )
        cut = [self.ids[plot] for plot in np.flatnonzero(self._imaged_shares(total) < _MIN_IMAGED_SHARE)]
        if cut:
            self.notes.append(
                f"Plots that are not wholly on the mosaic ({len(cut):,}): {first_few(cut)}. "
                "The column imaged_share gives the share of each plot that has data."
            )
        return total

    def facts(self, sums: PlotSums, taken: list[str]) -> list[dict[str, Any]]:
        """The table's columns for each plot: its id, its polygon's attributes, ``cover`` and ``imaged_share``.

        ``cover`` is the share of green plants among plant and soil pixels, and ``imaged_share`` is the share of the
        plot that has data. An attribute gets the suffix ``_of_plot`` if its name is a number, is in ``taken``, or is
        a column of ``extract``.
        """
        reserved = {*_RESERVED_COLUMNS, *taken}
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
            if self._green_test:
                row["cover"] = round(float(cover), 6)
            rows.append(row | {"imaged_share": round(float(share), 3)})
        return rows

    def used_pixels(self) -> Iterator[tuple[PlotPiece, np.ndarray]]:
        """Yield each piece of each plot, with the mask of its pixels that are averaged.

        A piece is the part of a plot in one window of the mosaic. Call ``measure`` first, since it decides whether soil
        is left out.
        """
        for window in self._windows():
            if plots := self._plots_in_window(window):
                for piece in self._pieces(window, self.scan.window(window), plots):
                    yield piece, self._classify_pixels(piece.scan, piece.inside).used

    def picture(self) -> "FieldPicture":
        """An empty picture of the field, for ``measure`` to fill."""
        return FieldPicture(self.scan, self._extent, self.ids, self._shapes)

    def _windows(self) -> list[Window]:
        """The windows in which the mosaic is read, cut to the area round the plots."""
        cut = (
            _intersection(window, self._extent)
            for window in split_into_windows(self._header.shape, self._header.block)
        )
        return [window for window in cut if window]

    def _plots_in_window(self, window: Window) -> list[int]:
        """The numbers of the plots whose bounding boxes overlap a window of the mosaic."""
        lines, samples = window
        top, bottom, left, right = self._bounds
        return np.flatnonzero(
            (top < lines.stop) & (bottom > lines.start) & (left < samples.stop) & (right > samples.start)
        ).tolist()

    def _pieces(self, window: Window, window_scan: Scan, plots: list[int]) -> Iterator[PlotPiece]:
        """Yield the part of each of ``plots`` that lies in a window of the mosaic.

        ``window_scan`` has the pixels of that window.
        """
        for plot in plots:
            box = _intersection(self._boxes[plot], window)
            if box:
                scan = _with_contiguous_bands(window_scan.window(_relative_window(box, window)))
                yield PlotPiece(plot, box, scan, rasterize(self._shapes[plot], box))

    def _measure_window(
        self, readers: threading.Semaphore, picture: "FieldPicture | None", window: Window
    ) -> tuple[list[int], PlotSums]:
        """Read one window of the mosaic. Returns the numbers of the plots that cross it, and their sums within it.

        ``readers`` limits how many windows are in memory at once. The window is also drawn into ``picture``.
        """
        plots = self._plots_in_window(window)
        sums = PlotSums.empty(len(plots), len(self.scan.wavelengths))
        if not plots:
            return plots, sums
        with readers:
            window_scan = self.scan.window(window)
            for piece in self._pieces(window, window_scan, plots):
                row = plots.index(piece.plot)
                masks = self._classify_pixels(piece.scan, piece.inside)
                sums.inside[row] = np.count_nonzero(piece.inside)
                sums.imaged[row] = np.count_nonzero(masks.imaged)
                if masks.green is not None and masks.soil is not None:
                    sums.green[row] = np.count_nonzero(masks.green)
                    sums.soil[row] = np.count_nonzero(masks.soil)
                sums.means.add_box(piece.scan, _full_window(piece.scan), masks.used, row)
            if picture:
                subsampled = window_scan.window(picture.subsampling(window))
                picture.add(
                    window,
                    subsampled,
                    self._classify_pixels(subsampled, np.ones(subsampled.shape, bool)).used,
                )
        return plots, sums

    def _classify_pixels(self, scan: Scan, inside: np.ndarray) -> PieceMasks:
        """Divide the pixels under ``inside`` into four masks: with data, green plant, soil, and to be averaged."""
        imaged = _pixels_with_data(scan, inside)
        if self._green_test is None:
            return PieceMasks(imaged, None, None, imaged)
        index = self._green_test.vegetation_index.compute(scan.read_bands(self._green_test.bands))
        # The index is NaN where a band is saturated or missing. Such a pixel is neither green nor soil.
        green = imaged & (index > self._green_test.threshold)
        soil = imaged & (index <= self._green_test.threshold)
        return PieceMasks(imaged, green, soil, imaged & ~soil if self._drops_soil else imaged)

    def _imaged_shares(self, sums: PlotSums) -> np.ndarray:
        """For each plot, the share of its area that has data. Any part beyond the mosaic's edge has no data."""
        areas = sums.inside.astype(float)
        for plot, box in enumerate(self._boxes):
            if _intersection(box, _full_window(self.scan)) != box:
                areas[plot] = max(areas[plot], _polygon_area(self._shapes[plot]))
        return sums.imaged / np.maximum(areas, 1)


def _with_contiguous_bands(scan: Scan) -> Scan:
    """A copy of a small scan in which each band is contiguous in memory.

    NumPy is slow along a short last axis. A scan with many bands, or with contiguous bands, is returned unchanged.
    """
    values = scan.stored()
    if values.shape[2] > _FEW_BANDS or values.strides[1] == values.itemsize:
        return scan
    planes = np.ascontiguousarray(values.transpose(2, 0, 1))
    return replace(scan, stored=lambda: planes.transpose(1, 2, 0))


def _pixels_with_data(scan: Scan, inside: np.ndarray) -> np.ndarray:
    """The (lines, samples) mask ``inside`` without the pixels in which every band is missing or padding.

    Padding fills a mosaic outside the imaged area, with the same value in every band. That value is 0 or, with three
    or more bands, also negative or white.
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


class _GreenTest(NamedTuple):
    """The test that separates green plants from soil: a vegetation index and its threshold."""

    vegetation_index: VegetationIndex
    bands: list[Any]  # the scan's bands that the index uses
    threshold: float
    rule: str  # the test in words, which follow "green plants"

    @classmethod
    def for_scan(cls, scan: Scan, min_ndvi: float) -> "_GreenTest | None":
        """The plant test that a scan's bands allow: NDVI, or else excess green. None if they allow neither."""
        for index, threshold, rule in (
            (INDICES["ndvi"], min_ndvi, f"have an NDVI over {min_ndvi:g}"),
            (GREEN_OVER_RED, 0, "have more excess green than excess red"),
        ):
            bands = index.nearest(scan.wavelengths)
            if None not in bands:
                return cls(index, bands, threshold, rule)
        return None


@dataclass
class FieldPicture:
    """A picture of the plots on their mosaic, which is filled window by window."""

    scan: Scan
    extent: Window
    ids: list[str]
    shapes: list[list[Polygon]]
    _step: int = field(init=False)

    def __post_init__(self) -> None:
        """Choose the subsampling step that fits the field into the picture, and allocate its empty pixels."""
        self._step = math.ceil(max(_window_shape(self.extent)) / _PICTURE_SIDE)
        size = [math.ceil(side / self._step) for side in _window_shape(self.extent)]
        self._bands = np.sort(self.scan.display_bands())
        self._values = np.full((3, *size), np.nan, np.float32).transpose(1, 2, 0)
        self._left_out = np.zeros(size, bool)

    def subsampling(self, window: Window) -> Window:
        """The slices that pick, within a window of the mosaic, the lines and samples that the picture shows."""
        inner = _relative_window(window, self.extent)
        lines, samples = (slice(-part.start % self._step, None, self._step) for part in inner)
        return lines, samples

    def add(self, window: Window, subsampled: Scan, used: np.ndarray) -> None:
        """Draw one window of the mosaic into the picture.

        ``subsampled`` has the window's pixels that the picture shows. Those that are false in ``used`` will be dimmed.
        """
        inner = _relative_window(window, self.extent)
        place = tuple(
            slice(math.ceil(part.start / self._step), math.ceil(part.stop / self._step)) for part in inner
        )
        self._values[place] = subsampled.read_bands(self._bands)
        self._left_out[place] = ~used

    def jpeg(self) -> bytes:
        """A JPEG of the mosaic with each plot outlined and, if there is room, named.

        Soil that is left out of the mean spectra is dimmed.
        """
        from PIL import Image, ImageDraw, ImageFont

        shown = Scan.from_array(
            self._values, self.scan.wavelengths[self._bands], self.scan.quantity
        ).preview()
        shown >>= self._left_out[..., None].view(np.uint8)  # halves the brightness
        zoom = max(1, _PICTURE_SIDE // max(shown.shape))
        picture = Image.fromarray(shown.repeat(zoom, axis=0).repeat(zoom, axis=1))
        pen = ImageDraw.Draw(picture)
        font = ImageFont.load_default(13)
        corner = [self.extent[1].start, self.extent[0].start]
        for name, shape in zip(self.ids, self.shapes, strict=True):
            rings = [((ring - corner) * zoom / self._step).clip(-1e5, 1e5) for part in shape for ring in part]
            for ring in rings:
                pen.line(ring.ravel().tolist(), MASK_COLOURS[2])
            # A name needs about 8 pixels of width for each letter, and 14 of height.
            if (np.ptp(rings[0], axis=0) > [8 * len(name), 14]).all() and len(self.ids) <= _MAX_NAMES:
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
