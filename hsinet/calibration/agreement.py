"""How predictions agree with the lab: tests of bias, slope and scatter as in ISO 12099, and the intervals' coverage."""

import numpy as np
import pandas as pd
from scipy.special import fdtrc, stdtr

from hsinet.evaluation.conformal import LEVELS, margins
from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.splits import deal


def effective_rows(held: HeldOut, groups: np.ndarray) -> float:
    """How many independent rows the entries are worth, where those of a group err alike. ``groups`` is (samples,)."""
    codes = pd.factorize(groups[held.rows])[0]
    count, rows = codes.max() + 1, len(np.unique(held.rows))
    errors = held.loss if held.classes else held.predicted - held.observed
    errors = errors - errors.mean()
    between = np.square(np.bincount(codes, errors)).sum() * count / max(count - 1, 1)
    if count == 1 or not between:
        return float(count if count == 1 else rows)
    return float(np.clip(len(errors) * np.square(errors).sum() / between, count, rows))


def line_tests(held: HeldOut, groups: np.ndarray) -> dict[str, float]:
    """Two-sided p of t tests that the bias is 0, and that the slope of observed on predicted is 1."""
    count, errors = effective_rows(held, groups), held.predicted - held.observed
    spread = held.predicted - held.predicted.mean()
    with np.errstate(all="ignore"):
        t_bias = errors.mean() / errors.std() * np.sqrt(count - 1)
        # The slope is 1 just where the errors do not go with the predictions.
        r = np.mean(spread * (errors - errors.mean())) / (spread.std() * errors.std())
        t_slope = r * np.sqrt((count - 2) / max(1 - r**2, 1e-300))
    return {
        "bias_p": float(2 * stdtr(count - 1, -abs(t_bias))),
        "slope_p": float(2 * stdtr(count - 2, -abs(t_slope))),
    }


def scatter_test(sep: float, rows: float, expected: float, expected_rows: int) -> float:
    """One-sided p of the F test that the SEP is no greater than the error that the calibration expects."""
    return float(fdtrc(rows - 1, expected_rows, (sep / max(expected, 1e-150)) ** 2))


def expected_error(half_widths: np.ndarray) -> tuple[float, int]:
    """The held-out RMSE behind a model's intervals, and the number of residuals that it rests on.

    The half-widths at all ``LEVELS`` are the sorted residuals themselves or, beyond a thousand, an even sample.
    """
    residuals = np.unique(half_widths)
    return float(np.sqrt(np.mean(residuals**2))), len(residuals)


def crossed_coverage(held: HeldOut, groups: np.ndarray, level: float = 0.9) -> float:
    """The share of held-out entries inside intervals that were made from the other groups' residuals."""
    errors, groups = held.predicted - held.observed, groups[held.rows]
    if len(np.unique(groups)) < 2:
        return np.nan
    parts, covered = deal(groups, 5, seed=0), 0
    for part in np.unique(parts):
        rest = parts != part
        half_width = np.interp(level, LEVELS, margins(errors[rest], groups[rest], held.rows[rest]))
        covered += int(np.count_nonzero(np.abs(errors[~rest]) <= half_width))
    return covered / len(errors)


def held_out_figures(held: HeldOut, groups: np.ndarray) -> dict[str, float]:
    """The scores of a cross-validation with, for numbers, the tests and the coverage that ``validate`` gives."""
    if held.classes:
        return held.scores()
    return held.scores() | line_tests(held, groups) | {"coverage": crossed_coverage(held, groups)}
