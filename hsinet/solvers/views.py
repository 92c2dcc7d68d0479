"""Fit the views of ``auto``: kernel ridge regressions, each blended over its strengths.

``effort=high`` adds *learnt* views: Gaussian processes that learn how much each band counts, or which directions do.
Their features come centred, with a mean squared length of 1, and their targets centred. Noise is relative to the
kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.arrays import gram, principal_components, standardised
from hsinet.numerics.execution import CACHE_FLOATS, batches, group_sums, side_by_side
from hsinet.preprocessing.views import FINE, Treatment, View
from hsinet.solvers.blend import exponential_weights
from hsinet.solvers.ridge import (
    CHOLESKY_COPIES,
    dual_path,
    landmark_basis,
    primal_path,
    ridge_solve,
    squared_distances,
    times,
)

STRENGTHS = tuple(10.0**power for power in range(-7, 4))  # on a kernel of unit variance
_INTERCEPT = 100.0  # a constant this large in the kernel is an intercept that is as good as free
_REACH = 1 / 6  # Matérn's squared argument, per squared distance in units of the total variance
_CPU_VIEWS = 8  # of one batch on a CPU
Form = Literal["dual", "primal", "landmarks"]
#: Multiplies (rows, columns) by the inverse root of the errors' correlation.
Damp = Callable[[Tensor], Tensor]
_STEPS = 20
_FIRST_STEP, _LONGEST_STEP = 0.4, 1.0  # on a logarithmic scale
_FIRST_NOISE, _LEAST_NOISE = 1e-3, 1e-10
_FIRST_REACH = 0.3  # the features' mean squared length, as a Matérn kernel first sees them
_ROUNDS = 2
_TINY = 1e-300
_MOST_ROWS = (
    10  # times the metric's rows: what a view learns from on a tall table, so that its cost is bounded
)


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


class Metric(NamedTuple):
    """A kernel is to be taken of ``features * gain``, times ``axes`` if there are any."""

    gain: Tensor  # (features,)
    axes: Tensor  # (features, directions)
    noise: Tensor


def kernel_of(x: Tensor, support: Tensor, curved: bool) -> Tensor:
    """Matérn 3/2 or linear (rows, support), plus 1 for an intercept."""
    return _matern(x, support)[0] if curved else (x @ support.T).add_(1)


def band_relevance(x: Tensor, y: Tensor, damp: Damp, curved: bool, knots: int) -> Metric:
    """Weigh the bands so that the targets are most likely: automatic relevance determination (MacKay 1994).

    The weights are linear between ``knots`` evenly spaced bands, so whole ranges fade out or stand out. They, their
    common size and the noise take a fixed count of resilient steps (Riedmiller and Braun 1993) on a log scale.
    """
    knots = min(knots, x.shape[1])
    position = torch.linspace(0, knots - 1, x.shape[1], dtype=x.dtype, device=x.device)
    tents = (1 - (position[:, None] - torch.arange(knots, device=x.device)).abs()).clamp(min=0)
    logs = x.new_tensor([_FIRST_NOISE, _FIRST_REACH if curved else 1, *[1] * knots]).log()
    steps, last, y = torch.full_like(logs, _FIRST_STEP), torch.zeros_like(logs), damp(y)
    for _ in range(_STEPS):
        signs = likelihood_slopes(logs, x, y, damp, curved, tents).nan_to_num(0).sign()
        steps = (steps * torch.where(signs * last > 0, 1.3, torch.where(signs * last < 0, 0.5, 1))).clamp(
            max=_LONGEST_STEP
        )
        logs, last = logs + signs * steps, signs
    return Metric((tents @ (logs[1] + logs[2:]).exp()).sqrt(), x.new_zeros(x.shape[1], 0), logs[0].exp())


def likelihood_slopes(logs: Tensor, x: Tensor, y: Tensor, damp: Damp, curved: bool, tents: Tensor) -> Tensor:
    """The gradient of the log likelihood of damped targets, in units of half an output, with their variance profiled.

    ``logs`` are those of the noise, of the weights' common size, and of the weight at each knot.
    """
    noise, heights = logs[0].exp(), (logs[1] + logs[2:]).exp()
    z = x * (tents @ heights).sqrt()
    kernel, decay = _matern(z, z) if curved else (gram(z).add_(1), None)
    inverse = torch.cholesky_solve(_unit(kernel), noisy_factor(damp(damp(kernel).T), noise))
    duals = inverse @ y
    # Rasmussen and Williams (2006), equation 5.9: the slope is the sum of this times the kernel's own.
    pull = (duals @ duals.T).mul_(len(x) / (duals * y).sum().clamp(min=_TINY)).sub_(inverse)
    by_noise, pull = pull.diagonal().sum() * noise, damp(damp(pull).T)
    if decay is None:
        by_band = (x * (pull @ x)).sum(0)
    else:
        pull = pull * decay
        by_band = (x * (pull @ x)).sum(0) - pull.sum(1) @ x.square()
    by_knot = (by_band @ tents) * heights
    return torch.cat([by_noise[None], by_knot.sum()[None], by_knot])


def directions(x: Tensor, y: Tensor, damp: Damp, components: int, whitening: float, reach: float) -> Metric:
    """Stretch the principal components along the directions in which a Matérn fit changes most, and fit again.

    This is the recursive feature machine of Radhakrishnan et al. (2024), Science 383: 1461-1467, with the square
    root of the gradients' mean outer product as the metric. Each fit takes the likeliest noise of a grid.
    """
    axes, variances = principal_components(x, components)
    if not len(variances):
        return Metric(torch.ones_like(x[0]), x.new_zeros(x.shape[1], 1), x.new_ones(()))
    axes, y = axes * variances ** (-whitening / 2), damp(y)
    scores, stretch = x @ axes, _unit(axes.T)
    noises = torch.logspace(-8, 0, 17, dtype=x.dtype, device=x.device)
    for turn in range(_ROUNDS + 1):
        stretch = stretch * (reach / (scores @ stretch).square().sum(1).mean().clamp(min=_TINY)).sqrt()
        z = scores @ stretch
        kernel, decay = _matern(z, z)
        values, vectors = torch.linalg.eigh(damp(damp(kernel).T))
        inverses, along = (values.clamp(min=0) + noises[:, None]).reciprocal(), vectors.T @ y
        best = (len(x) * (inverses @ along.square().sum(1)).log() - inverses.log().sum(1)).argmin()
        if turn < _ROUNDS:
            duals = damp(vectors @ (inverses[best, :, None] * along))
            slopes = (decay @ (dual[:, None] * z) - (decay @ dual)[:, None] * z for dual in duals.T)
            outer = stretch @ torch.stack([gram(slope.T) for slope in slopes]).sum(0) @ stretch.T
            values, vectors = torch.linalg.eigh(outer / outer.diagonal().sum().clamp(min=_TINY))
            stretch = vectors * values.clamp(min=1e-12) ** 0.25
    return Metric(torch.ones_like(x[0]), axes @ stretch, noises[best])


def noisy_factor(kernel: Tensor, noise: Tensor) -> Tensor:
    """The Cholesky factor of a kernel plus noise, and plus enough to outweigh the kernel's rounding."""
    noisy = kernel + (noise + _LEAST_NOISE * kernel.diagonal().mean()) * _unit(kernel)
    return torch.linalg.cholesky_ex(noisy).L


def _matern(x: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel, and exp(-distance), which is -2 times its slope by the squared distance."""
    distance = (squared_distances(x, support) + 1e-30).sqrt()
    decay = (-distance).exp()
    return torch.addcmul(decay + 1, distance, decay), decay


def _unit(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)


class LearntView(NamedTuple):
    """A treatment, and what is learnt of it: its bands' weights at ``knots``, or directions among ``components``."""

    treatment: Treatment
    curved: bool = True
    knots: int = 0
    components: int = 0
    whitening: float = 0
    reach: float = 0.3

    def __str__(self) -> str:
        learnt = "band weights" if self.knots else f"directions among {self.components} components"
        return f"{View(self.treatment, 0, 1, scale=True, curved=self.curved)}, learnt {learnt}"


class LearntFit(NamedTuple):
    """A fitted view. It predicts ``offset`` plus ``weights`` times the kernel values of its :meth:`points`."""

    mean: Tensor  # (features,)
    gain: Tensor  # (features,)
    axes: Tensor  # (features, components), of which a view of band weights has none
    weights: Tensor  # (support, outputs)
    offset: Tensor  # (outputs,)

    def points(self, treated: Tensor) -> Tensor:
        scaled = (treated - self.mean) * self.gain
        return scaled @ self.axes if self.axes.shape[1] else scaled

    def predict(self, treated: Tensor, support: Tensor, curved: bool) -> Tensor:
        kernel = kernel_of(self.points(treated), self.points(support), curved)
        return torch.addmm(self.offset, kernel, self.weights)


class Problem(NamedTuple):
    """One view and its rows."""

    view: LearntView
    x: Tensor  # (rows, features), treated
    y: Tensor  # (rows, outputs)
    groups: np.ndarray  # (rows,) codes
    landmarks: Tensor | None  # treated spectra to take the kernel against, if not all of ``x``
    metric_rows: int  # the most from which the metric is learnt
    seed: int

    def held_out(self, folds: np.ndarray) -> Tensor:
        """Each fold's predictions by a fit that learnt its metric, too, without that fold. Rows come by fold."""
        predictions = []
        for fold in np.unique(folds):
            rest, held = self._rows(folds != fold), self._rows(folds == fold)
            if not len(rest.x):  # a single row
                return self.y
            support = rest.x if self.landmarks is None else self.landmarks
            predictions.append(rest.fit().predict(held.x, support, self.view.curved))
        return torch.cat(predictions)

    def fit(self) -> LearntFit:
        if len(self.x) > _MOST_ROWS * self.metric_rows:
            return self._sample(_MOST_ROWS * self.metric_rows).fit()
        view, offset = self.view, self.y.mean(0)
        x, mean, gain = standardised(self.x)
        unit = x.square().sum(1).mean().clamp(min=1e-300).rsqrt()
        scaled = self._replace(x=x.mul_(unit), y=self.y - offset)
        some = scaled._sample(self.metric_rows)
        if view.knots:
            metric = band_relevance(some.x, some.y, some._damp(), view.curved, view.knots)
        else:
            metric = directions(some.x, some.y, some._damp(), view.components, view.whitening, view.reach)
        axes = torch.nn.functional.pad(metric.axes, (0, view.components - metric.axes.shape[1]))
        fit = LearntFit(mean, gain * unit * metric.gain, axes, x[:0], offset)
        return fit._replace(weights=self._weights(fit, scaled.y, metric.noise))

    def _weights(self, fit: LearntFit, y: Tensor, noise: Tensor) -> Tensor:
        points, damp, curved = fit.points(self.x), self._damp(), self.view.curved
        if self.landmarks is None:
            factor = noisy_factor(damp(damp(kernel_of(points, points, curved)).T), noise)
            return damp(torch.cholesky_solve(damp(y), factor))
        support = fit.points(self.landmarks)
        basis = landmark_basis(kernel_of(support, support, curved))
        features = damp(kernel_of(points, support, curved) @ basis)
        return basis @ ridge_solve(gram(features.T), features.T @ damp(y), noise)

    def _sample(self, most: int) -> "Problem":
        return self._rows(np.random.default_rng([self.seed, most]).permutation(len(self.x)) < most)

    def _rows(self, mask: np.ndarray) -> "Problem":
        at = torch.as_tensor(np.flatnonzero(mask), device=self.x.device)
        return self._replace(x=self.x[at], y=self.y[at], groups=self.groups[mask])

    def _damp(self) -> Damp:
        codes = torch.as_tensor(np.unique(self.groups, return_inverse=True)[1], device=self.x.device)
        share = GroupShare(codes, [True], self.x)
        return lambda matrix: share.damp(matrix[None])[0]
