"""The fit of a user's LightningModule: an ordinary Trainer, batch by batch, for one member at a time."""

from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from hsinet.errors import InputError
from hsinet.models.lightning.own import OwnLightning
from hsinet.models.lightning.rows import shuffled
from hsinet.models.lightning.scores import squared_error
from hsinet.nn.module_checks import refuse_mixed_rows
from hsinet.nn.own_module import seeded
from hsinet.numerics.execution import CPU
from hsinet.training.settings import TrainerSettings
from hsinet.training.trainer import run_trainer


def fit_own(model: OwnLightning, settings: TrainerSettings, callbacks: Sequence[Callback]) -> None:
    """Train the model's one member. Its seed decides all of torch's random numbers."""
    refuse_mixed_rows(model.body)
    training, validation = model.to(settings.device).begin()
    module, seed = cast(LightningModule, model.module), model.members[0].seed
    loaders = [shuffled(training, model.batch_size)]
    if validation and model.validates:
        loaders.append(DataLoader(validation, batch_size=model.batch_size))
    record = _Record(training, validation, model.patience)
    with TemporaryDirectory() as folder, seeded(seed, CPU), seeded(seed, model.pack.x.device):
        options = {
            "gradient_clip_val": settings.gradient_clip_val,
            "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
            "default_root_dir": folder,
            "logger": DummyLogger(),  # the record takes what is logged
        }
        try:
            run_trainer(
                module, settings, model.epochs(settings.max_epochs), [record, *callbacks], loaders, **options
            )
        except MisconfigurationException as error:
            raise InputError(f"Lightning cannot train {type(module).__name__} so: {error}") from error
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.monitor and callback.best_model_path:
                best = torch.load(callback.best_model_path, CPU, weights_only=False)  # written just now
                module.load_state_dict(best["state_dict"])
                record.kept = best["epoch"]
    model.history = record.history()


class _Record(Callback):
    """Notes each epoch's losses and all else that the module logs. With ``patience``, stops it and keeps its best."""

    def __init__(
        self, training: TensorDataset, validation: TensorDataset | None, patience: int | None
    ) -> None:
        self.training, self.validation = training, validation
        self.patience = patience if validation else None
        self.batch_losses: list[Tensor] = []
        self.losses: list[tuple[float, float]] = []
        self.logged: list[dict[str, float]] = []
        self.kept = 0
        self.best: dict[str, Tensor] = {}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        if outputs and "loss" in outputs:
            self.batch_losses.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        epoch, logged = (
            len(self.losses),
            {name: float(value) for name, value in trainer.callback_metrics.items()},
        )
        batches, self.batch_losses = self.batch_losses, []
        training = float(torch.stack(batches).mean()) if batches else _usual_loss(module, self.training)
        validation = logged["val_loss"] if "val_loss" in logged else _usual_loss(module, self.validation)
        self.losses.append((training, validation))
        self.logged.append(logged)
        if not np.isfinite(training + validation if self.patience else training):
            self._diverged(module)
            trainer.should_stop = True
        elif not self.patience:
            self.kept = epoch
        elif not self.best or validation < self.losses[self.kept][1]:
            self.kept, self.best = (
                epoch,
                {name: tensor.clone() for name, tensor in module.state_dict().items()},
            )
        elif epoch - self.kept >= self.patience:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.best:
            module.load_state_dict(self.best)

    def history(self) -> dict[str, np.ndarray]:
        names = sorted({name for logged in self.logged for name in logged})
        curves = {f"logged/{name}": [logged.get(name, np.nan) for logged in self.logged] for name in names}
        shown = {"losses": self.losses, "epochs": self.kept + 1, **curves}
        return {name: np.array(values) for name, values in shown.items()}

    def _diverged(self, module: LightningModule) -> None:
        if any(rows.tensors[1].isnan().any() for rows in (self.training, self.validation) if rows):
            raise InputError(
                f"The loss of {type(module).__name__} is not a number, and some rows lack a target, which is then "
                "NaN in the batch. Leave those out of its loss, or train one --target at a time."
            )
        self.best = {}
        for parameter in module.parameters():
            parameter.detach().fill_(torch.nan)


@torch.no_grad()
def _usual_loss(module: LightningModule, rows: TensorDataset | None) -> float:
    """The squared error or the cross-entropy, for a module that reports no loss of its own."""
    if rows is None:
        return np.nan
    x, y = (tensor.to(module.device) for tensor in rows.tensors)
    modes = {layer: layer.training for layer in module.modules()}
    output = torch.cat([module.eval()(piece) for piece in x.split(256)])
    for layer, training in modes.items():
        layer.training = training
    return float(squared_error(output, y) if y.is_floating_point() else cross_entropy(output, y))
