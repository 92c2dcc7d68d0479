"""How related sets of a trial's individuals are, without a matrix of all pairs."""

import numpy as np
from scipy import sparse

from hsinet.breeding.general.equations import indicators
from hsinet.breeding.mixed_model import MixedModel


def mean_relationship(model: MixedModel, chosen: np.ndarray, factor: float) -> float:
    """The mean additive relationship among the ``chosen`` (individuals,), each with itself too.

    Its inverse is their status number (Lindgren, Gea and Jefferson 1996). In a model of families, that of sibs is
    1 / ``factor``.
    """
    count = np.count_nonzero(chosen)
    if model.kinship and model.group_is != "family":
        return float(model.kinship.variances(sparse.csr_array(chosen[None] / count))[0])
    sibs = np.bincount(model.individual_group[chosen], minlength=model.design.families)
    pairs = sibs @ sibs
    if model.kinship:
        pairs = model.kinship.variances(sparse.csr_array(sibs[None]) @ model.group_weights)[0]
    return float(count + (pairs - sibs @ model.group_variances) / factor) / count**2


def mean_group_correlation(
    model: MixedModel, chosen: np.ndarray, untested: np.ndarray | None = None
) -> float:
    """The mean correlation among the effects of the ``chosen`` groups, each with itself too.

    ``chosen`` masks the families, and then any ``untested`` individuals of the kinship.
    """
    if not model.kinship:
        return 1 / np.count_nonzero(chosen)
    weights, variances = model.group_weights, model.group_variances
    if untested is not None:
        weights = sparse.vstack([weights, indicators(untested, weights.shape[1])], "csr")
        variances = np.r_[variances, model.kinship.diagonal[untested]]
    shares = chosen / np.count_nonzero(chosen) / np.sqrt(variances)
    return float(model.kinship.variances(sparse.csr_array(shares[None]) @ weights)[0])


def member_relationships(model: MixedModel, factor: float) -> np.ndarray:
    """The mean relationship (families, families) between two groups' members, where an average self is 1.

    The progeny of unrelated mothers are related if they share fathers.
    """
    kinship = model.kinship
    assert kinship is not None
    level = model.random[0].level
    placed = model.design.family >= 0
    members = indicators(model.design.family[placed], model.design.families).T @ indicators(
        level[placed], len(kinship.names)
    )
    shares = sparse.csr_array(sparse.diags_array(1 / members.sum(1)) @ members)
    return np.asarray(kinship.among(shares) / kinship.diagonal[level].mean() / factor)
