"""A pack's layers and loss. They stand here once, whether a Trainer drives them by batch or the engine by epoch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hsinet.nn.architectures import Body
from hsinet.nn.heads import Head, LinearHead
from hsinet.nn.layers import Weights, dropout_masks


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's rows for each network."""

    x: Tensor  # (networks, batch, bands) standardised
    target: Tensor  # (networks, batch, outputs) standardised or one-hot, zero where unknown
    share: Tensor  # (networks, batch, outputs) each entry's weight in the mean; zero for padding and unknowns
    draws: Tensor  # (networks, batch) each row's random number; zero for padding


class Net:
    """A body and a head, with each network's activation and dropout. The first networks may run without the rest."""

    def __init__(
        self,
        body: Body,
        head: Head,
        activations: Sequence[str],
        dropout: Sequence[float] = (),
        device: torch.device | None = None,
    ) -> None:
        self.body, self.head, self.activations = body, head, activations
        self.by_entry = None
        if isinstance(head, LinearHead) and type(head).loss is LinearHead.loss:
            self.by_entry = getattr(head.objective, "by_entry", None)
        self.dropout = torch.tensor(dropout, dtype=torch.float32, device=device) if any(dropout) else None

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """The outputs (networks, rows, outputs) in evaluation."""
        return self.head(weights, self.body(weights, x, self.activations))

    def training_loss(self, weights: Weights, batch: Batch) -> Tensor:
        """Each network's loss (networks,) in training."""
        terms, shares = self.training_terms(weights, batch)
        return (terms * shares).sum((1, 2))

    def training_terms(self, weights: Weights, batch: Batch) -> tuple[Tensor, Tensor]:
        """That loss as terms and their shares, both (networks, ·, ·). A small step is faster without their sum."""
        count = len(batch.x)
        if training_pass := getattr(self.body, "training_pass", None):
            features = training_pass(weights, batch.x, batch.draws[:, 0])
        else:
            features = self.body(weights, batch.x, self.activations[:count])
        if self.dropout is not None:
            features = features * dropout_masks(batch.draws, self.dropout[:count], self.body.features)
        output = self.head(weights, features)
        if self.by_entry:
            return self.by_entry(output.to(batch.target.dtype), batch.target), batch.share
        loss = self.head.loss(weights, output, batch.target, batch.share)[:, None, None]
        return loss, torch.ones_like(loss)
