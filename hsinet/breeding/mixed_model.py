"""A trial's mixed model: ``y = fixed effects + genetic term + other random terms + residual``.

This is the one way to fit any design. It picks the solver: cells for families in blocks, a rotation for markers alone,
and sparse equations for the rest.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from hsinet.breeding.equations import (
    MOST_FIXED_CELLS,
    EffectOrder,
    Equations,
    RandomTerm,
    Solver,
    indicators,
    patterns,
    rotated_surface,
)
from hsinet.breeding.family_model import Design, cell_surface, fit_reml, standardised
from hsinet.breeding.fit import TrialFit
from hsinet.breeding.relatives.kinship import Genomic, Kinship
from hsinet.breeding.search import Surface, descend, first_point


@dataclass(frozen=True, eq=False)
class MixedModel:
    """A design, ready to be fitted to any values. Its *records* are the trial's trees, then those without a family."""

    design: Design  # of the records; the family is −1 where unknown
    fixed: sparse.csr_array  # (records, columns), the blocks first
    random: tuple[RandomTerm, ...]  # the genetic term first
    group_weights: sparse.csr_array  # (families, levels) each group's effect, from the genetic term's
    group_is: (
        str  # "family", where the genetic term is the families' own; else "genotype", "parent" or "members"
    )
    individuals: np.ndarray  # (individuals,) names, with parents and other relatives that have no record
    individual_of: np.ndarray  # (records,)
    sites: np.ndarray  # (sites,) names; empty without sites
    site: np.ndarray  # (records,) codes, −1 for none
    plain: bool  # whether it is just families in blocks
    log_scale: float = 0.0  # of the covariates, which are standardised

    @cached_property
    def layout(self) -> EffectOrder:
        return EffectOrder(self.fixed, self.design.blocks, self.random)

    @property
    def kinship(self) -> Kinship | None:
        """The relationships among the genetic term's levels."""
        return self.random[0].kinship

    @property
    def related(self) -> bool:
        return self.kinship is not None

    def place(self, role: str) -> int | None:
        """Where the term with this role stands among the random ones."""
        return next((place for place, term in enumerate(self.random) if term.role == role), None)

    @cached_property
    def individual_group(self) -> np.ndarray:
        """Each individual's family; −1 for parents and other relatives without a record."""
        family = np.full(len(self.individuals), -1)
        family[self.individual_of] = self.design.family
        return family

    @cached_property
    def group_variances(self) -> np.ndarray:
        """The variance (families,) of each group's effect, over the genetic term's."""
        return self.kinship.variances(self.group_weights) if self.kinship else np.ones(self.design.families)

    def fit(self, values: np.ndarray, like: TrialFit | None = None) -> TrialFit:
        """Fit each column of ``values`` (records, batch) by REML, or else with the variance ratios of ``like``.

        NaN marks a missing value, and records past the last row are missing.
        """
        values = np.vstack(
            [values, np.full((len(self.design.family) - len(values), values.shape[1]), np.nan)]
        )
        known, given = ~np.isnan(values), None if like is None else like.point
        count = known.sum(0).clip(1)
        centre = np.nansum(values, 0) / count
        spread = np.sqrt(np.nansum((values - centre) ** 2, 0) / count)
        spread[spread <= 1e-13 * np.abs(centre)] = 0
        scaled = (values - centre) / np.where(spread > 0, spread, np.inf)
        trials, solver = np.arange(len(centre)), Solver(self.layout, scaled, centre, spread)
        if self.plain:
            cells = self.design.cells(values)
            plain = fit_reml(cells, self.place("plots") is not None, given)
            free = np.column_stack([plain.estimable, plain.interaction])
            surface = cell_surface(standardised(cells)[0])
            return TrialFit(
                self,
                solver,
                trials,
                surface,
                plain.point,
                free,
                plain.variances[:, -1],
                plain.deviance,
                plain,
            )

        sets = patterns(known)
        noise = np.random.default_rng(0).normal(size=(len(values), 1))
        probes = np.where(known[:, [alike[0] for alike in sets]], noise, np.nan)
        surface = self._surface(np.hstack([scaled, probes]))
        free, freedom = np.zeros((len(trials), len(self.random)), bool), np.zeros(len(trials))
        for alike, *found in zip(sets, *_estimable(surface[len(trials) :], len(self.random)), strict=True):
            free[alike], freedom[alike] = found
        surface, start = surface[trials], first_point(free) if given is None else given
        point, deviance, _, _, residual = descend(surface, start, free & (given is None))
        deviance += 2 * freedom * np.log(np.where(spread > 0, spread, 1)) + 2 * self.log_scale
        return TrialFit(self, solver, trials, surface, point, free, residual * spread**2, deviance, None)

    def _surface(self, values: np.ndarray) -> Surface:
        kinship = self.kinship
        if (
            isinstance(kinship, Genomic)
            and len(self.random) == 1
            and np.prod(self.fixed.shape) <= MOST_FIXED_CELLS
        ):
            return rotated_surface(self.layout, kinship.relationships, values)
        return Equations(self.layout, values).surface()


def _estimable(probes: Surface, terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Which variances (batch, terms) the records tell apart, and the degrees of freedom, from random values.

    A term adds no information if it is confounded with the fixed effects, the residual or the terms before it.
    """
    ratio = 0.1
    found = probes.at(np.full((len(probes.trials), terms), ratio))
    # The curvature is what each term tells beside the total variance. What counts is what it tells beside the
    # residual, which is the total less the terms.
    gram = (
        found.curvature
        + found.quadratic[:, :, None] * found.quadratic[:, None, :] / found.freedom[:, None, None]
    )
    shared = found.quadratic - ratio * gram.sum(2)
    residual = (found.freedom - ratio * (found.quadratic + shared).sum(1)).clip(1e-300)
    left = gram - shared[:, :, None] * shared[:, None, :] / residual[:, None, None]
    free = np.zeros(found.gradient.shape, bool)
    least = 1e-9 * (found.freedom[:, None] + np.einsum("nii->ni", left))
    for term in range(terms):
        free[:, term] = left[:, term, term] > least[:, term]
        pivot = np.where(free[:, term], left[:, term, term], np.inf)
        left -= left[:, :, term, None] * left[:, None, term, :] / pivot[:, None, None]
    return free & free[:, :1] & (found.freedom > 1)[:, None], found.freedom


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
