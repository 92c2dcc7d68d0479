"""``roi=objects``: one row for each object on a tray, with its size and shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsinet.errors import InputError, check_choice, check_integer
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.foreground import BINS, connected_components
from hsinet.imaging.objects.layout import Layout, counted_layout, grid_layout, well_names
from hsinet.imaging.objects.mask import ObjectMask, find_objects, typical_area
from hsinet.imaging.objects.splitting import Clumps, Shapes, apply_edits, relabel_sequential
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

MOST_OBJECTS = 10_000  # in one scan
_MAX_GRID_SIDE = 100  # rows, or columns
_PAINTED_OUT = 0.6  # of an object's area; if a reviewer erased this much, the object is removed
_CUPS = (
    "The objects are all of one size, and contain smaller objects. If they are cups or wells, extract with "
    "roi.cups=true. If they are the samples, extract with roi.cups=false, and this review is not needed."
)


@dataclass(frozen=True)
class Objects:
    """The regions of interest of a tray: one row for each separate object, such as a seed or a leaf.

    Attributes:
        grid: The tray's (rows, columns). The objects are named by their wells: A1, A2 and so on.
        count: The number of objects, if there is no grid. They are numbered in reading order.
        cups: Whether the objects lie in cups that also differ from the tray. With None, a scan that seems to show
            cups needs review.
    """

    grid: Sequence[int] | None = None
    count: int | None = None
    cups: bool | None = None

    def __post_init__(self) -> None:
        if (self.grid is None) == (self.count is None):
            raise InputError(
                "roi=objects needs either the tray's rows and columns, as 'roi.grid=[8,12]', or the number of "
                "objects in each scan, as roi.count=12, and not both."
            )
        check_choice("roi.cups", self.cups, (None, True, False))
        if self.count is not None:
            check_integer("roi.count", self.count, most=MOST_OBJECTS)
        elif isinstance(self.grid, list | tuple) and len(self.grid) == 2:
            for lines in self.grid:
                check_integer("Each number of roi.grid", lines, most=_MAX_GRID_SIDE)
        else:
            raise InputError(f"roi.grid={self.grid} must be the rows and the columns, as 'roi.grid=[8,12]'.")

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Find the objects on a tray, split those that touch, and make one region for each well or number.

        If the objects' names are uncertain, the scan gives no spectra until a reviewer accepts or corrects it.
        """
        mask = find_objects(scan.binned(BINS, width=2), self.cups)
        components, areas = connected_components(mask.objects)
        if len(areas) > 2 * MOST_OBJECTS:
            raise InputError(
                f"{scan.file} shows {len(areas) - 1:,} separate objects, but roi=objects handles at most "
                f"{MOST_OBJECTS:,}. Use a tray without a pattern, or paint a label image and replace the roi settings "
                "with --mask mask.png."
            )
        attempts = []
        for labels in _candidate_splits(Clumps(components)):
            labels = _remove_painted_objects(apply_edits(labels, corrections.edits), corrections)
            layout = self._assign_names(labels, mask, corrections)
            attempts.append((labels, layout))
            if not layout.problems:
                break
        # Keep the way of splitting that leaves the fewest doubts about the objects' names.
        labels, layout = min(attempts, key=lambda attempt: len(attempt[1].problems))
        if mask.may_be_cups:
            layout.problems.append(_CUPS)

        waits = bool(layout.problems) and corrections.verdict != "accepted"
        wells = np.append(0, layout.wells + 1).astype(np.uint16)[labels]
        editable: dict[str, Any] = {"objects": labels, "wells": layout.names, "problems": layout.problems}
        if layout.centres is not None:
            editable["centres"] = layout.centres
        return Segmentation(
            wells,
            _well_regions(wells, layout.names, waits),
            confidence=0.0 if layout.problems else layout.regularity,
            notes=[*(layout.problems if waits else ()), *layout.notes],
            editable=editable,
            flagged=(labels > 0) & (wells == 0) if (layout.wells < 0).any() else None,
            waits=waits,
        )

    def _assign_names(self, labels: np.ndarray, mask: ObjectMask, corrections: Corrections) -> Layout:
        """Name the objects of a label image by their wells or their order, keeping the names that a reviewer gave."""
        shapes = Shapes.from_labels(labels)
        if self.grid is None:
            assert self.count is not None
            names = [str(number + 1) for number in range(self.count)]
            return counted_layout(shapes, self.count, _named_objects(labels, corrections, names))
        rows, columns = self.grid
        named = _named_objects(labels, corrections, well_names(rows, columns))
        return grid_layout(labels, shapes, mask, (rows, columns), named)


def _candidate_splits(clumps: Clumps) -> list[np.ndarray]:
    """Label images with different choices of which touching objects to split, the most likely first.

    A clump is a connected component, which may be several objects. If at least half of the clumps have narrow places,
    the objects either have lobes or nearly all touch. Label images for both cases are then added, and the caller keeps
    the one that fits the tray's layout.
    """
    by_size = clumps.split(typical_area(clumps.areas))
    if not clumps.mostly_necked:
        return [by_size]
    return [by_size, clumps.labels, clumps.split(typical_area(clumps.part_areas))]


def _remove_painted_objects(labels: np.ndarray, corrections: Corrections) -> np.ndarray:
    """Remove from a label image the objects that a reviewer has mostly erased with the review page's brush."""
    if not corrections.strokes:
        return labels
    areas = np.bincount(labels.ravel())
    painted = np.bincount(labels[corrections.painted(labels.shape)], minlength=len(areas))
    return relabel_sequential(labels * (painted < _PAINTED_OUT * areas)[labels])


def _named_objects(labels: np.ndarray, corrections: Corrections, names: list[str]) -> dict[int, str]:
    """The names that a reviewer gave to objects, by object index. A name that is not in ``names`` is ignored."""
    named: dict[int, str] = {}
    for edit in corrections.edits:
        if edit.action == "name" and edit.name in names:
            label = edit.label_in(labels)
            if label:
                named[label - 1] = edit.name
    return named


def _well_regions(wells: np.ndarray, names: list[str], waits: bool) -> list[Region]:
    """One region for each well of a tray, with the size, shape and position of its object.

    ``wells`` is a label image in which label i + 1 is the well ``names[i]``. If the tray ``waits`` for review, the
    measurements are left empty.
    """
    filled = np.flatnonzero(np.bincount(wells.ravel())[1:])
    shapes = Shapes.from_labels(relabel_sequential(wells))
    columns = {
        "area": shapes.area,
        "length": shapes.length,
        "width": shapes.width,
        "ovalness": shapes.ovalness,
        "centre_x": shapes.centre.real,
        "centre_y": shapes.centre.imag,
    }
    rounded = {column: values.round(3).tolist() for column, values in columns.items()}
    object_in_well = {} if waits else {well: index for index, well in enumerate(filled.tolist())}
    regions = []
    for well, name in enumerate(names):
        index = object_in_well.get(well)
        facts = {"well": name, "empty": None if waits else index is None}
        measures = {column: None if index is None else values[index] for column, values in rounded.items()}
        regions.append(Region(name, {"": well + 1}, facts | measures))
    return regions
