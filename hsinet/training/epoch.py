"""The epochs of a pack (networks that train together): batches, steps, validation and early stopping.

:func:`run_epochs` drives every pack. A :class:`TrainingLoop` is the part that Python runs on the CPU: it starts
epochs, reads their losses and drops the networks that have stopped. An :class:`Epoch` is the device's part, a function
of fixed tensors.

Shuffling, dropout, updates, validation and keeping the best weights all happen on the device, so a GPU can replay an
epoch as a CUDA graph. An epoch consists of *pieces*, functions that each become one graph. Three rules hold in every
piece: no Python value changes from call to call, tensors are written to and never replaced, and nothing is copied from
or to CPU memory.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.nn.network import HASH_LIMIT, Batch, Body, Head, Net, Weights, hash_random
from hsinet.numerics.arrays import padded_rows
from hsinet.training import graphs
from hsinet.training.optimizer import FusedUpdates, Updates, UpdateSettings, clip_by_member, make_updates

Piece = Callable[[], None]  # a part of an epoch, which can be captured as one CUDA graph
PIECE_STEPS = 128  # a longer epoch repeats a piece of this many steps, which keeps its graphs small
GPU_READ_EVERY = 10  # the epochs between two readings of the losses, each of which makes the CPU wait
GPU_MIN_DROPPED = 16  # for fewer stopped networks, computing them costs a GPU less than capturing new graphs
# How many numbers are prepared at a time, to suit a CPU's cache: in training and in evaluation.
_TRAINING_CHUNK_FLOATS = 2**17
_EVALUATION_CHUNK_FLOATS = 2**20
_GPU_CHUNK_FACTOR = 64  # a GPU is faster with fewer and larger calls


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The spectra and targets of networks that train together. Except in ``spectra``, axis 0 is the network."""

    spectra: Tensor  # (copies × rows, bands), not yet standardised; one copy unless members' spectra differ
    first_row: Tensor  # (networks, 1) the row of ``spectra`` at which each network's copy starts
    gain: Tensor  # (networks, 1, bands)
    shift: Tensor  # (networks, 1, bands) added after the gain
    target: Tensor  # (networks, rows, outputs) standardised, zero where unknown
    weight: Tensor  # (networks, rows, outputs) zero where unknown
    variants: int = 0  # the number of augmented copies after each copy, from which training draws its rows

    def __getitem__(self, networks: slice | Tensor) -> "TrainingData":
        """Return the data of only some networks. The spectra are shared, not copied."""
        tensors = (self.first_row, self.gain, self.shift, self.target, self.weight)
        first_row, gain, shift, target, weight = (tensor[networks] for tensor in tensors)
        return TrainingData(self.spectra, first_row, gain, shift, target, weight, self.variants)

    def inputs(self, rows: Tensor) -> Tensor:
        """Return the standardised spectra (..., networks, batch, bands) for row numbers (..., networks, batch)."""
        x = self.spectra.index_select(0, (rows + self.first_row).flatten()).view(*rows.shape, -1)
        return torch.addcmul(self.shift, x, self.gain, out=x)

    def inputs_of(self, network: int, rows: Tensor) -> Tensor:
        """Return one network's standardised spectra (rows, bands) for these row numbers."""
        return self[network : network + 1].inputs(rows[None])[0]

    def batches(self, rows: Tensor, draws: Tensor) -> Iterator[Tensor]:
        """Yield each step's standardised spectra (networks, batch, bands) for row numbers (steps, networks, batch).

        If there are augmented copies, each row's random number in ``draws`` decides which copy is used.
        """
        if self.variants:
            rows = rows + (1 + (draws >> 8) % self.variants) * self.target.shape[1]
        chunk_steps = max(
            1, self._chunk_floats(_TRAINING_CHUNK_FLOATS) // (rows[0].numel() * self.spectra.shape[1])
        )
        return (batch for chunk in rows.split(chunk_steps) for batch in self.inputs(chunk))

    def input_chunks(self, rows: Tensor, row_floats: int) -> Iterator[Tensor]:
        """Yield the standardised spectra for row numbers (networks, rows), in chunks that fit in a CPU's cache.

        ``row_floats`` is how many numbers a network computes for one row.
        """
        chunk_rows = max(8, self._chunk_floats(_EVALUATION_CHUNK_FLOATS) // (len(rows) * row_floats))
        return map(self.inputs, rows.split(chunk_rows, 1))

    def targets(self, rows: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Return the targets of these rows, and each entry's weight in its batch's mean loss.

        Where the mask ``real`` is False, the row only pads the batch and has no weight.
        """
        network = torch.arange(len(self.target), device=rows.device)[:, None]
        weight = self.weight[network, rows] * real[..., None]
        return self.target[network, rows], normalise_weights(weight)

    @torch.no_grad()
    def loss(self, net: Net, weights: Weights, rows: Tensor, targets: tuple[Tensor, Tensor]) -> Tensor:
        """Return each network's loss (networks,) in evaluation mode, on ``rows`` (networks, rows).

        ``targets`` is what :meth:`targets` returned for those rows.
        """
        output = torch.cat([net(weights, chunk) for chunk in self.input_chunks(rows, net.body.floats)], 1)
        return net.head.loss(weights, output, *targets)

    def _chunk_floats(self, floats: int) -> int:
        """Return the chunk size for this device, given the size ``floats`` that suits a CPU."""
        return floats if self.spectra.is_cpu else _GPU_CHUNK_FACTOR * floats


def normalise_weights(weight: Tensor) -> Tensor:
    """Normalise weights (..., batch, outputs) so that they sum to 1 in each batch. All-zero weights stay zero."""
    return weight / weight.sum((-2, -1), keepdim=True).clamp(min=1e-30)


@dataclass(frozen=True, eq=False)
class NetworkPlan:
    """The rows and settings with which one network is trained."""

    key: int  # the seed of its random numbers
    rows: np.ndarray  # (all rows,) bool: the training rows
    validation_rows: np.ndarray  # (all rows,) bool: the rows for early stopping, if any
    steps: int  # per epoch; the network skips any further steps that the other networks take
    recipe: UpdateSettings  # its optimiser settings
    activation: str
    dropout: float
    patience: int | None  # None without early stopping
    noise: float = 0.0  # the SD of the noise on its inputs


@dataclass(frozen=True, eq=False)
class TrainingState:
    """The tensors that training changes, except the optimisers'. All but ``epoch`` have the network axis first."""

    weights: dict[str, Tensor]
    best: dict[str, Tensor]  # the weights of the best epoch; empty if no network stops early
    best_loss: Tensor  # the lowest validation loss so far
    stale_epochs: Tensor  # epochs since then; infinite once diverged
    recent: Tensor  # (networks, the last few epochs, 3): training loss, validation loss, and ``stale_epochs``
    epoch: Tensor  # (1,)

    @classmethod
    def at_start(cls, weights: dict[str, Tensor], keeps_best: bool, recent_epochs: int) -> "TrainingState":
        """Return the state before the first epoch, with room for the losses of ``recent_epochs`` epochs.

        With ``keeps_best``, it also has a copy of the weights, in which early stopping keeps those of the best epoch.
        """
        like = next(iter(weights.values()))
        best = {name: weight.clone() for name, weight in weights.items() if keeps_best}
        stale_epochs = like.new_zeros(len(like))
        recent = like.new_zeros(len(like), recent_epochs, 3)
        best_loss = stale_epochs + torch.inf
        return cls(weights, best, best_loss, stale_epochs, recent, like.new_zeros(1, dtype=torch.long))

    def __getitem__(self, networks: Tensor) -> "TrainingState":
        """Return a copy of the state with only the networks at these positions."""
        weights = {name: weight[networks] for name, weight in self.weights.items()}
        best = {name: weight[networks] for name, weight in self.best.items()}
        return TrainingState(
            weights,
            best,
            self.best_loss[networks],
            self.stale_epochs[networks],
            self.recent[networks],
            self.epoch,
        )

    def tensors(self) -> list[Tensor]:
        """Return all tensors of the state as one list."""
        return [
            *self.weights.values(),
            *self.best.values(),
            self.best_loss,
            self.stale_epochs,
            self.recent,
            self.epoch,
        ]


class Epoch:
    """One training epoch of several networks, in which each sees all its training rows once, in a random order.

    Calling the functions in ``pieces`` in order runs the next epoch. A short epoch is a single piece.
    """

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
        """Allocate the tensors that every epoch reuses, and build the pieces (the functions that run an epoch).

        Args:
            progress: The weights and losses, which the pieces change in place.
            learnable: The names of the weights that get gradients.
            clip: The largest gradient norm of a network, or None for no clipping.
        """
        self.net = net
        self.data = data
        self.progress = progress
        self.updates = updates
        self.plans = plans
        self.learnable = learnable
        self.batch_size = batch_size
        self.clip = clip
        device = data.spectra.device
        steps = [plan.steps for plan in plans]

        def tensor(values: list[object]) -> Tensor:
            return torch.as_tensor(np.array(values), device=device)

        self.keys = tensor([[plan.key] for plan in plans])
        self.stops_early = tensor([plan.patience is not None for plan in plans])
        self.patience = tensor([plan.patience or 1 for plan in plans])
        self.rows, known = padded_rows(tensor([plan.rows for plan in plans]))
        self.row_counts = known.sum(1, keepdim=True).clamp(min=1)
        self.slots = torch.arange(max(steps) * batch_size, device=device)  # the positions in all batches
        self.loss_rows = self.row_counts[:, 0]  # the rows that an epoch's loss is the mean of
        self.padding = self.slots >= self.row_counts
        # A last batch is filled up with rows from the first.
        self.wrapped_slots = self.slots % self.row_counts
        self.validation_rows, real = padded_rows(tensor([plan.validation_rows for plan in plans]))
        self.validation_targets = data.targets(self.validation_rows, real)

        # The pieces communicate through these three tensors. The first holds the result of draw_rows, by step.
        self.batches = self.slots.new_zeros(2, max(steps), len(plans), batch_size)
        self.cursor = self.slots.new_zeros(1)  # the next step
        self.loss_sum = torch.zeros_like(progress.best_loss)
        self.pieces = self._make_pieces(steps)

    def _make_pieces(self, steps: Sequence[int]) -> list[Piece]:
        """Return the functions that together run one epoch, given each network's number of ``steps``."""
        pieces: list[Piece] = [self._begin]
        for start, stop in pairwise(sorted({0, *steps})):
            # Networks with fewer rows run out of batches. Later steps leave out those that come last.
            count = max(position + 1 for position, length in enumerate(steps) if length >= stop)
            full_pieces, remaining_steps = divmod(stop - start, PIECE_STEPS)
            if full_pieces:
                pieces += [self._make_steps(start, count, PIECE_STEPS)] * full_pieces
            if remaining_steps:
                pieces.append(self._make_steps(start, count, remaining_steps))
        pieces.append(self._end)
        return [_chain_pieces(pieces)] if max(steps) <= PIECE_STEPS else pieces

    def state(self) -> list[Tensor]:
        """Return every tensor that one part (piece) of an epoch writes to, and that a later part or epoch reads."""
        return [*self.progress.tensors(), *self.updates.state(), self.batches, self.cursor, self.loss_sum]

    def draw_rows(self) -> Tensor:
        """Shuffle each network's training rows for this epoch.

        Returns:
            (2, networks, slots): the row number at each position of the batches, and a random integer for it, which
            is 0 where the position is only padding.
        """
        draws = hash_random(hash_random(self.keys, self.progress.epoch), self.slots)
        order = draws.masked_fill(self.padding, HASH_LIMIT).argsort(dim=1, stable=True)
        rows = self.rows.gather(1, order.gather(1, self.wrapped_slots))
        return torch.stack([rows, draws.clamp(min=1).masked_fill_(self.padding, 0)])

    def _begin(self) -> None:
        """Start an epoch: draw its batches, reset the step counter and the loss sum, and set the learning rates."""
        self.batches.copy_(self.draw_rows().unflatten(2, (-1, self.batch_size)).transpose(1, 2))
        self.cursor.zero_()
        self.loss_sum.zero_()
        self.updates.begin_epoch(self.progress.epoch)

    def _make_steps(self, start: int, count: int, length: int) -> Piece:
        """Return a function that trains the first ``count`` networks on the next ``length`` batches.

        ``start`` is the number of its first step in the epoch, which decides which networks are still updated.
        """
        weights = {name: weight[:count] for name, weight in self.progress.weights.items()}
        trainable = [weights[name].requires_grad_() for name in self.learnable]
        data = self.data[:count]
        update = self.updates.make_update(start)
        step_offsets = torch.arange(length, device=self.slots.device)

        def step(batch: Batch) -> tuple[Tensor, Tensor]:
            """Train on one batch, and return its loss values with their weights."""
            terms, shares = self.net.training_terms(weights, batch)
            gradients = torch.autograd.grad(terms, trainable, shares, materialize_grads=True)
            update(clip_by_member(gradients, self.clip) if self.clip else gradients)
            return terms.detach(), shares

        def run() -> None:
            """Train on the next ``length`` batches, add their losses to the epoch's sum, and advance ``cursor``."""
            rows, draws = self.batches[:, :, :count].index_select(1, self.cursor + step_offsets)
            real = draws > 0
            batches = map(Batch, data.batches(rows, draws), *data.targets(rows, real), draws)
            results = [step(batch) for batch in batches]
            terms, shares = map(torch.stack, zip(*results, strict=True))
            losses = (terms * shares).sum((2, 3))
            batch_sizes = real.sum(-1)
            self.loss_sum[:count].add_(torch.where(batch_sizes > 0, losses * batch_sizes, 0).sum(0))
            self.cursor.add_(length)

        return run

    @torch.no_grad()
    def _end(self) -> None:
        """End an epoch: validate, record the losses, and keep the weights of each network that has improved.

        Once a network has not improved for ``patience`` epochs, its later improvements are ignored.
        """
        progress = self.progress
        training = self.loss_sum / self.loss_rows
        validation = self._validation_loss()
        monitored = torch.where(self.stops_early, validation, training)
        # Without early stopping, best_loss stays infinite, so that every epoch with a finite loss counts as better.
        better = (monitored < progress.best_loss) & (progress.stale_epochs < self.patience)
        torch.where(better & self.stops_early, monitored, progress.best_loss, out=progress.best_loss)
        progress.stale_epochs.add_(1).masked_fill_(better, 0)
        progress.stale_epochs.masked_fill_(~(training + monitored).isfinite(), math.inf)
        for name, best in progress.best.items():
            torch.where(better.view(-1, *[1] * (best.ndim - 1)), progress.weights[name], best, out=best)
        latest = torch.stack([training, validation, progress.stale_epochs], 1)
        progress.recent.copy_(torch.cat([progress.recent[:, 1:], latest[:, None]], 1))
        progress.epoch.add_(1)

    def _validation_loss(self) -> Tensor:
        """Return each network's loss (networks,) on its validation rows, or NaN if it does not stop early."""
        if not self.validation_rows.numel():
            return torch.full_like(self.loss_sum, torch.nan)
        loss = self.data.loss(self.net, self.progress.weights, self.validation_rows, self.validation_targets)
        return torch.where(self.stops_early, loss, torch.nan)


class BudgetEpoch(Epoch):
    """An epoch with a fixed number of full batches, however many training rows there are. ``model.steps`` uses it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.loss_rows = self.slots.new_tensor([plan.steps * self.batch_size for plan in self.plans])
        self.padding = self.slots >= self.loss_rows[:, None]

    def draw_rows(self) -> Tensor:
        """Draw this epoch's batches.

        A network's rows are cut into ``batch_size`` equal parts, and each batch takes one random row from each part.

        Returns:
            (2, networks, slots): the row number at each position, and a random integer for it, which is 0 for
            padding.
        """
        draws = hash_random(hash_random(self.keys, self.progress.epoch), self.slots)
        within = hash_random(draws, 1) % self.row_counts
        positions = (self.slots % self.batch_size * self.row_counts + within) // self.batch_size
        rows = self.rows.gather(1, positions)
        return torch.stack([rows, draws.clamp(min=1).masked_fill_(self.padding, 0)])


def _chain_pieces(pieces: Sequence[Piece]) -> Piece:
    """Return one function that calls all ``pieces`` in order."""

    def run() -> None:
        for piece in pieces:
            piece()

    return run


@dataclass(frozen=True)
class LoopSettings:
    """The training settings that are the same for all networks that train together."""

    epoch_class: type[Epoch]
    batch_size: int
    epochs: int
    device: torch.device
    cuda_graphs: bool = True
    clip: float | None = None  # each network's gradient is clipped to this norm
    mixup: float = 0.0
    gpu_read_every: int = GPU_READ_EVERY  # the epochs between two readings of the losses


@dataclass
class History:
    """One network's losses so far and whether it has stopped, as last read from the device."""

    losses: list[tuple[float, float]] = field(default_factory=list)  # training and validation, by epoch
    best_epoch: int = 0
    stopped: bool = False
    diverged: bool = False

    def add(self, training: float, validation: float, stale_epochs: float, patience: int | None) -> None:
        """Record one epoch's ``training`` and ``validation`` losses, unless the network has stopped already.

        ``stale_epochs`` is the number of epochs since the last improvement. It is infinite if the
        network has diverged.
        """
        if self.stopped:
            return
        if stale_epochs == 0:
            self.best_epoch = len(self.losses)
        self.losses.append((training, validation))
        self.stopped = stale_epochs >= (patience or 1)
        self.diverged = math.isinf(stale_epochs)


class TrainingLoop:
    """Trains several networks together, epoch by epoch, and writes their results back into ``parameters``.

    A network's result is its best weights, or NaN if it diverged. Each network has its own random numbers and stops by
    its own validation loss, so its result does not depend on the other networks.

    A CPU reads the losses after each epoch, and drops a network as soon as it stops. A GPU reads them every few
    epochs. It keeps computing stopped networks, and ignores the results, until they are half of all networks and at
    least ``GPU_MIN_DROPPED``.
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
        """Copy the networks' initial ``parameters``, and set up their optimisers and their epoch.

        ``learnable`` names the parameters that get gradients. ``plans`` has one entry for each network.
        """
        self.body = body
        self.head = head
        self.data = data
        self.plans = plans
        self.settings = settings
        self.parameters = parameters
        self.learnable = learnable
        self.histories = [History() for _ in plans]
        self.done = 0  # epochs that were started
        self.unread = 0  # epochs whose losses were not yet read from the device
        # The networks still in training. Those with the same settings are adjacent, so that one call serves them.
        self.active = sorted(range(len(plans)), key=lambda index: _sort_key(plans[index]))
        self.stream = graphs.next_stream(settings.device)
        with self._on_stream():
            order = torch.tensor(self.active, device=data.spectra.device)
            weights = {name: weight[order] for name, weight in self.parameters.items()}
            recipes = [plans[index].recipe for index in self.active]
            steps = [plans[index].steps for index in self.active]
            self.updates = make_updates(
                [weights[name] for name in learnable], recipes, steps, settings.epochs
            )
            on_gpu = self.stream is not None and isinstance(self.updates, FusedUpdates)
            self.uses_graphs = on_gpu and settings.cuda_graphs
            self.read_every = settings.gpu_read_every if on_gpu else 1
            self.progress = TrainingState.at_start(
                weights, any(plan.patience for plan in plans), self.read_every
            )
            self._build_epoch()

    @property
    def is_running(self) -> bool:
        """Whether some networks are still in training and epochs are left."""
        return bool(self.active) and self.done < self.settings.epochs

    def run_epoch(self) -> None:
        """Run the next epoch, from CUDA graphs where possible. On a GPU this returns before the epoch has finished."""
        with self._on_stream():
            for piece in self.epoch.pieces:
                if self.uses_graphs:
                    self.replayer.run(piece)
                else:
                    piece()
        self.unread += 1
        self.done += 1
        if self.uses_graphs and self.replayer.refusal:
            graphs.log_eager_fallback(self.replayer.refusal)
            self.uses_graphs = False

    def drop_stopped_networks(self) -> None:
        """If enough epochs have passed, read their losses, and remove the stopped networks from training.

        Their best weights are written to ``parameters``. With CUDA graphs, removing networks needs a new capture, so
        they are removed only when many have stopped.
        """
        if self.unread < self.read_every:
            return
        with self._on_stream():
            self._read_losses()
            has_stopped = [self.histories[index].stopped for index in self.active]
            staying = [position for position, stopped in enumerate(has_stopped) if not stopped]
            leaving = [position for position, stopped in enumerate(has_stopped) if stopped]
            min_leaving = max(GPU_MIN_DROPPED, len(staying)) if self.uses_graphs else 1
            if staying and len(leaving) < min_leaving:
                return
            self._write_back(leaving)
            self.active = [self.active[position] for position in staying]
            if staying:
                self.progress = self.progress[torch.tensor(staying, device=self.data.spectra.device)]
                self.updates.keep([self.progress.weights[name] for name in self.learnable], staying)
                self._build_epoch()

    def collect(self) -> None:
        """Read the latest losses into ``histories``, and the best weights into ``parameters``.

        Training can continue afterwards.
        """
        with self._on_stream():
            self._read_losses()
            self._write_back(list(range(len(self.active))))
        if self.stream is not None:
            self.stream.synchronize()

    def close(self) -> None:
        """End training and free the CUDA graphs and their memory. Call it after an error too.

        Freeing a graph frees its stream's cuBLAS workspace (PyTorch issue 193402). A graph that was left to the
        garbage collector could therefore crash the replay of a later loop on that stream.
        """
        try:
            if self.stream is not None:
                self.stream.synchronize()  # an epoch may still be running
        finally:
            self._drop_graphs()
        if self.stream is not None and self.settings.cuda_graphs:
            torch.cuda.empty_cache()

    def _drop_graphs(self) -> None:
        """Free the CUDA graphs now, because reference cycles would keep them until the garbage collector runs."""
        self.replayer.graphs.clear()
        self.epoch.pieces.clear()

    def _build_epoch(self) -> None:
        """Build the :class:`Epoch` and its graph replayer for the networks that are still in training."""
        settings = self.settings
        device = self.data.spectra.device
        plans = [self.plans[index] for index in self.active]
        activations = [plan.activation for plan in plans]
        dropout = [plan.dropout for plan in plans]
        noise = [plan.noise for plan in plans]
        net = Net(self.body, self.head, activations, dropout, device, noise, settings.mixup)
        data = self.data[torch.tensor(self.active, device=device)]
        if hasattr(self, "epoch"):
            self._drop_graphs()
        self.epoch: Epoch = settings.epoch_class(
            net, data, plans, self.progress, self.updates, self.learnable, settings.batch_size, settings.clip
        )
        self.replayer: graphs.Replayer = graphs.Replayer(self.epoch.state())
        if self.uses_graphs:
            # Layers copy their random number tables to the GPU on first use, which a graph cannot do. So run one
            # batch now. It is all padding, and changes nothing.
            rows = self.epoch.batches[0, 0]
            with torch.no_grad():
                net.training_loss(
                    self.progress.weights, Batch(data.inputs(rows), *data.targets(rows, rows), rows)
                )

    def _read_losses(self) -> None:
        """Copy the losses of all unread epochs from the device into ``histories``, and step any CPU scheduler."""
        if not self.unread:
            return
        recent = self.progress.recent[:, -self.unread :].tolist()
        for index, epochs in zip(self.active, recent, strict=True):
            for training, validation, stale_epochs in epochs:
                self.histories[index].add(training, validation, stale_epochs, self.plans[index].patience)
        self.unread = 0
        if self.done < self.settings.epochs:
            last = [self.histories[index].losses[-1] for index in self.active]
            self.updates.end_epoch(
                [training if math.isnan(validation) else validation for training, validation in last]
            )

    def _write_back(self, positions: list[int]) -> None:
        """Copy the best weights of the networks at these ``positions`` of the active list into ``parameters``.

        A network that has diverged gets NaN instead.
        """
        if not positions:
            return
        indices = [self.active[position] for position in positions]
        failed = [index for index in indices if self.histories[index].diverged]
        source, destination, diverged = (
            torch.tensor(numbers, dtype=torch.long, device=self.data.spectra.device)
            for numbers in (positions, indices, failed)
        )
        for name, best in (self.progress.best or self.progress.weights).items():
            self.parameters[name][destination] = best[source]
            self.parameters[name].index_fill_(0, diverged, torch.nan)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Run this block on this loop's CUDA stream, without autocast's cache, which would keep outdated weights."""
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)


def _sort_key(plan: NetworkPlan) -> tuple[object, ...]:
    """Return a key that sorts networks with the same activation and optimiser settings next to each other.

    A learning rate that was chosen by tuning is left out, so that one fit's targets cannot affect the position of
    another fit's networks.
    """
    recipe = plan.recipe
    lr = recipe.lr if recipe.chosen_by is None else 0.0
    return plan.activation, str(recipe.optimizer), lr, recipe.weight_decay, -plan.steps


@torch.enable_grad()
def run_epochs(loops: Sequence[TrainingLoop], seconds: float = math.inf) -> None:
    """Run at least one epoch of each loop, and more until all have finished or ``seconds`` have passed.

    Every loop starts its epoch before any is waited for, so on a GPU they overlap.
    """
    until = time.perf_counter() + seconds
    while any(loop.is_running for loop in loops):
        running = [loop for loop in loops if loop.is_running]
        for loop in running:
            loop.run_epoch()
        for loop in running:
            loop.drop_stopped_networks()
        if time.perf_counter() >= until:
            break


def train_to_end(loop: TrainingLoop) -> None:
    """Run all epochs of a loop, write its networks' results back, and close it."""
    with closing(loop):
        run_epochs([loop])
        loop.collect()
