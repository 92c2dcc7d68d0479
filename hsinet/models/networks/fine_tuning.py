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
from hsinet.formats.stored.settings import CLASS, KIND
from hsinet.models.base import Pack
from hsinet.models.data.samples import Task
from hsinet.models.inference.saved_network import SavedNetwork
from hsinet.nn.layers import STATE
from hsinet.nn.own_module import ModuleBody
from hsinet.preprocessing.inherited import GRID, Inherited
from hsinet.preprocessing.pipeline import Preprocess

if TYPE_CHECKING:
    from hsinet.models.networks.layers import NetworkLayers

#: The settings that give a network's weights their meaning.
_LAYERS = ("hidden", "channels", "kernel_size", "stride", "pool", "linear_path", "activation", "pca")
_OTHER_UNIT = 5.0  # a trait whose mean or SD is so many saved SDs off is standardised anew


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
    def start(self, model: "NetworkLayers", pack: Pack) -> None:
        """Put the saved weights in place of those that were drawn. For other targets, the last layer stays new."""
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
        if entire and not model.task.classes:
            self._keep_units(model)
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

    def _keep_units(self, model: "NetworkLayers") -> None:
        mean, std = (self.saved.state[name].to(model.target_mean) for name in ("target_mean", "target_std"))
        alike = (model.target_mean - mean).abs().maximum(model.target_std) < _OTHER_UNIT * std
        model.remember(
            target_mean=mean.where(alike, model.target_mean), target_std=std.where(alike, model.target_std)
        )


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
