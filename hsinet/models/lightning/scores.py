"""The torchmetrics objects that a model logs. They skip missing targets, and work in float64."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from hsinet.evaluation.study import Task

Formula = Callable[[Tensor, Tensor], Tensor]  # of predicted and observed values, each (rows, outputs)


class Score(Metric):
    """A formula of an epoch's predictions, taken over all its rows at once.

    torchmetrics' own R² has a fixed tolerance, so it depends on the trait's unit.

    >>> score = Score(r2)
    >>> score.update(torch.tensor([[4e-3], [3e-3], [2e-3], [1e-3]]), torch.tensor([[1e-3], [2e-3], [3e-3], [4e-3]]))
    >>> round(float(score.compute()), 5)
    -3.0
    """

    full_state_update = False
    predicted: list[Tensor]
    observed: list[Tensor]

    def __init__(self, formula: Formula, columns: slice = slice(None)) -> None:
        super().__init__()
        self.formula, self.columns = formula, columns
        self.add_state("predicted", [], "cat")
        self.add_state("observed", [], "cat")

    def update(self, predicted: Tensor, observed: Tensor) -> None:
        self.predicted.append(predicted[:, self.columns].double())
        self.observed.append(observed[:, self.columns].double())

    def compute(self) -> Tensor:
        predicted, observed = dim_zero_cat(self.predicted), dim_zero_cat(self.observed)
        rows, outputs = ~observed.isnan().all(1), ~observed.isnan().all(0)
        return self.formula(predicted[rows][:, outputs], observed[rows][:, outputs])


def rmse(predicted: Tensor, observed: Tensor) -> Tensor:
    """Of several targets, the mean of theirs; and likewise :func:`r2`."""
    return _mean_squares(predicted - observed, observed).sqrt().mean()


def r2(predicted: Tensor, observed: Tensor) -> Tensor:
    variance = _mean_squares(observed - observed.nanmean(0), observed)
    return (1 - _mean_squares(predicted - observed, observed) / variance).mean()


def squared_error(predicted: Tensor, observed: Tensor) -> Tensor:
    return (predicted - observed)[~observed.isnan()].square().mean()


def accuracy(predicted: Tensor, observed: Tensor) -> Tensor:
    """A row of a class that the model does not know is all zeros, and so counts as wrong."""
    return observed[torch.arange(len(observed), device=observed.device), predicted.argmax(1)].mean()


def log_loss(predicted: Tensor, observed: Tensor) -> Tensor:
    return -(predicted * observed).sum(1).clamp(min=1e-15).log().mean()


class StandardisedError(Score):
    """The mean squared error, with each target in units of its standard deviation in the training rows."""

    def __init__(self, std: Sequence[float]) -> None:
        super().__init__(squared_error)
        self.std = std

    def update(self, predicted: Tensor, observed: Tensor) -> None:
        std = torch.tensor(self.std, dtype=torch.float64, device=predicted.device)
        super().update(predicted / std, observed / std)


def scores_for(task: Task, std: Sequence[float]) -> dict[str, Score]:
    """A task's scores, by name. Where there are several targets, each has its own too, as ``rmse/lignin``."""
    if task.classes:
        return {"loss": Score(log_loss), "accuracy": Score(accuracy)}
    scores = {"loss": StandardisedError(std), "rmse": Score(rmse), "r2": Score(r2)}
    if len(task.targets) > 1:
        for column, target in enumerate(task.targets):
            one = slice(column, column + 1)
            scores |= {f"rmse/{target}": Score(rmse, one), f"r2/{target}": Score(r2, one)}
    return scores


def _mean_squares(differences: Tensor, observed: Tensor) -> Tensor:
    """Over the observed values of each output. A prediction that is NaN stays so."""
    known = ~observed.isnan()
    return torch.where(known, differences, 0).square().sum(0) / known.sum(0)
