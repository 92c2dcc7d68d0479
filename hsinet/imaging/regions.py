"""The interface of regions of interest (``roi=``), and the thumbnail that shows a scan's regions.

A ROI is a callable that takes a ``Scan`` and returns a ``Segmentation``.
"""

import hashlib
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.scan import Pixels, Scan

# Blue, orange, green, pink, sky, red, yellow and grey.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")
MASK_COLOURS = tuple(COLOURS[i] for i in (1, 4, 6, 3, 2))  # the light ones, which show on a dark scan
_THUMBNAIL_SIDE = 330  # pixels along the longer side, roughly
_MAX_NAMES = 30  # region names that stay legible on a thumbnail

# The two notes of roi=auto. If a batch has both, the table's notes count the scans of each kind.
SAMPLE_KEPT = "A sample stands out from a plain background, and only it is kept. roi=whole keeps every pixel."
WHOLE_KEPT = "No sample stands out from a plain background, so the whole scan is used."


@dataclass
class Region:
    """A region of a scan that gives one row of the table.

    A wood disc is ``Region("", {"heartwood": 1, "sapwood": 2}, {"heartwood_share": 0.4})``, and a seedling is
    ``Region("A1", {"": 1})``. A tissue whose label has no usable pixel gets empty cells.
    """

    name: str  # added to the scan's id; "" where the scan gives one row
    tissues: Mapping[str, int]  # prefix of the band columns -> the label whose pixels are averaged
    facts: Mapping[str, Any] = field(default_factory=dict)  # further columns: numbers, text or booleans


@dataclass
class Segmentation:
    """The result of finding regions in a scan: a label for each pixel, and the table rows that the labels make."""

    labels: np.ndarray  # (lines, samples) integers; 0 is left out, and the rest count from 1
    regions: list[Region]
    confidence: float | None = None  # 0 to 1; None if the method makes no estimate, as with a given mask
    notes: list[str] = field(default_factory=list)
    editable: dict[str, Any] = field(default_factory=dict)  # what review draws and edits; never stored
    flagged: np.ndarray | None = None  # (lines, samples) true for pixels that the thumbnail marks in red
    read: list[Pixels] = field(default_factory=list)  # pixels already in memory, which need not be read again
    # Whether the labels are uncertain, so that the scan gives no spectra until it is reviewed.
    waits: bool = False

    def digest(self) -> str:
        """A checksum of the label image and the region names, which shows whether the masks have changed."""
        checksum = hashlib.sha256(np.ascontiguousarray(self.labels, "<u2").data)
        checksum.update("/".join(region.name for region in self.regions).encode())
        return checksum.hexdigest()[:16]

    def label_names(self) -> dict[int, str]:
        """The name to show for each label: that of its tissue, or else that of its region."""
        return {
            label: tissue or region.name
            for region in self.regions
            for tissue, label in region.tissues.items()
        }


class Roi(Protocol):
    """A region of interest (ROI): a method that decides which pixels of a scan are averaged into which rows.

    Hydra builds it from a file in ``configs/roi/``. It is sent to worker processes, so it should hold only settings.
    """

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Find the regions of a scan, with the reviewer's corrections that are specific to this method.

        The caller removes the pixels that the reviewer painted out.
        """
        ...


class Whole:
    """The region of interest that averages every pixel of a scan into one row."""

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Give every pixel of the scan the label 1, as one region. The corrections are not used."""
        return Segmentation(np.broadcast_to(np.uint8(1), scan.shape), [Region("", {"": 1})])


def thumbnail(scan: Scan, segmentation: Segmentation) -> bytes:
    """A small JPEG of a scan, with its regions tinted, outlined and named, and all other pixels dimmed."""
    from PIL import Image, ImageDraw

    step = max(1, round(max(scan.shape) / _THUMBNAIL_SIDE))
    labels = segmentation.labels[::step, ::step]
    zoom = max(1, _THUMBNAIL_SIDE // max(labels.shape))

    def enlarge(image: np.ndarray) -> np.ndarray:
        """Repeat each pixel ``zoom`` times down and across."""
        return image if zoom == 1 else image.repeat(zoom, axis=0).repeat(zoom, axis=1)

    labels = enlarge(labels)
    names = segmentation.label_names()
    # The first tint is orange, which is hard to see on a single seed or piece of wood.
    tints = MASK_COLOURS if len(names) > 1 else MASK_COLOURS[1:]
    channels = np.moveaxis(enlarge(scan.preview(step)), 2, 0)
    picture = Image.merge("RGB", [Image.fromarray(channel) for channel in channels])
    shades, opacity = _tint_overlay(labels, len(tints))
    overlay = Image.fromarray(shades)
    overlay.putpalette(bytes.fromhex("".join(["#000000", *tints]).replace("#", "")))
    picture.paste(overlay.convert("RGB"), mask=Image.fromarray(opacity))
    if segmentation.flagged is not None:
        picture.paste("red", mask=Image.fromarray(enlarge(segmentation.flagged[::step, ::step])))
    pen = ImageDraw.Draw(picture)
    # If there are too many names, an evenly spaced subset still shows their order.
    name_step = 1 if len(names) <= _MAX_NAMES else 2 * (len(names) // _MAX_NAMES) + 1
    for label, name in list(names.items())[::name_step]:
        if not name:
            continue
        mask = labels == label
        if mask.any():
            position = _name_position(mask)
            pen.text(position, name, "white", anchor="mm", font_size=13, stroke_width=2, stroke_fill="black")
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80, subsampling=0)
    return file.getvalue()


def _name_position(mask: np.ndarray) -> tuple[int, int]:
    """The (x, y) at which to write a region's name: the middle of its mask or, if that is hollow, near its top."""
    rows, columns = np.nonzero(mask)
    x = int(np.median(columns))
    y = int(np.median(rows))
    if np.mean(mask[max(y - 5, 0) : y + 5, max(x - 5, 0) : x + 5]) <= 0.1:  # the middle is hollow
        y = int(np.quantile(rows, 0.08))
    return x, y


def _tint_overlay(labels: np.ndarray, tints: int) -> tuple[np.ndarray, np.ndarray]:
    """The overlay that shows a label image: regions are tinted and outlined, and the background is darkened.

    Returns:
        Two (lines, samples) arrays: the palette index (0 for black, then 1 to ``tints`` in turn), and the opacity
            out of 255.
    """
    padded = np.pad(labels, 1)
    edge = (
        (padded[2:, 1:-1] != labels)
        | (padded[:-2, 1:-1] != labels)
        | (padded[1:-1, 2:] != labels)
        | (padded[1:-1, :-2] != labels)
    )
    background = labels == 0
    opacity = np.full(labels.shape, 46 if background.any() else 0, np.uint8)
    opacity[edge] = 217
    opacity[background] = 102
    shade_of_label = np.append(0, np.arange(int(labels.max())) % tints + 1).astype(np.uint8)
    return shade_of_label.take(labels.astype(np.intp)), opacity
