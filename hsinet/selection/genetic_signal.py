"""What spectra see of the genetics, as opposed to the plot or tree that they were taken from.

A tree's spectrum and its assay share that tree's surroundings, so agreeing with each other proves nothing about the
family. Here the prediction from spectra is a second trait in the trial's mixed model. It counts as far as its genetic
correlation with the lab's trait goes, which only different plots of a family, or relatives, can show.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from hsinet.breeding.family_model import Estimates
from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.trial import Trial

_GRID = np.linspace(0, 1, 51)  # of genetic correlations
# Even odds that spectra see no genetics. If they do, having been calibrated to the trait, they tend to see much.
_PRIOR = np.r_[0.5, 0.5 * _GRID[1:] / _GRID.sum()]
_LEAST_ERROR = 0.1  # of a correlation, since its standard error is a large-sample one


@dataclass(frozen=True)
class Evidence:
    """What a trial says of the genetic correlation between predictions and lab values, for a batch of traits."""

    estimate: np.ndarray  # (batch,) 0 where either has no genetic variance
    error: np.ndarray  # (batch,) its standard error if the truth is 0; infinite where nothing is known
    log_likelihood: np.ndarray  # (batch, grid)

    def __add__(self, other: "Evidence") -> "Evidence":
        first, second = self.error**-2.0, other.error**-2.0
        precision = (first + second).clip(1e-300)
        estimate = (first * self.estimate + second * other.estimate) / precision
        return Evidence(estimate, precision**-0.5, self.log_likelihood + other.log_likelihood)

    @property
    def p(self) -> np.ndarray:
        """One-sided, that the correlation is 0."""
        return np.array([NormalDist().cdf(-z) for z in self.estimate / self.error])

    @property
    def expected(self) -> np.ndarray:
        """The posterior mean, and 0 unless the estimate is positive."""
        posterior = _PRIOR * np.exp(self.log_likelihood - self.log_likelihood.max(1, keepdims=True))
        return np.where(self.estimate > 0, posterior @ _GRID / posterior.sum(1), 0)


@dataclass(frozen=True)
class GeneticSignal:
    """The spectra's predictions as traits of the trial, and the weight that each has earned."""

    evidence: Evidence
    all_trees: TrialFit  # of the predictions
    assayed_trees: TrialFit  # of those that the lab has too, with the same variances
    slope: np.ndarray  # (traits,) of a trait's genetic effect on its prediction's
    predicted: np.ndarray  # (trees, traits)

    @classmethod
    def of(cls, trial: Trial, predicted: np.ndarray, values: np.ndarray, lab: TrialFit) -> "GeneticSignal":
        """From ``predicted`` and lab ``values`` (trees, traits), NaN where missing; ``lab`` is the fit of the latter.

        No tree's prediction may come from a calibration that saw its family.
        """
        fit = trial.fit(predicted)
        evidence, variance = genetic_evidence(trial, predicted, values), fit.merit.variance.mean(1)
        ratio = lab.merit.variance.mean(1) / np.where(variance > 0, variance, np.inf)
        slope = evidence.expected * np.sqrt(ratio)
        filled, assayed = predicted, ~np.isnan(values)
        if (unscanned := assayed & np.isnan(predicted)).any():
            filled = np.where(unscanned, _stand_ins(fit, lab), fit.adjusted())
            fit = trial.fit(filled, like=fit)
        return cls(evidence, fit, trial.fit(np.where(assayed, filled, np.nan), like=fit), slope, predicted)

    @property
    def weight(self) -> np.ndarray:
        """(traits,) the genetic correlation that the ranking assumes."""
        return self.evidence.expected * (self.slope > 0)

    def added_to(
        self, lab: Estimates, assayed: np.ndarray, effects_of: Callable[[TrialFit], Estimates]
    ) -> Estimates:
        """The ``lab``'s effects, plus what the trees that were not assayed add. ``effects_of`` gives those of a fit.

        The addition is the change that those trees make to the BLUPs of the predictions. It is independent of what
        was known before, so it takes its variance off the error. The ``assayed`` (traits, candidates) keep their mean.
        """
        after = effects_of(self.all_trees)
        before = effects_of(self.assayed_trees)
        news = after.value - before.value
        news -= news.mean(1, where=assayed, keepdims=True)
        learnt = self.weight[:, None] ** 2 * (after.reliability - before.reliability).clip(0)
        pev = np.maximum(lab.pev - learnt * lab.variance, lab.pev * (1 - after.reliability))
        return Estimates(lab.value + self.slope[:, None] * news, pev, lab.variance)


def genetic_p(trial: Trial, predicted: np.ndarray, lab: TrialFit, coefficients: np.ndarray) -> float:
    """p that the index from spectra does not run in families, or does not predict the lab's index of other trees."""
    coefficients = coefficients * (lab.variances[:, 0] > 0)
    if not coefficients.any():
        return 1.0
    used = coefficients != 0
    departures = (lab.adjusted() - lab.mean)[:, used]
    known = ~np.isnan(departures)
    lab_index = np.where(known.any(1), np.nan_to_num(departures) @ coefficients[used], np.nan)[:, None]
    spectral_index = predicted[:, used] @ coefficients[used, None]
    p = max(genetic_evidence(trial, spectral_index, lab_index).p[0], trial.fit(spectral_index).p_value(0)[0])
    return float(p)


def genetic_evidence(trial: Trial, predicted: np.ndarray, values: np.ndarray) -> Evidence:
    """From the trees that have both (trees, batch), and from the plots that only the spectra saw."""
    evidence = _from_paired_trees(trial, predicted, values)
    if trial.model.related:
        return evidence
    subjects = trial.factors.only("subject")
    if trial.terms.block:
        plot = trial.design.family * trial.design.blocks + trial.design.block
    else:
        plot = np.arange(len(values)) if subjects is None else np.unique(trial.ids, return_inverse=True)[1]
    seen = np.column_stack([np.isin(plot, plot[~np.isnan(column)]) for column in values.T])
    return evidence + _from_other_plots(trial, np.where(seen, np.nan, predicted), values)


def _from_paired_trees(trial: Trial, x: np.ndarray, y: np.ndarray) -> Evidence:
    """The genetic covariance is half of what the variance of a sum has beyond those of its parts.

    Its error follows from theirs, as in a Wishart matrix. The likelihood is that of a ratio (Fieller 1954): spectra
    that match the lab tree by tree have a correlation near 1, however poorly the variances are known.
    """
    paired = ~np.isnan(x + y)
    x, y = (_standardised(np.where(paired, part, np.nan)) for part in (x, y))
    fit = trial.fit(np.hstack([x, y, x + y]))
    var_x, var_y, var_sum = fit.variances[:, 0].reshape(3, -1)
    error_x, error_y, _ = fit.errors[:, 0].reshape(3, -1)
    known = (var_x > 0) & (var_y > 0) & np.isfinite(error_x + error_y)
    var_x, var_y = np.where(known, var_x, 1), np.where(known, var_y, 1)
    estimate = known * (var_sum - var_x - var_y) / 2 / np.sqrt(var_x * var_y)
    t_x, t_y = (np.where(known, error / 2**0.5, 1) for error in (error_x / var_x, error_y / var_y))
    agreement, ceiling, _ = _agreement(trial, fit[: 2 * len(known)], paired, paired)
    by_chance = np.clip(agreement - estimate * ceiling, -1, 1)  # what sharing the same trees accounts for
    error = np.where(known, np.sqrt(t_x * t_y * (1 + by_chance**2)), np.inf)

    t_xy, r = agreement * np.sqrt(t_x * t_y), _GRID[:, None]
    variance = t_x * (t_y - 2 * r * t_xy + r**2 * t_x) + (t_xy - r * t_x) ** 2 + _LEAST_ERROR**2
    return Evidence(estimate, error, (known * -((estimate - r) ** 2 / variance + np.log(variance)) / 2).T)


def _from_other_plots(trial: Trial, x: np.ndarray, y: np.ndarray) -> Evidence:
    """BLUPs from different plots correlate by the genetic correlation times their accuracies."""
    agreement, ceiling, families = np.zeros((3, x.shape[1]))
    if not np.isnan(x).all():
        fit = trial.fit(np.hstack([x, y]))
        agreement, ceiling, families = _agreement(trial, fit, ~np.isnan(x), ~np.isnan(y))
    precision = ceiling**2 * (families - 3).clip(0)
    estimate = agreement / np.where(precision > 0, ceiling, np.inf)
    error = precision.clip(1e-300) ** -0.5
    return Evidence(estimate, error, -precision[:, None] * (estimate[:, None] - _GRID) ** 2 / 2)


def _agreement(trial: Trial, fit: TrialFit, has_x: np.ndarray, has_y: np.ndarray) -> np.ndarray:
    """For a fit of x beside y: the correlation of their BLUPs, its genetic ceiling, and the families (3, batch)."""
    found = np.zeros((3, has_x.shape[1]))
    (x, y), (sure_x, sure_y) = np.split(fit.blup, 2), np.split(fit.reliability, 2)
    for column, trees in enumerate(zip(has_x.T, has_y.T, strict=True)):
        both = np.intersect1d(*(trial.design.family[has] for has in trees))
        if len(both) > 2 and np.ptp(x[column, both]) and np.ptp(y[column, both]):
            ceiling = np.sqrt(sure_x[column, both].mean() * sure_y[column, both].mean())
            found[:, column] = np.corrcoef(x[column, both], y[column, both])[0, 1], ceiling, len(both)
    return found


def _standardised(values: np.ndarray) -> np.ndarray:
    count = (~np.isnan(values)).sum(0).clip(1)
    centred = values - np.nansum(values, 0) / count
    return centred / np.sqrt(np.nansum(centred**2, 0) / count).clip(1e-300)


def _stand_ins(spectra: TrialFit, lab: TrialFit) -> np.ndarray:
    """What an assay says of the prediction that a tree would have had (trees, traits), less the design's effects."""
    x, y = spectra.adjusted() - spectra.mean, lab.adjusted() - lab.mean
    slope = np.nansum(x * y, 0) / np.nansum(y**2 + 0 * x, 0).clip(1e-300)
    return spectra.mean + slope * y
