"""A network's settings, parameters and forward pass: all but how it is trained."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError, number, one_of, whole
from hsinet.models.base import Model, Pack
from hsinet.models.fine_tuning import FineTuning
from hsinet.models.network_recipe import CLASS_MIXUP, budget_epochs, variant_count
from hsinet.models.samples import Samples, Task
from hsinet.nn.architectures import Body
from hsinet.nn.heads import Head, LinearHead
from hsinet.nn.layers import ACTIVATIONS, STATE, Initial
from hsinet.nn.losses import Loss, PlainLoss, checked_loss, loss_for
from hsinet.nn.net import Net
from hsinet.nn.optimizer import OPTIMIZERS, SCHEDULERS, OptimizerFactory, SchedulerFactory
from hsinet.numerics.scaling import centre_targets
from hsinet.preprocessing.augmentation import Augment, Auto, Change, number_or_auto
from hsinet.preprocessing.pipeline import Preprocess

TWO_VIEWS = {
    "scatter": "both",
    "derivative": 1,
    "window": 0.03,
    "max_bands": 256,
}  # the default preprocessing
CPU_STEP_BYTES = 24 * 2**20  # a larger step gains nothing on a CPU, and loses the cache
_CPU_PACK_BYTES = 8 * CPU_STEP_BYTES  # more would share the set-up, but a killed sweep would lose more


class NetworkLayers(Model):
    """The settings that all networks share, and their parameters, which lead with the member axis.

    Each member is ``ensemble`` networks, which differ in their seed and in the inner fold that stops them.

    Args:
        preprocess: What the spectra go through first. None takes the class's ``default_preprocess``.
        activation: ``silu``, ``relu``, ``tanh`` or ``sigmoid``.
        optimizer: ``adam``, ``adamw`` (the same, as the decay is decoupled), ``rmsprop``, ``sgd``, or a class such
            as ``torch.optim.RAdam``. It is given ``lr`` and ``weight_decay``, unless it is a ``partial`` with its own.
        lr: ``auto`` is 0.01, or 0.003 without a scheduler, or 0.001 if dense layers meet the bands themselves.
        weight_decay: Decoupled. ``auto`` rises with the error of a ridge regression on inner folds, for Adam and
            RMSprop; other optimisers get none.
        steps: The length of training unless ``trainer.max_epochs`` is set. It grows with the root of the rows
            beyond 1,000. In a user's Trainer, its limits decide.
        batch_size: The rows in one step. In a user's Trainer, the dataloader decides.
        ensemble: How many seeds are averaged.
        patience: Stop after so many epochs without a better loss on one inner fold, and go back to the best
            weights. None trains every epoch on all training rows. ``auto`` is None under ``steps``, and
            otherwise 30. In a user's Trainer, callbacks decide.
        dropout: The share of the last layer's inputs that each step drops.
        class_weight: ``balanced`` makes each class count equally in the loss.
        head: Another last layer and loss than a linear one under ``loss``.
        loss: ``mse``, ``mae``, ``huber``, ``cross_entropy``, or a function of a batch's output and standardised
            targets or class codes, such as ``torch.nn.HuberLoss(delta=0.5)``. None is ``mse`` or ``cross_entropy``.
        scheduler: ``warmup_cosine``, ``cosine``, ``linear``, ``plateau``, or what makes a scheduler from an
            optimiser. It steps after each epoch. ``auto`` is the first, or None in a user's Trainer.
        pca: Start from 96 principal components, or ``preprocess.components``, partly whitened. Layers that need
            the bands in order, such as convolutions, get the spectrum that those add up to.
        augment: An :class:`~hsinet.preprocessing.augmentation.Augment`, or a function that changes spectra as
            measured (rows, bands) at random. None is ``Augment(noise="auto", mixup="auto")``.
        init_from: A run folder, whose network and preprocessing this one starts from.
        freeze: How many of that network's first layers stay as they are. True is all but the last.
    """

    iterative = True
    per_member: ClassVar = ("activation", "optimizer", "lr", "weight_decay", "dropout", "patience")
    renamed_buffers: ClassVar = {"level": "target_mean", "spread": "target_std"}
    target_mean: Tensor  # (members, outputs) over the training rows
    target_std: Tensor  # (members, outputs)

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
        pca: bool = True,
        augment: Augment | Change | None = None,
        init_from: Path | str | None = None,
        freeze: bool | int = False,
    ) -> None:
        super().__init__(preprocess)
        self.fine_tuning = FineTuning.of(init_from, freeze)
        self.automatic_optimization = True  # a Trainer asks before it knows its data
        self.activation = one_of("model.activation", activation, ACTIVATIONS)
        self.optimizer = (
            optimizer if callable(optimizer) else one_of("model.optimizer", optimizer, OPTIMIZERS)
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
        vars(self)["given_loss"] = checked_loss(
            loss
        )  # as a submodule, its buffers would be saved as a member's
        named = (None, "auto", *SCHEDULERS)
        self.scheduler = scheduler if callable(scheduler) else one_of("model.scheduler", scheduler, named)
        self.steps, self.pca = (
            whole("model.steps", steps, most=10**6),
            one_of("model.pca", pca, (True, False)),
        )
        if not (augment is None or isinstance(augment, Augment) or callable(augment)):
            raise InputError("augment needs a _target_ that names your function or class. See augment=noise.")
        own = augment if callable(augment) else None
        self.augment = Augment() if own else augment or Augment(noise="auto", mixup="auto")
        vars(self)["own_change"] = own  # never a submodule
        self.weights = nn.Module()  # parameters and buffers of (members × ensemble, ...)

    def make_body(self, bands: int) -> Body:
        raise NotImplementedError

    def make_head(self, loss: Loss) -> Head:
        return self.given_head or LinearHead(loss)

    def takes_components(self) -> bool:
        """Whether its layers can do without the order of the bands."""
        return False

    @property
    def evenly_scaled(self) -> bool:
        """Whether its dense layers' inputs have one length whatever the bands, and so bear a high learning rate."""
        return self.on_components

    @property
    def schedule(self) -> str | SchedulerFactory | None:
        """The scheduler in use. A user's Trainer may be stopped or prolonged at any time, so it gets none unasked."""
        return (None if self.lone else "warmup_cosine") if self.scheduler == "auto" else self.scheduler

    def epochs(self, max_epochs: int | None) -> int:
        return max_epochs or budget_epochs(self.steps)

    def change(self, training: Tensor) -> Change | None:
        """What augments spectra before the preprocessing, given the training rows' spectra."""
        return (
            self.augment.change(self.task.bands, training)
            if self.augment.changes_spectra
            else vars(self)["own_change"]
        )

    def bind(self, task: Task) -> None:
        if self.fine_tuning:
            self.fine_tuning.bind(self, task)
        super().bind(task)
        if self.given_head and task.classes:
            raise InputError(
                f"A rank head orders numbers, but {task.targets[0]!r} holds classes. Use model=mlp."
            )
        self.balanced = bool(task.classes and self.class_weight)
        self.mixup = CLASS_MIXUP * bool(task.classes) if self.augment.mixup == "auto" else self.augment.mixup
        self.on_components = self.pca and self.takes_components()
        self.preprocess.bind(task.bands, self.pca, in_order=not self.on_components)
        self.body = self.make_body(self.preprocess.width)
        loss = loss_for(vars(self)["given_loss"], task.outputs, bool(task.classes), self.balanced)
        self.head = self.make_head(loss)

    def generators(self) -> list[np.random.Generator]:
        """Each network's random numbers, which only its member's seed decides."""
        seeds = range(self.ensemble)
        return [np.random.default_rng([member.seed, seed]) for member in self.members for seed in seeds]

    def initialise(self, pack: Pack) -> None:
        self.prepare(pack, self.generators())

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
        if self.fine_tuning:
            self.fine_tuning.start(self, pack)
        return self.preprocess.fit(pack.x, pack.train)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore({name: state[name] for name in state if not name.startswith("weights.")})
        for name, tensor in state.items():
            if name.startswith("weights."):
                self._hold(name.removeprefix("weights."), tensor)

    def named_weights(self) -> dict[str, Tensor]:
        """What the body and the head are called with. Gradients change those that require them."""
        return dict(self.weights.named_parameters()) | dict(self.weights.named_buffers())

    def forward(self, x: Tensor) -> Tensor:
        return self.outputs(self.inputs(x), x.dtype)

    def inputs(self, x: Tensor) -> Tensor:
        """Raw spectra (rows, bands) to each network's standardised ones (networks, rows, width)."""
        return self.each_network(self.preprocess(x, next(self.weights.parameters()).dtype))

    def outputs(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """:meth:`inputs` to (members, rows, outputs)."""
        net = Net(
            self.body, self.head, [name for name in self.setting("activation") for _ in range(self.ensemble)]
        )
        output = net(self.named_weights(), inputs).unflatten(0, (-1, self.ensemble))
        if self.task.classes:
            return output.to(dtype).softmax(-1).mean(1)
        return output.to(dtype).mean(1) * self.target_std[:, None] + self.target_mean[:, None]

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
        targets = 48 * self.ensemble * rows * (samples.task.outputs + 2)
        return spectra + targets + 2 * self.step_bytes(min(self.batch_size, rows))

    def best_pack_size(self, device: torch.device) -> int | None:
        return max(1, _CPU_PACK_BYTES // self.step_bytes(self.batch_size)) if device.type == "cpu" else None

    def _initial(self, rng: np.random.Generator) -> Initial:
        return self.body.initial(rng) | self.head.initial(self.body.features, self.task.outputs, rng)

    def _hold(self, name: str, tensor: Tensor) -> None:
        if name.startswith(STATE):
            self.weights.register_buffer(name, tensor)
        else:
            self.weights.register_parameter(name, nn.Parameter(tensor))
