"""The Lightning module that every network trains in. A subclass only names its body."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError, number, one_of, whole
from hsinet.models.base import Model, Pack
from hsinet.models.samples import Samples, Task
from hsinet.nn.architectures import Body
from hsinet.nn.batches import TrainingData
from hsinet.nn.epoch import NetworkState, TrainingLoop
from hsinet.nn.heads import CrossEntropy, Head, SquaredError
from hsinet.nn.layers import ACTIVATIONS
from hsinet.nn.optimizer import OPTIMIZERS, OptimizerSettings
from hsinet.numerics.masks import even_slices, padded_rows
from hsinet.numerics.scaling import centre_targets, inverse_sd
from hsinet.preprocessing.pipeline import Preprocess

_CPU_STEP_BYTES = 24 * 2**20  # a larger step gains nothing on a CPU, and loses the cache
_CPU_PACK_BYTES = 8 * _CPU_STEP_BYTES  # more would share the set-up, but a killed sweep would lose more


class Network(Model):
    """The base of all neural networks. A subclass gives :meth:`make_body`.

    Each member is ``ensemble`` networks, which differ in their seed and in the inner fold that stops them.

    Args:
        preprocess: What the spectra go through first. None takes the class's ``default_preprocess``.
        activation: ``relu``, ``tanh`` or ``sigmoid``.
        optimizer: ``adam`` or ``rmsprop``, with the learning rate ``lr`` and decoupled ``weight_decay``.
        batch_size: The rows in one step.
        ensemble: How many seeds are averaged.
        patience: Stop after so many epochs without a better loss on one inner fold, and go back to the best
            weights. None trains every epoch on all training rows.
        dropout: The share of the last layer's inputs that each step drops.
        class_weight: ``balanced`` makes each class count equally in the loss.
        head: Another last layer and loss than the squared error's or the cross-entropy's.
    """

    iterative = True
    training_loop = TrainingLoop
    per_member = ("activation", "optimizer", "lr", "weight_decay", "dropout", "patience")
    renamed_buffers: ClassVar = {"level": "target_mean", "spread": "target_std"}
    target_mean: Tensor  # (members, outputs) over the training rows
    target_std: Tensor  # (members, outputs)

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        activation: str = "relu",
        optimizer: str = "adam",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        dropout: float = 0.0,
        batch_size: int = 32,
        patience: int | None = 30,
        ensemble: int = 1,
        class_weight: str | None = None,
        head: Head | None = None,
    ) -> None:
        super().__init__(preprocess)
        self.activation = one_of("model.activation", activation, ACTIVATIONS)
        self.optimizer = one_of("model.optimizer", optimizer, OPTIMIZERS)
        self.lr, self.weight_decay = number("model.lr", lr), number("model.weight_decay", weight_decay)
        self.dropout = number("model.dropout", dropout, below=1)
        self.batch_size = whole("model.batch_size", batch_size)
        self.patience = None if patience is None else whole("model.patience", patience)
        self.ensemble = whole("model.ensemble", ensemble, most=100)
        self.class_weight = one_of("model.class_weight", class_weight, (None, "balanced"))
        self.given_head = head
        self.weights = nn.Module()  # buffers of (members × ensemble, ...)

    def make_body(self, bands: int) -> Body:
        raise NotImplementedError

    def bind(self, task: Task) -> None:
        super().bind(task)
        if self.given_head and task.classes:
            raise InputError(
                f"A rank head orders numbers, but {task.targets[0]!r} holds classes. Use model=mlp."
            )
        self.body = self.make_body(self.preprocess.width)
        self.head = self.given_head or (CrossEntropy() if task.classes else SquaredError())

    def on_train_start(self) -> None:
        batch_size = min(self.batch_size, len(self.pack.x))
        self.data, self.networks = self._training_data(), self._network_states(batch_size)
        at_once = len(self.members)
        if self.device.type == "cpu":  # as many members as fit the cache take a whole epoch, then the next
            at_once = max(1, _CPU_STEP_BYTES // self._step_bytes(batch_size))
        self.loops = [
            self.training_loop(self.body, self.head, self.data[part], self.networks[part], batch_size)
            for part in even_slices(len(self.networks), at_once * self.ensemble)
        ]

    def training_step(self, batch: int) -> None:
        active = [loop.networks[index] for loop in self.loops for index in loop.active]
        for loop in self.loops:
            if loop.active:
                loop.run_epoch(last=self.current_epoch + 1 == self.trainer.max_epochs)
        self.trainer.should_stop = not any(loop.active for loop in self.loops)
        if self.logger:
            training, validation = np.mean([network.losses[-1] for network in active], 0)
            shown = {"training_loss": training, "validation_loss": validation, "networks": len(active)}
            self.logger.log_metrics(shown, step=self.current_epoch)

    def on_train_end(self) -> None:
        for name in self.loops[0].best:
            self.weights.register_buffer(name, torch.cat([loop.best[name] for loop in self.loops]))
        del self.loops

    def forward(self, x: Tensor) -> Tensor:
        return self._outputs(self._each_network(self.preprocess(x, torch.float32)), x.dtype)

    @torch.no_grad()
    def predict_held_out(self, pack: Pack) -> Tensor:
        predicted = pack.y.new_zeros(len(pack.train), *pack.y.shape)
        rows, _ = padded_rows(~pack.train)
        if rows.numel():
            pieces = self.data.pieces(self._each_network(rows), self.body.floats)
            member = torch.arange(len(rows), device=rows.device)[:, None]
            predicted[member, rows] = torch.cat([self._outputs(piece, pack.y.dtype) for piece in pieces], 1)
        del self.data
        return predicted

    def _outputs(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """Each network's standardised spectra (networks, rows, bands) to (members, rows, outputs)."""
        weights = dict(self.weights.named_buffers())
        activations = [name for name in self.setting("activation") for _ in range(self.ensemble)]
        output = self.head(weights, self.body(weights, inputs, activations)).unflatten(0, (-1, self.ensemble))
        if self.task.classes:
            return output.to(dtype).softmax(-1).mean(1)
        return output.to(dtype).mean(1) * self.target_std[:, None] + self.target_mean[:, None]

    def row_floats(self) -> int:
        return self.ensemble * (2 * len(self.task.bands) + self.body.floats)

    def parameter_count(self) -> int:
        rng = np.random.default_rng(0)
        initial = self.body.initial(rng) | self.head.initial(self.body.features, self.task.outputs, rng)
        return self.ensemble * sum(weight.size for weight in initial.values())

    def member_bytes(self, samples: Samples) -> int:
        rows, bands = samples.x.shape
        spectra = 28 * rows * bands if self.preprocess.per_member else 0
        if self.preprocess.width < len(self.preprocess.bands):
            spectra += 8 * (rows + bands) * self.preprocess.width
        targets = 48 * self.ensemble * rows * (samples.task.outputs + 1)
        return spectra + targets + 2 * self._step_bytes(min(self.batch_size, rows))

    def best_pack_size(self, device: torch.device) -> int | None:
        return max(1, _CPU_PACK_BYTES // self._step_bytes(self.batch_size)) if device.type == "cpu" else None

    def diagnostics(self) -> dict[str, np.ndarray]:
        """``losses`` (members, epochs, 2) and ``epochs``, the count kept, for each member's first network."""
        first = self.networks[:: self.ensemble]
        losses = np.full((len(first), max(len(network.losses) for network in first), 2), np.nan)
        for curve, network in zip(losses, first, strict=True):
            curve[: len(network.losses)] = network.losses
        return {"losses": losses, "epochs": np.array([network.best_epoch + 1 for network in first])}

    def _step_bytes(self, batch_size: int) -> int:
        return 16 * self.parameter_count() + 4 * self.ensemble * batch_size * self.body.floats

    def _training_data(self) -> TrainingData:
        pack = self.pack
        spectra, mean, gain = self.preprocess.fit(pack.x, pack.train)
        known = pack.train[..., None] & ~pack.y.isnan()
        target, weight = torch.where(known, pack.y, 0), known.to(pack.y.dtype)
        if not self.task.classes:
            deviations, target_mean, variance = centre_targets(pack.y, pack.train)
            self.remember(target_mean=target_mean, target_std=variance.sqrt())
            target = (deviations * inverse_sd(variance)[..., None]).mT
        elif self.class_weight:
            weight = weight * (target / target.sum(1, keepdim=True).clamp(min=1)).sum(-1, keepdim=True)
        first_row = torch.arange(len(pack.train), device=self.device)[:, None] % len(spectra) * len(pack.x)
        per_member = (gain[:, None], -(mean * gain)[:, None], target, weight)
        floats = (self._each_network(tensor.float()) for tensor in per_member)
        return TrainingData(spectra.float().flatten(0, 1), self._each_network(first_row), *floats)

    def _network_states(self, batch_size: int) -> list[NetworkState]:
        networks = []
        by_member = zip(self.members, *map(self.setting, Network.per_member), strict=True)
        for member, activation, optimizer, lr, weight_decay, dropout, patience in by_member:
            train = member.train & self.samples.known
            folds = self.samples.inner_folds(member) if patience else np.full(len(train), -1)
            spare = _spare_folds(self.samples, folds)
            for seed in range(self.ensemble):
                validation = folds == spare[seed % len(spare)] if len(spare) else np.zeros_like(train)
                rows = np.flatnonzero(train & ~validation)
                steps, rng = math.ceil(len(rows) / batch_size), np.random.default_rng([member.seed, seed])
                settings = OptimizerSettings(optimizer, lr, weight_decay, steps)
                networks.append(NetworkState(rng, rows, validation, settings, activation, dropout, patience))
        return networks

    def _each_network(self, tensor: Tensor) -> Tensor:
        return tensor[:, None].expand(-1, self.ensemble, *tensor.shape[1:]).flatten(0, 1)


def _spare_folds(samples: Samples, folds: np.ndarray) -> np.ndarray:
    """The inner folds that a network may validate on, and so not train on. With one training group, there is none.

    A fold that holds over half the rows of a class or a target is spared only if every fold holds as much.
    """
    if folds.max() < 1:
        return np.zeros(0, int)
    counted = samples.y == 1 if samples.task.classes else ~np.isnan(samples.y)
    counts = np.array([counted[folds == fold].sum(0) for fold in range(folds.max() + 1)])
    shares = (counts / counts.sum(0).clip(1)).max(1)
    return np.flatnonzero(shares <= max(0.5, shares.min()))


def widths(name: str, value: Any) -> list[int]:
    """A setting that lists layers' widths. A lone number is one layer."""
    listed = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if len(listed) > 20:
        raise InputError(f"{name} lists {len(listed)} layers, and the limit is 20.")
    return [whole(f"Each width in {name}", width, most=8192) for width in listed]
