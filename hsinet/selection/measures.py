"""Measures of how well predicted values choose the best families."""

import math

import numpy as np

MEASURES = ("overlap", "capture", "regret", "ndcg")


def selection_measures(truth: np.ndarray, predicted: np.ndarray, count: int) -> dict[str, float]:
    """Score the choice of the ``count`` families with the highest ``predicted`` values against their true values.

    Both arrays are (families,). Every measure is NaN if all families are chosen, or all true values are equal.

    Returns:
        overlap: The share of the truly best ``count`` families that are chosen.
        capture: The chosen families' gain over the mean, as a share of the gain of the truly best.
        regret: The mean of the truly best minus that of the chosen, in standard deviations of the true values.
        ndcg: The normalised discounted cumulative gain at ``count``, with gains counted from the lowest true value.
    """
    if len(truth) <= count or not np.ptp(truth):
        return dict.fromkeys(MEASURES, math.nan)
    chosen = top_membership(predicted, count)
    best = top_membership(truth, count)
    gain = truth - truth.mean()
    position = np.arange(len(truth))
    discount = (position < count) / np.log2(position + 2)
    dcg = _weights_by_rank(predicted, discount) @ (truth - truth.min())
    ideal_dcg = _weights_by_rank(truth, discount) @ (truth - truth.min())
    return {
        "overlap": float(min(1, chosen @ (best > 0) / count)),
        "capture": float(chosen @ gain / (best @ gain)),
        "regret": float((best - chosen) @ gain / count / truth.std(ddof=1)),
        "ndcg": float(dcg / ideal_dcg),
    }


def top_membership(values: np.ndarray, count: int) -> np.ndarray:
    """1 for the ``count`` highest of ``values``, and 0 for the rest. Values tied at the cut share the last places.

    >>> top_membership(np.array([3, 1, 1, 0]), 2).tolist()
    [1.0, 0.5, 0.5, 0.0]
    """
    return _weights_by_rank(values, (np.arange(len(values)) < count).astype(float))


def _weights_by_rank(values: np.ndarray, rank_weights: np.ndarray) -> np.ndarray:
    """Give the highest of ``values`` the first of ``rank_weights``, and so on. Tied values get their mean weight."""
    _, tie_group, tie_sizes = np.unique(-values, return_inverse=True, return_counts=True)
    first_ranks = np.cumsum(tie_sizes) - tie_sizes
    return (np.add.reduceat(rank_weights, first_ranks) / tie_sizes)[tie_group]
