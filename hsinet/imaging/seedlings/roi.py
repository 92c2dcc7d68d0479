"""``roi=seedlings``: an index threshold, then Lloyd's k-means from labelled centroids, in each section.

After Neuwirthová et al., Scientific Reports (2026), doi:10.1038/s41598-025-31952-9.
"""

import math
import string
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hsinet.errors import InputError, number, one_of, whole
from hsinet.formats.stored.centroids import MOST_CENTROIDS, Centroids
from hsinet.formats.stored.corrections import Corrections, PlantBoxes
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Pixels, Scan, bridge_gaps
from hsinet.imaging.seedlings.clustering import (
    INDEX_WAVELENGTHS,
    lloyd,
    plant_edges,
    plant_index,
    specks,
    tissue_groups,
)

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
    pairs = [(_likeness(box, known[plant]), i, plant) for i, box in enumerate(found) for plant in known]
    numbers, known = [0] * len(found), dict(known)
    for likeness, i, plant in sorted(pairs, reverse=True):
        if likeness and not numbers[i] and plant not in numbers:
            numbers[i] = plant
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


MOST_HELD_VALUES = 64_000_000  # of one section's pixels; beyond it, the centroids move on an even sample
_THREADS = 3
_UNFIT, _UNUSABLE = -2, -3  # beside -1, for pixels under the threshold


@dataclass
class Seedlings:
    """The ROI that finds seedlings in a tray by clustering its spectra.

    One row per position. ``configs/roi/seedlings.yaml`` explains the settings.
    """

    sections: Any = "auto"
    threshold: float = 0.15
    iterations: int = 10
    refine: bool = True
    misfit: float = 0.2
    min_pixels: int = 20
    groups: int = 10
    clusters: int = 40
    plants: int | None = None
    centroids: Centroids | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_sections(self.sections)
        number("roi.threshold", self.threshold, least=-10)
        number("roi.misfit", self.misfit)
        one_of("roi.refine", self.refine, (True, False))
        whole("roi.iterations", self.iterations, most=1000)
        whole("roi.min_pixels", self.min_pixels)
        whole("roi.groups", self.groups, most=len(string.ascii_lowercase))
        whole("roi.clusters", self.clusters, least=2, most=MOST_CENTROIDS)
        if self.plants is not None:
            whole("roi.plants", self.plants, most=MOST_CENTROIDS)

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        if self.centroids is None:
            raise InputError("roi=seedlings needs centroids: read them, or learn them with learn_centroids.")
        sections = boxes(self.sections, scan.shape)
        bands, start = _on_bands_of(scan, self.centroids)
        clusters, place, read = self._clustered(
            scan, list((sections or {"": np.s_[:, :]}).values()), bands, start
        )
        is_plant = np.array(
            [corrections.clusters.get(i, plant) for i, plant in enumerate(self.centroids.plant)]
        )
        plant = np.append(is_plant, [False] * 3)[clusters]  # the three negative codes index the end
        notes, names, known = [], list(sections or ()), corrections.plants
        if sections is None:
            place, numbers, known = numbered(clumps(plant, self.min_pixels), known)
            names = [str(number) for number in numbers or [min(known, default=1)]]
            notes.append(
                "Plants are numbered as they were found, in reading order. roi.sections fixes positions."
            )
        elif self.sections == "auto":
            notes.append("The scan has the size of the Scots pine paper's, so its three sections are used.")
        if self.refine:
            plant &= ~specks(plant, place)
            refused = [i for i, marked in (self.centroids.marks | corrections.clusters).items() if not marked]
            allowed = (clusters >= 0) & ~np.isin(clusters, refused)
            plant |= plant_edges(scan, plant, allowed, start[is_plant], bands)
        counted, flagged = plant & ~corrections.painted(scan.shape), clusters == _UNFIT
        group = tissue_groups(self.centroids, self.groups)
        tally = np.zeros((len(names) + 1, group.max() + 1), int)
        np.add.at(tally, (place[counted], group[clusters[counted]]), 1)
        unfit = np.bincount(place[flagged], minlength=len(names) + 1)
        empty = tally.sum(axis=1) < self.min_pixels
        if flagged.any():
            notes.append("Pixels that fit no centroid are left out, and counted in unfit_pixels.")
        return Segmentation(
            # Saturated pixels stay under the label, where they are counted and left out of the mean.
            labels=place * ((plant | (clusters == _UNUSABLE)) & ~empty[place]),
            regions=[self._region(name, i, tally[i], unfit[i]) for i, name in enumerate(names, 1)],
            # The share of pixels that fit, halved where an empty position deserves a look.
            confidence=float(tally.sum() / max(tally.sum() + flagged.sum(), 1) / (1 + empty[1:].any())),
            notes=notes,
            editable={
                "clusters": clusters.clip(-1),
                "plant": is_plant,
                "plants": known,
                "centroids": start,
                "wavelengths": scan.wavelengths[bands],
            },
            flagged=flagged,
            read=read,
        )

    def _clustered(
        self, scan: Scan, sections: list[Box], bands: slice, start: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[Pixels]]:
        """Each pixel's cluster and section (the later, where two overlap), and the pixels that were read."""
        passed = plant_index(scan) >= self.threshold
        clusters, place = np.full(scan.shape, -1, np.int16), np.zeros(scan.shape, np.uint16)
        roomy = np.count_nonzero(passed) * len(scan.wavelengths) <= MOST_HELD_VALUES

        def section(box: Box) -> tuple[np.ndarray, list[Pixels]]:
            rows, samples = np.nonzero(passed[box])
            where = (rows + (box[0].start or 0)) * scan.shape[1] + samples + (box[1].start or 0)
            found, read = self._lloyd(scan, where, bands, start)
            return found, read if roomy else []

        held = []
        with ThreadPoolExecutor(_THREADS if roomy else 1) as pool:
            for label, (box, (found, read)) in enumerate(
                zip(sections, pool.map(section, sections), strict=True), 1
            ):
                clusters[box][passed[box]], place[box] = found, label
                held += read
        return clusters, place, held

    def _lloyd(
        self, scan: Scan, where: np.ndarray, bands: slice, start: np.ndarray
    ) -> tuple[np.ndarray, list[Pixels]]:
        """The cluster of each of these pixels, and their values if all were read at once and none has a gap."""
        parts = math.ceil(len(where) * len(scan.wavelengths) / MOST_HELD_VALUES)
        found, moved, read = np.full(len(where), _UNUSABLE, np.int16), None, []
        for part in range(parts):
            values = scan.pixels(where[part::parts])
            if parts == 1 and np.isfinite(values @ np.ones(values.shape[1], np.float32)).all():
                read, complete, pixels = [Pixels(where, values)], np.ones(len(where), bool), values[:, bands]
            else:
                complete = bridge_gaps(values[:, bands], scan.wavelengths[bands])
                pixels = values[:, bands] if complete.all() else values[complete, bands]
            if len(pixels):
                result = lloyd(pixels, start, self.iterations if moved is None else 1)
                labels = result.labels if moved is None else lloyd(pixels, moved, 1).labels
                moved = result.centroids if moved is None else moved
                found[part::parts][complete] = np.where(result.misfit > self.misfit, _UNFIT, labels)
            del values, pixels  # before the next part is read
        return found, read

    def _region(self, name: str, label: int, tally: np.ndarray, unfit: int) -> Region:
        empty = bool(tally.sum() < self.min_pixels)
        shares = {
            f"tissue_{letter}_share": np.nan if empty else float(count / tally.sum())
            for letter, count in zip(string.ascii_lowercase, tally, strict=False)
        }
        return Region(
            name, {"": label}, {"position": name, "empty": empty, "unfit_pixels": int(unfit), **shares}
        )


def _on_bands_of(scan: Scan, centroids: Centroids) -> tuple[slice, np.ndarray]:
    """The scan's bands that the centroids cover, and the (k, bands) centroids at them."""
    low, high = centroids.wavelengths[[0, -1]]
    if low > min(INDEX_WAVELENGTHS) or high < max(INDEX_WAVELENGTHS):
        raise InputError(
            f"The centroids run from {low:g} to {high:g} nm, which misses the green peak or the red edge. "
            "Leave out --centroids to learn a set from these scans."
        )
    bands = slice(*np.searchsorted(scan.wavelengths, [low - 0.5, high + 0.5]))
    wanted = scan.wavelengths[bands]
    if len(wanted) == len(centroids.wavelengths) and np.abs(wanted - centroids.wavelengths).max() < 0.2:
        return bands, centroids.spectra
    return bands, np.array(
        [np.interp(wanted, centroids.wavelengths, spectrum) for spectrum in centroids.spectra]
    )
