"""The views that ``effort=high`` adds to ``auto``: Gaussian processes that learn their own metric."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.pca import gram
from hsinet.numerics.scaling import standardised
from hsinet.preprocessing.views import Treatment, View
from hsinet.solvers.learnt_metric import Damp, band_relevance, directions, kernel_of, noisy_factor
from hsinet.solvers.ridge import landmark_basis, ridge_solve
from hsinet.solvers.view_ridge import GroupShare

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
