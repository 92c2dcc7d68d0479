"""Weigh candidates by their held-out errors, and blend their predictions."""

import torch
from torch import Tensor

from hsinet.solvers.ridge import squared_errors

_SHARPNESS = 0.6


def exponential_weights(residuals: Tensor, pooled: bool) -> Tensor:
    """Weights (..., candidates, outputs) that fall as a power of the errors of (..., candidates, rows, outputs).

    The log of a mean squared error is uncertain by about 1/√rows, so candidates within that of the best share the
    weight, and more rows make the choice sharper (Leung and Barron 2006, IEEE Trans. Inf. Theory 52: 3396-3410).
    """
    errors = squared_errors(residuals, pooled).clamp(min=1e-300)
    return (errors.log() * (-_SHARPNESS * residuals.shape[-2] ** 0.5)).softmax(-2)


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
