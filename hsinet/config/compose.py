"""Compose a command's settings with Hydra, and build the objects that they name."""

import copy
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hsinet.building import Config, dotted, importable
from hsinet.config import as_list
from hsinet.errors import InputError, suggest
from hsinet.idle import Use, refuse_idle_settings
from hsinet.tuning.dimensions import dimension, shown, syntax_error, with_quoted_paths

# Where a + may add a name that no config file lists. So it may under a _target_ of another package.
_OPEN = (
    "callbacks.*",
    "data.tissues.*",
    "data.design.h2",
    "data.design.shared_signal",
    "launcher.job.*",
    "learners.*",
    "model.loss.*",
    "model.optimizer.*",
    "model.scheduler.*",
    "roi.sections.*",
    "trainer.deterministic",
    "trainer.benchmark",
    "trainer.detect_anomaly",
)
# An override whose value is a bare word, a number or a list of them, with no prefix and no `${...}`.
# model.init_from is left to Hydra, because its paths are quoted first.
_SIMPLE_OVERRIDE = re.compile(r"(?!model\.init_from)[a-z]\w*(\.[a-z]\w*)*=([\w.+-]+|\[[\w.,]*\])", re.ASCII)
HYDRA_TURN = threading.RLock()
_ADDED: dict[str, dict[str, Config]] = {}  # by group and name
_REMOVABLE = (
    r"logger$|callbacks\b|experiment$|(launcher\.job\.(?!cores|memory)|model\.module\.|learners\.\w+\.)[a-z]"
)


def settings(
    command: str, overrides: Sequence[str] | None = None, config_dir: Path | str | None = None
) -> Config:
    """``configs/<command>.yaml`` with the overrides applied, as plain dicts and lists."""
    config = composed(command, overrides, config_dir)
    for key in unread(command, overrides, config_dir):
        raise no_setting(command, key, [_config_of_chosen_files(command, overrides, config_dir)])
    return resolved(config)


def key_of(override: str) -> str:
    """The key that an override sets, adds or removes."""
    return override.lstrip("+~").partition("=")[0].strip()


def may_name_code(override: str) -> bool:
    """Whether an override could choose code to run. One that comes from a file, and not from the user, must not.

    That is any with a key of Hydra's such as ``_target_``, the ``path`` of Hydra's helpers, a ``${...}``, or a way out
    of the folders of configs.
    """
    key = key_of(override)
    text = override.replace("\\", "")
    leaves_configs = (".." in text and key != "model.init_from") or re.search(r"[/@]", key)
    return bool(leaves_configs or re.search(r"\b_[a-z]+_\b|\bpath\W*[=:]|\$", text))


def may_add(config: Mapping[str, Any], key: str, citations: Iterable[str]) -> bool:
    """Whether something reads this key: the config has or cites it, or it lies where any name is taken."""
    node: Any = config
    foreign = False
    names = key.split(".")
    for depth, name in enumerate(names):
        if not isinstance(node, Mapping) or name not in node:
            opened = any(fnmatchcase(key, pattern) and depth >= pattern.count(".") for pattern in _OPEN)
            return (
                foreign or opened or any(f"{key}.".startswith(f"{cite.rstrip('.')}.") for cite in citations)
            )
        if isinstance(node := node[name], Mapping) and "_target_" in node:
            foreign = not str(node["_target_"]).startswith("hsinet.")
    return True


def cited(config: Mapping[str, Any]) -> set[str]:
    """The names that a config's ``${...}`` refer to."""
    return set(re.findall(r"\$\{(?:[\w.]+:)?\s*([\w.]+)", repr(config)))


def composed(command: str, overrides: Sequence[str] | None, config_dir: Path | str | None) -> Config:
    """Return a command's config as Hydra composes it, unresolved and with every key that a ``+`` added.

    Only hsinet's own files are cached, since the files in ``config_dir`` may change between calls.
    """
    lines = tuple(as_list(overrides))
    _check_overrides(command, lines)
    if config_dir is not None:
        return _compose_checked(command, lines, importable(config_dir))
    return _compose_from_cached_files(command, lines) or copy.deepcopy(_compose_packaged(command, lines))


def _compose_from_cached_files(command: str, overrides: tuple[str, ...]) -> Config | None:
    """Compose a config quickly: take the chosen files from the cache, and write the other values into a copy.

    Hydra needs about 60 ms for each new list of overrides, though most lists differ only in values such as
    ``split.folds=3``. Returns None unless all overrides are simple and replace existing values. Hydra then
    composes the config, or reports the mistake.
    """
    if not all(map(_SIMPLE_OVERRIDE.fullmatch, overrides)):
        return None
    value_overrides = [line for line in overrides if "." in key_of(line) or key_of(line) == "seed"]
    file_choices = tuple(line for line in overrides if line not in value_overrides)
    try:
        config = copy.deepcopy(_compose_packaged(command, file_choices))
    except InputError:
        return None
    for line in value_overrides:
        *sections, name = key_of(line).split(".")
        node: Any = config
        for section in sections:
            node = node.get(section) if isinstance(node, dict) else None
        if not isinstance(node, dict) or name not in node or isinstance(node[name], dict):
            return None
        [(_, node[name])] = typed([line])
    return config


def typed(overrides: Sequence[str] | None) -> list[tuple[str, Any]]:
    """Each key that the overrides set, with its value."""
    parsed = (dimension(line, list) for line in as_list(overrides))
    return list(dotted({setting.key: setting.values[0] for setting in parsed if setting}))


def refuse_idle(overrides: Sequence[str] | None, uses: Sequence[Use]) -> None:
    """Refuse the first of the user's overrides that has an effect in none of the uses."""
    refuse_idle_settings([(key, shown(value)) for key, value in typed(overrides)], uses)


def unread(command: str, overrides: Sequence[str] | None, config_dir: Path | str | None) -> list[str]:
    """The typed keys that Hydra takes and the command never reads: those a ``+`` made up, or another command's."""
    if not any(line.startswith(("+", "experiment")) for line in as_list(overrides)):
        return []
    config = composed(command, overrides, config_dir)
    chosen = _config_of_chosen_files(command, overrides, config_dir)
    citations = cited({name: config.get(name) for name in chosen})
    return [
        key
        for key, _ in typed(overrides)
        if key.partition(".")[0] in config and not may_add(chosen, key, citations)
    ]


def no_setting(command: str, key: str, configs: Iterable[Config], where: str = "here") -> InputError:
    """The refusal of an unknown key. It offers the nearest setting, if need be of another model."""
    names = {name for config in configs for name, _ in dotted(config) if "._" not in name}
    names = (names | {name.partition(".")[0] for name in names}) - {key}
    leaf = key.rpartition(".")[2]
    if key.startswith("hydra"):
        hint = "Hydra's own settings are not used: --out names the run folder, and launcher= says where work runs."
    elif alike := sorted(name for name in names if name.endswith(f".{leaf}")):
        hint = f"Did you mean {alike[0]!r}?"
    elif any(name.startswith("model") for name in names) and (models := _models_with_setting(leaf)):
        hint = f"Did you mean 'model.{leaf}', with {' or '.join(f'model={name}' for name in models[:2])}?"
    else:
        beside = {name for name in names if name.rpartition(".")[0] == key.rpartition(".")[0]}
        near = get_close_matches(key, names - {key.partition(".")[0]})
        hint = suggest(key, near or sorted(beside or (name for name in names if "." not in name)))
    return InputError(f"{command} has no setting {key!r} {where}. {hint}")


def options(group: str, config_dir: Path | str | None = None) -> list[str]:
    """The choices in a config group: our files, the user's, and those added in Python. A plain setting has none."""
    return sorted({*file_options(group, config_dir), *_ADDED.get(group, ())})


def add_option(group: str, name: str, content: Config) -> None:
    """Make ``group=name`` a choice in this process, as if a file held ``content``."""
    with HYDRA_TURN:
        if _ADDED.setdefault(group, {}).get(name) != content:
            ConfigStore.instance().store(name, content, group, provider="hsinet")
            _ADDED[group][name] = content
            _compose_packaged.cache_clear()


def file_options(group: str, config_dir: Path | str | None = None) -> list[str]:
    roots = [Path(str(files("hsinet.configs"))), *([Path(config_dir)] if config_dir else [])]
    return sorted({file.stem for root in roots for file in (root / group).glob("*.yaml")})


def resolved(config: Config) -> Config:
    """The config with every ``${...}`` filled in."""
    if "${" not in repr(config):
        return config
    try:
        return cast(Config, OmegaConf.to_container(OmegaConf.create(config), resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"Cannot use the settings: {str(error).strip().splitlines()[0]}") from error


def _config_of_chosen_files(
    command: str, overrides: Sequence[str] | None, config_dir: Path | str | None
) -> Config:
    """The config that the chosen files alone give, less what an experiment holds for other commands."""
    sections = set(composed(command, (), config_dir))
    if "task" in sections:  # train's logger is null by default, and so absent
        sections.add("logger")
    config = composed(command, overrides, config_dir)
    choices = []
    for line in as_list(overrides):
        group = line.lstrip("+").partition("=")[0]
        if options(group, config_dir) and (group in sections or group not in config):
            choices.append(line)
    return {key: node for key, node in composed(command, choices, config_dir).items() if key in sections}


def _models_with_setting(setting: str) -> list[str]:
    """The models that have a setting. The simplest come first: those that wrap no module, and have short names."""
    models = {name: _compose_packaged("train", (f"model={name}",))["model"] for name in file_options("model")}
    having = [name for name, model in models.items() if setting in model]
    return sorted(having, key=lambda name: ("module" in models[name], len(name)))


@lru_cache(maxsize=512)
def _compose_packaged(command: str, overrides: tuple[str, ...]) -> Config:
    return _compose_checked(command, overrides, None)


def _check_overrides(command: str, overrides: Sequence[str]) -> None:
    """Refuse the overrides that Hydra would accept although hsinet cannot use them."""
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise InputError(f"{override!r} is not a setting: write key=value, such as model=pls.")
        key = key_of(override)
        if re.match(r"hydra\b|protocol$|[\w/]+@", key):
            raise no_setting(command, key, [])
        if re.match(r"model\.(preprocess|augment)\b", key):
            raise InputError(f"{command} has no setting {key!r}. Write {key.removeprefix('model.')!r}.")
        if override.startswith("~") and not re.match(_REMOVABLE, key):
            raise InputError(
                f"{override} removes a setting that {command} needs. Give it another value instead."
            )


def _compose_checked(command: str, overrides: tuple[str, ...], config_dir: Path | None) -> Config:
    """Compose a config with Hydra, and turn each of Hydra's errors into an InputError in a user's words."""
    try:
        return _call_hydra(command, overrides, config_dir)
    except OverrideParseException as error:
        raise syntax_error(error.override, error) from error
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        raise InputError(f"There is no {group}={name}. {suggest(name, error.options or [])}") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if unknown := re.match(r"Could not override '(.+?)'", str(error)):
            groups = [line for line in overrides if not re.match(rf"{re.escape(unknown[1])}=|[^=]*\.", line)]
            raise no_setting(
                command, unknown[1], [_compose_checked(command, tuple(groups), config_dir)]
            ) from error
        reason = str(error).strip().splitlines()[0]
        if reason.startswith(("Ambiguous value", "Sweep parameters")):
            reason = "a list needs brackets, as in [64,32]. To try several values, use hsinet sweep."
        raise InputError(f"Cannot use the settings {' '.join(overrides)}: {reason}") from error


def _call_hydra(command: str, overrides: tuple[str, ...], config_dir: Path | None) -> Config:
    with _exclusive_hydra(), initialize_config_module("hsinet.configs", version_base="1.3"):
        if config_dir:
            loader: Any = GlobalHydra.instance().config_loader()
            loader.get_search_path().prepend("user", f"file://{config_dir}", anchor="main")
            loader.repository.initialize_sources(loader.get_search_path())
        config = compose(command, list(map(with_quoted_paths, overrides)))
    plain = cast(Config, OmegaConf.to_container(config, throw_on_missing=True))
    if "model" in plain:  # a link for Hydra's instantiate; runs and saved models state the section once
        plain["model"].pop("preprocess", None)
    if any(line.lstrip("+").startswith("augment._target_=") for line in overrides) and "augment" in plain:
        plain["augment"] = _own_augment(plain["augment"], overrides)
    return plain


def _own_augment(node: Config, overrides: Sequence[str]) -> Config:
    """A typed ``_target_`` without the settings of hsinet's own augmentation, which Hydra has merged into it."""
    ours: Any = OmegaConf.create(files("hsinet.configs").joinpath("augment/none.yaml").read_text())
    if node["_target_"] == ours["_target_"] or not all(key in node for key in ours):
        return node
    given = {key for key, _ in typed(overrides)}
    return {key: value for key, value in node.items() if key not in ours or f"augment.{key}" in given}


@contextmanager
def _exclusive_hydra() -> Iterator[None]:
    """Hydra's state belongs to the process. Take turns, and put back the caller's, who may be a Hydra app too."""
    with HYDRA_TURN:
        hydra = GlobalHydra.instance().hydra
        version_base = VersionBase.instance().version_base
        job_name = JobRuntime().get("name")
        GlobalHydra.instance().clear()
        try:
            yield
        finally:
            GlobalHydra.instance().hydra = hydra
            VersionBase.instance().version_base = version_base
            JobRuntime().set("name", job_name)
