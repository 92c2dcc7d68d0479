"""The selection index, the ranked list that it gives, and how well a predicted order serves selection."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Estimates
from hsinet.breeding.trial import Trial
from hsinet.selection.family_scale import family_variances

if TYPE_CHECKING:  # a saved model ranks without SciPy
    from hsinet.breeding.mixed_model import TrialFit

MEASURES = ("overlap", "capture", "regret", "ndcg")
_DRAWS = 2000
_FEWEST_DRAWS = 200
_VALUES_DRAWN = 20_000_000


@dataclass(frozen=True)
class Index:
    """A weighted sum of the traits' BLUPs.

    BLUPs shrink with a trait's heritability. Their scale must not undo that, so it is the phenotypic standard
    deviation, or the trait's own unit.
    """

    weights: np.ndarray  # (traits,) negative where less is better
    mean: np.ndarray  # (traits,) the trial's
    spread: np.ndarray  # (traits,) how much of a trait its weight is for; 0 keeps the trait out
    variance: np.ndarray  # (traits,) between families
    hidden: np.ndarray  # (traits,) what not knowing that variance adds to it, for the intervals
    correlation: np.ndarray  # (traits, traits) of the BLUPs, and taken to be that of their errors
    keep: np.ndarray  # () the share of the families to select; from 1 up, their count
    economic: np.ndarray = field(default_factory=lambda: np.array(False))  # () a sum, not a weighted mean
    is_share: np.ndarray = field(default_factory=lambda: np.array(False))  # (traits,) of a yes-or-no trait

    @classmethod
    def of(cls, trial: Trial, lab: "TrialFit", weights: np.ndarray, per: str, keep: float) -> "Index":
        """``weights`` are ``per`` standard deviation, ``phenotypic`` or of the ``blups``, or else per ``unit``."""
        blups, variances = lab.merit.value, family_variances(lab)
        spread = {
            "phenotypic": np.sqrt(lab.separate.phenotypic_variance),
            "blups": blups.std(1, ddof=1, where=trial.assays.T > 0),
            "unit": np.ones(len(weights)),
        }[per]
        directions = blups / np.linalg.norm(blups, axis=1, keepdims=True).clip(1e-300)
        correlation = directions @ directions.T
        np.fill_diagonal(correlation, 1)
        hidden = _hidden_variance(variances, trial.cells.count)
        economic = np.array(per == "unit")
        return cls(
            weights,
            lab.mean,
            spread,
            variances[:, 0],
            hidden,
            correlation,
            np.array(keep),
            economic,
            trial.yes_or_no,
        )

    @property
    def coefficients(self) -> np.ndarray:
        """What each trait's departure from the mean is multiplied by."""
        total = 1 if self.economic else np.abs(self.weights[self.spread > 0]).sum() or 1
        return self.weights / total / np.where(self.spread > 0, self.spread, np.inf)

    def count(self, candidates: int) -> int:
        """How many of so many candidates to keep."""
        return min(int(self.keep), candidates) if self.keep >= 1 else how_many(candidates, float(self.keep))

    def errors(self, effects: Estimates) -> tuple[np.ndarray, np.ndarray]:
        """The standard errors of ``effects`` (traits, candidates), and of their index (candidates,)."""
        hidden = self.hidden[:, None] * (1 - effects.reliability) ** 2
        if effects.error_covariance is None or effects.doubt is None:
            errors = np.sqrt(effects.pev + hidden)
            return errors, self._error_of_index(errors)
        # Estimated covariances add the doubt, and make the stated error too small by as much (Prasad and Rao 1990).
        covariance = effects.error_covariance + 2 * effects.doubt
        of_index = (
            covariance @ self.coefficients @ self.coefficients + self._error_of_index(np.sqrt(hidden)) ** 2
        )
        return np.sqrt(np.einsum("ntt->tn", covariance).clip(0) + hidden), np.sqrt(of_index.clip(0))

    def _error_of_index(self, errors: np.ndarray) -> np.ndarray:
        weighted = errors.T * self.coefficients
        return np.asarray(np.sqrt(((weighted @ self.correlation) * weighted).sum(1).clip(0)))


def _hidden_variance(variances: np.ndarray, count: np.ndarray) -> np.ndarray:
    """A BLUP's error takes the family variance as known. From few families it is not, least of all near zero.

    As in a balanced trial, the variance of the family means has a scaled inverse χ² posterior, cut off where the
    family variance is zero. This is its mean's excess over the estimate, plus the error of the shrinkage itself.
    ``count`` (traits, families, blocks) holds the trees that were assayed.
    """
    from scipy.special import chdtr

    families = count.any(2).sum(1)
    freedom = np.maximum(families - 1, 3)
    family, interaction, residual = variances.T
    noise = families * (interaction / (count > 0).sum((1, 2)) + residual / count.sum((1, 2)))
    cut = freedom * (1 + family / noise.clip(1e-200))
    inflation = freedom / (freedom - 2) * chdtr(freedom - 2, cut) / chdtr(freedom, cut)
    return (family + noise) * (inflation - 1 + 2 / freedom)


@dataclass(frozen=True)
class Candidates:
    """What can be selected, with its effects on the traits."""

    names: Mapping[str, np.ndarray]  # the columns that name them: group, or id and group
    family: np.ndarray  # (candidates,) codes; −1 where unknown
    assayed: np.ndarray  # (candidates,) whether the lab has every trait
    known: np.ndarray  # (candidates,) whether anything speaks for or against it
    effects: Estimates  # (traits, candidates)
    facts: Mapping[str, np.ndarray]  # the ranking's last columns
    eligible: np.ndarray  # (candidates,) whether it may be kept: checks and retired varieties may not
    check: np.ndarray  # (candidates,)
    # Those without a row in the table, as individuals of the kinship. Among families, they come last.
    untested: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def contenders(self) -> np.ndarray:
        """(candidates,) those among which the choice is made."""
        return np.asarray(self.known & self.eligible)

    def chosen(self, score: np.ndarray, count: int, max_per_family: int | None = None) -> np.ndarray:
        """(candidates,) the ``count`` highest, passing over those whose family is full. None, if all are equal."""
        contenders = self.contenders
        order = np.flatnonzero(contenders)[np.argsort(-score[contenders], kind="stable")]
        if max_per_family:
            family = self.family[order]
            order = order[(pd.Series(family).groupby(family).cumcount() < max_per_family) | (family < 0)]
        chosen = np.zeros(len(score), bool)
        chosen[order[:count]] = np.ptp(score[self.known]) > 0
        return chosen


def ranking(
    candidates: Candidates,
    traits: Sequence[str],
    index: Index,
    level: float,
    max_per_family: int | None = None,
) -> pd.DataFrame:
    """The candidates from the best down, indexed by their places in ``candidates``.

    One of which nothing is known is last and has no rank; so has every one if the index is flat. One that may not
    be kept has a rank, but no chance of the top.
    """
    score = index.coefficients @ candidates.effects.value + 0.0
    errors, doubt = index.errors(candidates.effects)
    contenders = candidates.contenders
    count = index.count(int(contenders.sum()))
    reach = NormalDist().inv_cdf((1 + level) / 2)
    selected = candidates.chosen(score, count, max_per_family)
    ranked, chance = candidates.known & selected.any(), np.full(len(score), np.nan)
    if ranked.any():
        chance[contenders] = _chance_of_top(score[contenders], doubt[contenders], count)

    rank = pd.Series(score).where(ranked).rank(ascending=False, method="first").astype("Int64")
    first = {**candidates.names, "rank": rank, "index": score}
    first |= {"selected": selected, "assayed": candidates.assayed}
    later = {"index_lower": score - reach * doubt, "index_upper": score + reach * doubt, "chance_top": chance}
    facts = dict(candidates.facts)
    if not candidates.eligible.all():
        facts |= {"candidate": candidates.eligible, "check": candidates.check}
    taken = {*first, *later, *facts}
    labels = [f"{trait} (trait)" if trait in taken else trait for trait in traits]
    values = index.mean[:, None] + candidates.effects.value
    bounds = np.stack([values, values - reach * errors, values + reach * errors])
    is_share = np.broadcast_to(index.is_share, len(traits))
    bounds[:, is_share] = bounds[:, is_share].clip(0, 1)
    values = bounds[0]
    for label, lower, upper in zip(labels, bounds[1], bounds[2], strict=True):
        later |= {f"{label}_lower": lower, f"{label}_upper": upper}
    columns = [*first.items(), *zip(labels, values, strict=True), *later.items(), *facts.items()]
    table = pd.concat([pd.Series(column, name=name) for name, column in columns], axis=1)
    return table.sort_values("rank", kind="stable")


def _chance_of_top(score: np.ndarray, doubt: np.ndarray, count: int) -> np.ndarray:
    """How often each candidate's true index is among the top ``count``, given its error."""
    rng, hits = np.random.default_rng(0), np.zeros(len(score))
    rounds = int(np.clip(_VALUES_DRAWN // len(score), _FEWEST_DRAWS, _DRAWS)) // 100
    for _ in range(rounds):
        draws = score + doubt * rng.standard_normal((100, len(score)))
        hits += np.bincount(np.argpartition(-draws, count - 1)[:, :count].ravel(), minlength=len(score))
    return hits / (100 * rounds)


# How well a predicted order serves selection


def how_many(families: int, share: float) -> int:
    """``share`` of the families, rounded up.

    >>> how_many(24, 0.2), how_many(15, 0.2)
    (5, 3)
    """
    return max(1, math.ceil(round(families * share, 9)))


def membership(values: np.ndarray, count: int) -> np.ndarray:
    """1 for the top ``count`` of ``values`` (families,), else 0. Families tied at the cut share its places."""
    return _shared_between_ties(values, (np.arange(len(values)) < count).astype(float))


def selection_measures(truth: np.ndarray, predicted: np.ndarray, count: int) -> dict[str, float]:
    """What choosing the ``count`` families that are predicted highest achieves; NaN if the truth is flat.

    overlap: the share of the true top that is chosen.
    capture: the chosen families' gain over the mean, as a share of the true top's.
    regret: the true top's mean less the chosen families', in standard deviations of the truth.
    ndcg: normalised discounted cumulative gain at ``count``, with gains counted from the lowest value.
    """
    if len(truth) <= count or not np.ptp(truth):
        return dict.fromkeys(MEASURES, math.nan)
    chosen, best, gain = membership(predicted, count), membership(truth, count), truth - truth.mean()
    place = np.arange(len(truth))
    discount = (place < count) / np.log2(place + 2)
    found = _shared_between_ties(predicted, discount) @ (truth - truth.min())
    ideal = _shared_between_ties(truth, discount) @ (truth - truth.min())
    return {
        "overlap": float(min(1, chosen @ (best > 0) / count)),
        "capture": float(chosen @ gain / (best @ gain)),
        "regret": float((best - chosen) @ gain / count / truth.std(ddof=1)),
        "ndcg": float(found / ideal),
    }


def _shared_between_ties(values: np.ndarray, by_place: np.ndarray) -> np.ndarray:
    """What each family gets for its place from the top, where tied families share equally."""
    _, tie, sizes = np.unique(-values, return_inverse=True, return_counts=True)
    return (np.add.reduceat(by_place, np.cumsum(sizes) - sizes) / sizes)[tie]
