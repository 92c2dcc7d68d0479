"""Fine-tuning: start a network from a saved run, a checkpoint or a file of weights.

The settings are ``model.init_from`` and ``model.freeze``. Only the saved network's arrays are read, so its code is not
needed.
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

from hsinet.errors import InputError, first_few
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands, are_numbered
from hsinet.formats.stored.saved_model import SavedModel, bands_from_json
from hsinet.formats.stored.settings import CLASS, KIND
from hsinet.formats.tables.labels import header_key
from hsinet.inference.checkpoint import (
    CHECKPOINT_KEY,
    TENSOR_PREFIX,
    checkpoint_to_saved_model,
    read_saved_model,
    read_torch_file,
    stack_network_weights,
)
from hsinet.inference.input_check import InputCheck
from hsinet.inference.training_record import TrainingRecord, assay_digests, group_digests
from hsinet.nn.network import STATE_PREFIX, NetworkModel
from hsinet.nn.own_module import ModuleBody
from hsinet.numerics.arrays import centre_targets, inverse_sd
from hsinet.preprocessing.pipeline import GRID, Preprocess, Regrid, inherit_preprocessing
from hsinet.progress import log
from hsinet.solvers.model import Pack

#: The settings that define a network's architecture. They must equal those of the saved network.
_ARCHITECTURE_SETTINGS = (
    "hidden",
    "channels",
    "kernel_size",
    "stride",
    "pool",
    "linear_path",
    "activation",
    "pca",
)
# The saved bias or slope is replaced only if the new estimate differs by this many standard errors.
_MIN_STANDARD_ERRORS = 3.0
_MIN_SD_RATIO = 1.25  # the saved slope is kept unless the trait's SD has changed by at least this factor
# At torch's default momentum, 1% of a batch norm's old statistics is left after this many batches.
_WARM_UP_BATCHES = 40
_MIN_COVERED_SHARE = 0.5  # the new table must cover this share of the bands that the saved network uses


class FineTuning:
    """Initialises a network from the preprocessing and the weights of a saved one, and freezes its layers."""

    def __init__(self, model: NetworkModel, task: Task) -> None:
        """Read the network that ``model.init_from`` names, and give the model its preprocessing."""
        self.run = Path(str(model.init_from)).expanduser()
        self.freeze = model.frozen_layers
        self.saved = read_starting_point(self.run, task)
        self.saved.apply_preprocessing(model, task)

    def highest_lr(self, task: Task) -> float:
        """Return the highest learning rate that ``lr=auto`` may choose for fine-tuning.

        At the learning rate of a new network, training on a few rows would destroy the saved weights. The limit is
        lower if ``task`` has the saved network's targets. There is no limit if all layers but the last are frozen.
        """
        if self.freeze is True:
            return math.inf
        return 2e-4 if self.saved.has_same_outputs(task) else 1e-3

    @torch.no_grad()
    def start(self, model: NetworkModel, pack: Pack, inputs: Tensor) -> None:
        """Replace the model's random weights by the saved weights, and freeze the requested layers.

        If the targets differ from the saved ones, the last layer keeps its random weights.

        Args:
            model: The network to initialise.
            pack: The fits that are trained together, with their data.
            inputs: (rows, width) the spectra after the saved preprocessing.
        """
        weights = model.named_weights()
        *layers, last = _weight_names_by_layer(model)
        saved_weights = self.saved.initial_weights(model, pack, last)
        for name, saved in saved_weights.items():
            # The saved networks are used in turn within each new ensemble.
            source_network = torch.arange(len(weights[name])) % model.ensemble % len(saved)
            weights[name].copy_(saved[source_network])
        frozen_count = len(layers) if self.freeze is True else self.freeze
        if frozen_count > len(layers) or (self.freeze and not layers):
            raise InputError(
                f"model.freeze={str(self.freeze).lower()} asks for too many layers. The last layer is always trained, "
                f"and this network has {len(layers)} before it. Freeze fewer layers, or none with model.freeze=false."
            )
        for name in chain(*layers[:frozen_count]):
            if name not in saved_weights:
                raise InputError(
                    f"model.freeze would keep {_display_name(name)!r} at its random start, since {self.run} has no "
                    "such weights. Freeze fewer layers, or none with model.freeze=false."
                )
            weights[name].requires_grad_(False)
        if isinstance(model.body, ModuleBody):
            model.body.freeze(frozen_count)
        if (
            isinstance(self.saved, SavedNetwork)
            and saved_weights.keys() >= set(last)
            and not model.task.classes
        ):
            _warm_up_batch_norms(model, pack, inputs)
            self._correct_bias_and_slope(model, pack, self.saved.state)

    def _correct_bias_and_slope(self, model: NetworkModel, pack: Pack, state: Mapping[str, Tensor]) -> None:
        """Set the model's ``target_mean`` and ``target_std`` so that its first predictions fit the new rows.

        ``pack`` has the new data and each fit's training rows. ``state`` has the saved network's tensors.
        """
        zeros = pack.y.new_zeros(len(pack.train), pack.y.shape[1])
        model.remember(target_mean=zeros, target_std=zeros + 1)  # so that predict gives standardised outputs
        mean, std = _fit_output_scaling(model.predict(pack.x), pack, state)
        model.remember(target_mean=mean, target_std=std)

    def inherit_ridge(self, model: NetworkModel, pack: Pack) -> None:
        """Give ``model`` the ridge regression whose predictions were averaged with the saved network's.

        Its bias and slope are corrected on the training rows of each fit in ``pack``. Nothing is copied if the saved
        model has no such regression, or has other targets.
        """
        state = self.saved.state
        if not (
            isinstance(self.saved, SavedNetwork)
            and self.saved.has_same_outputs(model.task)
            and "ridge_share" in state
        ):
            return
        names = ("ridge_weights", "ridge_offset", "ridge_share")
        model.remember(**{name: torch.cat([state[name].to(pack.y)] * len(pack.train)) for name in names})
        saved_mean, saved_std = (state[name].to(pack.y) for name in ("target_mean", "target_std"))
        gain = inverse_sd(saved_std.square())
        views = model.preprocess.ridge_views(pack.x, model.preprocess.transform(pack.x))
        mean, std = _fit_output_scaling((model.ridge_outputs(views) - saved_mean) * gain, pack, state)
        slope = (std * gain)[:, None]
        offset = (model.ridge_offset - saved_mean) * slope + mean[:, None]
        model.remember(ridge_weights=model.ridge_weights * slope, ridge_offset=offset)


def _fit_output_scaling(outputs: Tensor, pack: Pack, state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the intercept and the slope that convert a saved model's standardised outputs to the new trait values.

    Training at a low learning rate cannot follow a trait whose mean or scale has changed. So the saved
    ``target_mean`` and ``target_std`` are replaced by least-squares estimates where they differ significantly.

    Args:
        outputs: (members, rows, targets) the saved model's standardised outputs.
        pack: The new trait values, and the training rows of each member (one of the fits that run together).
        state: The saved model's tensors.

    Returns:
        The new ``target_mean`` and ``target_std``, each (members, targets).
    """
    saved_mean, saved_std = (state[name].to(pack.y) for name in ("target_mean", "target_std"))
    y, y_mean, y_variance = centre_targets(pack.y, pack.train)
    x, x_mean, x_variance = centre_targets(outputs.where(~pack.y.isnan(), torch.nan), pack.train)
    rows = (pack.train[..., None] & ~pack.y.isnan()).sum(1)

    x_squares = x.square().sum(-1).clamp(min=1e-12)
    slope = (x * y).sum(-1) / x_squares
    residual_variance = (y - slope[..., None] * x).square().sum(-1) / (rows - 2).clamp(min=1)
    sd_ratio = y_variance.sqrt() / saved_std
    is_rescaled = sd_ratio.where(slope > saved_std, 1 / sd_ratio) > _MIN_SD_RATIO
    slope_differs = (slope - saved_std).square() > _MIN_STANDARD_ERRORS**2 * residual_variance / x_squares
    # A slope near zero would make the standardised targets huge, and a network can learn only those near 1.
    min_slope = (y_variance / x_variance.clamp(min=1)).sqrt() / 2
    std = slope.maximum(min_slope).where((is_rescaled & slope_differs) | (saved_std < min_slope), saved_std)

    mean = y_mean - std * x_mean
    residual_variance = (y - std[..., None] * x).square().sum(-1) / (rows - 1).clamp(min=1)
    mean_differs = (mean - saved_mean).square() > _MIN_STANDARD_ERRORS**2 * residual_variance / rows.clamp(
        min=1
    )
    return mean.where(mean_differs, saved_mean), std


def _warm_up_batch_norms(model: NetworkModel, pack: Pack, inputs: Tensor) -> None:
    """Update the running statistics of the batch norms in a user's module from each fit's training rows.

    Training would change them too, so they must be up to date before the bias and the slope are corrected. No weight
    changes. ``inputs`` (rows, width) are the preprocessed spectra.
    """
    if not (isinstance(model.body, ModuleBody) and model.body.state):
        return
    size = (_WARM_UP_BATCHES, max(model.batch_size, 2))
    drawn = [
        np.random.default_rng(member.seed).choice(np.flatnonzero(train), size)
        for member, train in zip(pack.members, pack.train.cpu().numpy(), strict=True)
    ]
    batches = model.each_network(torch.as_tensor(np.stack(drawn), device=inputs.device))
    for number, rows in enumerate(batches.unbind(1), 1):
        seeds = torch.full_like(rows[:, 0], number)
        model.body.training_pass(model.named_weights(), inputs[rows].float(), seeds)


def _weight_names_by_layer(model: NetworkModel) -> list[list[str]]:
    """Return the names of a network's weights, as one list per layer, from the first layer to the last."""
    names = list(model.named_weights())
    if isinstance(model.body, ModuleBody):
        *layers, last = model.body.layers().values()
        return [*layers, last + [name for name in names if name not in model.body.names.values()]]
    by_layer: dict[str, list[str]] = {}
    for name in names:
        by_layer.setdefault(name.removeprefix(STATE_PREFIX).partition("_")[0], []).append(name)
    return list(by_layer.values())


def _overrides_to_match(saved: Mapping[str, Any], model: NetworkModel) -> list[str]:
    """Return the command-line settings that would give ``model`` the saved architecture and preprocessing.

    ``saved`` holds the stored ``model`` and ``preprocess`` settings. The list is empty if nothing differs.
    """
    # A user's class may keep its settings under other names, but its hyperparameters have them.
    current = vars(model) | dict(getattr(model, "hparams", {}))
    if current.get("pca") == "auto":  # the saved preprocessing then decides
        current["pca"] = saved["model"].get("pca") or "auto"
    model_keys = [key for key in _ARCHITECTURE_SETTINGS if key in saved["model"]]
    if any(key not in current for key in model_keys):
        return [f"model={saved['model']['name']}"]
    saved_and_current = {f"model.{key}": (saved["model"][key], current[key]) for key in model_keys}

    preprocess_settings = {
        key: value for key, value in saved["preprocess"].items() if key not in (KIND, CLASS)
    }
    for key, value in vars(Preprocess(**preprocess_settings))["arguments"].items():
        saved_and_current[f"preprocess.{key}"] = value, vars(model.preprocess)["arguments"][key]

    overrides = []
    for key, values in saved_and_current.items():
        saved_text, current_text = (json.dumps(value, separators=(",", ":")) for value in values)
        if saved_text != current_text:
            overrides.append(f"'{key}={saved_text}'".replace('"', ""))
    return overrides


@dataclass(frozen=True, eq=False)
class SavedNetwork:
    """A network from a saved run or from one of hsinet's checkpoints, as the starting point for fine-tuning."""

    run: Path
    settings: Mapping[str, Any]  # "model" and "preprocess", as stored
    task: Task
    state: Mapping[str, Tensor]
    input_check: InputCheck
    record: TrainingRecord
    # (3, saved bands) for ``Regrid``: wavelengths, tissue numbers in the new task, mean spectrum.
    grid: np.ndarray

    @classmethod
    def from_saved_model(cls, saved: SavedModel, run: Path, task: Task) -> "SavedNetwork":
        """Choose the network of a saved run from which to fine-tune for a new ``task`` (bands and targets).

        A run may have several networks, for different targets. Only those whose tissues the new task has can be used,
        and the one with most targets in common is chosen. If there is none, InputError is raised. ``run`` is the run's
        path, for messages.
        """
        parts = saved.description["parts"] if saved.description["kind"] == "predictor" else []
        is_network = saved.arrays_with_prefix("0/model/weights.") or saved.arrays_with_prefix(
            "0/model/network_0."
        )
        if not parts or not is_network or any("corrections" in part for part in parts):
            raise InputError(
                f"model.init_from needs a network as train or sweep saved it, such as model=mlp. {run} holds "
                "another kind of model, or a model that hsinet transfer has corrected."
            )
        tasks = [
            Task(
                _assume_wavelengths(bands_from_json(part), task.bands),
                tuple(part["targets"]),
                tuple(part["classes"]),
            )
            for part in parts
        ]
        tissues = [_tissue_numbers(old.bands, task.bands) for old in tasks]
        usable = [index for index, numbers in enumerate(tissues) if numbers is not None]
        if not usable:
            raise InputError(
                f"The network in {run} takes {_describe_tissues(tasks[0].bands)}, and {first_few(task.targets)} is "
                f"predicted from {_describe_tissues(task.bands)}. Set model.init_from to a run on the new tissues."
            )
        index = max(usable, key=lambda index: len(set(tasks[index].targets) & set(task.targets)))
        record = TrainingRecord.from_arrays(saved.arrays_with_prefix(f"{index}/record/"))
        if record is None:
            raise InputError(
                f"{run} was saved by hsinet 0.1, which kept no record of the rows that it trained on. So those rows "
                "could not be kept out of this run's scores. Train that model again, and start from the new run."
            )
        old = tasks[index]
        arrays = saved.arrays_with_prefix(f"{index}/model/")
        check = InputCheck.from_arrays(old.bands, saved.arrays_with_prefix(f"{index}/intake/"))
        mean = np.interp(np.arange(len(old.bands)), check.used, check.domain.mean)
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        grid = np.stack([old.bands.wavelengths, np.array(tissues[index]), mean])
        network = cls(run, parts[index]["settings"], old, state, check, record, grid)
        network._refuse_other_range(task.bands)
        return network

    def apply_preprocessing(self, model: NetworkModel, task: Task) -> None:
        """Give ``model`` this network's fitted preprocessing. Refuse a model with other layers or preprocessing."""
        differing = _overrides_to_match(self.settings, model)
        if differing:
            raise InputError(
                f"To start from {self.run}, a network needs the same layers and preprocessing. "
                f"Add {' '.join(differing)}"
            )
        _inherit_preprocessing(model, self.state, self.grid)

    def initial_weights(self, model: NetworkModel, pack: Pack, last: list[str]) -> dict[str, Tensor]:
        """Return the saved weights (networks, ...) that ``model`` starts from, by name.

        ``last`` names the weights of the last layer. They are included only if the model has the saved targets. Raises
        InputError if another layer has no saved weights, or if the saved network was trained on rows that a fit in
        ``pack`` holds out.
        """
        self.check_samples(pack.samples, ~np.all([member.train for member in pack.members], 0))
        weights = model.named_weights()
        matching = _matching_weights(weights, stack_network_weights(self.state, model))
        missing = [name for name in weights if name not in matching and name not in last]
        if missing:
            raise InputError(
                f"The network in {self.run} has no weights like this one's {_display_name(missing[0])!r}. "
                "Use the same model and settings as the saved run. Its config.yaml lists them."
            )
        keeps_last_layer = self.has_same_outputs(model.task) and matching.keys() >= set(last)
        return {name: saved for name, saved in matching.items() if keeps_last_layer or name not in last}

    def has_same_outputs(self, task: Task) -> bool:
        """Return whether the new ``task`` predicts the same targets and classes as this saved network."""
        same_targets = list(map(header_key, self.task.targets)) == list(map(header_key, task.targets))
        return same_targets and self.task.classes == task.classes

    def extend_record(self, record: TrainingRecord, used: Bands) -> TrainingRecord:
        """Return a fine-tuned model's ``record`` of its training rows, with this saved network's rows added.

        The record serves to recognise those rows later. ``used`` are the bands that the fine-tuned model uses.
        """
        return record.merge_with_earlier(self.record, used, self.task.bands[self.input_check.used])

    def check_samples(self, samples: Samples, held_out: np.ndarray) -> None:
        """Refuse new samples whose spectra are in another unit, or that would leak into the held-out scores.

        A leak is a ``held_out`` row (a mask over the rows) whose spectrum, lab value or group this network was trained
        on.
        """
        regrid = Regrid.from_grid(samples.task.bands, self.grid)
        known = samples.known
        x = regrid.transform(torch.tensor(samples.x[known]), {}).numpy()
        if not self.input_check.is_in_unit(x):
            self.input_check.conversion(x, "this table", None)  # raises InputError for another unit
        if not held_out.any():
            return
        seen = np.zeros(len(known), bool)
        seen[known] = self.record.contains_spectra(x[:, self.input_check.used])
        seen |= self.record.contains_earlier_spectra(samples.x, samples.task.bands) & known
        if samples.ids is not None and samples.labels is None:  # the same samples, scanned again
            for target, values in zip(samples.task.targets, samples.y.T, strict=True):
                digests = assay_digests(target, samples.ids, values)
                seen |= np.isin(digests, self.record.assays) & ~np.isnan(values)
        what = f"{np.count_nonzero(seen & held_out):,} of the samples"
        if samples.group_names is not None:
            related = np.isin(group_digests(samples.group_names), self.record.groups) & held_out & known
            if related.any():
                seen = related
                what = f"the groups {first_few(np.unique(samples.group_names[related]).tolist())}"
        if (seen & held_out).any():
            raise InputError(
                f"{self.run} was trained on {what}, which this run holds out, so the scores would be too good. "
                "Leave them out of either run with --where, as in --where site=A, or hold out only other rows with "
                "--test, as in --test site=B. "
                "If different groups only have the same names, rename them."
            )

    def _refuse_other_range(self, bands: Bands) -> None:
        """Refuse new ``bands`` whose range covers less than half of the bands that this network uses."""
        nm, numbers, _ = self.grid[:, self.input_check.used]
        ends = np.array([bands.wavelengths[part][[0, -1]] for part in bands.tissues.values()])
        first, last = ends[numbers.astype(int)].T
        if np.mean((first <= nm) & (nm <= last)) < _MIN_COVERED_SHARE:
            raise InputError(
                f"The network in {self.run} reads {nm.min():g} to {nm.max():g} nm. This table, from {first.min():g} "
                f"to {last.max():g} nm, covers less than half of that range. Set model.init_from to a run that was "
                "trained on this table's range."
            )


@dataclass(frozen=True, eq=False)
class WeightsFile:
    """A plain file of tensors, such as a ``state_dict``, as the starting point for fine-tuning.

    It has the methods of :class:`SavedNetwork`, but its bands, targets and training rows are unknown.
    """

    file: Path
    state: Mapping[str, Tensor]

    def apply_preprocessing(self, model: NetworkModel, task: Task) -> None:
        """Give ``model`` the fitted preprocessing in the file. Only the weights of hsinet's models include one."""
        if "preprocess.mean" in self.state:
            model.preprocess.bind(task.bands)
            width = self.state["preprocess.mean"].shape[-1]
            if width != model.preprocess.treated_width:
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

    def initial_weights(self, model: NetworkModel, pack: Pack, last: list[str]) -> dict[str, Tensor]:
        """Return the file's weights (networks, ...) that ``model`` starts from, by name.

        ``last`` names the weights of the last layer. That layer is left out if its shape differs. Any other difference
        in shape is refused. Weights that the file lacks stay random, with a warning.
        """
        state = self.state
        if model.preprocess.projections and "preprocess.mean" not in state:
            raise InputError(
                f"The weights in {self.file} were not trained on this table's principal components. Add "
                "model.pca=false, and the preprocessing that they were trained with, such as preprocess=autoscale."
            )
        if isinstance(model.body, ModuleBody) and not any(name.startswith("weights.") for name in state):
            names = _match_tensor_names(state, model.body)
            state = stack_network_weights(
                {f"network_0.{name}": state[old] for name, old in names.items()}, model
            )
        weights = model.named_weights()
        matching = _matching_weights(weights, state)
        for name in weights:
            if f"weights.{name}" in state and name not in matching and (name not in last or not matching):
                raise InputError(
                    f"{_display_name(name)!r} has another shape in {self.file} than in this model, which gets "
                    f"{model.preprocess.width} inputs. Give the module's settings and the preprocessing that the "
                    "weights were trained with, such as preprocess=autoscale."
                )
        if not matching:
            raise InputError(
                f"{self.file} has {first_few(self.state, 3)}, and none of this model's weights, such as "
                f"{first_few(map(_display_name, weights), 3)}. Use the model that the file was saved from."
            )
        if not matching.keys() >= {name for name in last if f"weights.{name}" in state}:
            matching = {name: saved for name, saved in matching.items() if name not in last}
        missing = [_display_name(name) for name in weights if name not in matching]
        if missing:
            _warn_once(f"{self.file} has no weights for {first_few(missing, 4)}, which start at random.")
        _warn_once(
            f"{self.file} does not say which samples it learnt from. If any of this run's held-out samples were "
            "among them, the scores are too good."
        )
        return matching

    def has_same_outputs(self, task: Task) -> bool:
        """Return False, because a file of weights does not name its targets."""
        return False

    def extend_record(self, record: TrainingRecord, used: Bands) -> TrainingRecord:
        """Return the ``record`` of training rows unchanged, because a file of weights does not list its own rows."""
        return record


def read_starting_point(path: Path, task: Task) -> SavedNetwork | WeightsFile:
    """Read the network to fine-tune from a run folder, a checkpoint or a file of weights.

    ``task`` has the new bands and targets, which decide between the networks of a run that has several.
    """
    if path.name == "weights.safetensors" and path.with_name("model.json").is_file():
        path = path.parent
    if not path.is_file():
        return SavedNetwork.from_saved_model(read_saved_model(path), path, task)
    content = read_torch_file(path)
    if isinstance(content.get(CHECKPOINT_KEY), Mapping) and "training" in content[CHECKPOINT_KEY]:
        return SavedNetwork.from_saved_model(checkpoint_to_saved_model(content, path), path, task)
    # A checkpoint holds the weights under a key, such as Lightning's state_dict, beside its optimiser's state.
    candidates = [content, *(value for value in content.values() if isinstance(value, Mapping))]
    tensors = [
        {
            str(name).removeprefix(TENSOR_PREFIX): value
            for name, value in found.items()
            if isinstance(value, Tensor)
        }
        for found in candidates
    ]
    return WeightsFile(path, max(tensors, key=len))


def _match_tensor_names(state: Mapping[str, Tensor], body: ModuleBody) -> dict[str, str]:
    """Map the names of the tensors in a user's module to the names that they have in a file's ``state``.

    The names may differ by a prefix, such as ``model.``, if either module was part of a larger one. All pairs of
    prefixes are tried, and the pair that matches most tensors is used.
    """
    shapes = {name: tensor.shape for name, tensor in body.module.state_dict().items()}
    in_module: dict[str, list[str]] = {}
    for name in body.names:
        for prefix, ending in _prefix_splits(name):
            in_module.setdefault(ending, []).append(prefix)
    matches: dict[tuple[str, str], dict[str, str]] = {}
    for old in state:
        for old_prefix, ending in _prefix_splits(old):
            for prefix in in_module.get(ending, ()):
                # A layer's own name must agree, or any layer would match any other of its shape.
                if "." in ending or not (prefix and old_prefix):
                    matches.setdefault((prefix, old_prefix), {})[prefix + ending] = old

    def quality(names: dict[str, str]) -> tuple[int, int]:
        """Score a mapping by its number of names, and then by how many of their shapes agree."""
        return len(names), sum(shapes.get(name) == state[old].shape for name, old in names.items())

    return max(matches.values(), key=quality, default={})


def _prefix_splits(name: str) -> list[tuple[str, str]]:
    """Return each way to split a tensor's name into a prefix, which is empty or ends with a dot, and the rest."""
    starts = [0, *(place + 1 for place, letter in enumerate(name) if letter == ".")]
    return [(name[:start], name[start:]) for start in starts]


def _matching_weights(weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of a saved ``state`` that have the name and the shape of one of a model's ``weights``.

    The first axis has one entry for each network, and its length may differ.
    """
    saved = {name: state[f"weights.{name}"] for name in weights if f"weights.{name}" in state}
    return {name: tensor for name, tensor in saved.items() if tensor.shape[1:] == weights[name].shape[1:]}


def _inherit_preprocessing(model: NetworkModel, state: Mapping[str, Tensor], grid: np.ndarray) -> None:
    """Give ``model`` the fitted preprocessing in a saved ``state``, after resampling to the bands in ``grid``."""
    model.preprocess = inherit_preprocessing(
        model.preprocess, {**state, f"preprocess.{GRID}": torch.from_numpy(grid)[None]}
    )


def _display_name(name: str) -> str:
    """Convert a weight's stored name to the name that it has in the user's module, for messages."""
    return name.removeprefix(STATE_PREFIX).replace(":", ".")


@cache  # the file is read again for each set of fits that are trained together
def _warn_once(note: str) -> None:
    """Log a warning, unless the same text was logged before."""
    log.warning(note)


def _assume_wavelengths(old: Bands, new: Bands) -> Bands:
    """Return the saved network's bands ``old``, or the ``new`` bands if the saved ones have no wavelengths.

    A network that was trained from a plain dataloader has numbered bands. They are taken to be the new bands if there
    are equally many.
    """
    is_by_position = are_numbered(old.wavelengths) and not are_numbered(new.wavelengths)
    return new if is_by_position and len(old) == len(new) else old


def _tissue_numbers(old: Bands, new: Bands) -> list[int] | None:
    """Return, for each ``old`` band, the position of its tissue among the ``new`` tissues. None if one is missing.

    If both have a single tissue, the two match whatever their names are.
    """
    names = [name.casefold() for name in new.tissues]
    if len(old.tissues) == len(names) == 1:
        return [0] * len(old)
    if not {name.casefold() for name in old.tissues} <= set(names):
        return None
    return [names.index(name.casefold()) for name in old.tissue]


def _describe_tissues(bands: Bands) -> str:
    """Name the spectra in ``bands`` for a message, such as "the spectra of 'heartwood', 'sapwood'"."""
    return f"the spectra of {first_few(bands.tissues)}" if len(bands.tissues) > 1 else "one spectrum"
