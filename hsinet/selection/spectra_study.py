"""The analysis of a trial's spectra: their cross-validation, the mixed model that they join, and the model to save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.diagnostics import cross_block_accuracy
from hsinet.breeding.trial import Trial
from hsinet.evaluation.domain import held_out_distances
from hsinet.evaluation.resampling import benjamini_hochberg
from hsinet.evaluation.splits import Member
from hsinet.inference.input_check import InputCheck
from hsinet.selection.base_learners import Library
from hsinet.selection.frcf import FrcfSettings, Stack
from hsinet.selection.index import Candidates, Index
from hsinet.selection.joint_model import JointModel
from hsinet.selection.measures import top_membership
from hsinet.selection.model import SelectionModel
from hsinet.selection.outer_folds import FRCF, FinalFit, FoldResults, run_outer_folds
from hsinet.selection.scans import Scans
from hsinet.selection.support import genetic_support
from hsinet.selection.validation import HeldOutFamilies
from hsinet.training.dispatch import Dispatcher

_TOP_SHARE = 0.2  # the report says how much of the best fifth the spectra found, whatever share is kept
# The least correlation with true genetic values at which spectra are said to help. Below it they explain under about
# 6% of the genetic variance, which a large trial can detect but no breeder can use.
_MIN_USEFUL_ACCURACY = 0.25
# A prediction is extreme from this many robust standard deviations: about 1 in 2,000 normal values.
_EXTREME_SD = 3.5
# An extreme prediction from an ordinary spectrum is an outlier only beyond this multiple of the most extreme lab value.
_BEYOND_LAB_RANGE = 1.5


class _TreePredictions(NamedTuple):
    """The chosen variant of FRCF-MTR, and its predictions (trees, traits). They are NaN for trees without a scan."""

    final: FinalFit  # the base learners, fitted to all assayed families
    stack: Stack  # fitted to all assayed families, with the chosen auxiliary columns
    by_final_fit: np.ndarray
    by_outer_folds: np.ndarray  # each tree's mean over the folds that did not train on its family


@dataclass(frozen=True)
class SpectraStudy:
    """What a trial's spectra contribute: held-out predictions by FRCF-MTR, and the mixed model that includes them."""

    trial: Trial
    has_spectrum: np.ndarray  # (trees,) the rows that had a spectrum in the calibrations, their own or a copy
    folds: FoldResults
    validation: HeldOutFamilies
    models: Sequence[str]  # the names of FRCF-MTR and then of the comparators
    ablation: pd.DataFrame  # ablation.csv: what each auxiliary set adds to the spectra
    # The FRCF-MTR that the ranking uses: ``FRCF`` for spectra alone, or the name of an auxiliary set.
    variant: str
    joint: JointModel
    model: SelectionModel
    is_outlier: np.ndarray  # (trees,) scans that the ranking leaves out; the validation includes them

    @classmethod
    def run(
        cls,
        lab: TrialAnalysis,
        index: Index,
        members: Sequence[Member],
        library: Library,
        auxiliary: Mapping[str, list[int]],
        settings: FrcfSettings,
        dispatcher: Dispatcher,
    ) -> "SpectraStudy":
        """Cross-validate the spectra, fit their predictions together with the lab values, and build the model to save.

        If an outlying scan was in the training data, the ranking and the saved model are fitted again without it. The
        validation always includes it, so that leaving it out cannot improve a score.

        Args:
            lab: The analysis of the lab values.
            index: The selection index of the families.
            members: The outer folds. Their ``train`` masks are over the families.
            auxiliary: By name, sets of positions among the trial's auxiliary columns, to try beside the spectra.
        """
        trial = lab.trial
        scans = Scans.from_trial(trial)

        def prepare(trial: Trial) -> Trial:
            """The trial with its spectra copied within families and centred by block, as the calibration needs.

            A model that learns from family means, and not ``on_trees``, takes the spectra unchanged.
            """
            return scans.trial_for_calibration(trial) if settings.on_trees else trial

        def cross_validate(prepared: Trial) -> tuple[FoldResults, FinalFit]:
            return run_outer_folds(prepared, lab.separate, members, library, auxiliary, settings, dispatcher)

        prepared = prepare(trial)
        folds, final = cross_validate(prepared)
        validation = HeldOutFamilies.from_folds(trial, lab.separate, members, folds, index)
        ablation = _compare_auxiliary_sets(validation, list(auxiliary), members[0].seed)
        # Use the set of auxiliary columns that lowered the error significantly, or else the spectra alone (FRCF).
        variant = next(iter(ablation.inputs[ablation.kept]), FRCF)
        auxiliary_columns = auxiliary.get(variant, [])

        def predict_trees(folds: FoldResults, final: FinalFit) -> _TreePredictions:
            """Predict every scanned tree in two ways: by the final fit, and by the folds that held out its family.

            The model is the ``stack``, which combines several calibrations and any chosen auxiliary columns. A tree
            that no fold held out gets the final fit's centred prediction in both results.
            """
            features = np.hstack([final.features, trial.auxiliary[prepared.scanned][:, auxiliary_columns]])
            stack = final.stack
            if auxiliary_columns:
                [stack] = Stack.fit_folds([features], [final.targets], settings)
            by_final_fit = stack.predict_trees(features, index.mean)
            by_folds = folds.tree_predictions(variant)
            by_folds = np.where(np.isnan(by_folds), by_final_fit - by_final_fit.mean(0), by_folds)
            return _TreePredictions(
                final,
                stack,
                _expand_rows(by_final_fit, prepared.scanned),
                _expand_rows(by_folds, prepared.scanned),
            )

        predictions = predict_trees(folds, final)
        is_outlier = _find_outlying_scans(trial, scans, predictions.by_outer_folds)
        # A scan is left out on all the rows that it was copied to.
        scan_codes = trial.design.family if scans.one_per_family else scans.scan_of_row
        is_left_out = np.isin(scan_codes, scan_codes[is_outlier])
        # An outlier that has lab values was part of the training data, so the calibrations are fitted again.
        if not np.isnan(trial.values[is_left_out]).all():
            # The mean spectrum hardly affects a calibration. Putting it in keeps the rows and the folds unchanged.
            mean_spectrum = trial.spectra[scans.is_counted & ~is_outlier].mean(0)
            spectra = np.where((is_left_out & trial.scanned)[:, None], mean_spectrum, trial.spectra)
            predictions = predict_trees(*cross_validate(prepare(replace(trial, spectra=spectra))))
        predictions.by_outer_folds[is_left_out] = np.nan

        joint = JointModel.fit(trial, scans, trial.records, predictions.by_outer_folds, lab.settings)
        return cls(
            trial=trial,
            has_spectrum=prepared.scanned,
            folds=folds,
            validation=validation,
            models=[name for name in folds.held_out if name not in auxiliary],
            ablation=ablation,
            variant=variant,
            joint=joint,
            model=_build_model(lab, index, joint, predictions, is_left_out, auxiliary_columns),
            is_outlier=is_outlier,
        )

    @cached_property
    def top_fifth_found(self) -> float:
        """The share of the best fifth of the families, by lab values, that spectra alone also put in the best fifth."""
        index = replace(self.validation.index, keep=np.array(_TOP_SHARE))
        return replace(self.validation, index=index).index_scores(self.variant)["overlap"]

    @cached_property
    def index_p_value(self) -> float:
        """The p-value for a positive genetic covariance between the index from lab values and that from spectra."""
        return self.joint.spectra_p_value(self.model.index.coefficients)

    @cached_property
    def accuracy(self) -> float:
        """The expected correlation of spectral predictions with genetic values, averaged over the index's traits."""
        return float(self.genetic_signal().accuracy[self.model.index.weights != 0].mean())

    @property
    def spectra_help(self) -> bool:
        """Whether spectra predict the genetic index significantly (at 5%), and accurately enough to be useful."""
        return bool(self.index_p_value < 0.05 and self.accuracy >= _MIN_USEFUL_ACCURACY)

    def first_repeat_predictions(self) -> list[np.ndarray]:
        """The predictions (trees, traits) of each outer fold of the first repeat. Empty without relatives."""
        return [_expand_rows(fold, self.has_spectrum) for fold in self.folds.first_repeat[self.variant]]

    def add_spectra_columns(self, families: Candidates) -> Candidates:
        """Add to the candidate families the ranking's columns ``selection_frequency`` and ``outside``.

        The first says how often cross-validation chose the family, and the second whether its spectra are unusual.

        ``trees_scanned`` is replaced too, so that a spectrum which was copied to several rows counts once.
        """
        padding = (0, len(families.untested))  # these candidates have no row, and follow the trial's families
        columns = {
            "selection_frequency": self._selection_frequency(families),
            **families.extra_columns,
            "outside": np.pad(self.model.has_unusual_spectra(self.trial), padding),
        }
        columns["trees_scanned"] = np.pad(self.joint.scans.count_per_family, padding)
        return replace(families, extra_columns=columns)

    def genetic_signal(self) -> pd.DataFrame:
        """The table ``genetic_signal.csv``: how each trait relates genetically to its prediction from spectra.

        It has their genetic correlation, the p-value for a positive one, and the accuracy of spectra alone.
        """
        assert self.model.link is not None
        scans = self.joint.scans
        reliability = self.model.link.reliability(scans.design(self.trial))[scans.count_per_family > 0]
        return pd.DataFrame(
            {
                "target": self.trial.traits,
                "genetic_correlation": self.joint.correlations_with_predictions(),
                "p": [
                    self.joint.spectra_p_value(unit_vector) for unit_vector in np.eye(len(self.trial.traits))
                ],
                "accuracy": np.sqrt(reliability.mean(0).clip(0, 1)),
            }
        )

    def cross_block(self) -> pd.DataFrame:
        """The table ``cross_block.csv``: how well one block's spectra predict a family's lab values in other blocks.

        It is empty if each family has only one scan.
        """
        if self.joint.scans.one_per_family:
            return pd.DataFrame()
        return cross_block_accuracy(self.trial, self.folds.block_predictions())

    def _selection_frequency(self, families: Candidates) -> np.ndarray:
        """The share (candidates,) of the validation's repeats in which each family was chosen from its spectra.

        A family that has no prediction from spectra competes with its BLUP in the ranking.
        """
        trial = self.trial
        index = self.model.index
        family_count = len(trial.families)
        held_out = self.folds.held_out[FRCF]
        has_only_spectra = (trial.scans > 0) & ~trial.assays.any(1)
        ranking_blups = families.effects.value.T[:family_count]
        if_not_held_out = np.where(has_only_spectra[:, None], self.folds.mean_over_folds, ranking_blups)
        selectable = np.flatnonzero(families.is_selectable[:family_count])
        scores = np.where(np.isnan(held_out), if_not_held_out, held_out)[:, selectable] @ index.coefficients
        count = index.number_to_keep(len(selectable))
        frequency = np.zeros(len(families.has_data))
        frequency[selectable] = np.mean([top_membership(of_repeat, count) for of_repeat in scores], 0)
        return frequency


def _build_model(
    lab: TrialAnalysis,
    index: Index,
    joint: JointModel,
    predictions: _TreePredictions,
    is_left_out: np.ndarray,
    auxiliary_columns: Sequence[int],
) -> SelectionModel:
    """Assemble the model to save: the final calibrations, and the link from their predictions to genetic effects.

    ``is_left_out`` (trees,) marks the rows with outlying scans, which are no part of the model's training range.
    """
    trial = lab.trial
    scans = joint.scans
    final = predictions.final
    training = scans.is_counted & ~is_left_out & final.targets.is_training[trial.design.family]

    # The mixed model was fitted to the outer folds' mean predictions. The final fit's may vary more, so they are
    # rescaled to the same standard deviation.
    final_sd = predictions.by_final_fit[training].std(0)
    scale = predictions.by_outer_folds[training].std(0) / np.where(final_sd > 0, final_sd, np.inf)
    design = scans.design(trial)[training[scans.is_counted]]
    link = joint.genetic_link(predictions.by_final_fit[training] * scale, design)
    # The slopes are reduced for a trait whose genetic variance comes from the prior rather than from the data.
    link = replace(
        link, rotation=scale[:, None] * link.rotation, slopes=link.slopes * genetic_support(lab, joint)
    )

    block_columns = trial.factors.named["site"] + trial.factors.named["block"]
    all_bands = np.arange(len(trial.bands))
    return SelectionModel(
        targets=trial.traits,
        columns=(trial.factors.group, ":".join(block_columns) or None),
        auxiliary=[trial.auxiliary_names[column] for column in auxiliary_columns],
        input_check=InputCheck.fit(
            trial.bands, all_bands, trial.spectra[training], trial.design.family[training]
        ),
        library=final.library,
        stack=predictions.stack,
        index=replace(index, variance=joint.genetic_variance),
        link=link,
    )


def _expand_rows(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """An array with the rows of ``values`` where ``mask`` (rows,) is true, and NaN in the other rows."""
    expanded = np.full((len(mask), values.shape[1]), np.nan)
    expanded[mask] = values
    return expanded


def _find_outlying_scans(trial: Trial, scans: Scans, predicted: np.ndarray) -> np.ndarray:
    """A mask (trees,) of scans with an extreme prediction that neither the lab nor the family's other scans confirm.

    One such prediction would inflate the residual variance, and so lower the weight of all spectra. To be an outlier,
    it must also come from an unusual spectrum, or lie far beyond every lab value. ``predicted`` is (trees, traits).
    """
    family = trial.design.family
    predicted = np.where(scans.is_counted[:, None], predicted, np.nan)
    departures = predicted - np.nanmedian(predicted, 0)
    distances = np.abs(departures)
    robust_sd = np.nanquantile(distances, 0.8, axis=0) / 1.28  # 80% of normal values lie within 1.28 SD

    # The tree's lab value confirms a prediction if it departs over half as far in the same direction. The mean
    # prediction of its family's other scans does if it departs over a quarter as far.
    lab_departures = trial.values - np.nanmedian(trial.values, 0)
    lab_confirms = lab_departures * departures > departures**2 / 2
    family_totals = pd.DataFrame(departures).groupby(family).transform("sum").to_numpy()
    sibling_departures = (family_totals - departures) / np.maximum(
        scans.count_per_family[family, None] - 1, 1
    )
    siblings_confirm = sibling_departures * departures > departures**2 / 4
    is_suspect = (distances > _EXTREME_SD * robust_sd) & ~lab_confirms & ~siblings_confirm
    if not is_suspect.any():
        return np.zeros(len(family), bool)

    # Row 2 of the spectral distances is the larger of T² and Q, as a multiple of its limit.
    spectral_distance = held_out_distances(trial.spectra[scans.is_counted], family[scans.is_counted])[2]
    has_unusual_spectrum = np.zeros(len(family), bool)
    has_unusual_spectrum[scans.is_counted] = spectral_distance > 1
    is_beyond_lab = distances > _BEYOND_LAB_RANGE * np.nanmax(np.abs(lab_departures), 0)
    return np.asarray((is_suspect & (has_unusual_spectrum[:, None] | is_beyond_lab)).any(1))


def _compare_auxiliary_sets(validation: HeldOutFamilies, sets: Sequence[str], seed: int) -> pd.DataFrame:
    """The table ``ablation.csv``: how much each set of ``--auxiliary`` columns lowers the held-out error.

    Each set is added to the spectra, and compared with the model of spectra alone (``FRCF``). ``nse`` is the normalised
    squared error, and ``relative`` the share by which it falls.

    A set qualifies if it lowers the error with an adjusted p under 0.05, and clearly beats the training mean. The one
    with the least error among those is marked as ``kept``.
    """
    comparisons = [validation.comparison(name, FRCF, seed) for name in sets]
    table = pd.DataFrame(comparisons, columns=["nse", "relative", "p"], dtype=float)
    table.insert(0, "inputs", sets)
    table["p_adjusted"] = benjamini_hochberg(table.pop("p").to_numpy())
    beats_mean = np.array([validation.beats_training_mean(name) for name in sets], bool)
    qualified_errors = table.nse[(table.relative > 0) & (table.p_adjusted < 0.05) & beats_mean]
    best_row = qualified_errors.idxmin() if len(qualified_errors) else -1
    return table.assign(kept=table.index == best_row)
