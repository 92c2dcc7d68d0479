"""Register a network class that is passed in Python, as if it had a YAML file in ``configs/model``."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from hsinet.building import PLAIN_TYPES, register_target, split_partial
from hsinet.config import as_list
from hsinet.config.compose import add_option, file_options
from hsinet.errors import InputError

#: The name of a file in ``configs/model``, or a callable ``(bands, outputs)`` that returns a ``torch.nn.Module``.
ModelChoice: TypeAlias = str | Callable[..., Any]


def register_models(
    models: ModelChoice | Sequence[ModelChoice] | None, config_dir: Path | str | None = None
) -> list[str]:
    """Return the name by which ``model=`` chooses each model.

    A class or function is first registered, under a name that no file of hsinet or of ``config_dir`` has.
    """
    if models is None:
        return []
    names: list[str] = []
    for model in models if isinstance(models, list | tuple) else [models]:
        names.append(
            model
            if isinstance(model, str)
            else _register(model, [*file_options("model", config_dir), *names])
        )
    return names


def add_model_override(
    model: ModelChoice | Sequence[ModelChoice] | None,
    overrides: Sequence[str] | None,
    config_dir: Path | str | None = None,
) -> list[str]:
    """Return the overrides with ``model=NAME`` first, for a command's ``model`` argument. None adds nothing."""
    lines = as_list(overrides)
    names = register_models(model, config_dir)
    if not names:
        return lines
    line = f"model={','.join(names)}"
    conflicts = [other for other in lines if other.startswith("model=") and other != line]
    if conflicts:
        raise InputError(f"The model is {names[0]!r}, but overrides has {conflicts[-1]}. Keep one.")
    return [line, *(other for other in lines if other != line)]


def _register(model: Any, taken: Collection[str]) -> str:
    """Add a user's class or function to the ``model`` group, and return its name, numbered if it is ``taken``."""
    factory, keywords = split_partial(model)
    path = register_target(factory)
    name = stem = re.sub(r"\W", "_", path.rpartition(".")[2], flags=re.ASCII)
    used_names = {other.casefold() for other in taken}
    number = 1
    while name.casefold() in used_names:  # on some file systems, models/MLP and models/mlp are one folder
        number += 1
        name = f"{stem}_{number}"
    defaults = {}
    with suppress(ValueError):  # compiled code has no signature
        # The first two parameters are the numbers of bands and outputs, which hsinet supplies.
        parameters = list(inspect.signature(factory).parameters.values())[2:]
        defaults = {
            parameter.name: parameter.default
            for parameter in parameters
            if isinstance(parameter.default, PLAIN_TYPES)
        }
    module = {"_target_": path, **defaults, **keywords}
    add_option("model", name, {"defaults": ["/training/module", "_self_"], "name": name, "module": module})
    return name
