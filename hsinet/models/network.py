"""The Lightning module that trains a network batch by batch, and the base class of a user's own network."""

import math
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_value_
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hsinet.errors import InputError
from hsinet.models.base import Model, ModelModule
from hsinet.nn.network import Batch, Net, NetworkModel, hash_random, widths
from hsinet.solvers.model import Pack
from hsinet.training.epoch import normalise_weights
from hsinet.training.optimizer import clip_by_member, make_scheduler
from hsinet.training.packs import apply_augmentation, class_weights, weighted_targets
from hsinet.training.recipe import resolve_auto_settings

__all__ = ["Network", "NetworkModule", "widths"]


class NetworkModule(ModelModule):
    """The Lightning module that trains a :class:`~hsinet.nn.network.NetworkModel` in a user's Trainer."""

    unused_settings: ClassVar[tuple[str, ...]] = ("steps", "batch_size", "patience", "tune", "ridge_blend")

    def _initialise(self, pack: Pack) -> None:
        """Fit the preprocessing to the training data (``pack``), and create the networks' initial weights."""
        self.torch_model.prepare(pack, self.torch_model.generators())
        self.is_fitted = True  # a callback such as the learning-rate finder may train it at once

    def configure_optimizers(self) -> Any:
        """Resolve the ``auto`` settings on the training rows, and return the optimiser with any scheduler."""
        model = self.torch_model
        pack = self._make_pack()
        # A user may stop or extend their Trainer at any time, so `auto` means no scheduler here.
        scheduler_choice = None if model.scheduler == "auto" else model.scheduler
        with torch.no_grad():
            resolved = resolve_auto_settings(
                model,
                pack,
                model.members[0],
                scheduler_choice,
                lambda rows: model.preprocess.for_member(pack.x[rows], 0),
            )
        self._noise = resolved.noise
        optimizer = resolved.updates.optimizer_with_all_decay(
            [weight for weight in self.parameters() if weight.requires_grad]
        )
        interval = model.scheduler_interval
        if scheduler_choice is None:
            if interval == "step":
                raise InputError("scheduler_interval='step' needs a scheduler, such as scheduler='cosine'.")
            return optimizer
        length = self._count_steps() if interval == "step" else self.trainer.max_epochs or -1
        if not 0 < length < math.inf and scheduler_choice in ("warmup_cosine", "cosine", "linear"):
            raise InputError(
                f"scheduler={scheduler_choice!r} needs the Trainer's max_epochs, as in Trainer(max_epochs=100)."
            )
        scheduler = make_scheduler(scheduler_choice, optimizer, cast(int, length))
        if interval == "step" and isinstance(scheduler, ReduceLROnPlateau):
            raise InputError(
                "This scheduler reacts to each epoch's loss, so it cannot step after each batch. "
                "Leave scheduler_interval out."
            )
        monitor = "val_loss" if self.trainer.enable_validation else "train_loss"
        schedule = {"scheduler": scheduler, "monitor": monitor, "interval": interval}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def _count_steps(self) -> float:
        """Return the Trainer's total number of optimiser steps, without disturbing a resumed loader."""
        steps = self.trainer.estimated_stepping_batches
        if self.trainer.ckpt_path:  # counting starts the loader, before the checkpoint restores its position
            self.trainer.fit_loop._combined_loader = None
        return steps

    def on_train_start(self) -> None:
        """Prepare the class weights, the layers with their dropout and noise, and the augmentation."""
        model = self.torch_model
        pack = self._make_pack()
        self._class_weights = class_weights(pack) if model.balanced else None
        activations = [model.activation] * model.ensemble
        dropout = [model.dropout] * model.ensemble
        noise = [self._noise] * model.ensemble
        self._net = Net(model.body, model.head, activations, dropout, self.device, noise, model.mixup)
        # The augmentation. It is set through `vars`, so that torch never registers it as a submodule.
        vars(self)["_change"] = model.change(pack.x[pack.train[0]])

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Return the sum of the ensemble's losses on a batch, so that each network gets its own loss's gradient."""
        model = self.torch_model
        augment = vars(self)["_change"]
        x, y = self._unpack_batch(batch)
        inputs = model.inputs(apply_augmentation(augment, x) if augment else x)
        targets = weighted_targets(model, y, ~y.isnan()[None], self._class_weights)
        target, weight = (tensor.to(inputs.dtype) for tensor in targets)
        # Random draws depend only on the epoch and the batch's position, so a resumed fit gives the same result.
        position = batch_idx * self.trainer.world_size + self.global_rank
        key = hash_random(
            hash_random(torch.tensor(model.members[0].seed, device=x.device), self.current_epoch), position
        )
        draws = hash_random(key, torch.arange(inputs.shape[:2].numel(), device=x.device)).clamp(min=1)
        step = Batch(inputs, target, normalise_weights(weight), draws.view(inputs.shape[:2]))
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
        """Raise InputError if the epoch had no batches, as happens with an iterator that was used up."""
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
        """Clip gradients as Lightning does, but take the norm of each network of the ensemble separately."""
        if gradient_clip_val and gradient_clip_algorithm == "value":
            clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val:
            self._clip_each_network(gradient_clip_val)

    def _clip_each_network(self, most: float) -> None:
        """Scale each network's gradient down to a norm of at most ``most``, in place."""
        gradients = [weight.grad for weight in self.parameters() if weight.grad is not None]
        for gradient, clipped in zip(gradients, clip_by_member(gradients, most), strict=True):
            gradient.copy_(clipped)


class Network(NetworkModel, Model, NetworkModule):
    """The base class of your own network: implement ``make_body``. All of hsinet's networks take these arguments.

    Each fit averages ``ensemble`` networks, which differ in their seed and in the inner fold used for early stopping.

    Args:
        preprocess: The preprocessing of the spectra. None uses the class's ``default_preprocess``.
        activation: ``silu``, ``relu``, ``tanh`` or ``sigmoid``.
        optimizer: ``adam``, ``adamw`` (the same, since the decay is decoupled), ``rmsprop``, ``sgd``, or a class such
            as ``torch.optim.RAdam``. A class is given ``lr`` and ``weight_decay``, unless a ``partial`` sets them.
        lr: The learning rate. ``auto`` is 0.01, or 0.003 without a scheduler, or 0.001 if dense layers act directly
            on the bands. With ``tune`` it is 0.003 or 0.03.
        weight_decay: Decoupled weight decay. For Adam and RMSprop, ``auto`` grows with the error of a ridge
            regression on inner folds. For other optimisers it is 0.
        dropout: The share of the last layer's inputs that each step drops.
        batch_size: The number of rows in one step. In your own Trainer, the dataloader decides.
        patience: Stop after this many epochs without a better loss on an inner fold, and restore the best weights.
            None never stops early, and trains on all training rows. ``auto`` is 30 if ``trainer.max_epochs`` is set,
            and else None. In your own Trainer, callbacks decide.
        ensemble: The number of networks that are averaged.
        class_weight: None, or ``balanced`` to make each class count equally in the loss.
        head: A last layer with its own loss, in place of a linear layer and ``loss``.
        loss: ``mse``, ``mae``, ``huber``, ``cross_entropy``, or a function of a batch's output and its standardised
            targets or class codes, such as ``torch.nn.HuberLoss(delta=0.5)``. None is ``mse`` for numbers and
            ``cross_entropy`` for classes.
        scheduler: ``warmup_cosine``, ``cosine``, ``linear``, ``plateau``, None, or a function that makes a scheduler
            from an optimiser. ``auto`` is ``warmup_cosine``, but None in your own Trainer.
        steps: The number of training steps, unless ``trainer.max_epochs`` is set. Above 1,000 rows, it grows with the
            square root of the number of rows. In your own Trainer, its limits decide.
        pca: Use 96 (or ``preprocess.components``) partly whitened principal components as inputs. Layers that need
            the bands in order, such as convolutions, get the spectrum rebuilt from those components. With ``auto``,
            such layers get the spectrum unchanged.
        augment: An :class:`~hsinet.preprocessing.augmentation.Augment`, or a function that changes raw spectra (rows,
            bands) at random. None is ``Augment(noise="auto", mixup="auto")``.
        init_from: A run folder whose network and preprocessing are the starting point (fine-tuning).
        freeze: The number of that network's first layers that are not trained. True is all but the last.
        scheduler_interval: ``epoch``, or ``step`` to step the scheduler after each batch. Only in your own Trainer.
        tune: Try two learning rates, each with and without noise and decay, on one inner fold, and train with the
            best. Only settings that are ``auto`` vary. It has no effect in your own Trainer.
        ridge_blend: For numeric targets, blend with a ridge regression, weighted by the errors on inner folds. Each
            network of the ensemble then leaves out one inner fold. ``auto`` blends with up to 300 training rows and
            the squared error. It has no effect in your own Trainer.
    """

    __init__ = NetworkModel.__init__
