"""Split objects that touch, and apply the splits and merges that a reviewer drew.

A label image is (lines, samples), with 0 for the background and its objects numbered from 1 without a gap. A *clump*
is a connected component, which may be several objects. A *neck* is a narrow place between two of them. *Ovalness* is
an object's area divided by that of the ellipse with the same moments.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from hsinet.formats.stored.corrections import Edit, Stroke
from hsinet.imaging.objects.mask import MIN_OBJECT_PIXELS, typical_area

_OVAL = 0.975  # a clump of normal size with at least this ovalness is taken as one object
_TRUE_OVAL = 0.993  # ovalness that two touching objects never reach, whatever their size
_SMOOTH = 0.95  # if the median ovalness is higher, a notch in an outline is a sign of two objects
_LARGE = 1.3  # times the typical area; a larger clump is searched for a neck unless it is a true oval
_MAX_NECK_WIDTH = 0.88  # of the width of the narrower of the two parts that the neck joins
_MIN_PART_AREA = 0.25  # of the typical area; a smaller part is never split off
_MIN_OBJECT_AREA = 0.6  # of the typical area; if all parts are smaller, they are the lobes of one object
_SMALL_BOX = 250  # pixels in a clump's bounding box; a smaller clump is enlarged, and searched only for necks
_LINE_RADIUS = 0.75  # pixels; a cut this thick also separates diagonal neighbours


@dataclass
class Shapes:
    """The size and shape of each object of a label image, from its moments. All are (objects,), in pixels."""

    area: np.ndarray
    centre: np.ndarray  # complex: sample + 1j · line
    length: np.ndarray  # the axes of the ellipse that has the same moments
    width: np.ndarray
    extent: np.ndarray  # complex: that ellipse's size along x + 1j · its size along y

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> "Shapes":
        """Measure every object of a (lines, samples) label image that is numbered from 1 without a gap."""
        where = np.flatnonzero(labels > 0)
        object_index = labels.ravel()[where] - 1
        y, x = np.divmod(where, labels.shape[1])
        area = np.bincount(object_index)

        def mean_by_object(values: np.ndarray) -> np.ndarray:
            return np.bincount(object_index, values) / area

        centre = mean_by_object(x) + 1j * mean_by_object(y)
        variance_x = mean_by_object(x * x) - centre.real**2 + 1 / 12  # 1/12 is the variance within a pixel
        variance_y = mean_by_object(y * y) - centre.imag**2 + 1 / 12
        covariance = mean_by_object(x * y) - centre.real * centre.imag
        # The eigenvalues of the covariance matrix are the mean variance ± spread.
        mean_variance = (variance_x + variance_y) / 2
        spread = np.hypot((variance_x - variance_y) / 2, covariance)
        return cls(
            area,
            centre,
            length=4 * np.sqrt(mean_variance + spread),
            width=4 * np.sqrt(mean_variance - spread),
            extent=4 * (np.sqrt(variance_x) + 1j * np.sqrt(variance_y)),
        )

    @property
    def ovalness(self) -> np.ndarray:
        """Each object's area divided by that of its fitted ellipse: 1 for an oval, less for a bent or lobed shape."""
        return self.area / (np.pi / 4 * self.length * self.width)


class Clumps:
    """The connected components of a label image, and the parts into which each could be split at its narrow places."""

    def __init__(self, labels: np.ndarray) -> None:
        """Search each irregular or large object of a (lines, samples) label image for places to split it."""
        self.labels = labels
        shapes = Shapes.from_labels(labels)
        self.areas = shapes.area
        self._boxes = ndimage.find_objects(labels)
        is_irregular = shapes.ovalness < _OVAL
        is_large = shapes.area > _LARGE * typical_area(shapes.area)
        are_smooth = len(shapes.area) > 0 and np.median(shapes.ovalness) > _SMOOTH
        self._parts = {}  # for each clump that can be split, by its index: a label image of its bounding box
        for index in np.flatnonzero(is_irregular | (is_large & (shapes.ovalness < _TRUE_OVAL))):
            clump = labels[self._boxes[index]] == index + 1
            # Pixelation alone makes dips of up to 1 pixel. A large and irregular clump needs less evidence.
            parts = _split_at_necks(clump, dip=0.4 if is_irregular[index] and is_large[index] else 1)
            if parts.max() == 1 and is_large[index] and are_smooth and clump.size >= _SMALL_BOX:
                parts = _split_at_notch(clump)
            if parts.max() > 1:
                self._parts[int(index)] = parts

    @property
    def mostly_necked(self) -> bool:
        """Whether at least half of the clumps (connected components) have a place at which they could be split.

        If so, either the objects have lobes, or nearly all of them touch each other.
        """
        return 2 * len(self._parts) >= len(self.areas)

    @property
    def part_areas(self) -> np.ndarray:
        """The areas of all objects, in pixels, if every connected component were split wherever it can be."""
        whole = np.delete(self.areas, list(self._parts))
        return np.concatenate([whole, *(np.bincount(parts.ravel())[1:] for parts in self._parts.values())])

    def split(self, typical: float, min_area: float = 0) -> np.ndarray:
        """A new label image in which touching objects are split apart, if the parts are large enough to be objects.

        ``typical`` is the area of one object, in pixels. A clump (a connected component) smaller than ``min_area`` is
        never split.
        """
        labels = self.labels.astype(np.int32)
        count = len(self.areas)
        for index, parts in self._parts.items():
            areas = np.bincount(parts.ravel())[1:]
            # A slender object has narrow places too. So a small part is split off only if the clump's area is
            # enough for that many objects.
            size_rank = np.argsort(np.argsort(-areas))
            is_expected = size_rank < max(2, round(areas.sum() / typical))
            kept = (
                np.flatnonzero(areas >= np.where(is_expected, _MIN_PART_AREA, _MIN_OBJECT_AREA) * typical) + 1
            )
            if len(kept) < 2 or areas.max() < _MIN_OBJECT_AREA * typical or areas.sum() < min_area:
                continue
            nearest = _nearest_label(parts * np.isin(parts, kept))
            for part in kept[1:]:
                count += 1
                labels[self._boxes[index]][(nearest == part) & (parts > 0)] = count
        return labels


def _split_at_necks(clump: np.ndarray, dip: float) -> np.ndarray:
    """Split the mask ``clump``, of objects that may touch, at its narrow places. Returns a label image of the parts.

    The mask is split where its half-width is at least ``dip`` pixels less than that of the parts on both sides. A small
    mask is first enlarged by a factor of 3, so that pixelation matters less.
    """
    if clump.size < _SMALL_BOX:
        fine = ndimage.gaussian_filter(clump.repeat(3, 0).repeat(3, 1) * 1.0, 1.5, mode="constant") > 0.5
        return _nearest_label(_watershed(fine, 2 * dip))[1::3, 1::3] * clump
    return _watershed(clump, dip)


def _watershed(clump: np.ndarray, dip: float) -> np.ndarray:
    """Label the parts of a mask by a watershed on its distance transform.

    A peak of the distance transform starts a part only if a saddle at least ``dip`` pixels lower separates it from
    every higher peak.
    """
    depth = ndimage.distance_transform_edt(np.pad(clump, 1))[1:-1, 1:-1]
    is_peak = (depth == ndimage.maximum_filter(depth, 3)) & (depth >= max(1.5, 0.25 * depth.max()))
    rows, columns = np.nonzero(is_peak)
    markers = np.zeros(clump.shape, np.int32)
    count = 0
    unvisited = np.ones(len(rows), bool)
    while unvisited.any():
        peak = np.argmax(depth[rows, columns] * unvisited)
        summit = rows[peak], columns[peak]
        hills = ndimage.label(
            depth > min(_MAX_NECK_WIDTH * depth[summit], depth[summit] - dip), np.ones((3, 3))
        )[0]
        hill = hills == hills[summit]
        if not markers[hill].any():
            count += 1
            markers[hill] = count
        unvisited &= ~hill[rows, columns]
    if count < 2:
        return clump.astype(np.int32)
    from skimage.segmentation import watershed

    return np.asarray(watershed(-depth, markers, mask=clump))


def _split_at_notch(clump: np.ndarray) -> np.ndarray:
    """Cut the mask ``clump`` across from the deepest notch in its outline, and return a label image of the parts.

    This separates ovals that lie side by side, which have a notch but no narrow place. If the parts are not oval,
    the clump stays whole.
    """
    from skimage.morphology import convex_hull_image

    padded = np.pad(clump, 1)
    depth, nearest_outside = ndimage.distance_transform_edt(convex_hull_image(padded), return_indices=True)
    y, x = divmod(int(np.argmax(depth * ~padded)), padded.shape[1])
    inwards = complex(x - nearest_outside[1, y, x], y - nearest_outside[0, y, x])
    # There is no notch, or it is less than 2 pixels deep.
    if padded[y, x] or abs(inwards) < 2:
        return clump.astype(np.int32)
    rows, columns = np.nonzero(~padded)
    steps = columns - x + 1j * (rows - y)
    # The cut ends on a background pixel that lies within 36° of the direction in which the notch points.
    ahead = (np.abs(np.angle(steps / inwards)) < np.pi / 5) & (np.abs(steps) > 2)
    cost = np.abs(steps) - 2 * depth[rows, columns]  # a notch on the other side is the better end
    step = steps[ahead][cost[ahead].argmin()]
    line = Stroke(((x - 1, y - 1), (x - 1 + step.real, y - 1 + step.imag)), _LINE_RADIUS)
    parts = _cut_along_line(clump, line.cover(clump.shape))
    return parts if Shapes.from_labels(parts).ovalness.min() > _SMOOTH else clump.astype(np.int32)


def _cut_along_line(clump: np.ndarray, line: np.ndarray) -> np.ndarray:
    """Cut the mask ``clump`` along the mask ``line``, and return a label image of the parts.

    The line's own pixels, and fragments too small to be objects, join the nearest part.
    """
    parts = ndimage.label(clump & ~line)[0]
    parts = relabel_sequential(parts * (np.bincount(parts.ravel())[parts] >= MIN_OBJECT_PIXELS))
    return _nearest_label(parts) * clump if parts.any() else clump.astype(np.int32)


def _nearest_label(labels: np.ndarray) -> np.ndarray:
    """Fill the zeros of a label image with the label of the nearest labelled pixel."""
    nearest = ndimage.distance_transform_edt(labels == 0, return_distances=False, return_indices=True)
    return labels[tuple(nearest)]


def apply_edits(labels: np.ndarray, edits: Iterable[Edit]) -> np.ndarray:
    """Split and merge the objects of a label image along the lines that a reviewer drew. Returns a new image."""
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
            object_mask = labels[box] == label
            labels[box][object_mask] = labels.max() + _cut_along_line(object_mask, line[box])[object_mask]
    return relabel_sequential(labels) if edits else labels


def relabel_sequential(labels: np.ndarray) -> np.ndarray:
    """Renumber a label image's objects as 1, 2, 3 and so on, in the same order. The background stays 0."""
    present = np.bincount(labels.ravel()) > 0
    present[0] = False
    return (present.cumsum() * present).astype(np.int32)[labels]
