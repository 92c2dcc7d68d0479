"""The evidence that rows are scans of one sample: equal spectra, nearly equal spectra, and copied lab values.

Each finding is set against what chance would give in the same table. Samples are codes (rows,), in the order of
their first rows, and links are pairs of rows (2, links).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

NO_LINKS = np.empty((2, 0), int)
_CHANCE = 1e-3  # a finding must be less likely than this
_LEAST_EXCESS = 4  # and this many times as frequent as by chance
LARGEST_SHARE = 0.2  # of a table's rows: what is larger is no sample
_COMPONENTS, _FITTED_ROWS, _MOST_BANDS = 24, 300, 256  # of the space in which spectra are compared
NEIGHBOURS = 32  # nearly equal spectra are found for up to this many scans of a sample
_LEAST_GAP = 3  # a sample's scans are this many times nearer to each other than to any other scan
_SCALE_WEIGHT = 0.1  # of a spectrum's scale beside its shape
_MOST_DISTANCES = 10_000_000  # in one block
LEAST_VALUES = 12  # a trait with fewer distinct values is a score, whose ties say nothing


def crossed(*columns: np.ndarray) -> np.ndarray:
    """A code for each combination of values, in the order of first appearance. None is a value like any other."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = pd.factorize(codes * (len(codes) + 1) + pd.factorize(column)[0] + 1)[0]
    return codes


def first_rows(codes: np.ndarray) -> np.ndarray:
    """The first row of each code, for codes in the order of first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def links_within(rows: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Links from each of the ``rows`` to the first of them that has the same keys."""
    codes = crossed(*keys)
    links = np.stack([rows, rows[first_rows(codes)][codes]])
    return links[:, links[0] != links[1]]


def joined(units: np.ndarray, links: np.ndarray, largest: float = LARGEST_SHARE) -> np.ndarray:
    """The units, with those that are linked made one, unless that would hold over the ``largest`` share of rows."""
    if not links.size:
        return units
    from scipy.sparse import coo_array, csgraph

    count = units.max() + 1
    graph = coo_array((np.ones(links.shape[1], bool), tuple(units[links])), (count, count))
    merged = csgraph.connected_components(graph, directed=False)[1][units]
    too_large = np.bincount(merged)[merged] > largest * len(units)
    return pd.factorize(np.where(too_large, count + units, merged))[0]


# Spectra


def equal_spectra(spectra: np.ndarray) -> np.ndarray:
    """Links between rows with the very same spectrum.

    Flat spectra do not count. Nor do spectra of few bands, if all but one of the bands agree twice as often as all
    do. These are so coarse that they agree by chance, as the pixels of a photograph do.
    """
    if spectra.shape[1] < 2:
        return NO_LINKS
    bands = np.unique(np.linspace(0, spectra.shape[1] - 1, 8).astype(int))
    rows = np.arange(len(spectra))
    key = np.zeros(len(rows), np.uint64)
    tied = []
    for band in bands:  # each band leaves fewer rows to look at
        key = pd.util.hash_array(key ^ pd.util.hash_array(spectra[rows, band] + 0.0))
        repeated = pd.Series(key).duplicated(keep=False).to_numpy()
        rows, key = rows[repeated], key[repeated]
        tied.append(len(rows) - len(pd.unique(key)))
    if not len(rows) or (spectra.shape[1] <= 8 and tied[-1] < 0.5 * tied[-2]):
        return NO_LINKS
    found = spectra[rows] + 0.0
    varies = np.fmax.reduce(found, 1) > np.fmin.reduce(found, 1)
    whole = np.array([spectrum.tobytes() for spectrum in found[varies]], object)
    return links_within(rows[varies], whole)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Some samples' nearest other samples, by the shape of their mean spectra."""

    points: np.ndarray  # (rows, components), NaN for a row without a spectrum
    rows: np.ndarray  # (samples,) the rows that were looked at
    nearest: np.ndarray  # (samples, neighbours) rows, the nearest first
    distances: np.ndarray  # (samples, neighbours)
    complete: bool = True  # no sample was passed over

    @classmethod
    def of(cls, points: np.ndarray, samples: np.ndarray, everything: bool = False) -> "Neighbours":
        """Of a large table only a few samples are looked at, unless ``everything`` is asked for."""
        rows = first_rows(samples)
        # A sample's mean does not depend on the order of its rows.
        means = points if len(rows) == len(samples) else pd.DataFrame(points).groupby(samples).mean().values
        scanned = np.isfinite(means[:, 0])
        rows, means = rows[scanned], means[scanned]
        count = min(NEIGHBOURS, len(rows) // 2)
        if count < 5:
            return cls(points, rows[:0], np.empty((0, 2), int), np.empty((0, 2)))
        asked = np.arange(len(rows))
        if len(rows) ** 2 > _MOST_DISTANCES and not everything:
            affordable = max(32, _MOST_DISTANCES // 4 // len(rows))
            asked = np.random.default_rng(0).choice(len(rows), affordable, replace=False)
        if everything:
            from scipy.spatial import KDTree

            # The search may miss by this factor, which is far less than the gap around a sample's scans.
            distances, nearest = KDTree(means).query(means, count + 1, eps=1, workers=-1)
        else:
            distances, nearest = _nearest(means, asked, count + 1)
        return cls(points, rows[asked], rows[nearest[:, 1:]], distances[:, 1:], len(asked) == len(rows))

    def links(self, count: int = NEIGHBOURS) -> np.ndarray:
        """From each sample to so many of its nearest neighbours."""
        nearest = self.nearest[:, :count]
        return np.stack([np.repeat(self.rows, nearest.shape[1]), nearest.ravel()])

    def share_nearer(self, links: np.ndarray) -> float:
        """The median share of all spectra that are nearer to a row than the one that it is linked to; 1 if unknown."""
        own, linked = self.points[links[:, :: links.shape[1] // 200 + 1]]
        others = self.points[:: len(self.points) // 300 + 1]
        distances = np.linalg.norm(own - linked, axis=1)
        nearer = np.linalg.norm(own[:, None] - others, axis=2) < distances[:, None]
        shares = nearer.mean(1)[np.isfinite(distances)]
        return float(np.median(shares)) if len(shares) else 1.0

    def nearly_equal(self) -> np.ndarray:
        """Links to the neighbours before a sample's first gap that is too wide for chance.

        Gaps count by the rule of Benjamini and Hochberg, so one lone pair must be far closer than each of many.
        """
        ratios, surprise, dimension = self._gaps
        if not ratios.size:
            return NO_LINKS
        # A cluster that stands apart, such as a species, is no tighter than the rest of the table.
        usual = np.median(self.distances[:, -1]) / self.distances.shape[1] ** (1 / dimension)
        is_tight = self.distances[:, :-1] < usual / 2
        least = max(_LEAST_GAP, 30 ** (1 / dimension))  # in few dimensions wide gaps are common
        are_repeats_usual = (is_tight & (ratios >= least)).any(1).mean() > 0.5
        if are_repeats_usual:  # then a narrower gap is enough
            least *= 2 / 3
        is_gap = is_tight & (ratios >= least)
        # Each member of a cluster finds the same gap, and each place of a gap is another try.
        p = np.where(is_gap, np.exp(-surprise) * np.arange(1, ratios.shape[1] + 1) ** 2, 1)
        ordered = np.sort(p.min(1))
        passing = p <= ordered[ordered <= 10 * _CHANCE * np.arange(1, len(p) + 1) / len(p)].max(initial=-1)
        sizes = np.where(passing.any(1), passing.argmax(1) + 1, 0)
        return self.links()[:, (np.arange(self.distances.shape[1]) < sizes[:, None]).ravel()]

    def in_sets(self) -> np.ndarray:
        """Links within sets of one size, if most samples have a gap after so many neighbours, however narrow.

        Noisy scans show in this way. So may the trees of one family, so the targets must confirm such sets.
        """
        surprise = self._gaps[1]
        if len(surprise) < 20:
            return NO_LINKS
        usual = np.median(surprise, 0)
        if usual.max() < 3 * np.log(2):
            return NO_LINKS
        own, near = self.links(int(usual.argmax()) + 1)
        is_mutual = np.isin(own * len(self.points) + near, near * len(self.points) + own)
        return np.stack([own, near])[:, is_mutual]

    @cached_property
    def _gaps(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The ratios (samples, neighbours − 1) of successive distances, the −log p of each, and the dimension.

        Among unrelated points in d dimensions, j·log(rⱼ₊₁/rⱼ) for the distances r to the neighbours is exponential
        with rate d (Levina and Bickel, 2004). Its median gives d.
        """
        if not self.distances.any():
            return np.empty((0, 1)), np.empty((0, 1)), 1.0
        distances = np.maximum(self.distances, 1e-6 * self.distances.mean())
        ratios = distances[:, 1:] / distances[:, :-1]
        gaps = np.log(ratios) * np.arange(1, distances.shape[1])
        dimension = np.log(2) / max(np.median(gaps), 1e-3)
        return ratios, dimension * gaps, dimension


def shape_scores(spectra: np.ndarray) -> np.ndarray:
    """(rows, components) principal components of the spectra, in which offset and scale hardly count.

    Bands with gaps are passed over. A row without a spectrum has NaN.
    """
    spectra = spectra[:, :: spectra.shape[1] // _MOST_BANDS + 1]
    scanned = np.isfinite(spectra.sum(1))
    if not scanned.all():
        finite = np.isfinite(spectra)
        scanned = finite.any(1)
        spectra = spectra[:, finite[scanned].all(0)]
    if spectra.shape[1] < 2 or not scanned.any():
        return np.full((len(spectra), 1), np.nan)
    # Chosen by their values, so that the order of the rows has no effect.
    rows = np.flatnonzero(scanned)[:: len(spectra) // 100_000 + 1]
    order = rows[np.argsort(spectra[rows, spectra.shape[1] // 2])]
    chosen = order[:: len(order) // _FITTED_ROWS + 1]
    has_shape = spectra.shape[1] >= 8  # of fewer bands, offset and scale are too large a part
    fitted = spectra[chosen] - spectra[chosen].mean(1 if has_shape else 0, keepdims=True)
    count = min(_COMPONENTS, len(chosen), spectra.shape[1] - has_shape)
    axes = np.linalg.eigh(fitted.T @ fitted)[1][:, -count:]
    points = spectra @ (axes - axes.mean(0) if has_shape else axes)
    if has_shape:
        scale = np.sqrt(np.einsum("ij,ij->i", points, points)).clip(1e-300)
        points /= scale[:, None]
        points[:, 0] = _SCALE_WEIGHT * np.log(scale)  # in place of the least component
    points -= points[chosen].mean(0)
    return points


def _nearest(points: np.ndarray, asked: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances and positions (asked, count) of the points nearest to those asked for, themselves first."""
    squares = np.einsum("ij,ij->i", points, points)
    distances, nearest = [], []
    for block in np.array_split(asked, len(asked) * len(points) // _MOST_DISTANCES + 1):
        squared = (-2 * points[block]) @ points.T
        squared += squares
        squared[np.arange(len(block)), block] = -np.inf
        near = np.argpartition(squared, count - 1)[:, :count]
        near = np.take_along_axis(near, np.take_along_axis(squared, near, 1).argsort(1), 1)
        nearest.append(near)
        distances.append(np.linalg.norm(points[near] - points[block, None], axis=2))
    return np.vstack(distances), np.vstack(nearest)


# Lab values


@dataclass(frozen=True, eq=False)
class Ties:
    """One trait's values, once for each sample that is known so far.

    Rounded values tie by chance. Two samples with the same value are then no more alike in other ways than two
    with neighbouring values, which are therefore the control for every test.
    """

    rows: np.ndarray  # (samples,)
    ranks: np.ndarray  # (samples,) places among the distinct values
    values: np.ndarray  # (distinct values,) rising
    counts: np.ndarray  # (distinct values,) 0 for a value that is too common to be a copy

    @classmethod
    def of(cls, trait: np.ndarray, samples: np.ndarray) -> "Ties | None":
        """None if the trait is a score, numbers classes, or has no ties."""
        rows = np.flatnonzero(~np.isnan(trait))
        if samples.max() + 1 < len(samples):
            rows = rows[first_rows(crossed(samples[rows], trait[rows]))]
        values, ranks, counts = np.unique(trait[rows], return_inverse=True, return_counts=True)
        are_codes = len(values) <= 30 and counts.sum() > 30 * len(values) and not (values % 1).any()
        if len(values) < LEAST_VALUES or are_codes:
            return None
        counts[counts > 3 * np.sort(counts)[-3]] = 0  # such as zero, or a limit of detection
        if counts.max() < 2:
            return None
        kept = counts[ranks] > 0
        return cls(rows[kept], ranks[kept], values, counts)

    def links(self, *columns: np.ndarray) -> np.ndarray:
        """Links between the samples that agree in all these columns (rows,) of codes. −1 is no code."""
        rows = self.rows[np.all([column[self.rows] >= 0 for column in columns], 0)]
        return links_within(rows, *(column[rows] for column in columns))

    def go_with(self, column: np.ndarray) -> bool:
        """Whether samples with equal values agree in this column (rows,) of codes beyond chance. −1 is no code."""
        known = column[self.rows] >= 0
        keys, counts = np.unique(
            column[self.rows][known] * (len(self.values) + 1) + self.ranks[known], return_counts=True
        )
        controls = (counts[1:] * counts[:-1])[np.diff(keys) == 1].sum()
        tied = counts[counts > 1]
        return self._beyond_chance((tied * (tied - 1) // 2).sum(), len(tied), controls)

    def among(self, links: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Those of the links between samples that join equal values, if they do so beyond chance."""
        rank = np.full(samples.max() + 1, np.nan)
        rank[samples[self.rows]] = self.ranks
        links = links[:, np.abs(np.subtract(*rank[samples[links]])) <= 1]  # only these count below
        ends = np.sort(samples[links], 0)
        distinct = first_rows(crossed(*ends))
        links = links[:, distinct[ends[0, distinct] != ends[1, distinct]]]
        steps = np.abs(rank[samples[links[0]]] - rank[samples[links[1]]])
        equal = links[:, steps == 0]
        values = len(np.unique(rank[samples[equal[0]]]))
        return equal if self._beyond_chance(equal.shape[1], values, np.sum(steps == 1)) else NO_LINKS

    @cached_property
    def expected(self) -> float:
        """How many of the distinct values would be tied by chance, given how finely they are rounded."""
        rate = -np.log1p(-_occupancy(self.values).clip(max=0.999))  # of samples on each step of the scale
        return float(np.sum(1 - rate / np.expm1(rate)))

    def are_too_fine(self) -> bool:
        """Whether the values have too many digits for so many of them to tie by chance."""
        is_excess = _is_excess(int(np.sum(self.counts > 1)), self.expected, _LEAST_EXCESS / 1.5)
        return len(self.values) >= 20 and is_excess and not self.lie_at_round_numbers()

    def lie_at_round_numbers(self) -> bool:
        """Whether most ties lie on a coarser scale than the values do, as when two labs round differently."""
        largest = np.ceil(np.log10(np.ptp(self.values)))
        steps = np.outer(10 ** (largest - np.arange(1, 6)), [1, 0.5, 0.25]).ravel()
        multiples = self.values[:: len(self.values) // 5000 + 1] / steps[:, None]
        is_round = np.abs(multiples - multiples.round()) < 0.01
        extra = (self.counts[:: len(self.values) // 5000 + 1] - 1).clip(0)
        of_ties = is_round @ extra / max(1, extra.sum())
        return bool(((of_ties > 0.6) & (of_ties > is_round.mean(1) + 0.25)).any())

    def confirm(self, links: np.ndarray, points: np.ndarray) -> bool:
        """Whether linked ties are copies, and not an effect of how the trait is computed, as a ratio of counts is.

        Either nearly every sample has the same number of copies, or the spectra of a tie are nearer to each other
        than to those of the next tie.
        """
        first, place, extra = np.unique(links[1], return_index=True, return_counts=True)
        if len(first) < 2:
            return False
        are_most_tied = links.shape[1] + len(first) >= 0.8 * len(self.rows)
        if are_most_tied and np.bincount(extra).max() >= 0.7 * len(first):
            return True
        order = np.argsort(self.ranks[np.searchsorted(self.rows, first)], kind="stable")
        own, copy = points[links[:, place[order]]]
        margin = np.linalg.norm(own - np.roll(copy, 1, 0), axis=1) - np.linalg.norm(own - copy, axis=1)
        margin = margin[np.isfinite(margin)]
        if len(margin) < 2:
            return False
        return bool(np.mean(margin > 0) >= np.clip(0.5 + 1.5 / np.sqrt(len(margin)), 0.65, 1))

    def _beyond_chance(self, found: int, distinct: int, controls: int) -> bool:
        """Whether ``found`` tied pairs, of ``distinct`` kinds, are many beside ``controls`` neighbouring pairs."""
        tied_pairs = (self.counts * (self.counts - 1) / 2).sum()
        neighbouring_pairs = (self.counts[1:] * self.counts[:-1]).sum()
        expected = tied_pairs * (controls + 1) / (neighbouring_pairs + 1)
        # The pairs of one tie are not independent, so the test counts ties.
        return distinct > 1 and _is_excess(distinct, expected * distinct / found, _LEAST_EXCESS)


def witnesses(traits: Sequence[np.ndarray], columns: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """For each trait, codes for the other measurements, the finest first. Those computed from it are left out."""
    codes = [pd.factorize(column)[0] for column in columns]
    fine = [place for place, column in enumerate(codes) if column.max() >= LEAST_VALUES]
    fine.sort(key=lambda place: -codes[place].max())
    step = len(traits[0]) // 2000 + 1
    ranks = pd.DataFrame(np.column_stack([column[::step] for column in (*traits, *columns)])).rank()
    related = np.abs(ranks.corr().to_numpy()[: len(traits), len(traits) :])
    return [[codes[place] for place in fine if row[place] < 0.9] for row in related]


def _occupancy(values: np.ndarray) -> np.ndarray:
    """Around each of the rising distinct values, the share of the scale's steps that are taken."""
    gaps = pd.Series(np.diff(values)).rolling(31, center=True, min_periods=1)
    share = (gaps.min() / gaps.mean()).to_numpy()
    return np.append(share, share[-1])


def _is_excess(found: float, expected: float, factor: float) -> bool:
    """Whether a count is ``factor`` times what is expected, and beyond chance by Chernoff's Poisson bound."""
    if found < factor * expected:
        return False
    return bool(found - expected + found * np.log(expected / found) < np.log(_CHANCE))
