"""Statistical comparisons of models and of settings. The independent units are whole groups or whole tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_test
from hsinet.evaluation.study import Samples

# A difference is significant if its p value, or its adjusted p value, is below this.
SIGNIFICANCE_LEVEL = 0.05


def judge_loss_reduction(gains: np.ndarray) -> str:
    """Judge whether a model beats the baseline, which predicts the mean or the commonest class.

    Args:
        gains: (groups,) the baseline's loss minus the model's loss, summed within each group.

    Returns:
        ``"better"`` if the 95% bootstrap interval of the mean gain lies above 0, ``"no better"`` if the total gain is
            not positive, and otherwise ``"within noise"``.
    """
    if gains.sum() <= 0:
        return "no better"
    # With a single group, the variation between groups cannot be estimated.
    is_significant = len(gains) > 1 and bootstrap_interval(gains, draws=1000)[0] > 0
    return "better" if is_significant else "within noise"


def compare_with_baseline(held: HeldOut, groups: np.ndarray) -> str:
    """Judge held-out predictions against the baseline: ``"better"``, ``"within noise"`` or ``"no better"``.

    The baseline predicts the mean or the commonest class. ``groups`` (samples,) holds each sample's group.
    """
    codes = pd.factorize(groups)[0][held.rows]
    gains = np.bincount(codes, held.baseline.loss - held.loss)
    return judge_loss_reduction(gains[np.unique(codes)])


def sort_by_relative_loss(models: Mapping[str, Sequence[HeldOut]]) -> list[str]:
    """Return the models' names, best first, sorted by their relative loss averaged over the targets.

    ``models`` maps each name to that model's held-out predictions for each target.
    """
    return sorted(models, key=lambda name: sum(held.relative_loss for held in models[name]))


def compare_models(
    models: Mapping[str, HeldOut], groups: np.ndarray, reference: str | None, seed: int
) -> pd.DataFrame:
    """Rank several models on one target, and test the differences between them.

    Args:
        models: Each model's held-out predictions, by name. All come from the same folds.
        groups: (samples,) each sample's group.
        reference: The name of a model that all others are compared with, in addition to the best model.
        seed: The seed of the bootstrap and of the tests.

    Returns:
        A row per model, best first. ``score`` is the RMSE or the accuracy, and ``lower`` and ``upper`` are its 95%
        bootstrap interval. ``p_vs_*`` is from a paired sign-flip test on each group's summed loss. ``q_vs_*`` is
        that p adjusted over all pairs of models (Benjamini-Hochberg), because the best model is not known in
        advance. ``vs_*`` gives the result in words.
    """
    names = sorted(models, key=lambda name: models[name].loss.mean())
    best = models[names[0]]
    codes = np.unique(groups[best.rows], return_inverse=True)[1]
    group_sizes = np.bincount(codes)
    group_losses = np.column_stack([np.bincount(codes, models[name].loss) for name in names])
    bounds = bootstrap_interval(group_losses / group_sizes[:, None], group_sizes, seed=seed)
    losses = np.vstack([group_losses.sum(0) / group_sizes.sum(), bounds])  # the mean, lower and upper bound
    if len(group_sizes) == 1:  # a single group gives no interval
        losses[1:] = np.nan
    score, lower, upper = 1 - losses[[0, 2, 1]] if best.classes else np.sqrt(losses)
    board = {
        "target": best.target,
        "model": names,
        "rank": np.arange(len(names)) + 1,
        "metric": "accuracy" if best.classes else "rmse",
        "score": score,
        "lower": lower,
        "upper": upper,
    }
    p, q = _pairwise_tests(group_losses, seed)
    vs_baseline = [compare_with_baseline(models[name], groups) for name in names]
    for other, label in ((names[0], "best"), (reference, reference)):
        if other in names:
            other_rank = names.index(other)
            board[f"p_vs_{label}"] = p[:, other_rank]
            board[f"q_vs_{label}"] = q[:, other_rank]
            board[f"vs_{label}"] = [
                _pair_verdict(rank, other_rank, q[rank, other_rank], vs_baseline)
                for rank in range(len(names))
            ]
    return pd.DataFrame(board | {"vs_guess": vs_baseline})


def _pairwise_tests(group_losses: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Test each pair of models by a sign-flip test on ``group_losses`` (groups, models).

    Returns:
        The p values and the Benjamini-Hochberg q values, each (models, models) with NaN on the diagonal.
    """
    count = group_losses.shape[1]
    p, q = np.full((2, count, count), np.nan)
    if count > 1:
        left, right = np.triu_indices(count, 1)
        p_values = sign_flip_test(group_losses[:, left] - group_losses[:, right], draws=20_000, seed=seed)
        p[left, right] = p[right, left] = p_values
        q[left, right] = q[right, left] = benjamini_hochberg(p_values)
    return p, q


def _pair_verdict(rank: int, other_rank: int, q: float, vs_baseline: Sequence[str]) -> str:
    """Say in words how the model at ``rank`` compares with the model at ``other_rank``. Rank 0 is the best.

    A model that does not beat the baseline cannot be a winner: if the target is pure noise, the model that stays
    nearest to the mean has the least error. ``vs_baseline`` holds each model's verdict against the baseline.
    """
    if rank == other_rank:
        return ""
    if q > SIGNIFICANCE_LEVEL:
        return "within noise"
    if vs_baseline[min(rank, other_rank)] != "better":
        return "no winner"
    return "better" if rank < other_rank else "worse"


BUNDLES = (
    40  # a sweep sums each fit's errors over this many sets of whole groups, to keep its saved fits small
)
_TIE = 0.01  # a setting whose loss is less than 1% above the best loss is never called worse
# Folds share training rows, so a difference between settings varies more than the variation between groups suggests.
# Its variance is multiplied by this factor. Without it, benchmarks/studies/sweep_ties.py calls 10% of true ties worse.
_VARIANCE_INFLATION = 2


def bundled_losses(samples: Samples, predicted: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Sum the errors of one fit within bundles. A bundle is a set of whole groups, and is the same in every fit.

    Args:
        samples: The target values and the groups of all rows.
        predicted: (rows, outputs) the fit's predictions.
        scored: (rows,) a mask of the rows whose errors are summed.

    Returns:
        (2, bundles). The first row holds the squared errors, divided by each target's total sum of squares and
        summed over the targets. The second holds the misclassified rows, as a share of all labelled rows.
    """
    scored = scored & samples.known
    y = samples.y[scored]
    predicted = predicted[scored]
    total_squares = np.nansum(np.square(samples.y - np.nanmean(samples.y, 0)), 0)
    misclassified = np.zeros(len(y))
    if samples.task.classes:
        total_squares[:] = total_squares.sum()
        misclassified = (y.argmax(1) != predicted.argmax(1)) / samples.known.sum()
    with np.errstate(over="ignore", invalid="ignore"):
        target_weights = 1 / np.where(total_squares > 0, total_squares, np.inf)
        squared_errors = np.where(np.isnan(y), 0, np.square(predicted - y)) @ target_weights
    bundles = samples.groups[scored] % BUNDLES
    return np.array([np.bincount(bundles, loss, BUNDLES) for loss in (squared_errors, misclassified)], float)


def compare_with_best(losses: np.ndarray, best: int) -> pd.DataFrame:
    """Test which settings of a sweep are significantly worse than the best setting.

    The test is a paired t test. Each unit's difference is divided by the sum of its two losses, so that one unit
    with huge errors cannot hide a real difference. The best setting is not known in advance, so p refers to the
    largest t over all settings under random signs (Westfall and Young's max-T).

    Args:
        losses: (units, settings) the loss of each setting in each independent unit, such as a bundle of groups.
        best: The column of the best setting.

    Returns:
        A row per setting, with ``vs_best`` (``"worse"`` or ``"within noise"``) and ``p_vs_best``. The best
        setting's row is empty.
    """
    losses = losses[losses.any(1)]
    sums = losses + losses[:, [best]]
    differences = np.divide(losses - losses[:, [best]], sums, np.zeros_like(sums), where=sums > 0)
    differences /= np.linalg.norm(differences, axis=0).clip(1e-300)

    def t_statistic(totals: np.ndarray) -> np.ndarray:
        """Return t, up to a constant factor, from the totals of columns whose squares sum to 1."""
        return totals / np.sqrt((len(differences) - totals**2).clip(1e-9))

    signs = np.random.default_rng(0).choice([-1.0, 1.0], (2000, len(differences)))
    largest_totals = np.concatenate([(chunk @ differences).max(1) for chunk in np.array_split(signs, 10)])
    null_t = np.sort(t_statistic(largest_totals))
    observed_t = t_statistic(differences.sum(0)) / _VARIANCE_INFLATION**0.5
    p = (1 + len(null_t) - np.searchsorted(null_t, observed_t)) / (1 + len(null_t))
    is_worse = (p <= SIGNIFICANCE_LEVEL) & (losses.sum(0) > (1 + _TIE) * losses[:, best].sum())
    table = pd.DataFrame({"vs_best": np.where(is_worse, "worse", "within noise"), "p_vs_best": p})
    table.iloc[best] = "", np.nan
    return table


@dataclass(frozen=True)
class RankComparison:
    """The mean ranks of models over several tables, and the tests of their differences.

    A statistic is NaN if there are too few tables or models to compute it.
    """

    tables: int  # the number of tables
    mean_ranks: pd.Series  # by model; 1 is best
    friedman: float  # the chi-squared statistic of the Friedman test
    p: float  # of the Friedman test, whose null hypothesis is that all models rank alike
    critical_difference: float  # the smallest significant difference between two mean ranks (Nemenyi test)
    p_vs_reference: pd.Series  # by model, from Wilcoxon's signed-rank test against the reference model
    q_vs_reference: pd.Series  # those p values, adjusted for the false discovery rate


def compare_across_tables(errors: pd.DataFrame, reference: str | None) -> RankComparison:
    """Rank models over several tables, and test the ranks (Friedman, Nemenyi and Wilcoxon tests).

    The targets of one table share their spectra and are not independent. So each table counts once, and within it the
    models are ranked by their mean rank over its targets.

    Args:
        errors: A row per (table, target) and a column per model, with no missing values.
        reference: The model that each other model is tested against, if any.
    """
    ranks = errors.rank(axis=1).groupby(level=0).mean().round(12).rank(axis=1)
    tables, models = ranks.shape
    friedman = p = critical_difference = np.nan
    if tables > 1 and models > 1:
        total_squares = ((ranks - (models + 1) / 2) ** 2).to_numpy().sum()  # smaller where ranks are tied
        between_models = ((ranks.sum() - tables * (models + 1) / 2) ** 2).sum()
        friedman = (models - 1) * between_models / total_squares if total_squares else 0.0
        p = stats.chi2.sf(friedman, models - 1)
        critical_difference = stats.studentized_range.ppf(1 - SIGNIFICANCE_LEVEL, models, np.inf)
        critical_difference *= np.sqrt(models * (models + 1) / (12 * tables))
    p_vs_reference = pd.Series(np.nan, errors.columns)
    if tables > 1 and reference in errors:
        for model in errors.columns.drop(reference):
            # This orders the tables as the log of the errors' ratio would, and is also defined where an error is 0.
            relative = (errors[model] - errors[reference]) / (errors[model] + errors[reference])
            by_table = relative.fillna(0).groupby(level=0).mean()
            p_vs_reference[model] = stats.wilcoxon(by_table[by_table != 0]).pvalue if by_table.any() else 1.0
    return RankComparison(
        tables=tables,
        mean_ranks=ranks.mean(),
        friedman=float(friedman),
        p=float(p),
        critical_difference=float(critical_difference),
        p_vs_reference=p_vs_reference,
        q_vs_reference=pd.Series(benjamini_hochberg(p_vs_reference.to_numpy()), p_vs_reference.index),
    )
