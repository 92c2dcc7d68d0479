"""Ridge regression on the kernel ``exp(-gamma * squared distance)``, and the search for its two settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.pca import gram
from hsinet.numerics.threads import CACHE_FLOATS, batches, side_by_side
from hsinet.solvers.ridge import (
    CHOLESKY_COPIES,
    RidgePath,
    dual_path,
    landmark_basis,
    primal_path,
    ridge_solve,
    squared_errors,
)

_SKETCH = 256  # landmarks, on which a large search begins
_AS_GOOD = 1.01  # times the least squared error

Cell = tuple[int, int]  # places among the gammas and the strengths, which both rise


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
        if len(self.support) > 3 * _SKETCH and len(gammas) * len(strengths) > 1:
            tried, duals, residuals, best = self._descend(gammas, strengths)
        else:
            floats, device = self.distances.numel(), self.y.device
            width_bytes = 8 * floats * CHOLESKY_COPIES * len(strengths)
            runs = batches(len(gammas), width_bytes, device, CACHE_FLOATS // (4 * floats))
            paths = side_by_side(lambda run: self._paths(gammas[run], strengths), runs, device)
            duals, residuals = (torch.cat(field).flatten(0, 1) for field in zip(*paths, strict=True))
            tried = gammas[:, None].expand(-1, len(strengths)).flatten()
            best = squared_errors(residuals, self.pooled).argmin(0)
        outputs = torch.arange(len(best), device=best.device)
        return tried[best], duals[best, :, outputs].T, residuals[best, :, outputs].T

    def _paths(self, gammas: Tensor, strengths: Tensor) -> RidgePath:
        kernels, y = (self.distances * -gammas[:, None, None]).exp_(), self.y.expand(len(gammas), -1, -1)
        if len(self.support) == len(self.y):
            return dual_path(kernels, y, self.sizes, strengths)
        return primal_path(kernels, y, self.sizes, strengths, landmark_basis(kernels[:, self.support]))

    def _descend(self, gammas: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Start where a sketch of the kernel does best, and move to a neighbouring setting while that is better.

        The sketch underrates narrow kernels, so the next narrower one is always a neighbour. Gives the gamma, weights
        and residuals of each setting that was tried, and each output's best among them.
        """
        device = self.y.device
        by_gamma = side_by_side(lambda gamma: self._sketched(gamma, strengths), gammas.unbind(), device)
        sketch = torch.stack(by_gamma).cpu().numpy()  # (gammas, strengths, outputs)
        good = sketch <= _AS_GOOD * sketch.min(1, keepdims=True)
        starts = len(strengths) - 1 - good[:, ::-1].argmax(1)  # the sketch cannot tell weak strengths apart
        cells = [(width, starts[width, output]) for output, width in enumerate(sketch.min(1).argmin(0))]
        fits, errors = dict[Cell, RidgePath](), dict[Cell, list[float]]()

        def around(output: int) -> list[Cell]:
            width, at = cells[output]
            near = [(width, step) for step in (at, at - 1, at + 1) if 0 <= step < len(strengths)]
            return near + ([(width + 1, starts[width + 1, output])] if width + 1 < len(gammas) else [])

        before: list[Cell] = []
        while cells != before:
            near, before = [around(output) for output in range(len(cells))], cells
            new = sorted(set().union(*near) - set(fits))
            for width in sorted({width for width, _ in new}):
                steps = [int(step) for other, step in new if other == width]
                path = self._paths(gammas[width, None], strengths[steps])
                for step, weights, residuals in zip(steps, path.weights[0], path.residuals[0], strict=True):
                    fits[width, step] = RidgePath(weights, residuals)
                    errors[width, step] = squared_errors(residuals, self.pooled).tolist()
            cells = [
                some[np.argmin([errors[cell][output] for cell in some])] for output, some in enumerate(near)
            ]
        duals, residuals = map(torch.stack, zip(*fits.values(), strict=True))
        best = self.support.new_tensor([list(fits).index(cell) for cell in cells])
        return gammas[[int(width) for width, _ in fits]], duals, residuals, best

    def _sketched(self, gamma: Tensor, strengths: Tensor) -> Tensor:
        """The errors (strengths, outputs) on a few landmarks. What those miss of the kernel acts as more ridge."""
        some = torch.arange(_SKETCH, device=gamma.device) * len(self.support) // _SKETCH
        kernel = (self.distances[:, some] * -gamma).exp_()
        features = kernel @ landmark_basis(kernel[self.support[some]])
        missed = (1 - features.square().sum(1).mean()).clamp(min=0)
        return squared_errors(
            primal_path(features, self.y, self.sizes, strengths + missed).residuals, self.pooled
        )
