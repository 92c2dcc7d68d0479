"""Regression and classification scores, computed in float64. A score that is undefined is NaN."""

import numpy as np


def regression_scores(observed: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Return the regression scores of ``predicted`` against ``observed`` values (rows,), by name.

    Beside ``rmse``, ``r2``, ``mae``, ``pearson`` and ``spearman``, these are:

    - ``bias`` and ``sep``: the mean and the SD of predicted minus observed;
    - ``slope``: the slope of observed on predicted;
    - ``rpd`` and ``rpiq``: the observed values' SD, and their interquartile range, divided by the RMSE.

    No absolute tolerance is used, so R² is the same in any unit:

    >>> round(regression_scores(np.arange(1, 5) / 1000, np.arange(4, 0, -1) / 1000)["r2"], 9)
    -3.0
    """
    errors = predicted.astype(float) - observed
    mse = float(np.mean(errors**2))
    variance = float(observed.var()) if np.ptp(observed) else np.nan
    pearson = _correlation(observed, predicted)
    return {
        "rmse": mse**0.5,
        "r2": 1 - mse / variance,
        "mae": float(np.abs(errors).mean()),
        "bias": float(errors.mean()),
        "rpd": (variance * len(observed) / max(len(observed) - 1, 1) / mse) ** 0.5 if mse else np.nan,
        "rpiq": float(np.ptp(np.quantile(observed, [0.25, 0.75]))) / mse**0.5 if mse else np.nan,
        "sep": float(errors.std(ddof=1)) if len(observed) > 1 else np.nan,
        "slope": pearson * float(observed.std() / (predicted.std() or 1)),
        "pearson": pearson,
        "spearman": _correlation(_average_ranks(observed), _average_ranks(predicted)),
    }


def confusion_matrix(observed: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Return the confusion matrix (observed class, predicted class) of class codes (rows,)."""
    cells = observed.astype(np.int64) * classes + predicted.astype(np.int64)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def class_accuracies(matrix: np.ndarray) -> np.ndarray:
    """Return the recall of each class from a confusion matrix: the share of its rows that were predicted right."""
    with np.errstate(invalid="ignore"):
        return matrix.diagonal() / matrix.sum(1)


def classification_scores(matrix: np.ndarray) -> dict[str, float]:
    """Return the accuracy, Cohen's kappa, the macro F1 and the balanced accuracy of a confusion matrix.

    The macro F1 skips classes that were neither observed nor predicted. The balanced accuracy skips classes that were
    not observed.
    """
    observed = matrix.sum(1)
    predicted = matrix.sum(0)
    total = matrix.sum()
    accuracy = matrix.trace() / total
    chance = observed @ predicted / total**2
    present = observed + predicted > 0
    return {
        "accuracy": float(accuracy),
        "kappa": float((accuracy - chance) / (1 - chance)) if chance < 1 else np.nan,
        "macro_f1": float(np.mean(2 * matrix.diagonal()[present] / (observed + predicted)[present])),
        "balanced_accuracy": float(np.nanmean(class_accuracies(matrix))),
    }


def _average_ranks(values: np.ndarray) -> np.ndarray:
    """Return ranks from 1. Tied values get the mean of their ranks, and NaN stays NaN."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (np.cumsum(counts) - (counts - 1) / 2)[inverse])


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or NaN if either array is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else np.nan
