"""What a run folder says about the rows that its model learnt from, so that it can be refitted."""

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
from hsinet.runs.call import TRAINING_ROWS_ERROR, input_places, record_finding
from hsinet.runs.replacing import PROVENANCE, read_provenance
from hsinet.training.settings import TrainerSettings


def read_training_rows(run: Any, model: Predictor, training: Source | None) -> tuple[TrainerSettings, Study]:
    """The trainer's settings and the study of a run folder.

    The rows are those of ``training``, or else of the files that the run records, if their checksums still hold.
    Either way they must have the lab values that the model learnt from.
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
    folder = _folder_of(run)
    if folder is None or not (folder / PROVENANCE).is_file():
        raise InputError("A refit needs the whole run folder, and this is the model alone.")
    with _reading(folder / PROVENANCE):
        provenance = read_provenance(folder)
        if provenance is None or "group" not in provenance["flags"]:
            raise ValueError("a section is missing, or is of another type")
    inputs = list(provenance.get("inputs", {}).items())
    if training is None and not inputs:
        raise InputError("The run names no training file. Give the training table with --training.")
    table: Source
    if training is None:
        table, *sheets = (_unchanged_input(name, digest, folder, provenance) for name, digest in inputs)
    else:  # its lab sheets are needed only if it lacks the lab values
        table = training
        sheets = []
    flags = provenance["flags"]
    trainer, arguments = _settings(folder / "config.yaml")
    reading = {name: flags.get(name) for name in ("id", "sheet", "where", "encoding")}
    try:
        if training is not None and inputs[1:]:
            given = read_table(training, sheet=reading["sheet"])
            if not all(map(given.find, model.targets)):
                sheets = [_unchanged_input(name, digest, folder, provenance) for name, digest in inputs[1:]]
        data = TableDataModule(
            TableInput(table, join=sheets or None, **reading),
            target=list(model.targets),
            group=flags["group"] or ("none" if provenance["format_version"] == 1 else None),
            fold=flags.get("fold"),
            test=flags.get("test"),
            bands_in_use=lambda bands: _in_use(model, bands),
            **arguments,
        )
        data.setup()
    except (AttributeError, InputError, LookupError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"The training table cannot be read as config.yaml and {PROVENANCE} in {run} describe it: {error}"
        ) from error
    _check_lab_values(data.study, folder)
    return trainer, data.study


def with_records(run: Any, model: Predictor) -> Predictor:
    """The model with a record of its training rows in each part.

    A model of 0.1 has none. It gets a partial one, of the ids and lab values in its run's ``predictions.csv``.
    """
    if all(part.record for part in model.parts):
        return model
    assays = [assay_digests("", None, np.empty(0))]
    numeric = [
        name for part in model.parts if not part.model.task.classes for name in part.model.task.targets
    ]
    if (folder := _folder_of(run)) and (folder / "predictions.csv").is_file():
        for target, rows in _scored_rows(folder, numeric).items():
            assays.append(assay_digests(target, rows.ids, rows.numbers("observed")))
    record = TrainingRecord.of_assays(np.concatenate(assays))
    return replace(model, parts=[replace(part, record=part.record or record) for part in model.parts])


def _folder_of(run: Any) -> Path | None:
    """The run folder, if ``run`` names it or the model's folder in it."""
    if not isinstance(run, str | Path):
        return None
    folder = Path(run).resolve()
    return folder.parent if folder.name == "model" and (folder / "model.json").is_file() else folder


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turns any fault in a run's file, which the user may have edited, into a message that names the file."""
    try:
        yield
    except (AttributeError, InputError, LookupError, OSError, TypeError, ValueError, yaml.YAMLError) as error:
        cause = (
            f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split()).rstrip(".")
        )
        raise InputError(
            f"{file} is not as the run wrote it ({cause}). Put the original back, or train again."
        ) from error


def _scored_rows(folder: Path, targets: list[str]) -> dict[str, Table]:
    """By numeric target, its rows in the run's ``predictions.csv``, however a spreadsheet has saved that."""
    with _reading(folder / "predictions.csv"):
        table = replace(read_table(folder / "predictions.csv", id="id"), screened=True)
        names = table.cells("target").map(as_text)
        found = {target: table.take((names == as_text(target)).to_numpy()) for target in targets}
        for target, rows in found.items():
            if np.isnan(rows.numbers("observed")).all():
                raise ValueError(f"it has no observed values of {target!r}")
    return found


def _settings(file: Path) -> tuple[TrainerSettings, dict[str, Any]]:
    """From a run's ``config.yaml``, its trainer and the arguments of its data module.

    Plain values alone are taken: a run's files must not name the code to run.
    """
    with _reading(file):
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
        return TrainerSettings.of(config["trainer"]), arguments


def _unchanged_input(name: str, digest: str, folder: Path, provenance: dict[str, Any]) -> Path:
    """An input file of the run in ``folder``, as it was then."""
    with _reading(folder / PROVENANCE):
        places = [
            place for place in input_places(name, folder, provenance.get("call", {})) if place.is_file()
        ]
    for place in places:
        if checksum(place) == digest:
            return place
    fault = "has changed since" if places else "is no longer there"
    raise InputError(
        f"The model was trained on {name}, which {fault}. Give the table as it was with --training."
    )


def _in_use(model: Predictor, bands: Bands) -> np.ndarray:
    checks = [part.input_check for part in model.parts]
    return np.isin(bands.headers, [header for check in checks for header in check.bands[check.used].headers])


def _check_lab_values(study: Study, folder: Path) -> None:
    """Each number that the run was scored against must be among the rows' values."""
    numeric = [samples for samples in study.tasks if not samples.task.classes]
    scored = _scored_rows(folder, [target for samples in numeric for target in samples.task.targets])
    for samples in numeric:
        for target, values in zip(samples.task.targets, samples.y.T, strict=True):
            then = scored[target].numbers("observed")
            now = np.sort(values[~np.isnan(values)])
            nearest = now[np.searchsorted((now[1:] + now[:-1]) / 2, then)]
            if not np.allclose(nearest, then, rtol=1e-5):
                raise InputError(
                    f"{study.table.source} does not hold the {target!r} that the model was trained on, which "
                    f"{folder / 'predictions.csv'} lists. Put back whichever was changed."
                )
