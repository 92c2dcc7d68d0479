"""The data that the review page draws for one scan, and the checking of the changes that the page sends back."""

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

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import Bands
from hsinet.formats.stored.corrections import EDITS, Corrections, Edit, Stroke
from hsinet.imaging.discs.geometry import mean_distance
from hsinet.imaging.regions import MASK_COLOURS, Segmentation
from hsinet.imaging.scan import Scan

_MAX_NAMES = 400  # region names on the picture; more would be unreadable
_MAX_SIDE = 1400  # pixels shown along the longer side
_MAX_ROWS = 400  # rows of the table that are shown for one scan
_LEFT_OUT = (230, 0, 60, 130)  # RGBA of pixels that are flagged or painted out
_DIMMED = (0, 0, 0, 140)  # RGBA over the background
_OUTLINES = ("outer", "heartwood")
_MAX_POINTS = 5000  # in one outline or stroke; far more than a hand draws


def scan_view(
    scan: Scan, segmentation: Segmentation, corrections: Corrections, rows: pd.DataFrame
) -> dict[str, Any]:
    """Everything that the review page draws for one scan, ready for JSON: masks, outlines, spectra and table rows.

    ``rows`` are the scan's rows of the table of spectra. ``segmentation.editable`` is what a reviewer can change, such
    as a stem disc's pith and outlines, a tray's objects, or a seedling scan's k-means clusters.
    """
    step = display_step(scan)
    editable = segmentation.editable
    is_disc = "pith" in editable
    labels = segmentation.labels[::step, ::step]
    painted = corrections.painted(scan.shape)
    overlay = np.zeros((*labels.shape, 4), np.uint8)
    if not is_disc:  # dimming would make any edge of a disc look right
        overlay[labels == 0] = _DIMMED
    for left_out in (segmentation.flagged, painted):
        if left_out is not None:
            overlay[left_out[::step, ::step]] = _LEFT_OUT

    names = segmentation.label_names()
    # The first colour is orange, which is hard to see on a single seed or piece of wood.
    colours = MASK_COLOURS if len(names) > 1 else MASK_COLOURS[1:2]
    default_name = "whole scan" if np.logical_or(segmentation.labels, painted).all() else "sample"
    rows = rows.head(_MAX_ROWS)
    spectra = []
    band_headers = set()
    for tissue in segmentation.regions[0].tissues:
        headers = Bands.from_wavelengths(scan.wavelengths, tissue).headers
        band_headers.update(headers)
        for region, values in zip(segmentation.regions, _json_rows(rows[headers]), strict=False):
            label = region.tissues[tissue]
            colour = colours[(label - 1) % len(colours)]
            spectra.append({"name": names[label] or default_name, "colour": colour, "values": values})
    # Columns that repeat the scan's name, which may be very long, would push the values out of view.
    facts = rows.drop(columns=[*band_headers, "id", "file", "tray", "quantity", "review"], errors="ignore")

    view = {
        "shape": scan.shape,
        "step": step,
        "overlay": _data_url(overlay),
        "wavelengths": scan.wavelengths.tolist(),
        "quantity": scan.quantity,
        "spectra": spectra,
        "facts": [list(facts.columns), *_json_rows(facts)],
        "problems": editable.get("problems", []),
        "edits": _possible_edits(editable),
    }
    if is_disc:
        view["disc"] = _disc_lines(editable, corrections)
    else:
        view |= _region_drawing(segmentation, step, names, colours)
    if "clusters" in editable:
        view |= _cluster_view(editable["clusters"][::step, ::step], editable["plant"], scan.preview(step))
    return view


def apply_change(corrections: Corrections, change: dict[str, Any], automatic: Segmentation) -> Corrections:
    """Check a change that the review page sent, and return a scan's corrections with that change applied.

    Raises ``InputError`` if the change is not valid for this scan.

    Args:
        corrections: The scan's corrections so far.
        change: Fields to replace (``verdict``, ``pith``, ``outer``, ``heartwood``); a brush ``stroke``, an ``edit``
            (split, merge or name objects) or ``clusters`` (plant or background) to add; or ``reset``, which clears
            everything but the verdict. ``switched`` says that the heartwood was turned on or off with its button,
            and not drawn.
        automatic: The scan's segmentation without any corrections.
    """
    editable = automatic.editable
    shape = automatic.labels.shape
    _check_change_keys(change, editable)
    if "edit" in change or (change.get("reset") and corrections.edits):
        corrections = replace(corrections, plants={})  # plants that are split or merged are numbered anew
    if change.get("reset"):
        corrections = Corrections(
            verdict=corrections.verdict, plants=corrections.plants, seen=corrections.seen
        )
    if "verdict" in change:
        # Forget the checksum of the masks that were accepted before.
        corrections = replace(corrections, seen="")

    content = corrections.to_json() | change | {"shape": shape}
    content["clusters"] = corrections.clusters | change.get("clusters", {})
    if "heartwood" in change:
        content |= _heartwood_fields(corrections, change, editable["heartwood"] is not None)
    if "stroke" in change:
        content["strokes"] = [*content["strokes"], change["stroke"]]
    if "edit" in change:
        content["edits"] = [*content["edits"], change["edit"]]
    try:
        result = Corrections.from_json(content, "The change")
    except InputError:
        raise InputError(
            f"The review page sent an invalid value for {first_few(change)}, so nothing was changed."
        ) from None

    for points in (result.outer, result.heartwood, *(line.points for line in result.strokes + result.edits)):
        if points and (len(points) > _MAX_POINTS or np.abs(points).max() > 10 * max(shape)):
            raise InputError(
                f"An outline or brush stroke must lie on or near the scan, and have at most {_MAX_POINTS} points."
            )
    if not all(0 <= number < len(editable["plant"]) for number in result.clusters):
        raise InputError(
            f"There is no such cluster. The clusters are numbered from 0 to {len(editable['plant']) - 1}."
        )
    if "edit" in change:
        result = replace(result, edits=(*result.edits[:-1], _check_edit(result.edits[-1], editable)))
    return replace(result, sizes=_correction_sizes(result, automatic))


def _check_change_keys(change: dict[str, Any], editable: dict[str, Any]) -> None:
    """Raise ``InputError`` if a change from the review page names something that this kind of scan does not have."""
    allowed = {"verdict", "stroke", "reset", *(editable.keys() & {"pith", "clusters", *_OUTLINES})}
    if "heartwood" in change:
        allowed.add("switched")
    if "objects" in editable:
        allowed.add("edit")
    if unknown := change.keys() - allowed:
        raise InputError(f"This scan has no {first_few(sorted(unknown))} to change.")
    if not isinstance(change.get("clusters", {}), dict):
        raise InputError("clusters must map each cluster's number to true (plant) or false (background).")


def _heartwood_fields(corrections: Corrections, change: dict[str, Any], was_found: bool) -> dict[str, Any]:
    """The fields of ``Corrections`` to update when a reviewer draws the heartwood, or switches it on or off.

    An empty outline in ``change`` switches the heartwood off. A drawn outline is then kept in ``heartwood_aside``, so
    that switching on restores it. ``heartwood_switched`` means that the heartwood was only switched, and not drawn.
    ``was_found`` is whether the automatic search found heartwood.
    """
    drawn = corrections.heartwood_aside
    if not drawn and not corrections.heartwood_switched:
        drawn = corrections.heartwood or ()
    if change["heartwood"] == []:
        return {"heartwood_aside": drawn, "heartwood_switched": True}
    only_switched = bool(change.get("switched")) and not drawn
    fields: dict[str, Any] = {"heartwood_aside": (), "heartwood_switched": only_switched}
    if only_switched and was_found and corrections.pith is None and corrections.outer is None:
        fields |= {"heartwood": None, "heartwood_switched": False}  # the automatic outline applies again
    return fields


def _possible_edits(editable: dict[str, Any]) -> list[str]:
    """List which of the actions split, merge and name the review page offers for a scan.

    ``editable`` is what a reviewer can change in the scan. Naming needs its ``"wells"``, and the others its
    ``"objects"``.
    """
    return [action for action in EDITS if ("wells" if action == "name" else "objects") in editable]


def _check_edit(edit: Edit, editable: dict[str, Any]) -> Edit:
    """Check that a reviewer's split, merge or naming touches an object, and return it with its name normalised.

    For example, ``b03`` becomes ``B3``. Raises ``InputError`` with a hint for the reviewer.
    """
    if edit.action not in _possible_edits(editable):
        raise InputError(f"This scan has no objects to {edit.action}.")
    if edit.action != "name":
        if not editable["objects"][Stroke(edit.points, 1).cover(editable["objects"].shape)].any():
            raise InputError(f"Draw the line across the objects that you want to {edit.action}.")
        return edit
    wells = editable["wells"]
    name = re.sub(r"(?<!\d)0+", "", edit.name.strip().upper())
    if name not in wells:
        raise InputError(
            f"There is no well or object {edit.name!r} in this tray. Use a name from {wells[0]} to {wells[-1]}."
        )
    if not edit.label_in(editable["objects"]):
        raise InputError("Click on the object that you want to name.")
    return replace(edit, name=name)


def _region_drawing(
    segmentation: Segmentation, step: int, names: Mapping[int, str], colours: Sequence[str]
) -> dict[str, Any]:
    """The SVG outlines of a scan's regions, and where to write their names, at every ``step``-th pixel.

    Objects that share a table row are outlined separately. The empty wells of a grid are named too.
    """
    labels = segmentation.labels[::step, ::step].astype(int)
    objects = labels
    if "objects" in segmentation.editable:
        objects = segmentation.editable["objects"][::step, ::step] * (labels > 0)
    label_of_object = np.zeros(objects.max() + 1, int)
    label_of_object[objects] = labels
    borders = [
        {"colour": colour, "path": border_path(objects * ((labels - 1) % len(colours) == index))}
        for index, colour in enumerate(colours[: len(names)])
    ]
    object_names = {number: names.get(label, "") for number, label in enumerate(label_of_object.tolist())}
    positions = _name_positions(objects, object_names, centred="wells" in segmentation.editable)
    for label, centre in enumerate(segmentation.editable.get("centres", [])[:_MAX_NAMES], 1):
        if label not in label_of_object:
            positions.append(
                {"name": names[label], "x": centre.real / step, "y": centre.imag / step, "empty": True}
            )
    return {"borders": borders, "names": positions}


def display_step(scan: Scan) -> int:
    """The subsampling step, in lines and samples, at which the review page shows a scan."""
    return math.ceil(max(scan.shape) / _MAX_SIDE)


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode a (lines, samples, 3 or 4) array of values from 0 to 255 as a PNG file's bytes."""
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def border_path(labels: np.ndarray) -> str:
    """An SVG path along every pixel edge at which the label of a (lines, samples) image changes."""
    across = (f"M{start} {line}H{end}" for line, start, end in _horizontal_edges(labels))
    down = (f"M{line} {start}V{end}" for line, start, end in _horizontal_edges(labels.T))
    return "".join([*across, *down])


def _name_positions(labels: np.ndarray, names: Mapping[int, str], centred: bool) -> list[dict[str, Any]]:
    """Where to write each label's name: the middle of its region's top edge or, if ``centred``, of its bounding box."""
    positions = []
    for label, box in enumerate(ndimage.find_objects(labels, _MAX_NAMES), 1):
        if not (box and names.get(label)):
            continue
        if centred:
            y, x = ((side.start + side.stop) / 2 for side in box)
        else:
            top = np.flatnonzero(labels[box][0] == label)
            x = box[1].start + int(top[len(top) // 2]) + 0.5
            y = box[0].start
        positions.append({"name": names[label], "x": x, "y": y})
    return positions


def _horizontal_edges(labels: np.ndarray) -> list[list[int]]:
    """The straight horizontal borders between different labels of an image, each as [y, first x, end x]."""
    changes = np.diff(labels, axis=0, prepend=0, append=0) != 0
    lines, ends = np.nonzero(np.diff(changes, axis=1, prepend=False, append=False))
    return np.column_stack([lines[::2], ends[::2], ends[1::2]]).tolist()


def _disc_lines(editable: dict[str, Any], corrections: Corrections) -> dict[str, Any]:
    """A stem disc's pith and outlines, as lists for the review page's JSON.

    ``candidate`` is the outline that the page uses if the reviewer switches the heartwood on: the reviewer's earlier
    drawing (``heartwood_aside``) if there is one, or else the most likely boundary.
    """
    lines = {name: editable[name] for name in ("pith", "outer", "heartwood", "candidate")}
    if corrections.heartwood_aside:
        lines["candidate"] = np.array(corrections.heartwood_aside)
    return {name: None if points is None else points.round(2).tolist() for name, points in lines.items()}


def _cluster_view(clusters: np.ndarray, plant: np.ndarray, preview: np.ndarray) -> dict[str, Any]:
    """The review page's data on a seedling scan's k-means clusters.

    The argument ``clusters`` is each pixel's cluster number, and ``plant`` says which clusters are plant. In the
    result, ``"clusters"`` lists those in the picture, largest first, each with its mean colour in the RGB image
    ``preview``. ``"clusterMap"`` is a PNG in which red + 256 × green is each pixel's cluster number + 1.
    """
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
    """A ``data:`` URL of an image array, encoded as PNG."""
    return "data:image/png;base64," + base64.b64encode(encode_png(pixels)).decode()


def _json_rows(table: pd.DataFrame) -> list[list[Any]]:
    """The rows of a table as lists, with None for missing values, ready for JSON."""
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


def _correction_sizes(corrections: Corrections, automatic: Segmentation) -> dict[str, float]:
    """How much a reviewer changed the ``automatic`` masks, as columns for the table, such as ``moved_pith_px``."""
    editable = automatic.editable
    sizes = {}
    if corrections.pith is not None:
        sizes["moved_pith_px"] = float(np.linalg.norm(editable["pith"] - corrections.pith))
    for name in _OUTLINES:
        drawn = getattr(corrections, name)
        if drawn is not None and (len(drawn) or editable[name] is not None):
            # A heartwood that was added or removed is measured from the pith.
            pith = editable["pith"][None]
            before = pith if editable[name] is None else editable[name]
            after = np.array(drawn) if drawn else pith
            sizes[f"moved_{name}_px"] = mean_distance(before, after)
    if corrections.strokes:
        painted = corrections.painted(automatic.labels.shape)
        sizes["painted_pixels"] = int(np.count_nonzero(automatic.labels[painted]))
        if "pith" in editable and automatic.flagged is not None:
            restored = corrections.restored(automatic.labels.shape)
            if count := np.count_nonzero(automatic.flagged[restored]):
                sizes["restored_pixels"] = int(count)
    if corrections.clusters:
        sizes["changed_clusters"] = len(corrections.clusters)
    if corrections.edits:
        sizes["object_edits"] = len(corrections.edits)
    return {name: round(float(size), 2) for name, size in sizes.items()}
