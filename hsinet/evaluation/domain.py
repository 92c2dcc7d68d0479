"""Whether a spectrum is like the training spectra: Hotelling's T² within their principal components, Q beside."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hsinet.evaluation.splits import deal

_MOST_ROWS = 600  # from which the components are fitted
_MOST_COMPONENTS = 10
_CACHED_FLOATS = 2**18
_PIECE_ROWS = 20_000
_QUANTILE = 0.97
_ALLOWANCE = 2.0  # a limit is so many times that quantile of the held-out groups' rows
_SOUND_SHARE = 0.85
_FAULTY = 6.0  # a faulty training scan is so many times as far as that share of the scans
LEVEL_RATIO = 25  # spectra so many times larger or smaller are on another scale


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
        """Learn from spectra (rows, bands). The limits come from groups that the components did not see."""
        mean, std = _mean_and_std(x)
        chosen = np.random.default_rng(0).permutation(len(x))[:_MOST_ROWS]
        z = (x[chosen] - mean) / std
        statistics = _held_out(lambda rows: z[rows], z.shape, groups[chosen])
        limits = _ALLOWANCE * np.quantile(statistics, _QUANTILE, axis=1) + 1e-9
        centre, axes, variances = principal_axes(z, _component_count(z.shape))
        return cls(mean + centre * std, std, axes, variances, limits)

    def distances(self, x: np.ndarray) -> np.ndarray:
        """(3, rows) T² and Q, each over its limit, and the distance: the largest of these and of faintness.

        Where brightness varies widely, as from a drone, zero is only a few SDs away, and T² and Q would pass it.
        """
        t2, q, size = _statistics(x, self.mean, self.std, self.axes, self.variances)
        t2, q = t2 / self.limits[0], q / self.limits[1]
        faintness = np.linalg.norm(self.mean) / (LEVEL_RATIO * size + 1e-150)
        return np.stack([t2, q, np.maximum(np.maximum(t2, q), faintness)])

    def distance(self, x: np.ndarray) -> np.ndarray:
        """(rows,) above 1 is outside."""
        return self.distances(x)[2]

    def typical(self) -> np.ndarray:
        """Spectra (2 × components, bands) whose covariance is that of the training spectra's components."""
        steps = (self.axes * np.sqrt(self.variances * len(self.variances))).T * self.std
        return self.mean + np.concatenate([steps, -steps])


def held_out_distances(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """As :meth:`Domain.distances`, for the training spectra: each is measured by the components of other groups.

    The limits are those for naming a scan as faulty, so they are wider than a domain's, and a few faulty scans
    cannot raise them.
    """
    mean, std = _mean_and_std(x)
    order = np.random.default_rng(0).permutation(len(x))
    sound = np.ones(len(x), bool)
    distances = np.empty((3, len(x)))
    # Scans with the same fault would make each other look usual, so the second pass leaves them out.
    for _ in range(2):
        statistics = _held_out(lambda rows: (x[order[rows]] - mean) / std, x.shape, groups[order], sound)
        statistics /= _FAULTY * np.quantile(statistics, _SOUND_SHARE, axis=1, keepdims=True) + 1e-9
        distances[:, order] = np.vstack([statistics, statistics.max(0)])
        if (sound := statistics.max(0) < 0.5).all():
            break
    return distances


def _mean_and_std(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # A floor, not the scaler's gain of 0: a new spectrum that differs in a constant band must stand out.
    mean = x.mean(0)
    std = np.sqrt(sum(np.square(piece - mean).sum(0) for piece in _pieces(x)) / len(x))
    return mean, np.maximum(std, 1e-2 * std.mean() + 1e-300)


def _pieces(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // _PIECE_ROWS + 1)


def _component_count(shape: tuple[int, ...]) -> int:
    return max(1, min(_MOST_COMPONENTS, shape[0] // 6, shape[1] // 2))


def _held_out(
    z: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, ...],
    groups: np.ndarray,
    usable: np.ndarray | bool = True,
) -> np.ndarray:
    """T² and Q (2, rows), under the components of the other folds' first rows.

    ``z`` gives rows of the shuffled, autoscaled spectra, which are of this ``shape``.
    """
    folds = deal(groups, 5, seed=0)
    statistics = np.empty((2, shape[0]))
    components = {
        fold: principal_axes(
            z(np.flatnonzero((folds != fold) & usable)[:_MOST_ROWS]), _component_count(shape)
        )
        for fold in np.unique(folds)
    }
    for fold, (centre, axes, variances) in components.items():
        for rows in _pieces(np.flatnonzero(folds == fold)):
            statistics[:, rows] = _statistics(z(rows), centre, np.ones_like(centre), axes, variances)[:2]
    return statistics


def principal_axes(x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean (bands,) of spectra, up to ``count`` principal axes (bands, components), and their variances.

    It is :func:`hsinet.numerics.arrays.principal_components` without torch, which is slow to import.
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
    signs = np.sign(axes[np.abs(axes).argmax(0), np.arange(rank)])  # the same from any solver
    return centre, np.ascontiguousarray(axes * signs), values / max(len(x) - 1, 1)


def _statistics(
    x: np.ndarray, mean: np.ndarray, std: np.ndarray, axes: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """T², Q and the length of each spectrum, (3, rows), in blocks that stay in the cache."""
    scaled_axes = axes.T / std
    band_weights = 1 / np.maximum(std, 1e-150) ** 2  # finite, even if all the training spectra were the same
    score_weights = np.stack([1 / variances, np.ones_like(variances)])
    results = np.empty((3, len(x)))
    size = max(1, _CACHED_FLOATS // x.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(x), size):
            block = x[start : start + size]
            centred = block - mean
            t2, within = score_weights @ np.square(scaled_axes @ centred.T)
            q = np.square(centred, out=centred) @ band_weights - within
            results[:, start : start + size] = t2, q, np.sqrt(np.einsum("rb,rb->r", block, block))
    return results
