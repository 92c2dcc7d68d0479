"""Fitted models as JSON and arrays, and back, without running any code that their files name."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from hsinet.errors import InputError, some
from hsinet.evaluation.conformal import LEVELS
from hsinet.evaluation.study import Task
from hsinet.formats.stored.saved_model import (
    SavedModel,
    describe_bands,
    describe_method,
    described_bands,
    described_method,
)
from hsinet.formats.stored.settings import own_classes
from hsinet.inference.checkpoint import with_packed_networks
from hsinet.inference.corrected import Corrected, unwrapped
from hsinet.inference.input_check import InputCheck
from hsinet.inference.predictor import Predictor, TaskModel
from hsinet.inference.spec import MODEL_KINDS, ModelSpec
from hsinet.inference.training_record import TrainingRecord
from hsinet.kinds import Kinds
from hsinet.numerics.execution import as_tensor, seeded
from hsinet.solvers.model import TorchModel

_CHECK = "self_check/"  # starts the names of the arrays by which a model checks the user's code
_CHECK_ROWS = 16
# Of the answers' spread. Other threads, devices and versions of torch move float32 answers by about 1e-6 of it.
_CHECK_TOLERANCE = 1e-3


def saved_predictor(predictor: Predictor) -> SavedModel:
    parts = []
    arrays: dict[str, np.ndarray] = {}
    for index, part in enumerate(predictor.parts):
        model, corrections = unwrapped(part.model)
        spectra = as_tensor(part.input_check.simulated(_CHECK_ROWS), part.model.device)
        for corrected in reversed(corrections):
            spectra = corrected.spectra(spectra)
        description, weights = describe_model(ModelSpec.of(part.settings), model, spectra.cpu().numpy())
        for step, corrected in enumerate(corrections):
            task = corrected.task
            buffers = corrected.named_buffers(recurse=False)
            described = {"targets": list(task.targets), **describe_bands(task.bands)}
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
    return SavedModel(summary | {"parts": parts} | describe_method(predictor.scan_method), arrays)


def describe_model(
    spec: Any, model: TorchModel, spectra: np.ndarray | None = None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A pack of one as JSON and arrays: what :func:`described_model` takes.

    A model with code of the user's also stores its answers for ``spectra`` (rows, bands), which are stored too, and
    so should be simulated ones. By default they are smooth curves around 0.5.
    """
    task = model.task
    spec = spec if isinstance(spec, ModelSpec) else ModelSpec.of(spec)
    description = {
        "settings": MODEL_KINDS.stored(asdict(spec.for_predicting())),
        "targets": list(task.targets),
        "classes": list(task.classes),
        **describe_bands(task.bands),
    }
    arrays = {name: array.numpy() for name, array in model.member_state(0).items()}
    if own_classes(description["settings"]):
        if spectra is None:
            turns = np.outer(np.arange(1, _CHECK_ROWS + 1), np.linspace(1, 2, len(task.bands)))
            spectra = 0.5 + 0.1 * np.sin(turns)
        arrays |= _self_check(model, spectra)
    return description, arrays


@torch.autocast("cpu", enabled=False)
def described_model(
    description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], kinds: Kinds
) -> TorchModel:
    """The model that :func:`describe_model` described. It is refused if the user's code has changed its answers."""
    config = kinds.config(description["settings"], "This model")
    task = Task(described_bands(description), tuple(description["targets"]), tuple(description["classes"]))
    state = {name: torch.from_numpy(array) for name, array in arrays.items() if not name.startswith(_CHECK)}
    own = own_classes(description["settings"])
    try:
        spec = ModelSpec.of(config)
        if any(name.startswith("network_0.") for name in state):
            state = with_packed_networks(state, spec.for_predicting().build(task))
        model = spec.build(task, state)
        _probe(model)
    except Exception as error:
        if not own or isinstance(error, InputError):
            raise
        raise _changed_code(own, f"its weights no longer fit ({type(error).__name__}: {error})") from error
    if f"{_CHECK}spectra" in arrays:
        spectra, then, tolerance = (arrays[_CHECK + name] for name in ("spectra", "answers", "tolerance"))
        now = _answers(model, spectra, seed=0)
        changed = ~np.isclose(now, then, rtol=0, atol=tolerance, equal_nan=True)
        if changed.any():
            place = np.unravel_index(
                np.argmax(changed * np.nan_to_num(np.abs(now - then), nan=np.inf)), now.shape
            )
            raise _changed_code(own, f"it answers {now[place]:.6g} where it answered {then[place]:.6g}")
    return model


def _self_check(model: TorchModel, spectra: np.ndarray) -> dict[str, np.ndarray]:
    """Spectra, the model's answers (rows, outputs), and how far each output (outputs,) may later be from them."""
    answers = _answers(model, spectra, seed=0)
    finite = np.nan_to_num(answers, posinf=0, neginf=0)
    scale = np.ones(finite.shape[1]) if model.task.classes else finite.std(0) + 0.01 * np.abs(finite).max(0)
    # Code that draws random numbers even when it predicts differs from itself by this much.
    chance = np.nan_to_num(np.abs(_answers(model, spectra, seed=1) - answers)).max(0)
    arrays = {"spectra": spectra, "answers": answers, "tolerance": _CHECK_TOLERANCE * scale + 3 * chance}
    return {_CHECK + name: array for name, array in arrays.items()}


def _answers(model: TorchModel, spectra: np.ndarray, seed: int) -> np.ndarray:
    with seeded(seed, model.device), torch.autocast(model.device.type, enabled=False):
        return model.predict(torch.tensor(spectra, device=model.device))[0].cpu().numpy()


def _changed_code(own: list[str], finding: str) -> InputError:
    return InputError(
        f"The code of {some(own)} has changed since this model was saved: {finding}. "
        "Put back the code that it was trained with, or train again."
    )


def _probe(model: TorchModel | Corrected) -> None:
    spectrum = torch.zeros(1, len(model.task.bands), dtype=torch.float64, device="cpu")
    if model.predict(spectrum).shape != (1, 1, model.task.outputs):
        raise ValueError("its weights do not suit its targets")


def load_predictor(saved: SavedModel, kinds: Kinds) -> Predictor:
    parts = []
    for index, description in enumerate(saved.description["parts"]):
        model: TorchModel | Corrected = described_model(description, saved.under(f"{index}/model/"), kinds)
        for step, described in enumerate(description.get("corrections", ())):
            arrays = saved.under(f"{index}/correction/{step}/")
            model = Corrected(model, described_bands(described), described["targets"], arrays)
            _probe(model)
        input_check = InputCheck.restored(model.task.bands, saved.under(f"{index}/intake/"))
        margins = saved.arrays[f"{index}/margins"]
        task = model.task
        if margins.shape != (0 if task.classes else task.outputs, len(LEVELS)):
            raise ValueError("its intervals do not suit its targets")
        settings = kinds.config(description["settings"], "This model")
        record = TrainingRecord.restored(saved.under(f"{index}/record/"))
        if record and isinstance(model, Corrected) and f"{index}/record/is_partial" not in saved.arrays:
            record = replace(record, is_partial=True)  # in version 2, a transfer dropped the training spectra
        parts.append(TaskModel(settings, model, input_check, margins, record))
    if sorted(saved.description["targets"]) != sorted(
        name for part in parts for name in part.model.task.targets
    ):
        raise ValueError("its parts do not suit its targets")
    return Predictor(parts, saved.description["targets"], described_method(saved.description))
