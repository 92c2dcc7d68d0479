"""``hsinet validate``: check a saved model against new lab values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.external import (
    Check,
    check,
    independent_units,
    screen_new_rows,
    targets_to_check,
)
from hsinet.commands import model_of
from hsinet.config import as_list
from hsinet.config.compose import settings
from hsinet.data.names import lab_names
from hsinet.errors import InputError, number
from hsinet.evaluation.held_out import prediction_rows, sample_columns
from hsinet.evaluation.suspects import suspects
from hsinet.extraction.method import method_behind, note_other_region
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
from hsinet.report.validation import shifted_spectra, summary_table, validation_answer, validation_page
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder


@dataclass(eq=False, repr=False)
class Validation(HasPage):
    """A saved model against new lab values, as :func:`hsinet.validate` returns it."""

    name: str  # the model's
    table: Table
    group_names: np.ndarray
    checks: Sequence[Check]  # by target
    folder: Path | None = None

    def __repr__(self) -> str:
        return "\n".join([*self.answer(), "", self.summary().to_string(index=False)])

    @property
    def notes(self) -> list[str]:
        return self.table.notes

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The figures and counts by model and target; and by target ``holds``, ``faults`` and ``confusion``."""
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
        """A row per target and sample, with the lab's value and the model's."""
        frames = [
            prediction_rows(self._samples, self.name, check.held).assign(
                distance=check.diagnosis["distance"].to_numpy()
            )
            for check in self.checks
        ]
        return pd.concat(frames, ignore_index=True).drop(columns=["repeat", "fold"])

    @cached_property
    def outliers(self) -> pd.DataFrame:
        """The doubtful lab values and scans."""
        return suspects(
            [check.diagnosis for check in self.checks], self._samples.assign(id=lab_names(self.table))
        )

    def answer(self) -> list[str]:
        """Whether the calibration holds and what to do, in paragraphs."""
        return [
            *validation_answer(self.checks),
            *(shifted_spectra(self.checks) or suspects_sentence(self.outliers)),
        ]

    def summary(self) -> pd.DataFrame:
        return summary_table(self.checks)

    def page(self) -> Page:
        diagnoses = [check.diagnosis for check in self.checks]
        samples = Samples(lab_names(self.table), self.table.rows, diagnoses, self.outliers)
        return validation_page(self.name, self.checks, self.answer(), samples, self.notes)

    def write(self, folder: RunFolder) -> None:
        folder.write_tables({"predictions": self.predictions, "outliers": self.outliers})
        folder.write_json("metrics.json", self.metrics)
        self.page().write(folder.path / "report.html")

    @cached_property
    def _samples(self) -> pd.DataFrame:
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
    """Say whether a calibration still holds, from new samples that were both scanned and assayed.

    Args:
        run: A run folder, a run, or a loaded model.
        table: The new spectra, with lab values under the targets' names. Training spectra in it are left out.
            Or a folder of scans, which are read as those of the training table were, with ``join``.
        target: Which of the model's targets to check; by default all that the table has.
        level: That of the intervals whose coverage is checked; by default 0.9.
        group: Families or other groups, whose rows the tests do not count as independent. By default it is a column
            named like family that has ten groups or more; ``"none"`` counts every sample.
        overrides: ``["outliers=drop"]`` or ``["outliers=keep"]``, for data errors in the table.
        id, join, sheet, where, encoding, config_dir, out, overwrite: As for :func:`hsinet.train`.

    Example:
        >>> import hsinet
        >>> from hsinet.simulation.trial import simulate_trial
        >>> old, new = (simulate_trial(families=20, trees=4, bands=20, tissues=(), seed=seed).table for seed in (0, 1))
        >>> run = hsinet.train(old, "lignin", group="family", overrides=["model=pls"])
        >>> validate(run, new.assign(lignin=new["lignin"] + 50)).metrics["holds"]
        {'lignin': False}
    """
    config = settings("validate", overrides, config_dir)
    model = model_of(run, config_dir)
    if not isinstance(model, Predictor):
        raise InputError(
            "validate takes a model of single spectra, as train writes. A run of select ranks families."
        )
    refuse_checkpoint(model)
    if out is not None and Path(out, "model", "model.json").is_file():
        raise InputError(
            f"--out {out} holds a saved model, which a check never replaces. Choose another --out."
        )
    given = TableInput(table, id, join, sheet, where, encoding)
    with run_folder(out, overwrite) as folder:
        read = ModelInput.read(model, given, config_dir)
        note_other_region(model.scan_method, read.method, new := read.table)
        targets = targets_to_check(model, new, as_list(target))
        parts = [
            (part, [name for name in part.model.task.targets if name in targets]) for part in model.parts
        ]
        parts = [(part, names) for part, names in parts if names]
        if level is not None and all(part.model.task.classes for part, _ in parts):
            raise InputError("--level is for intervals, and this model predicts classes. Leave it out.")
        level = number("--level", 0.9 if level is None else level, least=0.5, below=1)
        new = screen_new_rows(new, parts, config["outliers"])
        names, groups = independent_units(new, group, targets)
        recorded = all(part.record for part, _ in parts)
        listed = np.zeros(len(new), bool) if recorded else _in_predictions(run, new, targets)
        checks = [
            found for part, traits in parts for found in check(part, traits, new, groups, level, listed)
        ]
        checks.sort(key=lambda found: targets.index(found.held.target))
        name = model.parts[0].settings["model"]["name"]
        validation = Validation(name, new, names, checks, Path(out) if out else None)
        if folder:
            validation.write(folder)
            saved = [
                Path(run, file) for file in ("model.json", "model/model.json") if isinstance(run, str | Path)
            ]
            flags = {"run": run if saved else None, "target": targets, "group": group, "level": level}
            folder.record(
                "validate", config, flags | given.flags, [*filter(Path.is_file, saved), *given.sources]
            )
    return validation


def refuse_checkpoint(model: Predictor) -> None:
    """Refuse a model from a user's Trainer, which does not know its own error."""
    if any(np.isnan(part.margins).any() for part in model.parts):
        raise InputError(
            "This model comes from a checkpoint, which has no held-out errors to compare with. Use hsinet predict, "
            "or train the model with hsinet train."
        )


@dataclass(frozen=True, eq=False)
class ModelInput:
    """A table that was read for a model, and how its spectra were extracted, if that can be told."""

    table: Table
    method: ScanMethod | None

    @classmethod
    def read(cls, model: Predictor, given: TableInput, config_dir: Path | str | None) -> "ModelInput":
        """A cube, a photograph or a folder is read as the model's training scans were."""
        if not (isinstance(given.table, str | Path) and _is_scans(Path(given.table))):
            return cls(table := given.read(), method_behind(given.sources, table))
        from hsinet.commands.extract import scans_table
        from hsinet.config.scans import ScanFlags

        cure = "Scans are read with the model's settings here. For others, or for references, extract them first."
        table, extracted = scans_table(model, [given.table], ScanFlags(config_dir=config_dir), given, cure)
        table.notes[:0] = [*extracted.notes, *extracted.failures.values()]
        return cls(table, model.scan_method)


def _is_scans(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in PICTURE_SUFFIXES or (path.is_file() and is_cube(path))


def _in_predictions(run: Any, table: Table, targets: list[str]) -> np.ndarray:
    """(rows,) those whose id and lab value are in the run's ``predictions.csv``: all that an older run can tell."""
    table.note(
        "This model keeps no record of its training spectra. Make sure that none is left in this table."
    )
    found = np.zeros(len(table), bool)
    if not isinstance(run, str | Path) or not (file := Path(run, "predictions.csv")).is_file():
        return found
    trained = read_table(file, id="id")
    ids = table.rows.astype(str) if table.ids is None else table.ids
    for target in filter(table.is_numeric, targets):
        if len(rows := trained.take(trained.labels("target") == target)):
            known = assay_digests(target, rows.ids, rows.numbers("observed"))
            found |= np.isin(assay_digests(target, ids, table.numbers(target)), known)
    return found
