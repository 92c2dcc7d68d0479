"""The pairwise-rank multi-task head of the slash pine paper: a linear model that also learns the order of rows.

With standardised features G and targets Y of n rows, it minimises

    ‖Y − GB‖² + α‖B‖² + η · n · Σ over targets of the mean pair loss,    rank(B) ≤ r

The pair loss compares the observed difference d of two rows with their predicted difference d̂. On fixed features,
:func:`solve_rank_head` finds B. As a network's last layer, B = UV is trained by gradient descent on the same loss.

A *member* is one fit, such as one fold's. A tensor's member axis lets many fits be solved in one call.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from hsinet.building import store_arguments
from hsinet.errors import InputError, check_choice, check_integer, check_number
from hsinet.evaluation.study import Task
from hsinet.idle import ConfigContext, IdleRule
from hsinet.nn.network import Initial, Weights
from hsinet.numerics.arrays import (
    centre_targets,
    gram,
    inverse_sd,
    standardise_columns,
    targets_by_known_rows,
)
from hsinet.numerics.execution import parallel_map
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.blend import fit_inverse_temperature
from hsinet.solvers.model import Pack, TorchModel
from hsinet.solvers.ridge import dual_path, kernel_errors, primal_path, ridge_solve, squared_errors

PARTNERS = 32  # each row is paired with at most this many others, which keeps the cost linear in the rows
_TOLERANCE = 1e-7  # gradient descent stops when no scaled weight changes by more than this
#: The ridge penalties that are tried, each to be multiplied by the spectra's sum of squares.
_STRENGTHS = tuple(10 ** (half / 2) for half in range(-18, 3))


class RankHeadModel(TorchModel):
    """A linear model that also learns the rows' order. :class:`hsinet.models.RankHead` describes the arguments."""

    coefficients: Tensor  # (members, bands, outputs)
    intercept: Tensor  # (members, 1, outputs)
    sharpness: (
        Tensor  # (members,) the inverse temperature of the softmax that turns class scores into probabilities
    )
    idle_rules = (
        *TorchModel.idle_rules,
        IdleRule(
            "model.loss model.temperature",
            lambda use: use["model.eta"] == 0,
            "while model.eta=0, which turns the pair loss off. Raise model.eta, as in model.eta=0.5.",
        ),
        IdleRule(
            "model.temperature",
            lambda use: use["model.loss"] == "squared",
            "on the squared loss. Add model.loss=logistic.",
        ),
    )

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
        self.objective = RankLoss(loss, temperature)
        self.eta = check_number("model.eta", eta, below=100)
        self.alpha = None if alpha is None else check_number("model.alpha", alpha, least=1e-10)
        self.rank = None if rank is None else check_integer("model.rank", rank)

    @classmethod
    def uses_inner_folds(cls, use: ConfigContext) -> bool:
        """Return whether inner cross-validation is needed, which it is if the ridge penalty must be chosen."""
        return use["model.alpha"] is None

    def check_for_commands(self, task: Task) -> None:
        """Raise ``InputError`` if the target holds classes, which have no order to learn."""
        if task.classes:
            raise InputError(
                f"model=rank_head needs a numeric target, but {task.targets[0]!r} holds classes. Use model=pls."
            )

    def solve(self, pack: Pack) -> None:
        """Solve all fits in ``pack``. For classes, first fit the softmax's temperature to held-out scores."""
        if self.task.classes:
            self.remember(sharpness=fit_inverse_temperature(self._held_out_scores(pack), pack.y, pack.train))
        self._fit_members(pack)

    def forward(self, x: Tensor) -> Tensor:
        """Predict values or class probabilities (members, rows, outputs) from raw spectra (rows, bands)."""
        scores = self._scores(x)
        return (scores * self.sharpness[:, None, None]).softmax(-1) if self.task.classes else scores

    def _scores(self, x: Tensor) -> Tensor:
        """Return the linear model's outputs (members, rows, outputs) for raw spectra, before any softmax."""
        return self.preprocess.transform(x).squeeze(0) @ self.coefficients + self.intercept

    def _held_out_scores(self, pack: Pack) -> Tensor:
        """Return class scores (1, rows, classes) for the training rows, each from a fit without that row's inner fold.

        ``pack`` must describe only one fit (member). The model's coefficients are overwritten.
        """
        (member,) = pack.members
        folds = pack.inner_folds()
        scores = pack.y.new_zeros(1, *pack.y.shape)
        for fold in range(int(folds.max()) + 1):
            train = pack.train & (folds != fold) if folds.max() else pack.train
            self._fit_members(
                replace(pack, members=[replace(member, train=train[0].cpu().numpy())], train=train)
            )
            scores[folds == fold] = self._scores(pack.x)[folds == fold]
        return scores

    def _fit_members(self, pack: Pack) -> None:
        """Solve each fit (member) on standardised data, and store its coefficients in the original units."""
        spectra = self.preprocess.fit_transform(pack.x, pack.train)
        folds = pack.inner_folds()
        deviations, target_mean, variance = centre_targets(pack.y, pack.train)
        y = torch.where(pack.y.isnan(), torch.nan, deviations.mT * inverse_sd(variance)[:, None])

        def fit(member: int) -> tuple[Tensor, Tensor]:
            """Return one fit's coefficients (bands, targets) and intercepts (1, targets), in the original units."""
            # Sort the rows by inner fold. The non-training rows have fold -1, so they come first and are skipped.
            rows = folds[member].argsort(stable=True)[(~pack.train[member]).sum() :]
            x, mean, gain = standardise_columns(
                spectra[member % len(spectra)].index_select(0, rows), self.preprocess.scale
            )
            weight, intercept = self._fit_member(x, y[member, rows], folds[member, rows])
            target_std = variance[member].sqrt()
            coefficients = gain[:, None] * weight * target_std
            return coefficients, target_mean[member] + intercept * target_std - mean @ coefficients

        fits = parallel_map(fit, range(len(folds)), y.device)
        coefficients, intercepts = map(torch.stack, zip(*fits, strict=True))
        self.remember(coefficients=coefficients, intercept=intercepts)

    def _fit_member(self, x: Tensor, y: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights (bands, targets) and intercepts (1, targets) for standardised rows, sorted by fold.

        ``alpha`` is the ridge penalty, and ``eta`` is the weight of the loss on pairs of rows.
        """
        outputs = y.shape[1]
        rank = min(self.rank or outputs, outputs)
        ridges = [_Ridge(x, y, folds, rows, targets) for rows, targets in targets_by_known_rows(y)]
        if self.alpha is None:
            alpha = self._choose_alpha(x, ridges, outputs, per_target=rank == outputs)
        else:
            alpha = x.new_tensor([self.alpha])
        if rank < outputs or (self.objective.form == "logistic" and self.eta != 0):
            eta = x.new_tensor([[self.eta]])
            max_rank = x.new_tensor([[rank]])
            weight, intercept = solve_rank_head(
                x[None], y[None], alpha[None, None], eta, max_rank, self.objective
            )
            return weight[0, 0], intercept[0, 0]

        # At full rank, the squared pair loss gives a ridge regression with a smaller penalty.
        alpha = alpha / (1 + self.eta * self.objective.curvature(Pairs(y[None]))[0])
        weight = x.new_zeros(x.shape[1], outputs)
        intercept = x.new_zeros(1, outputs)
        for ridge in ridges:
            weight[:, ridge.targets], intercept[0, ridge.targets] = ridge.fit(alpha[ridge.targets])
        return weight, intercept

    def _choose_alpha(self, x: Tensor, ridges: list["_Ridge"], outputs: int, per_target: bool) -> Tensor:
        """Return the penalty that suits ridge regression best on the inner folds: ``per_target``, or one for all."""
        strengths = x.new_tensor(_STRENGTHS) * torch.linalg.matrix_norm(x).square().clamp(min=1e-300)
        errors = x.new_zeros(len(strengths), outputs)
        for ridge in ridges:
            errors[:, ridge.targets] = ridge.held_out_errors(strengths, per_target)
        alpha = strengths[(errors if per_target else errors.sum(1, keepdim=True)).argmin(0)]
        # The squared loss on pairs of rows divides the effective penalty by this factor, so multiply by it.
        if self.objective.form == "squared":
            alpha = alpha * (1 + 2 * self.eta)
        return alpha


class _Ridge:
    """A ridge regression for the ``targets`` that are known in the same ``rows``. Spectra and targets come centred."""

    def __init__(self, x: Tensor, y: Tensor, folds: Tensor, rows: Tensor, targets: list[int]) -> None:
        """Keep the ``rows`` of ``x`` and ``y`` where the targets are known, and centre the spectra on those rows."""
        self.x = x
        self.y = y[rows][:, targets]
        self.targets = targets
        self.centre = x.new_zeros(x.shape[1])
        if len(self.y) < len(x):
            self.centre = x[rows].mean(0)
            self.x = x[rows].sub_(self.centre)
        self.sizes = folds[rows].unique(return_counts=True)[1].tolist()
        if len(self.sizes) == 1:  # with only one group, the folds must split its rows
            self.sizes = [len(part) for part in self.y.chunk(5)]
        self.wide = len(self.x) <= x.shape[1]

    @cached_property
    def products(self) -> Tensor:
        """The smaller of the two Gram matrices: XXᵀ for a wide table, and XᵀX otherwise."""
        return gram(self.x if self.wide else self.x.T)

    def held_out_errors(self, strengths: Tensor, per_target: bool) -> Tensor:
        """Return the squared errors (strengths, targets) on the inner folds, for each ridge penalty.

        With ``per_target``, errors need be exact only near each target's own best penalty, which is quicker.
        """
        if not self.wide:
            path = primal_path(self.x, self.y, self.sizes, strengths)
        elif per_target:
            return kernel_errors(self.products, self.y, self.sizes, strengths)
        else:
            path = dual_path(self.products, self.y, self.sizes, strengths)
        return squared_errors(path.residuals, pooled=False)

    def fit(self, alphas: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights (bands, targets) and intercepts (targets,), given each target's ridge penalty."""
        right = self.y if self.wide else self.x.T @ self.y
        solved = torch.empty_like(right)
        for alpha in alphas.unique():
            solved[:, alphas == alpha] = ridge_solve(self.products, right[:, alphas == alpha], alpha)
        weight = self.x.T @ solved if self.wide else solved
        return weight, -self.centre @ weight


class Pairs:
    """The pairs of rows that the rank loss compares, for ``y`` (members, rows, targets). Rows with NaN are left out.

    A target's rows are sorted by value and arranged in a circle. Each row is paired with ``partners`` others at evenly
    spaced distances along the circle. With up to ``2 * partners + 1`` rows, that gives every pair exactly once. With
    more, it is an even sample of near and far pairs. The pairs of one member (one fit) do not depend on other members.
    """

    def __init__(self, y: Tensor, partners: int = PARTNERS) -> None:
        self.y = y
        self.known = ~y.isnan()
        self.count = self.known.sum(1)  # (members, targets)
        self._slots = torch.arange(min(partners, y.shape[1] // 2), device=y.device)
        self._partners = partners

    @cached_property
    def _distance(self) -> Tensor:
        """The distance along the circle of sorted rows from a row to each partner, (members, 1, partners, targets).

        Each row is compared with a few other rows, its partners. Their distances are evenly spaced over
        half the circle.
        """
        half = self.count[:, None, None] // 2
        slot = self._slots[:, None]
        return 1 + torch.where(half > self._partners, (2 * slot + 1) * half // (2 * self._partners), slot)

    @cached_property
    def _circle(self) -> tuple[Tensor, Tensor]:
        """The row numbers in ascending order of the target, repeated so that they wrap around; and each row's rank."""
        order = self.y.argsort(dim=1, stable=True)  # NaN goes last
        places = torch.arange(2 * self.y.shape[1], device=order.device)[:, None]
        return order.gather(1, places % self.count.clamp(min=1)[:, None]), order.argsort(dim=1)

    def _rows_at_distance(self, distance: Tensor) -> Tensor:
        """Return the rows (members, rows, partners, targets) that lie ``distance`` further along the sorted circle."""
        sorted_rows, rank = self._circle
        positions = rank[:, :, None] + distance
        return sorted_rows.gather(1, positions.flatten(1, 2)).view_as(positions)

    @cached_property
    def _partner_rows(self) -> Tensor:
        """The numbers of the rows that each row is compared with (its partners), (members, rows, partners, targets)."""
        return self._rows_at_distance(self._distance)

    @cached_property
    def _rows_with_partner(self) -> Tensor:
        """The numbers of the rows that have each row as their partner, (members, rows, partners, targets)."""
        return self._rows_at_distance((-self._distance) % self.count.clamp(min=1)[:, None, None])

    @cached_property
    def _signs_and_weights(self) -> tuple[Tensor, Tensor]:
        """The sign of each pair's observed difference, and the pair's weight in the mean. Tied pairs have no weight.

        Both are (members, rows, partners, targets).
        """
        count = self.count[:, None, None]
        used = self.known[:, :, None] & (self._slots[:, None] < count // 2)
        sign = _differences(self.y.nan_to_num(), self._partner_rows).sign() * used
        weight = sign.abs() / (1 + (2 * self._distance == count))  # opposite rows are paired twice
        return sign, weight / weight.sum((1, 2), keepdim=True).clamp(min=0.5)

    def _sum_as_partner(self, per_pair: Tensor) -> Tensor:
        """For each row, sum ``per_pair`` over the pairs in which that row is the second row (the partner).

        The result is (..., members, rows, targets).
        """
        return per_pair.gather(-3, self._rows_with_partner.expand_as(per_pair)).sum(-2) * self.known

    def _mean_over_pairs(self, per_pair: Tensor) -> Tensor:
        """Return the weighted mean (..., members, targets) of a value that is given for each pair."""
        return (per_pair * self._signs_and_weights[1]).sum((-3, -2))

    def _margins(self, predicted: Tensor) -> Tensor:
        """Return each pair's predicted difference, with a positive sign if the predicted order is correct."""
        return self._signs_and_weights[0] * _Differences.apply(predicted, self)

    def errors(self, predicted: Tensor) -> Tensor:
        """Return ``predicted − y`` (..., members, rows, targets), with 0 where y is missing."""
        return torch.where(self.known, predicted - self.y.nan_to_num(), 0)

    def squared(self, predicted: Tensor) -> Tensor:
        """Return the mean squared error of the differences between all pairs of rows, (..., members, targets).

        It equals twice the variance of the rows' errors, so no pairs need to be formed.
        """
        errors = self.errors(predicted)
        centred = (errors - errors.sum(-2, keepdim=True) / self.count.clamp(min=1)[:, None]) * self.known
        return 2 * centred.square().sum(-2) / (self.count - 1).clamp(min=1)

    def logistic(self, predicted: Tensor, temperature: float) -> Tensor:
        """Return the logistic ranking loss (..., members, targets): the mean of softplus(−margin / temperature).

        A pair's margin is its predicted difference times the sign of its observed difference. Tied pairs are left out.
        """
        return self._mean_over_pairs(softplus(-self._margins(predicted) / temperature))

    def discordance(self, predicted: Tensor) -> Tensor:
        """Return the fraction of untied pairs that are predicted in the wrong order, (..., members, targets).

        A predicted tie counts as half wrong.
        """
        sign, weight = self._signs_and_weights
        agreement = _differences(predicted, self._partner_rows).sign_().mul_(sign * weight).sum(-3).sum(-2)
        return (weight.sum((1, 2)) - agreement) / 2

    def largest_row_share(self) -> Tensor:
        """Return the largest fraction of the untied pairs that any one row takes part in, (members, targets)."""
        weight = self._signs_and_weights[1]
        return (weight.sum(2) + self._sum_as_partner(weight)).amax(1)


class _Differences(torch.autograd.Function):
    """Each row's value minus its partners' values, with a gradient that is repeatable on a GPU.

    Autograd's own gradient would use ``scatter_add``, which a GPU sums in no fixed order.
    """

    @staticmethod
    def forward(context: Any, values: Tensor, pairs: Pairs) -> Tensor:
        context.pairs = pairs
        return _differences(values, pairs._partner_rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Return each row's gradient: the sum over the pairs where it is first, minus the sum where it is second."""
        return gradient.sum(-2) - context.pairs._sum_as_partner(gradient), None


def _differences(values: Tensor, partners: Tensor) -> Tensor:
    """Return each row's value minus the values of the rows that it is paired with (its ``partners``).

    The result is (..., members, rows, partners, targets).
    """
    partner_values = values.gather(-2, partners.flatten(1, 2).expand(*values.shape[:-3], -1, -1, -1))
    return values[..., None, :] - partner_values.unflatten(-2, partners.shape[1:3])


@dataclass(frozen=True)
class RankLoss:
    """The squared error plus ``eta`` times a loss on pairs of rows.

    For an observed difference d and a predicted difference d̂, the pair loss is (d − d̂)² in the ``squared`` form,
    and softplus(−sign(d) · d̂ / temperature) in the ``logistic`` form.
    """

    form: str = "logistic"
    temperature: float = 0.5

    def __post_init__(self) -> None:
        check_choice("The rank head's loss", self.form, ("logistic", "squared"))
        check_number("The rank head's temperature", self.temperature, least=0.01)

    def __call__(self, predicted: Tensor, pairs: Pairs, eta: Tensor | float) -> Tensor:
        """Return the loss (..., members) of ``predicted`` (..., members, rows, targets), without the ridge penalty."""
        is_squared = self.form == "squared"
        pair_loss = pairs.squared(predicted) if is_squared else pairs.logistic(predicted, self.temperature)
        return pairs.errors(predicted).square().sum((-2, -1)) + eta * (pairs.count * pair_loss).sum(-1)

    def curvature(self, pairs: Pairs) -> Tensor:
        """Return the pair loss's second derivative (members, targets), as a multiple of the squared error's.

        It is exact for the squared form, and an upper bound for the logistic one.
        """
        count = pairs.count.to(pairs.y.dtype)
        if self.form == "squared":
            return 2 * count / (count - 1).clamp(min=1)
        return count * pairs.largest_row_share() / (4 * self.temperature**2)


class LowRankHead:
    """A last layer with low-rank weights B = UV, whose loss also compares the pairs of rows within each batch.

    ``alpha`` is relative to the mean squared error, so it does not depend on the batch size.
    """

    idle_rules = (
        IdleRule(
            "model.head.loss model.head.temperature",
            lambda use: use["model.head.eta"] == 0,
            "while model.head.eta=0, which turns the pair loss off. Raise model.head.eta, as in model.head.eta=0.5.",
        ),
        IdleRule(
            "model.head.temperature",
            lambda use: use["model.head.loss"] == "squared",
            "on the squared loss. Add model.head.loss=logistic.",
        ),
    )

    @store_arguments
    def __init__(
        self,
        loss: str = "logistic",
        eta: float = 0.5,
        alpha: float = 0.0,
        rank: int | None = None,
        temperature: float = 0.5,
    ) -> None:
        self.objective = RankLoss(loss, temperature)
        self.eta = check_number("model.head.eta", eta)
        self.alpha = check_number("model.head.alpha", alpha)
        self.rank = None if rank is None else check_integer("model.head.rank", rank)

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        """Draw the initial weights of the low-rank last layer UV.

        U is zero, so the network first predicts the training mean. V has orthonormal rows.
        """
        rank = min(self.rank or outputs, outputs)
        return {
            "head_u": np.zeros((features, rank), np.float32),
            "head_v": np.linalg.qr(rng.standard_normal((outputs, rank)))[0].T.astype(np.float32, order="C"),
            "head_bias": np.zeros((1, outputs), np.float32),
        }

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        """Return ``features @ U @ V + bias`` for each network: (networks, batch, outputs)."""
        return torch.baddbmm(weights["head_bias"], features @ weights["head_u"], weights["head_v"])

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        """Return each network's loss (networks,): the rank loss per known target, plus a ridge penalty on UV."""
        pairs = Pairs(torch.where(share > 0, target, torch.nan))
        fit = self.objective(output.to(target.dtype), pairs, self.eta) / pairs.count.sum(1).clamp(min=1)
        return fit + self.alpha * (weights["head_u"] @ weights["head_v"]).square().sum((1, 2))


def solve_rank_head(
    x: Tensor, y: Tensor, alpha: Tensor, eta: Tensor, rank: Tensor, loss: RankLoss, steps: int = 100
) -> tuple[Tensor, Tensor]:
    """Fit a low-rank ridge regression with an added loss on pairs of rows (the rank head) to fixed features.

    Several members (fits, each with its own rows) and several settings are solved at once.

    The squared pair loss has a closed-form solution: the pair term only rescales α, and the rank is truncated along
    the leading directions of the fit (Mukherjee and Zhu 2011). The logistic loss, and a truncated rank with targets
    missing in different rows, continue from there by projected gradient descent, preconditioned by that solution.

    Args:
        x: (members, rows, features).
        y: (members, rows, targets), with NaN where a target is missing or a row is not the member's.
        alpha: The ridge penalty. It has the shape of ``eta`` and a last axis of length 1 or, at full rank, targets.
        eta: (settings, members) or (settings, 1), the weight of the pair loss.
        rank: The largest rank of the weights, with the shape of ``eta``.
        steps: The largest number of gradient steps.

    Returns:
        The weights (settings, members, features, targets) and the intercepts (settings, members, 1, targets).
    """
    pairs = Pairs(y)
    has_pair_loss = bool(eta.any())
    curvature = 1 + eta[..., None] * (loss.curvature(pairs) if has_pair_loss else torch.zeros_like(y[:, 0]))
    is_logistic = has_pair_loss and loss.form == "logistic"
    penalty = alpha / (torch.ones_like(curvature) if is_logistic else curvature)
    axes = _PrincipalAxes(x, pairs.known.any(2))
    weight, intercept = _solve_ridge(x, y, penalty, axes)

    # Each member follows its own settings and stops by itself, so its result does not depend on the others.
    is_truncated = rank < y.shape[2]
    needs_descent = (eta > 0) & (loss.form == "logistic")
    if (is_truncated | needs_descent).any():
        has_uneven_gaps = (pairs.known != pairs.known.any(2, keepdim=True)).flatten(1).any(1)
        running = (needs_descent | is_truncated & has_uneven_gaps)[..., None, None]
        alpha = alpha[..., None, :]
        curvature = curvature.amax(-1)[..., None, None]
        metric = curvature * axes.eigenvalues + alpha
        coordinates = _truncate_rank(axes.from_features(weight), metric, rank)
        for _ in range(steps):
            if not running.any():
                break
            predicted = _multiply(axes.scores, coordinates) + intercept
            gradient = (
                _half_gradient(loss, predicted, pairs, eta) if has_pair_loss else pairs.errors(predicted)
            )
            shift = axes.mean(gradient) / curvature * running
            step = (_multiply(axes.scores.mT, gradient) + alpha * coordinates) / metric
            previous = coordinates
            coordinates = torch.where(running, _truncate_rank(coordinates - step, metric, rank), previous)
            intercept = intercept - shift
            change = torch.cat([(coordinates - previous) * metric.sqrt(), shift], -2)
            running = running & (change.abs().amax((-2, -1), keepdim=True) >= _TOLERANCE)
        is_refined = (is_truncated | needs_descent)[..., None, None]
        weight = torch.where(is_refined, axes.to_features(coordinates), weight)
    return weight, intercept - axes.centre @ weight


def _solve_ridge(x: Tensor, y: Tensor, penalty: Tensor, shared: "_PrincipalAxes") -> tuple[Tensor, Tensor]:
    """Fit a ridge regression of each target on its known rows, at each ``penalty`` (settings, members, targets).

    Returns:
        The weights (settings, members, features, targets), and the intercepts for ``x - shared.centre``.
    """
    target_sets = targets_by_known_rows(y)
    weight = x.new_zeros(*penalty.shape[:2], x.shape[2], y.shape[2])
    intercept = x.new_zeros(*penalty.shape[:2], 1, y.shape[2])
    for rows, targets in target_sets:
        axes = shared if len(target_sets) == 1 else _PrincipalAxes(x, rows)
        values = y[..., targets].nan_to_num()
        coordinates = axes.scores.mT @ values / (axes.eigenvalues + penalty[..., None, targets])
        weight[..., targets] = axes.to_features(coordinates)
        intercept[..., targets] = axes.mean(values) + (shared.centre - axes.centre) @ weight[..., targets]
    return weight, intercept


@torch.enable_grad()
def _half_gradient(loss: RankLoss, predicted: Tensor, pairs: Pairs, eta: Tensor) -> Tensor:
    """Return half the gradient of the rank loss with respect to the predictions."""
    return torch.autograd.grad(loss(predicted.requires_grad_(), pairs, eta).sum() / 2, predicted)[0]


class _PrincipalAxes:
    """The principal axes of ``x`` (members, rows, features). Each member (fit) uses the rows that ``rows`` marks.

    They come from the eigendecomposition of the smaller of XᵀX and XXᵀ.
    """

    def __init__(self, x: Tensor, rows: Tensor) -> None:
        """Centre each fit's rows and decompose them. Eigenvalues that are only rounding error become zero."""
        self._rows = rows[..., None].to(x.dtype)
        self.centre = self.mean(x)
        self._x = x = (x - self.centre) * self._rows
        self._wide = x.shape[2] > x.shape[1]
        eigenvalues, self._axes = torch.linalg.eigh(gram(x if self._wide else x.mT))
        eigenvalues = eigenvalues * (eigenvalues > 1e-14 * eigenvalues[:, -1:])
        self.eigenvalues = eigenvalues[..., None]  # (members, axes, 1)
        self.scores = self._axes * eigenvalues.sqrt()[:, None] if self._wide else x @ self._axes
        self._inverse_roots = torch.where(self.eigenvalues > 0, self.eigenvalues.rsqrt(), 0)

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean (..., members, 1, columns) of ``values`` over the own rows of each member (fit)."""
        return self._rows.mT @ values / self._rows.sum(1, keepdim=True).clamp(min=1)

    def to_features(self, coordinates: Tensor) -> Tensor:
        """Convert regression weights on the principal axes to weights on the original features."""
        if self._wide:
            return _multiply(self._x.mT, _multiply(self._axes, coordinates * self._inverse_roots))
        return _multiply(self._axes, coordinates)

    def from_features(self, weight: Tensor) -> Tensor:
        """Convert regression weights on the original features to weights on the principal axes."""
        if self._wide:
            return _multiply(self._axes.mT, _multiply(self._x, weight)) * self._inverse_roots
        return _multiply(self._axes.mT, weight)


def _multiply(matrix: Tensor, settings: Tensor) -> Tensor:
    """Multiply each fit's matrix (members, i, j) by ``settings`` (settings, members, j, targets), without copies."""
    return torch.einsum("mij,smjt->smit", matrix, settings)


def _truncate_rank(weights: Tensor, metric: Tensor, rank: Tensor) -> Tensor:
    """Return the weights of at most rank ``rank`` that are nearest to ``weights`` (..., axes, targets).

    ``metric`` gives each axis's weight in the squared distance.
    """
    targets = weights.shape[-1]
    if (rank >= targets).all():
        return weights
    directions = torch.linalg.eigh(weights.mT @ (metric * weights))[1]
    kept = directions * (torch.arange(targets, 0, -1, device=weights.device) <= rank[..., None, None])
    return torch.where(rank[..., None, None] < targets, weights @ (kept @ kept.mT), weights)
