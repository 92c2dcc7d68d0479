"""What observes a fit: callbacks, the scores that a model logs in a user's Trainer, and experiment loggers.

A user's callbacks are built anew for each fit, and refused on a pack if they could not work there. Scores skip missing
targets, and work in float64. Each setting is one run of a logger, with its hyperparameters and its learning curves.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, Timer
from lightning.pytorch.loggers import Logger, WandbLogger
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from hsinet.building import Config, build
from hsinet.errors import InputError
from hsinet.evaluation.study import Task
from hsinet.nn.own_module import OwnLightningModel
from hsinet.numerics.execution import evaluation_mode
from hsinet.training.settings import FitSettings

Advance = Callable[[float], None]  # told how many members' worth of work was just done
Formula = Callable[[Tensor, Tensor], Tensor]  # of predicted and observed values, each (rows, outputs)
Diagnostics = Mapping[str, np.ndarray]
#: Takes, for each task, the diagnostics of a setting's fits.
LogCurves = Callable[[Mapping[Task, Sequence[Diagnostics]]], None]
#: A pack's whole epoch is one step, so only these hooks mean there what they mean for one network.
PACK_HOOKS = (
    "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_end", "on_fit_end",
    "on_exception",
)  # fmt: skip
_OTHER_HOOKS = [
    hook
    for hook in vars(Callback)
    if hook.startswith("on_") and hook not in PACK_HOOKS and not hook.startswith(("on_test", "on_predict"))
]


def make_callback(node: Config, on_pack: bool) -> Callback:
    try:
        callback = build(node)
    except TypeError as error:
        raise InputError(f"Cannot build {node['_target_']}: {error}") from error
    if not isinstance(callback, Callback):
        raise InputError(f"{node['_target_']} is not a lightning.pytorch.Callback.")
    if on_pack and (reason := _unfit_for_packs(callback)):
        raise InputError(
            f"{type(callback).__name__} cannot work on networks that train together as a pack: {reason}. "
            "Every callback works with a LightningModule of your own, and in your own Trainer."
        )
    return callback


def _unfit_for_packs(callback: Callback) -> str:
    if isinstance(callback, EarlyStopping):
        return "one fold's loss would stop the others. model.patience stops each by its own"
    if isinstance(callback, Checkpoint):
        return "the run folder holds the model, at its best epoch"
    if isinstance(callback, Timer):  # it stops at the end of an epoch too
        return ""
    for hook in _OTHER_HOOKS:
        used = getattr(callback, hook)
        if getattr(used, "__func__", used) is not getattr(Callback, hook):
            return f"it needs {hook}, and a pack is seen only between epochs"
    return ""


class Progress(Callback):
    """Tells ``advance`` how much of the work on so many members each epoch has done."""

    def __init__(self, advance: Advance, members: int, epochs: int) -> None:
        self.advance, self.members, self.epochs, self.told = advance, members, epochs, 0

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._tell(getattr(module, "epochs_done", self.told + 1))  # a pack's step may hold several epochs

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._tell(self.epochs)

    def _tell(self, done: int) -> None:
        self.advance(self.members * (done - self.told) / self.epochs)
        self.told = done


class EpochRecord(Callback):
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
        epoch = len(self.losses)
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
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
            self.kept = epoch
            self.best = {name: tensor.clone() for name, tensor in module.state_dict().items()}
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
    with evaluation_mode(module):
        output = torch.cat([module(piece) for piece in x.split(256)])
    return float(
        squared_error(output, y) if y.is_floating_point() else cross_entropy(output, y, ignore_index=-1)
    )


class Score(Metric):
    """A formula of an epoch's predictions, taken over all its rows at once.

    torchmetrics' own R² has a fixed tolerance, so it depends on the trait's unit.

    >>> score = Score(r2)
    >>> score.update(torch.tensor([[4e-3], [3e-3], [2e-3], [1e-3]]), torch.tensor([[1e-3], [2e-3], [3e-3], [4e-3]]))
    >>> round(float(score.compute()), 5)
    -3.0
    """

    full_state_update = False
    predicted: list[Tensor]
    observed: list[Tensor]

    def __init__(self, formula: Formula, columns: slice = slice(None)) -> None:
        super().__init__()
        self.formula, self.columns = formula, columns
        self.add_state("predicted", [], "cat")
        self.add_state("observed", [], "cat")

    def update(self, predicted: Tensor, observed: Tensor) -> None:
        self.predicted.append(predicted[:, self.columns].double())
        self.observed.append(observed[:, self.columns].double())

    def compute(self) -> Tensor:
        predicted, observed = dim_zero_cat(self.predicted), dim_zero_cat(self.observed)
        rows, outputs = ~observed.isnan().all(1), ~observed.isnan().all(0)
        return self.formula(predicted[rows][:, outputs], observed[rows][:, outputs])


def rmse(predicted: Tensor, observed: Tensor) -> Tensor:
    """Of several targets, the mean of theirs; and likewise :func:`r2`."""
    return _mean_squares(predicted - observed, observed).sqrt().mean()


def r2(predicted: Tensor, observed: Tensor) -> Tensor:
    variance = _mean_squares(observed - observed.nanmean(0), observed)
    return (1 - _mean_squares(predicted - observed, observed) / variance).mean()


def squared_error(predicted: Tensor, observed: Tensor) -> Tensor:
    return (predicted - observed)[~observed.isnan()].square().mean()


def accuracy(predicted: Tensor, observed: Tensor) -> Tensor:
    """A row of a class that the model does not know is all zeros, and so counts as wrong."""
    return observed[torch.arange(len(observed), device=observed.device), predicted.argmax(1)].mean()


def log_loss(predicted: Tensor, observed: Tensor) -> Tensor:
    return -(predicted * observed).sum(1).clamp(min=1e-15).log().mean()


class StandardisedError(Score):
    """The mean squared error, with each target in units of its standard deviation in the training rows."""

    def __init__(self, std: Sequence[float]) -> None:
        super().__init__(squared_error)
        self.std = std

    def update(self, predicted: Tensor, observed: Tensor) -> None:
        std = torch.tensor(self.std, dtype=torch.float64, device=predicted.device)
        super().update(predicted / std, observed / std)


def scores_for(task: Task, std: Sequence[float]) -> dict[str, Score]:
    """A task's scores, by name. Where there are several targets, each has its own too, as ``rmse/lignin``."""
    if task.classes:
        return {"loss": Score(log_loss), "accuracy": Score(accuracy)}
    scores = {"loss": StandardisedError(std), "rmse": Score(rmse), "r2": Score(r2)}
    if len(task.targets) > 1:
        for column, target in enumerate(task.targets):
            one = slice(column, column + 1)
            scores |= {f"rmse/{target}": Score(rmse, one), f"r2/{target}": Score(r2, one)}
    return scores


def _mean_squares(differences: Tensor, observed: Tensor) -> Tensor:
    """Over the observed values of each output. A prediction that is NaN stays so."""
    known = ~observed.isnan()
    return torch.where(known, differences, 0).square().sum(0) / known.sum(0)


def curves_of(diagnostics: Diagnostics) -> dict[str, np.ndarray]:
    """Those of a fit's diagnostics that are logged: its losses, and whatever a user's module logs."""
    return {
        name: curve for name, curve in diagnostics.items() if name.partition("/")[0] in ("losses", "logged")
    }


def make_logger(settings: FitSettings, folder: Path, run_name: str) -> Logger:
    """A logger for one run. Its config's ``name`` or ``run_name``, if null, becomes the setting's."""
    assert settings.logger is not None
    arguments = {key: run_name for key in ("name", "run_name") if settings.logger.get(key, "") is None}
    folder.mkdir(exist_ok=True)
    try:
        logger = build({"save_dir": str(folder), **settings.logger}, **arguments)
    except ModuleNotFoundError as error:
        raise InputError(f"The logger needs a package that is not installed. {error}") from error
    if isinstance(logger, WandbLogger) and getattr(sys.modules.get("wandb"), "run", None):
        raise InputError(
            "A W&B run is open, and each setting needs one of its own. Call wandb.finish() first."
        )
    return logger


@contextmanager
def logged_run(
    settings: FitSettings, task: Task, folder: Path | None, overrides: Sequence[str] = ()
) -> Iterator[LogCurves]:
    """One setting's run, which is opened at once so that a logger's trouble shows before the work."""
    if not (folder and settings.logger):
        yield lambda _: None
        return
    logger, status = make_logger(settings, folder, " ".join([settings.spec.name, *overrides])), "failed"
    logger.log_hyperparams(_in_effect(settings, task))
    try:
        yield lambda fits: _log_curves(logger, fits)
        status = "success"
    finally:
        logger.finalize(status)
        if isinstance(logger, WandbLogger):  # or the next logger would carry on with this run
            logger.experiment.finish(exit_code=int(status == "failed"))


def _in_effect(settings: FitSettings, task: Task) -> dict[str, object]:
    """The hyperparameters, less those that a user's LightningModule replaces with its own steps."""
    if not isinstance(settings.spec.build(task), OwnLightningModel):
        return dict(settings.hyperparameters)
    used = ("name", *OwnLightningModel.settings)
    return {
        key: value
        for key, value in settings.hyperparameters.items()
        if not key.startswith("model.") or key.split(".")[1] in used
    }


def _log_curves(logger: Logger, fits: Mapping[Task, Sequence[Diagnostics]]) -> None:
    """Each epoch's mean over those of the folds that were still training, and as ``networks`` their count."""
    epochs: dict[int, dict[str, float]] = {}
    for task, diagnostics in fits.items():
        suffix = f"/{task.targets[0]}" if len(fits) > 1 else ""
        for name, curves in _by_name(diagnostics).items():
            for epoch in range(max(map(len, curves))):
                values = [
                    curve[epoch] for curve in curves if epoch < len(curve) and np.isfinite(curve[epoch])
                ]
                if values:
                    epochs.setdefault(epoch, {})[name + suffix] = float(np.mean(values))
                    if name == "training_loss":
                        epochs[epoch][f"networks{suffix}"] = len(values)
    for epoch in sorted(epochs):
        logger.log_metrics(epochs[epoch], step=epoch)


def _by_name(diagnostics: Sequence[Diagnostics]) -> dict[str, list[np.ndarray]]:
    curves: dict[str, list[np.ndarray]] = {}
    for fit in map(curves_of, diagnostics):
        losses = fit.pop("losses", np.zeros((0, 2)))
        named = {name.removeprefix("logged/"): curve for name, curve in fit.items()}
        for name, curve in (named | {"training_loss": losses[:, 0], "validation_loss": losses[:, 1]}).items():
            curves.setdefault(name, []).append(curve)
    return curves
