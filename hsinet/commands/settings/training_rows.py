"""The rows that a saved model learnt from, found again so that it can be refitted."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from hsinet.building import Config
from hsinet.calibration.transfer.methods import Refit
from hsinet.commands.results.run import Run
from hsinet.commands.results.run_files import read_provenance
from hsinet.datamodules.table import TableDataModule
from hsinet.errors import InputError
from hsinet.evaluation.splits import Splitter
from hsinet.formats.atomic import checksum
from hsinet.formats.bands import Bands
from hsinet.formats.tables.read import Source, read_table
from hsinet.formats.tables.table_input import TableInput
from hsinet.models.data.samples import Samples
from hsinet.models.data.study import Study
from hsinet.models.inference.corrected import Corrected
from hsinet.models.inference.predictor import Predictor, TaskModel
from hsinet.models.spec import ModelSpec
from hsinet.training.settings import FitSettings, TrainerSettings


def refits(run: Any, model: Predictor, training: Source | None) -> list[Refit]:
    """What a refit needs, for each of the model's parts. An ``InputError`` says why there can be none.

    The rows are those of ``training``, or else of the files that the run records, if their checksums still hold.
    Either way they must be the very spectra and lab values that the model learnt from.
    """
    if any(isinstance(part.model, Corrected) for part in model.parts):
        raise InputError("The model was itself transferred. To refit, start from the run that train wrote.")
    if isinstance(run, Run):
        if training is not None:
            raise InputError("The run holds its training rows. Leave out training=.")
        config, study = run.config, run.study
    else:
        config, study = _recorded(run, model, training)
    trainer = TrainerSettings.of({**config["trainer"], "accelerator": "auto"})
    return [
        Refit(FitSettings(ModelSpec.of(part.settings), trainer), _samples(study, part))
        for part in model.parts
    ]


def _recorded(run: Any, model: Predictor, training: Source | None) -> tuple[Config, Study]:
    folder = Path(run).resolve() if isinstance(run, str | Path) else None
    if folder and (folder / "model.json").is_file() and folder.name == "model":
        folder = folder.parent
    if folder is None or (provenance := read_provenance(folder)) is None:
        raise InputError("A refit needs the whole run folder, and this is the model alone.")
    inputs = list(provenance.get("inputs", {}).items())
    if training is None and not inputs:
        raise InputError("The run names no training file. Give the training table with --training.")
    table: Source
    if training is None:
        table, *sheets = (_found(name, digest, folder) for name, digest in inputs)
    else:  # its lab sheets are needed only if it lacks the lab values
        table, sheets = training, []
    try:
        config, flags = yaml.safe_load((folder / "config.yaml").read_bytes()), provenance["flags"]
        reading = {name: flags.get(name) for name in ("id", "sheet", "where", "encoding")}
        if training is not None and inputs[1:]:
            given = read_table(training, sheet=reading["sheet"])
            if not all(map(given.find, model.targets)):
                sheets = [_found(name, digest, folder) for name, digest in inputs[1:]]
        # Plain values alone are taken from the run's files: they must not name the code to run.
        data = TableDataModule(
            TableInput(table, join=sheets or None, **reading),
            target=list(model.targets),
            group=flags.get("group") or ("none" if provenance["format_version"] == 1 else None),
            fold=flags.get("fold"),
            test=flags.get("test"),
            splitter=Splitter(folds=2, inner_folds=config["split"]["inner_folds"]),
            task=config["task"],
            own_tissue=config["data"].get("own_tissue", True),
            tissues=config["data"].get("tissues"),
            outliers=config.get("outliers", "keep"),
            bands_in_use=lambda bands: _in_use(model, bands),
        )
        data.setup()
        _check_lab_values(data.study, folder / "predictions.csv")
    except (KeyError, OSError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"The record of the training in {run} cannot be read ({error}).") from error
    return config, data.study


def _found(name: str, digest: str, folder: Path) -> Path:
    """A recorded input, whose path may be relative to any folder above the run."""
    places = [place for root in (Path(), *folder.parents) if (place := root / name).is_file()]
    for place in dict.fromkeys(places):
        if checksum(place) == digest:
            return place
    fault = "has changed since" if places else "is no longer there"
    raise InputError(
        f"The model was trained on {name}, which {fault}. Give the table as it was with --training."
    )


def _in_use(model: Predictor, bands: Bands) -> np.ndarray:
    checks = [part.input_check for part in model.parts]
    return np.isin(bands.headers, [header for check in checks for header in check.bands[check.used].headers])


def _samples(study: Study, part: TaskModel) -> Samples:
    task, check = part.model.task, part.input_check
    for samples in study.tasks:
        found = samples.task
        if (found.targets, found.classes, found.bands.headers) == (
            task.targets,
            task.classes,
            task.bands.headers,
        ):
            std = samples.x[samples.known][:, check.used].std(0)
            varying = std > 0.02 * std.mean()  # the domain keeps the others' SDs above a floor
            if np.allclose(std[varying], check.domain.std[varying], rtol=1e-5, atol=0):
                return samples
    raise InputError(f"{study.table.source} does not hold the spectra that the model was trained on.")


def _check_lab_values(study: Study, predictions: Path) -> None:
    """Each number that the run was scored against must be among the rows' values."""
    recorded = pd.read_csv(predictions, usecols=["target", "observed"], dtype=str, keep_default_na=False)
    for samples in (samples for samples in study.tasks if not samples.task.classes):
        for target, values in zip(samples.task.targets, samples.y.T, strict=True):
            then = pd.to_numeric(
                recorded["observed"][recorded["target"] == target], errors="coerce"
            ).to_numpy()
            now = np.sort(values[~np.isnan(values)])
            nearest = now[np.searchsorted((now[1:] + now[:-1]) / 2, then)]
            if not np.allclose(nearest, then, rtol=1e-5):
                raise InputError(
                    f"{study.table.source} does not hold the {target!r} that the model was trained on."
                )
