"""Configs, and the objects that their ``_target_`` nodes name."""

import functools
import inspect
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from pydoc import locate
from types import ModuleType
from typing import Any, TypeVar, cast

from hsinet.errors import InputError

Config = dict[str, Any]
Constructor = TypeVar("Constructor", bound=Callable[..., None])

#: The user's classes that were handed over in Python, by ``_target_``, each with the source of its file.
GIVEN_CODE: dict[str, bytes] = {}
#: What a setting of such a class may be, alone or in a list.
PLAIN_TYPES = (type(None), bool, int, float, str)
_OWN_KEYS = ("_target_", "_partial_")  # those of Hydra's keys that hsinet reads without it
_aliases: dict[Callable[..., Any], str] = {}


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
    if _is_all_hsinet(
        node
    ):  # Hydra is slow to import, and a saved model of hsinet's own kinds needs none of it
        factory: Any = locate(node["_target_"])
        settings = {key: _build_nested(value) for key, value in node.items() if key not in _OWN_KEYS}
        if node.get("_partial_"):
            return functools.partial(factory, **settings | arguments)
    else:
        # Hydra takes milliseconds over a dozen values, which a sweep would pay for each setting.
        settings = {
            key: value
            for key, value in node.items()
            if key[0] != "_" and not isinstance(value, Mapping | list)
        }
        factory = _hydra_partial({key: node[key] for key in node if key not in settings})
    try:
        return factory(**settings | arguments)
    except TypeError as error:  # a setting added with + passes Hydra, and is found out only here
        if unknown := re.search(r"unexpected keyword argument ('\w+')", str(error)):
            owner = node["_target_"].rpartition(".")[2].removesuffix("Model")
            raise InputError(f"{owner} has no setting {unknown[1]}.") from error
        raise


def _is_all_hsinet(node: Any) -> bool:
    """Whether every ``_target_`` in a node is one of hsinet's, and no other key of Hydra's is used."""
    if isinstance(node, list):
        return all(map(_is_all_hsinet, node))
    if not isinstance(node, Mapping):
        return True
    if any(str(key).startswith("_") and key not in _OWN_KEYS for key in node):
        return False
    if "_target_" in node and not (
        str(node["_target_"]).startswith("hsinet.") and callable(locate(node["_target_"]))
    ):
        return False
    return all(map(_is_all_hsinet, node.values()))


def _build_nested(value: Any) -> Any:
    """A copy of a setting, with an object in place of each ``_target_`` node."""
    if isinstance(value, list):
        return [_build_nested(entry) for entry in value]
    if not isinstance(value, Mapping):
        return value
    return (
        build(value) if "_target_" in value else {key: _build_nested(entry) for key, entry in value.items()}
    )


def _hydra_partial(node: Config) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(node, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"Cannot build {node['_target_']}: {error.__cause__ or error}") from error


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


def split_partial(model: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The class or function, and the settings of a ``functools.partial``."""
    factory, placed, given = (
        (model.func, model.args, model.keywords) if isinstance(model, functools.partial) else (model, (), {})
    )
    if not (inspect.isclass(factory) or inspect.isfunction(factory)) or placed:
        raise InputError(
            f"model= takes a name, a class or a function, not a {type(model).__name__} that is already made: each "
            "fold needs a network of its own. Give settings by keyword, as in functools.partial(MyNet, width=32)."
        )
    if factory.__module__.startswith("hsinet."):
        raise InputError(f"hsinet's own models go by name, as in model='mlp', and not as {factory.__name__}.")
    for name, value in given.items():
        if not all(isinstance(item, PLAIN_TYPES) for item in (value if isinstance(value, list) else [value])):
            raise InputError(
                f"{name}={value!r} cannot be saved with the run. A setting is a number, a word or a list of such; "
                "fix any other inside a function that makes the module, and give that function."
            )
    return factory, given


def target_of(factory: Callable[..., Any]) -> str:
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
