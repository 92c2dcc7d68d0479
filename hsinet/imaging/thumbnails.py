"""A small picture of a scan under its masks."""

import io

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from hsinet.imaging.colours import MASK_COLOURS
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.scan import Scan

_SIDE = 330  # pixels, about
_TINTS = np.array([ImageColor.getrgb(colour) for colour in MASK_COLOURS], np.float32)
_MOST_NAMES = 30


def thumbnail(scan: Scan, found: Segmentation) -> bytes:
    """A JPEG of the scan: its regions tinted, outlined and named, and the rest dimmed."""
    step = max(1, round(max(scan.shape) / _SIDE))
    preview, labels = scan.preview(step), found.labels[::step, ::step]
    names = {label: name or region.name for region in found.regions for name, label in region.tissues.items()}
    zoom = max(1, _SIDE // max(labels.shape))
    shown, labels = (image.repeat(zoom, axis=0).repeat(zoom, axis=1) for image in (preview, labels))
    padded = np.pad(labels, 1)
    edge = (
        (padded[2:, 1:-1] != labels)
        | (padded[:-2, 1:-1] != labels)
        | (padded[1:-1, 2:] != labels)
        | (padded[1:-1, :-2] != labels)
    )
    weight = np.where(edge, np.float32(0.85), np.float32(0 if labels.all() else 0.18)) * (labels > 0)
    tints = _TINTS if len(names) > 1 else _TINTS[1:]  # orange is lost on a lone seed or piece of wood
    light = np.where(labels > 0, 1 - weight, np.float32(0.6))
    tint = (labels.astype(np.int32) - 1) % len(tints)
    channels = [shown[..., i] * light + tints[:, i].take(tint) * weight for i in range(3)]
    colours = np.dstack(channels).astype(np.uint8)
    if found.flagged is not None:
        colours[found.flagged[::step, ::step].repeat(zoom, axis=0).repeat(zoom, axis=1)] = 255, 0, 0
    picture = Image.fromarray(colours)
    pen = ImageDraw.Draw(picture)
    for label, name in names.items() if len(names) <= _MOST_NAMES else ():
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
