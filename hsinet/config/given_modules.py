"""A network that is handed over in Python: it gets the entry in ``configs/model`` that a YAML file would give it."""

import inspect
import re
import sys
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from pydoc import locate
from types import ModuleType
from typing import Any, TypeAlias

from hsinet.building import GIVEN_CODE
from hsinet.config.compose import add_option, file_options
from hsinet.errors import InputError
from hsinet.formats.stored.settings import CLASS, Settings, rewritten

#: A file of ``configs/model``, or what makes a ``torch.nn.Module`` from the counts of bands and outputs.
ModelChoice: TypeAlias = str | Callable[..., Any]

_PLAIN = (type(None), bool, int, float, str)
_aliases: dict[Callable[..., Any], str] = {}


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


def with_class(description: Mapping[str, Any], model: Callable[..., Any]) -> Settings:
    """A saved model's description, in which this class stands for the user's class of the same name."""
    path, found = _path(_unwrapped(model)[0]), []

    def rebound(settings: Settings) -> Settings:
        if str(settings.get(CLASS)).rpartition(".")[2] != path.rpartition(".")[2]:
            return settings
        found.append(settings)
        return settings | {CLASS: path}

    rebuilt: Settings = rewritten(description, rebound)
    if not found:
        raise InputError(f"This run was not trained with a class called {path.rpartition('.')[2]}.")
    return rebuilt


def _register(model: Any, taken: Collection[str]) -> str:
    factory, given = _unwrapped(model)
    path = _path(factory)
    name = stem = re.sub(r"\W", "_", path.rpartition(".")[2], flags=re.ASCII)
    others, number = {other.casefold() for other in (*file_options("model"), *taken)}, 1
    while name.casefold() in others:  # some disks do not tell models/MLP from models/mlp
        number += 1
        name = f"{stem}_{number}"
    defaults = {}
    with suppress(ValueError):  # compiled code has no signature
        settings = list(inspect.signature(factory).parameters.values())[2:]
        defaults = {one.name: one.default for one in settings if isinstance(one.default, _PLAIN)}
    module = {"_target_": path, **defaults, **given}
    add_option("model", name, {"defaults": ["/training/module", "_self_"], "name": name, "module": module})
    return name


def _unwrapped(model: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The class or function, and the settings of a ``functools.partial``."""
    factory, placed, given = (
        (model.func, model.args, model.keywords) if isinstance(model, partial) else (model, (), {})
    )
    if not (inspect.isclass(factory) or inspect.isfunction(factory)) or placed:
        raise InputError(
            f"model= takes a name, a class or a function, not a {type(model).__name__} that is already made: each "
            "fold needs a network of its own. Give settings by keyword, as in functools.partial(MyNet, width=32)."
        )
    if factory.__module__.startswith("hsinet."):
        raise InputError(f"hsinet's own models go by name, as in model='mlp', and not as {factory.__name__}.")
    for name, value in given.items():
        if not all(isinstance(item, _PLAIN) for item in (value if isinstance(value, list) else [value])):
            raise InputError(
                f"{name}={value!r} cannot be saved with the run. A setting is a number, a word or a list of such; "
                "fix any other inside a function that makes the module, and give that function."
            )
    return factory, given


def _path(factory: Callable[..., Any]) -> str:
    """The ``_target_`` that gives this very object, which saved models may from now on name."""
    path = f"{factory.__module__}.{factory.__qualname__}"
    file = getattr(sys.modules.get(factory.__module__), "__file__", None)
    if file and Path(file).is_file() and locate(path) is factory:
        GIVEN_CODE[path] = Path(file).read_bytes()
        return path
    # It lives in a notebook or a function. A later class of the same name must not take over its fits.
    if factory not in _aliases:
        home = ModuleType(f"given_{uuid.uuid4().hex[:12]}")
        name = re.sub(r"\W", "", factory.__name__.replace("<lambda>", "network"))
        setattr(home, name, factory)
        sys.modules[home.__name__], _aliases[factory] = home, f"{home.__name__}.{name}"
    GIVEN_CODE[_aliases[factory]] = b""
    return _aliases[factory]
