"""``hsinet transfer``: correct a saved model so that it works with another instrument."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.standards import (
    standards_from_lab,
    standards_from_pairs,
    training_samples,
)
from hsinet.calibration.transfer import TargetOutcome, transfer_task
from hsinet.calibration.transfer_methods import LAB_METHODS, PAIRED_METHODS, Refit
from hsinet.commands import get_model
from hsinet.commands.train import Run, coefficients_table
from hsinet.commands.validate import ModelInput, refuse_checkpoint
from hsinet.config import as_list
from hsinet.config.compose import compose_settings
from hsinet.errors import InputError, check_choice
from hsinet.formats.atomic import resolve_output_path
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions, normalise_conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.inference.corrected import CorrectedModel
from hsinet.inference.predictor import Predictor
from hsinet.inference.saving import serialise_predictor
from hsinet.inference.spec import ModelSpec
from hsinet.report.page import HasPage, Page
from hsinet.report.transfer import expected_scores, methods_table, transfer_answer, transfer_page
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.runs.training_rows import add_training_records, read_training_rows
from hsinet.training.settings import FitSettings, TrainerSettings


@dataclass(eq=False, repr=False)
class Transfer(HasPage):
    """The result of :func:`hsinet.transfer`. It can be given to ``predict`` and ``validate`` as a run.

    Attributes:
        model: The model for the new instrument.
        outcomes: For each target, the chosen correction and every method's cross-validated predictions.
        paired: Whether the reference values are the old instrument's predictions, and not lab values.
        forced: Whether the user named the method.
        notes: Messages about how the tables were read, and about standards that were left out.
    """

    model: Predictor
    outcomes: Sequence[TargetOutcome]
    paired: bool
    forced: bool
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.answer())

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of ``metrics.json``.

        For each target: the chosen method, each method's cross-validated RMSE, the scores to expect on the new
        instrument, and the standards that seem to be wrong.
        """
        return {
            "reference": "old instrument" if self.paired else "lab",
            "targets": {
                outcome.target: {
                    "method": outcome.method,
                    "standards": outcome.standards,
                    "rmse": {method: outcome.error(method) for method in outcome.left_out},
                    "expected": expected_scores(outcome, self.paired),
                    "suspects": outcome.suspects,
                }
                for outcome in self.outcomes
            },
        }

    @property
    def standards(self) -> pd.DataFrame:
        """A row per target and standard scan, with its ``reference``, ``uncorrected`` and ``corrected`` values.

        The *standards* are the samples from which the correction was learnt. The reference is the lab value, or the old
        instrument's prediction. The corrected values are cross-validated.
        """
        frames = []
        for outcome in self.outcomes:
            predictions = {
                "reference": outcome.reference,
                "uncorrected": outcome.left_out["none"],
                "corrected": outcome.left_out[outcome.method],
            }
            columns = {
                name: np.array(outcome.classes)[values.argmax(1)] if outcome.classes else values[:, 0]
                for name, values in predictions.items()
            }
            frames.append(pd.DataFrame({"id": outcome.names, "target": outcome.target, **columns}))
        return pd.concat(frames, ignore_index=True)

    def answer(self) -> list[str]:
        """Return the report's conclusions as paragraphs: each target's correction, and whether it is good enough."""
        return transfer_answer(self.outcomes, self.paired, self.forced)

    def summary(self) -> pd.DataFrame:
        """Return a table of each correction's cross-validated error on the samples that were used for transfer."""
        return methods_table(self.outcomes)

    def page(self) -> Page:
        """Build the page that ``report.html`` shows."""
        return transfer_page(self.outcomes, self.paired, self.forced, self.notes)

    def write(self, folder: RunFolder) -> None:
        """Write the tables, the scores, the new model and the report into the run folder."""
        folder.write_tables({"standards": self.standards} | coefficients_table(self.model))
        folder.write_json("metrics.json", self.metrics)
        serialise_predictor(self.model).write(folder.path / "model")
        self.page().write(folder.path / "report.html")


@repeatable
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
    """Make a model for another instrument from *standards*: a few samples that were scanned on that instrument.

    Each possible correction is cross-validated on the standards, and the best one is used.

    Args:
        run: A run folder, the result of ``train`` or a similar command, or a loaded model.
        new: The standards' spectra from the new instrument: a table, or a folder of scans that are read as in training.
            Without ``old``, the standards need lab values.
        old: The same samples' spectra from the instrument that the model was trained on. They are matched by id.
        target: The targets to transfer, by default all.
        method: The correction to use, in place of the best one. With ``old`` it is ``none``, ``offset``, ``pds`` or
            ``refit``. Without ``old`` it is ``none``, ``bias`` or ``slope``.
        training: The table that the model was trained on. It is needed for ``refit`` if the run cannot find it.
        id, sheet, where, encoding: How both tables are read, as for :func:`hsinet.train`.
        join: One or more lab sheets for ``new``.
        new_where, old_where: Conditions like those of ``where``, for one table only.
        overrides: ``["outliers=drop"]`` or ``["outliers=keep"]``, for data errors in the tables.
        config_dir: A folder of your own Hydra configs, if the model is your own.
        out: The new run folder to write. With None, nothing is written.
        overwrite: Whether a finished run at ``out`` may be replaced.

    Returns:
        The transfer. ``.model`` is the model for the new instrument, and ``.metrics`` has each method's error.

    Example:
        >>> import hsinet
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20, tissues=()).table
        >>> run = hsinet.train(table, "lignin", group="family", overrides=["model=pls"])
        >>> transfer(run, table.assign(lignin=table["lignin"] + 5)).metrics["targets"]["lignin"]["method"]
        'bias'
    """
    config = compose_settings("transfer", overrides)
    _check_flags(run, out, old, method, training, join, old_where)
    model = get_model(run, config_dir)
    if not isinstance(model, Predictor):
        raise InputError(
            "A run of select ranks families, and cannot be transferred. Run select on the new instrument's scans, "
            "or transfer a run of train."
        )
    refuse_checkpoint(model)
    if any(part.model.device.type != "cpu" for part in model.parts):
        model = model.to("cpu")  # a copy; the corrections are learnt with NumPy
    model = add_training_records(run, model)
    targets = model.resolve_targets(as_list(target) or model.targets)
    shared_where = normalise_conditions("--where", where)
    given = TableInput(
        new, id, join, sheet, shared_where + normalise_conditions("--new-where", new_where), encoding
    )
    with run_folder(out, overwrite) as folder:
        read = ModelInput.read(model, given, config_dir)
        table = read.table
        refits = {}
        if old is None:
            standards, targets = standards_from_lab(
                model, targets, table, config["outliers"], asked=bool(target)
            )
        else:
            old_given = replace(
                given, table=old, where=shared_where + normalise_conditions("--old-where", old_where)
            )
            old_table = ModelInput.read(model, old_given, config_dir).table
            standards = standards_from_pairs(model, targets, table, old_table, config["outliers"])
            refits = _prepare_refits(run, model, training, method, table)
        parts = []
        outcomes = []
        for number, task_standards in standards.items():
            part = model.parts[number]
            task_targets = [name for name in part.model.task.targets if name in targets]
            new_parts, task_outcomes = transfer_task(
                part, task_standards, task_targets, refits.get(number), method
            )
            parts += new_parts
            outcomes += task_outcomes
        outcomes.sort(key=lambda outcome: targets.index(outcome.target))
        result = Transfer(
            model=Predictor(parts, targets, read.method or model.scan_method),
            outcomes=outcomes,
            paired=old is not None,
            forced=method is not None,
            notes=table.notes,
        )
        if folder:
            result.write(folder)
            flags = {"run": run if isinstance(run, str | Path) else None, "target": target, "method": method}
            flags |= given.flags | {"old_where": normalise_conditions("--old-where", old_where) or None}
            folder.record("transfer", config, flags, [*given.sources, old, training])
    return result


def _check_flags(
    run: Any, out: Any, old: Any, method: str | None, training: Any, join: Any, old_where: Any
) -> None:
    """Raise InputError if flags of ``transfer`` contradict each other, or if ``out`` contains the model itself.

    ``old`` is the standards' table from the old instrument, ``training`` the model's table, and ``join`` lab sheets.
    """
    if method is not None:
        check_choice("--method", method, dict.fromkeys(PAIRED_METHODS + LAB_METHODS))
        if old is None and method not in LAB_METHODS:
            raise InputError(f"--method {method} needs the same samples on both instruments. Add --old.")
        if old is not None and method not in PAIRED_METHODS:
            raise InputError(f"--method {method} works from lab values. Leave out --old.")
    if training is not None and (old is None or method not in (None, "refit")):
        raise InputError(
            "--training is for a refit (training the model again), which needs --old and no other --method. "
            "Leave out --training."
        )
    if old is not None and join is not None:
        raise InputError(
            "--join adds lab values, which a transfer with --old does not use. Leave out --join or --old."
        )
    if old is None and old_where:
        raise InputError("--old-where is for the table of --old. Add --old TABLE, or leave out --old-where.")
    source = run if isinstance(run, str | Path) else getattr(run, "folder", None)
    if source and out and Path(source).resolve().is_relative_to(resolve_output_path(out)):
        raise InputError(f"--out {out} contains the model that is to be transferred. Choose another --out.")


def _prepare_refits(
    run: Any, model: Predictor, training: Source | None, method: str | None, table: Table
) -> dict[int, Refit]:
    """Return the settings and training data for the ``refit`` method, by position in ``model.parts``.

    A *refit* trains the model again, so that it ignores what differs between the instruments. Each of ``model.parts``
    predicts some of the targets. If the training rows cannot be found, the result is empty and ``table`` gets a note,
    so that the other methods are still tried. If the user asked for a refit, by ``method`` or by ``training``,
    InputError is raised instead.
    """
    if method not in (None, "refit"):
        return {}
    try:
        if any(isinstance(part.model, CorrectedModel) for part in model.parts):
            raise InputError(
                "The model was itself transferred. To refit, start from the run that train wrote."
            )
        if not isinstance(run, Run):
            trainer, study = read_training_rows(run, model, training)
        elif training is None:
            trainer = TrainerSettings.from_config(run.config["trainer"])
            study = run.study
        else:
            raise InputError("The run already contains its training rows. Leave out the argument training=.")
        trainer = replace(trainer, accelerator="auto")
        return {
            number: Refit(
                FitSettings(ModelSpec.from_config(part.settings), trainer), training_samples(study, part)
            )
            for number, part in enumerate(model.parts)
        }
    except InputError as error:
        if method or training is not None:
            raise
        table.note(f"A refit was not tried. {error}")
        return {}
