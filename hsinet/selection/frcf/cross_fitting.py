"""Cross-fitting: a base learner's predictions for every tree, by fits that never saw the tree's family."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from hsinet.breeding.cells import Design
from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.models.base import Model
from hsinet.models.data.samples import Samples, Task
from hsinet.selection.family_scale import LabValues, equal_block_means
from hsinet.selection.frcf.base_learners import BaseLearner, FittedJob, TraitBands
from hsinet.selection.frcf.family_spectra import FamilySpectra
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings


def cross_fit(
    learner: BaseLearner, samples: Samples, labs: Sequence[LabValues], dispatcher: Dispatcher
) -> tuple[np.ndarray, list[FittedJob]]:
    """Predictions (folds, trees, traits) for the outer folds whose lab values are ``labs``; and the last one's fit.

    A training family is predicted by the other inner folds, and any other family by all training families.
    """
    predicted, fitted = np.empty((len(labs), *samples.y.shape)), []
    spec = learner.model.spec if isinstance(learner.model, FitSettings) else None
    for parts in learner.jobs:
        job = _stacked(samples, parts)
        assayed = np.bincount(job.groups, job.known, len(labs[0].training)) > 0
        outer = {lab.partition.tobytes(): lab.partition[job.groups] for lab in labs}  # one array a partition
        members = [
            Member((lab.training & assayed)[job.groups], lab.seed, outer[lab.partition.tobytes()])
            for lab in labs
        ]
        if spec and spec.name == "pls" and spec.model["components"] is None:
            rows, model = _while_tuning(cast(FitSettings, learner.model), job, members, dispatcher)
        else:
            targets = [lab.targets[:, parts[0][1]] for lab in labs]
            rows, model = _fold_by_fold(learner, job, members, labs[0].design, targets, dispatcher)
        for (columns, traits), values in zip(parts, np.split(rows, len(parts), 1), strict=True):
            predicted[..., traits] = values
            fitted.append(FittedJob(columns, traits, spec, model))
    if not np.isfinite(predicted).all():
        raise InputError(
            f"The learner {learner.name} gave no prediction in some folds. Either too few "
            "families have lab values, or its training diverged and needs a lower lr."
        )
    return predicted, fitted


def _stacked(samples: Samples, parts: Sequence[TraitBands]) -> Samples:
    """A job's samples: its parts one below the other, under the first part's names."""
    columns, traits = parts[0]
    task = Task(samples.task.bands[columns], tuple(samples.task.targets[trait] for trait in traits))
    x = np.vstack([samples.x[:, columns] for columns, _ in parts])
    y = np.vstack([samples.y[:, traits] for _, traits in parts])
    return Samples(task, x, y, np.tile(samples.groups, len(parts)), samples.inner_fold_count)


def _while_tuning(
    settings: FitSettings, samples: Samples, members: Sequence[Member], dispatcher: Dispatcher
) -> tuple[np.ndarray, Model | np.ndarray]:
    """PLS predicts its inner folds anyway, to choose its component count."""
    packs = dispatcher.fit_members(settings, samples, members, keep=[len(members) - 1])
    for predicted, member, diagnostics in zip(packs.predictions, members, packs.diagnostics, strict=True):
        predicted[member.train] = diagnostics["held_out"].T[member.train]
    return packs.predictions, settings.spec.build(samples.task, packs.states[len(members) - 1])


def _fold_by_fold(
    learner: BaseLearner,
    samples: Samples,
    members: Sequence[Member],
    design: Design,
    targets: Sequence[np.ndarray],
    dispatcher: Dispatcher,
) -> tuple[np.ndarray, Model | np.ndarray]:
    """Each member becomes one fit for each of its inner folds, and then one on all its training rows."""
    folds = np.array([member.inner_folds(samples.groups, samples.inner_fold_count) for member in members])
    per_member = samples.inner_fold_count + 1
    fits = [
        replace(member, train=member.train & (fold != left_out))
        for member, fold in zip(members, folds, strict=True)
        for left_out in range(per_member)
    ]
    model: Model | np.ndarray
    if isinstance(learner.model, FamilySpectra):
        means, lines = equal_block_means(samples.x, design)[0], []
        for place, fit in enumerate(fits):
            families = np.unique(design.family[fit.train])
            lines.append(learner.model.fit(means[families], targets[place // per_member][families]))
        predicted, model = np.stack([line[0] + samples.x @ line[1:] for line in lines]), lines[-1]
    else:
        packs = dispatcher.fit_members(learner.model, samples, fits, keep=[len(fits) - 1])
        predicted = packs.predictions
        model = learner.model.spec.build(samples.task, packs.states[len(fits) - 1])
    # A row outside the training set has the inner fold −1, which picks the member's last fit.
    source = folds % per_member + per_member * np.arange(len(members))[:, None]
    return predicted[source, np.arange(len(samples.x))], model
