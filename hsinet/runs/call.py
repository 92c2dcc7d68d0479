"""The call behind a run folder, which its ``provenance.json`` records so that ``hsinet rerun`` can repeat it."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from hsinet.building import PLAIN_TYPES, dotted, own_code
from hsinet.formats.atomic import checksum

Command = TypeVar("Command", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    """The arguments of a command, by name, and the working directory in which it was called."""

    arguments: Mapping[str, Any]
    directory: Path

    def describe(self, run: Path, config: Mapping[str, Any]) -> dict[str, Any]:
        """The call as JSON. ``in_memory`` names the arguments that no file can hold, such as a DataFrame."""
        arguments = {}
        in_memory = []
        for name, value in self.arguments.items():
            try:
                arguments[name] = _as_json(value)
            except TypeError:
                in_memory.append(name)
        return {
            "arguments": arguments,
            "in_memory": in_memory,
            "directory": str(self.directory),
            "run": str(run),
            "code": self._code_checksums(config),
        }

    def _code_checksums(self, config: Mapping[str, Any]) -> dict[str, str]:
        """Those of the user's configs and Python files, under names that do not depend on where they lie."""
        files: dict[str, Path] = {}
        for key, target in dotted(config):
            if key.endswith("_target_") and not str(target).startswith("hsinet."):
                files |= dict(_module_files(str(target).partition(".")[0], str(target)))
        if config_dir := self.arguments.get("config_dir"):
            root = Path(config_dir)
            for file in (*own_code(root), *root.glob("*/*.yaml")):
                files[file.relative_to(root).as_posix()] = file
            for package in root.glob("*/"):
                files |= dict(_module_files(package.name))
        checksums = {name: checksum(file) for name, file in sorted(files.items()) if file.is_file()}
        models = self.arguments.get("model")
        for model in models if isinstance(models, list | tuple) else [models]:
            code = getattr(model, "func", model)
            if callable(code):
                with suppress(OSError, TypeError):  # Python may not know the source of a notebook's class
                    checksums[code.__name__] = _source_checksum(code)
        return checksums


#: The call of the command that is running, if that is :func:`repeatable`.
CURRENT_CALL: ContextVar[Call | None] = ContextVar("call", default=None)


def repeatable(command: Command) -> Command:
    """A decorator for a command that writes a run folder. The folder then records the call, for ``hsinet rerun``.

    The command takes ``out`` and ``overwrite``. An argument that may name a file has ``Path`` in its annotation.
    """
    signature = inspect.signature(command)

    @functools.wraps(command)
    def recording(*args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords).arguments
        arguments = {
            name: value
            for name, value in given.items()
            if name not in ("out", "overwrite") and value is not signature.parameters[name].default
        }
        token = CURRENT_CALL.set(Call(arguments, Path.cwd()))
        try:
            return command(*args, **keywords)
        finally:
            CURRENT_CALL.reset(token)

    vars(recording)["is_repeatable"] = True
    return cast(Command, recording)


def _as_json(value: Any) -> Any:
    """Raises TypeError for what is not a number, a text, a path, or a list or dict of such."""
    if isinstance(value, np.ndarray | np.generic):
        return _as_json(value.tolist())
    if isinstance(value, PLAIN_TYPES):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple | set | range):
        return [_as_json(entry) for entry in value]
    if isinstance(value, Mapping):
        return {str(key): _as_json(entry) for key, entry in value.items()}
    raise TypeError(type(value).__name__)


def _module_files(package: str, target: str = "") -> Iterator[tuple[str, Path]]:
    """The imported files of a package, such as ``nets/blocks.py``. Of an installed one, only those above ``target``."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != package or package == "hsinet":
            continue
        file = getattr(module, "__file__", None)
        if file and (not file.startswith((sys.prefix, sys.base_prefix)) or target.startswith(f"{name}.")):
            ending = "/__init__.py" if file.endswith("__init__.py") else ".py"
            yield name.replace(".", "/") + ending, Path(file)


def _source_checksum(code: Any) -> str:
    return "sha256:" + hashlib.sha256(inspect.getsource(code).encode()).hexdigest()
