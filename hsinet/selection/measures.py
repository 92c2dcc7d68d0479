"""How well a predicted order of families serves selection. More is better in every array here."""

import math

import numpy as np

MEASURES = ("overlap", "capture", "regret", "ndcg")


def how_many(families: int, share: float) -> int:
    """``share`` of the families, rounded up.

    >>> how_many(24, 0.2), how_many(15, 0.2)
    (5, 3)
    """
    return max(1, math.ceil(round(families * share, 9)))


def membership(values: np.ndarray, count: int) -> np.ndarray:
    """1 for the top ``count`` of ``values`` (families,), else 0. Families tied at the cut share its places."""
    return _shared_between_ties(values, (np.arange(len(values)) < count).astype(float))


def selection_measures(truth: np.ndarray, predicted: np.ndarray, count: int) -> dict[str, float]:
    """What choosing the ``count`` families that are predicted highest achieves; NaN if the truth is flat.

    overlap: the share of the true top that is chosen.
    capture: the chosen families' gain over the mean, as a share of the true top's.
    regret: the true top's mean less the chosen families', in standard deviations of the truth.
    ndcg: normalised discounted cumulative gain at ``count``, with gains counted from the lowest value.
    """
    if len(truth) <= count or not np.ptp(truth):
        return dict.fromkeys(MEASURES, math.nan)
    chosen, best, gain = membership(predicted, count), membership(truth, count), truth - truth.mean()
    place = np.arange(len(truth))
    discount = (place < count) / np.log2(place + 2)
    found, ideal = (
        _shared_between_ties(order, discount) @ (truth - truth.min()) for order in (predicted, truth)
    )
    return {
        "overlap": float(min(1, chosen @ (best > 0) / count)),
        "capture": float(chosen @ gain / (best @ gain)),
        "regret": float((best - chosen) @ gain / count / truth.std(ddof=1)),
        "ndcg": float(found / ideal),
    }


def _shared_between_ties(values: np.ndarray, by_place: np.ndarray) -> np.ndarray:
    """What each family gets for its place from the top, where tied families share equally."""
    _, tie, sizes = np.unique(-values, return_inverse=True, return_counts=True)
    return (np.add.reduceat(by_place, np.cumsum(sizes) - sizes) / sizes)[tie]
