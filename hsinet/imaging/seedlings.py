"""``roi=seedlings``: find which pixels of a pot or tray are plant, and which plant they belong to.

Pixels that pass a vegetation index are clustered by k-means, in each section of the scan. The initial centroids are
labelled as plant or background, and each cluster keeps its label. The method follows Neuwirthová et al., Scientific
Reports (2026), doi:10.1038/s41598-025-31952-9.
"""

import math
import string
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import ndimage

from hsinet.errors import InputError, check_choice, check_integer, check_number
from hsinet.formats.stored.centroids import MAX_CENTROIDS, Centroids
from hsinet.formats.stored.corrections import Corrections, Edit, PlantBoxes
from hsinet.imaging.kmeans import lloyd
from hsinet.imaging.objects.mask import typical_area
from hsinet.imaging.objects.splitting import Clumps, apply_edits, relabel_sequential
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Pixels, Scan, interpolate_missing_bands

Box = tuple[slice, slice]
# First line, end line, first sample and end sample in the Scots pine paper's code. Neighbours share an edge.
SCOTS_PINE = {"A1": (0, 310, 299, 650), "A2": (109, 500, 39, 300), "A3": (309, 620, 299, 650)}
SCOTS_PINE_SHAPE = (620, 650)
_MAX_PLANT_GAP = 0.03  # of the scan's longer side; plant pixels nearer than this belong to one plant
_DEBRIS_SHARE = 0.02  # of the largest plant's pixels; a smaller clump is debris
_TWO_PLANTS = 1.5  # times the typical plant's area; a larger clump is split at its narrowest place
_TOUCHING = "Some plants seem to touch, so their borders and their numbering are uncertain."
MOST_HELD_VALUES = 64_000_000  # in memory at once; a larger section fits its centroids on an even subsample
_THREADS = 3  # one for each section of the paper's layout
# Codes in the image of clusters, for the pixels that have no cluster.
_BELOW_THRESHOLD = -1
_UNFIT = -2  # far from every centroid
_UNUSABLE = -3  # saturated, or with too many missing bands

# Learning centroids.
INDEX_WAVELENGTHS = (556.0, 672.0, 740.0)  # nm: green, red and red edge
_MAX_BAND_DISTANCE = 15  # nm from each of those wavelengths to the scan's nearest band
_LEARNING_PIXELS = 12_000  # sampled from all scans together
_MAX_RESIDUAL = 0.25  # of a centroid's norm; with more after unmixing, it is a tag or other foreign material
_MIN_SIMILARITY = 0.85  # cosine with the median spectrum, for a pixel that may define pure leaf
_MIN_LEAF_SHARE = 0.65  # of a plant centroid's signal; the paper's own labels divide at about this share
_MIN_RED_EDGE = 1.25  # a leaf's reflectance at 740 nm divided by that at 672 nm
_NOT_GREEN = "For seeds, or anything else that is not green, use roi=objects."

# Refining the mask.
_UNMIXING_BANDS = 12  # evenly spaced; enough to estimate how much of a pixel is plant
# In pixels. Several points are tried, since the background may change under a needle.
_BACKGROUND_OFFSETS = ((0, 0), (4, 0), (-4, 0), (0, 4), (0, -4))
_UNMIXING_BLOCK = 20_000  # pixels at a time, which limits memory
_MAX_NEEDLE_GAP = 5  # pixels; a narrower gap does not separate a needle from its plant
_SPECK_SHARE = 0.05  # of the largest component in the section; a smaller one is a speck


@dataclass
class Seedlings:
    """The regions of interest of a pot or tray of seedlings: one row for each plant, found by clustering spectra.

    ``configs/roi/seedlings.yaml`` explains the settings.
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
        _check_sections(self.sections)
        check_number("roi.threshold", self.threshold, least=-10)
        check_number("roi.misfit", self.misfit)
        check_choice("roi.refine", self.refine, (True, False))
        check_integer("roi.iterations", self.iterations, most=1000)
        check_integer("roi.min_pixels", self.min_pixels)
        check_integer("roi.groups", self.groups, most=len(string.ascii_lowercase))
        check_integer("roi.clusters", self.clusters, least=2, most=MAX_CENTROIDS)
        if self.plants is not None:
            check_integer("roi.plants", self.plants, most=MAX_CENTROIDS)

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Find the plant pixels of a scan, and make one region for each section or each separate plant.

        A section is a fixed box for one plant (``roi.sections``). Pixels are clustered by k-means, and each cluster is
        plant or background. If plants touch and had to be split, the scan gives no spectra until it is reviewed.
        """
        if self.centroids is None:
            raise InputError(
                "roi=seedlings needs k-means centroids. Read them from a file with read_centroids, "
                "or learn them from scans with learn_centroids."
            )
        sections = section_boxes(self.sections, scan.shape)
        bands, centroids = _centroids_on_scan_bands(scan, self.centroids)
        boxes = list(sections.values()) if sections else [np.s_[:, :]]
        clusters, positions, read = self._cluster_sections(scan, boxes, bands, centroids)
        is_plant = np.array(
            [corrections.clusters.get(i, plant) for i, plant in enumerate(self.centroids.plant)]
        )
        plant = np.append(is_plant, [False] * 3)[clusters]  # the three negative codes index from the end

        notes = []
        names = list(sections or ())
        known_plants = corrections.plants
        touching = False
        if sections is None:
            separated, touching = separate_plants(plant, self.min_pixels, corrections.edits)
            positions, numbers, known_plants = match_plant_numbers(separated, known_plants)
            names = [str(number) for number in numbers or [min(known_plants, default=1)]]
            notes.append(
                "Plants are numbered as they were found, in reading order. To name them by fixed positions, "
                "set a grid of rows and columns, as in 'roi.sections=[2,3]'."
            )
        elif self.sections == "auto":
            notes.append(
                "The scan has the same size as the Scots pine scans of Neuwirthová et al. (2026), so their three "
                "sections (fixed plant positions) are used."
            )
        if self.refine:
            plant &= ~find_specks(plant, positions)
            # Edge pixels may join a plant, unless a reviewer marked their cluster as background.
            marks = self.centroids.marks | corrections.clusters
            marked_background = [cluster for cluster, marked_plant in marks.items() if not marked_plant]
            allowed = (clusters >= 0) & ~np.isin(clusters, marked_background)
            plant |= find_plant_edges(scan, plant, allowed, centroids[is_plant], bands)

        counted = plant & ~corrections.painted(scan.shape)
        group = tissue_groups(self.centroids, self.groups)
        counts = np.zeros((len(names) + 1, group.max() + 1), int)  # plant pixels by position and tissue group
        np.add.at(counts, (positions[counted], group[clusters[counted]]), 1)
        is_empty = counts.sum(axis=1) < self.min_pixels
        unfit = clusters == _UNFIT
        unfit_counts = np.bincount(positions[unfit], minlength=len(names) + 1)
        if unfit.any():
            notes.append("Pixels that are far from every centroid are left out, and counted in unfit_pixels.")
        # The share of pixels that fit a centroid. It is halved if a position is empty, so that a person checks it.
        confidence = counts.sum() / max(counts.sum() + unfit.sum(), 1) / (1 + is_empty[1:].any())

        editable = {
            "clusters": clusters.clip(_BELOW_THRESHOLD),
            "plant": is_plant,
            "plants": known_plants,
        }
        if sections is None:
            editable |= {"objects": positions, "problems": [_TOUCHING] if touching else []}
        waits = touching and corrections.verdict != "accepted"
        return Segmentation(
            # Saturated pixels keep the label, so that they are counted. The mean leaves them out.
            labels=positions * ((plant | (clusters == _UNUSABLE)) & ~is_empty[positions]),
            regions=[self._region(name, i, counts[i], unfit_counts[i]) for i, name in enumerate(names, 1)],
            confidence=0.0 if touching else float(confidence),
            notes=[*notes, _TOUCHING] if waits else notes,
            editable=editable,
            flagged=unfit,
            read=read,
            waits=waits,
        )

    def _cluster_sections(
        self, scan: Scan, sections: list[Box], bands: slice, centroids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[Pixels]]:
        """Run k-means in each section (box) of a scan, on the pixels whose vegetation index reaches the threshold.

        Returns:
            Each pixel's cluster, or a negative code that says why it has none; each pixel's section, from 1 (the
            later one where two overlap); and the spectra that were read, if they fit in memory.
        """
        passed = plant_index(scan) >= self.threshold
        fits_in_memory = np.count_nonzero(passed) * len(scan.wavelengths) <= MOST_HELD_VALUES

        def cluster_section(box: Box) -> tuple[np.ndarray, list[Pixels]]:
            """Cluster the pixels of one box whose vegetation index reaches the threshold.

            Returns their clusters and, if those fit in memory, their spectra.
            """
            rows, samples = np.nonzero(passed[box])
            where = (rows + (box[0].start or 0)) * scan.shape[1] + samples + (box[1].start or 0)
            labels, read = self._cluster_pixels(scan, where, bands, centroids)
            return labels, read if fits_in_memory else []

        clusters = np.full(scan.shape, _BELOW_THRESHOLD, np.int16)
        positions = np.zeros(scan.shape, np.uint16)
        all_read = []
        with ThreadPoolExecutor(_THREADS if fits_in_memory else 1) as pool:
            for index, (labels, read) in enumerate(pool.map(cluster_section, sections)):
                box = sections[index]
                clusters[box][passed[box]] = labels
                positions[box] = index + 1
                all_read += read
        return clusters, positions, all_read

    def _cluster_pixels(
        self, scan: Scan, where: np.ndarray, bands: slice, centroids: np.ndarray
    ) -> tuple[np.ndarray, list[Pixels]]:
        """Run k-means from ``centroids`` on the scan's pixels at the flat positions ``where``.

        If they do not fit in memory, they are read in interleaved parts. The first part then fits the centroids, and
        the others are only assigned to them.

        Returns:
            Each pixel's cluster, and the spectra if they were read at once and lack no band. A pixel that is far
            from every initial centroid gets ``_UNFIT``, and a saturated or incomplete one gets ``_UNUSABLE``.
        """
        parts = math.ceil(len(where) * len(scan.wavelengths) / MOST_HELD_VALUES)
        clusters = np.full(len(where), _UNUSABLE, np.int16)
        fitted = None
        read = []
        for part in range(parts):
            values = scan.pixels(where[part::parts])
            if parts == 1 and np.isfinite(values @ np.ones(values.shape[1], np.float32)).all():
                read = [Pixels(where, values)]
                complete = np.ones(len(where), bool)
            else:
                complete = interpolate_missing_bands(values[:, bands], scan.wavelengths[bands])
            pixels = values[:, bands] if complete.all() else values[complete, bands]
            if len(pixels):
                if fitted is None:
                    result = lloyd(pixels, centroids, self.iterations)
                    fitted = result.centroids
                    labels = result.labels
                else:
                    result = lloyd(pixels, centroids, 1)  # only for the misfit to the initial centroids
                    labels = lloyd(pixels, fitted, 1).labels
                clusters[part::parts][complete] = np.where(result.misfit > self.misfit, _UNFIT, labels)
            del values, pixels  # frees the memory before the next part is read
        return clusters, read

    def _region(self, name: str, label: int, group_counts: np.ndarray, unfit_pixels: int) -> Region:
        """The table's row for one plant position, with the share of its pixels in each tissue group.

        A tissue group is a set of similar plant clusters, and ``group_counts`` gives the plant pixels in each.
        ``unfit_pixels`` is the number of pixels that are far from every centroid.
        """
        total = group_counts.sum()
        empty = bool(total < self.min_pixels)
        facts = {"position": name, "empty": empty, "unfit_pixels": int(unfit_pixels)}
        for letter, count in zip(string.ascii_lowercase, group_counts, strict=False):
            facts[f"tissue_{letter}_share"] = np.nan if empty else float(count / total)
        return Region(name, {"": label}, facts)


def _centroids_on_scan_bands(scan: Scan, centroids: Centroids) -> tuple[slice, np.ndarray]:
    """The slice of a scan's bands that the centroids cover, and the (k, bands) centroids at those bands."""
    low, high = centroids.wavelengths[[0, -1]]
    if low > min(INDEX_WAVELENGTHS) or high < max(INDEX_WAVELENGTHS):
        raise InputError(
            f"The centroids run from {low:g} to {high:g} nm, but must cover 556 to 740 nm, from the green peak to "
            "the red edge. Leave out --centroids to learn new centroids from these scans."
        )
    bands = slice(*np.searchsorted(scan.wavelengths, [low - 0.5, high + 0.5]))
    wanted = scan.wavelengths[bands]
    # Wavelengths within 0.2 nm are taken as equal. Otherwise the centroids are interpolated.
    if len(wanted) == len(centroids.wavelengths) and np.abs(wanted - centroids.wavelengths).max() < 0.2:
        return bands, centroids.spectra
    interpolated = [np.interp(wanted, centroids.wavelengths, spectrum) for spectrum in centroids.spectra]
    return bands, np.array(interpolated)


def _check_sections(sections: Any) -> None:
    """Raise ``InputError`` unless the setting ``roi.sections`` is a known name, a grid, or a mapping of boxes."""

    def are_integers(values: Any, count: int) -> bool:
        return isinstance(values, list | tuple) and [type(value) for value in values] == [int] * count

    def is_box(box: Any) -> bool:
        return are_integers(box, 4) and 0 <= box[0] < box[1] and 0 <= box[2] < box[3]

    if isinstance(sections, Mapping):
        is_valid = bool(sections) and all(map(is_box, sections.values()))
    else:
        is_grid = are_integers(sections, 2) and min(sections) >= 1 and sections[0] <= 26  # rows A to Z
        is_valid = is_grid or sections in ("auto", "scots_pine")
    if not is_valid:
        raise InputError(
            f"roi.sections={sections} is not understood. Write auto, scots_pine, a grid as [rows,columns] "
            "with up to 26 rows, or boxes as '{A1:[first line,end line,first sample,end sample]}'."
        )


def section_boxes(
    sections: str | Sequence[int] | Mapping[str, Sequence[int]], shape: tuple[int, int]
) -> dict[str, Box] | None:
    """Turn the setting ``roi.sections`` into a box for each named plant position, in a scan of ``shape``.

    Returns None if the positions are not fixed, so that the plants must be located in the scan.
    """
    if sections == "auto" and shape != SCOTS_PINE_SHAPE:
        return None
    if isinstance(sections, str):  # scots_pine, or auto for a scan of that paper's size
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
                f"{shape[0]} lines and {shape[1]} samples. Set roi.sections to boxes inside the scan, or to a grid of "
                "rows and columns, as in 'roi.sections=[2,3]'."
            )
    return {str(name): np.s_[box[0] : box[1], box[2] : box[3]] for name, box in sections.items()}


def separate_plants(
    plant: np.ndarray, min_pixels: int, edits: Sequence[Edit] = ()
) -> tuple[np.ndarray, bool]:
    """Divide a (lines, samples) mask of plant pixels into single plants.

    Args:
        plant: The mask.
        min_pixels: The size of the smallest plant.
        edits: The splits and merges that a reviewer drew.

    Returns:
        A label image with the plants numbered from 1 in reading order, each with a margin round it; and whether
        touching plants were split automatically, in a way that the edits do not confirm or undo.
    """
    gap = max(3, round(_MAX_PLANT_GAP * max(plant.shape)))
    components, count = ndimage.label(ndimage.maximum_filter(plant, gap))
    sizes = np.bincount(components[plant], minlength=count + 1)
    is_large_enough = sizes >= max(min_pixels, _DEBRIS_SHARE * sizes.max())
    clumps = relabel_sequential(components * is_large_enough[components])
    areas = np.bincount(clumps.ravel())[1:]
    # A clump is a group of nearby plant pixels. One that is much larger than the typical clump is split.
    typical = typical_area(areas)
    split = clumps
    if areas.max(initial=0) > _TWO_PLANTS * typical:
        split = Clumps(clumps).split(typical, min_area=_TWO_PLANTS * typical)
    edited = apply_edits(split, edits)
    touching = edited.max() > apply_edits(clumps, edits).max()
    return _relabel_in_reading_order(edited), bool(touching)


def _relabel_in_reading_order(labels: np.ndarray) -> np.ndarray:
    """Renumber the objects of a label image row by row from the top, and from left to right within a row."""
    boxes = ndimage.find_objects(labels)
    top, bottom, left = np.reshape(
        [(down.start, down.stop, across.start) for down, across in boxes], (-1, 3)
    ).T
    middle = (top + bottom) / 2
    # A plant whose middle lies below the bottom of a row's first plant starts the next row.
    row = np.zeros(len(boxes))
    row_bottom = 0
    for index in middle.argsort():
        if middle[index] > row_bottom:
            row_bottom = bottom[index]
        row[index] = row_bottom
    new_label = np.zeros(len(boxes) + 1, np.uint16)
    new_label[np.lexsort((left, row)) + 1] = np.arange(1, len(boxes) + 1)
    return new_label[labels]


def match_plant_numbers(labels: np.ndarray, known: PlantBoxes) -> tuple[np.ndarray, list[int], PlantBoxes]:
    """Keep plants' numbers stable when a mask changes: each plant gets the number of the known plant that it overlaps.

    Any other plant gets a new number. The number of a plant that has disappeared is never reused.

    Args:
        labels: The (lines, samples) label image of the plants.
        known: The bounding box of each plant that has a number already, by that number.

    Returns:
        The label image, renumbered from 1 in the order of the plants' numbers; those numbers, ascending; and
        ``known`` with the new plants added.
    """
    boxes = [
        (down.start, down.stop, across.start, across.stop) for down, across in ndimage.find_objects(labels)
    ]
    overlaps = [(_box_overlap(box, known[plant]), i, plant) for i, box in enumerate(boxes) for plant in known]
    numbers = [0] * len(boxes)
    for overlap, i, plant in sorted(overlaps, reverse=True):
        if overlap and not numbers[i] and plant not in numbers:
            numbers[i] = plant
    known = dict(known)
    for i, box in enumerate(boxes):
        numbers[i] = numbers[i] or max(known, default=0) + 1
        known.setdefault(numbers[i], box)
    new_label = np.append(0, np.argsort(np.argsort(numbers)) + 1).astype(labels.dtype)
    return new_label[labels], sorted(numbers), known


def _box_overlap(first: Sequence[int], second: Sequence[int]) -> float:
    """The intersection over union of two boxes, each given as (top, bottom, left, right).

    It is 0 if they share less than half of the smaller box.
    """
    height = max(min(first[1], second[1]) - max(first[0], second[0]), 0)
    width = max(min(first[3], second[3]) - max(first[2], second[2]), 0)
    areas = [(bottom - top) * (right - left) for top, bottom, left, right in (first, second)]
    shared = height * width
    return shared / (sum(areas) - shared) if shared and 2 * shared >= min(areas) else 0


def plant_index(scan: Scan) -> np.ndarray:
    """The vegetation index MCARI1 at each pixel of a scan: ``1.2 · (2.5 · (R740 − R672) − 1.3 · (R740 − R556))``.

    Raises ``InputError`` if the scan lacks those bands, or if its values are too large to be reflectance.
    """
    bands = scan.nearest(INDEX_WAVELENGTHS)
    if np.abs(scan.wavelengths[bands] - INDEX_WAVELENGTHS).max() > _MAX_BAND_DISTANCE:
        raise InputError(
            f"roi=seedlings needs bands near 556, 672 and 740 nm, but {scan.file} lacks at least one of them. "
            f"Its bands run from {scan.wavelengths[0]:g} to {scan.wavelengths[-1]:g} nm. "
            "Paint the plants in a label image instead, and use roi=mask --mask mask.png."
        )
    values = scan.image(bands)
    # Fill gaps from a neighbouring band. Otherwise a dead detector element would cut a line through every plant.
    if np.isnan(values).any():
        for shift in (1, -1):
            beside = scan.image((bands + shift).clip(0, len(scan.wavelengths) - 1))
            values = np.where(np.isnan(values), beside, values)
    # Uncalibrated values pass as reflectance only if at most 5% of them exceed 2.
    if scan.quantity != "reflectance" and (values > 2).mean() > 0.05:
        raise InputError(
            f"roi=seedlings needs reflectance, but {scan.file} holds values up to {np.nanmax(values):g}. "
            "Give --white and --dark, or scale=10000 if it holds reflectance × 10000."
        )
    green, red, edge = values.transpose(2, 0, 1)
    return 1.2 * (2.5 * (edge - red) - 1.3 * (edge - green))


def learn_centroids(scans: Sequence[Scan], count: int, threshold: float, seed: int = 0) -> Centroids:
    """Learn ``count`` centroids by k-means, on a random sample of the pixels whose MCARI1 reaches ``threshold``.

    Each centroid is labelled as plant or background by its estimated share of leaf. Plant centroids come first. Only
    the scans that have the first scan's wavelengths are used.
    """
    from sklearn.cluster import kmeans_plusplus

    wavelengths = scans[0].wavelengths
    scans = [scan for scan in scans if np.array_equal(scan.wavelengths, wavelengths)]
    random = np.random.default_rng(seed)
    per_scan = _LEARNING_PIXELS // len(scans)
    passed = []
    passed_index = []
    background = []
    for scan in scans:
        index = plant_index(scan)
        pixels, values = _sample_pixels(scan, index, index >= threshold, per_scan, random)
        passed.append(pixels)
        passed_index.append(values)
        pixels, _ = _sample_pixels(scan, index, index < threshold, per_scan // 10, random)
        background.append(pixels)
    pixels = np.concatenate(passed)
    if not len(pixels):
        raise InputError(
            f"No pixel of {scans[0].file} or the other scans tried reaches roi.threshold={threshold:g}, so "
            f"there is no plant to learn centroids from. Check the white and dark references. {_NOT_GREEN}"
        )
    initial = kmeans_plusplus(pixels, min(count, len(pixels)), random_state=seed, n_local_trials=1)[0]
    spectra = lloyd(pixels, np.unique(initial, axis=0), 30).centroids
    leaf = _pure_leaf_spectrum(pixels, np.concatenate(passed_index))
    _, red, edge = leaf[scans[0].nearest(INDEX_WAVELENGTHS)]
    if edge < _MIN_RED_EDGE * red:
        raise InputError(
            f"In {scans[0].file} and the other scans tried, most pixels that reach roi.threshold={threshold:g} lack "
            f"a leaf's red edge, so they may be the tray. Set a higher roi.threshold. {_NOT_GREEN}"
        )
    plant = _leaf_share(spectra, leaf, np.concatenate(background)) >= _MIN_LEAF_SHARE
    order = np.lexsort((-spectra.mean(axis=1), ~plant))
    return Centroids(wavelengths, spectra[order].round(6), plant[order])


def _pure_leaf_spectrum(pixels: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Estimate the spectrum of pure leaf: the mean of the 10% of ``pixels`` with the highest vegetation index.

    Pixels unlike the median spectrum are left out first, since a plastic tag may have a higher index than any leaf.
    """
    median = np.median(pixels, axis=0)
    cosine = pixels @ median / np.linalg.norm(pixels, axis=1) / np.linalg.norm(median)
    is_typical = cosine >= min(_MIN_SIMILARITY, np.median(cosine))
    return pixels[is_typical & (index >= np.quantile(index[is_typical], 0.9))].mean(axis=0)


def tissue_groups(centroids: Centroids, max_groups: int) -> np.ndarray:
    """Merge the plant centroids into at most ``max_groups`` tissue groups, by Ward's clustering.

    Returns each centroid's group, numbered from the darkest to the brightest. A background centroid gets the group
    of the nearest plant centroid, in case a reviewer marks it as plant in one scan.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    plant = centroids.spectra[centroids.plant]
    if len(plant) < 2:
        return np.zeros(len(centroids.spectra), int)
    group = fcluster(linkage(plant, "ward"), max_groups, "maxclust") - 1
    brightness = np.bincount(group, plant.mean(axis=1)) / np.bincount(group)
    nearest = (np.vecdot(plant, plant) / 2 - centroids.spectra @ plant.T).argmin(axis=1)
    return brightness.argsort().argsort()[group][nearest]


def _sample_pixels(
    scan: Scan, index: np.ndarray, mask: np.ndarray, count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw up to ``count`` random pixels under ``mask``. Returns the usable spectra, and their values of ``index``."""
    where = np.flatnonzero(mask)
    where = np.sort(random.choice(where, min(count, len(where)), replace=False))
    pixels = scan.pixels(where)
    is_complete = interpolate_missing_bands(pixels, scan.wavelengths)
    return pixels[is_complete], index.flat[where[is_complete]]


def _leaf_share(spectra: np.ndarray, leaf: np.ndarray, background: np.ndarray) -> np.ndarray:
    """The share of each of the (k, bands) ``spectra`` that comes from leaf, by non-negative linear unmixing.

    The endmembers are the spectrum ``leaf`` and up to four cluster centres of the ``background`` pixels. A spectrum
    that they explain badly gets 0.
    """
    from scipy.optimize import nnls

    endmembers = leaf[None]
    if len(background):
        backgrounds = lloyd(background, background[:: len(background) // 4 + 1], 10).centroids
        endmembers = np.vstack([leaf, backgrounds])
    abundances, residuals = zip(*(nnls(endmembers.T, spectrum) for spectrum in spectra), strict=True)
    signal = np.array(abundances) * endmembers.mean(axis=1)
    is_explained = np.array(residuals) < _MAX_RESIDUAL * np.linalg.norm(spectra, axis=1)
    return is_explained * signal[:, 0] / np.maximum(signal.sum(axis=1), 1e-12)


def find_specks(plant: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A mask of the specks, such as moss: isolated parts of ``plant`` that are far smaller than the plant beside them.

    Each part is compared with the largest part in its section (the area of one plant). ``positions`` gives the number
    of each pixel's section. All three arrays are (lines, samples).
    """
    component = ndimage.label(ndimage.maximum_filter(plant, _MAX_NEEDLE_GAP))[0][plant]
    section = positions[plant]
    size = np.bincount(component)[component]
    # Only a component's pixels inside the section count. Otherwise a needle that reaches in from a large
    # neighbour would make a small plant look like a speck.
    largest = np.zeros(int(positions.max()) + 1, int)
    pair_codes = component.astype(int) * len(largest) + section
    _, pair, size_in_section = np.unique(pair_codes, return_inverse=True, return_counts=True)
    np.maximum.at(largest, section, size_in_section[pair])
    specks = np.zeros(plant.shape, bool)
    specks[plant] = size < _SPECK_SHARE * largest[section]
    return specks


def find_plant_edges(
    scan: Scan, plant: np.ndarray, allowed: np.ndarray, spectra: np.ndarray, bands: slice
) -> np.ndarray:
    """A mask of the mixed pixels beside a plant that are at least half plant, and so should be added to it.

    Args:
        scan: The scan.
        plant: The (lines, samples) mask of the plants so far.
        allowed: The (lines, samples) mask of the pixels that may be added.
        spectra: The (k, bands) plant centroids.
        bands: The scan's bands that the centroids cover.
    """
    near_plant = ndimage.maximum_filter(plant, 3)
    edges = np.zeros(plant.shape, bool)
    candidates = np.flatnonzero(near_plant & ~plant & allowed)
    if near_plant.all() or not len(candidates):
        return edges
    nearest_background = ndimage.distance_transform_cdt(
        near_plant, return_distances=False, return_indices=True
    )
    used = np.unique(np.linspace(0, spectra.shape[1] - 1, _UNMIXING_BANDS).round().astype(int))
    for start in range(0, len(candidates), _UNMIXING_BLOCK):
        block = candidates[start : start + _UNMIXING_BLOCK]
        # Each candidate is compared with the pure background nearest to a few points round it.
        points = (
            np.array(np.unravel_index(block, plant.shape))[:, None]
            + np.transpose(_BACKGROUND_OFFSETS)[..., None]
        )
        rows = points[0].clip(0, plant.shape[0] - 1)
        samples = points[1].clip(0, plant.shape[1] - 1)
        backgrounds = np.ravel_multi_index(tuple(nearest_background[:, rows, samples]), plant.shape)
        where, order = np.unique(np.vstack([block, backgrounds]), return_inverse=True)
        values = scan.pixels(where, bands.start + used)
        interpolate_missing_bands(values, scan.wavelengths[bands][used])
        values = values[order.reshape(-1, len(block))]
        edges.flat[block] = _plant_cover(values[0], values[1:], spectra[:, used].astype(np.float32)) >= 0.5
    return edges


def _plant_cover(pixels: np.ndarray, backgrounds: np.ndarray, plants: np.ndarray) -> np.ndarray:
    """Estimate the share of each pixel that plant covers, from 0 to 1, by unmixing two spectra.

    Each pixel is fitted as ``cover · plant + (1 − cover) · background``, for every pair of a plant spectrum and a
    background. The pair with the least squared error gives the result.

    Args:
        pixels: (pixels, bands) spectra.
        backgrounds: (choices, pixels, bands) the possible backgrounds of each pixel.
        plants: (k, bands) the possible plant spectra.
    """
    least_error = np.full(len(pixels), np.inf)
    cover = np.zeros(len(pixels))
    columns = np.arange(len(pixels))
    for background in backgrounds:
        excess = pixels - background
        # Both are (k, pixels): (plant − background) · excess, and |plant − background|².
        product = plants @ excess.T - np.vecdot(background, excess)
        squared_gap = (
            np.vecdot(plants, plants)[:, None] - 2 * plants @ background.T + np.vecdot(background, background)
        )
        share = (product / squared_gap.clip(1e-6)).clip(0, 1)
        errors = share * (share * squared_gap - 2 * product)
        closest = errors.argmin(axis=0)
        error = errors[closest, columns] + np.vecdot(excess, excess)
        cover = np.where(error < least_error, share[closest, columns], cover)
        least_error = np.fmin(error, least_error)
    return cover
