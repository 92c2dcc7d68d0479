"""Kernel ridge regression with a Gaussian (RBF) kernel."""

from typing import ClassVar

import torch
from torch import Tensor

from hsinet.errors import number, whole
from hsinet.models.one_by_one import OneByOne, State, TrainingSet
from hsinet.models.samples import Samples
from hsinet.numerics.pca import gram
from hsinet.numerics.scaling import standardised
from hsinet.numerics.threads import side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.probabilities import calibrate, probabilities
from hsinet.solvers.ridge import (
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

    def learn(self, train: TrainingSet) -> State:
        x, mean, gain = standardised(train.x, self.preprocess.scale)
        target_mean = train.y.mean(0)
        y, chosen = train.y - target_mean, train.support(self.landmarks)
        support = x if len(chosen) == len(x) else x[chosen]
        distances = squared_distances(x, support)
        gammas, strengths = self._gammas(x), x.new_tensor(STRENGTHS if self.alpha is None else [self.alpha])
        state = {"mean": mean, "gain": gain, "support": support, "target_mean": target_mean}
        if len(gammas) == len(strengths) == 1 and not self.task.classes:  # nothing to choose or calibrate
            kernel = distances.mul_(-gammas[0]).exp_()
            if support is x:
                duals = ridge_solve(kernel, y, strengths[0])
            else:
                basis = landmark_basis(kernel[chosen])
                duals = basis @ ridge_solve(
                    basis.T @ gram(kernel.T) @ basis, basis.T @ (kernel.T @ y), strengths[0]
                )
            return state | {"duals": duals, "gammas": gammas.expand(y.shape[1])}

        def path(gamma: Tensor) -> RidgePath:
            kernel = (distances * -gamma).exp_()
            if support is x:
                return dual_path(kernel, y, train.sizes, strengths)
            return primal_path(kernel, y, train.sizes, strengths, landmark_basis(kernel[chosen]))

        duals, residuals = map(torch.cat, zip(*side_by_side(path, gammas.unbind(), x.device), strict=True))
        best = squared_errors(residuals, pooled=bool(self.task.classes)).argmin(0)
        outputs = torch.arange(len(best), device=x.device)
        if self.task.classes:
            state["calibration"] = calibrate(train.y - residuals[best[0]], train.y)
        return state | {"duals": duals[best, :, outputs].T, "gammas": gammas[best // len(strengths)]}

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

    def _gammas(self, x: Tensor) -> Tensor:
        if self.gamma is None:
            return x.new_tensor(WIDTHS) * len(x) / x.square().sum().clamp(min=1e-300)
        return x.new_tensor([1 / x.shape[1] if self.gamma == "auto" else self.gamma])
