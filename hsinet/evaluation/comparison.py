"""Compare models, with whole groups or whole tables as the independent units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_test
from hsinet.evaluation.study import Samples

LEVEL = 0.05  # the false discovery rate at which a difference is called real


def verdict_of_gains(gains: np.ndarray) -> str:
    """``better``, ``within noise`` or ``no better``, from the loss that a model saves on a guess in each group."""
    if gains.sum() <= 0:
        return "no better"
    sure = len(gains) > 1 and bootstrap_interval(gains, draws=1000)[0] > 0  # one group shows no spread
    return "better" if sure else "within noise"


def against_guess(held: HeldOut, groups: np.ndarray) -> str:
    """:func:`verdict_of_gains` for held-out predictions. ``groups`` (samples,) holds each sample's group."""
    codes = pd.factorize(groups)[0][held.rows]
    return verdict_of_gains(np.bincount(codes, held.baseline.loss - held.loss)[np.unique(codes)])


def overall_order(models: Mapping[str, Sequence[HeldOut]]) -> list[str]:
    """The models, best first, by their mean over targets of the loss as a share of a guess's."""

    def share(held: HeldOut) -> float:
        return float(held.loss.mean() / (held.baseline.loss.mean() or 1))

    return sorted(models, key=lambda name: sum(map(share, models[name])))


def compare(
    models: Mapping[str, HeldOut], groups: np.ndarray, reference: str | None, seed: int
) -> pd.DataFrame:
    """One target's leaderboard, best first. ``groups`` (samples,) holds each sample's group.

    ``score`` is the RMSE or the accuracy, and ``lower`` and ``upper`` its 95% bootstrap interval. ``p_*`` are paired
    sign-flip tests on each group's summed loss. The best model is picked after the fact, so ``q_*`` adjusts for
    all pairs of models (Benjamini-Hochberg), and not only for those that are shown. A model that does not
    beat a guess wins against no other: on noise, the one that stays nearest to the mean has the least error.
    """
    names = sorted(models, key=lambda name: models[name].loss.mean())
    first = models[names[0]]
    codes = np.unique(groups[first.rows], return_inverse=True)[1]
    counts = np.bincount(codes)
    sums = np.column_stack([np.bincount(codes, models[name].loss) for name in names])
    bounds = bootstrap_interval(sums / counts[:, None], counts, seed=seed)
    losses = np.vstack([sums.sum(0) / counts.sum(), bounds])
    if len(counts) == 1:  # one group shows no spread
        losses[1:] = np.nan
    score, lower, upper = 1 - losses[[0, 2, 1]] if first.classes else np.sqrt(losses)
    p, q = np.full((2, len(names), len(names)), np.nan)
    if len(names) > 1:
        left, right = np.triu_indices(len(names), 1)
        tested = sign_flip_test(sums[:, left] - sums[:, right], draws=20_000, seed=seed)
        p[left, right] = p[right, left] = tested
        q[left, right] = q[right, left] = benjamini_hochberg(tested)
    board = {"target": first.target, "model": names, "rank": np.arange(len(names)) + 1}
    board["metric"] = "accuracy" if first.classes else "rmse"
    board |= {"score": score, "lower": lower, "upper": upper}
    skill = [against_guess(models[name], groups) for name in names]
    for other, label in ((names[0], "best"), (reference, reference)):
        if other in names:
            at = names.index(other)
            verdicts = [_verdict(index, at, q[index, at], skill) for index in range(len(names))]
            board |= {f"p_vs_{label}": p[:, at], f"q_vs_{label}": q[:, at], f"vs_{label}": verdicts}
    return pd.DataFrame(board | {"vs_guess": skill})


def _verdict(rank: int, other: int, q: float, skill: Sequence[str]) -> str:
    if rank == other:
        return ""
    if q > LEVEL:
        return "within noise"
    if skill[min(rank, other)] != "better":
        return "no winner"
    return "better" if rank < other else "worse"


BUNDLES = 40  # a sweep keeps each fit's errors for so many sets of whole groups, which bounds its journal
_TIE = 0.01  # a loss that is greater by less than this share is no reason to prefer another setting
# Folds share training rows, so a difference varies more than its groups show. Without this factor on its variance,
# benchmarks/studies/sweep_ties.py finds 10% of true ties called worse.
_SHARED_TRAINING = 2


def bundled_losses(samples: Samples, predicted: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """(2, bundles): the squared errors, and the wrong classes, of the ``scored`` rows in each set of whole groups.

    Both are summed over the targets, each as a share of its total: its sum of squares, or its count of rows.
    A group is in the same set in every fit. ``predicted`` is (rows, outputs), and ``scored`` (rows,) a mask.
    """
    scored = scored & samples.known
    y, predicted = samples.y[scored], predicted[scored]
    totals = np.nansum(np.square(samples.y - np.nanmean(samples.y, 0)), 0)
    wrong = np.zeros(len(y))
    if samples.task.classes:
        totals[:] = totals.sum()
        wrong = (y.argmax(1) != predicted.argmax(1)) / samples.known.sum()
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.where(np.isnan(y), 0, np.square(predicted - y)) @ (
            1 / np.where(totals > 0, totals, np.inf)
        )
    bundles = samples.groups[scored] % BUNDLES
    return np.array([np.bincount(bundles, loss, BUNDLES) for loss in (squares, wrong)], float)


def against_best(losses: np.ndarray, best: int) -> pd.DataFrame:
    """Which settings are ``worse`` than the ``best`` and which ``within noise``, from ``losses`` (units, settings).

    It is a paired t test on each unit's difference as a share of its two losses, so that one wild unit does not hide
    a real difference. The best is picked after the fact, so each p is that of the largest t over all settings under
    random signs (Westfall and Young's max-T).
    """
    losses = losses[losses.any(1)]
    sums = losses + losses[:, [best]]
    gaps = np.divide(losses - losses[:, [best]], sums, np.zeros_like(sums), where=sums > 0)
    gaps /= np.linalg.norm(gaps, axis=0).clip(1e-300)

    def t(totals: np.ndarray) -> np.ndarray:
        """But for a constant factor, the t of columns whose squares sum to 1."""
        return totals / np.sqrt((len(gaps) - totals**2).clip(1e-9))

    signs = np.random.default_rng(0).choice([-1.0, 1.0], (2000, len(gaps)))
    largest = np.sort(t(np.concatenate([(part @ gaps).max(1) for part in np.array_split(signs, 10)])))
    smaller = np.searchsorted(largest, t(gaps.sum(0)) / _SHARED_TRAINING**0.5)
    p = (1 + len(largest) - smaller) / (1 + len(largest))
    matters = losses.sum(0) > (1 + _TIE) * losses[:, best].sum()
    table = pd.DataFrame(
        {"vs_best": np.where((p <= LEVEL) & matters, "worse", "within noise"), "p_vs_best": p}
    )
    table.iloc[best] = "", np.nan
    return table


@dataclass(frozen=True)
class AcrossTables:
    """Mean ranks and their tests. A figure is NaN where there are too few tables or models for it."""

    tables: int
    mean_ranks: pd.Series  # by model; 1 is best
    friedman: float  # the chi-squared statistic
    p: float  # that all models rank alike
    critical_difference: float  # Nemenyi's, between two mean ranks
    p_vs_reference: pd.Series  # Wilcoxon's signed-rank test, by model
    q_vs_reference: pd.Series


def across_tables(errors: pd.DataFrame, reference: str | None) -> AcrossTables:
    """``errors`` has a row per (table, target) and a column per model, with no gaps.

    The targets of one table share their spectra, so each table has one vote: models are ranked by their mean
    rank over its targets.
    """
    ranks = errors.rank(axis=1).groupby(level=0).mean().round(12).rank(axis=1)
    tables, models = ranks.shape
    statistic = p = difference = np.nan
    if tables > 1 and models > 1:
        spread = ((ranks - (models + 1) / 2) ** 2).to_numpy().sum()  # ties lessen it
        between = ((ranks.sum() - tables * (models + 1) / 2) ** 2).sum()
        statistic = (models - 1) * between / spread if spread else 0.0
        p = stats.chi2.sf(statistic, models - 1)
        difference = stats.studentized_range.ppf(1 - LEVEL, models, np.inf)
        difference *= np.sqrt(models * (models + 1) / (12 * tables))
    paired = pd.Series(np.nan, errors.columns)
    if tables > 1 and reference in errors:
        for model in errors.columns.drop(reference):
            # It orders tables as the log of the ratio would, and is defined where an error is 0.
            gaps = ((errors[model] - errors[reference]) / (errors[model] + errors[reference])).fillna(0)
            gaps = gaps.groupby(level=0).mean()
            paired[model] = stats.wilcoxon(gaps[gaps != 0]).pvalue if gaps.any() else 1.0
    adjusted = pd.Series(benjamini_hochberg(paired.to_numpy()), paired.index)
    return AcrossTables(tables, ranks.mean(), float(statistic), float(p), float(difference), paired, adjusted)
