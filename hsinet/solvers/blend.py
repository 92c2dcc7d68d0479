"""Fits that use held-out predictions: the weights with which models are blended, and class probability calibration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.arrays import gram, inverse_sd
from hsinet.solvers.ridge import dual_path, squared_errors

_SHARPNESS = 0.6  # a candidate's weight is its squared error to the power of -_SHARPNESS * √rows
_MAX_DEVIATION = (
    3.0  # in held-out RMSEs: how far a candidate's prediction may lie from the candidates' median
)
_STACKING_PENALTY = 6.0  # divided by the number of groups, it is the ridge penalty on stacking weights
_OUTLIER_RESIDUAL = 3.0  # in median absolute residuals (about two SDs): rows beyond this count less
_MIN_STACKING_WEIGHT = 0.01  # a candidate with less weight is not worth the time to predict with it
_CALIBRATION_PENALTY = 0.1  # a normal prior with an SD of about 3 on every term but the common factor
_ABSENT_CLASS_LOGIT = -1e4  # gives a probability of exactly zero
_SIGNIFICANCE_LEVEL = 0.025  # one-sided


def exponential_weights(residuals: Tensor, pooled: bool) -> Tensor:
    """Return blending weights for candidate models, which fall as a power of their squared error and sum to 1.

    The log of a mean squared error is uncertain by about 1/√rows, so candidates that are this close to the best get
    similar weights, and more rows make the choice sharper (Leung and Barron 2006, IEEE Trans. Inf. Theory 52:
    3396-3410).

    Args:
        residuals: (..., candidates, rows, outputs) on held-out rows.
        pooled: Whether all outputs get the same weights, as the classes of one target do.

    Returns:
        (..., candidates, outputs).
    """
    errors = squared_errors(residuals, pooled).clamp(min=1e-300)
    return (errors.log() * (-_SHARPNESS * residuals.shape[-2] ** 0.5)).softmax(-2)


def stacking_weights(residuals: Tensor, groups: int) -> Tensor:
    """Return the non-negative weights (candidates,), summing to 1, whose blend has the least squared error.

    Unlike :func:`exponential_weights`, stacking favours candidates whose errors cancel (Breiman 1996, Machine Learning
    24: 49-64). Rows that most candidates predict very badly get less weight, as in Huber's loss. If the first
    candidate's residuals are all zero or not all finite, it gets all the weight.

    Args:
        residuals: (candidates, rows, outputs) on held-out rows.
        groups: The number of groups among the rows. With fewer groups, a ridge penalty makes the weights more even.
    """
    from scipy.optimize import nnls  # slow to import, and predicting does not need it

    errors = residuals.cpu().numpy()
    weights = np.eye(len(residuals))[0]
    usable = np.isfinite(errors).all((1, 2)) & errors.any((1, 2))
    if usable[0]:
        errors = errors[usable]
        row_errors = np.median(np.linalg.norm(errors, axis=2), 0)
        errors = (
            errors
            / np.maximum(row_errors, _OUTLIER_RESIDUAL * np.median(row_errors[row_errors > 0]))[:, None]
            ** 0.5
        )
        products = np.tensordot(errors, errors, ((1, 2), (1, 2)))
        norms = products.diagonal() ** 0.5
        cholesky = np.linalg.cholesky(
            products / np.outer(norms, norms) + _STACKING_PENALTY / groups * np.eye(len(errors))
        )
        # The least w'Cw with a given sum is, up to a factor, the least w'Cw - 2 sum(w).
        unscaled = nnls(cholesky.T, np.linalg.solve(cholesky, norms.min() / norms))[0] / norms
        weights[usable] = unscaled * (unscaled >= _MIN_STACKING_WEIGHT * unscaled.sum())
    return residuals.new_tensor(weights / weights.sum())


def is_significant_gain(y: Tensor, before: Tensor, after: Tensor, groups: np.ndarray, classes: bool) -> bool:
    """Return whether the held-out predictions ``after`` are significantly closer to ``y`` than ``before``.

    All three are (rows, outputs). The test is a one-sided paired t-test over the ``groups`` (rows,). It compares
    absolute errors or, for ``classes``, misclassifications. With squared errors, a few rows would decide the result.
    """
    from scipy.special import stdtrit  # slow to import, and predicting does not need it

    def losses(predicted: Tensor) -> Tensor:
        return (predicted.argmax(1) != y.argmax(1)).to(y.dtype) if classes else (predicted - y).abs().sum(1)

    gains = np.bincount(groups, (losses(before) - losses(after)).cpu().numpy())
    if len(gains) < 2:
        return False
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    return bool(gains.mean() > stdtrit(len(gains) - 1, 1 - _SIGNIFICANCE_LEVEL) * standard_error)


class LinearFit(NamedTuple):
    """A fitted linear model, with its held-out residuals from the inner folds."""

    weights: Tensor  # (features, outputs)
    offset: Tensor  # (outputs,)
    residuals: Tensor  # (rows, outputs)


def ridge_on_views(views: Sequence[Tensor], y: Tensor, sizes: Sequence[int]) -> LinearFit:
    """Fit ridge regressions to each pretreatment (view) at many penalties, and average them into one linear model.

    Args:
        views: Versions of the spectra with different pretreatments, each (rows, width). They are autoscaled here.
        y: (rows, outputs) without missing values. The rows are sorted by inner fold.
        sizes: The number of rows in each inner fold.

    Returns:
        The blend. Its weights apply to the unscaled views, concatenated along the columns.
    """
    means = [view.mean(0) for view in views]
    gains = [inverse_sd(view.var(0)) / view.shape[1] ** 0.5 for view in views]
    scaled = [(view - mean) * gain for view, mean, gain in zip(views, means, gains, strict=True)]
    kernels = torch.stack([gram(view) for view in scaled]) + 1  # so that each inner fit has an intercept
    strengths = len(y) * torch.logspace(-8, 1, 13, dtype=y.dtype, device=y.device)
    path = dual_path(kernels, (y - y.mean(0)).expand(len(views), -1, -1), sizes, strengths)

    by_strength = exponential_weights(path.residuals, False)[:, :, None]
    residuals = (path.residuals.nan_to_num(0, 0, 0) * by_strength).sum(1)
    by_view = exponential_weights(residuals, False)[:, None]
    duals = (path.weights * by_strength).sum(1) * by_view
    weights = torch.cat(
        [gain[:, None] * (view.T @ dual) for view, gain, dual in zip(scaled, gains, duals, strict=True)]
    )
    return LinearFit(weights, y.mean(0) - torch.cat(means) @ weights, (residuals * by_view).sum(0))


def deviation_limit(residuals: Tensor, shares: Tensor) -> Tensor:
    """Return the limit (outputs,) on how far a blended model's prediction may lie from the median of all models.

    The limit is 3 held-out RMSEs of the blend, and :func:`robust_blend` applies it. ``residuals`` are held-out
    residuals (candidates, rows, outputs). ``shares`` are the weights (candidates, outputs).
    """
    return _MAX_DEVIATION * (residuals * shares[:, None]).sum(0).square().mean(0).sqrt()


def robust_blend(predictions: Tensor, shares: Tensor, leeway: Tensor) -> Tensor:
    """Return a robust weighted mean (rows, outputs) of candidate ``predictions`` (candidates, rows, outputs).

    Each prediction is first clipped to within ``leeway`` (outputs,) of the weighted median. Without that, a spike in
    one spectrum could move the prediction from a derivative, and so the mean, arbitrarily far. ``shares`` are the
    weights (candidates, outputs).
    """
    shares = shares[:, None].expand_as(predictions)
    order = predictions.detach().argsort(dim=0, stable=True)
    below = (shares.gather(0, order).cumsum(0) < 0.5).sum(0, keepdim=True)
    middle = order.gather(0, below.clamp(max=len(order) - 1))
    candidates = torch.arange(len(order), device=order.device)[:, None, None]
    # gather would be simpler, but its gradient is not repeatable on a GPU.
    median = torch.where(candidates == middle, predictions, 0).sum(0)
    return (predictions.clamp(median - leeway, median + leeway) * shares).sum(0)


def calibrate(scores: Tensor, y: Tensor) -> Tensor:
    """Fit the map from class scores to probabilities: a multinomial logistic regression on held-out scores.

    ``scores`` and the one-hot ``y`` are (rows, classes).

    The map is a common factor on the scores, plus a full matrix and offsets that are shrunk towards zero (after Kull et
    al. 2019, NeurIPS 32). With the matrix, a class that lies between two others can get the highest probability. Least
    squares on one-hot targets hardly ever predicts such a class.

    Returns:
        (classes + 1, classes): the matrix, then the offsets. A class without rows gets a probability of zero.
    """
    from scipy.optimize import minimize  # slow to import, and predicting does not need it

    present = y.sum(0) > 0
    present_scores = scores[:, present].cpu().numpy()
    labels = _smooth_labels(y[:, present], len(y)).cpu().numpy()
    rows, classes = labels.shape
    design = np.c_[present_scores, np.ones(rows)]
    identity = np.eye(classes + 1, classes)

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the penalised cross-entropy and its gradient. ``parameters[0]`` is the common factor."""
        penalised = parameters[1:].reshape(identity.shape)
        logits = design @ (parameters[0] * identity + penalised)
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        gradient = design.T @ (np.exp(logits) - labels)
        total = _CALIBRATION_PENALTY / 2 * np.square(penalised).sum() - (labels * logits).sum()
        return total, np.r_[np.trace(gradient), (gradient + _CALIBRATION_PENALTY * penalised).ravel()]

    # Only the common factor is bounded. It starts at 4, and the matrix and offsets start at 0.
    bounds = [(0, 200)] + [(None, None)] * identity.size
    start = np.r_[4.0, np.zeros(identity.size)]
    parameters = minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-14}
    ).x
    fitted = np.zeros((y.shape[1] + 1, y.shape[1]))
    kept = present.cpu().numpy()
    fitted[-1] = _ABSENT_CLASS_LOGIT
    fitted[np.ix_(np.r_[kept, True], kept)] = parameters[0] * identity + parameters[1:].reshape(
        identity.shape
    )
    return scores.new_tensor(fitted)


def calibrated_probabilities(scores: Tensor, calibration: Tensor) -> Tensor:
    """Turn class scores (rows, classes) into probabilities, using the ``calibration`` from :func:`calibrate`."""
    return torch.addmm(calibration[-1], scores, calibration[:-1]).softmax(1)


def fit_inverse_temperature(scores: Tensor, y: Tensor, train: Tensor) -> Tensor:
    """Return each fit's inverse temperature (fits,): the factor on its class scores before the softmax.

    The factor is the one on a grid that minimises the cross-entropy of ``scores`` (fits, rows, classes) against the
    one-hot ``y``, over the rows in ``train`` (fits, rows). This temperature scaling keeps the order of the classes.
    """
    labels = torch.where(train[..., None], _smooth_labels(y, train.sum(1)[:, None, None]), 0)
    factors = torch.logspace(-1, 2, 31, dtype=y.dtype, device=y.device)
    losses = [-(labels * (scores * factor).log_softmax(-1)).sum((1, 2)) for factor in factors]
    return factors[torch.stack(losses).argmin(0)]


def _smooth_labels(y: Tensor, rows: Tensor | int) -> Tensor:
    """Return one-hot labels smoothed as in Platt (1999), so that n rows without an error give odds of only n : 1."""
    return (y * rows + 1 / y.shape[1]) / (rows + 1)
