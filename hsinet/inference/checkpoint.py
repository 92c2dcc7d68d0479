"""Read files from a user's own training: Lightning checkpoints of hsinet's models, and plain files of weights.

Only tensors and plain values are read, so no code in such a file can run. Lightning is not imported.
"""

import inspect
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from pydoc import locate
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hsinet.errors import InputError
from hsinet.evaluation.conformal import COVERAGE_LEVELS
from hsinet.formats.stored.saved_model import SavedModel, scan_method_to_json
from hsinet.formats.stored.settings import CLASS, KIND, OWN, Settings
from hsinet.inference.spec import MODEL_KINDS, torch_target
from hsinet.progress import log

#: The key and the version of hsinet's own entry in a checkpoint. In version 1, the tensors' names had no prefix.
#: Up to hsinet 0.2, the entry had no ``model`` and no ``training``.
CHECKPOINT_KEY = "hsinet"
CHECKPOINT_VERSION = 2
#: The prefix of the torch model's tensors in a checkpoint's ``state_dict``.
TENSOR_PREFIX = "torch_model."
#: The model settings that are needed for training only, and not for prediction.
ONLY_FOR_TRAINING = ("loss", "optimizer", "scheduler", "augment")


def read_saved_model(path: Path) -> SavedModel:
    """Read the saved model from a run folder, or from a Lightning checkpoint of one of hsinet's models."""
    if path.suffix and not path.exists():
        raise InputError(f"There is no file or run folder {path}.")
    if not path.is_file():
        return SavedModel.read(path)
    checkpoint = read_torch_file(path)
    if CHECKPOINT_KEY not in checkpoint:
        raise InputError(
            f"{path} is not the checkpoint of one of hsinet's models, so it does not say which wavelengths and "
            "targets its weights are for. Train your module inside hsinet.models.OwnModule, or start a run from "
            "these weights with model.init_from=FILE."
        )
    return checkpoint_to_saved_model(checkpoint, path)


def read_torch_file(file: Path) -> Mapping[str, Any]:
    """Read a dict of tensors and plain values that ``torch.save`` or safetensors wrote. Refuse any other file."""
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # torch warns about files that are refused below anyway
            is_pickle = file.suffix != ".safetensors"
            content = torch.load(file, "cpu", weights_only=True) if is_pickle else load_file(file)
    except (
        EOFError,
        LookupError,
        RuntimeError,
        SafetensorError,
        ValueError,
        pickle.UnpicklingError,
    ) as error:
        raise InputError(
            f"{file} is not a run folder, nor a checkpoint or a file of weights that holds only tensors and plain "
            "values. hsinet never loads pickled code: if the file is a whole module, save its state_dict() instead, "
            "with torch.save(module.state_dict(), 'weights.pt')."
        ) from error
    if not isinstance(content, Mapping):
        raise InputError(
            f"{file} holds a {type(content).__name__}, but a dict of tensors is needed. Save the module's state_dict()."
        )
    return content


def checkpoint_to_saved_model(checkpoint: Mapping[str, Any], file: Path) -> SavedModel:
    """Convert a checkpoint of one of hsinet's models to the format of a run's saved model.

    A checkpoint has no held-out errors, so the half-widths of its intervals are NaN. ``file`` is for messages.
    """
    try:
        stored = checkpoint[CHECKPOINT_KEY]
        if stored["version"] not in (1, CHECKPOINT_VERSION):
            raise InputError(f"{file} is from a newer hsinet. Upgrade hsinet.")
        task = {name: stored[name] for name in ("targets", "classes", "wavelengths", "tissues")}
        model = stored.get("model") or _infer_old_model(checkpoint.get("hyper_parameters", {}), file)
        state = checkpoint["state_dict"]
        arrays = {f"model/{name.removeprefix(TENSOR_PREFIX)}": state[name].numpy() for name in state}
        numeric_targets = 0 if task["classes"] else len(task["targets"])
        arrays["margins"] = np.full((numeric_targets, len(COVERAGE_LEVELS)), np.nan)
        if "training" in stored:
            arrays |= {name: tensor.numpy() for name, tensor in stored["training"].items()}
        else:
            log.warning(
                f"{file} is from hsinet 0.2 or earlier, so new spectra cannot be checked against the training "
                "spectra. Make sure that they have the same unit."
            )
            arrays |= _unrestricted_input_check(len(task["wavelengths"]))
        part = task | {"settings": _saved_settings(model)}
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(f"The checkpoint {file} is damaged ({type(error).__name__}: {error}).") from error
    description = {"kind": "predictor", "targets": task["targets"], "parts": [part]} | scan_method_to_json(
        None
    )
    return SavedModel(description, {f"0/{name}": array for name, array in arrays.items()})


def stack_network_weights(state: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Convert the weights of a user's module from a checkpoint's layout to the layout that ``model`` uses.

    A checkpoint stores each network of an ensemble separately, as ``network_0.NAME``, ``network_1.NAME`` and so
    on. The model stacks them along a first axis, as ``weights.NAME``. Other entries of ``state`` are unchanged.
    """
    stacked = {name: tensor for name, tensor in state.items() if not name.startswith("network_")}
    network_count = len({name.partition(".")[0] for name in state.keys() - stacked.keys()})
    if not network_count:
        return stacked
    for name, stored_name in model.body.names.items():
        if f"network_0.{name}" in state:
            tensors = torch.stack([state[f"network_{number}.{name}"] for number in range(network_count)])
            if name in model.body.transposed:
                tensors = tensors.mT.contiguous()
            stacked[f"weights.{stored_name}"] = tensors if tensors.is_floating_point() else tensors.float()
    return stacked


def _saved_settings(arguments: Settings) -> Settings:
    """Convert the constructor arguments in a checkpoint to a saved model's ``model`` and ``preprocess``."""
    model = {
        name: value for name, value in arguments.items() if name not in (*ONLY_FOR_TRAINING, "preprocess")
    }
    if isinstance(arguments.get("loss"), str):  # the model rank_head cannot be built without its loss's name
        model["loss"] = arguments["loss"]
    if model.get("module"):
        module = dict(model["module"], _partial_=True)
        if CLASS in module:  # a _target_ that is hsinet's own class is stored by its short name (kind)
            module["_target_"] = module.pop(CLASS)
        model["module"] = MODEL_KINDS.stored(module)
    model["name"] = str(model.get(CLASS, model[KIND])).rpartition(".")[2]
    preprocess = arguments.get("preprocess")
    if preprocess is None and model[KIND] != OWN:
        preprocess = _torch_class(model[KIND]).default_preprocess
    return {"model": model, "preprocess": {KIND: "preprocess", **(preprocess or {})}}


def _infer_old_model(hyperparameters: Mapping[str, Any], file: Path) -> Settings:
    """Work out the model's kind, such as ``pls``, for a checkpoint of hsinet 0.2 or earlier.

    Such a checkpoint does not name its model. The model is taken to be the one with the fewest constructor arguments
    that accepts all the ``hyperparameters``. The result holds that kind and the hyperparameters.
    """
    argument_counts = {}
    for kind in MODEL_KINDS.classes:
        if MODEL_KINDS.path(kind).startswith("hsinet.models."):
            constructors = [
                vars(base)["__init__"] for base in _torch_class(kind).__mro__ if "__init__" in vars(base)
            ]
            arguments = {
                name for construct in constructors for name in inspect.signature(construct).parameters
            }
            if hyperparameters and arguments.issuperset(hyperparameters):
                argument_counts[kind] = len(arguments)
    if not argument_counts:
        raise InputError(
            f"{file} is from hsinet 0.2 or earlier, and does not name its model. Resume it in your Trainer, and "
            "save it again with trainer.save_checkpoint('new.ckpt')."
        )
    return {KIND: min(argument_counts, key=argument_counts.__getitem__), **hyperparameters}


def _torch_class(kind: str) -> Any:
    """Return the plain torch class behind a kind of model, such as ``PLSModel`` for ``"pls"``."""
    return locate(torch_target(MODEL_KINDS.path(kind)))


def _unrestricted_input_check(bands: int) -> dict[str, np.ndarray]:
    """Return the stored arrays of an ``InputCheck`` that accepts every spectrum with this many bands."""
    domain = {"mean": np.zeros(bands), "std": np.ones(bands), "axes": np.zeros((bands, 0))}
    domain |= {"variances": np.zeros(0), "limits": np.full(2, np.inf), "used": np.arange(bands)}
    return {f"intake/{name}": array for name, array in domain.items()}
