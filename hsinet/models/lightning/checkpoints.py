"""Hyperparameters and tasks as plain values, which ``torch.load(weights_only=True)`` accepts."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, cast

import numpy as np

from hsinet.building import Constructor, named_arguments
from hsinet.errors import InputError
from hsinet.evaluation.study import Task
from hsinet.formats.stored.saved_model import describe_bands, described_bands
from hsinet.formats.stored.settings import CLASS, KIND, OWN

KEY, VERSION = "hsinet", 1  # of hsinet's entry in a checkpoint
_ONLY_FOR_TRAINING = ("loss", "optimizer", "scheduler", "augment")


def saving_hyperparameters(construct: Constructor) -> Constructor:
    """Makes a model's ``__init__`` save its arguments as plain values, and take them in that form too.

    Where it hands ``**settings`` on to its parent, the parent's defaults are saved with them.
    """
    hands_on = inspect.getfullargspec(construct).varkw is not None

    @functools.wraps(construct)
    def saving(self: Any, *args: Any, name: str = "", **settings: Any) -> None:
        lost = [key for key in _ONLY_FOR_TRAINING if _is_code(settings.get(key))]
        construct(
            self, *args, **{key: rebuilt(key, value) for key, value in settings.items() if key not in lost}
        )
        self._lost = {key: settings[key] for key in lost}
        arguments = named_arguments(construct, *args, **settings)
        inherited = vars(self).get("_defaults", {}) if hands_on else {}
        given = inspect.signature(construct).bind(self, *args, **settings).arguments.keys() | settings.keys()
        self._defaults = {key: value for key, value in (inherited | arguments).items() if key not in given}
        if type(self).__init__ is saving:  # the outermost constructor
            saved = (inherited | arguments).items()
            self.save_hyperparameters({key: plain(value) for key, value in saved if key not in self.refused})

    return cast(Constructor, saving)


def require_recipe(model: Any) -> None:
    """A checkpoint's model predicts without the user's own loss, optimiser or scheduler, but cannot go on training."""
    for name, value in model._lost.items():
        rebuilt(name, value)


def plain(value: Any) -> Any:
    """A constructor's argument as numbers, text, lists and dicts. Of the user's own code, only its name is kept."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, Sequence):
        return [plain(entry) for entry in value]
    if kind := next((kind for kind, known in _classes().items() if type(value) is known), None):
        if is_dataclass(value):
            return {KIND: kind, **plain({f.name: getattr(value, f.name) for f in fields(value) if f.init})}
        if hasattr(value, "arguments"):
            return {KIND: kind, **plain(value.arguments)}
    code = value.func if isinstance(value, functools.partial) else value
    code = code if hasattr(code, "__qualname__") else type(code)
    settings = plain(value.keywords) if isinstance(value, functools.partial) else {}
    return {KIND: OWN, CLASS: f"{code.__module__}.{code.__qualname__}", **settings}


def rebuilt(name: str, value: Any) -> Any:
    """The argument that :func:`plain` described. Any other value is left as it is."""
    if type(value) is list:
        return [rebuilt(name, entry) for entry in value]
    if not (isinstance(value, Mapping) and KIND in value):
        return value
    if value[KIND] not in _classes():
        raise InputError(
            f"A checkpoint holds no code, and this model's {name} was {value.get(CLASS, value[KIND])}. "
            f"Give it again: load_from_checkpoint(path, {name}=...)."
        )
    return _classes()[value[KIND]](**{key: rebuilt(name, value[key]) for key in value if key != KIND})


def entry(task: Task, loss_units: Sequence[float]) -> dict[str, Any]:
    """What a checkpoint needs besides weights and hyperparameters."""
    names = {"targets": task.targets, "classes": task.classes, **describe_bands(task.bands)}
    return plain({"version": VERSION, "loss_units": loss_units, **names})


def read_entry(checkpoint: Mapping[str, Any]) -> tuple[Task, tuple[float, ...]]:
    stored = checkpoint.get(KEY, {})
    if stored.get("version") != VERSION:
        raise InputError("This checkpoint is not of an hsinet model, or is from a newer hsinet.")
    task = Task(described_bands(stored), tuple(stored["targets"]), tuple(stored["classes"]))
    return task, tuple(stored["loss_units"])


def _is_code(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get(KIND) == OWN


def _classes() -> Mapping[str, Any]:
    from hsinet.inference.spec import MODEL_KINDS

    return MODEL_KINDS.classes
