"""``model.init_from`` and ``model.freeze``: a network that starts from a saved one, or from a file of weights.

The saved network is read as numbers, so none of its code is needed.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError, some
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands, are_numbered
from hsinet.formats.stored.saved_model import SavedModel, described_bands
from hsinet.formats.stored.settings import CLASS, KIND
from hsinet.formats.tables.labels import header_key
from hsinet.inference.checkpoint import (
    KEY,
    PREFIX,
    as_saved_model,
    read_saved_model,
    read_torch_file,
    with_packed_networks,
)
from hsinet.inference.input_check import InputCheck
from hsinet.inference.training_record import TrainingRecord, assay_digests, group_digests
from hsinet.nn.network import STATE, NetworkModel
from hsinet.nn.own_module import ModuleBody
from hsinet.numerics.arrays import centre_targets, inverse_sd
from hsinet.preprocessing.pipeline import GRID, Preprocess, Regrid, inherited
from hsinet.progress import log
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
        self.run = Path(str(model.init_from)).expanduser()
        self.freeze = model.frozen_layers
        self.saved = read_start(self.run, task)
        self.saved.adapt(model, task)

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
        weights = model.named_weights()
        *layers, last = _layers(model)
        old = self.saved.weights_for(model, pack, last)
        for name, saved in old.items():
            weights[name].copy_(saved[torch.arange(len(weights[name])) % model.ensemble % len(saved)])
        count = len(layers) if self.freeze is True else self.freeze
        if count > len(layers) or (self.freeze and not layers):
            raise InputError(
                f"model.freeze={str(self.freeze).lower()} asks for too many layers. The last layer always learns, "
                f"and this network has {len(layers)} before it."
            )
        for name in chain(*layers[:count]):
            if name not in old:
                raise InputError(
                    f"model.freeze would keep {_weight_name(name)!r} at its random start, since {self.run} has no such "
                    "weights. Freeze fewer layers."
                )
            weights[name].requires_grad_(False)
        if isinstance(model.body, ModuleBody):
            model.body.freeze(count)
        if isinstance(self.saved, SavedNetwork) and old.keys() >= set(last) and not model.task.classes:
            _settle_statistics(model, pack, inputs)
            self._correct_bias_and_slope(model, pack, self.saved.state)

    def _correct_bias_and_slope(self, model: NetworkModel, pack: Pack, state: Mapping[str, Tensor]) -> None:
        zeros = pack.y.new_zeros(len(pack.train), pack.y.shape[1])
        model.remember(target_mean=zeros, target_std=zeros + 1)
        mean, std = _line_to_trait(model.predict(pack.x), pack, state)
        model.remember(target_mean=mean, target_std=std)

    def inherit_ridge(self, model: NetworkModel, pack: Pack) -> None:
        """Give a model the ridge regression that the saved network was blended with, if any, with a line of its own."""
        state = self.saved.state
        if not (
            isinstance(self.saved, SavedNetwork)
            and self.saved.same_outputs(model.task)
            and "ridge_share" in state
        ):
            return
        names = ("ridge_weights", "ridge_offset", "ridge_share")
        model.remember(**{name: torch.cat([state[name].to(pack.y)] * len(pack.train)) for name in names})
        saved_mean, saved_std = (state[name].to(pack.y) for name in ("target_mean", "target_std"))
        gain = inverse_sd(saved_std.square())
        views = model.preprocess.ridge_views(pack.x, model.preprocess.transform(pack.x))
        mean, std = _line_to_trait((model.ridge_outputs(views) - saved_mean) * gain, pack, state)
        slope = (std * gain)[:, None]
        offset = (model.ridge_offset - saved_mean) * slope + mean[:, None]
        model.remember(ridge_weights=model.ridge_weights * slope, ridge_offset=offset)


def _line_to_trait(outputs: Tensor, pack: Pack, state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The bias and slope (members, targets) from a saved model's standardised outputs (members, rows, targets).

    Gentle training cannot follow a trait whose mean or scale has moved. So the least-squares slope and bias
    replace those in the saved ``state`` where a member's training rows clearly contradict them.
    """
    saved_mean, saved_std = (state[name].to(pack.y) for name in ("target_mean", "target_std"))
    y, y_mean, y_variance = centre_targets(pack.y, pack.train)
    x, x_mean, x_variance = centre_targets(outputs.where(~pack.y.isnan(), torch.nan), pack.train)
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
    return mean.where(is_other_mean, saved_mean), std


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


def _overrides_to_match(saved: Mapping[str, Any], model: NetworkModel) -> list[str]:
    """The overrides that would make a model like the saved one."""
    settings = {key: value for key, value in saved["preprocess"].items() if key not in (KIND, CLASS)}
    # A user's class may keep its settings under other names, but its hyperparameters have them.
    given = vars(model) | dict(getattr(model, "hparams", {}))
    if given.get("pca") == "auto":  # the saved preprocessing then decides
        given["pca"] = saved["model"].get("pca") or "auto"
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
    def of(cls, saved: SavedModel, run: Path, task: Task) -> "SavedNetwork":
        """Of a run's parts, the first that has the task's tissues and shares most targets with it."""
        parts = saved.description["parts"] if saved.description["kind"] == "predictor" else []
        is_network = saved.under("0/model/weights.") or saved.under("0/model/network_0.")
        if not parts or not is_network or any("corrections" in part for part in parts):
            raise InputError(
                f"model.init_from needs a network as train or sweep saved it, such as model=mlp. {run} holds "
                "another kind of model, or one that transfer has moved."
            )
        tasks = [
            Task(
                _with_wavelengths(described_bands(part), task.bands),
                tuple(part["targets"]),
                tuple(part["classes"]),
            )
            for part in parts
        ]
        tissues = [_tissue_numbers(old.bands, task.bands) for old in tasks]
        usable = [index for index, numbers in enumerate(tissues) if numbers is not None]
        if not usable:
            raise InputError(
                f"The network in {run} takes {_describe_tissues(tasks[0].bands)}, and {some(task.targets)} is "
                f"predicted from {_describe_tissues(task.bands)}. Start from a run on these tissues."
            )
        index = max(usable, key=lambda index: len(set(tasks[index].targets) & set(task.targets)))
        if (record := TrainingRecord.restored(saved.under(f"{index}/record/"))) is None:
            raise InputError(
                f"{run} was saved by hsinet 0.1, which kept no record of the rows that it trained on. So they "
                "could not be kept out of this run's scores. Train it again, and start from that run."
            )
        old = tasks[index]
        arrays = saved.under(f"{index}/model/")
        check = InputCheck.restored(old.bands, saved.under(f"{index}/intake/"))
        mean = np.interp(np.arange(len(old.bands)), check.used, check.domain.mean)
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        grid = np.stack([old.bands.wavelengths, np.array(tissues[index]), mean])
        network = cls(run, parts[index]["settings"], old, state, check, record, grid)
        network._refuse_other_range(task.bands)
        return network

    def adapt(self, model: NetworkModel, task: Task) -> None:
        """Give a model this network's preprocessing."""
        if differing := _overrides_to_match(self.settings, model):
            raise InputError(
                f"A network starts from {self.run} only with the same layers and preprocessing. "
                f"Add {' '.join(differing)}"
            )
        _inherit_preprocessing(model, self.state, self.grid)

    def weights_for(self, model: NetworkModel, pack: Pack, last: list[str]) -> dict[str, Tensor]:
        """The model's starting weights (networks, ...) by name. Those of its ``last`` layer need the same targets."""
        self.check_samples(pack.samples, ~np.all([member.train for member in pack.members], 0))
        weights = model.named_weights()
        alike = _matching_weights(weights, with_packed_networks(self.state, model))
        if unlike := [name for name in weights if name not in alike and name not in last]:
            raise InputError(
                f"The network in {self.run} has no weights like this one's {_weight_name(unlike[0])!r}. "
                "Give this run the same model and settings, which its config.yaml lists."
            )
        is_entire = self.same_outputs(model.task) and alike.keys() >= set(last)
        return {name: saved for name, saved in alike.items() if is_entire or name not in last}

    def same_outputs(self, task: Task) -> bool:
        """Whether the task has this network's targets and classes."""
        keys = [[header_key(name) for name in either.targets] for either in (self.task, task)]
        return keys[0] == keys[1] and self.task.classes == task.classes

    def continued(self, record: TrainingRecord, used: Bands) -> TrainingRecord:
        """The record of a model that started from this network and reads the ``used`` bands, with this one's."""
        return record.after(self.record, used, self.task.bands[self.input_check.used])

    def check_samples(self, samples: Samples, held_out: np.ndarray) -> None:
        """Refuse spectra in another unit, and ``held_out`` (rows,) that this network has learnt from."""
        regrid = Regrid.of(samples.task.bands, self.grid)
        known = samples.known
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
                seen = related
                what = f"the groups {some(np.unique(samples.group_names[related]).tolist())}"
        if (seen & held_out).any():
            raise InputError(
                f"{self.run} was trained on {what}, which this run holds out, so the scores would be too good. "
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


@dataclass(frozen=True, eq=False)
class WeightsFile:
    """Tensors by name, such as a ``state_dict``. The bands, targets and rows that they learnt from are unknown."""

    file: Path
    state: Mapping[str, Tensor]

    def adapt(self, model: NetworkModel, task: Task) -> None:
        """Give a model the file's preprocessing if it has any, as one of hsinet's models does."""
        if "preprocess.mean" in self.state:
            model.preprocess.bind(task.bands)
            if (width := self.state["preprocess.mean"].shape[-1]) != model.preprocess.treated_width:
                raise InputError(
                    f"The weights in {self.file} take {width} inputs, and this table and preprocessing give "
                    f"{model.preprocess.treated_width}. Use the same bands and preprocess settings."
                )
            same_bands = [
                task.bands.wavelengths,
                _tissue_numbers(task.bands, task.bands),
                np.zeros(len(task.bands)),
            ]
            _inherit_preprocessing(model, self.state, np.array(same_bands))

    def weights_for(self, model: NetworkModel, pack: Pack, last: list[str]) -> dict[str, Tensor]:
        """The starting weights (networks, ...) that the file has. Only the ``last`` layer may have another shape."""
        state = self.state
        if model.preprocess.projections and "preprocess.mean" not in state:
            raise InputError(
                f"The weights in {self.file} cannot know this table's principal components. Add model.pca=false, "
                "and the preprocessing that they were trained with, such as preprocess=autoscale."
            )
        if isinstance(model.body, ModuleBody) and not any(name.startswith("weights.") for name in state):
            names = _matching_names(state, model.body)
            state = with_packed_networks(
                {f"network_0.{name}": state[old] for name, old in names.items()}, model
            )
        weights = model.named_weights()
        alike = _matching_weights(weights, state)
        for name in weights:
            if f"weights.{name}" in state and name not in alike and (name not in last or not alike):
                raise InputError(
                    f"{_weight_name(name)!r} has another shape in {self.file} than in this model, which gets "
                    f"{model.preprocess.width} inputs. Give the module's settings and the preprocessing that the "
                    "weights were trained with, such as preprocess=autoscale."
                )
        if not alike:
            raise InputError(
                f"{self.file} has {some(self.state, 3)}, and none of this model's weights, such as "
                f"{some(map(_weight_name, weights), 3)}. Give the model that they were saved from."
            )
        if not alike.keys() >= {name for name in last if f"weights.{name}" in state}:
            alike = {name: saved for name, saved in alike.items() if name not in last}
        if new := [_weight_name(name) for name in weights if name not in alike]:
            _note_once(f"{self.file} has no weights for {some(new, 4)}, which start at random.")
        _note_once(
            f"{self.file} does not say which samples it learnt from. If held-out ones were among them, the scores "
            "are too good."
        )
        return alike

    def same_outputs(self, task: Task) -> bool:
        return False

    def continued(self, record: TrainingRecord, used: Bands) -> TrainingRecord:
        return record


def read_start(path: Path, task: Task) -> SavedNetwork | WeightsFile:
    """What ``model.init_from`` names: a run folder, a checkpoint, or a file of weights."""
    if path.name == "weights.safetensors" and path.with_name("model.json").is_file():
        path = path.parent
    if not path.is_file():
        return SavedNetwork.of(read_saved_model(path), path, task)
    content = read_torch_file(path)
    if isinstance(content.get(KEY), Mapping) and "training" in content[KEY]:
        return SavedNetwork.of(as_saved_model(content, path), path, task)
    # A checkpoint holds the weights under a key, such as Lightning's state_dict, beside its optimiser's state.
    candidates = [content, *(value for value in content.values() if isinstance(value, Mapping))]
    tensors = [
        {str(name).removeprefix(PREFIX): value for name, value in found.items() if isinstance(value, Tensor)}
        for found in candidates
    ]
    return WeightsFile(path, max(tensors, key=len))


def _matching_names(state: Mapping[str, Tensor], body: ModuleBody) -> dict[str, str]:
    """For the tensors of a user's module, their names in a file. Either may lie inside a larger module.

    Of all pairs of prefixes, such as ``model.`` in the file and none in the module, the one that matches most is used.
    """
    shapes = {name: tensor.shape for name, tensor in body.module.state_dict().items()}
    in_module: dict[str, list[str]] = {}
    for name in body.names:
        for prefix, ending in _prefixes_and_endings(name):
            in_module.setdefault(ending, []).append(prefix)
    matches: dict[tuple[str, str], dict[str, str]] = {}
    for old in state:
        for old_prefix, ending in _prefixes_and_endings(old):
            for prefix in in_module.get(ending, ()):
                # A layer's own name must agree, or any layer would match any other of its shape.
                if "." in ending or not (prefix and old_prefix):
                    matches.setdefault((prefix, old_prefix), {})[prefix + ending] = old

    def quality(names: dict[str, str]) -> tuple[int, int]:
        return len(names), sum(shapes.get(name) == state[old].shape for name, old in names.items())

    return max(matches.values(), key=quality, default={})


def _prefixes_and_endings(name: str) -> list[tuple[str, str]]:
    """Each way to cut a tensor's name into a prefix, which is empty or ends with a dot, and the rest."""
    starts = [0, *(place + 1 for place, letter in enumerate(name) if letter == ".")]
    return [(name[:start], name[start:]) for start in starts]


def _matching_weights(weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a saved ``state``'s weights that have the name and the shape of one of a model's."""
    saved = {name: state[f"weights.{name}"] for name in weights if f"weights.{name}" in state}
    return {name: tensor for name, tensor in saved.items() if tensor.shape[1:] == weights[name].shape[1:]}


def _inherit_preprocessing(model: NetworkModel, state: Mapping[str, Tensor], grid: np.ndarray) -> None:
    model.preprocess = inherited(
        model.preprocess, {**state, f"preprocess.{GRID}": torch.from_numpy(grid)[None]}
    )


def _weight_name(name: str) -> str:
    """A weight's name as its module spells it."""
    return name.removeprefix(STATE).replace(":", ".")


@cache  # each pack starts from the file
def _note_once(note: str) -> None:
    log.warning(note)


def _with_wavelengths(old: Bands, new: Bands) -> Bands:
    """The saved bands. Those of a plain dataloader have only numbers, and are taken to be the new ones, if as many."""
    is_by_position = are_numbered(old.wavelengths) and not are_numbered(new.wavelengths)
    return new if is_by_position and len(old) == len(new) else old


def _tissue_numbers(old: Bands, new: Bands) -> list[int] | None:
    """For each old band, its tissue's number among the new ones. A single spectrum stands for any other."""
    names = [name.casefold() for name in new.tissues]
    if len(old.tissues) == len(names) == 1:
        return [0] * len(old)
    if not {name.casefold() for name in old.tissues} <= set(names):
        return None
    return [names.index(name.casefold()) for name in old.tissue]


def _describe_tissues(bands: Bands) -> str:
    return f"the spectra of {some(bands.tissues)}" if len(bands.tissues) > 1 else "one spectrum"
