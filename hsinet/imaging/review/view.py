"""What the review page draws for one scan, and the changes that it sends back."""

import base64
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from hsinet.errors import InputError, some
from hsinet.formats.bands import Bands
from hsinet.formats.stored.corrections import EDITS, Corrections, Edit, Stroke
from hsinet.imaging.discs.geometry import mean_distance
from hsinet.imaging.regions import MASK_COLOURS, Segmentation
from hsinet.imaging.scan import Scan

_MOST_NAMES = 400
_SIDE = 1400  # pixels shown, at most, along the longer side
_MOST_ROWS = 400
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
    rows = rows.head(_MOST_ROWS)
    spectra, bands = [], set()
    for tissue in found.regions[0].tissues:
        headers = Bands.of(scan.wavelengths, tissue).headers
        bands.update(headers)
        for region, values in zip(found.regions, _plain(rows[headers]), strict=False):
            label = region.tissues[tissue]
            colour = colours[(label - 1) % len(colours)]
            spectra.append({"name": names[label] or unnamed, "colour": colour, "values": values})
    # What repeats the scan's name, which may be very long, would push the values out of view.
    facts = rows.drop(columns=[*bands, "id", "file", "tray", "quantity", "review"], errors="ignore")
    view = {
        "shape": scan.shape,
        "step": step,
        "overlay": _data_url(overlay),
        "wavelengths": scan.wavelengths.tolist(),
        "quantity": scan.quantity,
        "spectra": spectra,
        "facts": [list(facts.columns), *_plain(facts)],
        "doubts": found.editable.get("doubts", []),
        "edits": _possible_edits(found.editable),
    }
    if disc:
        view["disc"] = _disc(found.editable, corrections)
    else:
        view |= _regions(found, step, names, colours)
    if "clusters" in found.editable:
        view |= _clusters(
            found.editable["clusters"][::step, ::step], found.editable["plant"], scan.preview(step)
        )
    return view


def changed(corrections: Corrections, change: dict[str, Any], automatic: Segmentation) -> Corrections:
    """``change`` holds fields to replace; a ``stroke``, ``edit`` or ``clusters`` to add; or ``reset``.

    ``reset`` leaves the verdict alone. A ``heartwood`` that is ``switched`` on or off was not drawn, and a drawn one
    that is switched off is kept aside.
    """
    editable, shape = automatic.editable, automatic.labels.shape
    allowed = {"verdict", "stroke", "reset", *(editable.keys() & {"pith", "clusters", *_OUTLINES})}
    allowed |= {"switched"} if "heartwood" in change else set()
    allowed |= {"edit"} if "objects" in editable else set()
    if unknown := change.keys() - allowed:
        raise InputError(f"This scan has no {some(sorted(unknown))} to change.")
    if not isinstance(change.get("clusters", {}), dict):
        raise InputError("clusters must say of each cluster's number whether it is plant.")
    if "edit" in change or (change.get("reset") and corrections.edits):
        corrections = replace(corrections, plants={})  # plants that are split or merged are numbered anew
    if change.get("reset"):
        corrections = Corrections(
            verdict=corrections.verdict, plants=corrections.plants, seen=corrections.seen
        )
    if "verdict" in change:
        corrections = replace(corrections, seen="")
    content = corrections.to_json() | change | {"shape": shape}
    content["clusters"] = corrections.clusters | change.get("clusters", {})
    if "heartwood" in change:
        content |= _heartwood_change(corrections, change, editable["heartwood"] is not None)
    for one, several in (("stroke", "strokes"), ("edit", "edits")):
        if one in change:
            content[several] = [*content[several], change[one]]
    try:
        result = Corrections.from_json(content, "The change")
    except InputError:
        raise InputError(f"The change to {some(change)} is not well formed, so it was not made.") from None
    for points in (result.outer, result.heartwood, *(line.points for line in result.strokes + result.edits)):
        if points and (len(points) > _MOST_POINTS or np.abs(points).max() > 10 * max(shape)):
            raise InputError(
                f"An outline or stroke must stay near the scan, with at most {_MOST_POINTS} points."
            )
    if not all(0 <= number < len(editable["plant"]) for number in result.clusters):
        raise InputError(f"The clusters are numbered from 0 to {len(editable['plant']) - 1}.")
    if "edit" in change:
        result = replace(result, edits=(*result.edits[:-1], _checked_edit(result.edits[-1], editable)))
    return replace(result, sizes=_sizes(result, automatic))


def _heartwood_change(corrections: Corrections, change: dict[str, Any], was_found: bool) -> dict[str, Any]:
    """The stored fields of the heartwood after a change to it. ``was_found`` is whether the finder gave one."""
    drawn = (
        corrections.heartwood_aside or (not corrections.heartwood_switched and corrections.heartwood) or ()
    )
    if change["heartwood"] == []:
        return {"heartwood_aside": drawn, "heartwood_switched": True}
    is_guess = bool(change.get("switched")) and not drawn
    fields: dict[str, Any] = {"heartwood_aside": (), "heartwood_switched": is_guess}
    if is_guess and was_found and corrections.pith is None and corrections.outer is None:
        fields |= {"heartwood": None, "heartwood_switched": False}  # it is the automatic one again
    return fields


def _possible_edits(editable: dict[str, Any]) -> list[str]:
    return [action for action in EDITS if ("wells" if action == "name" else "objects") in editable]


def _checked_edit(edit: Edit, editable: dict[str, Any]) -> Edit:
    """The edit, with its name spelt as in the table. One that meets no object is refused."""
    if edit.action not in _possible_edits(editable):
        raise InputError(f"This scan has no objects to {edit.action}.")
    if edit.action != "name":
        if not editable["objects"][Stroke(edit.points, 1).cover(editable["objects"].shape)].any():
            raise InputError(f"Draw the line across what you want to {edit.action}.")
        return edit
    wells = editable["wells"]
    name = re.sub(r"(?<!\d)0+", "", edit.name.strip().upper())
    if name not in wells:
        raise InputError(
            f"There is no {edit.name!r} in this tray. Its names run from {wells[0]} to {wells[-1]}."
        )
    if not edit.label_in(editable["objects"]):
        raise InputError("Click on the object that you want to name.")
    return replace(edit, name=name)


def _regions(
    found: Segmentation, step: int, names: Mapping[int, str], colours: Sequence[str]
) -> dict[str, Any]:
    """Outlines and names. Objects that share a row are shown apart, and a grid's empty wells are named too."""
    labels = found.labels[::step, ::step].astype(int)
    pieces = (
        found.editable["objects"][::step, ::step] * (labels > 0) if "objects" in found.editable else labels
    )
    label_of = np.zeros(pieces.max() + 1, int)
    label_of[pieces] = labels
    borders = [
        {"colour": colour, "path": border_path(pieces * ((labels - 1) % len(colours) == index))}
        for index, colour in enumerate(colours[: len(names)])
    ]
    piece_names = {piece: names.get(label, "") for piece, label in enumerate(label_of.tolist())}
    places = name_places(pieces, piece_names, centred="wells" in found.editable)
    for label, centre in enumerate(found.editable.get("centres", [])[:_MOST_NAMES], 1):
        if label not in label_of:
            places.append(
                {"name": names[label], "x": centre.real / step, "y": centre.imag / step, "empty": True}
            )
    return {"borders": borders, "names": places}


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


def name_places(labels: np.ndarray, names: Mapping[int, str], centred: bool) -> list[dict[str, Any]]:
    """Each name, with the middle of its region's top edge or, if ``centred``, of its box."""
    places = []
    for label, box in enumerate(ndimage.find_objects(labels, _MOST_NAMES), 1):
        if box and names.get(label):
            top = np.flatnonzero(labels[box][0] == label)
            x, y = box[1].start + int(top[len(top) // 2]) + 0.5, box[0].start
            if centred:
                y, x = ((side.start + side.stop) / 2 for side in box)
            places.append({"name": names[label], "x": x, "y": y})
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


def _plain(table: pd.DataFrame) -> list[list[Any]]:
    """The rows of a table as JSON holds them."""
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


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
    if corrections.edits:
        sizes["object_edits"] = len(corrections.edits)
    return {name: round(float(size), 2) for name, size in sizes.items()}
