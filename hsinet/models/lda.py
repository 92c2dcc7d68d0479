"""Linear discriminant analysis."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import embedding, one_hot

from hsinet.errors import InputError, number
from hsinet.evaluation.study import Task
from hsinet.models.one_by_one import OneByOne, State, TrainingSet
from hsinet.numerics.arrays import (
    CHOOSING_ROWS,
    TALL_ROWS,
    padded_rows,
    same_moments,
    standardised,
)
from hsinet.numerics.execution import CACHE_FLOATS, as_tensor, batches, side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.discriminant import discriminants, tall_discriminants
from hsinet.solvers.ridge import CHOLESKY_COPIES, times

SHRINKAGES = (0.9, 0.5, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6, 1e-7)
_CUTS = (0.2, 0.4, 0.6, 0.8)  # the quantiles at which a number is cut into classes


class LDA(OneByOne):
    """Linear discriminant analysis: Gaussian classes with one covariance.

    In a user's Trainer it takes numbers too. Each trait is cut into five classes, and the answer is the mean of
    their means, weighted by their probabilities.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        shrinkage: How far the covariance moves towards a sphere. None chooses the value with the least Brier
            score on inner grouped folds.

    Example:
        >>> LDA(shrinkage=0.1).shrinkage
        0.1
    """

    joint = False

    def __init__(self, preprocess: Preprocess | None = None, shrinkage: float | None = None) -> None:
        super().__init__(preprocess)
        self.shrinkage = None if shrinkage is None else number("model.shrinkage", shrinkage, below=1)

    def bind(self, task: Task) -> None:
        if not (task.classes or self.lone):
            raise InputError(
                f"model=lda tells classes apart, but {task.targets[0]!r} holds numbers. "
                "Add task=classification if they are class codes, or choose another model."
            )
        super().bind(task)

    def learn(self, train: TrainingSet) -> State:
        if self.task.classes:
            return self._discriminants(train)
        values = train.y[:, 0].contiguous()
        slices = one_hot(torch.bucketize(values, values.quantile(values.new_tensor(_CUTS))), len(_CUTS) + 1)
        levels = slices.T.to(values.dtype) @ train.y / slices.sum(0).clamp(min=1)[:, None]
        return self._discriminants(replace(train, y=slices.to(values.dtype))) | {"levels": levels}

    def answer(self, state: State, x: Tensor) -> Tensor:
        probabilities = torch.addmm(state["intercepts"], x - state["mean"], state["slopes"]).softmax(1)
        return probabilities if self.task.classes else probabilities @ state["levels"]

    def _discriminants(self, train: TrainingSet) -> State:
        tall, shrinkage = len(train.x) > TALL_ROWS, self.shrinkage
        if shrinkage is None:
            shrinkage = self._chosen(train.sample(CHOOSING_ROWS) if tall else train)
        if tall:
            few = same_moments(train.x.__getitem__, torch.arange(len(train.x), device=train.x.device))
            _, mean, gain = standardised(few, self.preprocess.scale)
            slopes, intercepts = tall_discriminants(train.x, train.y, mean, gain, shrinkage)
        else:
            x, mean, gain = standardised(train.x, self.preprocess.scale)
            slopes, intercepts = discriminants(x, train.y, [shrinkage])
        return {"mean": mean, "slopes": slopes[0] * gain[:, None], "intercepts": intercepts[0]}

    def _chosen(self, train: TrainingSet) -> float:
        if len(train.sizes) < 2:
            return SHRINKAGES[0]
        (rows, bands), device = train.x.shape, train.x.device
        folds = as_tensor(train.folds, device)

        def brier(run: slice) -> Tensor:
            held = folds == folds.unique()[run, None]
            (taught, real), (tested, counted) = padded_rows(~held), padded_rows(held)
            x, mean, gain = standardised(embedding(taught, train.x), self.preprocess.scale, real=real)
            slopes, intercepts = discriminants(x, train.y[taught] * real[..., None], SHRINKAGES)
            new = (embedding(tested, train.x) - mean[:, None]) * gain[:, None]
            errors = (times(new, slopes) + intercepts).softmax(-1) - train.y[tested][:, None]
            return (errors.square() * counted[:, None, :, None]).sum((0, 2, 3))

        fold_bytes = 8 * (CHOLESKY_COPIES * len(SHRINKAGES) * min(rows, bands) ** 2 + 4 * rows * bands)
        runs = batches(len(train.sizes), fold_bytes, device, CACHE_FLOATS // (rows * bands))
        return SHRINKAGES[int(torch.stack(side_by_side(brier, runs, device)).sum(0).argmin())]
