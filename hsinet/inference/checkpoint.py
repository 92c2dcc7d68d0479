"""The files of a user's own training: a Trainer's checkpoint as a saved model, and plain files of weights.

They are read as tensors and plain values alone, so no code in them runs. Lightning is not imported.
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
from hsinet.evaluation.conformal import LEVELS
from hsinet.formats.stored.saved_model import SavedModel, describe_method
from hsinet.formats.stored.settings import CLASS, KIND, OWN, Settings
from hsinet.inference.spec import MODEL_KINDS, torch_target
from hsinet.progress import log

#: hsinet's entry in a checkpoint. In version 1, the names of the tensors had no prefix. Up to 0.2 the entry had
#: no ``model`` and no ``training``, which older versions do not look for.
KEY = "hsinet"
VERSION = 2
#: What the names of the torch model's tensors start with.
PREFIX = "torch_model."
#: Settings whose code a checkpoint's model does not need in order to predict.
ONLY_FOR_TRAINING = ("loss", "optimizer", "scheduler", "augment")


def read_saved_model(path: Path) -> SavedModel:
    """The model in a run folder, or in the checkpoint of one of hsinet's models."""
    if path.suffix and not path.exists():
        raise InputError(f"There is no file or run folder {path}.")
    if not path.is_file():
        return SavedModel.read(path)
    checkpoint = read_torch_file(path)
    if KEY not in checkpoint:
        raise InputError(
            f"{path} is not the checkpoint of one of hsinet's models, so it does not say which wavelengths and "
            "targets its weights are for. Train your module inside hsinet.models.OwnModule, or start a run from "
            "these weights with model.init_from."
        )
    return as_saved_model(checkpoint, path)


def read_torch_file(file: Path) -> Mapping[str, Any]:
    """What ``torch.save`` or safetensors wrote, if it is a dict of tensors and plain values."""
    try:
        with warnings.catch_warnings(action="ignore"):  # on the protocol of a file that is then refused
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
            "values. hsinet never loads pickled code: if it is a whole module, save its state_dict() instead."
        ) from error
    if not isinstance(content, Mapping):
        raise InputError(
            f"{file} holds a {type(content).__name__}, and not tensors by name. Save a state_dict()."
        )
    return content


def as_saved_model(checkpoint: Mapping[str, Any], file: Path) -> SavedModel:
    """The checkpoint of one of hsinet's models, in the form of a run's model. It has no intervals."""
    try:
        stored = checkpoint[KEY]
        if stored["version"] not in (1, VERSION):
            raise InputError(f"{file} is from a newer hsinet. Upgrade hsinet.")
        task = {name: stored[name] for name in ("targets", "classes", "wavelengths", "tissues")}
        model = stored.get("model") or _earlier_model(checkpoint.get("hyper_parameters", {}), file)
        state = checkpoint["state_dict"]
        arrays = {f"model/{name.removeprefix(PREFIX)}": state[name].numpy() for name in state}
        arrays["margins"] = np.full((0 if task["classes"] else len(task["targets"]), len(LEVELS)), np.nan)
        if "training" in stored:
            arrays |= {name: tensor.numpy() for name, tensor in stored["training"].items()}
        else:
            log.warning(
                f"{file} is from hsinet 0.2 or earlier, so spectra cannot be checked for unit or likeness."
            )
            arrays |= _check_that_admits_all(len(task["wavelengths"]))
        part = task | {"settings": _settings(model)}
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(f"The checkpoint {file} is damaged ({type(error).__name__}: {error}).") from error
    description = {"kind": "predictor", "targets": task["targets"], "parts": [part]} | describe_method(None)
    return SavedModel(description, {f"0/{name}": array for name, array in arrays.items()})


def with_packed_networks(state: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """A checkpoint holds each network of a user's module by itself. Give them as the ``model``'s pack holds them."""
    packed = {name: tensor for name, tensor in state.items() if not name.startswith("network_")}
    count = len({name.partition(".")[0] for name in state.keys() - packed.keys()})
    for name, stored in model.body.names.items() if count else ():
        if f"network_0.{name}" in state:
            tensors = torch.stack([state[f"network_{number}.{name}"] for number in range(count)])
            tensors = tensors.mT.contiguous() if name in model.body.transposed else tensors
            packed[f"weights.{stored}"] = tensors if tensors.is_floating_point() else tensors.float()
    return packed


def _settings(arguments: Settings) -> Settings:
    """A saved model's ``model`` and ``preprocess``, from the kind and the arguments of a checkpoint's model."""
    model = {
        name: value for name, value in arguments.items() if name not in (*ONLY_FOR_TRAINING, "preprocess")
    }
    if isinstance(arguments.get("loss"), str):  # the rank head's is a part of the model
        model["loss"] = arguments["loss"]
    if model.get("module"):
        module = dict(model["module"], _partial_=True)
        if CLASS in module:  # one of hsinet's own architectures then gets its kind
            module["_target_"] = module.pop(CLASS)
        model["module"] = MODEL_KINDS.stored(module)
    model["name"] = str(model.get(CLASS, model[KIND])).rpartition(".")[2]
    preprocess = arguments.get("preprocess")
    if preprocess is None and model[KIND] != OWN:
        preprocess = _torch_class(model[KIND]).default_preprocess
    return {"model": model, "preprocess": {KIND: "preprocess", **(preprocess or {})}}


def _earlier_model(hyperparameters: Mapping[str, Any], file: Path) -> Settings:
    """Up to 0.2, a checkpoint did not name its model. It is the one with the fewest arguments that takes these."""
    fitting = {}
    for kind in MODEL_KINDS.classes:
        if MODEL_KINDS.path(kind).startswith("hsinet.models."):
            constructors = [
                vars(base)["__init__"] for base in _torch_class(kind).__mro__ if "__init__" in vars(base)
            ]
            arguments = {
                name for construct in constructors for name in inspect.signature(construct).parameters
            }
            if hyperparameters and arguments.issuperset(hyperparameters):
                fitting[kind] = len(arguments)
    if not fitting:
        raise InputError(
            f"{file} is from hsinet 0.2 or earlier, and does not name its model. Resume it in your Trainer, and "
            "save it again."
        )
    return {KIND: min(fitting, key=fitting.__getitem__), **hyperparameters}


def _torch_class(kind: str) -> Any:
    return locate(torch_target(MODEL_KINDS.path(kind)))


def _check_that_admits_all(bands: int) -> dict[str, np.ndarray]:
    """The arrays of an :class:`~hsinet.inference.input_check.InputCheck` that knows no training spectra."""
    domain = {"mean": np.zeros(bands), "std": np.ones(bands), "axes": np.zeros((bands, 0))}
    domain |= {"variances": np.zeros(0), "limits": np.full(2, np.inf), "used": np.arange(bands)}
    return {f"intake/{name}": array for name, array in domain.items()}
