"""``hsinet validate``: test a saved model against new lab values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.external import (
    TargetValidation,
    independent_units,
    screen_new_rows,
    targets_to_check,
    validate_task,
)
from hsinet.commands import get_model
from hsinet.config import as_list
from hsinet.config.compose import compose_settings
from hsinet.data.names import lab_names
from hsinet.errors import InputError, check_number
from hsinet.evaluation.held_out import prediction_rows, sample_columns
from hsinet.evaluation.suspects import suspects_table
from hsinet.extraction.method import find_scan_method, note_other_region
from hsinet.formats.cubes.files import is_cube
from hsinet.formats.pictures import PICTURE_SUFFIXES
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.inference.predictor import Predictor
from hsinet.inference.training_record import assay_digests
from hsinet.report.page import HasPage, Page
from hsinet.report.samples import Samples, suspects_sentence
from hsinet.report.validation import (
    shifted_spectra_warning,
    summary_table,
    validation_answer,
    validation_page,
)
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder


@dataclass(eq=False, repr=False)
class Validation(HasPage):
    """The result of :func:`hsinet.validate`: a saved model's scores on new lab values.

    Attributes:
        name: The model's name.
        table: The new rows.
        group_names: The name of each row's group or sample.
        checks: The predictions and the tests for each target.
        folder: The run folder, if one was written.
    """

    name: str
    table: Table
    group_names: np.ndarray
    checks: Sequence[TargetValidation]
    folder: Path | None = None

    def __repr__(self) -> str:
        return "\n".join([*self.answer(), "", self.summary().to_string(index=False)])

    @property
    def notes(self) -> list[str]:
        """Messages about how the table was read, such as which rows were left out."""
        return self.table.notes

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The content of ``metrics.json``.

        ``models`` has the scores and ``counts`` the numbers of rows, by model and target. ``holds`` says for each
        target whether the calibration is still accurate (None if that is unclear), ``faults`` names the failed tests,
        and ``confusion`` has the confusion matrices.
        """
        checks = {check.held.target: check for check in self.checks}
        counts = {
            target: {
                "rows": len(check.held.rows),
                "groups": check.samples,
                "training_rows": check.training_rows,
                "rescans": check.rescans,
            }
            for target, check in checks.items()
        }
        return {
            "models": {self.name: {target: check.figures for target, check in checks.items()}},
            "counts": {self.name: counts},
            "holds": {target: check.holds for target, check in checks.items()},
            "faults": {target: check.faults for target, check in checks.items()},
            "confusion": {
                target: check.held.named_confusion() for target, check in checks.items() if check.held.classes
            },
        }

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row per target and sample, with the lab value, the prediction, and the spectrum's ``distance``.

        A distance above 1 means that the spectrum is unlike the training spectra.
        """
        frames = [
            prediction_rows(self._samples, self.name, check.held).assign(
                distance=check.diagnosis["distance"].to_numpy()
            )
            for check in self.checks
        ]
        return pd.concat(frames, ignore_index=True).drop(columns=["repeat", "fold"])

    @cached_property
    def outliers(self) -> pd.DataFrame:
        """The samples with a suspect lab value or a suspect scan, as ``outliers.csv`` lists them."""
        return suspects_table(
            [check.diagnosis for check in self.checks], self._samples.assign(id=lab_names(self.table))
        )

    def answer(self) -> list[str]:
        """Return the report's conclusions as paragraphs: whether the calibration is still accurate, and what to do."""
        return [
            *validation_answer(self.checks),
            *(shifted_spectra_warning(self.checks) or suspects_sentence(self.outliers)),
        ]

    def summary(self) -> pd.DataFrame:
        """Return a table of the main scores, with a row per target."""
        return summary_table(self.checks)

    def page(self) -> Page:
        """Build the page that ``report.html`` shows."""
        diagnoses = [check.diagnosis for check in self.checks]
        samples = Samples(lab_names(self.table), self.table.rows, diagnoses, self.outliers)
        return validation_page(self.name, self.checks, self.answer(), samples, self.notes)

    def write(self, folder: RunFolder) -> None:
        """Write the tables, the scores and the report into the run folder."""
        folder.write_tables({"predictions": self.predictions, "outliers": self.outliers})
        folder.write_json("metrics.json", self.metrics)
        self.page().write(folder.path / "report.html")

    @cached_property
    def _samples(self) -> pd.DataFrame:
        """The ``row``, ``id`` and ``group`` that identify each sample in the output tables."""
        return sample_columns(self.table, self.group_names)


@repeatable
def validate(
    run: Any,
    table: Source,
    target: str | Sequence[str] | None = None,
    *,
    level: float | None = None,
    group: str | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> Validation:
    """Test whether a calibration is still accurate, on new samples that have both a spectrum and lab values.

    Args:
        run: A run folder, the result of ``train`` or a similar command, or a loaded model.
        table: The new spectra, with lab values in columns that are named like the model's targets. Rows that the model
            was trained on are left out. It may also be a folder of scans, with the lab values in ``join``.
        target: The model's targets to test, by default all that the table has.
        level: The level of the prediction intervals whose coverage is tested, by default 0.9.
        group: The column of families or other groups, whose rows the tests do not treat as independent. By default it
            is a column named like family with ten groups or more. ``"none"`` treats every sample as independent.
        id, join, sheet, where, encoding: How the table is read, as for :func:`hsinet.train`.
        overrides: ``["outliers=drop"]`` or ``["outliers=keep"]``, for data errors in the table.
        config_dir: A folder of your own Hydra configs, if the model is your own.
        out: The run folder to write. With None, nothing is written.
        overwrite: Whether a finished run at ``out`` may be replaced.

    Returns:
        The validation. ``.metrics["holds"]`` says for each target whether the calibration is still accurate,
            ``.predictions`` has the predictions beside the lab values, and ``.outliers`` the suspect samples.

    Example:
        >>> import hsinet
        >>> from hsinet.simulation.trial import simulate_trial
        >>> old, new = (simulate_trial(families=20, trees=4, bands=20, tissues=(), seed=seed).table for seed in (0, 1))
        >>> run = hsinet.train(old, "lignin", group="family", overrides=["model=pls"])
        >>> validate(run, new.assign(lignin=new["lignin"] + 50)).metrics["holds"]
        {'lignin': False}
    """
    config = compose_settings("validate", overrides, config_dir)
    model = get_model(run, config_dir)
    if not isinstance(model, Predictor):
        raise InputError(
            "validate takes a model of single spectra, as train writes. A run of select ranks families."
        )
    refuse_checkpoint(model)
    if out is not None and Path(out, "model", "model.json").is_file():
        raise InputError(
            f"--out {out} contains a saved model, which validate never replaces. Choose another --out."
        )
    given = TableInput(table, id, join, sheet, where, encoding)
    with run_folder(out, overwrite) as folder:
        read = ModelInput.read(model, given, config_dir)
        new = read.table
        note_other_region(model.scan_method, read.method, new)
        targets = targets_to_check(model, new, as_list(target))
        parts = []  # each part of the model that predicts a tested target, with those targets
        for part in model.parts:
            task_targets = [name for name in part.model.task.targets if name in targets]
            if task_targets:
                parts.append((part, task_targets))
        if level is not None and all(part.model.task.classes for part, _ in parts):
            raise InputError("--level is for intervals, and this model predicts classes. Leave it out.")
        level = check_number("--level", 0.9 if level is None else level, least=0.5, below=1)
        new = screen_new_rows(new, parts, config["outliers"])
        group_names, groups = independent_units(new, group, targets)
        # A part's record identifies the rows that it was trained on. Models of hsinet 0.1 have none.
        has_records = all(part.record for part, _ in parts)
        training_rows = np.zeros(len(new), bool) if has_records else _find_training_rows(run, new, targets)
        checks = []
        for part, task_targets in parts:
            checks += validate_task(part, task_targets, new, groups, level, training_rows)
        checks.sort(key=lambda check: targets.index(check.held.target))
        name = model.parts[0].settings["model"]["name"]
        validation = Validation(name, new, group_names, checks, Path(out) if out else None)
        if folder:
            validation.write(folder)
            is_path = isinstance(run, str | Path)
            model_files = [Path(run, "model.json"), Path(run, "model/model.json")] if is_path else []
            flags = {"run": run if is_path else None, "target": targets, "group": group, "level": level}
            folder.record(
                "validate", config, flags | given.flags, [*filter(Path.is_file, model_files), *given.sources]
            )
    return validation


def refuse_checkpoint(model: Predictor) -> None:
    """Refuse a model that was loaded from a Lightning checkpoint, because it stores no held-out errors."""
    # The margins are the half-widths of the prediction intervals, which come from the held-out errors.
    if any(np.isnan(part.margins).any() for part in model.parts):
        raise InputError(
            "This model comes from a checkpoint, which has no held-out errors to compare with. Use hsinet predict, "
            "or train the model with hsinet train."
        )


@dataclass(frozen=True, eq=False)
class ModelInput:
    """A table of new spectra for a model, and the settings that extracted it from scans, if they are known."""

    table: Table
    method: ScanMethod | None

    @classmethod
    def read(cls, model: Predictor, given: TableInput, config_dir: Path | str | None) -> "ModelInput":
        """Read a table, or extract one from a cube, a photograph or a folder as the model's training scans were."""
        if not (isinstance(given.table, str | Path) and _is_scan_or_folder(Path(given.table))):
            table = given.read()
            return cls(table, find_scan_method(given.sources, table))
        from hsinet.commands.extract import extract_for_model
        from hsinet.config.scans import ScanFlags

        advice = (
            "Scans are read with the model's settings here. To use other settings, or white and dark references, "
            "extract them first with hsinet extract."
        )
        table, extracted = extract_for_model(
            model, [given.table], ScanFlags(config_dir=config_dir), given, advice
        )
        table.notes[:0] = [*extracted.notes, *extracted.failures.values()]
        return cls(table, model.scan_method)


def _is_scan_or_folder(path: Path) -> bool:
    """Return whether a path is a folder, a photograph or a cube, from which spectra must be extracted."""
    return path.is_dir() or path.suffix.lower() in PICTURE_SUFFIXES or (path.is_file() and is_cube(path))


def _find_training_rows(run: Any, table: Table, targets: list[str]) -> np.ndarray:
    """Return a mask of the rows whose id and lab value are in the run's ``predictions.csv``.

    A model from hsinet 0.1 does not store which rows it was trained on, so that file is the only way to find them.
    ``table`` gets a note that warns of this.
    """
    table.note(
        "This model keeps no record of its training spectra. Make sure that this table has no training samples."
    )
    found = np.zeros(len(table), bool)
    if not isinstance(run, str | Path) or not Path(run, "predictions.csv").is_file():
        return found
    trained = read_table(Path(run, "predictions.csv"), id="id")
    ids = table.rows.astype(str) if table.ids is None else table.ids
    for target in filter(table.is_numeric, targets):
        rows = trained.take(trained.labels("target") == target)
        if len(rows):
            known = assay_digests(target, rows.ids, rows.numbers("observed"))
            found |= np.isin(assay_digests(target, ids, table.numbers(target)), known)
    return found
