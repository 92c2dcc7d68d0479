"""Run FRCF-MTR and its comparators on every outer fold, and once more on all assayed families."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Design
from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.trial import Trial
from hsinet.evaluation.splits import Member, refit
from hsinet.evaluation.study import Samples, Task
from hsinet.progress import progress
from hsinet.selection.base_learners import BaseLearner, FittedJob, Library, cross_fit
from hsinet.selection.family_scale import Calibration, LabValues, variance_ratios
from hsinet.selection.frcf import Method, Stack
from hsinet.training.dispatch import Dispatcher

FRCF = "frcf_mtr"
_FLOATS_AT_ONCE = 2**24  # of one base learner's predictions
_LARGE_DESIGN_EFFECTS = 0.5  # their variance, over the phenotypic


@dataclass
class FoldResults:
    """The outer folds' results. Predictions are BLUPs: departures from the mean of the fold's training trees."""

    held_out: dict[str, np.ndarray]  # by model, (repeats, families, traits); NaN where not held out
    baseline: np.ndarray  # (repeats, families, traits) that mean, for the fold that held the family out
    candidates: np.ndarray  # (repeats, families, traits) FRCF-MTR's mean over each repeat's folds
    by_block: np.ndarray  # (traits, families, blocks) held out, from one block's trees; NaN if none
    # By FRCF-MTR, (scanned trees, traits): the mean of the folds that did not learn a tree's family.
    trees: dict[str, np.ndarray]
    # By FRCF-MTR, the same from each fold of one repeat. It is kept only with relatives.
    first_partition: dict[str, list[np.ndarray]]
    gates: list[pd.DataFrame] = field(default_factory=list)
    targets: list[pd.DataFrame] = field(default_factory=list)


@dataclass(frozen=True)
class FinalFit:
    """The library fitted to all assayed families, and the cross-fitted features (trees, columns) to go with it."""

    library: list[list[FittedJob]]
    features: np.ndarray
    stack: Stack  # without auxiliary columns
    lab: LabValues


class _FoldFit(NamedTuple):
    """What one outer fold learnt."""

    lab: LabValues
    base: dict[BaseLearner, np.ndarray]  # predictions (trees, traits)
    jobs: dict[BaseLearner, list[FittedJob]]  # of the last fold that was fitted with it
    stacks: dict[str, tuple[np.ndarray, Stack]]  # each FRCF-MTR, after its features


def run_folds(
    trial: Trial,
    reference: TrialFit,
    members: Sequence[Member],
    library: Library,
    auxiliary: Mapping[str, list[int]],
    method: Method,
    dispatcher: Dispatcher,
) -> tuple[FoldResults, FinalFit]:
    """Fit every fold, where ``members`` mask families. Each ``auxiliary`` set of columns adds an FRCF-MTR."""
    scanned = slice(None) if trial.scanned.all() else trial.scanned
    design, task = trial.design[trial.scanned], Task(trial.bands, tuple(trial.traits))
    samples = Samples(task, trial.spectra[scanned], trial.values[scanned], design.family, method.inner_folds)
    shape = members[-1].repeat + 1, design.families, len(trial.traits)
    held_out = {name: np.full(shape, np.nan) for name in (FRCF, *library.comparators, *auxiliary)}
    added = {name: trial.auxiliary[scanned][:, columns] for name, columns in {FRCF: [], **auxiliary}.items()}
    by_block, trees = np.zeros((shape[2], design.families, design.blocks)), samples.y.shape
    folds = FoldResults(
        held_out, np.zeros(shape), np.zeros(shape), by_block, {name: np.zeros(trees) for name in added},
        {name: [] for name in added},
    )  # fmt: skip
    times, times_unseen = np.zeros(by_block.shape[1:]), np.zeros((len(design.family), 1))

    has_relatives = trial.model.related or trial.model.group_is == "cross"
    final = refit(list(members))
    adjusted = method.on_trees and _design_matters(trial, reference)
    labs = (_lab_values(trial, design, reference, member, method, adjusted) for member in (*members, final))
    fits = _fold_fits(library, samples, labs, len(members) + 1, added, method, dispatcher)
    for member, (lab, base, _, stacks) in zip(members, fits, strict=False):
        (features, stack), held = stacks[FRCF], ~member.train
        predicted = {name: fitted(columns, design) for name, (columns, fitted) in stacks.items()}
        for name, learner in library.comparators.items():
            predicted[name] = Calibration.fit(base[learner], lab, method.on_trees)(base[learner], design)
        for name, blups in predicted.items():
            held_out[name][member.repeat, held] = blups[held]
        folds.baseline[member.repeat, held] = lab.mean
        folds.candidates[member.repeat] += predicted[FRCF] / (len(members) / shape[0])

        unseen = ~lab.training[design.family, None]
        times_unseen += unseen
        for name, (columns, fitted) in stacks.items():
            departures = fitted.for_trees(columns, lab.mean)
            departures -= departures.mean(0)  # a fold that holds out good families predicts all too low
            folds.trees[name] += unseen * departures
            if has_relatives and member.repeat == 0:
                folds.first_partition[name].append(departures)

        rows = held[design.family]
        cells, cell = np.unique(design.family[rows] * design.blocks + design.block[rows], return_inverse=True)
        place = np.divmod(cells, design.blocks)
        alone = stack(features[rows], Design(cell, 0 * cell, len(cells), 1), same_blocks=False)
        folds.by_block[:, place[0], place[1]] += alone.T
        times[place] += 1
        _record(folds, trial, member, lab, stack)

    folds.by_block /= np.where(times > 0, times, np.nan)
    for total in folds.trees.values():
        total /= np.where(times_unseen > 0, times_unseen, np.nan)
    [last] = fits
    return folds, FinalFit([last.jobs[learner] for learner in library.stacked], *last.stacks[FRCF], last.lab)


def _design_matters(trial: Trial, fit: TrialFit) -> bool:
    """Whether sites, blocks or the field move a trait so much that a calibration should learn from adjusted values."""
    variance = np.nanvar(trial.values - fit.adjusted(), 0)
    return bool((variance > _LARGE_DESIGN_EFFECTS * fit.phenotypic_variance).any())


def _lab_values(
    trial: Trial, design: Design, reference: TrialFit, member: Member, method: Method, adjusted: bool
) -> LabValues:
    """One fold's lab values. Families that have no spectra are never held out: they count for the BLUPs alone."""
    effects = reference
    if method.refit_blups and not member.train.all():
        [effects] = trial.refits(member.train[None])
    paired = (trial.assays > 0) & (member.train & (trial.scans > 0))[:, None]
    values = effects.adjusted() if adjusted else trial.values
    values = np.where(member.train[design.family, None], values[trial.scanned], np.nan)
    training = np.bincount(design.family, ~np.isnan(values).all(1), design.families) > 0
    ratios = variance_ratios(effects)
    targets = np.where(paired & training[:, None], effects.merit.value.T, np.nan)
    partition = cast(np.ndarray, member.outer)
    return LabValues(
        design, training, values, targets, effects.mean, ratios, member.seed, partition, adjusted
    )


def _fold_fits(
    library: Library,
    samples: Samples,
    labs: Iterator[LabValues],
    count: int,
    added: Mapping[str, np.ndarray],
    method: Method,
    dispatcher: Dispatcher,
) -> Iterator[_FoldFit]:
    """As many folds are fitted at once as is safe. ``added`` has the further features of each FRCF-MTR."""
    learners = dict.fromkeys([*library.stacked, *library.comparators.values()])
    size = max(1, _FLOATS_AT_ONCE // (samples.y.size * (samples.inner_fold_count + 1)))
    with progress("Validating on held-out families", count * (len(learners) + 1)) as advance:
        while batch := list(islice(labs, size)):
            predicted, fitted = {}, {}
            for learner in learners:
                predicted[learner], fitted[learner] = _cross_fit(learner, samples, batch, dispatcher)
                advance(len(batch))
            base = [{learner: predicted[learner][at] for learner in learners} for at in range(len(batch))]
            stacks = {}
            for name, columns in added.items():
                features = [
                    np.hstack([*(fold[learner] for learner in library.stacked), columns]) for fold in base
                ]
                stacks[name] = list(zip(features, Stack.fit_all(features, batch, method), strict=True))
            for at, lab in enumerate(batch):
                yield _FoldFit(lab, base[at], fitted, {name: folds[at] for name, folds in stacks.items()})
                advance(1)


def _cross_fit(
    learner: BaseLearner, samples: Samples, labs: Sequence[LabValues], dispatcher: Dispatcher
) -> tuple[np.ndarray, list[FittedJob]]:
    """As :func:`cross_fit`. Adjusted values differ between folds, which then cannot share a pack."""
    if not labs[0].adjusted:
        return cross_fit(learner, samples, labs, dispatcher)
    fits = [cross_fit(learner, replace(samples, y=lab.values), [lab], dispatcher) for lab in labs]
    return np.concatenate([predicted for predicted, _ in fits]), fits[-1][1]


def _record(folds: FoldResults, trial: Trial, member: Member, lab: LabValues, stack: Stack) -> None:
    place, traits = {"repeat": member.repeat, "fold": member.fold}, np.array(trial.traits, dtype=object)
    weight, improved, gain = stack.gate[:3]
    alpha, eta, rank = stack.head.setting
    gate = {"target": traits, "weight": weight, "partitions_improved": improved.astype(int), "gain": gain}
    folds.gates.append(pd.DataFrame(place | gate | {"alpha": alpha, "eta": eta, "rank": int(rank)}))
    family, trait = np.nonzero(~np.isnan(lab.targets))
    names = {"group": trial.families[family], "target": traits[trait]}
    values = {"mean": lab.mean[trait], "blup": lab.targets[family, trait]}
    folds.targets.append(pd.DataFrame(place | names | values))
