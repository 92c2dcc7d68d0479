"""What the page draws for one scan, as plain data."""

import base64
import io
import math
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from hsinet.formats.bands import Bands
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.colours import MASK_COLOURS
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.review.borders import border_path, name_places
from hsinet.imaging.scan import Scan

_SIDE = 1400  # pixels shown, at most, along the longer side
_MOST_ROWS = 30
_LEFT_OUT = (230, 0, 60, 130)
_DIMMED = (0, 0, 0, 140)


def shown_step(scan: Scan) -> int:
    """Every how many lines and samples the page shows."""
    return math.ceil(max(scan.shape) / _SIDE)


def png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def scan_view(
    scan: Scan, found: Segmentation, corrections: Corrections, rows: pd.DataFrame
) -> dict[str, Any]:
    """``rows`` are the scan's rows of the table."""
    step = shown_step(scan)
    labels = found.labels[::step, ::step].astype(int)
    painted, disc = corrections.painted(scan.shape), "pith" in found.editable
    overlay = np.zeros((*labels.shape, 4), np.uint8)
    if not disc:  # dimming would make any edge of a disc look right
        overlay[labels == 0] = _DIMMED
    for left_out in (found.flagged, painted):
        if left_out is not None:
            overlay[left_out[::step, ::step]] = _LEFT_OUT
    names = {
        label: tissue or region.name for region in found.regions for tissue, label in region.tissues.items()
    }
    colours = MASK_COLOURS if len(names) > 1 else MASK_COLOURS[1:2]  # orange is lost on a seed or on wood
    unnamed = "whole scan" if np.logical_or(found.labels, painted).all() else "sample"
    spectra, bands = [], set()
    for region, (_, row) in zip(found.regions[:_MOST_ROWS], rows.iterrows(), strict=False):
        for tissue, label in region.tissues.items():
            bands.update(headers := Bands.of(scan.wavelengths, tissue).headers)
            name, colour = names[label] or unnamed, colours[(label - 1) % len(colours)]
            spectra.append({"name": name, "colour": colour, "values": _plain(row[headers])})
    facts = rows.drop(columns=[*bands, "file", "quantity", "review"]).head(_MOST_ROWS)
    view = {
        "shape": scan.shape,
        "step": step,
        "overlay": _data_url(overlay),
        "wavelengths": scan.wavelengths.tolist(),
        "quantity": scan.quantity,
        "spectra": spectra,
        "facts": [[name, *_plain(column)] for name, column in facts.items()],
    }
    if disc:
        view["disc"] = _disc(found.editable, corrections)
    else:
        view["borders"] = [
            {"colour": colour, "path": border_path(labels * ((labels - 1) % len(colours) == i))}
            for i, colour in enumerate(colours[: len(names)])
        ]
        view["names"] = name_places(labels, names)
    if "clusters" in found.editable:
        view |= _clusters(
            found.editable["clusters"][::step, ::step], found.editable["plant"], scan.preview(step)
        )
    return view


def _disc(found: dict[str, Any], corrections: Corrections) -> dict[str, Any]:
    """The pith and the outlines. ``candidate`` is the heartwood that switching it on would give."""
    lines = {name: found[name] for name in ("pith", "outer", "heartwood", "candidate")}
    if corrections.heartwood_aside:
        lines["candidate"] = np.array(corrections.heartwood_aside)
    return {name: None if points is None else points.round(2).tolist() for name, points in lines.items()}


def _clusters(clusters: np.ndarray, plant: np.ndarray, preview: np.ndarray) -> dict[str, Any]:
    """The clusters in view, largest first, and a picture whose red and green hold each pixel's cluster + 1."""
    codes = clusters.astype(int) + 1
    counts = np.bincount(codes.ravel())
    sums = np.column_stack(
        [np.bincount(codes.ravel(), channel.ravel()) for channel in np.moveaxis(preview, 2, 0)]
    )
    listed = [
        {
            "number": int(code - 1),
            "plant": bool(plant[code - 1]),
            "share": float(counts[code] / counts[1:].sum()),
            "colour": "rgb({:.0f} {:.0f} {:.0f})".format(*sums[code] / counts[code]),
        }
        for code in np.argsort(-counts, kind="stable")
        if code and counts[code]
    ]
    return {"clusters": listed, "clusterMap": _data_url(np.dstack([codes % 256, codes // 256, 0 * codes]))}


def _data_url(pixels: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(png(pixels)).decode()


def _plain(values: pd.Series) -> list[Any]:
    return [None if pd.isna(value) else np.asarray(value).item() for value in values]
