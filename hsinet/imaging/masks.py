"""``roi=mask``: the user's own label image."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.cubes.cube import Cube, Place
from hsinet.formats.cubes.files import is_cube, open_cube
from hsinet.formats.cubes.gdal import place_of
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES, is_plain_picture
from hsinet.formats.numbers import missing_values
from hsinet.formats.pictures import open_picture
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.paint import colour_names, colour_numbers, harden
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

MOST_LABELS = 10_000
_LEAST_WHITE = 240  # in red, green and blue
_GREY = 0x010101  # times a level from 0 to 255
_BLACK_PAINT = 0x010101  # stands for black where that is a paint, since 0 is the background
_MOST_PAINTED_COLOURS = 256  # a picture with more, of which most pixels are unlike the next, is a photograph


@dataclass
class Labels:
    """A label image as it was read."""

    values: np.ndarray  # (lines, samples) whole numbers; 0 is the background
    are_colours: bool = False  # whether the numbers are 0xRRGGBB
    classes: list[str] = field(default_factory=list)  # the file's own name for each number from 0
    place: Place | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Mask:
    """The ROI that a label image draws.

    One row for each label above 0. The row of a black and white mask keeps the scan's plain id.

    Attributes:
        names: The user's name for each number or colour, as ``"red:diseased"``. Labels of one name become one.
    """

    file: Path | None = None
    names: list[str] | None = None

    def __post_init__(self) -> None:
        are_pairs = isinstance(self.names, list) and all(
            re.fullmatch(".+:.+", str(pair)) for pair in self.names
        )
        if self.names is not None and not are_pairs:
            raise InputError(
                "roi.names must list labels with their names, as in 'roi.names=[red:sick,green:well]'."
            )

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        if self.file is None:
            raise InputError(f"{scan.file} has no label image. Name one, or a folder of them, with --mask.")
        read = read_labels(self.file)
        given = self._on_scan(read, scan)
        values = np.union1d(np.unique(given), np.zeros(1, given.dtype))
        if not 1 < len(values) <= MOST_LABELS + 1:
            raise InputError(
                f"{self.file} has {len(values) - 1:,} labels above 0 on {scan.file.name}. "
                f"It needs 1 to {MOST_LABELS:,}."
            )
        regions: dict[object, Region] = {}
        label_of_value = [0]
        is_binary = values.tolist() in ([0, 255], [0, 65535]) and not (read.are_colours or self.names)
        for facts in self._facts(values[1:].tolist(), read):
            name = facts["label"]
            region = regions.setdefault(
                name, Region("" if is_binary else str(name), {"": len(regions) + 1}, facts)
            )
            label_of_value.append(region.tissues[""])
        labels = np.empty(scan.shape, np.uint16)
        for lines in scan.spans():
            labels[lines] = np.array(label_of_value, np.uint16)[np.searchsorted(values, given[lines])]
        return Segmentation(labels, list(regions.values()), notes=read.notes)

    def _facts(self, values: list[int], read: Labels) -> list[dict[str, Any]]:
        """Each value's ``label``, and its ``paint`` or the file's own ``class`` for it."""
        labels: list[Any] = colour_names(values) if read.are_colours else values
        pairs = (str(pair).split(":", 1) for pair in self.names or ())
        names = {label.lower().strip("# "): name.strip() for label, name in pairs}
        facts = []
        for value, label in zip(values, labels, strict=True):
            known_as = [f"{value:06x}", label, label.partition("_")[0]] if read.are_colours else [str(value)]
            name = next((names[key] for key in known_as if key in names), None)
            if names and name is None:
                raise InputError(
                    f"{self.file} has the label {label}, and roi.names only has {some(names)}. Give it a name too."
                )
            facts.append({"label": name or label})
            if read.are_colours and not names:
                facts[-1]["paint"] = f"#{value:06x}"
            elif read.classes and value < len(read.classes):
                facts[-1]["class"] = read.classes[value]
        return facts

    def _on_scan(self, read: Labels, scan: Scan) -> np.ndarray:
        """The labels on the scan's pixels: by their places on the map if both have one, and else one to one."""
        given = read.values
        place = place_of(scan.cube.header) if read.place and scan.cube else None
        if place and read.place and (place, scan.shape) != (read.place, given.shape):
            from rasterio.warp import reproject

            # Where one of them names no coordinate system, they are taken to share it.
            shared = place.crs or read.place.crs or "EPSG:3857"
            moved = np.zeros(scan.shape, given.dtype)
            reproject(
                given,
                moved,
                src_transform=read.place.transform,
                src_crs=read.place.crs or shared,
                dst_transform=place.transform,
                dst_crs=shared,
            )
            if given.any() and not moved.any():
                raise InputError(
                    f"By their georeferences, no label of {self.file} lies on {scan.file}. Check that they show "
                    "the same field, and that each has the right coordinate system."
                )
            read.notes.append("The mask has another grid than the scan, and is placed by its georeference.")
            return moved
        if given.shape != scan.shape:
            turned = " It looks turned by a quarter." if given.shape == scan.shape[::-1] else ""
            raise InputError(
                f"{self.file} is {given.shape} in lines and samples, but {scan.file} is "
                f"{scan.shape}.{turned} Draw the labels on a picture of the scan's own size."
            )
        return given


def read_labels(file: Path) -> Labels:
    """The labels of a picture, a ``.npy`` array or a one-band cube. Pixels without data are background."""
    suffix = file.suffix.lower()
    if not file.is_file():
        raise InputError(f"There is no label image {file}.")
    if suffix in (".jpg", ".jpeg"):
        raise InputError(f"{file} is a JPEG, which blurs labels into one another. Save the labels as PNG.")
    if suffix == ".npy":
        try:
            values = np.asarray(np.lib.format.open_memmap(file, mode="r"))  # checks the stated shape first
        except (ValueError, EOFError) as error:
            raise InputError(f"{file} is not a plain NumPy array: {error}") from error
        return Labels(_whole_numbers(values, file))
    if is_cube(file) or (suffix in TIFF_SUFFIXES and not is_plain_picture(file)):
        return _cube_labels(open_cube(file), file)
    picture = open_picture(file)
    if picture.mode not in ("L", "P") and len(picture.getbands()) == 1:
        return Labels(_whole_numbers(np.asarray(picture), file))
    colours = np.asarray(picture.convert("RGBA"))
    is_painted = colours[..., 3] > colours[..., 3].max() // 2  # a brush may be translucent
    painted = _painted_labels(colours[..., :3] * is_painted[..., None], file, is_painted)
    if picture.mode == "P" and not painted.notes:  # its numbers are the labels, and its colours a display
        return Labels(np.asarray(picture) * is_painted)
    return painted


def _cube_labels(cube: Cube, file: Path) -> Labels:
    header = cube.header
    values = cube.values()
    if (missing := missing_values(values, header.ignore)) is not None:
        values = np.where(missing, 0, values)
    if header.white:
        labels = _painted_labels((values // (header.white // 255)).astype(np.uint8), file)
    else:
        labels = Labels(_whole_numbers(values, file), classes=list(header.fields.get("class names", [])))
    labels.place = place_of(header)
    return labels


def _painted_labels(colours: np.ndarray, file: Path, is_opaque: np.ndarray | bool = True) -> Labels:
    """The labels of (lines, samples, 3) colours, which are 0 where not ``is_opaque``. Those of greys are levels.

    The background is the page, which is black, white or transparent. On the last two, black is a paint too.
    """
    numbers = colour_numbers(colours)
    is_busy = np.mean(numbers[:, 1:] != numbers[:, :-1]) > 0.5 if numbers.shape[1] > 1 else False
    if is_busy and len(np.unique(numbers)) > max(_MOST_PAINTED_COLOURS, 0.02 * numbers.size):
        raise InputError(
            f"{file} has so many colours that it looks like a photograph. Paint the labels on a layer of their "
            "own, and save that layer alone."
        )
    is_black = (numbers == 0) & is_opaque
    is_on_layer = 2 * is_black.sum() < np.sum(numbers == 0)
    if is_on_layer and not numbers.any():
        return Labels(is_black * np.uint8(255))
    is_grey = not (numbers % _GREY).any()
    page = 0 if is_grey else _page_colour(colours, numbers)
    notes = []
    if (hard := harden(colours, page)) is not None:
        numbers = hard
        notes.append("The mask has soft edges. Each mixed pixel goes to the nearest of its main colours.")
    if is_grey:
        return Labels((numbers // _GREY).astype(np.uint8), notes=notes)
    if page:
        is_black = (numbers == 0) & is_opaque
        numbers[numbers == page] = 0
    if page or is_on_layer:
        numbers[is_black] = _BLACK_PAINT
    return Labels(numbers, are_colours=True, notes=notes)


def _page_colour(colours: np.ndarray, numbers: np.ndarray) -> int:
    """The white of a painting's page as 0xRRGGBB, or 0 if more of it is black or transparent."""
    whites = numbers[np.minimum.reduce(np.moveaxis(colours, 2, 0).copy()) >= _LEAST_WHITE]
    return int(np.quantile(whites, 0.5, method="lower")) if len(whites) > np.sum(numbers == 0) else 0


def _whole_numbers(values: np.ndarray, file: Path) -> np.ndarray:
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.ndim != 2 or values.dtype.kind not in "buif" or not ((values >= 0) & (values % 1 == 0)).all():
        raise InputError(f"{file} must be one layer of whole numbers, with 0 for the background.")
    return values.astype(np.uint8 if values.dtype.kind == "b" else np.min_scalar_type(int(values.max())))
