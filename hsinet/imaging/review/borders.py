"""The borders and names of regions, for SVG. A pixel's corners lie at whole numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import ndimage

_MOST_NAMES = 400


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
