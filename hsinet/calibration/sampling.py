"""Which samples to assay: each pick is the one that would teach a calibration most about all the others.

A trait is taken to be a Gaussian process over the spectra, half linear and half curved. An assay then lowers the
variance of every prediction by an amount that does not depend on its result, so the picks can be made beforehand:
greedy I-optimal design (Cohn 1996, Neural Networks 9: 1071-1083). Nothing here needs torch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsinet.breeding.terms import group_labels, has_columns, headers
from hsinet.data.columns import (
    assay_columns,
    guessed_groups,
    lenient_numbers,
    relatives_column,
    target_values,
)
from hsinet.data.copies import first_rows
from hsinet.data.names import lab_names
from hsinet.data.samples import Rows, complete_rows, group_names, note_repeats, shared_by_scans
from hsinet.data.spectrum_errors import find_faulty_spectra
from hsinet.errors import InputError, some
from hsinet.formats.bands import Bands
from hsinet.formats.tables import Table
from hsinet.formats.tables.join import is_blank
from hsinet.formats.tables.labels import label_key

if TYPE_CHECKING:
    from hsinet.inference.predictor import Predictor

MOST_PICKS = 2000
_CANDIDATES = 2000
_MOST_KNOWN = 500  # assayed samples that the process learns from
_COMPONENTS = 20
_MOST_BANDS = 100
_CHUNK = 4096  # rows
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
class Guide:
    """What a run says about the samples: which its model has not seen, or which families' ranks are in doubt.

    A run of ``train`` gives a ``predictor``, and one of ``select`` a ``ranking`` of the groups in ``column``.
    """

    predictor: "Predictor | None" = None
    ranking: pd.DataFrame | None = None  # indexed by group
    column: str | None = None
    targets: Sequence[str] = ()

    def group_column(self, table: Table, asked: str | None) -> str | None:
        if asked is not None and asked.casefold() != "none":
            return ":".join(headers(table, asked))
        if self.ranking is None:
            return None
        if asked is None and self.column and has_columns(table, self.column):
            return ":".join(headers(table, self.column))
        if asked is None and (found := relatives_column(table)):
            return found
        raise InputError(f"A run of select ranks families. Name their column in {table.source} with --group.")

    def assayed(self, table: Table, asked: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Which rows (rows,) have been assayed, and the columns of their lab values.

        A row needs all the targets that were asked for, or else all those of the run's that the table has. Without
        either, it needs any one value that seems to be a lab's.
        """
        if names := list(asked) or [name for name in self.targets if table.find(name)]:
            values = [target_values(table, name) for name in names]
            return np.all([pd.notna(column) for column in values], 0), values
        names = assay_columns(table)
        blank = table.facts[names].map(is_blank).to_numpy(bool)
        if (assayed := ~blank.all(1)).any():
            table.note(
                f"{assayed.sum():,} rows have a value in {some(names)}, so they count as assayed. If other columns "
                "hold the lab values, name those with --target."
            )
        return assayed, [lenient_numbers(table.facts[name]) for name in names]

    def novelty(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Each row's distance from the training spectra, and whether it is one of them."""
        assert self.predictor is not None
        distance, seen = np.zeros(len(table)), np.ones(len(table), bool)
        for part in self.predictor.parts:
            check = part.input_check
            x = check.admit(table, part.matching(table.bands, table.source))[0]
            distance = np.maximum(distance, check.distance(x))
            if record := part.record:
                seen &= record.holds(x[:, check.used]) | record.holds_on_other_bands(
                    table.spectra, table.bands
                )
            else:
                seen[:] = False
        return distance, seen

    def doubt(self, table: Table, groups: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """For each of ``groups``, its chance of belonging among those kept, and what another assay stands to gain.

        That is the variance of the decision, times the width of the interval that the assay would narrow. A family
        without a rank is as much in doubt as any.
        """
        assert self.ranking is not None
        keys = groups.map(label_key, na_action="ignore")
        ranking = self.ranking.rename(label_key)
        if not (found := keys.isin(ranking.index)).any():
            raise InputError(
                f"{table.source} has none of the run's families: it has {some(groups.dropna().unique(), 3)}, and the "
                f"run {some(self.ranking.index, 3)}. Name their column with --group."
            )
        if len(strangers := groups[~found].dropna().unique()):
            table.note(f"The run does not rank {some(strangers)}, so their rank is treated as unknown.")
        rows = ranking.reindex(keys)
        chance = rows["chance_top"].to_numpy(float)
        doubt = (chance * (1 - chance) + 1e-4) * (rows["index_upper"] - rows["index_lower"]).to_numpy(float)
        doubt = np.where(np.isnan(doubt), np.nan_to_num(doubt).max() or 1, doubt)
        return chance, np.where(groups.isna(), 0, doubt)


@dataclass(frozen=True, eq=False)
class Pool:
    """The samples to pick from. Each array has a row for each."""

    scores: np.ndarray  # (samples, components)
    groups: np.ndarray  # codes from 0
    assayed: np.ndarray  # bool: those are learnt from, and picked only when no others are left
    novelty: np.ndarray | None = None  # the distance from a model's training spectra, whose limit is 1
    doubt: np.ndarray | None = None  # how much there is to gain from the sample's group


def usable_scans(table: Table) -> Table:
    """The rows with a whole, sound spectrum. A band that most rows lack is passed over."""
    if not len(table.bands):
        table.require_spectra()
    present = np.isfinite(table.spectra)
    if not (bands := present.sum(0) > present.any(1).sum() / 2).any():
        raise InputError(f"{table.source}: no band has a value in most rows.")
    if not bands.all():
        table.note(f"Passed over {(~bands).sum():,} bands that most rows lack.")
        table, present = (
            replace(table, spectra=table.spectra[:, bands], bands=table.bands[bands]),
            present[:, bands],
        )
    faulty = np.zeros(len(table), bool)
    for part in table.bands.tissues.values():
        faulty[list(find_faulty_spectra(table.spectra[:, part]))] = True
    faults = {
        "lack a whole spectrum": ~present.all(1),
        "are dead, coded as missing or on another scale": faulty,
    }

    def wording(fault: str, rows: np.ndarray) -> str:
        return f"Left out {rows.sum():,} rows that {fault}; the first is {table.where(int(rows.argmax()))}."

    if not (usable := complete_rows(table, faults, wording)).any():
        raise InputError(f"{table.source}: no row has a whole spectrum. Delete the bands that have gaps.")
    return replace(table.take(usable), screened=True)


def sample_pool(
    table: Table, guide: Guide, column: str | None, group: str | None, target: Sequence[str]
) -> tuple[pd.DataFrame, Pool]:
    """The samples, as the picks' table shows them and as they are picked from. Repeat scans are averaged.

    Args:
        table: The usable scans.
        guide: What a run says about them.
        column: The column of groups, if there is one.
        group: That column, if the user named it.
        target: The columns of lab values, if the user named them.
    """
    assayed, values = guide.assayed(table, target)
    groups = None
    if column is not None:
        guessed = group is None and guide.ranking is None
        groups = guessed_groups(table, column) if guessed else _named_groups(table, column)
    codes = Rows.of(table, values).samples(groups)
    note_repeats(table, codes)
    first = first_rows(codes)

    def by_sample(values: np.ndarray) -> np.ndarray:
        return values if len(first) == len(codes) else pd.DataFrame(values).groupby(codes).mean().to_numpy()

    samples = pd.DataFrame({"id": lab_names(table)[first], "row": table.rows[first]})
    if table.ids is None and (samples["id"] == samples["row"].astype(str)).all():
        table.note("No column names the samples, so id is the row's number, from 0. Name one with --id.")
    group_codes, novelty, doubt = np.zeros(len(first), int), None, None
    if groups is not None:
        samples["group"] = shared_by_scans(groups, codes)[first]
        group_codes = pd.factorize(samples["group"], use_na_sentinel=False)[0]
    if guide.ranking is not None:
        samples["chance_top"], doubt = guide.doubt(table, samples["group"])
    elif guide.predictor is not None:
        distance, seen = guide.novelty(table)
        samples["distance"] = novelty = by_sample(distance).ravel()
        assayed |= seen
    scores = by_sample(spectral_scores(table.spectra, table.bands))
    return samples, Pool(scores, group_codes, np.bincount(codes, assayed) > 0, novelty, doubt)


def _named_groups(table: Table, column: str) -> np.ndarray:
    return group_names(table, column) if table.find(column) else group_labels(table, column)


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
