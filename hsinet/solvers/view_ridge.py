"""Fit the views of ``auto`` in batches: each is a kernel ridge regression, blended over its strengths."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.arrays import gram, standardised
from hsinet.numerics.execution import CACHE_FLOATS, batches, group_sums, side_by_side
from hsinet.preprocessing.views import FINE, Treatment, View
from hsinet.solvers.blend import exponential_weights
from hsinet.solvers.ridge import (
    CHOLESKY_COPIES,
    dual_path,
    landmark_basis,
    primal_path,
    squared_distances,
    times,
)

STRENGTHS = tuple(10.0**power for power in range(-7, 4))  # on a kernel of unit variance
_INTERCEPT = 100.0  # a constant this large in the kernel is an intercept that is as good as free
_REACH = 1 / 6  # Matérn's squared argument, per squared distance in units of the total variance
_CPU_VIEWS = 8  # of one batch on a CPU

Form = Literal["dual", "primal", "landmarks"]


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


def fit_views(views: Sequence[View], treated: Mapping[Treatment, Tensor], rows: Rows) -> list[ViewFit]:
    """Fit each view to its treatment of the spectra (rows, columns). Views of one form share their calls."""
    device, count = rows.y.device, len(rows.y)
    used = list(dict.fromkeys(view.treatment for view in views))
    # A row for each feature, so that a batch gathers its own in one call. The first is zero, to pad with.
    table = torch.cat([rows.y.new_zeros(1, count), *(treated[treatment].T for treatment in used)])
    starts = dict(zip(used, accumulate((treated[name].shape[1] for name in used), initial=1), strict=False))
    features, alike = [], dict[tuple[Form, bool, object], list[int]]()
    for number, view in enumerate(views):
        width = treated[view.treatment].shape[1]
        features.append(starts[view.treatment] + np.arange(width)[view.span(width)])
        form, shape = _form(view, len(features[-1]), rows), view.treatment == FINE
        # Padding costs a GPU next to nothing, and a CPU as much as real work.
        exactly = (shape, view.grouped, form == "primal" and len(features[-1]))
        alike.setdefault((form, view.curved, exactly if device.type == "cpu" else shape), []).append(number)

    jobs = []
    for (form, _, _), numbers in alike.items():
        numbers.sort(key=lambda number: -len(features[number]))
        width = len(features[numbers[0]])
        size = {"dual": count, "primal": width + 1, "landmarks": len(rows.support)}[form]
        floats = size**2 * (1 if form == "dual" else len(rows.sizes) + 1)
        view_bytes = 8 * (CHOLESKY_COPIES * len(STRENGTHS) * floats + 4 * count * (width + size))
        on_cpu = min(_CPU_VIEWS, CACHE_FLOATS // max(floats, count * size))
        runs = [numbers[run] for run in batches(len(numbers), view_bytes, device, on_cpu)]
        jobs += [(len(run) * floats * size, form, run) for run in runs]
    jobs.sort(key=lambda job: -job[0])  # the longest first, so that the threads end together

    def fit(job: tuple[int, Form, Sequence[int]]) -> list[tuple[int, ViewFit]]:
        _, form, numbers = job
        widths = [len(features[number]) for number in numbers]
        index = np.zeros((len(numbers), widths[0]), np.int64)
        for padded, number, width in zip(index, numbers, widths, strict=True):
            padded[:width] = features[number]
        x = torch.nn.functional.embedding(torch.as_tensor(index, device=device), table).mT
        fits = _fit_batch([views[number] for number in numbers], x, widths, form, rows)
        return list(zip(numbers, fits, strict=True))

    fitted = dict(chain.from_iterable(side_by_side(fit, jobs, device)))
    return [fitted[number] for number in range(len(views))]


def _form(view: View, width: int, rows: Rows) -> Form:
    count = len(rows.y)
    tall = len(rows.support) < count
    if view.curved:
        return "landmarks" if tall else "dual"
    narrow = (
        rows.y.device.type == "cpu" and (len(rows.sizes) + 1) * width**3 < count**3
    )  # a GPU wants one batch
    return "primal" if tall or narrow else "dual"


def _fit_batch(views: Sequence[View], x: Tensor, widths: list[int], form: Form, rows: Rows) -> list[ViewFit]:
    """``x`` is (views, rows, features), padded with zeros. The views are all curved, or all linear."""
    curved, strengths = views[0].curved, x.new_tensor(STRENGTHS)
    x, mean, gain = standardised(x, x.new_tensor([[view.scale] for view in views]))
    unit = (x.square().sum((1, 2), keepdim=True) / x.shape[1]).clamp(min=1e-300).rsqrt()
    x, gain = x.mul_(unit), gain * unit[:, 0]
    share = GroupShare(rows.groups, [view.grouped for view in views], x)
    y = share.damp(rows.y.expand(len(views), -1, -1))
    if form == "landmarks":
        kernel = matern(x, x[:, rows.support]).add_(1)
        basis = landmark_basis(kernel[:, rows.support])
        weights, residuals = primal_path(share.damp(kernel), y, rows.sizes, strengths * _REACH, basis)
        offset = weights.sum(2)
    elif form == "primal":
        features = torch.nn.functional.pad(x, (0, 1), value=_INTERCEPT**0.5)
        weights, residuals = primal_path(share.damp(features), y, rows.sizes, strengths)
        weights, offset = weights[:, :, :-1], weights[:, :, -1] * _INTERCEPT**0.5
    else:
        kernel = (matern(x, x).div_(_REACH) if curved else gram(x)).add_(_INTERCEPT)
        duals, residuals = dual_path(share.damp(share.damp(kernel).mT), y, rows.sizes, strengths)
        duals = share.damp(duals)
        weights, offset = duals / _REACH if curved else times(x.mT, duals), duals.sum(2) * _INTERCEPT
    residuals = share.undo(residuals)
    mix = exponential_weights(residuals, rows.pooled)
    offset = (offset * mix).sum(1)
    weights, residuals = (
        (path * mix[:, :, None]).sum(1) for path in (weights, residuals.nan_to_num(0, 0, 0))
    )
    by_view = weights.unbind() if curved else _unpadded(weights, widths)
    fields = _unpadded(mean, widths), _unpadded(gain, widths), by_view, offset.unbind(), residuals.unbind()
    return [ViewFit(*fit) for fit in zip(*fields, strict=True)]


def _unpadded(padded: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """The leading part of each of (views, features, ...)."""
    lengths = [length for width in widths for length in (width, padded.shape[1] - width)]
    return padded.flatten(0, 1).split(lengths)[::2]


class GroupShare:
    """The whitening of generalised least squares, where a group's rows share half of their errors' variance.

    It leaves the views that are not ``grouped`` as they are.
    """

    def __init__(self, groups: Tensor, grouped: list[bool], like: Tensor) -> None:
        self.groups, self.factors = groups, {}
        if any(grouped) and len(counts := groups.bincount().to(like.dtype)[:, None]) < len(groups):
            on = like.new_tensor(grouped) / counts
            self.factors = {power: ((1 + counts) ** power - 1) * on for power in (-0.5, 0.5)}

    def damp(self, x: Tensor) -> Tensor:
        return self._scale_means(x, -0.5)

    def undo(self, x: Tensor) -> Tensor:
        return self._scale_means(x, 0.5)

    def _scale_means(self, x: Tensor, power: float) -> Tensor:
        """Multiply (views, ..., rows, columns) by (I + ZZᵀ) to this power, where Z marks each row's group."""
        if not self.factors:
            return x
        factors = self.factors[power]
        sums = group_sums(x.movedim(-2, 0), self.groups, len(factors))
        sums.mul_(factors.view(*factors.shape, *[1] * (x.ndim - 2)))
        return sums.index_select(0, self.groups).movedim(0, -2).add_(x)
