"""From a run folder back to the arguments of its command, for ``hsinet rerun``.

A run folder is data, and may come from anyone. So nothing in it chooses code, a folder of configs, a launcher or a
logger: the user names those again.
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
from hsinet.building import Config, dotted
from hsinet.config import as_list
from hsinet.config.compose import key_of, may_name_code, options, settings
from hsinet.errors import InputError
from hsinet.formats.atomic import checksum
from hsinet.runs.call import INIT_FROM, input_places, listed_starts
from hsinet.runs.replacing import PROVENANCE, PROVENANCE_VERSION, read_provenance
from hsinet.tuning.dimensions import dimension, shown

#: Sections that say where work runs and where it is logged. They may start programs and reach other machines.
MACHINE_SECTIONS = ("launcher", "logger")
_NEVER_REPEATED = ("out", "overwrite", "config_dir", "reuse")


@dataclass(frozen=True)
class RecordedRun:
    """A finished run folder, and its ``provenance.json``."""

    folder: Path
    provenance: Mapping[str, Any]

    @classmethod
    def read(cls, run: Path | str) -> "RecordedRun":
        provenance = read_provenance(Path(run))
        if provenance is None:
            raise InputError(f"{run} is not a run folder: it has no {PROVENANCE} that hsinet wrote.")
        if provenance["format_version"] > PROVENANCE_VERSION:
            raise InputError(f"{run} was written by a newer hsinet. Upgrade hsinet.")
        return cls(Path(run), provenance)

    @property
    def command(self) -> Callable[..., Any]:
        name = self.provenance["command"]
        command: Any = getattr(hsinet, name) if name in hsinet.__all__ else None
        if not getattr(command, "is_repeatable", False):
            raise InputError(f"{self.folder} is a run of {name[:40]!r}, which rerun cannot repeat.")
        return command

    @property
    def call(self) -> Mapping[str, Any]:
        """As :meth:`hsinet.runs.call.Call.describe` gave it. Empty for a run of 0.1 or 0.2."""
        return self.provenance.get("call", {})

    def config(self) -> Config:
        return dict(yaml.safe_load((self.folder / "config.yaml").read_bytes()))

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The command's arguments, with its files as found from here. Those that the user has ``given`` come first."""
        parameters = inspect.signature(self.command).parameters
        if unknown := [name for name in given if name not in parameters]:
            raise InputError(f"{self.provenance['command']} takes no {unknown[0]}. Leave it out.")
        recorded = dict(self.call["arguments"]) if self.call else self._earlier_arguments(given)
        self._require_given(recorded, given)
        arguments = {}
        for name, value in recorded.items():
            if name in parameters and name not in (*_NEVER_REPEATED, "overrides", *given):
                names_files = name == "run" or "Path" in str(parameters[name].annotation)
                arguments[name] = self._located(value) if names_files else value
        for name in as_list(arguments.get("model")):
            self._refuse_code(f"model={name}")
        overrides = self._overrides(as_list(recorded.get("overrides")), as_list(given.get("overrides")))
        return arguments | dict(given) | ({"overrides": overrides} if overrides else {})

    @property
    def checksums(self) -> dict[str, str]:
        """Those of all that the run read, by the names that it was given."""
        return self.provenance.get("inputs", {}) | self.call.get("other_inputs", {})

    def locate(self, name: str) -> Path:
        """Where an input is now. A relative path stays one, since reports show it."""
        found = input_places(name, self.folder, self.call)
        if not found:
            raise InputError(
                f"{self.folder} was made from {name}, which is no longer there. Put it back or, if it is the table, "
                "name it with --table."
            )
        if not self.call:  # without the working directory, only the checksum tells which place is meant
            found.sort(key=lambda place: not place.is_file() or checksum(place) != self.checksums.get(name))
        if not Path(name).is_absolute():
            with suppress(ValueError):  # on Windows, no relative path leads to another drive
                return Path(os.path.relpath(found[0]))
        return found[0]

    def _located(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._located(entry) for entry in value]
        return self.locate(value) if isinstance(value, str) else value

    def _require_given(self, recorded: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Refuse to go on without the code and the objects that only the user can name."""
        if recorded.get("config_dir") and "config_dir" not in given:
            raise InputError(
                f"{self.folder} was made with --config-dir {recorded['config_dir']}. A run folder cannot name code "
                "to run: if that folder is yours, add --config-dir with it."
            )
        for name in self.call.get("in_memory", ()):
            if name not in given:
                cure = f"Give it again in Python: hsinet.rerun(RUN, {name}=...)"
                raise InputError(
                    f"The {name} of {self.folder} was handed over in Python, and the folder does not hold it. "
                    + (f"{cure}, or as a file with --table." if name == "table" else f"{cure}.")
                )

    def _overrides(self, recorded: Sequence[str], typed: Sequence[str]) -> list[str]:
        """The recorded settings that are safe to repeat, and then the ``typed`` ones, which replace their like."""
        replaced = set(map(key_of, typed))
        lines = []
        for line in recorded:
            key = key_of(line)
            if key in replaced or key.partition(".")[0] in MACHINE_SECTIONS:
                continue
            self._refuse_code(line)
            lines.append(self._with_located_starts(line) if key == INIT_FROM else line)
        return [*lines, *typed]

    def _refuse_code(self, line: str) -> None:
        if may_name_code(line):
            raise InputError(
                f"{self.folder} has the setting {line[:200]}, which could run code. A run folder cannot name code: "
                "if you trust the setting, type it after the folder's name."
            )

    def _with_located_starts(self, line: str) -> str:
        starts = ["null" if name is None else str(self.locate(name)) for name in listed_starts(line)]
        return f"{line.partition('=')[0]}={','.join(starts)}"

    def _earlier_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Releases 0.1 and 0.2 recorded no call, but its flags, its input files and the settings that it came to."""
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
            suite = _suite_arguments(config, config_dir)
            if flags["suite"]:
                return suite | {"suite": flags["suite"]}
            flags = flags["tables"][0] | suite
        else:
            recipe = []
            if self.provenance["format_version"] == 1 and command in ("train", "sweep", "benchmark"):
                flags["group"] = flags.get("group") or "none"  # 0.1 looked for no group
                recipe = ["experiment=plain"]  # and trained its networks so
            flags["overrides"] = _overrides_behind(command, config, recipe, config_dir)
        return flags | {"table": files[0] if files else None, "join": files[1:] or None}


def _suite_arguments(config: Config, config_dir: Path | str | None) -> dict[str, Any]:
    """The models, seeds and settings in the ``config.yaml`` of a suite of 0.2."""
    seeds = config["seeds"]
    overrides = [
        *config["overrides"],
        *_earlier_recipe([entry["model"] for entry in config["models"].values()], config_dir),
        f"benchmark.reference={config['reference'] or 'null'}",
        f"seed={','.join(map(str, seeds))}",
    ]
    return {"model": list(config["models"]), "overrides": overrides, "seeds": 1 if len(seeds) == 1 else None}


def _earlier_recipe(models: Iterable[str], config_dir: Path | str | None) -> list[str]:
    """If one of the models is a network, the overrides that turn off what networks have learnt to do since 0.2."""
    configs = (settings("train", [f"model={_known_model(name, config_dir)}"], config_dir) for name in models)
    has_network = any("tune" in config["model"] for config in configs)
    return ["model.tune=false", "model.ridge_blend=false"] if has_network else []


def _overrides_behind(
    command: str, config: Config, recipe: list[str], config_dir: Path | str | None
) -> list[str]:
    """The overrides that turn today's defaults into an earlier run's ``config.yaml``. They begin with ``recipe``."""
    swept = list(config.get("sweep", {}).get("params", ()))
    left_out = ["sweep.params", "benchmark.models", *map(key_of, swept)]
    models = {}
    if command == "benchmark":  # its own sections are those of the winner, and each model chose its treatment
        models = {name: found["model"] for name, found in config["benchmark"]["models"].items()}
        kept = {key: config["preprocess"][key] for key in ("keep", "drop")}
        config = {key: config[key] for key in config if key not in ("model", "augment")}
        config["preprocess"] = kept
    choices = list(recipe)
    if command in ("train", "sweep") and "model" not in left_out:
        choices.append(f"model={_known_model(config['model']['name'], config_dir)}")
    data_class = str(config.get("data", {}).get("_target_")).rpartition(".")[2]
    choices += [f"data={name}" for name in options("data") if data_class.lower().startswith(name)]
    lines = _differences(config, settings(command, choices, config_dir))
    for name, model in models.items():
        defaults = settings("train", [*recipe, f"model={_known_model(name, config_dir)}"], config_dir)
        lines |= _differences({"model": model}, defaults)
    left_out += ["preprocess", "augment"] * ("model" in left_out)
    kept_lines = [
        line for key, line in lines.items() if not any(f"{key}.".startswith(f"{out}.") for out in left_out)
    ]
    names = list(models)
    for setting in filter(None, (dimension(line, list) for line in [*choices, *swept])):
        names += setting.values if setting.key == "model" else []
    return [*choices, *kept_lines, *_earlier_recipe(names, config_dir), *swept]


def _known_model(name: str, config_dir: Path | str | None) -> str:
    if name not in options("model", config_dir):
        raise InputError(
            f"The run's model {str(name)[:60]!r} is not part of hsinet. If it is yours, add --config-dir with the "
            "folder of configs that names it."
        )
    return name


def _differences(config: Config, defaults: Config) -> dict[str, str]:
    """By key, an override for each setting that differs. hsinet's own classes may have moved, and are left out."""
    known = dict(dotted(defaults))
    lines = {}
    for key, value in dotted(config):
        if key.endswith("_target_") and str(value).startswith("hsinet."):
            continue
        if key in known and value != known[key]:
            lines[key] = f"{key}={shown(value)}"
        elif key not in known and value not in (None, {}):
            lines[key] = f"++{key}={shown(value)}"
    return lines
