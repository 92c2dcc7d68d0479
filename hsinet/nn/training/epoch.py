"""One epoch of a pack of networks, as a function of fixed tensors.

Shuffling, dropout, updates, validation and keeping the best weights all happen on the device, so a GPU can replay
an epoch as a graph. Three rules hold in every piece: no Python value changes from call to call, tensors are written
to and never replaced, and nothing is copied from or to the host.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.nn.net import Batch, Net
from hsinet.nn.training.batches import TrainingData
from hsinet.nn.training.draws import LIMIT, draw
from hsinet.nn.training.optimizer import clip_by_member
from hsinet.nn.training.updates import Updates, UpdateSettings
from hsinet.numerics.arrays import padded_rows

Piece = Callable[[], None]

PIECE_STEPS = 128  # a longer epoch repeats a piece of so many steps, which keeps its graphs small


@dataclass(frozen=True, eq=False)
class NetworkPlan:
    """How one network is trained."""

    key: int  # of its random numbers
    rows: np.ndarray  # (all rows,) bool: those that it trains on
    validation_rows: np.ndarray  # (all rows,) bool: those that tell it when to stop, if it stops early
    steps: int  # in an epoch; it sits out the pack's further steps
    recipe: UpdateSettings
    activation: str
    dropout: float
    patience: int | None  # None unless it stops early
    generator: np.random.Generator | None = None  # in place of ``key``, in a sweep that 0.1 began
    noise: float = 0.0  # the SD of that on its inputs


@dataclass(frozen=True, eq=False)
class TrainingState:
    """What training changes, besides the optimisers' state. All but ``epoch`` have the network axis first."""

    weights: dict[str, Tensor]
    best: dict[str, Tensor]  # empty if no network stops early
    least: Tensor  # the lowest validation loss so far
    waited: Tensor  # epochs since then; infinite once diverged
    recent: Tensor  # (networks, the last few epochs, 3): training loss, validation loss, and ``waited``
    epoch: Tensor  # (1,)

    @classmethod
    def at_start(cls, weights: dict[str, Tensor], stopping: bool, remembered: int) -> "TrainingState":
        some = next(iter(weights.values()))
        best = {name: weight.clone() for name, weight in weights.items() if stopping}
        waited, recent = some.new_zeros(len(some)), some.new_zeros(len(some), remembered, 3)
        return cls(weights, best, waited + torch.inf, waited, recent, some.new_zeros(1, dtype=torch.long))

    def __getitem__(self, networks: Tensor) -> "TrainingState":
        weights, best = ({name: kind[name][networks] for name in kind} for kind in (self.weights, self.best))
        return TrainingState(
            weights, best, self.least[networks], self.waited[networks], self.recent[networks], self.epoch
        )

    def tensors(self) -> list[Tensor]:
        return [*self.weights.values(), *self.best.values(), self.least, self.waited, self.recent, self.epoch]


class Epoch:
    """An epoch of some networks. Calling its ``pieces`` in order runs it; a short epoch is a single piece."""

    def __init__(
        self,
        net: Net,
        data: TrainingData,
        plans: Sequence[NetworkPlan],
        progress: TrainingState,
        updates: Updates,
        learnable: Sequence[str],
        batch_size: int,
        clip: float | None,
    ) -> None:
        self.net, self.data, self.progress, self.updates = net, data, progress, updates
        self.plans, self.learnable, self.batch_size, self.clip = plans, learnable, batch_size, clip
        device, steps = data.spectra.device, [plan.steps for plan in plans]

        def tensor(values: list[object]) -> Tensor:
            return torch.as_tensor(np.array(values), device=device)

        self.keys = tensor([[plan.key] for plan in plans])
        self.stops = tensor([plan.patience is not None for plan in plans])
        self.patience = tensor([plan.patience or 1 for plan in plans])
        self.rows, known = padded_rows(tensor([plan.rows for plan in plans]))
        self.row_counts = known.sum(1, keepdim=True).clamp(min=1)
        self.slots = torch.arange(max(steps) * batch_size, device=device)
        self.counted = self.row_counts[:, 0]  # the rows that an epoch's loss is the mean of
        self.padding = self.slots >= self.row_counts
        self.refill = self.slots % self.row_counts  # a last batch is filled up with rows from the first
        self.validation_rows, real = padded_rows(tensor([plan.validation_rows for plan in plans]))
        self.validation_targets = data.targets(self.validation_rows, real)

        # What the pieces hand on: the rows and their draws (2, steps, networks, batch), the next step, the losses.
        self.batches = self.slots.new_zeros(2, max(steps), len(plans), batch_size)
        self.cursor, self.total = self.slots.new_zeros(1), torch.zeros_like(progress.least)
        self.pieces: list[Piece] = [self._begin]
        for start, stop in pairwise(sorted({0, *steps})):
            # Networks with fewer rows run out of batches, and later steps leave out those at the pack's end.
            count = max(place + 1 for place, length in enumerate(steps) if length >= stop)
            whole, rest = divmod(stop - start, PIECE_STEPS)
            self.pieces += [self._steps(start, count, PIECE_STEPS)] * whole if whole else []
            self.pieces += [self._steps(start, count, rest)] if rest else []
        self.pieces.append(self._end)
        if max(steps) <= PIECE_STEPS:
            self.pieces = [_in_turn(self.pieces)]

    def state(self) -> list[Tensor]:
        """Every tensor that a piece writes to and that outlives it."""
        return [*self.progress.tensors(), *self.updates.state(), self.batches, self.cursor, self.total]

    def shuffled(self) -> Tensor:
        """This epoch's row in each slot, and its draw: (2, networks, slots)."""
        draws = draw(draw(self.keys, self.progress.epoch), self.slots)
        order = draws.masked_fill(self.padding, LIMIT).argsort(dim=1, stable=True)
        rows = self.rows.gather(1, order.gather(1, self.refill))
        return torch.stack([rows, draws.clamp(min=1).masked_fill_(self.padding, 0)])

    def _begin(self) -> None:
        self.batches.copy_(self.shuffled().unflatten(2, (-1, self.batch_size)).transpose(1, 2))
        self.cursor.zero_()
        self.total.zero_()
        self.updates.begin_epoch(self.progress.epoch)

    def _steps(self, start: int, count: int, length: int) -> Piece:
        """The piece that trains the first ``count`` networks on the next ``length`` batches."""
        weights = {name: weight[:count] for name, weight in self.progress.weights.items()}
        leaves = [weights[name].requires_grad_() for name in self.learnable]
        data, update = self.data[:count], self.updates.stepper(start)
        ahead = torch.arange(length, device=self.slots.device)

        def step(batch: Batch) -> tuple[Tensor, Tensor]:
            terms, shares = self.net.training_terms(weights, batch)
            gradients = torch.autograd.grad(terms, leaves, shares, materialize_grads=True)
            update(clip_by_member(gradients, self.clip) if self.clip else gradients)
            return terms.detach(), shares

        def run() -> None:
            rows, draws = self.batches[:, :, :count].index_select(1, self.cursor + ahead)
            real = draws > 0
            batches = map(Batch, data.batches(rows, draws), *data.targets(rows, real), draws)
            terms, shares = map(torch.stack, zip(*map(step, batches), strict=True))
            losses, sizes = (terms * shares).sum((2, 3)), real.sum(-1)
            self.total[:count].add_(torch.where(sizes > 0, losses * sizes, 0).sum(0))
            self.cursor.add_(length)

        return run

    @torch.no_grad()
    def _end(self) -> None:
        """Validate, and keep the weights that are the best so far. A stopped network can no longer have a best."""
        progress = self.progress
        training, validation = self.total / self.counted, self._validation_loss()
        watched = torch.where(self.stops, validation, training)
        better = (watched < progress.least) & (progress.waited < self.patience)
        torch.where(better & self.stops, watched, progress.least, out=progress.least)
        progress.waited.add_(1).masked_fill_(better, 0)
        progress.waited.masked_fill_(~(training + watched).isfinite(), math.inf)
        for name, best in progress.best.items():
            torch.where(better.view(-1, *[1] * (best.ndim - 1)), progress.weights[name], best, out=best)
        latest = torch.stack([training, validation, progress.waited], 1)
        progress.recent.copy_(torch.cat([progress.recent[:, 1:], latest[:, None]], 1))
        progress.epoch.add_(1)

    def _validation_loss(self) -> Tensor:
        if not self.validation_rows.numel():
            return torch.full_like(self.total, torch.nan)
        weights, pieces = self.progress.weights, self.data.pieces(self.validation_rows, self.net.body.floats)
        output = torch.cat([self.net(weights, piece) for piece in pieces], 1)
        return torch.where(
            self.stops, self.net.head.loss(weights, output, *self.validation_targets), torch.nan
        )


class BudgetEpoch(Epoch):
    """An epoch of so many full batches, whatever the rows. A batch draws one row from each equal share of them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.counted = self.slots.new_tensor([plan.steps * self.batch_size for plan in self.plans])
        self.padding = self.slots >= self.counted[:, None]

    def shuffled(self) -> Tensor:
        draws = draw(draw(self.keys, self.progress.epoch), self.slots)
        within = draw(draws, 1) % self.row_counts
        rows = self.rows.gather(
            1, (self.slots % self.batch_size * self.row_counts + within) // self.batch_size
        )
        return torch.stack([rows, draws.clamp(min=1).masked_fill_(self.padding, 0)])


def _in_turn(pieces: Sequence[Piece]) -> Piece:
    def run() -> None:
        for piece in pieces:
            piece()

    return run
