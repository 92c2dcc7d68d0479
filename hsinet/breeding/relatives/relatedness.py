"""How related sets of a trial's individuals are, without a matrix of all pairs."""

import numpy as np
from scipy import sparse

from hsinet.breeding.general.equations import indicators
from hsinet.breeding.mixed_model import MixedModel


def mean_relationship(model: MixedModel, chosen: np.ndarray, factor: float) -> float:
    """The mean additive relationship among the ``chosen`` (individuals,), each with itself too.

    Its inverse is their status number (Lindgren, Gea and Jefferson 1996). Without relatives, sibs' is 1 / ``factor``.
    """
    count = np.count_nonzero(chosen)
    if kinship := model.random[0].kinship:
        return float(kinship.variances(sparse.csr_array(chosen[None] / count))[0])
    sibs = np.bincount(model.individual_group[chosen])
    return float(count + (sibs * (sibs - 1)).sum() / factor) / count**2


def mean_group_correlation(model: MixedModel, chosen: np.ndarray) -> float:
    """The mean correlation among the effects of the ``chosen`` groups (families,), each with itself too."""
    if not (kinship := model.random[0].kinship):
        return 1 / np.count_nonzero(chosen)
    shares = chosen / np.count_nonzero(chosen) / np.sqrt(model.group_variances)
    return float(kinship.variances(sparse.csr_array(shares[None]) @ model.group_weights)[0])


def member_relationships(model: MixedModel) -> np.ndarray:
    """The mean relationship (families, families) between two groups' members, where an average self is 1.

    The progeny of unrelated mothers are related if they share fathers.
    """
    kinship = model.random[0].kinship
    assert kinship is not None
    placed = model.design.family >= 0
    members = indicators(model.design.family[placed], model.design.families).T @ indicators(
        model.individual_of[placed], len(model.individuals)
    )
    shares = sparse.csr_array(sparse.diags_array(1 / members.sum(1)) @ members)
    return np.asarray(kinship.among(shares) / kinship.diagonal[model.individual_of].mean())
