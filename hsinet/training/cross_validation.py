"""Cross-validate a model on a study's folds, and refit it on all rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hsinet.building import Config
from hsinet.errors import InputError
from hsinet.evaluation.conformal import COVERAGE_LEVELS, conformal_half_widths
from hsinet.evaluation.held_out import HeldOut, collect_held_out
from hsinet.evaluation.importance import MAX_IMPORTANCE_FOLDS, band_importance, choose_importance_rows
from hsinet.evaluation.splits import Member, refit_member
from hsinet.evaluation.study import Samples, Study
from hsinet.inference.fine_tuning import read_starting_point
from hsinet.inference.input_check import InputCheck
from hsinet.inference.predictor import TaskModel
from hsinet.inference.spec import ModelSpec
from hsinet.inference.training_record import TrainingRecord
from hsinet.numerics.execution import CPU, as_tensor, fixed_torch_seed
from hsinet.progress import progress
from hsinet.solvers.model import TorchModel
from hsinet.training.dispatch import FitRequest, open_dispatcher
from hsinet.training.engine import FitResults
from hsinet.training.settings import FitSettings


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of cross-validating one model on one task: its held-out predictions, and its refit on all rows."""

    spec: ModelSpec
    samples: Samples
    held_out: list[HeldOut]  # by target
    diagnostics: list[dict[str, np.ndarray]]  # one entry for each fold, and last one for the refit
    state: Mapping[str, Tensor]  # the refit's fitted tensors
    seconds: float
    fold_states: Sequence[tuple[Member, Mapping[str, Tensor]]] = ()  # for the folds whose models were kept

    @classmethod
    def from_fits(
        cls, spec: ModelSpec, samples: Samples, folds: Sequence[Member], fitted: FitResults
    ) -> "CrossValidation":
        """Collect the results from ``fitted``, whose fits are the ``folds`` and then the refit on all rows.

        Raises:
            InputError: If training diverged.
        """
        by_target = collect_held_out(
            samples.task.targets, samples.task.classes, samples.y, folds, fitted.predictions
        )
        refit_state = fitted.states[len(folds)]
        predictions = [target.probabilities if target.classes else target.predicted for target in by_target]
        refuse_diverged(spec.name, refit_state, predictions)
        kept = [(fold, fitted.states[index]) for index, fold in enumerate(folds) if index in fitted.states]
        return cls(spec, samples, by_target, fitted.diagnostics, refit_state, fitted.seconds, kept)

    @cached_property
    def model(self) -> TorchModel:
        """The model that was refitted on all rows."""
        return self.spec.build(self.samples.task, self.state)

    @cached_property
    def importance(self) -> np.ndarray:
        """The importance of each band that the model reads, for each fold's model: (folds, targets, bands).

        If no fold's model was kept, the refit on all rows is used as the only fold.
        """
        samples = self.samples
        folds = [fold for fold, _ in self.fold_states] or [Member(samples.known)]
        models = (self.spec.build(samples.task, state) for _, state in self.fold_states)
        by_fold = zip(
            models if self.fold_states else [self.model], choose_importance_rows(samples, folds), strict=True
        )
        return np.stack([_importance(model, samples.x[rows]) for model, rows in by_fold])

    def part(self, ids: np.ndarray | None = None) -> TaskModel:
        """Return the refitted model as it is saved: the part of a predictor for one task (targets modelled together).

        It includes prediction intervals from the held-out errors, the check for unusual spectra, and a summary of the
        training rows, whose sample ids are ``ids``.
        """
        samples = self.samples
        init_from = self.spec.model.get("init_from")
        input_check, record = describe_training(samples, self.model, init_from, ids, self.held_out[0])
        interval_margins = [
            conformal_half_widths(
                target.predicted - target.observed, samples.groups[target.rows], target.rows
            )
            for target in self.held_out
            if not target.classes
        ]
        return TaskModel(
            asdict(self.spec),
            self.model,
            input_check,
            np.reshape(interval_margins, (-1, len(COVERAGE_LEVELS))),
            record,
        )


def cross_validate(
    config: Config, study: Study, logs: Path | None = None, config_dir: Path | str | None = None
) -> list[CrossValidation]:
    """Cross-validate the configured model on each task of a study, and refit it on all rows.

    Args:
        config: The composed settings.
        study: The data of each task, and the folds.
        logs: The folder for an experiment logger's files.
        config_dir: The user's folder of configs and code, which is sent to a cluster's workers.
    """
    settings = FitSettings.from_config(config)
    members = [*study.folds, refit_member(study.folds)]
    keep = [*range(len(study.folds))[:MAX_IMPORTANCE_FOLDS], len(study.folds)]
    requests = [FitRequest(settings, task, members, keep) for task in study.tasks]
    with (
        open_dispatcher(config["launcher"], config_dir, logs) as dispatch,
        progress(f"Fitting {settings.spec.name}", len(members) * len(study.tasks)) as advance,
    ):
        fitted = dispatch.fit_all(requests, advance)
    return [
        CrossValidation.from_fits(settings.spec, task, study.folds, fit)
        for task, fit in zip(study.tasks, fitted, strict=True)
    ]


def describe_training(
    samples: Samples,
    model: TorchModel,
    start: Path | str | None,
    ids: np.ndarray | None,
    held: HeldOut | None,
) -> tuple[InputCheck, TrainingRecord]:
    """Return what a saved model stores about its training rows: the check for unusual spectra, and a summary of them.

    Args:
        samples: The training data. Only rows with a target are used.
        model: The fitted model.
        start: The run folder from which the model was fine-tuned, if any. The summary includes its training rows.
        ids: The rows' sample ids, if known.
        held: The held-out predictions of the first target, if there are any.
    """
    bands = samples.task.bands
    groups = samples.groups[samples.known]
    input_check = InputCheck.fit(bands, model.preprocess.columns, samples.known_spectra(), groups)
    record = TrainingRecord.from_samples(samples, input_check.used, ids, held)
    if start:
        record = read_starting_point(Path(start), samples.task).extend_record(record, bands[input_check.used])
    return input_check, record


def _importance(model: TorchModel, x: np.ndarray) -> np.ndarray:
    """Return the importance (targets, bands) of each band that a fitted model reads, measured on the spectra ``x``."""

    def predict(spectra: np.ndarray) -> np.ndarray:
        # A user's module may draw random numbers, and the caller may have turned autocast on.
        with fixed_torch_seed(0, CPU), torch.autocast("cpu", enabled=False):
            return model.predict(as_tensor(spectra))[0].double().numpy()

    preprocess = model.preprocess
    return band_importance(predict, x, preprocess.columns, preprocess.bands, bool(model.task.classes))


def has_diverged(state: Mapping[str, Tensor], predictions: Sequence[np.ndarray]) -> bool:
    """Return whether training diverged: a network weight in ``state`` is NaN, or a prediction is not finite."""
    has_nan_weights = any(
        weights.isnan().any() for name, weights in state.items() if name.startswith("weights.")
    )
    return has_nan_weights or not all(np.isfinite(values).all() for values in predictions)


def refuse_diverged(name: str, state: Mapping[str, Tensor], predictions: Sequence[np.ndarray]) -> None:
    """Raise ``InputError`` if the model called ``name`` has NaN weights, or predictions that are not finite."""
    if has_diverged(state, predictions):
        raise InputError(
            f"Training {name} diverged: its weights or predictions are not finite. "
            "Lower model.lr, as in model.lr=0.0001."
        )
