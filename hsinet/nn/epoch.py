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
    watched: np.ndarray  # (all rows,) bool: the rows that tell it when to stop; none if it never stops early
    rule: OptimizerSettings
    activation: str
    dropout: float
    patience: int | None
    losses: list[tuple[float, float]] = field(default_factory=list)  # training and validation, by epoch
    best_epoch: int = 0


class TrainingLoop:
    """``best`` holds each network's weights: at its best epoch, or its last, or NaN if it diverged."""

    def __init__(
        self, body: Body, head: Head, lessons: TrainingData, learners: Sequence[NetworkState], batch_size: int
    ) -> None:
        self.body, self.head, self.learners = body, head, learners
        self.batch_size, self.device, self.epoch = batch_size, lessons.spectra.device, 0
        outputs = lessons.target.shape[-1]
        initial = [
            body.initial(each.rng) | head.initial(body.features, outputs, each.rng) for each in learners
        ]
        self.best = {name: self._tensor(np.stack([each[name] for each in initial])) for name in initial[0]}
        self.masks = (
            DropoutMasks(body.features, self.device) if any(each.dropout for each in learners) else None
        )
        # Networks with the same rule stand side by side, so that one fused update serves them all.
        self.active = sorted(
            range(len(learners)), key=lambda i: (learners[i].activation, learners[i].rule), reverse=True
        )
        self.weights = {name: each[self.active] for name, each in self.best.items()}
        self.lessons = lessons[self._tensor(np.array(self.active))]
        self.optimizer = PackOptimizer(_learnable(self.weights))
        self._gather_active()

    def run_epoch(self, last: bool) -> None:
        learners = [self.learners[i] for i in self.active]
        rows, real, offsets = map(self._tensor, self._batches(learners))
        batches = (rows, offsets, *self.lessons.targets(rows, real))
        losses = torch.zeros(rows.shape[:2], device=self.device)
        # Networks with fewer rows run out of batches, and later steps leave out those at the pack's end.
        for start, stop in pairwise(sorted({0, *(each.rule.steps for each in learners)})):
            count = max(place + 1 for place, each in enumerate(learners) if each.rule.steps >= stop)
            losses[start:stop, :count] = self._steps(
                learners[:count], start, *(t[start:stop, :count] for t in batches)
            )
        sizes = real.sum(-1)
        training = torch.where(sizes > 0, losses * sizes, 0).sum(0) / sizes.sum(0)
        self._judge(learners, torch.stack([training, self._validation_loss()], 1).tolist(), last)
        self.epoch += 1

    def _steps(
        self,
        learners: Sequence[NetworkState],
        start: int,
        rows: Tensor,
        offsets: Tensor,
        target: Tensor,
        share: Tensor,
    ) -> Tensor:
        """Train the first networks on batches of (steps, networks, batch, ...), and return (steps, networks) losses."""
        count = len(learners)
        weights = {name: each[:count] for name, each in self.weights.items()}
        leaves, ones = [each.requires_grad_() for each in _learnable(weights)], self.ones[:count]
        update = self.optimizer.updater(leaves, [each.rule for each in learners], self.epoch, start)
        lessons = self.lessons[:count]
        ahead = max(1, _GATHERED_FLOATS // (rows[0].numel() * lessons.spectra.shape[1]))
        inputs = (batch for some in rows.split(ahead) for batch in lessons.inputs(some))
        losses = []
        for x, own_offsets, own_target, own_share in zip(inputs, offsets, target, share, strict=True):
            torch.clear_autocast_cache()  # it would keep last step's weights
            features = self._training_features(weights, x, own_offsets)
            loss = self.head.loss(weights, self.head(weights, features), own_target, own_share)
            update(torch.autograd.grad(loss, leaves, ones, materialize_grads=True))
            losses.append(loss.detach())
        return torch.stack(losses)

    def _training_features(self, weights: Weights, x: Tensor, offsets: Tensor) -> Tensor:
        features = self.body(weights, x, self.activations[: len(x)])
        return features * self.masks(offsets, self.dropout[: len(x)]) if self.masks else features

    def _batches(self, learners: Sequence[NetworkState]) -> list[np.ndarray]:
        """Rows, which of them are not padding, and dropout offsets: each (steps, networks, batch)."""
        length = max(each.rule.steps for each in learners) * self.batch_size
        rows, offsets = np.zeros((2, len(learners), length), np.int64)
        for index, each in enumerate(learners):
            rows[index] = np.resize(each.rng.permutation(each.rows), length)
            if each.dropout:
                offsets[index, : len(each.rows)] = each.rng.integers(
                    DropoutMasks.OFFSETS, size=len(each.rows)
                )
        real = np.arange(length) < np.array([[len(each.rows)] for each in learners])
        shape = (len(learners), -1, self.batch_size)
        return [each.reshape(shape).swapaxes(0, 1).copy() for each in (rows, real, offsets)]

    @torch.no_grad()
    def _validation_loss(self) -> Tensor:
        rows, real = self.watched
        if not rows.numel():
            return torch.full_like(self.ones, torch.nan)
        torch.clear_autocast_cache()
        pieces = self.lessons.pieces(rows, self.body.floats)
        features = (self.body(self.weights, piece, self.activations) for piece in pieces)
        output = torch.cat([self.head(self.weights, each) for each in features], 1)
        loss = self.head.loss(self.weights, output, *self.lessons.targets(rows, real))
        return torch.where(real.any(1), loss, torch.nan)

    def _judge(self, learners: Sequence[NetworkState], losses: list[list[float]], last: bool) -> None:
        """Record the epoch, keep the weights that are the best so far, and let finished networks go."""
        staying = []
        for place, (each, (training, validation)) in enumerate(zip(learners, losses, strict=True)):
            each.losses.append((training, validation))
            watching = each.patience is not None and each.watched.any()
            diverged = not np.isfinite(training + validation if watching else training)
            if not watching or validation < each.losses[each.best_epoch][1]:
                each.best_epoch = self.epoch
            if diverged or (each.best_epoch == self.epoch and (watching or last)):
                for name, weight in self.weights.items():
                    self.best[name][self.active[place]] = torch.nan if diverged else weight[place]
            if not diverged and self.epoch - each.best_epoch < (each.patience or 1):
                staying.append(place)
        if len(staying) < len(learners):
            self.active = [self.active[place] for place in staying]
            if staying:
                kept = self._tensor(np.array(staying))
                self.weights = {name: each[kept] for name, each in self.weights.items()}
                self.lessons = self.lessons[kept]
                self.optimizer.keep(kept)
                self._gather_active()

    def _gather_active(self) -> None:
        learners = [self.learners[i] for i in self.active]
        self.activations = [each.activation for each in learners]
        self.dropout = self._tensor(np.array([each.dropout for each in learners], np.float32))
        self.watched = padded_rows(self._tensor(np.stack([each.watched for each in learners])))
        self.ones = torch.ones_like(self.dropout)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _learnable(weights: Weights) -> list[Tensor]:
    return [each for name, each in weights.items() if not name.startswith(STATE)]
