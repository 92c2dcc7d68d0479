"""Fitted models as JSON and arrays, and back, without running any code that their files name."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from hsinet.evaluation.conformal import LEVELS
from hsinet.formats.stored.saved_model import SavedModel, describe_bands, described_bands
from hsinet.kinds import Kinds
from hsinet.models.base import Model
from hsinet.models.inference.input_check import InputCheck
from hsinet.models.inference.predictor import Predictor, TaskModel
from hsinet.models.inference.training_record import TrainingRecord
from hsinet.models.kinds import MODEL_KINDS
from hsinet.models.samples import Task
from hsinet.models.spec import ModelSpec


def saved_predictor(predictor: Predictor) -> SavedModel:
    parts, arrays = [], {}
    for index, part in enumerate(predictor.parts):
        description, weights = describe_model(ModelSpec.of(part.settings), part.model)
        parts.append(description)
        arrays[f"{index}/margins"] = part.margins
        arrays |= {f"{index}/model/{name}": array for name, array in weights.items()}
        arrays |= {f"{index}/intake/{name}": array for name, array in part.input_check.arrays().items()}
        if part.record:
            arrays |= {f"{index}/record/{name}": array for name, array in part.record.arrays().items()}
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
    return description, {name: array.numpy() for name, array in model.member_state(0).items()}


def described_model(description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], kinds: Kinds) -> Model:
    config = kinds.config(description["settings"], "This model")
    task = Task(described_bands(description), tuple(description["targets"]), tuple(description["classes"]))
    model = ModelSpec.of(config).build(
        task, {name: torch.from_numpy(array) for name, array in arrays.items()}
    )
    probe = torch.zeros(1, len(task.bands), dtype=torch.float64, device="cpu")
    if model.predict(probe).shape != (1, 1, task.outputs):
        raise ValueError("its weights do not suit its targets")
    return model


def load_predictor(saved: SavedModel, kinds: Kinds) -> Predictor:
    parts = []
    for index, description in enumerate(saved.description["parts"]):
        model = described_model(description, saved.under(f"{index}/model/"), kinds)
        input_check = InputCheck.restored(model.task.bands, saved.under(f"{index}/intake/"))
        margins, task = saved.arrays[f"{index}/margins"], model.task
        if margins.shape != (0 if task.classes else task.outputs, len(LEVELS)):
            raise ValueError("its intervals do not suit its targets")
        settings = kinds.config(description["settings"], "This model")
        record = TrainingRecord.restored(saved.under(f"{index}/record/"))
        parts.append(TaskModel(settings, model, input_check, margins, record))
    if sorted(saved.description["targets"]) != sorted(
        name for part in parts for name in part.model.task.targets
    ):
        raise ValueError("its parts do not suit its targets")
    return Predictor(parts, saved.description["targets"])
