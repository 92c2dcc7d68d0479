"""Configs, and the objects that their ``_target_`` nodes name."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from hsinet.errors import InputError

Config = dict[str, Any]
Constructor = TypeVar("Constructor", bound=Callable[..., None])

#: The user's classes that were handed over in Python, by ``_target_``, each with the source of its file.
GIVEN_CODE: dict[str, bytes] = {}


def importable(config_dir: Path | str) -> Path:
    """The user's folder of configs, whose Python files a ``_target_`` may from now on name."""
    if not (folder := Path(config_dir).resolve()).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return folder


def own_code(config_dir: Path | str | None) -> list[Path]:
    """The user's Python files in a folder of configs."""
    return sorted(Path(config_dir).glob("*.py")) if config_dir else []


def build(node: Mapping[str, Any], **arguments: Any) -> Any:
    """Make the object that a ``_target_`` names. The arguments bypass Hydra, so users' text stays text."""
    # Hydra takes milliseconds over a dozen values, which a sweep would pay for each setting.
    plain = {
        key: value for key, value in node.items() if key[0] != "_" and not isinstance(value, Mapping | list)
    }
    try:
        factory = instantiate(
            {key: node[key] for key in node if key not in plain}, _partial_=True, _convert_="all"
        )
    except InstantiationException as error:
        raise InputError(f"Cannot build {node['_target_']}: {error.__cause__ or error}") from error
    try:
        return factory(**plain | arguments)
    except TypeError as error:  # a setting added with + passes Hydra, and is found out only here
        if unknown := re.search(r"unexpected keyword argument ('\w+')", str(error)):
            owner = node["_target_"].rpartition(".")[2]
            raise InputError(f"{owner} has no setting {unknown[1]}.") from error
        raise


def named_arguments(construct: Callable[..., None], *args: Any, **settings: Any) -> dict[str, Any]:
    """The arguments of a call to an ``__init__``, less ``self``, by name and with its defaults."""
    bound = inspect.signature(construct).bind(None, *args, **settings)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = bound.signature.parameters[name].kind
        if kind is not inspect.Parameter.VAR_POSITIONAL:
            named |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def keeps_arguments(construct: Constructor) -> Constructor:
    """Makes an ``__init__`` note its ``arguments``, from which a checkpoint builds the object again."""

    @functools.wraps(construct)
    def noting(self: Any, *args: Any, **settings: Any) -> None:
        construct(self, *args, **settings)
        self.arguments = named_arguments(construct, *args, **settings)

    return cast(Constructor, noting)


def dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting under the name that an override gives it."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
