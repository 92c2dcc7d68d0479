"""Probability calibration: class scores become probabilities by the least log loss on held-out rows."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

_PENALTY = 0.1  # a normal prior with an SD of about 3 on every term but the common factor
_ABSENT = -1e4


def calibrate(scores: Tensor, y: Tensor) -> Tensor:
    """Fit a multinomial logistic regression of one-hot ``y`` on held-out ``scores``, both (rows, classes).

    The map is a common factor on the scores, plus a full matrix and offsets that are shrunk towards zero (after
    Kull et al. 2019, NeurIPS 32). The matrix lets a class that lies between two others win, which least squares on
    indicators hardly ever allows.

    Returns:
        (classes + 1, classes): the matrix, then the offsets. A class without rows gets a probability of zero.
    """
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
