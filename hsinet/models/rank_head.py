"""The pairwise-rank multi-task head, straight on the spectra."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from hsinet.errors import InputError, number, whole
from hsinet.evaluation.study import Task
from hsinet.models.base import Model, Pack
from hsinet.nn.pairs import Pairs
from hsinet.nn.rank_head import RankLoss, same_gaps, solve
from hsinet.numerics.arrays import centre_targets, gram, inverse_sd, standardised
from hsinet.numerics.execution import side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.probabilities import common_factor
from hsinet.solvers.ridge import dual_path, kernel_errors, primal_path, ridge_solve, squared_errors

_STRENGTHS = tuple(10 ** (half / 2) for half in range(-18, 3))  # times the spectra's sum of squares


class RankHead(Model):
    """A linear model that also learns the order of pairs, fitted in float64. Missing targets are masked.

    In a user's Trainer it takes classes too: it fits their indicators, and scales the scores as PLS-DA does.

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
    sharpness: Tensor  # (members,) turns the classes' scores into probabilities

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
        if task.classes and not self.lone:
            raise InputError(
                f"rank_head orders numbers, but {task.targets[0]!r} holds classes. Use model=pls."
            )
        super().bind(task)

    def solve(self, pack: Pack) -> None:
        if self.task.classes:
            self.remember(sharpness=common_factor(self._held_out_scores(pack), pack.y, pack.train))
        self._solve(pack)

    def forward(self, x: Tensor) -> Tensor:
        scores = self._scores(x)
        return (scores * self.sharpness[:, None, None]).softmax(-1) if self.task.classes else scores

    def _scores(self, x: Tensor) -> Tensor:
        return self.preprocess.transform(x).squeeze(0) @ self.coefficients + self.intercept

    def _held_out_scores(self, pack: Pack) -> Tensor:
        """(1, rows, classes): a lone model's training rows, each scored by a fit without its inner fold."""
        (member,), folds = pack.members, pack.inner_folds()
        scores = pack.y.new_zeros(1, *pack.y.shape)
        for fold in range(int(folds.max()) + 1):
            train = pack.train & (folds != fold) if folds.max() else pack.train
            self._solve(replace(pack, members=[replace(member, train=train[0].cpu().numpy())], train=train))
            scores[folds == fold] = self._scores(pack.x)[folds == fold]
        return scores

    def _solve(self, pack: Pack) -> None:
        shaped, folds = self.preprocess.fit_transform(pack.x, pack.train), pack.inner_folds()
        deviations, target_mean, variance = centre_targets(pack.y, pack.train)
        y = torch.where(pack.y.isnan(), torch.nan, deviations.mT * inverse_sd(variance)[:, None])

        def fit(member: int) -> tuple[Tensor, Tensor]:
            rows = folds[member].argsort(stable=True)[(~pack.train[member]).sum() :]
            x, mean, gain = standardised(
                shaped[member % len(shaped)].index_select(0, rows), self.preprocess.scale
            )
            weight, intercept = self._fit(x, y[member, rows], folds[member, rows])
            target_std = variance[member].sqrt()
            coefficients = gain[:, None] * weight * target_std
            return coefficients, target_mean[member] + intercept * target_std - mean @ coefficients

        fits = side_by_side(fit, range(len(folds)), y.device)
        coefficients, intercepts = map(torch.stack, zip(*fits, strict=True))
        self.remember(coefficients=coefficients, intercept=intercepts)

    def _fit(self, x: Tensor, y: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
        """One member's weights and intercepts, from standardised rows that are sorted by inner fold."""
        outputs = y.shape[1]
        rank, squared = min(self.rank or outputs, outputs), self.objective.form == "squared"
        ridges = [_Ridge(x, y, folds, rows, targets) for rows, targets in same_gaps(y)]
        if self.alpha is None:
            strengths = x.new_tensor(_STRENGTHS) * torch.linalg.matrix_norm(x).square().clamp(min=1e-300)
            errors = x.new_zeros(len(strengths), outputs)
            for ridge in ridges:
                errors[:, ridge.targets] = ridge.errors(strengths, alone=rank == outputs)
            alpha = strengths[(errors if rank == outputs else errors.sum(1, keepdim=True)).argmin(0)]
            if squared:  # its pair term weakens the penalty by this much
                alpha = alpha * (1 + 2 * self.eta)
        else:
            alpha = x.new_tensor([self.alpha])
        if rank < outputs or not (squared or self.eta == 0):
            eta, most = x.new_tensor([[self.eta]]), x.new_tensor([[rank]])
            weight, intercept = solve(x[None], y[None], alpha[None, None], eta, most, self.objective)
            return weight[0, 0], intercept[0, 0]
        alpha = alpha / (1 + self.eta * self.objective.stiffness(Pairs(y[None]))[0])  # then it is a ridge
        weight, intercept = x.new_zeros(x.shape[1], outputs), x.new_zeros(1, outputs)
        for ridge in ridges:
            weight[:, ridge.targets], intercept[0, ridge.targets] = ridge.fitted(alpha[ridge.targets])
        return weight, intercept


class _Ridge:
    """Ridge regression of the centred ``targets`` that are known in the same ``rows`` of centred spectra."""

    def __init__(self, x: Tensor, y: Tensor, folds: Tensor, rows: Tensor, targets: list[int]) -> None:
        self.x, self.y, self.targets, self.centre = x, y[rows][:, targets], targets, x.new_zeros(x.shape[1])
        if len(self.y) < len(x):
            self.centre = x[rows].mean(0)
            self.x = x[rows].sub_(self.centre)
        self.sizes = folds[rows].unique(return_counts=True)[1].tolist()
        if len(self.sizes) == 1:  # with one group to learn from, only its rows can be held out
            self.sizes = [len(part) for part in self.y.chunk(5)]
        self.wide = len(self.x) <= x.shape[1]

    @cached_property
    def products(self) -> Tensor:
        return gram(self.x if self.wide else self.x.T)

    def errors(self, strengths: Tensor, alone: bool) -> Tensor:
        """Squared errors on the inner folds (strengths, targets). ``alone``: each target only seeks its own best."""
        if self.wide and alone:
            return kernel_errors(self.products, self.y, self.sizes, strengths)
        path, given = (dual_path, self.products) if self.wide else (primal_path, self.x)
        return squared_errors(path(given, self.y, self.sizes, strengths).residuals, pooled=False)

    def fitted(self, alphas: Tensor) -> tuple[Tensor, Tensor]:
        """Weights (bands, targets) and intercepts (targets,), for each target's strength."""
        right = self.y if self.wide else self.x.T @ self.y
        solved = torch.empty_like(right)
        for alpha in alphas.unique():
            solved[:, alphas == alpha] = ridge_solve(self.products, right[:, alphas == alpha], alpha)
        weight = self.x.T @ solved if self.wide else solved
        return weight, -self.centre @ weight
