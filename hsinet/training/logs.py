"""Experiment logs: each setting is one run of a Lightning logger, with its hyperparameters and its learning curves."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from lightning.pytorch.loggers import Logger, WandbLogger

from hsinet.building import build
from hsinet.errors import InputError
from hsinet.evaluation.study import Task
from hsinet.models.lightning.own import OwnLightning
from hsinet.training.settings import FitSettings

Diagnostics = Mapping[str, np.ndarray]
#: Takes, for each task, the diagnostics of a setting's fits.
LogCurves = Callable[[Mapping[Task, Sequence[Diagnostics]]], None]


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
    if not isinstance(settings.spec.build(task), OwnLightning):
        return dict(settings.hyperparameters)
    used = ("name", *OwnLightning.settings)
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
