"""``roi=seedlings``: an index threshold, then Lloyd's k-means from labelled centroids, in each section.

After Neuwirthová et al., Scientific Reports (2026), doi:10.1038/s41598-025-31952-9.
"""

import math
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hsinet.errors import InputError, number, one_of, whole
from hsinet.formats.stored.centroids import MOST_CENTROIDS, Centroids
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.means import bridge_gaps
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Pixels, Scan
from hsinet.imaging.seedlings.centroid_sets import INDEX_WAVELENGTHS, plant_index, tissue_groups
from hsinet.imaging.seedlings.lloyd import lloyd
from hsinet.imaging.seedlings.refine import plant_edges, specks
from hsinet.imaging.seedlings.sections import Box, boxes, check_sections, clumps, numbered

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
