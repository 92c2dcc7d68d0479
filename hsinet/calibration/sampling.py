"""Choose which samples to send to the lab: each pick is the one that most improves the predictions of all others.

The trait is modelled as a Gaussian process over the spectra, with a kernel that is half linear and half Matérn. A lab
value then lowers the variance of every prediction by an amount that does not depend on the value, so all picks can be
made in advance. This is greedy I-optimal design (Cohn 1996, Neural Networks 9: 1071-1083). Nothing here needs torch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsinet.breeding.terms import factor_headers, group_labels, has_columns
from hsinet.data.columns import (
    assay_columns,
    read_groups_leniently,
    relatives_column,
    target_values,
    to_numbers_or_nan,
)
from hsinet.data.copies import first_rows
from hsinet.data.names import lab_names
from hsinet.data.samples import RepeatFinder, complete_rows, fill_labels_by_sample, group_names, note_repeats
from hsinet.data.spectrum_errors import find_faulty_spectra
from hsinet.errors import InputError, first_few
from hsinet.formats.bands import Bands
from hsinet.formats.tables import Table
from hsinet.formats.tables.join import is_blank
from hsinet.formats.tables.labels import label_key

if TYPE_CHECKING:
    from hsinet.inference.predictor import Predictor

# The Gaussian process needs memory for candidates × candidates values, so these three numbers are limited.
MOST_PICKS = 2000
_CANDIDATES = 2000  # samples that the picks are chosen from
_MAX_ASSAYED = 500  # samples with a lab value that the process is conditioned on
_COMPONENTS = 20  # principal components that describe a spectrum
_MAX_BANDS = 100  # neighbouring bands are averaged down to this many per tissue, which lowers noise and time
_CHUNK_ROWS = 4096  # rows whose features are in memory at once
_NOISE = 0.3  # the variance of a lab value's error, as a share of the sample's prior variance
# A sample is isolated if its second-nearest neighbour is this many times as far away as for 90% of the samples.
_ISOLATION_FACTOR = 5


def spectral_scores(spectra: np.ndarray, bands: Bands) -> np.ndarray:
    """Return PCA scores (rows, components) of spectra (rows, bands), for measuring distances between samples.

    The PCA covers the autoscaled spectra, their first derivatives, and their first derivatives after SNV.
    """
    fitted = _spectral_features(
        spectra[np.random.default_rng(0).permutation(len(spectra))[:_CANDIDATES]], bands
    )
    mean = fitted.mean(0)
    std = fitted.std(0)
    gain = 1 / np.where(std > 1e-9 * np.abs(fitted).max(0), std, np.inf)
    standard = (fitted - mean) * gain
    axes = gain[:, None] * np.linalg.eigh(standard.T @ standard)[1][:, -_COMPONENTS:]
    starts = range(0, len(spectra), _CHUNK_ROWS)
    return np.vstack(
        [(_spectral_features(spectra[start : start + _CHUNK_ROWS], bands) - mean) @ axes for start in starts]
    )


def _spectral_features(spectra: np.ndarray, bands: Bands) -> np.ndarray:
    """Return each tissue's binned spectrum, its derivative, and its derivative after SNV, as (rows, features)."""
    parts = []
    for tissue in bands.tissues.values():
        count = tissue.stop - tissue.start
        starts = np.linspace(0, count, min(count, _MAX_BANDS), endpoint=False).astype(int)
        x = np.add.reduceat(spectra[:, tissue], starts, axis=1) / np.diff([*starts, count])
        slopes = x[:, 2:] - x[:, :-2]
        parts += [x, slopes, slopes / x.std(1, keepdims=True).clip(1e-300)]
    return np.hstack(parts)


@dataclass(frozen=True, eq=False)
class SamplingGuide:
    """The information from an earlier run that steers which samples are picked. Without a run, it is empty.

    Attributes:
        predictor: The model of a ``train`` run. Samples unlike its training spectra are preferred.
        ranking: The ranking of a ``select`` run, indexed by group. Groups whose selection is uncertain are preferred.
        column: The column of groups in that ``select`` run.
        targets: The run's targets.
    """

    predictor: "Predictor | None" = None
    ranking: pd.DataFrame | None = None
    column: str | None = None
    targets: Sequence[str] = ()

    def group_column(self, table: Table, asked: str | None) -> str | None:
        """Return the table's column of groups: the one ``asked`` for, or else the column of families.

        Families are needed only if a ranking from an earlier ``select`` run guides the sampling. Without one, and
        without ``asked``, the result is None.

        Several columns that together name a group are joined by ``:``.
        """
        if asked is not None and asked.casefold() != "none":
            return ":".join(factor_headers(table, asked))
        if self.ranking is None:
            return None
        if asked is None:
            if self.column and has_columns(table, self.column):
                return ":".join(factor_headers(table, self.column))
            family_column = relatives_column(table)
            if family_column:
                return family_column
        raise InputError(f"A run of select ranks families. Name their column in {table.source} with --group.")

    def find_assayed(self, table: Table, asked: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return a mask (rows,) of the rows that already have lab values, and the columns of those values.

        A row must have all the targets ``asked`` for, or else all of the run's targets that the table has. If there
        are neither, a value in any column that looks like a lab result is enough.
        """
        names = list(asked) or [name for name in self.targets if table.find(name)]
        if names:
            values = [target_values(table, name) for name in names]
            return np.all([pd.notna(column) for column in values], 0), values
        names = assay_columns(table)
        assayed = ~table.facts[names].map(is_blank).to_numpy(bool).all(1)
        if assayed.any():
            table.note(
                f"{assayed.sum():,} rows have a value in {first_few(names)}, so they count as assayed. If other "
                "columns hold the lab values, name those with --target."
            )
        return assayed, [to_numbers_or_nan(table.facts[name]) for name in names]

    def novelty(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's distance from the model's training spectra, and a mask of the training rows.

        A distance above 1 is outside the training range. If the model has several parts, the largest distance is taken,
        and a training row is one that every part was trained on. A part's ``record`` holds fingerprints of its spectra.
        """
        assert self.predictor is not None
        distance = np.zeros(len(table))
        seen = np.ones(len(table), bool)
        for part in self.predictor.parts:
            check = part.input_check
            x = check.prepare_spectra(table, part.matching(table.bands, table.source))[0]
            distance = np.maximum(distance, check.distance(x))
            record = part.record
            if record:
                seen_before_transfer = record.contains_earlier_spectra(table.spectra, table.bands)
                seen &= record.contains_spectra(x[:, check.used]) | seen_before_transfer
            else:
                seen[:] = False
        return distance, seen

    def rank_uncertainty(self, table: Table, groups: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each of ``groups``, its probability p of being selected, and its priority for a lab value.

        The priority is p(1 - p) times the width of the interval of the group's index. A group that the run did not rank
        gets the highest priority, and a sample without a group gets 0.
        """
        assert self.ranking is not None
        keys = groups.map(label_key, na_action="ignore")
        ranking = self.ranking.rename(label_key)
        found = keys.isin(ranking.index)
        if not found.any():
            raise InputError(
                f"{table.source} has none of the run's families: it has {first_few(groups.dropna().unique(), 3)}, "
                f"and the run {first_few(self.ranking.index, 3)}. Name their column with --group."
            )
        unranked = groups[~found].dropna().unique()
        if len(unranked):
            table.note(f"The run does not rank {first_few(unranked)}, so their rank is treated as unknown.")
        rows = ranking.reindex(keys)
        chance = rows["chance_top"].to_numpy(float)
        priority = (chance * (1 - chance) + 1e-4) * (rows["index_upper"] - rows["index_lower"]).to_numpy(
            float
        )
        priority = np.where(np.isnan(priority), np.nan_to_num(priority).max() or 1, priority)
        return chance, np.where(groups.isna(), 0, priority)


@dataclass(frozen=True, eq=False)
class Pool:
    """The samples to pick from. Each array has one row per sample."""

    scores: np.ndarray  # (samples, components) PCA scores of the spectra
    groups: np.ndarray  # group codes from 0
    # A mask of the samples with a lab value, which are picked only when no others are left.
    assayed: np.ndarray
    novelty: np.ndarray | None = None  # the distance from a model's training spectra; above 1 is outside
    priority: np.ndarray | None = None  # how uncertain it is whether the sample's group should be selected


def usable_scans(table: Table) -> Table:
    """Return the rows whose spectrum is complete and has no data error. Bands that most rows lack are dropped."""
    if not len(table.bands):
        table.require_spectra()
    present = np.isfinite(table.spectra)
    kept = present.sum(0) > present.any(1).sum() / 2
    if not kept.any():
        raise InputError(f"{table.source}: no band has a value in most rows.")
    if not kept.all():
        table.note(f"Left out {(~kept).sum():,} bands that most rows lack.")
        table = replace(table, spectra=table.spectra[:, kept], bands=table.bands[kept])
        present = present[:, kept]
    faulty = np.zeros(len(table), bool)
    for part in table.bands.tissues.values():
        faulty[list(find_faulty_spectra(table.spectra[:, part]))] = True
    faults = {
        "lack a whole spectrum": ~present.all(1),
        "are dead, coded as missing or on another scale": faulty,
    }

    def wording(fault: str, rows: np.ndarray) -> str:
        """The note on the rows (a mask) that are left out for this ``fault``."""
        return f"Left out {rows.sum():,} rows that {fault}; the first is {table.where(int(rows.argmax()))}."

    usable = complete_rows(table, faults, wording)
    if not usable.any():
        raise InputError(f"{table.source}: no row has a whole spectrum. Delete the bands that have gaps.")
    return replace(table.take(usable), screened=True)


def sample_pool(
    table: Table, guide: SamplingGuide, column: str | None, group: str | None, target: Sequence[str]
) -> tuple[pd.DataFrame, Pool]:
    """Turn a table of scans into the samples to pick from. Repeat scans of one sample are averaged.

    Args:
        table: The usable scans.
        guide: The information from an earlier run.
        column: The column of groups, if there is one.
        group: The user's ``--group``, or None if the column was found automatically.
        target: The columns of lab values, if the user named them.

    Returns:
        A row per sample, with the columns that the table of picks shows; and the same samples as a :class:`Pool`.
    """
    assayed, values = guide.find_assayed(table, target)
    groups = None
    if column is not None:
        guessed = group is None and guide.ranking is None
        groups = read_groups_leniently(table, column) if guessed else _named_groups(table, column)
    codes = RepeatFinder.from_table(table, values).samples(groups)
    note_repeats(table, codes)
    first = first_rows(codes)

    def by_sample(values: np.ndarray) -> np.ndarray:
        """Average ``values`` (rows, ...) over the repeat scans of each sample."""
        return values if len(first) == len(codes) else pd.DataFrame(values).groupby(codes).mean().to_numpy()

    samples = pd.DataFrame({"id": lab_names(table)[first], "row": table.rows[first]})
    if table.ids is None and (samples["id"] == samples["row"].astype(str)).all():
        table.note("No column names the samples, so id is the row's number, from 0. Name one with --id.")
    group_codes = np.zeros(len(first), int)
    novelty = priority = None
    if groups is not None:
        samples["group"] = fill_labels_by_sample(groups, codes)[first]
        group_codes = pd.factorize(samples["group"], use_na_sentinel=False)[0]
    if guide.ranking is not None:
        samples["chance_top"], priority = guide.rank_uncertainty(table, samples["group"])
    elif guide.predictor is not None:
        distance, seen = guide.novelty(table)
        samples["distance"] = novelty = by_sample(distance).ravel()
        assayed |= seen
    scores = by_sample(spectral_scores(table.spectra, table.bands))
    return samples, Pool(scores, group_codes, np.bincount(codes, assayed) > 0, novelty, priority)


def _named_groups(table: Table, column: str) -> np.ndarray:
    """Return each row's group name, from one column or from several columns joined by ``:``."""
    return group_names(table, column) if table.find(column) else group_labels(table, column)


def pick_samples(pool: Pool, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Pick ``count`` samples for the lab, one at a time, each the one that lowers the prediction variance most.

    The groups take turns. With ``pool.priority``, a group's share of the turns is proportional to its priority. With
    ``pool.novelty``, samples far from the training spectra are preferred, even out of turn.

    Returns:
        The positions of the picks, the most useful first; and the positions of the samples that were skipped
        because their spectra are unlike all others.
    """
    rows = _candidate_rows(pool, count)
    groups = pool.groups[rows]
    assayed = pool.assayed[rows]
    scores = pool.scores[rows]
    scores = scores / max(np.sqrt(np.median(np.square(scores).sum(1))), 1e-300)
    distances = _pairwise_distances(scores)
    isolated = _is_isolated(distances) if pool.novelty is None else np.zeros(len(rows), bool)
    # How much each sample's prediction matters: 0 for a probably bad scan, and more for one unlike the training
    # spectra.
    weights = ~isolated * (1.0 if pool.novelty is None else pool.novelty[rows].clip(0.05, 3) ** 2)
    process = _GaussianProcess(scores, distances, weights)
    if not assayed.all():
        for row in np.flatnonzero(assayed)[:_MAX_ASSAYED]:
            process.observe(row)

    picked = []
    picks_by_group = np.zeros(pool.groups.max() + 1)
    tier = 2.0 * assayed + isolated  # ordinary samples come first, then isolated ones, then assayed ones
    for _ in range(count):
        eligible = tier == tier.min()
        gains = process.gains()
        if pool.novelty is not None:
            gains = gains * weights / (1 + picks_by_group[groups])
        else:
            priority = (1.0 if pool.priority is None else pool.priority[rows]) / (1 + picks_by_group[groups])
            eligible &= priority == priority[eligible].max()
        row = int(np.where(eligible, gains, -np.inf).argmax())
        process.observe(row)
        picked.append(row)
        picks_by_group[groups[row]] += 1
        tier[row] = np.inf
    return rows[picked], rows[isolated & np.isfinite(tier) & ~assayed]


class _GaussianProcess:
    """A Gaussian process over the candidate samples, which tracks variances only and needs no trait values.

    Its posterior covariance is ``prior`` minus the outer products of ``factors``, one for each observed sample.

    Args:
        scores: (samples, components) PCA scores, scaled to a median length of 1.
        distances: (samples, samples) the distances between the scores.
        weights: (samples,) how much each sample's prediction variance counts.
    """

    def __init__(self, scores: np.ndarray, distances: np.ndarray, weights: np.ndarray) -> None:
        """Compute the prior covariance of the samples' trait values from their PCA ``scores`` and ``distances``.

        ``weights`` (samples,) say how much each sample's prediction variance matters when samples are picked.
        """
        scaled = distances * (3**0.5 / 1.5)  # the length scale is 1.5
        # The sum of a constant, a linear and a Matérn 3/2 kernel.
        self.prior = 1 + (scores @ scores.T + (1 + scaled) * np.exp(-scaled)) / 2
        self.weights = weights
        self.noise = _NOISE * (1 + np.square(scores).sum(1)) / 2
        self.variances = self.prior.diagonal().copy()
        # For each sample, the weighted sum of its squared covariances with all samples.
        self.squared_covariances = weights @ np.square(self.prior)
        self.factors = np.empty_like(self.prior)
        self.observed_count = 0

    def gains(self) -> np.ndarray:
        """Return by how much each candidate's lab value would lower the weighted sum of all prediction variances."""
        return self.squared_covariances / (self.variances + self.noise)

    def observe(self, row: int) -> None:
        """Condition the process on a lab value for the candidate ``row``, by a rank-one update.

        The posterior covariance is ``prior`` minus the outer products of the rows of ``factors``. This adds one such
        row, and updates each sample's variance and its weighted sum of squared covariances.
        """
        if self.observed_count == len(self.factors):
            return
        earlier = self.factors[: self.observed_count]
        covariances = self.prior[row] - earlier[:, row] @ earlier
        factor = covariances / np.sqrt(self.variances[row] + self.noise[row])
        weighted = self.weights * factor
        overlap = self.prior @ weighted - (earlier @ weighted) @ earlier
        self.squared_covariances += factor * (factor * (factor @ weighted) - 2 * overlap)
        self.variances -= factor**2
        self.factors[self.observed_count] = factor
        self.observed_count += 1


def _candidate_rows(pool: Pool, count: int) -> np.ndarray:
    """Return the ascending positions of the samples that ``count`` picks are chosen from.

    A small pool is used whole. From a large pool come some assayed samples, some samples of each group, the most
    extreme spectra, some spectra outside the model's domain, and a random sample.
    """
    size = max(_CANDIDATES, 2 * count)
    order = np.random.default_rng(0).permutation(len(pool.groups))
    unassayed = order[~pool.assayed[order]]
    assayed = order[pool.assayed[order]][: max(_MAX_ASSAYED, size - len(unassayed))]
    if len(unassayed) <= size:
        return np.sort(np.r_[assayed, unassayed])
    by_group = np.argsort(pool.groups[unassayed], kind="stable")
    sorted_groups = pool.groups[unassayed][by_group]
    position_in_group = np.empty(len(unassayed))
    position_in_group[by_group] = np.arange(len(unassayed)) - np.searchsorted(sorted_groups, sorted_groups)
    priority = (1.0 if pool.priority is None else pool.priority[unassayed]) / (1 + position_in_group)
    from_each_group = unassayed[np.argsort(-priority, kind="stable")[: size // 2]]
    extreme = unassayed[list(kennard_stone(pool.scores[unassayed].astype(np.float32), size // 10))]
    novel = unassayed[:0] if pool.novelty is None else unassayed[pool.novelty[unassayed] > 1][: size // 4]
    return np.unique(np.r_[assayed, from_each_group, extreme, novel, unassayed[: size // 2]])


def kennard_stone(scores: np.ndarray, count: int) -> Iterator[int]:
    """Yield ``count`` row numbers of ``scores`` (rows, components), each the farthest from all earlier ones.

    The first is the farthest from the origin (after Kennard and Stone 1969, Technometrics 11: 137-148).
    """
    squares = np.square(scores).sum(1)
    row = int(squares.argmax())
    nearest = np.full_like(squares, np.inf)  # each row's squared distance to its nearest chosen row
    for _ in range(count):
        yield row
        np.minimum(nearest, squares + squares[row] - 2 * (scores @ scores[row]), out=nearest)
        nearest[row] = -np.inf
        row = int(nearest.argmax())


def _pairwise_distances(scores: np.ndarray) -> np.ndarray:
    """Return the Euclidean distances (samples, samples) between the rows of ``scores``."""
    squares = np.square(scores).sum(1)
    return np.sqrt((squares + squares[:, None] - 2 * scores @ scores.T).clip(0))


def _is_isolated(distances: np.ndarray) -> np.ndarray:
    """Return a mask of the samples whose second-nearest neighbour is unusually far away, as for a bad scan.

    ``distances`` is (samples, samples). With fewer than 20 samples, none is marked.
    """
    if len(distances) < 20:
        return np.zeros(len(distances), bool)
    second = np.partition(distances, 2, axis=1)[:, 2]
    return second > max(_ISOLATION_FACTOR * np.quantile(second, 0.9), 1)
