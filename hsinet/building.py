"""Build the objects that a config names with ``_target_``, and make a user's own classes nameable in configs."""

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

#: For each of the user's classes that was passed in Python: its ``_target_``, and the source code of its file.
REGISTERED_SOURCES: dict[str, bytes] = {}
#: The types that a setting of a user's class may have, alone or in a list.
PLAIN_TYPES = (type(None), bool, int, float, str)
_SIMPLE_HYDRA_KEYS = ("_target_", "_partial_")  # the Hydra keys that `build` can handle without Hydra
_aliases: dict[Callable[..., Any], str] = {}  # the `_target_` made up for each class that cannot be imported


def add_to_import_path(config_dir: Path | str) -> Path:
    """Put the user's config folder on ``sys.path``, so that a ``_target_`` can name its code.

    Return the resolved folder.
    """
    if not (folder := Path(config_dir).resolve()).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return folder


def user_python_files(config_dir: Path | str | None) -> list[Path]:
    """Return the Python files in the user's config folder, sorted by name."""
    return sorted(Path(config_dir).glob("*.py")) if config_dir else []


def build(node: Mapping[str, Any], **arguments: Any) -> Any:
    """Build the object that a config node names with ``_target_``.

    Args:
        node: A ``_target_`` and its settings. With ``_partial_``, one of hsinet's classes is returned as a partial.
        **arguments: Further arguments of the constructor. They bypass Hydra, so a user's text is never interpreted.
    """
    # Hydra is slow to import, so hsinet's own classes are built without it.
    if _has_only_hsinet_targets(node):
        factory: Any = locate(node["_target_"])
        settings = {key: _build_nested(value) for key, value in node.items() if key not in _SIMPLE_HYDRA_KEYS}
        if node.get("_partial_"):
            return functools.partial(factory, **settings | arguments)
    else:
        # Scalar settings bypass Hydra, which would spend milliseconds on them in each trial of a sweep.
        settings = {
            key: value
            for key, value in node.items()
            if key[0] != "_" and not isinstance(value, Mapping | list)
        }
        factory = _hydra_partial({key: node[key] for key in node if key not in settings})
    try:
        return factory(**settings | arguments)
    except TypeError as error:  # Hydra accepts any setting added with +, so an unknown one fails only here
        if unknown := re.search(r"unexpected keyword argument ('\w+')", str(error)):
            owner = node["_target_"].rpartition(".")[2].removesuffix("Model")
            raise InputError(f"{owner} has no setting {unknown[1]}. Leave it out.") from error
        raise


def _has_only_hsinet_targets(node: Any) -> bool:
    """Whether every ``_target_`` in a config node is part of hsinet, and no advanced Hydra key is used.

    Such a node can be built without Hydra.
    """
    if isinstance(node, list):
        return all(map(_has_only_hsinet_targets, node))
    if not isinstance(node, Mapping):
        return True
    if any(str(key).startswith("_") and key not in _SIMPLE_HYDRA_KEYS for key in node):
        return False
    if "_target_" in node and not (
        str(node["_target_"]).startswith("hsinet.") and callable(locate(node["_target_"]))
    ):
        return False
    return all(map(_has_only_hsinet_targets, node.values()))


def _build_nested(value: Any) -> Any:
    """Return a copy of a setting's value in which each ``_target_`` node is replaced by its object."""
    if isinstance(value, list):
        return [_build_nested(entry) for entry in value]
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        return build(value)
    return {key: _build_nested(entry) for key, entry in value.items()}


def _hydra_partial(node: Config) -> Any:
    """Return the ``functools.partial`` that Hydra makes of a ``_target_`` node."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(node, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"Cannot build {node['_target_']}: {error.__cause__ or error}") from error


def named_arguments(construct: Callable[..., None], *args: Any, **settings: Any) -> dict[str, Any]:
    """Return the arguments of a call to an ``__init__`` by name, with defaults filled in and without ``self``."""
    bound = inspect.signature(construct).bind(None, *args, **settings)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= value
        elif kind is not inspect.Parameter.VAR_POSITIONAL:
            named[name] = value
    return named


def store_arguments(construct: Constructor) -> Constructor:
    """Decorate an ``__init__`` to store its arguments in ``self.arguments``, for use in checkpoints."""

    @functools.wraps(construct)
    def init_and_store(self: Any, *args: Any, **settings: Any) -> None:
        construct(self, *args, **settings)
        self.arguments = named_arguments(construct, *args, **settings)

    return cast(Constructor, init_and_store)


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting of a nested config as a pair of its dotted key, such as ``model.lr``, and its value."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def split_partial(model: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Split a user's ``model=`` into its class or function and its keyword settings.

    Args:
        model: A class, a function, or a ``functools.partial`` of one.

    Raises:
        InputError: If the model is an instance or part of hsinet, or if a setting cannot be saved as YAML.
    """
    is_partial = isinstance(model, functools.partial)
    factory = model.func if is_partial else model
    keywords = model.keywords if is_partial else {}
    if not (inspect.isclass(factory) or inspect.isfunction(factory)) or (is_partial and model.args):
        raise InputError(
            f"model= takes a name, a class or a function, not a {type(model).__name__} that is already made: each "
            "fold needs a network of its own. Give settings by keyword, as in functools.partial(MyNet, width=32)."
        )
    if factory.__module__.startswith("hsinet."):
        raise InputError(
            f"Choose hsinet's own models by name, as in model='mlp', and not with the class {factory.__name__}."
        )
    for name, value in keywords.items():
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, PLAIN_TYPES) for item in items):
            raise InputError(
                f"{name}={value!r} cannot be saved with the run: a setting must be a number, a text or a list of "
                "them. Write a function that makes the module with this value, and pass that function as model=."
            )
    return factory, keywords


def register_target(factory: Callable[..., Any]) -> str:
    """Return a ``_target_`` that resolves to a user's class or function.

    The class is also added to ``REGISTERED_SOURCES``, which allows saved models to name it.
    """
    path = f"{factory.__module__}.{factory.__qualname__}"
    file = getattr(sys.modules.get(factory.__module__), "__file__", None)
    if file and Path(file).is_file() and locate(path) is factory:
        REGISTERED_SOURCES[path] = Path(file).read_bytes()
        return path
    # The class was defined in a notebook or inside a function, so it cannot be imported. It gets a unique module
    # name, so that a later class of the same name never reuses its fits.
    if factory not in _aliases:
        module = ModuleType(f"given_{uuid.uuid4().hex[:12]}")
        name = re.sub(r"\W", "", factory.__name__.replace("<lambda>", "network"))
        setattr(module, name, factory)
        sys.modules[module.__name__] = module
        _aliases[factory] = f"{module.__name__}.{name}"
    REGISTERED_SOURCES[_aliases[factory]] = b""
    return _aliases[factory]
