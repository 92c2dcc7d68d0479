"""The applicability domain of a model: whether a new spectrum is like the training spectra.

Two distances come from a PCA of the training spectra. Hotelling's T² is the distance within the principal components,
and Q is the squared residual that the components do not explain.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hsinet.evaluation.splits import assign_folds

_MAX_PCA_ROWS = 600  # the PCA is fitted on a random sample of this many spectra, for speed
_MAX_COMPONENTS = 10
_BLOCK_FLOATS = 2**18  # values in a block of spectra that fits the processor's cache
_CHUNK_ROWS = 20_000  # rows that are copied at once, to bound the memory
# A domain's limit on T² or Q is _LIMIT_FACTOR times this quantile of the held-out training spectra's values.
_LIMIT_QUANTILE = 0.97
_LIMIT_FACTOR = 2.0
# A training scan is an outlier beyond _OUTLIER_FACTOR times this quantile, which a few outliers cannot raise.
_OUTLIER_QUANTILE = 0.85
_OUTLIER_FACTOR = 6.0
# Spectra that are this many times larger or smaller than the training spectra are in another unit.
MAX_SCALE_RATIO = 25


@dataclass(frozen=True, eq=False)
class Domain:
    """The applicability domain of a model: a PCA of its training spectra, and limits on the distances from it."""

    mean: np.ndarray  # (bands,)
    std: np.ndarray  # (bands,)
    axes: np.ndarray  # (bands, components) orthonormal, of the autoscaled spectra
    variances: np.ndarray  # (components,)
    limits: np.ndarray  # (2,) for T² and Q

    @classmethod
    def fit(cls, x: np.ndarray, groups: np.ndarray) -> "Domain":
        """Fit the domain to the training spectra ``x`` (rows, bands), whose group codes are ``groups`` (rows,).

        The limits are cross-validated: they come from the distances of groups that the PCA was not fitted on.
        """
        mean, std = _mean_and_std(x)
        subsample = np.random.default_rng(0).permutation(len(x))[:_MAX_PCA_ROWS]
        z = (x[subsample] - mean) / std
        statistics = _cross_validated_t2_q(lambda rows: z[rows], z.shape, groups[subsample])
        limits = _LIMIT_FACTOR * np.quantile(statistics, _LIMIT_QUANTILE, axis=1) + 1e-9
        centre, axes, variances = principal_axes(z, _component_count(z.shape))
        return cls(mean + centre * std, std, axes, variances, limits)

    def distances(self, x: np.ndarray) -> np.ndarray:
        """Measure how far spectra (rows, bands) lie from the training spectra. Above 1 is outside the domain.

        Returns:
            (3, rows): T² divided by its limit, Q divided by its limit, and the overall distance. The overall distance
                is the larger of the two, and also exceeds 1 for a spectrum that is almost zero.
        """
        t2, q, norm = _t2_q_and_norm(x, self.mean, self.std, self.axes, self.variances)
        t2 = t2 / self.limits[0]
        q = q / self.limits[1]
        # Where brightness varies widely, as in scans from a drone, zero is only a few SDs from the mean. T² and Q alone
        # would then accept a black spectrum.
        darkness = np.linalg.norm(self.mean) / (MAX_SCALE_RATIO * norm + 1e-150)
        return np.stack([t2, q, np.maximum(np.maximum(t2, q), darkness)])

    def distance(self, x: np.ndarray) -> np.ndarray:
        """Return the overall distance (rows,) of spectra from the training spectra. Above 1 is outside."""
        return self.distances(x)[2]

    def component_spectra(self) -> np.ndarray:
        """Return (components, bands): the change in a spectrum for one SD along each principal component."""
        return (self.axes * np.sqrt(self.variances)).T * self.std

    def typical_spectra(self) -> np.ndarray:
        """Return spectra (2 × components, bands) with the mean and the principal components of the training set."""
        steps = (self.axes * np.sqrt(self.variances * len(self.variances))).T * self.std
        return self.mean + np.concatenate([steps, -steps])


def held_out_distances(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Measure how far each spectrum of a table lies from the spectra of the other groups, to find outliers.

    The limits are wider than those of a :class:`Domain`, and a few outliers cannot raise them.

    Args:
        x: (rows, bands) spectra.
        groups: (rows,) group codes. A spectrum is measured by a PCA that was fitted without its group.

    Returns:
        (3, rows): T² divided by its limit, Q divided by its limit, and the larger of the two. Above 1 is an outlier.
    """
    mean, std = _mean_and_std(x)
    order = np.random.default_rng(0).permutation(len(x))
    is_inlier = np.ones(len(x), bool)
    distances = np.empty((3, len(x)))
    # Scans with the same fault would hide each other, so a second pass fits the PCA without distant scans.
    for _ in range(2):
        statistics = _cross_validated_t2_q(
            lambda rows: (x[order[rows]] - mean) / std, x.shape, groups[order], is_inlier
        )
        statistics /= (
            _OUTLIER_FACTOR * np.quantile(statistics, _OUTLIER_QUANTILE, axis=1, keepdims=True) + 1e-9
        )
        distances[:, order] = np.vstack([statistics, statistics.max(0)])
        # Only scans within half of the limits are used to fit the next PCA.
        is_inlier = statistics.max(0) < 0.5
        if is_inlier.all():
            break
    return distances


def _mean_and_std(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's mean and SD. The SD has a floor, so that a constant band can be autoscaled too."""
    mean = x.mean(0)
    std = np.sqrt(sum(np.square(chunk - mean).sum(0) for chunk in _row_chunks(x)) / len(x))
    return mean, np.maximum(std, 1e-2 * std.mean() + 1e-300)


def _row_chunks(rows: np.ndarray) -> list[np.ndarray]:
    """Split an array along its first axis into chunks of at most about ``_CHUNK_ROWS`` rows."""
    return np.array_split(rows, len(rows) // _CHUNK_ROWS + 1)


def _component_count(shape: tuple[int, ...]) -> int:
    """Choose the number of principal components for spectra of ``shape`` (rows, bands).

    It is at least 1, and otherwise at most ``_MAX_COMPONENTS``, a sixth of the rows and half of the bands.
    """
    return max(1, min(_MAX_COMPONENTS, shape[0] // 6, shape[1] // 2))


def _cross_validated_t2_q(
    scaled_rows: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, ...],
    groups: np.ndarray,
    usable: np.ndarray | bool = True,
) -> np.ndarray:
    """Return T² and Q (2, rows) of each spectrum, from a PCA of the other folds in a grouped 5-fold split.

    Args:
        scaled_rows: Maps row numbers to autoscaled spectra. The rows must be in random order, because only the
            first rows of the other folds are fitted.
        shape: (rows, bands) of all the spectra.
        groups: (rows,) group codes.
        usable: (rows,) a mask of the rows that a PCA may be fitted on.
    """
    folds = assign_folds(groups, 5, seed=0)
    statistics = np.empty((2, shape[0]))
    pca_by_fold = {}
    for fold in np.unique(folds):
        training_rows = np.flatnonzero((folds != fold) & usable)[:_MAX_PCA_ROWS]
        pca_by_fold[fold] = principal_axes(scaled_rows(training_rows), _component_count(shape))
    for fold, (centre, axes, variances) in pca_by_fold.items():
        unit_std = np.ones_like(centre)
        for rows in _row_chunks(np.flatnonzero(folds == fold)):
            statistics[:, rows] = _t2_q_and_norm(scaled_rows(rows), centre, unit_std, axes, variances)[:2]
    return statistics


def principal_axes(x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit a PCA with at most ``count`` components to the spectra ``x`` (rows, bands).

    Unlike :func:`hsinet.numerics.arrays.principal_components`, this does not need torch, which is slow to import.

    Returns:
        The mean (bands,), the orthonormal axes (bands, components), and the variances (components,), largest first.
    """
    from scipy.linalg import eigh  # predicting does not need it

    centre = x.sum(0) / max(len(x), 1)
    centred = x - centre
    is_wide = 0 < len(x) < x.shape[1]
    products = centred @ centred.T if is_wide else centred.T @ centred
    values, vectors = eigh(products, subset_by_index=(max(0, len(products) - count), len(products) - 1))
    rank = int((values > 1e-10 * values[-1] + 1e-20).sum())
    values, vectors = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    axes = centred.T @ (vectors / np.sqrt(values)) if is_wide else vectors
    signs = np.sign(axes[np.abs(axes).argmax(0), np.arange(rank)])  # so that all solvers agree
    return centre, np.ascontiguousarray(axes * signs), values / max(len(x) - 1, 1)


def _t2_q_and_norm(
    x: np.ndarray, mean: np.ndarray, std: np.ndarray, axes: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return Hotelling's T², the Q residual and the Euclidean norm (3, rows) of spectra (rows, bands).

    ``mean`` and ``std`` (bands,) autoscale the spectra. ``axes`` (bands, components) and ``variances`` (components,)
    are the PCA of the autoscaled spectra.
    """
    scaled_axes = axes.T / std
    band_weights = 1 / np.maximum(std, 1e-150) ** 2  # finite, even if all the training spectra were the same
    score_weights = np.stack([1 / variances, np.ones_like(variances)])
    results = np.empty((3, len(x)))
    block_rows = max(1, _BLOCK_FLOATS // x.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(x), block_rows):
            block = x[start : start + block_rows]
            centred = block - mean
            t2, explained = score_weights @ np.square(scaled_axes @ centred.T)
            q = np.square(centred, out=centred) @ band_weights - explained
            results[:, start : start + block_rows] = t2, q, np.sqrt(np.einsum("rb,rb->r", block, block))
    return results
