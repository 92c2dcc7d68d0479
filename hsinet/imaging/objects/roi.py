"""``roi=objects``: one row for each object on a tray, with its size and shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsinet.errors import InputError, one_of, whole
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.foreground import BINS, connected_pieces
from hsinet.imaging.objects.layout import Layout, counted_layout, grid_layout, well_names
from hsinet.imaging.objects.mask import ObjectMask, find_objects, typical_area
from hsinet.imaging.objects.splitting import Clumps, Shapes, apply_edits, renumbered
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

MOST_OBJECTS = 10_000
_MOST_LINES = 100  # rows, or columns
_PAINTED_OUT = 0.6  # of an object: with so much paint on it, it is no object
_CUPS = (
    "The objects are all of one size, and hold smaller ones. If they are cups or wells, extract with "
    "roi.cups=true. If they are the samples, roi.cups=false spares this review."
)
_SHAPE_COLUMNS = ("area", "length", "width", "ovalness", "centre_x", "centre_y")


@dataclass(frozen=True)
class Objects:
    """The ROI of separate objects that lie in a ``grid`` of (rows, columns), or of which there are ``count``.

    ``configs/roi/objects.yaml`` explains the settings.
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
        one_of("roi.cups", self.cups, (None, True, False))
        if self.count is not None:
            whole("roi.count", self.count, most=MOST_OBJECTS)
        elif isinstance(self.grid, list | tuple) and len(self.grid) == 2:
            for lines in self.grid:
                whole("Each number of roi.grid", lines, most=_MOST_LINES)
        else:
            raise InputError(f"roi.grid={self.grid} must be the rows and the columns, as 'roi.grid=[8,12]'.")

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        mask = find_objects(scan.binned(BINS, width=2), self.cups)
        pieces, areas = connected_pieces(mask.objects)
        if len(areas) > 2 * MOST_OBJECTS:
            raise InputError(
                f"{scan.file} shows {len(areas) - 1:,} separate things, and roi=objects takes {MOST_OBJECTS:,}. "
                "Use a plain tray, or draw a --mask."
            )
        attempts = []
        for labels in _ways_to_split(Clumps(pieces)):
            labels = _without_painted(apply_edits(labels, corrections.edits), corrections)
            attempts.append((labels, self._layout(labels, mask, corrections)))
            if not attempts[-1][1].doubts:
                break
        labels, layout = min(attempts, key=lambda attempt: len(attempt[1].doubts))
        if mask.may_be_cups:
            layout.doubts.append(_CUPS)

        waits = bool(layout.doubts) and corrections.verdict != "accepted"
        wells = np.append(0, layout.wells + 1).astype(np.uint16)[labels]
        editable: dict[str, Any] = {"objects": labels, "wells": layout.names, "doubts": layout.doubts}
        if layout.centres is not None:
            editable["centres"] = layout.centres
        return Segmentation(
            wells,
            _regions(wells, layout.names, waits),
            confidence=0.0 if layout.doubts else layout.regularity,
            notes=[*(layout.doubts if waits else ()), *layout.notes],
            editable=editable,
            flagged=(labels > 0) & (wells == 0) if (layout.wells < 0).any() else None,
            waits=waits,
        )

    def _layout(self, labels: np.ndarray, mask: ObjectMask, corrections: Corrections) -> Layout:
        shapes = Shapes.of(labels)
        if self.grid is None:
            assert self.count is not None
            names = [str(number + 1) for number in range(self.count)]
            return counted_layout(shapes, self.count, _named_objects(labels, corrections, names))
        rows, columns = self.grid
        named = _named_objects(labels, corrections, well_names(rows, columns))
        return grid_layout(labels, shapes, mask, (rows, columns), named)


def _ways_to_split(clumps: Clumps) -> list[np.ndarray]:
    """Label images, the likeliest first. Which one adds up tells lobed objects from objects that all touch."""
    by_size = clumps.split(typical_area(clumps.areas))
    if not clumps.mostly_necked:
        return [by_size]
    return [by_size, clumps.labels, clumps.split(typical_area(clumps.part_areas))]


def _without_painted(labels: np.ndarray, corrections: Corrections) -> np.ndarray:
    if not corrections.strokes:
        return labels
    areas = np.bincount(labels.ravel())
    painted = np.bincount(labels[corrections.painted(labels.shape)], minlength=len(areas))
    return renumbered(labels * (painted < _PAINTED_OUT * areas)[labels])


def _named_objects(labels: np.ndarray, corrections: Corrections, names: list[str]) -> dict[int, str]:
    """The names that a person gave, by the object's index. A name that the tray no longer has is passed over."""
    named: dict[int, str] = {}
    for edit in corrections.edits:
        if edit.action == "name" and edit.name in names and (label := edit.label_in(labels)):
            named[label - 1] = edit.name
    return named


def _regions(wells: np.ndarray, names: list[str], waits: bool) -> list[Region]:
    """A row for each well. While the tray waits, nothing is said of what lies in them."""
    filled = np.flatnonzero(np.bincount(wells.ravel())[1:])
    shapes = Shapes.of(renumbered(wells))
    columns = (shapes.length, shapes.width, shapes.ovalness, shapes.centre.real, shapes.centre.imag)
    measures = zip(shapes.area.tolist(), *(column.round(3).tolist() for column in columns), strict=True)
    measured = {} if waits else dict(zip(filled.tolist(), measures, strict=True))
    regions = []
    for well, name in enumerate(names):
        shape = dict(zip(_SHAPE_COLUMNS, measured.get(well, [None] * len(_SHAPE_COLUMNS)), strict=True))
        empty = None if waits else well not in measured
        regions.append(Region(name, {"": well + 1}, {"well": name, "empty": empty, **shape}))
    return regions
