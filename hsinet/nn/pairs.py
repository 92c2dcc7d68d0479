"""Pairs of rows for rank losses, in memory that grows with the rows and not with their square."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

PARTNERS = 32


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
