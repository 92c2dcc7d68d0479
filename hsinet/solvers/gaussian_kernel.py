"""Ridge regression on the kernel ``exp(-gamma * squared distance)``, and the search for its two settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.arrays import gram
from hsinet.numerics.execution import CACHE_FLOATS, batches, side_by_side
from hsinet.solvers.ridge import (
    CHOLESKY_COPIES,
    RidgePath,
    dual_path,
    landmark_basis,
    primal_path,
    ridge_solve,
    squared_errors,
)

SKETCHED_ROWS = 768  # a kernel of more is large
_SKETCH = 192  # landmarks, on which a large search begins
_TIED, _AGREED = 1.001, 1.02  # ratios of squared errors

Tried = tuple[Tensor, RidgePath]  # each setting's gamma, and its fit


@dataclass(frozen=True, eq=False)
class GaussianRidge:
    """The data of one fit. Its rows are sorted by inner fold."""

    distances: Tensor  # (rows, support), squared
    support: Tensor  # (support,) the rows against which the kernel is taken
    y: Tensor  # (rows, outputs), centred
    sizes: Sequence[int]  # of the folds
    pooled: bool  # whether the outputs are classes, and so are scored together

    def duals(self, gamma: Tensor, strength: Tensor) -> Tensor:
        """The weights (support, outputs) at one setting."""
        kernel = (self.distances * -gamma).exp_()
        if len(self.support) == len(self.y):
            return ridge_solve(kernel, self.y, strength)
        basis = landmark_basis(kernel[self.support])
        return basis @ ridge_solve(basis.T @ gram(kernel.T) @ basis, basis.T @ (kernel.T @ self.y), strength)

    def tuned(self, gammas: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each output's best gamma (outputs,), with its weights (support, outputs) and held-out residuals."""
        large = len(self.support) > SKETCHED_ROWS and len(gammas) * len(strengths) > 2
        probed = self._probed(gammas, strengths) if large else None
        tried, (duals, residuals) = probed or self._grid(gammas, strengths)
        best = squared_errors(residuals, self.pooled).argmin(0)
        outputs = torch.arange(len(best), device=best.device)
        return tried[best], duals[best, :, outputs].T, residuals[best, :, outputs].T

    def _paths(self, gammas: Tensor, strengths: Tensor) -> RidgePath:
        kernels, y = (self.distances * -gammas[:, None, None]).exp_(), self.y.expand(len(gammas), -1, -1)
        if len(self.support) == len(self.y):
            return dual_path(kernels, y, self.sizes, strengths)
        return primal_path(kernels, y, self.sizes, strengths, landmark_basis(kernels[:, self.support]))

    def _grid(self, gammas: Tensor, strengths: Tensor) -> Tried:
        """Every gamma at every strength."""
        floats, device = self.distances.numel(), self.y.device
        gamma_bytes = 8 * floats * CHOLESKY_COPIES * len(strengths)
        runs = batches(len(gammas), gamma_bytes, device, CACHE_FLOATS // (4 * floats))
        paths = side_by_side(lambda run: self._paths(gammas[run], strengths), runs, device)
        fields = (torch.cat(field).flatten(0, 1) for field in zip(*paths, strict=True))
        return gammas[:, None].expand(-1, len(strengths)).flatten(), RidgePath(*fields)

    def _probed(self, gammas: Tensor, strengths: Tensor) -> Tried | None:
        """Only the setting that does best on a sketch of the kernel, and the best of the next narrower kernel.

        None if the sketch was wrong about the first or underrated the second, for any output: the trait then has
        finer structure than a few landmarks can hold.
        """
        by_gamma = side_by_side(
            lambda gamma: self._sketched(gamma, strengths), gammas.unbind(), gammas.device
        )
        sketch = torch.stack(by_gamma).cpu().numpy()  # (gammas, strengths, outputs)
        tied = sketch <= _TIED * sketch.min(1, keepdims=True)
        steps = len(strengths) - 1 - tied[:, ::-1].argmax(1)  # the strongest: weak ones are all alike to it
        best, tried, paths = sketch.min(1).argmin(0), [], []
        for width in np.union1d(best, (best + 1).clip(max=len(gammas) - 1)).tolist():
            outputs = np.flatnonzero((best == width) | (best + 1 == width))
            wanted, place = np.unique(steps[width, outputs], return_inverse=True)
            path = RidgePath(
                *(field[0] for field in self._paths(gammas[width, None], strengths[wanted.tolist()]))
            )
            exact = squared_errors(path.residuals, self.pooled).cpu().numpy()[place, outputs]
            sketched = sketch[width, wanted[place], outputs]
            if ((sketched > _AGREED * exact) | (exact > _AGREED * sketched) & (best[outputs] == width)).any():
                return None
            tried.append(gammas[width].expand(len(wanted)))
            paths.append(path)
        return torch.cat(tried), RidgePath(*map(torch.cat, zip(*paths, strict=True)))

    def _sketched(self, gamma: Tensor, strengths: Tensor) -> Tensor:
        """The errors (strengths, outputs) on a few landmarks. What those miss of the kernel acts as more ridge."""
        some = torch.arange(_SKETCH, device=gamma.device) * len(self.support) // _SKETCH
        kernel = (self.distances[:, some] * -gamma).exp_()
        features = kernel @ landmark_basis(kernel[self.support[some]])
        missed = (1 - features.square().sum(1).mean()).clamp(min=0)
        return squared_errors(
            primal_path(features, self.y, self.sizes, strengths + missed).residuals, self.pooled
        )
