"""Compare models, with whole groups or whole tables as the independent units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_test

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
