"""The call behind a run folder, which its ``provenance.json`` records so that ``hsinet rerun`` can repeat it."""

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

from hsinet.building import PLAIN_TYPES, dotted, own_code
from hsinet.formats.atomic import checksum
from hsinet.formats.cubes.files import DATA_SUFFIXES, header_of
from hsinet.runs.replacing import PROVENANCE

Command = TypeVar("Command", bound=Callable[..., Any])

#: The setting that names a file or a run folder.
INIT_FROM = "model.init_from"
#: In a recorded call: why the source model's training rows could not be read for a refit. Empty if they were read.
TRAINING_ROWS_ERROR = "training_rows_error"
_BYTES_OF_SCAN = 2**20  # that count in a folder's checksum, since the scans may fill a disk


@dataclass(frozen=True)
class Call:
    """A command's arguments by name, its working directory, and the checksums of the ``config_dir`` at its start."""

    arguments: Mapping[str, Any]
    directory: Path
    config_checksums: Mapping[str, str]
    #: What the command found out about inputs that no argument names. See :func:`record_finding`.
    findings: dict[str, str] = field(default_factory=dict)

    def describe(self, run: Path, config: Mapping[str, Any], inputs: Iterable[str | Path]) -> dict[str, Any]:
        """The call as JSON.

        ``in_memory`` names the arguments that no file can hold, such as a DataFrame. ``other_inputs`` has the
        checksums of what was read beside the files among ``inputs``: saved models, weights and folders of scans.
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
        """The file of each model that the command read. A ``model.json`` stands for its weights."""
        names = [self.arguments.get("run"), config.get("model", {}).get("init_from")]
        overrides = self.arguments.get("overrides") or ()
        lines = [overrides] if isinstance(overrides, str) else list(overrides)
        for line in [*lines, *(config.get("sweep", {}).get("params") or ())]:
            if line.lstrip("+").startswith(f"{INIT_FROM}="):
                names += listed_starts(line)
        paths = [Path(name).expanduser() for name in names if isinstance(name, str | Path)]
        files = [file for path in paths for file in (path, path / "model.json", path / "model/model.json")]
        return [file for file in files if file.is_file()]

    def _code_checksums(self, config: Mapping[str, Any]) -> dict[str, str]:
        """Those of the user's configs and Python files, under names that do not depend on where they lie."""
        targets = [str(value) for key, value in dotted(config) if key.endswith("_target_")]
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
        # Now, since the user may go on editing during a long run.
        checksums = _config_checksums(arguments.get("config_dir")) if given.get("out") else {}
        token = CURRENT_CALL.set(Call(arguments, Path.cwd(), checksums))
        try:
            return command(*args, **keywords)
        finally:
            CURRENT_CALL.reset(token)

    vars(recording)["is_repeatable"] = True
    return cast(Command, recording)


def record_finding(key: str, text: str) -> None:
    """Add an entry to the running command's recorded call, so that ``hsinet rerun`` can compare it."""
    if call := CURRENT_CALL.get():
        call.findings[key] = text


def listed_starts(override: str) -> list[str | None]:
    """The values in an override of ``model.init_from``. A sweep may list several."""
    from hsinet.tuning.dimensions import dimension  # which imports Hydra

    setting = dimension(override, list)
    return list(setting.values) if setting else []


def input_checksum(path: Path) -> str:
    """The checksum of a file, or of a folder of scans. Hidden files and the run folders inside do not count."""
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


def input_places(name: str, run: Path, call: Mapping[str, Any]) -> list[Path]:
    """The existing paths that may be an input of a run, the likeliest first.

    The run folder may have moved, with its inputs or without them.

    Args:
        name: The input, as the user named it.
        run: Where the run folder is now.
        call: As :meth:`Call.describe` gave it. Empty for a run of 0.1 or 0.2.
    """
    file = Path(name).expanduser()
    run = run.resolve()
    places = []
    if call:
        then = Path(call["directory"], file)
        places.append(then)
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            moved = Path(os.path.normpath(run / os.path.relpath(then, call["run"])))
            places.insert(1 if file.is_absolute() else 0, moved)
    places += [root / file for root in (Path.cwd(), run, *run.parents)]
    return [place for place in dict.fromkeys(places) if place.exists()]


def _header_and_data(file: Path) -> list[Path]:
    """The files of an ENVI library or cube, from either of them. Any other file has none."""
    header = header_of(file) if file.is_file() else None
    if header is None:
        return []
    suffixes = dict.fromkeys([*DATA_SUFFIXES, *map(str.upper, DATA_SUFFIXES)])
    return [header, *filter(Path.is_file, map(header.with_suffix, suffixes))]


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


def _config_checksums(config_dir: Path | str | None) -> dict[str, str]:
    """Those of the Python and YAML files in the user's folder of configs, by their paths in it."""
    if not config_dir:
        return {}
    root = Path(config_dir)
    configs = [file for pattern in ("*.yaml", "*/*.yaml", "*/*/*.yaml") for file in root.glob(pattern)]
    files = [*own_code(root), *(file for file in configs if not file.with_name(PROVENANCE).exists())]
    return {file.relative_to(root).as_posix(): checksum(file) for file in files if file.is_file()}


def _imported_code(targets: Iterable[str], config_dir: Path | str | None) -> dict[str, Path]:
    """The files of the modules that the ``targets`` name, and of all imported ones from the same folders.

    Of an installed package, only the modules that a target names count. The keys are like ``nets/blocks.py``.
    """
    targets = [target for target in targets if not target.startswith("hsinet.")]
    if not targets:
        return {}
    modules = dict(_module_files())
    named = [name for name in modules if any(target.startswith(f"{name}.") for target in targets)]
    own = {name: file for name, file in modules.items() if not file.startswith((sys.prefix, sys.base_prefix))}
    roots = [Path(config_dir).resolve()] if config_dir else []
    for name in own.keys() & named:
        file = Path(own[name])
        roots.append(file.parents[_path_in_package(name, file).count("/")])
    found = {_path_in_package(name, Path(modules[name])): Path(modules[name]) for name in named}
    for name in own.keys() - {"__main__"}:
        path = _path_in_package(name, Path(own[name]))
        if any(root / path == Path(own[name]) for root in roots):
            found[path] = Path(own[name])
    return {path: file for path, file in found.items() if file.is_file()}


def _module_files() -> Iterator[tuple[str, str]]:
    """The name and the file of each imported module, but for hsinet's."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get(
            "__file__"
        )  # a lazy module would load on ``module.__file__``
        if isinstance(file, str) and name.partition(".")[0] != "hsinet":
            yield name, file


def _path_in_package(module: str, file: Path) -> str:
    depth = module.count(".") + (file.name == "__init__.py")
    return "/".join(file.parts[-depth - 1 :])


def _source_checksum(code: Any) -> str:
    return "sha256:" + hashlib.sha256(inspect.getsource(code).encode()).hexdigest()
