"""A user's own network."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor

from hsinet.errors import InputError
from hsinet.models.network import Network
from hsinet.models.samples import Task
from hsinet.nn.heads import CrossEntropy, SquaredError
from hsinet.nn.layers import Initial, Weights
from hsinet.nn.own_module import Factory, ModuleBody, ModuleTrainingLoop

_TRAINING = set(inspect.signature(Network).parameters) - {"activation", "dropout", "head"}


class OwnModule(Network):
    """A network made from a plain ``torch.nn.Module``.

    Args:
        module: Called as ``module(bands, outputs)``. What it gives maps standardised spectra (batch, bands) to
            standardised traits or to logits.
        **settings: Those of :class:`Network`, but for ``activation`` and ``dropout``, which are the module's affair.

    Example:
        >>> from torch import nn
        >>> OwnModule(nn.Linear, lr=0.01).lr
        0.01
    """

    training_loop = ModuleTrainingLoop
    body: ModuleBody

    def __init__(self, module: Factory, **settings: Any) -> None:
        if unknown := sorted(settings.keys() - _TRAINING):
            raise InputError(f"model.{unknown[0]} is not a training setting. Put it under model.module.")
        if not callable(module):
            raise InputError("model.module needs a _target_ that names your class, such as my_nets.Tiny.")
        super().__init__(**settings)
        self.factory = module

    def make_body(self, bands: int) -> ModuleBody:
        return ModuleBody(self.factory, bands, self.task.outputs)

    def bind(self, task: Task) -> None:
        super().bind(task)
        self.head = _Logits() if task.classes else _Values()

    def parameter_count(self) -> int:
        return self.ensemble * sum(parameter.numel() for parameter in self.body.module.parameters())


class _Values(SquaredError):
    """The loss alone: the module has its own last layer."""

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        return {}

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return features


class _Logits(_Values, CrossEntropy):
    pass
