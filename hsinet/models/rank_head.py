"""The pairwise-rank multi-task head, straight on the spectra."""

import torch
from torch import Tensor

from hsinet.errors import InputError, number, whole
from hsinet.models.base import Model, Pack
from hsinet.models.samples import Task
from hsinet.nn.rank_head import RankLoss, same_gaps, solve
from hsinet.numerics.pca import gram
from hsinet.numerics.scaling import centre_targets, inverse_sd, standardised
from hsinet.numerics.threads import side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.ridge import dual_path, primal_path

_STRENGTHS = tuple(10 ** (half / 2) for half in range(-18, 3))  # times the spectra's sum of squares


class RankHead(Model):
    """A linear model that also learns the order of pairs, fitted in float64. Missing targets are masked.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        loss: The pair loss, ``logistic`` or ``squared``.
        eta: Its weight beside the squared error. With 0 and a full rank, this is ridge regression.
        alpha: The ridge strength. None chooses it on inner grouped folds, for each target if the rank is full.
        rank: The most directions that the targets may use between them; None is one for each.
        temperature: The difference, in standard deviations of a target, at which a pair's order counts as clear.

    Example:
        >>> RankHead(loss="logistic", rank=2).rank
        2
    """

    coefficients: Tensor  # (members, bands, outputs)
    intercept: Tensor  # (members, 1, outputs)

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        loss: str = "squared",
        eta: float = 0.5,
        alpha: float | None = None,
        rank: int | None = None,
        temperature: float = 0.5,
    ) -> None:
        super().__init__(preprocess)
        self.objective, self.eta = RankLoss(loss, temperature), number("model.eta", eta, below=100)
        self.alpha = None if alpha is None else number("model.alpha", alpha, least=1e-10)
        self.rank = None if rank is None else whole("model.rank", rank)

    def bind(self, task: Task) -> None:
        if task.classes:
            raise InputError(
                f"rank_head orders numbers, but {task.targets[0]!r} holds classes. Use model=pls."
            )
        super().bind(task)

    def solve(self, pack: Pack) -> None:
        shaped, folds = self.preprocess.fit_transform(pack.x, pack.train), pack.inner_folds()
        deviations, target_mean, variance = centre_targets(pack.y, pack.train)
        y = torch.where(pack.y.isnan(), torch.nan, deviations.mT * inverse_sd(variance)[:, None])

        def fit(member: int) -> tuple[Tensor, Tensor]:
            rows = folds[member].argsort(stable=True)[(~pack.train[member]).sum() :]
            x, mean, gain = standardised(shaped[member % len(shaped)][rows], self.preprocess.scale)
            weight, intercept = self._fit(x, y[member, rows], folds[member, rows])
            target_std = variance[member].sqrt()
            coefficients = gain[:, None] * weight * target_std
            return coefficients, target_mean[member] + intercept * target_std - mean @ coefficients

        fits = side_by_side(fit, range(len(folds)), y.device)
        coefficients, intercepts = map(torch.stack, zip(*fits, strict=True))
        self.remember(coefficients=coefficients, intercept=intercepts)

    def forward(self, x: Tensor) -> Tensor:
        return self.preprocess.transform(x).squeeze(0) @ self.coefficients + self.intercept

    def _fit(self, x: Tensor, y: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
        """One member's weights and intercepts, from standardised rows that are sorted by inner fold."""
        rank = min(self.rank or y.shape[1], y.shape[1])
        if self.alpha is None:
            strengths = x.new_tensor(_STRENGTHS) * x.square().sum().clamp(min=1e-300)
            errors = _inner_errors(x, y, folds, strengths)
            alpha = strengths[(errors if rank == y.shape[1] else errors.sum(1, keepdim=True)).argmin(0)]
            if self.objective.form == "squared":  # its pair term weakens the penalty by this much
                alpha = alpha * (1 + 2 * self.eta)
        else:
            alpha = x.new_tensor([self.alpha])
        eta, most = x.new_tensor([[self.eta]]), x.new_tensor([[rank]])
        weight, intercept = solve(x[None], y[None], alpha[None, None], eta, most, self.objective)
        return weight[0, 0], intercept[0, 0]


def _inner_errors(x: Tensor, y: Tensor, folds: Tensor, strengths: Tensor) -> Tensor:
    """Ridge's squared error on the inner folds (strengths, targets)."""
    errors = x.new_zeros(len(strengths), y.shape[1])
    for rows, targets in same_gaps(y):
        centred, values = x[rows] - x[rows].mean(0), y[rows][:, targets]
        sizes = folds[rows].unique(return_counts=True)[1].tolist()
        if len(sizes) == 1:  # with one group to learn from, only its rows can be held out
            sizes = [len(part) for part in values.chunk(5)]
        if len(centred) > centred.shape[1]:
            path = primal_path(centred, values, sizes, strengths)
        else:
            path = dual_path(gram(centred), values, sizes, strengths)
        errors[:, targets] = path.residuals.square().sum(1).nan_to_num(torch.inf)
    return errors
