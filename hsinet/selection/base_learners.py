"""The base learners of FRCF-MTR: the models that predict single trees' traits from spectra, and their cross-fitting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch

from hsinet.breeding.family_model import Design
from hsinet.errors import InputError, check_integer, check_number
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands, tissue_of_target
from hsinet.inference.spec import ModelSpec
from hsinet.numerics.arrays import principal_components, standardise_columns
from hsinet.numerics.execution import as_tensor
from hsinet.selection.family_scale import FoldTargets, mean_of_block_means
from hsinet.solvers.model import TorchModel
from hsinet.training.settings import FitSettings

if TYPE_CHECKING:  # a saved selection model is applied without importing Lightning
    from hsinet.training.dispatch import Dispatcher

ANCHOR = "tt_pls"  # the name of the reference learner: PLS on the spectrum of each trait's own tissue


class FamilySpectra:
    """Ridge regression of the families' BLUPs on the leading principal components of their mean spectra."""

    def __init__(self, components: int = 4, ridge: float = 10.0) -> None:
        self.components = check_integer("The family-spectrum learner's components", components)
        self.ridge = check_number("The family-spectrum learner's ridge", ridge, least=1e-10)

    def fit(self, spectra: np.ndarray, blups: np.ndarray) -> np.ndarray:
        """Regress ``blups`` (families, traits), NaN where missing, on the mean ``spectra`` (families, bands).

        Returns:
            (1 + bands, traits): the intercepts in the first row, then a coefficient for each band. The model is
            linear, so the mean of its predictions for a family's trees is its prediction for the family.
        """
        scaled, _, inverse_sd = standardise_columns(torch.tensor(spectra), ddof=0)
        axes = (principal_components(scaled, self.components)[0] * inverse_sd[:, None]).numpy()
        coefficients = np.zeros((1 + len(axes), blups.shape[1]))
        for trait, y in enumerate(blups.T):
            known = ~np.isnan(y)
            if known.any():
                centre = spectra[known].mean(0)
                scores = (spectra[known] - centre) @ axes
                normal_matrix = scores.T @ scores + self.ridge * np.eye(axes.shape[1])
                coefficients[1:, trait] = axes @ np.linalg.solve(normal_matrix, scores.T @ y[known])
                coefficients[0, trait] = y[known].mean() - centre @ coefficients[1:, trait]
        return coefficients


class TraitBands(NamedTuple):
    """A range of bands, such as one tissue's, and the traits that are predicted from it."""

    columns: slice  # of the spectra
    traits: list[int]  # positions among the trial's traits


# A job is one fitted model. If it has several parts, their spectra and traits are stacked as rows, so that one
# calibration serves, for example, both heartwood lignin from heartwood and sapwood lignin from sapwood.
Job = Sequence[TraitBands]


@dataclass(frozen=True, eq=False)
class BaseLearner:
    """A model from trees' spectra to their traits. Its predictions feed FRCF-MTR's head, or are compared with it."""

    name: str  # the model's name, such as pls
    model: FitSettings | FamilySpectra
    jobs: Sequence[Job]  # together they predict every trait once


@dataclass(frozen=True)
class Library:
    """The base learners of a run. The anchor is the first of both kinds, and any other learner may be of both too."""

    stacked: Sequence[BaseLearner]  # those whose predictions are the head's features
    comparators: Mapping[str, BaseLearner]  # by name, those that FRCF-MTR is compared with


@dataclass(frozen=True)
class FittedJob:
    """A fitted model that predicts some of the traits from one range of bands."""

    columns: slice  # of the spectra
    traits: list[int]  # positions among the trial's traits
    spec: ModelSpec | None  # None for the family-spectrum learner
    model: TorchModel | np.ndarray  # an array holds the coefficients from ``FamilySpectra.fit``

    def __call__(self, spectra: np.ndarray) -> np.ndarray:
        """Predict (trees, this model's traits) from this model's own bands of the whole ``spectra`` (trees, bands)."""
        x = spectra[:, self.columns]
        if isinstance(self.model, np.ndarray):  # a linear model: the intercepts, then the coefficients
            return self.model[0] + x @ self.model[1:]
        return self.model.predict(as_tensor(x))[0].numpy()


def tissue_jobs(
    traits: Sequence[str], bands: Bands, traits_by_tissue: Mapping[str, Sequence[str]]
) -> dict[str, list[Job]]:
    """For each value of the setting ``tissues``, say which models to fit, and from which bands.

    A *job* is one model to fit: a list of band ranges, each with the traits that it predicts. The values are:

    - ``own``: each trait is predicted from the bands of its own tissue, or from all bands if it has no tissue.
    - ``all``: every trait is predicted from all bands.
    - ``pooled``: like ``own``, but traits that differ only in their tissue share one calibration. That needs the same
      wavelengths in each tissue.
    - ``pooled_only``: like ``pooled``, but with no jobs if nothing can be pooled.

    Args:
        traits_by_tissue: The user's ``data.tissues``, for traits whose names do not begin with their tissue.
    """
    all_bands = slice(0, len(bands))
    all_traits = list(range(len(traits)))
    tissues = [tissue_of_target(trait, bands, traits_by_tissue) or "" for trait in traits]
    columns = {tissue: bands.tissues[tissue] if tissue else all_bands for tissue in tissues}

    def one_job_per_tissue(positions: Sequence[int]) -> list[Job]:
        """Group the traits at these positions by tissue, into jobs that each read one tissue's bands."""
        parts = [
            TraitBands(columns[tissue], [i for i in positions if tissues[i] == tissue]) for tissue in columns
        ]
        return [[part] for part in parts if part.traits]

    # By tissue, each trait's position under its name without the tissue, such as "_lignin".
    compounds: dict[str, dict[str, int]] = {tissue: {} for tissue in tissues if tissue}
    for position, (trait, tissue) in enumerate(zip(traits, tissues, strict=True)):
        if tissue:
            compounds[tissue][trait.casefold().removeprefix(tissue.casefold())] = position
    in_every_tissue = sorted(set.intersection(*map(set, compounds.values()))) if len(compounds) > 1 else []
    wavelength_sets = {bands.wavelengths[columns[tissue]].tobytes() for tissue in compounds}

    pooled: list[Job] = []
    if in_every_tissue and len(wavelength_sets) == 1:
        pooled_job = [
            TraitBands(columns[tissue], [positions[name] for name in in_every_tissue])
            for tissue, positions in compounds.items()
        ]
        pooled_traits = {position for part in pooled_job for position in part.traits}
        pooled = [pooled_job, *one_job_per_tissue([i for i in all_traits if i not in pooled_traits])]
    own = one_job_per_tissue(all_traits)
    return {
        "own": own,
        "all": [[TraitBands(all_bands, all_traits)]],
        "pooled": pooled or own,
        "pooled_only": pooled,
    }


def cross_fit(
    learner: BaseLearner, samples: Samples, folds: Sequence[FoldTargets], dispatcher: "Dispatcher"
) -> tuple[np.ndarray, list[FittedJob]]:
    """Predict every tree's traits in each outer fold, by a fit of ``learner`` that did not see the tree's family.

    A training family is predicted by a fit to the other inner folds. Any other family is predicted by the fit to all
    the outer fold's training families.

    Returns:
        The predictions (folds, trees, traits), and the learner fitted to all training families of the last fold.
    """
    # Lab values that were adjusted for sites and blocks differ between folds, so each fold is then fitted alone.
    if folds[0].is_adjusted:
        by_fold = [
            _cross_fit_together(learner, replace(samples, y=fold.values), [fold], dispatcher)
            for fold in folds
        ]
        return np.concatenate([predicted for predicted, _ in by_fold]), by_fold[-1][1]
    return _cross_fit_together(learner, samples, folds, dispatcher)


def _cross_fit_together(
    learner: BaseLearner, samples: Samples, folds: Sequence[FoldTargets], dispatcher: "Dispatcher"
) -> tuple[np.ndarray, list[FittedJob]]:
    """Predict every tree in each outer fold by a fit that did not see its family, fitting all folds together.

    All folds learn from the same lab values, those in ``samples``. Each of the learner's *jobs* is one model, which
    predicts some traits from some bands. Returns the predictions (folds, trees, traits), and the last fold's models.
    """
    predicted = np.empty((len(folds), *samples.y.shape))
    fitted_jobs = []
    spec = learner.model.spec if isinstance(learner.model, FitSettings) else None
    for job in learner.jobs:
        job_samples = _samples_of_job(samples, job)
        members = _members_of_folds(job_samples, folds)
        # A PLS that chooses its own number of components predicts the inner folds anyway, so they are reused.
        if spec and spec.name == "pls" and spec.model["components"] is None:
            by_row, model = _cross_fit_tuned_pls(
                cast(FitSettings, learner.model), job_samples, members, dispatcher
            )
        else:
            blups = [fold.blups[:, job[0].traits] for fold in folds]
            by_row, model = _cross_fit_inner_folds(
                learner, job_samples, members, folds[0].design, blups, dispatcher
            )
        for part, part_predictions in zip(job, np.split(by_row, len(job), axis=1), strict=True):
            predicted[..., part.traits] = part_predictions
            fitted_jobs.append(FittedJob(part.columns, part.traits, spec, model))
    if not np.isfinite(predicted).all():
        raise InputError(
            f"The learner {learner.name} gave no prediction in some folds. Either too few families have lab values, "
            "or its training diverged. Lower its learning rate (lr), or remove its name from the settings library "
            "and comparators, as in 'library=[tt_pls,both_pls]'."
        )
    return predicted, fitted_jobs


def _samples_of_job(samples: Samples, job: Job) -> Samples:
    """The training data of one model (a *job*), whose parts are each a range of bands with some traits.

    The parts, such as heartwood and sapwood, are stacked as rows. Bands and traits take the first part's names.
    """
    first = job[0]
    task = Task(
        samples.task.bands[first.columns], tuple(samples.task.targets[trait] for trait in first.traits)
    )
    x = np.vstack([samples.x[:, part.columns] for part in job])
    y = np.vstack([samples.y[:, part.traits] for part in job])
    return Samples(task, x, y, np.tile(samples.groups, len(job)), samples.inner_fold_count)


def _members_of_folds(samples: Samples, folds: Sequence[FoldTargets]) -> list[Member]:
    """Describe one fit (a ``Member``: its training rows and its seed) for each outer fold.

    It trains on the rows of those training families of the fold that have a lab value in ``samples``.
    """
    has_values = np.bincount(samples.groups, samples.known, len(folds[0].is_training)) > 0
    # Folds of the same partition get the very same array, which lets them share work.
    # A partition gives the outer fold of each family.
    row_partitions = {fold.partition.tobytes(): fold.partition[samples.groups] for fold in folds}
    return [
        Member(
            (fold.is_training & has_values)[samples.groups],
            fold.seed,
            row_partitions[fold.partition.tobytes()],
        )
        for fold in folds
    ]


def _cross_fit_tuned_pls(
    settings: FitSettings, samples: Samples, members: Sequence[Member], dispatcher: "Dispatcher"
) -> tuple[np.ndarray, TorchModel | np.ndarray]:
    """Cross-fit a PLS that chooses its own number of components, reusing the inner folds that it predicts for that.

    Each of ``members`` is one outer fold's fit. Its training rows are predicted by the inner fold that left them out,
    and its other rows by the fit to all its training rows.

    Returns:
        The predictions (members, rows, traits), and the last member's model.
    """
    last = len(members) - 1
    packs = dispatcher.fit_members(settings, samples, members, keep=[last])
    for predicted, member, diagnostics in zip(packs.predictions, members, packs.diagnostics, strict=True):
        predicted[member.train] = diagnostics["held_out"].T[member.train]
    return packs.predictions, settings.spec.build(samples.task, packs.states[last])


def _cross_fit_inner_folds(
    learner: BaseLearner,
    samples: Samples,
    members: Sequence[Member],
    design: Design,
    blups: Sequence[np.ndarray],
    dispatcher: "Dispatcher",
) -> tuple[np.ndarray, TorchModel | np.ndarray]:
    """Predict every row in each outer fold (each of ``members``) by a fit that did not train on that row.

    For each outer fold, the learner is fitted once without each inner fold, and once on all the training rows.

    Args:
        blups: For each member, the BLUPs (families, traits). Only a ``FamilySpectra`` learner is fitted to them.

    Returns:
        The predictions (members, rows, traits), and the last member's model of all its training rows.
    """
    inner_folds = np.array(
        [member.inner_folds(samples.groups, samples.inner_fold_count) for member in members]
    )
    fits_per_member = samples.inner_fold_count + 1  # the last one leaves out no fold
    fits = [
        replace(member, train=member.train & (fold_of_row != left_out))
        for member, fold_of_row in zip(members, inner_folds, strict=True)
        for left_out in range(fits_per_member)
    ]
    model: TorchModel | np.ndarray
    if isinstance(learner.model, FamilySpectra):
        mean_spectra = mean_of_block_means(samples.x, design)
        coefficients = []
        for position, fit in enumerate(fits):
            families = np.unique(design.family[fit.train])
            member_blups = blups[position // fits_per_member]
            coefficients.append(learner.model.fit(mean_spectra[families], member_blups[families]))
        predicted = np.stack([each[0] + samples.x @ each[1:] for each in coefficients])
        model = coefficients[-1]
    else:
        last = len(fits) - 1
        packs = dispatcher.fit_members(learner.model, samples, fits, keep=[last])
        predicted = packs.predictions
        model = learner.model.spec.build(samples.task, packs.states[last])
    # A row outside the training set has the inner fold −1, which picks its member's last fit.
    fit_of_row = inner_folds % fits_per_member + fits_per_member * np.arange(len(members))[:, None]
    return predicted[fit_of_row, np.arange(len(samples.x))], model
