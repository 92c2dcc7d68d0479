"""``model.init_from`` and ``model.freeze``: a network that starts from a saved one.

The saved network is read as numbers, so none of its code is needed.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError, some
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.formats.stored.saved_model import SavedModel, described_bands
from hsinet.formats.stored.settings import CLASS, KIND
from hsinet.formats.tables.labels import header_key
from hsinet.inference.input_check import InputCheck
from hsinet.inference.training_record import TrainingRecord, assay_digests, group_digests
from hsinet.nn.network import STATE, NetworkModel
from hsinet.nn.own_module import ModuleBody
from hsinet.numerics.arrays import centre_targets
from hsinet.preprocessing.pipeline import GRID, Preprocess, Regrid, inherited
from hsinet.solvers.model import Pack

#: The settings that give a network's weights their meaning.
_LAYERS = ("hidden", "channels", "kernel_size", "stride", "pool", "linear_path", "activation", "pca")
_CLEAR = 3.0  # standard errors by which the new rows must contradict the saved bias or slope
_OTHER_SCALE = 1.25  # a trait whose SD has changed less than this keeps the saved slope
_SETTLING_BATCHES = 40  # at torch's default momentum, 1% of a batch norm's old statistics is then left
_LEAST_COVERED = 0.5  # of the saved network's bands


class FineTuning:
    """How a network takes over a saved one's preprocessing and weights, and which of its layers then stay."""

    def __init__(self, model: NetworkModel, task: Task) -> None:
        """Read the network that ``model.init_from`` names, and give the model its preprocessing."""
        self.run, self.freeze = Path(str(model.init_from)).expanduser(), model.frozen_layers
        self.saved = SavedNetwork.read(self.run, task)
        if differing := _differing(self.saved.settings, model):
            raise InputError(
                f"A network starts from {self.run} only with the same layers and preprocessing. "
                f"Add {' '.join(differing)}"
            )
        grid = {f"preprocess.{GRID}": torch.from_numpy(self.saved.grid)[None]}
        model.preprocess = inherited(model.preprocess, {**self.saved.state, **grid})

    def highest_lr(self, task: Task) -> float:
        """The limit on ``lr=auto``. At a new network's rate, a few rows would undo what the saved layers know."""
        if self.freeze is True:
            return math.inf
        return 2e-4 if self.saved.same_outputs(task) else 1e-3

    @torch.no_grad()
    def start(self, model: NetworkModel, pack: Pack, inputs: Tensor) -> None:
        """Put the saved weights in place of those that were drawn. For other targets, the last layer stays new.

        ``inputs`` (rows, width) are the pack's spectra after the saved preprocessing.
        """
        self.saved.check_samples(pack.samples, ~np.all([member.train for member in pack.members], 0))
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

    def _correct_bias_and_slope(self, model: NetworkModel, pack: Pack) -> None:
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


def _settle_statistics(model: NetworkModel, pack: Pack, inputs: Tensor) -> None:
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


def _layers(model: NetworkModel) -> list[list[str]]:
    """The names of each layer's weights, from the first layer to the last."""
    names = list(model.named_weights())
    if isinstance(model.body, ModuleBody):
        *layers, last = model.body.layers().values()
        return [*layers, last + [name for name in names if name not in model.body.names.values()]]
    by_layer: dict[str, list[str]] = {}
    for name in names:
        by_layer.setdefault(name.removeprefix(STATE).partition("_")[0], []).append(name)
    return list(by_layer.values())


def _differing(saved: Mapping[str, Any], model: NetworkModel) -> list[str]:
    """The overrides that would make a model like the saved one."""
    settings = {key: value for key, value in saved["preprocess"].items() if key not in (KIND, CLASS)}
    given = vars(model) | dict(
        getattr(model, "hparams", {})
    )  # a user's class may keep them under other names
    pairs = [
        (f"model.{key}", saved["model"][key], given.get(key)) for key in _LAYERS if key in saved["model"]
    ]
    if any(key.removeprefix("model.") not in given for key, *_ in pairs):
        return [f"model={saved['model']['name']}"]
    pairs += [
        (f"preprocess.{key}", value, vars(model.preprocess)["arguments"][key])
        for key, value in vars(Preprocess(**settings))["arguments"].items()
    ]
    texts = [(key, *(json.dumps(value, separators=(",", ":")) for value in values)) for key, *values in pairs]
    return [f"'{key}={old}'".replace('"', "") for key, old, new in texts if old != new]


@dataclass(frozen=True, eq=False)
class SavedNetwork:
    """The part of a saved run that suits a new task best."""

    run: Path
    settings: Mapping[str, Any]  # "model" and "preprocess", as stored
    task: Task
    state: Mapping[str, Tensor]
    input_check: InputCheck
    record: TrainingRecord
    grid: np.ndarray  # for ``Regrid``, from the new task's bands

    @classmethod
    def read(cls, run: Path, task: Task) -> "SavedNetwork":
        """Of a run's parts, the first that has the task's tissues and shares most targets with it."""
        saved = SavedModel.read(run)
        parts = saved.description["parts"] if saved.description["kind"] == "predictor" else []
        if not parts or not saved.under("0/model/weights.") or any("corrections" in part for part in parts):
            raise InputError(
                f"model.init_from needs a network as train or sweep saved it, such as model=mlp. {run} holds "
                "another kind of model, or one that transfer has moved."
            )
        tasks = [
            Task(described_bands(part), tuple(part["targets"]), tuple(part["classes"])) for part in parts
        ]
        tissues = [_tissue_numbers(old.bands, task.bands) for old in tasks]
        usable = [index for index, numbers in enumerate(tissues) if numbers is not None]
        if not usable:
            raise InputError(
                f"The network in {run} takes {_spectra(tasks[0].bands)}, and {some(task.targets)} is predicted "
                f"from {_spectra(task.bands)}. Start from a run on these tissues."
            )
        index = max(usable, key=lambda index: len(set(tasks[index].targets) & set(task.targets)))
        if (record := TrainingRecord.restored(saved.under(f"{index}/record/"))) is None:
            raise InputError(
                f"{run} was saved by hsinet 0.1, which kept no record of the rows that it trained on. So they "
                "could not be kept out of this run's scores. Train it again, and start from that run."
            )
        old, arrays = tasks[index], saved.under(f"{index}/model/")
        check = InputCheck.restored(old.bands, saved.under(f"{index}/intake/"))
        mean = np.interp(np.arange(len(old.bands)), check.used, check.domain.mean)
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        grid = np.stack([old.bands.wavelengths, np.array(tissues[index]), mean])
        network = cls(run, parts[index]["settings"], old, state, check, record, grid)
        network._refuse_other_range(task.bands)
        return network

    def same_outputs(self, task: Task) -> bool:
        keys = [[header_key(name) for name in either.targets] for either in (self.task, task)]
        return keys[0] == keys[1] and self.task.classes == task.classes

    def continued(self, record: TrainingRecord, used: Bands) -> TrainingRecord:
        """The record of a model that started from this network and reads the ``used`` bands, with this one's."""
        return record.after(self.record, used, self.task.bands[self.input_check.used])

    def check_samples(self, samples: Samples, held_out: np.ndarray) -> None:
        """Refuse spectra in another unit, and ``held_out`` (rows,) that this network has learnt from."""
        regrid, known = Regrid.of(samples.task.bands, self.grid), samples.known
        x = regrid.transform(torch.tensor(samples.x[known]), {}).numpy()
        if not self.input_check.is_in_unit(x):
            self.input_check.conversion(x, "this table", None)
        if not held_out.any():
            return
        seen = np.zeros(len(known), bool)
        seen[known] = self.record.holds(x[:, self.input_check.used])
        seen |= self.record.holds_on_other_bands(samples.x, samples.task.bands) & known
        if samples.ids is not None and samples.labels is None:  # the same samples, scanned again
            for target, values in zip(samples.task.targets, samples.y.T, strict=True):
                seen |= np.isin(assay_digests(target, samples.ids, values), self.record.assays) & ~np.isnan(
                    values
                )
        what = f"{np.count_nonzero(seen & held_out):,} of the samples"
        if samples.group_names is not None:
            related = np.isin(group_digests(samples.group_names), self.record.groups) & held_out & known
            if related.any():
                seen, what = related, f"the groups {some(np.unique(samples.group_names[related]).tolist())}"
        if (seen & held_out).any():
            raise InputError(
                f"{self.run} was trained on {what}, which this run holds out, so its scores would flatter it. "
                "Leave them out of either run with --where, or hold out only others with --test. "
                "Groups that merely share their names need other names."
            )

    def _refuse_other_range(self, bands: Bands) -> None:
        nm, numbers, _ = self.grid[:, self.input_check.used]
        ends = np.array([bands.wavelengths[part][[0, -1]] for part in bands.tissues.values()])
        first, last = ends[numbers.astype(int)].T
        if np.mean((first <= nm) & (nm <= last)) < _LEAST_COVERED:
            raise InputError(
                f"The network in {self.run} reads {nm.min():g} to {nm.max():g} nm. This table, from {first.min():g} "
                f"to {last.max():g} nm, covers less than half of that. Start from a run on this range."
            )


def _tissue_numbers(old: Bands, new: Bands) -> list[int] | None:
    """For each old band, its tissue's number among the new ones. A single spectrum stands for any other."""
    names = [name.casefold() for name in new.tissues]
    if len(old.tissues) == len(names) == 1:
        return [0] * len(old)
    if not {name.casefold() for name in old.tissues} <= set(names):
        return None
    return [names.index(name.casefold()) for name in old.tissue]


def _spectra(bands: Bands) -> str:
    return f"the spectra of {some(bands.tissues)}" if len(bands.tissues) > 1 else "one spectrum"
