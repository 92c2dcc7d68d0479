"""The evidence that rows are scans of one sample: equal spectra, nearly equal spectra, and copied lab values.

Each test compares what it finds with what chance would give in the same table. Two forms of array are used:

- *samples*, shape (rows,): an integer code for each row's sample, numbered in the order of first appearance;
- *links*, shape (2, links): pairs of row positions that are thought to be the same sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

NO_LINKS = np.empty((2, 0), int)
MAX_SAMPLE_SHARE = 0.2  # of a table's rows; a larger set of linked rows is a class or a batch, not one sample
MAX_NEIGHBOURS = 32  # nearly equal spectra are found for up to this many scans of a sample
MIN_DISTINCT_VALUES = 12  # a trait with fewer distinct values is a score, in which equal values are normal
_P_THRESHOLD = 1e-3  # a finding must be less likely than this by chance
_MIN_EXCESS = 4  # a finding must also be this many times as frequent as by chance
_MIN_GAP_RATIO = 3  # a sample's scans are this many times nearer to each other than to any other scan
_SCALE_WEIGHT = 0.1  # the weight of a spectrum's log scale in distances, where its shape has weight 1
# Spectra are compared by their principal components. These sizes keep the PCA fast.
_COMPONENTS = 24
_MAX_FITTED_ROWS = 300
_MAX_BANDS = 256
_MAX_DISTANCES = 10_000_000  # computed at a time: 80 MB


def combination_codes(*columns: np.ndarray) -> np.ndarray:
    """Give each combination of the columns' values an integer code, shape (rows,), in order of first appearance.

    None counts as a value like any other.
    """
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = pd.factorize(codes * (len(codes) + 1) + pd.factorize(column)[0] + 1)[0]
    return codes


def first_rows(codes: np.ndarray) -> np.ndarray:
    """Return the position of the first row with each code. ``codes`` must be numbered in order of first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def link_equal_keys(rows: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Pair each of ``rows`` with the first of ``rows`` that has the same value in all ``keys``. Returns (2, pairs)."""
    codes = combination_codes(*keys)
    links = np.stack([rows, rows[first_rows(codes)][codes]])
    return links[:, links[0] != links[1]]


def merge_linked_units(units: np.ndarray, links: np.ndarray, largest: float = MAX_SAMPLE_SHARE) -> np.ndarray:
    """Merge the units, such as samples, that ``links`` connect, and return each row's new unit code.

    ``units`` (rows,) are integer codes, and ``links`` (2, links) are pairs of row positions. Linked units stay apart if
    together they would have more than the fraction ``largest`` of all rows.
    """
    if not links.size:
        return units
    from scipy.sparse import coo_array, csgraph

    count = units.max() + 1
    graph = coo_array((np.ones(links.shape[1], bool), tuple(units[links])), (count, count))
    merged = csgraph.connected_components(graph, directed=False)[1][units]
    too_large = np.bincount(merged)[merged] > largest * len(units)
    return pd.factorize(np.where(too_large, count + units, merged))[0]


# Spectra


def link_equal_spectra(spectra: np.ndarray) -> np.ndarray:
    """Return the pairs of rows (2, pairs) whose ``spectra`` (rows, bands) are exactly equal.

    Flat spectra are ignored. Nothing is linked if the spectra have at most 8 bands and are so coarse that they agree by
    chance, as a photograph's pixels do. Spectra are judged to be so coarse if comparing the last band too removes over
    half of the equal rows.
    """
    if spectra.shape[1] < 2:
        return NO_LINKS
    bands = np.unique(np.linspace(0, spectra.shape[1] - 1, 8).astype(int))
    rows = np.arange(len(spectra))
    key = np.zeros(len(rows), np.uint64)
    duplicate_counts = []
    for band in bands:  # each band leaves fewer rows to look at
        key = pd.util.hash_array(key ^ pd.util.hash_array(spectra[rows, band] + 0.0))
        repeated = pd.Series(key).duplicated(keep=False).to_numpy()
        rows, key = rows[repeated], key[repeated]
        duplicate_counts.append(len(rows) - len(pd.unique(key)))
    if not len(rows) or (spectra.shape[1] <= 8 and duplicate_counts[-1] < 0.5 * duplicate_counts[-2]):
        return NO_LINKS
    candidates = spectra[rows] + 0.0
    varies = np.fmax.reduce(candidates, 1) > np.fmin.reduce(candidates, 1)
    spectrum_bytes = np.array([spectrum.tobytes() for spectrum in candidates[varies]], object)
    return link_equal_keys(rows[varies], spectrum_bytes)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The nearest neighbours of each sample, by the shape of the samples' mean spectra."""

    points: np.ndarray  # (rows, components) from `shape_scores`; NaN for a row without a spectrum
    rows: np.ndarray  # (samples,) the first row of each sample whose neighbours were searched
    nearest: np.ndarray  # (samples, neighbours) the neighbours' rows, nearest first
    distances: np.ndarray  # (samples, neighbours)
    complete: bool = True  # whether all samples were searched, and not only a random subset

    @classmethod
    def search(cls, points: np.ndarray, samples: np.ndarray, search_all: bool = False) -> "Neighbours":
        """Find each sample's nearest neighbours.

        Args:
            points: (rows, components) from :func:`shape_scores`.
            samples: (rows,) the code of each row's sample.
            search_all: Search all samples. Otherwise only a random subset of a large table is searched.
        """
        rows = first_rows(samples)
        # A sample's mean does not depend on the order of its rows.
        means = points if len(rows) == len(samples) else pd.DataFrame(points).groupby(samples).mean().values
        scanned = np.isfinite(means[:, 0])
        rows = rows[scanned]
        means = means[scanned]
        count = min(MAX_NEIGHBOURS, len(rows) // 2)
        # With fewer than ten scanned samples, nothing is searched.
        if count < 5:
            return cls(points, rows[:0], np.empty((0, 2), int), np.empty((0, 2)))
        queries = np.arange(len(rows))
        if len(rows) ** 2 > _MAX_DISTANCES and not search_all:
            query_count = max(32, _MAX_DISTANCES // 4 // len(rows))
            queries = np.random.default_rng(0).choice(len(rows), query_count, replace=False)
        if search_all:
            from scipy.spatial import KDTree

            # With eps=1, a neighbour may be up to twice as far as the true one. The gap around repeat scans is wider.
            distances, nearest = KDTree(means).query(means, count + 1, eps=1, workers=-1)
        else:
            distances, nearest = _nearest_points(means, queries, count + 1)
        return cls(points, rows[queries], rows[nearest[:, 1:]], distances[:, 1:], len(queries) == len(rows))

    def links(self, count: int = MAX_NEIGHBOURS) -> np.ndarray:
        """Return the pairs of rows (2, pairs) that join each sample to its ``count`` nearest neighbours."""
        nearest = self.nearest[:, :count]
        return np.stack([np.repeat(self.rows, nearest.shape[1]), nearest.ravel()])

    def median_share_nearer(self, links: np.ndarray) -> float:
        """Measure how far apart paired rows' spectra are, from 0 (nearest neighbours) to 1 (far apart, or unknown).

        ``links`` (2, pairs) are row positions. For each pair, this takes the fraction of all spectra that are nearer to
        the first row than the second row is, and it returns the median. Large inputs are subsampled.
        """
        own, linked = self.points[links[:, :: links.shape[1] // 200 + 1]]
        others = self.points[:: len(self.points) // 300 + 1]
        distances = np.linalg.norm(own - linked, axis=1)
        nearer = np.linalg.norm(own[:, None] - others, axis=2) < distances[:, None]
        shares = nearer.mean(1)[np.isfinite(distances)]
        return float(np.median(shares)) if len(shares) else 1.0

    def link_nearly_equal(self) -> np.ndarray:
        """Return the pairs of rows (2, pairs) whose spectra are so close that they must be repeat scans.

        A sample is linked to the neighbours that come before the first gap in their distances that is too wide for
        chance. The gaps are tested by the Benjamini–Hochberg rule, so a single close pair needs a much wider gap
        than each of many pairs.
        """
        ratios, minus_log_p, dimension = self._gaps
        if not ratios.size:
            return NO_LINKS
        # A cluster that stands apart, such as a species, is no tighter than the rest of the table.
        typical_distance = np.median(self.distances[:, -1]) / self.distances.shape[1] ** (1 / dimension)
        is_tight = self.distances[:, :-1] < typical_distance / 2
        min_ratio = max(_MIN_GAP_RATIO, 30 ** (1 / dimension))  # in few dimensions wide gaps are common
        are_repeats_usual = (is_tight & (ratios >= min_ratio)).any(1).mean() > 0.5
        if are_repeats_usual:  # then a narrower gap is enough
            min_ratio *= 2 / 3
        is_gap = is_tight & (ratios >= min_ratio)
        # Correct for multiple testing: each row of a cluster finds the same gap, and each gap position is tested.
        p_values = np.where(is_gap, np.exp(-minus_log_p) * np.arange(1, ratios.shape[1] + 1) ** 2, 1)
        ordered = np.sort(p_values.min(1))
        limits = 10 * _P_THRESHOLD * np.arange(1, len(p_values) + 1) / len(p_values)
        is_significant = p_values <= ordered[ordered <= limits].max(initial=-1)
        sizes = np.where(is_significant.any(1), is_significant.argmax(1) + 1, 0)
        return self.links()[:, (np.arange(self.distances.shape[1]) < sizes[:, None]).ravel()]

    def link_equal_sized_sets(self) -> np.ndarray:
        """Return pairs of rows (2, pairs) within equally large sets of similar spectra, such as 3 scans per sample.

        Such sets show as a gap, however narrow, after the same number of neighbours for most samples. This finds
        noisy repeat scans. It may also find the trees of one family, so the caller must confirm the sets by their
        targets.
        """
        minus_log_p = self._gaps[1]
        if len(minus_log_p) < 20:
            return NO_LINKS
        median_by_position = np.median(minus_log_p, 0)
        # At some position, the median sample's gap must have a p-value of 1/8 or less.
        if median_by_position.max() < 3 * np.log(2):
            return NO_LINKS
        own, near = self.links(int(median_by_position.argmax()) + 1)
        is_mutual = np.isin(own * len(self.points) + near, near * len(self.points) + own)
        return np.stack([own, near])[:, is_mutual]

    @cached_property
    def _gaps(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The gaps between successive neighbours: their distance ratios, the −log p of each, and the data's dimension.

        The first two have the shape (samples, neighbours − 1).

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
    """Return principal component scores (rows, components) that describe the shape of ``spectra`` (rows, bands).

    A spectrum's offset is removed and its scale gets little weight. Bands with missing values are ignored. A row
    without a spectrum gets NaN.
    """
    spectra = spectra[:, :: spectra.shape[1] // _MAX_BANDS + 1]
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
    chosen = order[:: len(order) // _MAX_FITTED_ROWS + 1]
    has_shape = spectra.shape[1] >= 8  # with fewer bands, the offset and the scale are kept
    fitted = spectra[chosen] - spectra[chosen].mean(1 if has_shape else 0, keepdims=True)
    count = min(_COMPONENTS, len(chosen), spectra.shape[1] - has_shape)
    axes = np.linalg.eigh(fitted.T @ fitted)[1][:, -count:]
    points = spectra @ (axes - axes.mean(0) if has_shape else axes)
    if has_shape:
        scale = np.sqrt(np.einsum("ij,ij->i", points, points)).clip(1e-300)
        points /= scale[:, None]
        points[:, 0] = _SCALE_WEIGHT * np.log(scale)  # replaces the weakest component
    points -= points[chosen].mean(0)
    return points


def _nearest_points(points: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the ``count`` nearest ``points`` to each point whose position is in ``queries``, the point itself first.

    Returns their distances and their positions, each of shape (queries, count).
    """
    squared_norms = np.einsum("ij,ij->i", points, points)
    distances = []
    nearest = []
    for block in np.array_split(queries, len(queries) * len(points) // _MAX_DISTANCES + 1):
        squared = (-2 * points[block]) @ points.T
        squared += squared_norms
        squared[np.arange(len(block)), block] = -np.inf
        near = np.argpartition(squared, count - 1)[:, :count]
        near = np.take_along_axis(near, np.take_along_axis(squared, near, 1).argsort(1), 1)
        nearest.append(near)
        distances.append(np.linalg.norm(points[near] - points[block, None], axis=2))
    return np.vstack(distances), np.vstack(nearest)


# Lab values


@dataclass(frozen=True, eq=False)
class Ties:
    """The equal values (ties) among one trait's samples, with tests of whether they are copies of one lab value.

    Rounded values also tie by chance. Two samples that tie by chance are no more alike in other ways than two
    samples with adjacent values. So pairs with adjacent values are the control in every test.
    """

    rows: np.ndarray  # (samples,) one row for each sample that has a value
    ranks: np.ndarray  # (samples,) the position of each sample's value in `values`
    values: np.ndarray  # (distinct values,) in increasing order
    counts: np.ndarray  # (distinct values,) samples with each value; 0 if it is too common to be a copy

    @classmethod
    def from_trait(cls, trait: np.ndarray, samples: np.ndarray) -> "Ties | None":
        """Find the ties (equal values) in ``trait`` (rows,), counting each of ``samples`` (rows,) once.

        Returns None if the trait has no ties, or is a score or a class number, in which ties mean nothing.
        """
        rows = np.flatnonzero(~np.isnan(trait))
        if samples.max() + 1 < len(samples):
            rows = rows[first_rows(combination_codes(samples[rows], trait[rows]))]
        values, ranks, counts = np.unique(trait[rows], return_inverse=True, return_counts=True)
        # A few whole numbers that each occur very often are class numbers.
        are_codes = len(values) <= 30 and counts.sum() > 30 * len(values) and not (values % 1).any()
        if len(values) < MIN_DISTINCT_VALUES or are_codes:
            return None
        # Ignore a value that is far more common than the others, such as zero or a limit of detection.
        counts[counts > 3 * np.sort(counts)[-3]] = 0
        if counts.max() < 2:
            return None
        kept = counts[ranks] > 0
        return cls(rows[kept], ranks[kept], values, counts)

    def links(self, *columns: np.ndarray) -> np.ndarray:
        """Return the pairs of rows (2, pairs) of samples that agree in all ``columns`` (rows,). −1 is missing."""
        rows = self.rows[np.all([column[self.rows] >= 0 for column in columns], 0)]
        return link_equal_keys(rows, *(column[rows] for column in columns))

    def agree_in(self, column: np.ndarray) -> bool:
        """Whether samples with equal trait values also agree in ``column`` (rows,) more often than by chance.

        Chance is estimated from the pairs with adjacent trait values. In ``column``, the code −1 is missing.
        """
        known = column[self.rows] >= 0
        keys, counts = np.unique(
            column[self.rows][known] * (len(self.values) + 1) + self.ranks[known], return_counts=True
        )
        controls = (counts[1:] * counts[:-1])[np.diff(keys) == 1].sum()
        tied = counts[counts > 1]
        return self._exceeds_chance((tied * (tied - 1) // 2).sum(), len(tied), controls)

    def filter_links(self, links: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Keep those pairs of rows in ``links`` whose samples have equal trait values, unless chance explains them.

        The result is empty unless such pairs are much more frequent than pairs with adjacent values.
        """
        rank = np.full(samples.max() + 1, np.nan)
        rank[samples[self.rows]] = self.ranks
        links = links[:, np.abs(np.subtract(*rank[samples[links]])) <= 1]  # equal or adjacent values
        ends = np.sort(samples[links], 0)
        distinct = first_rows(combination_codes(*ends))
        links = links[:, distinct[ends[0, distinct] != ends[1, distinct]]]
        steps = np.abs(rank[samples[links[0]]] - rank[samples[links[1]]])
        equal = links[:, steps == 0]
        values = len(np.unique(rank[samples[equal[0]]]))
        return equal if self._exceeds_chance(equal.shape[1], values, np.sum(steps == 1)) else NO_LINKS

    @cached_property
    def expected_by_chance(self) -> float:
        """The number of distinct values that would be tied by chance, given how finely the trait is rounded."""
        rate = -np.log1p(
            -_occupancy(self.values).clip(max=0.999)
        )  # Poisson mean of samples per possible value
        return float(np.sum(1 - rate / np.expm1(rate)))

    def exceed_rounding(self) -> bool:
        """Whether the trait has many more equal values (ties) than rounding to its number of digits would cause."""
        is_excess = _is_excess(int(np.sum(self.counts > 1)), self.expected_by_chance, _MIN_EXCESS / 1.5)
        return len(self.values) >= 20 and is_excess and not self.lie_at_round_numbers()

    def lie_at_round_numbers(self) -> bool:
        """Whether most ties are at rounder numbers than the other values, as when two labs round differently."""
        largest = np.ceil(np.log10(np.ptp(self.values)))
        steps = np.outer(10 ** (largest - np.arange(1, 6)), [1, 0.5, 0.25]).ravel()
        multiples = self.values[:: len(self.values) // 5000 + 1] / steps[:, None]
        is_round = np.abs(multiples - multiples.round()) < 0.01
        copy_counts = (self.counts[:: len(self.values) // 5000 + 1] - 1).clip(0)
        round_share_of_ties = is_round @ copy_counts / max(1, copy_counts.sum())
        # For some rounding step, over 60% of the ties are round, and that is 25 points more than among all values.
        return bool(((round_share_of_ties > 0.6) & (round_share_of_ties > is_round.mean(1) + 0.25)).any())

    def are_copies(self, links: np.ndarray, points: np.ndarray) -> bool:
        """Whether the pairs of rows in ``links``, which have equal trait values, carry copies of one lab value.

        Values can be equal for other reasons, as ratios of counts often are. They are copies if nearly every value is
        repeated equally often, or if the spectra (``points``) of equal values are nearer to each other than to those of
        the next repeated value.
        """
        first, first_link, copy_counts = np.unique(links[1], return_index=True, return_counts=True)
        if len(first) < 2:
            return False
        are_most_tied = links.shape[1] + len(first) >= 0.8 * len(self.rows)
        if are_most_tied and np.bincount(copy_counts).max() >= 0.7 * len(first):
            return True
        order = np.argsort(self.ranks[np.searchsorted(self.rows, first)], kind="stable")
        own, copy = points[links[:, first_link[order]]]
        margin = np.linalg.norm(own - np.roll(copy, 1, 0), axis=1) - np.linalg.norm(own - copy, axis=1)
        margin = margin[np.isfinite(margin)]
        if len(margin) < 2:
            return False
        # By chance, half of the margins are positive. Require three standard errors more, and at least 65%.
        return bool(np.mean(margin > 0) >= np.clip(0.5 + 1.5 / np.sqrt(len(margin)), 0.65, 1))

    def _exceeds_chance(self, found: int, distinct: int, controls: int) -> bool:
        """Whether ``found`` pairs with equal values are many more than the ``controls`` predict.

        ``distinct`` is the number of different ties among those pairs. ``controls`` is the number of pairs with
        adjacent values that passed the same test.
        """
        tied_pairs = (self.counts * (self.counts - 1) / 2).sum()
        neighbouring_pairs = (self.counts[1:] * self.counts[:-1]).sum()
        expected = tied_pairs * (controls + 1) / (neighbouring_pairs + 1)
        # The pairs of one tie are not independent, so the test counts ties.
        return distinct > 1 and _is_excess(distinct, expected * distinct / found, _MIN_EXCESS)


def confirming_columns(traits: Sequence[np.ndarray], columns: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """For each trait, list the other measurements that can confirm that its equal values are copies.

    Each of ``columns`` is returned as codes (rows,), those with most distinct values first. Scores are left out, and
    so are columns whose rank correlation with the trait is 0.9 or more, which may be computed from it.
    """
    codes = [pd.factorize(column)[0] for column in columns]
    fine = [index for index, column in enumerate(codes) if column.max() >= MIN_DISTINCT_VALUES]
    fine.sort(key=lambda index: -codes[index].max())
    step = len(traits[0]) // 2000 + 1
    ranks = pd.DataFrame(np.column_stack([column[::step] for column in (*traits, *columns)])).rank()
    correlations = np.abs(ranks.corr().to_numpy()[: len(traits), len(traits) :])
    return [[codes[index] for index in fine if row[index] < 0.9] for row in correlations]


def _occupancy(values: np.ndarray) -> np.ndarray:
    """Estimate, around each of the sorted distinct ``values``, the share of possible rounded values that occur."""
    gaps = pd.Series(np.diff(values)).rolling(31, center=True, min_periods=1)
    share = (gaps.min() / gaps.mean()).to_numpy()
    return np.append(share, share[-1])


def _is_excess(found: float, expected: float, factor: float) -> bool:
    """Whether a count is at least ``factor`` times the expected count, and significant by Chernoff's Poisson bound."""
    if found < factor * expected:
        return False
    return bool(found - expected + found * np.log(expected / found) < np.log(_P_THRESHOLD))
