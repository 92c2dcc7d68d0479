"""Layers whose weights lead with the member axis. They are functions: the weights come in as arguments."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from hsinet.nn.training.draws import uniforms

Weights = Mapping[str, Tensor]  # each (members, ...)
Initial = dict[str, np.ndarray]  # one member's starting weights
STATE = "state:"  # starts the name of a weight that no gradient changes, such as batch norm's running mean
DROPOUT_OFFSETS = 2**16
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def he_uniform(
    name: str, shape: tuple[int, ...], fan_in: int, units: int, rng: np.random.Generator
) -> Initial:
    """He-uniform weights and zero biases, as ``<name>_weight`` and ``<name>_bias``."""
    weight = (2 * rng.random(shape, dtype=np.float32) - 1) * math.sqrt(6 / fan_in)
    return {f"{name}_weight": weight, f"{name}_bias": np.zeros((1, units), np.float32)}


def dense(weights: Weights, name: str, x: Tensor) -> Tensor:
    """(members, batch, inputs) times (members, inputs, units), plus the bias."""
    return torch.baddbmm(weights[f"{name}_bias"], x, weights[f"{name}_weight"])


def activate(x: Tensor, names: Sequence[str], dim: int = 0) -> Tensor:
    """Apply each member's own activation. The members take equal shares of ``dim``."""
    runs = [(name, len(list(run)) * x.shape[dim] // len(names)) for name, run in groupby(names)]
    if len(runs) == 1:
        return ACTIVATIONS[names[0]](x)
    parts = x.split([size for _, size in runs], dim)
    return torch.cat([ACTIVATIONS[name](part) for (name, _), part in zip(runs, parts, strict=True)], dim)


def dropout_masks(draws: Tensor, rates: Tensor, units: int) -> Tensor:
    """Masks (members, batch, units) of 0 and 1 / (1 - rate), from each row's draw and each member's rate."""
    rates = rates[:, None, None]
    return uniforms(draws & (DROPOUT_OFFSETS - 1), units, DROPOUT_OFFSETS).ge_(rates).mul_(1 / (1 - rates))
