"""Fitted models as JSON and arrays, and back, without running any code that their files name."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from hsinet.evaluation.conformal import LEVELS
from hsinet.formats.stored.saved_model import SavedModel, describe_bands, described_bands
from hsinet.formats.stored.scan_method import describe_method, described_method
from hsinet.kinds import Kinds
from hsinet.models.base import Model
from hsinet.models.data.samples import Task
from hsinet.models.inference.corrected import Corrected, unwrapped
from hsinet.models.inference.input_check import InputCheck
from hsinet.models.inference.predictor import Predictor, TaskModel
from hsinet.models.inference.training_record import TrainingRecord
from hsinet.models.kinds import MODEL_KINDS
from hsinet.models.spec import ModelSpec


def saved_predictor(predictor: Predictor) -> SavedModel:
    parts = []
    arrays: dict[str, np.ndarray] = {}
    for index, part in enumerate(predictor.parts):
        model, corrections = unwrapped(part.model)
        description, weights = describe_model(ModelSpec.of(part.settings), model)
        for step, corrected in enumerate(corrections):
            task, buffers = corrected.task, corrected.named_buffers(recurse=False)
            described = {"targets": list(task.targets), **describe_bands(task.bands)}
            description.setdefault("corrections", []).append(described)
            arrays |= {f"{index}/correction/{step}/{name}": tensor.numpy() for name, tensor in buffers}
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
    return SavedModel(summary | {"parts": parts} | describe_method(predictor.scan_method), arrays)


def describe_model(spec: Any, model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A pack of one as JSON and arrays: what :func:`described_model` takes."""
    task, spec = model.task, spec if isinstance(spec, ModelSpec) else ModelSpec.of(spec)
    description = {
        "settings": MODEL_KINDS.stored(asdict(spec.for_predicting())),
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
    _probe(model)
    return model


def _probe(model: Model | Corrected) -> None:
    spectrum = torch.zeros(1, len(model.task.bands), dtype=torch.float64, device="cpu")
    if model.predict(spectrum).shape != (1, 1, model.task.outputs):
        raise ValueError("its weights do not suit its targets")


def load_predictor(saved: SavedModel, kinds: Kinds) -> Predictor:
    parts = []
    for index, description in enumerate(saved.description["parts"]):
        model: Model | Corrected = described_model(description, saved.under(f"{index}/model/"), kinds)
        for step, described in enumerate(description.get("corrections", ())):
            arrays = saved.under(f"{index}/correction/{step}/")
            model = Corrected(model, described_bands(described), described["targets"], arrays)
            _probe(model)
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
    return Predictor(parts, saved.description["targets"], described_method(saved.description))
