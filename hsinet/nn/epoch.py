"""Mini-batch training of a pack of networks, one epoch at a time.

Each network draws its weights, batches and dropout from its own generator, and stops by its own validation
loss. It therefore ends the same in any pack. Nothing inside an epoch waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hsinet.nn.architectures import Body
from hsinet.nn.batches import TrainingData
from hsinet.nn.heads import Head
from hsinet.nn.layers import DropoutMasks, Weights
from hsinet.nn.optimizer import OptimizerSettings, PackOptimizer
from hsinet.numerics.masks import padded_rows

_GATHERED_FLOATS = 2**17
STATE = "state:"  # starts the name of a weight that no gradient changes, such as batch norm's running mean


@dataclass
class NetworkState:
    """One network's plan and progress."""

    rng: np.random.Generator
    rows: np.ndarray  # the rows that it trains on
    validation_rows: np.ndarray  # (all rows,) bool: the rows that tell it when to stop, if it stops early
    optimizer: OptimizerSettings
    activation: str
    dropout: float
    patience: int | None
    losses: list[tuple[float, float]] = field(default_factory=list)  # training and validation, by epoch
    best_epoch: int = 0


class TrainingLoop:
    """The training of a pack of networks.

    ``best`` holds each network's weights: at its best epoch, or its last, or NaN if it diverged.
    """

    def __init__(
        self, body: Body, head: Head, data: TrainingData, networks: Sequence[NetworkState], batch_size: int
    ) -> None:
        self.body, self.head, self.networks = body, head, networks
        self.batch_size, self.device, self.epoch = batch_size, data.spectra.device, 0
        outputs = data.target.shape[-1]
        initial = [
            body.initial(network.rng) | head.initial(body.features, outputs, network.rng)
            for network in networks
        ]
        self.best = {name: self._tensor(np.stack([start[name] for start in initial])) for name in initial[0]}
        dropping = any(network.dropout for network in networks)
        self.masks = DropoutMasks(body.features, self.device) if dropping else None
        # Networks with the same optimiser settings stand side by side, so that one fused update serves them all.
        self.active = sorted(
            range(len(networks)), key=lambda i: (networks[i].activation, networks[i].optimizer), reverse=True
        )
        self.weights = {name: weight[self.active] for name, weight in self.best.items()}
        self.data = data[self._tensor(np.array(self.active))]
        self.optimizer = PackOptimizer(_learnable(self.weights))
        self._gather_active()

    def run_epoch(self, last: bool) -> None:
        networks = [self.networks[i] for i in self.active]
        rows, real, offsets = map(self._tensor, self._batches(networks))
        batches = (rows, offsets, *self.data.targets(rows, real))
        losses = torch.zeros(rows.shape[:2], device=self.device)
        # Networks with fewer rows run out of batches, and later steps leave out those at the pack's end.
        steps = [network.optimizer.steps for network in networks]
        for start, stop in pairwise(sorted({0, *steps})):
            count = max(place + 1 for place, length in enumerate(steps) if length >= stop)
            losses[start:stop, :count] = self._steps(
                networks[:count], start, *(t[start:stop, :count] for t in batches)
            )
        sizes = real.sum(-1)
        training = torch.where(sizes > 0, losses * sizes, 0).sum(0) / sizes.sum(0)
        self._end_epoch(networks, torch.stack([training, self._validation_loss()], 1).tolist(), last)
        self.epoch += 1

    def _steps(
        self,
        networks: Sequence[NetworkState],
        start: int,
        rows: Tensor,
        offsets: Tensor,
        target: Tensor,
        share: Tensor,
    ) -> Tensor:
        """Train the first networks on batches of (steps, networks, batch, ...), and return (steps, networks) losses."""
        count = len(networks)
        weights = {name: weight[:count] for name, weight in self.weights.items()}
        leaves, ones = [weight.requires_grad_() for weight in _learnable(weights)], self.ones[:count]
        settings = [network.optimizer for network in networks]
        update = self.optimizer.updater(leaves, settings, self.epoch, start)
        data = self.data[:count]
        ahead = max(1, _GATHERED_FLOATS // (rows[0].numel() * data.spectra.shape[1]))
        inputs = (batch for some in rows.split(ahead) for batch in data.inputs(some))
        losses = []
        for x, step_offsets, step_target, step_share in zip(inputs, offsets, target, share, strict=True):
            torch.clear_autocast_cache()  # it would keep last step's weights
            features = self._training_features(weights, x, step_offsets)
            loss = self.head.loss(weights, self.head(weights, features), step_target, step_share)
            update(torch.autograd.grad(loss, leaves, ones, materialize_grads=True))
            losses.append(loss.detach())
        return torch.stack(losses)

    def _training_features(self, weights: Weights, x: Tensor, offsets: Tensor) -> Tensor:
        features = self.body(weights, x, self.activations[: len(x)])
        return features * self.masks(offsets, self.dropout[: len(x)]) if self.masks else features

    def _batches(self, networks: Sequence[NetworkState]) -> list[np.ndarray]:
        """Rows, which of them are not padding, and dropout offsets: each (steps, networks, batch)."""
        length = max(network.optimizer.steps for network in networks) * self.batch_size
        rows, offsets = np.zeros((2, len(networks), length), np.int64)
        for index, network in enumerate(networks):
            rows[index] = np.resize(network.rng.permutation(network.rows), length)
            if network.dropout:
                offsets[index, : len(network.rows)] = network.rng.integers(
                    DropoutMasks.OFFSETS, size=len(network.rows)
                )
        real = np.arange(length) < np.array([[len(network.rows)] for network in networks])
        shape = (len(networks), -1, self.batch_size)
        return [array.reshape(shape).swapaxes(0, 1).copy() for array in (rows, real, offsets)]

    @torch.no_grad()
    def _validation_loss(self) -> Tensor:
        rows, real = self.validation_rows
        if not rows.numel():
            return torch.full_like(self.ones, torch.nan)
        torch.clear_autocast_cache()
        pieces = self.data.pieces(rows, self.body.floats)
        features = (self.body(self.weights, piece, self.activations) for piece in pieces)
        output = torch.cat([self.head(self.weights, piece) for piece in features], 1)
        loss = self.head.loss(self.weights, output, *self.data.targets(rows, real))
        return torch.where(real.any(1), loss, torch.nan)

    def _end_epoch(self, networks: Sequence[NetworkState], losses: list[list[float]], last: bool) -> None:
        """Record the epoch, keep the weights that are the best so far, and let finished networks go."""
        staying = []
        for place, (network, (training, validation)) in enumerate(zip(networks, losses, strict=True)):
            network.losses.append((training, validation))
            early_stopping = network.patience is not None and network.validation_rows.any()
            diverged = not np.isfinite(training + validation if early_stopping else training)
            if not early_stopping or validation < network.losses[network.best_epoch][1]:
                network.best_epoch = self.epoch
            if diverged or (network.best_epoch == self.epoch and (early_stopping or last)):
                for name, weight in self.weights.items():
                    self.best[name][self.active[place]] = torch.nan if diverged else weight[place]
            if not diverged and self.epoch - network.best_epoch < (network.patience or 1):
                staying.append(place)
        if len(staying) < len(networks):
            self.active = [self.active[place] for place in staying]
            if staying:
                kept = self._tensor(np.array(staying))
                self.weights = {name: weight[kept] for name, weight in self.weights.items()}
                self.data = self.data[kept]
                self.optimizer.keep(kept)
                self._gather_active()

    def _gather_active(self) -> None:
        networks = [self.networks[i] for i in self.active]
        self.activations = [network.activation for network in networks]
        self.dropout = self._tensor(np.array([network.dropout for network in networks], np.float32))
        validation = np.stack([network.validation_rows for network in networks])
        self.validation_rows = padded_rows(self._tensor(validation))
        self.ones = torch.ones_like(self.dropout)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _learnable(weights: Weights) -> list[Tensor]:
    return [weight for name, weight in weights.items() if not name.startswith(STATE)]
