"""Which samples to assay: each pick is the one that would teach a calibration most about all the others.

A trait is taken to be a Gaussian process over the spectra, half linear and half curved. An assay then lowers the
variance of every prediction by an amount that does not depend on its result, so the picks can be made beforehand:
greedy I-optimal design (Cohn 1996, Neural Networks 9: 1071-1083). Nothing here needs torch.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hsinet.formats.bands import Bands

MOST_PICKS = 2000
_CANDIDATES, _MOST_KNOWN = 2000, 500
_COMPONENTS, _MOST_BANDS, _CHUNK = 20, 100, 4096
_NOISE = 0.3  # of a sample's prior variance
_LONE = 5  # times as far from its neighbours as 90% of the samples are from theirs


def spectral_scores(spectra: np.ndarray, bands: Bands) -> np.ndarray:
    """(rows, components) principal components of the spectra, their slopes, and their slopes after SNV."""
    fitted = _features(spectra[np.random.default_rng(0).permutation(len(spectra))[:_CANDIDATES]], bands)
    mean, std = fitted.mean(0), fitted.std(0)
    gain = 1 / np.where(std > 1e-9 * np.abs(fitted).max(0), std, np.inf)
    standard = (fitted - mean) * gain
    axes = gain[:, None] * np.linalg.eigh(standard.T @ standard)[1][:, -_COMPONENTS:]
    starts = range(0, len(spectra), _CHUNK)
    return np.vstack([(_features(spectra[start : start + _CHUNK], bands) - mean) @ axes for start in starts])


def _features(spectra: np.ndarray, bands: Bands) -> np.ndarray:
    parts = []
    for tissue in bands.tissues.values():
        count = tissue.stop - tissue.start
        starts = np.linspace(0, count, min(count, _MOST_BANDS), endpoint=False).astype(int)
        x = np.add.reduceat(spectra[:, tissue], starts, axis=1) / np.diff([*starts, count])
        slopes = x[:, 2:] - x[:, :-2]
        parts += [x, slopes, slopes / x.std(1, keepdims=True).clip(1e-300)]
    return np.hstack(parts)


@dataclass(frozen=True, eq=False)
class Pool:
    """The samples to pick from. Each array has a row for each."""

    scores: np.ndarray  # (samples, components)
    groups: np.ndarray  # codes from 0
    assayed: np.ndarray  # bool: those are learnt from, and picked only when no others are left
    novelty: np.ndarray | None = None  # the distance from a model's training spectra, whose limit is 1
    doubt: np.ndarray | None = None  # how much there is to gain from the sample's group


def pick(pool: Pool, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The ``count`` samples to assay, the most useful first; and those that stand so alone that they come last.

    Groups take turns. With ``doubt``, a group's share of the turns is in proportion to it. With ``novelty``, a group's
    turn may go to a more novel one.
    """
    rows = _candidates(pool, count)
    scores, groups, assayed = pool.scores[rows], pool.groups[rows], pool.assayed[rows]
    scores = scores / max(np.sqrt(np.median(np.square(scores).sum(1))), 1e-300)
    distances = _distances(scores)
    lone = _lone(distances) if pool.novelty is None else np.zeros(len(rows), bool)
    weights = ~lone * (1.0 if pool.novelty is None else pool.novelty[rows].clip(0.05, 3) ** 2)
    process = _Process(scores, distances, weights)
    for row in np.flatnonzero(assayed)[:_MOST_KNOWN] if not assayed.all() else ():
        process.observe(row)

    turns, picked = np.zeros(pool.groups.max() + 1), []
    lateness = 2.0 * assayed + lone
    for _ in range(count):
        open_ = lateness == lateness.min()
        gains = process.gains()
        if pool.novelty is not None:
            gains = gains * weights / (1 + turns[groups])
        else:
            claims = (1.0 if pool.doubt is None else pool.doubt[rows]) / (1 + turns[groups])
            open_ &= claims == claims[open_].max()
        row = int(np.where(open_, gains, -np.inf).argmax())
        process.observe(row)
        picked.append(row)
        turns[groups[row]] += 1
        lateness[row] = np.inf
    return rows[picked], rows[lone & np.isfinite(lateness) & ~assayed]


class _Process:
    """The Gaussian process over the candidates. Its covariance is ``prior`` less the ``factors``' outer products."""

    def __init__(self, scores: np.ndarray, distances: np.ndarray, weights: np.ndarray) -> None:
        reach = distances * (3**0.5 / 1.5)
        self.prior = 1 + (scores @ scores.T + (1 + reach) * np.exp(-reach)) / 2  # a mean, a plane, Matérn 3/2
        self.weights = weights
        self.noise = _NOISE * (1 + np.square(scores).sum(1)) / 2
        self.variances = self.prior.diagonal().copy()
        self.shared = weights @ np.square(self.prior)  # each one's squared covariances with all, summed
        self.factors, self.observed = np.empty_like(self.prior), 0

    def gains(self) -> np.ndarray:
        """By how much each candidate's assay would lower the weighted sum of all variances."""
        return self.shared / (self.variances + self.noise)

    def observe(self, row: int) -> None:
        if self.observed == len(self.factors):
            return
        earlier = self.factors[: self.observed]
        factor = (self.prior[row] - earlier[:, row] @ earlier) / np.sqrt(
            self.variances[row] + self.noise[row]
        )
        weighted = self.weights * factor
        overlap = self.prior @ weighted - (earlier @ weighted) @ earlier
        self.shared += factor * (factor * (factor @ weighted) - 2 * overlap)
        self.variances -= factor**2
        self.factors[self.observed] = factor
        self.observed += 1


def _candidates(pool: Pool, count: int) -> np.ndarray:
    """All samples of a small pool. Of a large one: some of each group, the rarest, and others at random."""
    size, rng = max(_CANDIDATES, 2 * count), np.random.default_rng(0)
    order = rng.permutation(len(pool.groups))
    known, free = order[pool.assayed[order]], order[~pool.assayed[order]]
    known = known[: max(_MOST_KNOWN, size - len(free))]
    if len(free) <= size:
        return np.sort(np.r_[known, free])
    by_group = np.argsort(pool.groups[free], kind="stable")
    turn = np.empty(len(free))
    turn[by_group] = np.arange(len(free)) - np.searchsorted(*[pool.groups[free][by_group]] * 2)
    claims = (1.0 if pool.doubt is None else pool.doubt[free]) / (1 + turn)
    of_groups = free[np.argsort(-claims, kind="stable")[: size // 2]]
    rarest = free[list(kennard_stone(pool.scores[free].astype(np.float32), size // 10))]
    novel = free[:0] if pool.novelty is None else free[pool.novelty[free] > 1][: size // 4]
    return np.unique(np.r_[known, of_groups, rarest, novel, free[: size // 2]])


def kennard_stone(scores: np.ndarray, count: int) -> Iterator[int]:
    """Rows that are each the farthest from those before (Kennard and Stone 1969, Technometrics 11: 137-148)."""
    squares = np.square(scores).sum(1)
    row, nearest = int(squares.argmax()), np.full_like(squares, np.inf)
    for _ in range(count):
        yield row
        np.minimum(nearest, squares + squares[row] - 2 * (scores @ scores[row]), out=nearest)
        nearest[row] = -np.inf
        row = int(nearest.argmax())


def _distances(scores: np.ndarray) -> np.ndarray:
    squares = np.square(scores).sum(1)
    return np.sqrt((squares + squares[:, None] - 2 * scores @ scores.T).clip(0))


def _lone(distances: np.ndarray) -> np.ndarray:
    """Which samples have no two neighbours within reach: more likely a bad scan than a kind of sample."""
    if len(distances) < 20:
        return np.zeros(len(distances), bool)
    second = np.partition(distances, 2, axis=1)[:, 2]
    return second > max(_LONE * np.quantile(second, 0.9), 1)
