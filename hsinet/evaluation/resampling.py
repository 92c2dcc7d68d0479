"""Intervals and tests that treat whole groups, not rows, as the independent units."""

from collections.abc import Iterator

import numpy as np

_CELLS = 2**22  # draws × groups held at once


def bootstrap_interval(
    values: np.ndarray,
    weights: np.ndarray | None = None,
    draws: int = 10_000,
    level: float = 0.95,
    seed: int = 0,
) -> np.ndarray:
    """Percentile interval (2, ...) for the mean over groups of ``values`` (groups, ...).

    A group's columns are resampled together. ``weights`` (groups,), such as row counts, weight the mean.
    NaN marks a value that a group lacks.
    """
    rng = np.random.default_rng(seed)
    flat = np.reshape(values, (len(values), -1))
    mass = ~np.isnan(flat) * (1.0 if weights is None else np.asarray(weights, dtype=float)[:, None])
    totals = np.nan_to_num(flat) * mass
    groups = len(flat)
    means = []
    for size in _batches(draws, groups):
        picks = rng.integers(groups, size=(size, groups)) + groups * np.arange(size)[:, None]
        counts = np.bincount(picks.ravel(), minlength=size * groups).reshape(size, groups).astype(float)
        with np.errstate(invalid="ignore"):
            means.append(counts @ totals / (counts @ mass))
    bounds = np.nanquantile(np.concatenate(means), [(1 - level) / 2, (1 + level) / 2], axis=0)
    return bounds.reshape(2, *np.shape(values)[1:])


def sign_flip_test(differences: np.ndarray, draws: int = 100_000, seed: int = 0) -> np.ndarray:
    """Two-sided p (...) that paired ``differences`` (groups, ...) are symmetric about zero.

    Each draw gives one random sign to all of a group's columns, and NaN counts as no difference. The observed
    signs count as a draw, so p is never 0 and the level holds (Phipson and Smyth 2010).
    """
    rng = np.random.default_rng(seed)
    flat = np.nan_to_num(np.reshape(differences, (len(differences), -1)))
    total = flat.sum(0)
    observed = np.abs(total) - 1e-12 * np.abs(flat).sum(0)  # a tie must survive rounding
    extreme = np.zeros(flat.shape[1])
    for size in _batches(draws, len(flat)):
        flipped = rng.integers(2, size=(size, len(flat)), dtype=bool)
        extreme += (np.abs(total - 2 * (flipped @ flat)) >= observed).sum(0)
    return ((extreme + 1) / (draws + 1)).reshape(np.shape(differences)[1:])


def benjamini_hochberg(p: np.ndarray) -> np.ndarray:
    """The p values (tests,) adjusted for the false discovery rate. NaN stays NaN and is not a test."""
    from scipy.stats import false_discovery_control  # slow to import, and blup seldom needs it

    p = np.asarray(p, dtype=float)
    adjusted = np.full_like(p, np.nan)
    adjusted[~np.isnan(p)] = false_discovery_control(p[~np.isnan(p)])
    return adjusted


def _batches(draws: int, groups: int) -> Iterator[int]:
    size = max(1, _CELLS // groups)
    return (min(size, draws - start) for start in range(0, draws, size))
