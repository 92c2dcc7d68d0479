"""The selection index, and the ranked list of families."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd
from scipy.special import chdtr

from hsinet.breeding.reml import FamilyEffects
from hsinet.selection.measures import how_many

_DRAWS = 2000


@dataclass(frozen=True)
class Index:
    """A weighted mean of standardised family effects. A trait on which families do not differ counts for 0."""

    weights: np.ndarray  # (traits,) negative where less is better
    mean: np.ndarray  # (traits,) the trial's
    spread: np.ndarray  # (traits,) the standard deviation of the assayed families' BLUPs
    variance: np.ndarray  # (traits,) between families
    hidden: np.ndarray  # (traits,) what not knowing that variance adds to it, for the intervals
    correlation: np.ndarray  # (traits, traits) of the BLUPs, and taken to be that of their errors
    keep: np.ndarray  # () the share of the families to select

    @classmethod
    def of(cls, effects: FamilyEffects, count: np.ndarray, weights: np.ndarray, keep: float) -> "Index":
        """``count`` (traits, families, blocks) holds the trees that were assayed."""
        spread = effects.blup.T.std(0, ddof=1, where=count.any(2).T)
        unit = effects.blup / np.linalg.norm(effects.blup, axis=1, keepdims=True).clip(1e-300)
        correlation = unit @ unit.T
        np.fill_diagonal(correlation, 1)
        return cls(
            weights,
            effects.mean,
            spread,
            effects.variances[:, 0],
            _hidden_variance(effects, count),
            correlation,
            np.array(keep),
        )

    @property
    def coefficients(self) -> np.ndarray:
        """What each trait's departure from the mean is multiplied by."""
        total = np.abs(self.weights[self.spread > 0]).sum() or 1
        return self.weights / total / np.where(self.spread > 0, self.spread, np.inf)

    def count(self, families: int) -> int:
        return how_many(families, float(self.keep))


def combined(
    first: np.ndarray, reliability: np.ndarray, second: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One BLUP and its reliability from two that rest on different trees. Their precisions add, the prior's once."""
    doubt, other_doubt = (1 - reliability).clip(1e-12), (1 - other).clip(1e-12)
    precision = 1 / doubt + 1 / other_doubt - 1
    return (first / doubt + second / other_doubt) / precision, 1 - 1 / precision


def ranking(
    names: np.ndarray,
    assayed: np.ndarray,
    scanned: np.ndarray,
    traits: Sequence[str],
    effects: np.ndarray,
    reliability: np.ndarray,
    index: Index,
    level: float,
    extra: dict[str, np.ndarray],
) -> pd.DataFrame:
    """The families from the best down, from their ``effects`` and ``reliability`` (families, traits).

    A family that was neither assayed nor scanned is last and has no rank; so has every family if the index is flat.
    """
    score, error = (
        effects @ index.coefficients + 0.0,
        np.sqrt(index.variance * (1 - reliability) + index.hidden * (1 - reliability) ** 2),
    )
    weighted = error * index.coefficients
    doubt = np.sqrt(((weighted @ index.correlation) * weighted).sum(1).clip(0))
    ranked = (assayed | scanned) & bool(np.ptp(score))
    count, reach = index.count(int(ranked.sum())), NormalDist().inv_cdf((1 + level) / 2)
    rank = pd.Series(score).where(ranked).rank(ascending=False, method="first").astype("Int64")
    chance = np.full(len(score), np.nan)
    if ranked.any():
        chance[ranked] = _chance_of_top(score[ranked], doubt[ranked], count)

    first = {
        "group": names,
        "rank": rank,
        "index": score,
        "selected": (rank <= count).fillna(False).astype(bool),
    }
    first["assayed"] = assayed
    later = {"index_lower": score - reach * doubt, "index_upper": score + reach * doubt, "chance_top": chance}
    labels = [f"{trait} (trait)" if trait in {*first, *later, *extra} else trait for trait in traits]
    values = index.mean + effects
    for label, value, margin in zip(labels, values.T, reach * error.T, strict=True):
        later |= {f"{label}_lower": value - margin, f"{label}_upper": value + margin}
    columns = [*first.items(), *zip(labels, values.T, strict=True), *later.items(), *extra.items()]
    table = pd.concat([pd.Series(column, name=name) for name, column in columns], axis=1)
    return table.sort_values("rank", kind="stable", ignore_index=True)


def _hidden_variance(effects: FamilyEffects, count: np.ndarray) -> np.ndarray:
    """A BLUP's error takes the family variance as known. From few families it is not, least of all near zero.

    As in a balanced trial, the variance of the family means has a scaled inverse χ² posterior, cut off where the
    family variance is zero. This is its mean's excess over the estimate, plus the error of the shrinkage itself.
    """
    families = count.any(2).sum(1)
    freedom = np.maximum(families - 1, 3)
    family, interaction, residual = effects.variances.T
    noise = families * (interaction / (count > 0).sum((1, 2)) + residual / count.sum((1, 2)))
    cut = freedom * (1 + family / noise.clip(1e-200))
    inflation = freedom / (freedom - 2) * chdtr(freedom - 2, cut) / chdtr(freedom, cut)
    return (family + noise) * (inflation - 1 + 2 / freedom)


def _chance_of_top(score: np.ndarray, doubt: np.ndarray, count: int) -> np.ndarray:
    """How often each family's true index is among the top ``count``, given its error."""
    rng, hits = np.random.default_rng(0), np.zeros(len(score))
    for _ in range(_DRAWS // 100):
        draws = score + doubt * rng.standard_normal((100, len(score)))
        hits += np.bincount(np.argpartition(-draws, count - 1)[:, :count].ravel(), minlength=len(score))
    return hits / _DRAWS
