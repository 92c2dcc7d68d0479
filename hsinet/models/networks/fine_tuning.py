"""``model.init_from`` and ``model.freeze``: a network that starts from a saved one."""

import json
import math
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError, whole
from hsinet.evaluation.study import Task
from hsinet.formats.stored.settings import CLASS, KIND
from hsinet.inference.saved_network import SavedNetwork
from hsinet.models.base import Pack
from hsinet.nn.layers import STATE
from hsinet.nn.own_module import ModuleBody
from hsinet.numerics.arrays import centre_targets
from hsinet.preprocessing.pipeline import GRID, Inherited, Preprocess

if TYPE_CHECKING:
    from hsinet.models.networks.layers import NetworkLayers

#: The settings that give a network's weights their meaning.
_LAYERS = ("hidden", "channels", "kernel_size", "stride", "pool", "linear_path", "activation", "pca")
_CLEAR = 3.0  # standard errors by which the new rows must contradict the saved bias or slope
_OTHER_SCALE = 1.25  # a trait whose SD has changed less than this keeps the saved slope
_SETTLING_BATCHES = 40  # at torch's default momentum, 1% of a batch norm's old statistics is then left


class FineTuning:
    """How a network takes over a saved one's preprocessing and weights, and which of its layers then stay."""

    saved: SavedNetwork

    def __init__(self, init_from: Path | str, freeze: bool | int) -> None:
        if not isinstance(init_from, Path | str):
            raise InputError(f"model.init_from names a run folder, which {init_from!r} does not.")
        self.run = Path(init_from).expanduser()
        self.freeze = freeze if isinstance(freeze, bool) else whole("model.freeze", freeze, least=0)

    @classmethod
    def of(cls, init_from: Path | str | None, freeze: bool | int) -> "FineTuning | None":
        if init_from is None and freeze:
            raise InputError("model.freeze keeps layers of a saved network. Add model.init_from=RUN.")
        return None if init_from is None else cls(init_from, freeze)

    def bind(self, model: "NetworkLayers", task: Task) -> None:
        """Read the saved network, and give the model its preprocessing."""
        self.saved = SavedNetwork.read(self.run, task)
        if differing := _differing(self.saved.settings, model):
            raise InputError(
                f"A network starts from {self.run} only with the same layers and preprocessing. "
                f"Add {' '.join(differing)}"
            )
        inherit(model, {**self.saved.state, f"preprocess.{GRID}": torch.from_numpy(self.saved.grid)[None]})

    def highest_lr(self, task: Task) -> float:
        """The limit on ``lr=auto``. At a new network's rate, a few rows would undo what the saved layers know."""
        if self.freeze is True:
            return math.inf
        return 2e-4 if self.saved.same_outputs(task) else 1e-3

    @torch.no_grad()
    def start(self, model: "NetworkLayers", pack: Pack, inputs: Tensor) -> None:
        """Put the saved weights in place of those that were drawn. For other targets, the last layer stays new.

        ``inputs`` (rows, width) are the pack's spectra after the saved preprocessing.
        """
        self.saved.refuse_unsuited(pack.samples, ~np.all([member.train for member in pack.members], 0))
        weights, (*layers, last) = model.named_weights(), _layers(model)
        old = {name: self.saved.state.get(f"weights.{name}") for name in weights}
        alike = {name for name, saved in old.items() if saved is not None}
        alike = {
            name for name in alike if self.saved.state[f"weights.{name}"].shape[1:] == weights[name].shape[1:]
        }
        if unlike := [name for name in weights if name not in alike and name not in last]:
            raise InputError(
                f"The network in {self.run} has no weights like this one's {unlike[0].replace(':', '.')!r}. "
                "Give this run the same model and settings, which its config.yaml lists."
            )
        entire = self.saved.same_outputs(model.task) and alike.issuperset(last)
        for name in weights.keys() - (set() if entire else last):
            saved = self.saved.state[f"weights.{name}"]
            weights[name].copy_(saved[torch.arange(len(weights[name])) % model.ensemble % len(saved)])
        count = len(layers) if self.freeze is True else self.freeze
        if count > len(layers) or (self.freeze and not layers):
            raise InputError(
                f"model.freeze={str(self.freeze).lower()} cannot be: the last layer always learns, "
                f"and this network has {len(layers)} before it."
            )
        for name in chain(*layers[:count]):
            weights[name].requires_grad_(False)
        if isinstance(model.body, ModuleBody):
            model.body.freeze(count)
        if entire and not model.task.classes:
            _settle_statistics(model, pack, inputs)
            self._correct_bias_and_slope(model, pack)

    def _correct_bias_and_slope(self, model: "NetworkLayers", pack: Pack) -> None:
        """Set the line from the saved network's output to the trait, for each member from its training rows alone.

        Gentle training cannot follow a trait whose mean or scale has moved. So the least-squares slope and bias
        replace the saved ones where the rows clearly contradict those.
        """
        saved_mean, saved_std = (self.saved.state[name].to(pack.y) for name in ("target_mean", "target_std"))
        y, y_mean, y_variance = centre_targets(pack.y, pack.train)
        model.remember(target_mean=torch.zeros_like(y_mean), target_std=torch.ones_like(y_mean))
        outputs = model.predict(pack.x).where(~pack.y.isnan(), torch.nan)
        x, x_mean, x_variance = centre_targets(outputs, pack.train)
        rows = (pack.train[..., None] & ~pack.y.isnan()).sum(1)

        squares = x.square().sum(-1).clamp(min=1e-12)
        slope = (x * y).sum(-1) / squares
        scatter = (y - slope[..., None] * x).square().sum(-1) / (rows - 2).clamp(min=1)
        growth = y_variance.sqrt() / saved_std
        is_rescaled = growth.where(slope > saved_std, 1 / growth) > _OTHER_SCALE
        is_other_slope = is_rescaled & ((slope - saved_std).square() > _CLEAR**2 * scatter / squares)
        # A slope near zero would make the standardised targets huge, and a network can learn only those near 1.
        least = (y_variance / x_variance.clamp(min=1)).sqrt() / 2
        std = slope.maximum(least).where(is_other_slope | (saved_std < least), saved_std)

        mean = y_mean - std * x_mean
        scatter = (y - std[..., None] * x).square().sum(-1) / (rows - 1).clamp(min=1)
        is_other_mean = (mean - saved_mean).square() > _CLEAR**2 * scatter / rows.clamp(min=1)
        model.remember(target_mean=mean.where(is_other_mean, saved_mean), target_std=std)


def _settle_statistics(model: "NetworkLayers", pack: Pack, inputs: Tensor) -> None:
    """Let the batch norms of a user's module take on each member's training rows, as training is about to do."""
    if not (isinstance(model.body, ModuleBody) and model.body.state):
        return
    size = (_SETTLING_BATCHES, max(model.batch_size, 2))
    drawn = [
        np.random.default_rng(member.seed).choice(np.flatnonzero(train), size)
        for member, train in zip(pack.members, pack.train.cpu().numpy(), strict=True)
    ]
    batches = model.each_network(torch.as_tensor(np.stack(drawn), device=inputs.device))
    for number, rows in enumerate(batches.unbind(1), 1):
        seeds = torch.full_like(rows[:, 0], number)
        model.body.training_pass(model.named_weights(), inputs[rows].float(), seeds)


def inherit(model: Any, state: Mapping[str, Tensor]) -> None:
    """If the state is a fine-tuned network's, give the model the preprocessing that it holds."""
    if f"preprocess.{GRID}" in state:
        learnt = {
            name.removeprefix("preprocess."): state[name] for name in state if name.startswith("preprocess.")
        }
        model.preprocess = Inherited(model.preprocess, learnt)


def _layers(model: "NetworkLayers") -> list[list[str]]:
    """The names of each layer's weights, from the first layer to the last."""
    names = list(model.named_weights())
    if isinstance(model.body, ModuleBody):
        *layers, last = model.body.layers().values()
        return [*layers, last + [name for name in names if name not in model.body.names.values()]]
    by_layer: dict[str, list[str]] = {}
    for name in names:
        by_layer.setdefault(name.removeprefix(STATE).partition("_")[0], []).append(name)
    return list(by_layer.values())


def _differing(saved: Mapping[str, Any], model: "NetworkLayers") -> list[str]:
    """The overrides that would make a model like the saved one."""
    settings = {key: value for key, value in saved["preprocess"].items() if key not in (KIND, CLASS)}
    pairs = [
        (f"model.{key}", saved["model"][key], model.hparams.get(key))
        for key in _LAYERS
        if key in saved["model"]
    ]
    if any(key.removeprefix("model.") not in model.hparams for key, *_ in pairs):
        return [f"model={saved['model']['name']}"]
    pairs += [
        (f"preprocess.{key}", value, vars(model.preprocess)["arguments"][key])
        for key, value in vars(Preprocess(**settings))["arguments"].items()
    ]
    texts = [(key, *(json.dumps(value, separators=(",", ":")) for value in values)) for key, *values in pairs]
    return [f"'{key}={old}'".replace('"', "") for key, old, new in texts if old != new]
