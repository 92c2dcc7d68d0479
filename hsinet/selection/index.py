"""The selection index, which turns the effects on several traits into one number."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import chdtr

from hsinet.breeding.fit import Estimates, TrialFit
from hsinet.breeding.trial import Trial
from hsinet.selection.family_scale import family_variances
from hsinet.selection.measures import how_many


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

    @classmethod
    def of(cls, trial: Trial, lab: TrialFit, weights: np.ndarray, per: str, keep: float) -> "Index":
        """``weights`` are ``per`` standard deviation, ``phenotypic`` or of the ``blups``, or else per ``unit``."""
        blups, variances = lab.merit.value, family_variances(lab)
        spread = {
            "phenotypic": np.sqrt(lab.phenotypic_variance),
            "blups": blups.std(1, ddof=1, where=trial.assays.T > 0),
            "unit": np.ones(len(weights)),
        }[per]
        directions = blups / np.linalg.norm(blups, axis=1, keepdims=True).clip(1e-300)
        correlation = directions @ directions.T
        np.fill_diagonal(correlation, 1)
        hidden = _hidden_variance(variances, trial.cells.count)
        return cls(
            weights,
            lab.mean,
            spread,
            variances[:, 0],
            hidden,
            correlation,
            np.array(keep),
            np.array(per == "unit"),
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
        errors = np.sqrt(effects.pev + self.hidden[:, None] * (1 - effects.reliability) ** 2)
        weighted = errors.T * self.coefficients
        return errors, np.sqrt(((weighted @ self.correlation) * weighted).sum(1).clip(0))


def _hidden_variance(variances: np.ndarray, count: np.ndarray) -> np.ndarray:
    """A BLUP's error takes the family variance as known. From few families it is not, least of all near zero.

    As in a balanced trial, the variance of the family means has a scaled inverse χ² posterior, cut off where the
    family variance is zero. This is its mean's excess over the estimate, plus the error of the shrinkage itself.
    ``count`` (traits, families, blocks) holds the trees that were assayed.
    """
    families = count.any(2).sum(1)
    freedom = np.maximum(families - 1, 3)
    family, interaction, residual = variances.T
    noise = families * (interaction / (count > 0).sum((1, 2)) + residual / count.sum((1, 2)))
    cut = freedom * (1 + family / noise.clip(1e-200))
    inflation = freedom / (freedom - 2) * chdtr(freedom - 2, cut) / chdtr(freedom, cut)
    return (family + noise) * (inflation - 1 + 2 / freedom)
