"""The pairwise-rank multi-task head of the slash pine paper, over the member axis.

With standardised features G and targets Y, it minimises

    ‖Y − GB‖² + α‖B‖² + η · n · Σ over targets of the mean pair loss,    rank(B) ≤ r

On fixed features :func:`solve` finds B. Under a network, B = UV is trained by gradient on the same loss.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from hsinet.building import keeps_arguments
from hsinet.errors import InputError, number, one_of, whole
from hsinet.evaluation.study import Task
from hsinet.idle import IdleRule, Use
from hsinet.nn.network import Initial, Weights
from hsinet.numerics.arrays import centre_targets, gram, inverse_sd, standardised
from hsinet.numerics.execution import side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.blend import common_factor
from hsinet.solvers.model import Pack, TorchModel
from hsinet.solvers.ridge import dual_path, kernel_errors, primal_path, ridge_solve, squared_errors

PARTNERS = 32
_TOLERANCE = 1e-7
_STRENGTHS = tuple(10 ** (half / 2) for half in range(-18, 3))  # times the spectra's sum of squares


class RankHeadModel(TorchModel):
    """The head straight on the spectra. :class:`hsinet.models.RankHead` describes the arguments."""

    coefficients: Tensor  # (members, bands, outputs)
    intercept: Tensor  # (members, 1, outputs)
    sharpness: Tensor  # (members,) turns the classes' scores into probabilities
    idle_rules = (
        *TorchModel.idle_rules,
        IdleRule(
            "model.loss model.temperature",
            lambda use: use["model.eta"] == 0,
            "while the pair loss has no weight. Raise model.eta.",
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
        self.objective, self.eta = RankLoss(loss, temperature), number("model.eta", eta, below=100)
        self.alpha = None if alpha is None else number("model.alpha", alpha, least=1e-10)
        self.rank = None if rank is None else whole("model.rank", rank)

    @classmethod
    def uses_inner_folds(cls, use: Use) -> bool:
        return use["model.alpha"] is None

    def check_for_commands(self, task: Task) -> None:
        if task.classes:
            raise InputError(
                f"rank_head orders numbers, but {task.targets[0]!r} holds classes. Use model=pls."
            )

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
        """(1, rows, classes): the one member's training rows, each scored by a fit without its inner fold."""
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


class Pairs:
    """Pairs among the known rows of ``y`` (members, rows, targets), where NaN marks a row to pass over.

    A target's rows are sorted round a circle, and each meets ``partners`` others at evenly spaced distances. Up to
    ``2 * partners + 1`` rows, that is every pair exactly once. Beyond, it is an even sample of near and far pairs.
    The pairs of one member do not depend on the others.
    """

    def __init__(self, y: Tensor, partners: int = PARTNERS) -> None:
        self.y, self.known = y, ~y.isnan()
        self.count = self.known.sum(1)  # (members, targets)
        self._slots = torch.arange(min(partners, y.shape[1] // 2), device=y.device)
        self._partners = partners

    @cached_property
    def _distance(self) -> Tensor:
        """How far round the circle each partner is, (members, 1, partners, targets)."""
        half, slot = self.count[:, None, None] // 2, self._slots[:, None]
        return 1 + torch.where(half > self._partners, (2 * slot + 1) * half // (2 * self._partners), slot)

    @cached_property
    def _circle(self) -> tuple[Tensor, Tensor]:
        """The row at each place of two laps of the circle, and each row's place on the first."""
        order = self.y.argsort(dim=1, stable=True)  # NaN goes last
        places = torch.arange(2 * self.y.shape[1], device=order.device)[:, None]
        return order.gather(1, places % self.count.clamp(min=1)[:, None]), order.argsort(dim=1)

    def _rows_at(self, distance: Tensor) -> Tensor:
        """The rows that lie so far on from each row, (members, rows, partners, targets)."""
        laps, place = self._circle
        places = place[:, :, None] + distance
        return laps.gather(1, places.flatten(1, 2)).view_as(places)

    @cached_property
    def _ahead(self) -> Tensor:
        """Each row's partners."""
        return self._rows_at(self._distance)

    @cached_property
    def _behind(self) -> Tensor:
        """The rows that have each row as their partner."""
        return self._rows_at((-self._distance) % self.count.clamp(min=1)[:, None, None])

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor]:
        """The sign of each pair's difference, and its weight, (members, rows, partners, targets)."""
        count = self.count[:, None, None]
        used = self.known[:, :, None] & (self._slots[:, None] < count // 2)
        sign = _differences(self.y.nan_to_num(), self._ahead).sign() * used
        weight = sign.abs() / (1 + (2 * self._distance == count))  # rows face to face meet twice
        return sign, weight / weight.sum((1, 2), keepdim=True).clamp(min=0.5)

    def _received(self, per_pair: Tensor) -> Tensor:
        """Each row's sum (..., members, rows, targets) over the pairs in which it is the partner."""
        return per_pair.gather(-3, self._behind.expand_as(per_pair)).sum(-2) * self.known

    def _mean(self, per_pair: Tensor) -> Tensor:
        return (per_pair * self._layout[1]).sum((-3, -2))

    def _margins(self, predicted: Tensor) -> Tensor:
        return self._layout[0] * _Differences.apply(predicted, self)

    def errors(self, predicted: Tensor) -> Tensor:
        """``predicted − y`` (..., members, rows, targets), and 0 where y is missing."""
        return torch.where(self.known, predicted - self.y.nan_to_num(), 0)

    def squared(self, predicted: Tensor) -> Tensor:
        """The mean of (d − d̂)² over all pairs (..., members, targets), which is twice the errors' variance."""
        errors = self.errors(predicted)
        centred = (errors - errors.sum(-2, keepdim=True) / self.count.clamp(min=1)[:, None]) * self.known
        return 2 * centred.square().sum(-2) / (self.count - 1).clamp(min=1)

    def logistic(self, predicted: Tensor, temperature: float) -> Tensor:
        """The mean of softplus(−sign(d) · d̂ / τ) over untied pairs (..., members, targets)."""
        return self._mean(softplus(-self._margins(predicted) / temperature))

    def discordance(self, predicted: Tensor) -> Tensor:
        """The share of untied pairs in the wrong order (..., members, targets); a predicted tie counts half."""
        sign, weight = self._layout
        agreement = _differences(predicted, self._ahead).sign_().mul_(sign * weight).sum(-3).sum(-2)
        return (weight.sum((1, 2)) - agreement) / 2

    def crowding(self) -> Tensor:
        """The largest share of the untied pairs that one row is in (members, targets)."""
        weight = self._layout[1]
        return (weight.sum(2) + self._received(weight)).amax(1)


class _Differences(torch.autograd.Function):
    """Each row less its partners. Autograd would scatter the gradient, in an order that a GPU does not repeat."""

    @staticmethod
    def forward(context: Any, values: Tensor, pairs: Pairs) -> Tensor:
        context.pairs = pairs
        return _differences(values, pairs._ahead)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        return slope.sum(-2) - context.pairs._received(slope), None


def _differences(values: Tensor, partners: Tensor) -> Tensor:
    theirs = values.gather(-2, partners.flatten(1, 2).expand(*values.shape[:-3], -1, -1, -1))
    return values[..., None, :] - theirs.unflatten(-2, partners.shape[1:3])


@dataclass(frozen=True)
class RankLoss:
    """The squared error plus ``eta`` times a pair loss: (d − d̂)², or softplus(−sign(d) · d̂ / temperature)."""

    form: str = "logistic"
    temperature: float = 0.5

    def __post_init__(self) -> None:
        one_of("The head's loss", self.form, ("logistic", "squared"))
        number("The head's temperature", self.temperature, least=0.01)

    def __call__(self, predicted: Tensor, pairs: Pairs, eta: Tensor | float) -> Tensor:
        """The objective without its ridge term (..., members), for ``predicted`` (..., members, rows, targets)."""
        ordering = (
            pairs.squared(predicted)
            if self.form == "squared"
            else pairs.logistic(predicted, self.temperature)
        )
        return pairs.errors(predicted).square().sum((-2, -1)) + eta * (pairs.count * ordering).sum(-1)

    def stiffness(self, pairs: Pairs) -> Tensor:
        """The pair term's curvature (members, targets), as a multiple of the squared error's.

        It is exact for the squared form, and an upper bound for the logistic one.
        """
        count = pairs.count.to(pairs.y.dtype)
        if self.form == "squared":
            return 2 * count / (count - 1).clamp(min=1)
        return count * pairs.crowding() / (4 * self.temperature**2)


class LowRankHead:
    """The head as a network's last layer, B = UV. Pairs are formed within each batch.

    ``alpha`` is relative to the mean squared error, so it does not depend on the batch size.
    """

    idle_rules = (
        IdleRule(
            "model.head.loss model.head.temperature",
            lambda use: use["model.head.eta"] == 0,
            "while the pair loss has no weight. Raise model.head.eta.",
        ),
        IdleRule(
            "model.head.temperature",
            lambda use: use["model.head.loss"] == "squared",
            "on the squared loss. Add model.head.loss=logistic.",
        ),
    )

    @keeps_arguments
    def __init__(
        self,
        loss: str = "logistic",
        eta: float = 0.5,
        alpha: float = 0.0,
        rank: int | None = None,
        temperature: float = 0.5,
    ) -> None:
        self.objective = RankLoss(loss, temperature)
        self.eta, self.alpha = number("model.head.eta", eta), number("model.head.alpha", alpha)
        self.rank = None if rank is None else whole("model.head.rank", rank)

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        """U is zero, so the network starts at the training mean; the rows of V are orthonormal."""
        rank = min(self.rank or outputs, outputs)
        return {
            "head_u": np.zeros((features, rank), np.float32),
            "head_v": np.linalg.qr(rng.standard_normal((outputs, rank)))[0].T.astype(np.float32, order="C"),
            "head_bias": np.zeros((1, outputs), np.float32),
        }

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return torch.baddbmm(weights["head_bias"], features @ weights["head_u"], weights["head_v"])

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        pairs = Pairs(torch.where(share > 0, target, torch.nan))
        fit = self.objective(output.to(target.dtype), pairs, self.eta) / pairs.count.sum(1).clamp(min=1)
        return fit + self.alpha * (weights["head_u"] @ weights["head_v"]).square().sum((1, 2))


def solve(
    x: Tensor, y: Tensor, alpha: Tensor, eta: Tensor, rank: Tensor, loss: RankLoss, steps: int = 100
) -> tuple[Tensor, Tensor]:
    """Weights (settings, members, features, targets) and intercepts (settings, members, 1, targets).

    ``x`` is (members, rows, features) and ``y`` (members, rows, targets), with NaN where a target is missing or a
    row is not the member's. ``eta`` and ``rank`` are (settings, members) or (settings, 1). ``alpha`` has a
    further axis, of length 1 or, if the rank is not cut, one for each target.

    The squared form has a closed form: the pair term only rescales α, and the rank is cut along the leading
    directions of the fit (Mukherjee and Zhu 2011). The logistic form, and a cut rank with targets missing in
    different rows, go on from there by projected gradient descent, preconditioned by that closed form.
    """
    pairs = Pairs(y)
    ordered = bool(eta.any())
    stiffness = 1 + eta[..., None] * (loss.stiffness(pairs) if ordered else torch.zeros_like(y[:, 0]))
    logistic = ordered and loss.form == "logistic"
    penalty = alpha / (torch.ones_like(stiffness) if logistic else stiffness)
    shared = _Basis(x, pairs.known.any(2))
    patterns = same_gaps(y)

    weight = x.new_zeros(*penalty.shape[:2], x.shape[2], y.shape[2])
    intercept = x.new_zeros(*penalty.shape[:2], 1, y.shape[2])
    for rows, targets in patterns:
        basis = shared if len(patterns) == 1 else _Basis(x, rows)
        values = y[..., targets].nan_to_num()
        along = basis.scores.mT @ values / (basis.spectrum + penalty[..., None, targets])
        weight[..., targets] = basis.to_features(along)
        intercept[..., targets] = basis.mean(values) + (shared.centre - basis.centre) @ weight[..., targets]

    # Each member goes by its own settings and stops by itself, so that none changes a bit of another's fit.
    cut, descends = rank < y.shape[2], (eta > 0) & (loss.form == "logistic")
    if (cut | descends).any():
        uneven = (pairs.known != pairs.known.any(2, keepdim=True)).flatten(1).any(1)
        moving = (descends | cut & uneven)[..., None, None]
        alpha, curvature = alpha[..., None, :], stiffness.amax(-1)[..., None, None]
        metric = curvature * shared.spectrum + alpha
        along = _cut(shared.from_features(weight), metric, rank)
        for _ in range(steps):
            if not moving.any():
                break
            predicted = _times(shared.scores, along) + intercept
            slope = _slope(loss, predicted, pairs, eta) if ordered else pairs.errors(predicted)
            before, shift = along, shared.mean(slope) / curvature * moving
            along = _cut(along - (_times(shared.scores.mT, slope) + alpha * along) / metric, metric, rank)
            along, intercept = torch.where(moving, along, before), intercept - shift
            change = torch.cat([(along - before) * metric.sqrt(), shift], -2)
            moving = moving & (change.abs().amax((-2, -1), keepdim=True) >= _TOLERANCE)
        weight = torch.where((cut | descends)[..., None, None], shared.to_features(along), weight)
    return weight, intercept - shared.centre @ weight


@torch.enable_grad()
def _slope(loss: RankLoss, predicted: Tensor, pairs: Pairs, eta: Tensor) -> Tensor:
    """Half the objective's gradient by the predictions."""
    return torch.autograd.grad(loss(predicted.requires_grad_(), pairs, eta).sum() / 2, predicted)[0]


def same_gaps(y: Tensor) -> list[tuple[Tensor, list[int]]]:
    """Each set of targets that are known in the same rows of ``y`` (..., rows, targets), after those rows' mask."""
    known, sets = ~y.isnan(), dict[bytes, list[int]]()
    for target in range(y.shape[-1]):
        if known[..., target].any():
            sets.setdefault(known[..., target].cpu().numpy().tobytes(), []).append(target)
    return [(known[..., targets[0]], targets) for targets in sets.values()]


class _Basis:
    """The principal axes of each member's rows, from the smaller of XᵀX and XXᵀ."""

    def __init__(self, x: Tensor, rows: Tensor) -> None:
        self._rows = rows[..., None].to(x.dtype)
        self.centre = self.mean(x)
        self._x = x = (x - self.centre) * self._rows
        self._wide = x.shape[2] > x.shape[1]
        spectrum, self._axes = torch.linalg.eigh(gram(x if self._wide else x.mT))
        spectrum = spectrum * (spectrum > 1e-14 * spectrum[:, -1:])
        self.spectrum = spectrum[..., None]  # (members, axes, 1)
        self.scores = self._axes * spectrum.sqrt()[:, None] if self._wide else x @ self._axes
        self._unit = torch.where(self.spectrum > 0, self.spectrum.rsqrt(), 0)

    def mean(self, values: Tensor) -> Tensor:
        return self._rows.mT @ values / self._rows.sum(1, keepdim=True).clamp(min=1)

    def to_features(self, along: Tensor) -> Tensor:
        return (
            _times(self._x.mT, _times(self._axes, along * self._unit))
            if self._wide
            else _times(self._axes, along)
        )

    def from_features(self, weight: Tensor) -> Tensor:
        if self._wide:
            return _times(self._axes.mT, _times(self._x, weight)) * self._unit
        return _times(self._axes.mT, weight)


def _times(matrix: Tensor, settings: Tensor) -> Tensor:
    """``matrix @ settings`` without a copy of the matrix for each setting."""
    return torch.einsum("mij,smjt->smit", matrix, settings)


def _cut(along: Tensor, metric: Tensor, rank: Tensor) -> Tensor:
    """The nearest weights of the given rank, in the objective's own metric."""
    targets = along.shape[-1]
    if (rank >= targets).all():
        return along
    directions = torch.linalg.eigh(along.mT @ (metric * along))[1]
    kept = directions * (torch.arange(targets, 0, -1, device=along.device) <= rank[..., None, None])
    return torch.where(rank[..., None, None] < targets, along @ (kept @ kept.mT), along)
