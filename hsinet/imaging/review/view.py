"""What the review page draws for one scan, and the changes that it sends back."""

import base64
import io
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from hsinet.errors import InputError, some
from hsinet.formats.bands import Bands
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.discs.geometry import mean_distance
from hsinet.imaging.regions import MASK_COLOURS, Segmentation
from hsinet.imaging.scan import Scan

_MOST_NAMES = 400
_SIDE = 1400  # pixels shown, at most, along the longer side
_MOST_ROWS = 30
_LEFT_OUT = (230, 0, 60, 130)
_DIMMED = (0, 0, 0, 140)
_OUTLINES = ("outer", "heartwood")
_MOST_POINTS = 5000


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


def changed(corrections: Corrections, change: dict[str, Any], automatic: Segmentation) -> Corrections:
    """``change`` holds fields to replace, a ``stroke`` or ``clusters`` to add, or ``reset``.

    ``reset`` leaves the verdict alone. A drawn heartwood that is switched off is kept aside.
    """
    editable, shape = automatic.editable, automatic.labels.shape
    allowed = {"verdict", "stroke", "reset", *(editable.keys() & {"pith", "clusters", *_OUTLINES})}
    if unknown := change.keys() - allowed:
        raise InputError(f"This scan has no {some(sorted(unknown))} to change.")
    if not isinstance(change.get("clusters", {}), dict):
        raise InputError("clusters must say of each cluster's number whether it is plant.")
    if change.get("reset"):
        corrections = Corrections(
            verdict=corrections.verdict, plants=corrections.plants, seen=corrections.seen
        )
    if "verdict" in change:
        corrections = replace(corrections, seen="")
    content = corrections.to_json() | change | {"shape": shape}
    content["clusters"] = corrections.clusters | change.get("clusters", {})
    if "heartwood" in change:
        drawn = corrections.heartwood or corrections.heartwood_aside
        content["heartwood_aside"] = drawn if change["heartwood"] == [] else ()
        switched_on = corrections.heartwood == () and change["heartwood"]
        untouched = not drawn and corrections.pith is None and corrections.outer is None
        if untouched and switched_on and editable["heartwood"] is not None:
            content["heartwood"] = None  # switched on again, it is the automatic one
    content["strokes"] = [*content["strokes"], *([change["stroke"]] if "stroke" in change else [])]
    try:
        result = Corrections.from_json(content, "The change")
    except InputError:
        raise InputError(f"The change to {some(change)} is not well formed, so it was not made.") from None
    for points in (result.outer, result.heartwood, *(stroke.points for stroke in result.strokes)):
        if points and (len(points) > _MOST_POINTS or np.abs(points).max() > 10 * max(shape)):
            raise InputError(
                f"An outline or stroke must stay near the scan, with at most {_MOST_POINTS} points."
            )
    if not all(0 <= number < len(editable["plant"]) for number in result.clusters):
        raise InputError(f"The clusters are numbered from 0 to {len(editable['plant']) - 1}.")
    return replace(result, sizes=_sizes(result, automatic))


def shown_step(scan: Scan) -> int:
    """Every how many lines and samples the page shows."""
    return math.ceil(max(scan.shape) / _SIDE)


def png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def border_path(labels: np.ndarray) -> str:
    """A path along every pixel edge at which the label changes."""
    across = (f"M{start} {line}H{end}" for line, start, end in _edges(labels))
    down = (f"M{line} {start}V{end}" for line, start, end in _edges(labels.T))
    return "".join([*across, *down])


def name_places(labels: np.ndarray, names: Mapping[int, str]) -> list[dict[str, Any]]:
    """Each name, with the middle of its region's top edge."""
    places = []
    for label, box in enumerate(ndimage.find_objects(labels, _MOST_NAMES), 1):
        if box and names.get(label):
            top = np.flatnonzero(labels[box][0] == label)
            places.append(
                {"name": names[label], "x": box[1].start + int(top[len(top) // 2]) + 0.5, "y": box[0].start}
            )
    return places


def _edges(labels: np.ndarray) -> list[list[int]]:
    """The (line, start, end) of each straight run of edge between one line of pixels and the next."""
    changes = np.diff(labels, axis=0, prepend=0, append=0) != 0
    lines, ends = np.nonzero(np.diff(changes, axis=1, prepend=False, append=False))
    return np.column_stack([lines[::2], ends[::2], ends[1::2]]).tolist()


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


def _sizes(corrections: Corrections, automatic: Segmentation) -> dict[str, float]:
    found, sizes = automatic.editable, {}
    if corrections.pith is not None:
        sizes["moved_pith_px"] = float(np.linalg.norm(found["pith"] - corrections.pith))
    for name in _OUTLINES:
        drawn = getattr(corrections, name)
        if drawn is not None and (len(drawn) or found[name] is not None):
            # A heartwood that was added or removed has grown from the pith, or shrunk to it.
            pith = found["pith"][None]
            before, after = pith if found[name] is None else found[name], np.array(drawn) if drawn else pith
            sizes[f"moved_{name}_px"] = mean_distance(before, after)
    if corrections.strokes:
        painted = corrections.painted(automatic.labels.shape)
        sizes["painted_pixels"] = int(np.count_nonzero(automatic.labels[painted]))
        if "pith" in found and automatic.flagged is not None:
            restored = corrections.restored(automatic.labels.shape)
            if count := np.count_nonzero(automatic.flagged[restored]):
                sizes["restored_pixels"] = int(count)
    if corrections.clusters:
        sizes["changed_clusters"] = len(corrections.clusters)
    return {name: round(float(size), 2) for name, size in sizes.items()}
