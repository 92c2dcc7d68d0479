"""``roi=seedlings``: which pixels of a pot or tray are plant, and which plant they belong to.

An index threshold comes first, then Lloyd's k-means from labelled centroids, in each section. After Neuwirthová et
al., Scientific Reports (2026), doi:10.1038/s41598-025-31952-9.

The k-means follows R's ``kmeans(algorithm = "Lloyd")`` step for step. Spectra lie close to a space of few
dimensions. Distances are first bounded there, in float32, and only the pixels whose nearest centroid stays in doubt
are measured over all bands, in float64. The labels are exact.
"""

import math
import string
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.sparse import csc_array

from hsinet.errors import InputError, number, one_of, whole
from hsinet.formats.stored.centroids import MOST_CENTROIDS, Centroids
from hsinet.formats.stored.corrections import Corrections, Edit, PlantBoxes
from hsinet.imaging.objects.mask import typical_area
from hsinet.imaging.objects.splitting import Clumps, apply_edits, renumbered
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Pixels, Scan, bridge_gaps

Box = tuple[slice, slice]
# First line, end line, first sample and end sample in the Scots pine paper's code. Neighbours share an edge.
SCOTS_PINE = {"A1": (0, 310, 299, 650), "A2": (109, 500, 39, 300), "A3": (309, 620, 299, 650)}
SCOTS_PINE_SHAPE = (620, 650)
_GAP = 0.03  # of the scan's longer side: plant pixels nearer than this are one plant
_DEBRIS = 0.02  # of the largest plant: a smaller clump is debris
_TWO_PLANTS = 1.5  # of the typical plant's area: so large a clump is split at its neck
_TOUCHING = "Plants seem to touch, so they were split, and numbered, by a guess."
MOST_HELD_VALUES = 64_000_000  # of one section's pixels; beyond it, the centroids move on an even sample
_THREADS = 3
_UNFIT, _UNUSABLE = -2, -3  # beside -1, for pixels under the threshold

# Telling plants from the background.
INDEX_WAVELENGTHS = (556.0, 672.0, 740.0)
_FURTHEST_BAND = 15  # nm
_LEARNING_PIXELS = 12_000
_MOST_UNEXPLAINED = 0.25  # of a centroid's length; beyond it lies a tag or another foreign thing
_LEAST_LIKENESS = 0.85  # cosine
_LEAST_LEAF = 0.65  # of a plant centroid's light: about where the paper's labels divide its own
_RED_EDGE = 1.25  # the least that a leaf reflects at 740 nm, over what it does at 672
_NOT_GREEN = "For seeds, or anything else that is not green, use roi=objects."
_BANDS = 12
_LOOKS = ((0, 0), (4, 0), (-4, 0), (0, 4), (0, -4))  # pixels; the background may change under a needle
_BLOCK_REFINE = 20_000
_JOINED = 5  # pixels; a gap narrower than this does not part a needle from its plant
_SPECK = 0.05  # of the largest piece in its section

# k-means.
_DIMENSIONS = 13
_ROUNDING = 4e-6  # of a squared length, in float32
_BLOCK = 2048  # pixels whose distances fit the cache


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
        _check_sections(self.sections)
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
        touching = False
        if sections is None:
            separate, touching = separate_plants(plant, self.min_pixels, corrections.edits)
            place, numbers, known = numbered(separate, known)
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
        editable = {
            "clusters": clusters.clip(-1),
            "plant": is_plant,
            "plants": known,
            "centroids": start,
            "wavelengths": scan.wavelengths[bands],
        }
        if sections is None:
            editable |= {"objects": place, "doubts": [_TOUCHING] if touching else []}
        waits = touching and corrections.verdict != "accepted"
        # The share of pixels that fit, halved where an empty position deserves a look.
        confidence = tally.sum() / max(tally.sum() + flagged.sum(), 1) / (1 + empty[1:].any())
        return Segmentation(
            # Saturated pixels stay under the label, where they are counted and left out of the mean.
            labels=place * ((plant | (clusters == _UNUSABLE)) & ~empty[place]),
            regions=[self._region(name, i, tally[i], unfit[i]) for i, name in enumerate(names, 1)],
            confidence=0.0 if touching else float(confidence),
            notes=[*notes, _TOUCHING] if waits else notes,
            editable=editable,
            flagged=flagged,
            read=read,
            waits=waits,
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


def _check_sections(sections: Any) -> None:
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


def separate_plants(plant: np.ndarray, least: int, edits: Sequence[Edit] = ()) -> tuple[np.ndarray, bool]:
    """Number the plants of a boolean image from 1, in reading order, each with its surroundings.

    Also says whether plants seem to touch, and were split by a guess that a person's ``edits`` left standing.
    """
    found, count = ndimage.label(ndimage.maximum_filter(plant, max(3, round(_GAP * max(plant.shape)))))
    sizes = np.bincount(found[plant], minlength=count + 1)
    apart = renumbered(found * (sizes >= max(least, _DEBRIS * sizes.max()))[found])
    areas = np.bincount(apart.ravel())[1:]
    typical = typical_area(areas)
    guess = apart
    if areas.max(initial=0) > _TWO_PLANTS * typical:
        guess = Clumps(apart).split(typical, least=_TWO_PLANTS * typical)
    edited = apply_edits(guess, edits)
    touching = edited.max() > apply_edits(apart, edits).max()
    return _in_reading_order(edited), bool(touching)


def _in_reading_order(labels: np.ndarray) -> np.ndarray:
    places = ndimage.find_objects(labels)
    top, bottom, left = np.reshape(
        [(down.start, down.stop, across.start) for down, across in places], (-1, 3)
    ).T
    # A plant whose middle lies below the first plant of a row starts the next row.
    middle, row, floor = (top + bottom) / 2, np.zeros(len(places)), 0
    for i in middle.argsort():
        floor = bottom[i] if middle[i] > floor else floor
        row[i] = floor
    number = np.zeros(len(places) + 1, np.uint16)
    number[np.lexsort((left, row)) + 1] = np.arange(1, len(places) + 1)
    return number[labels]


def numbered(place: np.ndarray, known: PlantBoxes) -> tuple[np.ndarray, list[int], PlantBoxes]:
    """Give each of the ``separate_plants`` the number of the known plant that stood there, or else a new one.

    Returns the clumps relabelled from 1 in the order of their numbers, those numbers, and all plants known
    now. The number of a plant that is gone is never given to another.
    """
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


def plant_index(scan: Scan) -> np.ndarray:
    """(lines, samples) MCARI1: ``1.2 · (2.5 · (R740 − R672) − 1.3 · (R740 − R556))``."""
    bands = scan.nearest(INDEX_WAVELENGTHS)
    if np.abs(scan.wavelengths[bands] - INDEX_WAVELENGTHS).max() > _FURTHEST_BAND:
        raise InputError(
            f"roi=seedlings needs bands near 556, 672 and 740 nm, and {scan.file} runs from "
            f"{scan.wavelengths[0]:g} to {scan.wavelengths[-1]:g} nm without them. Use roi=mask."
        )
    values = scan.image(bands)
    if (gaps := np.isnan(values)).any():  # a dead element would cut a line through every plant
        for shift in (1, -1):
            beside = scan.image((bands + shift).clip(0, len(scan.wavelengths) - 1))
            values = np.where(gaps & np.isnan(values), beside, values)
    if scan.quantity != "reflectance" and (values > 2).mean() > 0.05:
        raise InputError(
            f"roi=seedlings needs reflectance, and {scan.file} holds values up to {np.nanmax(values):g}. "
            "Give --white and --dark, or scale=10000 if it holds reflectance × 10000."
        )
    green, red, edge = values.transpose(2, 0, 1)
    return 1.2 * (2.5 * (edge - red) - 1.3 * (edge - green))


def learn_centroids(scans: Sequence[Scan], count: int, threshold: float, seed: int = 0) -> Centroids:
    """Cluster a sample of the pixels that pass the index, and guess which clusters are plant."""
    from sklearn.cluster import kmeans_plusplus

    wavelengths, random = scans[0].wavelengths, np.random.default_rng(seed)
    scans = [scan for scan in scans if np.array_equal(scan.wavelengths, wavelengths)]
    passed, failed, strength = [], [], []
    for scan in scans:
        index = plant_index(scan)
        pixels, values = _sample(scan, index, index >= threshold, _LEARNING_PIXELS // len(scans), random)
        passed.append(pixels)
        strength.append(values)
        failed.append(
            _sample(scan, index, index < threshold, _LEARNING_PIXELS // 10 // len(scans), random)[0]
        )
    pixels, index = np.concatenate(passed), np.concatenate(strength)
    if not len(pixels):
        raise InputError(
            f"No pixel of {scans[0].file} or the other scans tried reaches roi.threshold={threshold:g}, so "
            f"there is no plant to learn centroids from. Check the references. {_NOT_GREEN}"
        )
    start = kmeans_plusplus(pixels, min(count, len(pixels)), random_state=seed, n_local_trials=1)[0]
    spectra = lloyd(pixels, np.unique(start, axis=0), 30).centroids
    # Pure leaf is the greenest of the usual pixels: a tag may have a higher index than any needle.
    likeness = (
        pixels @ (usual := np.median(pixels, axis=0)) / np.linalg.norm(pixels, axis=1) / np.linalg.norm(usual)
    )
    alike = likeness >= min(_LEAST_LIKENESS, np.median(likeness))
    leaf = pixels[alike & (index >= np.quantile(index[alike], 0.9))].mean(axis=0)
    _, red, edge = leaf[scans[0].nearest(INDEX_WAVELENGTHS)]
    if edge < _RED_EDGE * red:
        raise InputError(
            f"Most pixels of {scans[0].file} and the other scans tried that reach roi.threshold={threshold:g} lack "
            f"a leaf's red edge, so they may be the tray. Raise the threshold. {_NOT_GREEN}"
        )
    plant = _leaf_share(spectra, leaf, np.concatenate(failed)) >= _LEAST_LEAF
    order = np.lexsort((-spectra.mean(axis=1), ~plant))
    return Centroids(wavelengths, spectra[order].round(6), plant[order])


def tissue_groups(centroids: Centroids, most: int) -> np.ndarray:
    """(k,) group of each centroid, from darkest to brightest: Ward's clustering of the plant centroids.

    Distances over all bands are those over all principal components. A background centroid takes the group
    of the nearest plant centroid, in case it is marked as plant in one scan.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    plant = centroids.spectra[centroids.plant]
    if len(plant) < 2:
        return np.zeros(len(centroids.spectra), int)
    group = fcluster(linkage(plant, "ward"), most, "maxclust") - 1
    brightness = np.bincount(group, plant.mean(axis=1)) / np.bincount(group)
    nearest = (np.vecdot(plant, plant) / 2 - centroids.spectra @ plant.T).argmin(axis=1)
    return brightness.argsort().argsort()[group][nearest]


def _sample(
    scan: Scan, index: np.ndarray, among: np.ndarray, most: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Whole spectra of some pixels under a mask, and their index."""
    where = np.flatnonzero(among)
    where = np.sort(random.choice(where, min(most, len(where)), replace=False))
    pixels = scan.pixels(where)
    whole = bridge_gaps(pixels, scan.wavelengths)
    return pixels[whole], index.flat[where[whole]]


def _leaf_share(spectra: np.ndarray, leaf: np.ndarray, background: np.ndarray) -> np.ndarray:
    """How much of each spectrum's light comes from leaf, when it is unmixed into leaf and backgrounds."""
    from scipy.optimize import nnls

    members = leaf[None]
    if len(background):
        kinds = lloyd(background, background[:: len(background) // 4 + 1], 10).centroids
        members = np.vstack([leaf, kinds])
    amounts, unexplained = zip(*(nnls(members.T, spectrum) for spectrum in spectra), strict=True)
    light = np.array(amounts) * members.mean(axis=1)
    explained = np.array(unexplained) < _MOST_UNEXPLAINED * np.linalg.norm(spectra, axis=1)
    return explained * light[:, 0] / np.maximum(light.sum(axis=1), 1e-12)


def specks(plant: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Small pieces of ``plant`` that lie apart, such as moss. ``place`` numbers each pixel's section."""
    piece = ndimage.label(ndimage.maximum_filter(plant, _JOINED))[0][plant]
    size, largest = np.bincount(piece)[piece], np.zeros(int(place.max()) + 1, int)
    # Only pixels within the section count here, or a neighbour's reaching needle would dwarf a small plant.
    _, pair, within = np.unique(
        piece.astype(int) * len(largest) + place[plant], return_inverse=True, return_counts=True
    )
    np.maximum.at(largest, place[plant], within[pair])
    found = np.zeros(plant.shape, bool)
    found[plant] = size < _SPECK * largest[place[plant]]
    return found


def plant_edges(
    scan: Scan, plant: np.ndarray, allowed: np.ndarray, spectra: np.ndarray, bands: slice
) -> np.ndarray:
    """Which ``allowed`` pixels that touch ``plant`` are at least half plant. All three are (lines, samples).

    Each is fitted as ``cover · p + (1 − cover) · b``, for every plant centroid p in (k, bands) ``spectra``
    and for a few nearby pixels b of clear background. The closest fit gives its cover.
    """
    near, edges = ndimage.maximum_filter(plant, 3), np.zeros(plant.shape, bool)
    candidates = np.flatnonzero(near & ~plant & allowed)
    if near.all() or not len(candidates):
        return edges
    clear = ndimage.distance_transform_cdt(near, return_distances=False, return_indices=True)
    few = np.unique(np.linspace(0, spectra.shape[1] - 1, _BANDS).round().astype(int))
    for start in range(0, len(candidates), _BLOCK_REFINE):
        block = candidates[start : start + _BLOCK_REFINE]
        spots = np.array(np.unravel_index(block, plant.shape))[:, None] + np.transpose(_LOOKS)[..., None]
        rows, samples = (places.clip(0, size - 1) for places, size in zip(spots, plant.shape, strict=True))
        around = np.ravel_multi_index(tuple(clear[:, rows, samples]), plant.shape)
        where, order = np.unique(np.vstack([block, around]), return_inverse=True)
        values = scan.pixels(where, bands.start + few)
        bridge_gaps(values, scan.wavelengths[bands][few])
        values = values[order.reshape(-1, len(block))]
        edges.flat[block] = _cover(values[0], values[1:], spectra[:, few].astype(np.float32)) >= 0.5
    return edges


def _cover(pixels: np.ndarray, backgrounds: np.ndarray, plants: np.ndarray) -> np.ndarray:
    """(n,) cover of (n, bands) pixels, given (looks, n, bands) backgrounds and (k, bands) plants."""
    best, cover, columns = np.full(len(pixels), np.inf), np.zeros(len(pixels)), np.arange(len(pixels))
    for background in backgrounds:
        excess = pixels - background
        along = plants @ excess.T - np.vecdot(background, excess)
        length = (
            np.vecdot(plants, plants)[:, None] - 2 * plants @ background.T + np.vecdot(background, background)
        )
        share = (along / length.clip(1e-6)).clip(0, 1)
        errors = share * (share * length - 2 * along)
        closest = errors.argmin(axis=0)
        error = errors[closest, columns] + np.vecdot(excess, excess)
        cover, best = np.where(error < best, share[closest, columns], cover), np.fmin(error, best)
    return cover


@dataclass
class Clusters:
    """The result of k-means on some pixels."""

    labels: np.ndarray  # (pixels,)
    centroids: np.ndarray  # (k, bands), moved; an empty cluster keeps its own
    misfit: np.ndarray  # (pixels,) distance to the nearest *given* centroid, over the pixel's length


def lloyd(pixels: np.ndarray, centroids: np.ndarray, iterations: int) -> Clusters:
    """Assign (pixels, bands) to the nearest of (k, bands), move each centroid to its mean, and repeat."""
    centroids = np.array(centroids, np.float64)
    finder = _Finder(pixels, centroids)
    labels = finder.nearest(centroids)
    misfit = finder.misfit(centroids, labels)
    sums = _transfer(pixels, np.arange(len(pixels)), len(centroids), labels)
    for iteration in range(1, iterations + 1):
        counts = np.bincount(labels, minlength=len(centroids))[:, None]
        np.divide(sums, counts, out=centroids, where=counts > 0)
        if iteration == iterations:
            break
        before, labels = labels, finder.nearest(centroids)
        moved = np.flatnonzero(labels != before)
        if not len(moved):
            break
        sums += _transfer(pixels, moved, len(centroids), labels, before)
    return Clusters(labels, centroids, misfit)


def _transfer(pixels: np.ndarray, which: np.ndarray, k: int, *sides: np.ndarray) -> np.ndarray:
    """(k, bands) change in the sums when pixels join the first side's clusters and leave the second's."""
    change = np.zeros((k, pixels.shape[1]))
    for start in range(0, len(which), _BLOCK):
        block = which[start : start + _BLOCK]
        clusters = np.stack([side[block] for side in sides], axis=1).ravel()
        signs = np.tile([1.0, -1.0][: len(sides)], len(block))
        starts = np.arange(len(block) + 1) * len(sides)
        change += csc_array((signs, clusters, starts), shape=(k, len(block))) @ pixels[block].astype(
            np.float64
        )
    return change


class _Finder:
    """A search for the nearest centroid, narrowed in a small subspace.

    With x = p + r and c = q + s, where p and q lie in the small space, ``x·c = p·q ± |r||s|``.
    """

    def __init__(self, pixels: np.ndarray, centroids: np.ndarray) -> None:
        self.pixels = pixels
        sample = np.concatenate([centroids, pixels[:: len(pixels) // 32 + 1] / 4])
        leading = np.linalg.eigh(sample @ sample.T)[1][:, ::-1][:, :_DIMENSIONS]
        self.basis = np.linalg.qr(sample.T @ leading)[0]
        inside = pixels @ self.basis.astype(pixels.dtype)
        self.squares = np.vecdot(pixels, pixels)
        outside = np.sqrt(np.maximum(self.squares * (1 + _ROUNDING) - np.vecdot(inside, inside), 0))
        self.terms = np.vstack([inside.T, np.ones_like(outside), outside, self.squares], dtype=np.float32)

    def nearest(self, centroids: np.ndarray) -> np.ndarray:
        centre, doubt = self._weights(centroids)
        lowest, highest = (centre - doubt).astype(np.float32), (centre + doubt).astype(np.float32)
        tally = np.stack([np.ones(len(centroids)), np.arange(len(centroids))]).astype(np.float32)
        found = np.empty((2, len(self.pixels)), np.float32)
        for start in range(0, len(self.pixels), _BLOCK):
            terms = self.terms[:, start : start + _BLOCK]
            best, possible = (highest @ terms).min(axis=0), lowest @ terms
            np.less_equal(possible, best, out=possible)
            found[:, start : start + _BLOCK] = tally @ possible
        labels, unsure = found[1].astype(np.int32), np.flatnonzero(found[0] != 1)
        half_squares = np.vecdot(centroids, centroids) / 2
        for start in range(0, len(unsure), _BLOCK):
            block = unsure[start : start + _BLOCK]
            labels[block] = (half_squares - self.pixels[block].astype(np.float64) @ centroids.T).argmin(
                axis=1
            )
        return labels

    def misfit(self, centroids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        distances = self.squares + np.vecdot(self._weights(centroids)[0][labels], self.terms.T)
        return np.sqrt(np.maximum(distances, 0) / np.maximum(self.squares, 1e-12))

    def _weights(self, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two (k, terms) arrays, whose products with ``terms`` are ``|c|² − 2x·c`` and its greatest error."""
        inside, squares = centroids @ self.basis, np.vecdot(centroids, centroids)
        outside = np.sqrt(np.maximum(squares - np.vecdot(inside, inside), 0))
        none = np.zeros(len(centroids))
        centre = np.column_stack([-2 * inside, squares, none, none])
        return centre, np.column_stack([0 * inside, _ROUNDING * squares, 2 * outside, none + _ROUNDING])
