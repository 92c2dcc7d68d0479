"""Compare models over several tables, with whole tables as the independent units (Demšar 2006)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from hsinet.evaluation.comparison import LEVEL
from hsinet.evaluation.resampling import benjamini_hochberg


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
