"""A pack's layers and loss. They stand here once, whether a Trainer drives them by batch or the engine by epoch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hsinet.nn.architectures import Body
from hsinet.nn.heads import Head, LinearHead
from hsinet.nn.layers import DROPOUT_OFFSETS, Weights, dropout_masks
from hsinet.nn.training.draws import LIMIT, normals


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's rows for each network."""

    x: Tensor  # (networks, batch, bands) standardised
    target: Tensor  # (networks, batch, outputs) standardised or one-hot, zero where unknown
    share: Tensor  # (networks, batch, outputs) each entry's weight in the mean; zero for padding and unknowns
    draws: Tensor  # (networks, batch) each row's random number; zero for padding

    def noisy(self, sds: Tensor) -> "Batch":
        """With normal noise of each network's SD on its inputs."""
        noise = normals(self.draws >> 16 & (DROPOUT_OFFSETS - 1), self.x.shape[2], DROPOUT_OFFSETS)
        return replace(self, x=torch.addcmul(self.x, noise, sds[:, None, None]))

    def mixed(self, most: float) -> "Batch":
        """Each row moved part of the way to another (Zhang et al. 2018, ICLR), if that has the same targets known."""
        network = torch.arange(len(self.x), device=self.x.device)[:, None]
        other, known = (self.draws & (DROPOUT_OFFSETS - 1)).argsort(dim=1, stable=True), self.share > 0
        alike = (known == known[network, other]).all(2)
        part = ((self.draws / LIMIT).square() * most * alike)[..., None].to(self.x.dtype)
        x, target = (values.lerp(values[network, other], part) for values in (self.x, self.target))
        return replace(self, x=x, target=target)


class Net:
    """A body and a head, with each network's activation, dropout and noise. The first ones may run alone."""

    def __init__(
        self,
        body: Body,
        head: Head,
        activations: Sequence[str],
        dropout: Sequence[float] = (),
        device: torch.device | None = None,
        noise: Sequence[float] = (),
        mixup: float = 0.0,
    ) -> None:
        self.body, self.head, self.activations = body, head, activations
        self.by_entry = None
        if isinstance(head, LinearHead) and type(head).loss is LinearHead.loss:
            self.by_entry = getattr(head.objective, "by_entry", None)
        self.dropout, self.noise = (
            torch.tensor(sizes, dtype=torch.float32, device=device) if any(sizes) else None
            for sizes in (dropout, noise)
        )
        self.mixup = mixup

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
        if self.mixup:
            batch = batch.mixed(self.mixup)
        if self.noise is not None:
            batch = batch.noisy(self.noise[:count])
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
