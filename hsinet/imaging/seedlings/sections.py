"""Where the plants of a pot or tray stand."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.stored.corrections import PlantBoxes

Box = tuple[slice, slice]
# First line, end line, first sample and end sample in the Scots pine paper's code. Neighbours share an edge.
SCOTS_PINE = {"A1": (0, 310, 299, 650), "A2": (109, 500, 39, 300), "A3": (309, 620, 299, 650)}
SCOTS_PINE_SHAPE = (620, 650)
_GAP = 0.03  # of the scan's longer side: plant pixels nearer than this are one plant
_SPECK = 0.02  # of the largest plant: a smaller clump is debris


def check_sections(sections: Any) -> None:
    def whole(values: Any, count: int) -> bool:
        return isinstance(values, list | tuple) and [type(value) for value in values] == [int] * count

    if isinstance(sections, Mapping):
        good = bool(sections) and all(
            whole(b, 4) and 0 <= b[0] < b[1] and 0 <= b[2] < b[3] for b in sections.values()
        )
    else:
        good = sections in ("auto", "scots_pine") or (
            whole(sections, 2) and min(sections) >= 1 and sections[0] <= 26
        )
    if not good:
        raise InputError(
            f"roi.sections={sections} is not understood. Write auto, scots_pine, a grid as [rows,columns] "
            "with up to "
            "26 rows, or boxes as '{A1:[first line,end line,first sample,end sample]}'."
        )


def boxes(
    sections: str | Sequence[int] | Mapping[str, Sequence[int]], shape: tuple[int, int]
) -> dict[str, Box] | None:
    """Each position's box in a scan of this shape; None where the plants have to be found."""
    if sections == "auto" and shape != SCOTS_PINE_SHAPE:
        return None
    if isinstance(sections, str):
        sections = SCOTS_PINE
    elif not isinstance(sections, Mapping):
        down, across = (
            np.arange(count + 1) * size // count for count, size in zip(sections, shape, strict=True)
        )
        sections = {
            f"{string.ascii_uppercase[row]}{column + 1}": [*down[row : row + 2], *across[column : column + 2]]
            for row, column in np.ndindex(*sections)
        }
    for name, (top, bottom, left, right) in sections.items():
        if bottom > shape[0] or right > shape[1] or top == bottom or left == right:
            raise InputError(
                f"Section {name} (lines {top} to {bottom}, samples {left} to {right}) does not fit a scan of "
                f"{shape[0]} lines and {shape[1]} samples. Change roi.sections."
            )
    return {str(name): np.s_[box[0] : box[1], box[2] : box[3]] for name, box in sections.items()}


def clumps(plant: np.ndarray, least: int) -> np.ndarray:
    """Number the separate plants of a boolean image from 1, in reading order, each with its surroundings."""
    from scipy import ndimage

    found, count = ndimage.label(ndimage.maximum_filter(plant, max(3, round(_GAP * max(plant.shape)))))
    sizes = np.bincount(found[plant], minlength=count + 1)
    kept = np.flatnonzero(sizes >= max(least, _SPECK * sizes.max()))
    places = ndimage.find_objects(found)
    top, bottom, left = (
        np.array([(places[i - 1][0].start, places[i - 1][0].stop, places[i - 1][1].start) for i in kept])
        .reshape(-1, 3)
        .T
    )
    # A plant whose middle lies below the first plant of a row starts the next row.
    middle, row, floor = (top + bottom) / 2, np.zeros(len(kept)), 0
    for i in middle.argsort():
        floor = bottom[i] if middle[i] > floor else floor
        row[i] = floor
    number = np.zeros(count + 1, np.uint16)
    number[kept[np.lexsort((left, row))]] = np.arange(1, len(kept) + 1)
    return number[found]


def numbered(place: np.ndarray, known: PlantBoxes) -> tuple[np.ndarray, list[int], PlantBoxes]:
    """Give each of the ``clumps`` the number of the known plant that stood there, or else a new one.

    Returns the clumps relabelled from 1 in the order of their numbers, those numbers, and all plants known
    now. The number of a plant that is gone is never given to another.
    """
    from scipy import ndimage

    found = [
        (down.start, down.stop, across.start, across.stop) for down, across in ndimage.find_objects(place)
    ]
    pairs = [(_likeness(box, known[number]), i, number) for i, box in enumerate(found) for number in known]
    numbers, known = [0] * len(found), dict(known)
    for likeness, i, number in sorted(pairs, reverse=True):
        if likeness and not numbers[i] and number not in numbers:
            numbers[i] = number
    for i, box in enumerate(found):
        numbers[i] = numbers[i] or max(known, default=0) + 1
        known.setdefault(numbers[i], box)
    label = np.append(0, np.argsort(np.argsort(numbers)) + 1).astype(place.dtype)
    return label[place], sorted(numbers), known


def _likeness(first: Sequence[int], second: Sequence[int]) -> float:
    """Two boxes' intersection over their union, or 0 if they share less than half of the smaller."""
    down, across = (max(min(first[i + 1], second[i + 1]) - max(first[i], second[i]), 0) for i in (0, 2))
    areas = [(box[1] - box[0]) * (box[3] - box[2]) for box in (first, second)]
    shared = down * across
    return shared / (sum(areas) - shared) if shared and 2 * shared >= min(areas) else 0
