"""The settings that all networks share."""

from pathlib import Path
from typing import ClassVar

from torch import Tensor, nn

from hsinet.errors import InputError, number, one_of, whole
from hsinet.models.base import Model
from hsinet.models.networks.fine_tuning import FineTuning
from hsinet.models.networks.recipe import budget_epochs
from hsinet.nn.heads import Head
from hsinet.nn.layers import ACTIVATIONS
from hsinet.nn.losses import PlainLoss, checked_loss
from hsinet.nn.training.optimizer import OPTIMIZERS, SCHEDULERS, OptimizerFactory, SchedulerFactory
from hsinet.preprocessing.augmentation import Augment, Auto, Change, number_or_auto
from hsinet.preprocessing.pipeline import Preprocess


class NetworkSettings(Model):
    """The settings that all networks share, checked.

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
        self.steps = whole("model.steps", steps, most=10**6)
        self.pca = one_of("model.pca", pca, (True, False))
        if not (augment is None or isinstance(augment, Augment) or callable(augment)):
            raise InputError("augment needs a _target_ that names your function or class. See augment=noise.")
        unlisted = Augment() if callable(augment) else Augment(noise="auto", mixup="auto")
        self.augment = augment if isinstance(augment, Augment) else unlisted
        vars(self)["own_change"] = augment if callable(augment) else None  # never a submodule
        self.weights = nn.Module()  # parameters and buffers of (members × ensemble, ...)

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
