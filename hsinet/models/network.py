"""The Lightning module that every network trains in. A subclass only names its body."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import clip_grad_value_

from hsinet.errors import InputError, whole
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.models.base import Pack
from hsinet.models.lightning import checkpoints
from hsinet.models.networks.layers import NetworkLayers
from hsinet.models.networks.pack import (
    STEP_SECONDS,
    PackTraining,
    changed,
    class_weights,
    curves,
    suited,
    train_for,
    weighted_targets,
)
from hsinet.nn.net import Batch, Net
from hsinet.nn.training import graphs
from hsinet.nn.training.batches import shares
from hsinet.nn.training.draws import draw
from hsinet.nn.training.loop import LoopSettings
from hsinet.nn.training.optimizer import clip_by_member, make_scheduler
from hsinet.numerics.arrays import padded_rows
from hsinet.numerics.execution import as_tensor


class Network(NetworkLayers):
    """The base of all neural networks. A subclass gives :meth:`make_body`.

    A user's Trainer drives it batch by batch, as one model. hsinet's engine drives a whole pack, by whole epochs.
    Its settings are those of :class:`~hsinet.models.networks.settings.NetworkSettings`.
    """

    watched = True  # unless the engine knows that no callback needs each epoch

    def set_members(self, samples: Samples, members: Sequence[Member]) -> None:
        super().set_members(samples, members)
        self.automatic_optimization = False

    def capturable(self) -> bool:
        """False if it is known beforehand that a replayed epoch would go wrong."""
        return True

    def configure_optimizers(self) -> Any:
        if not self.lone:  # each loop of a pack has optimisers of its own
            return None
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        x = as_tensor(self.samples.x, self.device)
        with torch.no_grad():
            recipe, self.noise = suited(self, 0, lambda rows: self.preprocess.for_member(x[rows], 0))
        optimizer = recipe.lone_optimizer(weights)
        if recipe.scheduler is None:
            return optimizer
        if (epochs := self.trainer.max_epochs or -1) < 0 and self.scheduler in (
            "warmup_cosine",
            "cosine",
            "linear",
        ):
            raise InputError(f"scheduler={self.scheduler!r} needs the Trainer's max_epochs.")
        scheduler = make_scheduler(recipe.scheduler, optimizer, epochs)
        monitor = "val_loss" if self.trainer.enable_validation else "train_loss"
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor}}

    def on_train_start(self) -> None:
        if self.lone:
            self.by_class = class_weights(self.pack) if self.balanced else None
            activations, dropout = [self.activation] * self.ensemble, [self.dropout] * self.ensemble
            self.net = Net(
                self.body,
                self.head,
                activations,
                dropout,
                self.device,
                [self.noise] * self.ensemble,
                self.mixup,
            )
            vars(self)["lone_change"] = self.change(self.pack.x[self.pack.train[0]])
        else:
            self.begin_pack(self.epochs(None) if self.budgeted else self.trainer.max_epochs or 1)

    def begin_pack(self, epochs: int) -> None:
        """Make ready to train all members for so many epochs at most."""
        batch_size = min(self.batch_size, len(self.pack.x))
        graphed = self.cuda_graphs and graphs.on_gpu(self.device) and self.capturable()
        settings = LoopSettings(
            batch_size,
            epochs,
            self.device,
            self.gradient_clip_val,
            graphed,
            self.watched,
            self.budgeted,
            self.mixup,
        )
        self.pack_training = PackTraining(self, self.pack, settings)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor | None:
        if self.lone:
            return self._batch_loss(*self.unpacked(batch), batch_idx)
        self.trainer.should_stop |= train_for(0 if self.watched else STEP_SECONDS, [self.pack_training])
        self.epochs_done = self.pack_training.epochs_done
        if self.watched:
            self.pack_training.collect()
        return None

    def _batch_loss(self, x: Tensor, y: Tensor, place: int) -> Tensor:
        """The networks of an ensemble share the batch. Each gets the gradient of its own loss."""
        change = vars(self)["lone_change"]
        inputs = self.inputs(changed(change, x) if change else x)
        target, weight = (
            t.to(inputs.dtype) for t in weighted_targets(self, y, ~y.isnan()[None], self.by_class)
        )
        # By the batch's place, so that a resumed fit draws what an unbroken one does.
        key = draw(draw(torch.tensor(self.members[0].seed, device=x.device), self.current_epoch), place)
        draws = (
            draw(key, torch.arange(inputs.shape[:2].numel(), device=x.device))
            .clamp(min=1)
            .view(inputs.shape[:2])
        )
        losses = self.net.training_loss(self.named_weights(), Batch(inputs, target, shares(weight), draws))
        self.log("train_loss", losses.mean(), on_step=False, on_epoch=True, prog_bar=True, batch_size=len(x))
        return losses.sum()

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's clipping, but of each network's own gradient."""
        weights = [weight for weight in self.parameters() if weight.grad is not None]
        if gradient_clip_val and gradient_clip_algorithm == "value":
            clip_grad_value_(weights, gradient_clip_val)
        elif gradient_clip_val:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            for gradient, clipped in zip(
                gradients, clip_by_member(gradients, gradient_clip_val), strict=True
            ):
                gradient.copy_(clipped)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["seed"] = self.members[0].seed

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.members = [replace(self.members[0], seed=checkpoint[checkpoints.KEY].get("seed", 0))]

    def on_train_end(self) -> None:
        if not self.lone:
            self.pack_training.close()

    @torch.no_grad()
    def predict_held_out(self, pack: Pack) -> Tensor:
        predicted = pack.y.new_zeros(len(pack.train), *pack.y.shape)
        rows, _ = padded_rows(~pack.train)
        if rows.numel():
            pieces = self.pack_training.data.pieces(self.each_network(rows), self.body.floats)
            member = torch.arange(len(rows), device=rows.device)[:, None]
            predicted[member, rows] = torch.cat([self.outputs(piece, pack.y.dtype) for piece in pieces], 1)
        del self.pack_training.data
        return predicted

    def curves(self) -> np.ndarray:
        """Training and validation losses so far (members, epochs, 2), of each member's first network."""
        return curves(self.pack_training.histories[:: self.ensemble])

    def diagnostics(self) -> dict[str, np.ndarray]:
        """``losses`` as :meth:`curves` gives them, and ``epochs``, the count kept."""
        if self.lone:
            return {}
        kept = [history.best_epoch + 1 for history in self.pack_training.histories[:: self.ensemble]]
        return {"losses": self.curves(), "epochs": np.array(kept)}


def widths(name: str, value: Any) -> list[int]:
    """A setting that lists layers' widths. A lone number is one layer."""
    listed = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if len(listed) > 20:
        raise InputError(f"{name} lists {len(listed)} layers, and the limit is 20.")
    return [whole(f"Each width in {name}", width, most=8192) for width in listed]
