"""A network that is handed over in Python: it gets the entry in ``configs/model`` that a YAML file would give it."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from hsinet.building import PLAIN_TYPES, split_partial, target_of
from hsinet.config.compose import add_option, file_options
from hsinet.errors import InputError

#: A file of ``configs/model``, or what makes a ``torch.nn.Module`` from the counts of bands and outputs.
ModelChoice: TypeAlias = str | Callable[..., Any]


def named_models(models: ModelChoice | Sequence[ModelChoice] | None) -> list[str]:
    """Each model's name after ``model=``. A class goes by its own, and a second of that name gets a number."""
    names: list[str] = []
    for model in [] if models is None else models if isinstance(models, list | tuple) else [models]:
        names.append(model if isinstance(model, str) else _register(model, names))
    return names


def with_model(
    model: ModelChoice | Sequence[ModelChoice] | None, overrides: Sequence[str] | None
) -> list[str]:
    """The overrides, led by the ``model=`` that the keyword stands for."""
    lines = [overrides] if isinstance(overrides, str) else list(overrides or ())
    if not (names := named_models(model)):
        return lines
    line = f"model={','.join(names)}"
    if rivals := [other for other in lines if other.startswith("model=") and other != line]:
        raise InputError(f"The model is {names[0]!r}, but overrides holds {rivals[-1]}. Keep one.")
    return [line, *(other for other in lines if other != line)]


def _register(model: Any, taken: Collection[str]) -> str:
    factory, given = split_partial(model)
    path = target_of(factory)
    name = stem = re.sub(r"\W", "_", path.rpartition(".")[2], flags=re.ASCII)
    others = {other.casefold() for other in (*file_options("model"), *taken)}
    number = 1
    while name.casefold() in others:  # some disks do not tell models/MLP from models/mlp
        number += 1
        name = f"{stem}_{number}"
    defaults = {}
    with suppress(ValueError):  # compiled code has no signature
        settings = list(inspect.signature(factory).parameters.values())[2:]
        defaults = {one.name: one.default for one in settings if isinstance(one.default, PLAIN_TYPES)}
    module = {"_target_": path, **defaults, **given}
    add_option("model", name, {"defaults": ["/training/module", "_self_"], "name": name, "module": module})
    return name
