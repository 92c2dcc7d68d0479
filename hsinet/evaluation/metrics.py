"""Scores of held-out predictions, in float64. A score that is undefined is NaN."""

import numpy as np
import torch
from scipy.stats import rankdata
from torchmetrics.functional import mean_absolute_error, mean_squared_error
from torchmetrics.functional.classification import multiclass_confusion_matrix


def regression_scores(observed: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Scores of (rows,) values. ``bias`` is predicted minus observed, and ``sep`` the SD of that difference.

    ``slope`` is that of observed on predicted. ``rpd`` is the SD over the RMSE, and ``rpiq`` the IQR over it.

    R² and the correlations are computed here: torchmetrics' have fixed tolerances, so depend on the trait's unit.

    >>> round(regression_scores(np.arange(1, 5) / 1000, np.arange(4, 0, -1) / 1000)["r2"], 9)
    -3.0
    """
    guess, truth = (torch.from_numpy(values.astype(float)) for values in (predicted, observed))
    mse = float(mean_squared_error(guess, truth))
    variance = float(observed.var()) if np.ptp(observed) else np.nan
    pearson = _correlation(observed, predicted)
    return {
        "rmse": mse**0.5,
        "r2": 1 - mse / variance,
        "mae": float(mean_absolute_error(guess, truth)),
        "bias": float(np.mean(predicted - observed)),
        "rpd": (variance * len(observed) / max(len(observed) - 1, 1) / mse) ** 0.5 if mse else np.nan,
        "rpiq": float(np.ptp(np.quantile(observed, [0.25, 0.75]))) / mse**0.5 if mse else np.nan,
        "sep": float(np.std(predicted - observed, ddof=1)) if len(observed) > 1 else np.nan,
        "slope": pearson * float(observed.std() / (predicted.std() or 1)),
        "pearson": pearson,
        "spearman": _correlation(rankdata(observed), rankdata(predicted)),
    }


def confusion(observed: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts (observed class, predicted class), from (rows,) codes."""
    guess, truth = (torch.from_numpy(values.astype(np.int64)) for values in (predicted, observed))
    return multiclass_confusion_matrix(guess, truth, classes, validate_args=False).numpy()


def class_accuracies(matrix: np.ndarray) -> np.ndarray:
    """The share of each observed class that was recognised."""
    with np.errstate(invalid="ignore"):
        return matrix.diagonal() / matrix.sum(1)


def classification_scores(matrix: np.ndarray) -> dict[str, float]:
    """Scores of a confusion matrix. Means over classes skip those that were neither observed nor predicted."""
    observed, predicted, total = matrix.sum(1), matrix.sum(0), matrix.sum()
    accuracy, chance = matrix.trace() / total, observed @ predicted / total**2
    present = observed + predicted > 0
    return {
        "accuracy": float(accuracy),
        "kappa": float((accuracy - chance) / (1 - chance)) if chance < 1 else np.nan,
        "macro_f1": float(np.mean(2 * matrix.diagonal()[present] / (observed + predicted)[present])),
        "balanced_accuracy": float(np.nanmean(class_accuracies(matrix))),
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else np.nan
