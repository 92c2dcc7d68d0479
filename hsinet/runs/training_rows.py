"""Recover from a run folder the rows that its model was trained on, so that the model can be refitted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from hsinet.datamodules.table import TableDataModule
from hsinet.errors import InputError
from hsinet.evaluation.splits import Splitter
from hsinet.evaluation.study import Study
from hsinet.formats.atomic import checksum
from hsinet.formats.bands import Bands
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.read import Source, TableInput, read_table
from hsinet.inference.predictor import Predictor
from hsinet.inference.training_record import TrainingRecord, assay_digests
from hsinet.runs.call import TRAINING_ROWS_ERROR, possible_input_paths, record_finding
from hsinet.runs.replacing import PROVENANCE, read_provenance
from hsinet.training.settings import TrainerSettings


def read_training_rows(run: Any, model: Predictor, training: Source | None) -> tuple[TrainerSettings, Study]:
    """Return the trainer's settings and the study (the training rows) of a run folder.

    The rows come from the table ``training`` if it is given, or else from the run's recorded files, which must be
    unchanged. Either way they must have the lab values that the model was trained on. Whether the rows could be read
    is recorded for ``hsinet rerun``.
    """
    try:
        trainer_and_study = _read_training_rows(run, model, training)
    except InputError as error:
        record_finding(TRAINING_ROWS_ERROR, str(error))
        raise
    record_finding(TRAINING_ROWS_ERROR, "")
    return trainer_and_study


def _read_training_rows(run: Any, model: Predictor, training: Source | None) -> tuple[TrainerSettings, Study]:
    """Read a run's training table again, with the flags and settings that its run folder records."""
    folder = _find_run_folder(run)
    if folder is None or not (folder / PROVENANCE).is_file():
        raise InputError(
            "A refit needs the whole run folder, but only the model was given. Name the run folder."
        )
    with _explain_errors_in(folder / PROVENANCE):
        provenance = read_provenance(folder)
        if provenance is None or "group" not in provenance["flags"]:
            raise ValueError("a section is missing, or is of another type")
    inputs = list(provenance.get("inputs", {}).items())
    if training is None and not inputs:
        raise InputError("The run names no training file. Give the training table with --training.")
    table: Source
    if training is None:
        table, *sheets = (_find_unchanged_input(name, digest, folder, provenance) for name, digest in inputs)
    else:  # the run's lab sheets are joined below, only if the given table lacks the lab values
        table = training
        sheets = []
    flags = provenance["flags"]
    trainer, arguments = _read_config(folder / "config.yaml")
    reading = {name: flags.get(name) for name in ("id", "sheet", "where", "encoding")}
    try:
        if training is not None and inputs[1:]:
            given = read_table(training, sheet=reading["sheet"])
            if not all(map(given.find, model.targets)):
                sheets = [
                    _find_unchanged_input(name, digest, folder, provenance) for name, digest in inputs[1:]
                ]
        data = TableDataModule(
            TableInput(table, join=sheets or None, **reading),
            target=list(model.targets),
            group=flags["group"] or ("none" if provenance["format_version"] == 1 else None),
            fold=flags.get("fold"),
            test=flags.get("test"),
            bands_in_use=lambda bands: _bands_in_use(model, bands),
            **arguments,
        )
        data.setup()
    except (AttributeError, InputError, LookupError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"The training table cannot be read as config.yaml and {PROVENANCE} in {run} describe it: {error}"
        ) from error
    _check_lab_values(data.study, folder)
    return trainer, data.study


def add_training_records(run: Any, model: Predictor) -> Predictor:
    """Return the model with a training record in each part: fingerprints by which training rows are recognised.

    A model of hsinet 0.1 has no such record. It gets a partial one, made of hashes of the ids and lab values in its
    run's ``predictions.csv``.
    """
    if all(part.record for part in model.parts):
        return model
    assays = [assay_digests("", None, np.empty(0))]
    numeric = [
        name for part in model.parts if not part.model.task.classes for name in part.model.task.targets
    ]
    folder = _find_run_folder(run)
    if folder and (folder / "predictions.csv").is_file():
        for target, rows in _read_scored_rows(folder, numeric).items():
            assays.append(assay_digests(target, rows.ids, rows.numbers("observed")))
    record = TrainingRecord.from_assays(np.concatenate(assays))
    return replace(model, parts=[replace(part, record=part.record or record) for part in model.parts])


def _find_run_folder(run: Any) -> Path | None:
    """Return the run folder, given its path or that of its ``model`` folder. None if ``run`` is not a path."""
    if not isinstance(run, str | Path):
        return None
    folder = Path(run).resolve()
    return folder.parent if folder.name == "model" and (folder / "model.json").is_file() else folder


@contextmanager
def _explain_errors_in(file: Path) -> Iterator[None]:
    """Turn any error while reading a run's ``file``, which the user may have edited, into an InputError."""
    try:
        yield
    except (AttributeError, InputError, LookupError, OSError, TypeError, ValueError, yaml.YAMLError) as error:
        cause = (
            f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split()).rstrip(".")
        )
        raise InputError(
            f"{file} is not as the run wrote it ({cause}). Put the original back, or train again."
        ) from error


def _read_scored_rows(folder: Path, targets: list[str]) -> dict[str, Table]:
    """Read the rows of each numeric target from the run's ``predictions.csv``, even if a spreadsheet resaved it."""
    with _explain_errors_in(folder / "predictions.csv"):
        table = replace(read_table(folder / "predictions.csv", id="id"), screened=True)
        names = table.cells("target").map(as_text)
        found = {target: table.take((names == as_text(target)).to_numpy()) for target in targets}
        for target, rows in found.items():
            if np.isnan(rows.numbers("observed")).all():
                raise ValueError(f"it has no observed values of {target!r}")
    return found


def _read_config(file: Path) -> tuple[TrainerSettings, dict[str, Any]]:
    """Read the trainer's settings and the data module's arguments from a run's ``config.yaml``.

    Only plain values are taken, since a run's files must never choose the code to run.
    """
    with _explain_errors_in(file):
        config = yaml.safe_load(file.read_bytes())
        for section in ("trainer", "split", "data"):
            if not (isinstance(config, dict) and isinstance(config.get(section), dict)):
                raise ValueError(f"it has no section {section!r}")
        arguments = {
            "splitter": Splitter(folds=2, inner_folds=config["split"]["inner_folds"]),
            "task": config["task"],
            "own_tissue": config["data"].get("own_tissue", True),
            "tissues": config["data"].get("tissues"),
            "outliers": config.get("outliers", "keep"),
        }
        return TrainerSettings.from_config(config["trainer"]), arguments


def _find_unchanged_input(name: str, digest: str, folder: Path, provenance: dict[str, Any]) -> Path:
    """Return the path of the run's input file ``name``. Raise InputError unless it still has checksum ``digest``."""
    with _explain_errors_in(folder / PROVENANCE):
        places = [
            place
            for place in possible_input_paths(name, folder, provenance.get("call", {}))
            if place.is_file()
        ]
    for place in places:
        if checksum(place) == digest:
            return place
    fault = "has changed since" if places else "is no longer there"
    raise InputError(
        f"The model was trained on {name}, which {fault}. Give the original table with --training."
    )


def _bands_in_use(model: Predictor, bands: Bands) -> np.ndarray:
    """Return a mask (bands,) of the bands that any part of the model reads."""
    checks = [part.input_check for part in model.parts]
    return np.isin(bands.headers, [header for check in checks for header in check.bands[check.used].headers])


def _check_lab_values(study: Study, folder: Path) -> None:
    """Raise InputError unless every observed value in the run's ``predictions.csv`` occurs in the study."""
    numeric = [samples for samples in study.tasks if not samples.task.classes]
    scored = _read_scored_rows(folder, [target for samples in numeric for target in samples.task.targets])
    for samples in numeric:
        for target, values in zip(samples.task.targets, samples.y.T, strict=True):
            recorded = scored[target].numbers("observed")
            present = np.sort(values[~np.isnan(values)])
            nearest = present[np.searchsorted((present[1:] + present[:-1]) / 2, recorded)]
            if not np.allclose(nearest, recorded, rtol=1e-5):
                raise InputError(
                    f"{study.table.source} does not hold the {target!r} that the model was trained on, which "
                    f"{folder / 'predictions.csv'} lists. Restore the file that was changed."
                )
