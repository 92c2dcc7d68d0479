"""A user's own network."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.formats.stored.settings import VERSION_1_DEFAULTS
from hsinet.models.base import Model, Pack
from hsinet.models.lightning.own import PREFIX, OwnLightning, trains_itself
from hsinet.models.network import Network
from hsinet.models.networks.layers import TWO_VIEWS
from hsinet.models.networks.recipe import PATIENCE
from hsinet.nn.heads import Head, NoLayer
from hsinet.nn.layers import Initial, Weights
from hsinet.nn.losses import Loss
from hsinet.nn.module_checks import has_python_state, is_dense, may_draw, refuse_mixed_rows
from hsinet.nn.own_module import Factory, ModuleBody, move_attributes, move_module
from hsinet.nn.training.graphs import note_eager
from hsinet.numerics.execution import CPU
from hsinet.preprocessing.augmentation import Augment


class OwnModule(Network):
    """A network made from a plain ``torch.nn.Module``.

    Args:
        module: Called as ``module(bands, outputs)``. What it gives maps standardised spectra (batch, bands) to
            standardised traits or to logits. None is one linear layer.
        **settings: Those of :class:`Network`, but for ``activation`` and ``dropout``, which are the module's affair.
            Under ``pca``, a module of dense layers gets components, and any other a spectrum.

    Example:
        >>> from torch import nn
        >>> OwnModule(nn.Linear, lr=0.01).lr
        0.01
    """

    default_preprocess = TWO_VIEWS
    refused = ("activation", "dropout")
    body: ModuleBody

    def __init__(self, module: Factory | None = None, **settings: Any) -> None:
        if unknown := sorted(settings.keys() - (inspect.signature(Network).parameters.keys() - self.refused)):
            raise InputError(f"model.{unknown[0]} is not a training setting. Put it under model.module.")
        if not (module is None or callable(module)):
            raise InputError("model.module needs a _target_ that names your class, such as my_nets.Tiny.")
        super().__init__(**settings)
        self.factory = nn.Linear if module is None else module

    def make_body(self, bands: int) -> ModuleBody:
        return ModuleBody(self.factory, bands, self.task.outputs)

    def takes_components(self) -> bool:
        try:  # one that is made for a fixed count of bands fails here
            return is_dense(self.make_body(2)) and is_dense(self.make_body(self.preprocess.treated_width))
        except InputError:
            return False

    def make_head(self, loss: Loss) -> Head:
        return _OnOutputs(self.given_head) if self.given_head else NoLayer(loss)

    def in_commands(self, state: Mapping[str, Tensor] | None) -> Model:
        """Itself or, if its module has a ``training_step``, a model that uses it. 0.1 saved such modules as plain."""
        if not trains_itself(self.body.module) or (
            state and not any(name.startswith(PREFIX) for name in state)
        ):
            return self
        defaults, plain = (OwnModule(**settings).hparams for settings in ({}, VERSION_1_DEFAULTS["module"]))
        for name in defaults.keys() - set(OwnLightning.settings):
            if name == "augment":
                typed = bool(vars(self)["own_change"]) or self.augment not in (OwnModule().augment, Augment())
            else:
                typed = self.hparams[name] not in (defaults[name], plain[name])
            if typed:
                key = name if name == "augment" else f"model.{name}"
                raise InputError(
                    f"{key} has no effect on {type(self.body.module).__name__}, which has its own "
                    "training_step and optimiser. Leave it out, or make it an argument, under model.module."
                )
        patience = PATIENCE if self.patience == "auto" else self.patience
        model = OwnLightning(self.factory, self.preprocess, self.batch_size, patience)
        model.bind(self.task)
        return model

    def initialise(self, pack: Pack) -> None:
        if trains_itself(self.body.module):
            raise InputError(
                f"{type(self.body.module).__name__} has its own training_step. Give it to the Trainer itself."
            )
        super().initialise(pack)

    def prepare(self, pack: Pack, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
        refuse_mixed_rows(self.body)
        return super().prepare(pack, generators)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self.body.module = move_module(self.body.trained(self.named_weights(), 0), CPU)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Torch's hook for every move. After ``to_torch``, the weights hold the user's modules themselves."""
        super()._apply(fn, recurse)
        for networks in self.weights.children() if hasattr(self, "weights") else ():
            move_attributes(networks, next(networks.parameters()).device)
        return self

    def capturable(self) -> bool:
        if has_python_state(self.body):
            note_eager("its module keeps state in Python")
            return False
        self.body.needs_seeds = not self.body.batched and may_draw(self.body)
        if self.body.needs_seeds:
            note_eager("its module draws random numbers or reads its data's values")
        return not self.body.needs_seeds


class _OnOutputs:
    """A head on the module's outputs. A rank head starts by handing them on, as far as its rank allows."""

    def __init__(self, head: Head) -> None:
        self.head = head

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        weights = self.head.initial(features, outputs, rng)
        return weights | {"head_u": weights["head_v"].T.copy()} if "head_v" in weights else weights

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return self.head(weights, features)

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        return self.head.loss(weights, output, target, share)
