"""Weigh candidates by their held-out errors, and blend their predictions."""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from hsinet.solvers.ridge import squared_errors

_SHARPNESS = 0.6
_LEEWAY = 3.0  # held-out RMSEs by which a candidate may stray from the others
_SPREAD = 6.0  # groups' worth of a penalty on stacking weights
_FAR = 3.0  # median misses, or about two SDs
_SLIGHT = 0.01  # a lighter stacking weight is not worth the time to predict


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
