"""``roi=mask``: regions from a label image that the user painted or computed."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.formats.cubes.cube import Cube, Georeference
from hsinet.formats.cubes.files import is_cube, open_cube
from hsinet.formats.cubes.gdal import cube_georeference
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES, is_plain_picture
from hsinet.formats.numbers import missing_values
from hsinet.formats.pictures import open_picture
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.paint import colour_names, pack_colours, remove_soft_edges
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

MOST_LABELS = 10_000  # in one image; more suggest that the file is not a label image
_MIN_WHITE = 240  # of 255: a pixel is white if red, green and blue all reach this
_GREY = 0x010101  # a grey colour is this number times a level from 0 to 255
_BLACK_PAINT = 0x010101  # replaces black where that is a label, since 0 is the background
_MAX_PAINTED_COLOURS = 256  # with more colours, a picture whose neighbouring pixels differ is a photograph


@dataclass
class Labels:
    """The contents of a label image's file, before they are matched to a scan."""

    values: np.ndarray  # (lines, samples) whole numbers; 0 is the background
    are_colours: bool = False  # whether the numbers are 0xRRGGBB
    classes: list[str] = field(default_factory=list)  # the file's own name for each number from 0
    place: Georeference | None = None  # the georeference, if the file has one
    notes: list[str] = field(default_factory=list)


@dataclass
class Mask:
    """The regions of interest that a label image defines: one row for each label above 0.

    The row of a black and white mask has the scan's id, without a suffix.

    Attributes:
        file: The label image.
        names: The user's name for each number or colour, as ``"red:diseased"``. Labels of one name are merged.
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
        """Read the label image, align it to the scan, and make one region for each label's name."""
        if self.file is None:
            raise InputError(
                f"{scan.file} has no label image. Give one with --mask mask.png, or a folder with --mask masks/."
            )
        image = read_labels(self.file)
        aligned = self._align_to_scan(image, scan)
        values = np.union1d(np.unique(aligned), np.zeros(1, aligned.dtype))
        if not 1 < len(values) <= MOST_LABELS + 1:
            raise InputError(
                f"{self.file} has {len(values) - 1:,} labels above 0 on {scan.file.name}. "
                f"A label image must have from 1 to {MOST_LABELS:,} labels."
            )
        regions: dict[object, Region] = {}
        label_of_value = [0]
        # A black and white mask gives one row, whose id gets no suffix.
        is_binary = values.tolist() in ([0, 255], [0, 65535]) and not (image.are_colours or self.names)
        for facts in self._label_facts(values[1:].tolist(), image):
            name = facts["label"]
            region = regions.setdefault(
                name, Region("" if is_binary else str(name), {"": len(regions) + 1}, facts)
            )
            label_of_value.append(region.tissues[""])
        labels = np.empty(scan.shape, np.uint16)
        for lines in scan.line_slices():
            labels[lines] = np.array(label_of_value, np.uint16)[np.searchsorted(values, aligned[lines])]
        return Segmentation(labels, list(regions.values()), notes=image.notes)

    def _label_facts(self, values: list[int], image: Labels) -> list[dict[str, Any]]:
        """The table's columns for each label value: ``label``, and the colour (``paint``) or the file's ``class``.

        ``label`` is the user's name from ``roi.names``, or else the colour's name or the number. Raises ``InputError``
        if ``roi.names`` is set but lacks a label.
        """
        labels: list[Any] = colour_names(values) if image.are_colours else values
        pairs = (str(pair).split(":", 1) for pair in self.names or ())
        names = {label.lower().strip("# "): name.strip() for label, name in pairs}
        facts = []
        for value, label in zip(values, labels, strict=True):
            known_as = [f"{value:06x}", label, label.partition("_")[0]] if image.are_colours else [str(value)]
            name = next((names[key] for key in known_as if key in names), None)
            if names and name is None:
                raise InputError(
                    f"{self.file} has the label {label}, but roi.names only has {first_few(names)}. "
                    f"Add {label}:NAME to the list in roi.names."
                )
            facts.append({"label": name or label})
            if image.are_colours and not names:
                facts[-1]["paint"] = f"#{value:06x}"
            elif image.classes and value < len(image.classes):
                facts[-1]["class"] = image.classes[value]
        return facts

    def _align_to_scan(self, image: Labels, scan: Scan) -> np.ndarray:
        """The label image on the scan's (lines, samples) grid.

        If both have a georeference and their grids differ, the labels are reprojected, and a note is added to
        ``image``. Otherwise both must have the same size, or ``InputError`` is raised.
        """
        values = image.values
        place = cube_georeference(scan.cube.header) if image.place and scan.cube else None
        if place and image.place and (place, scan.shape) != (image.place, values.shape):
            from rasterio.warp import reproject

            # If only one file names a coordinate system, it is used for both.
            scan_crs = place.crs or image.place.crs or "EPSG:3857"
            reprojected = np.zeros(scan.shape, values.dtype)
            reproject(
                values,
                reprojected,
                src_transform=image.place.transform,
                src_crs=image.place.crs or scan_crs,
                dst_transform=place.transform,
                dst_crs=scan_crs,
            )
            if values.any() and not reprojected.any():
                raise InputError(
                    f"By their georeferences, no label of {self.file} lies on {scan.file}. Check that both files "
                    "show the same field, and that each has the right coordinate system."
                )
            image.notes.append(
                "The mask's pixel grid differs from the scan's, so the mask is aligned by its georeference."
            )
            return reprojected
        if values.shape != scan.shape:
            hint = " It may be rotated by 90 degrees." if values.shape == scan.shape[::-1] else ""
            raise InputError(
                f"{self.file} is {values.shape} in lines and samples, but {scan.file} is "
                f"{scan.shape}.{hint} Draw the labels on a picture of the scan's own size."
            )
        return values


def read_labels(file: Path) -> Labels:
    """Read a label image from a picture, a ``.npy`` array or a one-band cube. Pixels without data get label 0."""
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
        return Labels(_as_integer_labels(values, file))
    if is_cube(file) or (suffix in TIFF_SUFFIXES and not is_plain_picture(file)):
        return _cube_labels(open_cube(file), file)
    picture = open_picture(file)
    if picture.mode not in ("L", "P") and len(picture.getbands()) == 1:
        return Labels(_as_integer_labels(np.asarray(picture), file))
    colours = np.asarray(picture.convert("RGBA"))
    is_painted = colours[..., 3] > colours[..., 3].max() // 2  # a brush may be translucent
    painted = _painted_labels(colours[..., :3] * is_painted[..., None], file, is_painted)
    # In a picture with a palette, its indices are the labels, unless a note reports soft edges.
    if picture.mode == "P" and not painted.notes:
        return Labels(np.asarray(picture) * is_painted)
    return painted


def _cube_labels(cube: Cube, file: Path) -> Labels:
    """Read a label image that is stored as a cube: either one band of integers, or red, green and blue."""
    header = cube.header
    values = cube.values()
    missing = missing_values(values, header.ignore)
    if missing is not None:
        values = np.where(missing, 0, values)
    if header.white:  # the bands are red, green and blue, and this is the stored value of white
        labels = _painted_labels((values // (header.white // 255)).astype(np.uint8), file)
    else:
        labels = Labels(_as_integer_labels(values, file), classes=list(header.fields.get("class names", [])))
    labels.place = cube_georeference(header)
    return labels


def _painted_labels(colours: np.ndarray, file: Path, is_opaque: np.ndarray | bool = True) -> Labels:
    """Turn a painted (lines, samples, 3) picture into labels: one for each colour or grey level.

    ``colours`` must be 0 where ``is_opaque`` is false. The background is black, white or transparent. On a white or
    transparent background, black is a label too.
    """
    numbers = pack_colours(colours)
    # In a photograph, most pixels differ from their neighbours, and there are very many colours.
    is_noisy = np.mean(numbers[:, 1:] != numbers[:, :-1]) > 0.5 if numbers.shape[1] > 1 else False
    if is_noisy and len(np.unique(numbers)) > max(_MAX_PAINTED_COLOURS, 0.02 * numbers.size):
        raise InputError(
            f"{file} has so many colours that it looks like a photograph. Paint the labels on a layer of their "
            "own, and save that layer alone."
        )
    is_black = (numbers == 0) & is_opaque
    # Black and transparent pixels both have the number 0. This tests whether most of those are transparent.
    is_on_transparent = 2 * is_black.sum() < np.sum(numbers == 0)
    if is_on_transparent and not numbers.any():
        return Labels(is_black * np.uint8(255))
    is_grey = not (numbers % _GREY).any()
    background = 0 if is_grey else _background_colour(colours, numbers)
    notes = []
    sharp = remove_soft_edges(colours, background)
    if sharp is not None:
        numbers = sharp
        notes.append(
            "The mask has soft edges. Each blended pixel gets the nearest of the mask's main colours."
        )
    if is_grey:
        return Labels((numbers // _GREY).astype(np.uint8), notes=notes)
    if background:
        is_black = (numbers == 0) & is_opaque
        numbers[numbers == background] = 0
    if background or is_on_transparent:
        numbers[is_black] = _BLACK_PAINT
    return Labels(numbers, are_colours=True, notes=notes)


def _background_colour(colours: np.ndarray, numbers: np.ndarray) -> int:
    """The background of a painted mask as 0xRRGGBB: its white, or 0 if more pixels are black or transparent.

    ``colours`` is (lines, samples, 3), and ``numbers`` has the same colours as 0xRRGGBB.
    """
    whites = numbers[np.minimum.reduce(np.moveaxis(colours, 2, 0).copy()) >= _MIN_WHITE]
    return int(np.quantile(whites, 0.5, method="lower")) if len(whites) > np.sum(numbers == 0) else 0


def _as_integer_labels(values: np.ndarray, file: Path) -> np.ndarray:
    """Check that ``values`` is one layer of whole numbers from 0, and convert it to the smallest integer type."""
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.ndim != 2 or values.dtype.kind not in "buif" or not ((values >= 0) & (values % 1 == 0)).all():
        raise InputError(f"{file} must be one layer of whole numbers, with 0 for the background.")
    return values.astype(np.uint8 if values.dtype.kind == "b" else np.min_scalar_type(int(values.max())))
