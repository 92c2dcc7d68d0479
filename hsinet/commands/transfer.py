"""``hsinet transfer``: move a saved model to another instrument."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.standards import (
    Regridding,
    Standards,
    assayed,
    matched_by_id,
    paired,
    training_samples,
)
from hsinet.calibration.transfer import TargetOutcome, transferred
from hsinet.calibration.transfer_methods import ASSAYED, PAIRED, Refit
from hsinet.commands import as_list, model_of
from hsinet.commands.train import Run
from hsinet.commands.validate import ModelInput
from hsinet.config.compose import settings
from hsinet.data.errors import SPECTRA, Outliers, action_for, screen_spectra, screen_values
from hsinet.errors import InputError, one_of, some
from hsinet.formats.atomic import destination
from hsinet.formats.tables import Table, write_table
from hsinet.formats.tables.conditions import Conditions, spelt
from hsinet.formats.tables.read import Source, TableInput
from hsinet.inference.corrected import Corrected
from hsinet.inference.predictor import Predictor, TaskModel
from hsinet.inference.saving import saved_predictor
from hsinet.inference.spec import ModelSpec
from hsinet.report.calibration import answer, methods_table, transfer_page
from hsinet.report.page import Page
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.runs.training_rows import read_training_rows, with_records
from hsinet.training.settings import FitSettings, TrainerSettings


@dataclass(eq=False, repr=False)
class Transfer:
    """A model for another instrument, and how its correction was chosen. ``predict`` takes it as a run."""

    model: Predictor
    outcomes: Sequence[TargetOutcome]
    paired: bool  # the reference is the old instrument's answer, and not the lab's
    forced: bool  # the user named the method
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.answer())

    def _repr_html_(self) -> str:
        return self.page().frame()

    @property
    def metrics(self) -> dict[str, Any]:
        """By target: the method, and each method's error on standards that were left out."""
        return {
            "reference": "old instrument" if self.paired else "lab",
            "targets": {
                outcome.target: {
                    "method": outcome.method,
                    "standards": outcome.standards,
                    "rmse": {method: outcome.error(method) for method in outcome.left_out},
                    "suspects": outcome.suspects,
                }
                for outcome in self.outcomes
            },
        }

    @property
    def standards(self) -> pd.DataFrame:
        """A row per target and scan: the reference, and the answer without and with the correction."""
        frames = []
        for outcome in self.outcomes:
            answers = {
                "reference": outcome.reference,
                "uncorrected": outcome.left_out["none"],
                "corrected": outcome.left_out[outcome.method],
            }
            columns = {
                name: np.array(outcome.classes)[values.argmax(1)] if outcome.classes else values[:, 0]
                for name, values in answers.items()
            }
            frames.append(pd.DataFrame({"id": outcome.names, "target": outcome.target, **columns}))
        return pd.concat(frames, ignore_index=True)

    def answer(self) -> list[str]:
        """What was done for each target and whether it is enough, in plain words."""
        return answer(self.outcomes, self.paired, self.forced)

    def summary(self) -> pd.DataFrame:
        """Each method's error on standards that were left out."""
        return methods_table(self.outcomes)

    def page(self) -> Page:
        return transfer_page(self.outcomes, self.paired, self.forced, self.notes)

    def write(self, folder: RunFolder) -> None:
        write_table(self.standards, folder.path / "standards.csv")
        if all(part.model.linear() is not None for part in self.model.parts):
            coefficients = self.model.coefficients().reset_index(allow_duplicates=True)
            write_table(coefficients, folder.path / "coefficients.csv")
        folder.write_json("metrics.json", self.metrics)
        saved_predictor(self.model).write(folder.path / "model")
        self.page().write(folder.path / "report.html")


def transfer(
    run: Any,
    new: Source,
    old: Source | None = None,
    *,
    target: str | Sequence[str] | None = None,
    method: str | None = None,
    training: Source | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    new_where: Conditions | None = None,
    old_where: Conditions | None = None,
    encoding: str | None = None,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> Transfer:
    """Make a model for another instrument, by the correction that does best on standards that it did not see.

    Args:
        run: A run folder, a run, or a loaded model.
        new: The standards, scanned on the new instrument. Without ``old`` they need lab values.
            Like ``old``, it is a table, or a folder of scans that are read as in training.
        old: The same samples on the instrument that the model was trained on, matched by id.
        target: The targets to move; by default all.
        method: Use this one: ``none``; ``offset``, ``pds`` or ``refit`` with ``old``; else ``bias`` or ``slope``.
        training: The table that the model was trained on, for a refit, if the run cannot find it.
        id, sheet, where, encoding: As for ``train``, in both tables.
        join: Lab sheets for ``new``.
        new_where, old_where: As ``where``, in one table.
        overrides: ``["outliers=drop"]`` or ``keep``.
        config_dir: The configs of your own model.
        out: The new run folder. With None, nothing is written or drawn.
        overwrite: Replace a finished run at ``out``.

    Example:
        >>> import hsinet
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20, tissues=()).table
        >>> run = hsinet.train(table, "lignin", group="family", overrides=["model=pls"])
        >>> transfer(run, table.assign(lignin=table["lignin"] + 5)).metrics["targets"]["lignin"]["method"]
        'bias'
    """
    config = settings("transfer", overrides)
    _check_flags(run, out, old, method, training, join, old_where)
    model = model_of(run, config_dir)
    if not isinstance(model, Predictor):
        raise InputError(
            "A run of select ranks families, and cannot be transferred. Run select on the new instrument's scans, "
            "or transfer a run of train."
        )
    if any(part.model.device.type != "cpu" for part in model.parts):
        model = model.to("cpu")  # a copy; the corrections are learnt with NumPy
    model = with_records(run, model)
    targets = model.targets_named(as_list(target) or model.targets)
    both = spelt("--where", where)
    given = TableInput(new, id, join, sheet, both + spelt("--new-where", new_where), encoding)
    with run_folder(out, overwrite) as folder:
        read = ModelInput.read(model, given, config_dir)
        table, outliers = read.table, config["outliers"]
        if old is None:
            table, lab = _lab_values(table, model, targets, outliers, asked=bool(target))
            targets, moving = list(lab), _parts_for(model, list(lab))
            table = _screened(table, moving.values(), outliers, paired=False)
            standards, again = {number: assayed(part, table, lab) for number, part in moving.items()}, {}
        else:
            old_given = replace(given, table=old, where=both + spelt("--old-where", old_where))
            old_table = ModelInput.read(model, old_given, config_dir).table
            standards = _pairs(_parts_for(model, targets), table, old_table, outliers)
            again = _refits(run, model, training, method, table)
        parts, outcomes = [], []
        for number, known in standards.items():
            part = model.parts[number]
            wanted = [name for name in part.model.task.targets if name in targets]
            moved, found = transferred(part, known, wanted, again.get(number), method)
            parts += moved
            outcomes += found
        outcomes.sort(key=lambda outcome: targets.index(outcome.target))
        result = Transfer(
            Predictor(parts, targets, read.method or model.scan_method),
            outcomes,
            old is not None,
            method is not None,
            table.notes,
        )
        if folder:
            result.write(folder)
            flags = {"run": run if isinstance(run, str | Path) else None, "target": target, "method": method}
            flags |= given.flags | {"old_where": spelt("--old-where", old_where) or None}
            folder.record("transfer", config, flags, [*given.sources, old, training])
    return result


def _check_flags(
    run: Any, out: Any, old: Any, method: str | None, training: Any, join: Any, old_where: Any
) -> None:
    if method is not None:
        one_of("--method", method, dict.fromkeys(PAIRED + ASSAYED))
        if old is None and method not in ASSAYED:
            raise InputError(f"--method {method} needs the same samples on both instruments. Add --old.")
        if old is not None and method not in PAIRED:
            raise InputError(f"--method {method} works from lab values. Leave out --old.")
    if training is not None and (old is None or method not in (None, "refit")):
        raise InputError("--training is for a refit, which needs --old and no other --method. Leave it out.")
    if old is not None and join is not None:
        raise InputError("--join adds lab values, which a transfer with --old does not use. Leave one out.")
    if old is None and old_where:
        raise InputError("--old-where is for the table of --old. Add that, or leave it out.")
    source = run if isinstance(run, str | Path) else getattr(run, "folder", None)
    if source and out and Path(source).resolve().is_relative_to(destination(out)):
        raise InputError(f"--out {out} holds the model that is to be moved. Choose another --out.")


def _parts_for(model: Predictor, targets: list[str]) -> dict[int, TaskModel]:
    return {
        number: part for number, part in enumerate(model.parts) if {*part.model.task.targets} & {*targets}
    }


def _pairs(parts: dict[int, TaskModel], new: Table, old: Table, outliers: Outliers) -> dict[int, Standards]:
    """Each part's standards. The notes on both tables gather in ``new``."""
    new.notes.extend(old.notes)
    new, old = matched_by_id(new, replace(old, notes=new.notes))
    new = _screened(new, parts.values(), outliers, paired=True)
    old = _screened(old, parts.values(), outliers, paired=False)
    trusted = action_for(new, outliers, SPECTRA) == "keep"
    return {number: paired(part, new, old, trusted) for number, part in parts.items()}


def _lab_values(
    table: Table, model: Predictor, targets: list[str], outliers: Outliers, asked: bool
) -> tuple[Table, pd.DataFrame]:
    """The screened table, and its values of those ``targets`` that lab values can move."""
    classes = {part.model.task.targets[0] for part in model.parts if part.model.task.classes}
    usable = [
        name
        for name in targets
        if name not in classes and table.find(name) and table.cells(name).notna().any()
    ]
    reasons = [
        f"{name!r} has classes, which need the same samples on both instruments"
        if name in classes
        else f"{table.source} has no values for {name!r}"
        for name in targets
        if name not in usable
    ]
    if reasons and (asked or not usable):
        raise InputError(
            f"There is nothing to correct the model by: {'; '.join(reasons)}. The model predicts "
            f"{some(model.targets)}, and the table has {some(table.facts) or 'only bands'}. "
            "Add the old instrument's scans of these samples with --old, or their lab values with --join."
        )
    if reasons:
        table.note(f"The new model predicts only {some(usable)}: {'; '.join(reasons)}.")
    table = screen_values(table, usable, outliers)
    return table, pd.DataFrame({name: table.numbers(name) for name in usable})


def _screened(table: Table, parts: Iterable[TaskModel], outliers: Outliers, paired: bool) -> Table:
    """The table after ``outliers``, which looks only at the bands that are read."""
    if not len(table.bands):
        table.require_spectra()
    in_use = np.zeros(len(table.bands), bool)
    for part in parts:
        in_use[Regridding.of(part.input_check, table, paired).columns] = True
    return screen_spectra(table, outliers, in_use=in_use)


def _refits(
    run: Any, model: Predictor, training: Source | None, method: str | None, table: Table
) -> dict[int, Refit]:
    """By part. Without the training rows the other methods go on, unless the user asked for a refit."""
    if method not in (None, "refit"):
        return {}
    try:
        if any(isinstance(part.model, Corrected) for part in model.parts):
            raise InputError(
                "The model was itself transferred. To refit, start from the run that train wrote."
            )
        if not isinstance(run, Run):
            trainer, study = read_training_rows(run, model, training)
        elif training is None:
            trainer = TrainerSettings.of(run.config["trainer"])
            study = run.study
        else:
            raise InputError("The run holds its training rows. Leave out training=.")
        trainer = replace(trainer, accelerator="auto")
        return {
            number: Refit(FitSettings(ModelSpec.of(part.settings), trainer), training_samples(study, part))
            for number, part in enumerate(model.parts)
        }
    except InputError as error:
        if method or training is not None:
            raise
        table.note(f"A refit was not tried. {error}")
        return {}
