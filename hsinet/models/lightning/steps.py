"""Calling a lone model, and its validation, test and predict steps."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.evaluation.study import Task
from hsinet.models.lightning.rows import SampleRows, as_outputs, pair, require_task
from hsinet.models.lightning.scores import scores_for
from hsinet.numerics.execution import exact_float32


class Steps(LightningModule):
    """The half of :class:`~hsinet.models.base.Model` that answers and is scored in a user's Trainer."""

    task: Task
    #: Whether this is one model in a user's hands, rather than a pack in hsinet's. A call then has no member axis.
    lone = False
    #: Whether it has anything to answer with.
    has_learnt = False
    #: Each target's standard deviation in the training rows: the unit of ``val_loss`` and ``test_loss``.
    loss_units: tuple[float, ...] = ()

    def __call__(self, spectra: Any) -> Tensor:
        """Raw spectra (rows, bands) to (rows, outputs) of the same dtype and device. A pack adds the member axis."""
        if hasattr(self, "task") and not self.lone:
            return super().__call__(spectra)
        x = spectra if isinstance(spectra, Tensor) else torch.tensor(np.asarray(spectra), device="cpu")
        answers = self._answers(x)
        return answers.to(x.dtype) if x.dtype == torch.float32 else answers

    def unpacked(self, batch: Any) -> tuple[Tensor, Tensor]:
        """A batch as raw spectra (batch, bands) and targets (batch, outputs), in float64. Classes are one-hot."""
        x, y = pair(batch)
        return x.double(), as_outputs(y, self.task)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score("test", batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """(batch, outputs), from spectra with or without their targets."""
        x = batch if isinstance(batch, Tensor) else batch[0]
        return self._answers(x).to(x.dtype)

    def on_validation_start(self) -> None:
        self._require_own_task(self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._require_own_task(self.trainer.test_dataloaders)

    def on_predict_start(self) -> None:
        self._require_own_task(self.trainer.predict_dataloaders)

    def _answers(self, x: Tensor) -> Tensor:
        self._require_fitted()
        if x.ndim != 2 or x.shape[1] != len(self.task.bands):
            raise InputError(
                f"{type(self).__name__} takes spectra of shape (rows, {len(self.task.bands)}), not {tuple(x.shape)}."
            )
        # A checkpoint that a GPU wrote is loaded onto the GPU. ``self.device`` misses a plain parent module's move.
        where = next(chain(self.parameters(), self.buffers()), x).device
        with exact_float32:
            return super().__call__(x.to(where, torch.float64))[0].to(x.device)

    def _score(self, stage: str, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        x, y = self.unpacked(batch)
        predicted, holder = self._answers(x), f"{stage}_scores_{dataloader_idx}"
        if batch_idx == 0:
            scores = scores_for(self.task, self.loss_units or (1.0,) * self.task.outputs)
            self.score_names = list(scores)
            setattr(self, holder, nn.ModuleList(scores.values()).to(self.device))
        for place, (name, score) in enumerate(zip(self.score_names, getattr(self, holder), strict=True)):
            score.update(predicted, y)
            self.log(
                f"{stage}_{name}",
                score,
                prog_bar=name == "loss",
                batch_size=len(x),
                metric_attribute=f"{holder}.{place}",
            )

    def _require_fitted(self) -> None:
        if not self.has_learnt:
            raise InputError(
                f"This {type(self).__name__} has not been fitted. Call trainer.fit, or load a checkpoint."
            )

    def _require_own_task(self, loaders: Any) -> None:
        self._require_fitted()
        for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
            if isinstance(dataset := getattr(loader, "dataset", None), SampleRows):
                require_task(self.task, dataset.samples.task)
