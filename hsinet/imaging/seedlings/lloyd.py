"""Lloyd's k-means from given centroids, step for step as R's ``kmeans(algorithm = "Lloyd")``.

Spectra lie close to a space of few dimensions. Distances are first bounded there, in float32, and only the
pixels whose nearest centroid stays in doubt are measured over all bands, in float64. The labels are exact.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array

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
