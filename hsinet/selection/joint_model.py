"""The mixed model that ranks a trial with spectra: a multi-trait BLUP of lab traits and their spectral predictions.

Each lab trait y has a prediction ŷ from spectra, made by a calibration that did not see that family. The model treats
ŷ as a secondary trait, with unstructured covariances in every random term of the trial's design::

    (y, ŷ) = fixed effects + genetic effects + other random effects + residuals
    var(genetic effects) = K ⊗ G    K among the families or their relatives, G among the traits and predictions
    var(residuals) = I ⊗ R          only values from the same plot or tree share a residual

Families are ranked by their BLUPs of y. A spectrum and a lab value from one plot share that plot's environment, and
R takes up this agreement. So ŷ informs a family without lab values only through the genetic covariance in G, which is
estimated from other plots of the same family, or from its relatives.

:meth:`SimultaneousFit.fit` takes four steps:

1. Drop the predictions that are nearly linear combinations of the others, since G and R would be singular.
2. Estimate the covariances by REML with a weak prior (``breeding/joint.py``).
3. Change the covariances where the data cannot decide them. ``assumptions.py`` lists each change and its reason.
4. Solve the mixed-model equations again at the changed covariances. This solution ranks the families.

The test of whether spectra help, and ``covariances.csv``, use the estimates of step 2. Where the equations are too
many, each trait is fitted with its own prediction only; where they are still too many, :class:`StepwiseFit` is used.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import eigh

from hsinet.breeding.analysis import AnalysisSettings, TrialAnalysis
from hsinet.breeding.elimination import TooLarge
from hsinet.breeding.family_model import Design, Estimates
from hsinet.breeding.joint import USUAL_SHRINKAGE, JointFit
from hsinet.breeding.mixed_model import MixedModel, SeparateFit, TrialFit
from hsinet.breeding.trial import Trial
from hsinet.selection import assumptions
from hsinet.selection.family_scale import Calibration, estimate_block_effects
from hsinet.selection.model import GeneticLink
from hsinet.selection.scans import Scans

# A prediction enters the model if the predictions before it leave more than this share of its variance unexplained.
# With less, it adds almost no information, and makes the covariance matrices nearly singular.
_MIN_UNEXPLAINED_SHARE = 0.02
# The z statistic from which a genetic covariance counts in full: one-sided at 5%, like the verdict on spectra.
_SIGNIFICANT_Z = 1.645
_MIN_REQUIRED_Z = 1e-3  # keeps a division defined for a trait without genetic variance
_MIN_VARIANCE_SHARE = 1e-6  # a smaller share of a variance is rounding error

# Picks from a fit the effects that are ranked: those of families, of parents or of individuals.
EffectsGetter = Callable[[TrialFit], Estimates]


class CovarianceEstimate(NamedTuple):
    """An estimated genetic covariance, and its standard error."""

    covariance: float
    standard_error: float


class LevelCovariances(NamedTuple):
    """A fit's covariance matrices, summed into three levels: between families, between plots and between trees."""

    families: np.ndarray  # (lab traits + predictions, lab traits + predictions) the genetic covariances
    plots: np.ndarray  # (predictions, predictions) family×block and family×site
    trees: np.ndarray  # (predictions, predictions) within a plot


@dataclass(frozen=True)
class SimultaneousFit:
    """One multi-trait fit of some lab traits and their spectral predictions. The lab traits come first in it."""

    estimated_fit: JointFit  # at the covariances that REML estimated
    ranking_fit: JointFit  # at those covariances after the assumptions; the same object if none applied
    lab_traits: np.ndarray  # the positions of this fit's lab traits among the trial's traits
    predicted_traits: np.ndarray  # the positions of the traits whose predictions are in this fit
    # (predictions in the fit, lab traits) each lab trait's prediction, as a linear combination of those in the fit
    prediction_weights: np.ndarray

    @classmethod
    def fit(
        cls,
        trial: Trial,
        values: np.ndarray,
        predicted: np.ndarray,
        is_per_family: bool,
        traits: np.ndarray,
        settings: AnalysisSettings,
    ) -> "SimultaneousFit":
        """Fit lab traits and their predictions from spectra in one multi-trait mixed model, and solve for BLUPs.

        REML estimates the covariances. Where the data cannot decide them, they are then changed by the rules in
        ``assumptions``, and the equations are solved again. The result holds both fits.

        Args:
            values: (records, all traits) lab values, NaN where missing.
            predicted: Predictions from spectra: (families, all traits) if ``is_per_family``, else like ``values``.
            traits: The positions of the traits to fit.

        Raises:
            TooLarge: If the mixed-model equations are too many.
        """
        independent, prediction_weights = _independent_columns(predicted[:, traits])
        predicted_traits = traits[independent]
        if is_per_family:
            record_values = values[:, traits]
            family_values = predicted[:, predicted_traits]
        else:
            record_values = np.hstack([values[:, traits], predicted[:, predicted_traits]])
            family_values = None
        estimated_fit = trial.fit_jointly(
            record_values, family_values, resolve_auto_shrinkage(settings).shrinkage
        )
        unadjusted = cls(estimated_fit, estimated_fit, traits, predicted_traits, prediction_weights)

        model = estimated_fit.model
        lab_count = len(traits)
        has_one_row_per_line = bool(model.assumed_share)  # and no relatives, so G and R are confounded
        covariances = estimated_fit.all_covariances
        if independent and not has_one_row_per_line:
            weight = unadjusted.weight_of_evidence()
            covariances = assumptions.shrink_spectral_covariances(covariances, model, lab_count, weight)
        covariances = assumptions.enforce_positive_correlations(covariances, independent, lab_count)
        if model.assumed_share:  # one row for each line, and no relatives
            covariances = assumptions.split_by_assumed_shares(covariances, lab_count, model.assumed_share)
        elif not estimated_fit.separate[:lab_count].merit.value.any():
            # Fitted alone, no lab trait has any genetic variance.
            covariances = assumptions.remove_genetic_terms(covariances, model)
        elif model.group_is == "genotype" and trial.assays.max() == 1 and independent and not is_per_family:
            # There is one row for each line, with relatives.
            trial, covariances = assumptions.add_genetics_missed_by_markers(trial, covariances, lab_count)

        if covariances is estimated_fit.all_covariances:
            return unadjusted
        ranking_fit = trial.fit_jointly(record_values, family_values, given=covariances)
        return replace(unadjusted, ranking_fit=ranking_fit)

    @property
    def lab_fit(self) -> JointFit:
        """The fit that ranks the candidates, restricted to the lab traits (without their predictions from spectra)."""
        return self.ranking_fit[: len(self.lab_traits)]

    @property
    def mean(self) -> np.ndarray:
        """The fitted means (lab traits,), from which the effects are departures."""
        return self.lab_fit.mean

    def estimates(self, get_effects: EffectsGetter) -> Estimates:
        """The candidates' BLUPs (lab traits, candidates) in the ranking fit, with their prediction errors."""
        effects = get_effects(self.lab_fit)
        if self.ranking_fit.model.assumed_share:  # the genetic variance was assumed, which adds error
            return assumptions.add_error_of_assumed_shares(effects)
        return effects

    def weight_of_evidence(self) -> float:
        """How clearly any lab trait has a positive genetic covariance with its prediction, from 0 to 1.

        A trait's weight is ``(z / required z)²``, at most 1, where z is the covariance over its standard error. The
        required z is that of a test at 5%. If the trait's own genetic variance has a smaller z, only that is required,
        since a covariance with the trait cannot be expected to be clearer. The largest weight is returned.
        """
        lab_fit = self.estimated_fit[: len(self.lab_traits)]
        weights = [0.0]
        for unit_vector in np.eye(len(self.lab_traits)):
            covariance, covariance_error = self.covariance_with_prediction(unit_vector)
            variance, variance_error = lab_fit.genetic_test(unit_vector, unit_vector)
            if covariance > 0 and covariance_error > 0:
                required_z = np.clip(variance / max(variance_error, 1e-300), _MIN_REQUIRED_Z, _SIGNIFICANT_Z)
                weights.append(min(covariance / covariance_error / required_z, 1) ** 2)
        return max(weights)

    def covariance_with_prediction(self, weights: np.ndarray) -> CovarianceEstimate:
        """The genetic covariance between an index of the lab traits and the same index of their predictions.

        ``weights`` (lab traits,) define the index. The estimate is that of the likelihood alone, since a test must not
        take the prior for evidence. It is 0 ± 0 if the index has no genetic variance.
        """
        if not len(self.predicted_traits) or not weights @ self.lab_fit.genetic_covariance @ weights:
            return CovarianceEstimate(0.0, 0.0)
        lab_index = np.r_[weights, np.zeros(len(self.predicted_traits))]
        predicted_index = np.r_[np.zeros(len(weights)), self.prediction_weights @ weights]
        return CovarianceEstimate(*self.estimated_fit.genetic_test(lab_index, predicted_index))

    def level_covariances(self, one_scan_per_family: bool) -> LevelCovariances:
        """The covariances between families, between plots and between trees, in the fit that ranks the candidates.

        Those of plots and trees cover only the predictions from spectra. With ``one_scan_per_family`` they cannot be
        separated, and are added to those between families.
        """
        fit = self.ranking_fit
        spectral_by_term = fit[len(self.lab_traits) :].covariances
        return _sum_by_level(fit.model, fit.genetic_covariance, spectral_by_term, one_scan_per_family)


@dataclass(frozen=True)
class StepwiseFit:
    """An approximation to the bivariate fit of one trait and its prediction, for trials that are too large for it.

    It needs only single-trait fits, and has the same methods as :class:`SimultaneousFit`:

    1. The prediction is fitted alone, which splits it into a genetic part (its BLUP) and the rest.
    2. The trait is regressed on both parts by generalised least squares.
    3. What the regression leaves of the trait is fitted alone.

    A candidate's value is then ``slope × its BLUP of the prediction + its BLUP of the remainder``.
    """

    prediction_fit: SeparateFit  # step 1
    remainder_fit: SeparateFit  # step 3
    slope: float  # of the trait on the genetic part of the prediction; never negative
    slope_error: float  # its standard error
    lab_traits: np.ndarray  # (1,) the trait's position among the trial's traits

    @classmethod
    def fit(cls, trial: Trial, values: np.ndarray, predicted: np.ndarray, trait: np.ndarray) -> "StepwiseFit":
        """Approximate the bivariate fit of one lab trait and its prediction from spectra by single-trait fits.

        The prediction is split into its families' BLUPs and the rest. The trait is regressed on both parts, and what
        remains of it is fitted alone. ``trait`` (1,) picks the column of ``values`` and ``predicted``, both (records,
        all traits).
        """
        y = values[:, trait]
        lab_fit = trial.fit(y)
        prediction_fit = trial.fit(predicted[:, trait])
        genetic_part = prediction_fit.merit.value.T[trial.design.family]
        other_part = np.nan_to_num(prediction_fit.adjusted_values() - prediction_fit.mean - genetic_part)
        covariates = np.nan_to_num(trial.model.pad_records(np.hstack([genetic_part, other_part])))

        # The slopes are (XᵀPX)⁻¹XᵀPy, where P is the REML projection of the trait's model. Fitting a column of X at
        # the trait's variance ratios leaves the residuals σ²e·PX, so P need not be formed.
        where_assayed = np.where(np.isnan(y), np.nan, covariates)
        projected = np.nan_to_num(trial.fit(where_assayed, like=lab_fit[np.zeros(2, int)]).residuals())
        inverse = np.linalg.pinv(projected.T @ covariates)
        slopes = inverse @ projected.T @ np.nan_to_num(y)
        slopes[0] = slopes[0].clip(0)  # a higher prediction must never lower the trait's estimate
        slope_error = np.sqrt(lab_fit.residual[0] * max(inverse[0, 0], 0))

        remainder_fit = trial.fit(y - covariates @ slopes)
        return cls(prediction_fit, remainder_fit, float(slopes[0, 0]), float(slope_error), trait)

    @property
    def predicted_traits(self) -> np.ndarray:
        """The position (1,) of the trait whose prediction from spectra is in this fit: the lab trait itself."""
        return self.lab_traits

    @property
    def prediction_weights(self) -> np.ndarray:
        """The weight (1, 1) of the fitted prediction in the trait's prediction. It is 1, as the two are the same."""
        return np.ones((1, 1))

    @property
    def mean(self) -> np.ndarray:
        """The trait's fitted mean (1,), from which the effects are departures."""
        return self.remainder_fit.mean

    def estimates(self, get_effects: EffectsGetter) -> Estimates:
        """The candidates' genetic values (1, candidates) for the trait, with errors that include that of the slope.

        A value is ``slope`` times the BLUP of the prediction from spectra, plus the BLUP of what that leaves of the
        trait.
        """
        spectral = get_effects(self.prediction_fit)
        remainder = get_effects(self.remainder_fit)
        return Estimates(
            remainder.value + self.slope * spectral.value,
            remainder.pev + self.slope**2 * spectral.pev + (self.slope_error * spectral.value) ** 2,
            remainder.variance + self.slope**2 * spectral.variance,
        )

    def covariance_with_prediction(self, weights: np.ndarray) -> CovarianceEstimate:
        """The genetic covariance of the trait with its prediction from spectra, and its standard error.

        It is the trait's ``slope`` on the prediction's genetic value, times that value's variance. Both are first
        multiplied by the trait's index weight, which is the one number in ``weights``.
        """
        scale = weights[0] ** 2 * self.prediction_fit.merit.variance.mean()
        return CovarianceEstimate(scale * self.slope, scale * self.slope_error)

    def level_covariances(self, one_scan_per_family: bool) -> LevelCovariances:
        """The covariances of the trait and its prediction from spectra, at the levels of family, plot and tree.

        They follow from the trait's regression (``slope``) on the genetic part of the prediction. Those of plots and
        trees cover only the prediction. With ``one_scan_per_family``, the levels cannot be separated for the
        prediction, so their sum is given at the level of family.
        """
        prediction_variance = self.prediction_fit.merit.variance.mean()
        covariance = self.slope * prediction_variance
        trait_variance = self.remainder_fit.merit.variance.mean() + self.slope * covariance
        genetic = np.array([[trait_variance, covariance], [covariance, prediction_variance]])
        spectral_by_term = self.prediction_fit.variances.T[:, None]
        return _sum_by_level(self.prediction_fit.model, genetic, spectral_by_term, one_scan_per_family)


@dataclass(frozen=True)
class JointModel:
    """The mixed model that ranks a trial with spectra, for all its traits.

    ``fits`` is one fit of all traits and predictions. With ``traits=separate``, or if that fit is too large, it is one
    fit for each trait and its own prediction.
    """

    fits: Sequence[SimultaneousFit | StepwiseFit]
    scans: Scans
    settings: AnalysisSettings

    @classmethod
    def fit(
        cls, trial: Trial, scans: Scans, values: np.ndarray, predicted: np.ndarray, settings: AnalysisSettings
    ) -> "JointModel":
        """Fit a trial's lab values together with their predictions from spectra.

        With ``traits=joint``, all traits share one fit. Otherwise, or if that is too large, each trait is fitted with
        its own prediction. If even that is too large, the approximation ``StepwiseFit`` is used.

        Args:
            values: (records, traits) lab values, NaN where missing.
            predicted: (trees, traits), NaN where missing. A tree's prediction must come from a calibration that did
                not see its family. Otherwise the genetic covariance is overestimated.
        """
        predicted, is_per_family = scans.assign_predictions(trial, predicted, values[: len(predicted)])
        if not is_per_family:
            predicted = trial.model.pad_records(predicted)
        all_traits = np.arange(len(trial.traits))
        if settings.traits == "joint":
            with suppress(TooLarge):
                fit_of_all = SimultaneousFit.fit(
                    trial, values, predicted, is_per_family, all_traits, settings
                )
                return cls([fit_of_all], scans, settings)

        predicted_by_record = predicted
        if is_per_family:
            predicted_by_record = np.where(scans.is_counted[:, None], predicted[trial.design.family], np.nan)
        fits: list[SimultaneousFit | StepwiseFit] = []
        for trait in all_traits[:, None]:
            try:
                fits.append(SimultaneousFit.fit(trial, values, predicted, is_per_family, trait, settings))
            except TooLarge:
                fits.append(StepwiseFit.fit(trial, values, predicted_by_record, trait))
        return cls(fits, scans, settings)

    @property
    def is_stepwise(self) -> bool:
        """Whether any trait was fitted by the approximation for large trials, :class:`StepwiseFit`."""
        return any(isinstance(fit, StepwiseFit) for fit in self.fits)

    @property
    def mean(self) -> np.ndarray:
        """The fitted means (traits,) of the lab traits, from which the effects are departures."""
        return np.concatenate([fit.mean for fit in self.fits])

    @property
    def genetic_variance(self) -> np.ndarray:
        """The variances (traits,) between families of the lab traits, as the ranking uses them."""
        variances = []
        for fit in self.fits:
            genetic = fit.level_covariances(one_scan_per_family=False).families
            variances.append(np.diag(genetic)[: len(fit.lab_traits)])
        return np.concatenate(variances)

    def estimates(self, get_effects: EffectsGetter) -> Estimates:
        """The candidates' BLUPs (traits, candidates) of all lab traits, with their prediction errors.

        ``get_effects`` picks the candidates' effects from a fit, as ``lambda fit: fit.parents`` does.
        """
        by_fit = [fit.estimates(get_effects) for fit in self.fits]
        if len(by_fit) == 1:
            return by_fit[0]
        # Separate fits give no error covariances between traits. So the error from estimating their covariances goes
        # into the PEV here, counted twice as in ``Index.standard_errors``.
        pev = [
            each.pev if each.estimation_error is None else each.pev + 2 * each.estimation_error[:, 0, 0]
            for each in by_fit
        ]
        values = np.vstack([each.value for each in by_fit])
        variances = np.vstack([each.variance for each in by_fit])
        return Estimates(values, np.vstack(pev), variances)

    def spectra_p_value(self, weights: np.ndarray) -> float:
        """The one-sided p-value for a positive genetic covariance of an index with its prediction from spectra.

        ``weights`` (traits,) define the index. It is a Wald test. The errors of separate fits may be correlated, so
        their standard errors are added, which is conservative.
        """
        by_fit = [fit.covariance_with_prediction(weights[fit.lab_traits]) for fit in self.fits]
        covariance, standard_error = np.sum(by_fit, 0)
        return NormalDist().cdf(-covariance / standard_error) if standard_error > 0 else 1.0

    def covariance_table(self, lab: TrialAnalysis) -> pd.DataFrame:
        """The table ``covariances.csv``: the REML estimates, before they are adjusted for the ranking.

        A trait's prediction from spectra is labelled ``TRAIT (spectra)``.

        A stepwise fit estimates no such covariances, so then the table has those of the ``lab`` traits alone.
        """
        names = np.array(lab.trial.traits, dtype=object)
        tables = []
        for fit in self.fits:
            if isinstance(fit, StepwiseFit):
                return lab.covariances
            labels = [*names[fit.lab_traits], *names[fit.predicted_traits] + " (spectra)"]
            analysis = replace(lab, trial=replace(lab.trial, traits=labels), effects=fit.estimated_fit)
            tables.append(analysis.covariances)
        return pd.concat(tables, ignore_index=True)

    def correlations_with_predictions(self) -> np.ndarray:
        """Each trait's genetic correlation (traits,) with its own prediction; NaN if either has no genetic variance."""
        correlations = []
        for fit in self.fits:
            count = len(fit.lab_traits)
            genetic = fit.level_covariances(self.scans.one_per_family).families
            weights = fit.prediction_weights
            covariance = np.diag(genetic[:count, count:] @ weights)
            trait_variance = np.diag(genetic)[:count]
            prediction_variance = np.diag(weights.T @ genetic[count:, count:] @ weights)
            product = trait_variance * prediction_variance
            correlations.append(covariance / np.sqrt(np.where(product > 0, product, np.nan)))
        return np.asarray(np.concatenate(correlations).clip(-1, 1))

    def genetic_link(self, predicted: np.ndarray, design: Design) -> GeneticLink:
        """The part of this model that is saved, to turn new families' spectral predictions into genetic effects.

        It uses the canonical transformation: the predictions are rotated into variates that are uncorrelated both
        between and within families, so that a multi-trait BLUP becomes one single-trait BLUP for each variate.

        Args:
            predicted: (trees, traits) the training trees' predictions. Their level is the zero of the new effects.
            design: The families and blocks of these trees.
        """
        trait_count = predicted.shape[1]
        rotation, slopes, explained = np.zeros((3, trait_count, trait_count))
        ratios = np.zeros((trait_count, 2))
        for fit in self.fits:
            # A fit has one variate for each of its predictions, stored at that prediction's position.
            variates = fit.predicted_traits
            if not len(variates):
                continue
            genetic, plots, trees = fit.level_covariances(self.scans.one_per_family)
            lab = slice(0, len(fit.lab_traits))
            spectral = slice(len(fit.lab_traits), None)

            # Each variate has a total variance of 1, so its eigenvalue is the share that lies between families.
            family_share, axes = eigh(
                genetic[spectral, spectral], genetic[spectral, spectral] + plots + trees
            )
            family_share = np.where(family_share > _MIN_VARIANCE_SHARE, family_share, 0)
            plot_share = np.diag(axes.T @ plots @ axes)
            tree_share = np.maximum(1 - family_share - plot_share, _MIN_VARIANCE_SHARE)
            rotation[np.ix_(variates, variates)] = axes
            ratios[variates] = np.column_stack([family_share, plot_share]) / tree_share[:, None]

            # The genetic regression of each lab trait on each variate, and the share of variance that it explains.
            covariance = axes.T @ genetic[spectral, lab]
            slope = covariance / np.where(family_share > 0, family_share, np.inf)[:, None]
            trait_variance = np.diag(genetic)[lab]
            cells = np.ix_(variates, fit.lab_traits)
            slopes[cells] = slope
            explained[cells] = slope * covariance / np.where(trait_variance > 0, trait_variance, np.inf)

        blup_of_variates = Calibration(
            slope=np.ones(trait_count),
            intercept=np.zeros(trait_count),
            ratios=ratios,
            share=np.ones(trait_count),
            block_effects=estimate_block_effects(predicted @ rotation, design, ratios),
        )
        return GeneticLink(rotation, blup_of_variates, slopes, explained)


def resolve_auto_shrinkage(settings: AnalysisSettings) -> AnalysisSettings:
    """The settings with ``shrinkage=auto`` replaced by the usual weight of the prior on the covariances.

    ``blup`` drops the prior when families are many. ``select`` keeps it, since a trait with few values gains from it.
    """
    return replace(settings, shrinkage=USUAL_SHRINKAGE) if settings.shrinkage == "auto" else settings


def _sum_by_level(
    model: MixedModel, genetic: np.ndarray, spectral_by_term: np.ndarray, one_scan_per_family: bool
) -> LevelCovariances:
    """Sum the covariances of a model's random terms into those between families, between plots and between trees.

    Args:
        genetic: The covariances between families, of the lab traits and then their predictions.
        spectral_by_term: (terms, predictions, predictions), with the genetic term first and the residual last.
        one_scan_per_family: If true, the three levels are confounded for the predictions. Their sum is then given as
            the covariance between families, and the other two are 0.
    """
    roles = np.array([*(term.role for term in model.random), "residual"])
    plots = spectral_by_term[np.isin(roles, ("plots", "site"))].sum(0)
    trees = spectral_by_term[np.isin(roles, ("subject", "residual"))].sum(0)
    # In an individual-tree model, part of the additive variance lies within families.
    share_within_families = max(0, 1 - model.group_variances.mean())
    trees += share_within_families * spectral_by_term[0]
    families = genetic.copy()
    if not one_scan_per_family:
        return LevelCovariances(families, plots, trees)
    spectral = slice(len(genetic) - len(plots), None)
    families[spectral, spectral] += plots + trees
    return LevelCovariances(families, np.zeros_like(plots), np.zeros_like(trees))


def _independent_columns(columns: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Find the columns of (rows, columns) that are not nearly linear combinations of the columns before them.

    A reduced-rank regression predicts several traits from fewer directions, so its predictions can be collinear.

    Returns:
        The positions of the independent columns, and the coefficients (independent, columns) of every column's
        regression on them. Rows with a NaN are ignored.
    """
    complete = columns[~np.isnan(columns).any(1)]
    centred = complete - complete.mean(0)
    independent: list[int] = []
    for position, column in enumerate(centred.T):
        earlier = centred[:, independent]
        residual = column - earlier @ np.linalg.lstsq(earlier, column)[0]
        if residual @ residual > _MIN_UNEXPLAINED_SHARE * (column @ column) > 0:
            independent.append(position)
    return independent, np.linalg.lstsq(centred[:, independent], centred)[0]
