"""Kernel ridge regression on ``exp(-gamma * squared distance)``, and the search for its two settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import number, whole
from hsinet.evaluation.study import Samples
from hsinet.idle import Use
from hsinet.numerics.arrays import gram, padded_rows, standardised
from hsinet.numerics.execution import CACHE_FLOATS, batches, side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.blend import calibrate, probabilities
from hsinet.solvers.model import OneByOneModel, Pack, State, TrainingSet
from hsinet.solvers.ridge import (
    CHOLESKY_COPIES,
    RidgePath,
    dual_path,
    landmark_basis,
    primal_path,
    ridge_solve,
    squared_distances,
    squared_errors,
)

WIDTHS = (1 / 256, 1 / 32, 1 / 4, 1, 4)  # gamma, times the spectra's total variance
STRENGTHS = tuple(10.0**power for power in range(-7, 3))
_TOGETHER_ROWS = 600
SKETCHED_ROWS = 768  # a kernel of more is large
_SKETCH = 192  # landmarks, on which a large search begins
_TIED, _AGREED = 1.001, 1.02  # ratios of squared errors
Tried = tuple[Tensor, RidgePath]  # each setting's gamma, and its fit


class KernelRidgeModel(OneByOneModel):
    """Kernel ridge regression. :class:`hsinet.models.KernelRidge` describes the arguments."""

    mean: Tensor  # (members, fits, bands)
    gain: Tensor
    support: Tensor  # (members, fits, support, bands), standardised
    duals: Tensor  # (members, fits, support, outputs)
    target_mean: Tensor  # (members, fits, outputs)
    renamed_buffers: ClassVar = {"level": "target_mean"}

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        alpha: float | None = None,
        gamma: float | str | None = None,
        landmarks: int = 1000,
    ) -> None:
        super().__init__(preprocess)
        self.alpha = None if alpha is None else number("model.alpha", alpha, least=1e-10)
        self.gamma = gamma if gamma in (None, "auto") else number("model.gamma", gamma)
        self.landmarks = whole("model.landmarks", landmarks, least=16, most=10_000)

    @classmethod
    def uses_inner_folds(cls, use: Use) -> bool:
        return None in (use["model.alpha"], use["model.gamma"]) or not use.numbers_only

    def solve(self, pack: Pack) -> None:
        if not self._together(pack):
            return super().solve(pack)
        shaped, device = self.preprocess.fit_transform(pack.x, pack.train), pack.x.device
        place = self.lay_out(pack)
        fits, width = int(place[..., 0].max()) + 1, int(place[..., 1].max()) + 1
        # Which output stands in each column of each fit, (members * fits, outputs, columns).
        slots = self.place[:, None, :, :1] == torch.arange(fits, device=device)[:, None, None]
        slots = (slots & (self.place[:, None, :, 1:] == torch.arange(width, device=device))).flatten(0, 1)
        taught = pack.train[:, None].expand(-1, fits, -1).flatten(0, 1)
        index, real = padded_rows(taught & (slots[..., 0].double() @ pack.y.T.isfinite().double() > 0))
        owner = torch.arange(len(index), device=device)[:, None] // fits % len(shaped)
        gamma, y = self._gammas(shaped[0])[0], pack.y.nan_to_num()[index] @ slots.double() * real[..., None]
        target_mean = y.sum(1) / real.sum(1, keepdim=True).clamp(min=1)
        y = (y - target_mean[:, None]) * real[..., None]

        def learn(run: slice) -> tuple[Tensor, ...]:
            x, mean, gain = standardised(
                shaped[owner[run], index[run]], self.preprocess.scale, real=real[run]
            )
            kernels = squared_distances(x, x).mul_(-gamma).exp_().mul_(real[run, None] & real[run, :, None])
            return mean, gain, x, ridge_solve(kernels, y[run], x.new_tensor(self.alpha))

        parts = side_by_side(learn, self._runs(len(index), pack), device)
        state = dict(
            zip(("mean", "gain", "support", "duals"), map(torch.cat, zip(*parts, strict=True)), strict=True)
        )
        state |= {"target_mean": target_mean, "gammas": gamma * slots.any(1)}
        return self.remember(**{name: values.unflatten(0, (-1, fits)) for name, values in state.items()})

    def predict_held_out(self, pack: Pack) -> Tensor:
        if not self._together(pack):
            return super().predict_held_out(pack)
        shaped, (index, real) = self.preprocess.transform(pack.x), padded_rows(~pack.train)
        owner = torch.arange(len(index), device=index.device)[:, None]
        fit, column = self.place.unbind(-1)

        def answer(run: slice) -> Tensor:
            x = (shaped[owner[run] % len(shaped), index[run]][:, None] - self.mean[run, :, None]) * self.gain[
                run, :, None
            ]
            kernels = squared_distances(x, self.support[run]).mul_(-self._gammas(shaped[0])).exp_()
            return kernels @ self.duals[run] + self.target_mean[run, :, None]

        scores = torch.cat(side_by_side(answer, self._runs(len(index), pack), index.device))
        predicted = pack.y.new_zeros(
            len(index), len(pack.y) + 1, self.task.outputs
        )  # a last row for the padding
        predicted[owner, torch.where(real, index, -1)] = (
            scores[owner, fit, :, column].masked_fill(fit[..., None] < 0, torch.nan).mT
        )
        return predicted[:, :-1]

    def learn(self, train: TrainingSet) -> State:
        x, mean, gain = standardised(train.x, self.preprocess.scale)
        target_mean, chosen = train.y.mean(0), train.support(self.landmarks)
        support, classes = x if len(chosen) == len(x) else x[chosen], bool(self.task.classes)
        ridge = GaussianRidge(
            squared_distances(x, support), chosen, train.y - target_mean, train.sizes, classes
        )
        gammas, strengths = self._gammas(x), x.new_tensor(STRENGTHS if self.alpha is None else [self.alpha])
        state = {"mean": mean, "gain": gain, "support": support, "target_mean": target_mean}
        if self._fixed():
            return state | {
                "duals": ridge.duals(gammas[0], strengths[0]),
                "gammas": gammas.expand(len(target_mean)),
            }
        gammas, duals, residuals = ridge.tuned(gammas, strengths)
        if classes:
            state["calibration"] = calibrate(train.y - residuals, train.y)
        return state | {"duals": duals, "gammas": gammas}

    def answer(self, state: State, x: Tensor) -> Tensor:
        distances = squared_distances((x - state["mean"]) * state["gain"], state["support"])
        scores = state["target_mean"].expand(len(x), -1)
        for gamma in state["gammas"].unique():
            scores = scores + (distances * -gamma).exp_() @ (state["duals"] * (state["gammas"] == gamma))
        return probabilities(scores, state["calibration"]) if self.task.classes else scores

    def member_bytes(self, samples: Samples) -> int:
        return 16 * min(len(samples.x), 2 * self.landmarks) * samples.x.shape[1]

    def row_floats(self) -> int:
        return super().row_floats() + 4 * self.landmarks // len(self.members)

    def _fixed(self) -> bool:
        """Whether there is nothing to choose or calibrate."""
        return self.alpha is not None and self.gamma is not None and not self.task.classes

    def _together(self, pack: Pack) -> bool:
        """Whether the members are fitted in batches: each is then one small solve, and little else."""
        return self._fixed() and len(pack.x) <= min(2 * self.landmarks, _TOGETHER_ROWS)

    def _runs(self, count: int, pack: Pack) -> list[slice]:
        floats = len(pack.x) * sum(pack.x.shape)
        return batches(count, 32 * floats * self.task.outputs, pack.x.device, 2 * CACHE_FLOATS // floats)

    def _gammas(self, x: Tensor) -> Tensor:
        if self.gamma is None:
            return x.new_tensor(WIDTHS) * len(x) / x.square().sum().clamp(min=1e-300)
        return x.new_tensor([1 / x.shape[1] if self.gamma == "auto" else self.gamma])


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
