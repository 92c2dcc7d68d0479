"""The plant index, and centroid sets: learning one from scans, and grouping its plant centroids."""

from collections.abc import Sequence

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.stored.centroids import Centroids
from hsinet.imaging.means import bridge_gaps
from hsinet.imaging.scan import Scan
from hsinet.imaging.seedlings.lloyd import lloyd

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
