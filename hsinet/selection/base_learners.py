"""The base learners of ``select``: which they are, and their cross-fitted predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.breeding.cells import Design
from hsinet.breeding.from_table import Note
from hsinet.building import Config, build, dotted
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.uses import Use
from hsinet.errors import InputError, one_of, suggest
from hsinet.evaluation.splits import Member
from hsinet.formats.bands import Bands
from hsinet.formats.tissues import tissue_of
from hsinet.models.base import Model, as_tensor
from hsinet.models.samples import Samples, Task
from hsinet.selection.family_scale import LabValues, equal_block_means
from hsinet.selection.family_spectra import FamilySpectra
from hsinet.training.engine import Advance, build_model, fit_members

ANCHOR = "tt_pls"
_FAMILY_SPECTRA = "family_spectra"


TraitBands = tuple[slice, list[int]]  # columns of the spectra, and the traits that they predict


@dataclass(frozen=True)
class BaseLearner:
    """A model's settings and its jobs. A job's parts are stacked as rows, and share one fit."""

    config: Config
    jobs: Sequence[Sequence[TraitBands]]


@dataclass(frozen=True)
class FittedJob:
    """One part of a learner, fitted to all assayed families."""

    columns: slice
    traits: list[int]
    config: Config
    model: Model | np.ndarray  # the family-spectrum learner is a bare line

    def __call__(self, spectra: np.ndarray) -> np.ndarray:
        x = spectra[:, self.columns]
        if isinstance(self.model, np.ndarray):
            return self.model[0] + x @ self.model[1:]
        return self.model.predict(as_tensor(x))[0].numpy()


def learners_of(
    config: Config, traits: Sequence[str], bands: Bands, config_dir: Path | str | None, note: Note
) -> dict[str, BaseLearner]:
    """The anchor, the library and the comparators by name. Learners that coincide are one object."""
    jobs = _jobs(traits, bands, config["data"]["tissues"])
    learners: dict[str, BaseLearner] = {}
    for name in dict.fromkeys([ANCHOR, *config["library"], *config["comparators"]]):
        entry = config["learners"].get(name, {"model": name})
        own = _learner_config(name, entry, config, config_dir)
        choices = ("own", "all") if own["model"]["name"] == _FAMILY_SPECTRA else jobs
        learner = BaseLearner(
            own, jobs[one_of(f"learners.{name}.tissues", entry.get("tissues", "own"), choices)]
        )
        if learner.config["model"].get("joint") and len(traits) == 1:
            learner.config["model"]["joint"] = False
        try:
            build(learner.config["preprocess"]).bind(bands)
        except InputError as error:
            if name == ANCHOR:
                raise
            note(f"The learner {name} is left out: {str(error).split('. ')[0]}.")
        else:
            learners[name] = next((each for each in learners.values() if each == learner), learner)
    return learners


def learner_uses(config: Config, learners: Mapping[str, BaseLearner], facts: Mapping[str, Any]) -> list[Use]:
    """Each learner's use of the config. What is ``pinned`` is its own, and does not follow the anchor's."""
    uses = []
    for name, learner in learners.items():
        entry = config["learners"].get(name, {"model": name})
        own = {"model": entry.get("settings") or {}, "preprocess": entry.get("preprocess") or {}}
        if entry.get("model", "pls") != "pls":
            own["model"] = config["model"]
        if entry.get("model", "pls") not in ("pls", _FAMILY_SPECTRA):
            own["preprocess"] = config["preprocess"]
        pinned = {key for key, _ in dotted(own)}
        uses.append(Use("select", config | learner.config, {**facts, "learner": name, "pinned": pinned}))
    return uses


def cross_fit(
    learner: BaseLearner, samples: Samples, lessons: Sequence[LabValues], advance: Advance
) -> tuple[np.ndarray, list[FittedJob]]:
    """Predictions (lessons, trees, traits), each by a fit that never saw the tree's family; and the last lesson's fit.

    A training family is predicted by the other inner folds, and any other family by all training families.
    """
    predicted, fitted = np.empty((len(lessons), *samples.y.shape)), []
    for parts in learner.jobs:
        rows, (columns, traits) = np.tile(np.arange(len(samples.x)), len(parts)), parts[0]
        task = Task(samples.task.bands[columns], tuple(samples.task.targets[each] for each in traits))
        x, y = (
            np.vstack([samples.x[:, part[0]] for part in parts]),
            np.vstack([samples.y[:, part[1]] for part in parts]),
        )
        own = Samples(task, x, y, samples.groups[rows], samples.inner_fold_count)
        assayed = np.bincount(own.groups, own.known, len(lessons[0].training)) > 0
        outer = {id(each.partition): each.partition[own.groups] for each in lessons}
        members = [
            Member((each.training & assayed)[own.groups], each.seed, outer[id(each.partition)])
            for each in lessons
        ]
        model: Model | np.ndarray
        if learner.config["model"]["name"] == "pls" and learner.config["model"]["components"] is None:
            stacked, model = _while_tuning(learner.config, own, members)
        else:
            targets = [each.targets[:, traits] for each in lessons]
            stacked, model = _fold_by_fold(learner.config, own, members, lessons[0].design, targets)
        for (columns, traits), values in zip(parts, np.split(stacked, len(parts), 1), strict=True):
            predicted[..., traits] = values
            fitted.append(FittedJob(columns, traits, learner.config, model))
        advance(len(lessons) / len(learner.jobs))
    if not np.isfinite(predicted).all():
        raise InputError(
            f"The learner {learner.config['model']['name']} gave no prediction in some folds. Either too few "
            "families have lab values, or its training diverged and needs a lower lr."
        )
    return predicted, fitted


def _while_tuning(config: Config, samples: Samples, members: Sequence[Member]) -> tuple[np.ndarray, Model]:
    """PLS predicts its inner folds anyway, to choose its component count."""
    packs = fit_members(config, samples, members, keep=[len(members) - 1])
    for predicted, member, shown in zip(packs.predictions, members, packs.diagnostics, strict=True):
        predicted[member.train] = shown["held_out"].T[member.train]
    return packs.predictions, build_model(config, samples.task, packs.states[len(members) - 1])


def _fold_by_fold(
    config: Config, samples: Samples, members: Sequence[Member], design: Design, targets: Sequence[np.ndarray]
) -> tuple[np.ndarray, Model | np.ndarray]:
    """Each member becomes one fit for each of its inner folds, and then its own."""
    count = samples.inner_fold_count
    folds = np.array([member.inner_folds(samples.groups, count) for member in members])
    fits = [
        replace(member, train=member.train & (fold != left_out))
        for member, fold in zip(members, folds, strict=True)
        for left_out in range(count + 1)
    ]
    model: Model | np.ndarray
    if config["model"]["name"] == _FAMILY_SPECTRA:
        learner = FamilySpectra(config["model"]["components"], config["model"]["ridge"])
        means, taught = (
            equal_block_means(samples.x, design)[0],
            [np.unique(design.family[fit.train]) for fit in fits],
        )
        lines = [
            learner.fit(means[own], targets[place // (count + 1)][own]) for place, own in enumerate(taught)
        ]
        every, model = np.stack([line[0] + samples.x @ line[1:] for line in lines]), lines[-1]
    else:
        packs = fit_members(config, samples, fits, keep=[len(fits) - 1])
        every, model = packs.predictions, build_model(config, samples.task, packs.states[len(fits) - 1])
    source = (
        folds % (count + 1) + (count + 1) * np.arange(len(members))[:, None]
    )  # −1 is the member's own fit
    return every[source, np.arange(len(samples.x))], model


def _jobs(
    traits: Sequence[str], bands: Bands, mapped: Mapping[str, Sequence[str]]
) -> dict[str, list[list[TraitBands]]]:
    """The jobs of a learner that sees each trait's ``own`` tissue, ``all`` tissues, or the tissues ``pooled``.

    Pooling gives one calibration to traits that differ only in their tissue, if the tissues have the same bands.
    """
    tissues, everything = [tissue_of(trait, bands, mapped) or "" for trait in traits], slice(0, len(bands))
    columns = {tissue: bands.tissues[tissue] if tissue else everything for tissue in tissues}

    def by_tissue(places: Sequence[int]) -> list[list[TraitBands]]:
        parts = [(own, [i for i in places if tissues[i] == tissue]) for tissue, own in columns.items()]
        return [[part] for part in parts if part[1]]

    compounds: dict[str, dict[str, int]] = {tissue: {} for tissue in tissues if tissue}
    for place, (trait, tissue) in enumerate(zip(traits, tissues, strict=True)):
        if tissue:
            compounds[tissue][trait.casefold().removeprefix(tissue.casefold())] = place
    axes = {bands.wavelengths[columns[tissue]].tobytes() for tissue in compounds}
    shared = (
        sorted(set.intersection(*map(set, compounds.values())))
        if len(compounds) > 1 and len(axes) == 1
        else []
    )
    pooled = [
        (columns[tissue], [own[name] for name in shared]) for tissue, own in compounds.items() if shared
    ]
    rest = [place for place in range(len(traits)) if not any(place in part[1] for part in pooled)]
    return {
        "own": by_tissue(range(len(traits))),
        "all": [[(everything, list(range(len(traits))))]],
        "pooled": [pooled] * bool(pooled) + by_tissue(rest),
    }


def _learner_config(name: str, entry: Any, config: Config, config_dir: Path | str | None) -> Config:
    keys = ("model", "settings", "preprocess", "tissues")
    if not isinstance(entry, Mapping) or not set(entry) <= set(keys):
        raise InputError(f"learners.{name} may hold only {', '.join(keys)}.")
    base, model = config, entry.get("model", "pls")
    if model == _FAMILY_SPECTRA:
        base = config | {"model": {"name": model, "components": 4, "ridge": 10}}
    elif model != "pls":
        try:
            base = settings("train", [f"model={model}"], config_dir)
        except InputError as error:
            hint = suggest(name, config["learners"]) if name == model else ""
            raise InputError(f"Cannot use the learner {name!r}. {hint} {error}") from error
    own: Config = {"trainer": config["trainer"]}
    for part, key in (("model", "settings"), ("preprocess", "preprocess")):
        changes = entry.get(key) or {}
        for unknown in set(changes) - set(base[part]):
            raise InputError(f"learners.{name}.{key} has no {unknown!r}. {suggest(unknown, base[part])}")
        own[part] = base[part] | changes
    return own
