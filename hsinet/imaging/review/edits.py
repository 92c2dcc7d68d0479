"""Apply one change from the page to a scan's corrections, and measure how large they are."""

from dataclasses import replace
from typing import Any

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.discs.outlines import mean_distance
from hsinet.imaging.regions import Segmentation

_OUTLINES = ("outer", "heartwood")
_MOST_POINTS = 5000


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
