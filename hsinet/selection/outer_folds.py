"""Run FRCF-MTR and its comparators on every outer fold, and once more on all assayed families."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import cast

import numpy as np
import pandas as pd

from hsinet.breeding.cells import Design
from hsinet.breeding.reml import FamilyEffects, fit_reml
from hsinet.breeding.trial import Trial
from hsinet.building import Config
from hsinet.evaluation.splits import Member, refit
from hsinet.models.samples import Samples, Task
from hsinet.progress import progress
from hsinet.selection.base_learners import ANCHOR, BaseLearner, FittedJob, cross_fit
from hsinet.selection.family_scale import Calibration, LabValues
from hsinet.selection.frcf import Method, Stack

FRCF = "frcf_mtr"
_FLOATS_AT_ONCE = 2**24  # of one learner's predictions


@dataclass
class Folds:
    """What the folds gave. Predictions are BLUPs: departures from the mean of the fold's training trees."""

    held_out: dict[str, np.ndarray]  # by model, (repeats, families, traits); NaN where not held out
    baseline: np.ndarray  # (repeats, families, traits) that mean, for the fold that held the family out
    candidates: np.ndarray  # (repeats, families, traits) FRCF-MTR's mean over each repeat's folds
    by_block: (
        np.ndarray
    )  # (traits, families, blocks) held-out predictions from one block's trees; NaN if none
    gates: list[pd.DataFrame] = field(default_factory=list)
    targets: list[pd.DataFrame] = field(default_factory=list)


@dataclass(frozen=True)
class Refit:
    """The library fitted to all assayed families, and the cross-fitted features (trees, columns) to go with it."""

    library: list[list[FittedJob]]
    features: np.ndarray
    lesson: LabValues


def run_folds(
    trial: Trial,
    reference: FamilyEffects,
    members: Sequence[Member],
    learners: Mapping[str, BaseLearner],
    auxiliary: Mapping[str, list[int]],
    method: Method,
    config: Config,
) -> tuple[Folds, Refit]:
    """``members`` mask families. Each of the ``auxiliary`` sets of columns makes a further FRCF-MTR of that name."""
    scanned = slice(None) if trial.scanned.all() else trial.scanned
    design, task = trial.design[trial.scanned], Task(trial.bands, tuple(trial.traits))
    samples = Samples(task, trial.spectra[scanned], trial.values[scanned], design.family, method.inner_folds)
    listed = [learners[name] for name in (ANCHOR, *config["library"]) if name in learners]
    library = list(dict.fromkeys(map(id, listed)))
    comparators = [name for name in dict.fromkeys([ANCHOR, *config["comparators"]]) if name in learners]
    shape = members[-1].repeat + 1, design.families, len(trial.traits)
    held_out = {name: np.full(shape, np.nan) for name in (FRCF, *comparators, *auxiliary)}
    folds = Folds(
        held_out, np.zeros(shape), np.zeros(shape), np.zeros((shape[2], design.families, design.blocks))
    )
    times = np.zeros(folds.by_block.shape[1:])

    final = refit(list(members))
    lessons = (_lesson(trial, design, samples.y, reference, each, config) for each in (*members, final))
    fits = _cross_fits(learners, samples, lessons, len(members) + 1)
    for member, (lesson, base, _) in zip(members, fits, strict=False):
        features, held = np.hstack([base[each] for each in library]), ~member.train
        stack = Stack.fit(features, lesson, method)
        predicted = {FRCF: stack(features, design)}
        for name in comparators:
            trees = base[id(learners[name])]
            predicted[name] = Calibration.fit(trees, lesson, method.on_trees)(trees, design)
        for name, columns in auxiliary.items():
            wider = np.hstack([features, trial.auxiliary[scanned][:, columns]])
            predicted[name] = Stack.fit(wider, lesson, method)(wider, design)
        for name, blups in predicted.items():
            held_out[name][member.repeat, held] = blups[held]
        folds.baseline[member.repeat, held] = lesson.mean
        folds.candidates[member.repeat] += predicted[FRCF] / (len(members) / shape[0])

        rows = held[design.family]
        cells, cell = np.unique(design.family[rows] * design.blocks + design.block[rows], return_inverse=True)
        place = np.divmod(cells, design.blocks)
        alone = stack(features[rows], Design(cell, 0 * cell, len(cells), 1), same_blocks=False)
        folds.by_block[:, place[0], place[1]] += alone.T
        times[place] += 1
        _record(folds, trial, member, lesson, stack)

    folds.by_block /= np.where(times > 0, times, np.nan)
    [(lesson, base, fitted)] = fits
    return folds, Refit(
        [fitted[each] for each in library], np.hstack([base[each] for each in library]), lesson
    )


def _lesson(
    trial: Trial, design: Design, values: np.ndarray, reference: FamilyEffects, member: Member, config: Config
) -> LabValues:
    """Families with lab values and no spectra are never held out: they count for the BLUPs alone."""
    effects = reference
    if config["blups"] == "refit" and not member.train.all():
        effects = fit_reml(trial.cells.of_families(member.train))
    taught = (trial.assays > 0) & (member.train & (trial.scans > 0))[:, None]
    values = np.where(member.train[design.family, None], values, np.nan)
    training = np.bincount(design.family, ~np.isnan(values).all(1), design.families) > 0
    ratios = effects.variances[:, :2] / effects.variances[:, 2:].clip(1e-300)
    targets = np.where(taught & training[:, None], effects.blup.T, np.nan)
    return LabValues(
        design, training, values, targets, effects.mean, ratios, member.seed, cast(np.ndarray, member.outer)
    )


def _cross_fits(
    learners: Mapping[str, BaseLearner], samples: Samples, lessons: Iterator[LabValues], count: int
) -> Iterator[tuple[LabValues, dict[int, np.ndarray], dict[int, list[FittedJob]]]]:
    """Each lesson with its learners' predictions, by the learner's ``id``; as many are fitted at once as is safe."""
    distinct = {id(each): each for each in learners.values()}
    size = max(1, _FLOATS_AT_ONCE // (samples.y.size * (samples.inner_fold_count + 1)))
    with progress("Validating on held-out families", count * (len(distinct) + 1)) as advance:
        while batch := list(islice(lessons, size)):
            fits = {key: cross_fit(learner, samples, batch, advance) for key, learner in distinct.items()}
            for position, lesson in enumerate(batch):
                predicted = {key: each[position] for key, (each, _) in fits.items()}
                yield lesson, predicted, {key: jobs for key, (_, jobs) in fits.items()}
                advance(1)


def _record(folds: Folds, trial: Trial, member: Member, lesson: LabValues, stack: Stack) -> None:
    place, traits = {"repeat": member.repeat, "fold": member.fold}, np.array(trial.traits, dtype=object)
    weight, improved, gain = stack.gate[:3]
    alpha, eta, rank = stack.head.setting
    gate = {"target": traits, "weight": weight, "partitions_improved": improved.astype(int), "gain": gain}
    folds.gates.append(pd.DataFrame(place | gate | {"alpha": alpha, "eta": eta, "rank": int(rank)}))
    family, trait = np.nonzero(~np.isnan(lesson.targets))
    names = {"group": trial.families[family], "target": traits[trait]}
    values = {"mean": lesson.mean[trait], "blup": lesson.targets[family, trait]}
    folds.targets.append(pd.DataFrame(place | names | values))
