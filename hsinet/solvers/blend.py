"""Fit one view's kernel ridge at every strength, and weigh candidates by their held-out errors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.pca import gram
from hsinet.numerics.repeatable import group_sums
from hsinet.numerics.scaling import standardised
from hsinet.preprocessing.views import View
from hsinet.solvers.ridge import dual_path, landmark_basis, primal_path, squared_distances, squared_errors

STRENGTHS = tuple(10.0**power for power in range(-7, 4))  # on a kernel of unit variance
_SHARPNESS = 0.6
_INTERCEPT = 100.0  # a constant this large in the kernel is an intercept that is as good as free
_REACH = 1 / 6  # Matérn's squared argument, per squared distance in units of the total variance


class Rows(NamedTuple):
    """The rows of one fit, sorted by inner fold."""

    y: Tensor  # (rows, outputs), centred
    groups: Tensor  # (rows,) codes
    sizes: Sequence[int]  # of the folds
    support: Tensor  # the rows against which a Matérn kernel is taken
    pooled: bool  # whether the outputs are classes, and so are scored together


class ViewFit(NamedTuple):
    """A fitted view. It predicts ``offset`` plus ``weights`` times its features, or their kernel values."""

    mean: Tensor  # (features,)
    gain: Tensor  # (features,)
    weights: Tensor  # (features or support, outputs)
    offset: Tensor  # (outputs,)
    residuals: Tensor  # (rows, outputs), held out


def matern(x: Tensor, support: Tensor) -> Tensor:
    """Matérn 3/2 with a long reach, less its constant: near to a cubic spline, so its width needs no tuning."""
    distance = squared_distances(x, support)
    if x.requires_grad:
        distance = (distance * _REACH + 1e-30).sqrt()
        return (1 + distance) * (-distance).exp() - 1
    distance = distance.mul_(_REACH).sqrt_()
    return distance.neg().exp_().mul_(distance.add_(1)).sub_(1)


def exponential_weights(residuals: Tensor, pooled: bool) -> Tensor:
    """Weights (candidates, outputs) that fall as a power of the squared residuals (candidates, rows, outputs).

    The log of a mean squared error is uncertain by about 1/√rows, so candidates within that of the best share the
    weight, and more rows make the choice sharper (Leung and Barron 2006, IEEE Trans. Inf. Theory 52: 3396-3410).
    """
    errors = squared_errors(residuals, pooled).clamp(min=1e-300)
    return (errors.log() * -_SHARPNESS * residuals.shape[1] ** 0.5).softmax(0)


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


def fit_view(view: View, treated: Tensor, rows: Rows) -> ViewFit:
    """Fit the view to its treated spectra (rows, columns), blending over the ridge strengths."""
    x, mean, gain = standardised(view.columns(treated), view.scale)
    unit = (x.square().sum() / len(x)).clamp(min=1e-300).rsqrt()
    x, gain, strengths = x.mul_(unit), gain * unit, x.new_tensor(STRENGTHS)
    share = _GroupShare(rows.groups if view.grouped else None)
    y = share.damp(rows.y)
    tall = len(rows.support) < len(x)
    if view.curved and tall:
        kernel = matern(x, x[rows.support]).add_(1)
        basis = landmark_basis(kernel[rows.support])
        weights, residuals = primal_path(share.damp(kernel), y, rows.sizes, strengths * _REACH, basis)
        offset = weights.sum(1)
    elif not view.curved and (tall or (len(rows.sizes) + 1) * x.shape[1] ** 3 < len(x) ** 3):
        features = torch.nn.functional.pad(x, (0, 1), value=_INTERCEPT**0.5)
        weights, residuals = primal_path(share.damp(features), y, rows.sizes, strengths)
        weights, offset = weights[:, :-1], weights[:, -1] * _INTERCEPT**0.5
    else:
        kernel = (matern(x, x).div_(_REACH) if view.curved else gram(x)).add_(_INTERCEPT)
        duals, residuals = dual_path(share.damp(share.damp(kernel).T), y, rows.sizes, strengths)
        duals = share.damp(duals.transpose(0, 1)).transpose(0, 1)
        weights, offset = duals / _REACH if view.curved else x.T @ duals, duals.sum(1) * _INTERCEPT
    residuals = share.undo(residuals.transpose(0, 1)).transpose(0, 1)
    mix = exponential_weights(residuals, rows.pooled)
    return ViewFit(
        mean, gain, (weights * mix[:, None]).sum(0), (offset * mix).sum(0), (residuals * mix[:, None]).sum(0)
    )


class _GroupShare:
    """The whitening of generalised least squares, where a group's rows share half of their errors' variance."""

    def __init__(self, groups: Tensor | None) -> None:
        self.groups = groups if groups is not None and int(groups.max()) + 1 < len(groups) else None

    def damp(self, x: Tensor) -> Tensor:
        return self._scale_means(x, -0.5)

    def undo(self, x: Tensor) -> Tensor:
        return self._scale_means(x, 0.5)

    def _scale_means(self, x: Tensor, power: float) -> Tensor:
        """Multiply (rows, ...) by (I + ZZᵀ) to this power, where Z marks each row's group."""
        if self.groups is None:
            return x
        counts = self.groups.bincount().to(x.dtype).view(-1, *[1] * (x.ndim - 1))
        sums = group_sums(x, self.groups, len(counts))
        return sums.mul_(((1 + counts) ** power - 1) / counts).index_select(0, self.groups).add_(x)
