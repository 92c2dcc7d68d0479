"""FRCF-MTR's base learners, and which bands each of them reads for which traits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from hsinet.breeding.family_model import Design
from hsinet.errors import InputError, number, whole
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands, tissue_of
from hsinet.inference.spec import ModelSpec
from hsinet.numerics.arrays import principal_components, standardised
from hsinet.numerics.execution import as_tensor
from hsinet.selection.family_scale import LabValues, equal_block_means
from hsinet.solvers.model import TorchModel
from hsinet.training.settings import FitSettings

if TYPE_CHECKING:  # a saved selection model is applied without Lightning
    from hsinet.training.dispatch import Dispatcher


class FamilySpectra:
    """Ridge regression of the BLUPs on the leading principal components of the families' mean spectra."""

    def __init__(self, components: int = 4, ridge: float = 10.0) -> None:
        self.components = whole("The family-spectrum learner's components", components)
        self.ridge = number("The family-spectrum learner's ridge", ridge, least=1e-10)

    def fit(self, spectra: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Intercepts above coefficients (1 + bands, traits), from mean spectra (families, bands) and BLUPs.

        The fit is linear, so the mean of its predictions for a family's trees is its prediction for the family.
        """
        z, _, gain = standardised(torch.tensor(spectra), ddof=0)
        axes = (principal_components(z, self.components)[0] * gain[:, None]).numpy()
        line = np.zeros((1 + len(axes), targets.shape[1]))
        for trait, y in enumerate(targets.T):
            if (known := ~np.isnan(y)).any():
                centre = spectra[known].mean(0)
                scores = (spectra[known] - centre) @ axes
                normal = scores.T @ scores + self.ridge * np.eye(axes.shape[1])
                line[1:, trait] = axes @ np.linalg.solve(normal, scores.T @ y[known])
                line[0, trait] = y[known].mean() - centre @ line[1:, trait]
        return line


ANCHOR = "tt_pls"

TraitBands = tuple[slice, list[int]]  # columns of the spectra, and the traits that they predict


@dataclass(frozen=True, eq=False)
class BaseLearner:
    """A model whose predictions feed FRCF-MTR's head, or are compared with it."""

    name: str  # the model's
    model: FitSettings | FamilySpectra
    jobs: Sequence[Sequence[TraitBands]]  # a job's parts are stacked as rows, and share one fit


@dataclass(frozen=True)
class Library:
    """The base learners of a run, by their role. The anchor is first in both, and others may have both too."""

    stacked: Sequence[BaseLearner]  # those that feed the head
    comparators: Mapping[str, BaseLearner]


@dataclass(frozen=True)
class FittedJob:
    """One part of a base learner, fitted to all assayed families."""

    columns: slice
    traits: list[int]
    spec: ModelSpec | None
    model: TorchModel | np.ndarray  # the family-spectrum learner is a bare line, and has no spec

    def __call__(self, spectra: np.ndarray) -> np.ndarray:
        x = spectra[:, self.columns]
        if isinstance(self.model, np.ndarray):
            return self.model[0] + x @ self.model[1:]
        return self.model.predict(as_tensor(x))[0].numpy()


def tissue_jobs(
    traits: Sequence[str], bands: Bands, mapped: Mapping[str, Sequence[str]]
) -> dict[str, list[list[TraitBands]]]:
    """The jobs of a base learner that sees each trait's ``own`` tissue, ``all`` tissues, or the tissues ``pooled``.

    Pooling gives one calibration to traits that differ only in their tissue, if the tissues have the same bands.
    ``pooled_only`` is the same, but has no jobs where nothing can be pooled.
    """
    tissues, everything = [tissue_of(trait, bands, mapped) or "" for trait in traits], slice(0, len(bands))
    columns = {tissue: bands.tissues[tissue] if tissue else everything for tissue in tissues}

    def by_tissue(places: Sequence[int]) -> list[list[TraitBands]]:
        parts = [(columns[tissue], [i for i in places if tissues[i] == tissue]) for tissue in columns]
        return [[part] for part in parts if part[1]]

    compounds: dict[str, dict[str, int]] = {tissue: {} for tissue in tissues if tissue}
    for place, (trait, tissue) in enumerate(zip(traits, tissues, strict=True)):
        if tissue:
            compounds[tissue][trait.casefold().removeprefix(tissue.casefold())] = place
    axes = {bands.wavelengths[columns[tissue]].tobytes() for tissue in compounds}
    separate = pooled = by_tissue(range(len(traits)))
    shared = sorted(set.intersection(*map(set, compounds.values()))) if len(compounds) > 1 else []
    if shared and len(axes) == 1:
        job = [(columns[tissue], [places[name] for name in shared]) for tissue, places in compounds.items()]
        pooled = [job, *by_tissue([i for i in range(len(traits)) if not any(i in part[1] for part in job)])]
    return {
        "own": separate,
        "all": [[(everything, list(range(len(traits))))]],
        "pooled": pooled,
        "pooled_only": [] if pooled is separate else pooled,
    }


def cross_fit(
    learner: BaseLearner, samples: Samples, labs: Sequence[LabValues], dispatcher: "Dispatcher"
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
    settings: FitSettings, samples: Samples, members: Sequence[Member], dispatcher: "Dispatcher"
) -> tuple[np.ndarray, TorchModel | np.ndarray]:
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
    dispatcher: "Dispatcher",
) -> tuple[np.ndarray, TorchModel | np.ndarray]:
    """Each member becomes one fit for each of its inner folds, and then one on all its training rows."""
    folds = np.array([member.inner_folds(samples.groups, samples.inner_fold_count) for member in members])
    per_member = samples.inner_fold_count + 1
    fits = [
        replace(member, train=member.train & (fold != left_out))
        for member, fold in zip(members, folds, strict=True)
        for left_out in range(per_member)
    ]
    model: TorchModel | np.ndarray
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
