"""A trial's mixed model, ``y = fixed effects + genetic term + other random terms + residual``, and its fit by REML.

:meth:`MixedModel.fit` fits each trait separately, and picks the solver: cell means for families in blocks, a rotation
for markers alone, and sparse equations for the rest. ``joint.py`` fits traits together. Either fit is a
:class:`TrialFit`, which gives the variances, and the effects of groups and individuals with their errors.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from hsinet.breeding.covariances import Field, RandomTerm, indicators
from hsinet.breeding.elimination import block_matrix, inverse_and_log_det
from hsinet.breeding.equations import (
    EquationLayout,
    SingleTraitSolver,
    Solution,
    columns_by_pattern,
    row_pattern_codes,
)
from hsinet.breeding.family_model import (
    Cells,
    Design,
    Estimates,
    FamilyEffects,
    cell_surface,
    concatenate_batches,
    fit_reml,
    standardise_cells,
)
from hsinet.breeding.relatives.kinship import Kinship
from hsinet.breeding.search import (
    MAX_COORDINATE,
    LikelihoodSurface,
    boundary_p_value,
    coordinate_of_correlation,
    coordinate_of_share,
    deviance_without,
    genetic_share,
    initial_point,
    local_share,
    minimise_deviance,
    profile_genetic_share,
    variance_standard_errors,
)
from hsinet.data.copies import first_rows

GROUP_ROLES = ("genetic", "specific", "population")  # the terms that make up a group's whole value
INITIAL_CORRELATION = 0.75  # of a field trend; from a low start, the search may end without a trend
_INITIAL_FIELD_COORDINATE = 2.4  # a field's variance starts equal to the residual variance
_CELLS_PER_CHUNK = 2**20  # family×block cells of bootstrap draws that are in memory at once


@dataclass(frozen=True, eq=False)
class MixedModel:
    """The fixed and random terms of a trial, ready to be fitted to any values.

    The model's *records* are the trial's trees, followed by any trees that have relatives but no family.
    """

    design: Design  # of the records; the family is −1 where unknown
    fixed: sparse.csr_array  # (records, columns), the blocks first
    random: tuple[RandomTerm, ...]  # the genetic term first
    # (families, levels) each group's effect as a sum of the genetic term's effects
    group_weights: sparse.csr_array
    # What a group is to the genetic term: "family" (a level of it), "cross" (the sum of two parents' levels),
    # "genotype" (one related individual), "parent" (half a related individual) or "members" (the mean of its trees).
    group_is: str
    individuals: np.ndarray  # (individuals,) names, with parents and other relatives that have no record
    individual_of: np.ndarray  # (records,) each record's position in ``individuals``
    sites: np.ndarray  # (sites,) names; empty without sites
    site: np.ndarray  # (records,) codes, −1 for none
    # The sum of the logs of the covariates' SDs. It undoes their scaling in the deviance.
    log_scale: float = 0.0
    # The name and the columns of each fixed factor that is constant within a group, and so is part of its value.
    group_level_fixed: tuple[tuple[str, slice], ...] = ()
    parents: np.ndarray | None = None  # (levels,) the names of the genetic term's levels, for crosses
    residual_by_site: bool = False
    # The assumed genetic share of the variance, where families have one value each and no relatives.
    assumed_share: float | None = None
    field_names: tuple[str, ...] = ()  # of each site, or block, that has a trend of its own

    @cached_property
    def layout(self) -> EquationLayout:
        """The model's design matrix, and the position of each effect in its equations."""
        return EquationLayout(self.fixed, self.design.blocks, self.random, self.stratum)

    @property
    def stratum(self) -> np.ndarray:
        """(records,) which residual variance each record has: its site's code, or 0 if all share one."""
        return self.site.clip(0) * self.residual_by_site

    @property
    def kinship(self) -> Kinship | None:
        """The pedigree or the kinship matrix of the genetic term's levels; None if they are unrelated."""
        return self.random[0].kinship

    @property
    def related(self) -> bool:
        """Whether the genetic term has relationships, from a pedigree, markers or a kinship matrix."""
        return self.kinship is not None

    @property
    def has_animal_model(self) -> bool:
        """Whether the genetic term has a level for each individual, and not for each family or parent."""
        return self.related and self.group_is not in ("family", "cross")

    @property
    def field(self) -> Field | None:
        """The model's field trend over rows and columns, or None."""
        return next((term.field for term in self.random if term.field), None)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the model is only unrelated families in blocks, which ``family_model.py`` fits fast."""
        only_plots = all(term.role == "plots" for term in self.random[1:]) and not self.residual_by_site
        is_family = self.group_is == "family" and not self.related
        return only_plots and is_family and self.fixed.shape[1] == self.design.blocks

    def term_index(self, role: str) -> int | None:
        """The position in ``random`` of the first term with this role, such as "site"; None if there is none."""
        return next((index for index, term in enumerate(self.random) if term.role == role), None)

    def without_field(self) -> "MixedModel":
        """A copy of the model without its field trend, and without the field's random rows and columns."""
        random = tuple(term for term in self.random if term.role not in ("field", "position"))
        return self if len(random) == len(self.random) else replace(self, random=random)

    @property
    def phenotypic_weights(self) -> np.ndarray:
        """(random terms + 1,) the weight, 0, 1 or 2, of each variance in the phenotypic variance of one tree or plot.

        The genetic variance counts twice for a cross, which has the combining abilities of two parents. The residual's
        weight is last.
        """
        weights = np.array([*(term.phenotypic for term in self.random), True], float)
        weights[0] = 2 if self.group_is == "cross" else 1
        return weights

    @cached_property
    def individual_group(self) -> np.ndarray:
        """(individuals,) each individual's family code; −1 for parents and other relatives without a record."""
        family = np.full(len(self.individuals), -1)
        family[self.individual_of] = self.design.family
        return family

    @cached_property
    def group_variances(self) -> np.ndarray:
        """(families,) the variance of each group's effect, as a multiple of the genetic term's variance."""
        weights = self.group_weights
        return self.kinship.variances(weights) if self.kinship else np.asarray(weights.power(2).sum(1))

    def mean_levels(self, role: str, owner: np.ndarray, count: int) -> sparse.csr_array:
        """Weights (count, levels) that average a random term's effects over each set of records.

        Args:
            role: The term's role.
            owner: (records,) the set of each record, such as its family, as a code below ``count``; −1 for none.
            count: The number of sets.
        """
        index = self.term_index(role)
        assert index is not None
        return _normalise_rows(indicators(owner, count).T @ self.random[index].incidence)

    def pad_records(self, values: np.ndarray) -> np.ndarray:
        """Extend ``values`` (trees, batch) to all the model's records, by appending rows of NaN."""
        return np.vstack([values, np.full((len(self.design.family) - len(values), values.shape[1]), np.nan)])

    def fit(
        self, values: np.ndarray, like: "TrialFit | None" = None, near: "SeparateFit | None" = None
    ) -> "SeparateFit":
        """Fit each column of ``values`` separately by REML.

        Args:
            values: (records, batch). NaN marks a missing value, and records past the last row are missing.
            like: A fit whose variance ratios are kept, so that only the effects and the scale are estimated.
            near: A fit of the same terms with one residual variance, from which the search starts.
        """
        values = self.pad_records(values)
        batch = values.shape[1]
        fixed_point = None if like is None else like.separate.point
        if fixed_point is None and self.assumed_share:
            fixed_point = np.zeros((batch, 2 if self.is_plain else len(self.random)))
            fixed_point[:, 0] = coordinate_of_share(self.assumed_share)
        if self.is_plain:
            return self._fit_cells(values, fixed_point)
        return self._fit_equations(values, fixed_point, near)

    def _fit_cells(self, values: np.ndarray, fixed_point: np.ndarray | None) -> "SeparateFit":
        """Fit families in blocks to ``values`` (records, batch) by REML, from the means of the family×block cells.

        If ``fixed_point`` (the search point of another fit) is given, its variance ratios are kept and not estimated.
        """
        cells = self.design.cells(values)
        fit = fit_reml(cells, self.term_index("plots") is not None, fixed_point)
        return SeparateFit(
            model=self,
            solver=SingleTraitSolver(self.layout, *_standardise(values)),
            batch_index=np.arange(values.shape[1]),
            surface=cell_surface(standardise_cells(cells)[0]),
            point=fit.point,
            free=fit.free,
            residual=fit.variances[:, -1],
            deviance=fit.deviance,
            family_fit=fit,
        )

    def _fit_equations(
        self, values: np.ndarray, fixed_point: np.ndarray | None, near: "SeparateFit | None"
    ) -> "SeparateFit":
        """Fit any model to ``values`` (records, batch) by REML, with the general mixed-model equations.

        If ``fixed_point`` (the search point of another fit) is given, its variance ratios are kept and not estimated.
        ``near`` is a fit with one residual variance, from which the search starts.
        """
        scaled, centre, spread = _standardise(values)
        batch = values.shape[1]
        # Which variances can be estimated depends only on which values are missing. So each pattern of missing
        # values is probed once, with random values that are appended to the batch.
        known = ~np.isnan(values)
        same_pattern = columns_by_pattern(known)
        noise = np.random.default_rng(0).normal(size=(len(values), 1))
        probes = np.where(known[:, [columns[0] for columns in same_pattern]], noise, np.nan)
        solver = SingleTraitSolver(self.layout, np.hstack([scaled, probes]), centre, spread)
        surface = solver.surface()
        free_by_pattern, freedom_by_pattern = _estimable_terms(surface[batch:], self.layout.correlations)
        free = np.zeros((batch, len(self.random)), bool)
        freedom = np.zeros(batch)
        for pattern, columns in enumerate(same_pattern):
            free[columns] = free_by_pattern[pattern]
            freedom[columns] = freedom_by_pattern[pattern]

        surface = surface[:batch]
        start, free = self._initial_search_state(free, surface.stratum_shares)
        if near is not None and not near.family_fit:
            strata = np.arange(surface.terms, surface.terms + surface.stratum_shares.shape[1])
            start[:, np.delete(np.arange(start.shape[1]), strata)] = near.point
        if fixed_point is not None:
            start = fixed_point
        optimum = minimise_deviance(surface, start, free & (fixed_point is None))
        # This converts the deviance back to the original units of the values and the covariates.
        scale_term = 2 * freedom * np.log(np.where(spread > 0, spread, 1)) + 2 * self.log_scale
        return SeparateFit(
            model=self,
            solver=solver,
            batch_index=np.arange(batch),
            surface=surface,
            point=optimum.point,
            free=free,
            residual=optimum.residual * spread**2,
            deviance=optimum.deviance + scale_term,
            family_fit=None,
        )

    def _initial_search_state(self, free: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points where the REML search starts, and a mask of the coordinates that it may move.

        Args:
            free: (batch, terms) which random terms' variances can be estimated.
            shares: (batch, strata) the share of the records in each stratum (a site with its own residual variance).
        """
        term_start = initial_point(free)
        free_strata = free[:, :1] & (shares > 1e-8)
        if shares.size:  # the other residual variances are measured against that of the largest stratum
            free_strata[np.arange(len(shares)), shares.argmax(1)] = False
        starts = [term_start, np.full(shares.shape, MAX_COORDINATE / 2)]
        masks = [free, free_strata]
        if self.field:
            index = self.term_index("field")
            term_start[:, index] = _INITIAL_FIELD_COORDINATE * free[:, index]
            correlations = self.field.has_axis * coordinate_of_correlation(np.array(INITIAL_CORRELATION))
            starts.append(np.tile(correlations, (len(free), 1)))
            masks.append(free[:, index, None] & self.field.has_axis)
        return np.hstack(starts), np.hstack(masks)


def centre_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each column, ignoring NaN. A constant column's SD is exactly 0."""
    count = (~np.isnan(values)).sum(0).clip(1)
    centre = np.nansum(values, 0) / count
    spread = np.sqrt(np.nansum((values - centre) ** 2, 0) / count)
    spread[spread <= 1e-13 * np.abs(centre)] = 0  # so small an SD is only rounding error
    return centre, spread


def _standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns of ``values`` scaled to mean 0 and variance 1 (0 if constant), their means, and their SDs."""
    centre, spread = centre_and_spread(values)
    return (values - centre) / np.where(spread > 0, spread, np.inf), centre, spread


def _normalise_rows(weights: sparse.csr_array) -> sparse.csr_array:
    """Divide each row of a sparse matrix of counts by its sum. An empty row stays empty."""
    return sparse.csr_array(sparse.diags_array(1 / weights.sum(1).clip(1)) @ weights)


def _estimable_terms(probes: LikelihoodSurface, correlations: int) -> tuple[np.ndarray, np.ndarray]:
    """Find which random terms' variances a design can estimate, from the information matrix of random values.

    A variance cannot be estimated if its term is confounded with the fixed effects, the residual or the terms before
    it. If the genetic variance cannot be estimated, no other is either.

    Args:
        probes: The likelihoods of random values, one for each pattern of missing values.
        correlations: How many correlations the model has: 2 with a field trend, and else 0.

    Returns:
        A mask (patterns, terms) of the estimable variances, and the degrees of freedom (patterns,).
    """
    ratio = 0.1  # any ordinary variance ratio will do
    terms = probes.terms
    strata = probes.stratum_shares.shape[1]
    ratios = np.r_[np.full(terms, ratio), np.ones(strata), np.full(correlations, 0.5)]
    derivatives = probes.derivatives_at(np.tile(ratios, (len(probes.batch_index), 1)))
    quadratic = derivatives.quadratic[:, :terms]
    freedom = derivatives.freedom

    # The curvature is each term's information after allowing for the total variance. Convert it to the information
    # after allowing for the residual variance, which is the total minus the random terms' variances.
    outer = quadratic[:, :, None] * quadratic[:, None, :]
    gram = derivatives.curvature[:, :terms, :terms] + outer / freedom[:, None, None]
    with_residual = quadratic - ratio * gram.sum(2)
    of_residual = (freedom - ratio * (quadratic + with_residual).sum(1)).clip(1e-300)
    information = gram - with_residual[:, :, None] * with_residual[:, None, :] / of_residual[:, None, None]

    # Gaussian elimination, term by term: a term is estimable if information is left after the terms before it.
    free = np.zeros(quadratic.shape, bool)
    threshold = 1e-9 * (freedom[:, None] + np.einsum("nii->ni", information))
    for term in range(terms):
        free[:, term] = information[:, term, term] > threshold[:, term]
        pivot = np.where(free[:, term], information[:, term, term], np.inf)
        information -= information[:, :, term, None] * information[:, None, term, :] / pivot[:, None, None]
    return free & free[:, :1] & (freedom > 1)[:, None], freedom


class Predictions(NamedTuple):
    """The predicted effects of some units, such as families or trees, in one :class:`Solution`."""

    value: np.ndarray  # (units, traits)
    error: np.ndarray  # (units, traits, traits) prediction error covariances
    # (units, traits, traits) the further error covariance from having estimated the covariances; only in joint fits
    estimation_error: np.ndarray | None


class TrialFit(ABC):
    """A batch of fits of one mixed model: one for each trait, fold, bootstrap draw or band.

    This base class computes the effects of groups and individuals when they are first asked for. In its shapes,
    *terms* counts the random terms and the residual.
    """

    model: MixedModel
    deviance: np.ndarray  # (batch,) −2 × the restricted log likelihood
    residual: np.ndarray  # (batch,) the residual variance; its mean over the records, if it differs by site

    @abstractmethod
    def __getitem__(self, chosen: slice | np.ndarray) -> Self:
        """The fits at the ``chosen`` positions of the batch."""

    @property
    @abstractmethod
    def separate(self) -> "SeparateFit":
        """The fit of each trait alone, without covariances between traits."""

    @property
    @abstractmethod
    def estimated(self) -> np.ndarray:
        """(batch, terms) whether the design allows each variance to be estimated. If not, that variance is 0."""

    @property
    @abstractmethod
    def variances(self) -> np.ndarray:
        """(batch, terms) the variance of each random term, with the residual variance last."""

    @property
    @abstractmethod
    def errors(self) -> np.ndarray:
        """(batch, terms) the standard errors of the variances; NaN for a variance of zero."""

    @property
    @abstractmethod
    def site_residuals(self) -> np.ndarray:
        """(2, batch, sites) each site's residual variance and its standard error, if the model has those."""

    @property
    @abstractmethod
    def field_correlations(self) -> np.ndarray:
        """(batch, 2) the field trend's correlation between plots one row apart, and one column apart."""

    @property
    @abstractmethod
    def field_correlation_errors(self) -> np.ndarray:
        """(batch, 2) the standard errors of the field trend's row and column correlations."""

    @abstractmethod
    def _solutions(self) -> Iterator[Solution]:
        """Yield the solved effects: one solution for each trait of a separate fit, or one for a joint fit."""

    @abstractmethod
    def _combine_predictions(self, parts: Sequence[Predictions], variance: np.ndarray) -> Estimates:
        """Combine the predictions of each solution into the estimates (batch, units) of the whole batch.

        ``variance`` (batch, units) is that of the units' true effects.
        """

    def _join_traits(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Join one array (..., traits) for each solution into an array (..., batch)."""
        return np.concatenate(parts, -1)

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the random terms, followed by "residual"."""
        return (*(term.name for term in self.model.random), "residual")

    @property
    def estimable(self) -> np.ndarray:
        """(batch,) whether the design allows the genetic variance to be estimated."""
        return self.estimated[:, 0]

    def variance(self, role: str) -> np.ndarray:
        """The variance (batch,) of the term with this role; 0 if there is none."""
        index = self.model.term_index(role)
        return np.zeros(len(self.residual)) if index is None else self.variances[:, index]

    @property
    def phenotypic_variance(self) -> np.ndarray:
        """(batch,) the phenotypic variance of one tree or plot, which is the denominator of h².

        It leaves out the variances of populations and of the field's layout, such as rows and columns.
        """
        return np.asarray(self.variances @ self.model.phenotypic_weights + self.local_field_variance)

    @property
    def local_field_variance(self) -> np.ndarray:
        """(batch,) the part of the field trend's variance that neighbouring plots do not share.

        It acts like a residual.
        """
        return np.asarray(self.variance("field") * self._local_shares)

    @property
    def _local_shares(self) -> np.ndarray:
        """(batch,) the share of the field trend's variance that neighbours do not share; 0 without a field."""
        return local_share(self.field_correlations) if self.model.field else np.zeros(len(self.residual))

    @property
    def share(self) -> np.ndarray:
        """(batch,) the genetic term's share of the phenotypic variance. For half-sib families, h² is 4 times this."""
        genetic = self.model.phenotypic_weights[0] * self.variances[:, 0]
        return np.asarray(genetic / self.phenotypic_variance.clip(1e-300))

    def share_interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The profile-likelihood interval of the genetic share of the variance, and the p-value for a share of zero.

        Their shapes are (2, batch) and (batch,). Both come from each trait's separate fit. ``level`` is the confidence
        level, such as 0.95.
        """
        fit = self.separate
        bounds, p = profile_genetic_share(fit.surface, fit.point, fit.free, level)
        parents = self.model.phenotypic_weights[0]  # 2 for crosses, which have two parents' GCA, and else 1
        return parents * bounds / (1 + (parents - 1) * bounds), p

    def p_value(self, *terms: int) -> np.ndarray:
        """(batch,) the likelihood-ratio p-value for zero variance in the random terms at the positions ``terms``.

        It comes from each trait's separate fit. For several terms it is multiplied by their number, which
        approximates the mixture of χ² distributions that such a test follows.
        """
        fit = self.separate
        best_deviance = fit.surface.evaluate(fit.point).deviance
        p = boundary_p_value(deviance_without(fit.surface, fit.point, fit.free, *terms) - best_deviance)
        return np.minimum(len(terms) * p, 1)

    @cached_property
    def mean(self) -> np.ndarray:
        """(batch,) the trial's fitted mean.

        All blocks have equal weight. The levels of another fixed factor are weighted by their number of records, or by
        their number of groups if the factor is constant within each group.
        """
        fixed = self.model.fixed
        blocks = self.model.design.blocks
        means = []
        for solution in self._solutions():
            known = ~np.isnan(solution.departures[: fixed.shape[0]])
            weights = fixed.T @ known.astype(float) / known.sum(0).clip(1)
            has_values = solution.error_scale.reshape(-1, solution.traits)[:blocks] > 0
            weights[:blocks] = has_values / has_values.sum(0).clip(1)
            for _, columns in self.model.group_level_fixed:
                weights[columns] = self._group_shares_by_level(columns)[:, None]
            effects = solution.effects.reshape(-1, solution.traits)[: len(weights)]
            means.append(solution.centre + (weights * effects).sum(0))
        return self._join_traits(means)

    @cached_property
    def groups(self) -> Estimates:
        """The BLUPs (batch, families) of the groups' (families', clones' or lines') effects in the genetic term.

        If a group is a parent, its effect is half its breeding value.
        """
        return self._predict(self._genetic_contrasts, self.variances[:, :1] * self.model.group_variances)

    @property
    def blup(self) -> np.ndarray:
        """(batch, families) the BLUP of each group's effect in the genetic term."""
        return self.groups.value

    @property
    def pev(self) -> np.ndarray:
        """(batch, families) the prediction error variance of each group's BLUP."""
        return self.groups.pev

    @property
    def reliability(self) -> np.ndarray:
        """(batch, families) the reliability of each group's BLUP, from 0 to 1."""
        return self.groups.reliability

    @cached_property
    def merit(self) -> Estimates:
        """The groups' whole values (batch, families), by which they are ranked.

        A whole value is the sum of the group's effect in the genetic term, the non-additive rest of its genetic
        value, its population's effect, and any fixed effects that are constant within the group.
        """
        model = self.model
        roles = [role for role in GROUP_ROLES[1:] if model.term_index(role) is not None]
        if not roles and not model.group_level_fixed:
            return self.groups
        variance = self.variances[:, :1] * model.group_variances + self._group_fixed_variance
        for role in roles:
            levels = model.mean_levels(role, model.design.family, model.design.families)
            variance = variance + self.variance(role)[:, None] * levels.power(2).sum(1)
        return self._predict(self._merit_contrasts, variance)

    @cached_property
    def parents(self) -> Estimates:
        """The effect of each level of the genetic term (batch, levels). For crosses, that is the parents' GCA."""
        term = self.model.random[0]
        diagonal = term.kinship.diagonal if term.kinship else np.ones(term.size)
        return self._predict(
            self.model.layout.term_contrasts(0, sparse.eye_array(term.size)), self.variances[:, :1] * diagonal
        )

    def relatives(self, levels: np.ndarray) -> Estimates:
        """The predicted total genetic values (batch, count) of relatives that have no measurements.

        ``levels`` are their positions in the pedigree or kinship matrix. Their non-additive and population effects are
        unknown, and so only add to the prediction error.
        """
        kinship = self.model.kinship
        assert kinship is not None
        contrasts = self.model.layout.term_contrasts(0, indicators(levels, len(kinship.names)))
        variance = self.variances[:, :1] * kinship.diagonal[levels]
        variance += sum(self.variance(role)[:, None] for role in GROUP_ROLES[1:])
        return self._predict(contrasts, variance, dict.fromkeys(GROUP_ROLES[1:], np.ones(len(levels))))

    @cached_property
    def by_site(self) -> Estimates:
        """Each group's predicted value at each site (batch, sites, families).

        It is the group's overall value (``merit``) plus its group×site effect.
        """
        model = self.model
        sites = len(model.sites)
        families = model.design.families
        family = model.design.family
        cell = np.where((model.site >= 0) & (family >= 0), model.site * families + family, -1)
        interaction = self._mean_effect_contrasts("site", cell, sites * families)
        contrasts = self._merit_contrasts[np.tile(np.arange(families), sites)] + interaction
        variance = np.tile(self.merit.variance, sites) + self.variance("site")[:, None]
        is_absent = 1 - interaction.sum(1)  # 1 where a site lacks the family
        estimates = self._predict(contrasts, variance, {"site": is_absent})
        return Estimates(
            *(
                part.reshape(-1, sites, families)
                for part in (estimates.value, estimates.pev, estimates.variance)
            )
        )

    def individuals(self, factor: float) -> Estimates:
        """The individuals' breeding values (batch, individuals), including their populations' effects.

        Where the genetic term is that of families, the additive variance is ``factor`` times the family variance. Its
        part within families is predicted from each tree's own residual, as an individual-tree model would.
        """
        model = self.model
        genetic = self.variances[:, :1]
        count = len(model.individuals)
        owner = model.individual_of
        population = self._mean_effect_contrasts("population", owner, count)
        if model.group_is == "parent":  # a mother belongs to her family's population
            mothers = sparse.diags_array((population.sum(1) == 0) * 2.0) @ model.group_weights.T
            population += mothers @ self._mean_effect_contrasts(
                "population", model.design.family, model.design.families
            )
        variance = self.variance("population")[:, None] * population.power(2).sum(1)
        if model.kinship and model.has_animal_model:
            contrasts = model.layout.term_contrasts(0, sparse.eye_array(count)) + population
            return self._predict(contrasts, variance + genetic * model.kinship.diagonal)

        family = (self._genetic_contrasts + self._group_fixed_contrasts)[model.individual_group] + population
        variance = variance + self._group_fixed_variance + factor * model.phenotypic_weights[0] * genetic
        parts = [
            self._predict_individuals(solution, family, factor, share)
            for solution, share in zip(self._solutions(), self._local_shares, strict=False)
        ]
        return self._combine_predictions(parts, variance)

    def _predict_individuals(
        self, solution: Solution, family: sparse.csr_array, factor: float, max_field_share: float
    ) -> Predictions:
        """Predict breeding values as the family's effect plus a regression on the individual's own effect.

        An individual's own effect is its subject effect if it was measured repeatedly, and else its residual.

        Args:
            solution: The solved effects.
            family: (individuals, equations) the contrasts of each individual's family and population.
            factor: The additive variance over the family variance, such as 4 for half-sibs.
            max_field_share: The largest share of the field trend that may be added to the own effects. A trend in which
                neighbours hardly correlate may have absorbed them. Only as much is added as is needed for the own
                effects' variance to reach the additive variance within families.
        """
        model = self.model
        traits = solution.traits
        count = len(model.individuals)
        owner = model.individual_of
        additive_within = (factor - 1) * model.phenotypic_weights[0] * solution.covariances[0]

        # The own effects are ``own_contrasts @ effects + own_offsets``.
        subject = model.term_index("subject")
        if subject is not None and solution.has_term[subject].any():
            own_covariance = solution.covariances[subject]
            has_value = np.ones((count, traits), bool)
            own_contrasts = solution.for_each_trait(self._mean_effect_contrasts("subject", owner, count))
            own_offsets = np.zeros(count * traits)
        else:
            own_covariance = solution.covariances[-1]
            values = solution.departures[: len(owner)]
            cell = np.where(np.isnan(values), -1, owner[:, None] * traits + np.arange(traits))
            averaging = _normalise_rows(indicators(cell.ravel(), count * traits).T)
            has_value = averaging.sum(1).reshape(count, traits) > 0
            own_contrasts = -averaging @ solution.for_each_trait(model.layout.matrix)
            own_offsets = averaging @ np.nan_to_num(values).ravel()

        field_share = 0.0
        field = np.zeros((traits, traits))
        field_index = model.term_index("field")
        if field_index is not None:
            field = solution.covariances[field_index]
            shortfall = (additive_within - own_covariance).diagonal()
            needed = shortfall / np.where(field.diagonal() > 0, field.diagonal(), np.inf)
            field_share = needed.max().clip(0, max_field_share)
            trend = solution.for_each_trait(self._mean_effect_contrasts("field", owner, count))
            own_contrasts = own_contrasts + field_share * trend

        slopes, error = _regress_additive_on_own(
            additive_within, own_covariance + field_share * field, has_value
        )
        error += field_share * (1 - field_share) * slopes @ field @ slopes.mT
        regression = block_matrix(slopes, np.arange(count), np.arange(count), (count, count))
        contrasts = solution.for_each_trait(family) + regression @ own_contrasts
        value = solution.values(contrasts) + (regression @ own_offsets).reshape(count, traits)
        error = solution.prediction_errors(contrasts) + error
        return Predictions(value, error, solution.estimation_errors(contrasts))

    def adjusted_values(self) -> np.ndarray:
        """The trees' values (trees, batch), corrected for the trial's design.

        The fixed effects are subtracted, and so are the random effects of the layout, such as the field trend. The
        trial's mean is kept, and so are fixed effects that belong to a group's value.
        """
        layout = self.model.layout
        is_design = np.arange(layout.size) < layout.fixed.shape[1]
        for term, span in zip(layout.terms, layout.spans, strict=True):
            is_design[span] = term.role in ("random", "position", "field") and not term.phenotypic
        contrasts = layout.matrix @ sparse.diags_array(is_design.astype(float))
        if self.model.group_level_fixed:
            contrasts -= self._group_fixed_contrasts[self.model.design.family]
        return (self._values_minus(sparse.csr_array(contrasts)) + self.mean)[self.model.design.family >= 0]

    def residuals(self) -> np.ndarray:
        """The residuals (records, batch): each record's value less all its fitted effects. NaN where missing."""
        return self._values_minus(self.model.layout.matrix)

    def trend(self) -> np.ndarray:
        """The fitted field trend at each record (records, batch), including the effects of its row and column."""
        layout = self.model.layout
        contrasts = sparse.csr_array((len(self.model.site), layout.size))
        for index, term in enumerate(layout.terms):
            if term.role in ("field", "position"):
                contrasts += layout.term_contrasts(index, term.incidence)
        return self._join_traits(
            [solution.values(solution.for_each_trait(contrasts)) for solution in self._solutions()]
        )

    def _values_minus(self, contrasts: sparse.csr_array) -> np.ndarray:
        """The records' centred values (records, batch), minus a weighted sum of the fitted effects for each record.

        ``contrasts`` (records, equations) holds the weights.
        """
        return self._join_traits(
            [
                solution.departures[: contrasts.shape[0]]
                - solution.values(solution.for_each_trait(contrasts))
                for solution in self._solutions()
            ]
        )

    @cached_property
    def _genetic_contrasts(self) -> sparse.csr_array:
        """Weights (families, equations) on the fitted effects, which give each group's effect in the genetic term."""
        return self.model.layout.term_contrasts(0, self.model.group_weights)

    @cached_property
    def _merit_contrasts(self) -> sparse.csr_array:
        """Weights (families, equations) on the fitted effects, which give the value by which each group is ranked.

        That value is the sum of the group's genetic, non-additive and population effects, and of any fixed effects that
        are constant within the group.
        """
        design = self.model.design
        others = (
            self._mean_effect_contrasts(role, design.family, design.families) for role in GROUP_ROLES[1:]
        )
        return sparse.csr_array(sum(others, self._genetic_contrasts + self._group_fixed_contrasts))

    @cached_property
    def _group_fixed_contrasts(self) -> sparse.csr_array:
        """Weights (families, equations) that give each group's own fixed effects, minus their mean over all groups.

        These come from factors that are constant within a group, such as a column that marks the check varieties.
        """
        model = self.model
        contrasts = sparse.csr_array((model.design.families, model.layout.size))
        for _, columns in model.group_level_fixed:
            levels = _normalise_rows(
                indicators(model.design.family, model.design.families).T @ model.fixed[:, columns]
            )
            departures = levels.toarray() - levels.sum(1)[:, None] * self._group_shares_by_level(columns)
            places = np.arange(columns.start, columns.stop)
            contrasts += sparse.csr_array(departures) @ indicators(places, model.layout.size)
        return contrasts

    def _group_shares_by_level(self, columns: slice) -> np.ndarray:
        """The share of the groups at each level of a fixed factor that is constant within groups.

        ``columns`` are the factor's columns in the fixed design matrix.
        """
        design = self.model.design
        records = indicators(design.family, design.families).T @ self.model.fixed[:, columns]
        groups = _normalise_rows(records).sum(0)
        return np.asarray(groups / groups.sum())

    @cached_property
    def _group_fixed_variance(self) -> np.ndarray:
        """(batch, 1) the variance between groups of the fixed effects that are constant within a group.

        It is 0 if the model has no such effects.
        """
        variance = np.zeros((len(self.residual), 1))
        if not self.model.group_level_fixed:
            return variance
        effects = self._predict(self._group_fixed_contrasts, variance)
        return np.asarray((effects.value**2 + effects.pev).mean(1, keepdims=True))

    def _mean_effect_contrasts(self, role: str, owner: np.ndarray, count: int) -> sparse.csr_array:
        """Contrasts (count, equations) that average a random term's effects over each set of records.

        ``owner`` (records,) is each record's set. The contrasts are zero if the model has no term with this ``role``.
        """
        index = self.model.term_index(role)
        if index is None:
            return sparse.csr_array((count, self.model.layout.size))
        return self.model.layout.term_contrasts(index, self.model.mean_levels(role, owner, count))

    def _predict(
        self,
        contrasts: sparse.csr_array,
        variance: np.ndarray,
        unobserved: Mapping[str, np.ndarray] | None = None,
    ) -> Estimates:
        """The BLUPs (batch, units) of some sums of effects, with their prediction errors.

        Args:
            contrasts: (units, equations) each unit's weights on the effects.
            variance: (batch, units) the variance of the units' true values.
            unobserved: For a random term's role, such as "site", each unit's number (units,) of effects without any
                data. Each such effect adds the term's whole variance to the prediction error.
        """
        parts = []
        for solution in self._solutions():
            rows = solution.for_each_trait(contrasts)
            error = solution.prediction_errors(rows)
            for role, counts in (unobserved or {}).items():
                index = self.model.term_index(role)
                if index is not None:
                    error += counts[:, None, None] * solution.covariances[index]
            parts.append(Predictions(solution.values(rows), error, solution.estimation_errors(rows)))
        return self._combine_predictions(parts, variance)


def _regress_additive_on_own(
    within: np.ndarray, own: np.ndarray, has_value: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Regress the individuals' additive genetic deviations from their family mean on their own effects.

    An individual's *own effect* is its residual, or its subject effect if it was measured repeatedly.

    Args:
        within: (traits, traits) the additive covariance within families.
        own: (traits, traits) the covariance of the own effects. ``within`` is part of it, so cannot exceed it.
        has_value: (individuals, traits) which own effects were observed.

    Returns:
        The regression slopes, and the covariances of the prediction errors. Each is (individuals, traits, traits).
    """
    scale = np.sqrt(own.diagonal()).clip(1e-150)
    scales = np.outer(scale, scale)
    identity = np.eye(len(own))
    within = within / scales
    own = own / scales + 1e-12 * identity
    root = np.linalg.cholesky(own)
    shares, axes = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, within).T))
    axes = root @ axes
    additive = (axes * shares.clip(0, 1)) @ axes.T
    pattern = row_pattern_codes(has_value)
    has_value = has_value[first_rows(pattern)]
    both_known = has_value[:, :, None] & has_value[:, None, :]
    slopes = additive @ (both_known * inverse_and_log_det(np.where(both_known, own, identity))[0])
    complement = identity - slopes
    error = complement @ within @ complement.mT + slopes @ (own - additive) @ slopes.mT
    return (slopes * scale[:, None] / scale)[pattern], (error * scales)[pattern]


@dataclass(frozen=True, eq=False)
class SeparateFit(TrialFit):
    """A batch of REML fits in which each trait is fitted alone, without covariances between traits."""

    model: MixedModel
    solver: SingleTraitSolver
    batch_index: np.ndarray  # (batch,) each fit's position in the solver's batch
    surface: LikelihoodSurface
    point: np.ndarray  # (batch, coordinates) the optimum of the search
    free: np.ndarray  # (batch, coordinates) which of those the design can estimate
    residual: np.ndarray
    deviance: np.ndarray
    family_fit: FamilyEffects | None  # the fast fit, where the model is only families in blocks

    def __getitem__(self, chosen: slice | np.ndarray) -> Self:
        """The fits at the ``chosen`` positions of the batch, which share this one's solver."""
        names = ("batch_index", "surface", "point", "free", "residual", "deviance", "family_fit")
        parts = {name: getattr(self, name) for name in names}
        return replace(self, **{name: part[chosen] for name, part in parts.items() if part is not None})

    @property
    def separate(self) -> "SeparateFit":
        """The fit of each trait alone, which is this fit itself."""
        return self

    @property
    def estimated(self) -> np.ndarray:
        """(batch, terms) whether each variance can be estimated. The residual's can wherever the genetic one can."""
        return np.column_stack([self.free[:, : len(self.model.random)], self.free[:, 0]])

    @cached_property
    def _ratios(self) -> np.ndarray:
        """(batch, ratios) the variances over the mean residual variance, followed by any field correlations."""
        ratios = self.surface.ratios(self.point)
        return ratios[:, : len(self.model.random)] if self.family_fit else ratios

    @cached_property
    def _errors(self) -> np.ndarray:
        """(batch, ratios + 1) the standard errors of the variances, in units of the mean residual variance."""
        return variance_standard_errors(self.surface, self.point, self.free)

    @property
    def variances(self) -> np.ndarray:
        """(batch, terms) the variance of each random term in the values' units, with the residual variance last."""
        ratios = self._ratios[:, : len(self.model.random)]
        return np.column_stack([ratios * self.residual[:, None], self.residual])

    @property
    def errors(self) -> np.ndarray:
        """(batch, terms) the standard errors of the variances; NaN for a variance of zero."""
        return self._errors[:, [*range(len(self.model.random)), -1]] * self.residual[:, None]

    @property
    def site_residuals(self) -> np.ndarray:
        """(2, batch, sites) each site's residual variance and its standard error; NaN where a site has no values."""
        shares = self.surface.stratum_shares
        strata = slice(len(self.model.random), len(self.model.random) + shares.shape[1])
        variances_and_errors = (
            np.array([self._ratios[:, strata], self._errors[:, strata]]) * self.residual[:, None]
        )
        return np.where(shares > 1e-8, variances_and_errors, np.nan)

    @property
    def field_correlations(self) -> np.ndarray:
        """(batch, 2) the field trend's correlation between plots one row apart, and one column apart."""
        return self._ratios[:, -2:]

    @property
    def field_correlation_errors(self) -> np.ndarray:
        """(batch, 2) the standard errors of the field trend's row and column correlations."""
        return self._errors[:, -3:-1]

    @property
    def share(self) -> np.ndarray:
        """(batch,) the genetic share of the phenotypic variance.

        Except for crosses, the search point gives it directly.
        """
        return super().share if self.model.group_is == "cross" else genetic_share(self.point[:, 0])

    @cached_property
    def mean(self) -> np.ndarray:
        """(batch,) the trial's fitted mean, taken from the fast fit of families in blocks if there is one."""
        return self.family_fit.mean if self.family_fit else super().mean

    @cached_property
    def groups(self) -> Estimates:
        """The BLUPs (batch, families) of the groups' genetic effects.

        They are taken from the fast fit of families in blocks, if there is one.
        """
        if not self.family_fit:
            return super().groups
        return Estimates(
            self.family_fit.blup, self.family_fit.pev, self.variances[:, :1] * self.model.group_variances
        )

    def _solutions(self) -> Iterator[Solution]:
        """Yield the solved effects of each trait in turn."""
        for item, ratios, residual, has_term in zip(
            self.batch_index, self._ratios, self.residual, self.estimated, strict=True
        ):
            yield self.solver.solution(int(item), ratios, residual, has_term)

    def _combine_predictions(self, parts: Sequence[Predictions], variance: np.ndarray) -> Estimates:
        """Stack each trait's predictions into estimates (batch, units), whose true effects have this ``variance``."""
        value = np.array([part.value[:, 0] for part in parts])
        return Estimates(value, np.array([part.error[:, 0, 0] for part in parts]), variance)


# Relationships among those that are kept or held out


def mean_relationship(model: MixedModel, chosen: np.ndarray, factor: float) -> float:
    """The mean additive relationship over all pairs of the ``chosen`` individuals, including each with itself.

    Its inverse is their status number (Lindgren, Gea and Jefferson 1996). ``chosen`` is a mask (individuals,). In a
    model of families, the relationship of two sibs is 1 / ``factor``.
    """
    count = np.count_nonzero(chosen)
    if model.kinship and model.has_animal_model:
        return float(model.kinship.variances(sparse.csr_array(chosen[None] / count))[0])
    sibs = np.bincount(model.individual_group[chosen], minlength=model.design.families)
    pairs = sibs @ sibs
    if model.kinship:
        pairs = model.kinship.variances(sparse.csr_array(sibs[None]) @ model.group_weights)[0]
    return float(count + (pairs - sibs @ model.group_variances) / factor) / count**2


def mean_group_correlation(
    model: MixedModel, chosen: np.ndarray, untested: np.ndarray | None = None
) -> float:
    """The mean correlation between the genetic effects of all pairs of ``chosen`` groups, including each with itself.

    ``chosen`` is a mask over the groups and then over the ``untested`` individuals (relatives without measurements,
    given as positions in the kinship). A group is a family, clone, line or cross.
    """
    if model.group_is == "family" and not model.kinship:
        return 1 / np.count_nonzero(chosen)
    weights = model.group_weights
    variances = model.group_variances
    if untested is not None and model.kinship:
        weights = sparse.vstack([weights, indicators(untested, weights.shape[1])], "csr")
        variances = np.r_[variances, model.kinship.diagonal[untested]]
    shares = chosen / np.count_nonzero(chosen) / np.sqrt(variances)
    total = sparse.csr_array(shares[None]) @ weights
    return float(model.kinship.variances(total)[0] if model.kinship else total.power(2).sum())


def member_relationships(model: MixedModel, factor: float) -> np.ndarray:
    """The mean additive relationship (families, families) between the trees of each two groups.

    It is divided by the mean relationship of an individual with itself, and by ``factor`` (4 for half-sibs). The
    progeny of unrelated mothers are related if they share fathers.
    """
    kinship = model.kinship
    assert kinship is not None
    level = model.random[0].level
    members = indicators(model.design.family, model.design.families).T @ model.random[0].incidence
    shares = sparse.csr_array(sparse.diags_array(1 / members.sum(1)) @ members)
    return np.asarray(kinship.covariance_of(shares) / kinship.diagonal[level].mean() / factor)


# Intervals for families in blocks


def profile_interval(cells: Cells, fit: FamilyEffects, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
    """The profile-likelihood interval (2, batch) of the family share of the variance, and the p-value for zero.

    ``fit`` is the result of :func:`fit_reml` on ``cells``.
    """
    return profile_genetic_share(cell_surface(standardise_cells(cells)[0]), fit.point, fit.free, level)


def bootstrap_within_families(
    design: Design,
    values: np.ndarray,
    draws: int = 200,
    level: float = 0.95,
    seed: int = 0,
    plots: bool = True,
) -> np.ndarray:
    """A bootstrap interval (2, traits) of the family share of the variance, by resampling trees within each family.

    This percentile interval follows the slash pine paper (see docs/methods.md). Resampling adds error to the mean of
    every family×block cell. The family×block term absorbs that error. In a trial without blocks, the error is taken
    for family variance, and the interval lies too high.

    Args:
        design: The trees' families and blocks.
        values: (trees, traits), NaN where missing.
        draws: The number of bootstrap samples.
        level: The confidence level.
        seed: The seed of the random draws.
        plots: Whether to fit a family×block term.
    """
    rng = np.random.default_rng(seed)
    order = np.argsort(design.family, kind="stable")
    sizes = np.bincount(design.family)
    first = (np.cumsum(sizes) - sizes)[design.family]
    size = sizes[design.family]
    chunk_size = max(1, _CELLS_PER_CHUNK // (values.shape[1] * design.families * design.blocks))
    shares = []
    for start in range(0, draws, chunk_size):
        picks = (order[first + rng.integers(size)] for _ in range(min(chunk_size, draws - start)))
        cells = concatenate_batches([design[trees].cells(values[trees]) for trees in picks])
        shares.append(fit_reml(cells, plots).family_share)
    return np.quantile(np.concatenate(shares).reshape(draws, -1), [(1 - level) / 2, (1 + level) / 2], axis=0)
