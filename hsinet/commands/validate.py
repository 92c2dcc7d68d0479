"""``hsinet validate``: check a saved model against new lab values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.external import ENOUGH_SAMPLES, check
from hsinet.commands.loading import load
from hsinet.commands.reading.model_inputs import ModelInput
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.results.validation import Validation
from hsinet.commands.settings.compose import settings
from hsinet.data.columns import grouping_columns, guessed_groups, target_values
from hsinet.data.errors import Outliers, screen_spectra, screen_values
from hsinet.data.samples import (
    Rows,
    group_names,
    linked_groups,
    lowest,
    note_repeats,
    shared_by_scans,
    shown_names,
)
from hsinet.errors import InputError, number, some
from hsinet.extraction.method import note_other_region
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.models.inference.predictor import Predictor, TaskModel
from hsinet.models.inference.training_record import assay_digests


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
    model = load(run, config_dir) if isinstance(run, str | Path) else getattr(run, "model", run)
    if not isinstance(model, Predictor):
        raise InputError(
            "validate takes a model of single spectra, as train writes. A run of select ranks families."
        )
    if out is not None and Path(out, "model", "model.json").is_file():
        raise InputError(
            f"--out {out} holds a saved model, which a check never replaces. Choose another --out."
        )
    given = TableInput(table, id, join, sheet, where, encoding)
    with run_folder(out, overwrite) as folder:
        read = ModelInput.read(model, given, config_dir)
        note_other_region(model.scan_method, read.method, new := read.table)
        targets = _targets(model, new, [target] if isinstance(target, str) else list(target or ()))
        parts = [
            (part, [name for name in part.model.task.targets if name in targets]) for part in model.parts
        ]
        parts = [(part, names) for part, names in parts if names]
        if level is not None and all(part.model.task.classes for part, _ in parts):
            raise InputError("--level is for intervals, and this model predicts classes. Leave it out.")
        level = number("--level", 0.9 if level is None else level, least=0.5, below=1)
        new = _screened(new, parts, config["outliers"])
        names, groups = _groups(new, group, targets)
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


def _targets(model: Predictor, table: Table, asked: list[str]) -> list[str]:
    """The targets to check, as the model spells them."""
    if asked:
        return model.targets_named(asked)
    present = [name for name in model.targets if table.find(name) and table.cells(name).notna().any()]
    if not present:
        raise InputError(
            f"{table.source} has no lab values for {some(model.targets)}, which the model predicts. Its columns "
            f"are {some(table.facts)}. Name them as in the training table, or add the lab's sheet with --join."
        )
    if absent := [name for name in model.targets if name not in present]:
        table.note(
            f"{table.source} has no lab values for {some(absent)}, so the model is not checked for that."
        )
    return present


def _screened(table: Table, parts: list[tuple[TaskModel, list[str]]], outliers: Outliers) -> Table:
    """The table with the setting ``outliers`` applied to the values and bands that the model meets."""
    if not len(table.bands):
        table.require_spectra()
    in_use = np.zeros(len(table.bands), bool)
    for part, _ in parts:
        in_use[part.input_check.matching(table.bands, table.source).nonzero()[0]] = True
    traits = [name for part, names in parts if not part.model.task.classes for name in names]
    table = screen_values(table, traits, outliers)
    assayed = np.any([table.cells(name).notna() for _, names in parts for name in names], 0)
    return screen_spectra(table, outliers, assayed, in_use)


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


def _groups(table: Table, group: str | None, targets: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's independent unit, as a name and as a code. A sample without a group is one by itself."""
    labels = None
    if group is None:
        for name in grouping_columns(table):
            if name not in map(table.column, targets) and table.facts[name].nunique() >= ENOUGH_SAMPLES:
                table.note(
                    f"The tests allow for rows of one {name!r} being alike. --group none turns that off."
                )
                labels = guessed_groups(table, name)
                break
    elif group.casefold() != "none":
        labels = group_names(table, table.column(group))
    samples = Rows.of(table, [target_values(table, name) for name in targets]).samples(labels)
    note_repeats(table, samples)
    if labels is None:
        return shown_names(table, samples), samples
    labels = shared_by_scans(labels, samples)
    codes = pd.factorize(labels)[0]
    codes = linked_groups(np.where(codes < 0, len(codes) + samples, codes), samples)
    return labels, pd.factorize(lowest(codes, samples))[0]
