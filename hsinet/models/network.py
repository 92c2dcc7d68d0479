"""The Lightning module that trains a network batch by batch, and the base class of a user's own network."""

import math
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_value_
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hsinet.errors import InputError
from hsinet.models.base import Model, ModelModule
from hsinet.nn.network import Batch, Net, NetworkModel, draw, widths
from hsinet.solvers.model import Pack
from hsinet.training.epoch import shares
from hsinet.training.optimizer import clip_by_member, make_scheduler
from hsinet.training.packs import augmented, class_weights, weighted_targets
from hsinet.training.recipe import resolve_auto_settings

__all__ = ["Network", "NetworkModule", "widths"]


class NetworkModule(ModelModule):
    """A :class:`~hsinet.nn.network.NetworkModel` in a user's Trainer."""

    unused_settings: ClassVar[tuple[str, ...]] = ("steps", "batch_size", "patience", "tune", "ridge_blend")

    def _initialise(self, pack: Pack) -> None:
        self.torch_model.prepare(pack, self.torch_model.generators())
        self.is_fitted = True  # a callback such as the learning-rate finder may train it at once

    def configure_optimizers(self) -> Any:
        model, pack = self.torch_model, self._make_pack()
        # A user's Trainer may be stopped or prolonged at any time, so it gets no scheduler unasked.
        choice = None if model.scheduler == "auto" else model.scheduler
        with torch.no_grad():
            recipe = resolve_auto_settings(
                model,
                pack,
                model.members[0],
                choice,
                lambda rows: model.preprocess.for_member(pack.x[rows], 0),
            )
        self._noise = recipe.noise
        optimizer = recipe.updates.optimizer_with_all_decay(
            [weight for weight in self.parameters() if weight.requires_grad]
        )
        interval = model.scheduler_interval
        if choice is None:
            if interval == "step":
                raise InputError("scheduler_interval='step' needs a scheduler. Name one, such as 'cosine'.")
            return optimizer
        length = self._count_steps() if interval == "step" else self.trainer.max_epochs or -1
        if not 0 < length < math.inf and choice in ("warmup_cosine", "cosine", "linear"):
            raise InputError(f"scheduler={choice!r} needs the Trainer's max_epochs.")
        scheduler = make_scheduler(choice, optimizer, cast(int, length))
        if interval == "step" and isinstance(scheduler, ReduceLROnPlateau):
            raise InputError("This scheduler follows each epoch's loss. Leave scheduler_interval out.")
        monitor = "val_loss" if self.trainer.enable_validation else "train_loss"
        schedule = {"scheduler": scheduler, "monitor": monitor, "interval": interval}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def _count_steps(self) -> float:
        steps = self.trainer.estimated_stepping_batches
        if self.trainer.ckpt_path:  # counting starts the loader, before the checkpoint has set its place
            self.trainer.fit_loop._combined_loader = None
        return steps

    def on_train_start(self) -> None:
        model, pack = self.torch_model, self._make_pack()
        self._class_weights = class_weights(pack) if model.balanced else None
        activations, dropout = [model.activation] * model.ensemble, [model.dropout] * model.ensemble
        noise = [self._noise] * model.ensemble
        self._net = Net(model.body, model.head, activations, dropout, self.device, noise, model.mixup)
        vars(self)["_change"] = model.change(pack.x[pack.train[0]])  # never a submodule

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """The networks of an ensemble share the batch. Each gets the gradient of its own loss."""
        model, change = self.torch_model, vars(self)["_change"]
        x, y = self._unpack_batch(batch)
        inputs = model.inputs(augmented(change, x) if change else x)
        targets = weighted_targets(model, y, ~y.isnan()[None], self._class_weights)
        target, weight = (tensor.to(inputs.dtype) for tensor in targets)
        # By the batch's place, so that a resumed fit draws what an unbroken one does.
        place = batch_idx * self.trainer.world_size + self.global_rank
        key = draw(draw(torch.tensor(model.members[0].seed, device=x.device), self.current_epoch), place)
        draws = draw(key, torch.arange(inputs.shape[:2].numel(), device=x.device)).clamp(min=1)
        step = Batch(inputs, target, shares(weight), draws.view(inputs.shape[:2]))
        losses = self._net.training_loss(model.named_weights(), step)
        self.log(
            "train_loss",
            losses.mean(),
            on_step=False,
            on_epoch=True,
            prog_bar=True,
            batch_size=len(x),
            sync_dist=True,
        )
        return losses.sum()

    def on_train_epoch_end(self) -> None:
        if self.trainer.fit_loop.total_batch_idx < 0:
            raise InputError(
                "The training data can be read only once, and fitting the preprocessing used them up. "
                "Give a DataLoader or a list of batches instead of an iterator."
            )

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's clipping, but of each network's own gradient."""
        if gradient_clip_val and gradient_clip_algorithm == "value":
            clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val:
            self._clip_each_network(gradient_clip_val)

    def _clip_each_network(self, most: float) -> None:
        gradients = [weight.grad for weight in self.parameters() if weight.grad is not None]
        for gradient, clipped in zip(gradients, clip_by_member(gradients, most), strict=True):
            gradient.copy_(clipped)


class Network(NetworkModel, Model, NetworkModule):
    """The base of a network of your own, which gives ``make_body``. All of hsinet's networks take these arguments.

    Each member is ``ensemble`` networks, which differ in their seed and in the inner fold that stops them.

    Args:
        preprocess: What the spectra go through first. None takes the class's ``default_preprocess``.
        activation: ``silu``, ``relu``, ``tanh`` or ``sigmoid``.
        optimizer: ``adam``, ``adamw`` (the same, as the decay is decoupled), ``rmsprop``, ``sgd``, or a class such
            as ``torch.optim.RAdam``. It is given ``lr`` and ``weight_decay``, unless it is a ``partial`` with its own.
        lr: ``auto`` is 0.01, or 0.003 without a scheduler, or 0.001 if dense layers meet the bands themselves.
            Under ``tune`` it is 0.003 or 0.03.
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
            optimiser. ``auto`` is the first, or None in a user's Trainer.
        pca: Start from 96 principal components, or ``preprocess.components``, partly whitened. Layers that need
            the bands in order, such as convolutions, get the spectrum that those add up to. ``auto`` gives
            such layers the spectrum as it is.
        augment: An :class:`~hsinet.preprocessing.augmentation.Augment`, or a function that changes spectra as
            measured (rows, bands) at random. None is ``Augment(noise="auto", mixup="auto")``.
        init_from: A run folder, whose network and preprocessing this one starts from.
        freeze: How many of that network's first layers stay as they are. True is all but the last.
        scheduler_interval: ``epoch``, or ``step`` to step the scheduler after each batch, in a user's Trainer only.
        tune: Try two rates, each with and without noise and decay, on one inner fold, and train by the best.
            Only the settings that are ``auto`` vary. Not in a user's Trainer.
        ridge_blend: For numbers: blend with a ridge regression, by their errors on inner folds. Each network of the
            ensemble then leaves one such fold out. ``auto`` does so on up to 300 training rows, under the squared
            error. Not in a user's Trainer.
    """

    __init__ = NetworkModel.__init__
