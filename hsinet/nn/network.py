"""The base of all neural networks, in plain torch: their settings, parameters, layers, heads and training loss.

A network is a *body* (all layers but the last) and a *head* (the last layer and the loss). Both hold only shapes and
settings. Weights are passed in as arguments, with a first axis that runs over the networks that train together.

A random number is a hash of a network's key and of its position in training. No generator is needed, so a CUDA graph
can draw the numbers, and they are the same on any device, whichever other networks train in the same call.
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

from hsinet.errors import InputError, check_choice, check_integer, check_number
from hsinet.evaluation.study import Samples, Task
from hsinet.idle import ConfigContext, IdleRule
from hsinet.nn.losses import Loss, PlainLoss, check_loss, make_loss
from hsinet.numerics.arrays import centre_targets
from hsinet.preprocessing.augmentation import Augment, Auto, Change, number_or_auto
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import Pack, TorchModel

Weights = Mapping[str, Tensor]  # each (networks, ...)
Initial = dict[str, np.ndarray]  # one network's initial weights
STATE_PREFIX = (
    "state:"  # starts the name of a weight that no gradient changes, such as batch norm's running mean
)
DROPOUT_OFFSETS = 2**16  # how many different dropout masks and noise vectors a row can get
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
HASH_LIMIT = 2**32  # random keys and random draws are integers below this
OptimizerFactory = Callable[..., torch.optim.Optimizer]  # called as (parameters, lr=...)
SchedulerFactory = Callable[[torch.optim.Optimizer], Any]
#: What ``model.optimizer`` and ``model.scheduler`` may name. ``training/optimizer.py`` makes them.
OPTIMIZER_NAMES = ("adam", "adamw", "rmsprop", "sgd")
SCHEDULER_NAMES = ("warmup_cosine", "cosine", "linear", "plateau")
BUDGET_EPOCHS = 50  # ``model.steps`` is divided into this many epochs
PATIENCE = 30  # epochs without improvement, for ``patience=auto`` when ``trainer.max_epochs`` is set
CLASS_MIXUP = 0.5  # for classes, ``mixup=auto`` moves a row at most this fraction of the way to another
#: ``ridge_blend=auto`` blends up to this many training rows. With more, a network does well alone.
RIDGE_BLEND_ROWS = 300
MAX_TRIALS = 4  # the most combinations of training settings that ``model.tune`` tries for one fit
#: The networks' default preprocessing: the first derivatives of the spectrum and of its SNV, side by side.
TWO_VIEWS = {"scatter": "both", "derivative": 1, "window": 0.03, "max_bands": 256}
CPU_STEP_BYTES = 24 * 2**20  # a training step that touches more memory no longer fits a CPU's cache
_CPU_PACK_BYTES = (
    8 * CPU_STEP_BYTES
)  # larger packs save set-up time, but an interrupted sweep would lose more


class Body(Protocol):
    """All layers of a network except the last. A body holds their shapes; the weights are passed in."""

    features: int  # the width of its output
    floats: int  # roughly how many numbers its layers compute for each network and spectrum

    def initial(self, rng: np.random.Generator) -> Initial:
        """Draw one network's initial weights, by name."""

    def __call__(self, weights: Weights, x: Tensor, activations: Sequence[str]) -> Tensor:
        """Compute features (networks, batch, features) from spectra (networks, batch, bands).

        ``activations`` names each network's activation function.
        """


class Head(Protocol):
    """A network's last layer and its loss. A head holds settings; the weights are passed in."""

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        """Draw the initial weights of one network's last layer, by name."""

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        """Compute outputs (networks, batch, outputs) from features (networks, batch, features)."""

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        """Return each network's loss (networks,), from three tensors of shape (networks, batch, outputs).

        ``share`` is each entry's weight in its batch's mean. It is zero for padding and for missing targets.
        """


class SavedStart(Protocol):
    """A saved network from which fine-tuning starts. ``inference/fine_tuning.py`` implements this protocol."""

    def highest_lr(self, task: Task) -> float:
        """Return the highest learning rate that ``lr=auto`` may choose when fine-tuning on this task."""

    def start(self, model: "NetworkModel", pack: Pack, inputs: Tensor) -> None:
        """Replace the model's random initial weights with the saved ones."""

    def inherit_ridge(self, model: "NetworkModel", pack: Pack) -> None:
        """Copy to ``model`` any ridge regression that the saved networks were blended with for these targets."""


class NetworkModel(TorchModel):
    """The base class of neural networks. A subclass implements :meth:`make_body`.

    Each member (one fit, such as one fold's) is the average of ``ensemble`` networks, which differ in their seed and
    in their validation fold. :class:`hsinet.models.network.Network` describes the arguments.
    """

    iterative = True
    per_member: ClassVar = ("activation", "optimizer", "lr", "weight_decay", "dropout", "patience")
    renamed_buffers: ClassVar = {"level": "target_mean", "spread": "target_std"}
    target_mean: Tensor  # (members, outputs) over the training rows
    target_std: Tensor  # (members, outputs)
    # These three exist only if the networks are blended with a ridge regression.
    ridge_weights: Tensor  # (members, width, outputs) for ``Preprocess.ridge_views``, concatenated
    ridge_offset: Tensor  # (members, 1, outputs)
    ridge_share: Tensor  # (members, outputs)
    idle_rules = (
        *TorchModel.idle_rules,
        IdleRule(
            "model.steps",
            lambda use: use["trainer.max_epochs"] is not None,
            "while trainer.max_epochs sets the length of training. "
            "Leave model.steps out, or set trainer.max_epochs=null.",
        ),
        IdleRule(
            "model.lr model.weight_decay",
            lambda use: use[use.key.replace("model.", "model.optimizer.")] is not None,
            "when the same setting is given under model.optimizer. "
            "Change it there, as in ++model.optimizer.lr=0.001.",
        ),
        IdleRule(
            "model.tune",
            lambda use: use["model.init_from"] is not None,
            "with model.init_from, since a high learning rate would undo the saved training.",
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
            "when the target holds classes.",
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
        """Check and store the training settings. Layers are made later, when :meth:`bind` gives the data's shapes."""
        super().__init__(preprocess)
        if init_from is None and freeze:
            raise InputError(
                "model.freeze keeps layers of a saved network fixed, but no saved network is given. "
                "Add model.init_from with the run folder of that network, as in model.init_from=runs/first."
            )
        if not isinstance(init_from, Path | str | None):
            raise InputError(f"model.init_from must be the path of a run folder, not {init_from!r}.")
        self.init_from = init_from
        self.frozen_layers = (
            freeze if isinstance(freeze, bool) else check_integer("model.freeze", freeze, least=0)
        )
        self.fine_tuning: SavedStart | None = None  # read from ``init_from`` once the task is known
        self.activation = check_choice("model.activation", activation, ACTIVATIONS)
        self.optimizer = (
            optimizer if callable(optimizer) else check_choice("model.optimizer", optimizer, OPTIMIZER_NAMES)
        )
        if callable(optimizer):  # only optimisers that are given by name can differ between fits
            vars(self)["per_member"] = tuple(name for name in self.per_member if name != "optimizer")
        optimizer_arguments = getattr(optimizer, "keywords", {})
        self.lr = number_or_auto("model.lr", optimizer_arguments.get("lr", lr))
        self.weight_decay = number_or_auto(
            "model.weight_decay", optimizer_arguments.get("weight_decay", weight_decay)
        )
        self.dropout = check_number("model.dropout", dropout, below=1)
        self.batch_size = check_integer("model.batch_size", batch_size)
        self.patience = patience if patience in (None, "auto") else check_integer("model.patience", patience)
        self.ensemble = check_integer("model.ensemble", ensemble, most=100)
        self.class_weight = check_choice("model.class_weight", class_weight, (None, "balanced"))
        if head and loss is not None:
            raise InputError(
                "model.loss has no effect when model.head is set, because that last layer has its own loss. "
                "Set model.head.loss instead, as in model.head.loss=squared."
            )
        self.given_head = head
        # vars() keeps torch from registering the loss as a submodule, whose buffers would be saved with the model.
        vars(self)["given_loss"] = check_loss(loss)
        scheduler_names = (None, "auto", *SCHEDULER_NAMES)
        self.scheduler = (
            scheduler if callable(scheduler) else check_choice("model.scheduler", scheduler, scheduler_names)
        )
        self.scheduler_interval = check_choice("scheduler_interval", scheduler_interval, ("epoch", "step"))
        self.steps = check_integer("model.steps", steps, most=10**6)
        self.pca = check_choice("model.pca", pca, (True, False, "auto"))
        self.tune = check_choice("model.tune", tune, (True, False))
        self.ridge_blend = check_choice("model.ridge_blend", ridge_blend, (True, False, "auto"))
        if not (augment is None or isinstance(augment, Augment) or callable(augment)):
            raise InputError(
                "augment must name your function or class, as in augment._target_=my_code.my_function. "
                "For a built-in augmentation, use augment=noise."
            )
        default_augment = Augment() if callable(augment) else Augment(noise="auto", mixup="auto")
        self.augment = augment if isinstance(augment, Augment) else default_augment
        vars(self)["own_change"] = augment if callable(augment) else None  # not a submodule either
        self.weights = nn.Module()  # parameters and buffers of (members × ensemble, ...)

    @classmethod
    def uses_inner_folds(cls, use: ConfigContext) -> bool:
        """Return whether the settings in ``use`` need inner cross-validation.

        It is needed for early stopping, tuning, an ``auto`` weight decay or noise, or a blend with a ridge regression.
        """
        patience = use["model.patience"]
        stops_early = use["trainer.max_epochs"] is not None if patience == "auto" else patience is not None
        needs_quick_ridge = "auto" in (use["model.weight_decay"], use["model.augment.noise"])
        tries_rates = use["model.tune"] and use["model.lr"] == "auto"
        return bool(stops_early or needs_quick_ridge or tries_rates or use["model.ridge_blend"])

    def make_body(self, bands: int) -> Body:
        """Return the network's layers, except the last, for inputs of ``bands`` columns."""
        raise NotImplementedError

    def make_head(self, loss: Loss) -> Head:
        """Return the network's last layer with its loss: ``model.head`` if given, otherwise a linear layer."""
        return self.given_head or LinearHead(loss)

    def takes_components(self) -> bool:
        """Return whether the layers ignore the order of the bands, and so can take principal components instead."""
        return False

    @property
    def evenly_scaled(self) -> bool:
        """Whether the inputs of the dense layers have a fixed norm, so that a high learning rate is safe."""
        return self.on_components

    def bind(self, task: Task) -> None:
        """Set the model up for the task (the bands and targets): resolve the settings for it, and make the layers."""
        super().bind(task)
        if self.given_head and task.classes:
            raise InputError(
                f"model.head (the rank head, which learns the order of the rows) needs a numeric target, "
                f"but {task.targets[0]!r} holds classes. Use model=mlp."
            )
        self.balanced = bool(task.classes and self.class_weight)
        self.mixup = CLASS_MIXUP * bool(task.classes) if self.augment.mixup == "auto" else self.augment.mixup
        self.on_components = bool(self.pca) and self.takes_components()
        self.whitened = self.pca is True or self.on_components or self.preprocess.inherits_whitened_spectra
        self.preprocess.bind(task.bands, self.whitened, in_order=not self.on_components)
        self.body = self.make_body(self.preprocess.width)
        loss = make_loss(vars(self)["given_loss"], task.outputs, bool(task.classes), self.balanced)
        self.head = self.make_head(loss)

    def blends_with_ridge(self, rows: int) -> bool:
        """Return whether a fit with this many training rows averages its networks with a ridge regression."""
        if self.task.classes:
            return False
        if self.ridge_blend != "auto":
            return bool(self.ridge_blend)
        # Ridge regression estimates the mean. Another loss, such as a quantile loss, does not.
        is_least_squares = vars(self)["given_loss"] in (None, "mse") and not self.given_head
        return rows <= RIDGE_BLEND_ROWS and is_least_squares and not self.fine_tuning

    def check_for_commands(self, task: Task) -> None:
        """Raise ``InputError`` if ``scheduler_interval`` is set, since only a user's own Trainer supports it."""
        if self.scheduler_interval != "epoch":
            raise InputError(
                "model.scheduler_interval works only in your own Trainer, and not in hsinet's commands. "
                "Leave it out."
            )

    def reason_against_graphs(self) -> str:
        """Return why this network cannot be trained with CUDA graphs, or an empty string if no reason is known."""
        return ""

    def epochs(self, max_epochs: int | None) -> int:
        """Return ``trainer.max_epochs`` or, if that is None, the number of epochs into which ``steps`` is divided."""
        return max_epochs or budget_epochs(self.steps)

    def change(self, training: Tensor) -> Change | None:
        """Return the function that augments raw spectra, or None if there is none.

        ``training`` holds the training spectra (rows, bands), which set the size of the built-in augmentations.
        """
        if self.augment.changes_spectra:
            return self.augment.change(self.task.bands, training)
        return vars(self)["own_change"]

    def generators(self) -> list[np.random.Generator]:
        """Return a random generator for each network, seeded by its fit's seed and its position in the ensemble."""
        seeds = range(self.ensemble)
        return [np.random.default_rng([member.seed, seed]) for member in self.members for seed in seeds]

    def prepare(self, pack: Pack, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
        """Get ready to train: fit the preprocessing and the targets' scaling, and set the initial weights.

        ``pack`` has the data of the fits that train together. ``generators`` has one generator for each network.

        Returns:
            The result of ``Preprocess.fit``: the pretreated spectra, and the mean and gain that standardise them.
        """
        if not self.task.classes:
            _, target_mean, variance = centre_targets(pack.y, pack.train)
            self.remember(target_mean=target_mean, target_std=variance.sqrt())
        by_network = [self._draw_initial_weights(rng) for rng in generators]
        for name in by_network[0]:
            stacked = np.stack([weights[name] for weights in by_network])
            self._register_weight(name, torch.as_tensor(stacked, device=pack.x.device))
        spectra, mean, gain = self.preprocess.fit(pack.x, pack.train)
        if self.fine_tuning:
            self.fine_tuning.start(self, pack, spectra[0])
        return spectra, mean, gain

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Load one fit's saved tensors. Trainable weights become parameters, and the rest become buffers."""
        super().restore({name: state[name] for name in state if not name.startswith("weights.")})
        for name, tensor in state.items():
            if name.startswith("weights."):
                self._register_weight(name.removeprefix("weights."), tensor)

    def named_weights(self) -> dict[str, Tensor]:
        """Return the parameters and buffers of all networks by name. Each has the network axis first."""
        return dict(self.weights.named_parameters()) | dict(self.weights.named_buffers())

    def forward(self, x: Tensor) -> Tensor:
        """Predict (members, rows, outputs) from raw spectra, where a member is one fit.

        A prediction is the mean of the fit's networks, blended with the ridge regression if there is one.
        """
        treated = self.preprocess.transform(x)
        inputs = self.each_network(self.preprocess.network_inputs(treated, self.input_dtype()))
        outputs = self.network_outputs(inputs, x.dtype).mean(1)
        if not self.has_ridge:
            return outputs
        return self.blend_with_ridge(outputs, self.preprocess.ridge_views(x, treated))

    @property
    def has_ridge(self) -> bool:
        """Whether a fitted ridge regression is blended with the networks."""
        return hasattr(self, "ridge_share")

    def blend_with_ridge(self, outputs: Tensor, views: Sequence[Tensor]) -> Tensor:
        """Return the weighted mean of the networks' ``outputs`` (members, rows, outputs) and the ridge predictions.

        The ridge regression predicts from ``views``, the pretreated versions of the spectra from
        ``Preprocess.ridge_views``. Its weight is ``ridge_share``.
        """
        return outputs + self.ridge_share[:, None].to(outputs.dtype) * (self.ridge_outputs(views) - outputs)

    def ridge_outputs(self, views: Sequence[Tensor]) -> Tensor:
        """Return the ridge regression's predictions (members, rows, outputs), where a member is one fit.

        ``views`` are the pretreated versions of the spectra from ``Preprocess.ridge_views``.
        """
        outputs = self.ridge_offset.to(views[0].dtype)
        weights = self.ridge_weights.to(outputs.dtype).split([view.shape[-1] for view in views], 1)
        for view, view_weights in zip(views, weights, strict=True):
            outputs = outputs + view @ view_weights
        return outputs

    def inputs(self, x: Tensor) -> Tensor:
        """Preprocess raw spectra (rows, bands) into each network's standardised inputs (networks, rows, width)."""
        return self.each_network(self.preprocess(x, self.input_dtype()))

    def input_dtype(self) -> torch.dtype:
        """Return the dtype of the networks' weights, which their inputs must have too."""
        return next(self.weights.parameters()).dtype

    def network_outputs(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """Run each network on its inputs (networks, rows, width).

        Returns:
            (members, ensemble, rows, outputs) of this ``dtype``: values in the traits' units, or class
            probabilities.
        """
        activations = [name for name in self.setting("activation") for _ in range(self.ensemble)]
        net = Net(self.body, self.head, activations)
        output = net(self.named_weights(), inputs).unflatten(0, (-1, self.ensemble))
        if self.task.classes:
            return output.to(dtype).softmax(-1)
        return output.to(dtype) * self.target_std[:, None, None] + self.target_mean[:, None, None]

    def each_network(self, tensor: Tensor) -> Tensor:
        """Repeat each fit's (member's) entry for each of its networks: (members, ...) to (members × ensemble, ...)."""
        return tensor[:, None].expand(-1, self.ensemble, *tensor.shape[1:]).flatten(0, 1)

    def row_floats(self) -> int:
        """Estimate how many numbers one fit's networks keep in memory for each row that they predict."""
        return self.ensemble * (2 * len(self.task.bands) + self.body.floats)

    def parameter_count(self) -> int:
        """Return the number of trainable weights in one fit, over all networks of its ensemble."""
        initial = self._draw_initial_weights(np.random.default_rng(0))
        return self.ensemble * sum(
            weight.size for name, weight in initial.items() if not name.startswith(STATE_PREFIX)
        )

    def step_bytes(self, batch_size: int) -> int:
        """Estimate the bytes of memory that one training step of one fit's networks reads and writes."""
        # A float32 has 4 bytes. Each weight also has a gradient and Adam's two moments.
        return 16 * self.parameter_count() + 4 * self.ensemble * batch_size * self.body.floats

    def member_bytes(self, samples: Samples) -> int:
        """Estimate the bytes of memory that one fit needs in training: spectra, targets, weights and activations.

        The constant factors are rough numbers of bytes per value, over all of its copies.
        """
        rows, bands = samples.x.shape
        spectra_bytes = 28 * rows * bands if self.preprocess.per_member else 0
        if self.preprocess.projections:
            spectra_bytes += 8 * (rows + bands) * self.preprocess.width
        if self.augment.changes_spectra or vars(self)["own_change"]:
            spectra_bytes += 8 * (1 + variant_count(rows)) * rows * self.preprocess.width
        networks = max(self.ensemble, MAX_TRIALS if self.tune else 0)
        target_bytes = 48 * networks * rows * (samples.task.outputs + 2)
        return (
            spectra_bytes
            + target_bytes
            + 2 * self.step_bytes(min(self.batch_size, rows)) * networks // self.ensemble
        )

    def best_pack_size(self, device: torch.device) -> int | None:
        """Return how many fits to train together on a CPU, or None for no limit on a GPU."""
        return max(1, _CPU_PACK_BYTES // self.step_bytes(self.batch_size)) if device.type == "cpu" else None

    def _draw_initial_weights(self, rng: np.random.Generator) -> Initial:
        """Draw one network's initial weights, for all its layers."""
        return self.body.initial(rng) | self.head.initial(self.body.features, self.task.outputs, rng)

    def _register_weight(self, name: str, tensor: Tensor) -> None:
        """Store a tensor in ``self.weights``.

        It becomes a buffer if its name starts with ``STATE_PREFIX``, and otherwise a parameter.
        """
        if name.startswith(STATE_PREFIX):
            self.weights.register_buffer(name, tensor)
        else:
            self.weights.register_parameter(name, nn.Parameter(tensor))


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one training step, for each network."""

    x: Tensor  # (networks, batch, bands) standardised
    target: Tensor  # (networks, batch, outputs) standardised or one-hot, zero where unknown
    share: Tensor  # (networks, batch, outputs) each entry's weight in the mean; zero for padding and unknowns
    draws: Tensor  # (networks, batch) each row's random number; zero for padding

    def with_noise(self, sds: Tensor) -> "Batch":
        """Return this batch with Gaussian noise added to its inputs. ``sds`` (networks,) are the noise's SDs."""
        # The upper 16 bits of a row's random number choose its noise. Dropout uses the lower 16.
        noise = normals(self.draws >> 16 & (DROPOUT_OFFSETS - 1), self.x.shape[2], DROPOUT_OFFSETS)
        return replace(self, x=torch.addcmul(self.x, noise, sds[:, None, None]))

    def with_mixup(self, most: float) -> "Batch":
        """Apply mixup (Zhang et al. 2018, ICLR): move each row's inputs and targets towards a random other row's.

        A row moves at most the fraction ``most`` of the way, and only if the same targets are known in both rows.
        """
        network = torch.arange(len(self.x), device=self.x.device)[:, None]
        partner = (self.draws & (DROPOUT_OFFSETS - 1)).argsort(dim=1, stable=True)
        known = self.share > 0
        can_mix = (known == known[network, partner]).all(2)
        fraction = ((self.draws / HASH_LIMIT).square() * most * can_mix)[..., None].to(self.x.dtype)
        x, target = (values.lerp(values[network, partner], fraction) for values in (self.x, self.target))
        return replace(self, x=x, target=target)


class Net:
    """Runs several networks of one architecture at once, each with its own activation, dropout and input noise.

    In training, a batch may hold only the first few of the networks.

    Args:
        activations, dropout, noise: For each network: the name of its activation, its dropout rate, and the SD of
            the noise on its inputs.
        mixup: The largest fraction by which a row is mixed with another. 0 turns mixup off.
    """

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
        self.body = body
        self.head = head
        self.activations = activations
        self.by_entry = None  # the elementwise loss, if the head's loss is just its weighted mean
        if isinstance(head, LinearHead) and type(head).loss is LinearHead.loss:
            self.by_entry = getattr(head.objective, "by_entry", None)
        self.dropout, self.noise = (
            torch.tensor(sizes, dtype=torch.float32, device=device) if any(sizes) else None
            for sizes in (dropout, noise)
        )
        self.mixup = mixup

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """Return the outputs (networks, rows, outputs) in evaluation mode, without dropout, noise or mixup."""
        return self.head(weights, self.body(weights, x, self.activations))

    def training_loss(self, weights: Weights, batch: Batch) -> Tensor:
        """Return each network's loss (networks,) on a batch, with dropout, noise and mixup."""
        terms, shares = self.training_terms(weights, batch)
        return (terms * shares).sum((1, 2))

    def training_terms(self, weights: Weights, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run a training forward pass, and return the loss values and their weights, each with three axes.

        The values are (networks, batch, outputs) for an elementwise loss, and otherwise (networks, 1, 1). A network's
        loss is their weighted sum. Leaving that sum to the caller makes a small step faster.
        """
        count = len(batch.x)
        if self.mixup:
            batch = batch.with_mixup(self.mixup)
        if self.noise is not None:
            batch = batch.with_noise(self.noise[:count])
        training_pass = getattr(self.body, "training_pass", None)  # a user's module has a training mode
        if training_pass:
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
    """A linear last layer with a loss. Its weights start at zero, so it first predicts the training mean."""

    def __init__(self, loss: Loss) -> None:
        self.objective = loss

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        """Return the last layer's initial weights and biases, which are all zero."""
        return {
            "head_weight": np.zeros((features, outputs), np.float32),
            "head_bias": np.zeros((1, outputs), np.float32),
        }

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return dense(weights, "head", features)

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        """Return each network's loss (networks,), computed in the target's dtype. ``share`` weights the entries."""
        return self.objective(output.to(target.dtype), target, share)


class LossOnlyHead(LinearHead):
    """Takes the place of the last layer if a network has its own. It changes no output, and only adds the loss."""

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        return {}

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return features


def he_uniform(
    name: str, shape: tuple[int, ...], fan_in: int, units: int, rng: np.random.Generator
) -> Initial:
    """Draw one layer's He-uniform weights and zero biases, named ``<name>_weight`` and ``<name>_bias``."""
    weight = (2 * rng.random(shape, dtype=np.float32) - 1) * math.sqrt(6 / fan_in)
    return {f"{name}_weight": weight, f"{name}_bias": np.zeros((1, units), np.float32)}


def dense(weights: Weights, name: str, x: Tensor) -> Tensor:
    """Apply each network's dense layer called ``name``: (networks, batch, inputs) to (networks, batch, units)."""
    return torch.baddbmm(weights[f"{name}_bias"], x, weights[f"{name}_weight"])


def activate(x: Tensor, names: Sequence[str], dim: int = 0) -> Tensor:
    """Apply each network's own activation function, from ``names``. The networks take equal parts of axis ``dim``."""
    # Adjacent networks with the same activation share one call.
    runs = [(name, len(list(run)) * x.shape[dim] // len(names)) for name, run in groupby(names)]
    if len(runs) == 1:
        return ACTIVATIONS[names[0]](x)
    parts = x.split([size for _, size in runs], dim)
    return torch.cat([ACTIVATIONS[name](part) for (name, _), part in zip(runs, parts, strict=True)], dim)


def dropout_masks(draws: Tensor, rates: Tensor, units: int) -> Tensor:
    """Return dropout masks (networks, batch, units), whose entries are 0 or 1 / (1 - rate).

    ``draws`` (networks, batch) holds a random integer for each row, and ``rates`` (networks,) the dropout rates.
    """
    rates = rates[:, None, None]
    return uniforms(draws & (DROPOUT_OFFSETS - 1), units, DROPOUT_OFFSETS).ge_(rates).mul_(1 / (1 - rates))


def hash_random(keys: Tensor, counter: Tensor | int) -> Tensor:
    """Return pseudo-random integers below 2³², as a hash of ``keys`` and a ``counter`` below 2³¹.

    The two arguments broadcast. A result can be used as a key in turn.

    >>> hash_random(torch.tensor([[1], [2]]), torch.arange(3)).unique().numel()
    6
    """
    # The constants are odd multipliers that mix the bits.
    bits = (keys + counter * 0x9E3779B9) & (HASH_LIMIT - 1)
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & (HASH_LIMIT - 1)
    return bits ^ (bits >> 16)


def uniforms(offsets: Tensor, width: int, most: int) -> Tensor:
    """Return uniform random numbers in [0, 1) of shape (..., width), chosen by ``offsets`` (...) below ``most``.

    Drawing a new number for every unit would be slower than the layer that uses it. So one long sequence is drawn
    once, and each offset selects the ``width`` numbers that start there.
    """
    return _random_windows(offsets, width, most, "random")


def normals(offsets: Tensor, width: int, most: int) -> Tensor:
    """Return standard normal random numbers of shape (..., width), chosen by ``offsets`` (...) below ``most``.

    Each offset selects the ``width`` numbers that start there in one fixed random sequence.
    """
    return _random_windows(offsets, width, most, "standard_normal")


def _random_windows(offsets: Tensor, width: int, most: int, distribution: str) -> Tensor:
    """Return the ``width`` numbers that start at each offset in a fixed random sequence of this distribution."""
    sequence = _random_sequence(distribution, 1 << (width + most).bit_length(), offsets.device)
    return torch.nn.functional.embedding(offsets, sequence.unfold(0, width, 1))


@cache  # never cleared: a CUDA graph reads the sequence without holding a reference to it
def _random_sequence(distribution: str, count: int, device: torch.device) -> Tensor:
    """Return ``count`` float32 numbers from the NumPy generator's method ``distribution``, always with seed 0."""
    with torch.inference_mode(False):
        numbers = getattr(np.random.default_rng(0), distribution)(count, dtype=np.float32)
        return torch.as_tensor(numbers, device=device)


def budget_epochs(steps: int) -> int:
    """Return the number of epochs into which a total of ``steps`` training steps is divided."""
    return min(steps, BUDGET_EPOCHS)


def variant_count(rows: int) -> int:
    """Return how many augmented copies of a table with this many rows are made for training: from 1 to 16.

    Within those limits, the copies together have about 2¹⁵ rows.
    """
    return min(16, math.ceil(2**15 / rows))


def widths(name: str, value: Any) -> list[int]:
    """Check the setting ``name``, which lists layer widths, and return it as a list. One number means one layer."""
    listed = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if len(listed) > 20:
        raise InputError(f"{name} lists {len(listed)} layers, and the limit is 20.")
    return [check_integer(f"Each width in {name}", width, most=8192) for width in listed]
