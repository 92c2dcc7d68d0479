"""Scale down the BLUPs of a trait whose genetic variance comes from the prior, and not from the data.

The prior of a multi-trait fit gives every trait some genetic variance. Left alone, a trait without any would get BLUPs
and an expected gain. A trait's *support* is the factor, at most 1, by which the ranking multiplies its BLUPs.
"""

from dataclasses import replace

import numpy as np

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.family_model import Estimates
from hsinet.breeding.joint import JointFit
from hsinet.selection.joint_model import JointModel, resolve_auto_shrinkage

# The support of a trait whose own genetic variance is 0. Its BLUPs keep their order, but almost none of their size.
MIN_SUPPORT = 1e-3
_SIGNIFICANCE = 0.05  # the p-value under which the data count as showing a genetic variance or covariance


def genetic_support(lab: TrialAnalysis, joint: JointModel | None) -> np.ndarray:
    """The factor (traits,) for each trait's BLUPs: the share of its genetic standard deviation that the data support.

    It is 1 where the data clearly show genetic variance: in the trait's own values, or in its genetic covariance with
    another trait or with its prediction from spectra. Otherwise it is the genetic standard deviation from the trait's
    own values over that in the ranking, at most 1.

    Args:
        lab: The analysis of the lab values.
        joint: The model that also has the predictions from spectra, or None for a trial without spectra.
    """
    support = np.ones(len(lab.trial.traits))
    # Nothing is scaled if the fit has no prior, or if the genetic variance was assumed and not estimated.
    if not resolve_auto_shrinkage(lab.settings).shrinkage or lab.trial.model.assumed_share:
        return support
    if joint is None and not isinstance(lab.effects, JointFit):  # single-trait fits have no prior
        return support
    own_variance = lab.separate.merit.variance.mean(1)
    ranking_variance = joint.genetic_variance if joint else lab.effects.merit.variance.mean(1)
    for trait in np.flatnonzero((lab.components.p >= _SIGNIFICANCE) & (own_variance < ranking_variance)):
        p_values = [joint.spectra_p_value(np.eye(len(support))[trait])] if joint else []
        if isinstance(lab.effects, JointFit):
            p_values += lab.effects.genetic_covariance_p_values(int(trait))
        if min(p_values) * len(p_values) >= _SIGNIFICANCE:  # with Bonferroni's correction
            support[trait] = max(np.sqrt(own_variance[trait] / ranking_variance[trait]), MIN_SUPPORT)
    return support


def scale_by_support(effects: Estimates, support: np.ndarray) -> Estimates:
    """Multiply BLUPs (traits, candidates) by each trait's ``support`` (traits,), a factor of at most 1.

    The part that is removed may be real, so its square is added to the prediction error variance.
    """
    if (support == 1).all():
        return effects
    removed = (1 - support[:, None]) * effects.value
    scaled = replace(effects, value=effects.value - removed, pev=effects.pev + removed**2)
    if effects.error_covariance is None:
        return scaled
    removed_products = np.einsum("an,bn->nab", removed, removed)
    return replace(scaled, error_covariance=effects.error_covariance + removed_products)
