"""Fit FRCF-MTR and its comparators in every outer fold of the cross-validation, and then on all assayed families."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Design
from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.trial import Trial
from hsinet.evaluation.splits import Member, refit_member
from hsinet.evaluation.study import Samples, Task
from hsinet.progress import progress
from hsinet.selection.base_learners import BaseLearner, FittedJob, Library, cross_fit
from hsinet.selection.family_scale import Calibration, FoldTargets, variance_ratios
from hsinet.selection.frcf import FrcfSettings, Stack
from hsinet.training.dispatch import Dispatcher

FRCF = "frcf_mtr"  # the name of FRCF-MTR on spectra alone, in the tables and metrics
_MAX_FLOATS = 2**24  # in one base learner's predictions for a batch of folds: 128 MB
# Calibrations learn from adjusted values if the variance of the site, block and field effects is over this multiple of
# the phenotypic variance. Below it, adjusting is not worth its cost: the folds can no longer be fitted together.
_LARGE_DESIGN_VARIANCE = 0.5


class _FoldFit(NamedTuple):
    """The fitted models of one outer fold. A *variant* is FRCF-MTR on the spectra alone, or with an auxiliary set."""

    targets: FoldTargets
    base_predictions: dict[BaseLearner, np.ndarray]  # (scanned trees, traits), cross-fitted
    features: dict[str, np.ndarray]  # by variant, (scanned trees, columns)
    stacks: dict[str, Stack]  # by variant
    last_jobs: dict[BaseLearner, list[FittedJob]]  # the base learners of the last fold in this fold's batch


@dataclass(frozen=True)
class FinalFit:
    """FRCF-MTR on the spectra alone, fitted to all assayed families."""

    library: list[list[FittedJob]]  # for each base learner that feeds the head, its fitted jobs
    features: np.ndarray  # (scanned trees, columns) the base learners' cross-fitted predictions
    stack: Stack
    targets: FoldTargets


class FoldResults:
    """The predictions of all outer folds. Each is a departure from the mean of its fold's training trees.

    Attributes:
        held_out: By model, the predicted BLUPs (repeats, families, traits); NaN where a family was not held out.
        baseline: (repeats, families, traits) the training mean of the fold that held out each family.
        mean_over_folds: (repeats, families, traits) FRCF-MTR's predicted BLUPs, averaged over all folds of a repeat.
            They serve the families without lab values, which no fold holds out.
        first_repeat: By variant of FRCF-MTR, the predictions (scanned trees, traits) of each fold of the first repeat.
            They are kept only for a trial with relatives or crosses.
        gate_tables, target_tables: Each fold's rows of ``gates.csv`` and of ``fold_targets.csv``.
    """

    def __init__(
        self,
        trial: Trial,
        members: Sequence[Member],
        comparators: Mapping[str, BaseLearner],
        auxiliary_sets: Sequence[str],
        on_trees: bool,
    ) -> None:
        """Make empty arrays to collect the predictions of a cross-validation whose outer folds are ``members``.

        The models are ``FRCF`` (the main model of spectra), its *variants* with each of the ``auxiliary_sets`` of other
        measurements, and the simpler ``comparators``. With ``on_trees``, a comparator's predictions for trees are
        averaged by family with a BLUP, and otherwise by block means.
        """
        self._trial = trial
        self._comparators = comparators
        self._average_by_blup = on_trees
        repeats = members[-1].repeat + 1
        self._folds_per_repeat = len(members) / repeats
        families = trial.design.families
        traits = len(trial.traits)
        trees = np.count_nonzero(trial.scanned)
        variants = [FRCF, *auxiliary_sets]

        shape = repeats, families, traits
        self.held_out = {name: np.full(shape, np.nan) for name in (FRCF, *comparators, *auxiliary_sets)}
        self.baseline = np.zeros(shape)
        self.mean_over_folds = np.zeros(shape)
        self.first_repeat: dict[str, list[np.ndarray]] = {name: [] for name in variants}
        self.gate_tables: list[pd.DataFrame] = []
        self.target_tables: list[pd.DataFrame] = []
        self._tree_sums = {name: np.zeros((trees, traits)) for name in variants}
        self._tree_counts = np.zeros((trees, 1))
        self._plot_sums = np.zeros((traits, families, trial.design.blocks))
        self._plot_counts = np.zeros((families, trial.design.blocks))

    def tree_predictions(self, variant: str) -> np.ndarray:
        """Each scanned tree's prediction (trees, traits), averaged over the folds that did not train on its family.

        ``variant`` names the model: ``FRCF`` for spectra alone, or the name of a set of ``--auxiliary`` columns.
        A tree whose family was in every training set gets NaN.
        """
        return self._tree_sums[variant] / np.where(self._tree_counts > 0, self._tree_counts, np.nan)

    def block_predictions(self) -> np.ndarray:
        """Held-out families' predicted BLUPs (traits, families, blocks), each from the trees of one block only."""
        return np.asarray(self._plot_sums / np.where(self._plot_counts > 0, self._plot_counts, np.nan))

    def add_fold(self, member: Member, fit: _FoldFit) -> None:
        """Record the predictions of the outer fold that was trained on the families in ``member.train``."""
        self._add_family_predictions(member, fit)
        self._add_tree_predictions(member, fit)
        self._add_block_predictions(member, fit)
        self._add_tables(member, fit)

    def _add_family_predictions(self, member: Member, fit: _FoldFit) -> None:
        """Record every model's predicted BLUPs for the families that one outer fold (``member``) held out.

        ``fit.stacks`` are the main model (``FRCF``) and its variants. The comparators are simpler models, whose
        predictions for trees are first averaged by family. The fold's training mean is recorded too, and the main
        model's predictions for all families are added to their mean over the folds.
        """
        design = fit.targets.design
        predicted = {
            name: stack.predict_families(fit.features[name], design) for name, stack in fit.stacks.items()
        }
        for name, learner in self._comparators.items():
            of_trees = fit.base_predictions[learner]
            predicted[name] = Calibration.fit(of_trees, fit.targets, as_blup=self._average_by_blup)(
                of_trees, design
            )
        is_held_out = ~member.train
        for name, blups in predicted.items():
            self.held_out[name][member.repeat, is_held_out] = blups[is_held_out]
        self.baseline[member.repeat, is_held_out] = fit.targets.mean
        self.mean_over_folds[member.repeat] += predicted[FRCF] / self._folds_per_repeat

    def _add_tree_predictions(self, member: Member, fit: _FoldFit) -> None:
        """Add one outer fold's predictions for the trees of the families that it did not train on to the running sums.

        ``fit.stacks`` are the main model of spectra and its variants. In a trial with relatives, the first repeat's
        predictions for all trees are stored too, to validate spectra and relatives together.
        """
        model = self._trial.model
        has_relatives = model.related or model.group_is == "cross"
        is_unseen = ~fit.targets.is_training[fit.targets.design.family, None]
        self._tree_counts += is_unseen
        for name, stack in fit.stacks.items():
            departures = stack.predict_trees(fit.features[name], fit.targets.mean)
            # A fold that holds out good families predicts all trees too low. Centring removes that bias.
            departures -= departures.mean(0)
            self._tree_sums[name] += is_unseen * departures
            if has_relatives and member.repeat == 0:
                self.first_repeat[name].append(departures)

    def _add_block_predictions(self, member: Member, fit: _FoldFit) -> None:
        """Predict one fold's held-out families from each of their blocks alone, as if each plot were a family.

        The predictions are those of the main model of spectra (``FRCF``). They are added to sums by family and block.
        """
        design = fit.targets.design
        rows = ~member.train[design.family]
        plots, plot_of_row = np.unique(
            design.family[rows] * design.blocks + design.block[rows], return_inverse=True
        )
        plots_as_families = Design(plot_of_row, 0 * plot_of_row, len(plots), 1)
        predicted = fit.stacks[FRCF].predict_families(
            fit.features[FRCF][rows], plots_as_families, same_blocks=False
        )
        family, block = np.divmod(plots, design.blocks)
        self._plot_sums[:, family, block] += predicted.T
        self._plot_counts[family, block] += 1

    def _add_tables(self, member: Member, fit: _FoldFit) -> None:
        """Record one outer fold's rows of ``gates.csv`` and of ``fold_targets.csv``.

        The first has the weight and the settings of the *head*, a regression on several calibrations that is blended
        with plain PLS. The second has the BLUPs that the fold learnt from.
        """
        traits = np.array(self._trial.traits, dtype=object)
        fold_columns = {"repeat": member.repeat, "fold": member.fold}
        stack = fit.stacks[FRCF]
        gate = stack.gate_result
        alpha, eta, rank = stack.head.setting
        gate_columns = {
            "target": traits,
            "weight": gate.weight,
            "partitions_improved": gate.partitions_improved.astype(int),
            "gain": gate.gain,
            "alpha": alpha,
            "eta": eta,
            "rank": int(rank),
        }
        self.gate_tables.append(pd.DataFrame(fold_columns | gate_columns))
        family, trait = np.nonzero(~np.isnan(fit.targets.blups))
        target_columns = {
            "group": self._trial.families[family],
            "target": traits[trait],
            "mean": fit.targets.mean[trait],
            "blup": fit.targets.blups[family, trait],
        }
        self.target_tables.append(pd.DataFrame(fold_columns | target_columns))


def run_outer_folds(
    trial: Trial,
    lab_fit: TrialFit,
    members: Sequence[Member],
    library: Library,
    auxiliary: Mapping[str, list[int]],
    settings: FrcfSettings,
    dispatcher: Dispatcher,
) -> tuple[FoldResults, FinalFit]:
    """Cross-validate the models of spectra by family, and then fit the main model to all families with lab values.

    The main model (FRCF-MTR) combines the calibrations in ``library.stacked``. Those in ``library.comparators`` are
    only scored, for comparison.

    Args:
        lab_fit: The mixed model of all trees' lab values.
        members: The outer folds. Their ``train`` masks are over the families.
        auxiliary: By name, sets of positions among the trial's auxiliary columns. Each adds a variant of FRCF-MTR that
            has those columns as further features.
    """
    scanned = slice(None) if trial.scanned.all() else trial.scanned  # a slice does not copy the spectra
    design = trial.design[trial.scanned]
    task = Task(trial.bands, tuple(trial.traits))
    samples = Samples(
        task, trial.spectra[scanned], trial.values[scanned], design.family, settings.inner_folds
    )
    added_features = {
        variant: trial.auxiliary[scanned][:, columns] for variant, columns in {FRCF: [], **auxiliary}.items()
    }

    adjust = settings.on_trees and _has_large_design_effects(trial, lab_fit)
    all_members = [*members, refit_member(list(members))]
    targets = (_fold_targets(trial, design, lab_fit, member, settings, adjust) for member in all_members)
    fits = _fit_folds(library, samples, targets, len(all_members), added_features, settings, dispatcher)
    results = FoldResults(trial, members, library.comparators, list(auxiliary), settings.on_trees)
    for member in members:
        results.add_fold(member, next(fits))
    [final] = fits
    fitted_library = [final.last_jobs[learner] for learner in library.stacked]
    return results, FinalFit(fitted_library, final.features[FRCF], final.stacks[FRCF], final.targets)


def _has_large_design_effects(trial: Trial, fit: TrialFit) -> bool:
    """Whether sites, blocks or the field affect any trait so much that calibrations should use adjusted lab values."""
    design_variance = np.nanvar(trial.values - fit.adjusted_values(), 0)
    return bool((design_variance > _LARGE_DESIGN_VARIANCE * fit.phenotypic_variance).any())


def _fold_targets(
    trial: Trial, design: Design, lab_fit: TrialFit, member: Member, settings: FrcfSettings, adjust: bool
) -> FoldTargets:
    """The lab values and BLUPs that the outer fold ``member`` may learn from.

    Families without spectra are never held out. They enter the mixed model, but no calibration learns from them.

    Args:
        design: The families and blocks of the scanned trees.
        lab_fit: The mixed model of all trees. It gives the BLUPs only with ``blups=fixed``, or if nothing is held out.
        adjust: Whether to subtract the site, block and field effects from the lab values.
    """
    fit = lab_fit
    if settings.refit_blups and not member.train.all():
        [fit] = trial.fit_folds(member.train[None])
    values = fit.adjusted_values() if adjust else trial.values
    values = np.where(member.train[design.family, None], values[trial.scanned], np.nan)
    is_training = np.bincount(design.family, ~np.isnan(values).all(1), design.families) > 0
    has_target = (trial.assays > 0) & is_training[:, None]
    return FoldTargets(
        design=design,
        is_training=is_training,
        values=values,
        blups=np.where(has_target, fit.merit.value.T, np.nan),
        mean=fit.mean,
        ratios=variance_ratios(fit),
        seed=member.seed,
        partition=cast(np.ndarray, member.outer),
        is_adjusted=adjust,
    )


def _fit_folds(
    library: Library,
    samples: Samples,
    targets: Iterator[FoldTargets],
    fold_count: int,
    added_features: Mapping[str, np.ndarray],
    settings: FrcfSettings,
    dispatcher: Dispatcher,
) -> Iterator[_FoldFit]:
    """Fit each outer fold's calibrations (*learners*), and the models that combine their predictions (*stacks*).

    Folds are fitted in batches that fit in memory, and yielded one by one. A *variant* is a stack on the spectra alone,
    or one that also gets a set of other measurements.

    Args:
        targets: What each fold learns from. There are ``fold_count`` of them.
        added_features: By variant, its other measurements (scanned trees, columns).
    """
    learners = list(dict.fromkeys([*library.stacked, *library.comparators.values()]))
    batch_size = max(1, _MAX_FLOATS // (samples.y.size * (samples.inner_fold_count + 1)))
    with progress("Validating on held-out families", fold_count * (len(learners) + 1)) as advance:
        while batch := list(islice(targets, batch_size)):
            predicted = {}
            last_jobs = {}
            for learner in learners:
                predicted[learner], last_jobs[learner] = cross_fit(learner, samples, batch, dispatcher)
                advance(len(batch))

            features = {}
            stacks = {}
            for variant, columns in added_features.items():
                by_fold = zip(*(predicted[learner] for learner in library.stacked), strict=True)
                features[variant] = [np.hstack([*of_learners, columns]) for of_learners in by_fold]
                stacks[variant] = Stack.fit_folds(features[variant], batch, settings)

            for position, fold in enumerate(batch):
                yield _FoldFit(
                    targets=fold,
                    base_predictions={learner: predicted[learner][position] for learner in learners},
                    features={variant: features[variant][position] for variant in added_features},
                    stacks={variant: stacks[variant][position] for variant in added_features},
                    last_jobs=last_jobs,
                )
                advance(1)
