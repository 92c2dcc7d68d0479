"""Record a command's call in its run's ``provenance.json``, so that ``hsinet rerun`` can repeat it."""

import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from hsinet.building import PLAIN_TYPES, flatten_config, user_python_files
from hsinet.formats.atomic import checksum
from hsinet.formats.cubes.files import DATA_SUFFIXES, find_header
from hsinet.runs.replacing import PROVENANCE

Command = TypeVar("Command", bound=Callable[..., Any])

#: The only setting whose value is a path: a file of weights or a run folder.
INIT_FROM = "model.init_from"
#: In a recorded call: why the source model's training rows could not be read for a refit. Empty if they were read.
TRAINING_ROWS_ERROR = "training_rows_error"
_BYTES_OF_SCAN = 2**20  # a folder's checksum reads only this much of each file, since scans are large


@dataclass(frozen=True)
class Call:
    """One call of a command: its arguments, its working directory, and the checksums of its config folder."""

    arguments: Mapping[str, Any]
    directory: Path
    config_checksums: Mapping[str, str]
    #: What the command found out about inputs that no argument names. See :func:`record_finding`.
    findings: dict[str, str] = field(default_factory=dict)

    def describe(self, run: Path, config: Mapping[str, Any], inputs: Iterable[str | Path]) -> dict[str, Any]:
        """Return the call as a dict for ``provenance.json``.

        Its ``in_memory`` names the arguments that JSON cannot hold, such as a DataFrame. Its ``other_inputs`` has the
        checksums of saved models, files of weights, folders of scans and the companion files of ENVI inputs.

        Args:
            run: The run folder.
            config: The resolved settings.
            inputs: The files and folders that the command read.
        """
        arguments = {}
        in_memory = []
        for name, value in self.arguments.items():
            try:
                arguments[name] = _as_json(value)
            except TypeError:
                in_memory.append(name)
        paths = list(map(Path, inputs))
        others = [path for path in paths if path.is_dir()]
        others += [file for path in paths for file in _header_and_data(path) if file != path]
        others += self._model_files(config)
        return {
            "arguments": arguments,
            "in_memory": in_memory,
            "directory": str(self.directory),
            "run": str(run),
            "other_inputs": {str(path): input_checksum(path) for path in others},
            "code": self._code_checksums(config),
            **self.findings,
        }

    def _model_files(self, config: Mapping[str, Any]) -> list[Path]:
        """Return the file of each saved model that the command read, as ``run`` or through ``model.init_from``.

        For a model folder, this is its ``model.json``, which holds the checksum of the weights.
        """
        names = [self.arguments.get("run"), config.get("model", {}).get("init_from")]
        overrides = self.arguments.get("overrides") or ()
        lines = [overrides] if isinstance(overrides, str) else overrides
        for line in [*lines, *(config.get("sweep", {}).get("params") or ())]:
            if line.lstrip("+").startswith(f"{INIT_FROM}="):
                names += init_from_values(line)
        paths = [Path(name).expanduser() for name in names if isinstance(name, str | Path)]
        files = [file for path in paths for file in (path, path / "model.json", path / "model/model.json")]
        return [file for file in files if file.is_file()]

    def _code_checksums(self, config: Mapping[str, Any]) -> dict[str, str]:
        """Return the checksums of the user's configs and Python code, by names that do not depend on their location."""
        targets = [str(value) for key, value in flatten_config(config) if key.endswith("_target_")]
        files = _imported_code(targets, self.arguments.get("config_dir"))
        checksums = {name: checksum(file) for name, file in files.items()} | dict(self.config_checksums)
        models = self.arguments.get("model")
        for model in models if isinstance(models, list | tuple) else [models]:
            code = getattr(model, "func", model)
            if callable(code):
                with suppress(OSError, TypeError):  # Python may not know the source of a notebook's class
                    checksums[code.__name__] = _source_checksum(code)
        return dict(sorted(checksums.items()))


#: The call of the command that is running, if that is :func:`repeatable`.
CURRENT_CALL: ContextVar[Call | None] = ContextVar("call", default=None)


def repeatable(command: Command) -> Command:
    """Decorate a command that writes a run folder, so that the folder records the call for ``hsinet rerun``.

    The command must take ``out`` and ``overwrite``. An argument that may name a file needs ``Path`` in its
    annotation.
    """
    signature = inspect.signature(command)

    @functools.wraps(command)
    def recording(*args: Any, **keywords: Any) -> Any:
        """Run the command with its arguments and config checksums in ``CURRENT_CALL``, for the run folder to store."""
        given = signature.bind(*args, **keywords).arguments
        arguments = {
            name: value
            for name, value in given.items()
            if name not in ("out", "overwrite") and value is not signature.parameters[name].default
        }
        # Take the checksums at the start, since the user may edit the files during a long run.
        checksums = _config_checksums(arguments.get("config_dir")) if given.get("out") else {}
        token = CURRENT_CALL.set(Call(arguments, Path.cwd(), checksums))
        try:
            return command(*args, **keywords)
        finally:
            CURRENT_CALL.reset(token)

    vars(recording)["is_repeatable"] = True
    return cast(Command, recording)


def record_finding(key: str, text: str) -> None:
    """Add an entry to the running command's call in ``provenance.json``, so that ``hsinet rerun`` can compare it."""
    if call := CURRENT_CALL.get():
        call.findings[key] = text


def init_from_values(override: str) -> list[str | None]:
    """Return the paths in a ``model.init_from`` override. A sweep may list several, and None for no saved network."""
    from hsinet.tuning.dimensions import dimension  # which imports Hydra

    setting = dimension(override, list)
    return list(setting.values) if setting else []


def input_checksum(path: Path) -> str:
    """Return the checksum of a file, or of a folder of scans without its hidden files and run folders.

    Scans are large, so a folder's checksum covers only the name, the size and the start of each file.
    """
    if not path.is_dir():
        return checksum(path)
    digest = hashlib.sha256()
    for parent, folders, names in os.walk(path):
        folders[:] = sorted(
            name for name in folders if name[0] != "." and not Path(parent, name, PROVENANCE).exists()
        )
        files = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        for file in filter(Path.is_file, files):
            digest.update(os.fsencode(f"{file.relative_to(path).as_posix()} {file.stat().st_size}"))
            with suppress(OSError), file.open("rb") as handle:
                digest.update(handle.read(_BYTES_OF_SCAN))
    return "sha256:" + digest.hexdigest()


def possible_input_paths(name: str, run: Path, call: Mapping[str, Any]) -> list[Path]:
    """Return the existing paths that may be a run's input ``name``, the most likely first.

    The run folder may have been moved, with or without its inputs.

    Args:
        name: The input's path, as the user gave it.
        run: The present path of the run folder.
        call: The recorded call, from :meth:`Call.describe`. Empty for a run of hsinet 0.1 or 0.2.
    """
    file = Path(name).expanduser()
    run = run.resolve()
    places = []
    if call:
        original = Path(call["directory"], file)
        places.append(original)
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            # Where the input would be if it had been moved together with the run folder.
            moved = Path(os.path.normpath(run / os.path.relpath(original, call["run"])))
            places.insert(1 if file.is_absolute() else 0, moved)
    places += [root / file for root in (Path.cwd(), run, *run.parents)]
    return [place for place in dict.fromkeys(places) if place.exists()]


def _header_and_data(file: Path) -> list[Path]:
    """Return the header and data files of an ENVI cube or library, given either. Empty for any other file."""
    header = find_header(file) if file.is_file() else None
    if header is None:
        return []
    suffixes = dict.fromkeys([*DATA_SUFFIXES, *map(str.upper, DATA_SUFFIXES)])
    return [header, *filter(Path.is_file, map(header.with_suffix, suffixes))]


def _as_json(value: Any) -> Any:
    """Convert a value to JSON types. Raise TypeError unless it is a number, text, path, or collection of them."""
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


def _config_checksums(config_dir: Path | str | None) -> dict[str, str]:
    """Return the checksums of the Python and YAML files in the user's config folder, by their relative paths."""
    if not config_dir:
        return {}
    root = Path(config_dir)
    configs = [file for pattern in ("*.yaml", "*/*.yaml", "*/*/*.yaml") for file in root.glob(pattern)]
    files = [*user_python_files(root), *(file for file in configs if not file.with_name(PROVENANCE).exists())]
    return {file.relative_to(root).as_posix(): checksum(file) for file in files if file.is_file()}


def _imported_code(targets: Iterable[str], config_dir: Path | str | None) -> dict[str, Path]:
    """Return the source files of the user's modules, by paths such as ``nets/blocks.py``.

    ``targets`` are Hydra's class paths, such as ``nets.blocks.Net``. The result has the modules that they name, and
    every imported module from the same folders or from ``config_dir``. Of an installed package, it has only the
    modules that are named.
    """
    targets = [target for target in targets if not target.startswith("hsinet.")]
    if not targets:
        return {}
    modules = dict(_module_files())
    named = [name for name in modules if any(target.startswith(f"{name}.") for target in targets)]
    not_installed = {
        name: file for name, file in modules.items() if not file.startswith((sys.prefix, sys.base_prefix))
    }
    roots = [Path(config_dir).resolve()] if config_dir else []
    for name in not_installed.keys() & named:
        file = Path(not_installed[name])
        roots.append(file.parents[_path_in_package(name, file).count("/")])
    found = {_path_in_package(name, Path(modules[name])): Path(modules[name]) for name in named}
    for name in not_installed.keys() - {"__main__"}:
        path = _path_in_package(name, Path(not_installed[name]))
        if any(root / path == Path(not_installed[name]) for root in roots):
            found[path] = Path(not_installed[name])
    return {path: file for path, file in found.items() if file.is_file()}


def _module_files() -> Iterator[tuple[str, str]]:
    """Yield the name and the source file of each imported module outside hsinet."""
    for name, module in list(sys.modules.items()):
        # Not `module.__file__`, which would make a lazy module load.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] != "hsinet":
            yield name, file


def _path_in_package(module: str, file: Path) -> str:
    """Return a module's file path from its top package down, such as ``nets/blocks.py`` for ``nets.blocks``."""
    depth = module.count(".") + (file.name == "__init__.py")
    return "/".join(file.parts[-depth - 1 :])


def _source_checksum(code: Any) -> str:
    """Return the SHA-256 checksum of the source code of a class or function."""
    return "sha256:" + hashlib.sha256(inspect.getsource(code).encode()).hexdigest()
