"""Compose a command's settings with Hydra, and refuse unknown settings with a helpful message."""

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

from hsinet.building import Config, add_to_import_path, flatten_config
from hsinet.config import as_list
from hsinet.errors import InputError, suggest_choice
from hsinet.idle import ConfigContext, refuse_idle_settings
from hsinet.tuning.dimensions import dimension, format_value, quote_init_from, syntax_error

# The keys that a + may add although no config file lists them. Any key may be added under a user's own _target_.
_ADDABLE_KEYS = (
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
HYDRA_LOCK = threading.RLock()  # Hydra's state is global, so only one thread may compose at a time
_ADDED_OPTIONS: dict[str, dict[str, Config]] = {}  # the configs of `add_option`, by group and name
# The keys that a ~ may delete.
_REMOVABLE_KEYS = (
    r"logger$|callbacks\b|experiment$|(launcher\.job\.(?!cores|memory)|model\.module\.|learners\.\w+\.)[a-z]"
)


def compose_settings(
    command: str, overrides: Sequence[str] | None = None, config_dir: Path | str | None = None
) -> Config:
    """Return a command's final settings: ``configs/<command>.yaml`` with the overrides applied, as plain dicts.

    Args:
        command: The command's name, such as ``train``.
        overrides: Settings in Hydra's syntax, such as ``["model=pls", "split.folds=10"]``.
        config_dir: A folder of the user's own config files.

    Raises:
        InputError: If an override cannot be parsed, or names a setting that the command does not have.
    """
    config = compose_unresolved(command, overrides, config_dir)
    for key in unread_keys(command, overrides, config_dir):
        raise unknown_setting_error(command, key, [_config_of_chosen_files(command, overrides, config_dir)])
    return resolve_interpolations(config)


def key_of(override: str) -> str:
    """Return the key that an override sets, adds or removes: ``model.lr`` for ``+model.lr=0.1``."""
    return override.lstrip("+~").partition("=")[0].strip()


def may_name_code(override: str) -> bool:
    """Whether an override could choose code to run. Such an override is refused if it comes from a file.

    It could if it has a Hydra key such as ``_target_``, the ``path`` of a Hydra helper, a ``${...}``, or a path that
    leads out of the config folders.
    """
    key = key_of(override)
    text = override.replace("\\", "")
    leaves_configs = (".." in text and key != "model.init_from") or re.search(r"[/@]", key)
    return bool(leaves_configs or re.search(r"\b_[a-z]+_\b|\bpath\W*[=:]|\$", text))


def is_key_read(config: Mapping[str, Any], key: str, interpolated: Iterable[str]) -> bool:
    """Whether anything would read a key that is added with ``+``.

    That is so if the config has the key, if it is in ``_ADDABLE_KEYS`` or under a user's own ``_target_``, or if it
    lies within one of the ``interpolated`` keys, which a ``${...}`` refers to.
    """
    node: Any = config
    is_under_own_class = False
    for depth, name in enumerate(key.split(".")):
        if not isinstance(node, Mapping) or name not in node:
            is_addable = any(
                fnmatchcase(key, pattern) and depth >= pattern.count(".") for pattern in _ADDABLE_KEYS
            )
            is_interpolated = any(f"{key}.".startswith(f"{other.rstrip('.')}.") for other in interpolated)
            return is_under_own_class or is_addable or is_interpolated
        node = node[name]
        if isinstance(node, Mapping) and "_target_" in node:
            is_under_own_class = not str(node["_target_"]).startswith("hsinet.")
    return True


def interpolated_keys(config: Mapping[str, Any]) -> set[str]:
    """Return the keys that a config's ``${...}`` interpolations refer to."""
    return set(re.findall(r"\$\{(?:[\w.]+:)?\s*([\w.]+)", repr(config)))


def compose_unresolved(
    command: str, overrides: Sequence[str] | None, config_dir: Path | str | None
) -> Config:
    """Return a command's config as Hydra composes it, unresolved and with every key that a ``+`` added.

    Only hsinet's own files are cached, since the files in ``config_dir`` may change between calls.
    """
    lines = tuple(as_list(overrides))
    _check_overrides(command, lines)
    if config_dir is not None:
        return _compose_checked(command, lines, add_to_import_path(config_dir))
    return copy.deepcopy(_compose_packaged(command, lines))


def parse_overrides(overrides: Sequence[str] | None) -> list[tuple[str, Any]]:
    """Parse overrides into (key, value) pairs. A sweep gives its first value, and a deletion gives no pair."""
    parsed = (dimension(line, list) for line in as_list(overrides))
    return list(flatten_config({setting.key: setting.values[0] for setting in parsed if setting}))


def refuse_idle(overrides: Sequence[str] | None, uses: Sequence[ConfigContext]) -> None:
    """Raise InputError for the first override that has no effect in any of the ``uses`` (the configs to run)."""
    refuse_idle_settings([(key, format_value(value)) for key, value in parse_overrides(overrides)], uses)


def unread_keys(command: str, overrides: Sequence[str] | None, config_dir: Path | str | None) -> list[str]:
    """Return the overrides' keys that Hydra accepts but the command never reads.

    Such a key was added with a ``+``, or comes from an ``experiment=`` file that also serves other commands.
    """
    if not any(line.startswith(("+", "experiment")) for line in as_list(overrides)):
        return []
    config = compose_unresolved(command, overrides, config_dir)
    chosen = _config_of_chosen_files(command, overrides, config_dir)
    interpolated = interpolated_keys({name: config.get(name) for name in chosen})
    return [
        key
        for key, _ in parse_overrides(overrides)
        if key.partition(".")[0] in config and not is_key_read(chosen, key, interpolated)
    ]


def unknown_setting_error(
    command: str, key: str, configs: Iterable[Config], where: str = "here"
) -> InputError:
    """Return the error for an unknown key. It suggests the closest setting in ``configs``, or in another model."""
    names = {name for config in configs for name, _ in flatten_config(config) if "._" not in name}
    names = (names | {name.partition(".")[0] for name in names}) - {key}
    leaf = key.rpartition(".")[2]
    with_same_leaf = sorted(name for name in names if name.endswith(f".{leaf}"))
    can_choose_model = command != "select" and any(name.startswith("model") for name in names)
    if key.startswith("hydra"):
        hint = "Hydra's own settings are not used: --out names the run folder, and launcher= says where work runs."
    elif with_same_leaf:
        hint = f"Did you mean {with_same_leaf[0]!r}?"
    elif can_choose_model and _models_with_setting(leaf):
        choices = " or ".join(f"model={name}" for name in _models_with_setting(leaf)[:2])
        hint = f"Did you mean 'model.{leaf}', with {choices}?"
    else:
        siblings = {name for name in names if name.rpartition(".")[0] == key.rpartition(".")[0]}
        similar = get_close_matches(key, names - {key.partition(".")[0]})
        hint = suggest_choice(key, similar or sorted(siblings or (name for name in names if "." not in name)))
    return InputError(f"{command} has no setting {key!r} {where}. {hint}")


def group_options(group: str, config_dir: Path | str | None = None) -> list[str]:
    """Return the names that a config group such as ``model`` offers: its files, and those added in Python."""
    return sorted({*file_options(group, config_dir), *_ADDED_OPTIONS.get(group, ())})


def add_option(group: str, name: str, content: Config) -> None:
    """Make ``group=name`` a valid choice in this process, as if a config file held ``content``.

    In a call whose ``config_dir`` has a file of that name, the file is used instead.
    """
    with HYDRA_LOCK:
        if _ADDED_OPTIONS.setdefault(group, {}).get(name) != content:
            _ADDED_OPTIONS[group][name] = content
            _compose_packaged.cache_clear()


def file_options(group: str, config_dir: Path | str | None = None) -> list[str]:
    """Return the names of a config group's YAML files, in hsinet's configs and in ``config_dir``."""
    roots = [Path(str(files("hsinet.configs"))), *([Path(config_dir)] if config_dir else [])]
    return sorted({file.stem for root in roots for file in (root / group).glob("*.yaml")})


def resolve_interpolations(config: Config) -> Config:
    """Return the config with every ``${...}`` replaced by its value."""
    if "${" not in repr(config):
        return config
    try:
        return cast(Config, OmegaConf.to_container(OmegaConf.create(config), resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"Cannot use the settings: {str(error).strip().splitlines()[0]}") from error


def _config_of_chosen_files(
    command: str, overrides: Sequence[str] | None, config_dir: Path | str | None
) -> Config:
    """Return the config that results from only those overrides which choose a config file, such as ``model=pls``.

    Sections that the command does not have by default are left out.
    """
    sections = set(compose_unresolved(command, (), config_dir))
    if "task" in sections:  # train's logger is null by default, and so absent
        sections.add("logger")
    config = compose_unresolved(command, overrides, config_dir)
    choices = []
    for line in as_list(overrides):
        group = line.lstrip("+").partition("=")[0]
        if group_options(group, config_dir) and (group in sections or group not in config):
            choices.append(line)
    return {
        key: node for key, node in compose_unresolved(command, choices, config_dir).items() if key in sections
    }


def _models_with_setting(setting: str) -> list[str]:
    """Return the names of the models that have a setting, for a hint in a message.

    Models without a ``module`` setting come first, and then shorter names come first.
    """
    models = {name: _compose_packaged("train", (f"model={name}",))["model"] for name in file_options("model")}
    having = [name for name, model in models.items() if setting in model]
    return sorted(having, key=lambda name: ("module" in models[name], len(name)))


@lru_cache(maxsize=512)
def _compose_packaged(command: str, overrides: tuple[str, ...]) -> Config:
    """Compose a config from hsinet's own files. The result is cached, so the caller must not change it."""
    return _compose_checked(command, overrides, None)


def _check_overrides(command: str, overrides: Sequence[str]) -> None:
    """Refuse the overrides that Hydra would accept although hsinet cannot use them."""
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise InputError(f"{override!r} is not a setting: write key=value, such as model=pls.")
        key = key_of(override)
        if re.match(r"hydra\b|protocol$|[\w/]+@", key):
            raise unknown_setting_error(command, key, [])
        if re.match(r"model\.(preprocess|augment)\b", key):
            raise InputError(f"{command} has no setting {key!r}. Write {key.removeprefix('model.')!r}.")
        if override.startswith("~") and not re.match(_REMOVABLE_KEYS, key):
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
        raise InputError(
            f"There is no {group}={name}. {suggest_choice(name, error.options or [])}"
        ) from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if unknown := re.match(r"Could not override '(.+?)'", str(error)):
            groups = [line for line in overrides if not re.match(rf"{re.escape(unknown[1])}=|[^=]*\.", line)]
            raise unknown_setting_error(
                command, unknown[1], [_compose_checked(command, tuple(groups), config_dir)]
            ) from error
        reason = str(error).strip().splitlines()[0]
        if reason.startswith(("Ambiguous value", "Sweep parameters")):
            reason = "a list needs brackets, as in [64,32]. To try several values, use hsinet sweep."
        raise InputError(f"Cannot use the settings {' '.join(overrides)}: {reason}") from error


def _call_hydra(command: str, overrides: tuple[str, ...], config_dir: Path | None) -> Config:
    """Compose a config with Hydra, and return it as plain dicts. Files in ``config_dir`` take precedence."""
    with _exclusive_hydra(), initialize_config_module("hsinet.configs", version_base="1.3"):
        if config_dir:
            loader: Any = GlobalHydra.instance().config_loader()
            loader.get_search_path().prepend("user", f"file://{config_dir}", anchor="main")
            loader.repository.initialize_sources(loader.get_search_path())
        with _added_options_in_store(overrides, config_dir):
            config = compose(command, list(map(quote_init_from, overrides)))
    plain = cast(Config, OmegaConf.to_container(config, throw_on_missing=True))
    if "model" in plain:  # model.preprocess only repeats the preprocess section, for Hydra's instantiate
        plain["model"].pop("preprocess", None)
    if any(line.lstrip("+").startswith("augment._target_=") for line in overrides) and "augment" in plain:
        plain["augment"] = _without_builtin_augment(plain["augment"], overrides)
    return plain


@contextmanager
def _added_options_in_store(overrides: Sequence[str], config_dir: Path | None) -> Iterator[None]:
    """Put the configs of :func:`add_option` that the overrides name in Hydra's ConfigStore, for the block only.

    An entry that stayed there would become the schema of any config file with the same name, and break it.
    """
    store = ConfigStore.instance()
    original = store.repo
    store.repo = original | {group: dict(original.get(group, {})) for group in _ADDED_OPTIONS}
    try:
        for group, configs in _ADDED_OPTIONS.items():
            for name, content in configs.items():
                if any(name in line for line in overrides) and name not in file_options(group, config_dir):
                    store.store(name, content, group, provider="hsinet")
        yield
    finally:
        store.repo = original


def _without_builtin_augment(node: Config, overrides: Sequence[str]) -> Config:
    """Return a user's own ``augment`` node without the default settings that Hydra merged in from hsinet's."""
    builtin: Any = OmegaConf.create(files("hsinet.configs").joinpath("augment/none.yaml").read_text())
    if node["_target_"] == builtin["_target_"] or not all(key in node for key in builtin):
        return node
    given = {key for key, _ in parse_overrides(overrides)}
    return {key: value for key, value in node.items() if key not in builtin or f"augment.{key}" in given}


@contextmanager
def _exclusive_hydra() -> Iterator[None]:
    """Lock and clear Hydra's global state for the block, then restore it: the caller may be a Hydra app too."""
    with HYDRA_LOCK:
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
