"""Telling plants from the background: the plant index, k-means from labelled centroids, and the edges.

Lloyd's k-means from given centroids, step for step as R's ``kmeans(algorithm = "Lloyd")``.

Spectra lie close to a space of few dimensions. Distances are first bounded there, in float32, and only the
pixels whose nearest centroid stays in doubt are measured over all bands, in float64. The labels are exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.sparse import csc_array

from hsinet.errors import InputError
from hsinet.formats.stored.centroids import Centroids
from hsinet.imaging.scan import Scan, bridge_gaps

_DIMENSIONS = 13
_ROUNDING = 4e-6  # of a squared length, in float32
_BLOCK = 2048  # pixels whose distances fit the cache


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


INDEX_WAVELENGTHS = (556.0, 672.0, 740.0)
_FURTHEST_BAND = 15  # nm
_LEARNING_PIXELS = 12_000
_MOST_UNEXPLAINED = 0.25  # of a centroid's length; beyond it lies a tag or another foreign thing
_LEAST_LIKENESS = 0.85  # cosine
_LEAST_LEAF = 0.65  # of a plant centroid's light: about where the paper's labels divide its own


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
            "there is no plant to learn centroids from. Check the references, or lower the threshold."
        )
    start = kmeans_plusplus(pixels, min(count, len(pixels)), random_state=seed, n_local_trials=1)[0]
    spectra = lloyd(pixels, np.unique(start, axis=0), 30).centroids
    # Pure leaf is the greenest of the usual pixels: a tag may have a higher index than any needle.
    likeness = (
        pixels @ (usual := np.median(pixels, axis=0)) / np.linalg.norm(pixels, axis=1) / np.linalg.norm(usual)
    )
    alike = likeness >= min(_LEAST_LIKENESS, np.median(likeness))
    leaf = pixels[alike & (index >= np.quantile(index[alike], 0.9))].mean(axis=0)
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


_BANDS = 12
_LOOKS = ((0, 0), (4, 0), (-4, 0), (0, 4), (0, -4))  # pixels; the background may change under a needle
_BLOCK_REFINE = 20_000
_JOINED = 5  # pixels; a gap narrower than this does not part a needle from its plant
_SPECK = 0.05  # of the largest piece in its section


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
