"""Kernel ridge regression with a Gaussian (RBF) kernel."""

from typing import ClassVar

import torch
from torch import Tensor

from hsinet.errors import number, whole
from hsinet.evaluation.study import Samples
from hsinet.models.base import Pack
from hsinet.models.one_by_one import OneByOne, State, TrainingSet
from hsinet.numerics.arrays import padded_rows, standardised
from hsinet.numerics.execution import CACHE_FLOATS, batches, side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.gaussian_kernel import GaussianRidge
from hsinet.solvers.probabilities import calibrate, probabilities
from hsinet.solvers.ridge import (
    ridge_solve,
    squared_distances,
)

WIDTHS = (1 / 256, 1 / 32, 1 / 4, 1, 4)  # gamma, times the spectra's total variance
STRENGTHS = tuple(10.0**power for power in range(-7, 3))
_TOGETHER_ROWS = 600


class KernelRidge(OneByOne):
    """Kernel ridge regression of centred targets on ``exp(-gamma * squared distance)``.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        alpha: The ridge strength, or None to choose it per target on inner grouped folds.
        gamma: A number, ``auto`` for 1 / bands, or None to choose it likewise.
        landmarks: With over twice as many training rows, the kernel is taken against this many of them.

    Example:
        >>> KernelRidge(alpha=0.5, gamma="auto").alpha
        0.5
    """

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
