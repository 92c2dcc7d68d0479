"""Build the base learners of ``select`` from its ``library``, ``comparators`` and ``learners`` settings."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hsinet.breeding.from_table import Note
from hsinet.breeding.trial import Trial
from hsinet.building import Config, build, flatten_config
from hsinet.config.compose import compose_settings
from hsinet.errors import InputError, check_choice, suggest_choice
from hsinet.idle import ConfigContext
from hsinet.selection.base_learners import ANCHOR, BaseLearner, FamilySpectra, Library, tissue_jobs
from hsinet.training.settings import FitSettings

_FAMILY_SPECTRA = "family_spectra"


def build_library(
    use: ConfigContext, trial: Trial, config_dir: Path | str | None, note: Note
) -> tuple[Library, list[ConfigContext]]:
    """Build the models that the config of ``select`` lists: its base learners and its comparators.

    The base learners' predictions are combined into one. Comparators are models that this combination is compared with.
    The anchor, a PLS model, is always among both.

    Names with identical settings share one learner. A learner whose preprocessing does not fit the trial's bands is
    left out, with a ``note``.

    Returns:
        The library, and for each learner the context in which its settings are checked for having an effect.
    """
    config = use.config
    jobs_by_tissues = tissue_jobs(trial.traits, trial.bands, config["data"]["tissues"])
    learners: dict[str, BaseLearner] = {}
    definitions = {}
    uses = []
    for name in dict.fromkeys([ANCHOR, *config["library"], *config["comparators"]]):
        entry = config["learners"].get(name, {"model": name})
        learner_config = _learner_config(name, entry, config, config_dir)
        model = learner_config["model"]
        choices = ("own", "all") if model["name"] == _FAMILY_SPECTRA else jobs_by_tissues
        jobs = jobs_by_tissues[check_choice(f"learners.{name}.tissues", entry.get("tissues", "own"), choices)]
        if not jobs:
            if name == ANCHOR:
                raise InputError(
                    f"learners.{ANCHOR}.tissues cannot be pooled_only: no trait was measured in two tissues. "
                    f"Set learners.{ANCHOR}.tissues=own."
                )
            continue
        if model.get("joint") and len(trial.traits) == 1:
            model["joint"] = False
        try:
            build(learner_config["preprocess"]).bind(trial.bands)
        except InputError as error:
            if name == ANCHOR:
                raise
            note(f"The learner {name} is left out: {str(error).split('. ')[0]}.")
            continue
        definitions[name] = learner_config, jobs
        identical = next(
            (learners[other] for other in learners if definitions[other] == definitions[name]), None
        )
        learners[name] = identical or BaseLearner(model["name"], _learner_model(learner_config), jobs)
        facts = {**use.facts, "learner": name, "pinned": _pinned_settings(entry, config)}
        uses.append(replace(use, config=config | learner_config, facts=facts))
    stacked = dict.fromkeys(learners[name] for name in (ANCHOR, *config["library"]) if name in learners)
    comparators = {name: learners[name] for name in (ANCHOR, *config["comparators"]) if name in learners}
    return Library(list(stacked), comparators), uses


def _learner_model(learner_config: Config) -> FitSettings | FamilySpectra:
    """Return what a base learner fits: the family-spectra model, or the fit settings of any other model.

    A base learner is one of the models whose predictions ``select`` combines.
    """
    model = learner_config["model"]
    if model["name"] == _FAMILY_SPECTRA:
        return FamilySpectra(model["components"], model["ridge"])
    if model.get("init_from"):
        raise InputError(
            "select takes no init_from: the saved network may have been trained on the families that select "
            "holds out. Leave it out."
        )
    return FitSettings.from_config(learner_config)


def _pinned_settings(entry: Mapping[str, Any], config: Config) -> set[str]:
    """Return the keys of the main ``model`` and ``preprocess`` settings that do not reach one base learner.

    A base learner is one of the models that ``select`` combines, and ``entry`` is its section under ``learners``. A PLS
    learner takes the main settings, except those that its entry sets. Any other model takes none of them.
    """
    pinned = {"model": entry.get("settings") or {}, "preprocess": entry.get("preprocess") or {}}
    if entry.get("model", "pls") != "pls":
        pinned = {part: config[part] for part in pinned}
    return {key for key, _ in flatten_config(pinned)}


def _learner_config(name: str, entry: Any, config: Config, config_dir: Path | str | None) -> Config:
    """Return the ``model``, ``preprocess`` and ``trainer`` sections of one of the models that ``select`` combines.

    A PLS model starts from the main settings in ``config``, and any other model from its own defaults. The changes in
    ``entry``, which is the model's section under ``learners``, are then applied.
    """
    keys = ("model", "settings", "preprocess", "tissues")
    if not isinstance(entry, Mapping) or not set(entry) <= set(keys):
        raise InputError(f"learners.{name} may have only the keys {', '.join(keys)}.")
    base = config
    model = entry.get("model", "pls")
    if model == _FAMILY_SPECTRA:
        if entry.get("preprocess"):
            raise InputError(
                f"learners.{name}.preprocess has no effect: that learner scales the bands itself. Leave it out."
            )
        base = config | {"model": {"name": model, "components": 4, "ridge": 10}}
    elif model != "pls":
        try:
            base = compose_settings("train", [f"model={model}"], config_dir)
        except InputError as error:
            hint = suggest_choice(name, config["learners"]) if name == model else ""
            raise InputError(f"Cannot use the learner {name!r}. {hint} {error}") from error
    composed: Config = {"trainer": config["trainer"]}
    for part, key in (("model", "settings"), ("preprocess", "preprocess")):
        changes = entry.get(key) or {}
        for unknown in set(changes) - set(base[part]):
            raise InputError(
                f"learners.{name}.{key} has no {unknown!r}. {suggest_choice(unknown, base[part])}"
            )
        composed[part] = base[part] | changes
    return composed
