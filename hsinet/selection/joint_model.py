"""The mixed model that ranks a trial with spectra: its lab traits, and their predictions as further traits.

A spectrum and an assay of one plot share that plot's environment, so their agreement proves nothing about the
family. The model gives them a residual covariance, and ranks by the genetic one, which only other plots of a family,
or its relatives, can show.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import pandas as pd
from scipy.linalg import eigh

from hsinet.breeding.analysis import AnalysisSettings, TrialAnalysis
from hsinet.breeding.elimination import TooLarge
from hsinet.breeding.family_model import Design, Estimates
from hsinet.breeding.joint import USUAL_SHRINKAGE, Covariances, JointFit
from hsinet.breeding.mixed_model import GROUP_ROLES, MixedModel, SeparateFit, TrialFit
from hsinet.breeding.model_terms import with_specific_term
from hsinet.breeding.trial import Trial
from hsinet.selection.family_scale import Calibration, block_effects
from hsinet.selection.model import GeneticLink
from hsinet.selection.scans import Scans

_LEAST_SHARE = 1e-6  # of a variance; less is rounding
_LEAST_CORRELATION = 0.05  # genetic, of a trait with its own prediction
_MISSED_BY_MARKERS = 0.5  # the genetic covariance that markers miss, over that which they see
_MOST_CORRECTION = 0.7  # standard errors
_LEAST_NEWS = 0.02  # the share of a prediction's variance that those before it must leave unexplained
_CLEAR_EVIDENCE = 1.645  # standard errors; as for the verdict on spectra, one-sided at 5%
LEAST_SUPPORT = 1e-3  # keeps the order of a trait's values as a best guess, and next to nothing of their size

# With one row a line, nothing tells genetics from the plot. This share of what spectra predict is taken as genetic.
GENETIC_SHARE_OF_PREDICTED = 0.85
ERROR_OF_ASSUMED_SHARES = 0.3  # over the shares themselves


@dataclass(frozen=True)
class Part:
    """One fit, of some lab traits and then some predictions."""

    estimated: JointFit
    fit: JointFit  # the same, or solved again with what is assumed of covariances that the data leave open
    traits: np.ndarray  # places among the trial's traits
    predictions: np.ndarray  # the same, for the traits whose predictions follow
    stand_ins: np.ndarray  # (predictions, traits) each trait's prediction, as a weighted sum of those fitted

    @classmethod
    def of(
        cls,
        trial: Trial,
        values: np.ndarray,
        predicted: np.ndarray,
        per_family: bool,
        traits: np.ndarray,
        settings: AnalysisSettings,
    ) -> "Part":
        """Of these ``traits``. The ``predicted`` have a row for each record, or else one ``per_family``."""
        kept, stand_ins = _distinct_columns(predicted[:, traits])
        of_records = values[:, traits]
        of_families = predicted[:, traits[kept]] if per_family else None
        if not per_family:
            of_records = np.hstack([of_records, predicted[:, traits[kept]]])
        estimated = trial.fit_jointly(of_records, of_families, with_prior(settings).shrinkage)

        part = cls(estimated, estimated, traits, traits[kept], stand_ins)

        model, count = estimated.model, len(traits)
        assumed = estimated.found
        if kept and not model.assumed_share:
            assumed = _with_spectra_weighted(assumed, model, count, part.weight_of_evidence())
        assumed = _never_reversed(assumed, kept, count)
        if model.assumed_share:
            assumed = _with_assumed_shares(assumed, count, model.assumed_share)
        elif not estimated.separate[:count].merit.value.any():
            assumed = _without_genetics(assumed, model)
        elif model.group_is == "genotype" and trial.assays.max() == 1 and kept and not per_family:
            trial, assumed = _with_missed_genetics(trial, assumed, count)
        if assumed is estimated.found:
            return part
        return replace(part, fit=trial.fit_jointly(of_records, of_families, given=assumed))

    @property
    def lab(self) -> JointFit:
        return self.fit[: len(self.traits)]

    @property
    def mean(self) -> np.ndarray:
        return self.lab.mean

    def estimates(self, effects_of: Callable[[TrialFit], Estimates]) -> Estimates:
        effects = effects_of(self.lab)
        return _with_doubt_of_shares(effects) if self.fit.model.assumed_share else effects

    def weight_of_evidence(self) -> float:
        """From 0 to 1: how clearly any trait has a genetic covariance with its prediction.

        That cannot be clearer than the trait's own genetic variance, so no more is asked of it.
        """
        weights = [0.0]
        for trait in np.eye(len(self.traits)):
            covariance, error = self.genetic_test(trait)
            variance, error_of_variance = _genetic_test(self.estimated[: len(trait)], trait, trait)
            if covariance > 0 and error > 0:
                needed = np.clip(variance / max(error_of_variance, 1e-300), 1e-3, _CLEAR_EVIDENCE)
                weights.append(min(covariance / error / needed, 1) ** 2)
        return max(weights)

    def genetic_test(self, weights: np.ndarray) -> tuple[float, float]:
        """The genetic covariance of a weighted sum of the traits with that of their predictions, and its error."""
        if not len(self.predictions) or not weights @ self.lab.genetic_covariance @ weights:
            return 0.0, 0.0
        of_traits = np.r_[weights, np.zeros(len(self.predictions))]
        of_predictions = np.r_[np.zeros(len(weights)), self.stand_ins @ weights]
        return _genetic_test(self.estimated, of_traits, of_predictions)

    def covariances(self, one_scan_a_family: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        by_term = self.fit[len(self.traits) :].covariances
        return _by_level(self.fit.model, self.fit.genetic_covariance, by_term, one_scan_a_family)


@dataclass(frozen=True)
class StepwisePart:
    """One trait and its prediction, where the two have too many equations to be fitted together.

    The prediction is fitted alone, which splits it into a genetic part and the rest. The trait is regressed on those
    two by generalised least squares. Then what they leave of it is fitted alone.
    """

    spectral: SeparateFit  # of the prediction
    remainder: SeparateFit
    slope: float  # of the trait's genetic value on the prediction's
    error: float  # of the slope
    traits: np.ndarray  # (1,) its place among the trial's traits

    @classmethod
    def of(cls, trial: Trial, values: np.ndarray, predicted: np.ndarray, trait: np.ndarray) -> "StepwisePart":
        """``values`` and ``predicted`` are (records, traits)."""
        y = values[:, trait]
        lab = trial.fit(y)
        spectral = trial.fit(predicted[:, trait])
        genetic = spectral.merit.value.T[trial.design.family]
        rest = np.nan_to_num(spectral.adjusted() - spectral.mean - genetic)
        covariates = np.nan_to_num(trial.model.padded(np.hstack([genetic, rest])))

        # Under the trait's variances, a column's residuals are proportional to its weights in that regression.
        masked = np.where(np.isnan(y), np.nan, covariates)
        weights = np.nan_to_num(trial.fit(masked, like=lab[np.zeros(2, int)]).residuals())
        inverse = np.linalg.pinv(weights.T @ covariates)
        slopes = inverse @ weights.T @ np.nan_to_num(y)
        slopes[0] = slopes[0].clip(0)
        error = np.sqrt(lab.residual[0] * max(inverse[0, 0], 0))
        return cls(spectral, trial.fit(y - covariates @ slopes), float(slopes[0, 0]), float(error), trait)

    @property
    def predictions(self) -> np.ndarray:
        return self.traits

    @property
    def stand_ins(self) -> np.ndarray:
        return np.ones((1, 1))

    @property
    def mean(self) -> np.ndarray:
        return self.remainder.mean

    def estimates(self, effects_of: Callable[[TrialFit], Estimates]) -> Estimates:
        spectral = effects_of(self.spectral)
        remainder = effects_of(self.remainder)
        return Estimates(
            remainder.value + self.slope * spectral.value,
            remainder.pev + self.slope**2 * spectral.pev + (self.error * spectral.value) ** 2,
            remainder.variance + self.slope**2 * spectral.variance,
        )

    def genetic_test(self, weights: np.ndarray) -> tuple[float, float]:
        scale = weights[0] ** 2 * self.spectral.merit.variance.mean()
        return scale * self.slope, scale * self.error

    def covariances(self, one_scan_a_family: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        of_prediction = self.spectral.merit.variance.mean()
        covariance = self.slope * of_prediction
        of_trait = self.remainder.merit.variance.mean() + self.slope * covariance
        genetic = np.array([[of_trait, covariance], [covariance, of_prediction]])
        return _by_level(self.spectral.model, genetic, self.spectral.variances.T[:, None], one_scan_a_family)


@dataclass(frozen=True)
class JointModel:
    """One fit of all traits and predictions; with ``traits=separate``, one of each trait and its own prediction."""

    parts: Sequence[Part | StepwisePart]
    scans: Scans
    settings: AnalysisSettings

    @classmethod
    def of(
        cls, trial: Trial, scans: Scans, values: np.ndarray, predicted: np.ndarray, settings: AnalysisSettings
    ) -> "JointModel":
        """Fit the lab ``values`` (records, traits) beside what spectra ``predicted`` (trees, traits).

        NaN marks what is missing. No tree's prediction may come from a calibration that saw its family.
        """
        predicted, per_family = scans.place(trial, predicted, values[: len(predicted)])
        if not per_family:
            predicted = trial.model.padded(predicted)
        everything = np.arange(len(trial.traits))
        if settings.traits == "joint":
            with suppress(TooLarge):
                return cls(
                    [Part.of(trial, values, predicted, per_family, everything, settings)], scans, settings
                )
        on_records = predicted
        if per_family:
            on_records = np.where(scans.counted[:, None], predicted[trial.design.family], np.nan)
        parts: list[Part | StepwisePart] = []
        for trait in everything[:, None]:
            try:
                parts.append(Part.of(trial, values, predicted, per_family, trait, settings))
            except TooLarge:
                parts.append(StepwisePart.of(trial, values, on_records, trait))
        return cls(parts, scans, settings)

    @property
    def is_stepwise(self) -> bool:
        return any(isinstance(part, StepwisePart) for part in self.parts)

    @property
    def mean(self) -> np.ndarray:
        return np.concatenate([part.mean for part in self.parts])

    @property
    def genetic_variance(self) -> np.ndarray:
        return np.concatenate(
            [np.diag(part.covariances(False)[0])[: len(part.traits)] for part in self.parts]
        )

    def estimates(self, effects_of: Callable[[TrialFit], Estimates]) -> Estimates:
        """The effects on the lab traits (traits, candidates). ``effects_of`` gives those of a fit."""
        found = [part.estimates(effects_of) for part in self.parts]
        if len(found) == 1:
            return found[0]
        value = np.vstack([each.value for each in found])
        pev = np.vstack([each.pev + (0 if each.doubt is None else 2 * each.doubt[:, 0, 0]) for each in found])
        return Estimates(value, pev, np.vstack([each.variance for each in found]))

    def p(self, weights: np.ndarray) -> float:
        """One-sided, that a weighted sum of the traits has no genetic covariance with that of their predictions."""
        tests = [part.genetic_test(weights[part.traits]) for part in self.parts]
        covariance, error = np.sum(tests, 0)  # the errors of separate fits may go together, so they add up
        return NormalDist().cdf(-covariance / error) if error > 0 else 1.0

    def covariances(self, lab: TrialAnalysis) -> pd.DataFrame:
        """``covariances.csv``, as estimated. A prediction goes by the name ``TRAIT (spectra)``."""
        names = np.array(lab.trial.traits, dtype=object)
        tables = []
        for part in self.parts:
            if isinstance(part, StepwisePart):
                return lab.covariances
            trial = replace(lab.trial, traits=[*names[part.traits], *names[part.predictions] + " (spectra)"])
            tables.append(replace(lab, trial=trial, effects=part.estimated).covariances)
        return pd.concat(tables, ignore_index=True)

    def genetic_correlations(self) -> np.ndarray:
        """(traits,) of each trait with its prediction; NaN where either has no genetic variance."""
        found = []
        for part in self.parts:
            count, genetic = len(part.traits), part.covariances(self.scans.one_a_family)[0]
            covariance = np.diag(genetic[:count, count:] @ part.stand_ins)
            product = np.diag(genetic)[:count] * np.diag(
                part.stand_ins.T @ genetic[count:, count:] @ part.stand_ins
            )
            found.append(covariance / np.sqrt(np.where(product > 0, product, np.nan)))
        return np.asarray(np.concatenate(found).clip(-1, 1))

    def link(self, predicted: np.ndarray, design: Design) -> GeneticLink:
        """What ranks new families. ``predicted`` (trees, traits) are of the training trees, and give the zero point."""
        count = predicted.shape[1]
        rotation, slopes, explained = np.zeros((3, count, count))
        ratios = np.zeros((count, 2))
        for part in self.parts:
            if not len(variates := part.predictions):
                continue
            genetic, plots, trees = part.covariances(self.scans.one_a_family)
            lab = len(part.traits)
            # The variates have a variance of 1, and `between` is the share of it that lies between families.
            between, axes = eigh(genetic[lab:, lab:], genetic[lab:, lab:] + plots + trees)
            between = np.where(between > _LEAST_SHARE, between, 0)
            of_plots = np.diag(axes.T @ plots @ axes)
            of_trees = np.maximum(1 - between - of_plots, _LEAST_SHARE)
            ratios[variates] = np.column_stack([between, of_plots]) / of_trees[:, None]
            covariance = axes.T @ genetic[lab:, :lab]
            slope = covariance / np.where(between > 0, between, np.inf)[:, None]
            variance = np.diag(genetic)[:lab]
            rotation[np.ix_(variates, variates)] = axes
            slopes[np.ix_(variates, part.traits)] = slope
            explained[np.ix_(variates, part.traits)] = (
                slope * covariance / np.where(variance > 0, variance, np.inf)
            )
        ones = np.ones(count)
        levels = block_effects(predicted @ rotation, design, ratios)
        return GeneticLink(rotation, Calibration(ones, 0 * ones, ratios, ones, levels), slopes, explained)


def with_prior(settings: AnalysisSettings) -> AnalysisSettings:
    """The settings, where ``shrinkage=auto`` keeps its prior for many families too: a scarce trait gains from it."""
    return replace(settings, shrinkage=USUAL_SHRINKAGE) if settings.shrinkage == "auto" else settings


def support_of_data(lab: TrialAnalysis, joint: JointModel | None) -> np.ndarray:
    """(traits,) the share of each trait's genetic standard deviation in the ranking that is not just the prior's.

    It is 1 where the data clearly show genetic variance: in the trait's own values, or in its genetic covariance with
    another trait or with its prediction. Otherwise it is the trait's own estimate over the ranking's, at most 1.
    """
    support = np.ones(len(lab.trial.traits))
    if not with_prior(lab.settings).shrinkage or lab.trial.model.assumed_share:
        return support
    if joint is None and not isinstance(lab.effects, JointFit):
        return support
    own = lab.separate.merit.variance.mean(1)
    ranked = joint.genetic_variance if joint else lab.effects.merit.variance.mean(1)
    single = np.eye(len(own))
    for trait in np.flatnonzero((lab.components.p >= 0.05) & (own < ranked)):
        p_values = [joint.p(single[trait])] if joint else []
        if isinstance(lab.effects, JointFit):
            for other in np.delete(single, trait, axis=0):
                covariance, error = _genetic_test(lab.effects, single[trait], other)
                direction = np.sign(lab.effects.genetic_covariance[trait] @ other)  # as the ranking has it
                p_values.append(NormalDist().cdf(-direction * covariance / error) if error > 0 else 1)
        if min(p_values) * len(p_values) >= 0.05:
            support[trait] = max(np.sqrt(own[trait] / ranked[trait]), LEAST_SUPPORT)
    return support


def scaled_to_support(effects: Estimates, support: np.ndarray) -> Estimates:
    """The ``effects`` times their ``support`` (traits,). What is taken away may be real, so it adds to their errors."""
    if (support == 1).all():
        return effects
    removed = (1 - support[:, None]) * effects.value
    scaled = replace(effects, value=effects.value - removed, pev=effects.pev + removed**2)
    if effects.error_covariance is None:
        return scaled
    squares = np.einsum("an,bn->nab", removed, removed)
    return replace(scaled, error_covariance=effects.error_covariance + squares)


def _genetic_test(fit: JointFit, first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The genetic covariance of two weighted sums of the traits, without the prior, and its standard error."""
    covariance, error = fit.genetic_test(first, second)
    # That estimate takes the prior back in one step, which can go far astray where a term has few levels.
    fitted = first @ fit.genetic_covariance @ second
    most = _MOST_CORRECTION * error
    return fitted + np.clip(covariance - fitted, -most, most), error


def _by_level(
    model: MixedModel, genetic: np.ndarray, by_term: np.ndarray, one_scan_a_family: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Covariances between families (all traits, all traits); between plots, and trees (predictions, predictions).

    ``genetic`` has all traits, and ``by_term`` (terms, predictions, predictions) those that come last in it. With one
    scan a family the three levels cannot be told apart for the predictions, so the first holds their sum.
    """
    roles = np.array([*(term.role for term in model.random), "residual"])
    plots = by_term[np.isin(roles, ("plots", "site"))].sum(0)
    trees = by_term[np.isin(roles, ("subject", "residual"))].sum(0)
    trees += max(0, 1 - model.group_variances.mean()) * by_term[0]  # the genetics within families
    families = genetic.copy()
    if not one_scan_a_family:
        return families, plots, trees
    spectral = slice(len(genetic) - len(plots), None)
    families[spectral, spectral] += plots + trees
    return families, 0 * plots, 0 * trees


def _with_spectra_weighted(found: Covariances, model: MixedModel, traits: int, weight: float) -> Covariances:
    """The covariances, with the genetic ones between the lab's ``traits`` and the predictions times ``weight``.

    The prior expects a genetic correlation wherever there is a phenotypic one. Spectra may see the plot alone.
    """
    if weight == 1:
        return found
    matrices = found.matrices.copy()
    for term, matrix in zip(model.random, matrices, strict=False):
        if term.role in GROUP_ROLES:
            matrix[:traits, traits:] *= weight
            matrix[traits:, :traits] *= weight
    return found._replace(matrices=matrices)


def _never_reversed(found: Covariances, predicted: Sequence[int], traits: int) -> Covariances:
    """The covariances, with a slightly positive genetic correlation of each ``predicted`` trait with its prediction.

    A calibration learnt from this very trait, so a negative estimate is chance. It would turn its order upside down.
    """
    genetic = found.matrices[0].copy()
    variances = genetic.diagonal().copy()
    for column, trait in enumerate(predicted, traits):
        pair = [trait, column]
        product = np.sqrt(variances[pair].prod())
        lacking = _LEAST_CORRELATION * product - genetic[trait, column]
        if lacking > 0 and product > 0:
            # One more factor that the two share keeps the matrix a covariance. Then their variances are restored.
            size = lacking / product / (1 - _LEAST_CORRELATION)
            genetic[np.ix_(pair, pair)] += size * np.sqrt(np.outer(variances[pair], variances[pair]))
            genetic[pair] /= np.sqrt(1 + size)
            genetic[:, pair] /= np.sqrt(1 + size)
    if np.array_equal(genetic, found.matrices[0]):
        return found
    return found._replace(matrices=np.concatenate([genetic[None], found.matrices[1:]]))


def _without_genetics(found: Covariances, model: MixedModel) -> Covariances:
    """For lab traits that have no genetic variance on their own. The prior alone must not rank their families."""
    is_genetic = np.zeros(len(found.matrices), bool)
    is_genetic[: len(model.random)] = [term.role in GROUP_ROLES for term in model.random]
    matrices = np.where(is_genetic[:, None, None], 0, found.matrices)
    return Covariances(matrices, found.has_term & ~is_genetic[:, None], found.correlations)


def _predicted_part(covariance: np.ndarray, traits: int) -> np.ndarray:
    """The part of a covariance matrix that the predictions, which follow the lab's ``traits``, account for."""
    across = covariance[:, traits:]
    return np.asarray(across @ np.linalg.pinv(covariance[traits:, traits:], hermitian=True) @ across.T)


def _with_assumed_shares(found: Covariances, traits: int, share: float) -> Covariances:
    """For one row a line, where only their sum is known: the genetic and the residual covariance.

    ``share`` is the genetic one of what the spectra do not predict.
    """
    total = found.matrices[0] + found.matrices[-1]
    predicted = _predicted_part(total, traits)
    matrices = found.matrices.copy()
    matrices[0] = GENETIC_SHARE_OF_PREDICTED * predicted + share * (total - predicted)
    matrices[-1] = total - matrices[0]
    return Covariances(matrices, np.einsum("kii->ki", matrices) > 0, found.correlations)


def _with_doubt_of_shares(effects: Estimates) -> Estimates:
    """Other genetic shares would scale the values, and their errors too. Intervals count the doubt twice."""
    assert effects.error_covariance is not None
    squares = np.einsum("an,bn->nab", effects.value, effects.value)
    doubt = ERROR_OF_ASSUMED_SHARES**2 * squares + ERROR_OF_ASSUMED_SHARES * effects.error_covariance
    return replace(effects, doubt=doubt / 2)


def _with_missed_genetics(trial: Trial, found: Covariances, traits: int) -> tuple[Trial, Covariances]:
    """For one row a line, with relatives: the trial with a term for the genetics that the markers miss.

    Those lie in the residual, and spectra see them as they see the rest. So part of what spectra predict of the
    residual is taken as genetic. It is none where the markers show no genetic covariance with the spectra.
    """
    model = trial.model
    genetic, residual = found.matrices[0] * model.group_variances.mean(), found.matrices[-1]
    slopes = np.linalg.pinv(residual[traits:, traits:], hermitian=True) @ residual[traits:, :traits]
    slopes /= (genetic + residual).diagonal()[:traits].clip(1e-300)
    seen, left = (np.trace(matrix[:traits, traits:] @ slopes) for matrix in (genetic, residual))
    if not (seen > 0 and left > 0) or model.residual_by_site:
        return trial, found
    missed = min(_MISSED_BY_MARKERS * seen / left, GENETIC_SHARE_OF_PREDICTED) * _predicted_part(
        residual, traits
    )
    model = with_specific_term(model, trial.factors.group)
    matrices = np.insert(found.matrices, model.place("specific") or 0, missed, axis=0)
    matrices[-1] -= missed
    covariances = Covariances(matrices, np.einsum("kii->ki", matrices) > 0, found.correlations)
    return trial.with_model(model), covariances


def _distinct_columns(columns: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The columns that do not follow from those before them, and all columns as weighted sums of those.

    A head of reduced rank predicts several traits from fewer directions, and their covariance is then singular.
    """
    known = columns[~np.isnan(columns).any(1)]
    known = known - known.mean(0)
    kept: list[int] = []
    for place, column in enumerate(known.T):
        left = column - known[:, kept] @ np.linalg.lstsq(known[:, kept], column)[0]
        if left @ left > _LEAST_NEWS * (column @ column) > 0:
            kept.append(place)
    return kept, np.linalg.lstsq(known[:, kept], known)[0]
