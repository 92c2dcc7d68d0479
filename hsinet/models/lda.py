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
    """Gaussian classes with one covariance.

    Args:
        shrinkage: How far the covariance moves towards a sphere. None chooses the value with the least Brier
            score on inner grouped folds.
    """

    def __init__(self, preprocess: Preprocess, shrinkage: float | None = None) -> None:
        super().__init__(preprocess)
        self.shrinkage = None if shrinkage is None else number("model.shrinkage", shrinkage, below=1)

    def bind(self, task: Task) -> None:
        if not task.classes:
            raise InputError(
                f"model=lda tells classes apart, but {task.targets[0]!r} holds numbers. "
                "Add task=classification if they are class codes, or choose another model."
            )
        super().bind(task)

    def learn(self, lesson: TrainingSet) -> State:
        x, mean, gain = standardised(lesson.x, self.preprocess.scale)
        shrinkage = self._chosen(lesson) if self.shrinkage is None else self.shrinkage
        if shrinkage == 0:  # as in MASS::lda; the scale matters only where the covariance is singular
            within = standardised(within_classes(x, lesson.y)[1])[2]
            x, gain = x.mul_(within), gain * within
        slopes, intercepts = discriminants(x, lesson.y, x.new_tensor([shrinkage]))
        return {"mean": mean, "slopes": slopes[0] * gain[:, None], "intercepts": intercepts[0]}

    def answer(self, state: State, x: Tensor) -> Tensor:
        return torch.addmm(state["intercepts"], x - state["mean"], state["slopes"]).softmax(1)

    def _chosen(self, lesson: TrainingSet) -> float:
        if len(lesson.sizes) < 2:
            return SHRINKAGES[0]
        folds = as_tensor(lesson.folds, lesson.x.device)

        def brier(fold: Tensor) -> Tensor:
            held = folds == fold
            x, mean, gain = standardised(lesson.x[~held], self.preprocess.scale)
            slopes, intercepts = discriminants(x, lesson.y[~held], x.new_tensor(SHRINKAGES))
            predicted = (((lesson.x[held] - mean) * gain) @ slopes + intercepts).softmax(-1)
            return (predicted - lesson.y[held]).square().sum((1, 2))

        scores = side_by_side(brier, folds.unique().unbind(), folds.device)
        return SHRINKAGES[int(torch.stack(scores).sum(0).argmin())]
