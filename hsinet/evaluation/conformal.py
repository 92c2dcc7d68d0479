"""Conformal prediction intervals, computed from the residuals of held-out groups."""

import numpy as np

#: The coverage probabilities at which a model stores the half-widths of its prediction intervals.
COVERAGE_LEVELS = np.linspace(0, 1, 1001)


def conformal_half_widths(residuals: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the half-width of the prediction interval at each coverage probability in ``COVERAGE_LEVELS``.

    Split conformal prediction takes the level · (n + 1) / n quantile of n exchangeable absolute residuals. Rows of one
    group are correlated, so n is here the effective sample size: the number of rows divided by the design effect of the
    residuals' ranks.

    Args:
        residuals: (entries,) held-out residuals, with an entry for each time that a row was held out.
        groups: (entries,) the group code of each entry.
        rows: (entries,) the row of each entry.
    """
    absolute = np.abs(residuals)
    ranks = np.searchsorted(np.sort(absolute), absolute).astype(float)
    ranks -= ranks.mean()
    group_count = len(np.unique(groups))
    between_groups = np.square(np.bincount(groups, ranks)).sum() * group_count / max(group_count - 1, 1)
    effective_size = len(absolute) * np.square(ranks).sum() / max(between_groups, 1e-9)
    effective_size = np.clip(effective_size, group_count, len(np.unique(rows)))
    return np.quantile(
        absolute, np.minimum(COVERAGE_LEVELS * (1 + 1 / effective_size), 1), method="inverted_cdf"
    )
