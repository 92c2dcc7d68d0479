"""Save a fitted model, and load one without running any code that its files name."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hsinet.errors import InputError
from hsinet.evaluation.conformal import LEVELS
from hsinet.formats.stored.saved_model import SavedModel, damaged, describe_bands, described_bands
from hsinet.kinds import Kinds
from hsinet.models.base import Model
from hsinet.models.inference.input_check import InputCheck
from hsinet.models.inference.predictor import Predictor, TaskModel
from hsinet.models.kinds import MODEL_KINDS
from hsinet.models.samples import Task
from hsinet.models.spec import ModelSpec


def load(run: Path | str, config_dir: Path | str | None = None) -> Any:
    """The model saved in a run folder. Its ``predict`` takes a table and gives a DataFrame.

    Args:
        run: A run folder, or its ``model`` folder.
        config_dir: Your own configs. A model may name only hsinet's kinds, and the classes that these name.

    Example:
        ``hsinet.load("runs/lignin").predict("new.csv")``
    """
    saved, kinds = SavedModel.read(Path(run)), MODEL_KINDS.trusting(config_dir)
    try:
        if saved.description["kind"] == "selection":
            from hsinet.selection.model import load_selection  # which imports this module

            return load_selection(saved, kinds)
        if saved.description["kind"] != "predictor":
            raise ValueError(f"there is no kind {saved.description['kind']!r}")
        return _predictor(saved, kinds)
    except InputError:
        raise
    except Exception as error:
        raise damaged(Path(run), error) from error


def saved_predictor(predictor: Predictor) -> SavedModel:
    parts, arrays = [], {}
    for index, part in enumerate(predictor.parts):
        description, weights = describe_model(ModelSpec.of(part.settings), part.model)
        parts.append(description)
        arrays[f"{index}/margins"] = part.margins
        arrays |= {f"{index}/model/{name}": each for name, each in weights.items()}
        arrays |= {f"{index}/intake/{name}": each for name, each in part.input_check.arrays().items()}
    wavelengths = np.unique(
        np.concatenate([part.input_check.bands.wavelengths for part in predictor.parts])
    ).tolist()
    summary = {"kind": "predictor", "targets": list(predictor.targets), "wavelengths": wavelengths}
    return SavedModel(summary | {"parts": parts}, arrays)


def describe_model(spec: Any, model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A pack of one as JSON and arrays: what :func:`described_model` takes."""
    task = model.task
    description = {
        "settings": MODEL_KINDS.stored(asdict(spec if isinstance(spec, ModelSpec) else ModelSpec.of(spec))),
        "targets": list(task.targets),
        "classes": list(task.classes),
        **describe_bands(task.bands),
    }
    return description, {name: each.numpy() for name, each in model.member_state(0).items()}


def described_model(description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], kinds: Kinds) -> Model:
    config = kinds.config(description["settings"], "This model")
    task = Task(described_bands(description), tuple(description["targets"]), tuple(description["classes"]))
    model = ModelSpec.of(config).build(task, {name: torch.from_numpy(each) for name, each in arrays.items()})
    probe = torch.zeros(1, len(task.bands), dtype=torch.float64, device="cpu")
    if model.predict(probe).shape != (1, 1, task.outputs):
        raise ValueError("its weights do not suit its targets")
    return model


def _predictor(saved: SavedModel, kinds: Kinds) -> Predictor:
    parts = []
    for index, description in enumerate(saved.description["parts"]):
        model = described_model(description, saved.under(f"{index}/model/"), kinds)
        input_check = InputCheck.restored(model.task.bands, saved.under(f"{index}/intake/"))
        margins, task = saved.arrays[f"{index}/margins"], model.task
        if margins.shape != (0 if task.classes else task.outputs, len(LEVELS)):
            raise ValueError("its intervals do not suit its targets")
        parts.append(
            TaskModel(kinds.config(description["settings"], "This model"), model, input_check, margins)
        )
    if sorted(saved.description["targets"]) != sorted(
        name for each in parts for name in each.model.task.targets
    ):
        raise ValueError("its parts do not suit its targets")
    return Predictor(parts, saved.description["targets"])
