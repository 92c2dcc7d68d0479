"""Objects that touch: how they are told apart, and how a person splits and merges them.

A label image is (lines, samples) with 0 for the background, and its objects numbered from 1 without a gap.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from hsinet.formats.stored.corrections import Edit, Stroke
from hsinet.imaging.objects.mask import LEAST_PIXELS, typical_area

_OVAL = 0.975  # an object that fills so much of the ellipse of its moments has no neck
_TRUE_OVAL = 0.993  # two objects never fill so much of it, however large they are
_SMOOTH = 0.95  # where the usual object fills so much of it, a notch is a sign of two objects
_LARGE = 1.3  # of the typical area: so large an object is searched for a neck in any case
_NECK = 0.88  # a neck is at most so wide, over the narrower of the two parts that it joins
_SMALLEST_PART = 0.25  # of the typical area
_LARGEST_PART = 0.6  # at least: smaller parts are the lobes of one object
_COARSE = 250  # pixels in a piece's box: a smaller piece is searched on a finer grid, for necks alone
_LINE_RADIUS = 0.75  # pixels: a line so thick parts diagonal neighbours too


@dataclass
class Shapes:
    """The size and shape of each object of a label image, from its moments. All are (objects,), in pixels."""

    area: np.ndarray
    centre: np.ndarray  # complex: sample + 1j · line
    length: np.ndarray  # the axes of the ellipse that has the same moments
    width: np.ndarray
    extent: np.ndarray  # complex: that ellipse's reach across + 1j · down

    @classmethod
    def of(cls, labels: np.ndarray) -> "Shapes":
        where = np.flatnonzero(labels > 0)
        which = labels.ravel()[where] - 1
        y, x = np.divmod(where, labels.shape[1])
        area = np.bincount(which)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.bincount(which, values) / area

        centre = mean(x) + 1j * mean(y)
        across = mean(x * x) - centre.real**2 + 1 / 12  # a pixel's own variance
        down = mean(y * y) - centre.imag**2 + 1 / 12
        spread = np.hypot((across - down) / 2, mean(x * y) - centre.real * centre.imag)
        length, width = (4 * np.sqrt((across + down) / 2 + sign * spread) for sign in (1, -1))
        return cls(area, centre, length, width, 4 * (np.sqrt(across) + 1j * np.sqrt(down)))

    @property
    def ovalness(self) -> np.ndarray:
        """The area over that of the ellipse: 1 for an oval, and less for a bent or lobed shape."""
        return self.area / (np.pi / 4 * self.length * self.width)


class Clumps:
    """The connected pieces of a label image, and the parts that their necks divide them into."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        shapes = Shapes.of(labels)
        self.areas = shapes.area
        self._boxes = ndimage.find_objects(labels)
        is_bent = shapes.ovalness < _OVAL
        is_large = shapes.area > _LARGE * typical_area(shapes.area)
        are_smooth = len(shapes.area) > 0 and np.median(shapes.ovalness) > _SMOOTH
        self._parts = {}  # by the piece's index: a label image of its box
        for index in np.flatnonzero(is_bent | (is_large & (shapes.ovalness < _TRUE_OVAL))):
            piece = labels[self._boxes[index]] == index + 1
            # The pixel grid alone makes dips of up to a pixel. Less will do where size and shape agree.
            parts = _parts_between_necks(piece, dip=0.4 if is_bent[index] and is_large[index] else 1)
            if parts.max() == 1 and is_large[index] and are_smooth and piece.size >= _COARSE:
                parts = _parts_beside_notch(piece)
            if parts.max() > 1:
                self._parts[int(index)] = parts

    @property
    def mostly_necked(self) -> bool:
        """Whether most pieces have a neck. Then the objects are lobed, or nearly all of them touch."""
        return 2 * len(self._parts) >= len(self.areas)

    @property
    def part_areas(self) -> np.ndarray:
        """The areas that cutting every neck would give."""
        whole = np.delete(self.areas, list(self._parts))
        return np.concatenate([whole, *(np.bincount(parts.ravel())[1:] for parts in self._parts.values())])

    def split(self, typical: float, least: float = 0) -> np.ndarray:
        """The label image, with those necks cut that leave parts like an object of the ``typical`` area.

        A piece of less than the ``least`` area stays whole.
        """
        labels = self.labels.astype(np.int32)
        count = len(self.areas)
        for index, parts in self._parts.items():
            areas = np.bincount(parts.ravel())[1:]
            # Slender objects have false necks, so a small part counts only if the piece has room for it.
            has_room = np.argsort(np.argsort(-areas)) < max(2, round(areas.sum() / typical))
            kept = np.flatnonzero(areas >= np.where(has_room, _SMALLEST_PART, _LARGEST_PART) * typical) + 1
            if len(kept) < 2 or areas.max() < _LARGEST_PART * typical or areas.sum() < least:
                continue
            nearest = _nearest_label(parts * np.isin(parts, kept))
            for part in kept[1:]:
                count += 1
                labels[self._boxes[index]][(nearest == part) & (parts > 0)] = count
        return labels


def _parts_between_necks(piece: np.ndarray, dip: float) -> np.ndarray:
    """A label image of a piece: the watershed of its depth, from each peak that a neck sets apart.

    A neck lies at least ``dip`` pixels below the peaks.
    """
    if piece.size < _COARSE:
        fine = ndimage.gaussian_filter(piece.repeat(3, 0).repeat(3, 1) * 1.0, 1.5, mode="constant") > 0.5
        return _nearest_label(_watershed(fine, 2 * dip))[1::3, 1::3] * piece
    return _watershed(piece, dip)


def _watershed(piece: np.ndarray, dip: float) -> np.ndarray:
    depth = ndimage.distance_transform_edt(np.pad(piece, 1))[1:-1, 1:-1]
    is_peak = (depth == ndimage.maximum_filter(depth, 3)) & (depth >= max(1.5, 0.25 * depth.max()))
    rows, columns = np.nonzero(is_peak)
    markers = np.zeros(piece.shape, np.int32)
    count = 0
    unseen = np.ones(len(rows), bool)
    while unseen.any():
        peak = np.argmax(depth[rows, columns] * unseen)
        spot = rows[peak], columns[peak]
        hills = ndimage.label(depth > min(_NECK * depth[spot], depth[spot] - dip), np.ones((3, 3)))[0]
        hill = hills == hills[spot]
        if not markers[hill].any():
            count += 1
            markers[hill] = count
        unseen &= ~hill[rows, columns]
    if count < 2:
        return piece.astype(np.int32)
    from skimage.segmentation import watershed

    return np.asarray(watershed(-depth, markers, mask=piece))


def _parts_beside_notch(piece: np.ndarray) -> np.ndarray:
    """A label image of a piece, cut the shortest way across from its deepest notch, if that leaves ovals.

    Ovals that lie side by side have a notch, but no neck.
    """
    from skimage.morphology import convex_hull_image

    padded = np.pad(piece, 1)
    depth, mouths = ndimage.distance_transform_edt(convex_hull_image(padded), return_indices=True)
    y, x = divmod(int(np.argmax(depth * ~padded)), padded.shape[1])
    inwards = complex(x - mouths[1, y, x], y - mouths[0, y, x])
    if padded[y, x] or abs(inwards) < 2:
        return piece.astype(np.int32)
    rows, columns = np.nonzero(~padded)
    steps = columns - x + 1j * (rows - y)
    ahead = (np.abs(np.angle(steps / inwards)) < np.pi / 5) & (np.abs(steps) > 2)
    cost = np.abs(steps) - 2 * depth[rows, columns]  # a notch on the other side is the better end
    step = steps[ahead][cost[ahead].argmin()]
    line = Stroke(((x - 1, y - 1), (x - 1 + step.real, y - 1 + step.imag)), _LINE_RADIUS)
    parts = _cut(piece, line.cover(piece.shape))
    return parts if Shapes.of(parts).ovalness.min() > _SMOOTH else piece.astype(np.int32)


def _cut(piece: np.ndarray, line: np.ndarray) -> np.ndarray:
    """A label image of the parts that a line leaves of a piece. The line's own pixels go to the nearest part."""
    parts = ndimage.label(piece & ~line)[0]
    parts = renumbered(parts * (np.bincount(parts.ravel())[parts] >= LEAST_PIXELS))
    return _nearest_label(parts) * piece if parts.any() else piece.astype(np.int32)


def _nearest_label(labels: np.ndarray) -> np.ndarray:
    """Each pixel's label, or that of the nearest pixel that has one."""
    nearest = ndimage.distance_transform_edt(labels == 0, return_distances=False, return_indices=True)
    return labels[tuple(nearest)]


def apply_edits(labels: np.ndarray, edits: Iterable[Edit]) -> np.ndarray:
    """The label image after a person's lines have split and merged its objects."""
    labels = labels.astype(np.int32)
    for edit in edits:
        if edit.action == "name":
            continue
        line = Stroke(edit.points, _LINE_RADIUS).cover(labels.shape)
        crossed = np.unique(labels[line & (labels > 0)])
        if edit.action == "merge":
            labels[np.isin(labels, crossed)] = crossed.max(initial=0)
            continue
        boxes = ndimage.find_objects(labels)
        for label in crossed:
            box = boxes[label - 1]
            whole = labels[box] == label
            labels[box][whole] = labels.max() + _cut(whole, line[box])[whole]
    return renumbered(labels) if edits else labels


def renumbered(labels: np.ndarray) -> np.ndarray:
    """The label image without gaps in its numbers."""
    present = np.bincount(labels.ravel()) > 0
    present[0] = False
    return (present.cumsum() * present).astype(np.int32)[labels]
