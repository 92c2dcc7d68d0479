"""Lloyd's k-means for spectra, with the same steps and labels as R's ``kmeans(algorithm = "Lloyd")``.

Spectra lie close to a subspace of few dimensions. Distances are first bounded there, in float32. Only the pixels whose
nearest centroid the bounds leave open are compared over all bands, in float64, so the labels are exact.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array

_DIMENSIONS = 13  # of the subspace; with its three extra numbers for the bound, a pixel has 16 numbers
_ROUNDING = 4e-6  # the relative rounding error of a squared norm in float32, at most
_BLOCK = 2048  # pixels whose distances fit the CPU's cache


@dataclass
class Clusters:
    """The result of k-means on some pixels."""

    labels: np.ndarray  # (pixels,)
    centroids: np.ndarray  # (k, bands) the final ones; an empty cluster keeps its last centroid
    # (pixels,) the distance to the nearest *initial* centroid, divided by the pixel's norm
    misfit: np.ndarray


def lloyd(pixels: np.ndarray, centroids: np.ndarray, iterations: int) -> Clusters:
    """Run Lloyd's k-means on (pixels, bands) spectra from the initial (k, bands) ``centroids``.

    Each iteration assigns the pixels to their nearest centroids, and moves each centroid to its pixels' mean. It stops
    early when no pixel changes its cluster.
    """
    centroids = np.array(centroids, np.float64)
    search = _NearestCentroidSearch(pixels, centroids)
    labels = search.nearest(centroids)
    misfit = search.relative_distance(centroids, labels)
    sums = _change_in_sums(pixels, np.arange(len(pixels)), len(centroids), labels)
    for iteration in range(1, iterations + 1):
        counts = np.bincount(labels, minlength=len(centroids))[:, None]
        np.divide(sums, counts, out=centroids, where=counts > 0)
        if iteration == iterations:
            break
        previous = labels
        labels = search.nearest(centroids)
        moved = np.flatnonzero(labels != previous)
        if not len(moved):
            break
        sums += _change_in_sums(pixels, moved, len(centroids), labels, previous)
    return Clusters(labels, centroids, misfit)


def _change_in_sums(
    pixels: np.ndarray, moved: np.ndarray, k: int, labels: np.ndarray, previous: np.ndarray | None = None
) -> np.ndarray:
    """The (k, bands) change in each cluster's sum of spectra when the pixels with the indices ``moved`` are reassigned.

    They are added to the clusters in ``labels`` and, if given, subtracted from those in ``previous``.
    """
    assignments = [labels] if previous is None else [labels, previous]
    signs = [1.0] if previous is None else [1.0, -1.0]
    change = np.zeros((k, pixels.shape[1]))
    for start in range(0, len(moved), _BLOCK):
        block = moved[start : start + _BLOCK]
        clusters = np.stack([assignment[block] for assignment in assignments], axis=1).ravel()
        column_starts = np.arange(len(block) + 1) * len(signs)
        membership = csc_array((np.tile(signs, len(block)), clusters, column_starts), shape=(k, len(block)))
        change += membership @ pixels[block].astype(np.float64)
    return change


class _NearestCentroidSearch:
    """An exact search for each pixel's nearest centroid, which rules out most centroids in a small subspace.

    Write a pixel as x = p + r and a centroid as c = q + s, with p and q in the subspace. Then ``x·c = p·q ± |r||s|``.
    """

    def __init__(self, pixels: np.ndarray, centroids: np.ndarray) -> None:
        """Fit a small subspace to the (k, bands) centroids and about 32 pixels, and project all ``pixels`` on it."""
        self.pixels = pixels
        sample = np.concatenate([centroids, pixels[:: len(pixels) // 32 + 1] / 4])
        leading = np.linalg.eigh(sample @ sample.T)[1][:, ::-1][:, :_DIMENSIONS]
        self.basis = np.linalg.qr(sample.T @ leading)[0]
        scores = pixels @ self.basis.astype(pixels.dtype)
        self.squared_norms = np.vecdot(pixels, pixels)
        residual_norms = np.sqrt(
            np.maximum(self.squared_norms * (1 + _ROUNDING) - np.vecdot(scores, scores), 0)
        )
        # (terms, pixels): each pixel's scores, 1, the norm of its residual, and its own squared norm.
        self.terms = np.vstack(
            [scores.T, np.ones_like(residual_norms), residual_norms, self.squared_norms], dtype=np.float32
        )

    def nearest(self, centroids: np.ndarray) -> np.ndarray:
        """For each pixel, the index of the nearest of the (k, bands) centroids.

        Bounds on the distances in the subspace exclude most centroids. A pixel with several possible centroids is then
        compared with the centroids over all bands.
        """
        estimate, error = self._distance_weights(centroids)
        lower = (estimate - error).astype(np.float32)
        upper = (estimate + error).astype(np.float32)
        # One product gives the number of centroids that remain possible, and the sum of their indices.
        counter = np.stack([np.ones(len(centroids)), np.arange(len(centroids))]).astype(np.float32)
        counted = np.empty((2, len(self.pixels)), np.float32)
        for start in range(0, len(self.pixels), _BLOCK):
            terms = self.terms[:, start : start + _BLOCK]
            least_upper_bound = (upper @ terms).min(axis=0)
            possible = lower @ terms
            np.less_equal(possible, least_upper_bound, out=possible)
            counted[:, start : start + _BLOCK] = counter @ possible
        labels = counted[1].astype(np.int32)
        undecided = np.flatnonzero(counted[0] != 1)
        half_squares = np.vecdot(centroids, centroids) / 2
        for start in range(0, len(undecided), _BLOCK):
            block = undecided[start : start + _BLOCK]
            products = self.pixels[block].astype(np.float64) @ centroids.T
            labels[block] = (half_squares - products).argmin(axis=1)
        return labels

    def relative_distance(self, centroids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each pixel's distance to the centroid of its label, estimated in the subspace and divided by its own norm."""
        estimate, _ = self._distance_weights(centroids)
        squared_distances = self.squared_norms + np.vecdot(estimate[labels], self.terms.T)
        return np.sqrt(np.maximum(squared_distances, 0) / np.maximum(self.squared_norms, 1e-12))

    def _distance_weights(self, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights that give each pixel's estimated distance to each centroid, and the error bound of that estimate.

        Both are (k, terms) matrices, to be multiplied by ``self.terms`` (each pixel's scores in the subspace, 1, its
        residual's norm and its squared norm). For a pixel x and a centroid c, the estimate is of ``|c|² − 2x·c``, which
        is their squared distance minus ``|x|²``.
        """
        scores = centroids @ self.basis
        squared_norms = np.vecdot(centroids, centroids)
        residual_norms = np.sqrt(np.maximum(squared_norms - np.vecdot(scores, scores), 0))
        zeros = np.zeros(len(centroids))
        estimate = np.column_stack([-2 * scores, squared_norms, zeros, zeros])
        error = np.column_stack(
            [0 * scores, _ROUNDING * squared_norms, 2 * residual_norms, zeros + _ROUNDING]
        )
        return estimate, error
