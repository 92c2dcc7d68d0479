"""Kernel ridge regression with the Gaussian kernel ``exp(-gamma * squared distance)``, and the tuning of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import check_integer, check_number
from hsinet.evaluation.study import Samples
from hsinet.idle import ConfigContext
from hsinet.numerics.arrays import gram, padded_rows, standardise_columns
from hsinet.numerics.execution import CACHE_FLOATS, batch_slices, parallel_map
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.blend import calibrate, calibrated_probabilities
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

#: The values of gamma that are tried, each to be divided by the total variance of the spectra.
RELATIVE_GAMMAS = (1 / 256, 1 / 32, 1 / 4, 1, 4)
#: The ridge penalties that are tried.
STRENGTHS = tuple(10.0**power for power in range(-7, 3))
_MAX_BATCHED_ROWS = 600  # up to this many rows, fits with fixed settings are quicker in one batch
SKETCHED_ROWS = 768  # with more support rows, the search first tries a low-rank approximation (a sketch)
_SKETCH_LANDMARKS = 192  # the rank of that approximation
_TIE_RATIO = 1.001  # squared errors within this ratio count as equal
_AGREEMENT_RATIO = 1.02  # the sketch is trusted if its squared error is within this ratio of the exact one
TriedSettings = tuple[Tensor, RidgePath]  # the gamma of each setting that was tried, and the fits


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
        self.alpha = None if alpha is None else check_number("model.alpha", alpha, least=1e-10)
        self.gamma = gamma if gamma in (None, "auto") else check_number("model.gamma", gamma)
        self.landmarks = check_integer("model.landmarks", landmarks, least=16, most=10_000)

    @classmethod
    def uses_inner_folds(cls, use: ConfigContext) -> bool:
        """Return whether inner folds are needed: to choose alpha or gamma, or to calibrate class probabilities."""
        return None in (use["model.alpha"], use["model.gamma"]) or not use.has_only_numeric_targets

    def solve(self, pack: Pack) -> None:
        """Fit kernel ridge regression to each training set in ``pack``, and store the results as buffers.

        Small fits with a fixed alpha and gamma are solved in batches, and others one by one. A member is one training
        set. It needs several fits if its targets are missing in different rows.
        """
        if not self._fits_in_batches(pack):
            super().solve(pack)
            return
        spectra = self.preprocess.fit_transform(pack.x, pack.train)
        device = pack.x.device
        place = self.assign_targets_to_fits(pack)
        fits = int(place[..., 0].max()) + 1
        columns = int(place[..., 1].max()) + 1
        # slots marks which output is in each column of each fit: (members * fits, outputs, columns).
        slots = self.place[:, None, :, :1] == torch.arange(fits, device=device)[:, None, None]
        slots = (slots & (self.place[:, None, :, 1:] == torch.arange(columns, device=device))).flatten(0, 1)
        train = pack.train[:, None].expand(-1, fits, -1).flatten(0, 1)
        has_targets = slots[..., 0].double() @ pack.y.T.isfinite().double() > 0
        index, real = padded_rows(train & has_targets)
        member = torch.arange(len(index), device=device)[:, None] // fits % len(spectra)
        gamma = self._gammas(spectra[0])[0]
        y = pack.y.nan_to_num()[index] @ slots.double() * real[..., None]
        target_mean = y.sum(1) / real.sum(1, keepdim=True).clamp(min=1)
        y = (y - target_mean[:, None]) * real[..., None]

        def fit_batch(batch: slice) -> State:
            x = spectra[member[batch], index[batch]]
            x, mean, gain = standardise_columns(x, self.preprocess.scale, real=real[batch])
            kernels = squared_distances(x, x).mul_(-gamma).exp_()
            kernels.mul_(real[batch, None] & real[batch, :, None])
            duals = ridge_solve(kernels, y[batch], x.new_tensor(self.alpha))
            return {"mean": mean, "gain": gain, "support": x, "duals": duals}

        batches = parallel_map(fit_batch, self._batch_slices(len(index), pack), device)
        state = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        state |= {"target_mean": target_mean, "gammas": gamma * slots.any(1)}
        self.remember(**{name: values.unflatten(0, (-1, fits)) for name, values in state.items()})

    def predict_held_out(self, pack: Pack) -> Tensor:
        """Predict (members, rows, outputs) for the rows that each member (one fit of ``pack``) did not train on.

        Members that were fitted in batches are also predicted in batches.
        """
        if not self._fits_in_batches(pack):
            return super().predict_held_out(pack)
        spectra = self.preprocess.transform(pack.x)
        index, real = padded_rows(~pack.train)
        member = torch.arange(len(index), device=index.device)[:, None]
        fit, column = self.place.unbind(-1)

        def predict_batch(batch: slice) -> Tensor:
            x = spectra[member[batch] % len(spectra), index[batch]][:, None]
            x = (x - self.mean[batch, :, None]) * self.gain[batch, :, None]
            kernels = squared_distances(x, self.support[batch]).mul_(-self._gammas(spectra[0])).exp_()
            return kernels @ self.duals[batch] + self.target_mean[batch, :, None]

        scores = torch.cat(parallel_map(predict_batch, self._batch_slices(len(index), pack), index.device))
        # An extra last row receives the predictions for the padding.
        predicted = pack.y.new_zeros(len(index), len(pack.y) + 1, self.task.outputs)
        by_output = scores[member, fit, :, column].masked_fill(fit[..., None] < 0, torch.nan)
        predicted[member, torch.where(real, index, -1)] = by_output.mT
        return predicted[:, :-1]

    def learn(self, train: TrainingSet) -> State:
        """Fit kernel ridge regression. An alpha or gamma that was not given is chosen on the inner folds."""
        x, mean, gain = standardise_columns(train.x, self.preprocess.scale)
        target_mean = train.y.mean(0)
        support_rows = train.support(self.landmarks)
        support = x if len(support_rows) == len(x) else x[support_rows]
        classes = bool(self.task.classes)
        distances = squared_distances(x, support)
        ridge = GaussianRidge(distances, support_rows, train.y - target_mean, train.sizes, classes)
        gammas = self._gammas(x)
        strengths = x.new_tensor(STRENGTHS if self.alpha is None else [self.alpha])
        state = {"mean": mean, "gain": gain, "support": support, "target_mean": target_mean}
        if self._has_fixed_settings():
            duals = ridge.duals(gammas[0], strengths[0])
            return state | {"duals": duals, "gammas": gammas.expand(len(target_mean))}
        gammas, duals, residuals = ridge.tune(gammas, strengths)
        if classes:
            state["calibration"] = calibrate(train.y - residuals, train.y)
        return state | {"duals": duals, "gammas": gammas}

    def answer(self, state: State, x: Tensor) -> Tensor:
        """Predict values or class probabilities (rows, outputs) from preprocessed spectra, with each output's gamma."""
        distances = squared_distances((x - state["mean"]) * state["gain"], state["support"])
        scores = state["target_mean"].expand(len(x), -1)
        for gamma in state["gammas"].unique():
            scores = scores + (distances * -gamma).exp_() @ (state["duals"] * (state["gammas"] == gamma))
        return calibrated_probabilities(scores, state["calibration"]) if self.task.classes else scores

    def member_bytes(self, samples: Samples) -> int:
        """Estimate the bytes of memory for one fit (member), mostly for its copy of the kernel's training spectra."""
        return 16 * min(len(samples.x), 2 * self.landmarks) * samples.x.shape[1]

    def row_floats(self) -> int:
        """Estimate how many numbers a prediction needs in memory for each fit and row, including kernel values."""
        return super().row_floats() + 4 * self.landmarks // len(self.members)

    def _has_fixed_settings(self) -> bool:
        """Return whether inner folds are not needed: alpha and gamma are given, and the targets are numbers."""
        return self.alpha is not None and self.gamma is not None and not self.task.classes

    def _fits_in_batches(self, pack: Pack) -> bool:
        """Return whether the fits of ``pack`` are solved in batches, which needs fixed settings and a small table."""
        return self._has_fixed_settings() and len(pack.x) <= min(2 * self.landmarks, _MAX_BATCHED_ROWS)

    def _batch_slices(self, count: int, pack: Pack) -> list[slice]:
        """Split ``count`` fits on the spectra of ``pack`` into batches that suit the device's cache or memory."""
        floats = len(pack.x) * sum(pack.x.shape)
        return batch_slices(count, 32 * floats * self.task.outputs, pack.x.device, 2 * CACHE_FLOATS // floats)

    def _gammas(self, x: Tensor) -> Tensor:
        """Return the gammas to try on centred spectra ``x``: a grid, or the given one (1 / bands for ``auto``)."""
        if self.gamma is None:
            return x.new_tensor(RELATIVE_GAMMAS) * len(x) / x.square().sum().clamp(min=1e-300)
        return x.new_tensor([1 / x.shape[1] if self.gamma == "auto" else self.gamma])


@dataclass(frozen=True, eq=False)
class GaussianRidge:
    """One ridge regression problem with a Gaussian kernel. Its rows are sorted by inner fold.

    If the support is only a sample of the rows, the kernel is approximated by Nyström's method.
    """

    distances: Tensor  # (rows, support), squared
    support: Tensor  # (support,) the numbers of the rows against which the kernel is evaluated
    y: Tensor  # (rows, outputs), centred
    sizes: Sequence[int]  # the number of rows in each inner fold
    pooled: bool  # whether the outputs are classes, and so are scored together

    def duals(self, gamma: Tensor, strength: Tensor) -> Tensor:
        """Return the dual coefficients (support, outputs) for one gamma and one ridge penalty."""
        kernel = (self.distances * -gamma).exp_()
        if len(self.support) == len(self.y):
            return ridge_solve(kernel, self.y, strength)
        basis = landmark_basis(kernel[self.support])
        return basis @ ridge_solve(basis.T @ gram(kernel.T) @ basis, basis.T @ (kernel.T @ self.y), strength)

    def tune(self, gammas: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Choose the gamma and the ridge penalty with the least held-out error, for each output.

        Returns:
            The gammas (outputs,), the dual coefficients (support, outputs) and the held-out residuals (rows,
            outputs).
        """
        large = len(self.support) > SKETCHED_ROWS and len(gammas) * len(strengths) > 2
        shortlist = self._search_by_sketch(gammas, strengths) if large else None
        tried_gammas, (duals, residuals) = shortlist or self._search_grid(gammas, strengths)
        best = squared_errors(residuals, self.pooled).argmin(0)
        outputs = torch.arange(len(best), device=best.device)
        return tried_gammas[best], duals[best, :, outputs].T, residuals[best, :, outputs].T

    def _ridge_paths(self, gammas: Tensor, strengths: Tensor) -> RidgePath:
        """Fit every combination of these gammas and ridge penalties in one batch, with held-out residuals."""
        kernels = (self.distances * -gammas[:, None, None]).exp_()
        y = self.y.expand(len(gammas), -1, -1)
        if len(self.support) == len(self.y):
            return dual_path(kernels, y, self.sizes, strengths)
        return primal_path(kernels, y, self.sizes, strengths, landmark_basis(kernels[:, self.support]))

    def _search_grid(self, gammas: Tensor, strengths: Tensor) -> TriedSettings:
        """Fit every gamma with every ridge penalty. Return each combination's gamma, and the fits in that order."""
        floats = self.distances.numel()
        device = self.y.device
        gamma_bytes = 8 * floats * CHOLESKY_COPIES * len(strengths)
        batches = batch_slices(len(gammas), gamma_bytes, device, CACHE_FLOATS // (4 * floats))
        paths = parallel_map(lambda batch: self._ridge_paths(gammas[batch], strengths), batches, device)
        fields = (torch.cat(field).flatten(0, 1) for field in zip(*paths, strict=True))
        return gammas[:, None].expand(-1, len(strengths)).flatten(), RidgePath(*fields)

    def _search_by_sketch(self, gammas: Tensor, strengths: Tensor) -> TriedSettings | None:
        """Search the grid on a low-rank approximation of the kernel (a sketch), and fit only the best settings exactly.

        These are the best gamma and the next larger gamma, each with its best ridge penalty.

        Returns:
            Each setting's gamma, and the exact fits. None if, for any output, the exact errors show that the sketch
            misjudged the best gamma or underrated the next. The whole grid must then be searched.
        """
        by_gamma = parallel_map(
            lambda gamma: self._sketch_errors(gamma, strengths), gammas.unbind(), gammas.device
        )
        errors = torch.stack(by_gamma).cpu().numpy()  # (gammas, strengths, outputs)
        tied = errors <= _TIE_RATIO * errors.min(1, keepdims=True)
        # Of tied penalties take the strongest, since a sketch cannot tell weak ones apart.
        best_strength = len(strengths) - 1 - tied[:, ::-1].argmax(1)
        best_gamma = errors.min(1).argmin(0)
        tried_gammas, paths = [], []
        for index in np.union1d(best_gamma, (best_gamma + 1).clip(max=len(gammas) - 1)).tolist():
            outputs = np.flatnonzero((best_gamma == index) | (best_gamma + 1 == index))
            wanted, position = np.unique(best_strength[index, outputs], return_inverse=True)
            weights, residuals = self._ridge_paths(gammas[index, None], strengths[wanted.tolist()])
            path = RidgePath(weights[0], residuals[0])
            exact = squared_errors(path.residuals, self.pooled).cpu().numpy()[position, outputs]
            sketched = errors[index, wanted[position], outputs]
            underrated = sketched > _AGREEMENT_RATIO * exact
            overrated = (exact > _AGREEMENT_RATIO * sketched) & (best_gamma[outputs] == index)
            if (underrated | overrated).any():
                return None
            tried_gammas.append(gammas[index].expand(len(wanted)))
            paths.append(path)
        return torch.cat(tried_gammas), RidgePath(*map(torch.cat, zip(*paths, strict=True)))

    def _sketch_errors(self, gamma: Tensor, strengths: Tensor) -> Tensor:
        """Return held-out squared errors (strengths, outputs) for a Nyström approximation of the kernel.

        The part of the kernel's diagonal that the approximation misses is added to the ridge penalty. ``strengths`` are
        the ridge penalties to try.
        """
        landmarks = (
            torch.arange(_SKETCH_LANDMARKS, device=gamma.device) * len(self.support) // _SKETCH_LANDMARKS
        )
        kernel = (self.distances[:, landmarks] * -gamma).exp_()
        features = kernel @ landmark_basis(kernel[self.support[landmarks]])
        missed = (1 - features.square().sum(1).mean()).clamp(min=0)
        return squared_errors(
            primal_path(features, self.y, self.sizes, strengths + missed).residuals, self.pooled
        )
