"""Code that observes a fit: callbacks, the scores that a model logs in a user's Trainer, and experiment loggers.

A user's callbacks are built anew for each fit, and refused if they cannot work on a pack (networks that train
together). Scores skip missing targets, and use float64. Each combination of settings is one run of a logger, with its
hyperparameters and its learning curves.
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

Advance = Callable[[float], None]  # receives the work just done, as a (fractional) number of fits
Formula = Callable[[Tensor, Tensor], Tensor]  # a score from predicted and observed values (rows, outputs)
Diagnostics = Mapping[str, np.ndarray]
#: Logs learning curves, given the diagnostics of each task's fits.
LogCurves = Callable[[Mapping[Task, Sequence[Diagnostics]]], None]
#: The callback hooks that work on a pack. Its whole epoch is one Trainer step, so hooks for batches do not.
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
    """Build a Lightning callback from its config ``node``.

    ``on_pack`` means that many networks train together. A callback that cannot work then raises ``InputError``.
    """
    try:
        callback = build(node)
    except TypeError as error:
        raise InputError(
            f"Cannot build the callback {node['_target_']}: {error}. Check its settings."
        ) from error
    if not isinstance(callback, Callback):
        raise InputError(
            f"{node['_target_']} is not a lightning.pytorch.Callback. "
            "Define it as class MyCallback(lightning.pytorch.Callback)."
        )
    reason = _reason_against_packs(callback) if on_pack else ""
    if reason:
        raise InputError(
            f"{type(callback).__name__} cannot be used here, where the networks of all folds train together: "
            f"{reason}. To use this callback, write your own LightningModule or use your own Trainer."
        )
    return callback


def _reason_against_packs(callback: Callback) -> str:
    """Return why a callback cannot work on networks that train together, or an empty string if it can."""
    if isinstance(callback, EarlyStopping):
        return "one fold's loss would stop all folds. To stop each fold separately, set model.patience, such as 30"
    if isinstance(callback, Checkpoint):
        return "no checkpoint is needed, since the run folder holds the model at its best epoch"
    if isinstance(callback, Timer):  # a Timer has batch hooks, but also stops at the end of an epoch
        return ""
    for hook in _OTHER_HOOKS:
        method = getattr(callback, hook)
        if getattr(method, "__func__", method) is not getattr(Callback, hook):
            return f"it needs {hook}, but callbacks run only between epochs"
    return ""


class Progress(Callback):
    """A callback that reports training progress to ``advance`` after each epoch, as a number of finished fits."""

    def __init__(self, advance: Advance, members: int, epochs: int) -> None:
        self.advance = advance
        self.members = members
        self.epochs = epochs
        self.reported = 0  # epochs

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # When many networks train together, one Trainer epoch may run several of their epochs.
        self._report(getattr(module, "epochs_done", self.reported + 1))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._report(self.epochs)

    def _report(self, done: int) -> None:
        """Report the progress since the last report, now that ``done`` epochs have finished."""
        self.advance(self.members * (done - self.reported) / self.epochs)
        self.reported = done


class EpochRecord(Callback):
    """A callback that records a user's LightningModule's losses and logged values in each epoch.

    With ``patience`` and validation rows, it also stops training early and restores the best epoch's weights.
    """

    def __init__(
        self, training: TensorDataset, validation: TensorDataset | None, patience: int | None
    ) -> None:
        self.training = training
        self.validation = validation
        self.patience = patience if validation else None
        self.batch_losses: list[Tensor] = []
        self.losses: list[tuple[float, float]] = []
        self.logged: list[dict[str, float]] = []
        self.kept = 0  # the epoch whose weights the module will have at the end
        self.best: dict[str, Tensor] = {}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        """Record the batch's loss, undoing Lightning's division by the number of accumulated batches."""
        if outputs and "loss" in outputs:
            self.batch_losses.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Record the epoch's losses. Stop if training has diverged, or has not improved for ``patience`` epochs.

        With ``patience``, also keep a copy of the best weights so far. A diverged module's parameters become NaN.
        """
        epoch = len(self.losses)
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        batches = self.batch_losses
        self.batch_losses = []
        training = float(torch.stack(batches).mean()) if batches else _default_loss(module, self.training)
        validation = logged["val_loss"] if "val_loss" in logged else _default_loss(module, self.validation)
        self.losses.append((training, validation))
        self.logged.append(logged)
        if not np.isfinite(training + validation if self.patience else training):
            self._handle_divergence(module)
            trainer.should_stop = True
        elif not self.patience:
            self.kept = epoch
        elif not self.best or validation < self.losses[self.kept][1]:
            self.kept = epoch
            self.best = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        elif epoch - self.kept >= self.patience:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Restore the weights of the best epoch, if early stopping kept any."""
        if self.best:
            module.load_state_dict(self.best)

    def history(self) -> dict[str, np.ndarray]:
        """Return the ``losses`` (epochs, 2), each logged value's curve, and the number of ``epochs``.

        That number includes all epochs up to the one whose weights the module keeps.
        """
        names = sorted({name for logged in self.logged for name in logged})
        curves = {f"logged/{name}": [logged.get(name, np.nan) for logged in self.logged] for name in names}
        shown = {"losses": self.losses, "epochs": self.kept + 1, **curves}
        return {name: np.array(values) for name, values in shown.items()}

    def _handle_divergence(self, module: LightningModule) -> None:
        """Mark the module as diverged by setting its parameters to NaN.

        Raise ``InputError`` instead if some targets are missing, since that is the likely cause.
        """
        if any(rows.tensors[1].isnan().any() for rows in (self.training, self.validation) if rows):
            raise InputError(
                f"The loss of {type(module).__name__} is not finite, probably because some rows lack a target. "
                "A missing target is NaN in the batch. Skip those in your loss, or train one --target at a time."
            )
        self.best = {}
        for parameter in module.parameters():
            parameter.detach().fill_(torch.nan)


@torch.no_grad()
def _default_loss(module: LightningModule, rows: TensorDataset | None) -> float:
    """Return the mean squared error or cross-entropy on ``rows``, for a module that reports no loss itself."""
    if rows is None:
        return np.nan
    x, y = (tensor.to(module.device) for tensor in rows.tensors)
    with evaluation_mode(module):
        output = torch.cat([module(chunk) for chunk in x.split(256)])
    return float(
        squared_error(output, y) if y.is_floating_point() else cross_entropy(output, y, ignore_index=-1)
    )


class Score(Metric):
    """A torchmetrics ``Metric`` that collects all predictions of an epoch, and then applies ``formula`` to them.

    It replaces torchmetrics' own R², which has a fixed tolerance and so depends on the trait's unit.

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
        self.formula = formula
        self.columns = columns
        self.add_state("predicted", [], "cat")
        self.add_state("observed", [], "cat")

    def update(self, predicted: Tensor, observed: Tensor) -> None:
        """Collect one batch's predicted and observed values (rows, outputs)."""
        self.predicted.append(predicted[:, self.columns].double())
        self.observed.append(observed[:, self.columns].double())

    def compute(self) -> Tensor:
        """Apply the formula to all collected rows, leaving out rows and outputs without any observed value."""
        predicted = dim_zero_cat(self.predicted)
        observed = dim_zero_cat(self.observed)
        rows = ~observed.isnan().all(1)
        outputs = ~observed.isnan().all(0)
        return self.formula(predicted[rows][:, outputs], observed[rows][:, outputs])


def rmse(predicted: Tensor, observed: Tensor) -> Tensor:
    """Return each target's root mean squared error, averaged over the targets. Missing observations are skipped."""
    return _mean_squares(predicted - observed, observed).sqrt().mean()


def r2(predicted: Tensor, observed: Tensor) -> Tensor:
    """Return each target's R², averaged over the targets. Missing observations are skipped."""
    variance = _mean_squares(observed - observed.nanmean(0), observed)
    return (1 - _mean_squares(predicted - observed, observed) / variance).mean()


def squared_error(predicted: Tensor, observed: Tensor) -> Tensor:
    """Return the mean squared error over all observed values of all targets."""
    return (predicted - observed)[~observed.isnan()].square().mean()


def accuracy(predicted: Tensor, observed: Tensor) -> Tensor:
    """Return the fraction of rows whose most probable class is the one in the one-hot ``observed``.

    A row of a class that the model does not know is all zeros, and so counts as wrong.
    """
    return observed[torch.arange(len(observed), device=observed.device), predicted.argmax(1)].mean()


def log_loss(predicted: Tensor, observed: Tensor) -> Tensor:
    """Return the mean negative log of the probability that was predicted for each row's one-hot ``observed`` class."""
    return -(predicted * observed).sum(1).clamp(min=1e-15).log().mean()


class StandardisedError(Score):
    """The mean squared error, with each target in units of its standard deviation in the training rows."""

    def __init__(self, std: Sequence[float]) -> None:
        super().__init__(squared_error)
        self.std = std

    def update(self, predicted: Tensor, observed: Tensor) -> None:
        """Collect one batch's predicted and observed values, each divided by its target's SD."""
        std = torch.tensor(self.std, dtype=torch.float64, device=predicted.device)
        super().update(predicted / std, observed / std)


def make_scores(task: Task, std: Sequence[float]) -> dict[str, Score]:
    """Return the metrics to log for a task, by name. ``std`` holds each target's SD in the training rows.

    With several targets, each also gets its own metrics, such as ``rmse/lignin``.
    """
    if task.classes:
        return {"loss": Score(log_loss), "accuracy": Score(accuracy)}
    scores = {"loss": StandardisedError(std), "rmse": Score(rmse), "r2": Score(r2)}
    if len(task.targets) > 1:
        for column, target in enumerate(task.targets):
            columns = slice(column, column + 1)
            scores |= {f"rmse/{target}": Score(rmse, columns), f"r2/{target}": Score(r2, columns)}
    return scores


def _mean_squares(differences: Tensor, observed: Tensor) -> Tensor:
    """Return each output's mean squared difference over the rows where it is observed. A NaN prediction gives NaN."""
    known = ~observed.isnan()
    return torch.where(known, differences, 0).square().sum(0) / known.sum(0)


def learning_curves(diagnostics: Diagnostics) -> dict[str, np.ndarray]:
    """Return the learning curves among one fit's diagnostics: its losses, and whatever a user's module logged."""
    return {
        name: curve for name, curve in diagnostics.items() if name.partition("/")[0] in ("losses", "logged")
    }


def make_logger(settings: FitSettings, folder: Path, run_name: str) -> Logger:
    """Build the experiment logger for one run. It writes to ``folder``, which is created if needed.

    If the logger's config has a ``name`` or ``run_name`` that is null, it is set to ``run_name``.
    """
    assert settings.logger is not None
    arguments = {key: run_name for key in ("name", "run_name") if settings.logger.get(key, "") is None}
    folder.mkdir(exist_ok=True)
    try:
        logger = build({"save_dir": str(folder), **settings.logger}, **arguments)
    except ModuleNotFoundError as error:
        raise InputError(f"The logger needs a package that is not installed. {error}") from error
    if isinstance(logger, WandbLogger) and getattr(sys.modules.get("wandb"), "run", None):
        raise InputError(
            "A Weights & Biases run is already open, but hsinet starts its own run for each combination of settings. "
            "Call wandb.finish() first."
        )
    return logger


@contextmanager
def logged_run(
    settings: FitSettings, task: Task, folder: Path | None, overrides: Sequence[str] = ()
) -> Iterator[LogCurves]:
    """Open one run of the experiment logger in this block, and provide a function that logs learning curves to it.

    The run is opened before any training, so that a faulty logger fails early. Without a ``folder`` or a configured
    logger, the function does nothing. ``overrides`` become part of the run's name.
    """
    if not (folder and settings.logger):
        yield lambda _: None
        return
    logger = make_logger(settings, folder, " ".join([settings.spec.name, *overrides]))
    status = "failed"
    logger.log_hyperparams(_effective_hyperparameters(settings, task))
    try:
        yield lambda fits: _log_curves(logger, fits)
        status = "success"
    finally:
        logger.finalize(status)
        if isinstance(logger, WandbLogger):  # or the next logger would carry on with this run
            logger.experiment.finish(exit_code=int(status == "failed"))


def _effective_hyperparameters(settings: FitSettings, task: Task) -> dict[str, object]:
    """Return the hyperparameters to log, without those that a user's own LightningModule ignores."""
    if not isinstance(settings.spec.build(task), OwnLightningModel):
        return dict(settings.hyperparameters)
    used = ("name", *OwnLightningModel.settings)
    return {
        key: value
        for key, value in settings.hyperparameters.items()
        if not key.startswith("model.") or key.split(".")[1] in used
    }


def _log_curves(logger: Logger, fits: Mapping[Task, Sequence[Diagnostics]]) -> None:
    """Log each learning curve, as its mean in each epoch over the fits that were still training.

    The number of those fits is logged as ``networks``.
    """
    epochs: dict[int, dict[str, float]] = {}
    for task, diagnostics in fits.items():
        suffix = f"/{task.targets[0]}" if len(fits) > 1 else ""
        for name, curves in _curves_by_name(diagnostics).items():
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


def _curves_by_name(diagnostics: Sequence[Diagnostics]) -> dict[str, list[np.ndarray]]:
    """Collect the learning curves of several fits by name, with training and validation losses as separate curves."""
    curves: dict[str, list[np.ndarray]] = {}
    for fit in map(learning_curves, diagnostics):
        losses = fit.pop("losses", np.zeros((0, 2)))
        named = {name.removeprefix("logged/"): curve for name, curve in fit.items()}
        for name, curve in (named | {"training_loss": losses[:, 0], "validation_loss": losses[:, 1]}).items():
            curves.setdefault(name, []).append(curve)
    return curves
