"""The selection index, and the table that ranks candidates by it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Estimates
from hsinet.breeding.trial import Trial
from hsinet.selection.family_scale import three_level_variances

if TYPE_CHECKING:  # a saved model ranks without importing SciPy
    from hsinet.breeding.mixed_model import TrialFit

# The chance of being among the best is simulated. 2,000 draws give it to about 1 percentage point. With very many
# candidates there are fewer draws, to limit the time.
_MAX_DRAWS = 2000
_MIN_DRAWS = 200
_MAX_RANDOM_NUMBERS = 20_000_000  # draws × candidates
_DRAWS_PER_BATCH = 100


class StandardErrors(NamedTuple):
    """The standard errors of candidates' predicted values."""

    of_traits: np.ndarray  # (traits, candidates)
    of_index: np.ndarray  # (candidates,)


@dataclass(frozen=True)
class Index:
    """The selection index: a weighted sum of the traits' BLUPs, each divided by that trait's ``spread``.

    BLUPs shrink with a trait's heritability, and the scaling should not undo that. So by default the spread is the
    phenotypic standard deviation. Every field is an array, because saved models store them under these names.
    """

    weights: np.ndarray  # (traits,) negative where less is better
    mean: np.ndarray  # (traits,) the trial's mean, from which the BLUPs are departures
    spread: np.ndarray  # (traits,) the amount of a trait that its weight refers to; 0 leaves the trait out
    variance: np.ndarray  # (traits,) between families
    # (traits,) error variance that intervals add, because ``variance`` is only an estimate
    hidden: np.ndarray
    # (traits, traits) of the BLUPs; separate fits' errors are taken to correlate the same
    correlation: np.ndarray
    keep: np.ndarray  # () below 1, the share of the candidates to keep; from 1 up, their number
    # () whether weights are money per unit. The index is then a weighted sum, and otherwise a weighted mean.
    economic: np.ndarray = field(default_factory=lambda: np.array(False))
    # (traits,) whether a trait is yes-or-no, so that its values are shares from 0 to 1
    is_share: np.ndarray = field(default_factory=lambda: np.array(False))

    @classmethod
    def from_fit(cls, trial: Trial, fit: "TrialFit", weights: np.ndarray, scale: str, keep: float) -> "Index":
        """Make a trial's selection index (a weighted sum of the traits' BLUPs) from the fit of its lab values.

        Args:
            weights: (traits,) negative where less is better.
            scale: What a weight refers to: one ``phenotypic`` standard deviation, one standard deviation of the
                ``blups``, or one ``unit`` of the trait.
            keep: Below 1, the share of the candidates to keep; from 1 up, their number.
        """
        blups = fit.merit.value
        variances = three_level_variances(fit)
        spreads = {
            "phenotypic": np.sqrt(fit.separate.phenotypic_variance),
            "blups": blups.std(1, ddof=1, where=trial.assays.T > 0),
            "unit": np.ones(len(weights)),
        }
        normalised = blups / np.linalg.norm(blups, axis=1, keepdims=True).clip(1e-300)
        correlation = normalised @ normalised.T
        np.fill_diagonal(correlation, 1)
        return cls(
            weights=weights,
            mean=fit.mean,
            spread=spreads[scale],
            variance=variances[:, 0],
            hidden=_error_from_estimated_variance(variances, trial.cells.count),
            correlation=correlation,
            keep=np.array(keep),
            economic=np.array(scale == "unit"),
            is_share=trial.is_binary,
        )

    @property
    def coefficients(self) -> np.ndarray:
        """The factors (traits,) that give the index from BLUPs in the traits' own units: ``coefficients @ blups``."""
        # Economic weights give a sum in money. Other weights give a weighted mean of the traits, each divided by its
        # ``spread`` (a standard deviation). A trait whose spread is 0 is left out.
        total_weight = 1
        if not self.economic:
            total_weight = np.abs(self.weights[self.spread > 0]).sum() or 1
        return self.weights / total_weight / np.where(self.spread > 0, self.spread, np.inf)

    def number_to_keep(self, candidate_count: int) -> int:
        """How many candidates to keep out of ``candidate_count``.

        ``keep`` is a number from 1 up. Below 1 it is a share, and the result is rounded up.
        """
        if self.keep >= 1:
            return min(int(self.keep), candidate_count)
        return share_to_count(candidate_count, float(self.keep))

    def standard_errors(self, effects: Estimates) -> StandardErrors:
        """The standard errors of candidates' BLUPs ``effects`` (traits, candidates), and of their index.

        They include the prediction error variance, and the error from having estimated the variances.
        """
        # ``hidden`` is the error variance that comes from estimating the variance between families.
        added_variance = self.hidden[:, None] * (1 - effects.reliability) ** 2
        if effects.error_covariance is None or effects.estimation_error is None:  # separate fits
            trait_errors = np.sqrt(effects.pev + added_variance)
            return StandardErrors(trait_errors, self._combine_errors(trait_errors))
        # Estimating the covariances adds to the true error, and also makes the computed error too small by about the
        # same amount. So that term counts twice (Prasad and Rao 1990).
        covariance = effects.error_covariance + 2 * effects.estimation_error
        trait_variances = np.einsum("ntt->tn", covariance).clip(0) + added_variance
        added_to_index = self._combine_errors(np.sqrt(added_variance)) ** 2
        index_variances = covariance @ self.coefficients @ self.coefficients + added_to_index
        return StandardErrors(np.sqrt(trait_variances), np.sqrt(index_variances.clip(0)))

    def _combine_errors(self, trait_errors: np.ndarray) -> np.ndarray:
        """The index's standard error (candidates,), from the traits' standard errors (traits, candidates).

        The traits' errors are taken to correlate as their BLUPs do, which is ``self.correlation``.
        """
        weighted = trait_errors.T * self.coefficients
        return np.asarray(np.sqrt(((weighted @ self.correlation) * weighted).sum(1).clip(0)))


def _error_from_estimated_variance(variances: np.ndarray, tree_counts: np.ndarray) -> np.ndarray:
    """The extra error variance (traits,) of a BLUP with reliability 0, because σ²family is only an estimate.

    The usual prediction error variance takes σ²family as known. With few families it is uncertain, above all when the
    estimate is near 0. As in a balanced trial, the variance of the family means is given a scaled inverse χ² posterior,
    truncated where σ²family is 0. The result is the posterior mean minus the estimate, plus the error that the
    uncertain shrinkage factor adds.

    Args:
        variances: (traits, 3) between families, between their plots, and between trees.
        tree_counts: (traits, families, blocks) the trees with a lab value.
    """
    from scipy.special import chdtr as chi2_cdf

    family_count = tree_counts.any(2).sum(1)
    plot_count = (tree_counts > 0).sum((1, 2))
    freedom = np.maximum(family_count - 1, 3)  # the posterior mean needs more than 2 degrees of freedom
    family, plot, residual = variances.T
    error_of_family_mean = family_count * (plot / plot_count + residual / tree_counts.sum((1, 2)))
    truncation = freedom * (1 + family / error_of_family_mean.clip(1e-200))
    inflation = freedom / (freedom - 2) * chi2_cdf(freedom - 2, truncation) / chi2_cdf(freedom, truncation)
    return (family + error_of_family_mean) * (inflation - 1 + 2 / freedom)


def share_to_count(total: int, share: float) -> int:
    """The number that is ``share`` of ``total``, rounded up, and at least 1.

    >>> share_to_count(24, 0.2), share_to_count(15, 0.2)
    (5, 3)
    """
    return max(1, math.ceil(round(total * share, 9)))


def normal_multiplier(level: float) -> float:
    """The half-width of a two-sided normal interval, in standard errors: 1.96 for a ``level`` of 0.95."""
    return NormalDist().inv_cdf((1 + level) / 2)


@dataclass(frozen=True)
class Candidates:
    """The families, parents or individuals that are ranked, with their BLUPs. Each array is (candidates,)."""

    names: Mapping[str, np.ndarray]  # the ranking's first columns: group, or id and group
    family: np.ndarray  # family codes; −1 where unknown
    is_assayed: np.ndarray  # whether it has lab values of every trait
    has_data: np.ndarray  # whether lab values, spectra or relatives give any information on it
    effects: Estimates  # (traits, candidates)
    extra_columns: Mapping[str, np.ndarray]  # the ranking's last columns, such as counts of trees
    is_eligible: np.ndarray  # whether it may be kept; false for checks and for what --candidates excludes
    is_check: np.ndarray
    # The positions in the kinship of those that have no row in the table. Among families, they are listed last.
    untested: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def is_selectable(self) -> np.ndarray:
        """Which candidates (candidates,) the choice is made among: those that have data and may be kept."""
        return np.asarray(self.has_data & self.is_eligible)

    def choose_best(self, score: np.ndarray, count: int, max_per_family: int | None = None) -> np.ndarray:
        """A mask (candidates,) of the ``count`` selectable candidates with the highest ``score``.

        A candidate is skipped once ``max_per_family`` of its family are chosen; one of an unknown family never is.
        If all scores are equal, no candidate is chosen.
        """
        selectable = self.is_selectable
        best_first = np.flatnonzero(selectable)[np.argsort(-score[selectable], kind="stable")]
        if max_per_family:
            family = self.family[best_first]
            rank_in_family = pd.Series(family).groupby(family).cumcount()
            best_first = best_first[(rank_in_family < max_per_family) | (family < 0)]
        chosen = np.zeros(len(score), bool)
        chosen[best_first[:count]] = np.ptp(score[self.has_data]) > 0
        return chosen


def ranking_table(
    candidates: Candidates,
    traits: Sequence[str],
    index: Index,
    level: float,
    max_per_family: int | None = None,
) -> pd.DataFrame:
    """The table of ``ranking.csv``: a row for each candidate, the best first, with intervals at ``level``.

    The row labels are positions in ``candidates``. A candidate without data comes last and has no rank. If all have the
    same index, none has a rank. A candidate that may not be kept, such as a check variety, has a rank. It has no
    ``chance_top``, which is the probability of truly being among the best.
    """
    score = index.coefficients @ candidates.effects.value + 0.0  # adding 0 turns −0 into 0
    errors = index.standard_errors(candidates.effects)
    multiplier = normal_multiplier(level)
    selectable = candidates.is_selectable
    count = index.number_to_keep(int(selectable.sum()))
    selected = candidates.choose_best(score, count, max_per_family)
    has_rank = candidates.has_data & selected.any()
    chance_top = np.full(len(score), np.nan)
    if has_rank.any():
        chance_top[selectable] = _chance_of_top(score[selectable], errors.of_index[selectable], count)

    leading_columns = {
        **candidates.names,
        "rank": pd.Series(score).where(has_rank).rank(ascending=False, method="first").astype("Int64"),
        "index": score,
        "selected": selected,
        "assayed": candidates.is_assayed,
    }
    index_columns = {
        "index_lower": score - multiplier * errors.of_index,
        "index_upper": score + multiplier * errors.of_index,
        "chance_top": chance_top,
    }
    extra_columns = dict(candidates.extra_columns)
    if not candidates.is_eligible.all():
        extra_columns |= {"candidate": candidates.is_eligible, "check": candidates.is_check}

    reserved = {*leading_columns, *index_columns, *extra_columns}
    labels = [f"{trait} (trait)" if trait in reserved else trait for trait in traits]
    values = index.mean[:, None] + candidates.effects.value
    margins = multiplier * errors.of_traits
    values_and_bounds = np.stack([values, values - margins, values + margins])
    # The values of a yes-or-no trait are shares, so they must stay within 0 and 1.
    is_share = np.broadcast_to(index.is_share, len(traits))
    values_and_bounds[:, is_share] = values_and_bounds[:, is_share].clip(0, 1)
    value_columns = {}
    interval_columns: dict[str, np.ndarray] = {}
    for label, value, lower, upper in zip(labels, *values_and_bounds, strict=True):
        value_columns[label] = value
        interval_columns |= {f"{label}_lower": lower, f"{label}_upper": upper}

    # A trait may be named like another's bound, so names can repeat, and the columns cannot go into one dictionary.
    sections = leading_columns, value_columns, index_columns, interval_columns, extra_columns
    columns = [pd.Series(column, name=name) for section in sections for name, column in section.items()]
    return pd.concat(columns, axis=1).sort_values("rank", kind="stable")


def _chance_of_top(score: np.ndarray, standard_error: np.ndarray, count: int) -> np.ndarray:
    """The probability (candidates,) that each candidate's true index is among the ``count`` highest.

    It is simulated with a fixed seed, from independent normal errors around each ``score``.
    """
    rng = np.random.default_rng(0)
    batches = int(np.clip(_MAX_RANDOM_NUMBERS // len(score), _MIN_DRAWS, _MAX_DRAWS)) // _DRAWS_PER_BATCH
    times_in_top = np.zeros(len(score))
    for _ in range(batches):
        draws = score + standard_error * rng.standard_normal((_DRAWS_PER_BATCH, len(score)))
        top = np.argpartition(-draws, count - 1)[:, :count]
        times_in_top += np.bincount(top.ravel(), minlength=len(score))
    return times_in_top / (_DRAWS_PER_BATCH * batches)
