"""The base of all neural networks, in plain torch: their settings, parameters, layers, heads and training loss.

A network is a *body* and a *head*. Both hold only shapes and settings. Their weights come in as arguments, and lead
with an axis that runs over the networks of a pack.

Random numbers are a hash of a network's key and of its position in training. They need no generator, so a captured
graph can draw them, and they are the same in any pack and on any device.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError, number, one_of, whole
from hsinet.evaluation.study import Samples, Task
from hsinet.idle import IdleRule, Use
from hsinet.nn.losses import Loss, PlainLoss, checked_loss, loss_for
from hsinet.numerics.arrays import centre_targets
from hsinet.preprocessing.augmentation import Augment, Auto, Change, number_or_auto
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import Pack, TorchModel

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
LIMIT = 2**32  # keys and draws are whole numbers below this
OptimizerFactory = Callable[..., torch.optim.Optimizer]  # called as (parameters, lr=...)
SchedulerFactory = Callable[[torch.optim.Optimizer], Any]
#: What ``model.optimizer`` and ``model.scheduler`` may name. ``training/optimizer.py`` makes them.
OPTIMIZER_NAMES = ("adam", "adamw", "rmsprop", "sgd")
SCHEDULER_NAMES = ("warmup_cosine", "cosine", "linear", "plateau")
BUDGET_EPOCHS = 50  # a budget of steps is cut into so many epochs
PATIENCE = 30  # of a network that trains by passes over its rows
CLASS_MIXUP = 0.5
RIDGE_BLEND_ROWS = (
    300  # with more, a network does well alone, and the ridge regression would take longer than it
)
MOST_TRIALS = 4  # the recipes that a member tries
#: The settings of the networks' default preprocessing.
TWO_VIEWS = {"scatter": "both", "derivative": 1, "window": 0.03, "max_bands": 256}
CPU_STEP_BYTES = 24 * 2**20  # a larger step gains nothing on a CPU, and loses the cache
_CPU_PACK_BYTES = 8 * CPU_STEP_BYTES  # more would share the set-up, but a killed sweep would lose more


class Body(Protocol):
    """A network up to its last layer. It holds shapes, never weights."""

    features: int  # the width of its output
    floats: int  # roughly how many numbers it holds per member and spectrum

    def initial(self, rng: np.random.Generator) -> Initial:
        """One member's starting weights."""

    def __call__(self, weights: Weights, x: Tensor, activations: Sequence[str]) -> Tensor:
        """(members, batch, bands) to (members, batch, features)."""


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


class SavedStart(Protocol):
    """A saved network that another starts from. ``inference/fine_tuning.py`` reads it."""

    def highest_lr(self, task: Task) -> float:
        """The limit on ``lr=auto``."""

    def start(self, model: "NetworkModel", pack: Pack, inputs: Tensor) -> None:
        """Put the saved weights in place of those that were drawn."""

    def inherit_ridge(self, model: "NetworkModel", pack: Pack) -> None:
        """Give the model the ``ridge_*`` buffers of the saved one, if that has any for these targets."""


class NetworkModel(TorchModel):
    """A neural network. A subclass gives :meth:`make_body`.

    Each member is ``ensemble`` networks, which differ in their seed and in the inner fold that stops them.
    :class:`hsinet.models.network.Network` describes the arguments.
    """

    iterative = True
    per_member: ClassVar = ("activation", "optimizer", "lr", "weight_decay", "dropout", "patience")
    renamed_buffers: ClassVar = {"level": "target_mean", "spread": "target_std"}
    target_mean: Tensor  # (members, outputs) over the training rows
    target_std: Tensor  # (members, outputs)
    # These three exist only if the networks are blended with a ridge regression.
    ridge_weights: Tensor  # (members, width, outputs) on ``Preprocess.ridge_views``, side by side
    ridge_offset: Tensor  # (members, 1, outputs)
    ridge_share: Tensor  # (members, outputs)
    idle_rules = (
        *TorchModel.idle_rules,
        IdleRule(
            "model.steps",
            lambda use: use["trainer.max_epochs"] is not None,
            "while trainer.max_epochs sets the length of training. Leave one out, or set trainer.max_epochs=null.",
        ),
        IdleRule(
            "model.lr model.weight_decay",
            lambda use: use[use.key.replace("model.", "model.optimizer.")] is not None,
            "when model.optimizer has its own. Change that one.",
        ),
        IdleRule(
            "model.tune",
            lambda use: use["model.init_from"] is not None,
            "with model.init_from, since a high rate would undo what the saved network knows.",
            unless="model.tune=false",
        ),
        IdleRule(
            "model.tune",
            lambda use: (
                "auto" not in (use["model.lr"], use["model.weight_decay"], use["model.augment.noise"])
            ),
            "when model.lr, model.weight_decay and augment.noise are all given.",
            unless="model.tune=false",
        ),
        IdleRule(
            "model.ridge_blend",
            lambda use: bool(use.tasks) and all(samples.task.classes for samples in use.tasks),
            "on classes.",
            unless="model.ridge_blend=false",
        ),
    )

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        activation: str = "silu",
        optimizer: str | OptimizerFactory = "adam",
        lr: float | Auto = "auto",
        weight_decay: float | Auto = "auto",
        dropout: float = 0.0,
        batch_size: int = 64,
        patience: int | Auto | None = "auto",
        ensemble: int = 3,
        class_weight: str | None = None,
        head: Head | None = None,
        loss: str | PlainLoss | None = None,
        scheduler: str | SchedulerFactory | None = "auto",
        steps: int = 750,
        pca: bool | Auto = True,
        augment: Augment | Change | None = None,
        init_from: Path | str | None = None,
        freeze: bool | int = False,
        scheduler_interval: str = "epoch",
        tune: bool = False,
        ridge_blend: bool | Auto = False,
    ) -> None:
        super().__init__(preprocess)
        if init_from is None and freeze:
            raise InputError("model.freeze keeps layers of a saved network. Add model.init_from=RUN.")
        if not isinstance(init_from, Path | str | None):
            raise InputError(f"model.init_from names a run folder, which {init_from!r} does not.")
        self.init_from = init_from
        self.frozen_layers = freeze if isinstance(freeze, bool) else whole("model.freeze", freeze, least=0)
        self.fine_tuning: SavedStart | None = None  # read from ``init_from`` once the task is known
        self.activation = one_of("model.activation", activation, ACTIVATIONS)
        self.optimizer = (
            optimizer if callable(optimizer) else one_of("model.optimizer", optimizer, OPTIMIZER_NAMES)
        )
        if callable(optimizer):  # only names can differ within a pack
            vars(self)["per_member"] = tuple(name for name in self.per_member if name != "optimizer")
        given = getattr(optimizer, "keywords", {})
        self.lr = number_or_auto("model.lr", given.get("lr", lr))
        self.weight_decay = number_or_auto("model.weight_decay", given.get("weight_decay", weight_decay))
        self.dropout = number("model.dropout", dropout, below=1)
        self.batch_size = whole("model.batch_size", batch_size)
        self.patience = patience if patience in (None, "auto") else whole("model.patience", patience)
        self.ensemble = whole("model.ensemble", ensemble, most=100)
        self.class_weight = one_of("model.class_weight", class_weight, (None, "balanced"))
        if head and loss is not None:
            raise InputError("model.loss has no effect under a head, which has its own: see model.head.loss.")
        self.given_head = head
        # As a submodule, the loss would have its buffers saved as a member's.
        vars(self)["given_loss"] = checked_loss(loss)
        named = (None, "auto", *SCHEDULER_NAMES)
        self.scheduler = scheduler if callable(scheduler) else one_of("model.scheduler", scheduler, named)
        self.scheduler_interval = one_of("scheduler_interval", scheduler_interval, ("epoch", "step"))
        self.steps = whole("model.steps", steps, most=10**6)
        self.pca = one_of("model.pca", pca, (True, False, "auto"))
        self.tune = one_of("model.tune", tune, (True, False))
        self.ridge_blend = one_of("model.ridge_blend", ridge_blend, (True, False, "auto"))
        if not (augment is None or isinstance(augment, Augment) or callable(augment)):
            raise InputError("augment needs a _target_ that names your function or class. See augment=noise.")
        unlisted = Augment() if callable(augment) else Augment(noise="auto", mixup="auto")
        self.augment = augment if isinstance(augment, Augment) else unlisted
        vars(self)["own_change"] = augment if callable(augment) else None  # never a submodule
        self.weights = nn.Module()  # parameters and buffers of (members × ensemble, ...)

    @classmethod
    def uses_inner_folds(cls, use: Use) -> bool:
        patience = use["model.patience"]
        stops_early = use["trainer.max_epochs"] is not None if patience == "auto" else patience is not None
        has_pilot = "auto" in (use["model.weight_decay"], use["model.augment.noise"])
        tries_rates = use["model.tune"] and use["model.lr"] == "auto"
        return bool(stops_early or has_pilot or tries_rates or use["model.ridge_blend"])

    def make_body(self, bands: int) -> Body:
        raise NotImplementedError

    def make_head(self, loss: Loss) -> Head:
        return self.given_head or LinearHead(loss)

    def takes_components(self) -> bool:
        """Whether its layers can do without the order of the bands."""
        return False

    @property
    def evenly_scaled(self) -> bool:
        """Whether the norm of its dense layers' inputs is fixed, so that a high learning rate is safe."""
        return self.on_components

    def bind(self, task: Task) -> None:
        super().bind(task)
        if self.given_head and task.classes:
            raise InputError(
                f"A rank head orders numbers, but {task.targets[0]!r} holds classes. Use model=mlp."
            )
        self.balanced = bool(task.classes and self.class_weight)
        self.mixup = CLASS_MIXUP * bool(task.classes) if self.augment.mixup == "auto" else self.augment.mixup
        self.on_components = bool(self.pca) and self.takes_components()
        self.whitened = self.pca is True or self.on_components or self.preprocess.inherits_whitened_spectra
        self.preprocess.bind(task.bands, self.whitened, in_order=not self.on_components)
        self.body = self.make_body(self.preprocess.width)
        loss = loss_for(vars(self)["given_loss"], task.outputs, bool(task.classes), self.balanced)
        self.head = self.make_head(loss)

    def blends_with_ridge(self, rows: int) -> bool:
        """Whether a member with so many training rows fits a ridge regression to blend with."""
        if self.task.classes:
            return False
        if self.ridge_blend != "auto":
            return bool(self.ridge_blend)
        # Under another loss, such as a quantile's, least squares would answer another question.
        is_least_squares = vars(self)["given_loss"] in (None, "mse") and not self.given_head
        return rows <= RIDGE_BLEND_ROWS and is_least_squares and not self.fine_tuning

    def check_for_commands(self, task: Task) -> None:
        if self.scheduler_interval != "epoch":
            raise InputError("model.scheduler_interval works only in your own Trainer. Leave it out.")

    def reason_against_graphs(self) -> str:
        """Why a replayed epoch would go wrong, if that is known beforehand."""
        return ""

    def epochs(self, max_epochs: int | None) -> int:
        return max_epochs or budget_epochs(self.steps)

    def change(self, training: Tensor) -> Change | None:
        """What augments spectra before the preprocessing, given the training rows' spectra."""
        return (
            self.augment.change(self.task.bands, training)
            if self.augment.changes_spectra
            else vars(self)["own_change"]
        )

    def generators(self) -> list[np.random.Generator]:
        """Each network's random numbers, which only its member's seed decides."""
        seeds = range(self.ensemble)
        return [np.random.default_rng([member.seed, seed]) for member in self.members for seed in seeds]

    def prepare(self, pack: Pack, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
        """Learn the scales of spectra and targets, and draw the starting weights. Gives ``Preprocess.fit``'s result."""
        if not self.task.classes:
            _, target_mean, variance = centre_targets(pack.y, pack.train)
            self.remember(target_mean=target_mean, target_std=variance.sqrt())
        starts = [self._initial(rng) for rng in generators]
        for name in starts[0]:
            self._hold(
                name, torch.as_tensor(np.stack([start[name] for start in starts]), device=pack.x.device)
            )
        fitted = self.preprocess.fit(pack.x, pack.train)
        if self.fine_tuning:
            self.fine_tuning.start(self, pack, fitted[0][0])
        return fitted

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore({name: state[name] for name in state if not name.startswith("weights.")})
        for name, tensor in state.items():
            if name.startswith("weights."):
                self._hold(name.removeprefix("weights."), tensor)

    def named_weights(self) -> dict[str, Tensor]:
        """What the body and the head are called with. Gradients change those that require them."""
        return dict(self.weights.named_parameters()) | dict(self.weights.named_buffers())

    def forward(self, x: Tensor) -> Tensor:
        treated = self.preprocess.transform(x)
        inputs = self.each_network(self.preprocess.network_inputs(treated, self.input_dtype()))
        outputs = self.network_outputs(inputs, x.dtype).mean(1)
        if not self.has_ridge:
            return outputs
        return self.blend_with_ridge(outputs, self.preprocess.ridge_views(x, treated))

    @property
    def has_ridge(self) -> bool:
        return hasattr(self, "ridge_share")

    def blend_with_ridge(self, outputs: Tensor, views: Sequence[Tensor]) -> Tensor:
        """The networks' mean outputs (members, rows, outputs), moved towards the ridge regression's by its share."""
        return outputs + self.ridge_share[:, None].to(outputs.dtype) * (self.ridge_outputs(views) - outputs)

    def ridge_outputs(self, views: Sequence[Tensor]) -> Tensor:
        """``Preprocess.ridge_views`` to (members, rows, outputs)."""
        outputs = self.ridge_offset.to(views[0].dtype)
        weights = self.ridge_weights.to(outputs.dtype).split([view.shape[-1] for view in views], 1)
        for view, own in zip(views, weights, strict=True):
            outputs = outputs + view @ own
        return outputs

    def inputs(self, x: Tensor) -> Tensor:
        """Raw spectra (rows, bands) to each network's standardised ones (networks, rows, width)."""
        return self.each_network(self.preprocess(x, self.input_dtype()))

    def input_dtype(self) -> torch.dtype:
        return next(self.weights.parameters()).dtype

    def network_outputs(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """:meth:`inputs` to (members, ensemble, rows, outputs), in the traits' units or as probabilities."""
        net = Net(
            self.body, self.head, [name for name in self.setting("activation") for _ in range(self.ensemble)]
        )
        output = net(self.named_weights(), inputs).unflatten(0, (-1, self.ensemble))
        if self.task.classes:
            return output.to(dtype).softmax(-1)
        return output.to(dtype) * self.target_std[:, None, None] + self.target_mean[:, None, None]

    def each_network(self, tensor: Tensor) -> Tensor:
        """(members, ...) to (networks, ...)."""
        return tensor[:, None].expand(-1, self.ensemble, *tensor.shape[1:]).flatten(0, 1)

    def row_floats(self) -> int:
        return self.ensemble * (2 * len(self.task.bands) + self.body.floats)

    def parameter_count(self) -> int:
        initial = self._initial(np.random.default_rng(0))
        return self.ensemble * sum(
            weight.size for name, weight in initial.items() if not name.startswith(STATE)
        )

    def step_bytes(self, batch_size: int) -> int:
        """Roughly the memory that one member's step goes through."""
        return 16 * self.parameter_count() + 4 * self.ensemble * batch_size * self.body.floats

    def member_bytes(self, samples: Samples) -> int:
        rows, bands = samples.x.shape
        spectra = 28 * rows * bands if self.preprocess.per_member else 0
        if self.preprocess.projections:
            spectra += 8 * (rows + bands) * self.preprocess.width
        if self.augment.changes_spectra or vars(self)["own_change"]:
            spectra += 8 * (1 + variant_count(rows)) * rows * self.preprocess.width
        networks = max(self.ensemble, MOST_TRIALS if self.tune else 0)
        targets = 48 * networks * rows * (samples.task.outputs + 2)
        return spectra + targets + 2 * self.step_bytes(min(self.batch_size, rows)) * networks // self.ensemble

    def best_pack_size(self, device: torch.device) -> int | None:
        return max(1, _CPU_PACK_BYTES // self.step_bytes(self.batch_size)) if device.type == "cpu" else None

    def _initial(self, rng: np.random.Generator) -> Initial:
        return self.body.initial(rng) | self.head.initial(self.body.features, self.task.outputs, rng)

    def _hold(self, name: str, tensor: Tensor) -> None:
        if name.startswith(STATE):
            self.weights.register_buffer(name, tensor)
        else:
            self.weights.register_parameter(name, nn.Parameter(tensor))


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's rows for each network."""

    x: Tensor  # (networks, batch, bands) standardised
    target: Tensor  # (networks, batch, outputs) standardised or one-hot, zero where unknown
    share: Tensor  # (networks, batch, outputs) each entry's weight in the mean; zero for padding and unknowns
    draws: Tensor  # (networks, batch) each row's random number; zero for padding

    def noisy(self, sds: Tensor) -> "Batch":
        """With normal noise of each network's SD on its inputs."""
        noise = normals(self.draws >> 16 & (DROPOUT_OFFSETS - 1), self.x.shape[2], DROPOUT_OFFSETS)
        return replace(self, x=torch.addcmul(self.x, noise, sds[:, None, None]))

    def mixed(self, most: float) -> "Batch":
        """Each row moved part of the way to another (Zhang et al. 2018, ICLR), if that has the same targets known."""
        network = torch.arange(len(self.x), device=self.x.device)[:, None]
        other, known = (self.draws & (DROPOUT_OFFSETS - 1)).argsort(dim=1, stable=True), self.share > 0
        alike = (known == known[network, other]).all(2)
        part = ((self.draws / LIMIT).square() * most * alike)[..., None].to(self.x.dtype)
        x, target = (values.lerp(values[network, other], part) for values in (self.x, self.target))
        return replace(self, x=x, target=target)


class Net:
    """A body and a head, with each network's activation, dropout and noise. The first ones may run alone."""

    def __init__(
        self,
        body: Body,
        head: Head,
        activations: Sequence[str],
        dropout: Sequence[float] = (),
        device: torch.device | None = None,
        noise: Sequence[float] = (),
        mixup: float = 0.0,
    ) -> None:
        self.body, self.head, self.activations = body, head, activations
        self.by_entry = None
        if isinstance(head, LinearHead) and type(head).loss is LinearHead.loss:
            self.by_entry = getattr(head.objective, "by_entry", None)
        self.dropout, self.noise = (
            torch.tensor(sizes, dtype=torch.float32, device=device) if any(sizes) else None
            for sizes in (dropout, noise)
        )
        self.mixup = mixup

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """The outputs (networks, rows, outputs) in evaluation."""
        return self.head(weights, self.body(weights, x, self.activations))

    def training_loss(self, weights: Weights, batch: Batch) -> Tensor:
        """Each network's loss (networks,) in training."""
        terms, shares = self.training_terms(weights, batch)
        return (terms * shares).sum((1, 2))

    def training_terms(self, weights: Weights, batch: Batch) -> tuple[Tensor, Tensor]:
        """That loss as terms and their shares, both (networks, ·, ·). A small step is faster without their sum."""
        count = len(batch.x)
        if self.mixup:
            batch = batch.mixed(self.mixup)
        if self.noise is not None:
            batch = batch.noisy(self.noise[:count])
        if training_pass := getattr(self.body, "training_pass", None):
            features = training_pass(weights, batch.x, batch.draws[:, 0])
        else:
            features = self.body(weights, batch.x, self.activations[:count])
        if self.dropout is not None:
            features = features * dropout_masks(batch.draws, self.dropout[:count], self.body.features)
        output = self.head(weights, features)
        if self.by_entry:
            return self.by_entry(output.to(batch.target.dtype), batch.target), batch.share
        loss = self.head.loss(weights, output, batch.target, batch.share)[:, None, None]
        return loss, torch.ones_like(loss)


class LinearHead:
    """A linear layer under a loss. It starts at zero, that is, at the training mean."""

    def __init__(self, loss: Loss) -> None:
        self.objective = loss

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        return {
            "head_weight": np.zeros((features, outputs), np.float32),
            "head_bias": np.zeros((1, outputs), np.float32),
        }

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return dense(weights, "head", features)

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        return self.objective(output.to(target.dtype), target, share)


class NoLayer(LinearHead):
    """The loss alone, for a body that has its own last layer."""

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        return {}

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return features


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


def draw(keys: Tensor, counter: Tensor | int) -> Tensor:
    """Each key's random number for a counter below 2³¹. The two broadcast, and a draw serves as a key in turn.

    >>> draw(torch.tensor([[1], [2]]), torch.arange(3)).unique().numel()
    6
    """
    bits = (keys + counter * 0x9E3779B9) & (LIMIT - 1)
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & (LIMIT - 1)
    return bits ^ (bits >> 16)


def uniforms(offsets: Tensor, width: int, most: int) -> Tensor:
    """Numbers in [0, 1), of shape (..., width), for ``offsets`` (...) below ``most``.

    Drawing a number for every unit is slower than the layer that uses it. So one long row is drawn once, and each
    offset takes the stretch that starts there.
    """
    return _stretches(offsets, width, most, "random")


def normals(offsets: Tensor, width: int, most: int) -> Tensor:
    """As :func:`uniforms`, from the standard normal distribution."""
    return _stretches(offsets, width, most, "standard_normal")


def _stretches(offsets: Tensor, width: int, most: int, distribution: str) -> Tensor:
    row = _row(distribution, 1 << (width + most).bit_length(), offsets.device)
    return torch.nn.functional.embedding(offsets, row.unfold(0, width, 1))


@cache  # for good: a captured graph reads the row without holding on to it
def _row(distribution: str, count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        numbers = getattr(np.random.default_rng(0), distribution)(count, dtype=np.float32)
        return torch.as_tensor(numbers, device=device)


def budget_epochs(steps: int) -> int:
    return min(steps, BUDGET_EPOCHS)


def variant_count(rows: int) -> int:
    """How many augmented copies of a table a network draws its rows from."""
    return min(16, math.ceil(2**15 / rows))


def widths(name: str, value: Any) -> list[int]:
    """A setting that lists layers' widths. A single number is one layer."""
    listed = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if len(listed) > 20:
        raise InputError(f"{name} lists {len(listed)} layers, and the limit is 20.")
    return [whole(f"Each width in {name}", width, most=8192) for width in listed]
