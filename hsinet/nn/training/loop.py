"""The host's part in training a pack of networks: start epochs, read their losses, and let stopped networks go."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from hsinet.nn.architectures import Body
from hsinet.nn.heads import Head
from hsinet.nn.layers import Weights
from hsinet.nn.net import Batch, Net
from hsinet.nn.training import graphs
from hsinet.nn.training.batches import TrainingData
from hsinet.nn.training.epoch import BudgetEpoch, Epoch, NetworkPlan, TrainingState
from hsinet.nn.training.first_release import FirstReleaseEpoch
from hsinet.nn.training.updates import FusedUpdates, updates_for

GPU_READ_EVERY = 10  # epochs
GPU_LEAST_DROPPED = 16  # fewer stopped networks cost a GPU less than a new capture does


@dataclass(frozen=True)
class LoopSettings:
    """What all networks of a pack have in common."""

    batch_size: int
    epochs: int
    device: torch.device
    clip: float | None = None
    cuda_graphs: bool = True
    watched: bool = False  # whether someone needs each epoch's losses at once
    budgeted: bool = False  # whether an epoch is a count of steps, and not a pass over the rows
    mixup: float = 0.0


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
            self.graphed = on_gpu and settings.cuda_graphs and not plans[0].generator
            self.read_every = GPU_READ_EVERY if on_gpu and not settings.watched else 1
            self.progress = TrainingState.at_start(
                weights, any(plan.patience for plan in plans), self.read_every
            )
            self._lay_out()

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

    def release(self) -> None:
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
        kind = BudgetEpoch if settings.budgeted else FirstReleaseEpoch if plans[0].generator else Epoch
        self.epoch: Epoch = kind(
            net, data, plans, self.progress, self.updates, self.learnable, settings.batch_size, settings.clip
        )
        self.replayer: graphs.Replayer = graphs.Replayer(self.epoch.state())
        if (
            self.graphed
        ):  # a batch of padding changes nothing, and lets layers fetch their tables from the host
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
                [training if math.isnan(watched) else watched for training, watched in last]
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
    return plan.activation, str(plan.recipe.optimizer), plan.recipe.lr, plan.recipe.weight_decay, -plan.steps
