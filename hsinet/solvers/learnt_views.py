"""The views that ``effort=high`` adds to ``auto``: Gaussian processes that learn their own metric.

Gaussian processes that learn what to look at: how much each band counts, or which directions do.

Features come centred, with a mean squared length of 1, and targets centred. Noise is relative to the kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.arrays import gram, principal_components, standardised
from hsinet.preprocessing.views import Treatment, View
from hsinet.solvers.ridge import landmark_basis, ridge_solve, squared_distances
from hsinet.solvers.view_ridge import GroupShare

#: Multiplies (rows, columns) by the inverse root of the errors' correlation.
Damp = Callable[[Tensor], Tensor]

_STEPS = 20
_FIRST_STEP, _LONGEST_STEP = 0.4, 1.0  # on a logarithmic scale
_FIRST_NOISE, _LEAST_NOISE = 1e-3, 1e-10
_REACH = 0.3  # the features' mean squared length, as a Matérn kernel first sees them
_ROUNDS = 2
_TINY = 1e-300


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
    logs = x.new_tensor([_FIRST_NOISE, _REACH if curved else 1, *[1] * knots]).log()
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


_MOST_ROWS = (
    10  # times the metric's rows: what a view learns from on a tall table, so that its cost is bounded
)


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
            if not len(rest.x):  # a lone row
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
