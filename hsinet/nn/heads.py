"""A network's last layer together with its loss."""

from typing import Protocol

import numpy as np
from torch import Tensor

from hsinet.nn.layers import Initial, Weights, dense
from hsinet.nn.losses import Loss


class Head(Protocol):
    """A network's last layer and its loss. It holds settings, never weights."""

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        """One member's starting weights."""

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        """(members, batch, features) to (members, batch, outputs)."""

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        """Each member's loss (members,), from three tensors of shape (members, batch, outputs).

        ``share`` is each entry's weight in its batch's mean. It is zero for padding and for missing targets.
        """


class LinearHead:
    """A linear layer under a loss. It starts at zero, that is, at the training mean."""

    def __init__(self, loss: Loss) -> None:
        self.objective = loss

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        return {
            "head_weight": np.zeros((features, outputs), np.float32),
            "head_bias": np.zeros((1, outputs), np.float32),
        }

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return dense(weights, "head", features)

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        return self.objective(output.to(target.dtype), target, share)


class NoLayer(LinearHead):
    """The loss alone, for a body that has its own last layer."""

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        return {}

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return features
