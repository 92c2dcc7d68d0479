"""Regions of interest (``roi=``): what a rule that labels a scan's pixels gives, and a picture of the result."""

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
_THUMBNAIL_SIDE = 330  # pixels, about
_MOST_NAMES = 30

# What roi=auto says of a scan. The table counts the scans that have each.
SAMPLE_KEPT = "A sample stands out from a plain background, and only it is kept. roi=whole keeps every pixel."
WHOLE_KEPT = "No sample stands out from a plain background, so the whole scan is used."


@dataclass
class Region:
    """One row of the table.

    A disc is ``Region("", {"heartwood": 1, "sapwood": 2}, {"heartwood_share": 0.4})``, and a seedling is
    ``Region("A1", {"": 1})``. A tissue whose label has no usable pixel gets empty cells, never a guess.
    """

    name: str  # added to the scan's id; "" where the scan gives one row
    tissues: Mapping[str, int]  # prefix of the band columns -> the label whose pixels are averaged
    facts: Mapping[str, Any] = field(default_factory=dict)  # further columns: numbers, text or booleans


@dataclass
class Segmentation:
    """What a ROI finds in a scan: a label for each pixel, and the regions that the labels make."""

    labels: np.ndarray  # (lines, samples) integers; 0 is left out, and the rest count from 1
    regions: list[Region]
    confidence: float | None = None  # 0 to 1; None where the rule has nothing to be unsure of
    notes: list[str] = field(default_factory=list)
    editable: dict[str, Any] = field(default_factory=dict)  # what review draws and edits; never stored
    flagged: np.ndarray | None = None  # (lines, samples) true for pixels that the contact sheet marks in red
    read: list[Pixels] = field(default_factory=list)  # what the rule has read already, to spare a second pass
    waits: bool = False  # whether the labels are a guess, which gives no spectra until it is reviewed

    def digest(self) -> str:
        """A checksum of which pixels go to which row."""
        checksum = hashlib.sha256(np.ascontiguousarray(self.labels, "<u2").data)
        checksum.update("/".join(region.name for region in self.regions).encode())
        return checksum.hexdigest()[:16]


class Roi(Protocol):
    """A rule that finds the regions of interest in a scan.

    Built by Hydra from ``configs/roi/``. It is sent to worker processes, so it holds only settings.
    """

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Apply the corrections particular to this rule. The caller clears painted pixels afterwards."""
        ...


class Whole:
    """Every pixel of the scan, as one row."""

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        return Segmentation(np.broadcast_to(np.uint8(1), scan.shape), [Region("", {"": 1})])


def thumbnail(scan: Scan, found: Segmentation) -> bytes:
    """A JPEG of the scan: its regions tinted, outlined and named, and the rest dimmed."""
    from PIL import Image, ImageDraw

    step = max(1, round(max(scan.shape) / _THUMBNAIL_SIDE))
    labels = found.labels[::step, ::step]
    zoom = max(1, _THUMBNAIL_SIDE // max(labels.shape))

    def zoomed(image: np.ndarray) -> np.ndarray:
        return image if zoom == 1 else image.repeat(zoom, axis=0).repeat(zoom, axis=1)

    labels = zoomed(labels)
    names = {label: name or region.name for region in found.regions for name, label in region.tissues.items()}
    # Orange is hard to see on a lone seed or piece of wood.
    tints = MASK_COLOURS if len(names) > 1 else MASK_COLOURS[1:]
    picture = Image.merge(
        "RGB", [Image.fromarray(channel) for channel in np.moveaxis(zoomed(scan.preview(step)), 2, 0)]
    )
    shades, opacity = _overlay(labels, len(tints))
    overlay = Image.fromarray(shades)
    overlay.putpalette(bytes.fromhex("".join(["#000000", *tints]).replace("#", "")))
    picture.paste(overlay.convert("RGB"), mask=Image.fromarray(opacity))
    if found.flagged is not None:
        picture.paste("red", mask=Image.fromarray(zoomed(found.flagged[::step, ::step])))
    pen = ImageDraw.Draw(picture)
    # Of many names, an even sample shows how they run.
    for label, name in list(names.items())[
        :: 1 if len(names) <= _MOST_NAMES else 2 * (len(names) // _MOST_NAMES) + 1
    ]:
        if name and (under := labels == label).any():
            down, across = np.nonzero(under)
            # In the middle of the region or, if that is hollow, near its top.
            y, x = int(np.median(down)), int(np.median(across))
            if np.mean(labels[max(y - 5, 0) : y + 5, max(x - 5, 0) : x + 5] == label) <= 0.1:
                y = int(np.quantile(down, 0.08))
            pen.text((x, y), name, "white", anchor="mm", font_size=13, stroke_width=2, stroke_fill="black")
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80, subsampling=0)
    return file.getvalue()


def _overlay(labels: np.ndarray, tints: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's colour, 0 for black and else one of so many tints, and that colour's opacity out of 255."""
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
