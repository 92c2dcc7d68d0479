"""hsinet's built-in MLP and 1D convolutional network, after Maldonado et al. (2022).

Each has a model class, which checks the settings, and a *body*, which applies the layers of many networks at once.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hsinet.errors import InputError, check_choice, check_integer
from hsinet.idle import IdleRule
from hsinet.nn.network import (
    TWO_VIEWS,
    Body,
    Initial,
    NetworkModel,
    Weights,
    activate,
    dense,
    he_uniform,
    widths,
)
from hsinet.preprocessing.augmentation import Auto
from hsinet.preprocessing.step import INPUT_NORM


class MLPModel(NetworkModel):
    """A multilayer perceptron. :class:`hsinet.models.MLP` describes the arguments."""

    default_preprocess = TWO_VIEWS
    idle_rules = (
        *NetworkModel.idle_rules,
        IdleRule("model.activation", lambda use: use["model.hidden"] == [], "without hidden layers."),
    )

    def __init__(
        self, hidden: Sequence[int] = (64, 64), *, ridge_blend: bool | Auto = "auto", **settings: Any
    ) -> None:
        super().__init__(ridge_blend=ridge_blend, **settings)
        self.hidden = widths("model.hidden", hidden)

    def takes_components(self) -> bool:
        """Return True: dense layers ignore the order of the bands, so they can take principal components."""
        return True

    def make_body(self, bands: int) -> Body:
        return DenseBody(bands, self.hidden)


class DenseBody:
    """The hidden layers of an MLP: dense layers, each followed by the activation. It follows the ``Body`` protocol."""

    def __init__(self, bands: int, hidden: Sequence[int]) -> None:
        self.widths = [bands, *hidden]
        self.features = self.widths[-1]
        self.floats = sum(self.widths)

    def initial(self, rng: np.random.Generator) -> Initial:
        """Draw one network's initial weights: He-uniform weights and zero biases for each dense layer."""
        weights: Initial = {}
        for layer, (inputs, units) in enumerate(pairwise(self.widths)):
            weights |= he_uniform(f"dense{layer}", (inputs, units), inputs, units, rng)
        return weights

    def __call__(self, weights: Weights, x: Tensor, activations: Sequence[str]) -> Tensor:
        """Apply each network's dense layers: (networks, batch, bands) to (networks, batch, features)."""
        for layer in range(len(self.widths) - 1):
            x = activate(dense(weights, f"dense{layer}", x), activations)
        return x


class Conv1DModel(NetworkModel):
    """A convolutional network. :class:`hsinet.models.Conv1D` describes the arguments."""

    default_preprocess = TWO_VIEWS

    def __init__(
        self,
        channels: Sequence[int] = (8, 8),
        hidden: Sequence[int] = (),
        kernel_size: int = 9,
        stride: int = 2,
        pool: int = 1,
        linear_path: bool = True,
        batch_size: int = 32,
        steps: int = 1000,
        ensemble: int = 2,
        **settings: Any,
    ) -> None:
        """Check and store the layers' sizes. The other ``settings`` are the training settings of every network."""
        super().__init__(batch_size=batch_size, steps=steps, ensemble=ensemble, **settings)
        self.linear_path = check_choice("model.linear_path", linear_path, (True, False))
        self.channels = widths("model.channels", channels)
        self.hidden = widths("model.hidden", hidden)
        if not self.channels:
            raise InputError(
                "model.channels needs at least one width, as in model.channels=[8,8]. "
                "For a network without convolutions, use model=mlp."
            )
        self.kernel_size = check_integer("model.kernel_size", kernel_size)
        self.stride = check_integer("model.stride", stride)
        self.pool = check_integer("model.pool", pool)

    def make_body(self, bands: int) -> Body:
        return ConvBody(
            bands, self.channels, self.hidden, self.kernel_size, self.stride, self.pool, self.linear_path
        )

    @property
    def evenly_scaled(self) -> bool:
        """Whether the last layer's inputs have a fixed norm, which allows a high learning rate.

        They do with ``linear_path``, which appends the spectrum to the features and scales both.
        """
        return self.linear_path


class ConvBody:
    """The layers of a 1D convolutional network, up to its last. It follows the ``Body`` protocol.

    They are unpadded convolutions, dense layers at each position (as Keras applies them), max pooling and
    flattening. Kernels, strides and pooling shrink to fit a spectrum that is too short for them. The last activation
    comes after the pooling, which is less work and, for an increasing activation, gives the same result.

    With ``linear_path``, the input spectrum is appended to the features. Each of the two parts is divided by the
    square root of its width, so that one learning rate suits any number of bands.
    """

    def __init__(
        self,
        bands: int,
        channels: Sequence[int],
        hidden: Sequence[int],
        kernel_size: int,
        stride: int,
        pool: int,
        linear_path: bool = False,
    ) -> None:
        """Work out each layer's kernel and stride, and the number of features, for spectra of ``bands`` columns.

        ``channels`` and ``hidden`` are the widths of the convolutions and dense layers. ``pool`` is the pooling window.
        """
        self.linear_path = linear_path
        self.layers: list[tuple[int, int, int, int]] = []  # inputs, outputs, kernel, stride
        self.floats = bands
        length = bands
        for layer, (inputs, units) in enumerate(pairwise([1, *channels, *hidden])):
            kernel = min(kernel_size, length) if layer < len(channels) else 1
            self.layers.append((inputs, units, kernel, min(stride, kernel)))
            length = (length - kernel) // min(stride, kernel) + 1
            self.floats += 2 * length * units
        self.pool = min(pool, length)
        self.features = length // self.pool * self.layers[-1][1] + linear_path * bands

    def initial(self, rng: np.random.Generator) -> Initial:
        """Draw one network's initial weights: He-uniform kernels and zero biases for each layer."""
        weights: Initial = {}
        for layer, (inputs, units, kernel, _) in enumerate(self.layers):
            weights |= he_uniform(f"conv{layer}", (units, inputs, 1, kernel), inputs * kernel, units, rng)
        return weights

    def __call__(self, weights: Weights, x: Tensor, activations: Sequence[str]) -> Tensor:
        """Apply each network's convolutions: (networks, batch, bands) to (networks, batch, features)."""
        convolve = self.by_groups if x.is_cpu else self.by_products
        features = convolve(weights, x, activations)
        if not self.linear_path:
            return features
        # Append the spectrum. Both parts are scaled so that their norms do not grow with their widths.
        return torch.cat([part * (INPUT_NORM / part.shape[-1] ** 0.5) for part in (features, x)], -1)

    def by_products(self, weights: Weights, x: Tensor, activations: Sequence[str]) -> Tensor:
        """Apply all layers as batched matrix products of windows and kernels, which is the faster way on a GPU."""
        networks, batch, _ = x.shape
        x = x[..., None]  # (networks, batch, positions, channels)
        for layer, (inputs, units, kernel, stride) in enumerate(self.layers):
            windows = (x.unfold(2, kernel, stride) if kernel > 1 else x).reshape(
                networks, -1, inputs * kernel
            )
            kernels = weights[f"conv{layer}_weight"].flatten(2).mT
            bias = weights[f"conv{layer}_bias"]
            x = torch.baddbmm(bias, windows, kernels).view(networks, batch, -1, units)
            if layer == len(self.layers) - 1 and self.pool > 1:
                x = x[:, :, : x.shape[2] // self.pool * self.pool].unflatten(2, (-1, self.pool)).amax(3)
            x = activate(x, activations)
        return x.flatten(2)

    def by_groups(self, weights: Weights, x: Tensor, activations: Sequence[str]) -> Tensor:
        """Apply all layers as grouped convolutions with one group per network, which is the faster way on a CPU."""
        networks, batch, _ = x.shape
        # As images one pixel high with the channels last: the layout in which grouped convolutions are fast.
        x = x.transpose(0, 1)[:, :, None].contiguous(memory_format=torch.channels_last)
        for layer, (*_, stride) in enumerate(self.layers):
            kernels = weights[f"conv{layer}_weight"].flatten(0, 1)
            bias = weights[f"conv{layer}_bias"].flatten()
            x = functional.conv2d(x, kernels, bias, (1, stride), groups=networks)
            if layer == len(self.layers) - 1 and self.pool > 1:
                x = functional.max_pool2d(x, (1, self.pool))
            x = activate(x, activations, dim=1)
        channels = self.layers[-1][1]
        return x.permute(0, 2, 3, 1).view(batch, -1, networks, channels).permute(2, 0, 1, 3).flatten(2)
