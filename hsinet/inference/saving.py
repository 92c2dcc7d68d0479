"""Convert fitted models to JSON and arrays, and back. Loading never runs code just because a file names it."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from hsinet.errors import InputError, first_few
from hsinet.evaluation.conformal import COVERAGE_LEVELS
from hsinet.evaluation.study import Task
from hsinet.formats.stored.saved_model import (
    SavedModel,
    bands_from_json,
    bands_to_json,
    scan_method_from_json,
    scan_method_to_json,
)
from hsinet.formats.stored.settings import user_class_paths
from hsinet.inference.checkpoint import stack_network_weights
from hsinet.inference.corrected import CorrectedModel, unwrap_corrections
from hsinet.inference.input_check import InputCheck
from hsinet.inference.predictor import Predictor, TaskModel
from hsinet.inference.spec import MODEL_KINDS, ModelSpec
from hsinet.inference.training_record import TrainingRecord
from hsinet.kinds import Kinds
from hsinet.numerics.execution import as_tensor, fixed_torch_seed
from hsinet.solvers.model import TorchModel

# A model with a user's code stores a few spectra and its predictions for them, to detect later changes in that code.
_SELF_CHECK = "self_check/"  # the prefix of those arrays' names
_SELF_CHECK_ROWS = 16
# A share of the predictions' SD. Other threads, devices and versions of torch move float32 results by about 1e-6.
_SELF_CHECK_TOLERANCE = 1e-3


def serialise_predictor(predictor: Predictor) -> SavedModel:
    """Convert a fitted model to the JSON description and the arrays that a run's ``model`` folder stores."""
    parts = []
    arrays: dict[str, np.ndarray] = {}
    for index, part in enumerate(predictor.parts):
        model, corrections = unwrap_corrections(part.model)
        spectra = as_tensor(part.input_check.simulated(_SELF_CHECK_ROWS), part.model.device)
        for corrected in reversed(corrections):
            spectra = corrected.correct_spectra(spectra)
        description, weights = serialise_model(
            ModelSpec.from_config(part.settings), model, spectra.cpu().numpy()
        )
        for step, corrected in enumerate(corrections):
            task = corrected.task
            buffers = corrected.named_buffers(recurse=False)
            described = {"targets": list(task.targets), **bands_to_json(task.bands)}
            description.setdefault("corrections", []).append(described)
            arrays |= {f"{index}/correction/{step}/{name}": tensor.cpu().numpy() for name, tensor in buffers}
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
    return SavedModel(summary | {"parts": parts} | scan_method_to_json(predictor.scan_method), arrays)


def serialise_model(
    spec: Any, model: TorchModel, spectra: np.ndarray | None = None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Convert one fitted torch model to a JSON description and arrays, which :func:`deserialise_model` reads.

    Args:
        spec: The model's :class:`ModelSpec`, or a config with its ``model`` and ``preprocess`` settings.
        model: The fitted model, with a single fit (not one for each fold).
        spectra: (rows, bands). A model with a user's code stores these and its predictions for them, so that a later
            change in the code is noticed. They should be simulated, not real data. By default they are sine curves
            around 0.5.
    """
    task = model.task
    spec = spec if isinstance(spec, ModelSpec) else ModelSpec.from_config(spec)
    description = {
        "settings": MODEL_KINDS.stored(asdict(spec.for_predicting())),
        "targets": list(task.targets),
        "classes": list(task.classes),
        **bands_to_json(task.bands),
    }
    arrays = {name: array.numpy() for name, array in model.member_state(0).items()}
    if user_class_paths(description["settings"]):
        if spectra is None:
            phases = np.outer(np.arange(1, _SELF_CHECK_ROWS + 1), np.linspace(1, 2, len(task.bands)))
            spectra = 0.5 + 0.1 * np.sin(phases)
        arrays |= _self_check_arrays(model, spectra)
    return description, arrays


@torch.autocast("cpu", enabled=False)
def deserialise_model(
    description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], kinds: Kinds
) -> TorchModel:
    """Rebuild a fitted torch model from the description and the arrays that :func:`serialise_model` returned.

    ``kinds`` lists the classes that the description may name. A model with a user's code is refused if that code no
    longer gives the stored predictions.
    """
    config = kinds.config(description["settings"], "This model")
    task = Task(bands_from_json(description), tuple(description["targets"]), tuple(description["classes"]))
    state = {
        name: torch.from_numpy(array) for name, array in arrays.items() if not name.startswith(_SELF_CHECK)
    }
    user_classes = user_class_paths(description["settings"])
    try:
        spec = ModelSpec.from_config(config)
        if any(name.startswith("network_0.") for name in state):
            state = stack_network_weights(state, spec.for_predicting().build(task))
        model = spec.build(task, state)
        _check_output_shape(model)
    except Exception as error:
        if not user_classes or isinstance(error, InputError):
            raise
        raise _changed_code_error(
            user_classes, f"its weights no longer fit ({type(error).__name__}: {error})"
        ) from error
    if f"{_SELF_CHECK}spectra" in arrays:
        spectra, stored, tolerance = (
            arrays[_SELF_CHECK + name] for name in ("spectra", "answers", "tolerance")
        )
        now = _seeded_predictions(model, spectra, seed=0)
        changed = ~np.isclose(now, stored, rtol=0, atol=tolerance, equal_nan=True)
        if changed.any():
            differences = changed * np.nan_to_num(np.abs(now - stored), nan=np.inf)
            worst = np.unravel_index(np.argmax(differences), now.shape)
            raise _changed_code_error(
                user_classes, f"it answers {now[worst]:.6g} where it answered {stored[worst]:.6g}"
            )
    return model


def _self_check_arrays(model: TorchModel, spectra: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays that detect a change in a user's code: spectra, predictions, and a tolerance per output."""
    answers = _seeded_predictions(model, spectra, seed=0)
    finite = np.nan_to_num(answers, posinf=0, neginf=0)
    # The tolerance is relative to 1 for probabilities, and otherwise to the predictions' SD plus 1% of their size.
    scale = np.ones(finite.shape[1]) if model.task.classes else finite.std(0) + 0.01 * np.abs(finite).max(0)
    # Some code draws random numbers even when it predicts, so the tolerance includes the change between two seeds.
    random_variation = np.nan_to_num(np.abs(_seeded_predictions(model, spectra, seed=1) - answers)).max(0)
    arrays = {
        "spectra": spectra,
        "answers": answers,
        "tolerance": _SELF_CHECK_TOLERANCE * scale + 3 * random_variation,
    }
    return {_SELF_CHECK + name: array for name, array in arrays.items()}


def _seeded_predictions(model: TorchModel, spectra: np.ndarray, seed: int) -> np.ndarray:
    """Predict (rows, outputs) repeatably: with a fixed seed, and without mixed precision."""
    with fixed_torch_seed(seed, model.device), torch.autocast(model.device.type, enabled=False):
        return model.predict(torch.tensor(spectra, device=model.device))[0].cpu().numpy()


def _changed_code_error(user_classes: list[str], evidence: str) -> InputError:
    """Return the error for a saved model whose ``user_classes`` no longer behave as they did in training."""
    return InputError(
        f"The code of {first_few(user_classes)} has changed since this model was saved: {evidence}. "
        "Put back the code that it was trained with, or train again."
    )


def _check_output_shape(model: TorchModel | CorrectedModel) -> None:
    """Predict one spectrum with a loaded model, and raise ValueError if the number of outputs is wrong."""
    spectrum = torch.zeros(1, len(model.task.bands), dtype=torch.float64, device="cpu")
    if model.predict(spectrum).shape != (1, 1, model.task.outputs):
        raise ValueError("its weights do not match its targets")


def load_predictor(saved: SavedModel, kinds: Kinds) -> Predictor:
    """Rebuild a fitted model from its saved form. ``kinds`` lists the classes that the files may name.

    Raises ValueError if the saved arrays do not match the description.
    """
    parts = []
    for index, description in enumerate(saved.description["parts"]):
        model: TorchModel | CorrectedModel = deserialise_model(
            description, saved.arrays_with_prefix(f"{index}/model/"), kinds
        )
        for step, described in enumerate(description.get("corrections", ())):
            arrays = saved.arrays_with_prefix(f"{index}/correction/{step}/")
            model = CorrectedModel(model, bands_from_json(described), described["targets"], arrays)
            _check_output_shape(model)
        input_check = InputCheck.from_arrays(model.task.bands, saved.arrays_with_prefix(f"{index}/intake/"))
        margins = saved.arrays[f"{index}/margins"]
        task = model.task
        if margins.shape != (0 if task.classes else task.outputs, len(COVERAGE_LEVELS)):
            raise ValueError("its intervals do not match its targets")
        settings = kinds.config(description["settings"], "This model")
        record = TrainingRecord.from_arrays(saved.arrays_with_prefix(f"{index}/record/"))
        if record and isinstance(model, CorrectedModel) and f"{index}/record/is_partial" not in saved.arrays:
            record = replace(record, is_partial=True)  # in version 2, a transfer dropped the training spectra
        parts.append(TaskModel(settings, model, input_check, margins, record))
    part_targets = [name for part in parts for name in part.model.task.targets]
    if sorted(saved.description["targets"]) != sorted(part_targets):
        raise ValueError("its parts do not match its targets")
    return Predictor(parts, saved.description["targets"], scan_method_from_json(saved.description))
