"""The epochs of a pack of networks: batches, steps, validation and stopping.

:func:`run_epochs` drives every pack. A :class:`TrainingLoop` is the host's part: it starts epochs, reads their losses
and drops the networks that have stopped. An :class:`Epoch` is the device's part, a function of fixed tensors.

Shuffling, dropout, updates, validation and keeping the best weights all happen on the device, so a GPU can replay
an epoch as a graph. Three rules hold in every piece: no Python value changes from call to call, tensors are written
to and never replaced, and nothing is copied from or to the host.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.nn.network import LIMIT, Batch, Body, Head, Net, Weights, draw
from hsinet.numerics.arrays import padded_rows
from hsinet.training import graphs
from hsinet.training.optimizer import FusedUpdates, Updates, UpdateSettings, clip_by_member, updates_for

Piece = Callable[[], None]
PIECE_STEPS = 128  # a longer epoch repeats a piece of so many steps, which keeps its graphs small
GPU_READ_EVERY = 10  # epochs
GPU_LEAST_DROPPED = 16  # fewer stopped networks cost a GPU less than a new capture does
_GATHERED_FLOATS, _PIECE_FLOATS = 2**17, 2**20  # what suits a CPU's cache
_GPU_FACTOR = 64  # a GPU prefers few, large calls


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The spectra and targets of a pack of networks. All but ``spectra`` have the network axis first."""

    spectra: Tensor  # (copies × rows, bands), not yet standardised; one copy unless members' spectra differ
    first_row: Tensor  # (networks, 1) where each one's copy starts
    gain: Tensor  # (networks, 1, bands)
    shift: Tensor  # (networks, 1, bands) added after the gain
    target: Tensor  # (networks, rows, outputs) standardised, zero where unknown
    weight: Tensor  # (networks, rows, outputs) zero where unknown
    variants: int = 0  # each copy is followed by so many augmented ones, which training draws its rows from

    def __getitem__(self, networks: slice | Tensor) -> "TrainingData":
        tensors = (self.first_row, self.gain, self.shift, self.target, self.weight)
        first_row, gain, shift, target, weight = (tensor[networks] for tensor in tensors)
        return TrainingData(self.spectra, first_row, gain, shift, target, weight, self.variants)

    def inputs(self, rows: Tensor) -> Tensor:
        """The standardised spectra (..., networks, batch, bands) of rows (..., networks, batch)."""
        x = self.spectra.index_select(0, (rows + self.first_row).flatten()).view(*rows.shape, -1)
        return torch.addcmul(self.shift, x, self.gain, out=x)

    def inputs_of(self, network: int, rows: Tensor) -> Tensor:
        """One network's :meth:`inputs` (rows, bands)."""
        return self[network : network + 1].inputs(rows[None])[0]

    def batches(self, rows: Tensor, draws: Tensor) -> Iterator[Tensor]:
        """:meth:`inputs` of rows (steps, networks, batch), step by step. A row's draw picks its variant."""
        if self.variants:
            rows = rows + (1 + (draws >> 8) % self.variants) * self.target.shape[1]
        ahead = max(1, self._at_once(_GATHERED_FLOATS) // (rows[0].numel() * self.spectra.shape[1]))
        return (batch for some in rows.split(ahead) for batch in self.inputs(some))

    def pieces(self, rows: Tensor, floats: int) -> Iterator[Tensor]:
        """:meth:`inputs` of many rows (networks, rows), a few at a time, if each takes so many floats."""
        return map(self.inputs, rows.split(max(8, self._at_once(_PIECE_FLOATS) // (len(rows) * floats)), 1))

    def targets(self, rows: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """The rows' targets, and each entry's share of its batch's weight: none unless ``real``."""
        network = torch.arange(len(self.target), device=rows.device)[:, None]
        weight = self.weight[network, rows] * real[..., None]
        return self.target[network, rows], shares(weight)

    @torch.no_grad()
    def loss(self, net: Net, weights: Weights, rows: Tensor, targets: tuple[Tensor, Tensor]) -> Tensor:
        """Each network's loss (networks,) in evaluation, on rows (networks, rows) with these :meth:`targets`."""
        output = torch.cat([net(weights, piece) for piece in self.pieces(rows, net.body.floats)], 1)
        return net.head.loss(weights, output, *targets)

    def _at_once(self, floats: int) -> int:
        return floats if self.spectra.is_cpu else _GPU_FACTOR * floats


def shares(weight: Tensor) -> Tensor:
    """Each entry's share of its batch's weight, for ``weight`` (..., batch, outputs)."""
    return weight / weight.sum((-2, -1), keepdim=True).clamp(min=1e-30)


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
        monitored = torch.where(self.stops, validation, training)
        better = (monitored < progress.least) & (progress.waited < self.patience)
        torch.where(better & self.stops, monitored, progress.least, out=progress.least)
        progress.waited.add_(1).masked_fill_(better, 0)
        progress.waited.masked_fill_(~(training + monitored).isfinite(), math.inf)
        for name, best in progress.best.items():
            torch.where(better.view(-1, *[1] * (best.ndim - 1)), progress.weights[name], best, out=best)
        latest = torch.stack([training, validation, progress.waited], 1)
        progress.recent.copy_(torch.cat([progress.recent[:, 1:], latest[:, None]], 1))
        progress.epoch.add_(1)

    def _validation_loss(self) -> Tensor:
        if not self.validation_rows.numel():
            return torch.full_like(self.total, torch.nan)
        loss = self.data.loss(self.net, self.progress.weights, self.validation_rows, self.validation_targets)
        return torch.where(self.stops, loss, torch.nan)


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


@dataclass(frozen=True)
class LoopSettings:
    """What all networks of a pack have in common."""

    epoch_class: type[Epoch]
    batch_size: int
    epochs: int
    device: torch.device
    cuda_graphs: bool = True
    clip: float | None = None  # the longest gradient that a network takes a step on
    mixup: float = 0.0
    gpu_read_every: int = GPU_READ_EVERY  # the epochs between two readings of the losses


@dataclass
class History:
    """What the host knows of one network."""

    losses: list[tuple[float, float]] = field(default_factory=list)  # training and validation, by epoch
    best_epoch: int = 0
    stopped: bool = False
    diverged: bool = False

    def add(self, training: float, validation: float, waited: float, patience: int | None) -> None:
        if not self.stopped:
            self.best_epoch = self.best_epoch if waited else len(self.losses)
            self.losses.append((training, validation))
            self.stopped, self.diverged = waited >= (patience or 1), math.isinf(waited)


class TrainingLoop:
    """Trains a copy of ``parameters``, and writes each network's result back: its best weights, or NaN if it diverged.

    Each network has its own random numbers and stops by its own validation loss, so it ends the same in any pack.
    A CPU reads the losses after each epoch, and drops a network as soon as it stops. A GPU reads them every few
    epochs, and carries stopped networks along, masked, until they are half the pack.
    """

    def __init__(
        self,
        body: Body,
        head: Head,
        parameters: Weights,
        learnable: Sequence[str],
        data: TrainingData,
        plans: Sequence[NetworkPlan],
        settings: LoopSettings,
    ) -> None:
        self.body, self.head, self.data, self.plans, self.settings = body, head, data, plans, settings
        self.parameters, self.learnable = parameters, learnable
        self.histories, self.unread, self.done = [History() for _ in plans], 0, 0
        # Networks with the same settings stand side by side, so that one call serves them all.
        self.active = sorted(range(len(plans)), key=lambda index: _place(plans[index]))
        self.stream = graphs.stream_for(settings.device)
        with self._on_stream():
            order = torch.tensor(self.active, device=data.spectra.device)
            weights = {name: weight[order] for name, weight in self.parameters.items()}
            recipes, steps = [plans[i].recipe for i in self.active], [plans[i].steps for i in self.active]
            self.updates = updates_for([weights[n] for n in self.learnable], recipes, steps, settings.epochs)
            on_gpu = self.stream is not None and isinstance(self.updates, FusedUpdates)
            self.graphed = on_gpu and settings.cuda_graphs
            self.read_every = settings.gpu_read_every if on_gpu else 1
            self.progress = TrainingState.at_start(
                weights, any(plan.patience for plan in plans), self.read_every
            )
            self._lay_out()

    @property
    def is_running(self) -> bool:
        return bool(self.active) and self.done < self.settings.epochs

    def run_epoch(self) -> None:
        """Start the next epoch. On a GPU it returns without waiting."""
        with self._on_stream():
            for piece in self.epoch.pieces:
                self.replayer.run(piece) if self.graphed else piece()
        self.unread, self.done = self.unread + 1, self.done + 1
        if self.graphed and self.replayer.refusal:
            graphs.note_eager(self.replayer.refusal)
            self.graphed = False

    def catch_up(self) -> None:
        """Read the losses if that is due, and drop the networks that have stopped if that pays."""
        if self.unread < self.read_every:
            return
        with self._on_stream():
            self._read()
            staying = [place for place, index in enumerate(self.active) if not self.histories[index].stopped]
            worth = max(GPU_LEAST_DROPPED, len(staying)) if self.graphed else 1
            if staying and len(self.active) - len(staying) < worth:
                return
            self._write_back([p for p, index in enumerate(self.active) if self.histories[index].stopped])
            self.active = [self.active[place] for place in staying]
            if staying:
                self.progress = self.progress[torch.tensor(staying, device=self.data.spectra.device)]
                self.updates.keep([self.progress.weights[name] for name in self.learnable], staying)
                self._lay_out()

    def collect(self) -> None:
        """Bring the histories and the parameters up to date. Training may go on afterwards."""
        with self._on_stream():
            self._read()
            self._write_back(list(range(len(self.active))))
        if self.stream is not None:
            self.stream.synchronize()

    def close(self) -> None:
        """End training, also after an error, and give the graphs' memory back, which would serve nothing else.

        Freeing a graph frees its stream's cuBLAS workspace (PyTorch issue 193402). A graph that was left to the
        garbage collector could so crash the replay of a later pack on that stream.
        """
        try:
            if self.stream is not None:
                self.stream.synchronize()  # an epoch may still be running
        finally:
            self._drop_graphs()
        if self.stream is not None and self.settings.cuda_graphs:
            torch.cuda.empty_cache()

    def _drop_graphs(self) -> None:
        """Free the graphs now. Their pieces refer to each other, and would wait for the garbage collector."""
        self.replayer.graphs.clear()
        self.epoch.pieces.clear()

    def _lay_out(self) -> None:
        plans, device = [self.plans[index] for index in self.active], self.data.spectra.device
        activations, dropout = [plan.activation for plan in plans], [plan.dropout for plan in plans]
        net = Net(
            self.body,
            self.head,
            activations,
            dropout,
            device,
            [plan.noise for plan in plans],
            self.settings.mixup,
        )
        data, settings = self.data[torch.tensor(self.active, device=device)], self.settings
        if hasattr(self, "epoch"):
            self._drop_graphs()
        self.epoch: Epoch = settings.epoch_class(
            net, data, plans, self.progress, self.updates, self.learnable, settings.batch_size, settings.clip
        )
        self.replayer: graphs.Replayer = graphs.Replayer(self.epoch.state())
        if self.graphed:
            # A batch of padding changes nothing, and lets layers fetch their tables from the host.
            rows = self.epoch.batches[0, 0]
            with torch.no_grad():
                net.training_loss(
                    self.progress.weights, Batch(data.inputs(rows), *data.targets(rows, rows), rows)
                )

    def _read(self) -> None:
        if not self.unread:
            return
        recent = self.progress.recent[:, -self.unread :].tolist()
        for index, epochs in zip(self.active, recent, strict=True):
            for training, validation, waited in epochs:
                self.histories[index].add(training, validation, waited, self.plans[index].patience)
        self.unread = 0
        if self.done < self.settings.epochs:
            last = [self.histories[index].losses[-1] for index in self.active]
            self.updates.end_epoch(
                [training if math.isnan(validation) else validation for training, validation in last]
            )

    def _write_back(self, places: list[int]) -> None:
        if not places:
            return
        indices = [self.active[place] for place in places]
        failed = [index for index in indices if self.histories[index].diverged]
        source, destination, diverged = (
            torch.tensor(some, dtype=torch.long, device=self.data.spectra.device)
            for some in (places, indices, failed)
        )
        for name, best in (self.progress.best or self.progress.weights).items():
            self.parameters[name][destination] = best[source]
            self.parameters[name].index_fill_(0, diverged, torch.nan)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """On the pack's stream, and without autocast's cache, which would keep an earlier step's weights."""
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)


def _place(plan: NetworkPlan) -> tuple[object, ...]:
    recipe = plan.recipe
    lr = recipe.lr if recipe.chosen_by is None else 0.0
    return plan.activation, str(recipe.optimizer), lr, recipe.weight_decay, -plan.steps


@torch.enable_grad()
def run_epochs(loops: Sequence[TrainingLoop], seconds: float = math.inf) -> None:
    """Run one epoch of each loop, and more until training is over or the time has passed.

    Every loop starts its epoch before any is waited for, so on a GPU they overlap.
    """
    until = time.perf_counter() + seconds
    while running := [loop for loop in loops if loop.is_running]:
        for loop in running:
            loop.run_epoch()
        for loop in running:
            loop.catch_up()
        if time.perf_counter() >= until:
            break
