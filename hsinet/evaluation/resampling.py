"""Bootstrap intervals and permutation tests whose independent units are whole groups, not rows."""

from collections.abc import Iterator

import numpy as np

_BATCH_VALUES = 2**22  # draws × groups that are in memory at once


def bootstrap_interval(
    values: np.ndarray,
    weights: np.ndarray | None = None,
    draws: int = 10_000,
    level: float = 0.95,
    seed: int = 0,
) -> np.ndarray:
    """Return the percentile bootstrap interval of a mean over groups.

    Args:
        values: (groups, ...) the values to average. All values of a group are resampled together. NaN is missing.
        weights: (groups,) each group's weight in the mean, such as its number of rows. By default all are equal.
        draws: The number of bootstrap samples.
        level: The confidence level.
        seed: The seed of the draws.

    Returns:
        (2, ...) the lower and the upper bounds.
    """
    rng = np.random.default_rng(seed)
    flat = np.reshape(values, (len(values), -1))
    cell_weights = ~np.isnan(flat) * (1.0 if weights is None else np.asarray(weights, dtype=float)[:, None])
    totals = np.nan_to_num(flat) * cell_weights
    groups = len(flat)
    means = []
    for size in _batch_sizes(draws, groups):
        picks = rng.integers(groups, size=(size, groups)) + groups * np.arange(size)[:, None]
        counts = np.bincount(picks.ravel(), minlength=size * groups).reshape(size, groups).astype(float)
        with np.errstate(invalid="ignore"):
            means.append(counts @ totals / (counts @ cell_weights))
    bounds = np.nanquantile(np.concatenate(means), [(1 - level) / 2, (1 + level) / 2], axis=0)
    return bounds.reshape(2, *np.shape(values)[1:])


def sign_flip_test(differences: np.ndarray, draws: int = 100_000, seed: int = 0) -> np.ndarray:
    """Return the two-sided p value of a paired permutation test that differences are symmetric about zero.

    ``differences`` is (groups, ...), and each column gets its own p value. Each of the ``draws`` gives one random sign
    to all of a group's columns. NaN counts as 0. The observed signs count as one more draw, so p is never 0 and the
    test keeps its level (Phipson and Smyth 2010).
    """
    rng = np.random.default_rng(seed)
    flat = np.nan_to_num(np.reshape(differences, (len(differences), -1)))
    total = flat.sum(0)
    observed = np.abs(total) - 1e-12 * np.abs(flat).sum(0)  # so that rounding cannot break a tie
    extreme = np.zeros(flat.shape[1])
    for size in _batch_sizes(draws, len(flat)):
        flipped = rng.integers(2, size=(size, len(flat)), dtype=bool)
        extreme += (np.abs(total - 2 * (flipped @ flat)) >= observed).sum(0)
    return ((extreme + 1) / (draws + 1)).reshape(np.shape(differences)[1:])


def benjamini_hochberg(p: np.ndarray) -> np.ndarray:
    """Adjust p values (tests,) for the false discovery rate. NaN stays NaN, and is not counted as a test."""
    from scipy.stats import false_discovery_control  # slow to import, and blup seldom needs it

    p = np.asarray(p, dtype=float)
    adjusted = np.full_like(p, np.nan)
    adjusted[~np.isnan(p)] = false_discovery_control(p[~np.isnan(p)])
    return adjusted


def _batch_sizes(draws: int, groups: int) -> Iterator[int]:
    """Split ``draws`` into batches that bound the memory for this many groups, and yield each batch's size."""
    size = max(1, _BATCH_VALUES // groups)
    return (min(size, draws - start) for start in range(0, draws, size))
