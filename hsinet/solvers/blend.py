"""What held-out rows decide after a fit: the weights of a blend, and the calibration of class probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.arrays import gram, inverse_sd
from hsinet.solvers.ridge import dual_path, squared_errors

_SHARPNESS = 0.6
_LEEWAY = 3.0  # held-out RMSEs by which a candidate may stray from the others
_SPREAD = 6.0  # groups' worth of a penalty on stacking weights
_FAR = 3.0  # median misses, or about two SDs
_SLIGHT = 0.01  # a lighter stacking weight is not worth the time to predict
_PENALTY = 0.1  # a normal prior with an SD of about 3 on every term but the common factor
_ABSENT = -1e4
_CLEAR = 0.025  # the one-sided p at which a gain counts


def exponential_weights(residuals: Tensor, pooled: bool) -> Tensor:
    """Weights (..., candidates, outputs) that fall as a power of the errors of (..., candidates, rows, outputs).

    The log of a mean squared error is uncertain by about 1/√rows, so candidates within that of the best share the
    weight, and more rows make the choice sharper (Leung and Barron 2006, IEEE Trans. Inf. Theory 52: 3396-3410).
    """
    errors = squared_errors(residuals, pooled).clamp(min=1e-300)
    return (errors.log() * (-_SHARPNESS * residuals.shape[-2] ** 0.5)).softmax(-2)


def stacking_weights(residuals: Tensor, groups: int) -> Tensor:
    """The weights (candidates,), none negative and summing to 1, under which (candidates, rows, outputs) are least.

    Unlike :func:`exponential_weights`, they favour candidates whose errors cancel (Breiman 1996, Machine Learning
    24: 49-64). A penalty on their squares spreads them, and fades with the count of ``groups`` among the rows. Rows
    that most candidates miss by far count less, as in Huber's loss. Without errors to go by, the first takes all.
    """
    from scipy.optimize import nnls  # slow to import, and predicting does not need it

    errors, weights = residuals.cpu().numpy(), np.eye(len(residuals))[0]
    usable = np.isfinite(errors).all((1, 2)) & errors.any((1, 2))
    if usable[0]:
        errors = errors[usable]
        misses = np.median(np.linalg.norm(errors, axis=2), 0)
        errors = errors / np.maximum(misses, _FAR * np.median(misses[misses > 0]))[:, None] ** 0.5
        products = np.tensordot(errors, errors, ((1, 2), (1, 2)))
        lengths = products.diagonal() ** 0.5
        root = np.linalg.cholesky(
            products / np.outer(lengths, lengths) + _SPREAD / groups * np.eye(len(errors))
        )
        # The least w'Cw with a given sum is, up to a factor, the least w'Cw - 2 sum(w).
        found = nnls(root.T, np.linalg.solve(root, lengths.min() / lengths))[0] / lengths
        weights[usable] = found * (found >= _SLIGHT * found.sum())
    return residuals.new_tensor(weights / weights.sum())


def is_clear_gain(y: Tensor, before: Tensor, after: Tensor, groups: np.ndarray, classes: bool) -> bool:
    """Whether the held-out predictions ``after`` beat those ``before`` by more than chance. All are (rows, outputs).

    It is a paired t-test over the ``groups`` (rows,), of absolute errors or of wrong classes. Squared errors would
    leave the decision to a few rows.
    """
    from scipy.special import stdtrit  # slow to import, and predicting does not need it

    def losses(predicted: Tensor) -> Tensor:
        return (predicted.argmax(1) != y.argmax(1)).to(y.dtype) if classes else (predicted - y).abs().sum(1)

    gains = np.bincount(groups, (losses(before) - losses(after)).cpu().numpy())
    if len(gains) < 2:
        return False
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    return bool(gains.mean() > stdtrit(len(gains) - 1, 1 - _CLEAR) * standard_error)


class LinearFit(NamedTuple):
    """A linear model, and its errors on inner folds."""

    weights: Tensor  # (features, outputs)
    offset: Tensor  # (outputs,)
    residuals: Tensor  # (rows, outputs)


def ridge_on_views(views: Sequence[Tensor], y: Tensor, sizes: Sequence[int]) -> LinearFit:
    """Ridge regressions on each autoscaled view (rows, width) at many strengths, blended into one linear model.

    The rows of ``y`` (rows, outputs) have no gaps, and come sorted into inner folds of these ``sizes``. The weights are
    for the views side by side, as they are given.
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


def leeway_of(residuals: Tensor, shares: Tensor) -> Tensor:
    """The ``leeway`` (outputs,) for :func:`consensus`, from held-out residuals (candidates, rows, outputs)."""
    return _LEEWAY * (residuals * shares[:, None]).sum(0).square().mean(0).sqrt()


def consensus(predictions: Tensor, shares: Tensor, leeway: Tensor) -> Tensor:
    """The weighted mean of (candidates, rows, outputs), each first brought within ``leeway`` of their median.

    A spike in one spectrum can throw a derivative's prediction arbitrarily far, and so would a plain mean.
    """
    shares = shares[:, None].expand_as(predictions)
    order = predictions.detach().argsort(dim=0, stable=True)
    below = (shares.gather(0, order).cumsum(0) < 0.5).sum(0, keepdim=True)
    middle = order.gather(0, below.clamp(max=len(order) - 1))
    candidates = torch.arange(len(order), device=order.device)[:, None, None]
    # Unlike gather, this is repeatable in its gradient.
    median = torch.where(candidates == middle, predictions, 0).sum(0)
    return (predictions.clamp(median - leeway, median + leeway) * shares).sum(0)


def calibrate(scores: Tensor, y: Tensor) -> Tensor:
    """Fit a multinomial logistic regression of one-hot ``y`` on held-out ``scores``, both (rows, classes).

    The map is a common factor on the scores, plus a full matrix and offsets that are shrunk towards zero (after
    Kull et al. 2019, NeurIPS 32). The matrix lets a class that lies between two others win, which least squares on
    indicators hardly ever allows.

    Returns:
        (classes + 1, classes): the matrix, then the offsets. A class without rows gets a probability of zero.
    """
    from scipy.optimize import minimize  # slow to import, and predicting does not need it

    present = y.sum(0) > 0
    given, truth = scores[:, present].cpu().numpy(), _softened(y[:, present], len(y)).cpu().numpy()
    rows, classes = truth.shape
    design, identity = np.c_[given, np.ones(rows)], np.eye(classes + 1, classes)

    def loss(terms: np.ndarray) -> tuple[float, np.ndarray]:
        free = terms[1:].reshape(identity.shape)
        logits = design @ (terms[0] * identity + free)
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        slope = design.T @ (np.exp(logits) - truth)
        total = _PENALTY / 2 * np.square(free).sum() - (truth * logits).sum()
        return total, np.r_[np.trace(slope), (slope + _PENALTY * free).ravel()]

    bounds = [(0, 200)] + [(None, None)] * identity.size
    start = np.r_[4.0, np.zeros(identity.size)]
    terms = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-14}).x
    fitted, kept = np.zeros((y.shape[1] + 1, y.shape[1])), present.cpu().numpy()
    fitted[-1] = _ABSENT
    fitted[np.ix_(np.r_[kept, True], kept)] = terms[0] * identity + terms[1:].reshape(identity.shape)
    return scores.new_tensor(fitted)


def probabilities(scores: Tensor, calibration: Tensor) -> Tensor:
    """Apply what :func:`calibrate` gave to scores (rows, classes)."""
    return torch.addmm(calibration[-1], scores, calibration[:-1]).softmax(1)


def common_factor(scores: Tensor, y: Tensor, train: Tensor) -> Tensor:
    """Temperature scaling: each member's factor on its scores (members, rows, classes), from a grid.

    This is the first term of :func:`calibrate` alone, and so keeps the order of the classes.
    """
    truth = torch.where(train[..., None], _softened(y, train.sum(1)[:, None, None]), 0)
    factors = torch.logspace(-1, 2, 31, dtype=y.dtype, device=y.device)
    losses = [-(truth * (scores * factor).log_softmax(-1)).sum((1, 2)) for factor in factors]
    return factors[torch.stack(losses).argmin(0)]


def _softened(y: Tensor, rows: Tensor | int) -> Tensor:
    """The targets of Platt (1999), by which n rows without an error make a model only about n : 1 sure."""
    return (y * rows + 1 / y.shape[1]) / (rows + 1)
