"""The pairwise-rank multi-task head of the slash pine paper, over the member axis.

With standardised features G and targets Y, it minimises

    ‖Y − GB‖² + α‖B‖² + η · n · Σ over targets of the mean pair loss,    rank(B) ≤ r

On fixed features :func:`solve` finds B. Under a network, B = UV is trained by gradient on the same loss.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hsinet.building import keeps_arguments
from hsinet.errors import number, one_of, whole
from hsinet.nn.layers import Initial, Weights
from hsinet.nn.pairs import Pairs
from hsinet.numerics.arrays import gram

_TOLERANCE = 1e-7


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
