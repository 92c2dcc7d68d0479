"""Linear discriminant analysis."""

import torch
from torch import Tensor

from hsinet.errors import InputError, number
from hsinet.models.base import as_tensor
from hsinet.models.one_by_one import OneByOne, State, TrainingSet
from hsinet.models.samples import Task
from hsinet.numerics.scaling import standardised
from hsinet.numerics.threads import side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.discriminant import discriminants, within_classes

SHRINKAGES = (0.9, 0.5, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6, 1e-7)


class LDA(OneByOne):
    """Linear discriminant analysis: Gaussian classes with one covariance.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        shrinkage: How far the covariance moves towards a sphere. None chooses the value with the least Brier
            score on inner grouped folds.

    Example:
        >>> LDA(shrinkage=0.1).shrinkage
        0.1
    """

    def __init__(self, preprocess: Preprocess | None = None, shrinkage: float | None = None) -> None:
        super().__init__(preprocess)
        self.shrinkage = None if shrinkage is None else number("model.shrinkage", shrinkage, below=1)

    def bind(self, task: Task) -> None:
        if not task.classes:
            raise InputError(
                f"model=lda tells classes apart, but {task.targets[0]!r} holds numbers. "
                "Add task=classification if they are class codes, or choose another model."
            )
        super().bind(task)

    def learn(self, train: TrainingSet) -> State:
        x, mean, gain = standardised(train.x, self.preprocess.scale)
        shrinkage = self._chosen(train) if self.shrinkage is None else self.shrinkage
        if shrinkage == 0:  # as in MASS::lda; the scale matters only where the covariance is singular
            within = standardised(within_classes(x, train.y)[1])[2]
            x, gain = x.mul_(within), gain * within
        slopes, intercepts = discriminants(x, train.y, x.new_tensor([shrinkage]))
        return {"mean": mean, "slopes": slopes[0] * gain[:, None], "intercepts": intercepts[0]}

    def answer(self, state: State, x: Tensor) -> Tensor:
        return torch.addmm(state["intercepts"], x - state["mean"], state["slopes"]).softmax(1)

    def _chosen(self, train: TrainingSet) -> float:
        if len(train.sizes) < 2:
            return SHRINKAGES[0]
        folds = as_tensor(train.folds, train.x.device)

        def brier(fold: Tensor) -> Tensor:
            held = folds == fold
            x, mean, gain = standardised(train.x[~held], self.preprocess.scale)
            slopes, intercepts = discriminants(x, train.y[~held], x.new_tensor(SHRINKAGES))
            predicted = (((train.x[held] - mean) * gain) @ slopes + intercepts).softmax(-1)
            return (predicted - train.y[held]).square().sum((1, 2))

        scores = side_by_side(brier, folds.unique().unbind(), folds.device)
        return SHRINKAGES[int(torch.stack(scores).sum(0).argmin())]
