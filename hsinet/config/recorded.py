"""Recover a command's arguments from its run folder, for ``hsinet rerun``.

A run folder is data, and may come from anyone. So nothing in it may choose code, a config folder, a launcher or a
logger: the user must name those again.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import hsinet
from hsinet.building import Config, flatten_config
from hsinet.config import as_list
from hsinet.config.compose import compose_settings, group_options, key_of, may_name_code
from hsinet.errors import InputError
from hsinet.formats.atomic import checksum
from hsinet.runs.call import INIT_FROM, init_from_values, possible_input_paths
from hsinet.runs.replacing import PROVENANCE, PROVENANCE_VERSION, read_provenance
from hsinet.tuning.dimensions import dimension, format_value

#: Sections that say where work runs and where it is logged. They may start programs and reach other machines.
MACHINE_SECTIONS = ("launcher", "logger")
_NEVER_REPEATED = ("out", "overwrite", "config_dir", "reuse")


@dataclass(frozen=True)
class RecordedRun:
    """A finished run folder and the content of its ``provenance.json``."""

    folder: Path
    provenance: Mapping[str, Any]

    @classmethod
    def read(cls, run: Path | str) -> "RecordedRun":
        """Read a run's ``provenance.json``. Raise InputError if it is missing, or if a newer hsinet wrote it."""
        provenance = read_provenance(Path(run))
        if provenance is None:
            raise InputError(f"{run} is not a run folder: it has no {PROVENANCE} that hsinet wrote.")
        if provenance["format_version"] > PROVENANCE_VERSION:
            raise InputError(f"{run} was written by a newer hsinet. Upgrade hsinet.")
        return cls(Path(run), provenance)

    @property
    def command(self) -> Callable[..., Any]:
        """The function, such as ``hsinet.train``, that wrote the run folder."""
        name = self.provenance["command"]
        command: Any = getattr(hsinet, name) if name in hsinet.__all__ else None
        if not getattr(command, "is_repeatable", False):
            raise InputError(f"{self.folder} is a run of {name[:40]!r}, which rerun cannot repeat.")
        return command

    @property
    def call(self) -> Mapping[str, Any]:
        """The stored arguments and input files of the run's command. Empty for a run of hsinet 0.1 or 0.2."""
        return self.provenance.get("call", {})

    def config(self) -> Config:
        """Read the run's ``config.yaml``."""
        return dict(yaml.safe_load((self.folder / "config.yaml").read_bytes()))

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments that repeat the run, with file paths that are valid from the current folder.

        Arguments that the user has ``given`` again replace the recorded ones.
        """
        parameters = inspect.signature(self.command).parameters
        if unknown := [name for name in given if name not in parameters]:
            raise InputError(f"{self.provenance['command']} takes no {unknown[0]}. Leave it out.")
        recorded = dict(self.call["arguments"]) if self.call else self._arguments_of_old_run(given)
        self._require_given(recorded, given)
        arguments = {}
        for name, value in recorded.items():
            if name in parameters and name not in (*_NEVER_REPEATED, "overrides", *given):
                names_files = name == "run" or "Path" in str(parameters[name].annotation)
                arguments[name] = self._locate_all(value) if names_files else value
        for name in as_list(arguments.get("model")):
            self._refuse_code(f"model={name}")
        overrides = self._merge_overrides(as_list(recorded.get("overrides")), as_list(given.get("overrides")))
        return arguments | dict(given) | ({"overrides": overrides} if overrides else {})

    @property
    def checksums(self) -> dict[str, str]:
        """The checksum of each file or folder that the run read, by its path as the user gave it."""
        return self.provenance.get("inputs", {}) | self.call.get("other_inputs", {})

    def locate(self, name: str) -> Path:
        """Return the present path of the run's input file ``name``. Raise InputError if it is not found.

        A relative path stays relative, because reports show it.
        """
        found = possible_input_paths(name, self.folder, self.call)
        if not found:
            raise InputError(
                f"{self.folder} was made from {name}, which is no longer there. Put the file back. If it is the "
                "input table, you can give its new path with --table."
            )
        if not self.call:  # without the working directory, only the checksum tells which place is meant
            found.sort(key=lambda place: not place.is_file() or checksum(place) != self.checksums.get(name))
        if not Path(name).is_absolute():
            with suppress(ValueError):  # on Windows, no relative path leads to another drive
                return Path(os.path.relpath(found[0]))
        return found[0]

    def _locate_all(self, value: Any) -> Any:
        """Return an argument's value with each file name replaced by the file's present path."""
        if isinstance(value, list):
            return [self._locate_all(entry) for entry in value]
        return self.locate(value) if isinstance(value, str) else value

    def _require_given(self, recorded: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Raise InputError unless the user has ``given`` again the arguments that cannot come from the run folder.

        These are the config folder, and any argument that was a Python object, such as a DataFrame.
        """
        if recorded.get("config_dir") and "config_dir" not in given:
            raise InputError(
                f"{self.folder} was made with --config-dir {recorded['config_dir']}. For safety, rerun loads no "
                "code by itself. If you trust that folder, add --config-dir with its path."
            )
        for name in self.call.get("in_memory", ()):
            if name not in given:
                advice = f"Give it again in Python: hsinet.rerun(RUN, {name}=...)"
                raise InputError(
                    f"The {name} of {self.folder} was passed as a Python object, and the folder does not hold it. "
                    + (f"{advice}, or as a file with --table." if name == "table" else f"{advice}.")
                )

    def _merge_overrides(self, recorded: Sequence[str], typed: Sequence[str]) -> list[str]:
        """Return the recorded overrides that are safe to repeat, followed by the newly ``typed`` ones.

        A typed override replaces a recorded one with the same key. A recorded launcher or logger is left out. Raise
        InputError for a recorded override that could run code.
        """
        replaced = set(map(key_of, typed))
        lines = []
        for line in recorded:
            key = key_of(line)
            if key in replaced or key.partition(".")[0] in MACHINE_SECTIONS:
                continue
            self._refuse_code(line)
            lines.append(self._relocate_init_from(line) if key == INIT_FROM else line)
        return [*lines, *typed]

    def _refuse_code(self, line: str) -> None:
        """Raise InputError if a recorded override could choose code to run."""
        if may_name_code(line):
            raise InputError(
                f"{self.folder} has the setting {line[:200]}, which could run code. rerun does not repeat such "
                "a setting by itself. If you trust it, type it yourself: hsinet rerun RUN KEY=VALUE."
            )

    def _relocate_init_from(self, line: str) -> str:
        """Return a ``model.init_from`` override with the present path of each saved network that it lists."""
        starts = ["null" if name is None else str(self.locate(name)) for name in init_from_values(line)]
        return f"{line.partition('=')[0]}={','.join(starts)}"

    def _arguments_of_old_run(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Reconstruct the arguments of a run of hsinet 0.1 or 0.2 from its flags, input files and ``config.yaml``."""
        command = self.provenance["command"]
        flags = dict(self.provenance["flags"])
        config = self.config()
        if "table" not in inspect.signature(self.command).parameters or command == "validate":
            raise InputError(
                f"{self.folder} is from an earlier hsinet, which recorded too little to repeat it."
            )
        files = [name for name in self.provenance.get("inputs", {}) if name not in flags.values()]
        config_dir = given.get("config_dir")
        if "tables" in flags:
            suite = _arguments_of_old_suite(config, config_dir)
            if flags["suite"]:
                return suite | {"suite": flags["suite"]}
            flags = flags["tables"][0] | suite
        else:
            training_overrides = []
            if self.provenance["format_version"] == 1 and command in ("train", "sweep", "benchmark"):
                flags["group"] = flags.get("group") or "none"  # 0.1 looked for no group
                training_overrides = ["experiment=plain"]  # the way in which 0.1 trained networks
            flags["overrides"] = _overrides_from_config(command, config, training_overrides, config_dir)
        return flags | {"table": files[0] if files else None, "join": files[1:] or None}


def _arguments_of_old_suite(config: Config, config_dir: Path | str | None) -> dict[str, Any]:
    """Return the ``model``, ``overrides`` and ``seeds`` arguments from the ``config.yaml`` of a suite of 0.2.

    A suite is a benchmark over several tables or seeds, and 0.2 is an earlier release of hsinet.
    """
    seeds = config["seeds"]
    overrides = [
        *config["overrides"],
        *_old_network_overrides([entry["model"] for entry in config["models"].values()], config_dir),
        f"benchmark.reference={config['reference'] or 'null'}",
        f"seed={','.join(map(str, seeds))}",
    ]
    return {"model": list(config["models"]), "overrides": overrides, "seeds": 1 if len(seeds) == 1 else None}


def _old_network_overrides(models: Iterable[str], config_dir: Path | str | None) -> list[str]:
    """Return the overrides that turn off the network features added after 0.2, if any of the models is a network."""
    configs = (
        compose_settings("train", [f"model={_check_model_name(name, config_dir)}"], config_dir)
        for name in models
    )
    has_network = any("tune" in config["model"] for config in configs)
    return ["model.tune=false", "model.ridge_blend=false"] if has_network else []


def _overrides_from_config(
    command: str, config: Config, leading: list[str], config_dir: Path | str | None
) -> list[str]:
    """Return the overrides that turn today's defaults into an old run's ``config``, after the ``leading`` ones."""
    swept = list(config.get("sweep", {}).get("params", ()))
    skipped_keys = ["sweep.params", "benchmark.models", *map(key_of, swept)]
    models = {}
    if command == "benchmark":  # its model and preprocess sections describe only the best model
        models = {name: found["model"] for name, found in config["benchmark"]["models"].items()}
        band_ranges = {key: config["preprocess"][key] for key in ("keep", "drop")}
        config = {key: config[key] for key in config if key not in ("model", "augment")}
        config["preprocess"] = band_ranges

    # The overrides that choose config files.
    choices = list(leading)
    if command in ("train", "sweep") and "model" not in skipped_keys:
        choices.append(f"model={_check_model_name(config['model']['name'], config_dir)}")
    data_class = str(config.get("data", {}).get("_target_")).rpartition(".")[2]
    choices += [f"data={name}" for name in group_options("data") if data_class.lower().startswith(name)]

    # The overrides that set values.
    lines = _differing_overrides(config, compose_settings(command, choices, config_dir))
    for name, model in models.items():
        defaults = compose_settings(
            "train", [*leading, f"model={_check_model_name(name, config_dir)}"], config_dir
        )
        lines |= _differing_overrides({"model": model}, defaults)
    if "model" in skipped_keys:
        skipped_keys += ["preprocess", "augment"]
    skipped_prefixes = tuple(f"{key}." for key in skipped_keys)
    values = [line for key, line in lines.items() if not f"{key}.".startswith(skipped_prefixes)]

    model_names = list(models)
    for line in [*choices, *swept]:
        setting = dimension(line, list)
        if setting and setting.key == "model":
            model_names += setting.values
    return [*choices, *values, *_old_network_overrides(model_names, config_dir), *swept]


def _check_model_name(name: str, config_dir: Path | str | None) -> str:
    """Return a recorded model's name. Raise InputError if no config file has that name."""
    if name not in group_options("model", config_dir):
        raise InputError(
            f"The run's model {str(name)[:60]!r} is not part of hsinet. If it is yours, add --config-dir with the "
            "folder of configs that names it."
        )
    return name


def _differing_overrides(config: Config, defaults: Config) -> dict[str, str]:
    """Return, by key, an override for each setting in ``config`` that differs from ``defaults``.

    A ``_target_`` of hsinet's own is skipped, since the class may have moved.
    """
    known = dict(flatten_config(defaults))
    lines = {}
    for key, value in flatten_config(config):
        if key.endswith("_target_") and str(value).startswith("hsinet."):
            continue
        if key in known and value != known[key]:
            lines[key] = f"{key}={format_value(value)}"
        elif key not in known and value not in (None, {}):
            lines[key] = f"++{key}={format_value(value)}"
    return lines
