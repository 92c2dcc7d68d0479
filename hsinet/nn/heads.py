"""A network's last layer together with its loss."""

from typing import Protocol

import numpy as np
from torch import Tensor
from torch.nn.functional import mse_loss

from hsinet.nn.layers import Initial, Weights, dense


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


class SquaredError:
    """A linear layer under the mean squared error. It starts at zero, that is, at the training mean."""

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        return {
            "head_weight": np.zeros((features, outputs), np.float32),
            "head_bias": np.zeros((1, outputs), np.float32),
        }

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return dense(weights, "head", features)

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        return (mse_loss(output, target, reduction="none") * share).sum((1, 2))


class CrossEntropy(SquaredError):
    """A linear layer under the weighted mean of the softmax's log loss. ``target`` is one-hot."""

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        return (output.log_softmax(-1) * (target * share * -output.shape[-1])).sum((1, 2))
